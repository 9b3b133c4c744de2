"""The traces tr(V⁻¹VₛV⁻¹Vₜ) of the exact Hessian, without forming Z′V⁻¹Z.

They are minus the second derivatives of log|V|. Each stage contributes its own, along the changes that the earlier
stages' parameters make to its panel. Arrays here have a parameter axis before the batch axis.
"""

from collections.abc import Sequence

import numpy as np

from ..support.arrays import Floats
from ..support.blocks import level_sum, product
from .coupling import DenseCoupling
from .pattern import Pattern
from .pivot import Pivot
from .stage import PerLevel

# Up to this many effects a level, a table of all pairs of their entries is small.
NARROW = 6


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
    changes: list[Floats] = []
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
        if pivot.coupling:
            fresh = pivot.coupling.downdates(-product(pivot.shrinkage.mT, per_level.times(pivot.shrinkage)))
            changes = [np.concatenate(pair) for pair in zip(changes, fresh, strict=True)] if index else fresh
        earlier = np.concatenate([earlier, own])
    return (total + total.mT) / 2


def level_traces(directions: Floats, precisions: Floats, gradients: Floats) -> Floats:
    """Σⱼ tr(QⱼEₛGⱼEₜ) over one factor's levels, batch axis first. A wide factor's levels share their mean Q."""
    (batch, count, width, _), levels = directions.shape, precisions.shape[1]
    if width > NARROW:
        left, right = directions @ level_sum(precisions)[:, None], level_sum(gradients)[:, None] @ directions
        used = np.count_nonzero(precisions[0].trace(0, 1, 2)) or 1  # The other levels are padding.
        return left.reshape(batch, count, -1) @ right.reshape(batch, count, -1).mT / used
    pairs = precisions.reshape(batch, levels, -1).mT @ gradients.reshape(batch, levels, -1)
    pairs = pairs.reshape(batch, width, width, width, width).swapaxes(2, 3).reshape(pairs.shape)
    flat = directions.reshape(batch, count, -1)
    return flat @ pairs @ flat.mT


def _inner(left: Floats, right: Floats) -> Floats:
    """Σ leftₛ ∘ rightₜ over all of a batch member's entries."""
    left, right = (array.reshape(*array.shape[:2], -1).swapaxes(0, 1) for array in (left, right))
    return left @ right.mT


def _own_products(pivot: Pivot, directions: PerLevel, quadratic: Floats | None) -> Floats:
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
    size, coupling = pivot.stage.size, pivot.coupling
    cross_change = change[..., :size]
    weighted = product(pivot.posterior, cross_change)
    among = _inner(weighted, weighted.mT)
    shrunk = product(pivot.shrinkage, cross_change)
    passed_on = []
    if isinstance(coupling, DenseCoupling):
        regression = product(pivot.posterior, coupling.border)
        explained = product(cross_change, regression)
        net = change[..., size:] - explained
        spread = coupling.times_inverse(net, inverse)
        among += 2 * _inner(product(pivot.posterior, net), spread)
        both = product(spread, coupling.border.mT)
        shrunk = shrunk - product(pivot.shrinkage, both + both.mT)
        half = net + explained / 2
        pairs = zip(coupling.cross(half, regression), coupling.cross(regression, half), strict=True)
        passed_on = [first + second for first, second in pairs]
    gradients = np.zeros((*change.shape[:2], width, width))
    pivot.stage.add_level_sums(gradients, shrunk, pivot.shrinkage)
    return among, gradients, passed_on
