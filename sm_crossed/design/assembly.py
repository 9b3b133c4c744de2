"""The design: a model's arrays on its fitted rows, assembled from a recipe and the variables' values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ..formula import INTERCEPT, Term
from ..support.basis import Basis
from ..support.errors import CrossedError, DataError, IdentifiabilityWarning, Note, collected_notes, warn
from ..support.types import Floats, Indices, record
from .coding import Block, Coding, choose_coding
from .columns import SubmodelRows, fixed_columns, independent_columns, with_whole_fixed
from .observations import Observations
from .parts import PartRows, assemble_part
from .random_part import Grouping, RandomPart
from .recipe import Recipe, ResidualRows
from .rows import Rows
from .selection import selected_rows, with_present_levels
from .source import Source
from .tables.labels import examples
from .tables.values import Values

# The one variable of a fixed part that is given as bare columns.
BARE_COLUMNS = "(columns)"
_SPLINE = re.compile(r"\b(cc|cr|te|bs|ns)\(")


@record
class Design:
    """The fitted rows' arrays.

    `response` (rows,) holds numbers, 0 and 1 for Booleans, level codes for labels, or the successes out of `trials`.
    It is NaN if the source has none. `root_weights` are the square roots of `weights` over their mean; a generalised
    model has none. `basis.columns` is root_weights · (fixed - fixed_centre) @ basis.transform.
    `notes` are the warnings that building it called for.
    """

    source: Source
    recipe: Recipe
    rows: Rows
    values: dict[str, Values]
    response: Floats
    offset: Floats | None
    weights: Floats | None
    root_weights: Floats | None
    fixed: Floats
    basis: Basis
    parts: tuple[PartRows, ...]
    trials: Floats | None = None
    submodels: dict[str, SubmodelRows] = field(default_factory=dict)
    residual: ResidualRows | None = None
    notes: tuple[Note, ...] = ()

    def __len__(self) -> int:
        return len(self.response)

    @cached_property
    def index(self) -> pd.Index:
        index = self.rows.table.index
        return index[self.rows.fitted] if len(self) < len(index) else index

    @property
    def offset_or_zero(self) -> Floats:
        return np.zeros(len(self)) if self.offset is None else self.offset

    @property
    def roots_or_one(self) -> Floats:
        return np.ones(len(self)) if self.root_weights is None else self.root_weights

    @property
    def net_response(self) -> Floats:
        return self.response if self.offset is None else self.response - self.offset

    @property
    def mean_weight(self) -> float:
        return 1.0 if self.weights is None else float(self.weights.mean())

    @cached_property
    def counts(self) -> Floats | None:
        """How many equal rows each one stands for (rows,), where a generalised model's weights are frequencies.

        Those are whole weights, unless they are the trials of proportions.
        """
        weights = self.weights
        if weights is None or self.recipe.family is None or not np.allclose(weights, np.rint(weights), rtol=2e-7):
            return None
        could_be_trials = self.recipe.response_form == "numbers"
        if could_be_trials and self.recipe.family == "betabinomial":
            return None
        if could_be_trials and self.recipe.family == "binomial" and not np.isin(self.response, (0, 1)).all():
            return None
        return np.rint(weights)

    @property
    def fixed_centre(self) -> Floats:
        """The columns' means (columns,) where thresholds take the intercept's place, and zeros otherwise."""
        return self.fixed.mean(axis=0) if self.recipe.has_thresholds else np.zeros(self.fixed.shape[1])

    @property
    def observations(self) -> Observations:
        """What `assemble` needs, beside the recipe, to give this design again."""
        pairs = list(zip(self.recipe.parts, self.parts, strict=True))
        entries = {part.grouping.name: rows.values for part, rows in pairs if part.coding is None}
        entries |= {part.grouping.name: rows.member_weights for part, rows in pairs if rows.member_weights is not None}
        return Observations(
            response=self.response,
            trials=self.trials,
            offset=self.offset,
            weights=self.weights,
            values=self.values,
            codes={part.grouping.name: rows.codes for part, rows in pairs},
            entries=entries,
            submodel_offsets={name: rows.offset for name, rows in self.submodels.items()},
            residual=self.residual,
        )

    @property
    def level_codes(self) -> dict[str, Indices]:
        """Each row's level (rows,) of each grouping factor, and of the residual structure's ids, by their names.

        It is for work that takes levels to be independent, and refuses those that are not.
        """
        for name, grouping in self.recipe.groupings.items():
            if grouping.relatedness is not None:
                raise CrossedError(f"This needs independent levels, but those of {name!r} have a known covariance.")
        return {name: self.codes_of(grouping) for name, grouping in self.recipe.factors.items()}

    def codes_of(self, grouping: Grouping) -> Indices:
        """Each row's level of a factor, or of the residual structure's ids."""
        if grouping.name not in self.recipe.groupings and self.residual is not None:
            return self.residual.ids
        if grouping.membership is not None:
            raise CrossedError(f"This needs each row to have one level, but it has several of {grouping.name}.")
        codes = self.observations.codes[grouping.name]
        if codes.shape[1] > 1:
            raise CrossedError(f"The variance component {grouping.name!r} has arbitrary columns, and so no groups.")
        return codes[:, 0]

    def in_fixed_columns(self, position: int) -> Floats:
        """Each of a random term's columns as a combination of the fixed ones (columns, fixed), or zeros if it is none.

        This carries effects on centred columns over to the coefficients that they change.
        """
        rows = self.parts[position]
        if self.recipe.has_thresholds or rows.codes.shape[1] > 1:  # No intercept takes the centres, or no one level.
            return np.zeros((len(self.recipe.parts[position].names), self.fixed.shape[1]))
        columns = rows.values * self.roots_or_one[:, None]
        projections = self.basis.columns.T @ columns
        left = np.linalg.norm(columns - self.basis.columns @ projections, axis=0)
        is_spanned = left <= 1e-9 * np.linalg.norm(columns, axis=0)
        return (self.basis.transform @ projections * is_spanned).T

    def with_fixed(self, terms: Sequence[Term]) -> "Design":
        """With these fixed terms, coded anew. Their variables must be among the model's."""
        terms = fixed_terms(terms, self.recipe.has_thresholds)
        design = self._with_coding(terms, choose_coding(terms, self.values), self.values)
        return replace(design, source=replace(self.source, formula=design.recipe.text))

    def with_columns(self, matrix: Floats, names: Sequence[str]) -> "Design":
        """With a fixed part of bare columns (rows, columns). It can be fitted, but cannot code new rows."""
        term = (BARE_COLUMNS,)
        coding = Coding((Block(term, term, (None,), (len(names),)),), tuple(names))
        if self.recipe.has_thresholds:
            coding = Coding((Block(INTERCEPT, INTERCEPT, (), ()), *coding.blocks), ("Intercept", *names))
        terms = fixed_terms([term], self.recipe.has_thresholds)
        design = self._with_coding(terms, coding, {**self.values, BARE_COLUMNS: matrix})
        return replace(design, source=replace(self.source, is_outdated=True))

    def _with_coding(self, terms: tuple[Term, ...], coding: Coding, values: dict[str, Values]) -> "Design":
        formula = replace(self.recipe.formula, fixed=terms)
        recipe = replace(self.recipe, formula=formula, text=str(formula))
        recipe, fixed, basis = fixed_columns(with_whole_fixed(recipe, coding), values, len(self), self.root_weights)
        return replace(self, recipe=recipe, values=values, fixed=fixed, basis=basis)

    def with_parts(self, parts: Sequence[tuple[RandomPart, PartRows]]) -> "Design":
        """With these random terms, each given with its rows."""
        new = tuple(part for part, _ in parts)
        written = tuple(part.term for part in new if part.origin == "bar" and part.term is not None)
        recipe = replace(self.recipe, formula=replace(self.recipe.formula, random=written), parts=new)
        source = self.source
        if [(part.term, part.names) for part in new] != [(part.term, part.names) for part in self.recipe.parts]:
            source = replace(source, is_outdated=True)
            recipe = replace(recipe, text=str(recipe.formula))
        return replace(self, source=source, recipe=recipe, parts=tuple(rows for _, rows in parts))

    def with_response(self, values: Floats) -> "Design":
        """With a simulated response (rows,), in the form that `response` has."""
        values = np.asarray(values, dtype=float)
        simulated = np.full(len(self.rows.table), np.nan)
        simulated[self.rows.fitted] = values
        return replace(self, response=values, source=replace(self.source, simulated=simulated))

    def take(self, rows: Indices, codes: Mapping[str, Indices] | None = None) -> "Design":
        """With the fitted rows at these positions, which may repeat. Levels that are left without rows are dropped.

        `codes` gives the chosen rows new levels, under names from `level_codes`.
        Raises a DataError if the rows do not determine all of the model's columns.
        """
        if not len(rows):
            raise DataError("No rows are left.")
        source, selected = selected_rows(self.source, self.rows, rows)
        if codes:
            source = replace(source, is_outdated=True)
        recipe, observations = with_present_levels(self.recipe, self.observations.take(rows), codes or {})
        with collected_notes() as lost:
            design = assemble(source, recipe, selected, observations)
        if lost:
            raise DataError(f"These rows do not determine all of the model's effects. {lost[0].message}")
        return design


def fixed_terms(terms: Sequence[Term], has_thresholds: bool) -> tuple[Term, ...]:
    """Thresholds act as an intercept, whether or not the formula has one."""
    if has_thresholds and INTERCEPT not in terms:
        return (INTERCEPT, *terms)
    return tuple(terms)


def assemble(source: Source, recipe: Recipe, rows: Rows, observed: Observations) -> Design:
    """The arrays that a recipe makes of these values. `source` and `rows` are only kept, and nothing is evaluated.

    Columns that the values do not determine are dropped from the recipe, with a warning.
    """
    count = len(observed.response)
    root_weights = None
    if observed.weights is not None and recipe.family is None:
        root_weights = np.sqrt(observed.weights / observed.weights.mean())

    names = recipe.names
    recipe, fixed, basis = fixed_columns(recipe, observed.values, count, root_weights)
    if fixed.shape[1] >= count and recipe.family is None:
        raise DataError(
            f"{len(names):,} fixed effects fit the {count:,} rows exactly, leaving no variance to estimate."
        )
    _note_dropped(names, recipe.names, "the fixed effects")

    submodels = {}
    submodel_rows = {}
    for name, whole in recipe.submodels.items():
        submodels[name], columns, own_basis = independent_columns(whole, observed.values, count)
        submodel_rows[name] = SubmodelRows(columns, own_basis, observed.submodel_offsets.get(name))
        _note_dropped(whole.names, submodels[name].names, f"the {name} formula")

    parts = [_part_with_rows(part, observed, root_weights) for part in recipe.parts]
    return Design(
        source=source,
        recipe=replace(recipe, submodels=submodels, parts=tuple(part for part, _ in parts)),
        rows=rows,
        values=observed.values,
        response=observed.response,
        offset=observed.offset,
        weights=observed.weights,
        root_weights=root_weights,
        fixed=fixed,
        basis=basis,
        parts=tuple(part_rows for _, part_rows in parts),
        trials=observed.trials,
        submodels=submodel_rows,
        residual=observed.residual,
    )


def _part_with_rows(part: RandomPart, observed: Observations, roots: Floats | None) -> tuple[RandomPart, PartRows]:
    codes = observed.codes[part.grouping.name]
    if part.coding is None:
        return part, PartRows(codes, observed.entries[part.grouping.name])
    part, rows = assemble_part(part, codes, observed.values, roots)
    if part.grouping.membership is None:
        return part, rows
    weights = observed.entries[part.grouping.name]
    return part, PartRows(codes, rows.values * weights, member_weights=weights)


def _note_dropped(before: Sequence[str], after: Sequence[str], place: str) -> None:
    if len(after) == len(before):
        return
    kept = set(after)
    dropped = [name for name in before if name not in kept]
    advice = "Look for a duplicated predictor or an empty cell."
    if all(map(_SPLINE.search, dropped)):
        advice = (
            "A spline's columns can add up to an intercept or a line that the model already has, and the fitted curve "
            "is then the same. In cc(), cr() and te(), constraints='center' leaves out the intercept."
        )
    warn(
        f"Dropped {examples(dropped, 8)} from {place}: the earlier columns determine "
        f"{'them' if len(dropped) > 1 else 'it'}. {advice}",
        IdentifiabilityWarning,
    )
