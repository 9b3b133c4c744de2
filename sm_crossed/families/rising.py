"""The ratio of gamma functions in the negative binomial and beta-binomial densities."""

from functools import partial

import numpy as np

from ..support.types import Floats
from .jets import Jet, expansion_of
from .special import exp, log1p, softplus, stirling_error

LONGEST_TABLE = 2000
# A row's terms are added one by one up to this count, if most rows have few.
MOST_TERMS = 40
MOST_MEAN_TERMS = 7
_LOG_STEPS = np.log(np.arange(1, MOST_TERMS))


def log_rising_ratio(log_size: Jet, counts: Floats) -> Jet:
    """log[Γ(θ + y) / (Γ(θ) θʸ)] = Σ log(1 + j/θ) over j < y. It tends to zero, stably, as θ grows."""
    if log_size.value.shape[-1] == 1 and counts.max() <= LONGEST_TABLE:
        return log_size.through(partial(_from_table, counts))
    if counts.mean() > MOST_MEAN_TERMS:
        return log_size.through(expansion_of(partial(_from_stirling, counts)))
    return log_size.through(partial(_for_each_row, counts))


def _for_each_row(counts: Floats, log_size: Floats, order: int) -> list[Floats]:
    """Counts of 0 and 1 have no terms, and those of other small counts are quicker to add than Stirling's series."""
    counts, log_size = np.broadcast_arrays(counts, log_size)
    result = np.zeros((order + 1, *counts.shape))
    is_large = counts > MOST_TERMS
    if is_large.any():
        result[:, is_large] = expansion_of(partial(_from_stirling, counts[is_large]))(log_size[is_large], order)
    is_small = (counts > 1) & ~is_large
    if is_small.any():
        result[:, is_small] = _from_terms(counts[is_small], log_size[is_small], order)
    return list(result)


def _from_terms(counts: Floats, log_size: Floats, order: int) -> list[Floats]:
    lengths = counts.astype(np.intp) - 1
    starts = lengths.cumsum() - lengths
    steps = np.arange(lengths.sum()) - starts.repeat(lengths)  # Each row's j − 1, end to end.
    terms = softplus(_LOG_STEPS[steps] - log_size.repeat(lengths), order)
    return [(-1) ** n * np.add.reduceat(term, starts) for n, term in enumerate(terms)]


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
