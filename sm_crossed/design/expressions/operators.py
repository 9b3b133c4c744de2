"""The operators, with R's meanings and R's treatment of missing values."""

import ast
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from ...support.errors import LimitError
from ...support.types import Floats
from .vectors import kind_of, number, numbers, series, texts, with_gaps

LONGEST_RANGE = 1_000_000
# A list with more numbers than this was not typed into a formula.
MOST_TYPED = 100
_NUMERIC = {"whole", "number", "flag"}
# These keep integers exact. Products and powers could overflow.
_EXACT = (operator.add, operator.sub, operator.mod, operator.floordiv)


def arithmetic(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    operands = (left, right)
    if not any(isinstance(x, pd.Series) for x in operands):
        return _among_constants(function, left, right)
    kinds = {kind_of(x) for x in operands}
    if kinds == {"text"} and function is operator.add:
        return left + right
    if kinds & {"time", "other"}:
        return function(left, right)
    result = function(*_conformed(numbers(left), numbers(right)))
    if kinds == {"whole"} and function in _EXACT:
        may_overflow = (np.abs(result) >= 2**62).any() or any(getattr(x, "dtype", None) == np.uint64 for x in operands)
        is_division = function in (operator.mod, operator.floordiv)
        if not ((numbers(right) == 0).any() if is_division else may_overflow):
            return function(left, right)
    return result


def _among_constants(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Python's own lists keep Python's meanings, and so do the matrices of contrasts."""
    if function is operator.pow:
        return np.power(left * 1.0, right)
    # NumPy would add Booleans as `or`.
    return function(*(x * 1 if getattr(x, "dtype", None) == np.bool_ else x for x in (left, right)))


def _conformed(left: Any, right: Any) -> tuple[Any, Any]:
    """A column beside a matrix applies to each of the matrix's columns."""
    if {left.ndim, right.ndim} == {1, 2}:
        return left.reshape(len(left), -1), right.reshape(len(right), -1)
    return left, right


def negative(x: Any) -> Any:
    return -numbers(x) if kind_of(x) == "flag" else -x


def comparison(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """NumPy finds a missing value unequal to everything, and R finds the answer missing."""
    kinds = {kind_of(left), kind_of(right)}
    if kinds <= _NUMERIC and kinds != {"whole"}:
        left, right = _conformed(numbers(left), numbers(right))
        left = as_typed(left, right) if right.ndim == 0 else left
        right = as_typed(right, left) if left.ndim == 0 else right
    elif function in (operator.eq, operator.ne) and kinds & {"text", "factor"} and "time" not in kinds:
        # In R, 2 equals "2", and TRUE equals "TRUE".
        left = _spelled(left)
        right = _spelled(right)
    elif "time" in kinds and kinds & _NUMERIC:
        raise ValueError("a date or a duration cannot be compared with a number. Convert it with as.numeric()")
    missing = np.asarray(pd.isna(left)) | np.asarray(pd.isna(right))
    result = function(left, right)
    if isinstance(result, pd.Series):
        result = result.to_numpy(bool, na_value=False)
    return with_gaps(np.asarray(result, dtype=bool), missing)


def as_typed(values: Floats, constants: Floats) -> Floats:
    """Stata and others store 0.2 in single precision, as 0.200000003. That must not count as above 0.2."""
    for constant in constants[constants % 1 > 0]:
        single = np.float32(constant)
        if float(str(single)) == constant:
            values = np.where(values == float(single), constant, values)
    return values


def _spelled(x: Any) -> Any:
    return texts(x) if np.ndim(x) or kind_of(x) == "factor" else texts(x)[0]


def is_in(values: Any, options: Any) -> Any:
    """As in R, the answer is never missing."""
    is_single = not np.ndim(values) and kind_of(values) != "factor"
    values = series(values)
    options = series(list(options) if isinstance(options, set | frozenset | dict) else options)
    if {kind_of(values), kind_of(options)} & {"text", "factor", "other"}:
        found = pd.Series(texts(values), dtype=object).isin(texts(options.dropna()))
    elif kind_of(values) != kind_of(options) or kind_of(values) == "number":
        found = pd.Series(as_typed(numbers(values), numbers(options)[:MOST_TYPED])).isin(numbers(options))
    else:
        found = values.isin(options.dropna())
    result = np.where(values.isna(), options.isna().any(), found.to_numpy(bool))
    return result[0] if is_single else result


def logical(settled_by: bool, *operands: Any) -> Any:
    """`&` is settled by any FALSE, and `|` by any TRUE. Otherwise a missing operand leaves the answer missing."""
    values = [numbers(x) for x in operands]
    missing = reduce(np.logical_or, map(np.isnan, values))
    settled = reduce(np.logical_or, [~np.isnan(x) & ((x != 0) == settled_by) for x in values])
    return with_gaps(np.asarray(settled == settled_by), np.asarray(missing & ~settled))


def negation(x: Any) -> Any:
    return comparison(operator.eq, numbers(x), 0.0)


def sequence(first: Any, last: Any) -> Any:
    """R's `first:last`."""
    if np.size(first) > 1 or np.size(last) > 1:
        raise ValueError("inside a function, a colon makes a range such as 1:3. For factors, use interaction(a, b)")
    start = number(first, "the start of a range")
    stop = number(last, "the end of a range")
    if not abs(stop - start) < LONGEST_RANGE:
        raise LimitError(f"The range {start:g}:{stop:g} has over {LONGEST_RANGE:,} values.")
    steps = np.arange(int(abs(stop - start) + 1e-10) + 1)
    return (int(start) if start.is_integer() else start) + (steps if start <= stop else -steps)


OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: partial(arithmetic, operator.add),
    ast.Sub: partial(arithmetic, operator.sub),
    ast.Mult: partial(arithmetic, operator.mul),
    ast.Div: partial(arithmetic, operator.truediv),
    ast.FloorDiv: partial(arithmetic, operator.floordiv),
    ast.Mod: partial(arithmetic, operator.mod),
    ast.Pow: partial(arithmetic, operator.pow),
    ast.MatMult: operator.matmul,
    ast.USub: negative,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: negation,
    ast.And: partial(logical, False),
    ast.Or: partial(logical, True),
    ast.Eq: partial(comparison, operator.eq),
    ast.NotEq: partial(comparison, operator.ne),
    ast.Lt: partial(comparison, operator.lt),
    ast.LtE: partial(comparison, operator.le),
    ast.Gt: partial(comparison, operator.gt),
    ast.GtE: partial(comparison, operator.ge),
    ast.In: is_in,
    ast.NotIn: lambda values, options: ~is_in(values, options),
}
