"""The results' tests of terms, and their marginal means and trends."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from ..inference.means import marginal_means
from ..inference.means.marginal_means import Names
from ..inference.tests.f_tests import term_table, type_named
from ..inference.tests.ratios import likelihood_ratios
from ..report.result_plots import plot_means
from ..support.choices import CellWeights, Ddf
from ..support.errors import CrossedError
from .base import ResultsBase

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class MarginalMeans(marginal_means.MarginalMeans):
    """What `emmeans` and `emtrends` return: a `table`, the tests that follow it up, and a plot."""

    def plot(
        self,
        x: str | None = None,
        trace: Names = None,
        panel: Names = None,
        *,
        data: str | None = None,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """An interaction plot: the means with their intervals, joined along `x`.

        Parameters
        ----------
        x : str, optional
            The column along the axis. Columns that are not given a role take the free ones, in this order. Of one
            factor and one `by`, the one that is more like a time goes along the axis.
        trace, panel : str or list of str, optional
            Those with a line, and with a panel, for each of their levels.
        data : str, optional
            A column such as "subject". Each of its levels' raw means is drawn behind the model's.
        ax : Axes, optional
            Where to draw a plot of one panel.

        Examples
        --------
        >>> fit.emmeans(["frequency", "stimulus"], by="task").plot(data="id")
        """
        return plot_means(self, x, trace, panel, data, ax)


class MeansMethods(ResultsBase):
    def anova(
        self, type: Literal[1, 2, 3, "I", "II", "III"] = 3, ddf: Ddf | None = None, *, test: Literal["F", "lrt"] = "F"
    ) -> pd.DataFrame:
        """Tests of the fixed terms, a row a term: `num_df, den_df, F, p`.

        Parameters
        ----------
        type : {3, 2, 1}
            Each term given all others, given those that do not contain it, or given those before it.
        ddf : str, optional
            The method for the df, by default the fit's. A generalised model has Wald's `chisq`, `num_df` × F.
        test : {"F", "lrt"}
            "lrt" refits by ML without each term of type 3, and gives the columns of `drop1`.

        Examples
        --------
        >>> fit.anova(3, test="lrt")
        """
        kind = type_named(type)
        if str(test).lower() == "f":
            return term_table(self._fit, kind, self._method(ddf))
        if str(test).lower() != "lrt":
            raise CrossedError(f"test must be 'F' or 'lrt', not {test!r}.")
        if kind != 3 or ddf is not None:
            raise CrossedError("test='lrt' is of type 3, and has no ddf. For others, use drop1() or smc.anova().")
        return likelihood_ratios(self._fit)

    def emmeans(
        self,
        factors: Names = None,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        *,
        weights: CellWeights = "equal",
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
        ddf : str, optional
            The method for the df, by default the fit's.
        alpha : float
            For intervals and letters.

        Examples
        --------
        >>> fit.emmeans("dose", by="sex").pairs()
        """
        return MarginalMeans.of(self._fit, factors, by, at, weights, self._method(ddf), alpha)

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
        if not isinstance(var, str):
            raise CrossedError(f"emtrends takes the name of one numeric column first, not {var!r}.")
        return MarginalMeans.of(self._fit, factors, by, at, weights, self._method(ddf), alpha, var)
