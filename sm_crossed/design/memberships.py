"""The levels and weights of rows that belong to several levels of one factor."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..formula import Membership, variable_name
from ..support.errors import DataError
from ..support.types import Floats, Indices
from .tables.labels import as_labels, check_exact, is_text
from .tables.values import as_numbers


class Members(NamedTuple):
    """Each row's `codes` among the `levels`, and their `weights`, both (rows, members). A missing value has -1."""

    levels: pd.Index
    codes: Indices
    weights: Floats


def _constant(text: str) -> float | None:
    """The value of a weight such as 2L, -1, 0.25 or 1/3, and None for a variable."""
    try:
        return float(Fraction(text.replace(" ", "").removesuffix("L")))
    except (ValueError, ZeroDivisionError):
        return None


def weight_variables(membership: Membership) -> list[str]:
    return [text for text in membership.weights if _constant(text) is None]


def required_variables(membership: Membership) -> list[str]:
    """Those that a row must have. It may lack a member whose weight is zero."""
    if not membership.weights:
        return list(membership.members)
    pairs = zip(membership.members, membership.weights, strict=True)
    checks = [f"ifelse(is.na({member}) & ({weight}) != 0, NA, 0)" for member, weight in pairs]
    return [*weight_variables(membership), *checks]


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
    levels = pd.Index(list(dict.fromkeys(_whole(label) for label in listed)), tupleize_cols=False)
    with suppress(TypeError):
        levels = levels.sort_values()
    return levels, np.column_stack([own.recoded(levels)[0] for own in labels])


def _whole(label: Any) -> Any:
    return int(label) if isinstance(label, float) and label.is_integer() else label


def read_members(membership: Membership, values_of: Callable[[str], Any]) -> Members:
    """From each variable's values. A level that a row has twice gets both weights in its first place."""
    names = [variable_name(text) for text in membership.members]
    levels, codes = in_common_levels(names, [values_of(text) for text in membership.members])
    weights = np.full(codes.shape, 1 / len(names))
    for place, text in enumerate(membership.weights):
        constant = _constant(text)
        weights[:, place] = as_numbers(text, values_of(text), "A weight")[:, 0] if constant is None else constant
    if membership.is_scaled:
        weights = _scaled(membership, weights)
    for later in range(1, len(names)):
        for earlier in range(later):
            is_same = codes[:, earlier] == codes[:, later]
            weights[is_same, earlier] += weights[is_same, later]
            weights[is_same, later] = 0
    # A place without weight repeats the row's main level, so that it adds no level and no link between levels.
    main = np.take_along_axis(codes, abs(np.nan_to_num(weights)).argmax(axis=1)[:, None], axis=1)
    return Members(levels, np.where(weights == 0, main, codes), weights)


def _scaled(membership: Membership, weights: Floats) -> Floats:
    totals = weights.sum(axis=1, keepdims=True)
    is_wrong = (weights < 0).any(axis=1) | (totals[:, 0] == 0)
    if is_wrong.any():
        raise DataError(
            f"The weights of {membership.name} are negative, or all zero, in {is_wrong.sum():,} rows, so they cannot "
            "be scaled to sum to 1. To use them as they are, add scale = FALSE."
        )
    return weights / totals
