"""The deviance by expectation propagation, with its gradient and Hessian. docs/method-generalised.md has the algebra.

A sweep solves the linear model that the `sites` define, and moves every site towards its tilted moments. At the fixed
point the deviance is stationary in the sites, so no part of its gradient flows through them.
"""

from functools import cached_property

import numpy as np

from ...algebra.factorisation import factorise
from ...families import Outcomes
from ...optimise.space import Charts
from ...optimise.trust_region import Local
from ...support.blocks import stacked
from ...support.types import Floats, Indices
from .laplace import Laplace
from .objective import FEW_PARAMETERS, SMALL_OVERLAP, Hessian, LaplaceDeviance
from .problem import GeneralisedProblem
from .sites import Bends, Sites, Tilted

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
        self.charts = Charts(problem.space, problem.space.covariance(states))
        self.sites = Sites(problem, rows)
        rest = problem.space.rest(states)
        own = problem.own(rest)
        self.linear = problem.fixed_part(rest)
        self.scores = np.zeros((len(states), problem.pattern.effects, 1))
        self.effects = np.zeros(self.scores.shape)
        self.gap = np.full(len(states), np.inf)
        least = SAMPLED if problem.pattern.is_rough else TIGHT * max(problem.pattern.rows / 1000, 1)
        damping = np.ones(len(states))
        last = None
        for sweep in range(MOST_SWEEPS):
            self._solve(natural)
            may_regroup = self.gap.max() > SETTLED and sweep < LAST_REGROUPING
            self.tilted = Tilted(self.sites, self.natural, self.linear, self.leverages, own, may_regroup)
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
        products = self.problem.maps.cross_products(self.weights)
        self.factorisation = factorise(self.problem.pattern, products, self.charts.axes, self.charts.sds)

    @cached_property
    def value(self) -> Floats:
        value = (
            -2 * (np.vecdot(self.sites.counts, self.tilted.log_masses) + self.sites.constant)
            + np.vecdot(self.scores[..., 0], self.effects[..., 0])
            + self.factorisation.log_determinant
        )
        return np.where(self.is_settled & np.isfinite(value), value, np.inf)

    @cached_property
    def rounding(self) -> Floats:
        return RULE_ERROR + self.gap

    @cached_property
    def covariance_gradient(self) -> Floats:
        """The linear model's."""
        pattern = self.problem.pattern
        scores = pattern.by_stage(self.scores)
        related = pattern.related(scores, self.charts.covariance)
        levels = zip(self.level_precisions, pattern.by_level(scores), pattern.by_level(related), strict=True)
        return pattern.level_sums([precision - left * right.mT for precision, left, right in levels])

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
        self.at = at
        problem = at.problem
        pattern = problem.pattern
        self.theta = slice(problem.space.theta_count)
        self.fixed = slice(self.theta.stop, self.theta.stop + problem.fixed.shape[1])
        self.own = slice(self.fixed.stop, None)
        self._bends = at.row_derivatives[1]

        moved = pattern.along(at.charts.directions.swapaxes(0, 1), pattern.by_stage(at.scores), at.charts.covariance)
        self._gradient_scores = -at.scores, at.scores
        moved_scores = np.concatenate([stacked(part) for part in moved], -2)[..., 0].transpose(1, 2, 0)
        self._direct = np.zeros((*at.linear.shape, self.fixed.stop + problem.own_count))
        self._direct[..., self.theta] = problem.random_part(moved_scores)
        self._direct[..., self.fixed] = problem.fixed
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

    def propagated(self, states: Floats, members: Indices, tolerance: float | None) -> Propagation:
        problem = self.problem
        rows = self.rows(members)
        if all(member in self._natural for member in members):
            natural = np.stack([self._natural[member] for member in members], axis=1)
        else:
            linear = self.at(states, members, is_rough=True).at.linear
            natural = Sites(problem, rows).tangent(linear, problem.own(problem.space.rest(states)))
        self._latest = None  # A factorisation may fill much of the memory: never hold two.
        at = Propagation(problem, rows, states, natural, tolerance)
        found = np.isfinite(at.value)
        self._natural.update(zip(members[found], at.natural.swapaxes(0, 1)[found], strict=True))
        if found.all():
            self._guesses = states, members, at.linear
        return at

    def _local(self, states: Floats, members: Indices, exact: bool) -> Local:
        at = self.propagated(states, members, TIGHT if exact else None)
        count = self.space.theta_count
        if exact and (self.space.unbounded <= FEW_COEFFICIENTS or at.own_columns or self._is_entangled):
            hessian = SiteHessian(at, count + self.space.unbounded)
            return hessian.local(hessian.exact())
        # Steps do nearly as well without a factorisation for each of many θ.
        hessian = SiteHessian(at, count if exact or count <= FEW_PARAMETERS else 0)
        return hessian.local(hessian.exact_in_theta() if exact or self._corrects_theta else hessian.rough)
