"""The ways to integrate a generalised model's random effects out, and the search from Laplace's optimum to theirs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from ...algebra.pattern import Pattern
from ...optimise.trust_region import Minimum, minimise
from ...support.errors import CrossedError
from ...support.types import Floats
from .accuracy import (
    POINTS_PER_SD,
    WORTH_LEAVING,
    affordable_points,
    are_enough,
    laplace_shift,
    meets_invalid_means,
    runs_on,
)
from .clusters import MOST_EFFECTS, MOST_NESTED_EFFECTS, levels_of
from .laplace import Laplace
from .objective import LaplaceDeviance, WithLongTailSteps
from .problem import GeneralisedProblem
from .propagation import PropagationDeviance
from .quadrature import QuadratureDeviance
from .search import ONLY, restart

# Beyond these, the outermost weights underflow, and the nodes alone fill the memory.
MOST_POINTS = 301
MOST_NODES = 200_000
# A start need not be nearer than this to its least deviance.
NEAR_ENOUGH = 0.5
# From Laplace's optimum, a search by propagation that takes more steps than this is failing.
MOST_PROPAGATED = 60


class Integrator(ABC):
    """`nagq` is the value of that argument which asks for it. Its `str` describes it in a summary."""

    nagq: int | Literal["ep"]

    @abstractmethod
    def objective(self, problem: GeneralisedProblem, guess: Floats, responses: Floats | None = None) -> LaplaceDeviance:
        """The deviance as the optimiser sees it, with the arguments of `LaplaceDeviance`."""

    def obstacle(self, pattern: Pattern) -> str | None:
        """Why it does not apply to these random effects, or None if it does."""
        return None


@dataclass(frozen=True)
class LaplaceApproximation(Integrator):
    nagq: int = 1

    def __str__(self) -> str:
        return "Laplace's approximation"

    def objective(self, problem: GeneralisedProblem, guess: Floats, responses: Floats | None = None) -> LaplaceDeviance:
        return LaplaceDeviance(problem, guess, responses)


@dataclass(frozen=True)
class ExpectationPropagation(Integrator):
    nagq: Literal["ep"] = "ep"

    def __str__(self) -> str:
        return "expectation propagation"

    def objective(self, problem: GeneralisedProblem, guess: Floats, responses: Floats | None = None) -> LaplaceDeviance:
        return PropagationDeviance(problem, guess, responses)


@dataclass(frozen=True)
class Quadrature(Integrator):
    """Adaptive Gauss-Hermite quadrature, with `nagq` points in each dimension."""

    nagq: int

    def __str__(self) -> str:
        return f"adaptive quadrature, {self.nagq} points"

    def objective(self, problem: GeneralisedProblem, guess: Floats, responses: Floats | None = None) -> LaplaceDeviance:
        return QuadratureDeviance(problem, guess, responses, points=self.nagq)

    def obstacle(self, pattern: Pattern) -> str | None:
        if levels_of(pattern) is None:
            return (
                f"nagq={self.nagq} asks for quadrature, which needs one grouping factor with at most {MOST_EFFECTS} "
                f"effects, or nested factors with at most {MOST_NESTED_EFFECTS} in all, and one independent level for "
                "each row. Use nagq='ep', which takes any design, or 'auto'."
            )
        most = min(MOST_POINTS, int(MOST_NODES ** (1 / pattern.width)))
        if self.nagq > most:
            return f"nagq can be at most {most} for this model, not {self.nagq}. 'auto' chooses enough points."
        return None


LAPLACE = LaplaceApproximation()
PROPAGATION = ExpectationPropagation()


def integrator_for(nagq: object, problem: GeneralisedProblem) -> Integrator:
    """The one that a value of `nagq` other than "auto" asks for. It must apply to the problem."""
    pattern = problem.pattern
    if problem.is_coupled and nagq != 1:
        raise CrossedError(
            f"Effects in the dispersion or the zeros that share a row's density with the mean take Laplace's "
            f"approximation, and not nagq={nagq!r}. Use nagq=1 or 'auto'."
        )
    if isinstance(nagq, str) and nagq == "ep":
        return PROPAGATION if pattern.terms else LAPLACE
    if isinstance(nagq, bool) or not isinstance(nagq, int | np.integer) or nagq < 1:
        raise CrossedError(
            f"nagq must be 'auto', 1 for Laplace's approximation, a number of points, or 'ep' for expectation "
            f"propagation, not {nagq!r}."
        )
    integrator = LAPLACE if nagq == 1 or not pattern.terms else Quadrature(int(nagq))
    if obstacle := integrator.obstacle(pattern):
        raise CrossedError(obstacle)
    return integrator


def common_integrator(optima: Sequence[tuple[Integrator, Laplace]]) -> Integrator:
    """One for all of some models, from the integrator that each has used and its modes at that optimum."""
    optima = [(integrator, at) for integrator, at in optima if at.problem.pattern.terms]  # The others need none.
    used = {integrator for integrator, _ in optima}
    if len(used) <= 1:
        return next(iter(used), LAPLACE)
    if any(integrator == LAPLACE and (at.problem.is_coupled or meets_invalid_means(at)) for integrator, at in optima):
        return LAPLACE
    if PROPAGATION in used:
        return PROPAGATION
    points = max(int(integrator.nagq) for integrator in used)
    for integrator, at in optima:  # Points that are cheap for one effect can be too many for three.
        points = min(points, max([int(integrator.nagq), *affordable_points(at.problem.pattern)]))
    return PROPAGATION if points == 1 else Quadrature(points)


class Integrated(NamedTuple):
    """The minimum that was `found` of an integrator's objective. `cold_start` (1 × state) is the regression's."""

    integrator: Integrator
    objective: LaplaceDeviance
    found: Minimum
    cold_start: Floats

    @property
    def at(self) -> Laplace:
        return self.objective.at(self.found.states, ONLY).at

    @property
    def runs_on(self) -> bool:
        """Whether a better integration than Laplace's has followed a variance that has no bound."""
        return self.integrator != LAPLACE and runs_on(self.at)

    @property
    def is_astray(self) -> bool:
        """Whether Laplace's approximation, under long tails, has broken down or has been drawn to normal errors."""
        problem = self.objective.problem
        if self.integrator != LAPLACE or not problem.family.has_long_tails:
            return False
        states = self.found.states
        return not self.found.certified[0] or (restart(problem, states, self.cold_start, clearance=0) != states).any()

    def continued(
        self, integrator: Integrator, on_step: Callable[[], object], most_steps: int, tolerance: float = 0
    ) -> "Integrated":
        """Another integrator's minimum, searched for from this one, until no more than `tolerance` is left to gain."""
        if integrator == self.integrator:
            return self
        problem = self.objective.problem
        start = self.found.states
        guess = self.at.modes.linear
        # From so far out, or from where a mode has lost its curvature, the search would not come back.
        if runs_on(self.at) or self.is_astray:
            start = self.cold_start
            guess = problem.fixed_part(problem.space.rest(start))
        objective = integrator.objective(problem, guess)
        objective.tolerance = max(objective.tolerance, tolerance)
        found = minimise(WithLongTailSteps(objective, 1), start, on_step, most_steps)
        return Integrated(integrator, objective, found.after(self.found.steps), self.cold_start)


def accurate_enough(
    laplace: Integrated, to_data: Floats, on_step: Callable[[], object], most_steps: int
) -> tuple[Integrated, bool]:
    """For nagq="auto": go on to better integrators while they make a difference. Also, whether the last was enough.

    `to_data` takes the unbounded parameters to those that are reported.
    """
    pattern = laplace.objective.problem.pattern
    if laplace.at.problem.is_coupled or meets_invalid_means(laplace.at):
        return laplace, False
    local = laplace.objective.local(laplace.found.states, ONLY, exact=False)
    # Laplace's search can end on a false optimum, or on none, where a mode has lost its curvature.
    has_failed = not laplace.found.certified[0] and laplace.found.steps < most_steps
    if laplace_shift(laplace.at, local, to_data) <= WORTH_LEAVING and not (has_failed or laplace.is_astray):
        return laplace, True
    choices = affordable_points(pattern)
    if not choices:
        best = laplace.continued(PROPAGATION, on_step, min(most_steps, MOST_PROPAGATED))
        return (best if best.found.certified[0] or best.runs_on else laplace), False
    best = laplace
    if len(pattern.plan.slots) > 1:  # Propagation's steps cost less, and end near the optimum.
        near = laplace.continued(PROPAGATION, on_step, min(most_steps, MOST_PROPAGATED), NEAR_ENOUGH)
        best = near if near.found.gain[0] <= NEAR_ENOUGH and np.isfinite(near.found.value[0]) else laplace
        least = POINTS_PER_SD * np.sqrt(abs(best.at.leverages).max()) / best.objective.problem.bend
        choices = [points for points in choices if points >= least] or choices[-1:]
    best = best.continued(Quadrature(choices[0]), on_step, most_steps)
    for used, points in pairwise(choices):
        if meets_invalid_means(best.at):
            break
        local = best.objective.local(best.found.states, ONLY, exact=False)
        if not best.runs_on and are_enough(best.at, local, to_data, used):
            return best, True
        finer = best.continued(Quadrature(points), on_step, most_steps)
        if best.found.certified[0] and not (finer.found.certified[0] or finer.runs_on):
            break
        best = finer
    return best, False
