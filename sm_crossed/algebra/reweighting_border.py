"""The first stage's border B when most of it is zero and its values change, so that no table of B′MB can be kept.

An *entry* is a node of the first stage and one later effect that it meets. It has a value for each of the node's
effects. B′MB and B K both run over the pairs of each node's entries.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..support.arrays import Floats, Indices
from ..support.blocks import product
from .stage import Stage, edges_of, panel_columns

# In floating-point operations, or the time that so many take.
COST_OF_PAIR = 150
COST_OF_DENSE_ELEMENT = 150
LEAST_SAVING = 3e7
PAIRS_PER_CHUNK = 1e5


class Places(NamedTuple):
    """With the panels laid end to end, two effects meet at the earlier's `row_start` plus the later's `column`."""

    row_start: Indices
    column: Indices


def places_in_panels(stages: Sequence[Stage], first_has_border: bool = False) -> Places:
    edges = edges_of(stages)
    row_starts = []
    start = 0
    for index, stage in enumerate(stages):
        width = edges[-1] - edges[index] if index or first_has_border else stage.size
        row_starts.append(start - edges[index] + width * np.arange(stage.nodes * stage.size))
        start += stage.nodes * stage.size * width
    return Places(np.concatenate(row_starts), panel_columns(stages))


def is_better_sparse(stages: Sequence[Stage], own: Indices, other: Indices) -> bool:
    """`own` and `other` list the pairs of effects that meet in the border, with repeats."""
    first = stages[0]
    width = edges_of(stages[1:])[-1]
    dense_cost = float(first.nodes) * first.size * width * (2 * width + COST_OF_DENSE_ELEMENT)
    if dense_cost < LEAST_SAVING:
        return False
    met = np.diff(_met(stages, own, other).indptr).astype(float)
    return COST_OF_PAIR * (1 + first.size) / 2 * (met @ met) + LEAST_SAVING < dense_cost


def _met(stages: Sequence[Stage], own: Indices, other: Indices) -> sparse.csr_array:
    """Which later effects each node meets."""
    first = stages[0]
    shape = first.nodes, sum(stage.nodes * stage.size for stage in stages[1:])
    places = own.ravel() // first.size, other.ravel() - first.nodes * first.size
    return sparse.csr_array((np.ones(own.size, dtype=bool), places), shape)


class _Chunk(NamedTuple):
    """Some `nodes` with about equally many `entries` (nodes × most), padded with a last entry of zero."""

    nodes: Indices
    entries: Indices


class SparseBorder:
    """Where B's entries are."""

    def __init__(self, stages: Sequence[Stage], own: Indices, other: Indices) -> None:
        self.first = stages[0]
        self.later = stages[1:]
        met = _met(stages, own, other)
        counts = np.diff(met.indptr).astype(int)
        self.pointers = met.indptr
        self.effect = met.indices  # Of each entry, among the later stages' effects.
        self.node = np.repeat(np.arange(len(counts)), counts)
        self.entries = len(self.effect)
        self.effects = met.shape[1]
        self.work = COST_OF_PAIR * float(counts @ counts)
        edges = edges_of(self.later)
        self.shapes = [(s.nodes, s.size, edges[-1] - edge) for s, edge in zip(self.later, edges, strict=False)]
        self.starts = np.cumsum([0, *(stage.nodes * stage.size for stage in self.later)])

        order = np.argsort(counts, kind="stable")
        cuts = np.flatnonzero(np.diff(np.cumsum(counts[order] ** 2) // PAIRS_PER_CHUNK)) + 1
        self._chunks = []
        for nodes in np.split(order, cuts):
            slots = np.arange(counts[nodes[-1]])
            self._chunks.append(
                _Chunk(nodes, np.where(slots < counts[nodes, None], met.indptr[nodes, None] + slots, -1))
            )
        places = places_in_panels(self.later, first_has_border=True)
        # The padding takes the last effect, whose stage every node meets.
        padded = np.append(self.effect, self.effects - 1)
        self._row_start = places.row_start[padded]
        self._column = places.column[padded]

    def positions(self, own: Indices, other: Indices) -> Indices:
        """Where these pairs of effects are among the values (entries × size)."""
        size = self.first.size
        keys = own.astype(int) // size * self.effects + other - self.first.nodes * size
        return np.searchsorted(self.node * self.effects + self.effect, keys) * size + own % size

    def pairs(self) -> Iterator[tuple[Indices, Indices, Indices]]:
        """Each chunk's nodes and entries, and where each pair of those is in the later stages' panels."""
        for nodes, entries in self._chunks:
            columns = self._column[entries]
            positions = self._row_start[entries][:, :, None] + columns[:, None]  # nodes × most × most
            if self.later[1:]:
                positions = np.where(columns[:, :, None] <= columns[:, None], positions, positions.mT)
            yield nodes, entries, positions

    def coupling(self, values: Floats) -> "SparseBorderCoupling":
        """B with these `values` (1 × entries × size × 1)."""
        return SparseBorderCoupling(self, values.reshape(self.entries, self.first.size))


class SparseBorderCoupling:
    """A `Coupling` for a batch of one."""

    def __init__(self, border: SparseBorder, values: Floats) -> None:
        self._border = border
        self._values = np.vstack([values, np.zeros(values.shape[1])])  # (entries + 1) × size
        self._with_inverse = np.empty(self._values.shape)

    def downdates(self, middle: Floats) -> list[Floats]:
        border = self._border
        batch = middle.shape[:-3]
        edges = np.cumsum([0, *map(prod, border.shapes)])
        sums = np.zeros((*batch, edges[-1]))
        for nodes, entries, positions in border.pairs():
            values = self._values[entries]  # nodes × most × size
            for index in np.ndindex(batch):
                terms = product(product(values, middle[index][nodes]), values.mT)
                np.add.at(sums[index], positions.ravel(), terms.ravel())
        panels = [
            sums[..., start:stop].reshape(*batch, *shape)
            for (start, stop), shape in zip(pairwise(edges), border.shapes, strict=True)
        ]
        if border.later[1:]:  # Both orders of a pair went to the upper triangle.
            for panel in panels:
                own = panel[..., : panel.shape[-2]]
                own += own.mT.copy()
                panel /= 2
        return panels

    def quadratic(self, inverse: Sequence[Floats]) -> Floats:
        first = self._border.first
        flat = np.concatenate([panel.ravel() for panel in inverse]) if inverse[1:] else inverse[0].ravel()
        result = np.empty((1, first.nodes, first.size, first.size))
        for nodes, entries, positions in self._border.pairs():
            values = self._values[entries]
            with_inverse = flat.take(positions) @ values
            self._with_inverse[entries] = with_inverse
            result[0, nodes] = values.mT @ with_inverse
        return result

    def border_of_inverse(self, posterior: Floats) -> Floats:
        """M B K at the entries, for the K that `quadratic` was given."""
        return product(posterior[:, self._border.node], self._with_inverse[:-1, :, None])

    def times(self, vectors: Sequence[Floats]) -> Floats:
        first = self._border.first
        columns = vectors[0].shape[-1]
        joined = np.concatenate([part.reshape(-1, columns) for part in vectors])
        return (self._matrix @ joined).reshape(1, first.nodes, first.size, columns)

    def transposed_times(self, vectors: Floats) -> list[Floats]:
        border = self._border
        joined = self._matrix.T @ vectors.reshape(-1, vectors.shape[-1])
        return [
            joined[start:stop].reshape(1, stage.nodes, stage.size, -1)
            for (start, stop), stage in zip(pairwise(border.starts), border.later, strict=True)
        ]

    def matrices(self) -> list[sparse.csr_array]:
        return [self._matrix[:, start:stop] for start, stop in pairwise(self._border.starts)]

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        border = self._border
        shape = border.first.nodes * border.first.size, border.effects
        return sparse.bsr_array((self._values[:-1, :, None], border.effect, border.pointers), shape).tocsr()
