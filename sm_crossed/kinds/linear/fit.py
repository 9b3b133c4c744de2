"""A fitted linear model with independent residuals, what it shares with one whose are not, and its profiles."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...design import Design, Recipe
from ...fit.effects import Posterior, hidden_variances, sampling_notes, threads_for
from ...fit.estimates import (
    Estimates,
    Parameter,
    mean_parameters,
    pattern_covariance,
    random_parameters,
    random_values,
    roots_and_eigenvalues,
)
from ...fit.fitted import Criterion, Fitted, Profiles, Refits
from ...fit.kind import ModelKind, Options
from ...fit.population import number
from ...fit.prior import WeakPrior
from ...fit.response import IndependentNormal
from ...fit.uncertainty import Sensitivity, VarianceErrors
from ...optimise.profile import ConstrainedProfile, Held, HeldExponential, Profile, held_entry
from ...optimise.search import may_have_branches
from ...optimise.space import Space, SpaceObjective
from ...optimise.trust_region import Certificate, Local
from ...support import CrossedError, Floats, IdentifiabilityWarning, Indices, Note, require_memory
from . import information
from .likelihood import Likelihood, LinearProblem
from .optimum import find_optima, optimise, prepare

# σ is exp(log σ² / 2).
HALF = np.array([0.5])


class NormalFit(Fitted):
    """A fit whose residuals are normal, with any covariance."""

    # Beside random terms: the likelihood of rows that have been made independent, with one variance.
    plain: Likelihood

    @property
    def title(self) -> str:
        kind = "Linear mixed model" if self.recipe.random_terms else "Linear model"
        return f"{kind} fit by {'REML' if self.estimates.reml else 'maximum likelihood'}"

    def identifiability_notes(self) -> list[Note]:
        if not self.recipe.random_terms:
            return []
        with self.threads():
            is_hidden = information.unidentified(self.plain, knows_scale=bool(self.recipe.variances))
        text = hidden_variances(self.recipe.random_terms, self.plain.pattern, is_hidden, bool(is_hidden[-1]))
        return [Note(text, IdentifiabilityWarning)] if text else []

    @cached_property
    def posterior(self) -> Posterior:
        at = self.plain
        modes = at.modes[0]
        return Posterior(at.pattern, at.factorisation, at.scale[0], modes[:, -1], modes[:, :-1])

    @cached_property
    def fixed_part(self) -> Floats:
        # The orthonormal columns lose no digits to a predictor's origin.
        design = self.design
        return design.basis.columns @ self.estimates.coefficients / design.roots_or_one + design.offset_or_zero


class LinearFit(NormalFit):
    """From the `likelihood` at an optimum, as a batch of one."""

    def __init__(
        self, design: Design, likelihood: Likelihood, certificate: Certificate, prior: str | None = None
    ) -> None:
        self._design = design
        self.recipe = design.recipe
        self.likelihood = self.plain = likelihood
        self.problem = likelihood.problem
        scale = float(likelihood.scale[0])
        roots, eigenvalues = roots_and_eigenvalues(likelihood.pattern, likelihood.covariance, scale)
        self.estimates = Estimates.of(
            design,
            reml=likelihood.reml,
            deviance=float(likelihood.deviance[0]),
            scale=scale * design.mean_weight,
            coefficients=likelihood.fixed_effects[0],
            covariance=scale * likelihood.fixed_covariance[0],
            roots=roots,
            eigenvalues=eigenvalues,
            deviance_error=float(likelihood.factorisation.log_determinant_error[0]),
            prior=prior,
            **certificate._asdict(),
        )

    @property
    def design(self) -> Design:
        return self._design

    @property
    def residual_row(self) -> float:
        return self.estimates.scale

    @cached_property
    def notes(self) -> list[Note]:
        return self.identifiability_notes() + sampling_notes(self.likelihood.sampling_loss[0])

    def state(self) -> dict[str, Any]:
        estimates = self.estimates
        solver = self.problem.pattern.plan.solver
        return {"reml": estimates.reml, "scale": estimates.scale, "roots": estimates.roots, "solver": solver}

    @property
    def batch_size(self) -> int:
        return self.problem.batch_size

    @cached_property
    def parameters(self) -> list[Parameter]:
        estimates = self.estimates
        scale = self.likelihood.scale[0]
        random = random_parameters(self.recipe.random_terms, self.problem.pattern, self.covariances, scale)
        sigma = Parameter("sigma", "residual", "sd", estimates.scale**0.5, 0.7 / estimates.rows**0.5)
        return [*random, sigma, *mean_parameters(self.recipe.names, estimates)]

    @cached_property
    def other_coefficients(self) -> list[Parameter]:
        return []

    @property
    def parameter_count(self) -> int:
        return len(self.estimates.coefficients) + self.problem.space.theta_count + 1

    @property
    def response_model(self) -> IndependentNormal:
        return IndependentNormal(self.estimates.scale)

    @cached_property
    def scaled_residuals(self) -> Floats:
        return self.response_residuals * np.sqrt(self.row_precisions)

    @property
    def residual_variance(self) -> float:
        weights = self.design.weights
        return self.estimates.scale * (1.0 if weights is None else float(np.mean(1 / weights)))

    @property
    def row_precisions(self) -> Floats:
        weights = np.ones(len(self.design)) if self.design.weights is None else self.design.weights
        return weights / self.estimates.scale

    @cached_property
    def variance_errors(self) -> VarianceErrors:
        # On the boundary, observed information would call a zero known.
        found = self.expected if self.is_singular() else self.observed
        changes = np.tensordot(found.root[:-1].T, found.directions[0], 1) / self.design.mean_weight
        factors = self.problem.space.in_data_units(changes)
        return VarianceErrors(np.zeros((len(changes), len(self.fixed_effects))), factors, found.root[-1])

    def sensitivity(self, ddf: str) -> Sensitivity:
        return self.kenward_roger if ddf == "kenward-roger" else self.satterthwaite

    @cached_property
    def satterthwaite(self) -> Sensitivity:
        return information.sensitivity(self.likelihood, self.observed)

    @cached_property
    def kenward_roger(self) -> Sensitivity:
        check_kenward_roger(self.recipe, self.estimates.reml)
        return information.adjusted_sensitivity(self.likelihood, self.expected)

    @cached_property
    def observed(self) -> information.VarianceRoot:
        with self._second_derivatives():
            return information.observed_uncertainty(self.likelihood)

    @cached_property
    def expected(self) -> information.VarianceRoot:
        with self._second_derivatives():
            return information.expected_uncertainty(self.likelihood)

    def _second_derivatives(self) -> AbstractContextManager[None]:
        pattern = self.problem.pattern
        numbers = (2 * pattern.parameter_count + 1) * sum(pattern.plan.panel_sizes)
        require_memory(numbers, "That is for the degrees of freedom: fit with ddf='asymptotic' to do without.")
        return self.threads()

    def threads(self) -> AbstractContextManager[None]:
        return threads_for(self.problem.pattern.plan)

    def refit(self, design: Design, reml: bool | None = None) -> "LinearFit":
        reml = self.estimates.reml if reml is None else reml
        if design.random_rows is self.design.random_rows:
            problem = replace(self.problem, basis=design.basis)
        else:
            problem = prepare(design, self.problem.pattern.plan.solver)
        start = None
        if self.has_terms_of(design):
            start = pattern_covariance(problem.pattern, self.estimates.roots, self.likelihood.scale[0])
        optima = optimise(design, problem, Options(reml=reml, prior=self.estimates.prior), start)
        return LinearFit(design, optima.likelihood, optima.found.certificate, self.estimates.prior)

    def refit_responses(self, responses: Floats) -> Refits:
        problem = self.problem
        reml = self.estimates.reml
        weak = WeakPrior.of(self.recipe, problem.space) if self.estimates.prior else None
        with self.threads():
            prepared = problem.responses(responses - self.design.offset_or_zero)
            optima = find_optima(problem, prepared, reml, self.likelihood.covariance, weak)
        at = optima.likelihood
        random = [parameter for parameter in self.parameters if parameter.part == "random"]
        values = [
            random_values(random, problem.pattern, at.scale[:, None, None] * at.covariance),
            np.sqrt(at.scale * self.design.mean_weight),
            at.fixed_effects @ problem.basis.transform.T,
        ]

        def fit(member: int) -> LinearFit:
            design = self.design.with_response(responses[member])
            return fit_at_covariance(design, problem, reml, at.covariance[member, None], self.estimates.prior)

        return Refits(np.where(optima.found.certified, at.deviance, np.nan), np.column_stack(values), fit)

    def without_random(self) -> Criterion:
        at = self.likelihood
        zero = Likelihood(at.problem, at.responses, at.reml, np.zeros(at.covariance.shape))
        return Criterion(len(self.fixed_effects) + 1, float(zero.deviance[0]))

    def profile(self, parameters: Sequence[Parameter], highest_start: float) -> Profiles:
        profile: Profile
        if parameters[0].kind == "coefficient":
            rows = self.estimates.transform[[parameter.place[0] for parameter in parameters]]
            profile = LinearFixedProfile(self.likelihood, rows, highest_start)
        else:
            joint = JointDeviance(self.likelihood)
            profile = joint.profile([self._held(joint.space, one.place) for one in parameters], highest_start)
        return Profiles(profile.point, may_have_branches(self.problem.pattern, self.problem.cross, self.batch_size))

    def _held(self, space: Space, place: tuple[int, ...]) -> Held:
        """An SD or a correlation in the data's units, at a term's position, row and column. σ has no place."""
        if place:
            return held_entry(space, place, HALF)
        return HeldExponential(space, HALF, np.sqrt(self.design.mean_weight))

    def profile_at_ratios(self, position: int, row: int, ratios: Floats) -> Floats:
        """Rows of a variance and the log likelihood, with that variance held at each of some multiples of σ²."""
        ratios = ratios * self.design.mean_weight
        joint = JointDeviance(self.likelihood)
        profile = joint.profile([held_entry(joint.space, (position, row, row))] * len(ratios))
        with self.threads():
            rises, _ = profile.point(np.arange(len(ratios)), np.sqrt(ratios))
        scales = np.exp(joint.space.rest(profile.states)[:, 0])
        return np.column_stack([ratios * scales, -(self.estimates.deviance + rises) / 2])


def check_kenward_roger(recipe: Recipe, reml: bool) -> None:
    if not reml:
        raise CrossedError("Kenward-Roger's method is defined for REML fits. Use reml=True, or ddf='satterthwaite'.")
    # Beside a model for the residuals, the method is in its linear form, which suits any structure.
    for part in recipe.random_terms if recipe.residual is None and not recipe.submodels else ():
        if part.covariance_structure.linear_basis() is None:
            raise CrossedError(
                f"Kenward-Roger's method needs a covariance that is linear in its parameters, and that of {part} "
                "is not. Use ddf='satterthwaite'."
            )


def fit_linear(design: Design, options: Options) -> LinearFit:
    optima = optimise(design, prepare(design, options.solver), options)
    return LinearFit(design, optima.likelihood, optima.found.certificate, options.prior)


def assumed_normal(design: Design, values: Mapping[str, float]) -> IndependentNormal:
    if values.keys() - {"sigma"}:
        raise CrossedError(f"This model needs sigma and no other values, but was given {list(values)}.")
    return IndependentNormal(number(values.get("sigma", 1.0), "sigma", 0) ** 2)


def restore_linear(design: Design, state: Mapping[str, Any]) -> LinearFit:
    problem = prepare(design, state["solver"])
    covariance = pattern_covariance(problem.pattern, state["roots"], state["scale"] / design.mean_weight)
    return fit_at_covariance(design, problem, state["reml"], covariance)


def fit_at_covariance(
    design: Design, problem: LinearProblem, reml: bool, covariance: Floats, prior: str | None = None
) -> LinearFit:
    """The fit at an optimum that is already known."""
    with threads_for(problem.pattern.plan):
        at = Likelihood(problem, problem.responses(design.net_response[None]), reml, covariance)
        while finer := at.refined():
            at = Likelihood(finer, finer.responses(design.net_response[None]), reml, covariance)
    return LinearFit(design, at, Certificate(converged=True, gain=0.0, steps=0), prior)


class LinearFixedProfile(Profile):
    """Each member holds one combination of β, a row of `constraints`. The rest of β has a closed form."""

    def __init__(self, at: Likelihood, constraints: Floats, highest_start: float) -> None:
        space = at.problem.space
        optimum = space.states(at.covariance)
        super().__init__(space, optimum, at.deviance[0], len(constraints), highest_start, at.problem.batch_size)
        self.at = at
        self.constraints = constraints

    def constrained(self, states: Floats, members: Indices, targets: Floats, exact: bool) -> tuple[Local, Floats]:
        held = (self.constraints[members, None], targets[:, None])
        at = Likelihood(self.at.problem, self.at.responses, self.at.reml, self.space.covariance(states), held=held)
        local = Local(at.deviance, *at.derivatives(exact), at.charts.step_scale, at.rounding)
        return local, 2 * at.multiplier[:, 0] / at.scale


class JointDeviance(SpaceObjective):
    """The deviance with log σ² as an unbounded parameter, since an SD in the data's units depends on it."""

    tolerance = Profile.tolerance

    def __init__(self, at: Likelihood) -> None:
        self.at = at
        self.space = Space.of(at.problem.pattern.terms, unbounded=1)

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        scale = np.exp(self.space.rest(states)[:, 0])
        at = Likelihood(self.at.problem, self.at.responses, self.at.reml, self.space.covariance(states), scale)
        in_scale = (at.residual_df - at.residual_sum / scale)[:, None]
        return at.charts.local(at.deviance, at.covariance_gradient, in_scale, at.joint_hessian(exact), 1, at.rounding)

    def profile(self, held: Sequence[Held], highest_start: float = np.inf) -> ConstrainedProfile:
        optimum = self.space.states(self.at.covariance, np.log(self.at.scale)[:, None])
        return ConstrainedProfile(self, optimum, self.at.deviance[0], held, highest_start, self.at.problem.batch_size)


KIND = ModelKind(fit_linear, restore_linear, assumed_normal)
