"""The diagonal of rows · K · others′, when the later effects' part of K is too large to hold.

It is u′Mu + g′T⁻¹g, where u is a row's part in the first stage and g is `Remainder.net_rows`.
This file finds the second term.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse

from ...support import costs
from ...support.arrays import Floats
from ..sparse_products import block_diagonal
from .cholesky import Cholesky
from .probes import Probes
from .remainder import Remainder


def chunks(count: int, numbers_each: float) -> Iterator[slice]:
    step = int(costs.NUMBERS_PER_CHUNK // numbers_each) + 1
    return (slice(start, start + step) for start in range(0, count, step))


def sparse_products(rows: sparse.csr_array, middle: sparse.csr_array, others: sparse.csr_array) -> Floats:
    """The diagonal of rows · middle · others′, for a block-diagonal `middle`."""
    totals = np.empty(rows.shape[0])
    for chunk in chunks(len(totals), 4):
        totals[chunk] = (_view(rows, chunk) @ middle).multiply(_view(others, chunk)).sum(axis=1)
    return totals


def by_lookup(
    remainder: Remainder, cholesky: Cholesky, border_blocks: Floats, rows: sparse.csr_array, others: sparse.csr_array
) -> Floats:
    """Exact, but NaN for a row that joins levels which the factor does not.

    With g = v − B′Mu, the part that has u on both sides comes from `border_blocks`, which a level's rows share.
    """
    first = remainder.border.shape[0]
    width = border_blocks.shape[-1]
    border = remainder.border @ remainder.scaling
    shared = block_diagonal([border_blocks])
    totals = np.empty(rows.shape[0])
    for chunk in chunks(len(totals), 1 + remainder.products.pair_count / max(remainder.border.nnz, 1)):
        left_first, right_first = (side[chunk][:, :first] @ remainder.posterior for side in (rows, others))
        left_later, right_later = (side[chunk][:, first:] @ remainder.scaling for side in (rows, others))
        across = cholesky.row_products(left_later, right_first @ border)
        across += across if others is rows else cholesky.row_products(right_later, left_first @ border)
        found = (
            sparse_products(left_first, shared, right_first) - across + cholesky.row_products(left_later, right_later)
        )
        both = (abs(left_first) + abs(right_first)).tocsr()
        by_level = sparse.csr_array((both.data, both.indices // width, both.indptr), both.shape)
        by_level.sum_duplicates()
        totals[chunk] = np.where(np.diff(by_level.indptr) > 1, np.nan, found)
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


def by_sampling(
    remainder: Remainder, probes: Probes, rows: sparse.csr_array, others: sparse.csr_array, by_set: Floats | None = None
) -> Floats:
    """Unbiased. What each set of probes contributes is added to `by_set` (sets × rows), if that is given."""
    first = remainder.border.shape[0]
    totals = np.zeros(rows.shape[0])
    slow = remainder.effects(probes.solver.root)
    # What a row's later effects would give if T were I is known, so its noise is taken out. One effect makes none.
    has_several = len(remainder.plan.later_stages) > 1 or remainder.plan.later_stages[0].size > 1
    scaling = sparse.vstack([sparse.csr_array((first, remainder.size)), remainder.scaling], format="csr")
    if has_several:
        totals += sparse_products(rows, sparse.csr_array(scaling @ scaling.T), others)
    for index, sample in enumerate(probes):
        sides = [(remainder.effects(sample.left), remainder.effects(sample.right))]
        if has_several:
            direct = scaling @ sample.probes
            sides.append((-direct, direct))
        in_set = sample.sets == np.arange(probes.sets)[:, None]  # sets × probes
        for chunk in chunks(len(totals), 8 * len(sample.sets)):
            own = _view(rows, chunk)
            other = own if others is rows else _view(others, chunk)
            if index == 0:
                totals[chunk] += np.einsum("ij,ij->i", own @ slow, other @ slow)
            for left, right in sides:
                terms = own @ left  # rows × probes
                terms *= other @ right
                totals[chunk] += terms @ np.full(len(sample.sets), 1 / probes.sets)
                if by_set is not None:
                    by_set[:, chunk] += in_set @ terms.T
    return totals


def _view(rows: sparse.csr_array, chunk: slice) -> sparse.csr_array:
    """Some consecutive rows. SciPy's slicing would copy them."""
    pointers = rows.indptr[chunk.start : chunk.stop + 1]
    entries = slice(pointers[0], pointers[-1])
    shape = (len(pointers) - 1, rows.shape[1])
    return sparse.csr_array((rows.data[entries], rows.indices[entries], pointers - pointers[0]), shape)
