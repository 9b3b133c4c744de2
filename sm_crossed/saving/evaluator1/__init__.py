"""Evaluate a variable as release 0.1.0 did, faults included. Never correct them.

Its files hold a formula and its rows, or what its functions had learned, so they need that release's meanings. Only
such fits, and their copies in a later format, load this package.
"""

import ast
import builtins
from collections.abc import Container, Iterator
from dataclasses import replace
from functools import lru_cache, reduce
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd

from ...design import Table, Variable
from ...design.expressions.reading import RANGE, Expression, Scope, read_expression
from ...design.expressions.vectors import CategoricalBox, Remembering, remembering, spread_over
from ...design.tables.values import Labels, as_labels, examples, is_missing
from ...formula.tokens import tokenise
from ...support import CrossedError, DataWarning, FormulaError, Indices, Mask, record, warn
from .functions import FUNCTIONS, OPERATORS, column_of, plain, todays_memory

PROBED_ROWS = 6
# Their results for one row depend on no other row, or they remember what they learned.
_ROW_WISE = set(FUNCTIONS) - {"np", "pd"}
_SEES_MISSING = {"is.na", "ifelse", "isna", "isnull", "notna", "notnull", "isnan", "fillna", "nan_to_num"}
_LOGICAL = {"&", "&&", "|", "||", "%in%"}
# Code that may run many times cannot have one number for each of its calls.
UNTOUCHED = (ast.Lambda, ast.comprehension, ast.ListComp, ast.GeneratorExp, ast.DictComp)


class EarlierVariable(Variable):
    """Under "learned", `earlier` has what each call learned, by the call's number.

    It also says whether the variable "sees_missing" values, "is_logical", or "is_factor": used only for its labels.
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
        return any(name in ("as.numeric", "as.integer") for name, _ in self.expression.names)


def earlier_variable(
    text: str, columns: Container[str], scope: Scope, learned: dict[int, Any] | None = None, row_wise: bool = True
) -> EarlierVariable:
    """Its `state` is in today's form, for the tools that read it and evaluate nothing."""
    expression = read_expression(text, columns, scope.names)
    words = [] if expression.is_column else [token.text for token in tokenise(text)]
    earlier = {
        "learned": learned or {},
        "sees_missing": any(word in _SEES_MISSING or word.rpartition(".")[2] in _SEES_MISSING for word in words),
        "is_logical": any(word in _LOGICAL for word in words),
    }
    return EarlierVariable(expression, _todays_state(expression, learned or {}), row_wise, meanings=1, earlier=earlier)


def learn(variable: EarlierVariable, table: Table, scope: Scope, allowed: Mask | None) -> tuple[EarlierVariable, Any]:
    """The variable with what it learns from these rows, and its values on them."""
    variable = replace(variable, earlier=variable.earlier | {"learned": {}})
    values = _evaluate(variable, table, scope, allowed, learning=True)
    variable = replace(variable, state=_todays_state(variable.expression, variable.earlier["learned"]))
    names = [name for name, _ in variable.expression.names]
    if "." in variable.expression.source or any(name not in _ROW_WISE or name in scope.names for name in names):
        probes = probed_rows(variable, table, values)
        variable = replace(variable, row_wise=all(variable.repeats(values, table, scope, rows) for rows in probes))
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


def _lookup(scope: Scope, name: str, called: bool) -> Any:
    """None if nothing has this name, which a comprehension may then bind."""
    if "." in name and name not in FUNCTIONS:
        head, *attributes = name.split(".")
        return reduce(getattr, attributes, _lookup(scope, head, called=False))
    if scope.is_callers(name, called):
        return scope.names[name]
    if name == "scale" and scope.patsy_meanings:
        return FUNCTIONS["standardize"]
    return FUNCTIONS.get(name, vars(builtins).get(name))


def _evaluate(variable: EarlierVariable, table: Table, scope: Scope, allowed: Mask | None, learning: bool) -> Any:
    """Only the rows that have all of the variable's columns take part."""
    earlier = variable.earlier
    # A copy in format 2 has the source and the names as 0.1.0 read them.
    as_read = {part: earlier[part] for part in ("source", "names") if part in earlier}
    expression = replace(variable.expression, **as_read)
    columns = {name: column_of(table, name) for name in expression.columns}
    if expression.is_column:
        return columns[expression.columns[0]]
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
    for number, (name, called) in enumerate(expression.names):
        namespace[f"_n{number}"] = _lookup(scope, name, called)
    try:
        with np.errstate(all="ignore"):
            result = eval(_compiled(expression.source, expression.text), namespace)
            return spread_over(_as_column(result, count), present)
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


@record
class _Caller:
    """Makes an expression's calls, so that what they learn from the fitted rows holds for new ones."""

    learned: dict[int, Any]
    rows: int
    learning: bool

    def __call__(self, number: int, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if isinstance(function, Remembering) or hasattr(function, "__patsy_stateful_transform__"):
            return self._transform(number, function, *arguments, **options)
        if number in self.learned:
            return self.learned[number]
        result = function(*arguments, **options)
        is_short = isinstance(result, np.ndarray) and len(result) != self.rows
        if self.learning and (is_short or isinstance(result, int | float | np.number)):
            self.learned[number] = result
        return result

    def _transform(self, number: int, function: Any, first: Any, /, *arguments: Any, **options: Any) -> Any:
        """A function that learns sees no missing numbers."""
        present = np.ones(self.rows, dtype=bool)
        if np.ndim(first) == 1 and np.asarray(first).dtype.kind == "f":
            present = ~np.isnan(np.asarray(first))
            first = first if present.all() else first[present]
        memory = self.learned.setdefault(number, {}) if self.learning else self.learned[number]
        result = remembering(function).function(memory, first, *arguments, **options)
        if present.all():
            return result
        result = spread_over(_as_column(result, int(present.sum())), present)
        return pd.Series(result) if result.ndim == 1 else result


@lru_cache(maxsize=512)
def _compiled(source: str, text: str) -> CodeType:
    """The code, with every call passed through `_call` and the operators through `OPERATORS`."""
    return compile(ast.fix_missing_locations(_Rewriter().visit(ast.parse(source, mode="eval"))), text, "eval")


class _Rewriter(ast.NodeTransformer):
    calls = 0

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, UNTOUCHED):
            return node
        match node:
            case ast.Call(func=ast.Name(name), args=[ast.BinOp(base, ast.Pow(), first), last]) if name == RANGE:
                node = ast.BinOp(base, ast.Pow(), ast.Call(node.func, [first, last], []))  # `2^0:3` was `2^(0:3)`.
        match self.generic_visit(node):
            case ast.Call(func=ast.Name(name)) if name == RANGE:
                return node
            case ast.Call(func=function, args=arguments, keywords=keywords):
                self.calls += 1
                numbered = [ast.Constant(self.calls), function, *arguments]
                return ast.Call(ast.Name("_call", ast.Load()), numbered, keywords)
            case ast.BinOp(left=left, op=op, right=right) if f"_{type(op).__name__}" in OPERATORS:
                operands = [left, right]
            case ast.BoolOp(op=op, values=operands):
                pass
            case ast.UnaryOp(op=ast.Not() | ast.USub() as op, operand=operand):
                operands = [operand]
            case ast.Compare(left=left, ops=[op], comparators=[right]) if f"_{type(op).__name__}" in OPERATORS:
                operands = [left, right]
            case _:
                return node
        return ast.Call(ast.Name(f"_{type(op).__name__}", ast.Load()), operands, [])


def _todays_state(expression: Expression, learned: dict[int, Any]) -> dict[int, Any]:
    """What the calls learned, in today's form, so that `model.formula` can write out its centres and scales."""
    state: dict[int, Any] = {}
    for number, call in enumerate(_calls(expression.tree.root) if learned else (), start=1):
        place = expression.tree.numbers.get(call)
        found = learned.get(number)
        if place is None:  # It reads no column.
            continue
        if isinstance(found, int | float | np.number):
            state[place] = {"summary": found}
        elif isinstance(found, dict) and ("spread" in found or "degree" in found):
            state[place] = {"memory": todays_memory(found)}
    return state


def _calls(node: ast.AST) -> Iterator[ast.Call]:
    """In the order in which 0.1.0 numbered them. To it, `2:4` was no call."""
    if isinstance(node, UNTOUCHED):
        return
    for child in ast.iter_child_nodes(node):
        yield from _calls(child)
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) != RANGE:
        yield node
