"""A censored response, `interval(lower, upper)`. Equal ends are an exact value, and an infinite end is open."""

from typing import Any

import numpy as np

from ..support.errors import DataError, DataWarning, warn
from ..support.types import Floats
from .tables.values import examples

# The variable among a design's values that holds the ends (rows × 2).
ENDS = "(ends)"


def read_ends(name: str, found: Any) -> tuple[Floats, Floats]:
    """A value in each row's interval, which is its middle or its finite end, and the ends. A missing end gives NaN."""
    ends = np.asarray(found, dtype=float)
    lower, upper = ends.T
    faults = {
        "a lower end above its upper one": lower > upper,
        "no finite end, and so says nothing": np.isinf(ends).all(axis=1),
    }
    for fault, is_faulty in faults.items():
        if is_faulty.any():
            shown = examples([tuple(pair) for pair in np.unique(ends[is_faulty], axis=0).tolist()], 4)
            raise DataError(f"In {is_faulty.sum():,} of {len(ends):,} rows, {name} has {fault}: {shown}.")
    return np.where(np.isinf(ends), ends[:, ::-1], ends).mean(axis=1), ends


def note_missing_ends(name: str, ends: Floats) -> None:
    """R's `Surv` takes a missing end as open. Dropping just the censored rows would bias every estimate."""
    if count := np.count_nonzero(np.isnan(ends).sum(axis=1) == 1):
        text = (
            f"{count:,} rows were dropped, since one end of {name} is missing. For an open end, give np.inf or -np.inf."
        )
        warn(text, DataWarning)
