"""The results' shares of variance: R², intraclass correlations, reliabilities and heterogeneity."""

from collections.abc import Mapping
from typing import Any, Literal, overload

import pandas as pd

from ..inference.coefficients import check_alpha
from ..measures import effects, explained
from .base import ResultsBase, fit_inside

Counts = Mapping[str, float] | float | None


class MeasureMethods(ResultsBase):
    def r2_snijders_bosker(self, null: Any = None, group: str | None = None, n: float | None = None) -> pd.DataFrame:
        """The reduction in prediction error at levels 1 and 2, for a linear model. Negative values are kept.

        Parameters
        ----------
        null : results, optional
            By default an intercept and one random intercept for each factor.
        group : str, optional
            One grouping factor, in place of all.
        n : float, optional
            The group size at level 2, by default the harmonic mean.

        Returns
        -------
        DataFrame
            `n, level1, level2, mspe, mspe_null, level1_total`, a row a grouping factor.

        Examples
        --------
        >>> fit.r2_snijders_bosker(group="school", n=30)
        """
        grouping = None if group is None else self._grouping(group)
        return explained.snijders_bosker(self._fit, None if null is None else fit_inside(null), grouping, n)

    def r2_nakagawa(self) -> pd.Series:
        """The share of the variance that the fixed effects explain (`marginal`), and all effects (`conditional`).

        A generalised model's shares are on the scale of its link.

        Examples
        --------
        >>> fit.r2_nakagawa().marginal
        """
        return explained.nakagawa(self._fit)

    @overload
    def icc(self, average: Counts = None, *, interval: Literal[False] = False) -> pd.Series: ...

    @overload
    def icc(self, average: Counts = None, *, interval: Literal[True], alpha: float = ...) -> pd.DataFrame: ...

    def icc(self, average: Counts = None, *, interval: bool = False, alpha: float = 0.05) -> Any:
        """Each grouping factor's share of the random plus residual variance.

        Parameters
        ----------
        average : dict or number, optional
            Gives the shares in a mean, and so its reliability: over so many levels of some factors, or so many rows.
        interval : bool
            Gives a table of `estimate, lower, upper`, from an F ratio. It is exact in a balanced one-way design.
        alpha : float
            0.05 gives 95% intervals.

        Examples
        --------
        >>> fit.icc(average={"rater": 4})["target"]
        >>> fit.icc(interval=True)
        """
        check_alpha(alpha)
        return explained.intraclass_correlations(self._fit, average, alpha if interval else None)

    def reliability(self, group: str | None = None, effect: str | None = None) -> float:
        """Cullis's heritability: the share of the differences between levels that their predicted effects capture.

        Parameters
        ----------
        group : str, optional
            The grouping factor, if there are several.
        effect : str, optional
            One of its random effects, by default the first.

        Examples
        --------
        >>> fit.reliability("variety")
        """
        return effects.cullis_reliability(self._fit, self._grouping(group), effect)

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
        return explained.heterogeneity(self._fit)
