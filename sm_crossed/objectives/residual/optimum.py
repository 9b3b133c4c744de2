"""Find the best optimum of the deviance."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...optimise.search import best_minimum
from ...optimise.trust_region import Minimum, minimise
from ...support.types import Floats, record
from .information import is_unbounded
from .likelihood import ResidualLikelihood
from .objective import ResidualDeviance

# A search beside random terms that is unfinished after so many steps may be following a variance down to zero.
STEPS_BEFORE_FLOOR = 60
# As a share of σ².
LEAST_VARIANCE = 1e-6


@record
class Optimum:
    """The likelihood where the search ended, and the optimiser's record."""

    likelihood: ResidualLikelihood
    converged: bool
    gain: float
    steps: int


def find_optimum(objective: ResidualDeviance, start: Floats, on_step: Callable[[], object], most_steps: int) -> Optimum:
    first_steps = min(most_steps, STEPS_BEFORE_FLOOR) if objective.problem.random else most_steps
    found = minimise(objective, start[None], on_step, first_steps)
    # A variance may first fall under the floor in the second stretch.
    for _ in range(2):
        if objective.problem.random and not found.certified[0] and found.steps < most_steps:
            objective, found = _finish(objective, found, on_step, most_steps - found.steps)
    at = objective.expansion(found.states[0]).at
    if found.certified[0] and not is_unbounded(at):
        other = best_minimum(objective, found, at.levels(), 1, on_step, first_steps)
        if objective.problem.random and not other.certified[0]:
            objective, other = _finish(objective, other, on_step, most_steps)
        if other is not found and other.certified[0]:
            there = objective.expansion(other.states[0]).at
            # In a small model, V can often be made singular somewhere. That is no rival to a true maximum.
            if not is_unbounded(there):
                found, at = other, there
    return Optimum(at, bool(found.certified[0]), float(found.gain[0]), found.steps)


def _finish(
    objective: ResidualDeviance, found: Minimum, on_step: Callable[[], object], most_steps: int
) -> tuple[ResidualDeviance, Minimum]:
    """Go on with a search beside random terms, unless there is no maximum to find."""
    at = objective.expansion(found.states[0]).at
    if at.variances.min() < LEAST_VARIANCE:
        # The gradient in such a variance is lost in rounding. Hold it while the rest converge.
        objective = ResidualDeviance(replace(at.problem, least_log_sd=np.log(LEAST_VARIANCE) / 2), at.reml)
    elif is_unbounded(at):
        return objective, found
    later = minimise(objective, found.states, on_step, most_steps)
    return objective, replace(later, steps=found.steps + later.steps)
