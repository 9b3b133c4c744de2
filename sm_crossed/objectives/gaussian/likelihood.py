"""The deviance and its derivatives at a batch of covariance matrices."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property

import numpy as np

from ...algebra.curvature import level_traces
from ...algebra.factorisation import Factorisation, factorise
from ...algebra.stage import Slots
from ...covariance import spectrum
from ...support.arrays import Floats
from ...support.blocks import invert, product, stacked, summed_product
from .problem import Problem, Responses

EPSILON = np.finfo(float).eps
# Where the random effects explain all but this share of y′y, r² from cross-products has lost too many digits.
CANCELLATION = 1e-4


class Likelihood:
    """The criterion with β profiled out, at each Σ of a batch. σ² is profiled out too unless `scale` gives it.

    `held` is a pair (C, c) that constrains β to Cβ = c. Derivatives are in the parameters θ of the terms' charts
    around Σ. Every attribute has a leading batch axis.
    """

    def __init__(
        self,
        problem: Problem,
        responses: Responses,
        reml: bool,
        covariance: Floats,
        scale: Floats | None = None,
        held: tuple[Floats, Floats] | None = None,
    ) -> None:
        self.problem, self.responses, self.reml, self.covariance = problem, responses, reml, covariance
        self.degrees = problem.rows - reml * problem.fixed.shape[1]
        self.charts = [s.structure.chart(covariance[:, s.columns, s.columns], s.noise) for s in problem.pattern.terms]
        axes, self.sds = np.zeros(covariance.shape), np.empty(covariance.shape[:-1])
        for term, chart in zip(problem.pattern.terms, self.charts, strict=True):
            axes[:, term.columns, term.columns], self.sds[:, term.columns] = chart.axes, chart.sds
        self.factorisation = factorise(problem.pattern, problem.cross, axes, self.sds)
        self._solved, explained = self.factorisation.solve(responses.with_effects)
        gram = responses.gram - explained
        inverse, fixed_log_determinant = invert(gram[:, None, :-1, :-1].copy())
        self.fixed_covariance = inverse[:, 0]
        self.fixed_change = (self.fixed_covariance @ gram[:, :-1, -1:])[..., 0]
        self.residual_sum = gram[:, -1, -1] - np.vecdot(self.fixed_change, gram[:, -1, :-1])
        if (self.residual_sum < CANCELLATION * responses.gram[:, -1, -1]).any():
            self.residual_sum = self._residual_sum_from_rows()
        self._free_covariance = self.fixed_covariance
        self.multiplier = np.zeros(self.fixed_change.shape)
        if held:
            self._hold(*held)
        self.scale = self.residual_sum / self.degrees if scale is None else scale
        determinants = self.factorisation.log_determinant + problem.weights_log_determinant
        if reml:
            determinants += fixed_log_determinant + problem.fixed_log_determinant
        self.deviance = determinants + self.degrees * np.log(2 * np.pi * self.scale) + self.residual_sum / self.scale

    def _hold(self, constraints: Floats, values: Floats) -> None:
        spread = self.fixed_covariance @ constraints.mT
        precision = np.linalg.inv(constraints @ spread)
        excess = values[..., None] - constraints @ self.fixed_effects[..., None]
        self.multiplier = (precision @ excess)[..., 0]  # Half the slope of r² in the held values.
        self.fixed_change = self.fixed_change + (spread @ precision @ excess)[..., 0]
        self.residual_sum = self.residual_sum + (excess.mT @ precision @ excess)[:, 0, 0]
        self._free_covariance = self.fixed_covariance - spread @ precision @ spread.mT
        vars(self).pop("scores", None), vars(self).pop("modes", None)

    @property
    def elimination(self) -> Factorisation:
        return self.factorisation

    @property
    def deviance_error(self) -> Floats:
        """The standard error that sampling leaves in the deviance: zero on the exact route."""
        return self.factorisation.log_determinant_error

    @property
    def fixed_effects(self) -> Floats:
        """β for the orthonormal X. Its covariance is `scale` times `fixed_covariance`, Φ = (X′V⁻¹X)⁻¹."""
        return self.responses.fitted_part + self.fixed_change

    @property
    def rounding(self) -> Floats:
        """How far rounding may have moved the deviance.

        Each row adds an error, magnified where r² is a small difference and where a large Σ cancels cross-products.
        """
        cancellation = np.minimum(self.responses.gram[:, -1, -1] / self.residual_sum, 1 / CANCELLATION)
        return (
            8 * EPSILON * self.problem.rows * (cancellation + (self.sds**2 / self.problem.pattern.levels**0.5).max(-1))
        )

    @cached_property
    def scores(self) -> list[Floats]:
        """Z′V⁻¹[X, y − Xβ], by stage."""
        scores = [part.copy() for part in self._solved]
        for part in scores:
            part[..., -1] -= (stacked(part)[..., :-1] @ self.fixed_change[..., None]).reshape(part.shape[:-1])
        return scores

    def along(self, directions: Floats, vectors: Sequence[Floats]) -> list[Floats]:
        """By stage, `vectors` with each level's part multiplied by its factor's block of `directions`."""
        return self.problem.pattern.along(directions, vectors)

    @cached_property
    def modes(self) -> Floats:
        """The conditional modes of the effects, for the last column; for the others, their response to X."""
        return np.concatenate([stacked(part) for part in self.along(self.covariance, self.scores)], axis=1)

    def _residual_sum_from_rows(self) -> Floats:
        """The penalised sum of squares at the estimates, less what one more solve would still take off it."""
        problem, modes = self.problem, self.modes[..., -1]
        scores = np.concatenate([stacked(part)[..., -1] for part in self.scores], axis=1)
        residuals = (
            self.responses.values
            - self.fixed_change @ problem.fixed.T
            - problem.weighted((problem.pattern.random @ modes.T).T)
        )
        columns = np.empty((*scores.shape, problem.fixed.shape[1] + 1))
        columns[..., :-1], columns[..., -1] = problem.fixed_with_effects, problem.effect_sums(residuals) - scores
        explained = self.factorisation.solve(problem.pattern.by_stage(columns))[1][:, -1]
        slopes = residuals @ problem.fixed - explained[:, :-1]
        remaining = explained[:, -1] + np.einsum("bi,bij,bj->b", slopes, self.fixed_covariance, slopes)
        return np.vecdot(residuals, residuals) + np.vecdot(scores, modes) - remaining

    @cached_property
    def _levels(self) -> list[tuple[Slots, Floats, Floats]]:
        """For each factor, its levels' blocks Zⱼ′P̃Zⱼ, and their parts of the gradient in Σ."""
        found, scale = [], self.scale[:, None, None, None]
        pattern = self.problem.pattern
        factors = zip(
            pattern.plan.slots, pattern.by_level(self.scores), self.factorisation.level_precisions(), strict=True
        )
        for (_, slots), own, precision in factors:
            if self.reml:
                fixed = own[..., :-1]
                precision = precision - product((stacked(fixed) @ self.fixed_covariance).reshape(fixed.shape), fixed.mT)
            last = own[..., -1:]
            found.append((slots, precision, precision - product(last, last.mT / scale)))
        return found

    @cached_property
    def traces(self) -> Floats:
        """The gradient in Σ of the log determinants."""
        return self.problem.pattern.level_sums([precision for _, precision, _ in self._levels])

    @cached_property
    def covariance_gradient(self) -> Floats:
        """G, the gradient of the deviance in Σ."""
        return self.problem.pattern.level_sums([gradient for _, _, gradient in self._levels])

    @cached_property
    def directions(self) -> Floats:
        """∂Σ/∂θ."""
        directions = np.zeros((len(self.covariance), self.problem.pattern.parameter_count, *self.covariance.shape[1:]))
        for term, chart in zip(self.problem.pattern.terms, self.charts, strict=True):
            directions[:, term.parameters, term.columns, term.columns] = chart.directions
        return directions

    @cached_property
    def step_scale(self) -> Floats:
        return np.concatenate([chart.step_scale for chart in self.charts], axis=1)

    def slopes(self, gradient: Floats) -> Floats:
        """The gradient in θ of a function with this gradient in Σ."""
        batch, count = self.directions.shape[:2]
        return np.vecdot(self.directions.reshape(batch, count, -1), gradient.reshape(batch, 1, -1))

    def chart_curvature(self, gradient: Floats) -> Floats:
        """The part of that function's Hessian in θ that is due to the charts."""
        count = self.problem.pattern.parameter_count
        curvature = np.zeros((len(gradient), count, count))
        for term, chart in zip(self.problem.pattern.terms, self.charts, strict=True):
            curvature[:, term.parameters, term.parameters] = chart.curvature(gradient[:, term.columns, term.columns])
        return curvature

    def _moved(self, directions: Floats, scores: Sequence[Floats]) -> tuple[list[Floats], Floats]:
        """From one column a of scores, the vectors wₛ = Eₛa by stage, and wₛ′Z′V⁻¹Zwₜ.

        The vectors' columns are in the stages' order, and each stage stops at its own last one.
        """
        vectors, known = [], 0
        for stage, part, own in zip(
            self.problem.pattern.plan.stages, scores, self.problem.pattern.parameters_by_stage, strict=True
        ):
            vector = np.zeros((*part.shape[:-1], known + len(own)))
            for slots in stage.slots:
                small, levels = directions[:, own, slots.columns, slots.columns], slots.split(part)[..., 0]
                moved = stacked(levels) @ small.transpose(0, 3, 2, 1).reshape(len(small), small.shape[-1], -1)
                slots.split(vector)[..., known:] = moved.reshape(*levels.shape, len(own))
            vectors.append(vector)
            known += len(own)
        order = self.problem.pattern.parameter_order
        return vectors, self.factorisation.quadratic_form(vectors)[:, order[:, None], order]

    def residual_products(self, directions: Floats) -> tuple[Floats, Floats]:
        """With a = Z′Py and wₛ = Eₛa: wₛ′Z′PZwₜ, and wₛ′ times `scores`. wₛ′a is minus the gradient of r²."""
        vectors, quadratic = self._moved(directions, [part[..., -1:] for part in self.scores])
        products = np.zeros((*directions.shape[:2], self.scores[0].shape[-1]))
        for vector, part in zip(vectors, self.scores, strict=True):
            products[:, : vector.shape[-1]] += summed_product(vector, part)
        products = products[:, self.problem.pattern.parameter_order]
        with_fixed = products[..., :-1]
        return quadratic - with_fixed @ self._free_covariance @ with_fixed.mT, products

    def trace_products(self, directions: Floats) -> Floats:
        """tr(P̃VₛP̃Vₜ), where P̃ is the REML projection, or V⁻¹ under ML."""
        total = self.factorisation.trace_products(directions)
        if self.reml and self.fixed_covariance.size:
            axes, sds = spectrum(np.nan_to_num(self.fixed_covariance))
            root = axes * sds[:, None]
            first = root.mT[:, None] @ self.fixed_products(directions) @ root[:, None]
            total += np.einsum("bsij,btij->bst", first, first)
            whitened = [(stacked(s)[..., :-1] @ root).reshape(s[..., :-1].shape) for s in self.scores]
            for column in range(root.shape[-1]):
                total -= 2 * self._moved(directions, [part[..., column, None] for part in whitened])[1]
        return total

    def fixed_products(self, directions: Floats) -> Floats:
        """X′V⁻¹VₛV⁻¹X for each parameter s, so that ∂Φ/∂θₛ is Φ times it times Φ."""
        width = self.fixed_covariance.shape[-1]
        total = np.zeros((*directions.shape[:2], width, width))
        for stage, part in zip(self.problem.pattern.plan.stages, self.scores, strict=True):
            for slots in stage.slots:
                scores, small = slots.split(part)[..., :-1], directions[:, :, slots.columns, slots.columns]
                wide = scores.reshape(len(part), stage.nodes * slots.count, small.shape[-1] * width)
                squares = (wide.mT @ wide).reshape(len(part), *scores.shape[-2:], *scores.shape[-2:])
                paired = squares.swapaxes(2, 3).reshape(len(part), small.shape[-1] ** 2, width**2)
                total += (small.reshape(*small.shape[:2], -1) @ paired).reshape(total.shape)
        return total

    @cached_property
    def _chart_products(self) -> tuple[Floats, Floats]:
        return self.residual_products(self.directions)

    def average_information(self, directions: Floats | None = None) -> Floats:
        """The mean of the observed and expected Hessians in (θ, log σ²), which needs no traces."""
        quadratic, products = self._chart_products if directions is None else self.residual_products(directions)
        information = np.empty((len(products), products.shape[1] + 1, products.shape[1] + 1))
        information[:, :-1, :-1], information[:, -1, -1] = quadratic, self.residual_sum
        information[:, -1, :-1] = information[:, :-1, -1] = products[..., -1]
        return information / self.scale[:, None, None]

    def joint_hessian(self, exact: bool) -> Floats:
        """The Hessian in (θ, log σ²), without the charts' own curvature.

        If not `exact`, it differs from the average information only by what each level adds on its own.
        """
        hessian, directions = self.average_information(), self.directions
        own = hessian[:, :-1, :-1]
        if exact:
            own += own - self.trace_products(directions)
            return hessian
        for slots, precision, gradient in self._levels:
            own -= level_traces(directions[..., slots.columns, slots.columns], precision, gradient)
        return hessian

    def derivatives(self, exact: bool) -> tuple[Floats, Floats]:
        """The gradient and Hessian in θ of the deviance with σ² profiled out."""
        gradient, joint = self.covariance_gradient, self.joint_hessian(exact)
        profiled = joint[:, :-1, :-1] - joint[:, :-1, -1:] * joint[:, -1:, :-1] / joint[:, -1:, -1:]
        return self.slopes(gradient), profiled + self.chart_curvature(gradient)

    def nudged_to(self, covariance: Floats) -> "Likelihood":
        """The same factorisation for a Σ too near to this one to need its own."""
        nudged = copy(self)
        nudged.covariance = covariance
        vars(nudged).pop("modes", None)
        return nudged
