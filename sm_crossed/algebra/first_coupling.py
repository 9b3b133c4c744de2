"""Choose the cheapest form for each node's part of the first stage's border B.

B is constant, so B′MB is a linear map of M, and a table of that map can be built once. Nodes with equal diagonal
cross-products have equal M and share the table's rows. A node that meets many levels is cheaper as a dense border,
and one with several effects and no equals is cheaper with its pairs gathered anew at each step.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

import numpy as np
from scipy import sparse

from ..support import costs
from ..support.arrays import Floats, Indices, Mask
from ..support.limits import require_memory
from .coupling import Coupling, DenseCoupling, links_between
from .scattered_coupling import ScatteredCoupling
from .sparse_coupling import SparseCoupling
from .stage import Stage, edges_of, panel_columns
from .tables import Shape, Table, build_tables, rows_of


def first_coupling(stages: Sequence[Stage], own: Floats, border: sparse.csr_array) -> Coupling:
    """`own` has the first stage's diagonal blocks, and `border` a row for each of its effects."""
    stage, *later = stages
    edges = edges_of(later)
    shapes = [(other.nodes, other.size, edges[-1] - edge) for other, edge in zip(later, edges, strict=False)]
    everyone = np.arange(stage.nodes)
    dense_cost = _dense_cost(stage, shapes)
    if dense_cost * stage.nodes < costs.TABLES:
        return _dense(stages, border, everyone)

    untabled_costs = np.minimum(dense_cost, _scattered_costs(stage, later, border))
    kinds, entries, is_tabled = _kinds_to_table(own, border, untabled_costs, sum(map(prod, shapes)))
    is_scattered = ~is_tabled[kinds] & (untabled_costs < dense_cost)
    # The sparse product fills a panel of its own, which the nodes must repay.
    saving = (dense_cost - untabled_costs)[is_scattered].sum()
    is_scattered &= saving > costs.TABLES + 2 * costs.BORDER_ELEMENT * edges[-1] ** 2
    is_dense = ~is_tabled[kinds] & ~is_scattered
    if is_dense.all():
        return _dense(stages, border, everyone)

    starts = np.cumsum([0, *(other.nodes * other.size for other in later)])
    parts = [border[:, start:stop] for start, stop in pairwise(starts)] if len(later) > 1 else [border]
    chunks = np.cumsum(entries * is_tabled) // max(costs.TABLE_ENTRIES_PER_CHUNK, later[-1].size ** 2 / 2)
    tables: list[Table] = []
    for chunk in np.unique(chunks[is_tabled]):
        is_in_chunk = is_tabled & (chunks == chunk)
        tables += build_tables(everyone[is_in_chunk[kinds]], kinds, stage.size, parts, shapes)
    untabled: list[tuple[Indices, DenseCoupling | ScatteredCoupling]] = []
    if is_scattered.any():
        nodes = everyone[is_scattered]
        untabled.append((nodes, ScatteredCoupling(border[rows_of(nodes, stage.size)], stage.size)))
    if is_dense.any():
        untabled.append((everyone[is_dense], _dense(stages, border, everyone[is_dense])))
    _, first, counts = np.unique(kinds, return_index=True, return_counts=True)
    return SparseCoupling(stage, shapes, parts, tables, first[kinds], counts[kinds, None, None].astype(float), untabled)


def _dense(stages: Sequence[Stage], border: sparse.csr_array, nodes: Indices) -> DenseCoupling:
    stage, *later = stages
    width = edges_of(later)[-1]
    require_memory(3.0 * len(nodes) * stage.size * width, "Its two largest grouping factors cross too densely.")
    rows = border if len(nodes) == stage.nodes else border[rows_of(nodes, stage.size)]
    if any(other.nodes > 1 for other in later):
        rows = sparse.csr_array((rows.data, panel_columns(later)[rows.indices], rows.indptr), (rows.shape[0], width))
    links = links_between([ancestors[nodes] for ancestors in stage.ancestors], later)
    return DenseCoupling(rows.toarray().reshape(1, len(nodes), stage.size, width), links)


def _dense_cost(stage: Stage, shapes: Sequence[Shape]) -> float:
    """For one node. A later stage with several nodes has each one's product summed apart."""
    width = shapes[0][-1]
    summed_apart = sum(size * columns for nodes, size, columns in shapes if nodes > 1)
    return stage.size * (3 * costs.BORDER_FLOP * width**2 + costs.BORDER_ELEMENT * (width + summed_apart))


def _scattered_costs(stage: Stage, later: Sequence[Stage], border: sparse.csr_array) -> Floats:
    """For each node. Only a single dense block can be gathered from."""
    if len(later) > 1 or later[0].nodes > 1:
        return np.full(stage.nodes, np.inf)
    met = np.diff(border.indptr).reshape(stage.nodes, stage.size).max(axis=1).astype(float)
    per_pair = costs.SCATTERED_GATHERING + costs.SCATTERED_PRODUCT * stage.size
    handicap = 2.5 if stage.size == 1 else 1  # For those, a dense border has symmetric products at half the cost.
    return costs.SCATTERED_NODE + handicap * per_pair * met**2


def _kinds_to_table(
    own: Floats, border: sparse.csr_array, other_costs: Floats, panel_entries: int
) -> tuple[Indices, Floats, Mask]:
    """Each node's kind, each kind's size in a table, and the kinds for which it beats the nodes' `other_costs`."""
    nodes, size = own.shape[-3:-1]
    fingerprints = own.reshape(nodes, -1) @ np.random.default_rng(0).uniform(1, 2, size**2)
    kinds = np.unique(fingerprints, return_inverse=True)[1]
    pairs = np.bincount(kinds, np.diff(border.indptr[::size]) ** 2.0)
    entries = np.minimum(pairs, size**2 * float(panel_entries)) / 2 + 1
    saving = np.bincount(kinds, other_costs) - costs.TABLE_PAIR * pairs - costs.TABLE_ENTRY * entries
    room = max(costs.TABLE_ENTRIES_ALLOWED, costs.TABLE_ENTRIES_PER_CROSS_PRODUCT * border.nnz)
    best_first = np.argsort(-saving / entries)
    is_tabled = np.empty(len(entries), dtype=bool)
    is_tabled[best_first] = np.cumsum(entries[best_first]) <= room
    is_tabled &= saving > 0
    return kinds, entries, is_tabled & (saving[is_tabled].sum() > costs.TABLES)
