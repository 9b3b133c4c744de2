"""Estimated marginal means and trends, and the tests that follow them up."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from scipy import sparse

from ...families.outcomes import distinct_rows
from ...fit.fitted import Fitted
from ...support.choices import Adjustment
from ...support.display import Displayed, noted
from ...support.errors import CrossedError, collected_notes
from ...support.types import Floats, Indices, Mask, record
from ..coefficients import check_alpha, t_tests
from ..tests.f_tests import FTest, Tester
from .axes import reference_grid, with_lags_as_columns
from .functions import (
    BackTransform,
    MeanFunctions,
    Moments,
    back_transform_of,
    exponential,
    mean_functions,
    random_terms_of,
)
from .grid import Grid
from .multiplicity import adjusted_table, adjustment_named, compact_letters
from .population import RowGrid, population_functions, population_variables
from .weights import Weights, joint_weights, weights_for

Names = str | Sequence[str] | None
TYPICAL_LEVEL = (
    "These are for a typical level, whose other random effects are zero, and are not the population's means."
)


@record
class MarginalMeans(Displayed):
    """Means, or slopes in a covariate, for each combination of `factors` within each combination of `by`.

    `notes` say what was averaged over, and every table shows them. The means of a `population` have the random effects
    integrated out, on the "grid" or over the fitted "rows".
    """

    fit: Fitted
    grid: Grid
    functions: MeanFunctions
    index: pd.Index
    factors: list[str]
    by: list[str]
    alpha: float
    notes: list[str]
    slope_in: str | None = None
    scale: BackTransform | None = None
    population: Literal["rows", "grid"] | None = None

    @classmethod
    def of(
        cls,
        fit: Fitted,
        factors: Names,
        by: Names,
        at: Mapping[str, Any] | None,
        weights: str,
        ddf: str,
        alpha: float,
        slope_in: str | None = None,
        population: Literal["rows", "grid"] | None = None,
    ) -> Self:
        check_alpha(alpha)
        if not names_in(factors):  # With nothing to compare within the levels of `by`, they are what is compared.
            factors, by = by, None
        by = names_in(by)
        named = [*(name for name in names_in(factors) if name not in by), *by]
        if len(set(named)) < len(named) or (by and named == by):
            raise CrossedError("Name at least one predictor outside of by=, and each only once.")
        design = with_lags_as_columns(fit.design)
        random = random_terms_of(design.recipe, named)
        if population and (noise := [term for place, term in fit.recipe.noise_terms.items() if place in random]):
            raise CrossedError(
                f"The population's means average over {noise[0].grouping.name}. For its levels' own, use emmeans()."
            )
        further = population_variables(fit) if population else ()
        grid = reference_grid(design, named, {} if at is None else at, weights, random, slope_in, further)
        # The parents of a nested factor are shown too, before those in `by`, so that a family's rows are together.
        factors = [name for name in grid.shown if name not in by]
        grid = replace(grid, shown=[*factors, *by])
        if population == "rows":
            grid = RowGrid.of(replace(grid, design=design), list(at or ()), fit.trials)
        if population and not fit.response_model.is_normal:
            functions = population_functions(fit, grid, slope_in, ddf)
        else:
            functions = mean_functions(fit, grid, random, slope_in, ddf)
            if population and slope_in:
                functions = replace(functions, offset=grid.offsets(slope_in))
        notes = [*grid.notes(slope_in), *functions.notes]
        return cls(fit, grid, functions, grid.index(), factors, by, alpha, notes, slope_in, None, population)

    @property
    def moments(self) -> Moments:
        """The estimates, their covariance and their df, before any back-transformation."""
        return self.functions.moments

    def with_moments(self, moments: Moments) -> Self:
        """The same means from other numbers, such as those pooled over several fits.

        Parameters
        ----------
        moments : Moments
            Its `degrees` gives the df of combinations of the means, and `degrees.joint` those of a joint test.

        Examples
        --------
        >>> means.with_moments(means.moments._replace(covariance=robust)).pairs()
        """
        return replace(self, functions=MeanFunctions.of_moments(moments))

    @property
    def is_on_response_scale(self) -> bool:
        """Whether these are a generalised model's population means, which are past its link already."""
        return bool(self.population) and not self.fit.response_model.is_normal

    @property
    def table(self) -> pd.DataFrame:
        """`estimate, se, df, lower, upper`, a row a mean."""
        table = self.functions.table(self.index, self.alpha).drop(columns=["t", "p"])
        if self.scale:
            return noted(self.scale.applied_to(table), self.notes)
        functions, link = self._on_scale_of_tests()
        if link:  # An interval from the link's scale holds only possible means.
            with collected_notes():
                ends = link.applied_to(functions.table(self.index, self.alpha))
            table = table.assign(lower=ends.lower, upper=ends.upper)
        return noted(table, self.notes)

    @property
    def response_name(self) -> str:
        """What the means are of, on the scale that they have."""
        if self.scale:
            return self.scale.name
        name = self.fit.recipe.outcome_name
        link = "latent" if self.fit.recipe.has_thresholds else self.fit.link.name
        return name if link == "identity" or self.population else f"{name} ({link} scale)"

    @property
    def title(self) -> str:
        if self.slope_in is None:
            return "Population means" if self.population else "Marginal means"
        return f"{'Average slopes' if self.population else 'Slopes'} in {self.slope_in}"

    def sections(self) -> list[str | pd.DataFrame]:
        heading = f"{self.title} of {self.response_name}, with {100 * (1 - self.alpha):g}% intervals"
        return [heading, self.table, *filter(None, [" ".join(self.notes)])]

    def back_transform(self, transformation: Literal["log", "log2", "log10", "log1p", "sqrt"] | None = None) -> Self:
        """The means on the data's scale: probabilities, rates, or for a logarithm, geometric means.

        A link is inverted, and so is a response such as `log(rt + 1)` or `-1000 / rt`, just as it is written.

        Parameters
        ----------
        transformation : {"log", "log2", "log10", "log1p", "sqrt"}, optional
            For a column that holds transformed values already.

        Examples
        --------
        >>> fit.emmeans("condition").back_transform().table
        """
        if self.slope_in is not None:
            raise CrossedError(
                f"A slope has no back-transform. Take means at some values of {self.slope_in}, with at=."
            )
        if self.is_on_response_scale:
            return self
        scale = back_transform_of(self.fit, transformation)
        notes = self.notes
        if self.fit.link.name != "identity" and self.scale is None:
            notes = [*notes, TYPICAL_LEVEL]
        return replace(self, scale=scale, notes=notes)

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
        method = self._for_pairs(adjustment_named(adjust), across_by, within)
        choose = partial(weights_for, request="pairwise", reverse=reverse)
        return self._contrasted(choose, method, across_by, "two-sided", None, ratios, within)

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
        if method == "tukey":
            if not isinstance(weights, str) or weights != "pairwise" or alternative != "two-sided":
                raise CrossedError("Tukey's method is for two-sided pairs(). For other contrasts, use adjust='mvt'.")
            method = self._for_pairs(method, across_by, within)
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
            probability under the logit link is 0.5.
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
        centre, margin = null or 0.0, within
        if scale:
            is_default = null is None and within is None
            with np.errstate(all="ignore"):
                null = scale.inverse(np.zeros(1)).item() if null is None else null
                is_falling = (scale.slope(functions.table(self.index, self.alpha).estimate.to_numpy()) < 0).any()
            if is_falling and alternative != "two-sided":
                raise CrossedError("This scale reverses the means' order. Test one side before back_transform().")
            if not is_default:
                centre, margin = _on_model_scale(scale, null, within)
        families = np.zeros(len(self.index), dtype=int)
        table, remarks = self._tested(functions.in_full, self.index, families, method, alternative, centre, margin)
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

    def _for_pairs(self, method: str, across_by: bool, within: float | None) -> str:
        is_several_sets = across_by and len(list(self._families())) > 1
        return "sidak" if method == "tukey" and (is_several_sets or within is not None) else method

    def _families(self) -> Iterator[tuple[Indices, pd.Index]]:
        """For each level of `by`: the places of its means, and their levels of `factors`."""
        if not self.by:
            yield np.arange(len(self.index)), self.index
            return
        starts = np.flatnonzero(~self.index.droplevel(self.factors).duplicated())
        levels = self.index.droplevel(self.by)
        for places in np.split(np.arange(len(self.index)), starts[1:]):
            yield places, levels[places]

    def _labelled(self, name: str, rows: Sequence[tuple[Any, int]]) -> pd.Index:
        """An index from each row's label and the place of a mean in its family."""
        if not rows:
            advice = f"Give {self.factors} several values with at=" if self.factors else "Name a factor for the means"
            raise CrossedError(f"There is nothing to compare. {advice}.")
        labels, places = zip(*rows, strict=True)
        index = pd.Index(labels, name=name)
        families = [self.index.get_level_values(column)[list(places)] for column in self.by]
        return pd.MultiIndex.from_arrays([index, *families]) if self.by else index

    def _curves(self) -> Indices:
        """A code for each mean's level of `by`, in which all the values of a smooth's covariate count as one."""
        recipe = self.fit.recipe
        along = recipe.columns_read(name for term in recipe.smooths.values() for name in term.block.covariates)
        others = [self.index.get_level_values(name).factorize()[0] for name in self.by if name not in along]
        return distinct_rows(np.zeros(len(self.index), dtype=int), *others)[1]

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
        if method == "mvt" and not across_by:
            families = self._curves()[families]
        functions, notes = self._on_scale_of_contrasts(ratios)
        weights = sparse.block_diag(matrices, format="csr")
        functions = functions.combined(weights)
        # At the end of its range a mean has no slope, but it is not known for that.
        has_ends = self.is_on_response_scale or (self.scale and not ratios)
        lost = abs(weights) @ self.functions.is_unbounded > 0 if has_ends else False
        _check_hypothesis(null, within, ratios)
        centre, margin = null or 0.0, within
        if ratios:
            centre, margin = np.log(null or 1.0), within and np.log(within)
        table, remarks = self._tested(functions, index, families, method, alternative, centre, margin, lost)
        notes = [*self.notes, *notes, *_hypothesis_notes(null, within), *remarks]
        table = noted(exponential(1.0).applied_to(table) if ratios else table, notes)
        level = 1 - self.alpha * (2 if within and alternative == "two-sided" else 1)
        return self._contrast_table(table, float(ratios) if null is None else null, ratios, level)

    def _contrast_table(self, table: pd.DataFrame, null: float, ratios: bool, level: float) -> pd.DataFrame:
        """The public class gives it a plot."""
        return table

    def _tested(
        self,
        functions: MeanFunctions,
        index: pd.Index,
        families: Indices,
        method: str,
        alternative: str,
        null: float,
        margin: float | None,
        lost: Mask | bool = False,
    ) -> tuple[pd.DataFrame, list[str]]:
        """Those that are `lost` have no standard error."""
        rows = functions.fitted_rows()

        def covariance(tested: Indices) -> Floats:
            return functions.uncertainty.covariance_of(rows[tested])

        table = t_tests(functions.uncertainty, rows, index, self.alpha, functions.offset)
        table["se"] = np.where(lost, np.nan, table.se)
        return adjusted_table(table, families, method, alternative, null, self.alpha, covariance, margin)

    def _on_scale_of_tests(self) -> tuple[MeanFunctions, BackTransform | None]:
        """The means where their errors are nearest to normal, and the way back to the table's scale."""
        if not self.is_on_response_scale or self.slope_in or self.fit.recipe.has_thresholds:
            return self.functions, self.scale
        link = BackTransform.of_link(self.fit.link, self.response_name)
        return self.functions.in_full.tangent_to(link.reversed), link

    def _on_scale_of_contrasts(self, ratios: bool) -> tuple[MeanFunctions, list[str]]:
        """The functions whose differences are wanted, and what to say of them."""
        functions = self.functions.in_full
        is_as_measured = self.fit.recipe.variables[self.fit.recipe.formula.response].expression.is_column
        if ratios and (self.is_on_response_scale or (self.population and is_as_measured and not self.scale)):
            if self.slope_in or (functions.moments.estimates <= 0).any():
                raise CrossedError("Ratios are for means that are all positive. Leave out ratios=.")
            return functions.tangent_to(exponential(1.0).reversed), ["Estimates are ratios, tested on the log scale."]
        if ratios:
            scale = self.scale or self.back_transform().scale
            if scale is None or scale.ratio is None:
                raise CrossedError(f"Ratios are for logarithms and log odds, not for {self.response_name}.")
            natural_logs = functions.combined(scale.log_base * sparse.eye_array(len(self.index), format="csr"))
            return natural_logs, [f"Estimates are {scale.ratio}s of {scale.name}, tested on the log scale."]
        if self.scale:
            return functions.tangent_to(self.scale), [f"Estimates are of {self.scale.name}, by the delta method."]
        return functions, [] if self.fit.link.name == "identity" else [f"Estimates are of {self.response_name}."]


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


def names_in(names: Names) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)
