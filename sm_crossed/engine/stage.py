"""One stage of the elimination: equal blocks of effects that do not interact with each other."""

from functools import cached_property

import numpy as np

from ..arrays import Floats, Indices
from ..record import record
from .blocks import product

SMALL_BLOCK = 48
FEW_ENTRIES = 400


@record
class Slots:
    """The `rows` of a block that hold `count` levels of one factor, and that factor's `columns` of Σ."""

    rows: slice
    count: int
    columns: slice
    width: int

    def split(self, blocks: Floats) -> Floats:
        """A view of the factor's rows, with one axis for its levels and one for a level's effects."""
        shape = blocks.shape
        return blocks[..., self.rows, :].reshape((*shape[:-2], self.count, self.width, shape[-1]))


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
        return np.concatenate([np.tile(np.arange(s.columns.start, s.columns.stop), s.count) for s in self.slots])

    @cached_property
    def wide_slots(self) -> list[Slots]:
        return [slots for slots in self.slots if slots.width > 1]

    @cached_property
    def same_level(self) -> Floats:
        levels = np.concatenate([slots.rows.start + np.arange(slots.count).repeat(slots.width) for slots in self.slots])
        return 1.0 * (levels[:, None] == levels)

    def add_level_sums(self, total: Floats, left: Floats, right: Floats) -> None:
        """Add each factor's Σₗ leftₗ rightₗ′, over its levels' rows, to that factor's block of `total`."""
        for slots in self.slots:
            first = slots.split(left)
            second = first if right is left else slots.split(right)
            if first.size < FEW_ENTRIES:
                sums = np.einsum("...mlac,...mlbc->...ab", first, second)
            else:
                sums = _effects_first(first) @ _effects_first(second).mT
            total[..., slots.columns, slots.columns] += sums


def _effects_first(split: Floats) -> Floats:
    return split.swapaxes(-2, -3).swapaxes(-3, -4).reshape(*split.shape[:-4], split.shape[-2], -1)


class PerLevel:
    """The matrix that repeats each factor's block of `small` for every level in a stage's node."""

    def __init__(self, stage: Stage, small: Floats) -> None:
        self._whole: Floats | None = None
        first, columns = stage.slots[0], stage.columns
        if first.count == 1 and len(stage.slots) == 1:
            self._whole = small[..., None, first.columns, first.columns]
        elif stage.size <= SMALL_BLOCK and stage.wide_slots:
            self._whole = (small.take(columns, -1).take(columns, -2) * stage.same_level)[..., None, :, :]
        else:
            self._diagonal = small[..., None, columns, columns]
            self._wide = [(slots, small[..., None, slots.columns, slots.columns]) for slots in stage.wide_slots]

    def times(self, blocks: Floats) -> Floats:
        if self._whole is not None:
            return product(self._whole, blocks)
        result = self._diagonal[..., None] * blocks
        for slots, small in self._wide:
            np.matmul(small[..., None, :, :], slots.split(blocks), out=slots.split(result))
        return result

    def transposed_after(self, blocks: Floats) -> Floats:
        """`blocks` times this matrix's transpose."""
        if self._whole is not None:
            return product(blocks, self._whole.mT)
        result = blocks * self._diagonal[..., None, :]
        for slots, small in self._wide:
            own = blocks[..., slots.rows]
            turned = own.reshape(*own.shape[:-2], -1, small.shape[-1]) @ small.mT
            result[..., slots.rows] = turned.reshape(*turned.shape[:-2], *own.shape[-2:])
        return result
