"""The methods for marginal means and trends, which single fits share with pooled ones."""

from collections.abc import Mapping
from typing import Any, Literal

from ..inference.means.marginal_means import Names
from ..support.choices import CellWeights, Ddf
from ..support.errors import CrossedError
from .marginal_means import MarginalMeans


class MeansMethods:
    def _means(
        self, factors: Names, by: Names, at: Any, ddf: Ddf | None, alpha: float, **options: Any
    ) -> MarginalMeans:
        """The `options` are those of `Means.of`."""
        raise NotImplementedError

    def emmeans(
        self,
        factors: Names = None,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        *,
        weights: CellWeights = "equal",
        random: Literal["average"] | None = None,
        ddf: Ddf | None = None,
        alpha: float = 0.05,
    ) -> MarginalMeans:
        """Marginal means: predictions averaged over the other factors, with covariates at their means.

        Parameters
        ----------
        factors : str or list of str, optional
            Columns of the data. A random factor's means include its predicted effects. None gives the overall mean.
        by : str or list of str, optional
            Columns within whose levels the means are compared.
        at : dict, optional
            Values for covariates, or some of a factor's levels: `{"age": [20, 40]}`.
        weights : {"equal", "proportional", "outer", "cells"}
            For the factors averaged over: equal, or by their joint counts, by the product of each one's counts, or
            by their counts within each mean.
        random : "average", optional
            In each cell take the population's mean response, as `average` does, and average those.
        ddf : str, optional
            The method for the df, by default the fit's.
        alpha : float
            For intervals and letters.

        Examples
        --------
        >>> fit.emmeans("dose", by="sex").pairs()
        """
        if random not in (None, "average"):
            raise CrossedError(f"random must be 'average', not {random!r}. For a random factor's means, name it.")
        return self._means(factors, by, at, ddf, alpha, weights=weights, population="grid" if random else None)

    def average(
        self,
        factors: Names = None,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        *,
        ddf: Ddf | None = None,
        alpha: float = 0.05,
    ) -> MarginalMeans:
        """For each level, the mean response if every fitted row had it, over the population of random effects.

        The means are on the response's scale, with any zero part, and their errors allow for those of the variances.
        `.pairs()` gives risk differences, and `.pairs(ratios=True)` risk ratios.

        Parameters
        ----------
        factors, by, at
            As for `emmeans`. Every row takes each of their values, and keeps its other columns and its offset.
        ddf, alpha
            As for `emmeans`.

        Examples
        --------
        >>> fit.average("arm", by="visit").pairs()
        """
        return self._means(factors, by, at, ddf, alpha, population="rows")

    def average_slopes(
        self,
        var: str,
        factors: Names = None,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        *,
        ddf: Ddf | None = None,
        alpha: float = 0.05,
    ) -> MarginalMeans:
        """Average marginal effects: the slope in a covariate of the means that `average` gives.

        Parameters
        ----------
        var : str
            A numeric column. Each row's slope is taken at its own value, or at those in `at`.
        factors, by, at, ddf, alpha
            As for `average`.

        Examples
        --------
        >>> fit.average_slopes("age", "arm").test()
        """
        return self._means(factors, by, at, ddf, alpha, slope_in=_covariate(var), population="rows")

    def emtrends(
        self,
        var: str,
        factors: Names = None,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        *,
        weights: CellWeights = "equal",
        ddf: Ddf | None = None,
        alpha: float = 0.05,
    ) -> MarginalMeans:
        """Slopes of the linear predictor in a covariate, averaged as `emmeans` averages means.

        Parameters
        ----------
        var : str
            A numeric column. A curve's slope is taken at its mean, or at the values in `at`.
        factors, by, at, weights, ddf, alpha
            As for `emmeans`.

        Examples
        --------
        >>> fit.emtrends("age", "sex").pairs()
        """
        return self._means(factors, by, at, ddf, alpha, weights=weights, slope_in=_covariate(var))


def _covariate(var: str) -> str:
    if not isinstance(var, str):
        raise CrossedError(f"Slopes need the name of one numeric column first, not {var!r}.")
    return var
