"""Z′WZ for weights that change at every step, and the rows' leverages.

Z′WZ is linear in the weights, so one sparse matrix, built once, takes them to all its entries. The transpose of that
matrix takes the same entries of K = (Σ⁻¹ + Z′WZ)⁻¹ to the leverages zᵢ′Kzᵢ.
"""

from collections.abc import Callable, Iterator
from functools import cache, cached_property
from math import prod

import numpy as np
import pandas as pd
from scipy import sparse

from ..support import Floats, Indices, costs, record, require_memory
from ..support.blocks import chunks, product, times_batch, with_equal_rows
from .factorisation import CrossProducts, Factorisation, cross_products, from_gram
from .iterative.solver import Iterative
from .pattern import Pattern
from .plan import Panels
from .routes import crowded_nodes
from .staged.border import TOO_DENSE, BorderEntries, DenseBorder, SparseBorder
from .staged.elimination import Elimination


def combined(*columns: Floats) -> Indices:
    """A code, from 0 up, for each distinct combination of some vectors' values."""
    codes = np.zeros(len(columns[0]), dtype=int)
    for column in columns:
        own, found = pd.factorize(column)
        if len(found) > 1:
            codes = pd.factorize(codes * len(found) + own)[0] if codes.any() else own
    return codes


def examples_of(codes: Indices) -> Indices:
    """The place of one member of each code."""
    places = np.empty(codes.max() + 1, dtype=int)
    places[codes] = np.arange(len(codes))
    return places


@record
class Cells:
    """Pairs of a pattern's rows, `left` and `right`, with the cell of each as its one of `codes`.

    A *cell* is the rows, or the pairs of rows, that have the same effects. Its share of Z′WZ is one dense product.
    """

    pattern: Pattern
    left: Indices
    right: Indices
    codes: Indices

    @classmethod
    def of(cls, pattern: Pattern, pairs: tuple[Indices, Indices] | None) -> "Cells | None":
        """None unless the rows are wide, and the cells large enough to repay their products."""
        effects = pattern.random.indices.reshape(pattern.rows, -1)
        if not costs.WIDE_ROW <= effects.shape[1] == pattern.width:
            return None
        if not pairs and pattern.rows * pattern.width**2 < costs.MANY_ROW_PRODUCTS:
            return None
        # A level's effects are side by side, so the first of each run tells the rest.
        of_rows = combined(effects[:, 0], *effects[:, 1:][:, (np.diff(effects, axis=1) != 1).any(axis=0)].T)
        left, right = pairs or (np.arange(pattern.rows),) * 2
        codes = combined(of_rows[left], of_rows[right]) if pairs else of_rows
        return cls(pattern, left, right, codes) if len(codes) >= costs.LARGE_CELL * (codes.max() + 1) else None

    @cached_property
    def _runs(self) -> Indices:
        """The pairs in runs of one cell and one length (runs × length), with −1 in the places that are left over."""
        counts = np.bincount(self.codes)
        length = int(min(np.median(counts[counts > 0]), costs.LONGEST_RUN))
        padded = -(-counts // length) * length
        runs = np.full(padded.sum(), -1)
        shifts = np.cumsum(padded - counts) - (padded - counts)
        runs[np.arange(len(self.codes)) + shifts.repeat(counts)] = np.argsort(self.codes, kind="stable")
        return runs.reshape(-1, length)

    def _chunks(self) -> Iterator[tuple[Indices, Floats, Floats]]:
        """Some runs, and the values of their left and their right rows (runs × length × entries)."""
        values = self.pattern.random.data.reshape(self.pattern.rows, -1)
        entries = values.shape[1]
        for chunk in chunks(len(self._runs), entries * (self._runs.shape[1] + entries), costs.NUMBERS_IN_CACHE):
            runs = self._runs[chunk]
            left = values.take(self.left[runs], axis=0)
            yield runs, left, left if self.left is self.right else values.take(self.right[runs], axis=0)

    def sums(self, weights: Floats, positions: Indices, size: int) -> Floats:
        """Σₖ wₖ z[leftₖ] z[rightₖ]′, with each cell's entries added at its `positions` (cells × entries²)."""
        total = np.zeros(size)
        padded = np.append(weights, 0)
        for runs, left, right in self._chunks():
            blocks = left.mT @ (right * padded[runs][..., None])
            np.add.at(total, positions[self.codes[runs[:, 0]]].ravel(), blocks.ravel())
        return total

    def forms(self, matrix: Floats, positions: Indices) -> Floats:
        """The transpose of `sums`: z[leftₖ]′ K z[rightₖ] for each pair, from the flat entries of K."""
        found = np.empty(len(self.codes) + 1)
        for runs, left, right in self._chunks():
            blocks = matrix[positions[self.codes[runs[:, 0]]]].reshape(len(runs), left.shape[2], -1)
            found[runs] = np.vecdot(left @ blocks, right)
        return found[:-1]


class Reweighting:
    """The maps for one pattern. Weights may be negative.

    With `pairs` of rows (left, right), there is a weight for each pair, and Z′WZ = Σₖ wₖ z[leftₖ] z[rightₖ]′.
    Both (i, j) and (j, i) must be listed, and only the sum of their two leverages has a meaning.
    """

    def __init__(self, pattern: Pattern, pairs: tuple[Indices, Indices] | None = None) -> None:
        self.pattern = pattern
        values = pattern.random.data.reshape(pattern.rows, -1)  # rows × entries
        left, right = pairs or (slice(None), slice(None))
        first, second, positions = self._lay_out(left, right)
        products = values[left].take(first, axis=1) * values[right].take(second, axis=1)
        self._to_rows = with_equal_rows(products, positions, self.size)
        self._from_rows = self._to_rows.T

    def _lay_out(self, left: Indices | slice, right: Indices | slice) -> tuple[Indices, Indices, Indices]:
        """The pairs of a row's entries that Z′WZ keeps, and their places in it for some pairs of rows."""
        pattern = self.pattern
        self._panels = Panels(pattern.plan.stages, first_is_square=True)
        effects = pattern.random.indices.reshape(pattern.rows, -1)

        # A pair of a row's entries is kept in the panel of the earlier one's stage.
        stage_of = np.searchsorted(pattern.plan.starts, effects[0], side="right") - 1
        first, second = np.nonzero(stage_of[:, None] <= stage_of)
        require_memory(4.0 * len(first) * len(effects[left]), "Its random terms have too many columns for its rows.")
        own = effects[left].take(first, axis=1)  # rows × pairs of entries
        other = effects[right].take(second, axis=1)
        positions = self._panels.row_start[own] + self._panels.column[other]

        self._entries: BorderEntries | None = None  # Those of the first stage's border, if it is sparse.
        self._border_shape: tuple[int, ...] = (0,)
        if len(pattern.plan.stages) > 1:  # The border's values come after all the panels.
            in_border = (stage_of[first] == 0) & (stage_of[second] > 0)
            within = self._lay_out_border(own[:, in_border], other[:, in_border] - int(pattern.plan.starts[1]))
            positions[:, in_border] = self._panels.offsets[-1] + within
        return first, second, positions

    def _sums(self, weights: Floats) -> Floats:
        """Z′WZ (batch × size)."""
        return (self._from_rows @ weights.T).T

    def _forms(self, flat: Floats) -> Floats:
        """The transpose of that map, on matrices that are laid out as Z′WZ is."""
        return (self._to_rows @ flat.T).T

    def _lay_out_border(self, own: Indices, other: Indices) -> Indices:
        """Choose the border's form, and find where among its values the `own` effects meet the `other`, later ones."""
        stages = self.pattern.plan.stages
        first = stages[0]
        later = Panels(stages[1:])
        pairs = (own.ravel() // first.size, other.ravel())
        shape = (first.nodes, len(later.column))
        met = cache(lambda: sparse.csr_array((np.ones(own.size, dtype=bool), pairs), shape))
        is_crowded = crowded_nodes(stages, lambda: np.diff(met().indptr))
        if is_crowded is None:
            self._border_shape = (first.nodes, first.size, later.width)
            require_memory(4.0 * prod(self._border_shape), TOO_DENSE)
            return own.astype(int) * later.width + later.column[other]
        self._entries = BorderEntries(stages, met(), is_crowded)
        self._border_shape = (self._entries.count, first.size)
        return self._entries.numbers[pairs].reshape(own.shape) * first.size + own % first.size

    @property
    def size(self) -> int:
        """How many numbers Z′WZ takes."""
        return self._panels.offsets[-1] + prod(self._border_shape)

    @property
    def has_separate_levels(self) -> bool:
        """Whether no two levels share a row or a covariance."""
        slots = self.pattern.plan.slots
        is_one_level_a_row = self.pattern.random.nnz == self.pattern.rows * slots[0][1].width
        return len(slots) == 1 and slots[0][1].count == 1 and is_one_level_a_row and not any(self.pattern.relations)

    @property
    def takes_batches(self) -> bool:
        """If not, every batch must be of one."""
        return self._entries is None

    def _split(self, flat: Floats) -> tuple[list[Floats], Floats]:
        """Views of (batch × size) as the panels, and as the values of the first stage's border."""
        return self._panels.split(flat), flat[:, self._panels.offsets[-1] :].reshape(len(flat), *self._border_shape)

    def cross_products(self, weights: Floats) -> CrossProducts:
        """For a batch of weights (batch × rows)."""
        panels, values = self._split(np.ascontiguousarray(self._sums(weights)))
        if self._entries:
            return CrossProducts(panels, SparseBorder(self._entries, values[0]))
        return CrossProducts(panels, DenseBorder(values, self.pattern.plan.ancestries[0]) if panels[1:] else None)

    def leverages(self, factorisation: Factorisation) -> Floats:
        """zᵢ′Kzᵢ (batch × rows), from a factorisation of this map's cross-products."""
        assert isinstance(factorisation, Elimination)
        first = factorisation.pivots[0]
        posterior = first.posterior
        later, (quadratic, *_) = factorisation.inverse
        if first.border is None or quadratic is None:
            return self._forms(posterior.reshape(len(posterior), -1))
        flat = np.empty((len(posterior), self.size))  # K, laid out as Z′WZ is.
        (own, *panels), border = self._split(flat)
        own[...] = posterior + product(posterior, product(quadratic, posterior))
        # An entry between two stages stands for its mirror image too.
        border[...] = 2 * first.border.inverse_border(posterior, later)
        for panel, inverse in zip(panels, later, strict=True):
            panel[...] = inverse
            panel[..., panel.shape[-2] :] *= 2
        return self._forms(flat)

    def level_blocks(self, weights: Floats) -> list[Floats]:
        """Each level's own block of Z′WZ, for several columns of weights (batch × rows × columns).

        There is an array (batch × levels × width × width × columns) for each of `Plan.slots`.
        """
        batch, _, columns = weights.shape
        pairs = zip(self._to_levels, (slots.width for _, slots in self.pattern.plan.slots), strict=True)
        return [times_batch(matrix, weights).reshape(batch, -1, width, width, columns) for matrix, width in pairs]

    @cached_property
    def _to_levels(self) -> list[sparse.sparray]:
        pattern = self.pattern
        if self.has_separate_levels and not pattern.plan.iterative:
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


class CellReweighting(Reweighting):
    """For wide terms, such as smooths, whose rows have too many pairs of entries to keep a product for each."""

    def __init__(self, cells: Cells) -> None:
        self.pattern = cells.pattern
        self._cells = cells
        one_each = examples_of(cells.codes)
        first, second, kept = self._lay_out(cells.left[one_each], cells.right[one_each])
        # The entries that Z′WZ does not keep go to one more place.
        self._positions = np.full((len(one_each), self.pattern.width**2), self.size, dtype=np.int32)
        self._positions[:, first * self.pattern.width + second] = kept

    def _sums(self, weights: Floats) -> Floats:
        return np.array([self._cells.sums(own, self._positions, self.size + 1)[:-1] for own in weights])

    def _forms(self, flat: Floats) -> Floats:
        return np.array([self._cells.forms(np.append(own, 0), self._positions) for own in flat])

    def level_blocks(self, weights: Floats) -> list[Floats]:
        pattern = self.pattern
        effects = pattern.random.indices.reshape(pattern.rows, -1)[examples_of(self._cells.codes)]  # cells × entries
        places = np.arange(effects.size * pattern.width).reshape(len(effects), -1)
        batch, rows, columns = weights.shape
        sums = [self._cells.sums(own, places, places.size) for own in weights.mT.reshape(-1, rows)]
        by_cell = np.stack(sums, axis=-1).reshape(*effects.shape, pattern.width, -1)
        blocks = []
        for by_level in pattern.by_level(pattern.by_stage(np.arange(pattern.effects).reshape(1, -1, 1))):
            _, levels, width, _ = by_level.shape
            start = np.isin(effects[0], by_level).argmax()
            own = slice(start, start + width)
            total = np.zeros((levels, width, width, batch * columns))
            np.add.at(total, np.searchsorted(by_level[0, :, 0, 0], effects[:, start]), by_cell[:, own, own])
            blocks.append(np.moveaxis(total.reshape(levels, width, width, batch, columns), 3, 0))
        return blocks


class KindReweighting(CellReweighting):
    """Each weight is a fixed one of `scales`, times a factor that it shares with the pairs of its one of `kinds`.

    An AR(1) series has four kinds, whose cross-products are formed once. A pair's leverage is then its kind's mean,
    which leaves the same every sum of leverages that is weighted as the pairs are.
    """

    def __init__(self, cells: Cells, kinds: Indices, scales: Floats) -> None:
        super().__init__(cells)
        self._kinds = kinds
        self._one_each = examples_of(kinds)
        self._scales = scales[self._one_each]
        self._totals = np.bincount(kinds, scales)
        rows = []
        for own in (np.flatnonzero(kinds == kind) for kind in range(len(self._totals))):
            of_kind = Cells(self.pattern, cells.left[own], cells.right[own], cells.codes[own])
            rows.append(sparse.csr_array(of_kind.sums(scales[own], self._positions, self.size + 1)[None, :-1]))
        self._by_kind = sparse.vstack(rows, format="csr")
        del self._cells, self._positions

    def _sums(self, weights: Floats) -> Floats:
        return (self._by_kind.T @ (weights[:, self._one_each] / self._scales).T).T

    def _forms(self, flat: Floats) -> Floats:
        return ((self._by_kind @ flat.T).T / self._totals)[:, self._kinds]


class IterativeReweighting(Reweighting):
    """The iterative solver keeps its own map, and estimates its own leverages. `pairs` need a Cholesky factor."""

    takes_batches = False

    def __init__(self, pattern: Pattern, pairs: tuple[Indices, Indices] | None = None) -> None:
        self.pattern = pattern
        self._sides = [pattern.random[rows] for rows in pairs or ()]  # Z's left and right rows.

    def cross_products(self, weights: Floats) -> CrossProducts:
        if not self._sides:
            return cross_products(self.pattern, weights[0])
        left, right = self._sides
        return from_gram(self.pattern.plan, left.T @ (sparse.diags_array(weights[0]) @ right))

    def leverages(self, factorisation: Factorisation) -> Floats:
        assert isinstance(factorisation, Iterative)
        (solver,) = factorisation.solvers
        return (solver.conditional_products(*self._sides) if self._sides else solver.leverages())[None]


def reweighting_of(
    pattern: Pattern,
    pairs: tuple[Indices, Indices] | None = None,
    alike: Callable[[], tuple[Indices, Floats]] | None = None,
) -> Reweighting:
    """`alike` gives the kinds and the scales of a `KindReweighting`, if the weights have that form."""
    if pattern.plan.iterative:
        return IterativeReweighting(pattern, pairs)
    cells = Cells.of(pattern, pairs)
    if cells is None:
        return Reweighting(pattern, pairs)
    if alike and (found := alike())[0].max() < costs.MOST_KINDS:
        return KindReweighting(cells, *found)
    return CellReweighting(cells)
