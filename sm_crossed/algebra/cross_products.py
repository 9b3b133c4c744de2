"""Z′WZ, laid out as the stages of the elimination read it."""

import numpy as np
from scipy import sparse

from ..support import costs
from ..support.arrays import Floats, Indices
from ..support.record import record
from .coupling import Coupling, Link, links_between
from .first_coupling import first_coupling
from .pattern import Pattern
from .plan import Plan
from .sparse_products import SparseProducts, split_gram, with_equal_rows
from .stage import edges_of, panel_columns


@record
class CrossProducts:
    """A panel for each stage (batch × nodes × size × columns), and its `links` to the later stages.

    The first stage's panel holds its diagonal blocks alone, and `coupling` has the rest.
    For an iterative plan every panel does, the batch is of one, and `sparse` has the rest.
    """

    panels: list[Floats]
    coupling: Coupling | None
    links: list[list[Link]]
    sparse: SparseProducts | None = None


def cross_products(pattern: Pattern, weights: Floats | None = None) -> CrossProducts:
    """Under one weight for each row, which may be negative."""
    if pattern.summation:
        return _for_iterating(*pattern.summation.products(weights))
    random = pattern.random
    stages = pattern.plan.stages
    values = random.data.reshape(pattern.rows, -1)  # rows × entries
    if weights is not None:
        values = values * weights[:, None]
    if len(stages) == 1 and stages[0].size == stages[0].slots[0].width == values.shape[1]:
        # All of a row's values belong to one block.
        size = stages[0].size
        return CrossProducts([(pattern.transposed @ values).reshape(1, -1, size, size)], None, [[]])
    unweighted = random.data.reshape(values.shape)
    return from_gram(pattern.plan, _gram(unweighted, values, random.indices.reshape(values.shape), pattern.effects))


def _gram(left: Floats, right: Floats, effects: Indices, count: int) -> sparse.csc_array:
    """L′R, for two matrices with `count` columns whose values (rows × entries) are in the same `effects`.

    A sparse product reads rows in no order, so many rows are halved until they fit in the cache.
    """
    rows, entries = effects.shape
    if effects.size > max(costs.ENTRIES_PER_GRAM, 4 * count * entries):
        top = slice(None, rows // 2)
        bottom = slice(rows // 2, None)
        upper = _gram(left[top], right[top], effects[top], count)
        return upper + _gram(left[bottom], right[bottom], effects[bottom], count)
    return with_equal_rows(left, effects, count).T @ with_equal_rows(right, effects, count)


def from_gram(plan: Plan, gram: sparse.csc_array) -> CrossProducts:
    """From any symmetric matrix (effects × effects) that is zero wherever the plan needs it to be."""
    if plan.iterative:
        return _for_iterating(*split_gram(plan, sparse.csr_array(gram)))
    stages = plan.stages
    starts = plan.starts
    edges = edges_of(stages)
    in_panel = panel_columns(stages)
    panels = []
    coupling = None
    for index, stage in enumerate(stages):
        # By symmetry, the stage's columns of `gram` are also its rows.
        pointers = gram.indptr[starts[index] : starts[index + 1] + 1]
        columns = gram.indices[pointers[0] : pointers[-1]]
        values = gram.data[pointers[0] : pointers[-1]]
        is_kept = columns >= starts[index] if index else columns < starts[1]
        kept = np.flatnonzero(is_kept)
        kept_pointers = np.searchsorted(kept, pointers - pointers[0])
        width = edges[-1] - edges[index] if index else stage.size
        panel = np.zeros((stage.nodes * stage.size, width))
        rows = np.repeat(np.arange(len(panel)), np.diff(kept_pointers))
        panel[rows, in_panel[columns[kept]] - edges[index]] = values[kept]
        panels.append(panel.reshape(1, stage.nodes, stage.size, width))
        if index == 0 and len(stages) > 1:
            border_pointers = pointers - kept_pointers.astype(pointers.dtype)
            entries = (values[~is_kept], columns[~is_kept] - int(starts[1]), border_pointers)
            border = sparse.csr_array(entries, (len(panel), starts[-1] - starts[1]))
            coupling = first_coupling(stages, panels[0], border)
    links = [links_between(stage.ancestors, stages[index + 1 :]) for index, stage in enumerate(stages[1:], 1)]
    return CrossProducts(panels, coupling, [[], *links])


def _for_iterating(blocks: list[Floats], rest: SparseProducts) -> CrossProducts:
    return CrossProducts([stack[None] for stack in blocks], None, [], rest)
