"""The likelihood with random terms: at each R, that of a plain linear mixed model for the whitened rows."""

from functools import cached_property

import numpy as np

from ...optimise.levels import Levels
from ...support.basis import Basis
from ...support.types import Floats, record
from ..gaussian.likelihood import Likelihood
from ..gaussian.problem import LinearProblem, Responses
from .correlation import Root
from .likelihood import EPSILON, Directions, ResidualLikelihood
from .problem import ResidualProblem


@record
class _Whitened(LinearProblem):
    """Rows are weighted by L⁻¹ diag(`scales`), which is not diagonal. So X is not orthonormal here."""

    root: Root
    scales: Floats  # rows × 1
    log_determinants: tuple[float, float]

    @property
    def weights_log_determinant(self) -> float:
        return self.log_determinants[0]

    @property
    def fixed_log_determinant(self) -> float:
        return self.log_determinants[1]

    def weighted(self, values: Floats) -> Floats:
        return self.root.solve(self.scales * values.T).T

    def effect_sums(self, values: Floats) -> Floats:
        return (self.pattern.transposed @ (self.scales * self.root.solve(values.T, transposed=True))).T


class MixedLikelihood(ResidualLikelihood):
    """`plain` is the likelihood of the whitened rows, as a batch of one."""

    def __init__(self, problem: ResidualProblem, reml: bool, state: Floats) -> None:
        super().__init__(problem, reml, state)
        assert problem.random is not None
        self._random = problem.random
        pattern = problem.random.pattern
        scales = problem.random.root_weights[:, None] * self.inverse_sds
        pairs = problem.correlation.pairs
        self._pair_scales = scales[:, 0] ** 2 if pairs is None else scales[pairs[0], 0] * scales[pairs[1], 0]
        precision = self._pair_scales * self.root.precision()
        products = problem.random.reweighting.cross_products(precision[None])
        empty = np.empty(0)
        basis = Basis(empty, empty, self.whitened[:, :-1], empty)
        log_determinants = (self.log_determinant, problem.fixed_log_determinant)
        self._whitened = _Whitened(pattern, products, basis, None, self.root, scales, log_determinants)
        with_effects = pattern.by_stage(self._whitened.effect_sums(self.whitened.T).T[None])
        responses = Responses(self.whitened[None, :, -1], problem.fitted_part[None], with_effects, self.gram[None])
        covariance = self.covariance[None, : pattern.width, : pattern.width]
        self.plain = Likelihood(self._whitened, responses, reml, covariance, np.array([problem.unit]))
        self.deviance = self.plain.deviance[0]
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
        leverages = self._random.reweighting.leverages(self.plain.factorisation)[0]
        return self.plain.covariance_gradient[0], self._pair_scales * leverages

    def random_changes(self, directions: Directions) -> Floats:
        pattern = self._random.pattern
        own = directions.covariance[:, : pattern.width, : pattern.width]
        scores = [part[..., :-1] for part in self.plain.scores]
        effects = np.hstack([pattern.joined(pattern.along(one[None], scores))[0] for one in own])
        return self._whitened.weighted((pattern.random @ effects).T).T.reshape(pattern.rows, len(own), -1)

    def _solve(self, vectors: Floats) -> tuple[Floats, Floats, list[Floats]]:
        """For a whitened U: U′V⁻¹U, X′V⁻¹U, and Z′V⁻¹U by stage."""
        with_effects = self._whitened.effect_sums(vectors.T).T
        scores, explained = self.plain.factorisation.solve(self._random.pattern.by_stage(with_effects[None]))
        with_fixed = self.whitened[:, :-1].T @ vectors - self._modes[:, :-1].T @ with_effects
        return vectors.T @ vectors - explained[0], with_fixed, scores

    def inverse_products(self, vectors: Floats) -> tuple[Floats, Floats]:
        squares, with_fixed, _ = self._solve(vectors)
        return squares, with_fixed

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
        changes = self.residual_changes(self.residuals[:, -1:], directions.take(slice(count, None)))[..., 0]
        squares, with_fixed, scores = self._solve(changes)
        fitted = self.fixed_covariance @ with_fixed
        between = np.zeros((count, len(squares)))
        factors = zip(pattern.plan.slots, pattern.by_level(self.plain.scores), pattern.by_level(scores), strict=True)
        related = pattern.by_level(pattern.related(self.plain.scores))
        for ((_, slots), own, moved), with_relatives in zip(factors, related, strict=True):
            projected = moved[0] - own[0, ..., :-1] @ fitted  # Z′P Rₛ P y: levels × width × directions
            products = with_relatives[0, ..., -1].T @ projected.reshape(len(projected), -1)
            blocks = directions.covariance[:count, slots.columns, slots.columns]
            between += blocks.reshape(count, -1) @ products.reshape(-1, len(squares))
        information = np.empty((len(directions.rest),) * 2)
        information[:count, :count] = self._random_information
        information[:count, count:] = between / self.problem.unit
        information[count:, :count] = information[:count, count:].T
        information[count:, count:] = (squares - with_fixed.T @ fitted) / self.problem.unit
        return information
