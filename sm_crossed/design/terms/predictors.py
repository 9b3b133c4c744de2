"""A model is named predictors, and a predictor is a list of terms: its fixed effects, and then its random terms."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from ...covariance import Structure, Unstructured, kinds, structure_named
from ...formula import INTERCEPT, BarTerm, Term, variables_of
from ...support import DataError, Floats, IdentifiabilityWarning, Indices, Mask, limits, record, warn
from ...support.basis import Basis, orthonormalise
from ..coding.columns import Coding, Effect, choose_coding, effects_of
from ..tables.values import Values, examples
from .groupings import Grouping
from .times import ResidualRows

# The other predictors are "dispersion", "zero_inflation" and "hurdle".
MEAN = "mean"
_SPLINE = re.compile(r"\b(cc|cr|te|bs|ns)\(")


@record
class Observations:
    """A model's variables on its fitted rows, as plain arrays with a first axis of rows. Terms make columns of them."""

    response: Floats
    trials: Floats | None
    weights: Floats | None
    # Each variable by its text: numbers (rows, columns), or labels.
    values: dict[str, Values]
    # By the name of each grouping factor, the rows' levels (rows, memberships).
    codes: dict[str, Indices]
    # By the same names, the weights of multiple membership, or the entries of a component with arbitrary columns.
    entries: dict[str, Floats]
    # By the name of each predictor.
    offsets: dict[str, Floats | None]
    residual: ResidualRows | None = None

    def take(self, rows: Indices) -> "Observations":
        def taken(values: Any) -> Any:
            if isinstance(values, dict):
                return {name: taken(one) for name, one in values.items()}
            if isinstance(values, ResidualRows):
                return ResidualRows(**taken(vars(values)))
            return None if values is None else values[rows]

        return Observations(**taken(vars(self)))


@record
class TermRows:
    """A term on the fitted rows: each row's level and values, and their basis if they are fixed or freely correlated.

    `codes` is (rows, levels of a row): none for fixed effects, and mostly one. With several, `values` has an entry for
    each, which with multiple membership is the term's one column times the row's `member_weights`.
    """

    codes: Indices
    values: Floats
    basis: Basis | None = None
    member_weights: Floats | None = None


class ModelTerm(ABC):
    """One summand of a predictor: the `kept` columns of a `coding`, which have these `names`.

    Its effects are parameters if it is fixed, and are otherwise integrated out. Unless it is
    `in_population_mean` they are noise, which population predictions leave out and simulations draw anew.
    Each subclass has its saved form in `saving/fields.py`.
    """

    coding: Coding | None
    kept: Indices
    names: tuple[str, ...]
    in_population_mean: ClassVar[bool]

    @property
    def variables(self) -> list[str]:
        """Those whose values its columns need."""
        return self.coding.variables if self.coding else []

    @property
    def owners(self) -> list[Term]:
        """The formula's term that each kept column belongs to."""
        return [self.coding.term_of_column[column] for column in self.kept] if self.coding else []

    def columns(self, values: Mapping[str, Values], rows: int) -> Floats:
        """The kept columns (rows, names), on the fitted rows or on new ones."""
        assert self.coding is not None
        columns = self.coding.matrix(values, rows)
        return columns[:, self.kept] if len(self.kept) < len(self.coding.names) else columns

    @abstractmethod
    def on_rows(self, observed: Observations, root_weights: Floats | None, predictor: str) -> tuple[Self, TermRows]:
        """The term without the columns that these rows leave undetermined, which it warns of, and its arrays."""

    def _basis(self, columns: Floats, values: Mapping[str, Values], root_weights: Floats | None) -> Basis:
        coding = self.coding
        assert coding is not None
        return orthonormalise(columns, root_weights, lambda: coding.centred_shares(values)[self.kept])


@record
class FixedTerm(ModelTerm):
    """A predictor's fixed effects. `null_space` (all columns, dropped) is what the dropped columns leave unknown.

    If it `has_thresholds`, those take the place of its intercept, which is coded but not kept.
    """

    coding: Coding
    kept: Indices
    null_space: Floats
    has_thresholds: bool = False
    in_population_mean = True

    @classmethod
    def whole(cls, coding: Coding, has_thresholds: bool = False) -> Self:
        """With all of its columns, before the rows have shown any to be redundant."""
        width = len(coding.names)
        return cls(coding, np.arange(int(has_thresholds), width), np.empty((width, 0)), has_thresholds)

    @cached_property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(self.coding.names[column] for column in self.kept)

    @property
    def dropped(self) -> list[str]:
        """The columns that the earlier ones determine."""
        return np.delete(self.coding.names, self.with_intercept().kept).tolist()

    def with_intercept(self) -> Self:
        """With a column of ones in place of any thresholds."""
        return replace(self, kept=np.append(0, self.kept), has_thresholds=False) if self.has_thresholds else self

    def estimable(self, rows: Floats) -> Any:
        """Which combinations (rows, all columns) the data determine."""
        sizes = abs(rows)
        slack = 1e-6 * (sizes @ abs(self.null_space)) + 1e-12 * sizes.max(axis=1, keepdims=True, initial=0)
        return ~(abs(rows @ self.null_space) > slack).any(axis=1)

    def on_rows(self, observed: Observations, root_weights: Floats | None, predictor: str) -> tuple[Self, TermRows]:
        limits.require_at_most(len(self.coding.names), limits.FIXED_COLUMNS, "The fixed part", "columns")
        term = self.with_intercept()
        columns = term.columns(observed.values, len(observed.response))
        basis = term._basis(columns, observed.values, root_weights)
        if len(basis.kept) < len(term.kept):
            # A smooth's trend is often another term's too, as in x + s(x), and the fitted curve is then the same.
            trends = self.coding.smooth_part.names
            if dropped := [name for name in np.delete(term.names, basis.kept).tolist() if name not in trends]:
                _note_dropped(dropped, predictor)
            columns = columns[:, basis.kept]
            unknown = np.zeros((len(self.coding.names), basis.null_space.shape[1]))
            unknown[term.kept] = basis.null_space
            term = replace(term, kept=term.kept[basis.kept], null_space=np.hstack([term.null_space, unknown]))
        if self.has_thresholds:
            # The intercept has done its work: the other columns' basis is centred, and none of them is constant.
            term = replace(term, kept=term.kept[1:], has_thresholds=True)
            columns = columns[:, 1:]
            basis = replace(basis, transform=basis.transform[1:, 1:], columns=basis.columns[:, 1:])
        basis = replace(basis, kept=term.kept, null_space=term.null_space)
        return term, TermRows(np.empty((len(columns), 0), dtype=int), columns, basis)


def _note_dropped(dropped: Sequence[str], predictor: str) -> None:
    place = "the fixed effects" if predictor == MEAN else f"the {predictor} formula"
    advice = "Look for a duplicated predictor or an empty cell."
    if all(map(_SPLINE.search, dropped)):
        advice = (
            "A spline's columns can add up to an intercept or a line that the model already has, and the fitted curve "
            "is then the same. In cc(), cr() and te(), constraints='center' leaves out the intercept."
        )
    cause = f"the earlier columns determine {'them' if len(dropped) > 1 else 'it'}"
    warn(f"Dropped {examples(dropped, 8)} from {place}: {cause}. {advice}", IdentifiabilityWarning)


@record
class GroupedTerm(ModelTerm):
    """Columns whose effects vary by the level of a `grouping`, and which the engine integrates out.

    `origin` is "bar", "re" (for `re_formula`) or "vc" (for the variance `component`).
    A component with arbitrary columns has no `term` or `coding`: each of its columns is a level of its `grouping`.
    `names` are those of the `kept` columns of `coding`. `centred` says how to write its covariates about their
    centres, should its correlations be dropped. In a `predictor` other than the mean, its names start with that one's.
    """

    grouping: Grouping
    names: tuple[str, ...]
    structure: str
    homogeneous: bool
    term: BarTerm | None
    coding: Coding | None
    kept: Indices
    origin: str = "bar"
    component: str = ""
    centred: dict[str, str] = field(default_factory=dict)
    predictor: str = MEAN
    in_population_mean = False
    is_smooth = False

    @property
    def prefix(self) -> str:
        return "" if self.predictor == MEAN else f"{self.predictor}: "

    def in_predictor(self, name: str) -> Self:
        """A term that was built as the mean's."""
        prefix = (term := replace(self, predictor=name)).prefix
        component = self.component and prefix + self.component
        return replace(term, names=tuple(prefix + column for column in self.names), component=component)

    @property
    def is_recoded(self) -> bool:
        """Whether `||` or `simplify()` may have centred its columns, so that names do not match the fixed effects'."""
        if self.term is None:
            return False
        names = variables_of(self.term.terms)
        if any(name.startswith(("center(", "contrasts(")) for name in names):
            return True
        has_centred_factor = self.coding is not None and any(block.exchangeable for block in self.coding.blocks)
        return has_centred_factor or (self.term.double_bar and any(name.startswith("I(") for name in names))

    @cached_property
    def effects(self) -> list[Effect]:
        """The sets of kept columns that have one variance, unless the term is `homogeneous`."""
        if self.coding is None:
            return [Effect(self.names[0], (self.component,), (0,))]
        names = dict(zip(self.kept.tolist(), self.names, strict=True))
        effects = []
        for effect in effects_of(self.coding):
            present = [column for column in effect.columns if column in names]
            if present:
                name = self.prefix + effect.name if len(effect.columns) > 1 else names[present[0]]
                effects.append(effect._replace(name=name))
        return effects

    @cached_property
    def variance_names(self) -> tuple[str, ...]:
        """For each kept column, the name of its variance: its own name, unless it shares one."""
        if self.coding is None or not any(block.exchangeable for block in self.coding.blocks):
            return self.names
        names = {column: effect.name for effect in self.effects for column in effect.columns}
        return tuple(names[column] for column in self.kept.tolist())

    @cached_property
    def covariance_structure(self) -> Structure:
        if self.grouping.series:
            return self.grouping.series.structure
        shared = None if self.variance_names == self.names else self.variance_names
        rank = self.term.rank if self.term else 0
        return structure_named(self.structure, len(self.names), self.homogeneous, shared, rank)

    def on_rows(self, observed: Observations, root_weights: Floats | None, predictor: str) -> tuple[Self, TermRows]:
        codes = observed.codes[self.grouping.name]
        entries = observed.entries.get(self.grouping.name)
        if self.coding is None:
            return self, TermRows(codes, observed.entries[self.grouping.name])
        width = len(self.coding.names)
        limits.require_memory(6.0 * len(codes) * width, f"The term {self} has {width} columns.")
        columns = self.columns(observed.values, len(codes))
        basis = None
        usable = np.arange(len(self.names))
        if self.covariance_structure.is_free:
            basis = self._basis(columns, observed.values, root_weights)
            usable = basis.kept
        elif not kinds()[self.structure].is_ordered:  # There, a column of zeros keeps later times in their places.
            usable = np.flatnonzero(columns.any(axis=0))
        if not len(usable):
            raise DataError(f"The columns of {self} are zero in all the fitted rows. Remove the term.")
        term = self
        if len(usable) < len(self.names):
            dropped = examples([name for column, name in enumerate(self.names) if column not in usable])
            cause = "it is zero, or the term's other columns determine it"
            warn(f"Dropped {dropped} from {self}: {cause}.", IdentifiabilityWarning)
            term = self.with_columns(usable)
            columns = columns[:, usable]
        if self.grouping.membership is None:
            return term, TermRows(codes, columns, basis)
        return term, TermRows(codes, columns * entries, member_weights=entries)

    def with_columns(self, places: Indices) -> Self:
        return replace(self, names=tuple(self.names[place] for place in places), kept=self.kept[places])

    def __str__(self) -> str:
        return f"the variance component {self.component!r}" if self.component else f"{self.prefix}{self.term}"


@record
class PredictorRows:
    """A predictor on the fitted rows: its fixed `columns` and their `basis`, each `random` term, and any `offset`."""

    columns: Floats
    basis: Basis
    random: tuple[TermRows, ...]
    offset: Floats | None


@record
class Predictor:
    """The sum of its `terms`, and of the variables that are its `offsets`."""

    terms: tuple[FixedTerm, *tuple[GroupedTerm, ...]]
    offsets: tuple[str, ...] = ()

    @property
    def fixed(self) -> FixedTerm:
        return self.terms[0]

    def on_rows(self, observed: Observations, roots: Floats | None, name: str) -> tuple[Self, PredictorRows]:
        terms, (fixed, *random) = zip(*(term.on_rows(observed, roots, name) for term in self.terms), strict=True)
        rows = PredictorRows(fixed.values, fixed.basis, tuple(random), observed.offsets[name])
        return replace(self, terms=terms), rows


def with_columns(part: GroupedTerm, rows: TermRows, kept: Mask) -> tuple[GroupedTerm, TermRows]:
    return part.with_columns(np.flatnonzero(kept)), TermRows(rows.codes, rows.values[:, kept])


def intercept_of(part: GroupedTerm, rows: TermRows) -> tuple[GroupedTerm, TermRows]:
    """A random intercept on the same factor."""
    term = part.term and BarTerm((INTERCEPT,), part.term.group)
    coding = part.coding and choose_coding((INTERCEPT,), {})
    intercept = GroupedTerm(
        part.grouping, ("Intercept",), Unstructured.name, False, term, coding, np.arange(1), part.origin, part.component
    )
    return intercept.in_predictor(part.predictor), TermRows(rows.codes, np.ones((len(rows.codes), 1)))


def times_term(values: Floats, matrix: Floats) -> Floats:
    """A term's values times a matrix of its size. A term of size 1 has a value for each of a row's levels.

    A series has one value, and a second row of the matrix that goes with none.
    """
    return values * matrix[0, 0] if len(matrix) == 1 else values @ matrix[: values.shape[1]]
