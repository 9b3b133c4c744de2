"""The first stage's border B when most of it is zero and its values change, so that no table of B′MB can be kept.

An *entry* is a node of the first stage and one later effect that it meets. It has a value for each of the node's
effects. B′MB and B K both run over the pairs of each node's entries.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..support.arrays import Floats, Indices
from ..support.blocks import mirror, product
from ..support.limits import require_memory
from .stage import Stage, edges_of, panel_columns

# In floating-point operations, or the time that so many take.
COST_OF_PAIR = 150
COST_OF_DENSE_ELEMENT = 150
LEAST_SAVING = 3e7
PAIRS_PER_CHUNK = 2**15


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
    return COST_OF_PAIR * first.size * (met @ met) / 2 + LEAST_SAVING < dense_cost


def _met(stages: Sequence[Stage], own: Indices, other: Indices) -> sparse.csr_array:
    """Which later effects each node meets."""
    first = stages[0]
    shape = first.nodes, sum(stage.nodes * stage.size for stage in stages[1:])
    places = own.ravel() // first.size, other.ravel() - first.nodes * first.size
    return sparse.csr_array((np.ones(own.size, dtype=bool), places), shape)


def _gather(values: np.ndarray, places: Indices) -> np.ndarray:
    """`values[places]`, twice as fast: NumPy would first copy all the places to a wider type."""
    result = np.empty(len(places), dtype=values.dtype)
    for start in range(0, len(places), PAIRS_PER_CHUNK):
        chunk = slice(start, start + PAIRS_PER_CHUNK)
        values.take(places[chunk], out=result[chunk], mode="clip")
    return result


class SparseBorder:
    """Where B's entries are, in the order of their nodes, and where their pairs are in the later stages' panels."""

    def __init__(self, stages: Sequence[Stage], own: Indices, other: Indices) -> None:
        self.first = stages[0]
        self.later = stages[1:]
        met = _met(stages, own, other)
        self.pointers = met.indptr
        self.effect = met.indices  # Of each entry, among the later stages' effects.
        self.node = np.repeat(np.arange(self.first.nodes), np.diff(met.indptr))
        self.entries = len(self.effect)
        self.effects = met.shape[1]
        edges = edges_of(self.later)
        self.shapes = [(s.nodes, s.size, edges[-1] - edge) for s, edge in zip(self.later, edges, strict=False)]
        self.starts = np.cumsum([0, *(stage.nodes * stage.size for stage in self.later)])

        # An entry pairs with itself and with its node's later ones. In the order of their effects,
        # the entries fill one row of a panel after another, which keeps that row in the cache.
        self.by_effect = np.argsort(self.effect, kind="stable")
        counts = met.indptr[1:][self.node[self.by_effect]] - self.by_effect
        pairs = int(counts.sum())
        require_memory(3.0 * pairs, "Its two largest grouping factors cross too densely.")
        self.work = COST_OF_PAIR * float(pairs)
        index_type = sparse.get_index_dtype(maxval=max(pairs, sum(map(prod, self.shapes))))
        self.pair_pointers = np.append(0, np.cumsum(counts)).astype(index_type)
        self.partners = np.repeat((self.by_effect - self.pair_pointers[:-1]).astype(index_type), counts)
        self.partners += np.arange(pairs, dtype=index_type)
        places = places_in_panels(self.later, first_has_border=True)
        self.targets = np.repeat(places.row_start[self.effect[self.by_effect]].astype(index_type), counts)
        self.targets += _gather(places.column[self.effect].astype(index_type), self.partners)

    def positions(self, own: Indices, other: Indices) -> Indices:
        """Where these pairs of effects are among the values (entries × size)."""
        size = self.first.size
        numbers = sparse.csr_array(
            (np.arange(self.entries), self.effect, self.pointers), (self.first.nodes, self.effects)
        )
        entries = numbers[own.ravel() // size, other.ravel() - self.first.nodes * size]
        return entries.reshape(own.shape) * size + own % size

    def coupling(self, values: Floats) -> "SparseBorderCoupling":
        """B with these `values` (1 × entries × size × 1)."""
        return SparseBorderCoupling(self, values.reshape(self.entries, self.first.size))


class SparseBorderCoupling:
    """A `Coupling` for a batch of one."""

    def __init__(self, border: SparseBorder, values: Floats) -> None:
        self._border = border
        self._values = values  # entries × size

    def downdates(self, middle: Floats) -> list[Floats]:
        border = self._border
        batch = middle.shape[:-3]
        edges = np.cumsum([0, *map(prod, border.shapes)])
        weighted = product(middle.take(border.node, axis=-3), self._values[..., None])[..., 0]
        weighted = weighted.reshape(-1, *self._values.shape)[:, border.by_effect]
        sums = 0
        for column, values in enumerate(np.ascontiguousarray(self._values.T)):
            parts = _gather(values, border.partners), border.targets, border.pair_pointers
            sums = sums + sparse.csc_array(parts, (edges[-1], border.entries)) @ weighted[..., column].T
        panels = [
            np.ascontiguousarray(sums.T[:, start:stop]).reshape(*batch, *shape)  # type: ignore[attr-defined]
            for (start, stop), shape in zip(pairwise(edges), border.shapes, strict=True)
        ]
        for panel in panels:
            mirror(panel[..., : panel.shape[-2]])
        return panels

    def quadratic(self, inverse: Sequence[Floats]) -> Floats:
        border = self._border
        values = self._values
        flat = np.concatenate([panel.ravel() for panel in inverse]) if inverse[1:] else inverse[0].ravel()
        of_pairs = _gather(flat, border.targets)
        of_pairs[border.pair_pointers[:-1]] /= 2  # An entry with itself is in both triangles.
        upper = sparse.csr_array((of_pairs, border.partners, border.pair_pointers), (border.entries,) * 2)
        self._with_inverse = upper.T @ values[border.by_effect]  # B K, at the entries
        self._with_inverse[border.by_effect] += upper @ values
        terms = (values[:, :, None] * self._with_inverse[:, None]).reshape(border.entries, -1)
        sums = [np.bincount(border.node, column, border.first.nodes) for column in terms.T]
        return np.column_stack(sums).reshape(1, border.first.nodes, border.first.size, border.first.size)

    def border_of_inverse(self, posterior: Floats) -> Floats:
        """M B K at the entries, for the K that `quadratic` was given."""
        return product(posterior[:, self._border.node], self._with_inverse[..., None])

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
        return sparse.bsr_array((self._values[..., None], border.effect, border.pointers), shape).tocsr()
