"""Whether two models are of the same rows, so that their likelihoods and variances can be compared."""

import numpy as np
import pandas as pd

from ..support.errors import DataError
from ..support.types import Floats, Indices
from .assembly import Design
from .tables.table import is_renumbered

_ADVICE = "Drop the incomplete rows first, so that both models are fitted to the same ones."


def check_comparable(first: Design, second: Design) -> Indices:
    """Gives the place in `second` of each row of `first`."""
    if len(first) != len(second):
        raise DataError(f"The fits use different rows: {len(first):,} and {len(second):,} of them. {_ADVICE}")
    order = _matching_rows(first, second)
    if order is None or not _same_groups(first, second, order):
        raise DataError(f"The fits use different rows, though equally many. {_ADVICE}")
    our_response, our_weights = _observed(first)
    their_response, their_weights = _observed(second)
    if not np.allclose(our_response, their_response[order], rtol=1e-12, atol=0):
        names = dict.fromkeys(design.recipe.response_name for design in (first, second))
        raise DataError(
            f"The fits have different responses or rows ({' and '.join(names)}), so they cannot be compared."
        )
    if first.recipe.family is None and second.recipe.family is None:
        # The residual variance absorbs the scale of a linear model's weights.
        their_weights = their_weights * our_weights.mean() / their_weights.mean()
    if not np.allclose(our_weights, their_weights[order], rtol=1e-9, atol=0):
        raise DataError("The fits have different weights or numbers of trials, so they cannot be compared.")
    return order


def _observed(design: Design) -> tuple[Floats, Floats]:
    """The response and the weights, with successes out of trials as the proportion and weight that equal them."""
    weights = np.ones(len(design)) if design.weights is None else design.weights
    if design.trials is None:
        return design.response, weights
    return design.response / np.maximum(design.trials, 1), weights * design.trials


def _matching_rows(first: Design, second: Design) -> Indices | None:
    """The place in `second` of each row of `first`, or None if their labels show them to be other rows."""
    in_order = np.arange(len(first))
    if first.index.equals(second.index):
        is_same = not _have_one_table(first, second) or np.array_equal(first.rows.fitted, second.rows.fitted)
        return in_order if is_same else None
    if first.index.is_unique and second.index.is_unique and first.index.isin(second.index).all():
        return np.asarray(second.index.get_indexer(first.index))
    return in_order if is_renumbered(first.index) or is_renumbered(second.index) else None


def _have_one_table(first: Design, second: Design) -> bool:
    return bool(first.rows.table.index.equals(second.rows.table.index))


def _same_groups(first: Design, second: Design, order: Indices) -> bool:
    """Rows that lost their labels to reset_index are known by their response and the factors that both fits use."""
    if _have_one_table(first, second) and not first.index.equals(second.index):
        return bool(np.array_equal(first.rows.fitted, second.rows.fitted))
    for name in _grouping_variables(first) & _grouping_variables(second):
        ours, _ = pd.factorize(first.rows.group(name).codes)
        theirs, _ = pd.factorize(second.rows.group(name).codes[order])
        if not np.array_equal(ours, theirs):
            return False
    return True


def _grouping_variables(design: Design) -> set[str]:
    return {name for part in design.recipe.parts if part.origin == "bar" for name in part.grouping.variables}
