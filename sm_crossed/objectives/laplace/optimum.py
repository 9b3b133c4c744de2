"""Search for the least deviance: from a start that has modes, past second modes, and along an edge of valid means."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...optimise.levels import Levels
from ...optimise.search import MOST_STARTS, best_minimum
from ...optimise.trust_region import CERTIFIED_GAIN, Minimum, minimise
from ...support.types import Floats
from .deviance import Laplace
from .objective import LaplaceDeviance
from .problem import Problem
from .starts import corner_starts, is_near_zero, valid_rest
from .tails import WithLongTailSteps

ONLY = np.zeros(1, dtype=int)
MOST_SHRINKINGS = 8
STEPS_BEFORE_EDGE = 20
STEPS_FROM_CORNER = 60
# A multiple of a variance's sampling noise.
CLEAR_OF_ZERO = 0.3
# An η this near the edge, as a share of `Problem.bend`, is on it.
NEAR_EDGE = 1e-3
# The last leaves the deviance within about so much of its least, for each row on the edge.
BARRIERS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)


def least_deviance(
    problem: Problem, start: Floats, cold_start: Floats, on_step: Callable[[], object], most_steps: int
) -> tuple[LaplaceDeviance, Minimum]:
    """The minimum, and its objective, whose problem has a barrier if the minimum lies on an edge.

    `cold_start` is the start that the regression gave, and may be `start` itself.
    """
    objective = LaplaceDeviance(problem, problem.fixed_part(problem.space.rest(cold_start)))
    has_edge = np.isfinite(problem.family.eta_bounds).any() and most_steps > STEPS_BEFORE_EDGE
    found = _descend(objective, start, on_step, STEPS_BEFORE_EDGE if has_edge else most_steps)
    if has_edge and not found.certified[0]:
        return _along_edge(problem, on_step, most_steps, found.steps)
    if found.steps >= most_steps or not np.isfinite(found.value[0]):
        return objective, found
    if problem.pattern.plan.iterative:
        return _refine(objective, found, on_step, most_steps)
    levels = _levels(objective.at(found.states, ONLY).at)
    # Each start costs work on every row, so clear variances get only the search that a large linear model does.
    is_clear = found.certified[0] and not is_near_zero(problem.space, found.states, CLEAR_OF_ZERO)
    capacity = min(problem.batch_size, MOST_STARTS - 1) if is_clear else problem.batch_size
    found = _better(problem, found, best_minimum(objective, found, levels, capacity, on_step, most_steps))
    corners = corner_starts(problem, found, cold_start)
    if corners:
        others = _descend(objective, np.concatenate(corners), on_step, min(most_steps, STEPS_FROM_CORNER))
        for member in range(len(corners)):
            own = slice(member, member + 1)
            ends = others.states[own], others.value[own], others.gain[own], others.certified[own]
            found = _better(problem, found, Minimum(*ends, found.steps + others.steps))
    return objective, found


def _better(problem: Problem, found: Minimum, other: Minimum) -> Minimum:
    """Where weights can be negative, the effects' mode can lose its curvature, and Laplace's deviance then falls
    without end although the likelihood does not rise. So there a true minimum beats any lower point."""
    if found.certified[0] != other.certified[0] and not problem.family.is_log_concave:
        return found if found.certified[0] else other
    return other if other.value[0] < found.value[0] - CERTIFIED_GAIN else found


def is_clear_of_edge(at: Laplace) -> bool:
    return bool(abs(at.problem.edge_distances(at.linear)).min() > NEAR_EDGE * at.problem.bend)


def _descend(objective: LaplaceDeviance, start: Floats, on_step: Callable[[], object], most_steps: int) -> Minimum:
    """Large variances can leave the effects with no valid mode, and small enough ones cannot."""
    members = np.arange(len(start))
    for _ in range(MOST_SHRINKINGS):
        has_modes = np.isfinite(objective.at(start, members, is_rough=True).at.value)
        if has_modes.all():
            break
        start = np.where(has_modes[:, None], start, objective.space.by_block(start, lambda _, block: block / 10))
    return minimise(WithLongTailSteps(objective, len(start)), start, on_step, most_steps)


def _refine(
    objective: LaplaceDeviance, found: Minimum, on_step: Callable[[], object], most_steps: int
) -> tuple[LaplaceDeviance, Minimum]:
    while finer := objective.at(found.states, ONLY).refined():
        objective = LaplaceDeviance(finer, objective.at(found.states, ONLY).at.modes.linear)
        closer = minimise(objective, found.states, on_step, max(most_steps - found.steps, 0))
        found = replace(closer, steps=found.steps + closer.steps)
    return objective, found


def _along_edge(
    problem: Problem, on_step: Callable[[], object], most_steps: int, steps: int
) -> tuple[LaplaceDeviance, Minimum]:
    """Newton's steps stop where they first meet the edge. Under a barrier that is slowly lowered, they follow it."""
    space = problem.space
    rest = valid_rest(problem)
    states = space.inside(space.states(np.zeros((1, space.width, space.width)), rest), 0.1)
    guess = problem.fixed_part(rest)
    path: list[Floats] = []
    for barrier in BARRIERS:
        objective = LaplaceDeviance(replace(problem, barrier=barrier), guess)
        if len(path) > 1:
            # The optimum is nearly linear in the barrier, whereas Newton's first step would cross the edge.
            foreseen = space.inside(path[-1] + (path[-1] - path[-2]) / 10, 0)
            states = foreseen if np.isfinite(objective.at(foreseen, ONLY).at.value[0]) else states
        found = _descend(objective, states, on_step, most_steps)
        states = found.states
        path.append(states)
        guess = objective.at(states, ONLY).at.modes.linear
        steps += found.steps
    return objective, replace(found, steps=steps)


def _levels(at: Laplace) -> Levels:
    """Those of the linear model that has these modes' weights."""
    problem = at.problem
    weights = abs(at.weights)
    weighted = weights[..., None] * problem.fixed
    values, axes = np.linalg.eigh(problem.fixed.T @ weighted[0])
    fixed = problem.effect_sums(weighted)[0] @ (axes / np.sqrt(abs(values) + 1e-10 * values.max(initial=0)))
    return Levels(
        problem.pattern,
        problem.maps.cross_products(weights),
        at.modes.scores[..., 0],
        fixed,
        gradient=at.covariance_gradient,
    )
