"""A grouping factor's levels, and each fitted row's among them: one, or with multiple membership several."""

from collections.abc import Callable
from fractions import Fraction
from functools import cached_property, reduce
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from ...formula import Term, term_name, variable_name
from ...formula.parser import read_membership
from ...formula.terms import Membership
from ...support import CrossedError, DataError, Floats, FormulaError, Indices, record
from ..rows import FittedRows
from ..tables.relatedness import Relatedness
from ..tables.values import Labels, as_numbers, check_same_type, check_spelling, combine, examples, in_common_levels


@record
class Grouping:
    """A grouping factor. Each row of `cells` is a level: its place in the `levels` of each of the `variables`.

    With multiple `membership`, all the variables have one set of levels. With `relatedness`, the levels are its own,
    and some may have no rows.
    """

    name: str
    variables: Term
    levels: tuple[pd.Index, ...]
    cells: Indices
    membership: Membership | None = None
    relatedness: Relatedness | Any | None = None

    @property
    def series(self) -> Any:
        """The `times.LatentSeries` that relates its levels, if they are points in time."""
        return None if isinstance(self.relatedness, Relatedness) else self.relatedness

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def labels(self) -> pd.Index:
        """Parts are joined by colons, and quoted if two levels would otherwise read the same."""
        if len(self.levels) == 1:
            return self.levels[0][self.cells[:, 0]]
        for spelling in (str, repr):
            texts = (np.array([*map(spelling, part.tolist())], dtype=object) for part in self.levels)
            parts = (text[codes] for text, codes in zip(texts, self.cells.T, strict=True))
            labels = pd.Index(reduce(lambda left, right: left + ":" + right, parts))
            if labels.is_unique:
                break
        return labels


def membership_of(group: Term) -> Membership | None:
    memberships = [read_membership(text) for text in group]
    if len(group) > 1 and any(memberships):
        raise FormulaError(f"In {term_name(group)}, mm() cannot be combined with another factor. Give it combined ids.")
    return memberships[0]


def group_name(group: Term) -> str:
    membership = membership_of(group)
    return term_name(group) if membership is None else membership.name


def grouping_of(rows: FittedRows, group: Term, name: str) -> tuple[Grouping, Indices]:
    """The factor that combines these variables, and each row's level as a column."""
    parts = [rows.group(text) for text in group]
    codes, cells = combine(parts)
    return Grouping(name, group, tuple(part.levels for part in parts), cells), codes[:, None]


def grouped_rows(
    rows: FittedRows, group: Term, name: str, relatedness: Relatedness | None
) -> tuple[Grouping, Indices, Floats | None]:
    """A random term's factor, each row's levels (rows, memberships), and with multiple membership their weights."""
    membership = membership_of(group)
    if relatedness is not None and (membership is not None or len(group) > 1):
        raise CrossedError(f"covariances needs a factor that is one column, which {name!r} is not.")
    if membership is not None:
        members, weights = read_members(membership, rows.found.__getitem__)
        # Only a row whose weights are all zero can still lack a level, and then any will do.
        codes = np.where(members.codes < 0, members.codes.max(), members.codes)
        labels = Labels(codes.ravel(), members.levels).without_unused()
        check_spelling(name, labels)
        cells = np.arange(len(labels.levels))[:, None]
        grouping = Grouping(name, membership.members, (labels.levels,), cells, membership)
        return grouping, labels.codes.reshape(codes.shape), weights
    grouping, codes = grouping_of(rows, group, name)
    if relatedness is None:
        return grouping, codes, None
    # The factor has all of the matrix's levels, with or without rows.
    levels = relatedness.levels
    codes, absent = Labels(codes, grouping.labels).recoded(levels)
    check_same_type(name, absent, levels)
    if absent:
        raise DataError(
            f"The covariance of {name!r} lacks {len(absent):,} of the levels in the data: {examples(absent)}. "
            f"Its own are {examples(levels.tolist())}."
        )
    return Grouping(name, group, (levels,), np.arange(len(levels))[:, None], relatedness=relatedness), codes, None


def _constant(text: str) -> float | None:
    """The value of a weight such as 2L, -1, 0.25 or 1/3, and None for a variable."""
    try:
        return float(Fraction(text.replace(" ", "").removesuffix("L")))
    except (ValueError, ZeroDivisionError):
        return None


def required_variables(group: Term) -> Term:
    """Those that a row must have. It may lack a member whose weight is zero."""
    membership = membership_of(group)
    if membership is None or not membership.weights:
        return group if membership is None else membership.members
    pairs = zip(membership.members, membership.weights, strict=True)
    checks = [f"ifelse(is.na({member}) & ({weight}) != 0, NA, 0)" for member, weight in pairs]
    return (*(text for text in membership.weights if _constant(text) is None), *checks)


def read_members(membership: Membership, values_of: Callable[[str], Any]) -> tuple[Labels, Floats]:
    """Each row's levels and weights (rows, members). A level that a row has twice gets both in its first place."""
    names = [variable_name(text) for text in membership.members]
    levels, codes = in_common_levels(names, [values_of(text) for text in membership.members])
    weights = np.full(codes.shape, 1 / len(names))
    for place, text in enumerate(membership.weights):
        constant = _constant(text)
        weights[:, place] = as_numbers(text, values_of(text), "A weight")[:, 0] if constant is None else constant
    if membership.is_scaled:
        totals = weights.sum(axis=1)
        if wrong := np.count_nonzero((weights < 0).any(axis=1) | (totals == 0)):
            raise DataError(
                f"The weights of {membership.name} are negative, or all zero, in {wrong:,} rows, so they cannot "
                "be scaled to sum to 1. To use them as they are, add scale = FALSE."
            )
        weights /= totals[:, None]
    for earlier, later in combinations(range(len(names)), 2):
        is_same = codes[:, earlier] == codes[:, later]
        weights[is_same, earlier] += weights[is_same, later]
        weights[is_same, later] = 0
    # A place without weight repeats the row's main level, so that it adds no level and no link between levels.
    main = np.take_along_axis(codes, abs(np.nan_to_num(weights)).argmax(axis=1)[:, None], axis=1)
    return Labels(np.where(weights == 0, main, codes), levels), weights


def enclosing(inner: Indices, count: int, outer: Indices) -> Indices | None:
    """The one `outer` code of each `inner` code, or None if some have several."""
    parents = np.zeros(count, dtype=outer.dtype)
    parents[inner] = outer
    return parents if (parents[inner] == outer).all() else None


def is_within(inner: Indices, outer: Indices) -> bool:
    """Whether each `inner` code occurs with only one `outer` code. The code -1 counts as any other."""
    return enclosing(inner, inner.max() + 2, outer) is not None
