"""Each level's likelihood by adaptive quadrature (Liu and Pierce, 1994), with its derivatives.

With Σ = LL′ and effects Lu, a cluster's likelihood is the integral of exp g(u), where g = Σℓ − ½u′u and a row's
η is its fixed part plus v′u, with v = L′z. At the mode û, H = −g″ = RR′ and C = R′⁻¹. The nodes are û + Cx.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import special

from ...algebra.pattern import Pattern
from ...families import Outcomes
from ...support import costs
from ...support.blocks import runs
from ...support.types import Floats, Indices, record
from .problem import GeneralisedProblem
from .setup import equal_row_codes

MOST_EFFECTS = 3


@record
class RowEffects:
    """Each row's effects among some `columns` of Σ: their `places` and `values`, both rows × columns."""

    columns: slice
    places: Indices
    values: Floats

    @property
    def width(self) -> int:
        return self.values.shape[1]


@record
class Panel:
    """Clusters of about one size. A short one is filled up with copies of its last row, which have no weight.

    Attributes
    ----------
    rows
        The problem's rows (clusters × size). `outcomes` has the same rows in one run.
    fixed, random
        X and Z (clusters × size × columns).
    places
        Those of the clusters' effects (clusters × width).
    counts
        How many of the factor's levels each cluster stands for.
    """

    rows: Indices
    outcomes: Outcomes
    fixed: Floats
    random: Floats
    places: Indices
    counts: Floats


def levels_of(pattern: Pattern, columns: slice) -> RowEffects | None:
    """For the columns of a factor or of a term. None if they are too many, or the levels are related or share rows."""
    width = columns.stop - columns.start
    is_related = any(term.relation and columns.start <= term.columns.start < columns.stop for term in pattern.terms)
    if width > MOST_EFFECTS or is_related:
        return None
    is_own = np.zeros(pattern.effects, dtype=bool)
    for term in pattern.terms:
        is_own[term.places] = columns.start <= term.columns.start < columns.stop
    entries = np.flatnonzero(is_own[pattern.random.indices])
    if len(entries) != pattern.rows * width:
        return None
    by_row = entries.reshape(pattern.rows, width)
    return RowEffects(columns, pattern.random.indices[by_row], pattern.random.data[by_row])


def quadrature_applies(pattern: Pattern) -> bool:
    """Whether the likelihood is a product of integrals, one for each level, in at most three dimensions."""
    has_one_factor = len(pattern.plan.slots) == 1 and pattern.random.nnz == pattern.rows * pattern.width
    return has_one_factor and not any(pattern.relations) and pattern.width <= MOST_EFFECTS


def panels_of(
    problem: GeneralisedProblem, levels: RowEffects, nodes: int, may_merge: bool = True, most_rows: float = np.inf
) -> list[Panel]:
    """With `may_merge`, identical clusters are kept once, which is right only if the model has no other effects.

    If there are over `most_rows`, an even sample of the levels stands for them all.
    """
    cluster = levels.places[:, 0]
    sizes = np.bincount(cluster)
    starts = np.cumsum(sizes) - sizes
    by_size = np.argsort(sizes, kind="stable")[np.count_nonzero(sizes == 0) :]
    stride = int(min(len(cluster) // most_rows + 1, len(by_size)))
    sample = by_size[stride // 2 :: stride]
    codes = _row_codes(problem, levels) if may_merge else None
    order = np.argsort(cluster, kind="stable") if codes is None else np.lexsort((codes, cluster))

    panels = []
    for chosen in _alike_in_size(sample, sizes, nodes):
        positions = np.arange(sizes[chosen[-1]])
        is_real = positions < sizes[chosen, None]  # clusters × size
        rows = order[starts[chosen, None] + np.minimum(positions, sizes[chosen, None] - 1)]
        counts = np.full(len(rows), len(by_size) / len(sample))
        if codes is not None:
            first, repeats = _distinct(np.where(is_real, codes[rows], -1))
            rows = rows[first]
            is_real = is_real[first]
            counts = counts[first] * repeats
        for part in runs(len(rows), max(costs.LARGE_PANEL // (nodes * len(positions)), 1)):
            panels.append(_panel(problem, levels, rows[part], is_real[part], counts[part]))
    return panels


def _alike_in_size(clusters: Indices, sizes: Indices, nodes: int) -> Iterator[Indices]:
    """Split clusters, which are in order of size, so that little of each part is padding."""
    while len(clusters):
        own = sizes[clusters]
        padded = own * np.arange(1, len(own) + 1)
        is_compact = (padded <= 1.25 * np.cumsum(own)) | (padded * nodes <= costs.SMALL_PANEL)
        count = np.flatnonzero(is_compact)[-1] + 1
        yield clusters[:count]
        clusters = clusters[count:]


def _row_codes(problem: GeneralisedProblem, levels: RowEffects) -> Indices | None:
    """Equal for rows that differ in nothing but their level."""
    rows = problem.rows
    columns = [rows.values, rows.trials, rows.weights, problem.offset, *rows.varying_columns()]
    others = np.column_stack([column for column in columns if isinstance(column, np.ndarray)])
    return equal_row_codes([problem.fixed, levels.values, others])


def _distinct(codes: Indices) -> tuple[Indices, Indices]:
    """The first of each distinct row of a matrix, and how often it occurs."""
    whole_rows = np.ascontiguousarray(codes).view(np.dtype((np.void, codes.shape[1] * codes.itemsize)))
    _, first, repeats = np.unique(whole_rows[:, 0], return_index=True, return_counts=True)
    return first, repeats


def _panel(problem: GeneralisedProblem, levels: RowEffects, rows: Indices, is_real: Floats, counts: Floats) -> Panel:
    outcomes = problem.rows.take(rows.ravel())
    if not is_real.all():
        outcomes = replace(outcomes, weights=outcomes.weights_or_one * is_real.ravel())
    return Panel(rows, outcomes, problem.fixed[rows], levels.values[rows], levels.places[rows[:, 0]], counts)


class Rule(NamedTuple):
    """`nodes` (nodes × width) for a standard normal, and the logs of their weights over its density's kernel."""

    nodes: Floats
    log_weights: Floats


@cache
def hermite_rule(points: int, width: int) -> Rule:
    line, weights = special.roots_hermitenorm(points)
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights / weights.sum()) + line**2 / 2
    grid = np.array(list(product(range(points), repeat=width)))
    return Rule(line[grid], log_weights[grid].sum(axis=1))


class Centre(NamedTuple):
    """A batch of parameters with their modes: L, the family's own, η̂ for all rows and a = Σ⁻¹b for all effects."""

    root: Floats
    own: Floats
    linear: Floats
    scores: Floats


class _Channel(NamedTuple):
    """Some `parameters` move a `predictor` (η is None) by `columns` (batch or 1 × clusters × size × parameters),
    times `multiplier` at each node."""

    parameters: slice
    predictor: int | None
    columns: Floats
    multiplier: Floats | float


class Integrals:
    """For one panel. Arrays begin with batch × clusters, then have any of nodes, rows and effects, in that order.

    The derivatives at the nodes go to this `order`: 1 for the gradient, and 2 for `hessian` too.
    """

    def __init__(
        self, problem: GeneralisedProblem, panel: Panel, outcomes: Outcomes, rule: Rule, at: Centre, order: int
    ) -> None:
        self.panel = panel
        self.rule = rule
        self.shape = (len(at.root), *panel.rows.shape)
        self.own_columns = [
            each.reshape(-1, *panel.rows.shape, problem.own_count) for each in problem.own_columns(outcomes)
        ]
        self.loadings = panel.random @ at.root[:, None]  # v
        self.modes = at.scores[:, panel.places] @ at.root  # û

        linear = at.linear[:, panel.rows.ravel()]
        self._at_modes = problem.family.derivatives(outcomes, linear, at.own, 3, 1)
        self.weights = -self.at_modes(2)
        curvature = np.eye(at.root.shape[-1]) + self.loadings.mT @ (self.loadings * self.weights[..., None])
        self.spread = _inverse_root(curvature)  # C
        self.nodes = self.modes[:, :, None] + rule.nodes @ self.spread.mT  # u

        moves = rule.nodes @ (self.loadings @ self.spread).reshape(-1, rule.nodes.shape[1]).T
        self._at_nodes = problem.family.derivatives(
            outcomes, linear + moves.reshape(-1, *linear.shape), at.own, order, order
        )
        logs = self.at_nodes(0) @ np.ones(self.shape[-1]) - np.vecdot(self.nodes, self.nodes) / 2 + rule.log_weights
        self._is_valid = np.isfinite(logs)
        highest = logs.max(axis=-1, keepdims=True)
        shares = np.exp(logs - highest)
        totals = shares.sum(axis=-1, keepdims=True)
        self.posterior = shares / totals  # Each node's share of its cluster's likelihood.
        log_volume = np.log(self.spread.diagonal(0, -2, -1)).sum(axis=-1)
        self.log_likelihoods = (highest + np.log(totals))[..., 0] + log_volume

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

    @property
    def deviance(self) -> Floats:
        return -2 * self.log_likelihoods @ self.panel.counts

    @cached_property
    def gradient(self) -> tuple[Floats, Floats]:
        """The deviance's, in L and in the unbounded parameters. It allows for the nodes' moving with both."""
        loadings = self.loadings
        spread = self.spread
        scores = self.at_nodes(1)
        slopes = scores @ loadings - self.nodes  # g′

        # Through C, and so through H. Exact integration would leave nothing of this, nor of the next part.
        in_spread = (slopes * self.posterior[..., None]).mT @ self.rule.nodes
        in_cholesky = in_spread.mT @ spread + np.eye(spread.shape[-1])
        in_curvature = -spread @ through_cholesky(in_cholesky) @ spread.mT
        bent = loadings @ in_curvature
        in_weights = np.vecdot(bent, loadings)
        in_linear = -in_weights * self.at_modes(3)

        # Through û, which keeps g′ at zero.
        in_modes = self.expected(slopes) + (in_linear[:, :, None] @ loadings)[:, :, 0]
        adjoint = spread @ (spread.mT @ in_modes[..., None])
        in_scores = (loadings @ adjoint)[..., 0]
        in_linear -= self.weights * in_scores

        in_loadings = (
            scores.mT @ (self.nodes * self.posterior[..., None])
            + in_linear[..., None] * self.modes[:, :, None]
            + self.at_modes(1)[..., None] * adjoint.mT
            + 2 * self.weights[..., None] * bent
        )
        in_fixed = self._summed((self.expected(scores) + in_linear)[..., None], self.panel.fixed)[:, 0]
        in_own = np.zeros((self.shape[0], self.own_columns[0].shape[-1] if self.own_columns else 0))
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
        slopes = np.zeros((*self.posterior.shape, count))  # Of g in the parameters.
        total = np.zeros((self.shape[0], count, count))
        for position, one in enumerate(channels):
            own_slopes = self.at_nodes(*_key(one)) @ one.columns
            slopes[..., one.parameters] += own_slopes * np.asarray(one.multiplier)[..., None]
            for other in channels[: position + 1]:
                curvatures = self.expected(self.at_nodes(*_key(one, other)), one.multiplier * other.multiplier)
                block = self._summed(one.columns * curvatures[..., None], other.columns)
                total[:, one.parameters, other.parameters] += block if one is other else 2 * block
        slopes -= self.expected(slopes)[:, :, None]
        total += self._summed(slopes * self.posterior[..., None], slopes)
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


def _inverse_root(matrices: Floats) -> Floats:
    """The upper triangular C with C′ · matrix · C = I, by Gram and Schmidt. NaN where a matrix is not definite."""
    result = np.zeros(matrices.shape)
    for column in range(matrices.shape[-1]):
        overlaps = np.vecdot(result.mT, matrices[..., None, column, :])
        vector = -np.vecdot(result, overlaps[..., None, :])
        vector[..., column] = 1
        square = matrices[..., column, column] - np.vecdot(overlaps, overlaps)
        result[..., column] = vector / np.sqrt(square)[..., None]
    return result
