"""The ways to integrate a generalised model's random effects out, and the search from Laplace's optimum to theirs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...algebra.pattern import Pattern
from ...optimise.trust_region import Minimum, minimise
from ...support.errors import CrossedError
from ...support.types import Floats
from .clusters import MOST_EFFECTS, quadrature_applies
from .laplace import Laplace
from .objective import LaplaceDeviance, WithLongTailSteps
from .problem import GeneralisedProblem
from .quadrature import QuadratureDeviance, better_points, runs_on
from .search import ONLY

# Beyond these, the outermost weights underflow, and the nodes alone fill the memory.
MOST_POINTS = 301
MOST_NODES = 200_000


class Integrator(ABC):
    """`nagq` is the value of that argument which asks for it. Its `str` describes it in a summary."""

    nagq: int

    @abstractmethod
    def objective(self, problem: GeneralisedProblem, guess: Floats, responses: Floats | None = None) -> LaplaceDeviance:
        """The deviance as the optimiser sees it, with the arguments of `LaplaceDeviance`."""

    @abstractmethod
    def obstacle(self, pattern: Pattern) -> str | None:
        """Why it does not apply to these random effects, or None if it does."""


@dataclass(frozen=True)
class LaplaceApproximation(Integrator):
    nagq: int = 1

    def __str__(self) -> str:
        return "Laplace's approximation"

    def objective(self, problem: GeneralisedProblem, guess: Floats, responses: Floats | None = None) -> LaplaceDeviance:
        return LaplaceDeviance(problem, guess, responses)

    def obstacle(self, pattern: Pattern) -> None:
        return None


@dataclass(frozen=True)
class Quadrature(Integrator):
    """Adaptive Gauss-Hermite quadrature, with `nagq` points in each dimension."""

    nagq: int

    def __str__(self) -> str:
        return f"adaptive quadrature, {self.nagq} points"

    def objective(self, problem: GeneralisedProblem, guess: Floats, responses: Floats | None = None) -> LaplaceDeviance:
        return QuadratureDeviance(problem, guess, responses, points=self.nagq)

    def obstacle(self, pattern: Pattern) -> str | None:
        if not quadrature_applies(pattern):
            return (
                f"nagq={self.nagq} asks for quadrature, which needs one grouping factor, with at most {MOST_EFFECTS} "
                "effects and one independent level for each row. Use nagq=1, Laplace's approximation, or 'auto'."
            )
        most = min(MOST_POINTS, int(MOST_NODES ** (1 / pattern.width)))
        if self.nagq > most:
            return f"nagq can be at most {most} for this model, not {self.nagq}. 'auto' chooses enough points."
        return None


LAPLACE = LaplaceApproximation()


def integrator_for(nagq: object, pattern: Pattern) -> Integrator:
    """The one that a value of `nagq` other than "auto" asks for. It must apply to the pattern."""
    if isinstance(nagq, bool) or not isinstance(nagq, int | np.integer) or nagq < 1:
        raise CrossedError(f"nagq must be 'auto', 1 for Laplace's approximation, or a number of points, not {nagq!r}.")
    integrator = LAPLACE if nagq == 1 or not pattern.terms else Quadrature(int(nagq))
    if obstacle := integrator.obstacle(pattern):
        raise CrossedError(obstacle)
    return integrator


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
        """Whether quadrature has followed a variance that has no bound."""
        return self.integrator != LAPLACE and runs_on(self.at)

    def continued(self, integrator: Integrator, on_step: Callable[[], object], most_steps: int) -> "Integrated":
        """Another integrator's minimum, searched for from this one."""
        if integrator == self.integrator:
            return self
        problem = self.objective.problem
        start = self.found.states
        guess = self.at.modes.linear
        if runs_on(self.at):  # From so far out, the search would not come back to a finite optimum.
            start = self.cold_start
            guess = problem.fixed_part(problem.space.rest(start))
        objective = integrator.objective(problem, guess)
        found = minimise(WithLongTailSteps(objective, 1), start, on_step, most_steps)
        return Integrated(integrator, objective, found.after(self.found.steps), self.cold_start)


def accurate_enough(best: Integrated, to_data: Floats, on_step: Callable[[], object], most_steps: int) -> Integrated:
    """For nagq="auto": go on to better integrators while they make a difference.

    `to_data` takes the unbounded parameters to those that are reported.
    """
    while quadrature_applies(best.objective.problem.pattern):
        local = best.objective.local(best.found.states, ONLY, exact=False)
        points = better_points(best.at, local, to_data, best.integrator.nagq)
        if points == best.integrator.nagq:
            break
        finer = best.continued(Quadrature(points), on_step, most_steps)
        if best.integrator != LAPLACE and best.found.certified[0] and not (finer.found.certified[0] or finer.runs_on):
            break  # The fit is reported as unsettled.
        best = finer
    return best
