"""A set of marginal means or trends: its table, its families of comparisons, and the scales on which it is tested."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from scipy import sparse

from ...fit.fitted import Fitted
from ...support import CrossedError, Displayed, Indices, collected_notes, noted, record
from ..coefficients import check_alpha
from .axes import reference_grid, with_lags_as_columns
from .functions import BackTransform, MeanFunctions, back_transform_of, exponential, mean_functions, random_terms_of
from .grid import Grid, distinct
from .population import RowGrid, population_functions, population_variables

Names = str | Sequence[str] | None
TYPICAL_LEVEL = (
    "These are for a typical level, whose other random effects are zero, and are not the population's means."
)


@record
class Means(Displayed):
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
        ddf: str,
        alpha: float,
        weights: str = "equal",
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
        others = [self.index.get_level_values(name) for name in self.by if name not in along]
        return distinct(others, len(self.index))[1]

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
            if self.slope_in or (functions.table(self.index, self.alpha).estimate <= 0).any():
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


def names_in(names: Names) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)
