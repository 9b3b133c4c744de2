"""Residuals with one correlation ρ for all pairs in a subject, at a cost that is linear in the number of rows.

A row is predicted by a multiple of the sum of those before it, so running sums whiten it.
"""

from functools import cached_property

import numpy as np

from ...support.limits import require_memory
from ...support.types import Floats, Indices, record
from .correlation import NO_MATRICES, Occasions, Root, Values
from .series import Series

# A start is no nearer to a bound of ρ than this share of the way from zero.
CLEAR_OF_BOUND = 0.9


@record
class Clusters(Series):
    """Times only tell a subject's rows apart."""

    @cached_property
    def places(self) -> Indices:
        """For the rows in `order`, how many of the subject's come before."""
        occasions = self.occasions
        return np.arange(len(occasions)) - occasions.starts.repeat(occasions.sizes)

    @cached_property
    def first_rows(self) -> Indices:
        return self.occasions.order[self.occasions.starts]

    @cached_property
    def _rows_on_grid(self) -> Indices:
        """Each subject's rows, and then -1 (subjects × most rows)."""
        occasions = self.occasions
        grid = np.full((len(occasions.sizes), occasions.sizes.max()), -1)
        grid[occasions.subjects[occasions.order], self.places] = occasions.order
        return grid

    @cached_property
    def pairs(self) -> tuple[Indices, Indices]:
        advice = "Beside random terms, cs() pairs all the rows of an id. For large clusters, write (1 | id) instead."
        require_memory(4.0 * len(self.occasions) * self._rows_on_grid.shape[1], advice)
        partners = self._rows_on_grid[self.occasions.subjects]
        rows, places = np.nonzero(partners >= 0)
        return rows, partners[rows, places]

    @property
    def linked(self) -> Indices:
        return np.where(self._rows_on_grid >= 0, self._rows_on_grid, self.first_rows[:, None])

    def totals(self, vectors: Floats) -> Floats:
        """Each subject's sum (subjects × columns)."""
        return np.add.reduceat(vectors.take(self.occasions.order, axis=0), self.occasions.starts)

    def root(self, values: Values) -> Root:
        return _ClusterRoot(self, values.unbounded)

    def start(self, residuals: Floats, least: float) -> Values:
        sums, squares = self.totals(np.column_stack([residuals, residuals**2])).T
        groups = self.occasions.groups[self.first_rows]
        most = np.bincount(groups, (self.occasions.sizes - 1) * squares) + 1e-100
        inside = (np.bincount(groups, sums**2 - squares) / most).clip(
            CLEAR_OF_BOUND * self.serial.lowest, CLEAR_OF_BOUND
        )
        return Values(NO_MATRICES, self.serial.unbounded(inside))

    def informative(self, new: Occasions) -> Indices:
        return self._rows_on_grid[new.subjects]

    def regression(self, values: Values, rows: Indices, covariances: Floats) -> Floats:
        return covariances / (1 + covariances[:, 1:].sum(axis=1, keepdims=True))


class _ClusterRoot(Root):
    """`_within` and `_between` (subjects,) are C's eigenvalues: for a subject's contrasts, and for its mean."""

    def __init__(self, layout: Clusters, unbounded: Floats) -> None:
        self._layout = layout
        occasions = layout.occasions
        self._groups = occasions.groups[layout.first_rows]
        self._counts = occasions.counts[layout.first_rows]
        self._slopes = layout.serial.slope(unbounded, np.ones(1))
        self._correlations = layout.serial.reported(unbounded)[self._groups]
        self._within = 1 - self._correlations
        self._between = 1 + (occasions.sizes - 1) * self._correlations
        self.log_determinant = self._counts @ ((occasions.sizes - 1) * np.log(self._within) + np.log(self._between))
        self.inflation = 1 / np.minimum(self._within, self._between).min()

        # These are in the order of time (rows × 1). A row's regression on the sum of the earlier ones leaves `_sds`.
        correlations = self._correlations.repeat(occasions.sizes)[:, None]
        places = layout.places[:, None]
        self._regressions = correlations / (1 + (places - 1) * correlations)
        self._sds = np.sqrt(1 - places * correlations * self._regressions)
        self._loadings = (1 - correlations) * self._regressions / self._sds  # L's column, below its diagonal.

    def _triangular(self, diagonal: Floats, left: Floats, right: Floats, vectors: Floats, transposed: bool) -> Floats:
        """The product with a matrix that has this `diagonal`, and leftᵢ rightⱼ below it within a subject."""
        occasions = self._layout.occasions
        ordered = vectors.take(occasions.order, axis=0)
        if transposed:
            left, right = right, left
        terms = right * ordered
        running = np.cumsum(terms, axis=0)
        if transposed:
            others = running[occasions.starts + occasions.sizes - 1].repeat(occasions.sizes, axis=0) - running
        else:
            running -= terms
            others = running - running[occasions.starts].repeat(occasions.sizes, axis=0)
        return (diagonal * ordered + left * others).take(self._layout.ranks, axis=0)

    def solve(self, vectors: Floats, transposed: bool = False) -> Floats:
        return self._triangular(1 / self._sds, -self._regressions / self._sds, np.ones(1), vectors, transposed)

    def times(self, vectors: Floats, transposed: bool = False) -> Floats:
        return self._triangular(self._sds, np.ones(1), self._loadings, vectors, transposed)

    def precision(self) -> Floats:
        left, right = self._layout.pairs
        subjects = self._layout.occasions.subjects[left]
        return ((left == right) - (self._correlations / self._between)[subjects]) / self._within[subjects]

    def gradient(self, vectors: Floats, extra: Floats | None) -> tuple[Values, Floats]:
        layout = self._layout
        subjects = layout.occasions.subjects
        sizes = layout.occasions.sizes
        squares = np.vecdot(vectors, vectors)  # M's diagonal.
        sums = np.vecdot(vectors, layout.totals(vectors)[subjects])  # Its rows' sums within a subject.
        if extra is not None:
            left, right = layout.pairs
            squares += extra[left == right]
            sums += (np.bincount(left, extra) + np.bincount(right, extra)) / 2
        of_mean = np.bincount(subjects, sums) / sizes
        of_contrasts = np.bincount(subjects, squares) - of_mean
        in_between = self._counts / self._between - of_mean / self._between**2
        in_within = self._counts * (sizes - 1) / self._within - of_contrasts / self._within**2
        gradient = np.bincount(self._groups, (sizes - 1) * in_between - in_within, layout.groups) * self._slopes
        diagonal = (squares - (self._correlations / self._between)[subjects] * sums) / self._within[subjects]
        return Values(NO_MATRICES, gradient), diagonal

    def changes(self, vectors: Floats, directions: Values) -> Floats:
        """C changes by the same amount everywhere off its diagonal."""
        occasions = self._layout.occasions
        scores = self.solve(vectors, transposed=True)
        moved = self.solve(self._layout.totals(scores)[occasions.subjects] - scores)
        rates = (directions.unbounded * self._slopes).T[occasions.groups]  # rows × directions
        return rates[:, :, None] * moved[:, None]
