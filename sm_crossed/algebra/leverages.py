"""Each fitted row's zᵢ′Kzᵢ, from the entries of K that lie on the stages' pattern."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ..support.arrays import Floats, Indices
from ..support.blocks import product
from .coupling import DenseCoupling, block_rows
from .pattern import Pattern
from .pivot import Pivot
from .stage import edges_of, panel_columns

NUMBERS_PER_CHUNK = 1e6


def leverages(pattern: Pattern, first: Pivot, later_panels: Sequence[Floats]) -> Floats | None:
    """Batch × rows, from K's panels for the later stages. None if the first stage's border is too awkward for that."""
    stages = pattern.plan.stages
    values = pattern.random.data.reshape(pattern.rows, -1)  # rows × entries
    effects = pattern.random.indices.reshape(values.shape)
    if first.coupling is None:
        return _from_panels(pattern, [first.posterior], values, effects)
    if isinstance(first.coupling, DenseCoupling):
        panel, _ = first.coupling.inverse_panel(first.posterior, later_panels)
        return _from_panels(pattern, [panel, *later_panels], values, effects)
    if len(stages) > 2 or stages[1].nodes > 1:
        return None
    (border,) = first.coupling.matrices()
    members = zip(first.posterior, later_panels[0], strict=True)
    return np.array([_across_border(border, posterior, panel[0], values, effects) for posterior, panel in members])


def _from_panels(pattern: Pattern, panels: Sequence[Floats], values: Floats, effects: Indices) -> Floats:
    """K's entry for two effects is in the row of the earlier one. A column of `effects` keeps to one stage."""
    plan = pattern.plan
    stage_of_entry = np.searchsorted(plan.starts, effects[0], side="right") - 1
    edges = edges_of(plan.stages)
    columns = panel_columns(plan.stages)[effects]
    order = np.argsort(stage_of_entry)
    total = np.zeros((len(panels[0]), len(values)))
    for rank, one in enumerate(order):
        stage = stage_of_entry[one]
        flat = panels[stage].reshape(len(total), -1)
        row_starts = (effects[:, one] - plan.starts[stage]) * panels[stage].shape[-1] - edges[stage]
        inner = flat.take(row_starts + columns[:, one], axis=1) * values[:, one]
        for other in order[rank + 1 :]:
            inner += flat.take(row_starts + columns[:, other], axis=1) * (2 * values[:, other])
        total += inner * values[:, one]
    return total


def _across_border(
    border: sparse.csr_array, posterior: Floats, inverse: Floats, values: Floats, effects: Indices
) -> Floats:
    """With a sparse border B to one dense block, whose part of K is `inverse`.

    A row (u, v) has the leverage u′Mu + (v − B′Mu)′ K (v − B′Mu). B K is formed for a few nodes at a time.
    """
    nodes, size, _ = posterior.shape
    is_first = effects[0] < nodes * size
    order = np.argsort(effects[:, is_first][:, 0], kind="stable")
    first_effects = effects[order][:, is_first]
    first_values = values[order][:, is_first]
    later_effects = effects[order][:, ~is_first] - nodes * size
    later_values = values[order][:, ~is_first]
    regression = block_rows(posterior, np.arange(nodes), nodes) @ border  # M B
    own_blocks = posterior.copy()  # M + M B K B′ M
    between = np.empty((len(values), size, later_values.shape[1]))  # M B K, at each row's effects
    step = int(NUMBERS_PER_CHUNK // (size * len(inverse))) + 1
    for start in range(0, nodes, step):
        part = regression[start * size : (start + step) * size]
        spread = part @ inverse
        by_node = spread.reshape(-1, size, len(inverse))
        own_blocks[start : start + step] += product(by_node, part.toarray().reshape(by_node.shape).mT)
        rows = slice(*np.searchsorted(first_effects[:, 0], [start * size, (start + step) * size]))
        between[rows] = spread[first_effects[rows, :, None] - start * size, later_effects[rows, None]]
    own = own_blocks.reshape(-1, size)[first_effects[:, :, None], first_effects[:, None] % size]
    later = inverse[later_effects[:, :, None], later_effects[:, None]]
    total = np.empty(len(values))
    total[order] = (
        np.einsum("ri,rij,rj->r", first_values, own, first_values)
        - 2 * np.einsum("ri,rij,rj->r", first_values, between, later_values)
        + np.einsum("ri,rij,rj->r", later_values, later, later_values)
    )
    return total
