"""Evaluate a formula's variables, and remember what it takes to evaluate them alike on new rows."""

import builtins
import difflib
import re
from collections.abc import Mapping
from dataclasses import field, replace
from typing import Any

import numpy as np
import pandas as pd

from ...formula import quote, variable_name
from ...support.arrays import Indices, Mask
from ...support.errors import CrossedError, FormulaError
from ...support.record import record
from ..tables.labels import Labels, as_labels, check_not_numbers_as_text, examples
from ..tables.table import Table, plain
from ..tables.values import check_finite, is_missing
from .functions import FUNCTIONS, PATSY_SCALE, SUBSTITUTES, CategoricalBox
from .operators import OPERATORS, compiled
from .reading import Expression, read_expression

PROBED_ROWS = 6
# Their results for one row depend on no other row, or they remember what they learned.
_ROW_WISE = set(FUNCTIONS) - {"np", "pd"}


@record
class Variable:
    """`state` has, by each call's number, what it learned from the fitted rows: a mean, or a spline's knots."""

    expression: Expression
    state: dict[int, Any] = field(default_factory=dict)
    row_wise: bool = True

    @property
    def name(self) -> str:
        return variable_name(self.expression.text)


@record
class Scope:
    """The caller's `names` that a model uses. With `patsy_meanings`, `scale` divides by n."""

    names: dict[str, Any]
    patsy_meanings: bool

    def read(self, text: str, table: Table, outside: Mapping[str, Any]) -> Expression:
        """Bind a variable's names. The caller's vectors with a value for each row become columns."""
        expression = read_expression(text, table, outside)
        for name, called in expression.names:
            if name in outside and not (called and not callable(outside[name])):
                if _is_vector(outside[name], table) and not re.search(rf"\.map\({re.escape(name)}\)", text):
                    table.add(name, outside[name], name)
                    return self.read(text, table, outside)
                if isinstance(outside[name], pd.DataFrame):
                    raise FormulaError(
                        f"{text} reads from the data frame {name!r}. Pass that as data, and name its columns alone."
                    )
                self.names[name] = outside[name]
        for column in expression.columns:
            if column not in table:
                raise unknown_name(column, table)
        return expression

    def lookup(self, name: str, called: bool) -> Any:
        if name in self.names and (callable(self.names[name]) or not called):
            return self.names[name]
        if name == "scale" and self.patsy_meanings:
            return PATSY_SCALE
        return FUNCTIONS[name] if name in FUNCTIONS else vars(builtins)[name]


def _is_vector(value: Any, table: Table) -> bool:
    """A Series with labels that no row has is a lookup table."""
    if isinstance(value, pd.Series):
        return value.index.dtype.kind != "O" or bool(table.index.isin(value.index).any())
    return isinstance(value, np.ndarray | list | pd.Categorical) and np.shape(value) == (len(table),)


def unknown_name(name: str, table: Table) -> FormulaError:
    names = {column.strip().casefold(): column for column in table.names}
    if name in table.index.names:
        advice = "It is a level of the index: pass data.reset_index()."
    elif nearest := difflib.get_close_matches(name.casefold(), names, n=1):
        advice = f"Did you mean {quote(names[nearest[0]])}?"
    elif len(names) == 1 and name in table.names[0]:
        advice = f"Its only column is {table.names[0]!r}: give read_csv the file's sep=."
    else:
        advice = f"Its columns are {examples(table.names, 8)}."
    return FormulaError(f"The data has no column {name!r}. {advice}")


def learn(expression: Expression, table: Table, scope: Scope, allowed: Mask | None) -> tuple[Variable, Any]:
    """Evaluate a variable on the rows to be fitted."""
    variable = Variable(expression)
    if expression.is_column:
        return variable, table[expression.columns[0]]
    values = _evaluate(variable, table, scope, allowed, learning=True)
    if "." in expression.source or any(n not in _ROW_WISE or n in scope.names for n, _ in expression.names):
        variable = replace(variable, row_wise=_is_row_wise(variable, table, scope, values))
    return variable, values


def replay(variable: Variable, table: Table, scope: Scope) -> Any:
    """Evaluate a variable on new rows."""
    for column in variable.expression.columns:
        if column not in table:
            raise unknown_name(column, table)
    if not variable.row_wise:
        raise FormulaError(
            f"{variable.name} gives a row a value that depends on the other rows, so it cannot be repeated on new "
            "data. Store it as a column and fit that, or use scale(), center() or poly(), which remember."
        )
    expression = variable.expression
    return table[expression.columns[0]] if expression.is_column else _evaluate(variable, table, scope, None, False)


def _is_row_wise(variable: Variable, table: Table, scope: Scope, values: Any) -> bool:
    """Try a few rows from all over the table, and then those with the lowest values, which a median split divides."""
    present = np.flatnonzero(~is_missing(values))
    probes = [present[::-1][:: max(len(table) // 5, 2)]]
    for column in (table[name] for name in variable.expression.columns):
        if column.dtype.kind in "fi" and len(present) > PROBED_ROWS:
            numbers = pd.Series(column[present]).to_numpy(float, na_value=np.nan)
            probes.append(present[np.argpartition(numbers, PROBED_ROWS)[:PROBED_ROWS]])
    return all(_repeats(variable, table, scope, values, rows) for rows in probes)


def _repeats(variable: Variable, table: Table, scope: Scope, values: Any, rows: Indices) -> bool:
    columns = {name: table[name][rows] for name in variable.expression.columns}
    try:
        again = _evaluate(variable, Table(pd.DataFrame(index=rows), columns), scope, None, False)
    except CrossedError:
        return False
    first, second = (v.levels[v.codes] if isinstance(v, Labels) else np.asarray(v) for v in (values[rows], again))
    return (
        bool(np.allclose(first, second, rtol=1e-9, atol=0)) if first.dtype.kind == "f" else list(first) == list(second)
    )


def _evaluate(variable: Variable, table: Table, scope: Scope, allowed: Mask | None, learning: bool) -> Any:
    """Only the rows that have all of the variable's columns take part, so that a missing value stays missing."""
    expression = variable.expression
    present = np.ones(len(table), dtype=bool) if allowed is None else allowed.copy()
    sees_missing = expression.sees_missing or (expression.is_logical and not scope.patsy_meanings)
    for column in () if sees_missing else expression.columns:
        present &= ~table.missing(column)
    if not present.any():
        return np.full(len(table), np.nan)
    namespace = {**OPERATORS, "_call": _Caller(variable, int(present.sum()), learning)}
    for number, column in enumerate(expression.columns):
        series = pd.Series(table[column][present], name=column, copy=False)
        namespace[f"_c{number}"] = (
            series if isinstance(series.dtype, np.dtype) else pd.Series(plain(series), name=column)
        )
    for number, (name, called) in enumerate(expression.names):
        try:
            namespace[f"_n{number}"] = scope.lookup(name, called)
        except KeyError:
            continue  # A comprehension may bind it.
    code = compiled(expression.source, expression.text)
    try:
        with np.errstate(all="ignore"):
            return _spread_over(_as_column(eval(code, namespace), int(present.sum())), present)
    except CrossedError:
        raise
    except Exception as error:
        raise _explained(error, variable, table) from error


def _explained(error: Exception, variable: Variable, table: Table) -> CrossedError:
    expression = variable.expression
    if isinstance(error, NameError) and str(error.name).removeprefix("_n").isdigit():
        name, called = expression.names[int(str(error.name)[2:])]
        if called:
            advice = f"Use {SUBSTITUTES[name]}." if name in SUBSTITUTES else "Import or define it first."
            return FormulaError(f"The formula calls {name}(), which is not defined. {advice}")
        start = expression.text.index(f"{name}.") if f"{name}." in expression.text else None
        return unknown_name(name if start is None else expression.text[start:].split()[0].strip("(),"), table)
    if expression.source == "_n0":
        return unknown_name(expression.text, table)
    for column in expression.columns:
        check_not_numbers_as_text(column, as_labels(table[column]))
    cause = re.sub(r"^\S+\.(memorize_chunk|transform|<lambda>)\(\)|^<lambda>\(\)", "the function", str(error))
    return FormulaError(f"{variable.name} cannot be evaluated: {cause}")


def _as_column(result: Any, rows: int) -> Any:
    if isinstance(result, CategoricalBox):
        labels = as_labels(_as_column(result.data, rows))
        if result.levels is not None:
            codes, unlisted = labels.recoded(pd.Index(result.levels))
            if unlisted:
                raise ValueError(f"its levels leave out {examples(unlisted)}")
            labels = Labels(codes, pd.Index(result.levels), categorical=True)
        return replace(labels, declared=True, contrast=result.contrast)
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

    variable: Variable
    rows: int
    learning: bool

    def __call__(self, number: int, function: Any, /, *arguments: Any, **options: Any) -> Any:
        state = self.variable.state
        if hasattr(function, "__patsy_stateful_transform__"):
            return self._transform(number, function.__patsy_stateful_transform__(), *arguments, **options)
        if number in state:
            return state[number]
        result = function(*arguments, **options)
        summary = isinstance(result, int | float | np.number) or (
            isinstance(result, np.ndarray) and len(result) != self.rows
        )
        if self.learning and summary:
            state[number] = result
        return result

    def _transform(self, number: int, transform: Any, first: Any, /, *arguments: Any, **options: Any) -> Any:
        present = np.ones(self.rows, dtype=bool)
        if np.ndim(first) == 1 and np.asarray(first).dtype.kind == "f":
            check_finite(f"The input of {self.variable.name}", np.asarray(first))
            present = ~np.isnan(np.asarray(first))
            first = first if present.all() else first[present]
        if self.learning:
            transform.memorize_chunk(first, *arguments, **options)
            transform.memorize_finish()
            self.variable.state[number] = vars(transform)
        else:
            vars(transform).update(self.variable.state.get(number, {}))
        result = transform.transform(first, *arguments, **options)
        if present.all():
            return result
        result = _spread_over(_as_column(result, int(present.sum())), present)
        return pd.Series(result) if result.ndim == 1 else result
