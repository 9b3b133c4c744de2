"""The diagonal of rows · K · others′, when the later effects' part of K is too large to hold.

It is u′Mu + g′T⁻¹g, where u is a row's part in the first stage and g is `Remainder.net_rows`.
This file finds the second term.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from ...support import costs
from ...support.arrays import Floats
from .cholesky import Cholesky
from .probes import Probes
from .remainder import Remainder


def by_lookup(remainder: Remainder, cholesky: Cholesky, rows: sparse.csr_array, others: sparse.csr_array) -> Floats:
    """Exact, but NaN for a row that joins levels which the factor does not."""
    totals = np.empty(rows.shape[0])
    entries_per_row = 1 + remainder.products.pair_count / max(remainder.border.nnz, 1)
    step = int(costs.NUMBERS_PER_CHUNK // entries_per_row) + 1
    for start in range(0, len(totals), step):
        chunk = slice(start, start + step)
        left = remainder.net_rows(rows[chunk])
        right = left if others is rows else remainder.net_rows(others[chunk])
        totals[chunk] = cholesky.row_products(left, right)
    return totals


def by_solves(
    remainder: Remainder, solve: Callable[[Floats], Floats], rows: sparse.csr_array, others: sparse.csr_array
) -> Floats:
    """Exact, at the price of a solve for each row."""
    totals = np.empty(rows.shape[0])
    step = max(int(costs.NUMBERS_PER_CHUNK // remainder.size), 64)
    for start in range(0, len(totals), step):
        chunk = slice(start, start + step)
        solved = solve(remainder.net_rows(others[chunk]).T.toarray())
        totals[chunk] = remainder.net_rows(rows[chunk]).multiply(solved.T).sum(axis=1)
    return totals


def by_sampling(remainder: Remainder, probes: Probes, rows: sparse.csr_array, others: sparse.csr_array) -> Floats:
    """Unbiased. What a row's later effects would give if T were I is known, so only the rest is sampled."""
    first = remainder.border.shape[0]
    totals = _row_sums(rows, remainder.effects(probes.solver.root), others, remainder.effects(probes.solver.root))
    # One effect's squared sign is always 1, so it takes several in a row to make noise.
    has_several = (
        rows.nnz > rows.shape[0] and len(remainder.plan.later_stages) + remainder.scaling.nnz > remainder.size + 1
    )
    later_rows = rows[:, first:] @ remainder.scaling if has_several else None
    later_others = later_rows if others is rows or not has_several else others[:, first:] @ remainder.scaling
    if later_rows is not None:
        totals += later_rows.multiply(later_others).sum(axis=1)
    for sample in probes:
        found = _row_sums(rows, remainder.effects(sample.left), others, remainder.effects(sample.right))
        if later_rows is not None:
            found -= _row_sums(later_rows, sample.probes, later_others, sample.probes)
        totals += found / probes.sets
    return totals


def _row_sums(rows: sparse.csr_array, left: Floats, others: sparse.csr_array, right: Floats) -> Floats:
    """The diagonal of rows · left · right′ · others′."""
    totals = np.empty(rows.shape[0])
    step = int(costs.NUMBERS_PER_CHUNK // left.shape[1]) + 1
    for start in range(0, len(totals), step):
        chunk = slice(start, start + step)
        own = rows[chunk]
        totals[chunk] = np.einsum("ij,ij->i", own @ left, (own if others is rows else others[chunk]) @ right)
    return totals
