"""The results' tests of terms, and their marginal means and trends."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from ..inference.coefficients import t_table
from ..inference.means import marginal_means
from ..inference.means.marginal_means import Names
from ..inference.tests.f_tests import term_table, type_named
from ..inference.tests.ratios import likelihood_ratios
from ..measures.explained import total_sd
from ..report.result_plots import Caption, Contrasts, plot_means
from ..support.choices import CellWeights, Ddf, PartName
from ..support.display import noted
from ..support.errors import CrossedError
from .base import ResultsBase

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class MarginalMeans(marginal_means.MarginalMeans):
    """What `emmeans` and `emtrends` return: a `table`, the tests that follow it up, and a plot."""

    def effect_size(
        self, sigma: float | None = None, edf: float | None = None, *, reverse: bool = False
    ) -> pd.DataFrame:
        """Each difference of two means over an SD, as Cohen's d: `estimate, se, df, lower, upper`.

        Parameters
        ----------
        sigma : float, optional
            By default the SD of one observation, with all the random effects and the residual. Under a logit or probit
            link, that is the latent response's.
        edf : float, optional
            The df of that SD, whose error counts too. By default Satterthwaite's, and for a given `sigma`, infinite.
        reverse : bool
            As for `pairs`.

        Examples
        --------
        >>> fit.emmeans("arm").effect_size()
        """
        if self.slope_in:
            raise CrossedError("Effect sizes are differences of means. For a slope, scale() its covariate.")
        degrees = np.inf
        if sigma is None:
            if self.scale or self.functions.fixed is None:
                raise CrossedError(
                    "The model gives no SD for these means. Give sigma=, or use a fit's plain emmeans()."
                )
            sigma, degrees = total_sd(self.fit)
        degrees = degrees if edf is None else edf
        if not (0 < sigma < np.inf and degrees > 0):
            raise CrossedError(f"sigma and edf must be positive numbers, not {sigma!r} and {degrees!r}.")
        pairs = self.pairs("none", reverse=reverse)
        size, se, df = pairs.to_numpy().T[:3]
        table = t_table(size / sigma, np.sqrt(se**2 + size**2 / (2 * degrees)) / sigma, df, pairs.index, self.alpha)
        return noted(
            table.drop(columns=["t", "p"]), [*pairs.attrs["notes"], f"The SD is {sigma:.4g}, on {degrees:.4g} df."]
        )

    def _contrast_table(self, table: pd.DataFrame, null: float, ratios: bool, level: float) -> pd.DataFrame:
        contrasts = Contrasts(table)
        contrasts.attrs = table.attrs
        contrasts.caption = Caption.of(self, null, ratios, level)
        return contrasts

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
        self,
        type: Literal[1, 2, 3, "I", "II", "III"] = 3,
        ddf: Ddf | None = None,
        *,
        test: Literal["F", "lrt"] = "F",
        part: PartName = "mean",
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
        part : {"mean", "dispersion", "zero_inflation", "hurdle"}
            The formula whose terms are tested. Those beside the mean have Wald's χ² tests.

        Examples
        --------
        >>> fit.anova(3, test="lrt")
        """
        kind = type_named(type)
        if str(test).lower() == "f":
            return term_table(self._fit, kind, self._method(ddf), part)
        if str(test).lower() != "lrt":
            raise CrossedError(f"test must be 'F' or 'lrt', not {test!r}.")
        if kind != 3 or ddf is not None or part != "mean":
            raise CrossedError(
                "test='lrt' is of type 3, for the mean, and has no ddf. For others, use drop1() or smc.anova()."
            )
        return likelihood_ratios(self._fit)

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
        population: Literal["grid"] | None = "grid" if random else None
        return MarginalMeans.of(self._fit, factors, by, at, weights, self._method(ddf), alpha, None, population)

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
        return MarginalMeans.of(self._fit, factors, by, at, "equal", self._method(ddf), alpha, None, "rows")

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
        return MarginalMeans.of(self._fit, factors, by, at, "equal", self._method(ddf), alpha, _covariate(var), "rows")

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
        return MarginalMeans.of(self._fit, factors, by, at, weights, self._method(ddf), alpha, _covariate(var))


def _covariate(var: str) -> str:
    if not isinstance(var, str):
        raise CrossedError(f"Slopes need the name of one numeric column first, not {var!r}.")
    return var
