"""Look for better optima than those that have been found: when there is reason to, and from where.

One reason is that a factor's small and large levels favour different variances.
Take one principal axis of Σ, and hold every other effect at its mode. Level j then has a size nⱼ
and a sum of residuals sⱼ along that axis, and as a function of the variance v the deviance is

    Σⱼ log(1 + nⱼv) − Σⱼ sⱼ² v / (1 + nⱼv) / σ².

It falls as v grows wherever the *excess*, the sums' observed spread over their expected one,

    R(v) = Σⱼ sⱼ² / (1 + nⱼv)² / σ²  ÷  Σⱼ nⱼ / (1 + nⱼv),

is over 1. While R only falls, there is one mode. So the sign of a second is that R rises somewhere
near 1. Levels of like size are pooled, so the whole curve costs one pass over the levels.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property

import numpy as np

from ..algebra.factorisation import CrossProducts
from ..algebra.pattern import Pattern
from ..covariance import ReducedRank, spectrum
from ..covariance.factored import Penalty
from ..support import Floats, Indices, Mask, record
from ..support.blocks import diagonal, runs
from .space import Charts, Space, SpaceObjective
from .trust_region import CERTIFIED_GAIN, Minimum, minimise

# With fewer levels than this beyond its size, a block may have several modes.
FEW_LEVELS = 10
# A model that can run so many starts side by side is small: they cost it little more than one.
MOST_STARTS = 32
LEAST_STARTS = 3
# Each start costs about a whole refit in a batch, which is full already, and under a reduced rank.
FEW_STARTS = 8
# Small and large levels whose spreads differ by more than this ratio may favour different covariances.
MOST_DISAGREEMENT = 4
# The least eigenvalue of a factor's scaled Z′Z, for columns that count as orthogonal.
ORTHOGONAL = 0.5
# And for columns that determine each other. Large variances gain nothing there, but rounding error.
COLLINEAR = 1e-11
# The deviance is convex wherever Σ is under twice the levels' own covariance (Zwiernik, Uhler and
# Richards 2017). A level with less misfit than at that edge leaves no room for a better mode.
MOST_MISFIT = 0.5 - np.log(0.5) - 1
# A start keeps this share of each variance's sampling noise.
CLEARANCE = 1e-4
# A reduced rank's last axis is swapped for each of so many others.
SWAPPED_AXES = 2
# Other starts are followed only until it is clear which is best.
ROUGH_GAIN = 1e-5
ROUGH_STEPS = 60
# A longer first step may pass over the mode that a start was meant to find.
FIRST_RADIUS = 0.3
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
        fixed = slots.by_level(self.pattern.by_stage(self.fixed[None])[stage])[0]  # levels × width × columns
        flat = fixed.reshape(len(fixed), -1)
        by_column = (modes @ flat).reshape(*axes.shape, -1)
        taken = (axes[:, :, None] @ by_column)[:, :, 0]  # The regression's coefficients (batch × axes × columns).
        spread = (axes[..., None] * taken[:, :, None]).reshape(*axes.shape[:2], -1)
        taken_sums = spread @ flat.T  # Its sums by level.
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


def best_minimum(
    objective: SpaceObjective,
    found: Minimum,
    levels: Levels | None,
    capacity: int,
    on_step: Callable[[], object],
    most_steps: int,
) -> Minimum:
    """Each member's minimum, or a lower one if other starts lead to it.

    `levels` describes the random terms at the minima, if there are any. `capacity` is how many states
    are worth evaluating side by side. The objective is given `members` that repeat.
    """
    with np.errstate(all="ignore"):  # A column of zeros has a curve of NaN, which raises no doubt.
        starts, owners = other_starts(objective.space, found.states, levels, capacity)
    to_beat = found.value - CERTIFIED_GAIN
    values = to_beat.copy()
    states = found.states.copy()
    rough_steps = min(most_steps, ROUGH_STEPS)
    for batch in runs(len(starts), capacity):
        own = owners[batch]
        ends = minimise(objective, starts[batch], on_step, rough_steps, FIRST_RADIUS, members=own, tolerance=ROUGH_GAIN)
        for owner, value, state in zip(own, ends.value, ends.states, strict=True):
            if value < values[owner]:
                values[owner] = value
                states[owner] = state
    members = np.flatnonzero(values < to_beat)
    if not len(members):
        return found
    better = minimise(objective, states[members], on_step, most_steps, members=members)
    merged = deepcopy(found).after(better.steps)
    for name in ("states", "value", "gain", "certified"):
        getattr(merged, name)[members] = getattr(better, name)
    return merged


def other_starts(space: Space, optima: Floats, levels: Levels | None, capacity: int) -> tuple[Floats, Indices]:
    """Starts for each of the `optima` that there is reason to doubt, and the member that each belongs to."""
    doubts = _Doubts(space, optima)
    if levels is not None:
        for factor in range(len(levels.pattern.plan.slots)):
            doubts.check_structure(levels, factor)
            doubts.check_sizes(levels, factor)
        # This doubt would fall on every member of a batch, and multiply its cost for very little.
        if len(optima) == 1:
            doubts.blocks[:, : len(levels.pattern.terms)] |= _has_few_unequal_levels(levels, capacity >= MOST_STARTS)
        doubts.swap_axes(levels.gradient)
    has_rank = any(isinstance(block.structure, ReducedRank) for block in space.blocks)
    most = MOST_STARTS if len(optima) == 1 and not has_rank else FEW_STARTS
    doubts.scatter(min(4 + 4 * space.width, most, max(capacity, LEAST_STARTS)))
    return np.concatenate(doubts.starts), np.concatenate(doubts.owners)


class _Doubts:
    """Which `blocks` (members × blocks) are in doubt, and the starts so far, with the members that own them."""

    def __init__(self, space: Space, optima: Floats) -> None:
        self.space = space
        self.optima = optima
        self.covariance = space.covariance(optima)
        self.charts = space.charts(optima)
        self.starts = [optima[:0]]
        self.owners = [np.arange(0)]
        self.independence = np.ones(len(space.blocks))
        self.blocks = np.zeros((len(optima), len(space.blocks)), dtype=bool)
        for position, block in enumerate(space.blocks):
            if block.structure.shares_correlations:  # On a boundary, a shared correlation could change unseen.
                self.blocks[:, position] = spectrum(block.of(self.covariance))[1][:, -1] ** 2 < 1e-6 * block.noise

    def _positions(self, columns: slice) -> list[int]:
        """Of the blocks that lie in some columns of Σ."""
        firsts = [block.columns.start for block in self.space.blocks]
        return [position for position, first in enumerate(firsts) if columns.start <= first < columns.stop]

    def swap_axes(self, gradient: Floats) -> None:
        """Too few axes can take up one part of the variation or another, so try those that a reduced rank left out."""
        for position, block in enumerate(self.space.blocks):
            if not isinstance(block.structure, ReducedRank):
                continue
            self.blocks[:, position] = len(self.optima) == 1  # A few scattered starts find what the swaps miss.
            rank = block.structure.rank
            axes, sds = spectrum(block.of(self.covariance))
            factor = (axes * sds[:, None])[..., :rank]
            left_out = axes[..., rank:]
            wanted = left_out @ spectrum(-left_out.mT @ block.of(gradient) @ left_out)[0]  # The steepest comes first.
            for axis in range(min(SWAPPED_AXES, wanted.shape[-1])):
                factor[..., -1] = wanted[..., axis] * sds[:, rank - 1, None]
                covariance = self.covariance.copy()
                block.of(covariance)[...] = factor @ factor.mT
                self.starts.append(self.space.inside(self.space.states(covariance, self.space.rest(self.optima)), 0.05))
                self.owners.append(np.arange(len(self.optima)))

    def check_structure(self, levels: Levels, factor: int) -> None:
        """Doubt a factor whose structure fits badly enough to offer more than one compromise."""
        own = self._positions(levels.pattern.plan.slots[factor][1].columns)
        structures = [self.space.blocks[position].structure for position in own]
        if (len(own) == 1 and structures[0].is_saturated) or all(isinstance(one, Penalty) for one in structures):
            return
        independence = levels.independence(factor)
        if independence > COLLINEAR:
            self.independence[own] = independence
        # Uncorrelated effects of orthogonal columns cannot stand in for each other.
        if independence < ORTHOGONAL or any(structure.shares_correlations for structure in structures):
            self.blocks[:, own] |= levels.misfit(factor)[:, None] > MOST_MISFIT

    def check_sizes(self, levels: Levels, factor: int) -> None:
        """Doubt a factor whose small and large levels disagree, and start where its curves point."""
        columns = levels.pattern.plan.slots[factor][1].columns
        curves = levels.curves(factor, self.charts)
        if curves is None:
            return
        members, numbers, variances = curves.other_variances()
        is_doubted = np.isin(np.arange(len(self.optima)), members)
        if columns.stop - columns.start > 1:
            # One axis can hide what another would show, by taking up the small levels' spread.
            is_doubted |= curves.disagreement() > MOST_DISAGREEMENT
        self.blocks[:, self._positions(columns)] |= is_doubted[:, None]
        if not len(members):
            return
        # Each start differs from its member's optimum in the variance along one principal axis.
        axes = self.charts.axes[members, :, columns.start + numbers]  # starts × width
        changes = variances - self.charts.sds[members, columns.start + numbers] ** 2
        covariance = self.covariance[members] + changes[:, None, None] * axes[:, :, None] * axes[:, None]
        states = self.space.states(covariance, self.space.rest(self.optima[members]))
        self.starts.append(self.space.inside(states, CLEARANCE))
        self.owners.append(members)

    def scatter(self, count: int) -> None:
        """Add `count` starts for each doubted member, which differ from its optimum in the doubted blocks."""
        space = self.space
        members = np.flatnonzero(self.blocks.any(axis=1))
        if not len(members):
            return
        owners = members.repeat(count)
        scattered = space.covariance(scattered_starts(space, self.optima[:1], count))
        covariance = self.covariance[owners]
        for position, block in enumerate(space.blocks):
            # Nearly collinear columns need large variances that nearly cancel.
            stretch = self.independence[position] ** -(np.arange(count) % 3 / 2)
            others = np.tile(stretch[:, None, None] * block.of(scattered), (len(members), 1, 1))
            is_doubted = self.blocks[owners, position]
            block.of(covariance)[is_doubted] = others[is_doubted]
        self.starts.append(space.states(covariance, space.rest(self.optima[owners])))
        self.owners.append(owners)


def _has_few_unequal_levels(levels: Levels, is_small: bool) -> Mask:
    """For each term. With few levels, or a few dominant ones, chance alone can make a second mode."""
    pattern = levels.pattern
    counts = effective_counts(pattern, levels.grams)
    evenness = counts / pattern.levels
    is_few = np.array([counts[term.columns].min() < FEW_LEVELS + term.structure.size for term in pattern.terms])
    is_few &= [term.levels > 1 or not isinstance(term.structure, Penalty) for term in pattern.terms]  # A smooth.
    if is_small:
        return np.full(len(is_few), is_few.any() and evenness.min() < 1 - 1e-9)
    # Each start costs a fit here, so it takes more to warrant them.
    return is_few & [evenness[term.columns].min() < 0.5 for term in pattern.terms]


def scattered_starts(space: Space, optimum: Floats, count: int) -> Floats:
    """One Σ near zero, one large, and the rest of random sizes and directions: always the same ones.

    The unbounded parameters are those of `optimum` (1 × state).
    """
    random = np.random.default_rng(0)
    sds = 10 ** random.uniform(-1.7, 1, (count, space.width, 1))
    sds[0] = 1e-3
    sds[1] = 3
    roots = random.normal(size=(count, space.width, space.width)) * sds / max(space.width, 1) ** 0.5
    rest = np.repeat(space.rest(optimum), count, axis=0)
    return space.inside(space.states(roots @ roots.mT, rest), CLEARANCE)


def may_have_branches(pattern: Pattern, products: CrossProducts, capacity: int, others: int = 0) -> bool:
    """Whether a profile is worth searching from several starts, which only a small model can afford.

    Away from the optimum, modes arise more easily. Each of some `others`, a family's parameters, costs a level.
    """
    if capacity < MOST_STARTS:
        return False
    counts = effective_counts(pattern, level_grams(pattern, products)) - others
    for term in pattern.terms:
        is_few = pattern.width > 1 and counts[term.columns].min() < FEW_LEVELS + term.structure.size
        if is_few or (term.structure.shares_correlations and not term.structure.homogeneous):
            return True
    return False
