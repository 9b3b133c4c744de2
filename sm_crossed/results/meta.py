"""The results' methods for a meta-analysis."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from ..inference.coefficients import check_alpha
from ..measures.heterogeneity import heterogeneity
from ..report.forest import plot_forest
from .base import ResultsBase

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class MetaMethods(ResultsBase):
    def heterogeneity(self) -> pd.Series:
        """How much more the effect sizes vary than their known sampling errors and the moderators explain.

        Returns
        -------
        Series
            Cochran's `Q` with its `df` and `p`; `I2`, the share of the variance that is not sampling error, from 0 to
            1; and each grouping factor's part of that, such as `I2|study`.

        Examples
        --------
        >>> smc.mixedlm("yi ~ 1 + (1 | study)", data, variances="vi").fit().heterogeneity()
        """
        return heterogeneity(self._fit)

    def plot_forest(
        self, labels: Any = None, *, exponentiate: bool = False, alpha: float = 0.05, ax: "Axes | None" = None
    ) -> "Figure":
        """Each effect size with its interval, the pooled mean, and the prediction interval for a new true effect.

        Moderators that are factors get a mean for each combination. With others, each row has its own fitted mean.

        Parameters
        ----------
        labels : str, list of str or vector, optional
            The column or columns that name the rows, or the names themselves. By default, the data's index.
        exponentiate : bool
            Show log ratios as ratios, on a log axis.
        alpha : float
            0.05 gives 95% intervals.
        ax : Axes, optional
            Where to draw.

        Examples
        --------
        >>> fit.plot_forest(["author", "year"], exponentiate=True)
        """
        check_alpha(alpha)
        return plot_forest(self._fit, labels, exponentiate, alpha, self.ddf, ax)
