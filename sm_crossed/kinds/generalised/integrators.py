"""The ways to integrate a generalised model's random effects out, and how "auto" chooses among them.

It asks how far a better one would move the estimates, in their standard errors. Nothing is refitted to find that out:
the better method's gradient at the optimum gives the step that it would take.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from ...algebra.pattern import Pattern
from ...optimise.trust_region import Local, Minimum, minimise
from ...support import CrossedError, Floats
from ...support.blocks import eigen
from .clusters import MOST_EFFECTS, MOST_NESTED_EFFECTS, entry_columns, levels_of, panels_of
from .laplace import Laplace
from .objective import LaplaceDeviance, WithLongTailSteps
from .problem import GeneralisedProblem
from .propagation import Propagation, PropagationDeviance, Sites
from .quadrature import QuadratureDeviance, Sums, integrate
from .search import ONLY, restart

# Shifts of an estimate, in standard errors: worth leaving Laplace's fit for, and worth a warning if that fails.
WORTH_LEAVING = 0.1
WORTH_A_WARNING = 0.5
# And worth more points, for one factor and for nested ones, where they cost more.
WORTH_MORE_POINTS = 0.01
WORTH_MORE_NESTED = 0.04
# Where the points run out, a warning takes this multiple of either.
UNSETTLED = 3
# The numbers of points to try in turn, by the number of effects.
POINTS = {1: (11, 25, 51, 101, 201), 2: (9, 15, 25, 41), 3: (7, 11, 15)}
NESTED_POINTS = {2: (7, 11, 17, 25, 41, 61), 3: (5, 7, 11, 15, 21), 4: (5, 7, 9, 11)}
# Nested factors start with so many points for each `Regression.bend` in the largest posterior SD of a row's η.
POINTS_PER_SD = 8
# A first look takes this many points, on a sample of levels with at most this many rows.
FIRST_POINTS = {1: 5, 2: 5, 3: 4, 4: 3}
SAMPLE_ROWS = {1: 20_000, 2: 10_000, 3: 5_000, 4: 5_000}
# Between these shifts a second look decides, with all the levels and with quadrature's own Hessian.
IN_DOUBT = (0.05, 0.15)
SECOND_POINTS = {1: 11, 2: 7, 3: 5, 4: 5}
# No more rows times nodes than this, which take a few seconds a step, unless the caller asks for them.
MOST_NUMBERS = 1e8
# Nor more than this in one outermost level of nested factors, which is held in memory at once.
MOST_IN_LEVEL = 5e6
# A look by propagation stops at this gap, where its gradient is off by about 0.01 standard errors.
LOOK_GAP = 5e-4
# A shift is at most about this multiple of `_omitted_terms`.
SHIFT_FOR_TERMS = 5
NO_VARIANCE = 1e-6
# From so many rows, standard errors are so small that any bias shows in them, and propagation takes over 2 GB.
HUGE_ROWS = 2e6
# Laplace's variances are too low by about the square of `_level_uncertainty`. Under this, that is 0.5%.
WELL_KNOWN = 0.07
# Against quadrature, propagation leaves a variance too low by about this share, times a typical row's posterior
# variance in units of `Regression.bend`². Where that is under 1, an SD is within about 7%.
PROPAGATION_BIAS = 0.16
# To effects with an SD of so many times `Regression.bend`, a row's probability is a step, which no rule integrates.
STEP_SD = 20
# Beyond these, the outermost weights underflow, and the nodes alone fill the memory.
MOST_POINTS = 301
MOST_NODES = 200_000
# A start need not be nearer than this to its least deviance.
NEAR_ENOUGH = 0.5
# From Laplace's optimum, a search by propagation that takes more steps than this is failing.
MOST_PROPAGATED = 60


def affordable_points(pattern: Pattern) -> list[int]:
    """Those that "auto" may use, in rising order. There are none where quadrature does not apply."""
    levels = levels_of(pattern)
    if levels is None:
        return []
    most = MOST_NUMBERS / pattern.rows
    choices = POINTS
    if len(levels.factors) > 1:
        most = min(most, MOST_IN_LEVEL / np.bincount(levels.places[:, -1]).max())
        choices = NESTED_POINTS
    return [count for count in choices[pattern.width] if count**pattern.width <= most]


def laplace_shift(at: Laplace, local: Local, to_data: Floats) -> float:
    """From Laplace's optimum: 0 where it is plainly not worth leaving, and NaN where no better method works there.

    `at` and `local` are for that optimum, and `to_data` takes its unbounded parameters to those that are reported.
    """
    problem = at.problem
    if problem.is_restricted:  # The integrals over the effects are the same as under ML.
        problem = replace(problem, is_restricted=False)
        at = Laplace(problem, at.rows, at.states, at.linear)
    if SHIFT_FOR_TERMS * _omitted_terms(at) < WORTH_LEAVING:
        return 0.0
    if affordable_points(problem.pattern):
        return _by_quadrature(at, local, to_data)
    if problem.pattern.rows > HUGE_ROWS and _level_uncertainty(at) < WELL_KNOWN:
        return 0.0
    natural = Sites(problem, at.rows).tangent(at.linear, at.own)
    better = Propagation(problem, at.rows, at.states, natural, LOOK_GAP)
    if not np.isfinite(better.value[0]):
        return np.nan
    lift = _lift(at, better.covariance_gradient - at.covariance_gradient)
    return max(lift, _shift(at, local, to_data, _joined(at, better) - _joined(at, at)))


def _by_quadrature(at: Laplace, local: Local, to_data: Floats) -> float:
    problem = at.problem
    width = problem.pattern.width
    points = FIRST_POINTS[width]
    panels = panels_of(problem, points, may_merge=False, most_rows=SAMPLE_ROWS[width])
    is_whole = all((panel.counts == 1).all() for panel in panels)
    by_laplace = at if is_whole else integrate(problem, panels, 1, at.modes)
    sums = integrate(problem, panels, points, at.modes)
    lift = _lift(at, sums.covariance_gradient - by_laplace.covariance_gradient)
    shift = _shift(at, local, to_data, _joined(at, sums) - _joined(at, by_laplace))
    if lift > WORTH_LEAVING or not IN_DOUBT[0] < shift < IN_DOUBT[1]:
        return max(lift, shift)
    points = SECOND_POINTS[width]
    sums = integrate(problem, panels_of(problem, points, may_merge=True), points, at.modes, with_hessian=True)
    better = at.charts.local(*sums, at.problem.rest_scale(at.charts.covariance), local.rounding)
    return _shift(at, better, to_data, better.gradient[0] - _joined(at, at))


def are_enough(at: Laplace, local: Local, to_data: Floats, points: int, leniency: float = 1) -> bool:
    """Whether more points would make no difference to the optimum with so many, or under `leniency` times that."""
    if len(at.problem.pattern.plan.slots) > 1:  # More would cost as much as the fit, and a fifth fewer are further off.
        other = round(0.8 * points)
        worth = WORTH_MORE_NESTED
    else:
        other = next((count for count in affordable_points(at.problem.pattern) if count > points), 4 * points // 3)
        worth = WORTH_MORE_POINTS
    sums = integrate(at.problem, panels_of(at.problem, other, may_merge=True), other, at.modes)
    by_prior = at.problem.prior.local(at.states).gradient[0] if at.problem.prior else 0
    return _shift(at, local, to_data, _joined(at, sums) + by_prior - local.gradient[0]) <= leniency * worth


def propagation_shift(at: Laplace, theta_root: Floats) -> float:
    """Roughly, how far propagation leaves the rows' total variance below exact ML's. θ's covariance is root · root′."""
    pattern = at.problem.pattern
    typical = np.exp(np.log(abs(at.leverages)).mean()) / at.problem.bend**2
    if not (typical > 1 and at.problem.family.is_discrete):
        return 0.0
    totals = np.zeros(at.charts.covariance.shape)  # The total's gradient in Σ.
    for term in pattern.terms:
        totals[0, term.columns, term.columns] = term.gram
    error = np.linalg.norm(at.charts.slopes(totals) @ theta_root)
    return float(PROPAGATION_BIAS * min(typical, 3) * (totals * at.charts.covariance).sum() / error)


def row_variances(at: Laplace) -> Floats:
    """The variance (rows,) that the effects add to each row's η, were its levels unrelated."""
    pattern = at.problem.pattern
    columns = entry_columns(pattern)
    values = pattern.random.data.reshape(pattern.rows, -1)
    is_other_level = (columns[:, None] == columns) & ~np.eye(len(columns), dtype=bool)
    return np.vecdot(values @ np.where(is_other_level, 0, at.charts.covariance[0][np.ix_(columns, columns)]), values)


def runs_on(at: Laplace) -> bool:
    """Whether a variance has grown so large that the effects alone decide the responses of the rows that they reach.

    The likelihood is then level, and each rule's own error makes minima in it, among which rounding chooses.
    """
    problem = at.problem
    is_wide = row_variances(at) > (STEP_SD * problem.bend) ** 2
    is_decided = at.derivatives[0][0] >= np.log(0.5) * problem.rows.weights_or_one
    return bool(problem.family.is_discrete and is_wide.any() and is_decided[is_wide].all())


def meets_invalid_means(at: Laplace) -> bool:
    """Whether nodes would fall where the family has no density. The integrand may not even be continuous there."""
    lower, upper = at.problem.family.eta_bounds
    if lower == -np.inf and upper == np.inf:
        return False
    reach = 6 * np.sqrt(abs(at.leverages))
    return bool((at.linear - reach <= lower).any() or (at.linear + reach >= upper).any())


def _omitted_terms(at: Laplace) -> float:
    """The root of the sum of squares, over a factor's levels, of a bound on the next terms of their log likelihoods.

    An estimate's shift in SEs is of this order: each level adds to the gradient, and the SE falls as the root of
    their number. A row is credited to the factor in which it is most alone, for there its posterior is least normal.
    """
    pattern = at.problem.pattern
    places = pattern.random.indices.reshape(pattern.rows, -1)
    alone = np.bincount(places.ravel())[places].argmin(axis=1)
    cluster = places[np.arange(pattern.rows), alone]
    leverages = abs(at.leverages[0])
    fourth = np.bincount(cluster, abs(at.derivatives[4][0]) * leverages**2)
    third = np.bincount(cluster, abs(at.derivatives[3][0]) * leverages * np.sqrt(leverages))
    return float(np.linalg.norm(fourth / 8 + 5 * third**2 / 24))


def _level_uncertainty(at: Laplace) -> float:
    """The posterior variance of η in units of `Regression.bend`², averaged over the least known factor's levels."""
    pattern = at.problem.pattern
    by_factor = []
    for places in pattern.random.indices.reshape(pattern.rows, -1).T:
        sizes = np.bincount(places)
        totals = np.bincount(places, abs(at.leverages[0]))
        by_factor.append(np.mean(totals[sizes > 0] / sizes[sizes > 0]))
    return float(max(by_factor)) / at.problem.bend**2


def _lift(at: Laplace, change: Floats) -> float:
    """By how many standard errors a variance would leave zero, if the gradient in Σ changed so. θ's cannot show it."""
    before = at.covariance_gradient[0].diagonal()
    information = at.problem.pattern.level_sums([one**2 for one in at.level_precisions])[0].diagonal() / 2
    is_held = (at.charts.covariance[0].diagonal() < NO_VARIANCE) & (before > 0) & (information > 0)
    slopes = (before + change[0].diagonal())[is_held]
    return float((-slopes / 2 / np.sqrt(information[is_held])).max(initial=0))


def _joined(at: Laplace, better: Sums | Laplace) -> Floats:
    """Its gradient in θ and then the unbounded parameters."""
    return np.concatenate([at.charts.slopes(better.covariance_gradient)[0], better.rest_gradient[0]])


def _shift(at: Laplace, local: Local, to_data: Floats, change: Floats) -> float:
    """The most that Newton's step would move a coefficient, variance or covariance, if the gradient changed so."""
    scale = local.step_scale[0]
    information = local.hessian * scale * scale[:, None] / 2
    if not np.isfinite(information.sum() + change.sum()):
        return 0.0
    (curvatures,), (axes,) = eigen(information)
    root = scale[:, None] * axes / np.sqrt(np.maximum(abs(curvatures), 1e-6))  # The covariance is root · root′.
    count = at.problem.space.theta_count
    reported = [to_data @ root[count:]]
    for block in at.problem.space.blocks:
        entries = block.transform @ block.of(at.charts.directions[0]) @ block.transform.T
        reported.append(entries.reshape(count, -1).T @ root[:count])
    roots = np.vstack(reported)
    errors = np.linalg.norm(roots, axis=1)
    step = -root.T @ change / 2  # In independent standard errors.
    return float((abs(roots @ step)[errors > 0] / errors[errors > 0]).max(initial=0))


@dataclass(frozen=True)
class Integrator:
    """`nagq` is 1 for Laplace's approximation, "ep" for propagation, or quadrature's points in each dimension."""

    nagq: int | Literal["ep"]

    def __str__(self) -> str:
        if self.nagq == "ep":
            return "expectation propagation"
        return "Laplace's approximation" if self.nagq == 1 else f"adaptive quadrature, {self.nagq} points"

    def objective(self, problem: GeneralisedProblem, guess: Floats, responses: Floats | None = None) -> LaplaceDeviance:
        if self.nagq == "ep":
            return PropagationDeviance(problem, guess, responses)
        if self.nagq == 1:
            return LaplaceDeviance(problem, guess, responses)
        return QuadratureDeviance(problem, guess, responses, points=self.nagq)


LAPLACE = Integrator(1)
PROPAGATION = Integrator("ep")


def integrator_for(nagq: object, problem: GeneralisedProblem) -> Integrator:
    """The one that a value of `nagq` other than "auto" asks for. It must apply to the problem."""
    pattern = problem.pattern
    if problem.is_coupled and nagq != 1:
        raise CrossedError(
            f"Effects in the dispersion or the zeros that share a row's density with the mean take Laplace's "
            f"approximation, and not nagq={nagq!r}. Use nagq=1 or 'auto'."
        )
    if isinstance(nagq, str) and nagq == "ep":
        return PROPAGATION if pattern.terms else LAPLACE
    if isinstance(nagq, bool) or not isinstance(nagq, int | np.integer) or nagq < 1:
        raise CrossedError(
            f"nagq must be 'auto', 1 for Laplace's approximation, a number of points, or 'ep' for expectation "
            f"propagation, not {nagq!r}."
        )
    if nagq == 1 or not pattern.terms:
        return LAPLACE
    if levels_of(pattern) is None:
        raise CrossedError(
            f"nagq={nagq} asks for quadrature, which needs one grouping factor with at most {MOST_EFFECTS} "
            f"effects, or nested factors with at most {MOST_NESTED_EFFECTS} in all, and one independent level for "
            "each row. Use nagq='ep', which takes any design, or 'auto'."
        )
    most = min(MOST_POINTS, int(MOST_NODES ** (1 / pattern.width)))
    if nagq > most:
        raise CrossedError(f"nagq can be at most {most} for this model, not {nagq}. 'auto' chooses enough points.")
    return Integrator(int(nagq))


def common_integrator(optima: Sequence[tuple[Integrator, Laplace]]) -> Integrator:
    """One for all of some models, from the integrator that each has used and its modes at that optimum."""
    optima = [(integrator, at) for integrator, at in optima if at.problem.pattern.terms]  # The others need none.
    used = {integrator for integrator, _ in optima}
    if len(used) <= 1:
        return next(iter(used), LAPLACE)
    if any(integrator == LAPLACE and (at.problem.is_coupled or meets_invalid_means(at)) for integrator, at in optima):
        return LAPLACE
    if PROPAGATION in used:
        return PROPAGATION
    points = max(int(integrator.nagq) for integrator in used)
    for integrator, at in optima:  # Points that are cheap for one effect can be too many for three.
        points = min(points, max([int(integrator.nagq), *affordable_points(at.problem.pattern)]))
    return PROPAGATION if points == 1 else Integrator(points)


class Integrated(NamedTuple):
    """The minimum that was `found` of an integrator's objective. `cold_start` (1 × state) is the regression's."""

    integrator: Integrator
    objective: LaplaceDeviance
    found: Minimum
    cold_start: Floats

    @property
    def at(self) -> Laplace:
        return self.objective.at(self.found.states, ONLY).at

    @property
    def runs_on(self) -> bool:
        """Whether a better integration than Laplace's has followed a variance that has no bound."""
        return self.integrator != LAPLACE and runs_on(self.at)

    @property
    def is_astray(self) -> bool:
        """Whether Laplace's approximation, under long tails, has broken down or has been drawn to normal errors."""
        problem = self.objective.problem
        if self.integrator != LAPLACE or not problem.family.has_long_tails:
            return False
        states = self.found.states
        return not self.found.certified[0] or (restart(problem, states, self.cold_start, clearance=0) != states).any()

    def continued(
        self, integrator: Integrator, on_step: Callable[[], object], most_steps: int, tolerance: float = 0
    ) -> "Integrated":
        """Another integrator's minimum, searched for from this one, until no more than `tolerance` is left to gain."""
        if integrator == self.integrator:
            return self
        problem = self.objective.problem
        start = self.found.states
        guess = self.at.modes.linear
        # From so far out, or from where a mode has lost its curvature, the search would not come back.
        if runs_on(self.at) or self.is_astray:
            start = self.cold_start
            guess = problem.fixed_part(problem.space.rest(start))
        objective = integrator.objective(problem, guess)
        objective.tolerance = max(objective.tolerance, tolerance)
        found = minimise(WithLongTailSteps(objective, 1), start, on_step, most_steps)
        return Integrated(integrator, objective, found.after(self.found.steps), self.cold_start)


def accurate_enough(
    laplace: Integrated, to_data: Floats, on_step: Callable[[], object], most_steps: int
) -> tuple[Integrated, bool]:
    """For nagq="auto": go on to better integrators while they make a difference. Also, whether the last was enough.

    `to_data` takes the unbounded parameters to those that are reported.
    """
    pattern = laplace.objective.problem.pattern
    if laplace.at.problem.is_coupled or meets_invalid_means(laplace.at):
        return laplace, False
    local = laplace.objective.local(laplace.found.states, ONLY, exact=False)
    # Laplace's search can end on a false optimum, or on none, where a mode has lost its curvature.
    has_failed = not laplace.found.certified[0] and laplace.found.steps < most_steps
    if laplace_shift(laplace.at, local, to_data) <= WORTH_LEAVING and not (has_failed or laplace.is_astray):
        return laplace, True
    choices = affordable_points(pattern)
    if not choices:
        best = laplace.continued(PROPAGATION, on_step, min(most_steps, MOST_PROPAGATED))
        return (best if best.found.certified[0] or best.runs_on else laplace), False
    best = laplace
    if len(pattern.plan.slots) > 1:  # Propagation's steps cost less, and end near the optimum.
        near = laplace.continued(PROPAGATION, on_step, min(most_steps, MOST_PROPAGATED), NEAR_ENOUGH)
        best = near if near.found.gain[0] <= NEAR_ENOUGH and np.isfinite(near.found.value[0]) else laplace
        least = POINTS_PER_SD * np.sqrt(abs(best.at.leverages).max()) / best.objective.problem.bend
        choices = [points for points in choices if points >= least] or choices[-1:]
    best = best.continued(Integrator(choices[0]), on_step, most_steps)
    for used, points in pairwise(choices):
        if meets_invalid_means(best.at):
            break
        local = best.objective.local(best.found.states, ONLY, exact=False)
        if not best.runs_on and are_enough(best.at, local, to_data, used):
            return best, True
        finer = best.continued(Integrator(points), on_step, most_steps)
        if best.found.certified[0] and not (finer.found.certified[0] or finer.runs_on):
            break
        best = finer
    return best, False
