"""Evaluate a variable as 0.1.0 did."""

import builtins
from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ...design.expressions.reading import Expression, read_expression
from ...design.expressions.scope import Scope
from ...design.expressions.variables import Variable
from ...design.tables.labels import Labels, as_labels, examples
from ...design.tables.table import Table
from ...design.tables.values import is_missing
from ...support.errors import CrossedError, DataWarning, FormulaError, warn
from ...support.types import Indices, Mask, record
from . import reading
from .columns import column_of, plain
from .functions import FUNCTIONS, PATSY_SCALE, CategoricalBox
from .operators import OPERATORS, compiled
from .state import todays_state

PROBED_ROWS = 6
# Their results for one row depend on no other row, or they remember what they learned.
_ROW_WISE = set(FUNCTIONS) - {"np", "pd"}


class EarlierVariable(Variable):
    """`earlier` has what `reading.read` gives, and under "learned" what each call learned, by the call's number.

    It `is_factor` if the model uses only its labels.
    """

    earlier: dict[str, Any]

    def among(self, table: Table, scope: Scope) -> Any:
        return _evaluate(self, table, scope, None, learning=False)

    def _repeated(self, table: Table, scope: Scope) -> Any:
        if not self.row_wise:
            raise self._not_row_wise()
        if self.converts_numbers and any(table[name].dtype.kind in "Mm" for name in self.expression.columns):
            warn(
                f"In this fit from release 0.1.0, {self.name} counts in the unit that a column of times is stored in. "
                "The new rows must have the unit that the fitted ones had. It is safer to fit the model again.",
                DataWarning,
            )
        values = self.among(table, scope)
        if not self.earlier.get("is_factor"):
            return values
        labels = as_labels(values)
        return replace(labels, levels=labels.levels.astype(object))  # As floats, long ids would be refused.

    @property
    def converts_numbers(self) -> bool:
        return any(name in ("as.numeric", "as.integer") for name, _ in self.earlier["names"])


def earlier_variable(
    text: str, columns: Container[str], scope: Scope, learned: dict[int, Any] | None = None, row_wise: bool = True
) -> EarlierVariable:
    """Its `expression` and `state` are in today's form, for the tools that read them and evaluate nothing."""
    earlier = reading.read(text, columns, scope.names)
    callers = tuple(name for name, _ in earlier["names"] if name in scope.names)
    expression = Expression(text, earlier["source"], earlier["columns"], earlier["names"], callers)
    today = read_expression(text, earlier["columns"], scope.names)
    if today.columns == expression.columns:
        expression = today
    learned = learned or {}
    state = todays_state(expression, learned)
    return EarlierVariable(expression, state, row_wise, meanings=1, earlier=earlier | {"learned": learned})


def learn(variable: EarlierVariable, table: Table, scope: Scope, allowed: Mask | None) -> tuple[EarlierVariable, Any]:
    """The variable with what it learns from these rows, and its values on them."""
    variable = replace(variable, earlier=variable.earlier | {"learned": {}})
    values = _evaluate(variable, table, scope, allowed, learning=True)
    variable = replace(variable, state=todays_state(variable.expression, variable.earlier["learned"]))
    names = [name for name, _ in variable.earlier["names"]]
    if "." in variable.earlier["source"] or any(name not in _ROW_WISE or name in scope.names for name in names):
        probes = probed_rows(variable, table, values)
        variable = replace(variable, row_wise=all(_repeats(variable, table, scope, values, rows) for rows in probes))
    return variable, values


def probed_rows(variable: Variable, table: Table, values: Any) -> list[Indices]:
    """A few rows from all over the table, and for each numeric column those with its lowest values."""
    present = np.flatnonzero(~is_missing(values))
    probes = [present[::-1][:: max(len(table) // 5, 2)]]
    for column in (table[name] for name in variable.expression.columns):
        if column.dtype.kind in "fi" and len(present) > PROBED_ROWS:
            numbers = pd.Series(column[present]).to_numpy(float, na_value=np.nan)
            probes.append(present[np.argpartition(numbers, PROBED_ROWS)[:PROBED_ROWS]])
    return probes


def _repeats(variable: EarlierVariable, table: Table, scope: Scope, values: Any, rows: Indices) -> bool:
    try:
        again = variable.among(table.take(rows), scope)
    except CrossedError:
        return False
    first, second = (
        one.levels[one.codes] if isinstance(one, Labels) else np.asarray(one) for one in (values[rows], again)
    )
    if first.dtype.kind == "f":
        return bool(np.allclose(first, second, rtol=1e-9, atol=0))
    return list(first) == list(second)


def _lookup(scope: Scope, name: str, called: bool) -> Any:
    """None if nothing has this name, which a comprehension may then bind."""
    if scope.is_callers(name, called):
        return scope.names[name]
    if name == "scale" and scope.patsy_meanings:
        return PATSY_SCALE
    return FUNCTIONS.get(name, vars(builtins).get(name))


def _evaluate(variable: EarlierVariable, table: Table, scope: Scope, allowed: Mask | None, learning: bool) -> Any:
    """Only the rows that have all of the variable's columns take part."""
    earlier = variable.earlier
    columns = {name: column_of(table, name) for name in earlier["columns"]}
    if earlier["source"] == "_c0":
        return columns[earlier["columns"][0]]
    present = np.ones(len(table), dtype=bool) if allowed is None else allowed.copy()
    if not (earlier["sees_missing"] or (earlier["is_logical"] and not scope.patsy_meanings)):
        for values in columns.values():
            present &= ~is_missing(values)
    count = int(present.sum())
    if not count:
        return np.full(len(table), np.nan)
    namespace = {**OPERATORS, "_call": _Caller(earlier["learned"], count, learning)}
    for number, (name, values) in enumerate(columns.items()):
        series = pd.Series(values[present], name=name, copy=False)
        namespace[f"_c{number}"] = series if isinstance(series.dtype, np.dtype) else pd.Series(plain(series), name=name)
    for number, (name, called) in enumerate(earlier["names"]):
        namespace[f"_n{number}"] = _lookup(scope, name, called)
    try:
        with np.errstate(all="ignore"):
            result = eval(compiled(earlier["source"], variable.expression.text), namespace)
            return _spread_over(_as_column(result, count), present)
    except CrossedError:
        raise
    except Exception as error:
        raise FormulaError(f"{variable.name} cannot be evaluated: {error}") from error


def _as_column(result: Any, rows: int) -> Any:
    if isinstance(result, CategoricalBox):
        labels = as_labels(_as_column(result.data, rows))
        if result.levels is not None:
            codes, unlisted = labels.recoded(pd.Index(result.levels))
            if unlisted:
                raise ValueError(f"its levels leave out {examples(unlisted)}")
            labels = Labels(codes, pd.Index(result.levels), categorical=True)
        contrast = result.contrast() if callable(result.contrast) else result.contrast
        return replace(labels, declared=True, contrast=contrast)
    if np.shape(result)[:1] != (rows,) or np.ndim(result) > 2:
        raise ValueError("it does not give one value for each row")
    return np.asarray(result, dtype=float) if np.ndim(result) == 2 else plain(pd.Series(result, copy=False))


def _spread_over(values: Any, present: Mask) -> Any:
    if present.all():
        return values
    places = np.where(present, np.cumsum(present) - 1, -1)
    if isinstance(values, Labels):
        return replace(values, codes=np.where(present, values.codes[places], -1))
    if values.dtype.kind in "ib":
        values = pd.array(values)
    return pd.api.extensions.take(values, places, allow_fill=True)


@record
class _Caller:
    """Makes an expression's calls, so that what they learn from the fitted rows holds for new ones."""

    learned: dict[int, Any]
    rows: int
    learning: bool

    def __call__(self, number: int, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if hasattr(function, "__patsy_stateful_transform__"):
            return self._transform(number, function.__patsy_stateful_transform__(), *arguments, **options)
        if number in self.learned:
            return self.learned[number]
        result = function(*arguments, **options)
        is_short = isinstance(result, np.ndarray) and len(result) != self.rows
        if self.learning and (is_short or isinstance(result, int | float | np.number)):
            self.learned[number] = result
        return result

    def _transform(self, number: int, transform: Any, first: Any, /, *arguments: Any, **options: Any) -> Any:
        present = np.ones(self.rows, dtype=bool)
        if np.ndim(first) == 1 and np.asarray(first).dtype.kind == "f":
            present = ~np.isnan(np.asarray(first))
            first = first if present.all() else first[present]
        if self.learning:
            transform.memorize_chunk(first, *arguments, **options)
            transform.memorize_finish()
            self.learned[number] = vars(transform)
        else:
            vars(transform).update(self.learned.get(number, {}))
        result = transform.transform(first, *arguments, **options)
        if present.all():
            return result
        result = _spread_over(_as_column(result, int(present.sum())), present)
        return pd.Series(result) if result.ndim == 1 else result
