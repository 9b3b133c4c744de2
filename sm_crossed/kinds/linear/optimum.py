"""Find the best optimum of the deviance: leap towards it, take Newton steps, and look for a better one."""

from collections.abc import Callable
from copy import copy

import numpy as np

from ...algebra.pattern import Block
from ...covariance import spectrum
from ...design import Design
from ...fit.effects import fitting_progress, pattern_of, threads_for
from ...fit.kind import Options
from ...fit.prior import WeakPrior
from ...optimise.search import best_minimum, level_grams
from ...optimise.space import SpaceObjective
from ...optimise.trust_region import MOST_ROUNDING, MOST_STEPS, Local, Minimum, minimise
from ...support import DataError, Floats, Indices, costs, record
from ...support.blocks import diagonal, eigen, product
from .likelihood import Likelihood, LinearProblem, Responses, build_problem

MOST_LEAPS = 20
# A leap changes no variance by more than this factor.
MOST_CHANGE = 10
# A landing keeps this share of each variance's sampling noise, since Newton's method is slow to leave a zero.
CLEARANCE = 0.003
# After a leap that gains this much deviance, the optimum is seldom near enough for Newton's method.
LONG_LEAP = 1000
# Shares of a sum of squares that are only rounding error. Without convergence, a larger one is the likely cause.
LEAST_LEFT_BY_FIXED = 1e-26
LEAST_LEFT_BY_RANDOM = 1e-15
LEAST_LEFT_UNCONVERGED = 1e-11


@record
class Optima:
    """The likelihood at each response's optimum, and the optimiser's record."""

    likelihood: Likelihood
    found: Minimum


class Deviance(SpaceObjective):
    """The deviance with β profiled out, and σ² unless `scale` gives it. Each member is one of the `responses`."""

    def __init__(self, problem: LinearProblem, responses: Responses, reml: bool, scale: Floats | None = None) -> None:
        self.problem = problem
        self.scale = scale
        self.responses = responses
        self.reml = reml
        self.space = problem.space
        self.tolerance = problem.pattern.tolerance
        self._latest: dict[bytes, Likelihood] = {}

    def likelihood(self, states: Floats, members: Indices) -> Likelihood:
        key = states.tobytes() + members.tobytes()
        if key not in self._latest:
            self._latest.clear()  # A factorisation may fill much of the memory: never hold two.
            covariance = self.space.covariance(states).copy()
            responses = self.responses.take(members)
            self._latest[key] = Likelihood(self.problem, responses, self.reml, covariance, self.scale)
        return self._latest[key]

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        at = self.likelihood(states, members)
        return Local(at.deviance, *at.derivatives(exact, self.scale is not None), at.charts.step_scale, at.rounding)


def prepare(design: Design, solver: str = "auto") -> LinearProblem:
    """A linear model's cross-products, laid out for one of `SOLVERS`."""
    with fitting_progress(costs.PREPARED_ROW * len(design), "Preparing") as advance:
        pattern = pattern_of(design, solver, design.root_weights)
        advance()
        with threads_for(pattern.plan):
            return build_problem(pattern, design.basis, design.root_weights)


def optimise(design: Design, problem: LinearProblem, options: Options, start: Floats | None = None) -> Optima:
    name = design.recipe.response_name
    weak = WeakPrior.of(design.recipe, problem.space) if options.prior else None
    with threads_for(problem.pattern.plan), fitting_progress(problem.pattern.expected_seconds) as advance:
        responses = problem.responses(design.net_response[None])
        left = responses.gram[0, -1, -1]
        check_variance_left(name, left, responses.fitted_part)
        is_costly = start is not None and problem.pattern.is_rough and problem.pattern.effort.is_refined
        optima = find_optima(problem, responses, options.reml, start, weak, advance, options.most_steps, is_costly)
        while finer := optima.likelihood.refined():
            start = optima.likelihood.covariance
            steps = optima.found.steps
            del optima  # Frees its factorisation before the next is made.
            responses = finer.responses(design.net_response[None])
            with fitting_progress(finer.pattern.expected_seconds, "Refining") as advance:
                left_steps = max(options.most_steps - steps, 0)
                optima = find_optima(finer, responses, options.reml, start, weak, advance, left_steps, is_costly=True)
            optima = Optima(optima.likelihood, optima.found.after(steps))
    least = LEAST_LEFT_BY_RANDOM if optima.found.certified[0] else LEAST_LEFT_UNCONVERGED
    if not optima.likelihood.residual_sum[0] > least * left:
        raise DataError(
            f"The random effects fit {name} exactly, or to six digits, leaving no residual variance to estimate. "
            "Is it constant within the levels of a grouping factor? If so, keep one row for each level."
        )
    return optima


def check_variance_left(name: str, left: float, fitted_part: Floats) -> None:
    """From the sum of squares that least squares leaves of the response, and its coefficients for the orthonormal X."""
    if left <= LEAST_LEFT_BY_FIXED * (fitted_part**2).sum():
        raise DataError(
            f"The fixed effects fit {name} exactly, leaving no variance. Is the response among the predictors?"
        )


def find_optima(
    problem: LinearProblem,
    responses: Responses,
    reml: bool,
    start: Floats | None = None,
    prior: WeakPrior | None = None,
    on_step: Callable[[], object] = lambda: None,
    most_steps: int = MOST_STEPS,
    is_costly: bool = False,
) -> Optima:
    """Minimise the deviance of each response. `start` is a Σ near the optima, if one is known.

    If each evaluation `is_costly`, Newton's method goes from there alone, with no leaps and no other starts.
    """
    objective = Deviance(problem, responses, reml)
    space = objective.space
    members = np.arange(len(responses.values))
    if not space.blocks:  # Least squares needs no search.
        states = np.zeros((len(members), 1))
        at = objective.likelihood(states, members)
        return Optima(at, Minimum(states, at.deviance, np.zeros(len(members)), np.isfinite(at.deviance), 0))
    if start is None:
        start = rough_start(problem, responses)
    states = space.states(np.broadcast_to(start, (len(members), space.width, space.width)))
    with np.errstate(all="ignore"):
        if not is_costly:
            states = _approach(objective, states, members, on_step)
        found = minimise(objective, states, on_step, most_steps)
        if not is_costly:
            levels = objective.likelihood(found.states, members).levels()
            found = best_minimum(objective, found, levels, problem.batch_size, on_step, most_steps)
        if prior:
            found = prior.minimum(objective, found.states, on_step, most_steps).after(found.steps)
    at = copy(objective.likelihood(found.states, members))  # The snapped Σ is too near to need its own factorisation.
    at.covariance = space.covariance(space.snap(found.states, problem.pattern.is_rough))
    return Optima(at, found)


def _approach(objective: Deviance, states: Floats, members: Indices, on_step: Callable[[], object]) -> Floats:
    """Leap once, and again for as long as the last leap came a long way, or left a variance far too small."""
    gain = 0.0
    for count in range(MOST_LEAPS):
        at = objective.likelihood(states, members)
        if count and not (is_worth_another_leap(at, gain) and at.rounding.max() <= MOST_ROUNDING):
            break
        deviance = at.deviance
        landing = leap(at)
        del at  # Frees its factorisation before the next is made.
        on_step()
        gain = (deviance - objective.likelihood(landing, members).deviance).mean()
        # The first landing is kept even if it is worse, as the start's factorisation is gone by now.
        if not gain > (0 if count else -np.inf):
            break
        states = landing
    return states


def rough_start(problem: LinearProblem, responses: Responses) -> Floats:
    """The spread of each factor's level means, as if no other factor were there. A start is safer too high."""
    pattern = problem.pattern
    sums = pattern.by_level([part[..., -1:] for part in responses.with_effects])
    squares = pattern.level_sums([product(own, own.mT) for own in sums])
    variance = responses.gram[:, -1:, -1] / pattern.rows  # batch × 1
    sizes = pattern.level_sums([gram**2 for gram in level_grams(pattern, problem.cross)]).diagonal(0, 1, 2)
    # A column of zeros has no sums either.
    scales = np.maximum(sizes * variance, 1e-300) ** -0.5  # batch × width
    return problem.space.clear_of_boundary(2 * squares * scales[:, None] * scales[..., None])


def is_worth_another_leap(at: Likelihood, last_gain: float) -> bool:
    """After a long leap that met no boundary, or if some effects vary more than twice as much as Σ predicts."""
    are_clear = ((at.charts.sds[:, t.columns] ** 2 > 1.01 * CLEARANCE * t.noise).all() for t in at.pattern.terms)
    if last_gain > LONG_LEAP and all(are_clear):
        return True
    # The gradient is the expected squared scores, which the determinants give, less the observed ones.
    room = (at.covariance_gradient + at.determinant_gradient).diagonal(0, 1, 2)
    return bool((room.min(axis=1) < -1e-6).all())


def leap(at: Likelihood) -> Floats:
    """The states after a step of average information, taken in the precisions of the level means and of the rows.

    In a balanced one-way design that lands on the optimum from anywhere.
    """
    information = at.average_information()  # In θ, then log σ².
    diagonal(information)[...] *= 1 + 1e-10
    diagonal(information)[:, :-1] += 1e-6 / at.charts.step_scale**2
    gradient = np.zeros(information.shape[:-1])
    gradient[:, :-1] = at.charts.slopes(at.covariance_gradient)
    step = np.linalg.solve(information, -gradient[..., None])[..., 0]
    row_precision = np.maximum(1 - step[:, -1:], 0.1)
    change = np.einsum("bs,bsij->bij", step[:, :-1] / row_precision, at.charts.directions)

    def landing(term: Block, block: Floats) -> Floats:
        # A level mean has the covariance block + noise. Each relative change s in it becomes 1 / (1 − s).
        noise = term.noise * term.structure.identity
        axes, sds = spectrum(block + noise)
        whitening = axes / sds[:, None]
        relative_changes, eigenvectors = eigen(whitening.mT @ change[:, term.columns, term.columns] @ whitening)
        root = (axes * sds[:, None]) @ eigenvectors
        inflation = 1 / np.clip(1 - relative_changes, 1 / MOST_CHANGE, MOST_CHANGE)
        total = (root * inflation[:, None]) @ root.mT
        return term.structure.inside(total - noise, CLEARANCE * term.noise)

    space = at.problem.space
    return space.by_block(space.states(at.covariance), landing)
