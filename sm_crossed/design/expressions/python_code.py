"""Calls from an expression into Python code: NumPy's, pandas', patsy's or the caller's own."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ...support.arrays import Mask
from ..tables.columns import as_series, plain
from ..tables.table import is_renumbered
from .centring import finite_numbers
from .vectors import Memory, kind_of, numbers, taken, with_gaps, wrapped

_LIBRARIES = ("numpy", "pandas", "scipy", "patsy", "statsmodels", "sm_crossed")


@dataclass
class Inputs:
    """The columns that one call receives, so that their missing values are not lost in it.

    `gaps` marks the rows that lack a value, and `undecided` those where a condition is missing.
    """

    sees_missing: bool
    runs_callers_code: bool = False
    gaps: list[Mask] = field(default_factory=list)
    undecided: list[Mask] = field(default_factory=list)

    def passed(self, values: Any) -> Any:
        """A copy, since the code may change it."""
        if not isinstance(values, pd.Series):
            return values.copy()
        if self.sees_missing or not values.hasnans or not is_renumbered(values.index):
            return values.copy()
        missing = values.isna().to_numpy()
        if values.dtype.kind == "b":  # NumPy has no missing Boolean.
            self.undecided.append(missing)
            return values.fillna(False).astype(bool)
        self.gaps.append(missing)
        return values.copy()

    def with_gaps(self, result: Any) -> Any:
        """A Boolean or an integer has no way to be missing, so it is made so wherever its input is."""
        lost = self.undecided + (self.gaps if kind_of(result) in ("flag", "whole") else [])
        if not lost or (isinstance(result, pd.Series) and not is_renumbered(result.index)):
            return result
        missing = np.any(lost, axis=0)
        if np.ndim(result) > 1:
            return with_gaps(numbers(result), missing)
        return wrapped(with_gaps(plain(as_series(result)), missing))

    def invented(self, result: Any) -> int:
        """How many rows the caller's own code gave a value from none. It may mean to, or it may test `NaN > 0`."""
        if not (self.runs_callers_code and self.gaps) or np.ndim(result) > 1 or kind_of(result) in ("flag", "whole"):
            return 0
        return int((np.all(self.gaps, axis=0) & ~np.asarray(pd.isna(result))).sum())


def is_callers_code(value: Any) -> bool:
    return inspect.isfunction(value) and (value.__module__ or "").partition(".")[0] not in _LIBRARIES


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


def call(function: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
    return function(*map(_for_numpy, arguments), **options)


def call_ufunc(function: np.ufunc, arguments: list[Any], options: dict[str, Any]) -> Any:
    if len(arguments) > function.nin:
        raise ValueError(f"NumPy's {function.__name__} takes {function.nin} argument(s), and would overwrite the next")
    result = call(function, arguments, options)
    if getattr(result, "dtype", None) in (np.float16, np.float32, pd.Float32Dtype()):  # NumPy's choice for Booleans.
        return function(*(value * 1.0 for value in arguments), **options)
    return result


def transformed(transform: Any, memory: Memory, learning: bool, arguments: list[Any], options: dict[str, Any]) -> Any:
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
