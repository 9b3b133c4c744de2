"""Residuals with one covariance matrix over the visits, of which each subject has a part.

Rows are laid on a grid of subjects × visits, with zeros for the visits that were missed. Subjects with one pattern
of visits share one factorisation.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ...covariance import Structure
from ...support import Floats, Indices, Mask, costs, record
from .correlation import Correlation, Occasions, Root, Values
from .likelihood import Directions, MarginalLikelihood, MixedLikelihood, ResidualLikelihood
from .problem import ResidualProblem


@record
class VisitMatrices(Correlation):
    """Each of a number of `groups` has its own matrix of the one `structure`."""

    structure: Structure
    groups: int

    @property
    def structures(self) -> tuple[Structure, ...]:
        return tuple(self.structure for _ in range(self.groups))

    @cached_property
    def cells(self) -> Indices:
        """Each row's place on the flattened grid."""
        return self.occasions.subjects * self.structure.size + self.occasions.visits

    def on_grid(self, vectors: Floats) -> Floats:
        """Rows × columns, as subjects × visits × columns."""
        grid = np.zeros((len(self.occasions.sizes) * self.structure.size, vectors.shape[1]), dtype=vectors.dtype)
        grid[self.cells] = vectors
        return grid.reshape(len(self.occasions.sizes), self.structure.size, vectors.shape[1])

    def off_grid(self, grid: Floats) -> Floats:
        return grid.reshape(len(grid) * self.structure.size, grid.shape[-1]).take(self.cells, axis=0)

    @cached_property
    def rows_on_grid(self) -> Indices:
        """The row of each subject and visit, or -1."""
        return self.on_grid(np.arange(len(self.occasions))[:, None] + 1)[..., 0] - 1

    @cached_property
    def seen(self) -> Mask:
        return self.rows_on_grid >= 0

    @cached_property
    def members(self) -> list[Indices]:
        """The subjects of each group."""
        groups = self.occasions.groups[self.occasions.first_rows]
        return [np.flatnonzero(groups == group) for group in range(self.groups)]

    @cached_property
    def patterns(self) -> "_Patterns":
        return _Patterns(self)

    @cached_property
    def seen_together(self) -> Mask:
        """Subjects × visits × visits. Its true entries are the `pairs`."""
        return self.seen[:, :, None] & self.seen[:, None]

    @cached_property
    def pairs(self) -> tuple[Indices, Indices]:
        subjects, left, right = np.nonzero(self.seen_together)
        return self.rows_on_grid[subjects, left], self.rows_on_grid[subjects, right]

    @property
    def linked(self) -> Indices:
        return np.where(self.seen, self.rows_on_grid, self.occasions.first_rows[:, None])

    def pair_counts(self) -> Floats:
        """How many subjects have each pair of visits (groups × visits × visits)."""
        seen = 1.0 * self.seen
        return np.array([seen[members].T @ seen[members] for members in self.members])

    def group_sums(self, values: Floats) -> Floats:
        """From an array for each pattern to one for each group."""
        return np.array([values[self.patterns.groups == group].sum(axis=0) for group in range(self.groups)])

    def root(self, values: Values) -> Root:
        return VisitRoot(self, values.matrices)

    def start(self, residuals: Floats, least: float) -> Values:
        grid = self.on_grid(residuals[:, None])[..., 0]
        sums = np.array([grid[members].T @ grid[members] for members in self.members])
        moments = sums / np.maximum(self.pair_counts(), 1)
        variances = moments.diagonal(0, 1, 2)
        # A visit whose rows have fixed effects of their own has residuals of zero.
        sds = np.sqrt(np.where(variances > 1e-12, variances, 1))
        products = sds[:, :, None] * sds[:, None]
        # Pairs of visits have different subjects, so their correlations need not make a correlation matrix.
        eigenvalues, axes = np.linalg.eigh(moments / products)
        matrices = (axes * np.maximum(eigenvalues, least)[:, None] @ axes.mT) * products
        return Values(self.structure.inside(matrices, least * sds.min() ** 2 / 2), np.empty(0))

    def between(self, values: Values, left: Occasions, right: Occasions) -> Floats:
        return values.matrices[left.groups, left.visits, right.visits]

    def informative(self, new: Occasions) -> Indices:
        return self.rows_on_grid[new.subjects]


class _Patterns:
    """Sets of subjects with the same group and visits. In `order`, each pattern's subjects begin at its `starts`."""

    def __init__(self, layout: VisitMatrices) -> None:
        occasions = layout.occasions
        first, self.of_subject = occasions.patterns(occasions.groups * layout.structure.size + occasions.visits)
        self.groups = occasions.groups[occasions.first_rows[first]]
        self.seen_together = layout.seen[first, :, None] & layout.seen[first, None]  # patterns × visits × visits
        self.counts = np.bincount(self.of_subject, occasions.counts[occasions.first_rows])
        self.order = np.argsort(self.of_subject, kind="stable")
        self.starts = np.searchsorted(self.of_subject[self.order], np.arange(len(first)))

    def sums(self, values: Floats) -> Floats:
        """From an array for each subject to one for each pattern."""
        return np.add.reduceat(values.take(self.order, axis=0), self.starts)


class VisitRoot(Root):
    """Each pattern's matrices are visits × visits, with zeros in the rows and columns of the visits that it lacks."""

    def __init__(self, layout: VisitMatrices, matrices: Floats) -> None:
        self.layout = layout
        patterns = layout.patterns
        covariances = np.where(patterns.seen_together, matrices[patterns.groups], layout.structure.identity)
        self._roots = np.linalg.cholesky(covariances)
        inverse_roots = np.linalg.inv(self._roots) * patterns.seen_together
        self.precisions = inverse_roots.mT @ inverse_roots
        self._whiteners = self.by_subject(inverse_roots)
        self.log_determinant = 2 * patterns.counts @ np.log(self._roots.diagonal(0, 1, 2)).sum(axis=1)
        self.inflation = (self.precisions.diagonal(0, 1, 2) * covariances.diagonal(0, 1, 2)).max()

    def by_subject(self, matrices: Floats) -> Floats:
        return matrices if len(matrices) == 1 else matrices.take(self.layout.patterns.of_subject, axis=0)

    def solve(self, vectors: Floats, transposed: bool = False) -> Floats:
        whiteners = self._whiteners.mT if transposed else self._whiteners
        return self.layout.off_grid(whiteners @ self.layout.on_grid(vectors))

    def times(self, vectors: Floats, transposed: bool = False) -> Floats:
        roots = self.by_subject(self._roots)
        return self.layout.off_grid((roots.mT if transposed else roots) @ self.layout.on_grid(vectors))

    def precision(self) -> Floats:
        return self.precisions[self.layout.patterns.of_subject][self.layout.seen_together]

    def gradient(self, vectors: Floats, extra: Floats | None) -> tuple[Values, Floats]:
        layout = self.layout
        patterns = layout.patterns
        grid = layout.on_grid(vectors)
        moments = grid @ grid.mT  # subjects × visits × visits
        if extra is not None:
            moments[layout.seen_together] += extra
            moments = (moments + moments.mT) / 2
        diagonal = np.vecdot(self.by_subject(self.precisions), moments)
        observed = self.precisions @ patterns.sums(moments) @ self.precisions
        by_group = layout.group_sums(patterns.counts[:, None, None] * self.precisions - observed)
        return Values(by_group, np.empty(0)), diagonal.ravel()[layout.cells]

    def changes(self, vectors: Floats, directions: Values) -> Floats:
        layout = self.layout
        count = len(directions.matrices)
        size = layout.structure.size
        scores = self._whiteners.mT @ layout.on_grid(vectors)
        moved = np.empty((len(scores), size * count, vectors.shape[1]))
        for group, members in enumerate(layout.members):
            stacked = directions.matrices[:, group].swapaxes(0, 1).reshape(size * count, size)
            moved[members] = stacked @ scores[members]
        whitened = layout.off_grid(self._whiteners @ moved.reshape(len(scores), size, -1))
        return whitened.reshape(len(vectors), count, vectors.shape[1])


def likelihood_at(problem: ResidualProblem, reml: bool, state: Floats) -> ResidualLikelihood:
    """In the tabled form wherever that applies, and repays its tables."""
    if problem.random:
        return MixedLikelihood(problem, reml, state)
    if problem.correlation.structures and not problem.rows.dispersion.size:
        size = problem.correlation.structures[0].size
        if size <= costs.MOST_TABLED_VISITS and size * problem.rows.columns.shape[1] <= costs.MOST_TABLED_NUMBERS:
            return TabledLikelihood(problem, reml, state)
    return MarginalLikelihood(problem, reml, state)


class TabledLikelihood(MarginalLikelihood):
    """The usual model of a trial: one matrix over a few visits, with no random terms and no dispersion formula.

    V is then linear in the matrix, so every second derivative is a sum over the patterns of visits of products of
    small matrices. A table over all pairs of the matrix's entries gives those along all directions at once.
    Below, Q is a pattern's precision, Eₛ the matrix's change along a direction, and U a subject's Q[X, y − Xβ].
    """

    root: VisitRoot

    @cached_property
    def _scores(self) -> Floats:
        """U (subjects × visits × (p + 1))."""
        return self.root.by_subject(self.root.precisions) @ self.root.layout.on_grid(self.residuals)

    @cached_property
    def _observed(self) -> Floats:
        """Each pattern's sum of Q(y − Xβ) times its transpose, over σ²."""
        last = self._scores[..., -1:]
        return self.root.layout.patterns.sums(last * last.mT) / self.problem.unit

    @cached_property
    def _fitted(self) -> Floats | float:
        """Each pattern's sum of Q X Φ X′Q, which is what REML takes from its precisions."""
        if not self.reml:
            return 0.0
        fixed = self._scores[..., :-1]
        return self.root.layout.patterns.sums(fixed @ self.fixed_covariance @ fixed.mT)

    @property
    def _expected(self) -> Floats:
        return self.root.layout.patterns.counts[:, None, None] * self.root.precisions - self._fitted

    def _by_group(self, directions: Directions) -> Iterator[tuple[int, Floats]]:
        """Each group, with its flattened Eₛ (directions × visits²)."""
        matrices = self.problem.values(*directions).matrices
        for group in range(self.root.layout.groups):
            yield group, matrices[:, group].reshape(len(matrices), self.root.layout.structure.size**2)

    def _paired(self, table: Floats) -> Floats:
        """From a table over ((a, b), (c, d)) to one over ((a, c), (b, d))."""
        size = self.root.layout.structure.size
        return table.reshape(size, size, size, size).swapaxes(1, 2).reshape(size**2, size**2)

    def _traces(self, others: Floats, directions: Directions) -> Floats:
        """Σ tr(Q Eₛ A Eₜ) over the patterns, with A from `others` (patterns × visits × visits)."""
        precisions = self.root.precisions.reshape(len(others), -1)
        others = others.reshape(precisions.shape)
        total = np.zeros((len(directions.rest),) * 2)
        for group, changes in self._by_group(directions):
            own = self.root.layout.patterns.groups == group
            total += changes @ self._paired(precisions[own].T @ others[own]) @ changes.T
        return total

    def _products(self, columns: slice, directions: Directions) -> Floats:
        """Σ U′EₛU over the subjects, between some `columns` and those of X (directions × columns × p)."""
        size = self.root.layout.structure.size
        count = self._scores[..., columns].shape[-1]
        width = len(self.fixed_covariance)
        total = np.zeros((len(directions.rest), count * width))
        for group, changes in self._by_group(directions):
            scores = self._scores[self.root.layout.members[group]]
            table = scores[..., columns].reshape(len(scores), -1).T @ scores[..., :-1].reshape(len(scores), -1)
            total += changes @ table.reshape(size, count, size, width).swapaxes(1, 2).reshape(size**2, count * width)
        return total.reshape(len(total), count, width)

    @cached_property
    def gradient(self) -> Directions:
        by_group = self.root.layout.group_sums(self._expected - self._observed)
        return Directions(*self.problem.joined(np.empty((0, 0)), self.values._replace(matrices=by_group), np.empty(0)))

    def average_information(self, directions: Directions) -> Floats:
        with_fixed = self._products(slice(-1, None), directions)[:, 0]
        explained = with_fixed @ self.fixed_covariance @ with_fixed.T / self.problem.unit
        return self._traces(self._observed, directions) - explained

    def shortfall(self, directions: Directions) -> Floats:
        """Exact under ML but for the part that β explains, and nearly so under REML."""
        return self._traces(self._expected - self._observed, directions)

    def known_hessian(self, directions: Directions) -> Floats:
        traces = self._traces(self._expected - self._fitted, directions)  # tr(P Vₛ P Vₜ)
        if self.reml:
            relative = self.fixed_covariance @ self._products(slice(-1), directions)
            traces += relative.reshape(len(traces), -1) @ relative.mT.reshape(len(traces), -1).T
        return 2 * self.average_information(directions) - traces

    def fixed_products(self, directions: Directions) -> tuple[Floats, Floats]:
        patterns = self.root.layout.patterns
        precisions = self.root.precisions.reshape(len(patterns.groups), -1)
        between = np.empty(precisions.shape)  # Each pattern's Σ Eₛ Q Eₛ.
        for group, changes in self._by_group(directions):
            own = patterns.groups == group
            between[own] = precisions[own] @ self._paired(changes.T @ changes)
        fixed = self._scores[..., :-1]
        moved = self.root.by_subject(between.reshape(self.root.precisions.shape)) @ fixed
        return self._products(slice(-1), directions), np.tensordot(fixed, moved, ((0, 1), (0, 1)))
