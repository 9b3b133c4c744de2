"""The first stage's cross-products B when most of them are zero.

B is constant there, so B′MB is a linear map of M, and a table of that map is built once. Nodes with equal diagonal
cross-products have equal M and share the table's rows. A node that meets many levels is cheaper as a dense border,
and one with several effects and no equals is cheaper with its pairs gathered anew at each step.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from ..support.arrays import Floats, Indices, Mask
from ..support.blocks import diagonal, mirror
from ..support.limits import require_memory
from ..support.record import record
from .coupling import Coupling, DenseCoupling, links_between
from .scattered_coupling import ScatteredCoupling
from .stage import Stage, edges_of, panel_columns

# Nanoseconds over a typical fit.
COST_OF_PAIR, COST_OF_ENTRY, COST_OF_TABLES = 6, 45, 2e6
COST_OF_FLOP, COST_OF_ELEMENT = 0.17, 40
COST_OF_GATHERING, COST_OF_SPARSE_PRODUCT, COST_OF_SCATTERED_NODE = 40, 20, 5e3
ENTRIES_ALWAYS_ALLOWED, ENTRIES_PER_CROSS_PRODUCT, ENTRIES_PER_CHUNK = 2.5e7, 12, 3e6


@record
class Table:
    """Maps the M of some `nodes`, column by column, to the upper triangle of B′MB in one later `stage`'s panel."""

    nodes: Indices
    stage: int
    matrix: sparse.csr_array


@record
class SparseCoupling:
    stage: Stage
    shapes: Sequence[tuple[int, int, int]]
    parts: list[sparse.csr_array]
    tables: Sequence[Table]
    first_of_kind: Indices
    kind_size: Floats
    untabled: Sequence[tuple[Indices, DenseCoupling | ScatteredCoupling]]

    def downdates(self, middle: Floats) -> list[Floats]:
        batch = middle.shape[:-3]
        halves: dict[int, Floats] = {}
        for table in self.tables:
            part = _apply(table.matrix.T, np.moveaxis(middle[..., table.nodes, :, :], -1, -3).reshape(*batch, 1, -1, 1))
            halves[table.stage] = np.add(part, halves[table.stage], out=part) if table.stage in halves else part
        panels = [part.reshape(*batch, *shape) for part, shape in zip(halves.values(), self.shapes, strict=False)]
        for panel in panels:
            diagonal(mirror(panel[..., : panel.shape[-2]]))[...] *= 2
        for nodes, coupling in self.untabled:
            rest = coupling.downdates(middle[..., nodes, :, :])
            panels = [np.add(a, b, out=a) for a, b in zip(panels, rest, strict=True)] if panels else rest
        return panels

    def quadratic(self, inverse: Sequence[Floats]) -> Floats:
        batch, size = inverse[0].shape[:-3], self.stage.size
        half = np.zeros((*batch, self.stage.nodes, size, size))
        panels = [np.ascontiguousarray(panel)[..., None] for panel in inverse]
        for table in self.tables:
            part = _apply(table.matrix, panels[table.stage].reshape(*batch, 1, -1, 1))
            half[..., table.nodes, :, :] += np.moveaxis(part.reshape(*batch, size, -1, size), -3, -1)
        half = half.take(self.first_of_kind, axis=-3) / self.kind_size
        result = half + half.mT
        for nodes, coupling in self.untabled:
            result[..., nodes, :, :] = coupling.quadratic(inverse)
        return result

    def times(self, vectors: Sequence[Floats]) -> Floats:
        first, *rest = map(_apply, self.parts, vectors)
        return sum(rest, first).reshape(*first.shape[:-2], self.stage.nodes, self.stage.size, -1)

    def transposed_times(self, vectors: Floats) -> list[Floats]:
        return [
            _apply(part.T, vectors).reshape(*vectors.shape[:-3], nodes, size, -1)
            for part, (nodes, size, _) in zip(self.parts, self.shapes, strict=True)
        ]

    def matrices(self) -> list[sparse.csr_array]:
        return self.parts


def _apply(matrix: sparse.sparray, blocks: Floats) -> Floats:
    """A sparse matrix times the stacked blocks of each member of a batch."""
    *batch, _, _, columns = blocks.shape
    tall = blocks.reshape(-1, matrix.shape[1], columns).swapaxes(0, 1).reshape(matrix.shape[1], -1)
    return (matrix @ tall).reshape(matrix.shape[0], -1, columns).swapaxes(0, 1).reshape(*batch, -1, columns)


def first_coupling(stages: Sequence[Stage], own: Floats, cross: sparse.csr_array) -> Coupling:
    """The cheapest form of B, given as `cross`, with a row for each effect of the first stage's `own` blocks."""
    stage, later = stages[0], stages[1:]
    edges = edges_of(later)
    shapes = [(s.nodes, s.size, edges[-1] - edge) for s, edge in zip(later, edges, strict=False)]
    border_columns = cross
    if any(s.nodes > 1 for s in later):
        border_columns = sparse.csr_array(
            (cross.data, panel_columns(later)[cross.indices], cross.indptr), (cross.shape[0], edges[-1])
        )

    def dense_coupling(nodes: Indices) -> DenseCoupling:
        require_memory(3.0 * len(nodes) * stage.size * edges[-1], "Its two largest grouping factors cross too densely.")
        rows = border_columns if len(nodes) == stage.nodes else border_columns[_rows_of(nodes, stage.size)]
        border = rows.toarray().reshape(1, len(nodes), stage.size, edges[-1])
        return DenseCoupling(border, links_between([of_node[nodes] for of_node in stage.ancestors], later))

    dense_cost = stage.size * edges[-1] * (3 * COST_OF_FLOP * edges[-1] + COST_OF_ELEMENT)
    dense_cost += COST_OF_ELEMENT * stage.size * sum(size * width for nodes, size, width in shapes if nodes > 1)
    if dense_cost * stage.nodes < COST_OF_TABLES:
        return dense_coupling(np.arange(stage.nodes))
    costs = np.minimum(dense_cost, _scattered_costs(stage, later, cross))
    kinds, entries, tabled = _kinds_to_table(own, cross, costs, sum(map(np.prod, shapes)))
    scattered = ~tabled[kinds] & (costs < dense_cost)
    # The sparse product fills a panel of its own, which the nodes must repay.
    scattered &= (dense_cost - costs)[scattered].sum() > COST_OF_TABLES + 2 * COST_OF_ELEMENT * edges[-1] ** 2
    if not (tabled.any() or scattered.any()):
        return dense_coupling(np.arange(stage.nodes))
    starts = np.cumsum([0, *(s.nodes * s.size for s in later)])
    parts = [cross[:, starts[i] : starts[i + 1]] for i in range(len(later))] if later[1:] else [cross]
    chunks = np.cumsum(entries * tabled) // max(ENTRIES_PER_CHUNK, shapes[-1][1] ** 2 / 2)
    tables = [
        table
        for chunk in np.unique(chunks[tabled])
        for table in _tables(np.flatnonzero((tabled & (chunks == chunk))[kinds]), kinds, stage.size, parts, shapes)
    ]
    untabled: list[tuple[Indices, DenseCoupling | ScatteredCoupling]] = []
    if len(nodes := np.flatnonzero(scattered)):
        untabled.append((nodes, ScatteredCoupling(cross[_rows_of(nodes, stage.size)], stage.size)))
    if len(nodes := np.flatnonzero(~tabled[kinds] & ~scattered)):
        untabled.append((nodes, dense_coupling(nodes)))
    _, first, counts = np.unique(kinds, return_index=True, return_counts=True)
    sharing = first[kinds], counts[kinds, None, None].astype(float)
    return SparseCoupling(stage, shapes, parts, tables, *sharing, untabled)


def _rows_of(nodes: Indices, size: int) -> Indices:
    return (nodes[:, None] * size + np.arange(size)).ravel()


def _scattered_costs(stage: Stage, later: Sequence[Stage], cross: sparse.csr_array) -> Floats:
    if later[1:] or later[0].nodes > 1:
        return np.full(stage.nodes, np.inf)
    met = np.diff(cross.indptr).reshape(stage.nodes, stage.size).max(axis=1).astype(float)
    handicap = 2.5 if stage.size == 1 else 1  # For those, a dense border has symmetric products at half the cost.
    return COST_OF_SCATTERED_NODE + handicap * met**2 * (COST_OF_GATHERING + COST_OF_SPARSE_PRODUCT * stage.size)


def _kinds_to_table(
    own: Floats, cross: sparse.csr_array, costs: Floats, panel_entries: int
) -> tuple[Indices, Floats, Mask]:
    """Each node's kind, each kind's size in a table, and the kinds for which it beats the nodes' other `costs`."""
    nodes, size = own.shape[-3:-1]
    fingerprints = own.reshape(nodes, -1) @ np.random.default_rng(0).uniform(1, 2, size**2)
    kinds = np.unique(fingerprints, return_inverse=True)[1]
    pairs = np.bincount(kinds, np.diff(cross.indptr[::size]) ** 2.0)
    entries = np.minimum(pairs, size**2 * float(panel_entries)) / 2 + 1
    saving = np.bincount(kinds, costs) - COST_OF_PAIR * pairs - COST_OF_ENTRY * entries
    order = np.argsort(-saving / entries)
    tabled = np.empty(len(order), dtype=bool)
    tabled[order] = np.cumsum(entries[order]) <= max(ENTRIES_ALWAYS_ALLOWED, ENTRIES_PER_CROSS_PRODUCT * cross.nnz)
    tabled &= saving > 0
    return kinds, entries, tabled & (saving[tabled].sum() > COST_OF_TABLES)


def _tables(
    nodes: Indices, kinds: Indices, size: int, parts: list[sparse.csr_array], shapes: Sequence[tuple[int, int, int]]
) -> Iterator[Table]:
    _, first, kind = np.unique(kinds[nodes], return_index=True, return_inverse=True)
    rows = [part[_rows_of(nodes, size)] for part in parts]
    for index, (_, block, width) in enumerate(shapes):
        # One sparse product sums each kind's pairs: its rows are (kind, effect, later effect), and only those in use.
        left, effects = rows[index].tocoo(), rows[index].shape[1]
        keys, key = np.unique(
            (kind[left.row // size] * size + left.row % size) * effects + left.col, return_inverse=True
        )
        by_key = sparse.csr_array((left.data, (key, left.row // size)), shape=(len(keys), len(nodes)))
        onward = sparse.hstack([_within_node(part, s[1]) for part, s in zip(rows[index:], shapes[index:], strict=True)])
        key_starts = np.searchsorted(keys, np.arange(len(first) * size + 1) * effects)
        onward, effect = onward.tocsr(), keys % effects
        by_column = [
            _upper_triangle(by_key @ onward[column::size], effect, block, width, key_starts, effects)
            for column in range(size)
        ]
        yield Table(nodes[first], index, sparse.vstack(by_column, format="csr") if size > 1 else by_column[0])


def _within_node(part: sparse.csr_array, size: int) -> sparse.csr_array:
    return sparse.csr_array((part.data, part.indices % size, part.indptr), shape=(part.shape[0], size))


def _upper_triangle(
    sums: sparse.csr_array, effect: Indices, block: int, width: int, key_starts: Indices, effects: int
) -> sparse.csr_array:
    """Regroup the rows of `sums` into table rows. The diagonal is halved, so that adding the transpose completes it."""
    index_type = sparse.get_index_dtype(maxval=max(effects * width, sums.nnz))
    counts = np.diff(sums.indptr)
    beyond = sums.indices - np.repeat((effect % block).astype(index_type), counts)
    sums.data[beyond == 0] /= 2
    kept = np.flatnonzero(beyond >= 0)
    pointers = np.searchsorted(kept, sums.indptr).astype(index_type)
    places = sums.indices[kept].astype(index_type) + np.repeat((effect * width).astype(index_type), np.diff(pointers))
    return sparse.csr_array((sums.data[kept], places, pointers[key_starts]), (len(key_starts) - 1, effects * width))
