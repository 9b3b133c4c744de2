"""The factorisation of a tridiagonal matrix D with a narrow border B: a series, and a few other effects.

Dense fronts would spend most of their time and memory on the zeros between a chain's points.
"""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from ...support import costs
from ...support.blocks import chunks, invert
from ...support.types import Floats, Indices, record
from .factor import Cholesky
from .fronts import Fronts


@record
class ChainFronts(Fronts):
    """By `rank`, the `starts` are those of the series' points, of their unused second effects, and of the border."""

    @cached_property
    def offsets(self) -> Indices:
        return np.array([0, len(self.rank) * (2 + len(self.rank) - self.starts[2])])

    @cached_property
    def seconds(self) -> float:
        return float(costs.LOOKUP * self.offsets[-1])


def chain_fronts(places: Indices, size: int) -> ChainFronts | None:
    """For a series with these `places` (levels × 2) among so many effects, unless the others are too many."""
    if size - places.size > costs.WIDEST_CHAIN_BORDER:
        return None
    order = np.append(places.T, np.delete(np.arange(size), places.ravel()))
    return ChainFronts(np.argsort(order), np.arange(3) * len(places), [], [])


class ChainCholesky(Cholesky):
    """The inverse is D⁻¹ + U S⁻¹ U′, for U = [−D⁻¹B; I] and the border's own block S net of the chain."""

    def __init__(self, fronts: Fronts, matrix: sparse.csr_array) -> None:
        self.fronts = fronts
        self._order = np.argsort(fronts.rank)
        self._length = length = fronts.starts[2]
        ordered = matrix[self._order][:, self._order]
        self._pivots, self._multiples, failed = lapack.dpttrf(
            ordered.diagonal()[:length], ordered.diagonal(1)[: length - 1]
        )
        if failed:
            self._pivots[:] = np.nan
        border = ordered[:, length:].toarray()
        self._through = np.eye(len(border), border.shape[1], -length) - self._solve_chain(border)  # U
        inverse, log_determinant = invert((border.T @ self._through)[None, None])
        self._weighted = self._through @ inverse[0, 0]  # U S⁻¹
        self.log_determinant = np.log(self._pivots).sum() + log_determinant[0]

    def _solve_chain(self, vectors: Floats) -> Floats:
        """D⁻¹ times the chain's part of some vectors, with zeros for the border's."""
        solved = np.zeros(vectors.shape)
        if vectors.size:
            solved[: self._length] = lapack.dpttrs(self._pivots, self._multiples, vectors[: self._length])[0]
        return solved

    def solve(self, vectors: Floats) -> Floats:
        vectors = vectors[self._order]
        return (self._solve_chain(vectors) + self._weighted @ (self._through.T @ vectors))[self.fronts.rank]

    @cached_property
    def _bands(self) -> Floats:
        """By Takahashi's recursion, the diagonal of D⁻¹ and the one above it, and NaN for all others (3 × effects)."""
        bands = np.zeros((3, len(self._order)))
        recursion = np.array([np.append(0, -(self._multiples**2)), np.ones(self._length)])
        own = lapack.dtbtrs(recursion, 1 / self._pivots[:, None])[0][:, 0]
        bands[0, : self._length] = own
        bands[1, : self._length - 1] = -self._multiples * own[1:]
        bands[2] = np.nan
        return bands

    def _entries(self, rows: Indices, columns: Indices) -> Floats:
        rows, columns = self.fronts.rank[rows], self.fronts.rank[columns]
        parts = np.searchsorted(self.fronts.starts, [rows, columns], side="right")
        is_in_chain = (parts[0] == parts[1]) & (rows < self._length)
        entries = np.where(is_in_chain, self._bands[np.minimum(abs(rows - columns), 2), np.minimum(rows, columns)], 0)
        for chunk in chunks(len(rows), 1 + self._through.shape[1], costs.NUMBERS_IN_CACHE):
            entries[chunk] += np.vecdot(self._weighted[rows[chunk]], self._through[columns[chunk]])
        return entries
