"""From the optimum of Laplace's deviance to that of quadrature's."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...algebra.pattern import Pattern
from ...optimise.trust_region import Minimum, minimise
from ...support.arrays import Floats
from ...support.errors import CrossedError
from ..laplace.objective import LaplaceDeviance
from ..laplace.tails import WithLongTailSteps
from .accuracy import better_points
from .clusters import MOST_EFFECTS, quadrature_applies
from .objective import QuadratureDeviance

ONLY = np.zeros(1, dtype=int)
# Beyond these, the outermost weights underflow, and the nodes alone fill the memory.
MOST_POINTS = 301
MOST_NODES = 200_000


class Refined(NamedTuple):
    objective: LaplaceDeviance
    points: int
    found: Minimum


def check_quadrature(pattern: Pattern, points: int) -> None:
    """Raise an error unless the model can be integrated with so many points."""
    if points == 1:
        return
    if not quadrature_applies(pattern):
        raise CrossedError(
            f"nagq={points} asks for quadrature, which needs one grouping factor, with at most {MOST_EFFECTS} effects "
            "and one independent level for each row. Use nagq=1, Laplace's approximation, or 'auto'."
        )
    most = min(MOST_POINTS, int(MOST_NODES ** (1 / pattern.width)))
    if points > most:
        raise CrossedError(f"nagq can be at most {most} for this model, not {points}. 'auto' chooses enough points.")


def refine(
    laplace: LaplaceDeviance,
    found: Minimum,
    nagq: int | str,
    to_data: Floats,
    on_step: Callable[[], object],
    most_steps: int,
) -> Refined:
    """The optimum with `nagq` points, or for "auto" with as many as make a difference. `found` is Laplace's.

    `to_data` takes the unbounded parameters to those that are reported.
    """
    best = Refined(laplace, 1, found)
    if not isinstance(nagq, str):
        return best if nagq == 1 else _go_on(best, int(nagq), on_step, most_steps)
    while quadrature_applies(laplace.problem.pattern):
        at = best.objective.at(best.found.states, ONLY).at
        local = best.objective.local(best.found.states, ONLY, exact=False)
        points = better_points(at, local, to_data, best.points)
        if points == best.points:
            break
        finer = _go_on(best, points, on_step, most_steps)
        if best.points > 1 and best.found.certified[0] and not finer.found.certified[0]:
            break  # A variance with no bound runs further with each rule. The fit is reported as unsettled.
        best = finer
    return best


def _go_on(last: Refined, points: int, on_step: Callable[[], object], most_steps: int) -> Refined:
    at = last.objective.at(last.found.states, ONLY).at
    objective = QuadratureDeviance(last.objective.problem, at.modes.linear, points=points)
    found = minimise(WithLongTailSteps(objective, 1), last.found.states, on_step, most_steps)
    return Refined(objective, points, replace(found, steps=last.found.steps + found.steps))
