"""A grouping factor's levels, and each fitted row's among them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..formula import Membership, Term, read_membership, term_name
from ..support.errors import CrossedError, DataError, FormulaError
from ..support.types import Floats, Indices
from .memberships import read_members
from .random_part import Grouping
from .relatedness import Relatedness
from .rows import Rows
from .tables.checks import check_spelling
from .tables.labels import Labels, check_same_type, combine, examples


class GroupedRows(NamedTuple):
    """`codes` is (rows, memberships). With multiple membership, `weights` has that shape too."""

    grouping: Grouping
    codes: Indices
    weights: Floats | None = None


def membership_of(group: Term) -> Membership | None:
    memberships = [read_membership(text) for text in group]
    if len(group) > 1 and any(memberships):
        raise FormulaError(f"In {term_name(group)}, mm() cannot be combined with another factor. Give it combined ids.")
    return memberships[0]


def group_name(group: Term) -> str:
    membership = membership_of(group)
    return term_name(group) if membership is None else membership.name


def grouping_of(rows: Rows, group: Term, name: str) -> tuple[Grouping, Indices]:
    """The factor that combines these variables, and each row's level as a column."""
    parts = [rows.group(text) for text in group]
    codes, cells = combine(parts)
    return Grouping(name, group, tuple(part.levels for part in parts), cells), codes[:, None]


def grouped_rows(rows: Rows, group: Term, name: str, covariances: Mapping[str, Relatedness]) -> GroupedRows:
    """The factor of a random term, which may have multiple membership, or a known covariance among its levels."""
    membership = membership_of(group)
    if name in covariances and (membership is not None or len(group) > 1):
        raise CrossedError(f"covariances needs a factor that is one column, which {name!r} is not.")
    if membership is not None:
        return _with_members(rows, membership, name)
    grouping, codes = grouping_of(rows, group, name)
    return _with_relatives(grouping, codes, covariances[name]) if name in covariances else GroupedRows(grouping, codes)


def _with_members(rows: Rows, membership: Membership, name: str) -> GroupedRows:
    levels, codes, weights = read_members(membership, rows.found.__getitem__)
    # Only a row whose weights are all zero can still lack a level, and then any will do.
    labels = Labels(np.where(codes < 0, codes.max(), codes).ravel(), levels).without_unused()
    check_spelling(name, labels)
    cells = np.arange(len(labels.levels))[:, None]
    grouping = Grouping(name, membership.members, (labels.levels,), cells, membership)
    return GroupedRows(grouping, labels.codes.reshape(codes.shape), weights)


def _with_relatives(grouping: Grouping, codes: Indices, relatedness: Relatedness) -> GroupedRows:
    """The factor has all of the matrix's levels, with or without rows."""
    levels = relatedness.levels
    places, absent = Labels(codes[:, 0], grouping.labels).recoded(levels)
    check_same_type(grouping.name, absent, levels)
    if absent:
        raise DataError(
            f"The covariance of {grouping.name!r} lacks {len(absent):,} of the levels in the data: {examples(absent)}. "
            f"Its own are {examples(levels.tolist())}."
        )
    related = replace(grouping, levels=(levels,), cells=np.arange(len(levels))[:, None], relatedness=relatedness)
    return GroupedRows(related, places[:, None])
