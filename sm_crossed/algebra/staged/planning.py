"""Choose the stages, from how the grouping factors cross and nest."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ...design.terms.groupings import enclosing
from ...support import costs
from ...support.types import Indices, record
from ..plan import Factor, Plan, Slots, Stage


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


def largest_cluster(first: Factor, other: Factor, rows: int) -> int:
    """The most effects of `other` that the first `rows` connect through the levels of `first`."""
    _, labels = _components(first.codes[:rows, 0], first.levels, other.codes[:rows], other.levels)
    return int(np.bincount(labels[first.levels :]).max()) * other.width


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
