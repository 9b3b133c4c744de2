"""The values inside an expression, and conversions among them.

A value for each row is a Series, or a matrix (rows × columns). R's `c(1, 2)` is a NumPy array.
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import date, time, timedelta
from typing import Any

import numpy as np
import pandas as pd
from patsy import builtins

from ...support.types import Floats, Indices, Mask, record
from ..tables.columns import FLOAT_WHOLE_LIMIT, as_series, is_vector, plain
from ..tables.labels import Labels, as_labels, check_exact, examples, level_text
from ..tables.values import is_numeric

# What patsy's `C` returns: the data, with a contrast and levels.
CategoricalBox = type(builtins.C(None))
Memory = dict[str, Any]


@record
class Remembering:
    """A function that learns from the fitted rows, and repeats that on new ones.

    Its first argument is a dict, which is empty while fitting, and which it fills with plain data.
    """

    function: Callable[..., Any]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function({}, *arguments, **options)


def is_factor(x: Any) -> bool:
    return isinstance(x, CategoricalBox) or isinstance(getattr(x, "dtype", None), pd.CategoricalDtype)


def series(x: Any) -> pd.Series:
    """Any vector, or a single value, in one of the types of `plain`."""
    if isinstance(x, CategoricalBox):
        found = unboxed(x)
        return pd.Series(pd.Categorical.from_codes(found.codes, found.levels))
    if isinstance(x, pd.Series) and _has_plain_type(x):
        return x
    if isinstance(x, str | float | bool):
        return wrapped(np.array([x], dtype=object if isinstance(x, str) else None))
    return wrapped(plain(as_series(x if is_vector(x) else [x])))


def _has_plain_type(x: pd.Series) -> bool:
    return isinstance(x.dtype, pd.CategoricalDtype | pd.StringDtype) or x.dtype in (np.float64, np.int64, np.bool_)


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
    if isinstance(x, pd.Series) and isinstance(x.dtype, np.dtype) and x.dtype.kind in "fiub":
        return x.to_numpy(float)
    if isinstance(x, np.ndarray | int | float | np.number) and np.asarray(x).dtype.kind in "fiub":
        return np.asarray(x, dtype=float)
    if not isinstance(x, CategoricalBox) and np.ndim(x) == 2:
        return np.asarray(x, dtype=float)
    values = series(x)
    if not is_numeric(values):
        advice = " Convert it with as.numeric()." if kind_of(values) == "time" else ""
        raise ValueError(f"it needs numbers, and has {examples(values.dropna().unique().tolist(), 3)}.{advice}")
    floats = values.to_numpy(float, na_value=np.nan)
    return floats if is_vector(x) else np.asarray(floats[0])


def number(x: Any, name: str) -> float:
    """An argument that must be a single number."""
    if np.size(x) != 1 or kind_of(x) not in ("whole", "number", "flag"):
        raise ValueError(f"{name} must be one number")
    return float(np.asarray(x).item())


def whole_number(x: Any, name: str) -> int:
    if not number(x, name).is_integer():
        raise ValueError(f"{name} must be a whole number")
    return int(number(x, name))


def flag(x: Any, name: str) -> bool:
    """An argument that must be TRUE or FALSE."""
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


def texts(x: Any) -> Any:
    """An array of R's spelling of each value, with None for what is missing."""
    if isinstance(x, str):
        return np.array([x], dtype=object)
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
