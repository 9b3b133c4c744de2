"""The values inside an expression, conversions among them, and R's operators on them.

A value for each row is a Series, or a matrix (rows × columns). R's `c(1, 2)` is a NumPy array.
"""

import ast
import operator
from collections.abc import Callable
from dataclasses import replace
from datetime import date, time, timedelta
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
from patsy import builtins

from ...support import Floats, Indices, LimitError, Mask, record
from ..tables.table import as_series, is_vector, plain
from ..tables.values import FLOAT_WHOLE_LIMIT, Labels, as_labels, check_exact, examples, is_numeric, level_text

# What patsy's `C` returns: the data, with a contrast and levels.
CategoricalBox = type(builtins.C(None))
Memory = dict[str, Any]
_PLAIN = (np.float64, np.int64, np.bool_)


@record
class Remembering:
    """A function that learns from the fitted rows, and repeats that on new ones.

    Its first argument is a dict, which is empty while fitting, and which it fills with plain data.
    """

    function: Callable[..., Any]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function({}, *arguments, **options)


def remembering(function: Any) -> Remembering:
    """One of ours, or one of patsy's stateful transforms, such as `cr`, which keep their memory as attributes."""

    def transformed(memory: Memory, *arguments: Any, **options: Any) -> Any:
        transform = function.__patsy_stateful_transform__()
        if not memory:
            transform.memorize_chunk(*arguments, **options)
            transform.memorize_finish()
            memory.update(vars(transform))
        vars(transform).update(memory)
        return transform.transform(*arguments, **options)

    return function if isinstance(function, Remembering) else Remembering(transformed)


def is_factor(x: Any) -> bool:
    return isinstance(x, CategoricalBox) or isinstance(getattr(x, "dtype", None), pd.CategoricalDtype)


def series(x: Any) -> pd.Series:
    """Any vector, or a single value, in one of the types of `plain`."""
    if isinstance(x, CategoricalBox):
        found = unboxed(x)
        return pd.Series(pd.Categorical.from_codes(found.codes, found.levels))
    if isinstance(x, pd.Series) and (isinstance(x.dtype, pd.CategoricalDtype | pd.StringDtype) or x.dtype in _PLAIN):
        return x
    return wrapped(plain(as_series(x if is_vector(x) else [x])))


def wrapped(values: Any, name: str | None = None) -> pd.Series:
    """Without pandas' guess at the type of Python objects."""
    return pd.Series(values, dtype=object if values.dtype == object else None, name=name, copy=False)


def unboxed(box: Any) -> Labels:
    found = labels(box.data)
    if box.levels is not None:
        if not is_vector(box.levels):
            raise ValueError("the third argument of C() lists the levels; R's how.many is not offered")
        levels = pd.Index(list(box.levels))
        codes, unlisted = found.recoded(levels)
        if unlisted:
            raise ValueError(f"its levels leave out {examples(unlisted)}")
        found = Labels(codes, levels, categorical=True)
    return replace(found, declared=True, contrast=box.contrast)


def labels(x: Any) -> Labels:
    found = as_labels(series(x))
    check_exact("A factor", found.levels)
    return found


def kind_of(x: Any) -> str:
    """One of "whole", "number", "flag", "text", "factor", "time" and "other"."""
    if is_factor(x):
        return "factor"
    if isinstance(x, pd.DataFrame):
        return "number"
    if isinstance(x, date | time | timedelta):
        return "time"
    values = x if hasattr(x, "dtype") else np.asarray(x)
    if values.dtype.kind == "O":
        inferred = pd.api.types.infer_dtype(values if values.ndim == 1 else values.ravel())
        return {"string": "text", "integer": "whole", "boolean": "flag", "empty": "number"}.get(inferred, "other")
    kinds = {"f": "number", "i": "whole", "u": "whole", "b": "flag", "U": "text", "M": "time", "m": "time"}
    return kinds.get(values.dtype.kind, "other")


def numbers(x: Any) -> Floats:
    """In double precision, with NaN for what is missing. Booleans count as 0 and 1."""
    is_plain = isinstance(x, np.ndarray | int | float | np.number) and np.asarray(x).dtype.kind in "fiub"
    if is_plain or (not isinstance(x, CategoricalBox) and np.ndim(x) == 2):
        return np.asarray(x, dtype=float)
    values = series(x)
    if not is_numeric(values):
        advice = " Convert it with as.numeric()." if kind_of(values) == "time" else ""
        raise ValueError(f"it needs numbers, and has {examples(values.dropna().unique().tolist(), 3)}.{advice}")
    floats = values.to_numpy(float, na_value=np.nan)
    return floats if is_vector(x) else np.asarray(floats[0])


def number(x: Any, name: str) -> float:
    if np.size(x) != 1 or kind_of(x) not in ("whole", "number", "flag"):
        raise ValueError(f"{name} must be one number")
    return float(np.asarray(x).item())


def whole_number(x: Any, name: str) -> int:
    if not number(x, name).is_integer():
        raise ValueError(f"{name} must be a whole number")
    return int(number(x, name))


def flag(x: Any, name: str) -> bool:
    if np.ndim(x) or x not in (True, False):
        raise ValueError(f"{name} must be TRUE or FALSE")
    return bool(x)


def whole_like(result: Floats, *inputs: Any) -> Any:
    """Whole numbers stay so, since `factor(abs(k))` names its levels by them."""
    if result.ndim > 1 or any(kind_of(x) != "whole" for x in inputs) or (abs(result) >= FLOAT_WHOLE_LIMIT).any():
        return result
    missing = np.isnan(result)
    return with_gaps(np.where(missing, 0, result).astype(np.int64), missing)


def with_gaps(values: Any, missing: Mask) -> Any:
    """An array with these entries missing, in a type that can say so."""
    if not missing.any():
        return values
    if values.ndim != 1:
        return np.where(missing if missing.ndim == values.ndim else missing[:, None], np.nan, values)
    return taken(values, np.where(missing, -1, np.arange(len(values))))


def taken(values: Any, places: Indices) -> Any:
    """The rows at these places, and a missing value for -1."""
    if isinstance(values, Labels):
        return replace(values, codes=np.append(values.codes, -1)[places])
    if values.dtype.kind in "iub":
        values = pd.array(values)
    return pd.api.extensions.take(values, places, allow_fill=True)


def spread_over(values: Any, present: Mask) -> Any:
    """The values of the `present` rows, with missing ones for the others."""
    return values if present.all() else taken(values, np.where(present, np.cumsum(present) - 1, -1))


def texts(x: Any) -> Any:
    """An array of R's spelling of each value, with None for what is missing."""
    found = labels(x)
    spelled = np.array([*map(level_text, found.levels.tolist()), None], dtype=object)
    return spelled[found.codes]


def plain_levels(levels: pd.Index) -> list[Any]:
    """Levels as built-in values. Dates and the like are known by their text."""
    return [level if isinstance(level, str | int | float) else level_text(level) for level in levels.tolist()]


def places_among(found: Labels, levels: list[Any]) -> Indices:
    """The place of each of `found`'s levels among others, or -1. As in R, 2 and "2" are the same level."""
    places = {level_text(level): place for place, level in enumerate(levels)}
    return np.array([places.get(level_text(level), -1) for level in found.levels.tolist()], dtype=np.intp)


def codes_among(x: Any, levels: list[Any]) -> Indices:
    """Each row's place among the levels, or -1 where it is missing. Any other value is an error."""
    found = labels(x).without_unused()
    places = places_among(found, levels)
    if (places < 0).any():
        raise ValueError(f"the value {found.levels[places < 0].tolist()[0]!r} is not among the levels")
    return np.append(places, -1)[found.codes]


def in_levels(x: Any, levels: list[Any], ordered: bool = False) -> pd.Series:
    """A factor with these levels first, and then any others that `x` has."""
    found = labels(x).without_unused()
    places = places_among(found, levels)
    categories = list(levels)
    for position, level in enumerate(found.levels.tolist()):
        if places[position] < 0:
            places[position] = len(categories)
            categories.append(level)
        elif not isinstance(level, str | int | float):
            categories[places[position]] = level
    return pd.Series(pd.Categorical.from_codes(np.append(places, -1)[found.codes], categories, ordered))


LONGEST_RANGE = 1_000_000
# A list with more numbers than this was not typed into a formula.
MOST_TYPED = 100
_NUMERIC = {"whole", "number", "flag"}
# These keep integers exact. Products and powers could overflow.
_EXACT = (operator.add, operator.sub, operator.mod, operator.floordiv)


def arithmetic(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    operands = (left, right)
    if not any(isinstance(x, pd.Series) for x in operands):
        # Python's own lists keep Python's meanings, and so do contrasts. But NumPy would add Booleans as `or`.
        if function is operator.pow:
            return np.power(left * 1.0, right)
        return function(*(x * 1 if getattr(x, "dtype", None) == np.bool_ else x for x in operands))
    kinds = {kind_of(x) for x in operands}
    if kinds & {"time", "other"} or (kinds == {"text"} and function is operator.add):
        return function(left, right)
    result = function(*_conformed(numbers(left), numbers(right)))
    if kinds == {"whole"} and function in _EXACT:
        may_overflow = (np.abs(result) >= 2**62).any() or any(getattr(x, "dtype", None) == np.uint64 for x in operands)
        is_division = function in (operator.mod, operator.floordiv)
        if not ((numbers(right) == 0).any() if is_division else may_overflow):
            return function(left, right)
    return result


def _conformed(left: Any, right: Any) -> tuple[Any, Any]:
    """A column beside a matrix applies to each of the matrix's columns."""
    if {left.ndim, right.ndim} == {1, 2}:
        return left.reshape(len(left), -1), right.reshape(len(right), -1)
    return left, right


def comparison(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """NumPy finds a missing value unequal to everything, and R finds the answer missing."""
    kinds = {kind_of(left), kind_of(right)}
    if kinds <= _NUMERIC and kinds != {"whole"}:
        left, right = _conformed(numbers(left), numbers(right))
        left = as_typed(left, right) if right.ndim == 0 else left
        right = as_typed(right, left) if left.ndim == 0 else right
    elif function in (operator.eq, operator.ne) and kinds & {"text", "factor"} and "time" not in kinds:
        # In R, 2 equals "2", and TRUE equals "TRUE".
        left, right = (texts(x) if np.ndim(x) or is_factor(x) else texts(x)[0] for x in (left, right))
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
    ast.USub: lambda x: -numbers(x) if kind_of(x) == "flag" else -x,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: lambda x: comparison(operator.eq, numbers(x), 0.0),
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
