"""Laplace's deviance and its gradient. docs/method-generalised.md has the algebra and the symbols."""

from functools import cached_property

import numpy as np

from ...families import Outcomes
from ...optimise.space import Charts
from ...support.types import Floats
from .modes import find_modes
from .problem import Problem

EPSILON = np.finfo(float).eps


class Laplace:
    """The deviance at a batch of states of `problem.space`, for the responses in `rows`.

    Every attribute has a leading batch axis. `value` is infinite where no modes were found.
    """

    def __init__(self, problem: Problem, rows: Outcomes, states: Floats, guess: Floats, is_rough: bool = False) -> None:
        self.problem = problem
        self.rows = rows
        self.states = states
        self.charts = Charts(problem.space, problem.space.covariance(states))
        self.modes = find_modes(problem, rows, self.charts, problem.space.rest(states), guess, is_rough)
        self.factorisation = self.modes.factorisation
        self.derivatives = self.modes.derivatives
        self.weights = -self.derivatives[2]  # batch × rows
        self.leverages = problem.maps.leverages(self.factorisation)  # batch × rows
        self.linear = self.modes.linear + self.modes.remainder
        # The slope of the log determinant in each row's η.
        self.determinant_slopes = -self.leverages * self.derivatives[3]

    def barrier(self, times: int) -> Floats:
        """Each row's barrier against the edge of valid means, or its first or second derivative in η."""
        problem = self.problem
        distances = problem.edge_distances(self.linear)
        if times:
            return problem.barrier / (-distances) ** times
        return -problem.barrier * np.log(abs(distances) / problem.bend)

    @cached_property
    def value(self) -> Floats:
        modes = self.modes
        slopes = self.determinant_slopes - 2 * self.derivatives[1] + self.weights * modes.remainder
        value = (
            -2 * (self.derivatives[0].sum(axis=1) + self.problem.constant)
            + np.vecdot(modes.scores[..., 0], modes.effects[..., 0])
            + self.factorisation.log_determinant
            + np.vecdot(slopes, modes.remainder)
        )
        if self.problem.barrier:
            value += self.barrier(0).sum(axis=1)
        is_sound = modes.found & np.isfinite(value) & self.problem.is_valid(self.linear).all(axis=1)
        return np.where(is_sound, value, np.inf)

    @cached_property
    def rounding(self) -> Floats:
        """How far the value may be off: from rounding, and from the modes' last step being allowed for, not taken."""
        derivatives = self.derivatives
        bend = self.problem.bend
        bending = abs(derivatives[3]) + bend * abs(derivatives[4])
        # Where counts are large, a log density is a small difference of terms that are as large as they are.
        sizes = np.vecdot(bending * bend**2 + abs(derivatives[1]), abs(self.linear) + bend)
        remainder = abs(self.modes.remainder)
        neglected = np.vecdot(bending * remainder**2, abs(self.leverages) / bend + remainder)
        sizes += abs(derivatives[0]).sum(axis=1)
        return 16 * EPSILON * sizes + neglected

    @cached_property
    def adjoint(self) -> tuple[Floats, Floats]:
        """c (batch × effects × 1) and δ (batch × rows), which carry the log determinant's slopes through the modes."""
        problem = self.problem
        slopes = self.determinant_slopes + self.barrier(1) if problem.barrier else self.determinant_slopes
        sums = problem.effect_sums(slopes[..., None])
        scores, effects = problem.solve(self.factorisation, self.charts, sums)
        return scores, problem.random_part(effects)[..., 0]

    def row_terms(self, times: int, *others: int) -> Floats:
        """A derivative of each row's −2ℓ + hw + δs, so many `times` in η and once in each of some other predictors.

        With h and δ held fixed, these are all that the deviance's derivatives need of the rows.
        """
        derivatives = self.derivatives
        density, score, curvature = (derivatives[times + more, *others] for more in range(3))
        terms = self.adjoint[1] * score - self.leverages * curvature - 2 * density
        return terms + self.barrier(times) if self.problem.barrier and not others else terms

    @cached_property
    def level_precisions(self) -> list[Floats]:
        return self.factorisation.level_precisions()

    @cached_property
    def covariance_gradient(self) -> Floats:
        """G, the gradient in Σ."""
        pattern = self.problem.pattern
        scores = self.modes.scores
        lefts = pattern.by_level(pattern.by_stage(self.adjoint[0] - scores))
        rights = pattern.by_level(pattern.related(pattern.by_stage(scores)))
        levels = zip(self.level_precisions, lefts, rights, strict=True)
        return pattern.level_sums([precision + left * right.mT for precision, left, right in levels])

    @cached_property
    def own_columns(self) -> list[Floats]:
        return self.problem.own_columns(self.rows)

    @cached_property
    def rest_gradient(self) -> Floats:
        """The gradient in β, and then in the family's own parameters."""
        remainder = self.modes.remainder
        in_fixed = (self.row_terms(1) + 2 * self.weights * remainder) @ self.problem.fixed
        in_own = np.zeros((len(in_fixed), self.problem.own_count))
        for index, columns in enumerate(self.own_columns):
            slopes = self.row_terms(0, index) - 2 * self.derivatives[1, index] * remainder
            in_own += (slopes[:, None] @ columns)[:, 0]
        return np.concatenate([in_fixed, in_own], axis=1)
