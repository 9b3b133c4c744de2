"""Find the best optimum of the deviance."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...optimise.search import best_minimum
from ...optimise.trust_region import minimise
from ...support.arrays import Floats
from ...support.record import record
from .information import has_vanishing_variance
from .likelihood import ResidualLikelihood
from .objective import ResidualDeviance


@record
class Optimum:
    """The likelihood where the search ended, and the optimiser's record."""

    likelihood: ResidualLikelihood
    converged: bool
    gain: float
    steps: int


def find_optimum(objective: ResidualDeviance, start: Floats, on_step: Callable[[], object], most_steps: int) -> Optimum:
    best = minimise(objective, start[None], on_step, most_steps)
    at = objective.expansion(best.states[0]).at
    if best.certified[0]:
        best = best_minimum(objective, best, at.levels(), 1, on_step, most_steps)
    elif objective.problem.random and best.steps < most_steps and has_vanishing_variance(at):
        # Beside random terms, the gradient in such a variance is lost in rounding. Hold it while the rest converge.
        least_log_sd = 1 - np.log(at.inverse_sds.max())
        objective = ResidualDeviance(replace(objective.problem, least_log_sd=least_log_sd), objective.reml)
        held = minimise(objective, best.states, on_step, most_steps - best.steps)
        best = replace(held, steps=best.steps + held.steps)
    at = objective.expansion(best.states[0]).at
    return Optimum(at, bool(best.certified[0]), float(best.gain[0]), best.steps)
