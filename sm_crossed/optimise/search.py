"""Look for better optima than those that have been found: when there is reason to, and from where."""

from collections.abc import Callable, Iterator

import numpy as np

from ..covariance import spectrum
from ..support.arrays import Floats, Indices, Mask
from .levels import Levels, effective_counts
from .space import Block, Charts, Space, SpaceObjective
from .trust_region import CERTIFIED_GAIN, MOST_STEPS, Local, Minimum, minimise

# With fewer levels than this beyond its size, a block may have several modes.
FEW_LEVELS = 10
# A model that can run so many starts side by side is small: they cost it little more than one.
MOST_STARTS = 32
# The least eigenvalue of a factor's scaled Z′Z, for columns that count as orthogonal.
ORTHOGONAL = 0.5
# The deviance is convex wherever Σ is under twice the levels' own covariance (Zwiernik, Uhler and
# Richards 2017). A level with less misfit than at that edge leaves no room for a better mode.
MOST_MISFIT = 0.5 - np.log(0.5) - 1
# A start keeps this share of each variance's sampling noise.
CLEARANCE = 1e-4
# Other starts are followed only until it is clear which is best.
ROUGH_TOLERANCE = 1e-5
ROUGH_STEPS = 60


def best_minimum(
    objective: SpaceObjective,
    found: Minimum,
    levels: Levels | None,
    capacity: int,
    on_step: Callable[[], object] = lambda: None,
    most_steps: int = MOST_STEPS,
) -> Minimum:
    """Each member's minimum, or a lower one if other starts lead to it.

    `levels` describes the random terms at the minima, if there are any. `capacity` is how many states
    are worth evaluating side by side. The objective is given `members` that repeat.
    """
    starts, owners = other_starts(objective.space, found.states, levels, capacity)
    values = found.value - CERTIFIED_GAIN
    states = found.states.copy()
    is_improved = np.zeros(len(values), dtype=bool)
    for first in range(0, len(starts), capacity):
        batch = slice(first, first + capacity)
        rough = _Members(objective, owners[batch], max(objective.tolerance, ROUGH_TOLERANCE))
        ends = minimise(rough, starts[batch], on_step, min(most_steps, ROUGH_STEPS))
        for owner, value, state in zip(owners[batch], ends.value, ends.states, strict=True):
            if value < values[owner]:
                values[owner] = value
                states[owner] = state
                is_improved[owner] = True
    if not is_improved.any():
        return found
    members = np.flatnonzero(is_improved)
    better = minimise(_Members(objective, members, objective.tolerance), states[members], on_step, most_steps)
    return found.with_members(members, better)


class _Members:
    """An objective for a batch that is made of some `members` of another's."""

    def __init__(self, objective: SpaceObjective, members: Indices, tolerance: float) -> None:
        self.objective = objective
        self.members = members
        self.tolerance = tolerance

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        return self.objective.local(states, self.members[members], exact)

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats:
        return self.objective.move(states, steps, self.members[members])


def other_starts(space: Space, optima: Floats, levels: Levels | None, capacity: int) -> tuple[Floats, Indices]:
    """Starts for each of the `optima` that there is reason to doubt, and the member that each belongs to."""
    covariance = space.covariance(optima)
    is_small = capacity >= MOST_STARTS
    doubted = np.zeros((len(optima), len(space.blocks)), dtype=bool)
    for index, block in enumerate(space.blocks):
        doubted[:, index] = _hides_correlations(block, block.of(covariance))
    independence = np.ones(len(space.blocks))
    starts = [optima[:0]]
    owners = [np.arange(0)]
    if levels is not None:
        for factor, own in _restricted_factors(space, levels):
            independence[own] = levels.independence(factor)
            doubted[:, own] |= _is_confined(space, levels, factor, own)[:, None]
        charts = Charts(space, covariance)
        for members, columns, variances in levels.other_variances(charts):
            if len(members):
                starts.append(_with_variances(charts, optima, members, columns, variances))
                owners.append(members)
                doubted[members] |= is_small
        if len(optima) == 1:
            doubted[:, : len(levels.pattern.terms)] |= _has_few_unequal_levels(levels, is_small)
    members = np.flatnonzero(doubted.any(axis=1))
    if len(members):
        count = min(4 + 4 * space.width, MOST_STARTS, max(capacity, 2))
        starts.append(_scattered_in(space, optima[members], doubted[members], independence, count))
        owners.append(members.repeat(count))
    return np.concatenate(starts), np.concatenate(owners)


def _with_variances(charts: Charts, optima: Floats, members: Indices, columns: Indices, variances: Floats) -> Floats:
    """Starts that each differ from a member's optimum in the variance along one principal axis."""
    space = charts.space
    axes = charts.axes[members, :, columns]  # starts × width
    changes = variances - charts.sds[members, columns] ** 2
    covariance = charts.covariance[members] + changes[:, None, None] * axes[:, :, None] * axes[:, None]
    return space.inside(space.states(covariance, space.rest(optima[members])), CLEARANCE)


def _has_few_unequal_levels(levels: Levels, is_small: bool) -> Mask:
    """For each term. With few levels, or a few dominant ones, chance alone can make a second mode."""
    pattern = levels.pattern
    counts = effective_counts(pattern, levels.grams)
    evenness = counts / pattern.levels
    is_few = np.array([counts[term.columns].min() < FEW_LEVELS + term.structure.size for term in pattern.terms])
    if is_small:
        return np.full(len(is_few), is_few.any() and evenness.min() < 1 - 1e-9)
    # Each start costs a fit here, so it takes more to warrant them.
    return is_few & [evenness[term.columns].min() < 0.5 for term in pattern.terms]


def _hides_correlations(block: Block, covariance: Floats) -> Mask | bool:
    """Whether each Σ is on a boundary at which a shared correlation could change unseen."""
    return block.structure.shares_correlations and spectrum(covariance)[1][:, -1] ** 2 < 1e-6 * block.noise


def _restricted_factors(space: Space, levels: Levels) -> Iterator[tuple[int, list[int]]]:
    """The factors whose covariance cannot be just any matrix, each with the positions of its blocks."""
    for factor, (_, slots) in enumerate(levels.pattern.plan.slots):
        columns = range(slots.columns.start, slots.columns.stop)
        own = [position for position, block in enumerate(space.blocks) if block.columns.start in columns]
        if len(own) > 1 or not space.blocks[own[0]].structure.is_saturated:
            yield factor, own


def _is_confined(space: Space, levels: Levels, factor: int, own: list[int]) -> Mask:
    """Whether a factor's structure fits each member badly enough to offer more than one compromise.

    Uncorrelated effects of orthogonal columns cannot stand in for each other, and so offer only one.
    """
    shares_correlations = any(space.blocks[position].structure.shares_correlations for position in own)
    if not shares_correlations and levels.independence(factor) > ORTHOGONAL:
        return np.zeros(len(levels.scores), dtype=bool)
    return levels.misfit(factor) > MOST_MISFIT


def _scattered_in(space: Space, optima: Floats, doubted: Mask, independence: Floats, count: int) -> Floats:
    """`count` starts for each of the `optima`, which differ from it in its `doubted` blocks."""
    scattered = space.covariance(scattered_starts(space, optima[:1], count))
    covariance = np.repeat(space.covariance(optima)[:, None], count, axis=1)  # optima × count × width × width
    for index, block in enumerate(space.blocks):
        # Nearly collinear columns need large variances that nearly cancel.
        stretch = independence[index] ** -(np.arange(count) % 3 / 2)
        block.of(covariance)[doubted[:, index]] = stretch[:, None, None] * block.of(scattered)
    return space.states(np.concatenate(covariance), space.rest(optima).repeat(count, axis=0))


def scattered_starts(space: Space, optimum: Floats, count: int) -> Floats:
    """One Σ near zero, one large, and the rest of random sizes and directions: always the same ones.

    The unbounded parameters are those of `optimum` (1 × state).
    """
    random = np.random.default_rng(0)
    sds = 10 ** random.uniform(-1.7, 1, (count, space.width, 1))
    sds[0] = 1e-3
    sds[1] = 3
    roots = random.normal(size=(count, space.width, space.width)) * sds / max(space.width, 1) ** 0.5
    rest = np.repeat(space.rest(optimum), count, axis=0)
    return space.inside(space.states(roots @ roots.mT, rest), CLEARANCE)


def may_have_branches(space: Space, counts: Floats | None = None) -> bool:
    """Whether a profile is worth searching from several starts. Away from the optimum, modes arise more easily.

    `counts` has the effective number of levels for each column of Σ, if that is known.
    """
    for block in space.blocks:
        structure = block.structure
        levels = block.levels if counts is None else counts[block.columns].min()
        if structure.shares_correlations and not structure.homogeneous:
            return True
        if space.width > 1 and levels < FEW_LEVELS + structure.size:
            return True
    return False
