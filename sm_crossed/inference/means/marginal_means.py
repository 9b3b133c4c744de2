"""Estimated marginal means and trends, and the tests that follow them up."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from scipy import sparse

from ...fit.fitted import Fitted
from ...support.choices import Adjustment
from ...support.display import Displayed, noted
from ...support.errors import CrossedError
from ...support.types import Floats, Indices, record
from ..coefficients import check_alpha, t_tests
from ..tests.f_tests import FTest, Tester
from .axes import reference_grid
from .functions import BackTransform, MeanFunctions, back_transform_of, exponential, mean_functions, random_terms_of
from .grid import Grid
from .multiplicity import adjusted_table, adjustment_named, compact_letters
from .weights import Weights, joint_weights, weights_for

Names = str | Sequence[str] | None
TYPICAL_LEVEL = (
    "These are for a typical level, whose other random effects are zero, and are not the population's means."
)


@record
class MarginalMeans(Displayed):
    """Means, or slopes in a covariate, for each combination of `factors` within each combination of `by`.

    `notes` say what was averaged over, and every table shows them.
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
    ) -> Self:
        check_alpha(alpha)
        if not names_in(factors):  # With nothing to compare within the levels of `by`, they are what is compared.
            factors, by = by, None
        by = names_in(by)
        named = [*(name for name in names_in(factors) if name not in by), *by]
        if len(set(named)) < len(named) or (by and named == by):
            raise CrossedError("Name at least one predictor outside of by=, and each only once.")
        random = random_terms_of(fit.recipe, named)
        grid = reference_grid(fit.design, named, {} if at is None else at, weights, random, slope_in)
        # The parents of a nested factor are shown too, before those in `by`, so that a family's rows are together.
        factors = [name for name in grid.shown if name not in by]
        grid = replace(grid, shown=[*factors, *by])
        functions = mean_functions(fit, grid, random, slope_in, ddf)
        notes = [*grid.notes(slope_in), *functions.notes]
        return cls(fit, grid, functions, grid.index(), factors, by, alpha, notes, slope_in)

    @property
    def table(self) -> pd.DataFrame:
        """`estimate, se, df, lower, upper`, a row a mean."""
        table = self.functions.table(self.index, self.alpha).drop(columns=["t", "p"])
        return noted(self.scale.applied_to(table) if self.scale else table, self.notes)

    @property
    def response_name(self) -> str:
        """What the means are of, on the scale that they have."""
        if self.scale:
            return self.scale.name
        name = self.fit.recipe.outcome_name
        link = "latent" if self.fit.recipe.has_thresholds else self.fit.link.name
        return name if link == "identity" else f"{name} ({link} scale)"

    @property
    def title(self) -> str:
        return "Marginal means" if self.slope_in is None else f"Slopes in {self.slope_in}"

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
        scale = back_transform_of(self.fit, transformation)
        notes = self.notes
        if self.fit.link.name != "identity" and self.scale is None:
            notes = [*notes, TYPICAL_LEVEL]
        return replace(self, scale=scale, notes=notes)

    def pairs(
        self, adjust: Adjustment = "tukey", *, reverse: bool = False, across_by: bool = False, ratios: bool = False
    ) -> pd.DataFrame:
        """Each difference of two means, within each level of `by`: `estimate, se, df, t, p, lower, upper`.

        Parameters
        ----------
        adjust : {"tukey", "mvt", "holm", "bonferroni", "sidak", "fdr", "none"}
            Tukey's method is for one family of pairs. Across `by` it becomes Šidák's, as in R's emmeans.
        reverse : bool
            Later minus earlier, in place of earlier minus later.
        across_by : bool
            Adjust over all rows, in place of within each level of `by`.
        ratios : bool
            Ratios, where the scale is a logarithm, or odds ratios.

        Examples
        --------
        >>> fit.emmeans("dose", by="sex").pairs("holm", across_by=True)
        """
        method = self._for_pairs(adjustment_named(adjust), across_by)
        choose = partial(weights_for, request="pairwise", reverse=reverse)
        return self._contrasted(choose, method, across_by, "two-sided", None, ratios)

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
        across_by, ratios : bool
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
            method = self._for_pairs(method, across_by)
        choose = partial(weights_for, request=weights, control=control)
        return self._contrasted(choose, method, across_by, alternative, null, ratios)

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

    def _for_pairs(self, method: str, across_by: bool) -> str:
        is_several_sets = across_by and len(list(self._families())) > 1
        return "sidak" if method == "tukey" and is_several_sets else method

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

    def _contrasted(
        self,
        choose: Callable[..., Weights],
        method: str,
        across_by: bool,
        alternative: str,
        null: float | None,
        ratios: bool,
    ) -> pd.DataFrame:
        labels = []
        matrices = []
        for places, levels in self._families():
            names, matrix = choose(levels, sign="/" if ratios else "-")
            labels += [(name, int(places[0])) for name in names]
            matrices.append(matrix)
        index = self._labelled("contrast", labels)
        families = np.array([0 if across_by else place for _, place in labels])
        functions, notes = self._on_scale_of_contrasts(ratios)
        weights = sparse.block_diag(matrices, format="csr")
        functions = functions.combined(weights)
        centre = 0.0
        if null is not None:
            if np.ndim(null) or (ratios and null <= 0):
                raise CrossedError(f"null must be one number, and with ratios=True a positive one, not {null!r}.")
            centre = np.log(null) if ratios else null
            notes.append(f"The null value is {null:g}.")
        rows = functions.fitted_rows()

        def covariance(tested: Indices) -> Floats:
            return functions.uncertainty.covariance_of(rows[tested])

        table = t_tests(functions.uncertainty, rows, index, self.alpha, functions.offset)
        if self.scale and not ratios:  # At the end of its range a mean has no slope, but it is not known for that.
            table.loc[abs(weights) @ self.functions.is_unbounded > 0, "se"] = np.nan
        table, remarks = adjusted_table(table, families, method, alternative, centre, self.alpha, covariance)
        return noted(exponential(1.0).applied_to(table) if ratios else table, [*self.notes, *notes, *remarks])

    def _on_scale_of_contrasts(self, ratios: bool) -> tuple[MeanFunctions, list[str]]:
        """The functions whose differences are wanted, and what to say of them."""
        functions = self.functions.in_full
        if ratios:
            scale = self.scale or self.back_transform().scale
            if scale is None or scale.ratio is None:
                raise CrossedError(f"Ratios are for logarithms and log odds, not for {self.response_name}.")
            natural_logs = functions.combined(scale.log_base * sparse.eye_array(len(self.index), format="csr"))
            return natural_logs, [f"Estimates are {scale.ratio}s of {scale.name}, tested on the log scale."]
        if self.scale:
            return functions.tangent_to(self.scale), [f"Estimates are of {self.scale.name}, by the delta method."]
        return functions, [] if self.fit.link.name == "identity" else [f"Estimates are of {self.response_name}."]


def names_in(names: Names) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)
