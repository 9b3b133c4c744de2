"""Whether a factor's small and large levels favour different variances, which gives a second mode.

Take one principal axis of Σ, and hold every other effect at its mode. Level j then has a size nⱼ
and a sum of residuals sⱼ along that axis, and as a function of the variance v the deviance is

    Σⱼ log(1 + nⱼv) − Σⱼ sⱼ² v / (1 + nⱼv) / σ².

It falls as v grows wherever the *excess*, the sums' observed spread over their expected one,

    R(v) = Σⱼ sⱼ² / (1 + nⱼv)² / σ²  ÷  Σⱼ nⱼ / (1 + nⱼv),

is over 1. While R only falls, there is one mode. So the sign of a second is that R rises somewhere
near 1. Levels of like size are pooled, so the whole curve costs one pass over the levels.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..algebra.factorisation import CrossProducts
from ..algebra.pattern import Pattern
from ..covariance import spectrum
from ..support.blocks import diagonal
from ..support.types import Floats, Indices, record
from .space import Charts

# Levels whose sizes are all within this ratio cannot disagree.
ALIKE = 1.5
# Each class of levels is half the size of the one before, which makes R's terms constants.
CLASSES = 24
_SIZES = 0.75 * 0.5 ** np.arange(CLASSES)  # As shares of the largest.
_VARIANCES = 2.0 ** np.arange(-3, CLASSES + 2)  # Times the largest size.
_SHRINKAGE = 1 / (1 + np.outer(_SIZES, _VARIANCES))  # classes × variances
# The other effects are not really known, so R counts as near 1 within this factor.
NEAR = 2.0
LEAST_RISE = 1.01
# A start lies this factor past the end of a rise, since the true barrier may lie a little further.
BEYOND = 3.0
# Where R is smaller than this, the variance is too large to matter.
LEAST_EXCESS = 0.2


@record
class Levels:
    """What a batch of optima leaves in each level, under the weights W of the `products`.

    `scores` (batch × effects) is Z′W times the conditional residuals, so that the modes are Σ times it.
    `fixed` (effects × columns) is Z′WX, for an X that is orthonormal under W.
    If σ² is estimated and Σ is relative to it, σ² is `residual_sum` (batch) over `degrees`.
    `gradient` is the deviance's in Σ, with the entries between any two columns of one factor.
    Factors are numbered as in `Plan.slots`.
    """

    pattern: Pattern
    products: CrossProducts
    scores: Floats
    fixed: Floats
    gradient: Floats
    residual_sum: Floats | None = None
    degrees: float = 1.0

    @cached_property
    def grams(self) -> list[Floats]:
        return level_grams(self.pattern, self.products)

    @cached_property
    def _scores_by_level(self) -> list[Floats]:
        """For each of `Plan.slots` (batch × levels × width)."""
        return [own[..., 0] for own in self.pattern.by_level(self.pattern.by_stage(self.scores[..., None]))]

    def independence(self, factor: int) -> float:
        """The least eigenvalue of a factor's scaled Z′Z: 1 for orthogonal columns, and 0 for collinear ones."""
        gram = self.grams[factor][0].sum(axis=0)
        is_used = gram.diagonal() > 0
        lengths = np.sqrt(np.where(is_used, gram.diagonal(), np.inf))
        _, sds = spectrum(gram / np.outer(lengths, lengths) + np.diag(~is_used))
        return sds[-1] ** 2

    def misfit(self, factor: int) -> Floats:
        """For each member, the deviance that a level would lose if the factor's covariance could be any matrix.

        It is infinite for related levels, where it is not known.
        """
        scores = self._scores_by_level[factor]
        stage, slots = self.pattern.plan.slots[factor]
        if self.pattern.relations[stage] is not None:
            return np.full(len(scores), np.inf)
        observed = scores.mT @ scores
        if self.residual_sum is not None:
            observed *= self.degrees / self.residual_sum[:, None, None]
        expected = self.gradient[:, slots.columns, slots.columns] + observed
        axes, sds = spectrum(expected, 1e-300)
        # Along an axis that the data say nothing about, the ratio counts as 1.
        is_informed = sds > 1e-7 * sds[:, :1]
        whitening = axes * (is_informed / sds)[:, None]
        whitened = whitening.mT @ observed @ whitening
        diagonal(whitened)[...] += ~is_informed
        ratios = spectrum(whitened, 1e-300)[1] ** 2  # Of observed to expected squares.
        return (ratios - np.log(ratios) - 1).sum(axis=-1)

    def curves(self, factor: int, charts: Charts) -> "Curves | None":
        """None if the factor's levels are all alike in size, or are related and so have no curves of their own."""
        stage, slots = self.pattern.plan.slots[factor]
        if self.pattern.relations[stage] is not None:
            return None
        axes = charts.axes[:, slots.columns, slots.columns].mT  # batch × axes × width
        variances = charts.sds[:, slots.columns, None] ** 2  # batch × axes × 1
        squares = (axes[..., None] * axes[:, :, None]).reshape(len(axes), slots.width, -1)
        grams = self.grams[factor]
        sizes = squares @ grams.reshape(*grams.shape[:2], -1).mT  # batch × axes × levels
        largest = sizes.max(axis=-1, keepdims=True)
        is_used = sizes > largest * _SIZES[-1]
        if not (is_used & (ALIKE * sizes < largest)).any():
            return None
        scores = axes @ self._scores_by_level[factor].mT
        modes = variances * scores
        sums = scores + sizes * modes  # Of the residuals, with this axis's modes put back.
        # With no variance on this axis, the fixed effects would take up part of its modes.
        fixed = slots.by_level(self.pattern.by_stage(self.fixed[None])[stage])[0]
        taken, taken_sums = _fixed_share(modes, axes, fixed)
        sizes = np.where(is_used, sizes, largest)
        classes = np.log2(largest / sizes).astype(int)
        counts = _pooled(is_used, classes)
        between = _pooled(is_used * (sums - taken_sums) ** 2 / sizes, classes)
        scale = np.ones(1)
        if self.residual_sum is not None:
            # The penalised sum of squares, if this axis had no variance.
            total = self.residual_sum[:, None] + np.vecdot(modes, sums) - np.vecdot(taken, taken)
            within = np.maximum(total - between.sum(axis=-1), 0)
            scale = (within[..., None] + between @ _SHRINKAGE) / self.degrees
        return Curves(counts, between, scale, largest, variances)


@record
class Curves:
    """R, for each member and each principal axis of one factor, on a grid of variances.

    `counts` and `between` (batch × axes × classes) are the number of levels and their Σ sⱼ²/nⱼ.
    `scale` is σ² at each variance. `largest` and `present` (batch × axes × 1) are the largest size,
    and the variance at the optimum.
    """

    counts: Floats
    between: Floats
    scale: Floats
    largest: Floats
    present: Floats

    @cached_property
    def _spread(self) -> Floats:
        return (self.between * _SIZES) @ _SHRINKAGE**2

    @cached_property
    def excess(self) -> Floats:
        """R (batch × axes × variances)."""
        return self._spread / self.scale / ((self.counts * _SIZES) @ _SHRINKAGE)

    def other_variances(self) -> tuple[Indices, Indices, Floats]:
        """A variance past each rise of R, on the side away from the present one, with its member and axis."""
        excess = self.excess
        least = np.minimum.accumulate(excess, axis=-1)
        is_rising = (excess > LEAST_RISE * least) & (excess > 1 / NEAR) & (least < NEAR)
        is_rising[..., 1:] &= excess[..., 1:] > excess[..., :-1]
        turn = is_rising[..., :-1].astype(int) - is_rising[..., 1:]  # 1 at a rise's top, and -1 at its foot.
        beyond = _VARIANCES[:-1] / self.largest * BEYOND**turn
        members, axes, points = np.nonzero(turn * (beyond - self.present) > 0)
        return members, axes, beyond[members, axes, points]

    def disagreement(self) -> Floats:
        """For each member, the largest ratio between two sizes' spreads, each over what Σ predicts for it.

        As v grows, R's weights pass from the larger levels to the smaller.
        """
        expected = self.counts * (1 + _SIZES * self.largest * self.present)
        ratios = self._spread / ((expected * _SIZES) @ _SHRINKAGE**2)
        is_plausible = self.excess > LEAST_EXCESS
        highest = ratios.max(axis=-1, where=is_plausible, initial=0)
        lowest = ratios.min(axis=-1, where=is_plausible, initial=np.inf)
        return (highest / lowest).max(axis=-1)


def _pooled(values: Floats, classes: Indices) -> Floats:
    """Sums over the levels in each class: from batch × axes × levels, to batch × axes × classes."""
    batch, axes, _ = values.shape
    keys = np.arange(batch * axes).reshape(batch, axes, 1) * CLASSES + classes.clip(0, CLASSES - 1)
    return np.bincount(keys.ravel(), values.ravel(), batch * axes * CLASSES).reshape(batch, axes, CLASSES)


def level_grams(pattern: Pattern, products: CrossProducts) -> list[Floats]:
    """Each level's Zⱼ′WZⱼ, for each of `Plan.slots` (batch × levels × width × width)."""
    grams = []
    for stage, slots in pattern.plan.slots:
        own = products.panels[stage][..., slots.rows, slots.rows]
        pairs = own.reshape(*own.shape[:2], slots.count, slots.width, slots.count, slots.width)
        grams.append(np.einsum("bnlilj->bnlij", pairs).reshape(len(own), -1, slots.width, slots.width))
    return grams


def effective_counts(pattern: Pattern, grams: Sequence[Floats]) -> Floats:
    """Kish's count for each column of Σ: fewer than its levels if some of them dominate."""
    counts = pattern.levels.copy()
    for (_, slots), own in zip(pattern.plan.slots, grams, strict=True):
        sizes = own[0].diagonal(0, -2, -1).T  # width × levels
        squares = np.vecdot(sizes, sizes)
        # A column of zeros, as for a time that no row has, gives no reason for doubt, and keeps its levels.
        np.divide(sizes.sum(axis=1) ** 2, squares, out=counts[slots.columns], where=squares > 0)
    return counts


def _fixed_share(modes: Floats, axes: Floats, fixed: Floats) -> tuple[Floats, Floats]:
    """The regression on X of each axis's part of the response: its coefficients, and its sums by level.

    `modes` is batch × axes × levels, and `fixed` is levels × width × columns.
    """
    flat = fixed.reshape(len(fixed), -1)
    by_column = (modes @ flat).reshape(*axes.shape, -1)
    coefficients = (axes[:, :, None] @ by_column)[:, :, 0]  # batch × axes × columns
    spread = (axes[..., None] * coefficients[:, :, None]).reshape(*axes.shape[:2], -1)
    return coefficients, spread @ flat.T
