"""The cross-products B between a stage and the later ones, held as one dense border for each node.

A later stage's panel is its diagonal blocks with their own borders beside them. Lists hold one item a later stage.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np
from scipy import sparse

from ..support import costs
from ..support.arrays import Floats, Indices
from ..support.blocks import multiply, product, stacked, summed_product, symmetric_square, times_half
from ..support.record import record
from .stage import Stage, edges_of


class Coupling(Protocol):
    def downdates(self, middle: Floats) -> list[Floats]:
        """B′ M B, as panels of the later stages."""

    def quadratic(self, inverse: Sequence[Floats]) -> Floats:
        """The diagonal blocks of B K B′. Nodes with equal diagonal cross-products may share their mean."""

    def times(self, vectors: Sequence[Floats]) -> Floats:
        """B v."""

    def transposed_times(self, vectors: Floats) -> list[Floats]:
        """B′ u."""

    def matrices(self) -> list[sparse.csr_array]:
        """B itself, for a batch of one."""


class Link:
    """Carries products between a stage's nodes and their ancestors in one later stage."""

    def __init__(self, ancestors: Indices, later: Stage, start: int, border: int) -> None:
        self.ancestors = ancestors
        self.later = later
        # The later stage's columns of the border, and those with all that follow them.
        self.own = slice(start, start + later.size)
        self.onward = slice(start, border)
        self._families: list[Indices] = []  # Each ancestor's nodes, if they are worth one product together.
        if later.nodes == 1:
            return
        nodes = len(ancestors)
        self._sum = sparse.csc_array((np.ones(nodes), ancestors, np.arange(nodes + 1)), shape=(later.nodes, nodes))
        if nodes * later.size * (border - start) > costs.ANCESTOR_PRODUCT * later.nodes:
            by_ancestor = self._sum.tocsr()
            self._families = np.split(by_ancestor.indices, by_ancestor.indptr[1:-1])

    def down(self, left: Floats, values: Floats) -> Floats:
        """Each node's `left` times its ancestor's `values`."""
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
        """The sum of left′ right over each ancestor's nodes."""
        if self.later.nodes == 1:
            return summed_product(left, right)[..., None, :, :]
        if self._families:
            return np.stack([summed_product(left[..., n, :, :], right[..., n, :, :]) for n in self._families], axis=-3)
        terms = product(left.mT, right).swapaxes(-3, 0)
        return (self._sum @ terms.reshape(len(terms), -1)).reshape(-1, *terms.shape[1:]).swapaxes(-3, 0)


def links_between(ancestors: Sequence[Indices], later: Sequence[Stage]) -> list[Link]:
    starts = edges_of(later)
    return [Link(ancestors[index], stage, starts[index], starts[-1]) for index, stage in enumerate(later)]


@record
class DenseCoupling:
    """A `Coupling` whose `border` is batch × nodes × size × the later stages' sizes together."""

    border: Floats
    links: Sequence[Link]

    def _is_one_heavy_matrix(self, other: Floats) -> bool:
        """If so, BLAS's symmetric products halve the work."""
        alone = len(self.links) == 1 and self.links[0].later.nodes == 1 and other.shape[:-3] == (1,)
        return alone and self.border.size * self.border.shape[-1] > 10 * costs.HEAVY_PRODUCT

    def downdates(self, middle: Floats) -> list[Floats]:
        if self._is_one_heavy_matrix(middle):
            with suppress(np.linalg.LinAlgError):  # A change in M, which is given for the Hessian, has no root.
                half = product(np.linalg.cholesky(middle).mT, self.border)
                return [symmetric_square(stacked(half)[0])[None, None]]
        return self.cross(product(middle, self.border), self.border)

    def cross(self, left: Floats, right: Floats) -> list[Floats]:
        """left′ right as panels, for two arrays shaped like the border."""
        return [link.up(left[..., link.own], right[..., link.onward]) for link in self.links]

    def times_inverse(self, border: Floats, inverse: Sequence[Floats]) -> Floats:
        """An array shaped like the border, times the part of the symmetric K that its columns span."""
        result = self.links[0].down(border[..., self.links[0].own], inverse[0])
        for index, (link, panel) in enumerate(zip(self.links, inverse, strict=True)):
            if index:
                result[..., link.onward] += link.down(border[..., link.own], panel)
            if link is not self.links[-1]:
                result[..., link.own] += link.down(border[..., link.own.stop :], panel[..., link.later.size :].mT)
        return result

    def inverse_panel(self, posterior: Floats, inverse: Sequence[Floats]) -> tuple[Floats, Floats]:
        """This stage's panel of K, from its M and the later stages' panels; and the blocks H of B K B′."""
        border_inverse = self.times_inverse(self.border, inverse)
        quadratic = product(border_inverse, self.border.mT)
        block = posterior + product(posterior, product(quadratic, posterior))
        return np.concatenate([block, -product(posterior, border_inverse)], axis=-1), quadratic

    def quadratic(self, inverse: Sequence[Floats]) -> Floats:
        if self._is_one_heavy_matrix(inverse[0]):
            border_half = times_half(stacked(self.border)[0], inverse[0][0, 0])
            half = product(border_half.reshape(self.border.shape), self.border.mT)
            return half + half.mT
        return product(self.times_inverse(self.border, inverse), self.border.mT)

    def times(self, vectors: Sequence[Floats]) -> Floats:
        pairs = zip(self.links, vectors, strict=True)
        first, *rest = (link.down(self.border[..., link.own], part) for link, part in pairs)
        return sum(rest, first)

    def transposed_times(self, vectors: Floats) -> list[Floats]:
        return [link.up(self.border[..., link.own], vectors) for link in self.links]

    def matrices(self) -> list[sparse.csr_array]:
        return [block_rows(self.border[0, ..., link.own], link.ancestors, link.later.nodes) for link in self.links]


def block_rows(blocks: Floats, places: Indices, width: int) -> sparse.csr_array:
    """The sparse matrix, `width` blocks wide, with one block in each row of blocks."""
    nodes, rows, columns = blocks.shape
    return sparse.bsr_array((blocks, places, np.arange(nodes + 1)), shape=(nodes * rows, width * columns)).tocsr()
