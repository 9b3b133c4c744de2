"""Sampling errors whose correlations are known. The rows fall into independent blocks, such as studies."""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ...design.tables.values import examples
from ...support.errors import DataError
from ...support.limits import require_memory
from ...support.types import Floats, Indices, record
from .correlation import NO_MATRICES, Independent, Root, Values

# With a smaller eigenvalue, some of a block's rows determine another to within rounding.
LEAST_EIGENVALUE = 1e-7


@record
class KnownCorrelation(Independent):
    """`matrix` is over the rows, which have these `labels`. Each is its own subject, since nothing is estimated."""

    matrix: sparse.csr_array
    labels: pd.Index

    @cached_property
    def blocks(self) -> list[Indices]:
        """For each size of block, the rows (blocks × size)."""
        _, codes = connected_components(self.matrix, directed=False)
        sizes = np.bincount(codes)
        require_memory(12.0 * float(sizes @ sizes), f"The matrix of variances links {sizes.max():,} rows together.")
        order = np.argsort(codes, kind="stable")
        return [order[sizes[codes[order]] == size].reshape(-1, size) for size in np.unique(sizes)]

    @cached_property
    def pairs(self) -> tuple[Indices, Indices]:
        left, right = np.hstack([_pairs_within(rows) for rows in self.blocks])
        return left, right

    @property
    def linked(self) -> Indices:
        most = self.blocks[-1].shape[1]
        return np.vstack([np.pad(rows, ((0, 0), (0, most - rows.shape[1])), "edge") for rows in self.blocks])

    def root(self, values: Values) -> Root:
        return self._root

    @cached_property
    def _root(self) -> Root:
        stacks = []
        for rows in self.blocks:
            stack = self.matrix[tuple(_pairs_within(rows))].reshape(*rows.shape, -1)
            least = np.linalg.eigvalsh(stack)[:, 0]
            if least.min() < LEAST_EIGENVALUE:
                names = examples(self.labels[rows[least.argmin()]].tolist())
                raise DataError(
                    f"The matrix of variances is not positive definite among the rows {names}. Look for a correlation "
                    "of 1 or more, or for a row that others determine, such as a third comparison among three arms."
                )
            stacks.append(np.linalg.cholesky(stack))
        return _KnownRoot(stacks, self.pairs)


def _pairs_within(rows: Indices) -> Indices:
    """The row and the column (2 × entries) of each entry of a stack of blocks."""
    return np.stack(np.broadcast_arrays(rows[:, :, None], rows[:, None])).reshape(2, -1)


class _KnownRoot(Root):
    """From the blocks' Cholesky factors, in stacks whose entries are at the `pairs`."""

    def __init__(self, roots: list[Floats], pairs: tuple[Indices, Indices]) -> None:
        inverses = [np.linalg.inv(root) for root in roots]
        self._pairs = pairs
        self._root = sparse.csr_array((_flat(roots), pairs))
        self._inverse = sparse.csr_array((_flat(inverses), pairs))
        self._precision = _flat([inverse.mT @ inverse for inverse in inverses])
        self.log_determinant = 2 * np.log(self._root.diagonal()).sum()
        self.inflation = self._precision.max()

    def solve(self, vectors: Floats, transposed: bool = False) -> Floats:
        return (self._inverse.T if transposed else self._inverse) @ vectors

    def times(self, vectors: Floats, transposed: bool = False) -> Floats:
        return (self._root.T if transposed else self._root) @ vectors

    def precision(self) -> Floats:
        return self._precision

    def gradient(self, vectors: Floats, extra: Floats | None) -> tuple[Values, Floats]:
        diagonal = np.vecdot(self.solve(self.solve(vectors), transposed=True), vectors)
        if extra is not None:
            diagonal += np.bincount(self._pairs[0], self._precision * extra)
        return Values(NO_MATRICES, np.empty(0)), diagonal

    def changes(self, vectors: Floats, directions: Values) -> Floats:
        return np.zeros((len(vectors), len(directions.unbounded), vectors.shape[1]))


def _flat(stacks: list[Floats]) -> Floats:
    return np.concatenate([stack.ravel() for stack in stacks])
