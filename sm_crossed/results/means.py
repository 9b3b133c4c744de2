"""Marginal means and trends: the methods that single fits share with pooled ones, and what those return."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse

from ..inference.coefficients import t_table
from ..inference.means.functions import BackTransform, exponential
from ..inference.means.marginal_means import Means, Names
from ..inference.means.multiplicity import adjusted_table, adjustment_named, compact_letters
from ..inference.means.weights import Weights, joint_weights, weights_for
from ..inference.tests.f_tests import FTest, Tester
from ..measures.explained import total_sd
from ..report.figures import Axes, Figure
from ..report.result_plots import Contrasts, plot_means
from ..support import CrossedError, noted
from ..support.choices import Adjustment, CellWeights, Ddf


class MarginalMeans(Means):
    """What `emmeans`, `emtrends` and `average` return: a `table`, the tests that follow it up, and a plot."""

    def pairs(
        self,
        adjust: Adjustment = "tukey",
        *,
        reverse: bool = False,
        across_by: bool = False,
        ratios: bool = False,
        within: float | None = None,
    ) -> pd.DataFrame:
        """Each difference of two means, within each level of `by`: `estimate, se, df, t, p, lower, upper`.

        Parameters
        ----------
        adjust : {"tukey", "mvt", "holm", "bonferroni", "sidak", "fdr", "none"}
            Tukey's method is for one family of pairs. Across `by` it becomes Šidák's, as in R's emmeans.
            Where `by` is a smooth's covariate, "mvt" covers all its values: a simultaneous band.
        reverse : bool
            Later minus earlier, in place of earlier minus later.
        across_by : bool
            Adjust over all rows, in place of within each level of `by`.
        ratios : bool
            Ratios, where the scale is a logarithm, or odds ratios. Of the population's means, their own ratios.
        within : float, optional
            Test equivalence, as `test` does. With ratios, 1.25 means from 1 / 1.25 to 1.25. Šidák's replaces Tukey's.

        Examples
        --------
        >>> fit.emmeans("dose", by="sex").pairs("holm", across_by=True)
        """
        choose = partial(weights_for, request="pairwise", reverse=reverse)
        return self._contrasted(choose, adjustment_named(adjust), across_by, "two-sided", None, ratios, within)

    def contrast(
        self,
        weights: Any,
        adjust: Adjustment = "none",
        *,
        across_by: bool = False,
        alternative: Literal["two-sided", "greater", "less"] = "two-sided",
        null: float | None = None,
        control: Any = None,
        ratios: bool = False,
        within: float | None = None,
    ) -> pd.DataFrame:
        """Contrasts of the means within each level of `by`: `estimate, se, df, t, p, lower, upper`.

        Parameters
        ----------
        weights : str, list, dict or DataFrame
            "poly", "consec" (each level less the one before), "control" (each less the first), "eff" (each less
            their mean), "pairwise", or "interaction" (differences of differences); a list of such names, one for each
            factor, for their products; or weights, in order or by level:
            `{"b - a": [-1, 1, 0], "c - a": {"c": 1, "a": -1}}`.
        adjust : {"none", "mvt", "holm", "bonferroni", "sidak", "fdr"}
            For "control", "mvt" is Dunnett's test.
        across_by, ratios, within
            As for `pairs`.
        alternative : {"two-sided", "greater", "less"}
            A one-sided test has a one-sided interval.
        null : float, optional
            The value under the hypothesis, in the estimate's units: by default 0, or 1 for ratios.
        control : optional
            The level that "control" compares the others with.

        Examples
        --------
        >>> fit.emmeans("arm").contrast("control", "mvt", control="placebo", alternative="greater")
        """
        method = adjustment_named(adjust)
        is_pairwise = isinstance(weights, str) and weights == "pairwise"
        if method == "tukey" and not (is_pairwise and alternative == "two-sided"):
            raise CrossedError("Tukey's method is for two-sided pairs(). For other contrasts, use adjust='mvt'.")
        choose = partial(weights_for, request=weights, control=control)
        return self._contrasted(choose, method, across_by, alternative, null, ratios, within)

    def test(
        self,
        null: float | None = None,
        alternative: Literal["two-sided", "greater", "less"] = "two-sided",
        *,
        within: float | None = None,
        adjust: Adjustment = "none",
    ) -> pd.DataFrame:
        """Tests of the means or slopes themselves: `estimate, se, df, t, p, lower, upper`.

        Parameters
        ----------
        null : float, optional
            The value under the hypothesis, in the table's units. By default it is 0 on the model's scale, which for a
            probability under the logit link is 0.5. An explicit 0 means the same if no mean could be 0.
        alternative : {"two-sided", "greater", "less"}
            A one-sided test has a one-sided interval.
        within : float, optional
            A margin. A small p then shows that the value is within it of `null`, by two one-sided tests; or with
            "greater", that it is over `null` less the margin, which is non-inferiority.
        adjust : {"none", "mvt", "holm", "bonferroni", "sidak", "fdr"}
            Over all the rows.

        Examples
        --------
        >>> fit.emtrends("age", "sex").test()
        >>> fit.emtrends("age", "sex").test(within=0.1)
        """
        method = adjustment_named(adjust)
        if method == "tukey":
            raise CrossedError("Tukey's method is for pairs(). For the means themselves, use adjust='mvt'.")
        functions, scale = self._on_scale_of_tests()
        _check_hypothesis(null, within)
        functions = functions.in_full
        table = functions.table(self.index, self.alpha)
        centre, margin = null or 0.0, within
        if scale:
            with np.errstate(all="ignore"):
                if null == 0 and not (scale.forward and np.isfinite(scale.forward(np.zeros(1)))):
                    null = None  # No mean can be zero, so this is the model's zero.
                is_default = null is None and within is None
                null = scale.inverse(np.zeros(1)).item() if null is None else null
                is_falling = (scale.slope(table.estimate.to_numpy()) < 0).any()
            if is_falling and alternative != "two-sided":
                raise CrossedError("This scale reverses the means' order. Test one side before back_transform().")
            if not is_default:
                centre, margin = _on_model_scale(scale, null, within)
        families = np.zeros(len(self.index), dtype=int)
        table, remarks = adjusted_table(table, functions, families, method, alternative, centre, margin, self.alpha)
        notes = [*self.notes, *_hypothesis_notes(null or 0.0, within), *remarks]
        return noted(scale.applied_to(table) if scale else table, notes)

    def joint_tests(self) -> pd.DataFrame:
        """F tests of the factors and their interactions, within each level of `by`: `num_df, den_df, F, p`.

        They are on the model's own scale, also after `back_transform`.

        Examples
        --------
        >>> fit.emmeans(["density", "frequency"], by="task").joint_tests()
        """
        tests = []
        labels = []
        notes = list(self.notes)
        functions = self.functions.in_full
        tester = Tester(self.fit, functions.uncertainty)
        for places, levels in self._families():
            for term, weights in joint_weights(levels, self.grid.nests):
                rows, offset = functions.take(places).combined(weights).estimable_part()
                test = tester.f_test(rows, -offset)
                if len(rows) < weights.shape[0]:
                    notes.append(f"Empty cells leave only a part of {term} to test, or none.")
                if test.num_df:
                    tests.append(test)
                    labels.append((term, places[0]))
        if not tests and len(self.index) > len(list(self._families())):
            what = "slopes" if self.slope_in else "means"
            raise CrossedError(
                f"There is nothing to test: in this model the {what} cannot differ by {', '.join(self.factors)}, "
                "or empty cells leave no difference estimable."
            )
        return noted(pd.DataFrame(tests, self._labelled("term", labels), FTest._fields), dict.fromkeys(notes))

    def letters(self, adjust: Adjustment = "tukey") -> pd.DataFrame:
        """`table` with a column of `letters`: within a level of `by`, means that share none differ at `alpha`.

        Parameters
        ----------
        adjust : str
            As for `pairs`, on whose tests on the model's own scale the letters rest.

        Examples
        --------
        >>> fit.emmeans("variety").letters()
        """
        pairs = replace(self, scale=None).pairs(adjust)
        differ = pairs.p.to_numpy() < self.alpha
        table = self.table
        letters: list[str] = []
        for places, _ in self._families():
            own, differ = np.split(differ, [len(places) * (len(places) - 1) // 2])
            letters += compact_letters(table.estimate.where(table.se.notna()).to_numpy()[places], own)
        meaning = f"Means that share a letter were not shown to differ at the level {self.alpha:g}."
        return noted(table.assign(letters=letters), [*pairs.attrs["notes"], meaning])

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
        notes = [*pairs.attrs["notes"], f"The SD is {sigma:.4g}, on {degrees:.4g} df."]
        return noted(table.drop(columns=["t", "p"]), notes)

    def plot(
        self,
        x: str | None = None,
        trace: Names = None,
        panel: Names = None,
        *,
        data: str | None = None,
        ax: Axes | None = None,
    ) -> Figure:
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

    def _contrasted(
        self,
        choose: Callable[..., Weights],
        method: str,
        across_by: bool,
        alternative: str,
        null: float | None,
        ratios: bool,
        within: float | None,
    ) -> pd.DataFrame:
        labels = []
        matrices = []
        for places, levels in self._families():
            names, matrix = choose(levels, sign="/" if ratios else "-")
            labels += [(name, int(places[0])) for name in names]
            matrices.append(matrix)
        index = self._labelled("contrast", labels)
        families = np.array([0 if across_by else place for _, place in labels])
        if method == "tukey" and (within is not None or (across_by and len(matrices) > 1)):
            method = "sidak"
        if method == "mvt" and not across_by:
            families = self._curves()[families]
        functions, notes = self._on_scale_of_contrasts(ratios)
        weights = sparse.block_diag(matrices, format="csr")
        functions = functions.combined(weights)
        table = functions.table(index, self.alpha)
        if self.is_on_response_scale or (self.scale and not ratios):
            # At the end of its range a mean has no slope, but it is not known for that.
            table["se"] = table.se.mask(abs(weights) @ self.functions.is_unbounded > 0)
        _check_hypothesis(null, within, ratios)
        centre, margin = null or 0.0, within
        if ratios:
            centre, margin = np.log(null or 1.0), within and np.log(within)
        table, remarks = adjusted_table(table, functions, families, method, alternative, centre, margin, self.alpha)
        notes = [*self.notes, *notes, *_hypothesis_notes(null, within), *remarks]
        table = noted(exponential(1.0).applied_to(table) if ratios else table, notes)
        level = 1 - self.alpha * (2 if within and alternative == "two-sided" else 1)
        return Contrasts.of(table, self, float(ratios) if null is None else null, ratios, level)


def _check_hypothesis(null: float | None, within: float | None, ratios: bool = False) -> None:
    if null is not None and (np.ndim(null) or not np.isfinite(null) or (ratios and null <= 0)):
        raise CrossedError(f"null must be one number, and with ratios=True a positive one, not {null!r}.")
    if within is not None and (np.ndim(within) or not ratios < within < np.inf):
        raise CrossedError(f"within must be a positive number, and with ratios=True one over 1, not {within!r}.")


def _hypothesis_notes(null: float | None, within: float | None) -> list[str]:
    values = {"null value": null, "margin": within}
    return [f"The {name} is {value:g}." for name, value in values.items() if value is not None]


def _on_model_scale(scale: BackTransform, null: float, within: float | None) -> tuple[float, float | None]:
    """The centre and the margin that stand for a hypothesis on the data's scale."""
    if scale.forward is None:
        raise CrossedError("With this response, test the means before back_transform(), in the model's units.")
    with np.errstate(all="ignore"):
        ends = scale.forward(null + np.array([-1, 1]) * (within or 0.0))
    if not np.isfinite(ends).all():
        bounds = f"{null:g}" if within is None else f"{null:g} ± {within:g}"
        raise CrossedError(f"A mean of {scale.name} cannot reach {bounds}. Give null a value that it could have.")
    return ends.mean(), within and np.ptp(ends) / 2


class MeansMethods:
    # It takes `factors, by, at, ddf, alpha`, and the other options of `Means.of`.
    _means: Callable[..., MarginalMeans]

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
        factors, by, at, ddf, alpha
            As for `emmeans`. Every row takes each value of the first three, and keeps its other columns and its offset.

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
