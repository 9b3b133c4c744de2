"""The parts of an expression that are Python code: NumPy's, pandas', patsy's or the caller's own.

Such code gives what it would give outside the formula, but that a missing value is not lost in it.
"""

import ast
import contextlib
import inspect
from collections.abc import Callable, Collection
from typing import Any, Protocol

import numpy as np
import pandas as pd

from ...support.types import Mask
from ..tables.columns import as_series, plain
from ..tables.table import Table, is_renumbered
from .centring import finite_numbers
from .functions import SEES_MISSING
from .operators import MOST_TYPED, as_typed, sequence
from .reading import RANGE, Expression
from .scope import Scope
from .vectors import Memory, kind_of, numbers, taken, with_gaps, wrapped

TIME_UNIT = "time unit"
_LIBRARIES = ("numpy", "pandas", "scipy", "patsy", "statsmodels", "sm_crossed")
_ROW_WISE_METHODS = {"abs", "between", "clip", "fillna", "isna", "mask", "notna", "round", "where"}
_COMPARING_METHODS = {"between", "isin", "eq", "ne", "lt", "le", "gt", "ge"}


class Walk(Protocol):
    """What is needed of the `Evaluation` that meets the code."""

    expression: Expression
    rows: int
    table: Table
    scope: Scope
    learning: bool
    is_opaque: bool
    invented: int

    def value(self, node: ast.expr) -> Any: ...
    def named(self, node: ast.Name) -> Any: ...
    def has_rows(self, node: ast.AST, value: Any) -> bool: ...
    def own_name(self, node: ast.expr) -> str | None: ...
    def memory(self, node: ast.expr, purpose: str = "memory") -> Memory: ...
    def with_fitted_levels(self, node: ast.expr, value: Any) -> Any: ...


class PythonCode:
    """One call, attribute, subscript or other piece of Python.

    For each column that it receives, `gaps` marks the rows that lack a value. For each condition, `undecided` does.
    """

    def __init__(self, walk: Walk, node: ast.expr) -> None:
        self.walk = walk
        self.node = node
        function = node.func if isinstance(node, ast.Call) else node
        self.sees_missing = isinstance(function, ast.Attribute) and function.attr in SEES_MISSING
        self.is_callers = False
        self.gaps: list[Mask] = []
        self.undecided: list[Mask] = []

    def run(self) -> Any:
        result = self._evaluated(self.node)
        if not self.walk.has_rows(self.node, result):
            return result
        if isinstance(result, pd.Series) and not is_renumbered(result.index):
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
            return with_gaps(numbers(result), missing)
        return wrapped(with_gaps(plain(as_series(result)), missing))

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
            transform = function.__patsy_stateful_transform__()
            return _transformed(transform, self.walk.memory(node), self.walk.learning, arguments, options)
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
        as_in_statsmodels = (
            walk.scope.patsy_meanings and is_renumbered(walk.table.index) and walk.rows == len(walk.table)
        )
        if is_rs and is_position and not as_in_statsmodels:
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
    """A call's positional and named arguments."""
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
    typed = pd.Series(as_typed(column.to_numpy(), np.array(constants)), column.index, name=column.name)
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


def _for_numpy(value: Any) -> Any:
    """NumPy knows only NaN as a missing number."""
    is_nullable = isinstance(value, pd.Series) and value.dtype.kind in "iu" and value.hasnans
    return value.astype(float) if is_nullable else value


def _call(function: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
    return function(*map(_for_numpy, arguments), **options)


def _call_ufunc(function: np.ufunc, arguments: list[Any], options: dict[str, Any]) -> Any:
    if len(arguments) > function.nin:
        raise ValueError(f"NumPy's {function.__name__} takes {function.nin} argument(s), and would overwrite the next")
    result = _call(function, arguments, options)
    if getattr(result, "dtype", None) in (np.float16, np.float32, pd.Float32Dtype()):  # NumPy's choice for Booleans.
        return function(*(value * 1.0 for value in arguments), **options)
    return result


def _transformed(transform: Any, memory: Memory, learning: bool, arguments: list[Any], options: dict[str, Any]) -> Any:
    """By one of patsy's stateful transforms, such as `cr`. They cannot skip missing values."""
    columns = [value for value in arguments if np.ndim(value) and len(value) == len(arguments[0])]
    missing = np.zeros(len(arguments[0]), dtype=bool)
    for column in columns[:1] if isinstance(arguments[0], pd.Series) else columns:
        values = finite_numbers(column) if kind_of(column) == "number" else np.asarray(column)
        missing |= pd.isna(values).reshape(len(values), -1).any(axis=1)
    if missing.all():
        raise ValueError("all its values are missing")
    arguments = [value[~missing] if any(value is column for column in columns) else value for value in arguments]
    if learning:
        transform.memorize_chunk(*arguments, **options)
        transform.memorize_finish()
        memory.update(vars(transform))
    vars(transform).update(memory)
    result = transform.transform(*arguments, **options)
    result = np.asarray(result) if np.ndim(result) > 1 else plain(as_series(result))
    return taken(result, np.where(missing, -1, np.cumsum(~missing) - 1)) if missing.any() else result
