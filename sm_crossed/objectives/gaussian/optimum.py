"""Find the best optimum of the deviance: leap towards it, take Newton steps, and look for a better one."""

from collections.abc import Callable

import numpy as np

from ...optimise.levels import Levels
from ...optimise.search import best_minimum
from ...optimise.trust_region import MOST_ROUNDING, MOST_STEPS, Local, minimise
from ...support.types import Floats, Indices, Mask, record
from .likelihood import Likelihood
from .problem import LinearProblem, Responses
from .starts import is_worth_another_leap, leap, rough_start

MOST_LEAPS = 20


@record
class Optima:
    """The likelihood at each response's optimum, and the optimiser's record."""

    likelihood: Likelihood
    converged: Mask
    gain: Floats
    steps: int


class Deviance:
    """The deviance with β and σ² profiled out, as an objective. Each member is one of the `responses`."""

    def __init__(self, problem: LinearProblem, responses: Responses, reml: bool) -> None:
        self.problem = problem
        self.responses = responses
        self.reml = reml
        self.space = problem.space
        self.tolerance = problem.pattern.tolerance
        self._latest: dict[bytes, Likelihood] = {}

    def likelihood(self, states: Floats, members: Indices) -> Likelihood:
        key = states.tobytes() + members.tobytes()
        if key not in self._latest:
            self._latest.clear()  # A factorisation may fill much of the memory: never hold two.
            covariance = self.space.covariance(states).copy()
            self._latest[key] = Likelihood(self.problem, self.responses.take(members), self.reml, covariance)
        return self._latest[key]

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        at = self.likelihood(states, members)
        return Local(at.deviance, *at.derivatives(exact), at.charts.step_scale, at.rounding)

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats:
        return self.space.move(states, steps)


def find_optima(
    problem: LinearProblem,
    responses: Responses,
    reml: bool,
    start: Floats | None = None,
    on_step: Callable[[], object] = lambda: None,
    most_steps: int = MOST_STEPS,
) -> Optima:
    """Minimise the deviance of each response. `start` is a Σ near the optima, if one is known."""
    objective = Deviance(problem, responses, reml)
    space = objective.space
    members = np.arange(len(responses.values))
    if start is None:
        start = rough_start(problem, responses)
    states = space.states(np.broadcast_to(start, (len(members), space.width, space.width)))
    with np.errstate(all="ignore"):
        states = _approach(objective, states, members, on_step)
        found = minimise(objective, states, on_step, most_steps)
        levels = _levels(objective.likelihood(found.states, members))
        best = best_minimum(objective, found, levels, problem.batch_size, on_step, most_steps)
    snapped = space.covariance(space.snap(best.states, problem.pattern.is_rough))
    return Optima(objective.likelihood(best.states, members).nudged_to(snapped), best.certified, best.gain, best.steps)


def _levels(at: Likelihood) -> Levels:
    problem = at.problem
    scores = problem.pattern.joined([part[..., -1:] for part in at.scores])[..., 0]
    return Levels(
        problem.pattern,
        problem.cross,
        scores,
        problem.fixed_with_effects,
        at.residual_sum,
        at.residual_df,
        at.covariance_gradient,
    )


def _approach(objective: Deviance, states: Floats, members: Indices, on_step: Callable[[], object]) -> Floats:
    """Leap once, and again for as long as the last leap came a long way, or left a variance far too small."""
    gain = 0.0
    for count in range(MOST_LEAPS):
        at = objective.likelihood(states, members)
        is_first = count == 0
        if not is_first and not (is_worth_another_leap(at, gain) and at.rounding.max() <= MOST_ROUNDING):
            break
        deviance = at.deviance
        landing = leap(at)
        del at  # Frees its factorisation before the next is made.
        on_step()
        gain = (deviance - objective.likelihood(landing, members).deviance).mean()
        # The first landing is kept even if it is worse, as the start's factorisation is gone by now.
        if not gain > (-np.inf if is_first else 0):
            break
        states = landing
    return states
