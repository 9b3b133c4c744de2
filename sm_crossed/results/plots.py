"""The results' plots."""

from typing import TYPE_CHECKING, Any

from ..inference.contrasts import check_alpha
from ..report import plots
from .base import ResultsBase

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class PlotMethods(ResultsBase):
    def plot_ranef(self, group: str | None = None, *, add_fixed: bool = False, alpha: float = 0.05) -> "Figure":
        """Each level's effects with intervals. With `add_fixed`, their sums with the fixed effects, by exact SDs."""
        check_alpha(alpha)
        return plots.plot_effects(self._fit, self._groupings(group), add_fixed, alpha)

    def plot_groups(self, group: str | None = None, x: str | None = None, *, levels: Any = None) -> "Figure":
        """A panel a level: its rows along the column `x`, its own regression, and the mixed model's line."""
        return plots.plot_lines(self._fit, self._grouping(group), x, levels)

    def plot_shrinkage(self, group: str | None = None) -> "Figure":
        """Each level's own regression coefficients, joined to those that the mixed model gives it."""
        return plots.plot_shrinkage(self._fit, self._grouping(group))

    def plot_correlation(self, group: str | None = None) -> "Figure":
        """Each pair of a factor's random effects against each other, such as slopes against intercepts."""
        return plots.plot_correlation(self._fit, self._grouping(group))

    def plot_diagnostics(self) -> "Figure":
        """Residuals and their spread against fitted values, and normal plots of residuals and random effects."""
        return plots.plot_diagnostics(self._fit)
