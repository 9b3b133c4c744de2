"""Evaluate a formula's variables, and remember what it takes to evaluate them alike on new rows."""

import ast
import re
from copy import deepcopy
from dataclasses import field, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from ...formula import variable_name
from ...support import CrossedError, DataError, DataWarning, FormulaError, Indices, Mask, collected_notes, record, warn
from ..tables.table import Table, as_series, is_vector, plain
from ..tables.values import Labels, are_same, as_labels, check_not_numbers_as_text, is_missing, is_numeric, is_text
from .evaluation import TIME_UNIT, Evaluation
from .functions import FACTOR_ARGUMENTS, OWN_FUNCTIONS, SEES_MISSING
from .reading import MEANINGS, Expression, Scope, unknown_name
from .transforms import EARLIER_ROWS
from .vectors import CategoricalBox, numbers, spread_over, unboxed

# Which of a function's arguments lists the levels.
_PLACE_OF_LEVELS = {"factor": 1, "ordered": 1, "C": 2, "Categorical": 1, "CategoricalDtype": 0, "set_categories": 0}
_PLACE_OF_LEVELS |= {"reorder_categories": 0}


@record
class Variable:
    """`state` has what parts of the expression learned from the fitted rows, as plain data: a mean, or knots.

    A variable is `row_wise` if, given that, a row's value depends on no other row. `row_shape` is () for
    one column, and (columns,) for a matrix.

    The rest serve saved fits. One with other `meanings` than today's has what their evaluator needs in `earlier`.
    One that `has_changed` calls a function that no longer gives what it gave.
    """

    expression: Expression
    state: dict[int, Any] = field(default_factory=dict)
    row_wise: bool = True
    row_shape: tuple[int, ...] | None = None
    meanings: int = MEANINGS
    earlier: dict[str, Any] | None = None
    has_changed: bool = False

    @property
    def name(self) -> str:
        return variable_name(self.expression.text)

    @property
    def factor_columns(self) -> set[str]:
        """The columns that it reads as factors, whatever their type, as in `C(dose)` or `ave(x, school)`."""
        arguments = []
        for call in self.expression.calls:
            if places := FACTOR_ARGUMENTS.get(self.expression.name_at(call.func)[0]):
                arguments += call.args[places] + [option.value for option in call.keywords if option.arg == "by"]
        return set(filter(None, map(self.expression.column_at, arguments)))

    @property
    def lists_levels(self) -> bool:
        """Whether it spells out a factor's levels, as `factor(x, levels = c("low", "high"))` does."""
        for call in self.expression.calls:
            name = getattr(call.func, "attr", self.expression.name_at(call.func)[0])
            is_named = any(option.arg in ("levels", "categories") for option in call.keywords)
            if is_named or len(call.args) > _PLACE_OF_LEVELS.get(name, len(call.args)):
                return True
        return False

    @property
    def has_lag(self) -> bool:
        return ("lag", True) in self.expression.names and "lag" not in self.expression.callers_names

    def without_rows(self) -> "Variable":
        """Less the fitted rows that `lag` looks back into."""
        state = deepcopy(self.state)
        for memory in (call["memory"] for call in state.values() if EARLIER_ROWS in call.get("memory", ())):
            memory[EARLIER_ROWS] = {}
        return replace(self, state=state)

    @property
    def reads_other_rows(self) -> bool:
        """Whether Python code in it does, as `x.shift(1)` and `x - x.mean()` do. Of our own, only `lag` counts."""
        if self.expression.is_column or self.earlier:
            return not self.row_wise
        numbered = self.expression.tree.numbers
        summaries = [node for node, number in numbered.items() if "summary" in self.state.get(number, {})]
        return not self.row_wise or self.has_lag or any(_has_python(self.expression, node) for node in summaries)

    def on_new_rows(self, table: Table, scope: Scope) -> Any:
        """The values that these rows would have had among the fitted ones."""
        for column in self.expression.columns:
            if column not in table:
                raise unknown_name(column, table)
        if self.has_changed:
            raise FormulaError(f"A function in {self.name} has changed since this fit was saved. Fit the model again.")
        values = self._repeated(table, scope)
        width = prod(_row_shape(values))
        if self.row_shape is not None and width != prod(self.row_shape):
            raise DataError(f"{self.name} has {width} columns in the new rows, and {prod(self.row_shape)} in the fit.")
        return values

    def among(self, table: Table, scope: Scope) -> Any:
        """Its values on these rows, even if each depends on the others."""
        return _evaluate(self, table, scope, None, learning=False)[0]

    def repeats(self, values: Any, table: Table, scope: Scope, rows: Indices) -> bool | None:
        """Whether some rows get by themselves the `values` that they have in the `table`. None if it refuses them."""
        columns = {name: table[name][rows] for name in self.expression.columns}
        try:
            return are_same(values[rows], self.among(Table.of(range(len(rows)), columns), scope))
        except CrossedError:
            return None

    def _repeated(self, table: Table, scope: Scope) -> Any:
        if self.expression.is_column:
            return table[self.expression.columns[0]]
        if self.row_wise:
            values, evaluation = _evaluate(self, table, scope, None, learning=False)
            # The fitted rows may have had no case, such as a gap or an outlier, that shows the dependence.
            if not evaluation.is_opaque or _is_row_wise(self, table, scope, values):
                return values
        raise self._not_row_wise()

    def _not_row_wise(self) -> FormulaError:
        return FormulaError(
            f"{self.name} gives a row a value that depends on the other rows, so it cannot be repeated on new data. "
            "Store it as a column and fit that, or use scale(), center(), ave() or poly(), which remember."
        )


def learn(
    expression: Expression, table: Table, scope: Scope, allowed: Mask | None, keeps_gaps: bool = False
) -> tuple[Variable, Any]:
    """Evaluate a variable on the rows to be fitted, or on those of them that are `allowed`."""
    if expression.is_column:
        values = table[expression.columns[0]]
        return Variable(expression, row_shape=_row_shape(values)), values
    variable = Variable(expression)
    values, evaluation = _evaluate(variable, table, scope, allowed, learning=True, keeps_gaps=keeps_gaps)
    row_wise = not evaluation.is_opaque or _is_row_wise(variable, table, scope, values)
    if row_wise and evaluation.invented:
        warn(
            f"{variable.name} gives a value to {evaluation.invented:,} rows where its input is missing, so they are "
            "fitted. If that is meant, store it as a column. If not, have the function return NaN there.",
            DataWarning,
        )
    return Variable(expression, variable.state, row_wise, _row_shape(values)), values


def learn_from_all_rows(expression: Expression, table: Table, scope: Scope) -> tuple[Variable, Any] | None:
    """As `learn`, with no row left out, if the variable `reads_other_rows`. Otherwise None."""
    if expression.is_column or not (Variable(expression).has_lag or _has_python(expression, expression.tree.root)):
        return None
    try:
        with collected_notes():
            variable, values = learn(expression, table, scope, None, keeps_gaps=True)
    except CrossedError:  # The rows at fault may be those that the model leaves out.
        return None
    return (variable, values) if variable.reads_other_rows else None


def _has_python(expression: Expression, node: ast.AST) -> bool:
    called = [expression.name_at(below.func) for below in ast.walk(node) if isinstance(below, ast.Call)]
    has_other_call = any(is_called and name not in OWN_FUNCTIONS for name, is_called in called)
    return has_other_call or any(isinstance(below, ast.Attribute) for below in ast.walk(node))


def _row_shape(values: Any) -> tuple[int, ...]:
    return () if isinstance(values, Labels) else values.shape[1:]


def sees_missing(expression: Expression) -> bool:
    """Whether it calls something that is there to deal with missing values."""
    called = [] if expression.is_column else re.findall(r"[\w.]+(?=\()", expression.text)
    return any(word in SEES_MISSING or word.rpartition(".")[2] in SEES_MISSING for word in called)


def _evaluate(
    variable: Variable, table: Table, scope: Scope, allowed: Mask | None, learning: bool, keeps_gaps: bool = False
) -> tuple[Any, Evaluation]:
    """On all the rows, as R does. Python code that cannot cope with missing values gets the complete rows alone.

    With statsmodels' meanings all code does, unless it `keeps_gaps`.
    """
    expression = variable.expression
    attempt = partial(_evaluate_on, variable, table, scope, learning)
    complete = np.ones(len(table), dtype=bool) if allowed is None else allowed.copy()
    offered = complete.sum()
    for column in expression.columns:
        complete &= ~table.missing(column)
    if complete.sum() == offered > 0:
        return attempt(allowed)
    if scope.patsy_meanings and not (keeps_gaps or sees_missing(expression)):
        return attempt(complete)
    try:
        values, evaluation = attempt(allowed)
        if not (evaluation.ran_python and is_missing(values).all()):
            return values, evaluation
    except FormulaError:
        if sees_missing(expression) or (learning and not complete.any()):
            raise
    values, evaluation = attempt(complete)
    has_learned = any(purpose != TIME_UNIT for learned in variable.state.values() for purpose in learned)
    if learning and has_learned and len(expression.columns) > 1:  # It would learn from too few of a column's rows.
        raise FormulaError(
            f"{variable.name} calls Python code that cannot cope with missing values. Use a function that skips "
            "them, such as median() or np.nanmedian(), or store the term as a column."
        )
    return values, evaluation


def _evaluate_on(
    variable: Variable, table: Table, scope: Scope, learning: bool, rows: Mask | None
) -> tuple[Any, Evaluation]:
    """The other rows of the table are missing."""
    if learning:
        variable.state.clear()
    expression = variable.expression
    count = len(table) if rows is None else int(rows.sum())
    columns = {name: table[name] if count == len(table) else table[name][rows] for name in expression.columns}
    evaluation = Evaluation(expression, columns, count, table, scope, variable.state, learning)
    if not count:
        return np.full((len(table), *(variable.row_shape or ())), np.nan), evaluation
    try:
        with np.errstate(all="ignore"):
            values = _as_column(evaluation.operand(expression.tree.root), count)
    except DataError as error:
        raise DataError(f"{variable.name} cannot be evaluated: {error}") from None
    except (CrossedError, DataWarning):  # The caller may have made warnings errors.
        raise
    except Exception as error:
        raise _explained(error, variable, table) from error
    return values if rows is None else spread_over(values, rows), evaluation


def _as_column(result: Any, rows: int) -> Any:
    if isinstance(result, CategoricalBox):
        labels = unboxed(result)
        if len(labels.codes) == rows:
            return labels
    elif (is_vector(result) or isinstance(result, pd.DataFrame)) and len(result) == rows and np.ndim(result) <= 2:
        return numbers(result) if np.ndim(result) == 2 else plain(as_series(result))
    raise ValueError("it does not give one value for each row")


def _explained(error: Exception, variable: Variable, table: Table) -> CrossedError:
    expression = variable.expression
    if expression.source == "_n0":
        return unknown_name(expression.text, table)
    if isinstance(error, NameError) and re.fullmatch(r"_n\d+", str(error.name)):
        return unknown_name(expression.names[int(str(error.name)[2:])][0], table)
    for column in expression.columns:
        if column not in variable.factor_columns and is_text(table[column]):
            check_not_numbers_as_text(column, as_labels(table[column]))
    return FormulaError(f"{variable.name} cannot be evaluated: {str(error).removesuffix('.')}.")


def _is_row_wise(variable: Variable, table: Table, scope: Scope, values: Any) -> bool:
    """Python code is tried on some telling rows, one at a time. Each must get the value that it had among the rest."""
    columns = [values, *(table[name] for name in variable.expression.columns)]
    rows = _telling_rows(columns, ~is_missing(values)) if len(table) > 1 else []
    return all(variable.repeats(values, table, scope, np.array([row])) for row in rows)


def _telling_rows(columns: list[Any], present: Mask) -> list[int]:
    """Among the rows that have a value: the last, and each column's first missing, lowest and highest.

    The first and the last of tied rows are both taken, since a running maximum leaves the first as it is.
    """
    rows = np.flatnonzero(present)
    chosen = set(rows[-1:])
    for column in columns if len(rows) else ():
        gaps = is_missing(column[rows])
        chosen.update(rows[gaps][:1])
        if not gaps.all():
            known = column[rows[~gaps]]
            if is_numeric(known):
                ranks = numbers(known).reshape(len(known), -1)[:, 0]
            elif isinstance(known, Labels):
                ranks = known.codes
            else:
                ranks = pd.factorize(pd.Series(known).astype(str), sort=True)[0]
            for extreme in (ranks.min(), ranks.max()):
                tied = rows[~gaps][ranks == extreme]
                chosen.update([*tied[:1], *tied[-1:]])
    return sorted(chosen)
