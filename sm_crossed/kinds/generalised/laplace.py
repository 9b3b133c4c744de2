"""The conditional modes of the random effects, by Newton's method, and Laplace's deviance and its gradient there.

Under long-tailed errors a level's effects can have several modes: it can side with some of its rows and call the others
outliers, or call them all outliers and stay near zero. The search then climbs to the highest.
docs/method-generalised.md has the algebra and the symbols.
"""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ...algebra.factorisation import Factorisation
from ...families import Derivatives, Outcomes
from ...families.outcomes import LARGE_COUNT
from ...optimise.space import Charts
from ...support import Floats, Indices, Mask, record
from .problem import GeneralisedProblem

MOST_UPDATES = 60
MOST_HALVINGS = 12
MOST_RIVALS = 4
# Steps are measured by the largest change in a row's η, in units of `GeneralisedProblem.bend`.
# The last one is not taken but allowed for, which leaves an error of its square in the deviance.
TIGHT = 1e-5
LOOSE = 0.1
NEAR_BARRIER = 1e-8
# Huge weights multiply the rounding of that last step, in the gradient.
UNDER_LARGE_COUNTS = 1e-10
# So short a step needs no line search.
SAFE = 0.2
TRUSTED = 0.5
# The orders of the rows' derivatives that an update needs, and that the deviance's Hessian does.
NEWTON_ORDERS = (2, 0)
ALL_ORDERS = (4, 2)
EPSILON = np.finfo(float).eps
# A level is examined if this share of its rows are outliers, or if its effects are this many SDs from zero.
OUTLYING_SHARE = 0.2
FAR_SDS = 2.0
ROWS_TRIED = 4
CLIMBS = 6
LEAST_GAIN = 1e-6


@record
class Modes:
    """The rows' `derivatives` and the `factorisation` are at `linear`, which is `remainder` short of the modes' η.

    The modes are `effects` = Σ · `scores`, both batch × effects × 1. Nothing holds for a member that is not `found`.
    """

    charts: Charts
    own: Floats  # The family's own parameters.
    linear: Floats
    remainder: Floats
    scores: Floats
    effects: Floats
    derivatives: Derivatives
    factorisation: Factorisation
    found: Mask
    is_tight: bool


class Step(NamedTuple):
    """Changes in a, b and η, with each member's size (batch,)."""

    scores: Floats
    effects: Floats
    linear: Floats
    sizes: Floats


class ModeSearch:
    """Where a batch of searches stands. A member is no longer `alive` once its arithmetic or line search has failed.

    It starts from any valid η, `guess` (batch × rows), whether or not some effects would give it.
    """

    factorisation: Factorisation

    def __init__(self, problem: GeneralisedProblem, rows: Outcomes, states: Floats, guess: Floats) -> None:
        rest = problem.space.rest(states)
        self.problem = problem
        self.charts = problem.space.charts(states)
        self.rows = rows
        self.derivatives_at = partial(problem.family.derivatives, rows)
        self.own = problem.own(rest)
        self.linear = guess
        self.gap = guess - problem.fixed_part(rest)  # What the effects do not yet give of η.
        self.scores = np.zeros((len(rest), problem.pattern.effects, 1))
        self.effects = np.zeros(self.scores.shape)
        self.alive = np.ones(len(rest), dtype=bool)
        self.derivatives = self.derivatives_at(guess, self.own, 2)
        self.factorise()

    def settle(self, is_rough: bool = False) -> Modes:
        """With `is_rough`, modes far from the guess are found less precisely: the parameters are still moving."""
        step = self.newton_step()
        tolerance: Floats | float = TIGHT
        if self.problem.barrier:
            tolerance = NEAR_BARRIER
        elif self.problem.family.is_discrete and self.rows.has_large_counts:
            tolerance = UNDER_LARGE_COUNTS
        elif is_rough:
            tolerance = np.clip(0.3 * step.sizes, TIGHT, LOOSE)
        orders = NEWTON_ORDERS
        for _ in range(MOST_UPDATES):
            if not (step.sizes > tolerance)[self.alive].any():
                break
            # Newton's method squares the error, so it is known in advance which update will be the last.
            orders = ALL_ORDERS if (step.sizes**2 < 3 * tolerance)[self.alive].all() else NEWTON_ORDERS
            if self.problem.family.has_long_tails:
                step = self.cautious(step)
            self.take(step, orders)
            self.factorise()
            step = self.newton_step()
        if orders != ALL_ORDERS:
            self.derivatives = self.derivatives_at(self.linear, self.own, *ALL_ORDERS)
        return Modes(
            charts=self.charts,
            own=self.own,
            linear=self.linear,
            remainder=step.linear,
            scores=self.scores + step.scores,
            effects=self.effects + step.effects,
            derivatives=self.derivatives,
            factorisation=self.factorisation,
            found=self.alive & (step.sizes <= tolerance) & self.is_definite,
            is_tight=bool((step.sizes <= TIGHT)[self.alive].all()),
        )

    def factorise(self) -> None:
        """Where negative weights leave the curvature indefinite, their sizes give a step that still descends."""
        self.is_definite: Mask | bool = True
        self._factorise_with(-self.derivatives[2])
        if self.problem.family.is_log_concave:
            return
        self.is_definite = is_definite = np.isfinite(self.factorisation.log_determinant)
        if not is_definite.all():
            self._factorise_with(np.where(is_definite[:, None], self.weights, self.problem.sizes(self.weights)))

    def _factorise_with(self, weights: Floats) -> None:
        self.weights = weights
        vars(self).pop("factorisation", None)  # It may fill much of the memory: never hold two.
        self.factorisation = self.problem.factorise(weights, self.charts)

    def newton_step(self) -> Step:
        problem = self.problem
        working = self.derivatives[1] + self.weights * self.gap
        imbalance = problem.effect_sums(working[..., None]) - self.scores
        scores, effects = problem.solve(self.factorisation, self.charts, imbalance)
        return self.step_of(scores, effects, problem.random_part(effects)[..., 0] - self.gap)

    def cautious(self, step: Step) -> Step:
        """Under long tails, a long Newton step can leap over a level's mode and back. These weights always climb."""
        is_far = (step.sizes > TRUSTED) | ~np.asarray(self.is_definite)
        if not is_far[self.alive].any():
            return step
        climbing = climbing_weights(self.problem, self.rows, self.linear, self.derivatives)
        self._factorise_with(np.where(is_far[:, None], climbing, self.weights))
        return self.newton_step()

    def step_of(self, scores: Floats, effects: Floats, linear: Floats) -> Step:
        bends = np.minimum(self.problem.bend, self.problem.family.bend(self.rows, self.linear, self.own))
        sizes = (abs(linear) / bends).max(axis=1)
        self.alive &= np.isfinite(sizes)
        return Step(scores, effects, linear, sizes)

    def take(self, step: Step, orders: tuple[int, int]) -> None:
        """Go as far along a step as helps."""
        shares = np.ones((len(self.linear), 1))
        for _ in range(MOST_HALVINGS):
            linear = self.linear + shares * step.linear
            trial = self.derivatives_at(linear, self.own, *orders)
            is_too_long = self.alive & _overshoots(self.derivatives, self.weights, trial, step, shares[:, 0])
            if not is_too_long.any():
                break
            shares[is_too_long] /= 2
        self.alive &= ~is_too_long
        self.derivatives = trial
        self.linear = linear
        self.gap *= 1 - shares
        self.scores += shares[..., None] * step.scores
        self.effects += shares[..., None] * step.effects


def _overshoots(here: Derivatives, weights: Floats, trial: Derivatives, step: Step, shares: Floats) -> Mask:
    """Whether a share of the step leaves the valid means, or meets so much more curvature that it gains nothing."""
    change = (trial[0] - here[0]).sum(axis=1)
    if step.sizes.max() < SAFE:
        return ~np.isfinite(change)
    shortfall = shares * np.vecdot(here[1], step.linear) - change
    from_rows = np.vecdot(abs(weights), step.linear**2)
    from_penalty = np.vecdot(step.scores[..., 0], step.effects[..., 0])
    allowed = shares * (0.9 * from_rows + (0.9 - shares / 2) * from_penalty)
    return ~np.isfinite(change) | ((step.sizes >= SAFE) & (shortfall > allowed + 1e-9))


class Laplace:
    """The deviance at a batch of states of `problem.space`, for the responses in `rows`.

    Every attribute has a leading batch axis. `value` is infinite where no modes were found.
    """

    def __init__(
        self, problem: GeneralisedProblem, rows: Outcomes, states: Floats, guess: Floats, is_rough: bool = False
    ) -> None:
        self.problem = problem
        self.rows = rows
        self.states = states
        self.modes = self._find_modes(guess, is_rough)
        for _ in range(MOST_RIVALS if problem.family.has_long_tails else 0):
            if (higher := self._higher_start()) is None:
                break
            self.modes = self._find_modes(higher, is_rough)
        self.charts = self.modes.charts
        self.factorisation = self.modes.factorisation
        self.derivatives = self.modes.derivatives
        self.weights = -self.derivatives[2]  # batch × rows
        self.leverages = problem.maps.leverages(self.factorisation)  # batch × rows
        self.linear = self.modes.linear + self.modes.remainder
        # The slope of the log determinant in each row's η.
        self.determinant_slopes = -self.leverages * self.derivatives[3]

    def _find_modes(self, guess: Floats, is_rough: bool) -> Modes:
        return ModeSearch(self.problem, self.rows, self.states, guess).settle(is_rough)

    def _higher_start(self) -> Floats | None:
        """An η (batch × rows) nearer to the highest modes, if some member has stopped at lower ones."""
        modes = self.modes
        linear = modes.linear + modes.remainder
        values = np.broadcast_to(self.rows.values, linear.shape)
        higher = linear.copy()
        for member in np.flatnonzero(modes.found):
            at = self.own[member], modes.charts.covariance[member], linear[member], modes.effects[member, :, 0]
            higher[member] = higher_start(self.problem, self.rows.with_values(values[member]), *at)
        return None if np.array_equal(higher, linear, equal_nan=True) else higher

    @property
    def own(self) -> Floats:
        return self.problem.own(self.problem.space.rest(self.states))

    def barrier(self, times: int) -> Floats:
        """Each row's barrier against the edge of valid means, or its first or second derivative in η."""
        problem = self.problem
        distances = problem.edge_distances(self.linear)
        if times:
            return problem.barrier / (-distances) ** times
        return -problem.barrier * np.log(abs(distances) / problem.bend)

    @cached_property
    def value(self) -> Floats:
        modes = self.modes
        slopes = self.determinant_slopes - 2 * self.derivatives[1] + self.weights * modes.remainder
        value = (
            -2 * (self.derivatives[0].sum(axis=1) + self.problem.constant)
            + np.vecdot(modes.scores[..., 0], modes.effects[..., 0])
            + self.factorisation.log_determinant
            + np.vecdot(slopes, modes.remainder)
        )
        if self.problem.barrier:
            value += self.barrier(0).sum(axis=1)
        is_sound = modes.found & np.isfinite(value) & self.problem.is_valid(self.linear).all(axis=1)
        return np.where(is_sound, value, np.inf)

    @cached_property
    def rounding(self) -> Floats:
        """How far the value may be off: from rounding, and from the modes' last step being allowed for, not taken."""
        derivatives = self.derivatives
        bend = self.problem.bend
        bending = abs(derivatives[3]) + bend * abs(derivatives[4])
        # A log density is a small difference of terms as large as its counts, until it takes its form for large ones.
        cancelling = np.minimum(bending * bend**2, LARGE_COUNT / bend)
        sizes = np.vecdot(cancelling + abs(derivatives[1]), abs(self.linear) + bend)
        remainder = abs(self.modes.remainder)
        neglected = np.vecdot(bending * remainder**2, abs(self.leverages) / bend + remainder)
        sizes += abs(derivatives[0]).sum(axis=1)
        return 16 * EPSILON * sizes + neglected

    @cached_property
    def adjoint(self) -> tuple[Floats, Floats]:
        """c (batch × effects × 1) and δ (batch × rows), which carry the log determinant's slopes through the modes."""
        problem = self.problem
        slopes = self.determinant_slopes + self.barrier(1) if problem.barrier else self.determinant_slopes
        sums = problem.effect_sums(slopes[..., None])
        scores, effects = problem.solve(self.factorisation, self.charts, sums)
        return scores, problem.random_part(effects)[..., 0]

    def row_terms(self, times: int, *others: int) -> Floats:
        """A derivative of each row's −2ℓ + hw + δs, so many `times` in η and once in each of some other predictors.

        With h and δ held fixed, these are all that the deviance's derivatives need of the rows.
        """
        derivatives = self.derivatives
        density, score, curvature = (derivatives[times + more, *others] for more in range(3))
        terms = self.adjoint[1] * score - self.leverages * curvature - 2 * density
        return terms + self.barrier(times) if self.problem.barrier and not others else terms

    @cached_property
    def level_precisions(self) -> list[Floats]:
        return self.factorisation.level_precisions()

    @property
    def gradient_scores(self) -> tuple[Floats, Floats]:
        """The two vectors (batch × effects × 1) whose products, with the level precisions, make up the gradient."""
        return self.adjoint[0] - self.modes.scores, self.modes.scores

    @cached_property
    def covariance_gradient(self) -> Floats:
        pattern = self.problem.pattern
        one, other = map(pattern.by_stage, self.gradient_scores)
        lefts = pattern.by_level(one)
        rights = pattern.by_level(pattern.related(other, self.charts.covariance))
        levels = zip(self.level_precisions, lefts, rights, strict=True)
        return pattern.level_sums([precision + left * right.mT for precision, left, right in levels])

    @cached_property
    def own_columns(self) -> list[Floats]:
        return self.problem.own_columns(self.rows)

    @cached_property
    def rest_gradient(self) -> Floats:
        """The gradient in β, and then in the family's own parameters."""
        remainder = self.modes.remainder
        in_fixed = (self.row_terms(1) + 2 * self.weights * remainder) @ self.problem.fixed
        in_own = np.zeros((len(in_fixed), self.problem.own_count))
        for index, columns in enumerate(self.own_columns):
            slopes = self.row_terms(0, index) - 2 * self.derivatives[1, index] * remainder
            in_own += (slopes[:, None] @ columns)[:, 0]
        return np.concatenate([in_fixed, in_own], axis=1)


def climbing_weights(problem: GeneralisedProblem, rows: Outcomes, linear: Floats, found: Derivatives) -> Floats:
    """Those of iteratively reweighted least squares: each row's score over its residual."""
    errors = problem.family.start_eta(rows) - linear
    return abs(np.where(abs(errors) > 1e-6 * problem.bend, found[1] / errors, found[2]))


def higher_start(
    problem: GeneralisedProblem, rows: Outcomes, own: Floats, covariance: Floats, linear: Floats, effects: Floats
) -> Floats:
    """For one search that ended at `effects` and η (rows,): an η at which the joint density is higher, or the same."""
    random = problem.pattern.random
    is_outlier = problem.family.derivatives(rows, linear, own, 2)[2] > 0
    for term in problem.pattern.terms:
        width = term.places.shape[1]
        entries = np.flatnonzero(np.isin(random.indices, term.places, kind="table"))
        if term.relation or len(entries) != len(rows) * width:
            continue
        places, values = random.indices[entries].reshape(-1, width), random.data[entries].reshape(-1, width)
        pulled = values @ covariance[term.columns, term.columns]
        variances = np.vecdot(pulled, values)
        present = np.vecdot(values, effects[places])
        level = places[:, 0]
        is_suspect = np.bincount(level, is_outlier - OUTLYING_SHARE) >= 0
        is_suspect[level[present**2 > FAR_SDS**2 * variances]] = True
        chosen = np.flatnonzero(is_suspect[level] & (variances > 0))
        if not len(chosen):
            continue
        chosen = chosen[np.lexsort((~is_outlier[chosen], level[chosen]))]
        starts = np.unique(level[chosen], return_index=True)[1]
        arrays = (each[chosen] for each in (linear, values, pulled, present))
        moves = _best_moves(problem, rows.take(chosen), own, starts, *arrays)
        if moves.any():  # One term at a time, since two could each make up for the same rows.
            return linear + np.bincount(chosen, moves, len(rows))
    return linear


def _best_moves(
    problem: GeneralisedProblem,
    rows: Outcomes,
    own: Floats,
    starts: Indices,
    linear: Floats,
    values: Floats,
    pulled: Floats,
    present: Floats,
) -> Floats:
    """The changes in η, for rows in order of level, with each level's outliers first and its first row in `starts`.

    `values` has each row's z, `pulled` Σz and `present` z′b. A try moves one row's η by `shift` at the least cost to
    the prior, starting from that row's response or from no effect, and climbs by iteratively reweighted least squares.
    """
    family = problem.family
    sizes = np.diff(starts, append=len(rows))
    tried = starts + np.append(0, np.arange(ROWS_TRIED))[:, None] % sizes  # tries × levels
    variances = np.vecdot(pulled, values)[tried]
    along = np.vecdot((pulled[tried] / variances[..., None]).repeat(sizes, axis=1), values)  # tries × rows
    errors = family.start_eta(rows) - linear
    shift = np.vstack([-present[tried[:1]], errors[tried[1:]]])
    for _ in range(CLIMBS):
        moves = along * shift.repeat(sizes, axis=1)
        found = family.derivatives(rows, linear + moves, own, 2)
        weights = climbing_weights(problem, rows, linear + moves, found)
        slope = np.add.reduceat(found[1] * along, starts, axis=1) - (present[tried] + shift) / variances
        shift = shift + slope / (np.add.reduceat(weights * along**2, starts, axis=1) + 1 / variances)
    moves = along * shift.repeat(sizes, axis=1)
    changes = family.log_density(rows, linear + moves, own) - family.log_density(rows, linear, own)
    gains = np.add.reduceat(changes, starts, axis=1) - shift * (present[tried] + shift / 2) / variances
    gains = np.where((gains > LEAST_GAIN) & (abs(shift) > 0.1 * problem.bend), gains, 0)
    best = gains.argmax(axis=0).repeat(sizes)
    return moves[best, np.arange(len(rows))] * (gains.max(axis=0) > 0).repeat(sizes)
