"""Find the rows that have the same linear predictor whatever the parameters, so that a family can merge them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ...support.types import Floats, Indices

# Merging repays its own cost from this many rows, if it leaves at most this share of them.
LEAST_ROWS = 1000
MOST_LEFT = 0.7


def equal_row_codes(matrices: Sequence[Floats | Indices]) -> Indices | None:
    """A code for each row, equal only where all the `matrices` (rows × columns) are. None if too few rows repeat."""
    count = len(matrices[0])
    if count < LEAST_ROWS:
        return None
    random = np.random.default_rng(0)
    fingerprints = np.zeros(count)
    for matrix in matrices:
        fingerprints += matrix @ random.uniform(1, 2, matrix.shape[1])
    codes, distinct = pd.factorize(fingerprints)
    if len(distinct) > MOST_LEFT * count:
        return None
    # Rounding can give unequal rows one fingerprint, so each row is compared with another of its code.
    example = np.empty(len(distinct), dtype=np.intp)
    example[codes] = np.arange(count)
    others = example[codes]
    if all(np.array_equal(matrix, matrix.take(others, axis=0)) for matrix in matrices):
        return codes
    return None
