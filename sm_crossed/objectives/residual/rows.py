"""The rows that the likelihood reads, and how subjects with one pattern are merged into a few."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.linalg import lapack

from ...support.types import Floats, Indices, record
from .correlation import Occasions

# Merging repays its cost for a pattern with so many subjects beyond its visits, in a model with so many numbers.
LEAST_SURPLUS, LEAST_NUMBERS = 16, 20_000
# A pattern whose subjects each have more numbers than this is left as it is.
MOST_NUMBERS_A_SUBJECT = 1500
# A column is dropped when the others leave no more of its sum of squares than rounding does.
ROUNDING = 1e-14


@record
class Rows:
    """`columns` (rows × (p + 1)) is √W [X y], with X orthonormal and y less its least-squares fit.

    The log of each row's own SD is `offset` (rows,) plus `dispersion` (rows × k) times k parameters.
    """

    columns: Floats
    dispersion: Floats
    offset: Floats
    occasions: Occasions

    def merged(self) -> "Rows":
        """Fewer rows with the same likelihood, if there are no random terms.

        Subjects with the same visits and dispersion enter it only through their number and their cross-products.
        Those have a rank of little more than the number of visits, and so many made-up subjects can stand for all.
        """
        if self.columns.size < LEAST_NUMBERS:
            return self
        occasions = self.occasions
        first, patterns = occasions.patterns(self._kinds())
        counts = np.bincount(patterns)
        sizes = occasions.sizes[first]
        is_merged = (counts >= sizes + LEAST_SURPLUS) & (sizes * self.columns.shape[1] <= MOST_NUMBERS_A_SUBJECT)
        kept = np.flatnonzero(~is_merged[patterns][occasions.subjects])
        parts = [(kept, self.columns[kept], occasions.subjects[kept], np.ones(len(kept)))]
        by_pattern = np.split(np.argsort(patterns, kind="stable"), np.cumsum(counts)) if is_merged.any() else []
        for pattern in np.flatnonzero(is_merged):
            parts.append(self._stand_ins(by_pattern[pattern]))
        sources, columns, subjects, shares = map(np.concatenate, zip(*parts, strict=True))
        subjects = np.unique(subjects, return_inverse=True)[1]
        merged = Occasions(
            subjects, occasions.groups[sources], occasions.visits[sources], occasions.times[sources], shares
        )
        return replace(
            self, columns=columns, dispersion=self.dispersion[sources], offset=self.offset[sources], occasions=merged
        )

    def _kinds(self) -> Indices:
        """A code for each row, which is shared by rows of the same group, time and dispersion."""
        described = np.column_stack([self.occasions.groups, self.occasions.times, self.offset, self.dispersion])
        return pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(described), index=False))[0]

    def _stand_ins(self, subjects: Indices) -> tuple[Indices, Floats, Indices, Floats]:
        """For each made-up row: the row that it resembles, its columns, its subject, and how many it stands for."""
        occasions = self.occasions
        size = occasions.sizes[subjects[0]]
        rows = occasions.order[occasions.starts[subjects, None] + np.arange(size)]  # subjects × visits
        root = _gram_root(self.columns.take(rows, axis=0).reshape(len(subjects), -1))[: len(subjects)]
        count = len(root)
        return (
            rows[:count].ravel(),
            root.reshape(count * size, -1),
            subjects[:count].repeat(size),
            np.full(count * size, len(subjects) / count),
        )


def _gram_root(matrix: Floats) -> Floats:
    """A matrix with the same cross-products, and as few rows as its rank allows, but at least one."""
    gram = matrix.T @ matrix
    lengths = np.sqrt(gram.diagonal()) + 1e-150
    triangle, pivots, rank, _ = lapack.dpstrf(gram / lengths / lengths[:, None], tol=ROUNDING)
    root = np.zeros((max(rank, 1), len(gram)))
    root[:rank, pivots - 1] = np.triu(triangle[:rank])
    return root * lengths
