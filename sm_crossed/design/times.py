"""Factors whose levels are points in time, where their order and the gaps between them are part of the model."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ..covariance import STRUCTURES
from ..formula import INTERCEPT, RandomTerm, variables_of
from ..support import limits
from ..support.errors import CrossedWarning, DataWarning, FormulaError, warn
from .coding import Coding, choose_coding
from .rows import Rows
from .tables.labels import Labels, as_labels, examples
from .tables.values import Values

_BASELINE = re.compile(r"base|bl\b|screen|pre", re.IGNORECASE)
_DATE = re.compile(r"(\d{1,4}([-/.])\d\d?\2\d{1,4}|\d\d?[-/.]\d{4})([ T]\d.*)?")
# Each time that can be forecast costs a column, and a filtered Categorical may declare hundreds.
MOST_AHEAD = 30


def time_factor(term: RandomTerm, values: Mapping[str, Values]) -> str | None:
    """The factor `f` of a term such as `ar1(0 + f | g)`."""
    if not STRUCTURES[term.structure].is_ordered or len(term.terms) != 1 or len(term.terms[0]) != 1:
        return None
    name = term.terms[0][0]
    return name if isinstance(values.get(name), Labels) else None


def with_gaps(name: str, labels: Labels, rows: Rows, forecasts: bool = False) -> Labels:
    """The factor with all of its declared levels, from the first that has a row to the last, or for `forecasts` beyond.

    Text declares the labels that its column has, even if only in rows that were dropped for a missing value.
    """
    declared = as_labels(rows.found[name]).levels
    if not labels.categorical and not rows.fitted.all():
        declared = as_labels(rows.variables[name].among(rows.table, rows.scope)).levels
    places = declared.get_indexer(labels.levels)
    stop = places.max() + 1
    if forecasts:
        stop = max(stop, min(stop + MOST_AHEAD, places.min() + limits.RANDOM_COLUMNS))
    levels: pd.Index = declared[places.min() : stop]
    return replace(labels, codes=(places - places.min())[labels.codes], levels=levels)


def with_declared_times(term: RandomTerm, coding: Coding, values: Mapping[str, Values], rows: Rows) -> Coding:
    """With a column of zeros for each declared level that no row has, so that the later ones keep their places."""
    name = time_factor(term, values)
    if name is None:
        return coding
    labels = values[name]
    assert isinstance(labels, Labels)
    declared = with_gaps(name, labels, rows)
    if len(declared.levels) == len(labels.levels):
        return coding
    limits.require_at_most(len(declared.levels), limits.RANDOM_COLUMNS, f"The random term {term}", "columns")
    wider = choose_coding(term.terms, {name: replace(declared, contrast=None)})
    indicators = np.eye(len(declared.levels))[declared.levels.get_indexer(labels.levels)]
    return replace(wider, blocks=(replace(wider.blocks[0], contrasts=(indicators,)),))


def check_not_mmrm_spelling(term: RandomTerm, factors: Container[str]) -> None:
    names = variables_of(term.terms)
    has_one_factor = len(names) == 1 and names[0] in factors
    if STRUCTURES[term.structure].shares_correlations and INTERCEPT in term.terms and has_one_factor:
        inside = f"{names[0]} | {':'.join(term.group)}"
        raise FormulaError(
            f"{term.structure}({inside}) in a formula would correlate an intercept with the factor's contrasts. For "
            f"mmrm's model of the residuals, remove the term and pass residual='{term.structure}({inside}, hom = "
            f"TRUE)' to mixedlm. For a random effect at each level, write {term.structure}(0 + {inside})."
        )


def check_occasions(term: RandomTerm, coding: Coding, values: Mapping[str, Values]) -> None:
    has_factor = any(isinstance(values[name], Labels) for name in coding.variables)
    if len(coding.names) == 1:
        cause = "has one column, and so no correlation"
    elif STRUCTURES[term.structure].is_ordered and has_factor and INTERCEPT in term.terms:
        cause = "takes the intercept and each contrast for a point in time"
    else:
        return
    warn(f"{term} {cause}. For an effect at each time, write 0 + factor(time) before the bar.", CrossedWarning)


def check_order(structure: str, name: str, values: Values) -> None:
    """In a structure over time the order of the levels is the model, and text sorts "10" before "2"."""
    if not isinstance(values, Labels) or values.levels.dtype.kind != "O":
        return
    texts = [str(level) for level in values.levels]
    if values.categorical and texts != sorted(texts):
        return
    doubt = _misplaced_number(texts)
    advice = "Make the column a Categorical with the levels in order of time, or use numbers."
    if all(map(_DATE.fullmatch, texts)) and not _are_dates_in_steps(texts, values.categorical):
        doubt = "treats dates as equally spaced text"
        advice = "Convert the column with pd.to_datetime, and give that the dates' format."
    if not doubt and not values.categorical and not _sort_by_time(texts):
        doubt = "is only alphabetical"
    if doubt:
        warn(
            f"{structure} takes the levels of {name} in the order {examples(texts)}, which {doubt}. {advice}",
            DataWarning,
        )


def _are_dates_in_steps(texts: Sequence[str], is_factor: bool) -> bool:
    """Only dates that start with the year sort by time. A factor is equally spaced on purpose, and text by accident."""
    if not all(text[:4].isdecimal() for text in texts):
        return False
    gaps = np.diff(pd.to_datetime(list(texts), format="ISO8601", errors="coerce", utc=True))
    return is_factor or len(set(gaps)) <= 1


def _misplaced_number(texts: Sequence[str]) -> str | None:
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), text) for text in texts]
    for place in range(len(texts) - 1):
        if padded[place] > padded[place + 1]:
            return f"puts {texts[place]!r} before {texts[place + 1]!r}"
    return None


def _sort_by_time(texts: Sequence[str]) -> bool:
    """Whether they are single letters, or differ only in a number, as Week 1 and Week 2 or 1_pre and 2_post do."""
    if len(texts) < 3 or all(len(text) == 1 for text in texts):
        return True
    later = texts[1:] if _BASELINE.match(texts[0]) else texts
    return len({re.sub(r"\d+([_.):].*)?", "", text).removesuffix("s") for text in later}) == 1
