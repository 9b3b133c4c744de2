"""A fitted linear model with independent residuals, and its profiles."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np

from ...design.assembly import Design
from ...design.recipe import Recipe
from ...fit.effects import Posterior, sampling_notes, threads_for
from ...fit.estimates import (
    Estimates,
    Parameter,
    mean_parameters,
    pattern_covariance,
    random_parameters,
    random_values,
    roots_and_eigenvalues,
)
from ...fit.fitted import Criterion, Fitted, Profiles, Refits, without_rows
from ...fit.kind import ModelKind, Options
from ...fit.population import number
from ...fit.response import IndependentNormal
from ...fit.uncertainty import Sensitivity, VarianceErrors
from ...optimise.profile import ConstrainedProfile, Held, HeldExponential, HeldSD, Profile, held_entry
from ...optimise.space import Space
from ...optimise.trust_region import Local
from ...support.errors import CrossedError, IdentifiabilityWarning, Note
from ...support.limits import require_memory
from ...support.types import Floats, Indices
from . import information
from .likelihood import Likelihood
from .optimum import Optima, find_optima, identifiability_note, may_have_branches, optimise, prepare
from .problem import LinearProblem


class LinearFit(Fitted):
    """Without its rows, it has only what was `kept` of its cached attributes."""

    def __init__(self, recipe: Recipe, estimates: Estimates, live: tuple[Design, Likelihood] | None, **kept: object):
        self.recipe = recipe
        self.estimates = estimates
        self._live = live
        self.has_rows = live is not None
        vars(self).update(kept)

    @property
    def live(self) -> tuple[Design, Likelihood]:
        if self._live is None:
            raise without_rows()
        return self._live

    @property
    def design(self) -> Design:
        return self.live[0]

    @property
    def likelihood(self) -> Likelihood:
        return self.live[1]

    @property
    def problem(self) -> LinearProblem:
        return self.likelihood.problem

    @property
    def title(self) -> str:
        return f"Linear mixed model fit by {'REML' if self.estimates.reml else 'maximum likelihood'}"

    @property
    def residual_row(self) -> float:
        return self.estimates.scale

    @property
    def notes(self) -> list[Note]:
        notes = [Note(self.identifiability, IdentifiabilityWarning)] if self.identifiability else []
        return notes + (sampling_notes(self.likelihood.sampling_loss[0]) if self.has_rows else [])

    def state(self) -> dict[str, Any]:
        estimates = self.estimates
        solver = self.problem.pattern.plan.solver
        return {"reml": estimates.reml, "scale": estimates.scale, "roots": estimates.roots, "solver": solver}

    @cached_property
    def identifiability(self) -> str | None:
        """A note on the variances that the data cannot identify, if there are any."""
        with self.threads():
            return identifiability_note(self.likelihood, self.recipe.random_terms)

    @property
    def batch_size(self) -> int:
        return self.problem.batch_size

    @cached_property
    def parameters(self) -> list[Parameter]:
        estimates = self.estimates
        random = random_parameters(
            self.recipe.random_terms, self.problem.pattern, self.covariances, self.likelihood.scale[0]
        )
        sigma = Parameter("sigma", "residual", "sd", estimates.scale**0.5, 0.7 / estimates.rows**0.5)
        return [*random, sigma, *mean_parameters(self.recipe.names, estimates)]

    @cached_property
    def other_coefficients(self) -> list[Parameter]:
        return []

    @property
    def parameter_count(self) -> int:
        random = sum(part.covariance_structure.parameter_count for part in self.recipe.random_terms)
        return len(self.estimates.coefficients) + random + 1

    @property
    def response_model(self) -> IndependentNormal:
        return IndependentNormal(self.estimates.scale)

    @cached_property
    def posterior(self) -> Posterior:
        at = self.likelihood
        modes = at.modes[0]
        return Posterior(at.pattern, at.factorisation, at.scale[0], modes[:, -1], modes[:, :-1])

    @cached_property
    def fixed_part(self) -> Floats:
        # The orthonormal columns lose no digits to a predictor's origin.
        return self.problem.unweighted(self.problem.fixed @ self.estimates.coefficients) + self.design.offset_or_zero

    @cached_property
    def scaled_residuals(self) -> Floats:
        weights = 1.0 if self.design.weights is None else self.design.weights
        return (self.design.response - self.fitted_values) * np.sqrt(weights / self.estimates.scale)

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
        terms = self.problem.pattern.terms
        factors = [(term.transform @ changes[:, term.columns, term.columns], term.transform) for term in terms]
        return VarianceErrors(np.zeros((len(changes), len(self.fixed_effects))), factors)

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
        same_effects = design.random_rows is self.design.random_rows
        problem = (
            self.problem.with_fixed(design.basis) if same_effects else prepare(design, self.problem.pattern.plan.solver)
        )
        start = None
        if self.has_terms_of(design):
            start = pattern_covariance(problem.pattern, self.estimates.roots, self.likelihood.scale[0])
        return fit_at(design, optimise(design, problem, reml, start=start))

    def refit_responses(self, responses: Floats) -> Refits:
        problem = self.problem
        reml = self.estimates.reml
        with self.threads():
            prepared = problem.responses(responses - self.design.offset_or_zero)
            optima = find_optima(problem, prepared, reml, self.likelihood.covariance)
        at = optima.likelihood
        covariance = at.covariance
        random = [parameter for parameter in self.parameters if parameter.part == "random"]
        values = [
            random_values(random, problem.pattern, at.scale[:, None, None] * covariance),
            np.sqrt(at.scale * self.design.mean_weight),
            at.fixed_effects @ problem.fixed_transform.T,
        ]

        def fit(member: int) -> LinearFit:
            design = self.design.with_response(responses[member])
            return fit_at_covariance(design, problem, reml, covariance[member, None])

        return Refits(np.where(optima.converged, at.deviance, np.nan), np.column_stack(values), fit)

    def without_random(self) -> Criterion:
        at = self.likelihood
        zero = Likelihood(at.problem, at.responses, at.reml, np.zeros(at.covariance.shape))
        return Criterion(len(self.fixed_effects) + 1, float(zero.deviance[0]))

    def profile(self, parameters: Sequence[Parameter], highest_start: float) -> Profiles:
        at = self.likelihood
        if parameters[0].kind == "coefficient":
            rows = self.estimates.transform[[parameter.place[0] for parameter in parameters]]
            point = LinearFixedProfile(at, rows, highest_start).point
        else:
            places = [parameter.place for parameter in parameters]
            point = covariance_profile(at, places, self.design.mean_weight, highest_start).point
        return Profiles(point, may_have_branches(self.problem))

    def profile_at_ratios(self, position: int, row: int, ratios: Floats) -> Floats:
        """Rows of a variance and the log likelihood, with that variance held at each of some multiples of σ²."""
        ratios = ratios * self.design.mean_weight
        with self.threads():
            rises, scales = ratio_profile(self.likelihood, position, row, ratios)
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
    return fit_at(design, optimise(design, prepare(design, options.solver), options.reml, options.most_steps))


def assumed_normal(design: Design, values: Mapping[str, float]) -> IndependentNormal:
    if values.keys() - {"sigma"}:
        raise CrossedError(f"This model needs sigma and no other values, but was given {list(values)}.")
    return IndependentNormal(number(values.get("sigma", 1.0), "sigma", 0) ** 2)


def restore_linear(design: Design, state: Mapping[str, Any]) -> LinearFit:
    problem = prepare(design, state["solver"])
    covariance = pattern_covariance(problem.pattern, state["roots"], state["scale"] / design.mean_weight)
    return fit_at_covariance(design, problem, state["reml"], covariance)


def fit_at_covariance(design: Design, problem: LinearProblem, reml: bool, covariance: Floats) -> LinearFit:
    """The fit at an optimum that is already known."""
    with threads_for(problem.pattern.plan):
        at = Likelihood(problem, problem.responses(design.net_response[None]), reml, covariance)
        while finer := at.refined():
            at = Likelihood(finer, at.responses, reml, covariance)
    return fit_at(design, Optima(at, np.array([True]), np.zeros(1), 0))


def fit_at(design: Design, optima: Optima) -> LinearFit:
    likelihood = optima.likelihood
    scale = float(likelihood.scale[0])
    roots, eigenvalues = roots_and_eigenvalues(likelihood.problem.pattern, likelihood.covariance, scale)
    estimates = Estimates.of(
        design,
        reml=likelihood.reml,
        deviance=float(likelihood.deviance[0]),
        scale=scale * design.mean_weight,
        coefficients=likelihood.fixed_effects[0],
        covariance=scale * likelihood.fixed_covariance[0],
        roots=roots,
        eigenvalues=eigenvalues,
        converged=bool(optima.converged[0]),
        gain=float(optima.gain[0]),
        steps=optima.steps,
        deviance_error=float(likelihood.deviance_error[0]),
    )
    return LinearFit(design.recipe, estimates, (design, likelihood))


# σ is exp(log σ² / 2).
HALF = np.array([0.5])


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


class JointDeviance:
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

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats:
        return self.space.move(states, steps)

    def profile(self, held: Sequence[Held], highest_start: float = np.inf) -> ConstrainedProfile:
        optimum = self.space.states(self.at.covariance, np.log(self.at.scale)[:, None])
        return ConstrainedProfile(self, optimum, self.at.deviance[0], held, highest_start, self.at.problem.batch_size)


def covariance_profile(
    at: Likelihood, places: Sequence[tuple[int, ...]], mean_weight: float, highest_start: float
) -> Profile:
    """Of SDs and correlations, whose targets are in the data's units.

    Each of `places` is a term's position with a row and a column, or is empty for σ.
    """
    deviance = JointDeviance(at)
    sigma = HeldExponential(deviance.space, HALF, np.sqrt(mean_weight))
    held = [held_entry(deviance.space, place[0], place[1], place[2], HALF) if place else sigma for place in places]
    return deviance.profile(held, highest_start)


def ratio_profile(at: Likelihood, position: int, row: int, ratios: Floats) -> tuple[Floats, Floats]:
    """The rise in the deviance, and σ², with a term's variance held at each of some multiples of σ²."""
    deviance = JointDeviance(at)
    profile = deviance.profile([HeldSD(deviance.space, position, row)] * len(ratios))
    rises, _ = profile.point(np.arange(len(ratios)), np.sqrt(ratios))
    return rises, np.exp(deviance.space.rest(profile.states)[:, 0])


KIND = ModelKind(fit_linear, restore_linear, assumed_normal)
