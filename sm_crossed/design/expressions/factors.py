"""The functions that make factors, or that give numbers to their levels."""

from collections.abc import Mapping
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from ...support import Floats
from ..tables.table import is_vector
from ..tables.values import combine, level_text
from . import vectors
from .vectors import Memory, codes_among, flag, in_levels, is_factor, kind_of, places_among, plain_levels, whole_number

# An interaction with more cells than this is an id, and its empty cells are of no use.
MOST_EMPTY_CELLS = 10_000


def _listed(values: Any) -> list[Any]:
    return plain_levels(pd.Index(vectors.series(values)))


def factor(memory: Memory, x: Any, levels: Any = None, labels: Any = None, *, ordered: Any = None) -> pd.Series:
    """As in R, unused levels go unless they are listed. A value that is not listed is an error, where R gives NA."""
    is_plain = levels is None and labels is None
    if not memory:
        found = vectors.labels(x).without_unused()
        memory["levels"] = plain_levels(found.levels) if levels is None else _given_levels(levels)
        memory["ordered"] = _is_ordered(x) if ordered is None else flag(ordered, "ordered")
        if is_plain:
            return pd.Series(pd.Categorical.from_codes(found.codes, found.levels, memory["ordered"]))
    if not is_plain:
        codes = codes_among(x, memory["levels"])
    if labels is None:
        return in_levels(x, memory["levels"], memory["ordered"])
    given = _listed(labels)
    count = len(memory["levels"])
    if len(given) not in (1, count):
        raise ValueError(f"it has {len(given)} labels for {count} levels")
    if len(given) != count:
        given = [f"{level_text(given[0])}{number}" for number in range(1, count + 1)]
    merged, names = pd.factorize(pd.Index(given))  # Levels with one label merge.
    return pd.Series(pd.Categorical.from_codes(np.append(merged, -1)[codes], names, memory["ordered"]))


def _given_levels(levels: Any) -> list[Any]:
    if np.any(pd.isna(levels)):
        raise ValueError("NA cannot be a level. Use ifelse(is.na(x), 'missing', x)")
    listed = _listed(levels)
    if len(set(map(level_text, listed))) < len(listed):
        raise ValueError("a level is listed twice")
    return listed


def _is_ordered(x: Any) -> bool:
    return bool(getattr(getattr(x, "dtype", None), "ordered", False))


def ordered(memory: Memory, x: Any, levels: Any = None, labels: Any = None) -> pd.Series:
    return factor(memory, x, levels, labels, ordered=True)


def as_factor(memory: Memory, x: Any) -> pd.Series:
    """Unlike `factor`, it keeps a factor's unused levels."""
    if not memory:
        memory.update(levels=plain_levels(vectors.labels(x).levels), ordered=_is_ordered(x))
    return in_levels(x, memory["levels"], memory["ordered"])


def relevel(memory: Memory, x: Any, ref: Any) -> pd.Series:
    """As in R, text names a level, and a number gives its position."""
    if not memory:
        levels = plain_levels(vectors.labels(x).levels)
        first = levels.pop(_place_of(ref, levels))
        memory["levels"] = [first, *levels]
    return in_levels(x, memory["levels"])


def _place_of(level: Any, levels: list[Any]) -> int:
    spelled = list(map(level_text, levels))
    if kind_of(level) in ("whole", "number"):
        if not 1 <= whole_number(level, "A level's position") <= len(levels):
            raise ValueError(f"{level} is not a position among {len(levels)} levels. Put a level's name in quotes")
        return int(level) - 1
    if np.ndim(level) or level_text(level) not in spelled:
        raise ValueError(f"{level!r} is not a level")
    return spelled.index(level_text(level))


def as_character(x: Any) -> Any:
    if kind_of(x) == "number":  # R shows 15 digits.
        x = vectors.series(x).map(lambda value: value if value.is_integer() else float(f"{value:.15g}"))
    return vectors.texts(x) if is_vector(x) or is_factor(x) else vectors.texts(x)[0]


def interaction(*parts: Any, drop: Any = False, sep: str = ".", lex_order: Any = False) -> pd.Series:
    """As in R, the first part varies fastest among the levels, unless `lex.order` is TRUE."""
    step = 1 if flag(lex_order, "lex.order") else -1
    factors = [vectors.labels(part) for part in parts][::step]  # From the slowest.
    sizes = [len(part.levels) for part in factors]
    present = np.all([part.codes >= 0 for part in factors], axis=0)
    codes = np.full(len(present), -1)
    if flag(drop, "drop") or prod(sizes) > MOST_EMPTY_CELLS or not present.any():
        codes[present], cells = combine([part[present] for part in factors])
    else:
        codes[present] = np.ravel_multi_index([part.codes[present] for part in factors], sizes)
        cells = np.array(list(product(*map(range, sizes))))
    # A separator inside a label is escaped, so that distinct cells keep distinct names.
    spelled = [[level_text(level) for level in part.levels.tolist()] for part in factors]
    spelled = [[text.replace(sep, "\\" + sep) if sep else text for text in texts] for texts in spelled]
    names = [sep.join([texts[code] for texts, code in zip(spelled, cell, strict=True)][::step]) for cell in cells]
    return pd.Series(pd.Categorical.from_codes(codes, names))


def coded(memory: Memory, x: Any, codes: Mapping[Any, float]) -> Floats:
    """A number for each level of a factor, and 0 for those not listed."""
    found = vectors.labels(x)
    places = places_among(found, list(codes))
    if not memory:
        memory["checked"] = True
        unknown = [level for place, level in enumerate(codes) if place not in places]
        if unknown:
            raise ValueError(f"{unknown[0]!r} is not a level")
    by_level = np.array([*codes.values(), 0.0], dtype=float)[places]
    return np.append(by_level, np.nan)[found.codes]


def dummy(memory: Memory, f: Any, levelsToKeep: Any = None) -> Floats:
    """lme4's: a column for each of some levels, by default all but the first."""
    if not memory:
        levels = plain_levels(vectors.labels(f).levels)
        wanted = None if levelsToKeep is None else _listed(levelsToKeep)
        memory["levels"] = levels
        memory["kept"] = levels[1:] if wanted is None else [levels[_dummy_place(one, levels)] for one in wanted]
    if levelsToKeep is None:
        codes_among(f, memory["levels"])  # A new level must not pass for the first.
    columns = [coded({"checked": True}, f, {level: 1}) for level in memory["kept"]]
    return columns[0] if len(columns) == 1 else np.column_stack(columns)


def _dummy_place(level: Any, levels: list[Any]) -> int:
    """lme4 checks a number as a level's name, and then uses it as a position."""
    place = _place_of(level_text(level), levels)
    if kind_of(level) in ("whole", "number") and level != place + 1:
        raise ValueError(f"lme4 would read {level} as a position among the levels. Write the level in quotes")
    return place
