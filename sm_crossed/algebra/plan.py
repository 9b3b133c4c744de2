"""The order of the effects and their stages, chosen from how the grouping factors cross and nest."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from math import prod

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ..design.nesting import enclosing
from ..support import costs
from ..support.arrays import Indices
from ..support.record import record
from .stage import Ancestry, Panels, Slots, Stage


@record
class Factor:
    """`codes` (rows × memberships) gives each row's levels, and `columns` the factor's part of Σ."""

    codes: Indices
    levels: int
    columns: slice
    is_related: bool = False

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start

    @property
    def effects(self) -> int:
        return self.levels * self.width

    @property
    def is_plain(self) -> bool:
        """Whether its levels meet each other in no row, and are independent."""
        return self.codes.shape[1] == 1 and not self.is_related


@record
class Plan:
    """The stages, and for each factor the place of each level's first effect among all the stages' effects.

    `solver` is what the caller asked for. An `iterative` plan has a stage for each factor and a node for each level.
    Its first stage is `eliminated` exactly, unless that number is 0.
    """

    stages: tuple[Stage, ...]
    places: tuple[Indices, ...]
    solver: str = "auto"
    iterative: bool = False
    eliminated: int = 1

    @cached_property
    def panel_sizes(self) -> list[float]:
        """How many numbers each stage's panel holds. The first stage's border is apart from it."""
        if self.iterative:
            return [float(stage.nodes) * stage.size**2 for stage in self.stages]
        return [float(prod(shape)) for shape in Panels(self.stages, first_is_square=True).shapes]

    @cached_property
    def slots(self) -> list[tuple[int, Slots]]:
        """Each factor's stage, and its rows in that stage's blocks, in the order of elimination."""
        return [(index, slots) for index, stage in enumerate(self.stages) for slots in stage.slots]

    @cached_property
    def ancestries(self) -> list[list[Ancestry]]:
        """For each stage, its ancestry in each later one."""
        return [Panels(self.stages[index:]).ancestries(stage.ancestors) for index, stage in enumerate(self.stages, 1)]

    @cached_property
    def starts(self) -> Indices:
        """Where each stage's effects start, and then their number."""
        return np.cumsum([0, *(stage.nodes * stage.size for stage in self.stages)])

    @property
    def later_stages(self) -> tuple[Stage, ...]:
        return self.stages[self.eliminated :]

    @cached_property
    def later_spans(self) -> list[slice]:
        """Each later stage's part of the later effects."""
        edges = self.starts[self.eliminated :] - self.starts[self.eliminated]
        return [slice(start, stop) for start, stop in pairwise(edges.tolist())]


@record
class _Clusters:
    """Sets of rows, and for each factor whose levels stay within one set, the set of each level.

    Factors are named by their positions.
    """

    of_row: Indices
    count: int
    of_level: dict[int, Indices]


def plan_elimination(factors: Sequence[Factor]) -> Plan:
    """The largest factor goes first. Each later stage takes the factors that split into independent clusters."""
    remaining = dict(enumerate(factors))
    chosen: list[_Clusters] = []
    rows = len(factors[0].codes)
    plain = [index for index, factor in remaining.items() if factor.is_plain]
    if plain:
        first = max(plain, key=lambda index: factors[index].effects)
        largest = remaining.pop(first)
        chosen.append(_Clusters(largest.codes[:, 0], largest.levels, {first: np.arange(largest.levels)}))
    if remaining:
        of_level = {index: np.zeros(factor.levels, dtype=int) for index, factor in remaining.items()}
        whole = _Clusters(np.zeros(rows, dtype=np.int8), 1, of_level)
        chosen += _dissect(chosen[0].of_row if chosen else np.arange(rows), whole, 0, factors)
    return _lay_out(chosen, factors)


def largest_cluster(first: Factor, other: Factor, rows: int) -> int:
    """The most effects of `other` that the first `rows` connect through the levels of `first`."""
    _, labels = _components(first.codes[:rows, 0], first.levels, other.codes[:rows], other.levels)
    return int(np.bincount(labels[first.levels :]).max()) * other.width


def _dissect(of_row: Indices, whole: _Clusters, border: float, factors: Sequence[Factor]) -> list[_Clusters]:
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


def _clusters_through(of_row: Indices, joining: Factor, remaining: dict[int, Factor]) -> _Clusters:
    """The clusters that result when a factor's levels join the present ones."""
    earlier = int(of_row.max()) + 1
    if joining.is_plain and enclosing(of_row, earlier, joining.codes[:, 0]) is not None:
        count = joining.levels
        joined = joining.codes[:, 0]
    else:
        count, labels = _components(of_row, earlier, joining.codes, joining.levels)
        joined = labels[of_row]
    of_level = {index: enclosing(factor.codes, factor.levels, joined[:, None]) for index, factor in remaining.items()}
    return _Clusters(joined, count, {index: parents for index, parents in of_level.items() if parents is not None})


def _size(clusters: _Clusters, factors: Sequence[Factor]) -> float:
    """The effects in each block of the stage that these clusters would make."""
    return float(sum(np.bincount(parents).max() * factors[index].width for index, parents in clusters.of_level.items()))


def _cost(stages: list[_Clusters], border: float, factors: Sequence[Factor]) -> float:
    total = 0.0
    for clusters in stages[::-1]:
        size = _size(clusters, factors)
        each = costs.NODE_OVERHEAD + size**3 + size * (size + border) * (costs.ELEMENT_OVERHEAD + 4 * border)
        # A stage of single numbers needs no products or inverses of matrices.
        total += costs.STAGE_OVERHEAD / (2 if size == 1 else 1) + clusters.count * each
        border += size
    return total


def _lay_out(chosen: list[_Clusters], factors: Sequence[Factor]) -> Plan:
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


def _ancestors(clusters: _Clusters, later: _Clusters) -> Indices:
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
