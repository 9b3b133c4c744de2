"""Z′WZ for weights that change at every step, and the rows' leverages.

Z′WZ is linear in the weights, so one sparse matrix, built once, takes them to all its entries. The transpose of that
matrix takes the same entries of K = (Σ⁻¹ + Z′WZ)⁻¹ to the leverages zᵢ′Kzᵢ.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from math import prod

import numpy as np
from scipy import sparse

from ..support.arrays import Floats, Indices
from ..support.blocks import product
from ..support.limits import require_memory
from .coupling import DenseCoupling, links_between
from .cross_products import CrossProducts, cross_products, from_gram
from .elimination import Elimination
from .factorisation import Factorisation
from .pattern import Pattern
from .reweighting_border import Places, SparseBorder, is_better_sparse, places_in_panels
from .sparse_products import with_equal_rows
from .stage import edges_of


class Reweighting:
    """The maps for one pattern. Weights may be negative.

    With `pairs` of rows (left, right), there is a weight for each pair, and Z′WZ = Σₖ wₖ z[leftₖ] z[rightₖ]′.
    Both (i, j) and (j, i) must be listed, and only the sum of their two leverages has a meaning.
    """

    def __init__(self, pattern: Pattern, pairs: tuple[Indices, Indices] | None = None) -> None:
        self.pattern = pattern
        stages = pattern.plan.stages
        edges = edges_of(stages)
        self._links = [links_between(stage.ancestors, stages[index + 1 :]) for index, stage in enumerate(stages)]
        values = pattern.random.data.reshape(pattern.rows, -1)  # rows × entries
        effects = pattern.random.indices.reshape(values.shape)

        # A pair of a row's entries is kept in the panel of the earlier one's stage.
        stage_of = np.searchsorted(pattern.plan.starts, effects[0], side="right") - 1
        first, second = np.nonzero(stage_of[:, None] <= stage_of)
        left, right = pairs or (slice(None), slice(None))
        require_memory(4.0 * len(first) * len(values[left]), "Its random terms have too many columns for its rows.")
        own = effects[left].take(first, axis=1)  # rows × pairs of entries
        other = effects[right].take(second, axis=1)
        places = places_in_panels(stages)
        positions = places.row_start[own] + places.column[other]

        self._shapes = [(stage.nodes, stage.size, edges[-1] - edge) for stage, edge in zip(stages, edges, strict=False)]
        self._shapes[0] = (stages[0].nodes, stages[0].size, stages[0].size)
        self._sparse: SparseBorder | None = None
        if stages[1:]:
            in_border = (stage_of[first] == 0) & (stage_of[second] > 0)
            positions[:, in_border] = self._lay_out_border(own[:, in_border], other[:, in_border], places)
        self._edges = list(accumulate(map(prod, self._shapes), initial=0))
        products = values[left].take(first, axis=1) * values[right].take(second, axis=1)
        self._to_rows = with_equal_rows(products, positions, self._edges[-1])
        self._from_rows = self._to_rows.T

    def _lay_out_border(self, own: Indices, other: Indices, places: Places) -> Indices:
        """Put the first stage's border after all the panels, and give the positions of these pairs of effects."""
        stages = self.pattern.plan.stages
        nodes, size, _ = self._shapes[0]
        width = self._shapes[1][-1]
        start = sum(map(prod, self._shapes))
        if is_better_sparse(stages, own, other):
            self._sparse = SparseBorder(stages, own, other)
            self._shapes.append((self._sparse.entries, size, 1))
            return start + self._sparse.positions(own, other)
        require_memory(4.0 * nodes * size * width, "Its two largest grouping factors cross too densely.")
        self._shapes.append((nodes, size, width))
        return start + own.astype(int) * width + places.column[other] - size

    @property
    def size(self) -> int:
        """How many numbers Z′WZ takes."""
        return self._edges[-1]

    @property
    def has_separate_levels(self) -> bool:
        """Whether no two levels share a row or a covariance."""
        slots = self.pattern.plan.slots
        is_one_level_a_row = self.pattern.random.nnz == self.pattern.rows * slots[0][1].width
        return len(slots) == 1 and slots[0][1].count == 1 and is_one_level_a_row and not any(self.pattern.relations)

    @property
    def takes_batches(self) -> bool:
        """If not, every batch must be of one."""
        return self._sparse is None

    @cached_property
    def work(self) -> float:
        """About how many floating-point operations a factorisation takes."""
        dense = sum(2.0 * nodes * size * width**2 for nodes, size, width in self._shapes)
        return dense + (self._sparse.work if self._sparse else 0)

    def _parts(self, entries: Floats) -> list[Floats]:
        """Views of (batch × size) as the panels, and then the first stage's border."""
        return [
            entries[:, start : start + prod(shape)].reshape(-1, *shape)
            for start, shape in zip(self._edges, self._shapes, strict=False)
        ]

    def cross_products(self, weights: Floats) -> CrossProducts:
        """For a batch of weights (batch × rows)."""
        parts = self._parts(np.ascontiguousarray((self._from_rows @ weights.T).T))
        if len(parts) == 1:
            return CrossProducts(parts, None, self._links)
        border = parts.pop()
        coupling = self._sparse.coupling(border) if self._sparse else _DenseBorder(border, self._links[0])
        return CrossProducts(parts, coupling, self._links)

    def leverages(self, factorisation: Factorisation) -> Floats:
        """zᵢ′Kzᵢ (batch × rows), from a factorisation of this map's cross-products."""
        assert isinstance(factorisation, Elimination)
        posterior = factorisation.pivots[0].posterior
        later = factorisation.inverse.panels
        quadratic = factorisation.inverse.quadratics[0]
        if quadratic is None:
            return (self._to_rows @ posterior.reshape(len(posterior), -1).T).T
        entries = np.empty((len(posterior), self.size))
        own, *panels, border = self._parts(entries)
        own[...] = posterior + product(posterior, product(quadratic, posterior))
        # An entry between two stages stands for its mirror image too.
        border[...] = -2 * factorisation.pivots[0].coupling.border_of_inverse(posterior)  # type: ignore[union-attr]
        for panel, inverse in zip(panels, later, strict=True):
            panel[...] = inverse
            panel[..., panel.shape[-2] :] *= 2
        return (self._to_rows @ entries.T).T

    def level_blocks(self, weights: Floats) -> list[Floats]:
        """Each level's own block of Z′WZ, for several columns of weights (batch × rows × columns).

        There is an array (batch × levels × width × width × columns) for each of `Plan.slots`.
        """
        batch, _, columns = weights.shape
        blocks = []
        for matrix, (_, slots) in zip(self._to_levels, self.pattern.plan.slots, strict=True):
            blocks.append(times_batch(matrix, weights).reshape(batch, -1, slots.width, slots.width, columns))
        return blocks

    @cached_property
    def _to_levels(self) -> list[sparse.sparray]:
        pattern = self.pattern
        plan = pattern.plan
        if self.has_separate_levels and not plan.iterative:
            return [self._from_rows]
        values = pattern.random.data.reshape(pattern.rows, -1)
        effects = pattern.random.indices.reshape(values.shape)
        matrices: list[sparse.sparray] = []
        for by_level in pattern.by_level(pattern.by_stage(np.arange(pattern.effects).reshape(1, -1, 1))):
            width = by_level.shape[-2]
            rank = np.full(pattern.effects, -1)  # Each effect's place among this factor's.
            rank[by_level.ravel()] = np.arange(by_level.size)
            entries = np.flatnonzero(rank[effects[0]] >= 0)
            # A factor of width 1 may give a row several levels.
            first = entries if width == 1 else entries.repeat(width)
            second = entries if width == 1 else np.tile(entries, width)
            positions = rank[effects[:, first]] * width + rank[effects[:, second]] % width
            products = values[:, first] * values[:, second]
            matrices.append(with_equal_rows(products, positions, by_level.size * width).T)
        return matrices


class IterativeReweighting(Reweighting):
    """The iterative solver keeps its own map, and estimates its own leverages."""

    takes_batches = False
    work = 0.0

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def cross_products(self, weights: Floats) -> CrossProducts:
        return cross_products(self.pattern, weights[0])

    def leverages(self, factorisation: Factorisation) -> Floats:
        return factorisation.leverages()


class PairedReweighting(IterativeReweighting):
    """For pairs of rows, where the plan has a sparse Cholesky factor in place of stages."""

    def __init__(self, pattern: Pattern, pairs: tuple[Indices, Indices]) -> None:
        self.pattern = pattern
        self._left = pattern.random[pairs[0]]
        self._right = pattern.random[pairs[1]]

    def cross_products(self, weights: Floats) -> CrossProducts:
        return from_gram(self.pattern.plan, self._left.T @ (sparse.diags_array(weights[0]) @ self._right))

    def leverages(self, factorisation: Factorisation) -> Floats:
        return factorisation.conditional_products(self._left, self._right)[None]


def reweighting_of(pattern: Pattern, pairs: tuple[Indices, Indices] | None = None) -> Reweighting:
    if not pattern.plan.iterative:
        return Reweighting(pattern, pairs)
    return IterativeReweighting(pattern) if pairs is None else PairedReweighting(pattern, pairs)


class _DenseBorder(DenseCoupling):
    """Keeps B K, which the gradient in Σ and the leverages both need."""

    def quadratic(self, inverse: Sequence[Floats]) -> Floats:
        self._with_inverse = self.times_inverse(self.border, inverse)
        return product(self._with_inverse, self.border.mT)

    def border_of_inverse(self, posterior: Floats) -> Floats:
        """M B K, for the K that `quadratic` was given."""
        return product(posterior, self._with_inverse)


def times_batch(matrix: sparse.sparray, vectors: Floats) -> Floats:
    """A sparse matrix times each member of a batch (batch × rows × columns)."""
    batch, rows, columns = vectors.shape
    if batch == 1:
        return (matrix @ vectors[0])[None]
    wide = matrix @ vectors.swapaxes(0, 1).reshape(rows, batch * columns)
    return np.ascontiguousarray(wide.reshape(-1, batch, columns).swapaxes(0, 1))
