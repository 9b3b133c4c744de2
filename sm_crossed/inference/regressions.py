"""Least squares within each of many groups at once."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..support.types import Floats, Indices, Mask

# A column is redundant in a group when the earlier ones leave less than this share of its squared length.
REDUNDANT_SQUARE = 1e-11


class Regressions(NamedTuple):
    """A row for each group."""

    estimates: Floats
    errors: Floats
    scale: Floats


def by_group(fixed: Floats, response: Floats, codes: Indices, weights: Floats | None) -> Regressions:
    (rows, width), groups = fixed.shape, codes.max() + 1
    sums = sparse.csc_array((np.ones(rows) if weights is None else weights, codes, np.arange(rows + 1)), (groups, rows))
    columns, uncentre = np.column_stack([fixed, response]), np.tile(np.eye(width, width + 1), (groups, 1, 1))
    if (fixed[:, 0] == 1).all():
        totals = sums @ columns
        means = totals[:, 1:] / totals[:, :1]
        columns[:, 1:] -= means[codes]
        uncentre[:, 0, 1:] = -means
    gram = np.stack([sums @ (columns * column[:, None]) for column in columns.T], axis=1)
    floors = REDUNDANT_SQUARE * np.einsum("gii->gi", gram)[:, :-1] + 1e-26 * (sums @ fixed**2)
    inverse, kept = _inverse_of_independent(gram[:, :-1, :-1], floors)
    centred = (inverse @ gram[:, :-1, -1:])[..., 0]
    degrees = np.bincount(codes) - kept.sum(axis=1)
    residuals = columns[:, -1] - np.vecdot(columns[:, :-1], centred[codes])
    scale = sums @ residuals**2 / np.where(degrees > 0, degrees, np.nan)
    to_data = uncentre[..., :-1]
    estimates = (to_data @ centred[..., None])[..., 0] - uncentre[..., -1]
    errors = np.sqrt(np.vecdot(to_data @ inverse, to_data) * scale[:, None])
    # A coefficient that would move with a dropped one is not determined either.
    open_directions = to_data @ (np.eye(width) - inverse @ gram[:, :-1, :-1]) * ~kept[:, None]
    sizes = np.sqrt((fixed**2).mean(axis=0))
    known = (abs(open_directions) * sizes[:, None] < 1e-7 * sizes).all(axis=2)
    return Regressions(np.where(known, estimates, np.nan), np.where(known, errors, np.nan), scale)


def _inverse_of_independent(gram: Floats, floors: Floats) -> tuple[Floats, Mask]:
    """Border each inverse with one column at a time, passing over those that the earlier ones explain."""
    inverse, kept = np.zeros(gram.shape), np.empty(floors.shape, dtype=bool)
    for column in range(gram.shape[1]):
        direction = -(inverse @ gram[:, column, :, None])[..., 0]
        direction[:, column] = 1
        pivot = np.vecdot(direction, gram[:, column])
        kept[:, column] = pivot > floors[:, column]
        inverse += direction[:, None] * direction[..., None] / np.where(kept[:, column], pivot, np.inf)[:, None, None]
    return inverse, kept
