"""Choose how a model is solved: the solver, the stages, any sparse Cholesky factor, and the border's form.

Each choice compares the times that the counts predict, at the prices in `costs`. None reads a clock.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ..design import enclosing
from ..support import Floats, Indices, Mask, costs, fits_in_memory, limited_threads, record
from ..support.blocks import with_equal_rows
from .cholesky.fronts import affordable_fronts, chain_fronts
from .pattern import Effort, Pattern, RandomEffects, build_pattern, factors_of
from .plan import Factor, Panels, Plan, Slots, Stage
from .sparse_products import split_gram

SOLVERS = ("auto", "exact", "iterative")


def routed_pattern(
    effects: Sequence[RandomEffects],
    solver: str,
    root_weights: Floats | None,
    linked: Indices | None,
    check: Callable[[Plan], None],
) -> Pattern:
    """Z, laid out for one of `SOLVERS`. `check` may refuse a plan before any memory is spent on it.

    The residuals of each set of `linked` rows (sets × members) are correlated, and then the solver must be "exact".
    An iterative plan for that solver has a sparse Cholesky factor, unless none is within reach.
    """

    def build(plan: Plan) -> Pattern:
        check(plan)
        with limited_threads(plan.is_worth_threads):
            return build_pattern(plan, effects, root_weights)

    factors, _ = factors_of(effects)
    plan = choose_plan(factors, solver) if linked is None else _linked_plan(factors, linked)
    if plan.iterative:
        budget = costs.LONGEST_EXACT_SECONDS if solver == "exact" else _crossed_budget(plan, factors)
        return _with_cholesky(build(plan), linked, budget) if budget else build(plan)
    budget = _crossed_budget(plan, factors) if linked is None else _chain_budget(plan, factors)
    if budget:
        rival = _iterative_plan(factors, solver)
        # Linked rows join the levels of the largest factor too, so that it cannot be eliminated first.
        pattern = _with_cholesky(build(rival if linked is None else replace(rival, eliminated=0)), linked, budget)
        if pattern.effort.fronts:
            return pattern
    return build(plan)


def idle_pattern(rows: int) -> Pattern:
    """For a model with no random terms. One effect that meets no row spares the engines a second form."""
    codes = np.zeros((rows, 1), dtype=int)
    return Pattern(choose_plan([Factor(codes, 1, slice(0, 1))]), (), with_equal_rows(np.zeros((rows, 1)), codes, 1))


def choose_plan(factors: Sequence[Factor], solver: str = "auto") -> Plan:
    """Stages, unless they would take long and iterating would not, or would not fit in memory."""
    iterative = _iterative_plan(factors, solver)
    if any(factor.is_related for factor in factors):
        return iterative
    if not iterative.later_stages:  # One factor leaves nothing to iterate on.
        return replace(iterative, iterative=False)
    if solver == "iterative":
        return iterative
    most_seconds = max(costs.STAGED_SECONDS, _iterative_seconds(factors))
    if solver == "auto" and iterative.eliminated and _is_hopeless(factors, most_seconds):
        return iterative
    staged = replace(plan_elimination(factors), solver=solver)
    if solver == "auto" and _staged_seconds(staged, factors) > most_seconds:
        return iterative
    return staged if fits_in_memory(_staged_numbers(staged, factors)) else iterative


def _linked_plan(factors: Sequence[Factor], linked: Indices) -> Plan:
    """Each set of `linked` rows counts as one row. Only related levels rule out stages."""
    by_set = []
    for factor in factors:
        codes = factor.codes[linked].reshape(len(linked), -1)
        is_one_level_a_set = (codes == codes[:, :1]).all()
        by_set.append(replace(factor, codes=codes[:, :1] if is_one_level_a_set else codes))
    if any(factor.is_related for factor in factors):
        return _iterative_plan(by_set, "exact")
    return replace(plan_elimination(by_set), solver="exact")


def _iterative_plan(factors: Sequence[Factor], solver: str) -> Plan:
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


def _by_size(factors: Sequence[Factor]) -> list[Factor]:
    return sorted(factors, key=lambda factor: -factor.effects)


def _is_nearly_nested(inner: Factor, outer: Factor) -> bool:
    """Whether most rows have the level of `outer` that the last row of their level of `inner` has."""
    homes = np.empty(inner.levels, dtype=outer.codes.dtype)
    homes[inner.codes[:, 0]] = outer.codes[:, 0]
    return bool(np.mean(homes[inner.codes[:, 0]] == outer.codes[:, 0]) > costs.NESTED_SHARE)


def _is_hopeless(factors: Sequence[Factor], most_seconds: float) -> bool:
    """Whether the first rows already connect too many effects for a dense block. Planning would read them all."""
    most_effects = (most_seconds / costs.STEPS / costs.FLOP) ** (1 / 3)
    first, *others = _by_size(factors)
    rows = costs.SAMPLED_ROWS * sum(factor.levels for factor in factors)
    for other in (factor for factor in others if factor.effects > most_effects):
        _, labels = _components(first.codes[:rows, 0], first.levels, other.codes[:rows], other.levels)
        if np.bincount(labels[first.levels :]).max() * other.width > most_effects:
            return True
    return False


def _staged_seconds(plan: Plan, factors: Sequence[Factor]) -> float:
    """The expected time of the work on the later stages, which the iterative solver would save."""
    flops = 0.0
    border = 0.0
    for stage in plan.stages[:0:-1]:
        flops += stage.nodes * block_flops(float(stage.size), border)
        border += stage.size
    first = plan.stages[0]
    dense = costs.PLANNED_DENSE_PAIR * first.size * border**2
    if first.nodes * dense < costs.NEGLIGIBLE_BORDER:
        return costs.STEPS * costs.FLOP * flops
    # Each level of the first factor has a dense border, or pairs up the later effects that it meets.
    paired = costs.PLANNED_SPARSE_PAIR * first.size * _most_met(plan, factors) ** 2
    return costs.STEPS * costs.FLOP * flops + float(np.minimum(dense, paired).sum())


def _most_met(plan: Plan, factors: Sequence[Factor]) -> Floats:
    """For each node of the first stage, the most later effects that its rows can meet."""
    first, *later = plan.stages
    largest = next(factor for factor in factors if factor.columns == first.slots[0].columns)
    entries = sum(factor.width * factor.codes.shape[1] for factor in factors if factor is not largest)
    return np.minimum(np.bincount(largest.codes[:, 0], minlength=first.nodes) * float(entries), Panels(later).width)


def _staged_numbers(plan: Plan, factors: Sequence[Factor]) -> float:
    """The memory that the iterative solver would save: the later stages' panels, and a sparse border's pairs."""
    numbers = costs.PANEL_COPIES * sum(plan.panel_sizes[1:])
    is_crowded = crowded_nodes(plan.stages, lambda: _most_met(plan, factors)) if plan.stages[1:] else None
    if is_crowded is None:
        return numbers
    return numbers + (2 + plan.stages[0].size) * float((_most_met(plan, factors)[~is_crowded] ** 2).sum()) / 2


def _iterative_seconds(factors: Sequence[Factor]) -> float:
    """The expected time of an iterative fit. Weakly connected designs take longer, but have smaller products."""
    widths = sorted((factor.width * factor.codes.shape[1] for factor in factors), reverse=True)
    entries = len(factors[0].codes) * (sum(widths) ** 2 - sum(width**2 for width in widths))
    later = _by_size(factors)[1:]
    parameters = sum(factor.width * (factor.width + 1) / 2 for factor in factors)
    products = costs.PRODUCTS * (1 + parameters / 10)
    if any(_is_nearly_nested(*pair) for pair in combinations(later, 2)):
        products *= costs.NESTED_ITERATIONS
    return products * (costs.SPARSE_ENTRY * entries / 2 + costs.ITERATION_EFFECT * sum(one.effects for one in later))


def _crossed_budget(plan: Plan, factors: Sequence[Factor]) -> float:
    """The seconds within which a sparse Cholesky factor would beat this plan, or 0 if none is worth planning."""
    size = plan.later_spans[-1].stop if plan.iterative else plan.stages[-1].size
    is_in_range = size <= costs.QUICKLY_PLANNED if plan.iterative else size >= costs.THREADED_BLOCK
    if plan.solver != "auto" or not is_in_range or not (plan.iterative or plan.later_stages):
        return 0
    first, *later = _by_size(factors)
    # Levels link few others only if they have few rows, or keep to one level of the next factor.
    has_few_rows = len(first.codes) <= costs.EXPLICIT_PAIRS_PER_ENTRY * first.levels
    is_sparse = any(one.is_related for one in factors) or has_few_rows or _is_nearly_nested(first, later[0])
    if plan.iterative:
        return is_sparse * costs.AFFORDABLE_SECONDS / 3
    seconds = _staged_seconds(plan, factors) if is_sparse and first.is_plain else 0
    return costs.SPARSE_SHARE_OF_TIME * seconds / costs.STEPS if seconds > costs.SPARSE_FROM_SECONDS else 0


def _chain_budget(plan: Plan, factors: Sequence[Factor]) -> float:
    """The same for linked rows. Levels that follow each other in a series, such as days, make a stage dense."""

    def dense_seconds(staged: Plan) -> float:
        return costs.FLOP * sum(stage.nodes * float(stage.size) ** 3 for stage in staged.stages)

    seconds = dense_seconds(plan)
    is_chain = seconds > costs.CHAIN_SECONDS and seconds > 2 * dense_seconds(choose_plan(factors, "exact"))
    return min(costs.SPARSE_SHARE_OF_TIME * seconds, costs.LONGEST_EXACT_SECONDS) if is_chain else 0


def _with_cholesky(pattern: Pattern, linked: Indices | None, most_seconds: float) -> Pattern:
    """The pattern with a sparse Cholesky factor for every step, or as it is if that would take longer than given."""
    assert pattern.summation
    is_chain = len(pattern.series) == 1 and not pattern.plan.eliminated and (linked is None or linked.shape[1] == 1)
    if is_chain and (chain := chain_fronts(pattern.series[0].places, pattern.effects)):
        return replace(pattern, effort=Effort(fronts=chain, exact_traces=True, is_refined=True))
    if linked is None or linked.shape[1] == 1:
        products = pattern.summation.products(None)
    else:  # The factor is planned as if each set were one row.
        effects = pattern.random.indices.reshape(pattern.rows, -1)[linked].reshape(len(linked), -1)  # sets × entries
        by_set = with_equal_rows(np.ones(effects.shape), effects, pattern.effects)
        products = split_gram(pattern.plan, sparse.csr_array(by_set.T @ by_set))
    fronts = affordable_fronts(products, pattern.later_prior, most_seconds)
    return replace(pattern, effort=Effort(fronts=fronts, exact_traces=True, is_refined=True)) if fronts else pattern


def crowded_nodes(stages: Sequence[Stage], count_met: Callable[[], Indices | Floats]) -> Mask | None:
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


@record
class _Partition:
    """Sets of rows, and for each factor whose levels stay within one set, the set of each level.

    Factors are named by their positions.
    """

    of_row: Indices
    count: int
    of_level: dict[int, Indices]


def plan_elimination(factors: Sequence[Factor]) -> Plan:
    """The largest factor goes first. Each later stage takes the factors that split into independent clusters."""
    remaining = dict(enumerate(factors))
    chosen: list[_Partition] = []
    rows = len(factors[0].codes)
    plain = [index for index, factor in remaining.items() if factor.is_plain]
    if plain:
        first = max(plain, key=lambda index: factors[index].effects)
        largest = remaining.pop(first)
        chosen.append(_Partition(largest.codes[:, 0], largest.levels, {first: np.arange(largest.levels)}))
    if remaining:
        of_level = {index: np.zeros(factor.levels, dtype=int) for index, factor in remaining.items()}
        whole = _Partition(np.zeros(rows, dtype=np.int8), 1, of_level)
        chosen += _dissect(chosen[0].of_row if chosen else np.arange(rows), whole, 0, factors)
    return _lay_out(chosen, factors)


def _dissect(of_row: Indices, whole: _Partition, border: float, factors: Sequence[Factor]) -> list[_Partition]:
    """Stages for the factors of `whole`, after those whose clusters are `of_row`, and before `border` other effects."""
    best = [whole]
    least = _cost(best, border, factors)
    if least < 1.5 * costs.STAGE_OVERHEAD or (len(whole.of_level) == 1 and whole.count > 1):
        return best
    own = {index: factors[index] for index in whole.of_level}
    for factor in own.values():
        inner = _clusters_through(of_row, factor, own)
        rest = {index: parents for index, parents in whole.of_level.items() if index not in inner.of_level}
        split = [inner, replace(whole, of_level=rest)] if rest else [inner]
        cost = _cost(split, border, factors) if inner.count > whole.count else np.inf
        if cost < least:
            best = split
            least = cost
    if best[0] is whole:
        return best
    if len(best) == 1:
        return _dissect(of_row, best[0], border, factors)
    inner, outer = best
    earlier = _dissect(of_row, inner, border + _size(outer, factors), factors)
    return earlier + _dissect(inner.of_row, outer, border, factors)


def _components(of_row: Indices, count: int, codes: Indices, levels: int) -> tuple[int, Indices]:
    """How many components the rows join `count` clusters and a factor's `levels` into, and that of each."""
    ends = (np.repeat(of_row, codes.shape[1]), count + codes.ravel().astype(int))
    graph = sparse.coo_array((np.ones(codes.size), ends), shape=(count + levels, count + levels))
    return connected_components(graph, directed=False)


def _clusters_through(of_row: Indices, joining: Factor, remaining: dict[int, Factor]) -> _Partition:
    """The clusters that result when a factor's levels join the present ones."""
    earlier = int(of_row.max()) + 1
    if joining.is_plain and enclosing(of_row, earlier, joining.codes[:, 0]) is not None:
        count = joining.levels
        joined = joining.codes[:, 0]
    else:
        count, labels = _components(of_row, earlier, joining.codes, joining.levels)
        joined = labels[of_row]
    of_level = {index: enclosing(factor.codes, factor.levels, joined[:, None]) for index, factor in remaining.items()}
    return _Partition(joined, count, {index: parents for index, parents in of_level.items() if parents is not None})


def _size(clusters: _Partition, factors: Sequence[Factor]) -> float:
    """The effects in each block of the stage that these clusters would make."""
    return float(sum(np.bincount(parents).max() * factors[index].width for index, parents in clusters.of_level.items()))


def block_flops(size: float, border: float) -> float:
    """The work on one node of `size` effects, with a dense border to so many later ones."""
    return size**3 + size * (size + border) * (costs.ELEMENT_OVERHEAD + 4 * border)


def _cost(stages: list[_Partition], border: float, factors: Sequence[Factor]) -> float:
    total = 0.0
    for clusters in stages[::-1]:
        size = _size(clusters, factors)
        each = costs.NODE_OVERHEAD + block_flops(size, border)
        # A stage of single numbers needs no products or inverses of matrices.
        total += costs.STAGE_OVERHEAD / (2 if size == 1 else 1) + clusters.count * each
        border += size
    return total


def _lay_out(chosen: list[_Partition], factors: Sequence[Factor]) -> Plan:
    stages = []
    places = {}
    start = 0
    for position, clusters in enumerate(chosen):
        slots = []
        size = 0
        for index, parents in clusters.of_level.items():
            factor = factors[index]
            ranks = _rank_within(parents)
            count = int(ranks.max()) + 1
            rows = slice(size, size + count * factor.width)
            slots.append(Slots(rows, count, factor.columns, factor.width))
            places[index] = size + ranks * factor.width
            size = rows.stop
        for index, parents in clusters.of_level.items():
            places[index] += start + parents.astype(int) * size
        ancestors = tuple(_ancestors(clusters, later) for later in chosen[position + 1 :])
        stages.append(Stage(clusters.count, size, tuple(slots), ancestors))
        start += clusters.count * size
    return Plan(tuple(stages), tuple(places[index] for index in range(len(factors))))


def _ancestors(clusters: _Partition, later: _Partition) -> Indices:
    """The one later cluster that each of these lies in."""
    ancestors = np.zeros(clusters.count, dtype=int)
    if later.count > 1:
        ancestors[clusters.of_row] = later.of_row
    return ancestors


def _rank_within(groups: Indices) -> Indices:
    counts = np.bincount(groups)
    ranks = np.empty(len(groups), dtype=int)
    ranks[np.argsort(groups, kind="stable")] = np.arange(len(groups)) - np.repeat(np.cumsum(counts) - counts, counts)
    return ranks
