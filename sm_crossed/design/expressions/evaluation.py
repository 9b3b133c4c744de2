"""Walk an expression's tree on some rows.

Operators and our own functions follow R. Everything else is Python code, which gives what it would give outside
the formula, and of which we know only what comes out.
"""

import ast
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..tables.columns import is_vector
from ..tables.table import Table, is_renumbered
from .factors import as_factor
from .functions import OWN_FUNCTIONS
from .numeric import r_columns
from .operators import OPERATORS, sequence
from .python_code import PythonCode, arguments_of, in_row_order
from .reading import ALL_ROWS, RANGE, Expression
from .scope import Scope, unknown_function, unknown_name
from .vectors import Memory, Remembering, is_factor, kind_of, series, wrapped

# A summary with more values than this is the rows under another name.
LARGEST_SUMMARY = 100
# With no more rows than this, a list of knots or levels may be as long by chance.
FEWEST_ROWS = 10
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


@dataclass
class Evaluation:
    """One evaluation of an expression, on `columns` with so many `rows` from `table`.

    `state` has what each node learned, under the node's number. It is filled while `learning`, and only read
    afterwards. The last three fields are findings. An evaluation that `ran_python` code `is_opaque` if that code
    might let a row's value depend on the others. `invented` counts the rows to which the caller's own function
    gave a value although its input was missing.
    """

    expression: Expression
    columns: Mapping[str, Any]
    rows: int
    table: Table
    scope: Scope
    state: dict[int, Any]
    learning: bool
    ran_python: bool = False
    is_opaque: bool = False
    invented: int = 0

    @cached_property
    def numbers(self) -> dict[ast.AST, int]:
        return self.expression.tree.numbers

    def operand(self, node: ast.expr) -> Any:
        """A node's value as R's functions want it: in the rows' order, and in one of few types."""
        value = self.value(node)
        if isinstance(node, ast.Name) or not self.has_rows(node, value) or np.ndim(value) > 1:
            return value
        if isinstance(value, pd.Series) and isinstance(node, ast.Call) and not self.scope.patsy_meanings:
            value = in_row_order(value)
        value = series(value)
        return value if is_renumbered(value.index) else value.reset_index(drop=True)

    def has_rows(self, node: ast.AST, value: Any) -> bool:
        """Whether a node's value is one for each row. A remembered summary may be as long by chance."""
        is_sized = is_vector(value) or isinstance(value, pd.DataFrame)
        return node in self.numbers and is_sized and len(value) == self.rows and "summary" not in self._learned(node)

    def _learned(self, node: ast.AST) -> dict[str, Any]:
        return self.state.get(self.numbers.get(node, -1), {})

    def value(self, node: ast.expr) -> Any:
        if "summary" in self._learned(node):
            return self._learned(node)["summary"]
        was_opaque = self.is_opaque
        value = self._computed(node)
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value[()]
        if not self.learning or self.has_rows(node, value):
            return value
        if node not in self.numbers:
            self._check_constant(node, value)
        elif self._remember(node, value):
            self.is_opaque = was_opaque
        return value

    def _remember(self, node: ast.expr, value: Any) -> bool:
        """A summary of the fitted rows, such as a mean, is remembered in place of all that led to it."""
        summary = _as_summary(value)
        if summary is None:
            return False
        for below in ast.walk(node):
            self.state.pop(self.numbers.get(below, -1), None)
        self.state[self.numbers[node]] = {"summary": summary}
        return True

    def _check_constant(self, node: ast.expr, value: Any) -> None:
        """One with a value for each fitted row suits no other rows."""
        if is_vector(value) and len(value) == self.rows > FEWEST_ROWS:
            self.is_opaque = True
            if isinstance(node, ast.Subscript | ast.Attribute):  # The fit would keep those rows for ever.
                raise ValueError("it takes its rows from inside one of your objects. Store them as a column")

    def _computed(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name():
                return self.named(node)
            case ast.BinOp(left=left, op=op, right=right):
                return self._operate(node, op, [left, right])
            case ast.UnaryOp(op=op, operand=operand):
                return self._operate(node, op, [operand])
            case ast.BoolOp(op=op, values=operands):
                return self._operate(node, op, operands)
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in OPERATORS:
                return self._operate(node, op, [left, right])
            case ast.Compare(ops=[_, _, *_]):
                raise ValueError("comparisons cannot be chained. Join them with &")
            case ast.Call(func=ast.Name(id=name), args=ends) if name == RANGE:
                return sequence(*map(self.operand, ends))
            case ast.Subscript(value=matrix, slice=ast.Tuple(elts=[ast.Name(id=name), places])) if name == ALL_ROWS:
                return self._as_rows(node, r_columns(self.operand(matrix), self.operand(places)))
            case ast.Call(func=function) if self.own_name(function):
                return self._call_own(node)
        self.ran_python = True
        return PythonCode(self, node).run()

    def named(self, node: ast.Name) -> Any:
        column = self.expression.column_at(node)
        if column is not None:
            values = self.columns[column]
            return values if values.ndim > 1 else wrapped(values, column)
        name, called = self.expression.name_at(node) or (node.id, False)
        try:
            return self.scope.lookup(name, called)
        except KeyError:
            if called:
                raise unknown_function(name) from None
            dotted = re.search(rf"(?<![\w.]){re.escape(name)}(\.[\w.]+)?", self.expression.text)
            raise unknown_name(dotted[0] if dotted else name, self.table) from None

    def _as_rows(self, node: ast.AST, value: Any) -> Any:
        """Our own results are Series too, since a method may be called on them."""
        if self.has_rows(node, value) and value.ndim == 1 and not isinstance(value, pd.Series):
            return wrapped(value)
        return value

    def _operate(self, node: ast.expr, op: ast.AST, operands: list[ast.expr]) -> Any:
        values = [self.operand(operand) for operand in operands]
        if isinstance(op, _ORDERINGS):
            values = list(map(self.with_fitted_levels, operands, values))
        if isinstance(op, ast.In | ast.NotIn) and self.has_rows(operands[1], values[1]):
            self.is_opaque = True
        if isinstance(node, ast.BoolOp) and self.scope.patsy_meanings and "whole" in map(kind_of, values):
            raise ValueError("& and | are for conditions. For the bits of integers, use np.bitwise_and")
        return self._as_rows(node, OPERATORS[type(op)](*values))

    def with_fitted_levels(self, node: ast.expr, value: Any) -> Any:
        """New rows may lack some of a factor's levels, have them in another order, or be plain text."""
        if not isinstance(value, pd.Series) or not self.has_rows(node, value):
            return value
        if self.learning and is_factor(value):
            as_factor(self.memory(node, "factor"), value)
        elif "factor" in self._learned(node):
            return as_factor(self.memory(node, "factor"), value).set_axis(value.index)
        elif is_factor(value):
            return value.astype(object).infer_objects()
        return value

    def own_name(self, node: ast.expr) -> str | None:
        """The name at a node, if it stands for one of our functions."""
        name, called = self.expression.name_at(node) or ("", False)
        is_own = name in OWN_FUNCTIONS and any(self.scope.lookup(name, called) is own for own in OWN_FUNCTIONS.values())
        return name if is_own else None

    def memory(self, node: ast.expr, purpose: str = "memory") -> Memory:
        if node not in self.numbers or not self.learning:
            return self._learned(node).get(purpose, {})
        return self.state.setdefault(self.numbers[node], {}).setdefault(purpose, {})

    def _call_own(self, node: ast.Call) -> Any:
        function = self.value(node.func)
        arguments, options = arguments_of(node, self.operand)
        if isinstance(function, Remembering):
            arguments.insert(0, self.memory(node))
            function = function.function
        try:
            result = function(*arguments, **options)
        except TypeError:
            _check_arguments(str(self.own_name(node.func)), function, arguments, options)
            raise
        return self._as_rows(node, result)


def _as_summary(value: Any) -> Any:
    """As plain data, or None if it is not a few plain values."""
    if isinstance(value, pd.Timestamp):
        return (value.tz_convert("UTC") if value.tz else value).to_pydatetime(warn=False)
    if isinstance(value, pd.Timedelta):
        return value.to_pytimedelta()
    if value is not pd.NaT and isinstance(value, str | int | float | np.generic | date | timedelta):
        return value
    if isinstance(value, np.ndarray) and value.size <= LARGEST_SUMMARY and kind_of(value) != "other":
        return np.array(value)
    return None


def _check_arguments(name: str, function: Any, arguments: list[Any], options: dict[str, Any]) -> None:
    """Refuse by name an argument that the function does not take."""
    signature = inspect.signature(function)
    try:
        signature.bind(*arguments, **options)
    except TypeError as error:
        taken = [one.replace("_", ".") if one != "memory" else "" for one in signature.parameters]
        unknown = [option.replace("_", ".") for option in options if option not in signature.parameters]
        cause = f"{name}() has no argument {unknown[0]!r} here" if unknown else f"in {name}(), {error}"
        raise ValueError(f"{cause}. It takes {', '.join(filter(None, taken))}") from None
