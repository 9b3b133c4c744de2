"""Residuals that are a Markov chain in each subject, at a cost that is linear in the number of rows.

With φ a row's correlation with the one before it, (eᵢ − φ eᵢ₋₁)/√(1 − φ²) is white. So L⁻¹ has two diagonals.
"""

from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from ...covariance.residual import Serial
from ...support.types import Floats, Indices, record
from .correlation import NO_MATRICES, Correlation, Occasions, Root, Values

# A start is chosen on no more pairs of neighbours than this.
ROWS_FOR_START = 5000


@record
class Series(Correlation):
    """Each of a number of `groups` has its own parameter of the one `serial` correlation."""

    occasions: Occasions
    serial: Serial
    groups: int

    @property
    def unbounded(self) -> int:
        return self.groups

    @cached_property
    def later(self) -> Indices:
        """The places, in the order of time, of the rows that follow another."""
        return np.flatnonzero(self.occasions.distances)

    @cached_property
    def later_groups(self) -> Indices:
        return self.occasions.groups[self.occasions.order[self.later]]

    @cached_property
    def ranks(self) -> Indices:
        """Each row's place in the order of time."""
        return np.argsort(self.occasions.order)

    @cached_property
    def pairs(self) -> tuple[Indices, Indices]:
        order = self.occasions.order
        rows = order[self.later]
        previous = order[self.later - 1]
        return np.concatenate([order, rows, previous]), np.concatenate([order, previous, rows])

    @property
    def linked(self) -> Indices:
        order = self.occasions.order
        return np.column_stack([order, np.where(self.occasions.distances > 0, np.roll(order, 1), order)])

    def root(self, values: Values) -> Root:
        return _SeriesRoot(self, values.unbounded)

    def start(self, residuals: Floats, least: float) -> Values:
        ordered = residuals[self.occasions.order]
        best = np.empty(self.groups)
        for group in range(self.groups):
            later = self.later[self.later_groups == group]
            later = later[:: len(later) // ROWS_FOR_START + 1]
            distances = self.occasions.distances[later]
            candidates = self.serial.candidates(np.sort(distances)[len(later) // 2])
            correlations = self.serial.correlation(candidates[:, None], distances)  # candidates × pairs
            variances = 1 - correlations**2
            innovations = ordered[later] - correlations * ordered[later - 1]
            best[group] = candidates[(np.log(variances) + innovations**2 / variances).sum(axis=1).argmin()]
        return Values(NO_MATRICES, best)

    def between(self, values: Values, left: Occasions, right: Occasions) -> Floats:
        return self.serial.correlation(values.unbounded[left.groups], abs(left.times - right.times))

    def informative(self, new: Occasions) -> Indices:
        """In a Markov chain, the last row before and the first after."""
        order = self.occasions.order
        subjects = self.occasions.subjects[order]
        # Complex numbers sort by their real parts, and then by their imaginary ones.
        after = np.searchsorted(subjects + 1j * self.occasions.times[order], new.subjects + 1j * new.times)
        places = np.column_stack([after - 1, after])
        inside = places.clip(0, len(order) - 1)
        return np.where((places == inside) & (subjects[inside] == new.subjects[:, None]), order[inside], -1)


class _SeriesRoot(Root):
    """Its own arrays are in the order of time. `_bands` (2 × rows) has L⁻¹'s diagonal, and the one below it."""

    def __init__(self, layout: Series, unbounded: Floats) -> None:
        self._layout = layout
        later = layout.later
        self._unbounded = unbounded[layout.later_groups]
        self._distances = layout.occasions.distances[later]
        self._correlations = layout.serial.correlation(self._unbounded, self._distances)
        self._variances = 1 - self._correlations**2
        self._counts = layout.occasions.counts[layout.occasions.order[later]]
        self._bands = np.zeros((2, len(layout.occasions)))
        self._bands[0] = 1
        self._bands[0, later] = self._variances**-0.5
        self._bands[1, later - 1] = -self._correlations * self._bands[0, later]
        self.log_determinant = self._counts @ np.log(self._variances)
        self.inflation = 1 / self._variances.min(initial=1)

    def _in_time(self, vectors: Floats) -> Floats:
        return vectors.take(self._layout.occasions.order, axis=0)

    def _in_rows(self, vectors: Floats) -> Floats:
        return vectors.take(self._layout.ranks, axis=0)

    def _root_times(self, vectors: Floats, transposed: bool) -> Floats:
        if not vectors.size:  # SciPy's wrapper crashes without a column.
            return vectors
        return lapack.dtbtrs(self._bands, vectors, uplo="L", trans="T" if transposed else "N")[0]

    def solve(self, vectors: Floats, transposed: bool = False) -> Floats:
        return self._in_rows(_banded_times(self._bands, self._in_time(vectors), transposed))

    def times(self, vectors: Floats, transposed: bool = False) -> Floats:
        return self._in_rows(self._root_times(self._in_time(vectors), transposed))

    @cached_property
    def _precisions(self) -> tuple[Floats, Floats]:
        """C⁻¹'s diagonal, and its entry between each later row and the one before."""
        return (self._bands**2).sum(axis=0), -self._correlations / self._variances

    def precision(self) -> Floats:
        own, shared = self._precisions
        return np.concatenate([own, shared, shared])

    @cached_property
    def _slopes(self) -> Floats:
        return self._layout.serial.slope(self._unbounded, self._distances)

    def gradient(self, vectors: Floats, extra: Floats | None) -> tuple[Values, Floats]:
        layout = self._layout
        later = layout.later
        ordered = self._in_time(vectors)
        squares = np.einsum("ij,ij->i", ordered, ordered)
        products = np.einsum("ij,ij->i", ordered[1:], ordered[:-1])[later - 1]
        if extra is not None:
            squares += extra[: len(squares)]
            products += extra[len(squares) :].reshape(2, -1).sum(axis=0) / 2
        correlations = self._correlations
        previous = squares[later - 1]
        innovations = (squares[later] - 2 * correlations * products + correlations**2 * previous) / self._variances
        in_correlations = 2 * (correlations * (innovations - self._counts + previous) - products) / self._variances
        gradient = np.bincount(layout.later_groups, in_correlations * self._slopes, layout.groups)
        own, shared = self._precisions
        diagonal = own * squares
        diagonal[later] += shared * products
        diagonal[later - 1] += shared * products
        return Values(NO_MATRICES, gradient), self._in_rows(diagonal)

    def changes(self, vectors: Floats, directions: Values) -> Floats:
        """With D the change in L⁻¹, the whitened change in C is −DL − (DL)′."""
        layout = self._layout
        later = layout.later
        ordered = self._in_time(vectors)
        coloured = self._root_times(ordered, transposed=False)
        result = np.zeros((len(vectors), len(directions.unbounded), vectors.shape[1]))
        bands = np.zeros(self._bands.shape)  # −D
        for index in np.flatnonzero(directions.unbounded.any(axis=1)):
            rates = directions.unbounded[index, layout.later_groups] * self._slopes * self._variances**-1.5
            bands[0, later] = -self._correlations * rates
            bands[1, later - 1] = rates
            result[:, index] = _banded_times(bands, coloured, transposed=False)
            result[:, index] += self._root_times(_banded_times(bands, ordered, transposed=True), transposed=True)
        return self._in_rows(result)


def _banded_times(bands: Floats, vectors: Floats, transposed: bool) -> Floats:
    """A lower triangular matrix with two `bands`, or its transpose, times vectors."""
    result = bands[0, :, None] * vectors
    if transposed:
        result[:-1] += bands[1, :-1, None] * vectors[1:]
    else:
        result[1:] += bands[1, :-1, None] * vectors[:-1]
    return result
