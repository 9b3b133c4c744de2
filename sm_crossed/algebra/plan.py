"""The order of the effects: how they fall into stages, nodes and levels, and how arrays are laid out by them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod

import numpy as np
from scipy import sparse

from ..support import Floats, Indices, costs, record
from ..support.blocks import level_sum, multiply, product, stacked, summed_product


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
class Slots:
    """The `rows` of a block that hold `count` levels of one factor, and that factor's `columns` of Σ."""

    rows: slice
    count: int
    columns: slice
    width: int

    def split(self, blocks: Floats) -> Floats:
        """A view of the factor's rows, with one axis for its levels and one for a level's effects."""
        return blocks[..., self.rows, :].reshape((*blocks.shape[:-2], self.count, self.width, blocks.shape[-1]))

    def split_columns(self, blocks: Floats) -> Floats:
        """The same for its columns."""
        return blocks[..., self.rows].reshape((*blocks.shape[:-1], self.count, self.width))

    def by_level(self, blocks: Floats) -> Floats:
        """The factor's rows as a stack with a block for each level."""
        shape = blocks.shape
        return blocks[..., self.rows, :].reshape((*shape[:-3], shape[-3] * self.count, self.width, shape[-1]))

    def level_products(self, left: Floats, right: Floats) -> Floats:
        """leftₗ rightₗ′ for each level's rows."""
        return product(self.by_level(left), self.by_level(right).mT)


@record
class Stage:
    """`nodes` blocks of `size` effects. A node meets one node of each later stage, which `ancestors` names.

    A node with fewer levels than the largest is padded with effects that no row uses.
    """

    nodes: int
    size: int
    slots: tuple[Slots, ...]
    ancestors: tuple[Indices, ...] = ()

    @cached_property
    def columns(self) -> Indices:
        """The column of Σ that each of a block's effects belongs to."""
        return np.concatenate([s.columns.start + np.arange(s.count * s.width) % s.width for s in self.slots])

    @cached_property
    def own_columns(self) -> slice:
        """The part of Σ that spans this stage's factors."""
        return slice(min(s.columns.start for s in self.slots), max(s.columns.stop for s in self.slots))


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
    def ancestries(self) -> list[list["Ancestry"]]:
        """For each stage, its ancestry in each later one."""
        return [Panels(self.stages[index:]).ancestries(stage.ancestors) for index, stage in enumerate(self.stages, 1)]

    @cached_property
    def starts(self) -> Indices:
        """Where each stage's effects start, and then their number."""
        return np.cumsum([0, *(stage.nodes * stage.size for stage in self.stages)])

    @property
    def is_worth_threads(self) -> bool:
        return self.iterative or max(stage.size for stage in self.stages) >= costs.THREADED_BLOCK

    @property
    def later_stages(self) -> tuple[Stage, ...]:
        return self.stages[self.eliminated :]

    @cached_property
    def later_spans(self) -> list[slice]:
        """Each later stage's part of the later effects."""
        edges = self.starts[self.eliminated :] - self.starts[self.eliminated]
        return [slice(start, stop) for start, stop in pairwise(edges.tolist())]

    def in_two_stages(self) -> "Plan":
        """An iterative plan's effects in the same order, with all the later ones in one dense block."""
        first, *later = self.stages
        pairs = zip(later, self.later_spans, strict=True)
        slots = tuple(Slots(span, stage.nodes, stage.own_columns, stage.size) for stage, span in pairs)
        first = replace(first, ancestors=(np.zeros(first.nodes, dtype=int),))
        return Plan((first, Stage(1, slots[-1].rows.stop, slots)), self.places, self.solver)


def sum_levels(factors: Iterable[Slots], blocks: Sequence[Floats], width: int) -> Floats:
    """A matrix shaped like Σ, in which each factor has the sum of its `blocks` (… × levels × its width × its width)."""
    total = np.zeros((*blocks[0].shape[:-3], width, width))
    for slots, own in zip(factors, blocks, strict=True):
        total[..., slots.columns, slots.columns] = level_sum(own)
    return total


class Panels:
    """Where the panels of some consecutive `stages` lie, when they are flattened and laid end to end.

    A stage's panel has a row for each of its effects. Its columns are those of the effect's own node, and then those
    of that node's ancestors. If `first_is_square`, the first panel stops at the node's own columns.
    """

    def __init__(self, stages: Sequence[Stage], first_is_square: bool = False) -> None:
        self.stages = stages
        # Where each stage's columns start in a panel that spans them all, and then that panel's width.
        self.edges = list(accumulate((stage.size for stage in stages), initial=0))
        self.width = self.edges[-1]
        self.shapes = [(s.nodes, s.size, self.width - edge) for s, edge in zip(stages, self.edges, strict=False)]
        if first_is_square:
            self.shapes[0] = (stages[0].nodes, stages[0].size, stages[0].size)
        # Where each panel starts, and then the length of them all.
        self.offsets = list(accumulate(map(prod, self.shapes), initial=0))

    @cached_property
    def column(self) -> Indices:
        """Each effect's column in a panel that spans all the stages."""
        pairs = zip(self.stages, self.edges, strict=False)
        return np.concatenate([np.arange(stage.nodes * stage.size) % stage.size + edge for stage, edge in pairs])

    @cached_property
    def row_start(self) -> Indices:
        """Two effects meet at the earlier one's `row_start` plus the later one's `column`."""
        rows = [width * np.arange(nodes * size) for nodes, size, width in self.shapes]  # Within their panels.
        panels = zip(rows, self.offsets, self.edges, strict=False)
        return np.concatenate([offset + own - edge for own, offset, edge in panels])

    def ancestries(self, ancestors: Sequence[Indices]) -> list["Ancestry"]:
        """For the nodes of an earlier stage, whose `ancestors` in each of these stages are given."""
        stages = zip(ancestors, self.stages, self.edges, strict=False)
        return [Ancestry(own, stage, edge, self.width) for own, stage, edge in stages]

    def split(self, flat: Floats) -> list[Floats]:
        """Views of (… × numbers) as the panels (… × nodes × size × columns)."""
        panels = zip(self.shapes, pairwise(self.offsets), strict=True)
        return [flat[..., start:stop].reshape(*flat.shape[:-1], *shape) for shape, (start, stop) in panels]


class PerLevel:
    """The matrix that repeats each factor's block of `small` for every level in a stage's node."""

    def __init__(self, stage: Stage, small: Floats) -> None:
        self._stage = stage
        self._small = small
        self._whole: Floats | None = None  # The matrix itself, where it is one block or one number.
        first = stage.slots[0]
        if len(stage.slots) == 1 and 1 in (first.count, first.width):
            self._whole = small[..., None, stage.own_columns, stage.own_columns]

    def times(self, blocks: Floats, overwrite: bool = False) -> Floats:
        if self._whole is not None:
            return product(self._whole, blocks)
        result = self._room_for(blocks, overwrite)
        for slots in self._stage.slots:
            small = self._small[..., None, None, slots.columns, slots.columns]
            times = np.matmul if slots.width > 1 else np.multiply
            times(small, slots.split(blocks), out=slots.split(result))
        return result

    def transposed_after(self, blocks: Floats, overwrite: bool = False) -> Floats:
        """`blocks` times this matrix's transpose."""
        if self._whole is not None:
            return blocks * self._whole if self._whole.shape[-1] == 1 else product(blocks, self._whole.mT)
        result = self._room_for(blocks, overwrite)
        for slots in self._stage.slots:
            small = self._small[..., None, None, slots.columns, slots.columns].mT.copy()
            times = np.matmul if slots.width > 1 else np.multiply
            times(slots.split_columns(blocks), small, out=slots.split_columns(result))
        return result

    def _room_for(self, blocks: Floats, overwrite: bool) -> Floats:
        return blocks if overwrite else np.empty(np.broadcast_shapes((*self._small.shape[:-2], 1, 1, 1), blocks.shape))


class Ancestry:
    """Carries products between a stage's nodes and their ancestors in one later stage."""

    def __init__(self, ancestors: Indices, later: Stage, start: int, width: int) -> None:
        self.ancestors = ancestors
        self.later = later
        # The later stage's columns of the border, and those with all that follow them.
        self.own = slice(start, start + later.size)
        self.onward = slice(start, width)
        self._families: list[Indices] = []  # Each ancestor's nodes, if they are worth one product together.
        if later.nodes == 1:
            return
        nodes = len(ancestors)
        self._sum = sparse.csc_array((np.ones(nodes), ancestors, np.arange(nodes + 1)), shape=(later.nodes, nodes))
        if nodes * later.size * (width - start) > costs.ANCESTOR_PRODUCT * later.nodes:
            by_ancestor = self._sum.tocsr()
            self._families = np.split(by_ancestor.indices, by_ancestor.indptr[1:-1])

    def down(self, left: Floats, values: Floats) -> Floats:
        """Each node's `left` (… × nodes × size × later size) times its ancestor's block of `values`."""
        if self.later.nodes == 1:
            tall = multiply(stacked(left), values[..., 0, :, :])
            return tall.reshape(*tall.shape[:-2], *left.shape[-3:-1], tall.shape[-1])
        if self._families:
            return self._down_by_ancestor(left, values)
        return product(left, values.take(self.ancestors, axis=-3))

    def _down_by_ancestor(self, left: Floats, values: Floats) -> Floats:
        batch = np.broadcast_shapes(left.shape[:-3], values.shape[:-3])
        result = np.empty((*batch, *left.shape[-3:-1], values.shape[-1]))
        for ancestor, nodes in enumerate(self._families):
            result[..., nodes, :, :] = left[..., nodes, :, :] @ values[..., ancestor, None, :, :]
        return result

    def up(self, left: Floats, right: Floats) -> Floats:
        """The sum of left′ right over each ancestor's nodes (… × later nodes × left's columns × right's)."""
        if self.later.nodes == 1:
            return summed_product(left, right)[..., None, :, :]
        if self._families:
            return np.stack([summed_product(left[..., n, :, :], right[..., n, :, :]) for n in self._families], axis=-3)
        terms = product(left.mT, right).swapaxes(-3, 0)
        return (self._sum @ terms.reshape(len(terms), -1)).reshape(-1, *terms.shape[1:]).swapaxes(-3, 0)
