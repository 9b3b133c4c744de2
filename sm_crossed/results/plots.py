"""The results' plots. Each returns a matplotlib figure."""

from typing import Any

from ..inference.coefficients import check_alpha
from ..report import forest, plots, smooth_plots
from ..report.figures import Axes, Figure
from .base import ResultsBase


class PlotMethods(ResultsBase):
    def plot_ranef(
        self, group: str | None = None, *, add_fixed: bool = False, alpha: float = 0.05, ax: Axes | None = None
    ) -> Figure:
        """Each level's effects with intervals, a panel an effect.

        Parameters
        ----------
        group : str, optional
            One grouping factor, in place of all.
        add_fixed : bool
            Show their sums with the fixed effects, whose intervals allow for the errors of both.
        alpha : float
            0.05 gives 95% intervals.
        ax : Axes, optional
            Where to draw a plot of one panel.

        Examples
        --------
        >>> fit.plot_ranef("item")
        """
        check_alpha(alpha)
        return plots.plot_effects(self._fit, self._groupings(group), add_fixed, alpha, ax)

    def plot_groups(
        self, group: str | None = None, x: str | None = None, *, levels: Any = None, ax: Axes | None = None
    ) -> Figure:
        """A panel a level: its rows, its own regression on `x`, and the mixed model's line.

        Parameters
        ----------
        group : str, optional
            The grouping factor, if there are several.
        x : str, optional
            The column along the axis, by default that of the factor's first random slope.
        levels : list, optional
            Those to show. By default at most 48, evenly spread.
        ax : Axes, optional
            Where to draw one level.

        Examples
        --------
        >>> fit.plot_groups("subject", levels=[1, 2, 3])
        """
        return plots.plot_lines(self._fit, self._factor(group), x, levels, ax)

    def plot_shrinkage(self, group: str | None = None, *, ax: Axes | None = None) -> Figure:
        """Each level's own regression coefficients, as `lmlist` gives them, joined to the mixed model's.

        Both include what the other fixed effects add to that level, such as those of its arm.

        Parameters
        ----------
        group : str, optional
            The grouping factor, if there are several.
        ax : Axes, optional
            Where to draw, for a factor with one or two effects.

        Examples
        --------
        >>> fit.plot_shrinkage("subject")
        """
        return plots.plot_shrinkage(self._fit, self._grouping(group), ax)

    def plot_correlation(self, group: str | None = None, *, ax: Axes | None = None) -> Figure:
        """Each pair of a factor's random effects against each other, such as slopes against intercepts.

        Parameters
        ----------
        group : str, optional
            The grouping factor, if there are several.
        ax : Axes, optional
            Where to draw, for a factor with two effects.

        Examples
        --------
        >>> fit.plot_correlation("subject")
        """
        return plots.plot_correlation(self._fit, self._grouping(group), ax)

    def plot_smooths(
        self, term: str | None = None, *, data: bool = True, alpha: float = 0.05, ax: Axes | None = None
    ) -> Figure:
        """A panel a smooth, centred and on the scale of the link: curves in pointwise bands, and surfaces as contours.

        Parameters
        ----------
        term : str, optional
            One smooth, named as in `smooth_table`, or "s(x)" for all the levels of its `by`.
        data : bool
            Show the rows: as partial residuals if the response is normal, and otherwise where they lie.
        alpha, ax
            As in `plot_ranef`.

        Examples
        --------
        >>> fit.plot_smooths("s(time)", data=False)
        """
        check_alpha(alpha)
        return smooth_plots.plot_smooths(self._fit, term, data, alpha, ax)

    def plot_diagnostics(self, against: str | None = None) -> Figure:
        """Residuals and their spread against the linear predictor, and normal plots of residuals and effects.

        The residuals are standard normal if the model holds: quantile residuals in a generalised model, and
        whitened ones where residuals are correlated.

        Parameters
        ----------
        against : str, optional
            Any column of the data, in place of the linear predictor.

        Examples
        --------
        >>> fit.plot_diagnostics(against="day")
        """
        return plots.plot_diagnostics(self._fit, against)

    def plot_acf(
        self, group: str | None = None, time: str | None = None, *, lags: int = 10, ax: Axes | None = None
    ) -> Figure:
        """The residuals' autocorrelation within ids: with `residual=`, both before and after whitening.

        Parameters
        ----------
        group : str, optional
            Any column whose levels are series. By default the ids of `residual=`, or the only grouping factor.
        time : str, optional
            The column that orders each series. By default the time of `residual=` or of a latent series, or else
            the order of the rows.
        lags : int
            The longest lag.
        ax : Axes, optional
            Where to draw.

        Examples
        --------
        >>> fit.plot_acf("id", "day")
        """
        residual = self._fit.recipe.residual
        group = group or (residual.ids if residual else self._factor(None)).name
        return plots.plot_acf(self._fit, group, time, lags, ax)

    def plot_forest(
        self, labels: Any = None, *, exponentiate: bool = False, alpha: float = 0.05, ax: Axes | None = None
    ) -> Figure:
        """Each effect size with its interval, the pooled mean, and the prediction interval for a new true effect.

        Moderators that are factors get a mean for each combination. With others, each row has its own fitted mean.

        Parameters
        ----------
        labels : str, list of str or vector, optional
            The column or columns that name the rows, or the names themselves. By default, the data's index.
        exponentiate : bool
            Show log ratios as ratios, on a log axis.
        alpha, ax
            As in `plot_ranef`.

        Examples
        --------
        >>> fit.plot_forest(["author", "year"], exponentiate=True)
        """
        check_alpha(alpha)
        return forest.plot_forest(self._fit, labels, exponentiate, alpha, self.ddf, ax)
