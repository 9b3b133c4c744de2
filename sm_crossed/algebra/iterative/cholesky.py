"""A sparse Cholesky factorisation by dense fronts, and the entries of the inverse that lie on its pattern."""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from ...support import costs
from ...support.arrays import Floats, Indices
from ...support.blocks import mirror, multiply
from ..fronts import Fronts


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

    def diagonal_blocks(self, left: sparse.csr_array, right: sparse.csr_array, width: int) -> Floats:
        """Those of left · inverse · right′ (blocks × width × width)."""
        blocks = np.empty((left.shape[0] // width, width, width))
        for row, column in np.ndindex(width, width):
            is_known = left is right and column < row
            blocks[:, row, column] = (
                blocks[:, column, row] if is_known else self.row_products(left[row::width], right[column::width])
            )
        return blocks

    def row_products(self, left: sparse.csr_array, right: sparse.csr_array) -> Floats:
        """The diagonal of left · inverse · right′. It is NaN for a row that needs an entry off the factor's pattern."""
        right_counts = np.diff(right.indptr)
        pair_counts = np.diff(left.indptr).astype(int) * right_counts
        totals = np.zeros(len(pair_counts))
        size = len(self.fronts.rank)
        if (
            len(self.fronts.members) == 1
            and costs.SPARSE_ENTRY * size * (left.nnz + len(totals)) < costs.LOOKUP * pair_counts.sum()
        ):
            return self._dense_row_products(left, right)
        edges = np.flatnonzero(np.diff(np.cumsum(pair_counts) // costs.NUMBERS_PER_CHUNK)) + 1
        for chunk in np.split(np.arange(len(totals)), edges):
            counts = pair_counts[chunk]
            row = np.repeat(chunk, counts)
            within = np.arange(len(row)) - np.repeat(np.cumsum(counts) - counts, counts)
            in_left, in_right = np.divmod(within, right_counts[row])
            in_left += left.indptr[row]
            in_right += right.indptr[row]
            entries = self._inverse[self.fronts.locate(left.indices[in_left], right.indices[in_right])]
            np.add.at(totals, row, left.data[in_left] * entries * right.data[in_right])
        return totals

    def _dense_row_products(self, left: sparse.csr_array, right: sparse.csr_array) -> Floats:
        """Where one front holds the whole inverse, and rows meet much of it."""
        rank = self.fronts.rank
        inverse = self.fronts.panel(self._inverse, 0)
        left = sparse.csr_array((left.data, rank[left.indices], left.indptr), left.shape)
        step = int(costs.NUMBERS_PER_RUN // len(rank)) + 1
        totals = np.empty(left.shape[0])
        for start in range(0, len(totals), step):
            chunk = slice(start, start + step)
            entries = right[chunk].tocoo()
            terms = (left[chunk] @ inverse)[entries.row, rank[entries.col]] * entries.data
            totals[chunk] = np.bincount(entries.row, terms, entries.shape[0])
        return totals


def _add_at(total: Floats, places: Indices, block: Floats) -> None:
    """Add a block's upper triangle, and some of the rest, to those rows and columns of `total`."""
    step = int(costs.NUMBERS_IN_CACHE // len(places)) + 1
    for start in range(0, len(places), step):
        flat = places[start : start + step, None] * len(total) + places[start:]
        np.add.at(total.reshape(-1), flat.ravel(), block[start : start + step, start:].ravel())


def _take_at(whole: Floats, places: Indices) -> Floats:
    if len(places) == len(whole):
        return whole
    block = np.empty((len(places), len(places)))
    step = int(costs.NUMBERS_IN_CACHE // len(places)) + 1
    for start in range(0, len(places), step):
        block[start : start + step] = whole.take(places[start : start + step, None] * len(whole) + places)
    return block
