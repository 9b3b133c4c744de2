"""The border B, which has the cross-products between a stage and the later ones. It is held dense or sparse.

Only the first stage's border can be sparse, since eliminating a stage fills in the later ones.
A list of panels or of vectors has one item for each later stage.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from ...support import Floats, Indices, Mask, costs, record, require_memory
from ...support.blocks import (
    block_rows,
    diagonal,
    mirror,
    product,
    runs,
    stacked,
    symmetric_square,
    times_batch,
    times_half,
)
from ..plan import Ancestry, Panels, Stage

TOO_DENSE = "Its two largest grouping factors cross too densely."
PAIRS_PER_RUN = 2**15


@record
class DenseBorder:
    """Its `values` are batch × nodes × size × the later stages' sizes together."""

    values: Floats
    ancestries: Sequence[Ancestry]

    def _is_one_heavy_matrix(self, other: Floats) -> bool:
        """If so, BLAS's symmetric products halve the work."""
        alone = len(self.ancestries) == 1 and self.ancestries[0].later.nodes == 1 and other.shape[:-3] == (1,)
        return alone and self.values.size * self.values.shape[-1] > 10 * costs.HEAVY_PRODUCT

    def downdates(self, middle: Floats) -> list[Floats]:
        """B′ M B as panels of the later stages, for symmetric blocks M (… × nodes × size × size)."""
        if self._is_one_heavy_matrix(middle):
            with suppress(np.linalg.LinAlgError):  # A change in M, which is given for the Hessian, has no root.
                half = product(np.linalg.cholesky(middle).mT, self.values)
                return [symmetric_square(stacked(half)[0])[None, None]]
        return self.cross(product(middle, self.values), self.values)

    def cross(self, left: Floats, right: Floats) -> list[Floats]:
        """left′ right as panels, for two arrays shaped like the border."""
        return [ancestry.up(left[..., ancestry.own], right[..., ancestry.onward]) for ancestry in self.ancestries]

    def times_inverse(self, border: Floats, inverse: Sequence[Floats]) -> Floats:
        """An array shaped like the border, times the part of the symmetric K that its columns span."""
        result = self.ancestries[0].down(border[..., self.ancestries[0].own], inverse[0])
        for index, (ancestry, panel) in enumerate(zip(self.ancestries, inverse, strict=True)):
            if index:
                result[..., ancestry.onward] += ancestry.down(border[..., ancestry.own], panel)
            if ancestry is not self.ancestries[-1]:
                mirrored = panel[..., ancestry.later.size :].mT
                result[..., ancestry.own] += ancestry.down(border[..., ancestry.own.stop :], mirrored)
        return result

    def inverse_panel(self, posterior: Floats, inverse: Sequence[Floats]) -> tuple[Floats, Floats]:
        """This stage's panel of K, from its M and the later stages' panels; and the blocks H of B K B′."""
        border_inverse = self.times_inverse(self.values, inverse)
        quadratic = product(border_inverse, self.values.mT)
        block = posterior + product(posterior, product(quadratic, posterior))
        return np.concatenate([block, -product(posterior, border_inverse)], axis=-1), quadratic

    def inverse_border(self, posterior: Floats, inverse: Sequence[Floats]) -> Floats:
        """−M B K, which is K's own border. It is shaped like this border's values."""
        return -product(posterior, self.times_inverse(self.values, inverse))

    def quadratic(self, inverse: Sequence[Floats]) -> Floats:
        """H, the diagonal blocks of B K B′ (batch × nodes × size × size), from the later stages' panels of K."""
        if self._is_one_heavy_matrix(inverse[0]):
            border_half = times_half(stacked(self.values)[0], inverse[0][0, 0])
            half = product(border_half.reshape(self.values.shape), self.values.mT)
            return half + half.mT
        return product(self.times_inverse(self.values, inverse), self.values.mT)

    def times(self, vectors: Sequence[Floats]) -> Floats:
        pairs = zip(self.ancestries, vectors, strict=True)
        first, *rest = (ancestry.down(self.values[..., ancestry.own], part) for ancestry, part in pairs)
        return sum(rest, first)

    def transposed_times(self, vectors: Floats) -> list[Floats]:
        return [ancestry.up(self.values[..., ancestry.own], vectors) for ancestry in self.ancestries]

    def matrices(self) -> list[sparse.csr_array]:
        """B itself, for a batch of one."""
        return [block_rows(self.values[0, ..., one.own], one.ancestors, one.later.nodes) for one in self.ancestries]


def dense_border(stages: Sequence[Stage], rows: sparse.csr_array, nodes: Indices | slice = slice(None)) -> DenseBorder:
    """From the `rows` of B (their effects × the later effects) that belong to some `nodes` of the first stage."""
    first, *later = stages
    panels = Panels(later)
    require_memory(3.0 * rows.shape[0] * panels.width, TOO_DENSE)
    if any(stage.nodes > 1 for stage in later):
        rows = sparse.csr_array((rows.data, panels.column[rows.indices], rows.indptr), (rows.shape[0], panels.width))
    ancestries = panels.ancestries([ancestors[nodes] for ancestors in first.ancestors])
    return DenseBorder(rows.toarray().reshape(1, -1, first.size, panels.width), ancestries)


class BorderEntries:
    """Where a sparse border is not zero. This does not depend on the weights.

    An *entry* is a node of the first stage with one later effect that it meets. B′MB and B K are sums over the *pairs*
    of each node's entries, so those pairs are listed once. A `crowded` node would have too many, and lists none.
    """

    def __init__(self, stages: Sequence[Stage], met: sparse.csr_array | sparse.bsr_array, is_crowded: Mask) -> None:
        """`met` has a row for each node, with the sorted later effects that it meets."""
        self.stages = stages
        self.later = Panels(stages[1:])
        self.crowded = np.flatnonzero(is_crowded)
        self.node = np.repeat(np.arange(stages[0].nodes), np.diff(met.indptr))  # For each entry.
        self.effect = met.indices  # For each entry.
        self.count = len(self.effect)
        # Each entry's number (nodes × later effects).
        shape = (stages[0].nodes, met.shape[1])
        self.numbers = sparse.csr_array((np.arange(self.count), met.indices, met.indptr), shape)

        # An entry leads the pairs with itself and with its node's later entries. Taken in the order of their effects,
        # the leaders fill one row of a panel after another, which keeps that row in the cache.
        by_effect = self.numbers.tocsc().data
        self.leaders = by_effect[~is_crowded[self.node[by_effect]]] if len(self.crowded) else by_effect
        led = met.indptr[1:][self.node[self.leaders]] - self.leaders
        pairs = int(led.sum())
        require_memory((2.0 + stages[0].size) * pairs, TOO_DENSE)
        index_type = sparse.get_index_dtype(maxval=max(pairs, self.count, self.later.offsets[-1]))
        self.pointers = np.append(0, np.cumsum(led)).astype(index_type)  # Where each leader's pairs start.
        # For each pair: its other entry, and its place in the later stages' flattened panels.
        self.partners = np.repeat((self.leaders - self.pointers[:-1]).astype(index_type), led)
        self.partners += np.arange(pairs, dtype=index_type)
        self.places = self.later.column[self.effect].astype(index_type)[self.partners]
        self.places += np.repeat(self.later.row_start[self.effect[self.leaders]].astype(index_type), led)

    def gathered(self, values: Floats, places: Indices) -> Floats:
        """A value for each pair. In runs this is twice as fast, since NumPy copies the places to a wider type."""
        found = np.empty(len(places))
        for run in runs(len(places), PAIRS_PER_RUN):
            values.take(places[run], out=found[run], mode="clip")
        found[self.pointers[:-1]] /= 2  # An entry with itself belongs to both triangles.
        return found


class SparseBorder:
    """It does what a `DenseBorder` does, from `values` (entries × size) at its `entries`. One B serves a batch of Σ."""

    def __init__(self, entries: BorderEntries, values: Floats) -> None:
        self._entries = entries
        self._values = values
        self._first = entries.stages[0]
        shape = (self._first.nodes * self._first.size, entries.numbers.shape[1])
        self._matrix = sparse.bsr_array((values[..., None], entries.effect, entries.numbers.indptr), shape).tocsr()  # B
        self._later_starts = np.cumsum([stage.nodes * stage.size for stage in entries.later.stages[:-1]], dtype=int)

        # Each leader's values, under its node's effects (leaders × the first stage's effects).
        leading = values.take(entries.leaders, axis=0)
        self._leading = block_rows(leading[:, None], entries.node[entries.leaders], self._first.nodes)

    @cached_property
    def _paired(self) -> list[sparse.csr_array]:
        """For each effect of a node, the partners' values at their pairs' places (leaders × flattened panels)."""
        entries = self._entries
        shape = (len(entries.leaders), entries.later.offsets[-1])
        pairs = (entries.gathered(own, entries.partners) for own in np.ascontiguousarray(self._values.T))
        return [sparse.csr_array((values, entries.places, entries.pointers), shape) for values in pairs]

    @cached_property
    def _crowded(self) -> DenseBorder | None:
        nodes = self._entries.crowded
        effects = nodes[:, None] * self._first.size + np.arange(self._first.size)
        return dense_border(self._entries.stages, self._matrix[effects.ravel()], nodes) if len(nodes) else None

    def downdates(self, middle: Floats) -> list[Floats]:
        weighted = times_batch(self._leading, stacked(middle))  # … × leaders × size
        first, *rest = (times_batch(paired.T, weighted[..., [own]]) for own, paired in enumerate(self._paired))
        panels = self._entries.later.split(sum(rest, first)[..., 0])
        for panel in panels:
            blocks = mirror(panel[..., : panel.shape[-2]])
            diagonal(blocks)[...] *= 2
        if self._crowded:
            of_crowded = self._crowded.downdates(middle[..., self._entries.crowded, :, :])
            for panel, part in zip(panels, of_crowded, strict=True):
                panel += part
        return panels

    def quadratic(self, inverse: Sequence[Floats]) -> Floats:
        flat = _flattened(inverse)[..., None]
        # The upper triangle's part of B K (batch × leaders × size).
        upper = np.concatenate([times_batch(paired, flat) for paired in self._paired], axis=-1)
        half = times_batch(self._leading.T, upper).reshape(len(flat), -1, self._first.size, self._first.size)
        blocks = half + half.mT
        if self._crowded:
            blocks[:, self._entries.crowded] = self._crowded.quadratic(inverse)
        return blocks

    def inverse_border(self, posterior: Floats, inverse: Sequence[Floats]) -> Floats:
        entries = self._entries
        of_pairs = entries.gathered(_flattened(inverse)[0], entries.places)
        upper = sparse.csr_array((of_pairs, entries.partners, entries.pointers), (len(entries.leaders), entries.count))
        with_inverse = upper.T @ self._values[entries.leaders]  # B K (entries × size)
        with_inverse[entries.leaders] += upper @ self._values
        if self._crowded:
            whole = self._crowded.times_inverse(self._crowded.values, inverse)[0]  # crowded nodes × size × columns
            own = entries.numbers[entries.crowded].tocoo()
            with_inverse[own.data] = whole[own.row, :, entries.later.column[own.col]]
        return -product(posterior[0, entries.node], with_inverse[..., None])[..., 0]

    def times(self, vectors: Sequence[Floats]) -> Floats:
        found = times_batch(self._matrix, np.concatenate([stacked(part) for part in vectors], axis=1))
        return found.reshape(len(found), self._first.nodes, self._first.size, found.shape[-1])

    def transposed_times(self, vectors: Floats) -> list[Floats]:
        parts = np.split(times_batch(self._matrix.T, stacked(vectors)), self._later_starts, axis=1)
        pairs = zip(parts, self._entries.later.stages, strict=True)
        return [part.reshape(len(part), stage.nodes, stage.size, part.shape[-1]) for part, stage in pairs]

    def matrices(self) -> list[sparse.csr_array]:
        return [self._matrix[:, start:stop] for start, stop in pairwise([0, *self._later_starts, None])]


Border = DenseBorder | SparseBorder


def _flattened(panels: Sequence[Floats]) -> Floats:
    """The panels end to end (batch × numbers). A single one may be large, and is not copied."""
    flat = [panel.reshape(len(panel), -1) for panel in panels]
    return np.concatenate(flat, axis=1) if len(flat) > 1 else flat[0]
