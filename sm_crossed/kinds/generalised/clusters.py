"""Each level's likelihood by adaptive quadrature (Liu and Pierce, 1994), with its derivatives.

With Σ = LL′ and effects Lu, a cluster's likelihood is the integral of exp g(u), where g = Σℓ − ½u′u and a row's
η is its fixed part plus v′u, with v = L′z. At the mode û, H = −g″ = RR′ and C = R′⁻¹. The nodes are û + Cx.

Where factors are nested, u has a cluster's own effects and then those of the levels around it. As C is triangular, the
sum over the nodes is taken one factor at a time, from the inside (Rabe-Hesketh, Skrondal and Pickles, 2005).
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from ...algebra.pattern import Pattern
from ...families import Outcomes
from ...support import Floats, Indices, Mask, costs, record
from ...support.blocks import runs, times_batch
from .laplace import Modes
from .problem import GeneralisedProblem
from .setup import equal_row_codes

# In one factor, and in all the nested ones.
MOST_EFFECTS = 3
MOST_NESTED_EFFECTS = 4
# A cluster costs about as much as so many rows.
CLUSTER_ROWS = 3


@record
class RowEffects:
    """Each row's effects: their `places` and `values`, both rows × width.

    The innermost factor's come first. `order` has their columns of Σ, and `factors` each factor's part of the width.
    """

    order: Indices
    factors: list[slice]
    places: Indices
    values: Floats


class Runs:
    """Items that lie in runs, whose `codes` count up from zero."""

    def __init__(self, codes: Indices) -> None:
        self.codes = codes
        self._matrix = None
        if codes[-1] + 1 < len(codes):
            self._matrix = sparse.csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1))).tocsr()

    def sums(self, values: Floats) -> Floats:
        """From batch × items × … to batch × runs × …"""
        if self._matrix is None:
            return values
        sums = times_batch(self._matrix, values.reshape(*values.shape[:2], -1))
        return sums.reshape(len(values), -1, *values.shape[2:])

    def pooled(self, values: Floats) -> Floats:
        """Each item's run's sum."""
        return values if self._matrix is None else self.sums(values)[:, self.codes]


class Tier(NamedTuple):
    """One factor in a panel, with its `columns` of u. Its levels are runs of `clusters`, and of `children`: the levels
    of the factor within it, or the clusters again."""

    columns: slice
    children: Runs
    clusters: Runs


@record
class Panel:
    """Clusters of about one size. A short one is filled up with copies of its last row, which have no weight.

    With nested factors, a panel has whole levels of the outermost, and a large innermost level is several clusters.
    """

    rows: Indices  # The problem's (clusters × size).
    outcomes: Outcomes  # The same rows in one run.
    fixed: Floats  # X (clusters × size × columns), and then Z.
    random: Floats
    places: Indices  # Those of the clusters' effects (clusters × width).
    counts: Floats  # How many of the factor's levels each cluster stands for.
    tiers: list[Tier]
    order: Indices  # The effects' columns of Σ.

    @cached_property
    def shares(self) -> Floats:
        """Each cluster's share (clusters × width) of its effects, among the clusters that have them."""
        shares = np.empty(self.places.shape)
        for tier in self.tiers:
            shares[:, tier.columns] = 1 / tier.clusters.pooled(np.ones((1, len(shares), 1)))[0]
        return shares

    def pooled(self, values: Floats) -> Floats:
        """Values for each effect (batch × clusters × … × width), summed over the clusters that have that effect."""
        return np.concatenate([tier.clusters.pooled(values[..., tier.columns]) for tier in self.tiers], axis=-1)


def entry_columns(pattern: Pattern) -> Indices:
    """The column of Σ for each entry of a row of Z."""
    columns = np.zeros(pattern.effects, dtype=int)
    for term in pattern.terms:
        columns[term.places] = np.arange(term.columns.start, term.columns.stop)
    return columns[pattern.random.indices[: pattern.random.indptr[1]]]


def levels_of(pattern: Pattern) -> RowEffects | None:
    """None unless quadrature applies: the factors are nested, with few effects and independent levels, one a row."""
    sizes = {term.columns.start: len(term.places) for term in pattern.terms}
    slots = sorted((slots for _, slots in pattern.plan.slots), key=lambda slots: -sizes[slots.columns.start])
    is_narrow = pattern.width <= (MOST_EFFECTS if len(slots) == 1 else MOST_NESTED_EFFECTS)
    if not is_narrow or any(pattern.relations) or pattern.random.nnz != pattern.rows * pattern.width:
        return None
    order = np.concatenate([np.arange(one.columns.start, one.columns.stop) for one in slots])
    entries = np.argsort(entry_columns(pattern))[order]
    places = pattern.random.indices.reshape(pattern.rows, -1)[:, entries]
    edges = np.cumsum([0, *(one.width for one in slots)]).tolist()
    parents = np.empty(pattern.effects, dtype=places.dtype)
    for inner, outer in pairwise(places.T[edges[:-1]]):
        parents[inner] = outer
        if not np.array_equal(parents[inner], outer):
            return None
    values = pattern.random.data.reshape(places.shape)[:, entries]
    return RowEffects(order, [slice(*pair) for pair in pairwise(edges)], places, values)


def panels_of(problem: GeneralisedProblem, points: int, may_merge: bool, most_rows: float = np.inf) -> list[Panel]:
    """With `may_merge`, a single factor's identical clusters are kept once.

    If there are over `most_rows`, an even sample of the outermost levels stands for them all.
    """
    levels = levels_of(problem.pattern)
    assert levels is not None
    nodes = points**problem.pattern.width
    cluster = levels.places[:, -1]
    sizes = np.bincount(cluster)
    starts = np.cumsum(sizes) - sizes
    by_size = np.argsort(sizes, kind="stable")[np.count_nonzero(sizes == 0) :]
    stride = int(min(len(cluster) // most_rows + 1, len(by_size)))
    sample = by_size[stride // 2 :: stride]
    if len(levels.factors) > 1:
        chosen = np.flatnonzero(np.isin(cluster, sample))
        return list(_nested_panels(problem, levels, nodes, chosen, len(by_size) / len(sample)))
    codes = None  # Equal for rows that differ in nothing but their level.
    if may_merge:
        outcomes = problem.rows
        columns = [outcomes.values, outcomes.trials, outcomes.weights, problem.offset, *outcomes.varying_columns()]
        others = np.column_stack([column for column in columns if isinstance(column, np.ndarray)])
        codes = equal_row_codes([problem.fixed, levels.values, others])
    order = np.argsort(cluster, kind="stable") if codes is None else np.lexsort((codes, cluster))

    panels = []
    for chosen in _alike_in_size(sample, sizes, nodes):
        positions = np.arange(sizes[chosen[-1]])
        is_real = positions < sizes[chosen, None]  # clusters × size
        rows = order[starts[chosen, None] + np.minimum(positions, sizes[chosen, None] - 1)]
        counts = np.full(len(rows), len(by_size) / len(sample))
        if codes is not None:
            padded = np.where(is_real, codes[rows], -1)
            whole = padded.view(np.dtype((np.void, padded[0].nbytes)))  # A cluster's codes, as one item.
            _, first, repeats = np.unique(whole[:, 0], return_index=True, return_counts=True)
            rows = rows[first]
            is_real = is_real[first]
            counts = counts[first] * repeats
        for part in runs(len(rows), max(costs.LARGE_PANEL // (nodes * len(positions)), 1)):
            panels.append(_panel(problem, levels, rows[part], is_real[part], counts[part]))
    return panels


def _nested_panels(
    problem: GeneralisedProblem, levels: RowEffects, nodes: int, rows: Indices, count: float
) -> Iterator[Panel]:
    """For some `rows`, each of which stands for `count`. All clusters have the size that costs least."""
    rows = rows[np.lexsort(levels.places[rows].T)]
    starts = np.flatnonzero(np.diff(levels.places[rows, 0], prepend=-1))  # Of the innermost levels.
    sizes = np.diff(starts, append=len(rows))
    size = min(np.unique(sizes), key=lambda size: np.ceil(sizes / size).sum() * (size + CLUSTER_ROWS))
    level = np.arange(len(starts)).repeat(sizes)
    firsts = np.flatnonzero((np.arange(len(rows)) - starts[level]) % size == 0)  # Of the clusters.
    lasts = (starts + sizes - 1)[level[firsts], None]
    positions = firsts[:, None] + np.arange(size)
    clusters = rows[np.minimum(positions, lasts)]  # clusters × size
    outermost = np.flatnonzero(np.diff(levels.places[clusters[:, 0], -1], prepend=-1))
    # The Hessian holds two copies of its largest array here, so a panel has half as many nodes.
    _, openers = np.unique(2 * outermost * size * nodes // costs.LARGE_PANEL, return_index=True)
    for part in np.split(np.arange(len(clusters)), outermost[openers[1:]]):
        yield _panel(problem, levels, clusters[part], positions[part] <= lasts[part], np.full(len(part), count))


def _alike_in_size(clusters: Indices, sizes: Indices, nodes: int) -> Iterator[Indices]:
    """Split clusters, which are in order of size, so that little of each part is padding."""
    while len(clusters):
        own = sizes[clusters]
        padded = own * np.arange(1, len(own) + 1)
        is_compact = (padded <= 1.25 * np.cumsum(own)) | (padded * nodes <= costs.SMALL_PANEL)
        count = np.flatnonzero(is_compact)[-1] + 1
        yield clusters[:count]
        clusters = clusters[count:]


def _panel(problem: GeneralisedProblem, levels: RowEffects, rows: Indices, is_real: Floats, counts: Floats) -> Panel:
    outcomes = problem.rows.take(rows.ravel())
    if not is_real.all():
        outcomes = replace(outcomes, weights=outcomes.weights_or_one * is_real.ravel())
    places = levels.places[rows[:, 0]]
    tiers = []
    is_unit = np.ones(len(rows), dtype=bool)
    for columns in levels.factors:
        is_first = np.diff(places[:, columns.start], prepend=-1) != 0
        codes = np.cumsum(is_first) - 1
        tiers.append(Tier(columns, Runs(codes[is_unit]), Runs(codes)))
        is_unit = is_first
    return Panel(rows, outcomes, problem.fixed[rows], levels.values[rows], places, counts, tiers, levels.order)


class Rule(NamedTuple):
    """`nodes` for a standard normal, and the logs of their weights over its density's kernel: both nodes × width."""

    points: int
    nodes: Floats
    log_weights: Floats


@cache
def hermite_rule(points: int, width: int) -> Rule:
    line, weights = special.roots_hermitenorm(points)
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights / weights.sum()) + line**2 / 2
    grid = np.array(list(product(range(points), repeat=width)))
    return Rule(points, line[grid], log_weights[grid])


class _Channel(NamedTuple):
    """Some `parameters` move a `predictor` (η is None) by `columns` (batch or 1 × clusters × size × parameters),
    times `multiplier` at each node."""

    parameters: slice
    predictor: int | None
    columns: Floats
    multiplier: Floats | float


class Integrals:
    """For one panel. Arrays begin with batch × clusters, then have any of nodes, rows and effects, in that order.

    `root` is L. The derivatives at the nodes go to this `order`: 1 for the gradient, and 2 for `hessian` too.
    """

    def __init__(
        self,
        problem: GeneralisedProblem,
        panel: Panel,
        outcomes: Outcomes,
        rule: Rule,
        at: Modes,
        root: Floats,
        order: int,
    ) -> None:
        self.panel = panel
        self.rule = rule
        self.shape = (len(root), *panel.rows.shape)
        self.own_count = count = problem.own_count
        self.own_columns = [each.reshape(-1, *panel.rows.shape, count) for each in problem.own_columns(outcomes)]
        self.loadings = panel.random @ root[:, None]  # v
        self.modes = at.scores[:, panel.places, 0] @ root  # û

        linear = at.linear[:, panel.rows.ravel()] + at.remainder[:, panel.rows.ravel()]
        self._at_modes = problem.family.derivatives(outcomes, linear, at.own, 3, 1)
        self.weights = -self.at_modes(2)
        prior = np.eye(root.shape[-1]) * panel.shares[:, None]
        self._root = _inverse_root(prior + self.loadings.mT @ (self.loadings * self.weights[..., None]), panel)
        self.spread = self._root  # C
        self._counted: Mask | bool = True
        if problem.family.has_long_tails and rule.points > 1:
            # Outliers can cancel a mode's curvature, and would then scatter the nodes far beyond the integrand.
            self._counted = (self.weights > 0)[..., None]
            curvature = self.loadings.mT @ (self.loadings * self.weights[..., None] * self._counted)
            self.spread = _inverse_root(prior + curvature, panel)
        self.nodes = self.modes[:, :, None] + rule.nodes @ self.spread.mT  # u

        moves = rule.nodes @ (self.loadings @ self.spread).reshape(-1, rule.nodes.shape[1]).T
        at_nodes = linear + moves.reshape(-1, *linear.shape)
        self._at_nodes = problem.family.derivatives(outcomes, at_nodes, at.own, order, order)
        logs = self.at_nodes(0) @ np.ones(self.shape[-1]) + panel.shares @ rule.log_weights.T
        logs -= (self.nodes**2 @ panel.shares[..., None])[..., 0] / 2
        self._is_valid = np.isfinite(logs)
        outermost = self._integrate(logs)[:, panel.tiers[-1].clusters.codes, 0]
        log_volume = np.vecdot(np.log(self.spread.diagonal(0, -2, -1)), panel.shares)
        self.deviance = -2 * (outermost * panel.shares[:, -1] + log_volume) @ panel.counts

    def _integrate(self, logs: Floats) -> Floats:
        """Sum over each factor's nodes in turn, and find each node's `posterior` share of its cluster's likelihood.

        `_given_outer` and `_joint` have those shares for each factor: batch × levels × own nodes × outer nodes.
        """
        tiers = self.panel.tiers
        self._given_outer = []
        for tier in tiers:
            logs = tier.children.sums(logs)
            logs = logs.reshape(*logs.shape[:2], self.rule.points ** (tier.columns.stop - tier.columns.start), -1)
            highest = np.maximum(logs.max(axis=2), -1e300)
            shares = np.exp(logs - highest[:, :, None])
            totals = shares.sum(axis=2)
            self._given_outer.append(shares / np.maximum(totals, 1)[:, :, None])
            logs = highest + np.log(totals)
        self._joint: list[Floats] = []
        self.posterior = np.ones(logs.shape)
        for tier, given_outer in zip(tiers[::-1], self._given_outer[::-1], strict=True):
            self._joint.insert(0, given_outer * self.posterior[:, :, None])
            self.posterior = self._joint[0].reshape(*given_outer.shape[:2], -1)[:, tier.children.codes]
        return logs

    def at_modes(self, *key: int) -> Floats:
        return self._at_modes[key].reshape(self.shape)

    def at_nodes(self, *key: int) -> Floats:
        """A derivative of the rows' log densities. A node outside the valid means has no share, and counts as 0."""
        values = np.moveaxis(self._at_nodes[key].reshape(-1, *self.shape), 0, 2)
        if key == (0,) or self._is_valid.all():
            return values
        return np.where(self._is_valid[..., None], values, 0.0)

    def expected(self, values: Floats, multiplier: Floats | float = 1.0) -> Floats:
        """The posterior mean over the nodes, of values with one more axis, each times its node's `multiplier`."""
        return ((self.posterior * multiplier)[:, :, None] @ values)[:, :, 0]

    @cached_property
    def gradient(self) -> tuple[Floats, Floats]:
        """The deviance's, in L and in the unbounded parameters. It allows for the nodes' moving with both."""
        loadings = self.loadings
        spread = self.spread
        scores = self.at_nodes(1)
        pooled = self.panel.pooled
        slopes = scores @ loadings - self.nodes * self.panel.shares[:, None]  # g′

        # Through C, and so through H. Exact integration would leave nothing of this, nor of the next part.
        in_spread = (slopes * self.posterior[..., None]).mT @ self.rule.nodes
        in_cholesky = pooled(in_spread.mT @ spread) + np.eye(spread.shape[-1])
        in_curvature = -spread @ through_cholesky(in_cholesky) @ spread.mT
        bent = loadings @ in_curvature * self._counted
        in_weights = np.vecdot(bent, loadings)
        in_linear = -in_weights * self.at_modes(3)

        # Through û, which keeps g′ at zero.
        in_modes = self.expected(slopes) + (in_linear[:, :, None] @ loadings)[:, :, 0]
        adjoint = self._root @ pooled(in_modes[:, :, None] @ self._root).mT
        in_scores = (loadings @ adjoint)[..., 0]
        in_linear -= self.weights * in_scores

        in_loadings = (
            scores.mT @ (self.nodes * self.posterior[..., None])
            + in_linear[..., None] * self.modes[:, :, None]
            + self.at_modes(1)[..., None] * adjoint.mT
            + 2 * self.weights[..., None] * bent
        )
        in_fixed = self._summed((self.expected(scores) + in_linear)[..., None], self.panel.fixed)[:, 0]
        in_own = np.zeros((self.shape[0], self.own_count))
        for index, columns in enumerate(self.own_columns):
            through_nodes = in_scores * self.at_modes(1, index) - in_weights * self.at_modes(2, index)
            in_own += self._summed((self.expected(self.at_nodes(0, index)) + through_nodes)[..., None], columns)[:, 0]
        return -2 * self._summed(in_loadings, self.panel.random).mT, -2 * np.concatenate([in_fixed, in_own], axis=1)

    def hessian(self, root_changes: Floats) -> Floats:
        """The deviance's, by Louis's (1982) identity: right to within the quadrature's own error.

        It is in θ and then the unbounded parameters, as if L moved by `root_changes` (batch × θ × width × width).
        """
        theta = slice(root_changes.shape[1])
        fixed = slice(theta.stop, theta.stop + self.panel.fixed.shape[-1])
        own = slice(fixed.stop, None)
        channels = [_Channel(fixed, None, self.panel.fixed, 1.0)]
        for effect in range(self.nodes.shape[-1]):
            columns = self.panel.random @ root_changes[:, None, :, :, effect].mT
            channels.append(_Channel(theta, None, columns, self.nodes[..., effect]))
        channels += [_Channel(own, index, columns, 1.0) for index, columns in enumerate(self.own_columns)]

        count = theta.stop + self.gradient[1].shape[1]
        size = self.shape[-1]
        # The slopes of g in the parameters are those in each channel's rows, times these rows' moves.
        in_rows = np.empty((len(channels), size, *self.posterior.shape))
        moves = np.zeros((*self.shape[:2], len(channels), size, count))
        total = np.zeros((self.shape[0], count, count))
        for position, one in enumerate(channels):
            np.multiply(np.moveaxis(self.at_nodes(*_key(one)), -1, 0), one.multiplier, out=in_rows[position])
            moves[:, :, position, :, one.parameters] = one.columns
            for other in channels[: position + 1]:
                curvatures = self.expected(self.at_nodes(*_key(one, other)), one.multiplier * other.multiplier)
                block = self._summed(one.columns * curvatures[..., None], other.columns)
                total[:, one.parameters, other.parameters] += block if one is other else 2 * block
        side_by_side = np.moveaxis(in_rows.reshape(-1, *self.posterior.shape), 0, -1)
        slopes = side_by_side @ moves.reshape(*self.shape[:2], -1, count)
        # The slopes' variance is the sum of each factor's, given the nodes of those around it.
        for tier, given_outer, joint in zip(self.panel.tiers, self._given_outer, self._joint, strict=True):
            deviations = tier.children.sums(slopes).reshape(*joint.shape, count)
            slopes = (given_outer.mT[..., None, :] @ deviations.swapaxes(2, 3))[..., 0, :]
            deviations -= slopes[:, :, None]
            counts = self.panel.counts[np.diff(tier.clusters.codes, prepend=-1) > 0]
            deviations *= np.sqrt(joint * counts[:, None, None])[..., None]
            deviations = deviations.reshape(len(total), -1, count)
            total += deviations.mT @ deviations
        return -(total + total.mT)

    def _summed(self, left: Floats, right: Floats) -> Floats:
        """left′ right, summed over the factor's levels."""
        left = left * self.panel.counts[:, None, None]
        length = left.shape[1] * left.shape[2]
        return left.reshape(len(left), length, -1).mT @ right.reshape(*right.shape[:-3], length, right.shape[-1])


def _key(*channels: _Channel) -> tuple[int, ...]:
    others = [channel.predictor for channel in channels if channel.predictor is not None]
    return len(channels) - len(others), *others


def through_cholesky(matrix: Floats) -> Floats:
    """Half of the lower triangle, mirrored. If a function's gradient in L is M, that in LL′ is L′⁻¹ this(L′M) L⁻¹."""
    below = np.tril(matrix, -1)
    return (below + below.mT + matrix * np.eye(matrix.shape[-1])) / 2


def _inverse_root(matrices: Floats, panel: Panel) -> Floats:
    """The upper triangular C with C′HC = I, by Gram and Schmidt. NaN where H is not definite.

    The clusters' `matrices` add up to H, and each cluster gets the rows and columns of C for its own effects.
    """
    result = np.zeros(matrices.shape)
    for column in range(matrices.shape[-1]):
        overlaps = panel.pooled(np.vecdot(result.mT, matrices[..., None, column, :]))
        vector = -np.vecdot(result, overlaps[..., None, :])
        vector[..., column] = 1
        squares = matrices[..., column] - np.vecdot(overlaps * panel.shares, overlaps)[..., None]
        result[..., column] = vector / np.sqrt(panel.pooled(squares)[..., column, None])
    return result
