"""A linear model as cross-products, so that a step of the optimiser touches no rows."""

from functools import cached_property

import numpy as np

from ...algebra.cross_products import CrossProducts, cross_products
from ...algebra.pattern import Pattern
from ...optimise.space import Space
from ...support import costs
from ...support.basis import Basis
from ...support.types import Floats, Indices, record


@record
class Responses:
    """A batch of weighted responses less their least-squares fits, and the cross-products Z′[X y] and [X y]′[X y]."""

    values: Floats
    fitted_part: Floats
    with_effects: list[Floats]
    gram: Floats

    def take(self, members: Indices) -> "Responses":
        if len(self.values) == 1 or np.array_equal(members, np.arange(len(self.values))):
            return self
        with_effects = [part[members] for part in self.with_effects]
        return Responses(self.values[members], self.fitted_part[members], with_effects, self.gram[members])


@record
class LinearProblem:
    """`basis` is X, orthonormal under the weights, which have mean 1. The caller's β is `basis.transform` @ β."""

    pattern: Pattern
    cross: CrossProducts
    basis: Basis
    root_weights: Floats | None

    @property
    def rows(self) -> int:
        return self.pattern.rows

    @cached_property
    def space(self) -> Space:
        return Space.of(self.pattern.terms)

    @property
    def fixed(self) -> Floats:
        """√W X (rows × columns)."""
        return self.basis.columns

    @property
    def fixed_transform(self) -> Floats:
        return self.basis.transform

    @cached_property
    def fixed_with_effects(self) -> Floats:
        """Z′WX (effects × columns)."""
        return self.effect_sums(self.fixed.T).T

    @cached_property
    def fixed_gram(self) -> Floats:
        return self.fixed.T @ self.fixed

    @cached_property
    def squared_sizes(self) -> Floats:
        """For each column of Σ, the sum over its levels of their squared diagonal cross-products."""
        total = np.zeros(self.pattern.width)
        for stage, panel in zip(self.pattern.plan.stages, self.cross.panels, strict=True):
            squares = panel[0].diagonal(0, -2, -1) ** 2  # nodes × size
            total += np.bincount(stage.columns, squares.sum(0), self.pattern.width)
        return total

    @cached_property
    def batch_size(self) -> int:
        """How many fits to run side by side: enough to share Python's overhead, and few enough to stay in the cache."""
        if self.pattern.plan.iterative:
            return 1
        vectors = self.pattern.effects * (self.fixed.shape[1] + self.pattern.parameter_count)
        numbers = sum(self.pattern.plan.panel_sizes) + vectors + self.rows
        return int(min(max(costs.NUMBERS_PER_BATCH // numbers, 1), costs.LARGEST_BATCH))

    @cached_property
    def weights_log_determinant(self) -> float:
        return 0.0 if self.root_weights is None else -2 * np.log(self.root_weights).sum()

    @cached_property
    def fixed_log_determinant(self) -> float:
        return -2 * np.log(abs(self.fixed_transform.diagonal())).sum()

    def inside(self, covariance: Floats) -> Floats:
        """A batch of Σ near these that is clear of the boundary."""
        return self.space.covariance(self.space.inside(self.space.states(covariance)))

    def effect_sums(self, values: Floats) -> Floats:
        """Z′√W times a batch of weighted rows (batch × rows), as batch × effects."""
        return (self.pattern.transposed @ self.weighted(values).T).T

    def random_part(self, covariance: Floats, normal: Floats) -> Floats:
        """Responses with mean zero and covariance V, each from a row of standard `normal` numbers."""
        count = self.pattern.effects
        effects = self.pattern.draw_effects(covariance, normal[:, :count])
        return (self.pattern.random @ effects.T).T + self.unweighted(normal[:, count:])

    def weighted(self, values: Floats) -> Floats:
        return values if self.root_weights is None else values * self.root_weights

    def unweighted(self, values: Floats) -> Floats:
        """Values for the rows, in the response's own units."""
        return values if self.root_weights is None else values / self.root_weights

    def responses(self, values: Floats) -> Responses:
        """Prepare a batch of responses (batch × rows), from which any offset has been subtracted."""
        values = self.weighted(values)
        fitted_part = values @ self.fixed
        values = values - fitted_part @ self.fixed.T
        batch, width = fitted_part.shape
        with_effects = np.empty((batch, self.pattern.effects, width + 1))
        with_effects[..., :-1] = self.fixed_with_effects
        with_effects[..., -1] = self.effect_sums(values)
        gram = np.empty((batch, width + 1, width + 1))
        gram[:, :-1, :-1] = self.fixed_gram
        gram[:, -1, -1] = np.vecdot(values, values)
        gram[:, -1, :-1] = gram[:, :-1, -1] = values @ self.fixed
        return Responses(values, fitted_part, self.pattern.by_stage(with_effects), gram)


def build_problem(pattern: Pattern, basis: Basis, root_weights: Floats | None) -> LinearProblem:
    """`basis` is that of X under `root_weights`, the square roots of weights that have mean 1."""
    weights = None if root_weights is None else root_weights**2
    return LinearProblem(pattern, cross_products(pattern, weights), basis, root_weights)
