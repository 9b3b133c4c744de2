"""How far more quadrature points would move the estimates: the rule for nagq="auto", and the check of bias.

Nothing is refitted to find out. A better rule's gradient at the optimum gives the Newton step that it would take.
"""

import numpy as np

from ...optimise.trust_region import Local
from ...support.arrays import Floats
from ...support.blocks import eigen
from ..laplace.deviance import Laplace
from .clusters import Levels, Panel, levels_of, panels_of, quadrature_applies
from .integrals import hermite_rule
from .objective import integrate

# Shifts of an estimate, in standard errors: worth leaving Laplace's fit for, worth more points, and worth a warning.
WORTH_QUADRATURE = 0.1
WORTH_MORE_POINTS = 0.01
WORTH_A_WARNING = 1.0
# The numbers of points to try in turn, by the number of effects.
POINTS = {1: (5, 11, 25, 51, 101, 201), 2: (5, 9, 15, 25, 41), 3: (5, 7, 11, 15)}
# A first look takes this many points, on a sample of the levels with about this many rows times nodes.
FIRST_POINTS = {1: 5, 2: 5, 3: 4}
SAMPLE_NUMBERS = 200_000
# No more rows times nodes than this, which take a few seconds a step, unless the caller asks for them.
MOST_NUMBERS = 1e8
# A bound on the size of the terms that Laplace's approximation leaves out, below which they move nothing.
NEGLIGIBLE_TERMS = 0.02


def better_points(at: Laplace, local: Local, to_data: Floats, points: int) -> int:
    """The number of points to go on with, from the optimum with so many. The same number, if that is enough.

    `at` and `local` are for that optimum, and `to_data` takes its unbounded parameters to those that are reported.
    """
    problem = at.problem
    width = problem.pattern.width
    if not quadrature_applies(problem.pattern) or _meets_invalid_means(at):
        return points
    levels = levels_of(problem.pattern, slice(0, width))
    assert levels is not None
    if points == 1 and _first_look(at, local, to_data, levels) < WORTH_QUADRATURE / 2:
        return 1
    # Laplace's fit is judged by the second rule, since the first has just had its say.
    for more in POINTS[width][1:] if points == 1 else POINTS[width]:
        if more > points and more**width * problem.pattern.rows <= MOST_NUMBERS:
            panels = panels_of(problem, levels, more**width)
            change = _gradient(at, levels, panels, more) - local.gradient[0]
            shift = _largest_shift(at, local, to_data, change)
            return more if shift > (WORTH_QUADRATURE if points == 1 else WORTH_MORE_POINTS) else points
    return points


def biased_terms(at: Laplace, local: Local, to_data: Floats) -> dict[int, float]:
    """The terms, by position, whose effects Laplace's approximation integrates badly, with the shift in SEs.

    Each factor is integrated on its own, with the others' effects at their modes, so the shift is a rough one.
    """
    pattern = at.problem.pattern
    found = {}
    if _meets_invalid_means(at):
        return {}
    for _, slots in pattern.plan.slots:
        own = {n: term for n, term in enumerate(pattern.terms) if slots.columns.start <= term.columns.start < slots.columns.stop}
        # A factor with too many effects is judged by its first term, which as a rule has the intercept.
        position = min(own)
        levels = levels_of(pattern, slots.columns) or levels_of(pattern, own[position].columns)
        shift = 0.0 if levels is None else _first_look(at, local, to_data, levels, WORTH_A_WARNING)
        if shift > WORTH_A_WARNING:
            found[position] = shift
    return found


def _meets_invalid_means(at: Laplace) -> bool:
    """Whether nodes would fall where the family has no density. The integrand may not even be continuous there."""
    lower, upper = at.problem.family.eta_bounds
    if lower == -np.inf and upper == np.inf:
        return False
    reach = 6 * np.sqrt(abs(at.leverages))
    return bool((at.linear - reach <= lower).any() or (at.linear + reach >= upper).any())


def _first_look(at: Laplace, local: Local, to_data: Floats, levels: Levels, worth: float = WORTH_QUADRATURE) -> float:
    """The largest shift, roughly and cheaply. It is 0 where it is plainly less than `worth`."""
    if _omitted_terms(at, levels) < NEGLIGIBLE_TERMS * worth / WORTH_QUADRATURE:
        return 0.0
    points = FIRST_POINTS[levels.width]
    nodes = points**levels.width
    panels = panels_of(at.problem, levels, nodes, may_merge=False, most_rows=SAMPLE_NUMBERS / nodes**0.5 / 4)
    if quadrature_applies(at.problem.pattern) and all((panel.counts == 1).all() for panel in panels):
        by_laplace = local.gradient[0]
    else:
        by_laplace = _gradient(at, levels, panels, 1)
    return _largest_shift(at, local, to_data, _gradient(at, levels, panels, points) - by_laplace)


def _omitted_terms(at: Laplace, levels: Levels) -> float:
    """The root of the sum of squares, over levels, of a bound on the next terms of their log likelihoods.

    An estimate's shift in SEs is of this order: each level adds to the gradient, and the SE falls as the root of
    their number.
    """
    leverages = abs(at.leverages[0])
    cluster = levels.places[:, 0]
    fourth = np.bincount(cluster, abs(at.derivatives[4][0]) * leverages**2)
    third = np.bincount(cluster, abs(at.derivatives[3][0]) * leverages * np.sqrt(leverages))
    return float(np.linalg.norm(fourth / 8 + 5 * third**2 / 24))


def _gradient(at: Laplace, levels: Levels, panels: list[Panel], points: int) -> Floats:
    """In θ and then the unbounded parameters."""
    rule = hermite_rule(points, levels.width)
    sums = integrate(at.problem, panels, rule, levels.columns, at.states, at.charts, at.modes)
    return np.concatenate([at.charts.slopes(sums.covariance_gradient)[0], sums.rest_gradient[0]])


def _largest_shift(at: Laplace, local: Local, to_data: Floats, change: Floats) -> float:
    """That of any coefficient, variance or covariance, in its own SEs, if the deviance's gradient changed so."""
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
    shifts = abs(roots @ (root.T @ change)) / 2
    return float((shifts[errors > 0] / errors[errors > 0]).max(initial=0))
