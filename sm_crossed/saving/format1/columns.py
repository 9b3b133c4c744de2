"""0.1.0's types for a column, and its spellings of a level."""

import re
from typing import Any

import numpy as np
import pandas as pd

from ...design.tables.columns import plain as todays_plain
from ...design.tables.table import Table

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def plain(column: pd.Series) -> Any:
    """It differs from today's in keeping dates as objects, and in losing the digits of long ids."""
    if column.dtype == object:
        kind = pd.api.types.infer_dtype(column)
        if kind in ("floating", "mixed-integer-float", "decimal"):
            return column.where(column.notna(), np.nan).to_numpy(float)
        if kind not in ("integer", "boolean", "empty"):
            return column.to_numpy(copy=True)
    if column.dtype == np.uint64:
        return column.to_numpy(np.int64)
    return todays_plain(column)


def column_of(table: Table, name: str) -> Any:
    if name in table.frame.columns and table.frame[name].ndim == 1:
        return plain(table.frame[name])
    given = table.foreign.get(name)
    if isinstance(given, list | np.ndarray | pd.Series) and np.ndim(given) == 1 and table.chosen is None:
        return plain(pd.Series(given))
    return table[name]


def is_read_alike(values: Any) -> bool:
    """Whether today's conversion gives new rows the type and the digits that these values, or levels, have."""
    if values.dtype == object:
        return pd.api.types.infer_dtype(values) in ("string", "boolean")
    if values.dtype.kind in "fi":
        return not (np.abs(pd.Series(values).dropna().to_numpy(float)) >= 2**53).any()
    return True


def level_text(level: Any) -> str:
    """As R spells it, so that 2 and 2.0 read alike."""
    if isinstance(level, bool | np.bool_):
        return str(level).upper()
    return str(level).removesuffix(".0") if isinstance(level, float) else str(level)


def like(values: Any, level: Any) -> Any:
    """A level that was typed into a formula, in the type that a column has. In R, 2 equals "2", and TRUE "TRUE"."""
    if np.ndim(values) != 1 or np.ndim(level) or pd.isna(level):
        return level
    kind = pd.api.types.infer_dtype(values.cat.categories if hasattr(values, "cat") else values)
    if kind == "string":
        return level_text(level)
    if isinstance(level, str) and kind == "boolean":
        return {"TRUE": True, "FALSE": False}.get(level.upper(), level)
    if isinstance(level, str) and kind in ("integer", "floating") and _NUMBER.fullmatch(level):
        return float(level)
    return level
