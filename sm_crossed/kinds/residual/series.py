"""Residuals with one parameter of correlation, at a cost that is linear in the number of rows.

In a `SeriesCorrelation`, they are a Markov chain in each subject. With φ a row's correlation with the one before it,
(eᵢ − φ eᵢ₋₁)/√(1 − φ²) is white, so L⁻¹ has two diagonals. In a `ClusterCorrelation`, all pairs in a subject have one
correlation. A row is then predicted by a multiple of the sum of those before it, so running sums whiten it.
"""

from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from ...covariance.residual import Serial
from ...support import Floats, Indices, record, require_memory
from .correlation import NO_MATRICES, Correlation, Occasions, Root, Values

# A start is chosen on no more pairs of neighbours than this.
ROWS_FOR_START = 5000
# A start is no nearer to a bound of ρ than this share of the way from zero.
CLEAR_OF_BOUND = 0.9


@record
class SeriesCorrelation(Correlation):
    """Each of a number of `groups` has its own parameter of the one `serial` correlation."""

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
    def pair_kinds(self) -> list[Floats]:
        """A row's own entry depends on the distances to both its neighbours, and a pair's on that between them."""
        distances = self.occasions.distances
        between = np.tile(distances[self.later], 2)
        following = np.append(np.roll(distances, -1), -np.ones(len(between)))
        return [self.occasions.groups[self.pairs[0]], np.append(distances, between), following]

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

    def __init__(self, layout: SeriesCorrelation, unbounded: Floats) -> None:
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


@record
class ClusterCorrelation(SeriesCorrelation):
    """Times only tell a subject's rows apart."""

    @cached_property
    def places(self) -> Indices:
        """For the rows in `order`, how many of the subject's come before."""
        occasions = self.occasions
        return np.arange(len(occasions)) - occasions.starts.repeat(occasions.sizes)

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
    def pair_kinds(self) -> list[Floats]:
        left, right = self.pairs
        return [self.occasions.groups[left], self.occasions.sizes[self.occasions.subjects[left]], left == right]

    @property
    def linked(self) -> Indices:
        return np.where(self._rows_on_grid >= 0, self._rows_on_grid, self.occasions.first_rows[:, None])

    def totals(self, vectors: Floats) -> Floats:
        """Each subject's sum (subjects × columns)."""
        return np.add.reduceat(vectors.take(self.occasions.order, axis=0), self.occasions.starts)

    def root(self, values: Values) -> Root:
        return _ClusterRoot(self, values.unbounded)

    def start(self, residuals: Floats, least: float) -> Values:
        sums, squares = self.totals(np.column_stack([residuals, residuals**2])).T
        groups = self.occasions.groups[self.occasions.first_rows]
        most = np.bincount(groups, (self.occasions.sizes - 1) * squares) + 1e-100
        correlations = np.bincount(groups, sums**2 - squares) / most
        inside = correlations.clip(CLEAR_OF_BOUND * self.serial.lowest, CLEAR_OF_BOUND)
        return Values(NO_MATRICES, self.serial.unbounded(inside))

    def informative(self, new: Occasions) -> Indices:
        return self._rows_on_grid[new.subjects]

    def regression(self, values: Values, rows: Indices, covariances: Floats) -> Floats:
        return covariances / (1 + covariances[:, 1:].sum(axis=1, keepdims=True))


class _ClusterRoot(Root):
    """`_within` and `_between` (subjects,) are C's eigenvalues: for a subject's contrasts, and for its mean."""

    def __init__(self, layout: ClusterCorrelation, unbounded: Floats) -> None:
        self._layout = layout
        occasions = layout.occasions
        self._groups = occasions.groups[occasions.first_rows]
        self._counts = occasions.counts[occasions.first_rows]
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
