"""Each level's Zⱼ′V⁻¹Zⱼ, whose sum is the gradient of the log determinant, from probes or from a Cholesky factor.

For a level with net cross-products D and shrinkage N = (I + DΣ)⁻¹, that block is ND − N H N′. Here H is the level's
block of O K O′, and O its cross-products with the later effects, apart from its own.
For related levels, the block that is wanted is that of A Z′V⁻¹Z = Σ⁻¹ K R.
"""

import numpy as np

from ...support.arrays import Floats
from ...support.blocks import product
from ..sparse_products import block_diagonal
from .cholesky import Cholesky
from .probes import Probes
from .remainder import Remainder


def exact_precisions(remainder: Remainder, cholesky: Cholesky, border_blocks: Floats) -> list[Floats]:
    """A stack of blocks (levels × width × width) for each stage. `border_blocks` are the first stage's H."""
    plan = remainder.plan
    found = []
    if plan.eliminated:
        shrinkage = remainder.first_shrinkage
        found.append(product(shrinkage, remainder.first_cross - product(border_blocks, shrinkage.mT)))
    left = block_diagonal(remainder.score_blocks)
    right = remainder.net_matrix @ remainder.scaling
    for stage, span in zip(plan.later_stages, plan.later_spans, strict=True):
        found.append(cholesky.diagonal_blocks(left[span], right[span], stage.size))
    return [(blocks + blocks.mT) / 2 for blocks in found]


class SampledPrecisions:
    """`blocks` has a stack (levels × width × width) for each stage.

    `deviations` (sets × Σ's shape) are those of each set's estimate of the gradient from their mean.
    """

    def __init__(self, remainder: Remainder, probes: Probes, width: int) -> None:
        self._remainder = remainder
        self._shrinkages = [remainder.first_shrinkage] if remainder.plan.eliminated else []
        self.blocks = [product(shrinkage, remainder.first_cross) for shrinkage in self._shrinkages]
        later = zip(remainder.own_blocks, remainder.scaling_blocks, remainder.relations, strict=True)
        for cross, scaling, relation in later:
            shrinkage = np.eye(cross.shape[-1]) - product(cross, product(scaling, scaling.mT))
            self._shrinkages.append(shrinkage)
            self.blocks.append(np.zeros(cross.shape) if relation else product(shrinkage, cross))

        for blocks, (left, right) in zip(self.blocks, self._sides(probes.solver.root, probes.solver.root), strict=True):
            blocks -= _outer(left, right)
        by_set = np.zeros((probes.sets, width, width))
        for sample in probes:
            sides = self._sides(sample.left, sample.right)
            for stage, blocks, (left, right) in zip(remainder.plan.stages, self.blocks, sides, strict=True):
                blocks -= _outer(left, right) / probes.sets
                own = by_set[:, stage.own_columns, stage.own_columns]
                np.subtract.at(own, sample.sets, np.einsum("lic,ljc->cij", left, right))
        self.blocks = [(blocks + blocks.mT) / 2 for blocks in self.blocks]
        self.deviations = by_set - by_set.mean(axis=0)

    def _sides(self, left: Floats, right: Floats) -> list[tuple[Floats, Floats]]:
        """For each stage, the two factors (levels × width × columns) of what left · right′ in T⁻¹ takes away."""
        remainder = self._remainder
        plan = remainder.plan
        columns = left.shape[1]
        effects = remainder.scaling @ np.hstack([left, right])
        through_border = remainder.border @ effects
        net = remainder.net_times(effects, through_border)
        off_diagonal = net - remainder.own @ effects
        parts = [through_border] if plan.eliminated else []
        parts += [off_diagonal[span] for span in plan.later_spans]
        sides = []
        for shrinkage, part in zip(self._shrinkages, parts, strict=True):
            both = part.reshape(*shrinkage.shape[:2], -1)  # levels × width × (2 · columns)
            if shrinkage.shape[-1] == 1:
                both *= shrinkage  # In place, since this is the largest array of a step.
            else:
                both = product(shrinkage, both)
            sides.append((both[..., :columns], both[..., columns:]))
        for index, (span, to_scores) in enumerate(zip(plan.later_spans, remainder.score_blocks, strict=True)):
            if remainder.relations[index]:
                shape = (*to_scores.shape[:2], columns)
                scores = product(to_scores, left[span].reshape(shape))
                sides[plan.eliminated + index] = (-scores, net[span, columns:].reshape(shape))
        return sides


def _outer(left: Floats, right: Floats) -> Floats:
    return np.einsum("lic,ljc->lij", left, right)
