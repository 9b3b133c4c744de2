"""A model's variables on its fitted rows: with the recipe, all that is needed to assemble the design."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ..formula import INTERCEPT, Term
from ..support import limits
from ..support.basis import Basis, orthonormalise
from ..support.errors import CrossedError, DataError, IdentifiabilityWarning, Note, collected_notes, warn
from ..support.types import Floats, Indices, record
from .coding.columns import Coding, Subterm, choose_coding
from .recipe import Recipe, Submodel
from .rows import FittedRows
from .source import Source
from .tables.table import is_renumbered
from .tables.values import Values, examples
from .terms.builder import TermRows, assemble_part
from .terms.grouped import GroupedTerm
from .terms.groupings import Grouping
from .terms.times import ResidualRows


@record
class Observations:
    """Plain arrays, each with a first axis of rows. No formula is evaluated to use them."""

    response: Floats
    trials: Floats | None
    offset: Floats | None
    weights: Floats | None
    # Each predictor by its text: numbers (rows, columns), or labels.
    values: dict[str, Values]
    # By the name of each grouping factor, the rows' levels (rows, memberships).
    codes: dict[str, Indices]
    # By the same names, the weights of multiple membership, or the entries of a component with arbitrary columns.
    entries: dict[str, Floats] = field(default_factory=dict)
    submodel_offsets: Mapping[str, Floats | None] = field(default_factory=dict)
    residual: ResidualRows | None = None

    def take(self, rows: Indices) -> "Observations":
        def taken(values: Floats | None) -> Floats | None:
            return None if values is None else values[rows]

        residual = self.residual
        if residual is not None:
            residual = ResidualRows(residual.ids[rows], residual.visits[rows], residual.times[rows], residual.by[rows])
        return Observations(
            response=self.response[rows],
            trials=taken(self.trials),
            offset=taken(self.offset),
            weights=taken(self.weights),
            values={name: values[rows] for name, values in self.values.items()},
            codes={name: codes[rows] for name, codes in self.codes.items()},
            entries={name: entries[rows] for name, entries in self.entries.items()},
            submodel_offsets={name: taken(offset) for name, offset in self.submodel_offsets.items()},
            residual=residual,
        )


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
    rows: FittedRows
    values: dict[str, Values]
    response: Floats
    offset: Floats | None
    weights: Floats | None
    root_weights: Floats | None
    fixed: Floats
    basis: Basis
    parts: tuple[TermRows, ...]
    trials: Floats | None = None
    submodels: dict[str, "SubmodelRows"] = field(default_factory=dict)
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
        could_be_trials = self.recipe.response_form == "numbers" and self.recipe.family in ("binomial", "betabinomial")
        # A binomial's zeros and ones have the same likelihood either way, unless a zero part takes whole rows.
        is_tally = self.recipe.family == "binomial" and not self.submodels and np.isin(self.response, (0, 1)).all()
        return None if could_be_trials and not is_tally else np.rint(weights)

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
        coding = Coding((Subterm(term, term, (None,), (len(names),)),), tuple(names))
        if self.recipe.has_thresholds:
            coding = Coding((Subterm(INTERCEPT, INTERCEPT, (), ()), *coding.blocks), ("Intercept", *names))
        terms = fixed_terms([term], self.recipe.has_thresholds)
        design = self._with_coding(terms, coding, {**self.values, BARE_COLUMNS: matrix})
        return replace(design, source=replace(self.source, is_outdated=True))

    def _with_coding(self, terms: tuple[Term, ...], coding: Coding, values: dict[str, Values]) -> "Design":
        formula = replace(self.recipe.formula, fixed=terms)
        recipe = replace(self.recipe, formula=formula, text=str(formula))
        recipe, fixed, basis = fixed_columns(with_whole_fixed(recipe, coding), values, len(self), self.root_weights)
        return replace(self, recipe=recipe, values=values, fixed=fixed, basis=basis)

    def with_parts(self, parts: Sequence[tuple[GroupedTerm, TermRows]]) -> "Design":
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


def assemble(source: Source, recipe: Recipe, rows: FittedRows, observed: Observations) -> Design:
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


def _part_with_rows(part: GroupedTerm, observed: Observations, roots: Floats | None) -> tuple[GroupedTerm, TermRows]:
    codes = observed.codes[part.grouping.name]
    if part.coding is None:
        return part, TermRows(codes, observed.entries[part.grouping.name])
    part, rows = assemble_part(part, codes, observed.values, roots)
    if part.grouping.membership is None:
        return part, rows
    weights = observed.entries[part.grouping.name]
    return part, TermRows(codes, rows.values * weights, member_weights=weights)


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


def selected_rows(source: Source, rows: FittedRows, chosen: Indices) -> tuple[Source, FittedRows]:
    """`chosen` are positions among the fitted rows."""
    places = np.flatnonzero(rows.fitted)[chosen]
    found = {text: values[chosen] for text, values in rows.found.items()}
    if (np.diff(places) > 0).all():
        # A plain selection needs no copy of the table.
        table = rows.table
        fitted = np.zeros(len(table), dtype=bool)
        fitted[places] = True
        source = replace(source, only=fitted)
    else:
        table = rows.table.take(places)
        fitted = np.ones(len(table), dtype=bool)
        simulated = None if source.simulated is None else source.simulated[places]
        components = {name: replace(old, matrix=old.matrix[places]) for name, old in source.components.items()}
        source = replace(
            source, table=table, subset=None, only=None, simulated=simulated, components=components, is_cut=True
        )
    return source, FittedRows(table, rows.scope, rows.variables, found, fitted, rows.missing, rows.weightless)


def with_present_levels(
    recipe: Recipe, observed: Observations, new_codes: Mapping[str, Indices]
) -> tuple[Recipe, Observations]:
    """Each factor with only the levels that have rows. One that is named in `new_codes` has those as its levels."""
    groupings = {}
    codes = {}
    for name, grouping in recipe.groupings.items():
        groupings[name], codes[name] = _renumbered(grouping, observed.codes[name], new_codes.get(name))
    parts = tuple(replace(part, grouping=groupings[part.grouping.name]) for part in recipe.parts)
    residual = recipe.residual
    places = observed.residual
    if residual is not None and places is not None:
        if residual.by is not None and not np.bincount(places.by, minlength=len(residual.by)).all():
            raise DataError(f"These rows leave a level of {residual.by.name!r} in {residual} without data.")
        ids, id_codes = _renumbered(residual.ids, places.ids, new_codes.get(residual.ids.name))
        residual = replace(residual, ids=ids)
        places = replace(places, ids=id_codes)
    return replace(recipe, parts=parts, residual=residual), replace(observed, codes=codes, residual=places)


def _renumbered(grouping: Grouping, codes: Indices, new_codes: Indices | None) -> tuple[Grouping, Indices]:
    if grouping.relatedness is not None:
        return grouping, codes  # A level without rows still links its relatives.
    if new_codes is not None:
        codes = np.reshape(new_codes, codes.shape)
        count = int(codes.max()) + 1
        grouping = replace(grouping, levels=(pd.RangeIndex(count),), cells=np.arange(count)[:, None])
    present = np.bincount(codes.ravel(), minlength=len(grouping)) > 0
    if present.all():
        return grouping, codes
    return replace(grouping, cells=grouping.cells[present]), (np.cumsum(present) - 1)[codes]


_ADVICE = "Drop the incomplete rows first, so that both models are fitted to the same ones."


def check_comparable(first: Design, second: Design) -> Indices:
    """Gives the place in `second` of each row of `first`."""
    if len(first) != len(second):
        raise DataError(f"The fits use different rows: {len(first):,} and {len(second):,} of them. {_ADVICE}")
    order = _matching_rows(first, second)
    if order is None or not _same_groups(first, second, order):
        raise DataError(f"The fits use different rows, though equally many. {_ADVICE}")
    our_response, our_weights = _observed(first)
    their_response, their_weights = _observed(second)
    if not np.allclose(our_response, their_response[order], rtol=1e-12, atol=0):
        names = dict.fromkeys(design.recipe.response_name for design in (first, second))
        raise DataError(
            f"The fits have different responses or rows ({' and '.join(names)}), so they cannot be compared."
        )
    if first.recipe.family is None and second.recipe.family is None:
        # The residual variance absorbs the scale of a linear model's weights.
        their_weights = their_weights * our_weights.mean() / their_weights.mean()
    if not np.allclose(our_weights, their_weights[order], rtol=1e-9, atol=0):
        raise DataError("The fits have different weights or numbers of trials, so they cannot be compared.")
    return order


def _observed(design: Design) -> tuple[Floats, Floats]:
    """The response and the weights, with successes out of trials as the proportion and weight that equal them."""
    weights = np.ones(len(design)) if design.weights is None else design.weights
    if design.trials is None:
        return design.response, weights
    return design.response / np.maximum(design.trials, 1), weights * design.trials


def _matching_rows(first: Design, second: Design) -> Indices | None:
    """The place in `second` of each row of `first`, or None if their labels show them to be other rows."""
    in_order = np.arange(len(first))
    if first.index.equals(second.index):
        is_same = not _have_one_table(first, second) or np.array_equal(first.rows.fitted, second.rows.fitted)
        return in_order if is_same else None
    if first.index.is_unique and second.index.is_unique and first.index.isin(second.index).all():
        return np.asarray(second.index.get_indexer(first.index))
    return in_order if is_renumbered(first.index) or is_renumbered(second.index) else None


def _have_one_table(first: Design, second: Design) -> bool:
    return bool(first.rows.table.index.equals(second.rows.table.index))


def _same_groups(first: Design, second: Design, order: Indices) -> bool:
    """Rows that lost their labels to reset_index are known by their response and the factors that both fits use."""
    if _have_one_table(first, second) and not first.index.equals(second.index):
        return bool(np.array_equal(first.rows.fitted, second.rows.fitted))
    for name in _grouping_variables(first) & _grouping_variables(second):
        ours, _ = pd.factorize(first.rows.group(name).codes)
        theirs, _ = pd.factorize(second.rows.group(name).codes[order])
        if not np.array_equal(ours, theirs):
            return False
    return True


def _grouping_variables(design: Design) -> set[str]:
    return {name for part in design.recipe.parts if part.origin == "bar" for name in part.grouping.variables}


@record
class SubmodelRows:
    """A submodel on the fitted rows: its kept `columns` (rows, columns), their unweighted basis, and any `offset`."""

    columns: Floats
    basis: Basis
    offset: Floats | None


def whole_submodel(coding: Coding, offsets: tuple[str, ...] = ()) -> Submodel:
    """With all of its columns, before the rows have shown any to be redundant."""
    width = len(coding.names)
    return Submodel(coding, np.arange(width), np.empty((width, 0)), offsets)


def with_whole_fixed(recipe: Recipe, coding: Coding) -> Recipe:
    """With all of this coding's columns as the fixed part, but for an intercept that thresholds replace."""
    width = len(coding.names)
    kept = np.arange(1 if recipe.has_thresholds else 0, width)
    return replace(recipe, fixed=coding, kept=kept, null_space=np.empty((width, 0)))


def independent_columns(
    submodel: Submodel, values: Mapping[str, Values], rows: int, root_weights: Floats | None = None
) -> tuple[Submodel, Floats, Basis]:
    """The submodel without the columns that earlier ones determine, the rest (rows, kept), and their basis."""
    coding = submodel.coding
    limits.require_at_most(len(coding.names), limits.FIXED_COLUMNS, "The fixed part", "columns")
    columns = coding.matrix(values, rows)
    if len(submodel.kept) < len(coding.names):
        columns = columns[:, submodel.kept]
    basis = orthonormalise(columns, root_weights, lambda: coding.centred_shares(values)[submodel.kept])
    if len(basis.kept) < len(submodel.kept):
        columns = columns[:, basis.kept]
        unknown = np.zeros((len(coding.names), basis.null_space.shape[1]))
        unknown[submodel.kept] = basis.null_space
        null_space = np.hstack([submodel.null_space, unknown])
        submodel = replace(submodel, kept=submodel.kept[basis.kept], null_space=null_space)
    return submodel, columns, replace(basis, kept=submodel.kept, null_space=submodel.null_space)


def fixed_columns(
    recipe: Recipe, values: Mapping[str, Values], rows: int, root_weights: Floats | None
) -> tuple[Recipe, Floats, Basis]:
    """As `independent_columns`, for the fixed part."""
    kept = np.append(0, recipe.kept) if recipe.has_thresholds else recipe.kept
    _, columns, basis = independent_columns(Submodel(recipe.fixed, kept, recipe.null_space), values, rows, root_weights)
    if recipe.has_thresholds:
        # The intercept has done its work: the other columns' basis is centred, and none of them is constant.
        columns = columns[:, 1:]
        basis = replace(basis, kept=basis.kept[1:], transform=basis.transform[1:, 1:], columns=basis.columns[:, 1:])
    return replace(recipe, kept=basis.kept, null_space=basis.null_space), columns, basis
