"""The deviance as the optimiser takes it, and the search for its optimum."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...optimise.search import best_minimum
from ...optimise.space import Charts, SpaceObjective
from ...optimise.trust_region import Certificate, Local, Minimum, minimise
from ...support.types import Floats, Indices
from ..linear.optimum import Deviance
from .likelihood import Directions, MarginalLikelihood, MixedLikelihood, ResidualLikelihood
from .problem import ResidualProblem
from .tabled import TabledLikelihood, can_be_tabled

# A long step in the log of an SD, and in a serial correlation's parameter.
LONG_STEP = 0.7
# The share of a long step over which gradients are differenced. It leaves about eight digits.
DIFFERENCE = 1e-4
# Where R is nearly singular beside random terms, the gradient has few digits, and a longer step keeps two or three.
LONGEST_DIFFERENCE = 5e-3
# A search beside random terms that is unfinished after so many steps may be following a variance down to zero.
STEPS_BEFORE_FLOOR = 60
# As a share of σ².
LEAST_VARIANCE = 1e-6


def likelihood_at(problem: ResidualProblem, reml: bool, state: Floats) -> ResidualLikelihood:
    if problem.random:
        return MixedLikelihood(problem, reml, state)
    kind = TabledLikelihood if can_be_tabled(problem) else MarginalLikelihood
    return kind(problem, reml, state)


class Expansion:
    """The likelihood's derivatives in the parameters of the charts around its state."""

    def __init__(self, at: ResidualLikelihood) -> None:
        self.at = at
        space = at.problem.space
        self.charts = Charts(space, at.covariance[None])
        self.step_scale = np.append(self.charts.step_scale, np.full(space.unbounded, LONG_STEP))
        covariance = np.zeros((len(self.step_scale), space.width, space.width))
        covariance[: space.theta_count] = self.charts.directions[0]
        self.directions = Directions(covariance, np.eye(len(covariance), space.unbounded, -space.theta_count))

    @cached_property
    def average_information(self) -> Floats:
        return self.at.average_information(self.directions)

    @property
    def scaled_information(self) -> Floats:
        """The same, in units of `step_scale`."""
        return self.average_information * np.outer(self.step_scale, self.step_scale)

    def local(self, exact: bool) -> Local:
        at = self.at
        gradient = at.gradient
        hessian = self._exact_hessian if exact else self.average_information - at.shortfall(self.directions)
        value = np.array([at.deviance])
        rounding = np.array([at.rounding])
        return self.charts.local(
            value, gradient.covariance[None], gradient.rest[None], hessian[None], LONG_STEP, rounding
        )

    @cached_property
    def _exact_hessian(self) -> Floats:
        """Columns with no closed form are central differences of the exact gradient."""
        at = self.at
        known = at.known_hessian(self.directions)
        count = len(known)
        hessian = np.empty((len(self.step_scale),) * 2)
        hessian[:count, :count] = known
        share = np.clip(0.1 * at.gradient_rounding ** (1 / 3), DIFFERENCE, LONGEST_DIFFERENCE)
        for index in range(count, len(hessian)):
            step = np.zeros(len(hessian))
            step[index] = share * self.step_scale[index]
            hessian[:, index] = (self._slopes_after(step) - self._slopes_after(-step)) / (2 * step[index])
        hessian[count:, :count] = hessian[:count, count:].T
        return (hessian + hessian.T) / 2

    def _slopes_after(self, step: Floats) -> Floats:
        at = self.at
        moved = at.problem.space.move(at.state[None], step[None])[0]
        gradient = likelihood_at(at.problem, at.reml, moved).gradient
        return np.append(self.charts.slopes(gradient.covariance[None]), gradient.rest)


class ResidualDeviance(SpaceObjective):
    """An objective with one response. A batch of states is worked through in turn."""

    def __init__(self, problem: ResidualProblem, reml: bool) -> None:
        self.problem = problem
        self.reml = reml
        self.space = problem.space
        subjects = len(problem.rows.occasions.sizes)
        # About six digits of the worst determined variance.
        self.tolerance = 1e-11 * min([subjects, *(block.levels for block in self.space.blocks)])
        self._latest: Expansion | None = None

    def expansion(self, state: Floats) -> Expansion:
        if self._latest is None or not np.array_equal(state, self._latest.at.state):
            self._latest = None  # A factorisation may fill much of the memory: never hold two.
            self._latest = Expansion(likelihood_at(self.problem, self.reml, state.copy()))
        return self._latest

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        return Local.joined(self._local(state, exact) for state in states)

    def _local(self, state: Floats, exact: bool) -> Local:
        try:
            return self.expansion(state).local(exact)
        except np.linalg.LinAlgError:  # Some subject's covariance is singular.
            count = self.space.theta_count + self.space.unbounded
            ones = np.ones((1, count))
            return Local(np.array([np.inf]), 0 * ones, np.zeros((1, count, count)), ones, np.ones(1))


def find_optimum(
    objective: ResidualDeviance, start: Floats, on_step: Callable[[], object], most_steps: int
) -> tuple[ResidualLikelihood, Certificate]:
    """Newton's method, and then other starts. It gives the likelihood where the search ended."""
    if objective.problem.random and not (objective.problem.residual_blocks or objective.space.unbounded):
        return _beside_known(objective, start, on_step, most_steps)
    first_steps = min(most_steps, STEPS_BEFORE_FLOOR) if objective.problem.random else most_steps
    differenced = objective.space.theta_count - objective.problem.random_space.theta_count + objective.space.unbounded
    found = minimise(objective, start[None], on_step, first_steps, exact_cost=differenced)
    # A variance may first fall under the floor in the second stretch.
    for _ in range(2):
        if objective.problem.random and not found.certified[0] and found.steps < most_steps:
            objective, found = _finish(objective, found, on_step, most_steps - found.steps)
    at = objective.expansion(found.states[0]).at
    if found.certified[0] and not at.is_unbounded:
        other = best_minimum(objective, found, at.levels(), 1, on_step, first_steps)
        if objective.problem.random and not other.certified[0]:
            objective, other = _finish(objective, other, on_step, most_steps)
        if other is not found and other.certified[0]:
            there = objective.expansion(other.states[0]).at
            # In a small model, V can often be made singular somewhere. That is no rival to a true maximum.
            if not there.is_unbounded:
                found, at = other, there
    return at, found.certificate


def _beside_known(
    objective: ResidualDeviance, start: Floats, on_step: Callable[[], object], most_steps: int
) -> tuple[ResidualLikelihood, Certificate]:
    """R has no parameters, so the rows are whitened once. The linear engine then takes many starts side by side."""
    at = objective.expansion(start).at
    assert isinstance(at, MixedLikelihood)
    whitened = Deviance(at.plain.problem, at.plain.responses, at.reml, at.plain.scale)
    found = minimise(whitened, start[None], on_step, most_steps)
    levels = objective.expansion(found.states[0]).at.levels()
    found = best_minimum(whitened, found, levels, whitened.problem.batch_size, on_step, most_steps)
    return objective.expansion(found.states[0]).at, found.certificate


def _finish(
    objective: ResidualDeviance, found: Minimum, on_step: Callable[[], object], most_steps: int
) -> tuple[ResidualDeviance, Minimum]:
    """Go on with a search beside random terms, unless there is no maximum to find."""
    at = objective.expansion(found.states[0]).at
    if at.variances.min() < LEAST_VARIANCE:
        # The gradient in such a variance is lost in rounding. Hold it while the rest converge.
        objective = ResidualDeviance(replace(at.problem, least_log_sd=np.log(LEAST_VARIANCE) / 2), at.reml)
    elif at.is_unbounded:
        return objective, found
    return objective, minimise(objective, found.states, on_step, most_steps).after(found.steps)
