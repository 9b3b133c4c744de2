"""The deviance by expectation propagation, with its gradient and Hessian. docs/method-generalised.md has the algebra.

A *site* is a Gaussian function of a row's η, exp(νη − τη²/2), that stands in for the row's density. With the sites, η
has a normal posterior N(m, h). Putting one row's density back in place of its site gives its *tilted* distribution.
A sweep solves the linear model that the sites define, and moves every site towards its tilted moments. At the fixed
point the deviance is stationary in the sites, so no part of its gradient flows through them.
The arrays of `Sites` and `Tilted` are batch × sites, unless they say otherwise.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...families import Derivatives, Outcomes
from ...families.binomial import Binomial
from ...optimise.trust_region import Local
from ...support import Floats, Indices, costs
from ...support.blocks import runs
from .clusters import hermite_rule
from .laplace import Laplace
from .objective import FEW_PARAMETERS, SMALL_OVERLAP, Hessian, LaplaceDeviance
from .problem import GeneralisedProblem

# Up to each posterior SD, in units of `Regression.bend`, so many points give a row's moments to about five digits.
WIDEST = (0.2, 0.4, 0.65, 1.0, 1.5, 2.2, 3.5)
POINTS = (5, 7, 9, 13, 19, 31, 51, 101)
# The nodes spread over at least this share of a site's own variance, so that its moments keep their digits.
LEAST_VARIANCE = 1e-5
MOST_SWEEPS = 100
# A `gap` is the deviance that one more sweep could change. While the parameters still move, this share of the first
# gap is near enough, up to the loosest. The tightest is for each thousand rows.
TIGHT = 1e-10
SHARE = 1e-4
LOOSE = 1e-4
# Sampled leverages come from solves of limited precision.
SAMPLED = 1e-5
# Under this gap, or from this sweep, the sites keep their numbers of points, so that none goes to and fro between two.
SETTLED = 1e-4
LAST_REGROUPING = 20
LEAST_DAMPING = 0.05
# The rules' errors make the deviance's changes differ by about this much from those that its gradient implies.
RULE_ERROR = 1e-4
# A step that gains less moves no estimate by 0.03% of its standard error.
TOLERANCE = 1e-7
# With more, in well crossed factors, two factorisations for each are not worth a standard error's third digit.
FEW_COEFFICIENTS = 8


class Bends(NamedTuple):
    """Second derivatives of a row's part of the deviance, beyond a Gaussian's: in its mean m, its variance h and the
    family's other predictors. Each of those adds a leading axis."""

    mm: Floats
    mh: Floats
    hh: Floats
    om: Floats
    oh: Floats
    oo: Floats


class Sites:
    """Each observation has a site, however its rows were tallied or merged, so that every such form gives one fit.

    Equal sites are kept once, with their `counts`. A binomial row has two `copies`: its successes, then its failures.
    A weight under 1 is a `power` of the density.
    """

    def __init__(self, problem: GeneralisedProblem, rows: Outcomes) -> None:
        self.problem = problem
        self.outcomes = replace(rows, weights=None)
        self.copies = 1
        self.constant = problem.constant
        weights = rows.weights_or_one
        if isinstance(problem.family, Binomial) and rows.trials is not None:
            self.outcomes = Outcomes(np.repeat([1.0, 0.0], len(rows)))
            self.copies = 2
            self.constant += np.vecdot(rows.log_choose, weights)
            weights = np.concatenate([weights * rows.values, weights * rows.failures], axis=-1)
        self.counts = np.maximum(weights, 1)
        self.powers = np.minimum(weights, 1)
        self._ranks = np.empty(0, dtype=int)
        self._runs: list[tuple[Indices, Outcomes, int]] = []

    def of_rows(self, values: Floats) -> Floats:
        """Each site's row's value, from (… × rows)."""
        return np.tile(values, self.copies)

    def summed(self, values: Floats) -> Floats:
        """Each row's sum over its sites, from (… × sites)."""
        totals = self.counts * values
        return totals if self.copies == 1 else np.add(*np.split(totals, 2, axis=-1))

    def tangent(self, linear: Floats, own: Floats, least: float = 0.0) -> Floats:
        """τ and ν (2 × batch × sites) at the rows' η, as Laplace has them, but with no τ below `least`.

        Negative ones can leave another row's cavity without a distribution, from which the sweeps do not recover.
        """
        means = self.of_rows(linear)
        found = self.problem.family.derivatives(self.outcomes, means, own, 2)
        precisions = np.maximum(-found[2], least)
        return self.powers * np.stack([precisions, found[1] + precisions * means])

    def runs(self, sds: Floats, may_change: bool) -> list[tuple[Indices, Outcomes, int]]:
        """Sites that need the same number of points, few enough to stay in the cache."""
        ranks = np.searchsorted(WIDEST, np.fmax.reduce(sds) / self.problem.bend) if may_change else self._ranks
        if not np.array_equal(ranks, self._ranks):
            self._ranks = ranks
            self._runs = []
            for rank, points in enumerate(POINTS):
                alike = np.flatnonzero(ranks == rank)
                for run in runs(len(alike), max(costs.LARGE_PANEL // (points * len(sds)), 1)):
                    self._runs.append((alike[run], self.outcomes.take(alike[run]), points))
        return self._runs


class Tilted:
    """The tilted distributions, for `natural` parameters τ and ν and the rows' posterior means and variances.

    `log_masses` is the log of the posterior mean of a density over its site, if that is 1 at m. `shifts` is the mean
    less m, in posterior SDs, and `ratios` is the variance over h.
    """

    def __init__(
        self, sites: Sites, natural: Floats, linear: Floats, leverages: Floats, own: Floats, may_regroup: bool = True
    ) -> None:
        self.sites = sites
        self.own = own
        self.precisions = natural[0]
        self.means = sites.of_rows(linear)
        self.slopes = natural[1] - self.precisions * self.means
        least = LEAST_VARIANCE / np.maximum(abs(self.precisions), sites.problem.bend**-2)
        self.variances = np.maximum(sites.of_rows(leverages), least)
        self.sds = np.sqrt(self.variances)
        self._runs = sites.runs(self.sds, may_regroup)
        self.log_masses = np.empty(self.means.shape)
        moments = np.empty((4, *self.means.shape))
        for chosen, outcomes, points in self._runs:
            nodes, _, masses, highest = self._at_nodes(chosen, outcomes, points, 0)
            sums = np.tensordot(nodes ** np.arange(5)[:, None], masses, 1)
            self.log_masses[:, chosen] = highest + np.log(sums[0])
            moments[:, :, chosen] = sums[1:] / sums[0]
        self.shifts = moments[0]
        self.ratios = moments[1] - self.shifts**2
        self._higher = moments[2:]

    def _at_nodes(
        self, chosen: Indices, outcomes: Outcomes, points: int, order: int
    ) -> tuple[Floats, Derivatives, Floats, Floats]:
        """Standard nodes, then the densities and masses there (nodes × batch × chosen), and the masses' log unit."""
        rule = hermite_rule(points, 1)
        nodes = rule.nodes[:, 0]
        sds = self.sds[:, chosen]
        linear = self.means[:, chosen] + nodes[:, None, None] * sds
        found = self.sites.problem.family.derivatives(outcomes, linear, self.own, order, order)
        # The rule's log weight less the site's log is a quadratic in the node.
        powers = np.column_stack([rule.log_weights[:, 0] - nodes**2 / 2, -nodes, nodes**2 / 2])
        terms = np.stack([np.ones(sds.shape), self.slopes[:, chosen] * sds, self.precisions[:, chosen] * sds**2])
        logs = np.tensordot(powers, terms, 1)
        logs += self.sites.powers[..., chosen] * np.maximum(found[0], -1e300)
        highest = logs.max(axis=0)
        logs -= highest
        return nodes, found, np.exp(logs, out=logs), highest

    @property
    def mismatch(self) -> Floats:
        """How far the moments are from the posterior's (2 × batch × sites). The squares add up to a deviance."""
        counts = self.sites.counts
        # About so many sites share each effect, and their errors add up before they are squared.
        together = counts.sum(axis=-1) / np.vecdot(counts, abs(self.precisions) * self.variances)
        weights = counts * together.clip(1, 1 / LEAST_VARIANCE)[:, None]
        return np.sqrt(weights) * np.stack([self.shifts, (self.ratios - 1) / np.sqrt(2)])

    @property
    def changes(self) -> Floats:
        """Those in τ and ν that would give the posterior these moments, if the other sites stayed as they are."""
        in_precisions = (1 / self.ratios - 1) / self.variances
        return np.stack([in_precisions, self.shifts / (self.ratios * self.sds) + in_precisions * self.means])

    def derivatives(self, count: int) -> tuple[Floats, Bends]:
        """For the rows: the mean slopes (count × batch × rows) in the family's other predictors, and the `Bends`."""
        shifts = self.shifts
        third, fourth = self._higher
        skews = (third - shifts * (3 * self.ratios + shifts**2)) / self.ratios**1.5
        kurtoses = (fourth - shifts * (4 * third - shifts * (6 * self.ratios + 3 * shifts**2))) / self.ratios**2
        # The variance of a standardised square, beyond what the value itself explains. A Gaussian's is 2.
        spreads = kurtoses - 1 - skews**2
        (slopes, with_value, with_square), curvatures = self._other_moments(count)
        on_square = (with_square - skews * with_value) / spreads
        on_value = with_value - skews * on_square
        explained = with_value[:, None] * on_value + with_square[:, None] * on_square
        bends = Bends(
            mm=2 * skews**2 / (spreads * self.variances),
            mh=-2 * skews / (spreads * self.variances * self.sds),
            hh=(2 / spreads - 1) / self.variances**2,
            om=-2 * on_value / self.sds,
            oh=-2 * on_square / self.variances,
            oo=-2 * (curvatures - explained),
        )
        if not self.sites.problem.family.has_intercept:
            self._tie_thresholds(slopes, bends)
        return self.sites.summed(slopes), Bends._make(map(self.sites.summed, bends))

    def _tie_thresholds(self, slopes: Floats, bends: Bends) -> None:
        """Moving η and its two thresholds together changes nothing. Take the rule's errors out of that, in place.

        They would otherwise hide a separation, along which the other rows move in just this way.
        """
        shares = np.zeros(slopes.shape)  # Of each error. An end category has only one threshold.
        shares[:2] = np.nan_to_num(abs(slopes[:2]) / abs(slopes[:2]).sum(axis=0))
        slopes -= shares * (self.slopes + slopes[:2].sum(axis=0))
        bends.om[:] -= shares * (2 * self.precisions + bends.mm + bends.om[:2].sum(axis=0))
        bends.oh[:] -= shares * (bends.mh + bends.oh[:2].sum(axis=0))
        errors = bends.om + bends.oo[:2].sum(axis=0)
        errors -= shares * errors[:2].sum(axis=0) / 2
        bends.oo[:] -= shares[:, None] * errors + errors[:, None] * shares

    def _other_moments(self, count: int) -> tuple[Floats, Floats]:
        """Of the slopes in the other predictors: their means and their covariances with the standardised η and its
        square (3 × count × …), and the second derivatives of `log_masses` (count × count × …)."""
        firsts = np.empty((3, count, *self.means.shape))
        seconds = np.empty((count, count, *self.means.shape))
        for chosen, outcomes, points in self._runs if count else ():
            nodes, found, masses, _ = self._at_nodes(chosen, outcomes, points, 2)
            chances = masses / masses.sum(axis=0)
            powers = self.sites.powers[..., chosen]
            standard = (nodes[:, None, None] - self.shifts[:, chosen]) / np.sqrt(self.ratios[:, chosen])
            centred = []
            for one in range(count):
                slopes = np.where(chances > 0, powers * found[0, one], 0)
                mean = (chances * slopes).sum(axis=0)
                centred.append(slopes - mean)
                weighted = chances * centred[one] * standard
                firsts[:, one][..., chosen] = mean, weighted.sum(axis=0), (weighted * standard).sum(axis=0)
                for other in range(one + 1):
                    terms = np.where(chances > 0, powers * found[0, one, other], 0) + centred[one] * centred[other]
                    seconds[one, other][:, chosen] = seconds[other, one][:, chosen] = (chances * terms).sum(axis=0)
        return firsts, seconds


class Propagation(Laplace):
    """The fixed point at a batch of states, from a guess at the `natural` parameters (2 × batch × sites).

    It has what `Hessian` reads of `Laplace`, with posterior means for the modes and the sites' τ for the `weights`.
    `value` is infinite where no fixed point was found.
    """

    def __init__(
        self, problem: GeneralisedProblem, rows: Outcomes, states: Floats, natural: Floats, tolerance: float | None
    ) -> None:
        """With no `tolerance` for the gap, it is a share of the first."""
        self.problem = problem
        self.rows = rows
        self.states = states
        self.charts = problem.space.charts(states)
        self.sites = Sites(problem, rows)
        self.linear = problem.fixed_part(problem.space.rest(states))
        self.scores = np.zeros((len(states), problem.pattern.effects, 1))
        self.effects = np.zeros(self.scores.shape)
        self.gap = np.full(len(states), np.inf)
        least = SAMPLED if problem.pattern.is_rough else TIGHT * max(problem.pattern.rows / 1000, 1)
        damping = np.ones(len(states))
        last = None
        for sweep in range(MOST_SWEEPS):
            self._solve(natural)
            may_regroup = self.gap.max() > SETTLED and sweep < LAST_REGROUPING
            self.tilted = Tilted(self.sites, self.natural, self.linear, self.leverages, self.own, may_regroup)
            mismatch = self.tilted.mismatch
            self.gap = np.vecdot(mismatch, mismatch).sum(axis=0)
            if tolerance is None:
                tolerance = min(SHARE * np.nan_to_num(self.gap).min(), LOOSE)
            self.is_settled = self.gap <= max(tolerance, least)
            if (self.is_settled | np.isnan(self.gap)).all():
                break
            if last is not None:
                # Sites that move together can overshoot. Aitken's rule finds the share that would not have.
                change = mismatch - last
                damping *= -np.vecdot(last, change).sum(axis=0) / np.vecdot(change, change).sum(axis=0)
                damping = np.where(damping > 0, damping.clip(LEAST_DAMPING, 1), 0.5)
            last = mismatch
            natural = self.natural + damping[:, None] * self.tilted.changes
        self.rounding = RULE_ERROR + self.gap

    def _solve(self, natural: Floats) -> None:
        """The linear model of the sites. Negative ones that leave it indefinite are dropped, to grow again."""
        problem = self.problem
        self._factorise(natural)
        if not (is_definite := np.isfinite(self.factorisation.log_determinant)).all():
            slopes = natural[1] - natural[0] * self.sites.of_rows(self.linear)
            is_kept = is_definite[:, None] | (natural[0] > 0)
            self._factorise(np.where(is_kept, natural, [0 * slopes, slopes]))
        working = self.sites.summed(self.natural[1]) - self.weights * self.linear
        imbalance = problem.effect_sums(working[..., None]) - self.scores
        scores, effects = problem.solve(self.factorisation, self.charts, imbalance)
        self.scores += scores
        self.effects += effects
        self.linear = self.linear + problem.random_part(effects)[..., 0]
        self.leverages = problem.maps.leverages(self.factorisation)

    def _factorise(self, natural: Floats) -> None:
        self.natural = natural
        self.weights = self.sites.summed(natural[0])
        vars(self).pop("factorisation", None)  # It may fill much of the memory: never hold two.
        self.factorisation = self.problem.factorise(self.weights, self.charts)

    @cached_property
    def value(self) -> Floats:
        value = (
            -2 * (np.vecdot(self.sites.counts, self.tilted.log_masses) + self.sites.constant)
            + np.vecdot(self.scores[..., 0], self.effects[..., 0])
            + self.factorisation.log_determinant
        )
        return np.where(self.is_settled & np.isfinite(value), value, np.inf)

    @property
    def gradient_scores(self) -> tuple[Floats, Floats]:
        return -self.scores, self.scores

    @cached_property
    def row_derivatives(self) -> tuple[Floats, Bends]:
        return self.tilted.derivatives(len(self.own_columns))

    @cached_property
    def rest_gradient(self) -> Floats:
        in_own = np.zeros((len(self.states), self.problem.own_count))
        for slopes, columns in zip(self.row_derivatives[0], self.own_columns, strict=True):
            in_own += (slopes[:, None] @ columns)[:, 0]
        return -2 * np.concatenate([self.sites.summed(self.tilted.slopes) @ self.problem.fixed, in_own], axis=1)


class SiteHessian(Hessian):
    """It is stationary in how the fixed point moves, so rough moves give it to twice their digits.

    The moves in m (`linear`), h (`variances`) and τ (`weights`) are batch × rows × parameters. A row's h follows
    its own τ. For the first `count` parameters, a factorisation each adds how it follows Σ and the other rows.
    """

    at: Propagation

    def __init__(self, at: Propagation, count: int) -> None:
        self._direct = self._direct_moves(at, at.scores, adjoint=0 * at.scores)
        self._bends = at.row_derivatives[1]
        self.linear = self._direct
        self.variances = np.zeros(self._direct.shape)
        self._move_means()
        self._move_variances(-(at.leverages[..., None] ** 2) * self.weights)
        found = -(at.leverages[..., None] ** 2) * self.weights
        scale = self.step_scale[:, :count, None]
        found[..., :count] = (self._differences(np.eye(count, found.shape[-1]) * scale)[0] / scale).mT
        self._move_variances(found)
        self._move_means()

    def _by_others(self, bends: Floats) -> Floats:
        """Σ over the other predictors of their `bends` times their moves (batch × rows × own parameters)."""
        terms = (bend[..., None] * columns for bend, columns in zip(bends, self.at.own_columns, strict=True))
        return sum(terms, np.zeros(1))

    def _beyond_weights(self) -> Floats:
        """The move in the deviance's slope in each m, less the part 2τ·dm that the linear model has."""
        bends = self._bends
        slopes = bends.mm[..., None] * self.linear + bends.mh[..., None] * self.variances
        slopes[..., self.own] += self._by_others(bends.om)
        return slopes

    def _move_means(self) -> None:
        at = self.at
        problem = at.problem
        bends = self._bends
        pulls = at.weights[..., None] * self._direct + self._beyond_weights() / 2
        self.scores, self.effects = problem.solve(at.factorisation, at.charts, -problem.effect_sums(pulls))
        self.linear = self._direct + problem.random_part(self.effects)
        self.weights = bends.mh[..., None] * self.linear + bends.hh[..., None] * self.variances
        self.weights[..., self.own] += self._by_others(bends.oh)

    def _move_variances(self, found: Floats) -> None:
        """Towards those that were `found` for the present `weights`, which follow them."""
        bend = self._bends.hh[..., None]
        change = (found - self.variances) / (1 + self.at.leverages[..., None] ** 2 * bend)
        self.variances += change
        self.weights += bend * change

    def _apart_from_determinant(self) -> Floats:
        at = self.at
        bends = self._bends
        slopes = 2 * at.weights[..., None] * self.linear + self._beyond_weights()
        total = 2 * self.scores.mT @ self.effects + self.linear.mT @ slopes - self.variances.mT @ self.weights
        for index, columns in enumerate(at.own_columns):
            slopes = bends.om[index][..., None] * self.linear + bends.oh[index][..., None] * self.variances
            slopes[..., self.own] += self._by_others(bends.oo[index])
            total[:, self.own] += columns.mT @ slopes
        return total


class PropagationDeviance(LaplaceDeviance):
    """Each member's sites start from its last ones, and at first from Laplace's modes."""

    def __init__(self, problem: GeneralisedProblem, guess: Floats, responses: Floats | None = None) -> None:
        super().__init__(problem, guess, responses)
        self.tolerance = max(self.tolerance, TOLERANCE)
        self._natural: dict[int, Floats] = {}
        self._corrects_theta |= any(problem.pattern.relations)
        self._is_entangled = any(problem.pattern.relations) or problem.overlap > SMALL_OVERLAP

    def _local(self, states: Floats, members: Indices, exact: bool) -> Local:
        problem = self.problem
        rows = self.rows(members)
        if all(member in self._natural for member in members):
            natural = np.stack([self._natural[member] for member in members], axis=1)
        else:
            linear = self.at(states, members, is_rough=True).at.linear
            natural = Sites(problem, rows).tangent(linear, problem.own(problem.space.rest(states)))
        self._latest = None  # A factorisation may fill much of the memory: never hold two.
        at = Propagation(problem, rows, states, natural, TIGHT if exact else None)
        found = np.isfinite(at.value)
        self._natural.update(zip(members[found], at.natural.swapaxes(0, 1)[found], strict=True))
        if found.all():
            self._guesses = states, members, at.linear
        count = self.space.theta_count
        if exact and (self.space.unbounded <= FEW_COEFFICIENTS or at.own_columns or self._is_entangled):
            hessian = SiteHessian(at, count + self.space.unbounded)
            return hessian.local(hessian.exact())
        # Steps do nearly as well without a factorisation for each of many θ.
        hessian = SiteHessian(at, count if exact or count <= FEW_PARAMETERS else 0)
        return hessian.local(hessian.exact_in_theta() if exact or self._corrects_theta else hessian.rough)
