"""The traces tr(V⁻¹VₛV⁻¹Vₜ) of the exact Hessian, without forming Z′V⁻¹Z.

They are minus the second derivatives of log|V|. Each stage contributes its own, along the changes that the earlier
stages' parameters make to its panel. Arrays here have a parameter axis before the batch axis.
"""

from collections.abc import Sequence

import numpy as np

from ..support import costs
from ..support.arrays import Floats
from ..support.blocks import level_sum, product
from .border import DenseBorder
from .pattern import Pattern
from .pivot import Pivot
from .stage import PerLevel, sum_levels


def trace_products(
    pattern: Pattern,
    pivots: Sequence[Pivot],
    inverse: Sequence[Floats],
    quadratics: Sequence[Floats | None],
    directions: Floats,
) -> Floats:
    """`inverse` and `quadratics` are `Elimination.inverse`. `directions` is ∂Σ/∂θ (batch × parameters × Σ's shape)."""
    batch, count = directions.shape[:2]
    total = np.zeros((batch, count, count))
    changes: list[Floats] = []  # In each later panel, along the earlier parameters.
    earlier = np.empty(0, dtype=int)
    for index, (pivot, own) in enumerate(zip(pivots, pattern.parameters_by_stage, strict=True)):
        own_directions = directions[:, own].swapaxes(0, 1)
        per_level = PerLevel(pivot.stage, own_directions)
        total[:, own[:, None], own] += _own_products(pivot, per_level, quadratics[index])
        if index:
            among, gradients, passed_on = _inherited_products(pivot, changes.pop(0), inverse[index:], pattern.width)
            total[:, earlier[:, None], earlier] += among
            mixed = -np.einsum("sbij,tbij->bst", own_directions, gradients)
            total[:, own[:, None], earlier] += mixed
            total[:, earlier[:, None], own] += mixed.mT
            changes = [change - part for change, part in zip(changes, passed_on, strict=True)]
        if pivot.border:
            fresh = pivot.border.downdates(-product(pivot.shrinkage.mT, per_level.times(pivot.shrinkage)))
            changes = [np.concatenate(pair) for pair in zip(changes, fresh, strict=True)] if index else fresh
        earlier = np.concatenate([earlier, own])
    return (total + total.mT) / 2


def level_traces(directions: Floats, precisions: Floats, gradients: Floats) -> Floats:
    """Σⱼ tr(QⱼEₛGⱼEₜ) over one factor's levels, batch axis first. A wide factor's levels share their mean Q."""
    batch, count, width, _ = directions.shape
    levels = precisions.shape[1]
    if width > costs.NARROW_FACTOR:
        left = directions @ level_sum(precisions)[:, None]
        right = level_sum(gradients)[:, None] @ directions
        used = np.count_nonzero(precisions[0].trace(0, 1, 2)) or 1  # The other levels are padding.
        return left.reshape(batch, count, -1) @ right.reshape(batch, count, -1).mT / used
    pairs = precisions.reshape(batch, levels, -1).mT @ gradients.reshape(batch, levels, -1)
    pairs = pairs.reshape(batch, width, width, width, width).swapaxes(2, 3).reshape(pairs.shape)
    flat = directions.reshape(batch, count, -1)
    return flat @ pairs @ flat.mT


def _inner(left: Floats, right: Floats) -> Floats:
    """Σ leftₛ ∘ rightₜ over all of a batch member's entries."""
    left = left.reshape(*left.shape[:2], -1).swapaxes(0, 1)
    right = right.reshape(*right.shape[:2], -1).swapaxes(0, 1)
    return left @ right.mT


def _own_products(pivot: Pivot, directions: PerLevel, quadratic: Floats | None) -> Floats:
    """The traces for pairs of this stage's own parameters, as if they changed no later panel."""
    precision = product(pivot.shrinkage, pivot.cross)
    left = directions.times(precision)
    if quadratic is None:
        return _inner(left, left.mT)
    net = precision - 2 * product(pivot.shrinkage, product(quadratic, pivot.shrinkage.mT))
    return _inner(left, directions.transposed_after(net))


def _inherited_products(
    pivot: Pivot, change: Floats, inverse: Sequence[Floats], width: int
) -> tuple[Floats, Floats, list[Floats]]:
    """Along changes to this stage's panel: their own traces, the changes in its gradient, and in the later panels."""
    size = pivot.stage.size
    border = pivot.border
    cross_change = change[..., :size]
    weighted = product(pivot.posterior, cross_change)
    among = _inner(weighted, weighted.mT)
    shrunk = product(pivot.shrinkage, cross_change)
    passed_on = []
    if isinstance(border, DenseBorder):
        regression = product(pivot.posterior, border.values)
        explained = product(cross_change, regression)
        net = change[..., size:] - explained
        net_inverse = border.times_inverse(net, inverse)
        among += 2 * _inner(product(pivot.posterior, net), net_inverse)
        both = product(net_inverse, border.values.mT)
        shrunk = shrunk - product(pivot.shrinkage, both + both.mT)
        half = net + explained / 2
        pairs = zip(border.cross(half, regression), border.cross(regression, half), strict=True)
        passed_on = [first + second for first, second in pairs]
    by_level = [slots.level_products(shrunk, pivot.shrinkage) for slots in pivot.stage.slots]
    gradients = sum_levels(pivot.stage.slots, by_level, width)
    return among, gradients, passed_on
