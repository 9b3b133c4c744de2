"""A variable's values as numbers or as labels, and the checks that catch those damaged on their way in."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, time
from typing import Any

import numpy as np
import pandas as pd

from ...support import DataError, DataWarning, Floats, Indices, Mask, record, warn

# From here on, neighbouring whole numbers share a float.
FLOAT_WHOLE_LIMIT = 2**53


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
    if values.dtype == np.int64 and len(values) and values.min() >= 0 and values.max() <= len(values):
        is_used = np.bincount(values) > 0  # Ids are mostly small integers, and counting is quicker than hashing.
        return Labels((np.cumsum(is_used) - 1)[values], pd.Index(np.flatnonzero(is_used)))
    try:
        codes, levels = pd.factorize(values, sort=True)
    except TypeError as error:
        raise DataError(f"These values cannot be used as labels: {error}.") from None
    return Labels(codes, pd.Index(levels))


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
    if not unseen or (levels.dtype.kind in "fiu" and all(isinstance(value, int | float) for value in unseen)):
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


def in_common_levels(names: Sequence[str], columns: Sequence[Any]) -> tuple[pd.Index, Indices]:
    """The labels that occur in any of the columns, and each row's codes among them (rows, columns)."""
    labels = [as_labels(column) for column in columns]
    used = {name: own.levels[np.unique(own.codes[own.codes >= 0])] for name, own in zip(names, labels, strict=True)}
    used = {name: levels for name, levels in used.items() if len(levels)}
    if len({is_text(levels) for levels in used.values()}) > 1:
        kinds = ", ".join(f"{name!r} holds {levels.tolist()[0]!r}" for name, levels in used.items())
        raise DataError(f"These columns name the same things, so all or none must be text, but {kinds}.")
    for name, own in used.items():
        check_exact(repr(name), own)
    # As Python objects, 2 and the 2.0 of a column with gaps are one label, and long integers keep their digits.
    listed = [label for own in used.values() for label in own.tolist()]
    whole = (int(label) if isinstance(label, float) and label.is_integer() else label for label in listed)
    levels = pd.Index(list(dict.fromkeys(whole)), tupleize_cols=False)
    with suppress(TypeError):
        levels = levels.sort_values()
    return levels, np.column_stack([own.recoded(levels)[0] for own in labels])


_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_DIGITS = r"(\d+([.,'’\s]\d+)*\.?|[.,]\d+)([eE][-+]?\d+)?"
_AMOUNT = rf"[$€£¥]?\s?{_DIGITS}\s?[%$€£¥]?"
_MINUS = r"[-−‐‑‒–—]"
# As a locale, a spreadsheet or an accountant writes a number.
_LOCAL_NUMBER = re.compile(rf"'?(\+|[$€£¥]?{_MINUS})?\s?{_AMOUNT}|{_AMOUNT}{_MINUS}|[$€£¥]?\({_AMOUNT}\)")
# With a unit, a footnote or a detection limit. A few such labels may well be a factor.
_MARKED_NUMBER = re.compile(rf"[^\w\s]{{0,3}}\s?{_DIGITS}\s?(?P<unit>[^\d_]{{0,8}})")
_DIGIT = re.compile(r"\d")
_FRACTION = re.compile(r"\d[.,]\d")
_NO_VALUE = re.compile(r"\W*|n[./]?a\.?|nan|null|missing|#.*[!?]|#n/[av]", re.IGNORECASE)
# What other programs write for a missing value. A dash or "none" is too often a real level.
_MISSING_CODES = {".", "NA", "N/A", "#N/A", "NaN", "nan", "<NA>", "NULL"}
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")
# More numbers than this among a column's labels make it a measurement, not a factor.
MOST_NUMERIC_LABELS = 20
MOST_FRACTIONAL_LABELS = 6
# Levels that differ by less than this share are one number, computed in two ways.
ROUNDING = 1e-14
LONG_ID = 1e9


def _texts(labels: Labels) -> list[str]:
    """A declared factor is taken as meant."""
    is_checked = labels.levels.dtype.kind == "O" and not labels.declared
    return list(map(str, labels.levels.tolist())) if is_checked else []


def check_not_numbers_as_text(name: str, labels: Labels) -> None:
    texts = _texts(labels)
    if not any(map(_DIGIT.search, texts)):
        return
    offenders = [text for text in texts if not _NUMBER.fullmatch(text.strip())]
    others = [text for text in offenders if not _LOCAL_NUMBER.fullmatch(text.strip())]
    words = [text for text in others if not _NO_VALUE.fullmatch(text.strip())]
    numbers = len(texts) - len(others)
    marked = (_MARKED_NUMBER.fullmatch(text.strip()) for text in words)
    # Only one unit counts, since labels such as 1a, 1b and 1c have many.
    units = Counter(re.sub(r"\W", "", match["unit"]) for match in marked if match)
    measurements = numbers + units.pop("", 0) + max(units.values(), default=0)
    fractions = sum(bool(_FRACTION.search(text)) for text in set(texts) - set(others))

    only_spelling = numbers and offenders and not words
    many = measurements > MOST_NUMERIC_LABELS or (offenders and fractions > MOST_FRACTIONAL_LABELS)
    if only_spelling or (many and measurements > 0.75 * len(texts)):
        cause = f"because of {examples(words or offenders)}" if offenders else f"such as {examples(texts)}"
        raise DataError(
            f"{name!r} holds numbers stored as text, {cause}. Give read_csv the file's decimal=, thousands= or "
            f"na_values=, or convert it with pd.to_numeric. If it is a factor, write C({name})."
        )


def checked_factor(name: str, values: Any) -> Labels:
    """The labels that occur, of a variable that is read as a factor only because it is not numbers."""
    labels = as_labels(values).without_unused()
    check_not_numbers_as_text(name, labels)
    check_spelling(name, labels)
    return labels


def check_spelling(name: str, labels: Labels) -> None:
    """Labels that a reader would take for one must not silently become two levels."""
    if labels.levels.dtype.kind == "f":
        _check_not_rounding(name, labels.levels.to_numpy(float))
    texts = [as_seen(text) for text in _texts(labels)]
    if "" in texts:
        raise DataError(
            f"{name!r} has blank labels, which would form a level of their own. "
            f"To treat them as missing, use data[{name!r}].str.strip().replace('', None)."
        )
    pair = _first_clash(labels, texts)
    if pair:
        raise DataError(
            f"{name!r} has the labels {pair}, which differ only by spaces, by encoding or by type. Clean them, as "
            f"with data[{name!r}].astype('string').str.strip(), or make the column a Categorical if they are distinct."
        )
    codes = sorted(_MISSING_CODES.intersection(texts))
    if codes:
        warn(
            f"{name!r} has the label {codes[0]!r}, which is taken as a level. If it means a missing value, say so "
            "when reading the file, as with read_csv's na_values=. If not, make the column a Categorical.",
            DataWarning,
        )
    pair = _first_clash(labels, [text.casefold() for text in texts])
    if pair:
        warn(
            f"{name!r} has the labels {pair}, which differ only by case, and they are taken as two levels. "
            "If that is right, make the column a Categorical.",
            DataWarning,
        )


def _check_not_rounding(name: str, levels: Floats) -> None:
    """R takes 0.1 + 0.2 and 0.3 for one level. Long whole numbers are ids, which may well be neighbours."""
    ordered = np.sort(levels[abs(levels) < LONG_ID])
    twins = np.flatnonzero(np.diff(ordered) < ROUNDING * abs(ordered[1:]))
    if len(twins):
        first, second = ordered[twins[0] : twins[0] + 2].tolist()
        raise DataError(
            f"{name!r} has the levels {first!r} and {second!r}, which differ only by rounding error. "
            "Round the column, as with .round(8)."
        )


def as_seen(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).replace("\xa0", " ")
    return text.strip()


def _first_clash(labels: Labels, keys: list[str]) -> str | None:
    if len(set(keys)) == len(keys):
        return None
    second = int(pd.Index(keys).duplicated().argmax())
    first = keys.index(keys[second])
    levels = labels.levels.tolist()
    return f"{levels[first]!r} and {levels[second]!r}"


Values = Floats | Labels


def is_missing(values: Any) -> Mask:
    """For each row. A matrix's row is missing if any of its values is."""
    if isinstance(values, Labels):
        return values.codes < 0
    missing = np.isnan(values) if values.dtype == np.float64 else pd.isna(values)
    return np.asarray(missing.any(axis=1) if missing.ndim > 1 else missing)


def is_numeric(values: Any) -> bool:
    """Booleans count, and so do integers too long for 64 bits."""
    if isinstance(values, Labels):
        return False
    return values.dtype.kind in "fiub" or (values.dtype == object and pd.api.types.infer_dtype(values) == "integer")


def are_same(first: Any, second: Any) -> bool:
    """Whether two evaluations of a variable have the same gaps, and the same labels or, to rounding, numbers."""
    if second is None or not np.array_equal(is_missing(first), is_missing(second)):
        return False
    present = ~is_missing(first)
    first = first[present]
    second = second[present]
    if is_numeric(first) and is_numeric(second):
        left = np.asarray(first, dtype=float)
        right = np.asarray(second, dtype=float)
        sizes = np.abs(left[np.isfinite(left)]).max(initial=1e-280)
        return left.shape == right.shape and np.allclose(left, right, rtol=1e-9, atol=1e-14 * sizes)
    return _as_list(first) == _as_list(second)


def _as_list(values: Any) -> list[Any]:
    return (values.levels[values.codes] if isinstance(values, Labels) else values).tolist()


def check_finite(subject: str, values: Floats) -> None:
    infinite = np.isinf(values)
    if infinite.any():
        count = infinite.reshape(len(values), -1).any(axis=1).sum()
        raise DataError(
            f"{subject} is infinite in {count:,} of {len(values):,} rows, as log(0) or 1/0 would be. "
            "Remove those rows, or set the values to NaN to have them dropped."
        )


def as_numbers(name: str, values: Any, role: str) -> Floats:
    """Rows × columns, for a variable that must be numeric. Booleans count as 0 and 1."""
    if not is_numeric(values):
        labels = as_labels(values)
        check_not_numbers_as_text(name, labels)
        found = examples(labels.levels.tolist())
        raise DataError(f"{role} must be numeric, but {name!r} holds {found}. Convert it, with pd.to_numeric for text.")
    is_numpy = isinstance(values, np.ndarray)
    numbers = values.astype(float, copy=False) if is_numpy else values.to_numpy(float, na_value=np.nan)
    check_finite(repr(name), numbers)
    return numbers if numbers.ndim == 2 else numbers[:, None]


def as_predictor(name: str, values: Any) -> Values:
    """Numbers stay numbers; text and Booleans are factors, as in statsmodels."""
    if isinstance(values, Labels):
        return values
    if is_numeric(values) and values.dtype.kind != "b":
        return as_numbers(name, values, "A predictor")
    holds_times = values.dtype == object and pd.api.types.infer_dtype(values) in ("date", "datetime", "time")
    if values.dtype.kind in "Mmc" or holds_times:
        raise DataError(
            f"{name!r} holds dates, times or complex numbers. For a trend, convert it to numbers, as in "
            f"as.numeric({name}). For a factor, write C({name})."
        )
    return as_labels(values)


def factors_among(values: Mapping[str, Values]) -> set[str]:
    return {name for name, found in values.items() if isinstance(found, Labels)}


def as_group(name: str, values: Any, whole_limit: Callable[[str], int]) -> Labels:
    if not isinstance(values, Labels) and values.ndim > 1:
        raise DataError(f"A grouping factor must be one column, but {name} has {values.shape[1]}.")
    labels = as_labels(values)
    if labels.declared:
        labels = labels.without_unused()
    if labels.levels.dtype.kind == "f":
        check_finite(repr(name), labels.levels.to_numpy(float)[labels.codes])
        check_exact(repr(name), labels.levels, whole_limit(name))
    check_spelling(name, labels)
    return labels
