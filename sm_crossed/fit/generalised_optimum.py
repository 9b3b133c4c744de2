"""Find a generalised model's optimum, and gather what is known there."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ..objectives.laplace.deviance import Laplace
from ..objectives.laplace.information import Information, information_at
from ..objectives.laplace.objective import LaplaceDeviance
from ..objectives.laplace.problem import Problem
from ..objectives.laplace.tails import WithLongTailSteps
from ..optimise.trust_region import MOST_STEPS, Minimum, minimise
from ..support.arrays import Floats
from ..support.errors import CrossedError
from ..support.progress import progress
from ..support.record import record
from .generalised_problem import Prepared
from .solve import threads_for

ONLY = np.zeros(1, dtype=int)
# With so many operations in a step a fit may take seconds, and with so many each step does.
NOTICEABLE = 1e9
SLOW = 5e10


class Options(NamedTuple):
    nagq: int | str = "auto"
    most_steps: int = MOST_STEPS
    solver: str = "auto"


@record
class Optimum:
    """`state` (1 × state) has each negligible variance set to zero. `at` has the modes there."""

    state: Floats
    deviance: float
    points: int
    at: Laplace
    information: Information
    converged: bool
    gain: float
    steps: int


@contextmanager
def quietly(problem: Problem) -> Iterator[None]:
    """On the right number of threads, and silent about trial points where the arithmetic fails."""
    with threads_for(problem.pattern.plan), np.errstate(all="ignore"):
        yield


def objective_for(problem: Problem, points: int, guess: Floats, responses: Floats | None = None) -> LaplaceDeviance:
    if points > 1:
        raise CrossedError("nagq must be 1.")
    return LaplaceDeviance(problem, guess, responses)


def find_optimum(prepared: Prepared, options: Options, start: Floats | None = None) -> Optimum:
    problem = prepared.problem
    work = problem.maps.work + 1e3 * problem.pattern.rows
    with quietly(problem), progress("Fitting", "steps", None, work > NOTICEABLE, work > SLOW) as advance:
        objective = objective_for(problem, 1 if options.nagq == "auto" else options.nagq, prepared.first_guess)
        found = minimise(
            WithLongTailSteps(objective, 1), prepared.start if start is None else start, advance, options.most_steps
        )
        return _optimum(objective, 1, found)


def optimum_at_state(
    prepared: Prepared, state: Floats, points: int, converged: bool, gain: float, steps: int
) -> Optimum:
    """At an optimum that is already known."""
    with quietly(prepared.problem):
        objective = objective_for(prepared.problem, points, prepared.first_guess)
        return _optimum(objective, points, Minimum(state, np.empty(1), np.array([gain]), np.array([converged]), steps))


def _optimum(objective: LaplaceDeviance, points: int, found: Minimum) -> Optimum:
    hessian = objective.at(found.states, ONLY)
    at = hessian.at
    local = objective.local(found.states, ONLY, exact=hessian.is_worth_correcting)
    return Optimum(
        state=objective.space.snap(found.states),
        deviance=float(local.value[0]),
        points=points,
        at=at,
        information=information_at(at, local),
        converged=bool(found.certified[0]),
        gain=float(found.gain[0]),
        steps=found.steps,
    )
