"""Categorical values as codes into their levels."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, time
from typing import Any

import numpy as np
import pandas as pd

from ...support.errors import DataError
from ...support.types import Indices, record
from .columns import FLOAT_WHOLE_LIMIT


@record
class Labels:
    """Code -1 is a missing value. `declared` values are a factor on purpose; `categorical` ones came with levels."""

    codes: Indices
    levels: pd.Index
    declared: bool = False
    categorical: bool = False
    contrast: Any = None

    def __getitem__(self, rows: Any) -> "Labels":
        return replace(self, codes=self.codes[rows])

    def without_unused(self) -> "Labels":
        used = np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:] > 0
        if used.all():
            return self
        places = np.append(np.cumsum(used) - 1, -1)
        return replace(self, codes=places[self.codes], levels=self.levels[used])

    def rows_by_level(self) -> list[Indices]:
        return np.split(np.argsort(self.codes, kind="stable"), np.cumsum(np.bincount(self.codes))[:-1])

    def recoded(self, levels: pd.Index) -> tuple[Indices, list[Any]]:
        """The codes among other `levels`, with -2 for a value that they lack, and those values."""
        check_exact("A factor", self.levels)
        places = levels.astype(object).get_indexer(self.levels.astype(object))
        codes = np.append(np.where(places < 0, -2, places), -1)[self.codes]
        return codes, self.levels[np.unique(self.codes[codes == -2])].tolist()


def as_labels(values: Any) -> Labels:
    """The levels are sorted, unless the values came with their own."""
    if isinstance(values, Labels):
        return values
    if isinstance(values, pd.Series):
        values = values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array
    if isinstance(values, pd.Categorical):
        return Labels(values.codes.astype(np.intp), values.categories, declared=True, categorical=True)
    if values.ndim > 1:
        raise DataError(f"A factor must be one column, not {values.shape[1]}.")
    if values.dtype == np.int64 and len(values):
        lowest = values.min()
        if int(values.max()) - int(lowest) < len(values):
            return _counted(values - lowest, lowest)
    try:
        codes, levels = pd.factorize(values, sort=True)
    except TypeError as error:
        raise DataError(f"These values cannot be used as labels: {error}.") from None
    return Labels(codes, pd.Index(levels))


def _counted(offsets: Indices, lowest: int) -> Labels:
    """Counting is much quicker than hashing, and ids are mostly small integers."""
    used = np.bincount(offsets) > 0
    codes = offsets if used.all() else (np.cumsum(used) - 1)[offsets]
    return Labels(codes, pd.Index(np.flatnonzero(used) + lowest))


def is_text(values: Any) -> bool:
    return values.dtype.kind == "O" and pd.api.types.infer_dtype(values) == "string"


def level_text(level: Any) -> str:
    """As R spells it, so that 2 and 2.0 read alike."""
    if isinstance(level, str):
        return level
    if isinstance(level, bool | np.bool_):
        return str(level).upper()
    if isinstance(level, float) and level.is_integer():
        return str(int(level))
    if isinstance(level, datetime) and level.time() == time():
        return str(level.date())
    return str(level)


def combine(parts: Sequence[Labels]) -> tuple[Indices, Indices]:
    """Each row's cell, and each cell's code in every part (cells × parts). Cells are in order, and all occur."""
    codes = parts[0].codes
    cells = np.arange(len(parts[0].levels))[:, None]
    for part in parts[1:]:
        count = len(part.levels)
        codes, keys = pd.factorize(codes * count + part.codes, sort=True)
        cells = np.column_stack([cells[keys // count], keys % count])
    return codes, cells


def examples(values: Sequence[Any], most: int = 4) -> str:
    shown = ", ".join(map(repr, values[:most]))
    return f"{shown} and {len(values) - most:,} more" if len(values) > most else shown


def check_exact(subject: str, levels: pd.Index, limit: int = FLOAT_WHOLE_LIMIT) -> None:
    """Long ids that were read as floats may have merged already. From `limit` on, neighbours share a float."""
    if levels.dtype.kind != "f":
        return
    sizes = np.abs(levels.to_numpy(float))
    long = sizes[np.isfinite(sizes) & (sizes >= limit)]
    if len(long):
        raise DataError(
            f"{subject} has labels such as {long[0]:.0f} stored as floats, which cannot keep such long ids apart. "
            "Read the column again as text or as integers, as with read_csv's dtype='string' or dtype='Int64'."
        )


def check_same_type(name: str, unseen: Sequence[Any], levels: pd.Index) -> None:
    """The id "2" must not pass for a new level when the fit knows 2."""
    if not unseen:
        return
    if levels.dtype.kind in "fiu" and all(isinstance(value, int | float) for value in unseen):
        return
    known = {loosely(level): level for level in levels.tolist()}
    for value in unseen:
        twin = known.get(loosely(value))
        if twin is not None and isinstance(twin, str) != isinstance(value, str):
            raise DataError(f"{name!r} has {value!r} where the fit has {twin!r}. Give it the same type.")


def loosely(level: Any) -> str:
    """Without the zeros that a number loses or gains on its way through a file."""
    text = level.decode(errors="replace") if isinstance(level, bytes) else level_text(level)
    return text.removesuffix(".0").lstrip("0")
