"""Walk an expression's tree on some rows.

Operators and our own functions follow R. Everything else is Python code, which gives what it would give outside
the formula, and of which we know only what comes out.
"""

import ast
import inspect
import re
from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas as pd

from ..tables.columns import as_series, is_vector, plain
from ..tables.table import Table, is_renumbered
from . import python_code
from .factors import as_factor
from .functions import OWN_FUNCTIONS, SEES_MISSING
from .numeric import r_columns
from .operators import OPERATORS, sequence
from .reading import ALL_ROWS, RANGE, Expression
from .scope import Scope, unknown_function, unknown_name
from .vectors import Remembering, is_factor, kind_of, wrapped

# A summary with more values than this is the rows under another name.
LARGEST_SUMMARY = 100
# With no more rows than this, a list of knots or levels may be as long by chance.
FEWEST_ROWS = 10
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


class Evaluation:
    """One evaluation of an expression, on the `columns` of `table`.

    `state` has what each node learned, under the node's number. It is filled while `learning`, and only read
    afterwards. After it `ran_python`, it `is_opaque` if that code might let a row's value depend on the others.
    `invented` counts the rows to which the caller's own function gave a value although its input was missing.
    """

    def __init__(
        self,
        expression: Expression,
        columns: Mapping[str, Any],
        rows: int,
        table: Table,
        scope: Scope,
        state: dict[int, Any],
        learning: bool,
    ) -> None:
        self.expression = expression
        self.numbers = expression.tree.numbers
        self.columns = columns
        self.rows = rows
        self.table = table
        self.scope = scope
        self.state = state
        self.learning = learning
        self.ran_python = False
        self.is_opaque = False
        self.invented = 0

    def operand(self, node: ast.expr) -> Any:
        """A node's value as R's functions want it: in the rows' order, and in one of few types."""
        value = self._value(node)
        if not self._has_rows(node, value) or np.ndim(value) > 1:
            return value
        if isinstance(value, pd.Series) and isinstance(node, ast.Call) and not self.scope.patsy_meanings:
            value = python_code.in_row_order(value)
        is_ready = isinstance(value, pd.Series) and value.dtype == np.float64 and is_renumbered(value.index)
        return value if is_ready else wrapped(plain(as_series(value)))

    def _has_rows(self, node: ast.AST, value: Any) -> bool:
        is_sized = is_vector(value) or isinstance(value, pd.DataFrame)
        return node in self.numbers and is_sized and len(value) == self.rows

    def _value(self, node: ast.expr) -> Any:
        """A summary of the fitted rows, such as a mean, is remembered in place of all that led to it."""
        number = self.numbers.get(node)
        if "summary" in self.state.get(number, ()):  # type: ignore[arg-type]
            return self.state[number]["summary"]  # type: ignore[index]
        was_opaque = self.is_opaque
        value = self._computed(node)
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value[()]
        if self.learning and number is None and is_vector(value) and len(value) == self.rows > FEWEST_ROWS:
            self.is_opaque = True
            if isinstance(node, ast.Subscript | ast.Attribute):  # The fit would keep that object for ever.
                raise ValueError("it takes its rows from inside one of your objects. Store them as a column")
        if self.learning and number is not None and not self._has_rows(node, value):
            summary = _as_summary(value)
            if summary is not None:
                for below in ast.walk(node):
                    self.state.pop(self.numbers.get(below), None)  # type: ignore[arg-type]
                self.state[number] = {"summary": summary}
                self.is_opaque = was_opaque
        return value

    def _computed(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name():
                return self._named(node)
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
            case ast.Call(func=function) if self._own_name(function):
                return self._call_own(node)
        return self._run_python(node)

    def _named(self, node: ast.Name) -> Any:
        column = self.expression.column_at(node)
        if column is not None:
            values = self.columns[column]
            return values if values.ndim > 1 else wrapped(values).rename(column)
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
        if self._has_rows(node, value) and value.ndim == 1 and not isinstance(value, pd.Series):
            return wrapped(value)
        return value

    def _operate(self, node: ast.expr, op: ast.AST, operands: list[ast.expr]) -> Any:
        values = [self.operand(operand) for operand in operands]
        if isinstance(op, _ORDERINGS):
            values = list(map(self._with_fitted_levels, operands, values))
        if isinstance(op, ast.In | ast.NotIn) and self._has_rows(operands[1], values[1]):
            self.is_opaque = True
        if isinstance(node, ast.BoolOp) and self.scope.patsy_meanings and "whole" in map(kind_of, values):
            raise ValueError("& and | are for conditions. For the bits of integers, use np.bitwise_and")
        return self._as_rows(node, OPERATORS[type(op)](*values))

    def _with_fitted_levels(self, node: ast.expr, value: Any) -> Any:
        """New rows may lack some of a factor's levels, have them in another order, or be plain text."""
        if not isinstance(value, pd.Series) or not self._has_rows(node, value):
            return value
        number = self.numbers[node]
        if self.learning and is_factor(value):
            as_factor(self.state.setdefault(number, {}).setdefault("as a factor", {}), value)
        elif "as a factor" in self.state.get(number, ()):
            return as_factor(self.state[number]["as a factor"], value).set_axis(value.index)
        elif is_factor(value):
            return value.astype(object).infer_objects()
        return value

    def _own_name(self, node: ast.expr) -> str | None:
        name, called = self.expression.name_at(node) or ("", False)
        return name if name in OWN_FUNCTIONS and self._is_own(name, called) else None

    def _is_own(self, name: str, called: bool) -> bool:
        return not self.scope.is_callers(name, called) and self.scope.lookup(name, called) is not round

    def _memory(self, node: ast.expr) -> dict[str, Any]:
        number = self.numbers.get(node)
        return {} if number is None else self.state.setdefault(number, {}).setdefault("memory", {})

    def _call_own(self, node: ast.Call) -> Any:
        function = self._value(node.func)
        arguments, options = self._arguments(node, self.operand)
        if isinstance(function, Remembering):
            arguments.insert(0, self._memory(node))
            function = function.function
        try:
            result = function(*arguments, **options)
        except TypeError:
            _check_arguments(str(self._own_name(node.func)), function, arguments, options)
            raise
        return self._as_rows(node, result)

    def _arguments(self, node: ast.Call, evaluate: Any) -> tuple[list[Any], dict[str, Any]]:
        arguments: list[Any] = []
        for argument in node.args:
            arguments.extend(evaluate(argument.value) if isinstance(argument, ast.Starred) else [evaluate(argument)])
        options = {}
        for option in node.keywords:
            options |= {option.arg: evaluate(option.value)} if option.arg else evaluate(option.value)
        return arguments, options

    def _run_python(self, node: ast.expr) -> Any:
        function = node.func if isinstance(node, ast.Call) else node
        name = function.attr if isinstance(function, ast.Attribute) else ""
        inputs = python_code.Inputs(sees_missing=name in SEES_MISSING)
        self.ran_python = True
        result = self._python(node, inputs)
        if not self._has_rows(node, result):
            return result
        self.invented += inputs.invented(result)
        return inputs.with_gaps(result)

    def _python(self, node: ast.expr, inputs: python_code.Inputs) -> Any:
        def part(child: ast.expr) -> Any:
            if isinstance(child, ast.List | ast.Tuple | ast.Dict | ast.Slice | ast.Lambda):
                return self._python(child, inputs)
            value = self._with_fitted_levels(child, self._value(child))
            return inputs.passed(value) if self._has_rows(child, value) else value

        def attribute(child: ast.expr) -> Any:
            return getattr(attribute(child.value), child.attr) if isinstance(child, ast.Attribute) else part(child)

        match node:
            case ast.List(elts=items) | ast.Tuple(elts=items) if not any(isinstance(x, ast.Starred) for x in items):
                self.is_opaque |= node in self.numbers
                return (list if isinstance(node, ast.List) else tuple)(map(part, items))
            case ast.Dict(keys=keys, values=values) if None not in keys:
                return dict(zip(map(part, keys), map(part, values), strict=True))  # type: ignore[arg-type]
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(end and part(end) for end in (lower, upper, step)))
            case ast.Call():
                return self._call_python(node, attribute(node.func), *self._arguments(node, part), inputs)
        self.is_opaque |= node in self.numbers
        match node:
            case ast.Attribute():
                return attribute(node)
            case ast.Subscript(value=target, slice=index):
                key = part(index)
                self._check_subscript(target, key)
                return part(target)[key]
        inputs.runs_callers_code = isinstance(node, ast.Lambda)
        return eval(compile(ast.Expression(node), self.expression.text, "eval"), self._namespace())

    def _call_python(
        self, node: ast.Call, function: Any, arguments: list[Any], options: dict[str, Any], inputs: python_code.Inputs
    ) -> Any:
        if hasattr(function, "__patsy_stateful_transform__"):
            transform = function.__patsy_stateful_transform__()
            return python_code.transformed(transform, self._memory(node), self.learning, arguments, options)
        if isinstance(function, np.ufunc):
            self.is_opaque |= function.signature is not None
            return python_code.call_ufunc(function, arguments, options)
        self.is_opaque |= node in self.numbers
        inputs.runs_callers_code |= any(map(python_code.is_callers_code, [function, *arguments]))
        return python_code.call(function, arguments, options)

    def _check_subscript(self, target: ast.expr, key: Any) -> None:
        """R counts from 1 and Python from 0, so a position in one of R's vectors could mean either."""
        is_own_call = isinstance(target, ast.Call) and (self._own_name(target.func) or _is_range(target))
        column = self.expression.column_at(target)
        is_rs = is_own_call or (column is not None and self.columns[column].ndim == 1)
        if is_rs and not isinstance(key, tuple) and (isinstance(key, slice) or kind_of(key) != "flag"):
            raise ValueError("R counts positions from 1, and Python from 0. Use .iloc[...], or store a column")

    def _namespace(self) -> dict[str, Any]:
        """For lambdas and comprehensions, which may bind some of the names themselves."""
        namespace: dict[str, Any] = {RANGE: sequence}
        for number in range(len(self.expression.columns)):
            namespace[f"_c{number}"] = self._named(ast.Name(f"_c{number}")).copy()
        for number, (name, called) in enumerate(self.expression.names):
            try:
                namespace[f"_n{number}"] = self.scope.lookup(name, called)
            except KeyError:
                continue
        return namespace


def _is_range(node: ast.Call) -> bool:
    return isinstance(node.func, ast.Name) and node.func.id == RANGE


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
