"""Z′WZ, laid out as the stages of the elimination read it."""

import numpy as np
from scipy import sparse

from ..support.arrays import Floats
from ..support.record import record
from .coupling import Coupling, Link, links_between
from .pattern import Pattern
from .plan import Plan
from .sparse_coupling import first_coupling
from .stage import edges_of, panel_columns


@record
class CrossProducts:
    """A panel for each stage (batch × nodes × size × columns), and its `links` to the later stages.

    The first stage's panel holds its diagonal blocks alone, and `coupling` has the rest.
    """

    panels: list[Floats]
    coupling: Coupling | None
    links: list[list[Link]]


def cross_products(pattern: Pattern, weights: Floats | None = None) -> CrossProducts:
    """Under one weight for each row, which may be negative."""
    random = pattern.random
    stages = pattern.plan.stages
    values = random.data.reshape(pattern.rows, -1)  # rows × entries
    if weights is not None:
        values = values * weights[:, None]
    if len(stages) == 1 and stages[0].size == stages[0].slots[0].width == values.shape[1]:
        # All of a row's values belong to one block.
        size = stages[0].size
        return CrossProducts([(pattern.transposed @ values).reshape(1, -1, size, size)], None, [[]])
    weighted = sparse.csr_array((values.ravel(), random.indices, random.indptr), random.shape)
    return from_gram(pattern.plan, pattern.transposed @ weighted)


def from_gram(plan: Plan, gram: sparse.csc_array) -> CrossProducts:
    """From any symmetric matrix (effects × effects) that is zero wherever the plan needs it to be."""
    stages, starts = plan.stages, plan.starts
    edges = edges_of(stages)
    in_panel, panels, coupling = panel_columns(stages), [], None
    for index, stage in enumerate(stages):
        pointers = gram.indptr[starts[index] : starts[index + 1] + 1]
        columns, values = gram.indices[pointers[0] : pointers[-1]], gram.data[pointers[0] : pointers[-1]]
        inside = columns >= starts[index] if index else columns < starts[1]
        kept = np.flatnonzero(inside)
        kept_pointers = np.searchsorted(kept, pointers - pointers[0])
        panel = np.zeros((stage.nodes * stage.size, edges[-1] - edges[index] if index else stage.size))
        rows = np.repeat(np.arange(len(panel)), np.diff(kept_pointers))
        panel[rows, in_panel[columns[kept]] - edges[index]] = values[kept]
        panels.append(panel.reshape(1, stage.nodes, stage.size, -1))
        if index == 0 and stages[1:]:
            parts = values[~inside], columns[~inside] - int(starts[1]), pointers - kept_pointers.astype(pointers.dtype)
            coupling = first_coupling(stages, panels[0], sparse.csr_array(parts, (len(panel), starts[-1] - starts[1])))
    links = [links_between(stage.ancestors, stages[i + 1 :]) if i else [] for i, stage in enumerate(stages)]
    return CrossProducts(panels, coupling, links)
