"""Everything about a model's columns that outlives its rows, and that codes new data the way the fit did."""

from collections.abc import Iterable, Mapping
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd
import patsy

from ..formula import Formula, RandomTerm, Term, variable_name
from ..support.arrays import Floats, Indices
from ..support.errors import CrossedError, DataError
from ..support.record import record
from .coding import Coding, design_info
from .expressions.variables import Scope, Variable, replay
from .patsy_text import patsy_formula
from .tables.labels import Labels, as_labels, check_same_type, examples
from .tables.table import Table, read_table
from .tables.values import Values, as_numbers


@record
class Grouping:
    """A grouping factor. Each row of `cells` is a level: its place in the `levels` of each of the `variables`."""

    name: str
    variables: Term
    levels: tuple[pd.Index, ...]
    cells: Indices

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def labels(self) -> pd.Index:
        """Parts are joined by colons, and quoted if two levels would otherwise read the same."""
        if len(self.levels) == 1:
            return self.levels[0][self.cells[:, 0]]
        for spelling in (str, repr):
            texts = (np.array([*map(spelling, part.tolist())], dtype=object) for part in self.levels)
            parts = (text[codes] for text, codes in zip(texts, self.cells.T, strict=True))
            labels = pd.Index(reduce(lambda left, right: left + ":" + right, parts))
            if labels.is_unique:
                break
        return labels


@record
class RandomPart:
    """One random term. `origin` is "bar", "re" (for `re_formula`) or "vc" (for the variance `component`).

    A component with arbitrary columns has no `term` or `coding`: each of its columns is a level of its `grouping`.
    """

    grouping: Grouping
    names: tuple[str, ...]
    structure: str
    homogeneous: bool
    term: RandomTerm | None
    coding: Coding | None
    kept: Indices
    origin: str = "bar"
    component: str = ""

    @property
    def owners(self) -> list[Term]:
        """The term that each kept column belongs to."""
        return self.coding.owners(self.kept) if self.coding else []

    def __str__(self) -> str:
        return f"the variance component {self.component!r}" if self.component else str(self.term)


@record
class Recipe:
    """`fixed` codes all the columns, of which the fit has those `kept`; `null_space` is what that leaves unknown.

    `levels` has those of each categorical predictor. `weights` and `offset` name the columns of those arguments.
    """

    formula: Formula
    scope: Scope
    variables: dict[str, Variable]
    levels: dict[str, pd.Index]
    fixed: Coding
    kept: Indices
    null_space: Floats
    weights: str | None
    offset: str | None
    parts: tuple[RandomPart, ...]

    @cached_property
    def names(self) -> list[str]:
        return [self.fixed.names[column] for column in self.kept]

    @property
    def owners(self) -> list[Term]:
        """The term that each kept column belongs to."""
        return self.fixed.owners(self.kept)

    @property
    def dropped(self) -> list[str]:
        return [name for column, name in enumerate(self.fixed.names) if column not in self.kept]

    @property
    def has_offset(self) -> bool:
        return bool(self.offset or self.formula.offsets)

    @property
    def response_name(self) -> str:
        return variable_name(self.formula.response)

    @cached_property
    def groupings(self) -> dict[str, Grouping]:
        return {part.grouping.name: part.grouping for part in self.parts}

    def grouping(self, name: str) -> Grouping:
        for grouping in self.groupings.values():
            if isinstance(name, str) and sorted(name.split(":")) == sorted(grouping.name.split(":")):
                return grouping
        raise CrossedError(f"{name!r} is not a grouping factor of this model. Choose from {list(self.groupings)}.")

    def columns_read(self, variables: Iterable[str]) -> list[str]:
        """The data's columns that these variables read, each once."""
        return list(dict.fromkeys(column for name in variables for column in self.variables[name].expression.columns))

    def values(self, names: Iterable[str], table: Table) -> dict[str, Values]:
        """Predictors on new rows, with factors in the fit's levels."""
        values: dict[str, Values] = {}
        for name in names:
            variable = self.variables[name]
            found = replay(variable, table, self.scope)
            if name in self.levels:
                codes, unseen = as_labels(found).recoded(self.levels[name])
                if unseen:
                    known = examples(self.levels[name].tolist(), 8)
                    raise DataError(f"{variable.name!r} has {examples(unseen)}, but the fit knows only {known}.")
                values[name] = Labels(codes, self.levels[name])
            else:
                values[name] = as_numbers(variable.name, found, "This predictor")
        return values

    def columns(self, coding: Coding, table: Table) -> Floats:
        return coding.matrix(self.values(coding.variables, table), len(table))

    def offsets(self, table: Table) -> Floats:
        """The sum of the formula's `offset()` terms."""
        return sum((v[:, 0] for v in self.values(self.formula.offsets, table).values()), np.zeros(len(table)))  # type: ignore[misc]

    def level_codes(self, grouping: Grouping, table: Table) -> Indices:
        """Each new row's level: -1 where a value is missing, and -2 where the fit has not seen it."""
        found = (replay(self.variables[name], table, self.scope) for name in grouping.variables)
        recoded = [as_labels(values).recoded(levels) for values, levels in zip(found, grouping.levels, strict=True)]
        for name, (_, unseen), levels in zip(grouping.variables, recoded, grouping.levels, strict=True):
            check_same_type(variable_name(name), unseen, levels)
        codes = np.array([part for part, _ in recoded])
        places = pd.MultiIndex.from_arrays(grouping.cells.T).get_indexer(pd.MultiIndex.from_arrays(codes))
        return np.where((codes == -1).any(axis=0), -1, np.where(places < 0, -2, places))

    def estimable(self, rows: Floats) -> Any:
        """Which combinations of all the fixed columns the data determine."""
        slack = 1e-6 * (abs(rows) @ abs(self.null_space)) + 1e-12 * abs(rows).max(axis=1, keepdims=True, initial=0)
        return ~(abs(rows @ self.null_space) > slack).any(axis=1)

    def patsy_formula(self, given: str) -> str:
        """The response and fixed part, spelled so that patsy reads the same columns."""
        return patsy_formula(self.formula, self.variables, given if self.scope.patsy_meanings else None)

    @cached_property
    def design_info(self) -> patsy.DesignInfo:
        def evaluate(name: str, data: Mapping[str, Any]) -> Any:
            values = self.values([name], read_table(data))[name]
            return pd.Categorical.from_codes(values.codes, values.levels) if isinstance(values, Labels) else values

        return design_info(self.fixed, self.kept, self.levels, evaluate)
