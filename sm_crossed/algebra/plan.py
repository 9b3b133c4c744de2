"""Choose the order of elimination from how the grouping factors cross and nest."""

from collections.abc import Sequence
from dataclasses import field, replace
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ..support.arrays import Indices, Mask
from ..support.record import record
from .stage import Slots, Stage

# Costs are in floating-point operations, or the time that so many take.
STAGE_OVERHEAD = 6e6
NODE_OVERHEAD = 2e3
ELEMENT_COST = 1e3
# Inverting the islands apart repays its copying from this share of the effects.
LEAST_ON_ISLANDS = 0.08


@record
class Factor:
    """`codes` (rows × memberships) gives each row's levels, and `columns` the factor's part of Σ."""

    codes: Indices
    levels: int
    columns: slice

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start

    @property
    def effects(self) -> int:
        return self.levels * self.width


@record
class Plan:
    """The stages, and for each factor the place of each level's first effect among all the stages' effects."""

    stages: tuple[Stage, ...]
    places: tuple[Indices, ...]

    @cached_property
    def panel_sizes(self) -> list[float]:
        """How many numbers each stage's panel holds. The first stage's border is apart from it."""
        widths = np.cumsum([stage.size for stage in self.stages[::-1]])[::-1].astype(float)
        widths[0] = self.stages[0].size
        return [width * stage.nodes * stage.size for stage, width in zip(self.stages, widths.tolist(), strict=True)]

    @cached_property
    def slots(self) -> list[tuple[int, Slots]]:
        """Each factor's stage, and its rows in that stage's blocks, in the order of elimination."""
        return [(index, slots) for index, stage in enumerate(self.stages) for slots in stage.slots]

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum([0, *(stage.nodes * stage.size for stage in self.stages)])


@record
class _Clusters:
    """Sets of rows, and for each factor whose levels stay within one set, the set of each level.

    A single set may have `islands`: levels that nothing connects to its largest part.
    """

    of_row: Indices
    count: int
    of_level: dict[int, Indices]
    islands: dict[int, Mask] = field(default_factory=dict)


def plan_elimination(factors: Sequence[Factor]) -> Plan:
    """The largest factor goes first. Each later stage takes the factors that split into independent clusters."""
    remaining = dict(enumerate(factors))
    chosen: list[_Clusters] = []
    of_row = np.arange(len(factors[0].codes))
    if plain := [index for index, factor in remaining.items() if factor.codes.shape[1] == 1]:
        first = max(plain, key=lambda index: factors[index].effects)
        largest = remaining.pop(first)
        of_row = largest.codes[:, 0]
        chosen.append(_Clusters(of_row, largest.levels, {first: np.arange(largest.levels)}))
    if remaining:
        of_level = {index: np.zeros(factor.levels, dtype=int) for index, factor in remaining.items()}
        chosen += _dissect(of_row, _Clusters(np.zeros(len(of_row), dtype=np.int8), 1, of_level), 0, factors)
    return _lay_out(chosen, factors)


def enclosing(inner: Indices, count: int, outer: Indices) -> Indices | None:
    """The one `outer` code of each `inner` code, or None if some have several."""
    parents = np.zeros(count, dtype=outer.dtype)
    parents[inner] = outer
    # The first rows settle most crossed factors.
    nested = all((parents[inner[rows]] == outer[rows]).all() for rows in (slice(1000), slice(1000, None)))
    return parents if nested else None


def _dissect(of_row: Indices, whole: _Clusters, border: float, factors: Sequence[Factor]) -> list[_Clusters]:
    """Stages for the factors of `whole`, after those whose clusters are `of_row`, and before `border` other effects."""
    best, least = [whole], _cost([whole], border, factors)
    if least < 2 * STAGE_OVERHEAD or (len(whole.of_level) == 1 and whole.count > 1):
        return best
    own = {index: factors[index] for index in whole.of_level}
    islands: dict[int, Mask] = {}
    for factor in own.values():
        inner = _clusters_through(of_row, factor, own)
        rest = {index: parents for index, parents in whole.of_level.items() if index not in inner.of_level}
        split = [inner, replace(whole, of_level=rest)] if rest else [inner]
        if inner.count > whole.count and (cost := _cost(split, border, factors)) < least:
            best, least = split, cost
        elif whole.count == 1 and not rest:  # Independent clusters, but too unequal for a stage.
            islands = _islands(inner, factors)
    if best[0] is whole:
        return [replace(whole, islands=islands)]
    inner, *outer = best
    stages = _dissect(of_row, inner, border + sum(_size(clusters, factors) for clusters in outer), factors)
    return stages + (_dissect(inner.of_row, outer[0], border, factors) if outer else [])


def _islands(clusters: _Clusters, factors: Sequence[Factor]) -> dict[int, Mask]:
    counts = (
        np.bincount(of, minlength=clusters.count) * factors[index].width for index, of in clusters.of_level.items()
    )
    sizes = np.sum(list(counts), axis=0)
    if sizes.max() > (1 - LEAST_ON_ISLANDS) * sizes.sum():
        return {}
    return {index: parents != sizes.argmax() for index, parents in clusters.of_level.items()}


def _clusters_through(of_row: Indices, joining: Factor, remaining: dict[int, Factor]) -> _Clusters:
    """The clusters that result when a factor's levels join the present ones."""
    codes, earlier = joining.codes, of_row.max() + 1
    if codes.shape[1] == 1 and enclosing(of_row, earlier, codes[:, 0]) is not None:
        count, joined = joining.levels, codes[:, 0]
    else:
        ends = np.repeat(of_row, codes.shape[1]), earlier + codes.ravel()
        graph = sparse.coo_array((np.ones(codes.size), ends), shape=(earlier + joining.levels,) * 2)
        count, labels = connected_components(graph, directed=False)
        joined = labels[of_row]
    of_level = {index: enclosing(f.codes, f.levels, joined[:, None]) for index, f in remaining.items()}
    return _Clusters(joined, count, {index: parents for index, parents in of_level.items() if parents is not None})


def _size(clusters: _Clusters, factors: Sequence[Factor]) -> float:
    return float(sum(np.bincount(parents).max() * factors[index].width for index, parents in clusters.of_level.items()))


def _cost(stages: list[_Clusters], border: float, factors: Sequence[Factor]) -> float:
    total = 0.0
    for clusters in stages[::-1]:
        size = _size(clusters, factors)
        each = NODE_OVERHEAD + size**3 + size * (size + border) * (ELEMENT_COST + 4 * border)
        total, border = total + STAGE_OVERHEAD + clusters.count * each, border + size
    return total


def _lay_out(chosen: list[_Clusters], factors: Sequence[Factor]) -> Plan:
    stages, places, start = [], {}, 0
    for position, clusters in enumerate(chosen):
        slots, size = [], 0
        for index, parents in clusters.of_level.items():
            factor, islands = factors[index], clusters.islands.get(index, np.zeros(0, dtype=bool))
            ranks = np.argsort(np.argsort(islands, kind="stable")) if len(islands) else _rank_within(parents)
            count = int(ranks.max()) + 1
            rows = slice(size, size + count * factor.width)
            slots.append(Slots(rows, count, factor.columns, factor.width, int(np.count_nonzero(islands))))
            places[index], size = size + ranks * factor.width, rows.stop
        for index, parents in clusters.of_level.items():
            places[index] += start + parents.astype(int) * size
        ancestors = [np.zeros(clusters.count, dtype=int) for _ in chosen[position + 1 :]]
        for of_node, later in zip(ancestors, chosen[position + 1 :], strict=True):
            if later.count > 1:
                of_node[clusters.of_row] = later.of_row
        stages.append(Stage(clusters.count, size, tuple(slots), tuple(ancestors)))
        start += clusters.count * size
    return Plan(tuple(stages), tuple(places[index] for index in range(len(factors))))


def _rank_within(groups: Indices) -> Indices:
    counts = np.bincount(groups)
    ranks = np.empty(len(groups), dtype=int)
    ranks[np.argsort(groups, kind="stable")] = np.arange(len(groups)) - np.repeat(np.cumsum(counts) - counts, counts)
    return ranks
