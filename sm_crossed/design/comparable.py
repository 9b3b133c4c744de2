"""Whether two models are of the same rows, so that their likelihoods and variances can be compared."""

import numpy as np
import pandas as pd

from ..support.arrays import Indices
from ..support.errors import DataError
from .build import Design
from .tables.table import is_renumbered


def check_comparable(first: Design, second: Design) -> None:
    advice = "Drop the incomplete rows first, so that both models are fitted to the same ones."
    if len(first) != len(second):
        raise DataError(f"The fits use different rows: {len(first):,} and {len(second):,} of them. {advice}")
    order: Indices | slice = slice(None)
    if first.index.equals(second.index):
        one_table = first.rows.table.index.equals(second.rows.table.index)
        same_rows = not one_table or np.array_equal(first.rows.fitted, second.rows.fitted)
    elif first.index.is_unique and second.index.is_unique and first.index.isin(second.index).all():
        order, same_rows = second.index.get_indexer(first.index), True
    else:
        same_rows = is_renumbered(first.index) or is_renumbered(second.index)
    if not same_rows or not _same_groups(first, second, order):
        raise DataError(f"The fits use different rows, though equally many. {advice}")
    if not np.allclose(first.response, second.response[order], rtol=1e-12, atol=0):
        names = dict.fromkeys(design.recipe.response_name for design in (first, second))
        raise DataError(
            f"The fits have different responses or rows ({' and '.join(names)}), so they cannot be compared."
        )
    if not np.allclose(first.roots_or_one, second.roots_or_one[order], rtol=1e-9, atol=0):
        raise DataError("The fits have different weights, so they cannot be compared.")


def _same_groups(first: Design, second: Design, order: Indices | slice) -> bool:
    """Rows that lost their labels to reset_index are known by their response and the factors that both fits use."""
    if first.rows.table.index.equals(second.rows.table.index) and not first.index.equals(second.index):
        return bool(np.array_equal(first.rows.fitted, second.rows.fitted))
    grouped = [
        {name for part in d.recipe.parts if part.origin == "bar" for name in part.grouping.variables}
        for d in (first, second)
    ]
    codes = ((first.rows.group(name).codes, second.rows.group(name).codes[order]) for name in grouped[0] & grouped[1])
    return all(np.array_equal(pd.factorize(ours)[0], pd.factorize(theirs)[0]) for ours, theirs in codes)
