"""The deviance by quadrature as the optimiser sees it, and how far more points would move the estimates.

Nothing is refitted to find that out. A better rule's gradient at the optimum gives the Newton step that it would take.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...algebra.pattern import Pattern
from ...families import Outcomes
from ...optimise.space import Charts
from ...optimise.trust_region import Local
from ...support import costs
from ...support.blocks import eigen, runs
from ...support.limits import require_memory
from ...support.types import Floats, Indices
from .clusters import (
    Centre,
    Integrals,
    Panel,
    RowEffects,
    Rule,
    hermite_rule,
    levels_of,
    panels_of,
    quadrature_applies,
    through_cholesky,
)
from .laplace import Laplace, Modes, find_modes
from .objective import LaplaceDeviance
from .problem import GeneralisedProblem

# With fewer points, Louis's identity is too rough even to choose steps.
POINTS_FOR_LOUIS = 5
# It gives the standard errors too, if it is off by no more than this share. They are then off by half as much.
LOUIS_ERROR = 4e-3
# In units of `step_scale`. Central differences are then good to about eight digits.
DIFFERENCE = 1e-4
# Shifts of an estimate, in standard errors: worth leaving Laplace's fit for, and worth more points.
WORTH_QUADRATURE = 0.1
WORTH_MORE_POINTS = 0.01
# A warning takes this shift, and this relative change in the factor's variance: with enough data any bias is many SEs.
WORTH_A_WARNING = 0.5
NOTABLE_CHANGE = 0.1
# Where a typical level's `_omitted_terms` exceed this, one step with few points shows only a fraction of that change.
FAR_OFF = 0.5
# The numbers of points to try in turn, by the number of effects.
POINTS = {1: (11, 25, 51, 101, 201), 2: (9, 15, 25, 41), 3: (7, 11, 15)}
# A first look takes this many points, on a sample of levels with at most this many rows.
FIRST_POINTS = {1: 5, 2: 5, 3: 4}
SAMPLE_ROWS = {1: 20_000, 2: 10_000, 3: 5_000}
# Between these shifts a second look decides, with all the levels and with quadrature's own Hessian.
IN_DOUBT = (0.05, 0.15)
SECOND_POINTS = {1: 11, 2: 7, 3: 5}
# No more rows times nodes than this, which take a few seconds a step, unless the caller asks for them.
MOST_NUMBERS = 1e8
# A shift is at most about this multiple of `_omitted_terms`.
SHIFT_FOR_TERMS = 5
# To effects with an SD of so many times `Regression.bend`, a row's probability is a step, which no rule integrates.
STEP_SD = 20


class Sums(NamedTuple):
    """The deviance, its gradients in Σ and in the unbounded parameters, and a Hessian as if Σ were linear in θ."""

    value: Floats
    covariance_gradient: Floats
    rest_gradient: Floats
    hessian: Floats


class QuadratureDeviance(LaplaceDeviance):
    """With so many `points` in each dimension. The modes, and where to start looking for them, are Laplace's."""

    def __init__(
        self, problem: GeneralisedProblem, guess: Floats, responses: Floats | None = None, *, points: int
    ) -> None:
        super().__init__(problem, guess, responses)
        levels = levels_of(problem.pattern, slice(0, problem.pattern.width))
        assert levels is not None
        self.points = points
        nodes = points**levels.width
        self.panels = panels_of(problem, levels, nodes, may_merge=responses is None)
        largest = nodes * max(panel.rows.size for panel in self.panels)
        require_memory(30.0 * largest, f"nagq={points} gives {nodes:,} nodes for each level.")
        self.rule = hermite_rule(points, levels.width)
        self.batch_size = min(max(costs.NODES_PER_BATCH // largest, 1), problem.batch_size)

    def _local(self, states: Floats, members: Indices, exact: bool) -> Local:
        at = self.at(states, members).at
        sums = self._sums(at.rows, states, at.charts, at.modes, with_hessian=True)
        rest_scale = self.problem.rest_scale(at.charts.covariance)
        local = at.charts.local(*sums, rest_scale, at.rounding)
        if self.points < POINTS_FOR_LOUIS or (exact and not self._is_right(at, members, sums.hessian, local)):
            scale = local.step_scale
            hessian = self._times_hessian(at, members, np.eye(scale.shape[1]) * scale[:, None]) / scale[..., None]
            return at.charts.local(*sums._replace(hessian=(hessian + hessian.mT) / 2), rest_scale, at.rounding)
        return local

    def _is_right(self, at: Laplace, members: Indices, hessian: Floats, local: Local) -> bool:
        """Whether Louis's Hessian agrees with a difference along one step, of about an SE on each of its axes."""
        if not np.isfinite(local.hessian).all():
            return False
        scale = local.step_scale
        curvatures, axes = eigen(local.hessian * scale[:, None] * scale[..., None])
        root = scale[..., None] * axes / np.sqrt(np.maximum(abs(curvatures), 1))[:, None]
        step = root.sum(axis=-1)[:, None]
        errors = (self._times_hessian(at, members, step) - step @ hessian) @ root
        return bool(abs(errors).max() < LOUIS_ERROR)

    def _sums(self, rows: Outcomes, states: Floats, charts: Charts, modes: Modes, with_hessian: bool) -> Sums:
        problem = self.problem
        responses = None if self.responses is None else rows.values
        columns = slice(0, problem.pattern.width)
        sums = integrate(problem, self.panels, self.rule, columns, states, charts, modes, responses, with_hessian)
        value = sums.value - 2 * problem.constant
        return sums._replace(value=np.where(modes.found & np.isfinite(value), value, np.inf))

    def _times_hessian(self, at: Laplace, members: Indices, steps: Floats) -> Floats:
        """`steps` (batch × steps × parameters) times the Hessian, from the exact gradients on both sides."""
        space = self.space
        batch, count, parameters = steps.shape
        source = np.arange(batch).repeat(2 * count)
        both_ways = DIFFERENCE * np.concatenate([steps, -steps], axis=1)
        moved = space.move(at.states[source], both_ways.reshape(-1, parameters))
        found = []
        for part in runs(len(moved), self.batch_size):
            rows = self.rows(members[source[part]])
            there = Charts(space, space.covariance(moved[part]))
            modes = find_modes(self.problem, rows, there, space.rest(moved[part]), at.linear[source[part]])
            sums = self._sums(rows, moved[part], there, modes, with_hessian=False)
            in_theta = np.einsum("btij,bij->bt", at.charts.directions[source[part]], sums.covariance_gradient)
            found.append(np.concatenate([in_theta, sums.rest_gradient], axis=1))
        gradients = np.concatenate(found).reshape(batch, 2, count, parameters)
        return (gradients[:, 0] - gradients[:, 1]) / (2 * DIFFERENCE)


def integrate(
    problem: GeneralisedProblem,
    panels: Sequence[Panel],
    rule: Rule,
    columns: slice,
    states: Floats,
    charts: Charts,
    modes: Modes,
    responses: Floats | None = None,
    with_hessian: bool = False,
) -> Sums:
    """Over the effects in some `columns` of Σ, with any others held at their modes."""
    # The nodes follow Σ's Cholesky root, which is smooth where its principal axes are not.
    axes = charts.axes[:, columns, columns]
    sds = charts.sds[:, columns]
    rotation, triangle = np.linalg.qr((axes * sds[:, None]).mT)
    root = triangle.mT
    own = problem.own(problem.space.rest(states))
    at = Centre(root, own, modes.linear + modes.remainder, modes.scores[..., 0])
    if with_hessian:
        # Any root serves for Louis's identity. The symmetric one's changes solve a Lyapunov equation.
        on_axes = axes.mT[:, None] @ charts.directions[:, :, columns, columns] @ axes[:, None]
        root_changes = axes[:, None] @ (on_axes / (sds[:, :, None] + sds[:, None])[:, None]) @ rotation[:, None]

    count = problem.space.theta_count
    value = np.zeros(len(states))
    in_root = np.zeros(root.shape)
    in_rest = np.zeros((len(states), problem.space.unbounded))
    hessian = np.zeros((len(states), count + in_rest.shape[1], count + in_rest.shape[1]))
    for panel in panels:
        outcomes = panel.outcomes if responses is None else panel.outcomes.with_values(responses[:, panel.rows.ravel()])
        integrals = Integrals(problem, panel, outcomes, rule, at, 2 if with_hessian else 1)
        value += integrals.deviance
        in_root += integrals.gradient[0]
        in_rest += integrals.gradient[1]
        if with_hessian:
            hessian += integrals.hessian(root_changes)

    inverse = rotation.mT @ (axes / sds[:, None]).mT
    in_block = inverse.mT @ through_cholesky(root.mT @ in_root) @ inverse
    if with_hessian:
        hessian[:, :count, :count] -= 2 * np.einsum("bsij,btij->bst", in_block[:, None] @ root_changes, root_changes)
    in_covariance = np.zeros(charts.covariance.shape)
    in_covariance[:, columns, columns] = in_block
    return Sums(value, in_covariance, in_rest, hessian)


class Shift(NamedTuple):
    """The `largest` change in a coefficient, variance or covariance, in its own SEs, and the change in Σ."""

    largest: float
    covariance: Floats


NO_SHIFT = Shift(0.0, np.empty((0, 0)))


def better_points(at: Laplace, local: Local, to_data: Floats, points: int) -> int:
    """The number of points to go on with, from the optimum with so many. The same number, if that is enough.

    `at` and `local` are for that optimum, and `to_data` takes its unbounded parameters to those that are reported.
    """
    problem = at.problem
    width = problem.pattern.width
    if not quadrature_applies(problem.pattern) or _meets_invalid_means(at):
        return points
    more = _next_points(problem.pattern, points)
    if more is None:
        return points
    levels = levels_of(problem.pattern, slice(0, width))
    assert levels is not None
    if points > 1:
        is_worth_it = runs_on(at) or _close_look(at, local, to_data, levels, more) > WORTH_MORE_POINTS
        return more if is_worth_it else points
    shift = _first_look(at, local, to_data, levels, WORTH_QUADRATURE).largest
    if IN_DOUBT[0] < shift < IN_DOUBT[1]:
        shift = _close_look(at, local, to_data, levels, SECOND_POINTS[width], with_hessian=True)
    return more if shift > WORTH_QUADRATURE else 1


def _next_points(pattern: Pattern, points: int) -> int | None:
    """None if "auto" goes no further."""
    width = pattern.width
    affordable = (count for count in POINTS[width] if count**width * pattern.rows <= MOST_NUMBERS)
    return next((count for count in affordable if count > points), None)


def runs_on(at: Laplace) -> bool:
    """Whether a variance has grown so large that the effects alone decide the responses of the rows that they reach.

    The likelihood is then level, and each rule's own error makes minima in it, among which rounding chooses.
    """
    problem = at.problem
    values = problem.pattern.random.data.reshape(problem.pattern.rows, -1)  # rows × effects, as quadrature applies
    is_wide = np.vecdot(values @ at.charts.covariance[0], values) > (STEP_SD * problem.bend) ** 2
    is_decided = at.derivatives[0][0] >= np.log(0.5) * problem.rows.weights_or_one
    return bool(problem.family.is_discrete and is_wide.any() and is_decided[is_wide].all())


def is_unsettled(at: Laplace, local: Local, to_data: Floats, points: int) -> bool:
    """Whether the points at which "auto" stopped were still too few."""
    pattern = at.problem.pattern
    levels = levels_of(pattern, slice(0, pattern.width))
    if levels is None:
        return False
    if more := _next_points(pattern, points):  # Either they were not worth it, or their search failed.
        return _close_look(at, local, to_data, levels, more) > 3 * WORTH_MORE_POINTS
    return _close_look(at, local, to_data, levels, 4 * points // 3) > WORTH_QUADRATURE


def biased_terms(at: Laplace, local: Local, to_data: Floats) -> dict[int, float]:
    """A term, by position, of each factor that Laplace's approximation integrates badly, with the shift in SEs.

    Each factor is integrated on its own, with the others' effects at their modes, so the shift is a rough one.
    """
    if _meets_invalid_means(at):
        return {}
    pattern = at.problem.pattern
    found = {}
    for _, slots in pattern.plan.slots:
        position = [term.columns.start for term in pattern.terms].index(slots.columns.start)
        # A factor with too many effects is judged by its first term, which as a rule has the intercept.
        levels = levels_of(pattern, slots.columns) or levels_of(pattern, pattern.terms[position].columns)
        if levels is None:
            continue
        shift = _first_look(at, local, to_data, levels, WORTH_A_WARNING)
        if shift.largest > WORTH_A_WARNING:
            change = shift.covariance.diagonal()[levels.columns].sum()
            variance = at.charts.covariance[0].diagonal()[levels.columns].sum()
            is_far_off = _omitted_terms(at, levels) ** 2 > FAR_OFF**2 * len(np.unique(levels.places[:, 0]))
            if is_far_off or abs(change) > NOTABLE_CHANGE * variance:
                found[position] = shift.largest
    return found


def _meets_invalid_means(at: Laplace) -> bool:
    """Whether nodes would fall where the family has no density. The integrand may not even be continuous there."""
    lower, upper = at.problem.family.eta_bounds
    if lower == -np.inf and upper == np.inf:
        return False
    reach = 6 * np.sqrt(abs(at.leverages))
    return bool((at.linear - reach <= lower).any() or (at.linear + reach >= upper).any())


def _first_look(at: Laplace, local: Local, to_data: Floats, levels: RowEffects, worth: float) -> Shift:
    """The shift from Laplace's optimum, roughly and cheaply. It is 0 where it is plainly less than `worth`."""
    if SHIFT_FOR_TERMS * _omitted_terms(at, levels) < worth:
        return NO_SHIFT
    points = FIRST_POINTS[levels.width]
    nodes = points**levels.width
    panels = panels_of(at.problem, levels, nodes, may_merge=False, most_rows=SAMPLE_ROWS[levels.width])
    if quadrature_applies(at.problem.pattern) and all((panel.counts == 1).all() for panel in panels):
        by_laplace = local.gradient[0]
    else:
        by_laplace = _gradient(at, levels, panels, 1)
    return _shift(at, local, to_data, _gradient(at, levels, panels, points) - by_laplace)


def _close_look(
    at: Laplace, local: Local, to_data: Floats, levels: RowEffects, points: int, with_hessian: bool = False
) -> float:
    """The largest shift that so many points would make, from all the levels."""
    panels = panels_of(at.problem, levels, points**levels.width)
    sums = _sums(at, levels, panels, points, with_hessian)
    better = at.charts.local(*sums, at.problem.rest_scale(at.charts.covariance), local.rounding)
    return _shift(at, better if with_hessian else local, to_data, better.gradient[0] - local.gradient[0]).largest


def _omitted_terms(at: Laplace, levels: RowEffects) -> float:
    """The root of the sum of squares, over levels, of a bound on the next terms of their log likelihoods.

    An estimate's shift in SEs is of this order: each level adds to the gradient, and the SE falls as the root of
    their number.
    """
    leverages = abs(at.leverages[0])
    cluster = levels.places[:, 0]
    fourth = np.bincount(cluster, abs(at.derivatives[4][0]) * leverages**2)
    third = np.bincount(cluster, abs(at.derivatives[3][0]) * leverages * np.sqrt(leverages))
    return float(np.linalg.norm(fourth / 8 + 5 * third**2 / 24))


def _sums(at: Laplace, levels: RowEffects, panels: list[Panel], points: int, with_hessian: bool = False) -> Sums:
    rule = hermite_rule(points, levels.width)
    return integrate(at.problem, panels, rule, levels.columns, at.states, at.charts, at.modes, None, with_hessian)


def _gradient(at: Laplace, levels: RowEffects, panels: list[Panel], points: int) -> Floats:
    """In θ and then the unbounded parameters."""
    sums = _sums(at, levels, panels, points)
    return np.concatenate([at.charts.slopes(sums.covariance_gradient)[0], sums.rest_gradient[0]])


def _shift(at: Laplace, local: Local, to_data: Floats, change: Floats) -> Shift:
    """What Newton's step would do if the deviance's gradient changed so."""
    scale = local.step_scale[0]
    information = local.hessian * scale * scale[:, None] / 2
    if not np.isfinite(information.sum() + change.sum()):
        return NO_SHIFT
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
    shifts = abs(roots @ step)[errors > 0] / errors[errors > 0]
    return Shift(float(shifts.max(initial=0)), np.tensordot(root[:count] @ step, at.charts.directions[0], 1))
