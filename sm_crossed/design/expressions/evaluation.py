"""Walk an expression's tree on some rows.

Operators and our own functions follow R. Everything else is Python code, which gives what it would give outside
the formula, but that a missing value is not lost in it. Of that we know only what comes out.
"""

import ast
import contextlib
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ...support import Mask
from ..tables.table import Table, as_series, is_renumbered, is_vector, plain
from . import vectors
from .factors import as_factor
from .functions import OWN_FUNCTIONS, SEES_MISSING
from .numeric import r_columns
from .reading import ALL_ROWS, RANGE, Expression, Scope, unknown_function, unknown_name
from .transforms import finite_numbers
from .vectors import MOST_TYPED, OPERATORS, Memory, Remembering, is_factor, kind_of, numbers, sequence, wrapped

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
        value = vectors.series(value)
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
        elif (summary := _as_summary(value)) is not None:
            # A summary of the fitted rows, such as a mean, is remembered in place of all that led to it.
            for below in ast.walk(node):
                self.state.pop(self.numbers.get(below, -1), None)
            self.state[self.numbers[node]] = {"summary": summary}
            self.is_opaque = was_opaque
        return value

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
        name, called = self.expression.name_at(node)
        try:
            return self.scope.lookup(name, called)
        except KeyError:
            if called:
                raise unknown_function(name) from None
            dotted = re.search(rf"(?<![\w.]){re.escape(name)}(\.[\w.]+)?", self.expression.text)
            raise unknown_name(dotted[0] if dotted else name, self.table) from None

    def _as_rows(self, node: ast.AST, value: Any) -> Any:
        """Our own results are Series too, since a method may be called on them."""
        is_bare = self.has_rows(node, value) and value.ndim == 1 and not isinstance(value, pd.Series)
        return wrapped(value) if is_bare else value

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
        name, called = self.expression.name_at(node)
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


TIME_UNIT = "time unit"
_LIBRARIES = ("numpy", "pandas", "scipy", "patsy", "statsmodels", "sm_crossed")
_ROW_WISE_METHODS = {"abs", "between", "clip", "fillna", "isna", "mask", "notna", "round", "where"}
_COMPARING_METHODS = {"between", "isin", "eq", "ne", "lt", "le", "gt", "ge"}


class PythonCode:
    """One call, attribute, subscript or other piece of Python.

    For each column that it receives, `gaps` marks the rows that lack a value. For each condition, `undecided` does.
    """

    def __init__(self, walk: "Evaluation", node: ast.expr) -> None:
        self.walk = walk
        self.node = node
        function = node.func if isinstance(node, ast.Call) else node
        self.sees_missing = isinstance(function, ast.Attribute) and function.attr in SEES_MISSING
        self.is_callers = False
        self.gaps: list[Mask] = []
        self.undecided: list[Mask] = []

    def run(self) -> Any:
        result = self._evaluated(self.node)
        is_relabelled = isinstance(result, pd.Series) and not is_renumbered(result.index)
        if is_relabelled or not self.walk.has_rows(self.node, result):
            return result
        # A Boolean or an integer has no way to be missing, so it is made so wherever its input is.
        can_be_missing = kind_of(result) not in ("flag", "whole")
        if can_be_missing and self.is_callers and self.gaps and np.ndim(result) == 1:
            # The caller may mean to fill the gaps, or may have tested NaN > 0.
            self.walk.invented += int((np.all(self.gaps, axis=0) & ~np.asarray(pd.isna(result))).sum())
        lost = self.undecided if can_be_missing else self.undecided + self.gaps
        if not lost:
            return result
        missing = np.asarray(np.any(lost, axis=0))
        if np.ndim(result) > 1:
            return vectors.with_gaps(numbers(result), missing)
        return wrapped(vectors.with_gaps(plain(as_series(result)), missing))

    def _evaluated(self, node: ast.expr) -> Any:
        match node:
            case ast.Call(func=function):
                return self._called(node, self._attribute(function), *arguments_of(node, self._input))
            case ast.Dict(keys=keys, values=values) if None not in keys:
                return {self._input(key): self._input(value) for key, value in zip(keys, values, strict=True) if key}
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(end and self._input(end) for end in (lower, upper, step)))
        self._may_mix_rows(node)
        match node:
            case ast.List(elts=items) | ast.Tuple(elts=items) if not any(isinstance(x, ast.Starred) for x in items):
                inputs = [self._input(item) for item in items]
                return inputs if isinstance(node, ast.List) else tuple(inputs)
            case ast.Attribute():
                return self._attribute(node)
            case ast.Subscript(value=target, slice=index):
                return self._subscripted(target, self._input(target), self._input(index))
        self.is_callers = True
        return eval(compile(ast.Expression(node), self.walk.expression.text, "eval"), self._namespace())

    def _may_mix_rows(self, node: ast.expr) -> None:
        self.walk.is_opaque |= node in self.walk.expression.tree.numbers

    def _attribute(self, node: ast.expr) -> Any:
        """In `f.str.startswith`, the input is `f`."""
        return getattr(self._attribute(node.value), node.attr) if isinstance(node, ast.Attribute) else self._input(node)

    def _input(self, node: ast.expr) -> Any:
        """Rows are passed as a copy, since the code may change them."""
        if isinstance(node, ast.List | ast.Tuple | ast.Dict | ast.Slice | ast.Lambda):
            return self._evaluated(node)
        value = self.walk.with_fitted_levels(node, self.walk.value(node))
        if not self.walk.has_rows(node, value) or not hasattr(value, "copy"):
            return value
        if isinstance(value, pd.Series) and value.dtype.kind in "Mm":
            value = _in_fitted_unit(self.walk.memory(node, TIME_UNIT), self.walk.learning, value)
        if isinstance(value, pd.Series) and not self.sees_missing and value.hasnans and is_renumbered(value.index):
            if value.dtype.kind == "b":  # NumPy has no missing Boolean.
                self.undecided.append(value.isna().to_numpy())
                return value.fillna(False).astype(bool)
            self.gaps.append(value.isna().to_numpy())
        return value.copy()

    def _called(self, node: ast.Call, function: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
        if hasattr(function, "__patsy_stateful_transform__"):
            return _transformed(vectors.remembering(function), self.walk.memory(node), arguments, options)
        if isinstance(function, np.ufunc) and function.signature is None:
            return _call_ufunc(function, arguments, options)
        if not _is_row_wise(function, options):
            self._may_mix_rows(node)
        self.is_callers |= any(map(_is_callers_code, [function, *arguments]))
        return _call(_comparing_as_typed(function, [*arguments, *options.values()]), arguments, options)

    def _subscripted(self, target: ast.expr, value: Any, key: Any) -> Any:
        """R counts from 1 and Python from 0, so a position in one of R's vectors could mean either."""
        walk = self.walk
        if isinstance(target, ast.Call):
            is_rs = bool(walk.own_name(target.func)) or getattr(target.func, "id", None) == RANGE
        else:
            is_rs = walk.expression.column_at(target) is not None and value.ndim == 1
        is_position = isinstance(key, slice) or (not isinstance(key, tuple) and kind_of(key) != "flag")
        # statsmodels looks up the rows' labels, and here a row is labelled by its position.
        are_labels_positions = is_renumbered(walk.table.index) and walk.rows == len(walk.table)
        if is_rs and is_position and not (walk.scope.patsy_meanings and are_labels_positions):
            raise ValueError("R counts positions from 1, and Python from 0. Use .iloc[...], or store a column")
        return value[key]

    def _namespace(self) -> dict[str, Any]:
        """For lambdas and comprehensions, which may bind some of the names themselves."""
        expression = self.walk.expression
        namespace: dict[str, Any] = {RANGE: sequence}
        for number in range(len(expression.columns)):
            namespace[f"_c{number}"] = self.walk.named(ast.Name(f"_c{number}")).copy()
        for number, (name, called) in enumerate(expression.names):
            with contextlib.suppress(KeyError):
                namespace[f"_n{number}"] = self.walk.scope.lookup(name, called)
        return namespace


def arguments_of(node: ast.Call, evaluate: Callable[[ast.expr], Any]) -> tuple[list[Any], dict[str, Any]]:
    arguments: list[Any] = []
    for argument in node.args:
        arguments.extend(evaluate(argument.value) if isinstance(argument, ast.Starred) else [evaluate(argument)])
    options: dict[str, Any] = {}
    for option in node.keywords:
        options.update({option.arg: evaluate(option.value)} if option.arg else evaluate(option.value))
    return arguments, options


def _in_fitted_unit(memory: Memory, learning: bool, times: pd.Series) -> pd.Series:
    """Code such as `date.astype(int)` counts in the unit of storage, which new rows need not share."""
    if learning:
        memory["unit"] = times.dt.unit
    if "unit" not in memory:
        return times
    return pd.Series(times.array.as_unit(memory["unit"], round_ok=False), times.index, name=times.name)


def _is_callers_code(value: Any) -> bool:
    return inspect.isfunction(value) and (value.__module__ or "").partition(".")[0] not in _LIBRARIES


def _is_row_wise(function: Any, options: dict[str, Any]) -> bool:
    """Whether a function is a common one that needs no trial on single rows."""
    if isinstance(getattr(function, "__self__", None), pd.Series):
        return function.__name__ in _ROW_WISE_METHODS and set(options) <= {"lower", "upper", "other", "value"}
    return any(function is known for known in (np.where, np.clip, np.round, np.nan_to_num))


def _comparing_as_typed(function: Any, arguments: list[Any]) -> Any:
    """`dose.between(0.2, 0.3)` treats single precision as `dose <= 0.3` does."""
    column = getattr(function, "__self__", None)
    if not isinstance(column, pd.Series) or column.dtype != float or function.__name__ not in _COMPARING_METHODS:
        return function
    listed = [value if pd.api.types.is_list_like(value) else [value] for value in arguments]
    short = [values for values in listed if isinstance(values, Collection) and len(values) <= MOST_TYPED]
    constants = [value for values in short for value in values if isinstance(value, float)]
    typed = pd.Series(vectors.as_typed(column.to_numpy(), np.array(constants)), column.index, name=column.name)
    return getattr(typed, function.__name__)


def in_row_order(values: pd.Series) -> pd.Series:
    """As pandas would store it in a column: by its labels, if a sort or a grouping has moved them."""
    index = values.index
    if is_renumbered(index):
        return values
    if isinstance(index, pd.MultiIndex):
        raise ValueError("its result is in the order of its groups. Use .transform(), or store it as a column")
    is_moved = index.name is None and index.dtype.kind == "i" and is_renumbered(index.sort_values())
    return values.sort_index() if is_moved else values


def _call(function: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
    """NumPy knows only NaN as a missing number."""
    has_gaps = [isinstance(x, pd.Series) and x.dtype.kind in "iu" and x.hasnans for x in arguments]
    return function(*(x.astype(float) if gaps else x for x, gaps in zip(arguments, has_gaps, strict=True)), **options)


def _call_ufunc(function: np.ufunc, arguments: list[Any], options: dict[str, Any]) -> Any:
    if len(arguments) > function.nin:
        raise ValueError(f"NumPy's {function.__name__} takes {function.nin} argument(s), and would overwrite the next")
    result = _call(function, arguments, options)
    if getattr(result, "dtype", None) in (np.float16, np.float32, pd.Float32Dtype()):  # NumPy's choice for Booleans.
        return function(*(value * 1.0 for value in arguments), **options)
    return result


def _transformed(transform: Remembering, memory: Memory, arguments: list[Any], options: dict[str, Any]) -> Any:
    """By one of patsy's stateful transforms, such as `cr`. They cannot skip missing values."""
    columns = [value for value in arguments if np.ndim(value) and len(value) == len(arguments[0])]
    missing = np.zeros(len(arguments[0]), dtype=bool)
    for column in columns[:1] if isinstance(arguments[0], pd.Series) else columns:
        values = finite_numbers(column) if kind_of(column) == "number" else np.asarray(column)
        missing |= pd.isna(values).reshape(len(values), -1).any(axis=1)
    if missing.all():
        raise ValueError("all its values are missing")
    arguments = [value[~missing] if any(value is column for column in columns) else value for value in arguments]
    result = transform.function(memory, *arguments, **options)
    result = np.asarray(result) if np.ndim(result) > 1 else plain(as_series(result))
    return vectors.spread_over(result, ~missing)
