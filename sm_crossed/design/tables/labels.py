"""Categorical values as codes, and the checks that catch numbers or labels damaged on their way in."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ...support.arrays import Indices
from ...support.errors import DataError, DataWarning, warn
from ...support.record import record

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_LOCAL_NUMBER = re.compile(r"[-+−]?[$€£]?(\d+([.,'’\s]\d+)*|[.,]\d+)([eE][-+]?\d+)?\s?[%€]?")
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s?([^\W\d_]{1,8})")
_NO_VALUE = re.compile(r"\W*|n[./]?a\.?|nan|null|missing|#.*[!?]|#n/[av]", re.IGNORECASE)
# More numbers than this among a column's labels make it a measurement, not a factor.
MOST_NUMERIC_LABELS = 20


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
        used = np.bincount(self.codes, minlength=len(self.levels)) > 0
        return self if used.all() else replace(self, codes=(np.cumsum(used) - 1)[self.codes], levels=self.levels[used])

    def rows_by_level(self) -> list[Indices]:
        return np.split(np.argsort(self.codes, kind="stable"), np.cumsum(np.bincount(self.codes))[:-1])

    def recoded(self, levels: pd.Index) -> tuple[Indices, list[Any]]:
        """The codes among other `levels`, with -2 for a value that they lack, and those values."""
        places = levels.astype(object).get_indexer(self.levels.astype(object))
        codes = np.append(np.where(places < 0, -2, places), -1)[self.codes]
        return codes, self.levels[np.unique(self.codes[codes == -2])].tolist()


def as_labels(values: Any) -> Labels:
    if isinstance(values, Labels):
        return values
    values = values.array if isinstance(values, pd.Series) and not isinstance(values.dtype, np.dtype) else values
    if isinstance(values, pd.Categorical):
        return Labels(values.codes.astype(np.intp), values.categories, declared=True, categorical=True)
    if values.dtype == np.int64 and len(values) and int(values.max()) - int(first := values.min()) < len(values):
        # Counting is much quicker than hashing, and ids are mostly small integers.
        codes = np.asarray(values - first)
        used = np.bincount(codes) > 0
        return Labels(codes if used.all() else (np.cumsum(used) - 1)[codes], pd.Index(np.flatnonzero(used) + first))
    try:
        codes, levels = pd.factorize(values, sort=True)
    except TypeError as error:
        raise DataError(f"These values cannot be used as labels: {error}.") from None
    return Labels(codes, pd.Index(levels))


def is_text(values: Any) -> bool:
    return values.dtype.kind == "O" and pd.api.types.infer_dtype(values) == "string"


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


def combine(parts: Sequence[Labels]) -> tuple[Indices, Indices]:
    """Each row's cell, and each cell's code in every part. Cells are in order, and only those that occur."""
    codes, cells = parts[0].codes, np.arange(len(parts[0].levels))[:, None]
    for part in parts[1:]:
        codes, keys = pd.factorize(codes * len(part.levels) + part.codes, sort=True)
        cells = np.column_stack([cells[keys // len(part.levels)], keys % len(part.levels)])
    return codes, cells


def examples(values: Sequence[Any], most: int = 4) -> str:
    return ", ".join(map(repr, values[:most])) + (f" and {len(values) - most:,} more" if len(values) > most else "")


def _texts(labels: Labels) -> list[str]:
    text = labels.levels.dtype.kind == "O" and not labels.declared
    return list(map(str, labels.levels.tolist())) if text else []


def check_not_numbers_as_text(name: str, labels: Labels) -> None:
    texts = _texts(labels)
    numeric = {text for text in texts if _NUMBER.fullmatch(text.strip()) or _LOCAL_NUMBER.fullmatch(text.strip())}
    words = [text for text in texts if text not in numeric and not _NO_VALUE.fullmatch(text.strip())]
    offenders = [text for text in texts if not _NUMBER.fullmatch(text.strip())]
    with_units = Counter(found[1] for text in words if (found := _WITH_UNIT.fullmatch(text.strip())))
    measured = len(numeric) + max(with_units.values(), default=0)
    if (numeric and offenders and not words) or measured > max(MOST_NUMERIC_LABELS, 0.75 * len(texts)):
        cause = f"because of {examples(words or offenders)}" if offenders else f"such as {examples(texts)}"
        raise DataError(
            f"{name!r} holds numbers stored as text, {cause}. Give read_csv the file's decimal=, thousands= or "
            f"na_values=, or convert it with pd.to_numeric. If it is a factor, write C({name})."
        )


def check_same_type(name: str, unseen: Sequence[Any], levels: pd.Index) -> None:
    """The id "2" must not pass for a new level when the fit knows 2."""
    if unseen and any(isinstance(value, str) for value in unseen) != is_text(levels):
        known = {level_text(level).removesuffix(".0"): level for level in levels.tolist()}
        for value in unseen:
            if (text := level_text(value).removesuffix(".0")) in known:
                raise DataError(f"{name!r} has {value!r} where the fit has {known[text]!r}. Give it the same type.")


def check_spelling(name: str, labels: Labels) -> None:
    """Labels that a reader would take for one must not silently become two levels."""
    texts = _texts(labels)
    stripped = [text.strip() for text in texts]
    if "" in stripped:
        raise DataError(
            f"{name!r} has blank labels, which would form a level of their own. "
            f"To treat them as missing, use data[{name!r}].str.strip().replace('', None)."
        )
    if pair := _first_clash(labels, stripped, str):
        raise DataError(
            f"{name!r} has the labels {pair}, which differ only by spaces or by type. Clean them with "
            f"data[{name!r}].astype('string').str.strip(), or make the column a Categorical if they are distinct."
        )
    if pair := _first_clash(labels, stripped, str.casefold):
        message = f"{name!r} has the labels {pair}, which differ only by case, and they are taken as two levels."
        warn(f"{message} If that is right, make the column a Categorical.", DataWarning)


def _first_clash(labels: Labels, texts: list[str], key: Callable[[str], str]) -> str | None:
    keys = list(map(key, texts))
    if len(set(keys)) == len(keys):
        return None
    second = int(pd.Index(keys).duplicated().argmax())
    return f"{labels.levels[keys.index(keys[second])]!r} and {labels.levels[second]!r}"
