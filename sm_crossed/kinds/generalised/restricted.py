"""REML by Laplace's approximation: β is integrated out beside the random effects, at the joint mode of both.

The criterion is Laplace's deviance at that mode, plus log|X′V⁻¹X|. Its gradient has the same form as the deviance's,
with leverages and solves that allow for β. docs/method-generalised.md has the symbols.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ...algebra.factorisation import Factorisation
from ...families import Outcomes
from ...optimise.space import Charts
from ...support import Floats, Mask
from ...support.blocks import eigen, runs
from .laplace import EPSILON, Laplace, Modes, ModeSearch, Step
from .problem import GeneralisedProblem

# In units of `step_scale`. The differences are then good to about four digits, even under separation.
DIFFERENCE = 1e-4
# The vague prior has this share of the information only where the data have none.
HELD = 1e-3
# And it leaves effects that β absorbs less than this share of theirs.
ABSORBED = 1e-5


class FixedInformation:
    """S = X′V⁻¹X for a batch of weights and covariances, with what the random effects do about each column of X.

    X is the problem's `mean_columns`. `scores` are Z′V⁻¹X, `effects` are Σ times those, and `net` is what they leave of
    X. S⁻¹ = root · root′, which is NaN where negative weights leave S indefinite. Each is batch × … × p.
    """

    def __init__(
        self, problem: GeneralisedProblem, factorisation: Factorisation, charts: Charts, weights: Floats
    ) -> None:
        columns = problem.mean_columns
        sums = problem.effect_sums(weights[..., None] * columns)
        self.scores, self.effects = problem.solve(factorisation, charts, sums)
        self.net = columns - problem.random_part(self.effects)
        # In this form no digits cancel, however large the variances are.
        information = self.net.mT @ (weights[..., None] * self.net) + self.scores.mT @ self.effects
        values, axes = eigen(np.nan_to_num(information) + problem.mean_precision)
        self.root = axes / np.sqrt(values)[:, None]
        self.log_determinant = np.log(values).sum(axis=1)
        self.rounding = EPSILON * (values[:, -1:] / values).sum(axis=1)
        self._pattern = problem.pattern
        self._covariance = charts.covariance

    def solve(self, sums: Floats) -> Floats:
        """S⁻¹ times `sums` (batch × p × columns)."""
        return self.root @ (self.root.mT @ sums)

    @cached_property
    def leverages(self) -> Floats:
        """What β adds to each row's (batch × rows). These are the slopes of log|S| in the weights."""
        whitened = self.net @ self.root
        return np.vecdot(whitened, whitened)

    @cached_property
    def level_products(self) -> list[Floats]:
        """What β takes from each level's block of Z′V⁻¹Z. Their sum is minus the gradient of log|S| in Σ."""
        pattern = self._pattern
        whitened = pattern.by_stage(self.scores @ self.root)
        related = pattern.by_level(pattern.related(whitened, self._covariance))
        return [left @ right.mT for left, right in zip(pattern.by_level(whitened), related, strict=True)]


class JointSearch(ModeSearch):
    """For the modes of the effects and of β, which follows them in `effects`. Its `scores` are its prior's slopes."""

    def __init__(self, problem: GeneralisedProblem, rows: Outcomes, states: Floats, guess: Floats) -> None:
        super().__init__(problem, rows, states, guess)
        self.start = np.zeros((len(states), problem.mean_columns.shape[1], 1))
        self.start[:, : problem.fixed.shape[1], 0] = problem.space.rest(states)[:, : problem.fixed.shape[1]]
        self.effects = np.concatenate([self.effects, self.start], axis=1)
        self.scores = np.concatenate([self.scores, problem.mean_precision @ self.start], axis=1)

    def newton_step(self) -> Step:
        problem = self.problem
        self.fixed = fixed = FixedInformation(problem, self.factorisation, self.charts, self.weights)
        effect_scores, prior_slopes = np.split(self.scores, [problem.pattern.effects], axis=1)
        working = (self.derivatives[1] + self.weights * self.gap)[..., None]
        scores, effects = problem.solve(self.factorisation, self.charts, problem.effect_sums(working) - effect_scores)
        change = fixed.solve(fixed.net.mT @ working + fixed.effects.mT @ effect_scores - prior_slopes)
        linear = (problem.random_part(effects) + fixed.net @ change)[..., 0] - self.gap
        return self.step_of(
            np.concatenate([scores - fixed.scores @ change, problem.mean_precision @ change], axis=1),
            np.concatenate([effects - fixed.effects @ change, change], axis=1),
            linear,
        )


class RestrictedLaplace(Laplace):
    """The REML criterion of the engine's columns. Its `states` have the joint mode's β, whichever β they were given."""

    def __init__(
        self, problem: GeneralisedProblem, rows: Outcomes, states: Floats, guess: Floats, is_rough: bool = False
    ) -> None:
        super().__init__(problem, rows, states, guess, is_rough)
        self.leverages = self.leverages + self.fixed.leverages
        self.determinant_slopes = -self.leverages * self.derivatives[3]

    def _find_modes(self, guess: Floats, is_rough: bool) -> Modes:
        problem = self.problem
        space = problem.space
        search = JointSearch(problem, self.rows, self.states, guess)
        joint = search.settle(is_rough)
        self.fixed = search.fixed
        scores, prior_slopes = np.split(joint.scores, [problem.pattern.effects], axis=1)
        effects, coefficients = np.split(joint.effects, [problem.pattern.effects], axis=1)
        self._penalty = (prior_slopes * coefficients).sum(axis=(1, 2))
        change = np.where(joint.found[:, None], (coefficients - search.start)[..., 0], 0)
        rest = space.rest(self.states) + change @ problem.mean_directions.T
        self.states = space.states(joint.charts.covariance, rest)
        # An ordinal model's intercept and nominal shifts have gone into its thresholds, and so leave η.
        shifts = change[:, problem.fixed.shape[1] :] @ problem.mean_columns[:, problem.fixed.shape[1] :].T
        return replace(joint, linear=joint.linear - shifts, scores=scores, effects=effects)

    @cached_property
    def value(self) -> Floats:
        constant = self.problem.mean_columns.shape[1] * np.log(2 * np.pi)
        value = super().value + self.fixed.log_determinant + self._penalty - constant
        value += self.problem.space.rest(self.states) @ self.problem.unit_slopes
        return np.where(np.isfinite(value), value, np.inf)

    @cached_property
    def rounding(self) -> Floats:
        return super().rounding + self.fixed.rounding

    @cached_property
    def adjoint(self) -> tuple[Floats, Floats]:
        scores, linear = super().adjoint
        slopes = self.determinant_slopes + self.barrier(1) if self.problem.barrier else self.determinant_slopes
        change = self.fixed.solve(self.fixed.net.mT @ slopes[..., None])
        return scores - self.fixed.scores @ change, linear + (self.fixed.net @ change)[..., 0]

    @cached_property
    def level_precisions(self) -> list[Floats]:
        return [own - taken for own, taken in zip(super().level_precisions, self.fixed.level_products, strict=True)]

    @cached_property
    def rest_gradient(self) -> Floats:
        """It has no part along the directions that are integrated out."""
        directions = self.problem.mean_directions
        gradient = super().rest_gradient + self.problem.unit_slopes
        return gradient - gradient @ directions @ np.linalg.pinv(directions)

    def is_held_by_prior(self, direction: Floats) -> bool:
        """Whether only the vague prior keeps β finite along a direction of `rest`. For a batch of one."""
        problem = self.problem
        change = np.linalg.pinv(problem.mean_directions) @ direction
        whitened = np.linalg.solve(self.fixed.root[0], change)
        if problem.prior or np.linalg.norm(change) < np.linalg.norm(direction) / 2:
            return False
        return bool(change @ problem.mean_precision @ change > HELD * whitened @ whitened)

    @property
    def absorbed(self) -> Mask:
        """For each column of Σ, whether β can do all that its effects do. For a batch of one."""
        left = self.problem.pattern.level_sums(self.level_precisions)[0]
        taken = self.problem.pattern.level_sums(self.fixed.level_products)[0]
        is_tested = np.zeros(len(left), dtype=bool)  # Not a column of zeros, nor a series, whose Σ mixes in r.
        for term in self.problem.pattern.terms:
            is_tested[term.columns] = (term.gram.diagonal() > 0) & (term not in self.problem.pattern.series)
        return is_tested & (left.diagonal() < ABSORBED * taken.diagonal())

    def joint_hessian(self, rough: Floats, linear: Floats, step_scale: Floats, exact: bool) -> Floats:
        """The criterion's Hessian, with β following its mode, plus β's own information about that mode.

        The inverse is the joint covariance that glmmTMB reports. `rough` is a Hessian with β free, and `linear`
        (batch × rows × parameters) has each parameter's effect on η with β held.
        """
        problem = self.problem
        count = problem.space.theta_count
        width = problem.fixed.shape[1]
        directions = np.pad(problem.mean_directions, ((count, 0), (0, 0)))  # parameters × p
        # The slopes (batch × p × parameters) of β's score equations.
        pulls = -problem.mean_columns.T @ (self.weights[..., None] * linear)
        pulls[..., count : count + width] -= problem.mean_precision[:, :width]
        for index, columns in enumerate(self.own_columns):
            pulls[..., count + width :] += problem.mean_columns.T @ (self.derivatives[1, index][..., None] * columns)
        whitened = self.fixed.root.mT @ pulls
        following = np.eye(len(directions)) + directions @ self.fixed.root @ whitened
        hessian = following.mT @ rough @ following
        if exact and not problem.pattern.is_rough:
            free = np.delete(np.arange(len(directions)), slice(count, count + width))
            scaled = following.mT[:, free] * step_scale[:, free, None]
            # Along the rough Hessian's own axes, the differences' errors do not swamp a nearly flat direction.
            _, axes = eigen(scaled @ rough @ scaled.mT)
            hessian = np.zeros(rough.shape)
            hessian[:, free] = axes @ self._gradient_changes(axes.mT @ scaled, linear) / step_scale[:, free, None]
        return (hessian + hessian.mT) / 2 + 2 * whitened.mT @ whitened

    def _gradient_changes(self, steps: Floats, linear: Floats) -> Floats:
        """The Hessian times some `steps` (batch × steps × parameters), by differences, as if Σ were linear in θ."""
        problem = self.problem
        batch, count, size = steps.shape
        # The first step is none: the gradient here lacks the last digits of its modes.
        small = DIFFERENCE * np.pad(steps, ((0, 0), (1, 0), (0, 0)))
        gradients = np.empty(small.shape)
        for run in runs(count + 1, max(problem.batch_size // batch, 1)):
            source = np.arange(batch).repeat(small[:, run].shape[1])
            states = problem.space.move(self.states[source], small[:, run].reshape(-1, size))
            guess = (self.linear[:, None] + small[:, run] @ linear.mT).reshape(len(source), -1)
            rows = self.rows if self.rows.values.ndim == 1 else self.rows.with_values(self.rows.values[source])
            there = RestrictedLaplace(problem, rows, states, guess)
            in_theta = np.einsum("btij,bij->bt", self.charts.directions[source], there.covariance_gradient)
            gradients[:, run] = np.hstack([in_theta, there.rest_gradient]).reshape(batch, -1, size)
        return (gradients[:, 1:] - gradients[:, :1]) / DIFFERENCE
