"""The deviance and its derivatives at a batch of covariance matrices. docs/method.md has the symbols.

The model is held as cross-products, so that a step of the optimiser touches no rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...algebra.factorisation import CrossProducts, cross_products, factorise
from ...algebra.iterative.solver import Iterative
from ...algebra.pattern import Pattern
from ...covariance import spectrum
from ...optimise.search import Levels
from ...optimise.space import Charts, Space
from ...support import Floats, Indices, costs, record
from ...support.basis import Basis
from ...support.blocks import invert, level_traces, product, stacked

EPSILON = np.finfo(float).eps
# Where the random effects explain all but this share of y′y, r² from cross-products has lost too many digits.
CANCELLATION = 1e-4
# Or all but this share, if that times the largest variance leaves the same doubt.
SOME_CANCELLATION = 0.03


@record
class Responses:
    """A batch of weighted responses less their least-squares fits, and the cross-products Z′[X y] and [X y]′[X y]."""

    values: Floats
    fitted_part: Floats
    with_effects: list[Floats]
    gram: Floats

    def take(self, members: Indices) -> "Responses":
        if len(self.values) == 1 or np.array_equal(members, np.arange(len(self.values))):
            return self
        with_effects = [part[members] for part in self.with_effects]
        return Responses(self.values[members], self.fitted_part[members], with_effects, self.gram[members])


@record
class LinearProblem:
    """`basis` is X, orthonormal under the weights, which have mean 1. The caller's β is `basis.transform` @ β."""

    pattern: Pattern
    cross: CrossProducts
    basis: Basis
    root_weights: Floats | None

    @cached_property
    def space(self) -> Space:
        return Space.of(self.pattern.terms)

    @property
    def fixed(self) -> Floats:
        """√W X (rows × columns)."""
        return self.basis.columns

    @cached_property
    def fixed_with_effects(self) -> Floats:
        """Z′WX (effects × columns)."""
        return self.effect_sums(self.fixed.T).T

    @cached_property
    def fixed_gram(self) -> Floats:
        return self.fixed.T @ self.fixed

    @cached_property
    def batch_size(self) -> int:
        """How many fits to run side by side: enough to share Python's overhead, and few enough to stay in the cache."""
        if self.pattern.plan.iterative:
            return 1
        vectors = self.pattern.effects * (self.fixed.shape[1] + self.pattern.parameter_count)
        numbers = sum(self.pattern.plan.panel_sizes) + vectors + self.pattern.rows
        return int(min(max(costs.NUMBERS_PER_BATCH // numbers, 1), costs.LARGEST_BATCH))

    @cached_property
    def weights_log_determinant(self) -> float:
        return 0.0 if self.root_weights is None else -2 * np.log(self.root_weights).sum()

    @cached_property
    def fixed_log_determinant(self) -> float:
        return -2 * np.log(abs(self.basis.transform.diagonal())).sum()

    def effect_sums(self, values: Floats) -> Floats:
        """Z′√W times a batch of weighted rows (batch × rows), as batch × effects."""
        return (self.pattern.transposed @ self.weighted(values).T).T

    def weighted(self, values: Floats) -> Floats:
        return values if self.root_weights is None else values * self.root_weights

    def responses(self, values: Floats) -> Responses:
        """Prepare a batch of responses (batch × rows), from which any offset has been subtracted."""
        values = self.weighted(values)
        fitted_part = values @ self.fixed
        values = values - fitted_part @ self.fixed.T
        batch, width = fitted_part.shape
        with_effects = np.empty((batch, self.pattern.effects, width + 1))
        with_effects[..., :-1] = self.fixed_with_effects
        with_effects[..., -1] = self.effect_sums(values)
        gram = np.empty((batch, width + 1, width + 1))
        gram[:, :-1, :-1] = self.fixed_gram
        gram[:, -1, -1] = np.vecdot(values, values)
        gram[:, -1, :-1] = gram[:, :-1, -1] = values @ self.fixed
        return Responses(values, fitted_part, self.pattern.by_stage(with_effects), gram)


def build_problem(pattern: Pattern, basis: Basis, root_weights: Floats | None) -> LinearProblem:
    """`basis` is that of X under `root_weights`, the square roots of weights that have mean 1."""
    weights = None if root_weights is None else root_weights**2
    return LinearProblem(pattern, cross_products(pattern, weights), basis, root_weights)


class Likelihood:
    """The criterion with β profiled out, at each Σ of a batch. σ² is profiled out too unless `scale` gives it.

    `held` is a pair (C, c) for the constraint Cβ = c. Derivatives are in the parameters θ of the `charts` around Σ.
    Every attribute has a leading batch axis.
    """

    def __init__(
        self,
        problem: LinearProblem,
        responses: Responses,
        reml: bool,
        covariance: Floats,
        scale: Floats | None = None,
        held: tuple[Floats, Floats] | None = None,
    ) -> None:
        self.problem = problem
        self.pattern = problem.pattern
        self.responses = responses
        self.reml = reml
        self.covariance = covariance
        self.residual_df = self.pattern.rows - reml * problem.fixed.shape[1]
        self.charts = Charts(problem.space, covariance)
        self.factorisation = factorise(self.pattern, problem.cross, self.charts.axes, self.charts.sds)

        # By stage (batch × nodes × size × (p + 1)): Z′V⁻¹X, then the scores a, once `_move_fixed` has taken β out.
        self.scores, explained = self.factorisation.solve(responses.with_effects)
        gram = responses.gram - explained  # [X y]′V⁻¹[X y]
        inverse, fixed_log_determinant = invert(gram[:, None, :-1, :-1].copy())
        self.fixed_covariance = inverse[:, 0]  # Φ
        self.fixed_change = np.zeros((len(gram), problem.fixed.shape[1]))  # β less its least-squares estimate.
        self._move_fixed((self.fixed_covariance @ gram[:, :-1, -1:])[..., 0])
        self.residual_sum = gram[:, -1, -1] - np.vecdot(self.fixed_change, gram[:, -1, :-1])  # r²
        if self._has_lost_digits():
            self.residual_sum = self._residual_sum_from_rows()

        self._free_covariance = self.fixed_covariance
        self.multiplier = np.zeros(self.fixed_change.shape)  # Half the slope of r² in the held values.
        if held:
            self._hold(*held)
        self.scale = self.residual_sum / self.residual_df if scale is None else scale
        determinants = self.factorisation.log_determinant + problem.weights_log_determinant
        if reml:
            determinants = determinants + fixed_log_determinant + problem.fixed_log_determinant
        normalising = determinants + self.residual_df * np.log(2 * np.pi * self.scale)
        self.deviance = normalising + self.residual_sum / self.scale

    def _move_fixed(self, change: Floats) -> None:
        self.fixed_change = self.fixed_change + change
        for part in self.scores:
            part[..., -1] -= (stacked(part)[..., :-1] @ change[..., None]).reshape(part.shape[:-1])

    def _hold(self, constraints: Floats, values: Floats) -> None:
        with_held = self.fixed_covariance @ constraints.mT
        precision = np.linalg.inv(constraints @ with_held)
        excess = values[..., None] - constraints @ self.fixed_effects[..., None]
        self.multiplier = (precision @ excess)[..., 0]
        self._move_fixed((with_held @ precision @ excess)[..., 0])
        self.residual_sum = self.residual_sum + (excess.mT @ precision @ excess)[:, 0, 0]
        self._free_covariance = self.fixed_covariance - with_held @ precision @ with_held.mT

    def _has_lost_digits(self) -> bool:
        share = self.residual_sum / self.responses.gram[:, -1, -1]
        magnification = np.maximum(self.charts.sds.max(-1) ** 2 / 10, 1)
        return bool((share < np.minimum(CANCELLATION * magnification, SOME_CANCELLATION)).any())

    def _residual_sum_from_rows(self) -> Floats:
        """The penalised sum of squares at the estimates, less what one more solve would still take off it."""
        problem = self.problem
        modes = self.modes[..., -1]
        scores = self.pattern.joined(self.scores)[..., -1]
        fitted = self.fixed_change @ problem.fixed.T + problem.weighted((self.pattern.random @ modes.T).T)
        residuals = self.responses.values - fitted
        columns = np.empty((*scores.shape, problem.fixed.shape[1] + 1))
        columns[..., :-1] = problem.fixed_with_effects
        columns[..., -1] = problem.effect_sums(residuals) - scores
        explained = self.factorisation.solve(self.pattern.by_stage(columns))[1][:, -1]
        slopes = residuals @ problem.fixed - explained[:, :-1]
        remaining = explained[:, -1] + np.einsum("bi,bij,bj->b", slopes, self.fixed_covariance, slopes)
        return np.vecdot(residuals, residuals) + np.vecdot(scores, modes) - remaining

    @property
    def fixed_effects(self) -> Floats:
        """β for the orthonormal X. Its covariance is `scale` times `fixed_covariance`, Φ = (X′V⁻¹X)⁻¹."""
        return self.responses.fitted_part + self.fixed_change

    @property
    def modes(self) -> Floats:
        """The conditional modes of the effects, in the last column; in the others, their response to X."""
        return self.pattern.joined(self.pattern.along(self.covariance, self.scores))

    def levels(self) -> Levels:
        """What the search for other modes reads of the random terms."""
        scores = self.pattern.joined([part[..., -1:] for part in self.scores])[..., 0]
        fixed = self.problem.fixed_with_effects
        gradient = self.covariance_gradient
        return Levels(self.pattern, self.problem.cross, scores, fixed, gradient, self.residual_sum, self.residual_df)

    # What cannot be trusted.

    @property
    def sampling_loss(self) -> Floats:
        """The squared distance that sampling leaves between the estimates and the exact ones, in standard errors."""
        if not self.pattern.plan.iterative:
            return np.zeros(len(self.covariance))
        return self.factorisation.sampling_loss(self.charts.directions, _profiled(self.average_information()))

    @property
    def rounding(self) -> Floats:
        """How far rounding, or sampling, may have moved the deviance from where its derivatives say it should be.

        Each row adds an error, magnified where r² is a small difference and where a large Σ cancels cross-products.
        """
        in_residuals = np.minimum(self.responses.gram[:, -1, -1] / self.residual_sum, 1 / CANCELLATION)
        in_products = (self.charts.sds**2 / self.pattern.levels**0.5).max(-1)
        rounding = 8 * EPSILON * self.pattern.rows * (in_residuals + in_products)
        return rounding + self.factorisation.noise(self.sampling_loss)

    def refined(self) -> LinearProblem | None:
        """At an optimum: the problem with less sampling error, if that is needed and affordable."""
        pattern = self.factorisation.refined(self.sampling_loss)
        if pattern and not pattern.plan.iterative:
            return build_problem(pattern, self.problem.basis, self.problem.root_weights)
        return replace(self.problem, pattern=pattern) if pattern else None

    # First derivatives.

    @cached_property
    def _related_scores(self) -> Sequence[Floats]:
        return self.pattern.related(self.scores, self.covariance)

    @cached_property
    def _level_precisions(self) -> list[Floats]:
        """For each factor, its levels' blocks Zⱼ′P̃Zⱼ, where P̃ is the REML projection, or V⁻¹ under ML."""
        precisions = self.factorisation.level_precisions()
        if not self.reml:
            return precisions
        found = []
        for precision, (own, related) in zip(precisions, self._level_scores, strict=True):
            weighted = _recoded(own[..., :-1], self.fixed_covariance)
            found.append(precision - product(weighted, related[..., :-1].mT))
        return found

    @cached_property
    def _level_scores(self) -> list[tuple[Floats, Floats]]:
        """For each factor, the scores and the related scores (batch × levels × width × columns)."""
        return list(zip(self.pattern.by_level(self.scores), self.pattern.by_level(self._related_scores), strict=True))

    @cached_property
    def _level_gradients(self) -> list[Floats]:
        """For each factor, its levels' parts of the gradient in Σ."""
        scale = self.scale[:, None, None, None]
        return [
            precision - product(own[..., -1:], related[..., -1:].mT / scale)
            for precision, (own, related) in zip(self._level_precisions, self._level_scores, strict=True)
        ]

    @cached_property
    def determinant_gradient(self) -> Floats:
        """The gradient in Σ of the log determinants."""
        return self.pattern.level_sums(self._level_precisions)

    @cached_property
    def covariance_gradient(self) -> Floats:
        """G, the gradient of the deviance in Σ."""
        return self.pattern.level_sums(self._level_gradients)

    # Second derivatives. `directions` are matrices Eₛ = ∂Σ/∂θₛ (batch × parameters × Σ's shape).

    def _along_directions(self, directions: Floats, scores: Sequence[Floats]) -> tuple[list[Floats], Floats]:
        """From one column a of related scores, the vectors wₛ = Eₛa by stage, and wₛ′Z′V⁻¹Zwₜ.

        A stage's vectors are batch × nodes × size × parameters, where the parameters are in the stages' order and
        stop at its own last one: it has only zeros for later ones. The products are batch × θ × θ.
        """
        vectors = []
        earlier = 0
        for stage, part, own in zip(self.pattern.plan.stages, scores, self.pattern.parameters_by_stage, strict=True):
            vector = np.zeros((*part.shape[:-1], earlier + len(own)))
            for slots in stage.slots:
                blocks = directions[:, own, slots.columns, slots.columns]  # batch × own × width × width
                side_by_side = blocks.transpose(0, 3, 2, 1).reshape(len(blocks), slots.width, -1)
                levels = slots.split(part)[..., 0]  # batch × nodes × levels × width
                moved = stacked(levels) @ side_by_side  # batch × all levels × (width · own)
                slots.split(vector)[..., earlier:] = moved.reshape(*levels.shape, len(own))
            vectors.append(vector)
            earlier += len(own)
        order = self.pattern.parameter_order
        return vectors, self.factorisation.quadratic_form(vectors)[:, order[:, None], order]

    def residual_products(self, directions: Floats) -> tuple[Floats, Floats]:
        """With a = Z′Py and wₛ = Eₛa: wₛ′Z′PZwₜ, and wₛ′ times `scores`. wₛ′a is minus the gradient of r²."""
        vectors, quadratic = self._along_directions(directions, [part[..., -1:] for part in self._related_scores])
        products = np.zeros((*directions.shape[:2], self.scores[0].shape[-1]))
        for vector, part in zip(vectors, self.scores, strict=True):
            products[:, : vector.shape[-1]] += product(stacked(vector).mT, stacked(part))
        products = products[:, self.pattern.parameter_order]
        with_fixed = products[..., :-1]
        return quadratic - with_fixed @ self._free_covariance @ with_fixed.mT, products

    def trace_products(self, directions: Floats) -> Floats:
        """tr(P̃VₛP̃Vₜ), less what the bending of a series' covariance adds to the Hessian."""
        if not directions.size:
            return np.empty((len(directions), 0, 0))
        if self.pattern.series and isinstance(self.factorisation, Iterative):
            scores = self.pattern.joined(self.scores)
            in_fixed = self.reml * scores[..., :-1] @ _root(np.nan_to_num(self.fixed_covariance))
            scores = np.concatenate([in_fixed, scores[..., -1:] / self.scale[:, None, None] ** 0.5], axis=-1)
            total = self.factorisation.determinant_bends(directions)
            total = total + self.pattern.bending(directions, scores, scores, self.covariance)
        else:
            total = self.factorisation.trace_products(directions)
        if self.reml and self.fixed_covariance.size:
            root = _root(np.nan_to_num(self.fixed_covariance))
            first = self.fixed_products(directions, root)
            total += np.einsum("bsij,btij->bst", first, first)
            whitened = [_recoded(part[..., :-1], root) for part in self._related_scores]
            for column in range(root.shape[-1]):
                total -= 2 * self._along_directions(directions, [part[..., column, None] for part in whitened])[1]
        return total

    def fixed_products(self, directions: Floats, recoding: Floats | None = None) -> Floats:
        """X′V⁻¹VₛV⁻¹X for each parameter s, with X times `recoding` for X. With Φ as that, it is ∂Φ/∂θₛ."""
        batch, count = directions.shape[:2]
        fixed = self.fixed_covariance.shape[-1]
        scores = [(own[..., :-1], related[..., :-1]) for own, related in self._level_scores]
        if recoding is not None:
            if sum(own.shape[1] * own.shape[2] for own, _ in scores) > fixed:
                return recoding.mT[:, None] @ self.fixed_products(directions) @ recoding[:, None]
            # There are fewer random effects than fixed ones, so it is quicker to recode their scores.
            scores = [(_recoded(own, recoding), _recoded(related, recoding)) for own, related in scores]
        total = np.zeros((batch, count, fixed**2))
        for (_, slots), (own, related) in zip(self.pattern.plan.slots, scores, strict=True):
            shape = (*own.shape[:2], slots.width * fixed)
            squares = own.reshape(shape).mT @ related.reshape(shape)
            by_pair = squares.reshape(batch, slots.width, fixed, slots.width, fixed).swapaxes(2, 3)
            blocks = directions[:, :, slots.columns, slots.columns].reshape(batch, count, slots.width**2)
            total += blocks @ by_pair.reshape(batch, slots.width**2, fixed**2)
        return total.reshape(batch, count, fixed, fixed)

    @cached_property
    def _chart_products(self) -> tuple[Floats, Floats]:
        return self.residual_products(self.charts.directions)

    def average_information(self, directions: Floats | None = None) -> Floats:
        """The mean of the observed and expected Hessians in (θ, log σ²), which needs no traces."""
        quadratic, products = self._chart_products if directions is None else self.residual_products(directions)
        batch, count, _ = products.shape
        information = np.empty((batch, count + 1, count + 1))
        information[:, :-1, :-1] = quadratic
        information[:, -1, :-1] = information[:, :-1, -1] = products[..., -1]
        information[:, -1, -1] = self.residual_sum
        return information / self.scale[:, None, None]

    def joint_hessian(self, exact: bool) -> Floats:
        """The Hessian in (θ, log σ²), without the charts' own curvature.

        If not `exact`, it differs from the average information only by what each level adds on its own.
        """
        hessian = self.average_information()
        directions = self.charts.directions
        in_theta = hessian[:, :-1, :-1]
        if exact:
            in_theta[...] = 2 * in_theta - self.trace_products(directions)
            return hessian
        factors = zip(self.pattern.plan.slots, self._level_precisions, self._level_gradients, strict=True)
        for (stage, slots), precisions, gradients in factors:
            if not self.pattern.relations[stage]:  # A related level adds nothing on its own.
                in_theta -= level_traces(directions[..., slots.columns, slots.columns], precisions, gradients)
        return hessian

    def derivatives(self, exact: bool, knows_scale: bool = False) -> tuple[Floats, Floats]:
        """The gradient and Hessian in θ of the deviance, with σ² profiled out unless it is known."""
        hessian = self.joint_hessian(exact)
        hessian = hessian[:, :-1, :-1] if knows_scale else _profiled(hessian)
        gradient = self.covariance_gradient
        return self.charts.slopes(gradient), hessian + self.charts.curvature(gradient)


def _profiled(hessian: Floats) -> Floats:
    """A Hessian in (θ, log σ²), with σ² profiled out."""
    return hessian[:, :-1, :-1] - hessian[:, :-1, -1:] * hessian[:, -1:, :-1] / hessian[:, -1:, -1:]


def _recoded(scores: Floats, recoding: Floats) -> Floats:
    return (stacked(scores) @ recoding).reshape(scores.shape)


def _root(covariance: Floats) -> Floats:
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        axes, sds = spectrum(covariance)
        return axes * sds[:, None]
