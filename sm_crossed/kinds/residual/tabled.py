"""The usual model of a trial: one matrix over a few visits, with no random terms and no dispersion formula.

V is then linear in the matrix, so every second derivative is a sum over the patterns of visits of products of
small matrices. A table over all pairs of the matrix's entries gives those along all directions at once.
Below, Q is a pattern's precision, Eₛ the matrix's change along a direction, and U a subject's Q[X, y − Xβ].
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ...support import costs
from ...support.types import Floats
from .likelihood import Directions, MarginalLikelihood
from .problem import ResidualProblem
from .visits import VisitMatrices, VisitRoot


def can_be_tabled(problem: ResidualProblem) -> bool:
    if problem.random or problem.rows.dispersion.size or not problem.correlation.structures:
        return False
    size = problem.correlation.structures[0].size
    return size <= costs.MOST_TABLED_VISITS and size * problem.rows.columns.shape[1] <= costs.MOST_TABLED_NUMBERS


class TabledLikelihood(MarginalLikelihood):
    root: VisitRoot

    @property
    def _layout(self) -> VisitMatrices:
        return self.root.layout

    @cached_property
    def _scores(self) -> Floats:
        """U (subjects × visits × (p + 1))."""
        return self.root.by_subject(self.root.precisions) @ self._layout.on_grid(self.residuals)

    @cached_property
    def _observed(self) -> Floats:
        """Each pattern's sum of Q(y − Xβ) times its transpose, over σ²."""
        last = self._scores[..., -1:]
        return self._layout.patterns.sums(last * last.mT) / self.problem.unit

    @cached_property
    def _fitted(self) -> Floats | float:
        """Each pattern's sum of Q X Φ X′Q, which is what REML takes from its precisions."""
        if not self.reml:
            return 0.0
        fixed = self._scores[..., :-1]
        return self._layout.patterns.sums(fixed @ self.fixed_covariance @ fixed.mT)

    @property
    def _expected(self) -> Floats:
        return self._layout.patterns.counts[:, None, None] * self.root.precisions - self._fitted

    def _by_group(self, directions: Directions) -> Iterator[tuple[int, Floats]]:
        """Each group, with its flattened Eₛ (directions × visits²)."""
        matrices = self.problem.values(*directions).matrices
        for group in range(self._layout.groups):
            yield group, matrices[:, group].reshape(len(matrices), self._layout.structure.size**2)

    def _paired(self, table: Floats) -> Floats:
        """From a table over ((a, b), (c, d)) to one over ((a, c), (b, d))."""
        size = self._layout.structure.size
        return table.reshape(size, size, size, size).swapaxes(1, 2).reshape(size**2, size**2)

    def _traces(self, others: Floats, directions: Directions) -> Floats:
        """Σ tr(Q Eₛ A Eₜ) over the patterns, with A from `others` (patterns × visits × visits)."""
        precisions = self.root.precisions.reshape(len(others), -1)
        others = others.reshape(precisions.shape)
        total = np.zeros((len(directions.rest),) * 2)
        for group, changes in self._by_group(directions):
            own = self._layout.patterns.groups == group
            total += changes @ self._paired(precisions[own].T @ others[own]) @ changes.T
        return total

    def _products(self, columns: slice, directions: Directions) -> Floats:
        """Σ U′EₛU over the subjects, between some `columns` and those of X (directions × columns × p)."""
        size = self._layout.structure.size
        count = self._scores[..., columns].shape[-1]
        width = len(self.fixed_covariance)
        total = np.zeros((len(directions.rest), count * width))
        for group, changes in self._by_group(directions):
            scores = self._scores[self._layout.members[group]]
            table = scores[..., columns].reshape(len(scores), -1).T @ scores[..., :-1].reshape(len(scores), -1)
            total += changes @ table.reshape(size, count, size, width).swapaxes(1, 2).reshape(size**2, count * width)
        return total.reshape(len(total), count, width)

    @cached_property
    def gradient(self) -> Directions:
        by_group = self._layout.group_sums(self._expected - self._observed)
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
        patterns = self._layout.patterns
        precisions = self.root.precisions.reshape(len(patterns.groups), -1)
        between = np.empty(precisions.shape)  # Each pattern's Σ Eₛ Q Eₛ.
        for group, changes in self._by_group(directions):
            own = patterns.groups == group
            between[own] = precisions[own] @ self._paired(changes.T @ changes)
        fixed = self._scores[..., :-1]
        moved = self.root.by_subject(between.reshape(self.root.precisions.shape)) @ fixed
        return self._products(slice(-1), directions), np.tensordot(fixed, moved, ((0, 1), (0, 1)))
