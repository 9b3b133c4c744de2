"""Everything about a model's columns that outlives its rows, and that codes new data the way the fit did."""

from collections.abc import Iterable, Mapping
from dataclasses import field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import patsy

from ..formula import Formula, Term, variable_name
from ..support.errors import CrossedError, DataError
from ..support.types import Floats, Indices, record
from .coding.columns import Coding, design_info
from .expressions.patsy_text import patsy_formula
from .expressions.reading import Scope
from .expressions.variables import Variable
from .tables.table import Table, read_table
from .tables.values import Labels, Values, as_labels, as_numbers, check_same_type, examples
from .terms.grouped import GroupedTerm
from .terms.groupings import Grouping, read_members
from .terms.times import Residual, ResidualRows


@record
class Submodel:
    """A linear predictor beside the mean's, such as that of the dispersion. It has the `kept` columns of `coding`."""

    coding: Coding
    kept: Indices
    null_space: Floats
    offsets: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [self.coding.names[column] for column in self.kept]


@record
class Recipe:
    """`fixed` codes all the columns, of which the fit has those `kept`; `null_space` is what that leaves unknown.

    `levels` has those of each categorical predictor. `weights` and `offset` name the columns of those arguments.
    `response_form` is "numbers", "boolean", "text", "categorical" or "pair"; labels have `response_levels`.
    With thresholds, `fixed` has an intercept that is not kept. `text` is the formula as it was typed.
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
    parts: tuple[GroupedTerm, ...]
    family: str | None = None
    link: str | None = None
    fixed_dispersion: float | None = None
    response_form: str = "numbers"
    response_levels: pd.Index | None = None
    submodels: dict[str, Submodel] = field(default_factory=dict)
    residual: Residual | None = None
    text: str = ""
    own_family: Any = None

    @property
    def has_thresholds(self) -> bool:
        """Whether thresholds between the response's categories take the intercept's place."""
        return self.family == "ordinal"

    @cached_property
    def names(self) -> list[str]:
        return [self.fixed.names[column] for column in self.kept]

    @property
    def owners(self) -> list[Term]:
        """The term that each kept column belongs to."""
        return self.fixed.owners(self.kept)

    @property
    def dropped(self) -> list[str]:
        """The columns that the earlier ones determine."""
        columns = np.arange(1 if self.has_thresholds else 0, len(self.fixed.names))
        return [self.fixed.names[column] for column in np.setdiff1d(columns, self.kept)]

    @property
    def has_offset(self) -> bool:
        return bool(self.offset or self.formula.offsets)

    @property
    def response_name(self) -> str:
        return variable_name(self.formula.response)

    @property
    def outcome_name(self) -> str:
        """What the mean is of. Of a binary response's two labels, it names the one that is modelled."""
        if self.response_levels is None or self.has_thresholds:
            return self.response_name
        return f"P({self.response_name} = {self.response_levels[-1]})"

    @cached_property
    def groupings(self) -> dict[str, Grouping]:
        return {part.grouping.name: part.grouping for part in self.parts}

    @property
    def factors(self) -> dict[str, Grouping]:
        """The grouping factors, then the ids of a residual structure if they are not among those."""
        if self.residual is None or self.residual.ids.name in self.groupings:
            return self.groupings
        return {**self.groupings, self.residual.ids.name: self.residual.ids}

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
            found = variable.on_new_rows(table, self.scope)
            if name in self.levels:
                values[name] = _in_levels(variable.name, found, self.levels[name])
            else:
                values[name] = as_numbers(variable.name, found, "This predictor")
        return values

    def columns(self, coding: Coding, table: Table) -> Floats:
        return coding.matrix(self.values(coding.variables, table), len(table))

    def offsets(self, table: Table) -> Floats:
        """The sum of the formula's `offset()` terms."""
        return self._sum(self.formula.offsets, table)

    def _sum(self, names: Iterable[str], table: Table) -> Floats:
        total = np.zeros(len(table))
        for name in names:
            total += self._numbers(name, table, "An offset")
        return total

    def _numbers(self, name: str, table: Table, role: str) -> Floats:
        variable = self.variables[name]
        return as_numbers(variable.name, variable.on_new_rows(table, self.scope), role)[:, 0]

    def response_on(self, table: Table) -> tuple[Floats, Floats | None]:
        """New rows' response (rows,) in the form of `Design.response`, with NaN where it is missing, and any trials."""
        variable = self.variables.get(self.formula.response)
        if variable is None:
            raise CrossedError("This model was built without a response, so it cannot read one from new rows.")
        found = variable.on_new_rows(table, self.scope)
        if self.response_levels is not None:
            codes = _in_levels(variable.name, found, self.response_levels).codes
            return np.where(codes < 0, np.nan, codes), None
        numbers = as_numbers(variable.name, found, "The response")
        return numbers[:, 0], numbers.sum(axis=1) if self.response_form == "pair" else None

    def submodel_columns(self, name: str, table: Table) -> tuple[Floats, Floats]:
        """A submodel's kept columns (rows, columns) and its offset (rows,). A row that is not estimable is NaN."""
        submodel = self.submodels[name]
        columns = self.columns(submodel.coding, table)
        columns[~_estimable(columns, submodel.null_space)] = np.nan
        return columns[:, submodel.kept], self._sum(submodel.offsets, table)

    def residual_rows(self, table: Table) -> ResidualRows:
        """New rows' places in the residual structure. A code is -1 for a missing value, and -2 for an unseen one.

        A numeric time keeps its value even if the fit has not seen it. Any other unknown time is NaN.
        Rows without a column of ids are of new ones.
        """
        residual = self.residual
        assert residual is not None
        visits, times = residual.place(self.variables[residual.term.time].on_new_rows(table, self.scope))
        has_ids = all(column in table for column in self.columns_read(residual.ids.variables))
        ids = self.level_codes(residual.ids, table) if has_ids else np.full(len(table), -2)
        by = np.zeros(len(table), dtype=int) if residual.by is None else self.level_codes(residual.by, table)
        return ResidualRows(ids, visits, times, by)

    def level_codes(self, grouping: Grouping, table: Table) -> Indices:
        """Each new row's level: -1 where a value is missing, and -2 where the fit has not seen it."""
        if grouping.membership is not None:
            raise CrossedError(f"This needs each row to have one level, but it has several of {grouping.name}.")
        found = (self.variables[name].on_new_rows(table, self.scope) for name in grouping.variables)
        recoded = [as_labels(values).recoded(levels) for values, levels in zip(found, grouping.levels, strict=True)]
        for name, (_, unseen), levels in zip(grouping.variables, recoded, grouping.levels, strict=True):
            check_same_type(variable_name(name), unseen, levels)
        codes = np.array([part for part, _ in recoded])
        places = pd.MultiIndex.from_arrays(grouping.cells.T).get_indexer(pd.MultiIndex.from_arrays(codes))
        return np.where((codes == -1).any(axis=0), -1, np.where(places < 0, -2, places))

    def members(self, grouping: Grouping, table: Table) -> tuple[Indices, Floats]:
        """With multiple membership: new rows' levels, coded as in `level_codes`, and weights (rows, members)."""
        assert grouping.membership is not None
        found = read_members(grouping.membership, lambda text: self.variables[text].on_new_rows(table, self.scope))
        codes, unseen = Labels(found.codes, found.levels).recoded(grouping.labels)
        check_same_type(grouping.name, unseen, grouping.labels)
        return codes, found.weights

    def estimable(self, rows: Floats) -> Any:
        """Which combinations of all the fixed columns the data determine."""
        return _estimable(rows, self.null_space)

    def patsy_formula(self, given: str) -> str:
        """The response and fixed part, spelled so that patsy reads the same columns."""
        return patsy_formula(self.formula, self.variables, given if self.scope.patsy_meanings else None)

    @cached_property
    def design_info(self) -> patsy.DesignInfo:
        def evaluate(name: str, data: Mapping[str, Any]) -> Any:
            values = self.values([name], read_table(data))[name]
            return pd.Categorical.from_codes(values.codes, values.levels) if isinstance(values, Labels) else values

        return design_info(self.fixed, self.kept, self.levels, evaluate)


def _in_levels(name: str, found: Any, levels: pd.Index) -> Labels:
    codes, unseen = as_labels(found).recoded(levels)
    if unseen:
        raise DataError(f"{name!r} has {examples(unseen)}, but the fit knows only {examples(levels.tolist(), 8)}.")
    return Labels(codes, levels)


def _estimable(rows: Floats, null_space: Floats) -> Any:
    sizes = abs(rows)
    slack = 1e-6 * (sizes @ abs(null_space)) + 1e-12 * sizes.max(axis=1, keepdims=True, initial=0)
    return ~(abs(rows @ null_space) > slack).any(axis=1)
