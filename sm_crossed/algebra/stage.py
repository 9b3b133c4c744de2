"""One stage of the elimination: equal blocks of effects that do not interact with each other."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from ..support import costs
from ..support.arrays import Floats, Indices
from ..support.blocks import level_sum, product
from ..support.record import record


@record
class Slots:
    """The `rows` of a block that hold `count` levels of one factor, and that factor's `columns` of Σ.

    The last levels may be on `islands`, which do not interact with the rest of the block.
    """

    rows: slice
    count: int
    columns: slice
    width: int
    islands: int = 0

    def split(self, blocks: Floats) -> Floats:
        """A view of the factor's rows, with one axis for its levels and one for a level's effects."""
        shape = blocks.shape
        return blocks[..., self.rows, :].reshape((*shape[:-2], self.count, self.width, shape[-1]))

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
    def pieces(self) -> list[list[slice]]:
        """The runs of rows that are not on islands, and those that are, if there are any."""
        if not any(slots.islands for slots in self.slots):
            return []
        mainland = [slice(slots.rows.start, slots.rows.stop - slots.islands * slots.width) for slots in self.slots]
        islands = [slice(run.stop, slots.rows.stop) for run, slots in zip(mainland, self.slots, strict=True)]
        return [mainland, islands]

    @cached_property
    def own_columns(self) -> slice:
        """The part of Σ that spans this stage's factors."""
        return slice(min(s.columns.start for s in self.slots), max(s.columns.stop for s in self.slots))

    @cached_property
    def entries(self) -> tuple[Indices, Floats]:
        """For each pair of a block's effects: their entry of that part, flattened, and 1 if they share a level."""
        levels = np.concatenate([slots.rows.start + np.arange(slots.count).repeat(slots.width) for slots in self.slots])
        own = self.own_columns
        columns = self.columns - own.start
        return columns[:, None] * (own.stop - own.start) + columns, 1.0 * (levels[:, None] == levels)


def sum_levels(factors: Iterable[Slots], blocks: Sequence[Floats], width: int) -> Floats:
    """A matrix shaped like Σ, in which each factor has the sum of its `blocks` (… × levels × its width × its width)."""
    total = np.zeros((*blocks[0].shape[:-3], width, width))
    for slots, own in zip(factors, blocks, strict=True):
        total[..., slots.columns, slots.columns] = level_sum(own)
    return total


def edges_of(stages: Sequence[Stage]) -> list[int]:
    """Where each stage's columns start in a panel that spans them all, and then the panel's width."""
    return list(accumulate((stage.size for stage in stages), initial=0))


def panel_columns(stages: Sequence[Stage]) -> Indices:
    """The column that each of the stages' effects has in such a panel."""
    pairs = zip(stages, edges_of(stages), strict=False)
    return np.concatenate([np.arange(stage.nodes * stage.size) % stage.size + edge for stage, edge in pairs])


class PerLevel:
    """The matrix that repeats each factor's block of `small` for every level in a stage's node."""

    def __init__(self, stage: Stage, small: Floats) -> None:
        self._stage = stage
        self._small = small
        self._whole: Floats | None = None  # The matrix itself, where that is small.
        first = stage.slots[0]
        own = small[..., None, stage.own_columns, stage.own_columns]
        if len(stage.slots) == 1 and 1 in (first.count, first.width):  # One block, or one number.
            self._whole = own
        elif stage.size <= costs.SMALL_BLOCK:
            places, same_level = stage.entries
            self._whole = own.reshape(*own.shape[:-2], -1).take(places, -1) * same_level

    def times(self, blocks: Floats, overwrite: bool = False) -> Floats:
        """This matrix times `blocks`."""
        if self._whole is not None:
            return product(self._whole, blocks)
        result = self._room_for(blocks, overwrite)
        for slots in self._stage.slots:
            small = self._small[..., None, None, slots.columns, slots.columns]
            multiply = np.matmul if slots.width > 1 else np.multiply
            multiply(small, slots.split(blocks), out=slots.split(result))
        return result

    def transposed_after(self, blocks: Floats, overwrite: bool = False) -> Floats:
        """`blocks` times this matrix's transpose."""
        if self._whole is not None:
            return blocks * self._whole if self._whole.shape[-1] == 1 else product(blocks, self._whole.mT)
        result = self._room_for(blocks, overwrite)
        for slots in self._stage.slots:
            own = blocks[..., slots.rows]
            small = self._small[..., None, slots.columns, slots.columns]
            if slots.width == 1:
                np.multiply(own, small, out=result[..., slots.rows])
            else:
                turned = own.reshape(*own.shape[:-2], -1, slots.width) @ small.mT
                result[..., slots.rows] = turned.reshape(*result.shape[:-1], -1)
        return result

    def _room_for(self, blocks: Floats, overwrite: bool) -> Floats:
        return blocks if overwrite else np.empty(np.broadcast_shapes((*self._small.shape[:-2], 1, 1, 1), blocks.shape))
