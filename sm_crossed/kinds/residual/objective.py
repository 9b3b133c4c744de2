"""The deviance as the optimiser takes it, the search for its optimum, and the checks that there is one."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...design import Recipe
from ...optimise.search import best_minimum
from ...optimise.space import Charts, SpaceObjective
from ...optimise.trust_region import Certificate, Local, Minimum, minimise
from ...support import DataError, Floats, Indices
from ..linear.information import NO_INFORMATION
from ..linear.optimum import Deviance
from .likelihood import Directions, MixedLikelihood, ResidualLikelihood
from .problem import ResidualProblem
from .setup import Setup
from .visits import likelihood_at

# A long step in the log of an SD, and in a serial correlation's parameter.
LONG_STEP = 0.7
# The share of a long step over which gradients are differenced. It leaves about eight digits.
DIFFERENCE = 1e-4
# Where R is nearly singular beside random terms, the gradient has few digits, and a longer step keeps two or three.
LONGEST_DIFFERENCE = 5e-3
# A search beside random terms that is unfinished after so many steps may be following a variance down to zero.
STEPS_BEFORE_FLOOR = 60
# As a share of σ².
LEAST_VARIANCE = 1e-6
# R counts as singular if a subject's other residuals leave so little of one's variance.
LEAST_SHARE = 2e-6
# Only a variance under this share of the largest is suspected of being zero.
TINY_VARIANCE = 1e-4
# In a long step of a log SD. One degree of freedom gives about 2.
LITTLE_INFORMATION = 0.01


class Expansion:
    """The likelihood's derivatives in the parameters of the charts around its state."""

    def __init__(self, at: ResidualLikelihood) -> None:
        self.at = at
        space = at.problem.space
        self.charts = Charts(space, at.covariance[None])
        self.step_scale = np.append(self.charts.step_scale, np.full(space.unbounded, LONG_STEP))
        covariance = np.zeros((len(self.step_scale), space.width, space.width))
        covariance[: space.theta_count] = self.charts.directions[0]
        self.directions = Directions(covariance, np.eye(len(covariance), space.unbounded, -space.theta_count))

    @cached_property
    def average_information(self) -> Floats:
        return self.at.average_information(self.directions)

    @property
    def scaled_information(self) -> Floats:
        """The same, in units of `step_scale`."""
        return self.average_information * np.outer(self.step_scale, self.step_scale)

    def local(self, exact: bool) -> Local:
        at = self.at
        covariance, rest = at.gradient
        hessian = self._exact_hessian if exact else self.average_information - at.shortfall(self.directions)
        value = np.array([at.deviance])
        rounding = np.array([at.rounding])
        return self.charts.local(value, covariance[None], rest[None], hessian[None], LONG_STEP, rounding)

    @cached_property
    def _exact_hessian(self) -> Floats:
        """Columns with no closed form are central differences of the exact gradient."""
        at = self.at
        known = at.known_hessian(self.directions)
        count = len(known)
        hessian = np.empty((len(self.step_scale),) * 2)
        hessian[:count, :count] = known
        share = np.clip(0.1 * at.gradient_rounding ** (1 / 3), DIFFERENCE, LONGEST_DIFFERENCE)
        for index in range(count, len(hessian)):
            step = np.zeros(len(hessian))
            step[index] = share * self.step_scale[index]
            hessian[:, index] = (self._slopes_after(step) - self._slopes_after(-step)) / (2 * step[index])
        hessian[count:, :count] = hessian[:count, count:].T
        return (hessian + hessian.T) / 2

    def _slopes_after(self, step: Floats) -> Floats:
        at = self.at
        moved = at.problem.space.move(at.state[None], step[None])[0]
        gradient = likelihood_at(at.problem, at.reml, moved).gradient
        return np.append(self.charts.slopes(gradient.covariance[None]), gradient.rest)


class ResidualDeviance(SpaceObjective):
    """An objective with one response. A batch of states is worked through in turn."""

    def __init__(self, problem: ResidualProblem, reml: bool) -> None:
        self.problem = problem
        self.reml = reml
        self.space = problem.space
        subjects = len(problem.rows.occasions.sizes)
        # About six digits of the worst determined variance.
        self.tolerance = 1e-11 * min([subjects, *(block.levels for block in self.space.blocks)])
        self._latest: Expansion | None = None

    def expansion(self, state: Floats) -> Expansion:
        if self._latest is None or not np.array_equal(state, self._latest.at.state):
            self._latest = None  # A factorisation may fill much of the memory: never hold two.
            self._latest = Expansion(likelihood_at(self.problem, self.reml, state.copy()))
        return self._latest

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        return Local.joined(self._local(state, exact) for state in states)

    def _local(self, state: Floats, exact: bool) -> Local:
        try:
            return self.expansion(state).local(exact)
        except np.linalg.LinAlgError:  # Some subject's covariance is singular.
            count = self.space.theta_count + self.space.unbounded
            ones = np.ones((1, count))
            return Local(np.array([np.inf]), 0 * ones, np.zeros((1, count, count)), ones, np.ones(1))


def find_optimum(
    objective: ResidualDeviance, start: Floats, on_step: Callable[[], object], most_steps: int
) -> tuple[ResidualLikelihood, Certificate]:
    """Newton's method, and then other starts. It gives the likelihood where the search ended."""
    if objective.problem.random and not (objective.problem.residual_blocks or objective.space.unbounded):
        return _beside_known(objective, start, on_step, most_steps)
    first_steps = min(most_steps, STEPS_BEFORE_FLOOR) if objective.problem.random else most_steps
    differenced = objective.space.theta_count - objective.problem.random_space.theta_count + objective.space.unbounded
    found = minimise(objective, start[None], on_step, first_steps, exact_cost=differenced)
    # A variance may first fall under the floor in the second stretch.
    for _ in range(2):
        if objective.problem.random and not found.certified[0] and found.steps < most_steps:
            objective, found = _finish(objective, found, on_step, most_steps - found.steps)
    at = objective.expansion(found.states[0]).at
    if found.certified[0] and not at.is_unbounded:
        other = best_minimum(objective, found, at.levels(), 1, on_step, first_steps)
        if objective.problem.random and not other.certified[0]:
            objective, other = _finish(objective, other, on_step, most_steps)
        if other is not found and other.certified[0]:
            there = objective.expansion(other.states[0]).at
            # In a small model, V can often be made singular somewhere. That is no rival to a true maximum.
            if not there.is_unbounded:
                found, at = other, there
    return at, found.certificate


def _beside_known(
    objective: ResidualDeviance, start: Floats, on_step: Callable[[], object], most_steps: int
) -> tuple[ResidualLikelihood, Certificate]:
    """R has no parameters, so the rows are whitened once. The linear engine then takes many starts side by side."""
    at = objective.expansion(start).at
    assert isinstance(at, MixedLikelihood)
    whitened = Deviance(at.plain.problem, at.plain.responses, at.reml, at.plain.scale)
    found = minimise(whitened, start[None], on_step, most_steps)
    levels = objective.expansion(found.states[0]).at.levels()
    found = best_minimum(whitened, found, levels, whitened.problem.batch_size, on_step, most_steps)
    return objective.expansion(found.states[0]).at, found.certificate


def _finish(
    objective: ResidualDeviance, found: Minimum, on_step: Callable[[], object], most_steps: int
) -> tuple[ResidualDeviance, Minimum]:
    """Go on with a search beside random terms, unless there is no maximum to find."""
    at = objective.expansion(found.states[0]).at
    if at.variances.min() < LEAST_VARIANCE:
        # The gradient in such a variance is lost in rounding. Hold it while the rest converge.
        objective = ResidualDeviance(replace(at.problem, least_log_sd=np.log(LEAST_VARIANCE) / 2), at.reml)
    elif at.is_unbounded:
        return objective, found
    return objective, minimise(objective, found.states, on_step, most_steps).after(found.steps)


def check_identified(setup: Setup, start: Expansion) -> None:
    """Refuse a model in which some change that involves the residuals' parameters leaves the likelihood the same."""
    if setup.design.recipe.variances:
        return
    values, axes = np.linalg.eigh(start.scaled_information)
    flat = axes[:, values < NO_INFORMATION + 1e-13 * values[-1]]
    hidden = flat @ flat.T  # The projection on the changes that leave V as it is (parameters × parameters).
    recipe = setup.design.recipe
    space = setup.problem.random_space
    is_hidden = abs(hidden[:, space.theta_count :]).max(axis=1, initial=0) > 1e-4
    if not is_hidden.any():
        return
    residuals = "the residual variance" if recipe.residual is None else str(recipe.residual)
    for part, block in zip(recipe.random_terms, space.blocks, strict=True):
        if is_hidden[block.parameters].any():
            raise DataError(
                f"The data cannot tell {part} from {residuals}, which absorbs it: many divisions of the variance "
                "between them give the same covariances. Leave out the random term, or use a simpler structure "
                "for the residuals, such as ar1()."
            )
    count = setup.scales.columns.shape[1]
    if recipe.residual is None or (len(setup.scales.kept) and is_hidden[len(is_hidden) - count :].any()):
        raise DataError(
            "The data cannot identify the dispersion formula: the fixed effects fit some of its cells exactly. "
            "Look for a level with a single row, or with a constant response."
        )
    raise DataError(
        f"The data cannot identify {residuals}: the fixed effects leave too few {recipe.residual.ids.name} levels, at "
        "some visit or in all, for its parameters. Look for a visit at which the response is constant, such as the "
        "baseline of a change from baseline, or use a structure with fewer parameters."
    )


def degeneracy(recipe: Recipe, at: ResidualLikelihood) -> str | None:
    """How the residuals' covariance is singular, if it is."""
    if recipe.variances:
        return None
    own = slice(at.problem.random_space.theta_count, None)
    # The optimiser stops short of a zero, once the data have nothing more to say about its logarithm.
    is_suspect = _has_tiny_variance(at)
    if is_suspect and np.linalg.eigvalsh(Expansion(at).scaled_information[own, own])[0] < LITTLE_INFORMATION:
        return "The residual variance of some rows is estimated as zero."
    return f"The covariance of {recipe.residual} is estimated as singular." if _is_singular(at) else None


def check_bounded(recipe: Recipe, at: ResidualLikelihood, converged: bool) -> None:
    """With no random terms, a search that ends unfinished at a singular R was following the likelihood up for ever."""
    is_cut_short = not (converged or recipe.random_terms) and (_is_singular(at) or _has_tiny_variance(at))
    if is_cut_short or at.is_unbounded:
        raise DataError(
            "The likelihood has no maximum: it rises for ever as the residuals' covariance becomes singular. Look for "
            "a visit or group whose response is constant, such as the baseline of a change from baseline, or that "
            "other visits determine. Otherwise there are too few subjects for so many parameters: use a simpler "
            "structure, such as toep() or ar1()."
        )


def _has_tiny_variance(at: ResidualLikelihood) -> bool:
    variances = at.variances
    return bool(variances.min() < TINY_VARIANCE * variances.max())


def _is_singular(at: ResidualLikelihood) -> bool:
    """Whether some of a subject's residuals determine another."""
    matrices = at.values.matrices
    if not matrices.size:
        return bool(at.root.inflation * LEAST_SHARE > 1)
    sds = np.sqrt(matrices.diagonal(0, 1, 2))
    return bool(np.linalg.eigvalsh(matrices / sds[:, :, None] / sds[:, None]).min() < LEAST_SHARE)
