"""What the likelihood asks of C, the residuals' covariance apart from each row's own scale, and its two fixed forms.

C has a block for each subject. Its parameters are a matrix for each group, some unbounded numbers, or nothing.
Nothing here has a batch axis, and vectors are rows × columns.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ...covariance import Structure
from ...design import examples
from ...support import DataError, Floats, Indices, record, require_memory

NO_MATRICES = np.empty((0, 0, 0))
# With a smaller eigenvalue, some of a block's rows determine another to within rounding.
LEAST_EIGENVALUE = 1e-7


@record
class Occasions:
    """Each row's subject, the group whose parameters that subject has, and its visit, as a code and as a time.

    Subjects are numbered from zero without gaps. `counts` is how many of the data's rows each row stands for.
    """

    subjects: Indices
    groups: Indices
    visits: Indices
    times: Floats
    counts: Floats

    @classmethod
    def unrelated(cls, rows: int) -> "Occasions":
        """Each row is a subject."""
        zeros = np.zeros(rows, dtype=int)
        return cls(np.arange(rows), zeros, zeros, np.zeros(rows), np.ones(rows))

    def __len__(self) -> int:
        return len(self.subjects)

    def take(self, rows: Indices) -> "Occasions":
        """With arrays of the shape of `rows`."""
        return Occasions(self.subjects[rows], self.groups[rows], self.visits[rows], self.times[rows], self.counts[rows])

    @cached_property
    def order(self) -> Indices:
        """The rows by subject, and within a subject by time."""
        return np.lexsort((self.times, self.subjects))

    @cached_property
    def sizes(self) -> Indices:
        return np.bincount(self.subjects)

    @cached_property
    def starts(self) -> Indices:
        """Where each subject's rows start in `order`."""
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def first_rows(self) -> Indices:
        return self.order[self.starts]

    @cached_property
    def distances(self) -> Floats:
        """For the rows in `order`, the time since the subject's previous row, or 0 for its first."""
        distances = np.diff(self.times[self.order], prepend=0.0)
        distances[self.starts] = 0
        return distances

    def patterns(self, kinds: Indices) -> tuple[Indices, Indices]:
        """Sort subjects by the set of `kinds` (rows,) of their rows: one subject of each pattern, and each one's."""
        # Sums of random 64-bit numbers tell sets apart.
        keys = np.random.default_rng(0).bit_generator.random_raw(kinds.max() + 1)
        sums = np.add.reduceat(keys[kinds[self.order]], self.starts)
        _, first, patterns = np.unique(sums, return_index=True, return_inverse=True)
        return first, patterns


class Values(NamedTuple):
    """C's parameters, a gradient in them, or with one more leading axis some directions of change."""

    matrices: Floats  # groups × visits × visits
    unbounded: Floats


class Root:
    """C = LL′ at some parameters, where L is lower triangular in the order of time. This base has C = I.

    No variance is more than `inflation` times what the subject's other rows leave of it.
    """

    log_determinant = 0.0
    inflation = 1.0

    def solve(self, vectors: Floats, transposed: bool = False) -> Floats:
        """L⁻¹, or its transpose, times vectors. The first whitens them."""
        return vectors

    def times(self, vectors: Floats, transposed: bool = False) -> Floats:
        """L, or its transpose, times vectors."""
        return vectors

    def precision(self) -> Floats:
        """C⁻¹ on the `Correlation.pairs`."""
        return np.ones(1)

    def gradient(self, vectors: Floats, extra: Floats | None) -> tuple[Values, Floats]:
        """That of log|C| + tr(C⁻¹M), and the diagonal of C⁻¹M (rows,).

        M is vectors · vectors′, plus any `extra` on the `Correlation.pairs`.
        """
        squares = np.einsum("ij,ij->i", vectors, vectors)
        return Values(NO_MATRICES, np.empty(0)), squares if extra is None else squares + extra

    def changes(self, vectors: Floats, directions: Values) -> Floats:
        """L⁻¹ Cₛ L⁻ᵀ times vectors (rows × directions × columns), where Cₛ is C's change along a direction."""
        return np.zeros((len(vectors), len(directions.unbounded), vectors.shape[1]))  # If C has no parameters.


@record
class Correlation:
    """Independent residuals on some `occasions`. Any other structure is a subclass."""

    occasions: Occasions

    @property
    def structures(self) -> tuple[Structure, ...]:
        """That of each group's matrix."""
        return ()

    @property
    def unbounded(self) -> int:
        return 0

    @property
    def pairs(self) -> tuple[Indices, Indices] | None:
        """The entries of C⁻¹ that may be nonzero, in both triangles, or None for the diagonal."""
        return None

    @property
    def pair_kinds(self) -> list[Floats]:
        """Vectors over the `pairs`, such that two pairs which are equal in all of them have one entry in C⁻¹."""
        return [np.arange(len(self.pairs[0]))] if self.pairs else []

    @property
    def linked(self) -> Indices:
        """Sets of rows (sets × members) such that each of the `pairs` is within a set."""
        return np.arange(len(self.occasions))[:, None]

    def root(self, values: Values) -> Root:
        return Root()

    def start(self, residuals: Floats, least: float) -> Values:
        """Estimates from residuals (rows,), whose correlations have no eigenvalue much under `least`."""
        return Values(NO_MATRICES, np.empty(0))

    def between(self, values: Values, left: Occasions, right: Occasions) -> Floats:
        """C's entries between occasions of one subject. The arrays of `left` and `right` are broadcast."""
        return 1.0 * (left.subjects == right.subjects)

    def informative(self, new: Occasions) -> Indices:
        """For new occasions of known subjects, the rows (new × most) that tell all there is about their residuals.

        Spare places have -1.
        """
        return np.empty((len(new), 0), dtype=int)

    def regression(self, values: Values, rows: Indices, covariances: Floats) -> Floats:
        """That of new residuals on their `informative` rows, with which they have these `covariances`."""
        used = rows >= 0
        among = self.between(values, self.occasions.take(rows[:, :, None]), self.occasions.take(rows[:, None]))
        among = np.where(used[:, :, None] & used[:, None], among, np.eye(rows.shape[1]))
        return np.linalg.solve(among, covariances[..., None])[..., 0]


@record
class KnownCorrelation(Correlation):
    """That of sampling errors, which fall into independent blocks such as studies.

    `matrix` is over the rows, which have these `labels`. Each is its own subject, since nothing is estimated.
    """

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
        self._root = sparse.csr_array((np.concatenate(roots, axis=None), pairs))
        self._inverse = sparse.csr_array((np.concatenate(inverses, axis=None), pairs))
        self._precision = np.concatenate([inverse.mT @ inverse for inverse in inverses], axis=None)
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
