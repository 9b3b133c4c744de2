"""Search for Laplace's least deviance, past second modes and along an edge. Its starts come from a plain regression."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...optimise.search import MOST_STARTS, Levels, best_minimum
from ...optimise.space import Space, SpaceObjective
from ...optimise.trust_region import CERTIFIED_GAIN, Local, Minimum, minimise
from ...support import DataError, Floats, Indices
from .laplace import EPSILON, Laplace
from .objective import FromAfar, LaplaceDeviance
from .problem import GeneralisedProblem, Regression

# A start need not be nearer than this to the regression's least deviance.
ROUGH_TOLERANCE = 2.0
# No other predictor starts farther than this from where the regression put it.
FARTHEST = 5.0
# A small model is also searched from its corners, which lie this share of the way to a limit.
TOWARDS_LIMIT = 0.1
CORNER_TOLERANCE = 0.01
ONLY = np.zeros(1, dtype=int)
MOST_SHRINKINGS = 8
STEPS_BEFORE_EDGE = 20
STEPS_FROM_CORNER = 60
# A multiple of a variance's sampling noise.
CLEAR_OF_ZERO = 0.3
# An η this near the edge, as a share of `GeneralisedProblem.bend`, is on it.
NEAR_EDGE = 1e-3
# The last leaves the deviance within about so much of its least, for each row on the edge.
BARRIERS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)


def least_deviance(
    problem: GeneralisedProblem, start: Floats, cold_start: Floats, on_step: Callable[[], object], most_steps: int
) -> tuple[LaplaceDeviance, Minimum]:
    """The minimum, and its objective, whose problem has a barrier if the minimum lies on an edge.

    `cold_start` is the start that the regression gave, and may be `start` itself.
    """
    objective = LaplaceDeviance(problem, problem.fixed_part(problem.space.rest(cold_start)))
    has_edge = np.isfinite(problem.family.eta_bounds).any() and most_steps > STEPS_BEFORE_EDGE
    found = _descend(objective, start, on_step, STEPS_BEFORE_EDGE if has_edge else most_steps)
    if has_edge and not found.certified[0]:
        return _along_edge(problem, on_step, most_steps, found.steps)
    if found.steps >= most_steps or not np.isfinite(found.value[0]):
        return objective, found
    # A series whose variance vanishes under one correlation may have some under another.
    is_hidden = problem.pattern.series and is_near_zero(problem.space, found.states, CLEAR_OF_ZERO)
    if problem.pattern.plan.iterative and not is_hidden:
        while finer := objective.at(found.states, ONLY).refined():
            objective = LaplaceDeviance(finer, objective.at(found.states, ONLY).at.modes.linear)
            found = minimise(objective, found.states, on_step, max(most_steps - found.steps, 0)).after(found.steps)
        return objective, found
    levels = _levels(objective.at(found.states, ONLY).at)
    # Each start costs work on every row, so clear variances get only the search that a large linear model does.
    is_clear = found.certified[0] and not is_near_zero(problem.space, found.states, CLEAR_OF_ZERO)
    capacity = min(problem.batch_size, MOST_STARTS - 1) if is_clear else problem.batch_size
    if problem.space.blocks:
        found = _better(problem, found, best_minimum(objective, found, levels, capacity, on_step, most_steps))
    corners = corner_starts(problem, found, cold_start)
    if corners:
        others = _descend(objective, np.concatenate(corners), on_step, min(most_steps, STEPS_FROM_CORNER))
        for member in range(len(corners)):
            own = slice(member, member + 1)
            ends = others.states[own], others.value[own], others.gain[own], others.certified[own]
            found = _better(problem, found, Minimum(*ends, found.steps + others.steps))
    return objective, found


def _better(problem: GeneralisedProblem, found: Minimum, other: Minimum) -> Minimum:
    """Where weights can be negative, the effects' mode can lose its curvature, and Laplace's deviance then falls
    without end although the likelihood does not rise. So there a true minimum beats any lower point."""
    if found.certified[0] != other.certified[0] and not problem.family.is_log_concave:
        return found if found.certified[0] else other
    return other if other.value[0] < found.value[0] - CERTIFIED_GAIN else found


def _descend(objective: LaplaceDeviance, start: Floats, on_step: Callable[[], object], most_steps: int) -> Minimum:
    """Large variances can leave the effects with no valid mode, and small enough ones cannot."""
    members = np.arange(len(start))
    for _ in range(MOST_SHRINKINGS):
        has_modes = np.isfinite(objective.at(start, members, is_rough=True).at.value)
        if has_modes.all():
            break
        start = np.where(has_modes[:, None], start, objective.space.by_block(start, lambda _, block: block / 10))
    return minimise(FromAfar(objective, len(start)), start, on_step, most_steps)


def _along_edge(
    problem: GeneralisedProblem, on_step: Callable[[], object], most_steps: int, steps: int
) -> tuple[LaplaceDeviance, Minimum]:
    """Newton's steps stop where they first meet the edge. Under a barrier that is slowly lowered, they follow it."""
    space = problem.space
    rest = valid_rest(problem)
    states = space.inside(space.states(np.zeros((1, space.width, space.width)), rest), 0.1)
    guess = problem.fixed_part(rest)
    path: list[Floats] = []
    for barrier in BARRIERS:
        objective = LaplaceDeviance(replace(problem, barrier=barrier), guess)
        if len(path) > 1:
            # The optimum is nearly linear in the barrier, whereas Newton's first step would cross the edge.
            foreseen = space.inside(path[-1] + (path[-1] - path[-2]) / 10, 0)
            states = foreseen if np.isfinite(objective.at(foreseen, ONLY).at.value[0]) else states
        found = _descend(objective, states, on_step, most_steps)
        states = found.states
        path.append(states)
        guess = objective.at(states, ONLY).at.modes.linear
        steps += found.steps
    return objective, replace(found, steps=steps)


def _levels(at: Laplace) -> Levels:
    """Those of the linear model that has these modes' weights."""
    problem = at.problem
    weights = problem.sizes(at.weights)
    weighted = weights[..., None] * problem.fixed
    values, axes = np.linalg.eigh(problem.fixed.T @ weighted[0])
    fixed = problem.effect_sums(weighted)[0] @ (axes / np.sqrt(abs(values) + 1e-10 * values.max(initial=0)))
    products = problem.maps.cross_products(weights)
    return Levels(problem.pattern, products, at.modes.scores[..., 0], fixed, gradient=at.covariance_gradient)


class RegressionDeviance(SpaceObjective):
    """An objective whose one state is `rest`."""

    def __init__(self, regression: Regression, tolerance: float) -> None:
        self.regression = regression
        self.tolerance = tolerance
        self.space = Space(unbounded=regression.fixed.shape[1] + regression.own_count)
        self._own_columns = regression.own_columns(regression.rows)
        self._scale = np.ones((1, self.space.unbounded))
        self._scale[:, : regression.fixed.shape[1]] = regression.bend

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        regression = self.regression
        fixed = regression.fixed
        width = fixed.shape[1]
        linear = regression.fixed_part(states)
        found = regression.family.derivatives(regression.rows, linear, regression.own(states), 2, 2)
        gradient = np.zeros(states.shape)
        hessian = np.zeros((*states.shape, states.shape[1]))
        gradient[:, :width] = found[1] @ fixed
        hessian[:, :width, :width] = fixed.T * found[2][:, None] @ fixed
        for index, columns in enumerate(self._own_columns):
            gradient[:, width:] += found[0, index] @ columns
            hessian[:, width:, :width] += 2 * columns.T * found[1, index][:, None] @ fixed
            for other, other_columns in enumerate(self._own_columns):
                hessian[:, width:, width:] += columns.T * found[0, index, other][:, None] @ other_columns
        value = -2 * (found[0].sum(axis=1) + regression.constant)
        rounding = 100 * EPSILON * abs(found[0]).sum(axis=1)
        return Local(value, -2 * gradient, -hessian - hessian.mT, self._scale, rounding)


def fit_regression(regression: Regression, tolerance: float = ROUGH_TOLERANCE) -> Minimum:
    return minimise(RegressionDeviance(regression, tolerance), valid_rest(regression), most_steps=100)


def valid_rest(regression: Regression) -> Floats:
    """Least squares on the link scale, drawn towards a constant η until every mean is valid."""
    family = regression.family
    rows = regression.rows
    fixed = regression.fixed
    near = family.start_eta(rows)
    lower, _ = family.eta_bounds
    # With an offset, only a constant beyond the data's may be valid.
    safe = near.mean() - (np.min(regression.offset) if np.isfinite(lower) else np.max(regression.offset))
    targets = np.column_stack([near - regression.offset, np.full(len(near), safe)])
    # Weights that count rows must give the start of the rows written out, since a weak prior takes its scale from it.
    weighted = fixed if rows.frequencies is None else fixed * rows.frequencies[:, None]
    fitted, constant = np.linalg.solve(weighted.T @ fixed, weighted.T @ targets).T
    for share in (1, 0.7, 0.3, 0):
        coefficients = share * fitted + (1 - share) * constant
        linear = fixed @ coefficients + regression.offset
        if regression.is_valid(linear).all():
            own = np.linalg.solve(regression.own_transform, family.start(rows, linear))
            return np.concatenate([coefficients, own])[None]
    raise DataError(
        f"No fixed effects were found that give every row a valid mean under the {family.link.name} link. "
        "Add an intercept, or use the family's usual link."
    )


def row_weights(regression: Regression, rest: Floats) -> tuple[Floats, Floats]:
    """The rows' scores and the sizes of their weights, each (1 × rows)."""
    found = regression.family.derivatives(regression.rows, regression.fixed_part(rest), regression.own(rest), 2)
    return found[1], regression.sizes(-found[2])


def rough_start(problem: GeneralisedProblem, rest: Floats, scores: Floats, weights: Floats) -> Floats:
    """How much more each factor's levels differ in the regression's residuals than chance explains."""
    pattern = problem.pattern
    space = problem.space
    if not pattern.terms:
        return space.states(np.zeros((1, 1, 1)), rest)
    sums = pattern.by_level(pattern.by_stage(problem.effect_sums(scores[..., None])))
    grams = [blocks[..., 0] for blocks in problem.maps.level_blocks(weights[..., None])]
    excess = pattern.level_sums([own * own.mT - gram for own, gram in zip(sums, grams, strict=True)])
    scales = (pattern.level_sums([gram**2 for gram in grams]).diagonal(0, 1, 2) + 1e-100) ** -0.5
    spread = space.covariance(space.inside(space.states(excess * scales[:, None] * scales[..., None], rest), 0.2))
    # Beyond the link's bend, residuals grow faster than the effects that cause them.
    relative = spread.diagonal(0, 1, 2) * (problem.unit / problem.bend) ** 2 + EPSILON  # A low rank can leave a zero.
    damping = np.sqrt(np.log1p(relative) / relative)
    spread *= damping[:, None] * damping[..., None]
    # Nested factors have each been credited with the others' variance too.
    spread /= 1 + problem.overlap * (len(pattern.plan.slots) - 1)
    variance = float(spread[0].trace()) * problem.unit**2
    return space.inside(space.states(spread, _within_levels(problem, rest, variance)), 0.05)


def _within_levels(problem: GeneralisedProblem, rest: Floats, variance: float) -> Floats:
    """The regression describes the population's mean. These give it when a row's effects have this `variance`."""
    link = problem.family.link
    fixed = problem.unstacked.fixed
    moved = rest.copy()
    coefficients = moved[0, : fixed.shape[1]]
    if link.latent_variance is not None:
        scaled = coefficients if problem.family.has_intercept else moved
        scaled *= np.sqrt(1 + variance / link.latent_variance)
    elif link.name == "log" and np.isinf(problem.family.eta_bounds).all():
        coefficients -= variance / 2 * np.linalg.solve(fixed.T @ fixed, fixed.sum(axis=0))
    return moved


def restart(problem: GeneralisedProblem, optima: Floats, first: Floats, clearance: float = 0.05) -> Floats:
    """Starts near some `optima`, for other responses or constraints. `first` is the start that the regression gave.

    Far out along a dispersion or a zero's probability the likelihood is flat, and a search would never come back.
    """
    starts = problem.space.inside(optima, clearance) if clearance else optima.copy()
    if problem.own_count:
        own = starts[:, -problem.own_count :]
        distances = own - first[:, -problem.own_count :]
        changes = [abs(distances @ columns.T).max(axis=1) for columns in problem.own_columns(problem.rows)]
        own -= distances * (1 - FARTHEST / np.maximum(np.max(changes, axis=0), FARTHEST))[:, None]
    return starts


def is_near_zero(space: Space, state: Floats, clearance: float) -> bool:
    """Whether some variance is under this multiple of its sampling noise."""
    least_noise = min((block.noise for block in space.blocks), default=0)
    return bool((space.inside(state, clearance) - state).max() > clearance * least_noise / 10)


def corner_starts(problem: GeneralisedProblem, found: Minimum, first: Floats) -> list[Floats]:
    """Starts (1 × state) for a search that ended on a zero variance, at one of the family's limits, or in failure.

    Overdispersion, extra zeros and random effects can each stand in for another, and in little data each way of
    doing so can be a mode. One start has almost no random effects, and the others are each near one limit.
    """
    limits = problem.family.limits(problem.rows)
    # Under long tails the limit would win only because Laplace's approximation had broken down before it.
    if not limits or problem.batch_size < MOST_STARTS or problem.family.has_long_tails:
        return []
    space = problem.space
    optimum = found.states
    is_singular = is_near_zero(space, optimum, 1e-6)
    is_at_limit = (restart(problem, optimum, first, clearance=0) != optimum).any()
    if found.certified[0] and not (is_singular or is_at_limit):
        return []
    plain = fit_regression(problem.unstacked, CORNER_TOLERANCE)
    regression = space.states(np.zeros((1, space.width, space.width)), plain.states)
    starts = [restart(problem, regression, first, clearance=0.01)]
    for limit in limits:
        own = problem.own(space.rest(first))[0]
        own[limit.indices] += (limit.values - own[limit.indices]) * TOWARDS_LIMIT
        start = space.inside(first, 1)
        start[0, -problem.own_count :] = np.linalg.solve(problem.own_transform, own)
        starts.append(start)
    return starts
