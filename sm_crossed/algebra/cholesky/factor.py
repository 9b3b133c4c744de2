"""A sparse Cholesky factorisation, by dense fronts or along a chain, and the inverse's entries on its pattern."""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from ...support import Floats, Indices, costs
from ...support.blocks import chunks, invert, mirror, multiply, sums_by
from .fronts import Fronts


class Cholesky:
    """Of a symmetric matrix. If that is not positive definite, the log determinant and all results are NaN.

    A front [[D, B], [B′, C]] with D = U′U leaves C − B′D⁻¹B to its parent, and keeps [U, U⁻ᵀB] as its panel.
    """

    def __init__(self, fronts: Fronts, matrix: sparse.csr_array) -> None:
        self.fronts = fronts
        self.log_determinant = 0.0
        self._panels = np.zeros(fronts.offsets[-1])
        entries = sparse.triu(matrix, format="coo")
        places = fronts.locate(entries.row, entries.col)
        if (places < 0).any():
            raise AssertionError("The matrix has entries that its fronts were not planned for.")
        self._panels[places] = entries.data
        # What children have left for each front. Only upper triangles are kept up to date.
        inherited: dict[int, Floats] = {}
        for index, parent in enumerate(fronts.parents):
            left = self._eliminate(fronts.panel(self._panels, index), inherited.pop(index, None))
            if parent < 0:
                continue
            size = fronts.sizes[parent]
            if parent not in inherited:
                inherited[parent] = left if len(left) == size else np.zeros((size, size))
            if inherited[parent] is not left:
                _add_at(inherited[parent], fronts.in_parent[index], left)

    def _eliminate(self, panel: Floats, inherited: Floats | None) -> Floats:
        own, size = panel.shape
        if inherited is None:
            corner = np.zeros((size - own, size - own))
        else:
            panel += inherited[:own]
            corner = inherited[own:, own:]
        # LAPACK reads by columns, so it is given transposes, and its lower triangles are our upper ones.
        lower, failed = lapack.dpotrf(panel[:, :own].T, lower=True, overwrite_a=True)
        if failed:
            lower = np.full(lower.shape, np.nan)
        self.log_determinant += 2 * np.log(lower.diagonal()).sum()
        panel[:, :own] = lower.T
        if size == own:
            return corner
        half = blas.dtrsm(1.0, lower, panel[:, own:].T, side=1, lower=True, trans_a=True)
        panel[:, own:] = half.T
        return blas.dsyrk(-1.0, half, 1.0, corner.T, lower=True, overwrite_c=True).T

    def solve(self, vectors: Floats) -> Floats:
        """The inverse times `vectors` (effects × columns)."""
        work = np.empty(vectors.shape)
        work[self.fronts.rank] = vectors
        for own, border, _, regression in self._steps:
            work[border] -= regression.T @ work[own]
        for own, border, inverse, regression in reversed(self._steps):
            work[own] = inverse @ work[own] - regression @ work[border]
        return work[self.fronts.rank]

    @cached_property
    def _steps(self) -> list[tuple[slice, Indices, Floats, Floats]]:
        """Each front's run, its border, D⁻¹ and D⁻¹B. A log determinant does not need them."""
        steps = []
        for index, members in enumerate(self.fronts.members):
            panel = self.fronts.panel(self._panels, index)
            own = len(panel)
            lower = np.asfortranarray(panel[:, :own].T)
            regression = panel[:, own:]
            if len(members) > own:
                regression = blas.dtrsm(1.0, lower, regression.T, side=1, lower=True).T
            inverse = mirror(lapack.dpotri(lower, lower=True)[0].T)
            steps.append((slice(members[0], members[0] + own), members[own:], inverse, regression))
        return steps

    @cached_property
    def _inverse(self) -> Floats:
        """The inverse's panels, by Takahashi's recursion. A last NaN stands for all other entries."""
        fronts = self.fronts
        panels = np.full(len(self._panels) + 1, np.nan)
        children_left = np.bincount(np.add(fronts.parents, 1), minlength=len(fronts.parents) + 1)[1:]
        whole: dict[int, Floats] = {}  # The inverse among a front's members, while its children need it.
        for index in reversed(range(len(fronts.parents))):
            _, _, inverse, regression = self._steps[index]
            own = len(inverse)
            parent = fronts.parents[index]
            corner = np.empty((0, 0))
            if parent >= 0:
                corner = _take_at(whole[parent], fronts.in_parent[index])
                children_left[parent] -= 1
                if not children_left[parent]:
                    del whole[parent]
            panel = fronts.panel(panels, index)
            panel[:, own:] = -multiply(regression, corner)
            panel[:, :own] = inverse - multiply(panel[:, own:], regression.T)
            if children_left[index]:
                whole[index] = np.empty((panel.shape[1], panel.shape[1]))
                whole[index][:own] = panel
                whole[index][own:, :own] = panel[:, own:].T
                whole[index][own:, own:] = corner
        return panels

    def _entries(self, rows: Indices, columns: Indices) -> Floats:
        """Of the inverse, or NaN where the factor lacks one."""
        return self._inverse[self.fronts.locate(rows, columns)]

    def row_products(self, left: sparse.csr_array, right: sparse.csr_array) -> Floats:
        """The diagonal of left · inverse · right′."""
        return self.diagonal_blocks(left, right, 1)[:, 0, 0]

    def diagonal_blocks(self, left: sparse.csr_array, right: sparse.csr_array, width: int) -> Floats:
        """Those of left · inverse · right′ (blocks × width × width). NaN where the factor lacks an entry."""
        blocks = np.zeros((left.shape[0] // width, width, width))
        # Each column that a block's rows use, with their values in it.
        left_blocks = left.tobsr((width, 1))
        right_blocks = left_blocks if right is left else right.tobsr((width, 1))
        pair_counts = np.diff(left_blocks.indptr).astype(int) * np.diff(right_blocks.indptr)
        dense_seconds = costs.SPARSE_ENTRY * left.shape[1] * width * (left.nnz + left.shape[0])
        if len(self.fronts.members) == 1 and dense_seconds < costs.LOOKUP * pair_counts.sum():
            for row, column in np.ndindex(width, width):
                blocks[:, row, column] = self._dense_row_products(left[row::width], right[column::width])
            return blocks
        block_of_entry = np.repeat(np.arange(len(blocks)), np.diff(left_blocks.indptr))
        through = self._times_own_block(left_blocks.indices, block_of_entry, right_blocks)  # entries × width
        return sums_by(block_of_entry, len(blocks), left_blocks.data[..., 0], through)

    def _times_own_block(self, effects: Indices, owners: Indices, blocks: sparse.bsr_array) -> Floats:
        """For each of the `effects`, its row of the inverse times the transpose of the block that owns it."""
        counts = np.diff(blocks.indptr)[owners]
        values = blocks.data[..., 0]  # entries × width
        edges = np.flatnonzero(np.diff(np.cumsum(counts) // costs.NUMBERS_PER_RUN)) + 1
        parts = []
        for chunk in np.split(np.arange(len(effects)), edges):
            own = counts[chunk]
            pointers = np.append(0, np.cumsum(own))
            partners = np.arange(pointers[-1]) + np.repeat(blocks.indptr[owners[chunk]] - pointers[:-1], own)
            entries = self._entries(np.repeat(effects[chunk], own), blocks.indices[partners])
            parts.append(sparse.csr_array((entries, partners, pointers), (len(chunk), len(values))) @ values)
        return np.concatenate(parts)

    def _dense_row_products(self, left: sparse.csr_array, right: sparse.csr_array) -> Floats:
        """Where one front holds the whole inverse, and rows meet much of it."""
        rank = self.fronts.rank
        inverse = self.fronts.panel(self._inverse, 0)
        left = sparse.csr_array((left.data, rank[left.indices], left.indptr), left.shape)
        totals = np.empty(left.shape[0])
        for chunk in chunks(len(totals), len(rank), costs.NUMBERS_PER_RUN):
            entries = right[chunk].tocoo()
            terms = (left[chunk] @ inverse)[entries.row, rank[entries.col]] * entries.data
            totals[chunk] = np.bincount(entries.row, terms, entries.shape[0])
        return totals


def _add_at(total: Floats, places: Indices, block: Floats) -> None:
    """Add a block's upper triangle, and some of the rest, to those rows and columns of `total`."""
    for rows in chunks(len(places), len(places), costs.NUMBERS_IN_CACHE):
        flat = places[rows, None] * len(total) + places[rows.start :]
        np.add.at(total.reshape(-1), flat.ravel(), block[rows, rows.start :].ravel())


def _take_at(whole: Floats, places: Indices) -> Floats:
    if len(places) == len(whole):
        return whole
    block = np.empty((len(places), len(places)))
    for rows in chunks(len(places), len(places), costs.NUMBERS_IN_CACHE):
        block[rows] = whole.take(places[rows, None] * len(whole) + places)
    return block


class ChainCholesky(Cholesky):
    """Of a tridiagonal D with a narrow border B. Dense fronts would spend most of their time on a series' zeros.

    The inverse is D⁻¹ + U S⁻¹ U′, for U = [−D⁻¹B; I] and the border's own block S net of the chain.
    """

    def __init__(self, fronts: Fronts, matrix: sparse.csr_array) -> None:
        self.fronts = fronts
        self._order = np.argsort(fronts.rank)
        self._length = length = fronts.starts[2]
        ordered = matrix[self._order][:, self._order]
        bands = ordered.diagonal()[:length], ordered.diagonal(1)[: length - 1]
        self._pivots, self._multiples, failed = lapack.dpttrf(*bands)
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
