"""The checks that catch numbers or labels damaged on their way in."""

import re
import unicodedata
from collections import Counter

import numpy as np
import pandas as pd

from ...support.errors import DataError, DataWarning, warn
from ...support.types import Floats
from .labels import Labels, examples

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
