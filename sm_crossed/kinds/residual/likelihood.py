"""The deviance at one state, with β profiled out, and its derivatives.

With R = S L L′S, rows are *standardised* once they are divided by S, and *whitened* once L⁻¹ has been applied too.
A *direction* is a change in the state's two parts: Σ (directions × width × width) and the unbounded parameters.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...optimise.search import Levels
from ...support import Floats, costs, record
from ...support.basis import Basis
from ...support.blocks import chunks, invert
from ..linear.likelihood import EPSILON, Likelihood, LinearProblem, Responses
from .correlation import Root, Values
from .problem import ResidualProblem

# Where V is regular, the deviance's slope in the log of the nugget is about the nugget itself.
LEAST_NUGGET_SLOPE = 0.25


class Directions(NamedTuple):
    covariance: Floats
    rest: Floats

    def take(self, chosen: slice) -> "Directions":
        return Directions(self.covariance[chosen], self.rest[chosen])


class ResidualLikelihood:
    """Its methods are for a model with no random terms, and `MixedLikelihood` replaces those that such terms change.

    `fixed_covariance` is Φ = (X′V⁻¹X)⁻¹, and `fixed_change` how far β is from the least-squares fit.
    `rounding` bounds the deviance's error, and `gradient_rounding` is what random terms add to the gradient's.
    """

    deviance: float
    rounding: float
    gradient_rounding = 0.0
    fixed_covariance: Floats
    fixed_change: Floats

    def __init__(self, problem: ResidualProblem, reml: bool, state: Floats) -> None:
        self.problem = problem
        self.reml = reml
        self.state = state
        self.covariance = problem.space.covariance(state[None])[0]
        rest = problem.space.rest(state[None])[0]
        self.values = problem.values_at(state)
        rows = problem.rows
        log_sds = rows.offset + rows.dispersion @ problem.dispersion(rest)
        self.log_sd_slopes = rows.dispersion  # rows × the parameters of S
        self._is_held = log_sds < problem.least_log_sd
        if self._is_held.any():
            self.log_sd_slopes = rows.dispersion * ~self._is_held[:, None]
            log_sds = log_sds.clip(min=problem.least_log_sd)
        self.inverse_sds = np.exp(-log_sds)[:, None]
        self.root = problem.correlation.root(self.values)
        self.standardised = rows.columns * self.inverse_sds
        self.whitened = self.root.solve(self.standardised)
        self.gram = self.whitened.T @ self.whitened
        of_rows = self.root.log_determinant + 2 * rows.occasions.counts @ log_sds
        self.log_determinant = of_rows + problem.weights_log_determinant

    @property
    def fixed_effects(self) -> Floats:
        """β for the orthonormal X."""
        return self.problem.fitted_part + self.fixed_change

    @property
    def variances(self) -> Floats:
        """R's diagonal, apart from the weights."""
        occasions = self.problem.rows.occasions
        return self.problem.correlation.between(self.values, occasions, occasions) / self.inverse_sds[:, 0] ** 2

    @cached_property
    def residuals(self) -> Floats:
        """What the random effects leave of the standardised [X, y − Xβ]. Whitened, that is V⁻¹ times them."""
        residuals = self.standardised.copy()
        residuals[:, -1] -= residuals[:, :-1] @ self.fixed_change
        return residuals

    def random_gradient(self) -> tuple[Floats, Floats | None]:
        """The gradient in the random terms' Σ, and the standardised Z K Z′ on the correlation's pairs."""
        return np.empty((0, 0)), None

    def random_changes(self, directions: Directions) -> Floats | float:
        """The whitened Z Eₛ Z′V⁻¹X (rows × directions × p)."""
        return 0.0

    def inverse_products(self, vectors: Floats) -> tuple[Floats, Floats]:
        """U′V⁻¹U and X′V⁻¹U, from a whitened U."""
        return vectors.T @ vectors, self.whitened[:, :-1].T @ vectors

    def levels(self) -> Levels | None:
        """What the search for other modes reads of the random terms."""
        return None

    def known_hessian(self, directions: Directions) -> Floats:
        """The exact Hessian along as many of the first directions as have it in closed form."""
        return np.empty((0, 0))

    def average_information(self, directions: Directions) -> Floats:
        """The mean of the observed and expected Hessians, along the directions of all the parameters in turn."""
        changes = self.residual_changes(self.residuals[:, -1:], directions)[..., 0]
        squares, with_fixed = self.inverse_products(changes)
        return (squares - with_fixed.T @ self.fixed_covariance @ with_fixed) / self.problem.unit

    def shortfall(self, directions: Directions) -> Floats | float:
        """A cheap estimate of how far that exceeds the Hessian."""
        return 0.0

    @cached_property
    def _gradients(self) -> tuple[Floats, Values, Floats]:
        """In the random terms' Σ, in C's values, and in the log of each row's SD."""
        problem = self.problem
        vectors = self.residuals[:, -1:] / problem.unit**0.5
        if self.reml:
            vectors = np.hstack([self.residuals[:, :-1] @ np.linalg.cholesky(self.fixed_covariance), vectors])
        random, leverages = self.random_gradient()
        values, diagonal = self.root.gradient(vectors, leverages)
        values = values._replace(matrices=values.matrices * problem.nugget)
        return random, values, 2 * (problem.rows.occasions.counts - diagonal)

    @cached_property
    def gradient(self) -> Directions:
        """That of the deviance, in the state's two parts."""
        random, values, by_row = self._gradients
        return Directions(*self.problem.joined(random, values, by_row @ self.log_sd_slopes))

    @property
    def is_unbounded(self) -> bool:
        """Beside random terms: whether V itself tends to be singular, and only the nugget or the floor holds it back.

        Each singular axis of V adds 1 to the deviance's slope in the log of those.
        """
        if self.problem.random is None:
            return False
        _, values, by_row = self._gradients
        added = self.values.matrices * (self.problem.nugget - 1) + self.problem.floor
        return bool((values.matrices * added).sum() + by_row[self._is_held].sum() / 2 > LEAST_NUGGET_SLOPE)

    def fixed_products(self, directions: Directions) -> tuple[Floats, Floats]:
        """X′V⁻¹VₛV⁻¹X for each direction, and the sum over them of X′V⁻¹VₛV⁻¹VₛV⁻¹X."""
        residuals = self.residuals[:, :-1]
        first = np.empty((len(directions.rest), *self.fixed_covariance.shape))
        second = np.zeros(self.fixed_covariance.shape)
        for run in chunks(len(first), residuals.size + 1, costs.NUMBERS_PER_DIRECTIONS):
            chunk = directions.take(run)
            moved = self.residual_changes(residuals, chunk) + self.random_changes(chunk)
            for index, one in enumerate(moved.swapaxes(0, 1), run.start):
                squares, first[index] = self.inverse_products(one)
                second += squares
        return first, second

    def log_variance_changes(self, directions: Directions) -> Floats:
        """Those of R's diagonal (directions × rows)."""
        rows = self.problem.rows
        changes = 2 * self.problem.dispersion(directions.rest) @ self.log_sd_slopes.T
        if self.values.matrices.size:
            variances = self.values.matrices.diagonal(0, 1, 2)
            relative = self.problem.values(*directions).matrices.diagonal(0, 2, 3) / variances
            changes += relative[:, rows.occasions.groups, rows.occasions.visits]
        return changes

    def residual_changes(self, residuals: Floats, directions: Directions) -> Floats:
        """The whitened Rₛ R⁻¹ times some standardised `residuals` (rows × directions × columns)."""
        problem = self.problem
        root = self.root
        whitened = root.solve(residuals)
        changes = root.changes(whitened, problem.values(*directions))
        dispersion = problem.dispersion(directions.rest)
        scaling = np.flatnonzero(dispersion.any(axis=1))
        if len(scaling):
            # With D the change in log S, R changes by DR + RD.
            rates = (self.log_sd_slopes @ dispersion[scaling].T)[:, :, None]  # rows × directions × 1
            scores = root.solve(whitened, transposed=True)
            both = root.solve((rates * residuals[:, None]).reshape(len(rates), -1))
            both += root.times((rates * scores[:, None]).reshape(len(rates), -1), transposed=True)
            changes[:, scaling] += both.reshape(len(rates), len(scaling), -1)
        return changes


class MarginalLikelihood(ResidualLikelihood):
    """With no random terms: generalised least squares."""

    def __init__(self, problem: ResidualProblem, reml: bool, state: Floats) -> None:
        super().__init__(problem, reml, state)
        inverse, fixed_log_determinant = invert(self.gram[None, :-1, :-1].copy())
        self.fixed_covariance = inverse[0]
        self.fixed_change = self.fixed_covariance @ self.gram[:-1, -1]
        errors = self.whitened[:, -1] - self.whitened[:, :-1] @ self.fixed_change
        degrees = problem.size - reml * len(self.fixed_change)
        self.deviance = self.log_determinant + degrees * np.log(2 * np.pi * problem.unit)
        self.deviance += errors @ errors / problem.unit
        if reml:
            self.deviance += float(fixed_log_determinant) + problem.fixed_log_determinant
        self.rounding = 8 * EPSILON * (problem.size * self.root.inflation + abs(self.deviance))


@record
class _Whitened(LinearProblem):
    """Rows are weighted by L⁻¹ diag(`scales`), which is not diagonal. So X is not orthonormal here."""

    root: Root
    scales: Floats  # rows × 1

    def weighted(self, values: Floats) -> Floats:
        return self.root.solve(self.scales * values.T).T

    def effect_sums(self, values: Floats) -> Floats:
        return (self.pattern.transposed @ (self.scales * self.root.solve(values.T, transposed=True))).T


class MixedLikelihood(ResidualLikelihood):
    """`plain` is the likelihood of the whitened rows, without what whitening adds to it, as a batch of one."""

    def __init__(self, problem: ResidualProblem, reml: bool, state: Floats) -> None:
        super().__init__(problem, reml, state)
        assert problem.random is not None
        self._random = problem.random
        pattern = problem.random.pattern
        scales = problem.root_weights[:, None] * self.inverse_sds
        pairs = problem.correlation.pairs
        self._pair_scales = scales[:, 0] ** 2 if pairs is None else scales[pairs[0], 0] * scales[pairs[1], 0]
        precision = self._pair_scales * self.root.precision()
        products = problem.random.cross_products(precision[None])
        empty = np.empty(0)
        basis = Basis(empty, np.eye(len(problem.fitted_part)), self.whitened[:, :-1], empty)
        self._whitened = _Whitened(pattern, products, basis, None, self.root, scales)
        with_effects = pattern.by_stage(self._whitened.effect_sums(self.whitened.T).T[None])
        responses = Responses(self.whitened[None, :, -1], problem.fitted_part[None], with_effects, self.gram[None])
        covariance = self.covariance[None, : pattern.width, : pattern.width]
        self.plain = Likelihood(self._whitened, responses, reml, covariance, np.array([problem.unit]))
        self.deviance = self.plain.deviance[0] + self.log_determinant + reml * problem.fixed_log_determinant
        # The plain likelihood takes its weights to have a mean of 1. Larger ones cancel more in Z′V⁻¹Z.
        self.rounding = self.plain.rounding[0] + 8 * EPSILON * abs(precision).sum() * covariance.max()
        self.gradient_rounding = EPSILON * abs(precision).max() ** 2
        self.fixed_covariance = self.plain.fixed_covariance[0]
        self.fixed_change = self.plain.fixed_change[0]
        self._modes = self.plain.modes[0]

    @cached_property
    def residuals(self) -> Floats:
        residuals = self.standardised - self._whitened.scales * (self._random.pattern.random @ self._modes)
        residuals[:, -1] -= self.standardised[:, :-1] @ self.fixed_change
        return residuals

    def random_gradient(self) -> tuple[Floats, Floats]:
        leverages = self._random.leverages(self.plain.factorisation)[0]
        return self.plain.covariance_gradient[0], self._pair_scales * leverages

    def random_changes(self, directions: Directions) -> Floats:
        pattern = self._random.pattern
        own = directions.covariance[:, : pattern.width, : pattern.width]
        scores = [part[..., :-1] for part in self.plain.scores]
        effects = np.hstack([pattern.joined(pattern.along(one[None], scores, self.plain.covariance))[0] for one in own])
        return self._whitened.weighted((pattern.random @ effects).T).T.reshape(pattern.rows, len(own), -1)

    def _solve(self, vectors: Floats) -> tuple[Floats, Floats, list[Floats]]:
        """For a whitened U: U′V⁻¹U, X′V⁻¹U, and Z′V⁻¹U by stage."""
        with_effects = self._whitened.effect_sums(vectors.T).T
        scores, explained = self.plain.factorisation.solve(self._random.pattern.by_stage(with_effects[None]))
        with_fixed = self.whitened[:, :-1].T @ vectors - self._modes[:, :-1].T @ with_effects
        return vectors.T @ vectors - explained[0], with_fixed, scores

    def inverse_products(self, vectors: Floats) -> tuple[Floats, Floats]:
        return self._solve(vectors)[:2]

    def levels(self) -> Levels:
        whitened = self._whitened
        scores = whitened.pattern.joined(self.plain.scores)[..., -1] / self.problem.unit**0.5
        fixed = whitened.fixed_with_effects @ np.linalg.inv(np.linalg.cholesky(self.gram[:-1, :-1])).T
        return Levels(whitened.pattern, whitened.cross, scores, fixed, gradient=self.plain.covariance_gradient)

    def known_hessian(self, directions: Directions) -> Floats:
        return self.plain.joint_hessian(exact=True)[0, :-1, :-1]

    @cached_property
    def _random_information(self) -> Floats:
        return self.plain.average_information()[0, :-1, :-1]

    def shortfall(self, directions: Directions) -> Floats:
        count = len(self._random_information)
        shortfall = np.zeros((len(directions.rest),) * 2)
        shortfall[:count, :count] = self._random_information - self.plain.joint_hessian(exact=False)[0, :-1, :-1]
        if columns := self.log_sd_slopes.shape[1]:
            # What each row adds on its own. Without it, steps are far too long where an SD tends to zero.
            gradients = self._gradients[2]
            residuals = self.residuals[:, -1:]
            scores = self.root.solve(self.root.solve(residuals), transposed=True)
            leverages = 1 - gradients / 2 - (residuals * scores)[:, 0] / self.problem.unit
            dispersion = self.log_sd_slopes
            shortfall[-columns:, -columns:] = -2 * (dispersion.T * (gradients * leverages)) @ dispersion
        return shortfall

    def average_information(self, directions: Directions) -> Floats:
        pattern = self._random.pattern
        count = len(self._random_information)
        if count == len(directions.rest):  # The residuals have no parameters.
            return self._random_information
        changes = self.residual_changes(self.residuals[:, -1:], directions.take(slice(count, None)))[..., 0]
        squares, with_fixed, scores = self._solve(changes)
        fitted = self.fixed_covariance @ with_fixed
        between = np.zeros((count, len(squares)))
        factors = zip(pattern.plan.slots, pattern.by_level(self.plain.scores), pattern.by_level(scores), strict=True)
        related = pattern.by_level(pattern.related(self.plain.scores, self.plain.covariance))
        for ((_, slots), own, moved), with_relatives in zip(factors, related, strict=True):
            projected = moved[0] - own[0, ..., :-1] @ fitted  # Z′P Rₛ P y: levels × width × directions
            products = with_relatives[0, ..., -1].T @ projected.reshape(len(projected), -1)
            blocks = directions.covariance[:count, slots.columns, slots.columns]
            between += blocks.reshape(count, -1) @ products.reshape(-1, len(squares))
        between /= self.problem.unit
        among = (squares - with_fixed.T @ fitted) / self.problem.unit
        return np.block([[self._random_information, between], [between.T, among]])
