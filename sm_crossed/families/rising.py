"""The ratio of gamma functions in the negative binomial and beta-binomial densities."""

from functools import partial

import numpy as np

from ..support.arrays import Floats
from .jets import Jet, expansion_of
from .special import exp, log1p, softplus, stirling_error

LONGEST_TABLE = 2000


def log_rising_ratio(log_size: Jet, counts: Floats) -> Jet:
    """log[Γ(θ + y) / (Γ(θ) θʸ)] = Σ log(1 + j/θ) over j < y. It tends to zero, stably, as θ grows."""
    if log_size.value.shape[-1] == 1 and counts.max() <= LONGEST_TABLE:
        return log_size.through(partial(_from_table, counts))
    return log_size.through(expansion_of(partial(_from_stirling, counts)))


def _from_table(counts: Floats, log_size: Floats, order: int) -> list[Floats]:
    """All rows share θ, so the sums are made once, and each row looks its own up."""
    positions = counts.astype(np.intp)
    # Entry y of the table adds the term j = y − 1. The first two add nothing, as log 0 makes them.
    steps = np.maximum(np.arange(-1, positions.max()), 0)
    result = []
    for n, terms in enumerate(softplus(np.log(steps) - log_size, order)):
        table = np.cumsum(-terms if n % 2 else terms, axis=-1)  # (..., largest count + 1)
        result.append(look_up(table, positions))
    return result


def _from_stirling(counts: Floats, log_size: Jet) -> Jet:
    size = log_size.through(exp)
    total = size + counts
    log_growth = ((-log_size).through(exp) * counts).through(log1p)
    corrections = total.through(stirling_error) - size.through(stirling_error)
    return (total - 0.5) * log_growth - counts + corrections


def look_up(table: Floats, positions: Floats) -> Floats:
    """Each row's entry of a table (..., entries), where either may have batch axes."""
    if positions.ndim == 1:
        return table.take(positions, axis=-1)
    batch = np.broadcast_shapes(table.shape[:-1], positions.shape[:-1])
    table = np.broadcast_to(table, (*batch, table.shape[-1]))
    return np.take_along_axis(table, np.broadcast_to(positions, (*batch, positions.shape[-1])), axis=-1)
