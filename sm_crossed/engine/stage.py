"""One stage of the elimination: equal blocks of effects that do not interact with each other."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..arrays import Floats, Indices
from .blocks import product

SMALL_BLOCK = 48


@dataclass(frozen=True)
class Slots:
    """The `rows` of a block that hold `count` levels of one factor, and that factor's `columns` of Σ."""

    rows: slice
    count: int
    columns: slice

    def split(self, blocks: Floats) -> Floats:
        """A view of the factor's rows, with one axis for its levels and one for a level's effects."""
        width = self.columns.stop - self.columns.start
        return blocks[..., self.rows, :].reshape(*blocks.shape[:-2], self.count, width, blocks.shape[-1])


@dataclass(frozen=True)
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
        return np.concatenate([np.tile(np.arange(s.columns.start, s.columns.stop), s.count) for s in self.slots])

    @cached_property
    def levels(self) -> Indices:
        """A number that the effects of one level share."""
        return np.cumsum(np.isin(self.columns, [slots.columns.start for slots in self.slots]))

    @cached_property
    def same_level(self) -> Floats:
        return 1.0 * (self.levels[:, None] == self.levels)

    def add_level_sums(self, total: Floats, left: Floats, right: Floats) -> None:
        """Add each factor's Σₗ leftₗ rightₗ′, over its levels' rows, to that factor's block of `total`."""
        for slots in self.slots:
            first = _effects_first(slots.split(left))
            second = first if right is left else _effects_first(slots.split(right))
            total[..., slots.columns, slots.columns] += first @ second.mT


def _effects_first(split: Floats) -> Floats:
    return split.swapaxes(-2, -3).swapaxes(-3, -4).reshape(*split.shape[:-4], split.shape[-2], -1)


class PerLevel:
    """The matrix that repeats each factor's block of `small` for every level in a stage's node."""

    def __init__(self, stage: Stage, small: Floats) -> None:
        self._stage, self._small = stage, small
        self._whole = self._diagonal = None
        columns = stage.columns
        if len(stage.slots) == 1 and stage.slots[0].count == 1:
            self._whole = small[..., None, stage.slots[0].columns, stage.slots[0].columns]
        elif stage.levels[-1] == stage.size:
            self._diagonal = small[..., None, columns, columns]
        elif stage.size <= SMALL_BLOCK:
            self._whole = small[..., None, columns[:, None], columns] * stage.same_level

    def times(self, blocks: Floats) -> Floats:
        if self._whole is not None:
            return product(self._whole, blocks)
        if self._diagonal is not None:
            return self._diagonal[..., None] * blocks
        result = np.empty(np.broadcast_shapes((*self._small.shape[:-2], 1, 1, 1), blocks.shape))
        for slots in self._stage.slots:
            small = self._small[..., None, None, slots.columns, slots.columns]
            multiply = np.multiply if small.shape[-1] == 1 else np.matmul
            multiply(small, slots.split(blocks), out=slots.split(result))
        return result

    def transposed_after(self, blocks: Floats) -> Floats:
        """`blocks` times this matrix's transpose."""
        if self._whole is not None:
            return product(blocks, self._whole.mT)
        return self.times(blocks.mT).mT
