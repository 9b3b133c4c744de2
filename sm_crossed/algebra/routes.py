"""Choose between elimination in stages and the iterative solver, by the time that each is expected to take."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..support import costs
from ..support.arrays import Indices, Mask
from ..support.limits import fits_in_memory
from .plan import Factor, Plan, largest_cluster, plan_elimination
from .stage import Panels, Slots, Stage

SOLVERS = ("auto", "exact", "iterative")
# In a typical fit: factorisations, and products of the remainder with a column.
STEPS = 5
PRODUCTS = 1500
# The rows for each level that show whether a large design is connected.
SAMPLED_ROWS = 4


def choose_plan(factors: Sequence[Factor], solver: str) -> Plan:
    """A plan for one of `SOLVERS`. An iterative plan for "exact" is to have a sparse Cholesky factor throughout."""
    iterative = iterative_plan(factors, solver)
    if any(factor.is_related for factor in factors):
        return iterative
    if not iterative.later_stages:  # One factor leaves nothing to iterate on.
        return replace(iterative, iterative=False)
    if solver == "iterative":
        return iterative
    most_seconds = max(costs.STAGED_SECONDS, 2 * iterative_seconds(factors))
    if solver == "auto" and _is_hopeless(factors, iterative, most_seconds):
        return iterative
    staged = replace(plan_elimination(factors), solver=solver)
    if solver == "auto" and staged_seconds(staged, factors) > most_seconds:
        return iterative
    later_numbers = costs.PANEL_COPIES * sum(staged.panel_sizes[1:])
    return staged if fits_in_memory(later_numbers) else iterative


def sparse_budget(plan: Plan, factors: Sequence[Factor]) -> float:
    """The seconds within which a sparse Cholesky factor would beat a staged plan, or 0 if none is worth planning."""
    if plan.iterative or len(plan.stages) == 1 or plan.stages[-1].size < costs.THREADED_BLOCK:
        return 0
    first = max(factors, key=lambda factor: factor.effects)
    # Only where levels have few rows do they link few others.
    if not first.is_plain or len(first.codes) > costs.EXPLICIT_PAIRS_PER_ENTRY * first.levels:
        return 0
    seconds = staged_seconds(plan, factors)
    return costs.SPARSE_SHARE_OF_TIME * seconds / STEPS if seconds > costs.SPARSE_FROM_SECONDS else 0


def iterative_plan(factors: Sequence[Factor], solver: str) -> Plan:
    """A stage for each factor, from the largest down. The first is eliminated if its levels do not interact."""
    order = sorted(range(len(factors)), key=lambda index: -factors[index].effects)
    stages = []
    places = {}
    start = 0
    for index in order:
        factor = factors[index]
        slots = Slots(slice(0, factor.width), 1, factor.columns, factor.width)
        stages.append(Stage(factor.levels, factor.width, (slots,)))
        places[index] = np.arange(start, start + factor.effects, factor.width)
        start += factor.effects
    in_order = tuple(places[index] for index in range(len(factors)))
    return Plan(tuple(stages), in_order, solver, iterative=True, eliminated=int(factors[order[0]].is_plain))


def _is_hopeless(factors: Sequence[Factor], iterative: Plan, most_seconds: float) -> bool:
    """Whether the first rows already connect too many effects for a dense block. Planning would read them all."""
    most_effects = (most_seconds / STEPS / costs.FLOP) ** (1 / 3)
    first, *others = sorted(factors, key=lambda factor: -factor.effects)
    rows = SAMPLED_ROWS * sum(factor.levels for factor in factors)
    large = [factor for factor in others if factor.effects > most_effects]
    return bool(iterative.eliminated) and any(largest_cluster(first, factor, rows) > most_effects for factor in large)


def staged_seconds(plan: Plan, factors: Sequence[Factor]) -> float:
    """The expected time of the work on the later stages, which the iterative solver would save."""
    flops = 0.0
    border = 0.0
    for stage in plan.stages[:0:-1]:
        size = float(stage.size)
        flops += stage.nodes * (size**3 + size * (size + border) * (costs.ELEMENT_OVERHEAD + 4 * border))
        border += size
    first = plan.stages[0]
    dense = costs.PLANNED_DENSE_PAIR * first.size * border**2
    if first.nodes * dense < costs.NEGLIGIBLE_BORDER:
        return STEPS * costs.FLOP * flops
    # Each level of the first factor has a dense border, or pairs up the later effects that it meets.
    largest = next(factor for factor in factors if factor.columns == first.slots[0].columns)
    entries = sum(factor.width * factor.codes.shape[1] for factor in factors if factor is not largest)
    met = np.minimum(np.bincount(largest.codes[:, 0]) * float(entries), border)
    sparse = costs.PLANNED_SPARSE_PAIR * first.size * met**2
    return STEPS * costs.FLOP * flops + float(np.minimum(dense, sparse).sum())


def iterative_seconds(factors: Sequence[Factor]) -> float:
    """The expected time of an iterative fit. Weakly connected designs take longer, but have smaller products."""
    widths = sorted((factor.width * factor.codes.shape[1] for factor in factors), reverse=True)
    entries = len(factors[0].codes) * (sum(widths) ** 2 - sum(width**2 for width in widths))
    later_effects = sum(factor.effects for factor in factors) - max(factor.effects for factor in factors)
    parameters = sum(factor.width * (factor.width + 1) / 2 for factor in factors)
    products = PRODUCTS * (1 + parameters / 10)
    return products * (costs.SPARSE_ENTRY * entries / 2 + costs.ITERATION_EFFECT * later_effects)


def crowded_nodes(stages: Sequence[Stage], count_met: Callable[[], Indices]) -> Mask | None:
    """The nodes that a sparse border would keep dense, or None if the whole of the first stage's is better dense.

    `count_met` gives the number of later effects that each node meets.
    """
    first = stages[0]
    later = Panels(stages[1:])
    # A later stage with several nodes has each one's product summed apart.
    summed_apart = sum(size * columns for nodes, size, columns in later.shapes if nodes > 1)
    as_dense = first.size * (costs.BORDER_FLOP * later.width**2 + costs.BORDER_ELEMENT * (later.width + summed_apart))
    if first.nodes * as_dense < costs.SPARSE_BORDER:
        return None
    met = count_met().astype(float)
    as_pairs = first.size * costs.BORDER_PAIR * met * (met + 1) / 2
    is_crowded = as_pairs > as_dense
    # The crowded nodes fill panels of their own, which they must repay.
    if (as_pairs - as_dense)[is_crowded].sum() < costs.BORDER_ELEMENT * later.offsets[-1]:
        is_crowded[:] = False
    as_sparse = np.where(is_crowded, as_dense, as_pairs) + first.size * costs.BORDER_ENTRY * met
    return is_crowded if costs.SPARSE_BORDER + as_sparse.sum() < first.nodes * as_dense else None
