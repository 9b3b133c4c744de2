"""A fitted model, as the functions that test, measure and report it see it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from ..algebra.pattern import ScaledTerm
from ..covariance import Diagonal, OneCorrelation, spectrum
from ..design.build import Design
from ..design.recipe import Recipe
from ..objectives.gaussian import information
from ..objectives.gaussian.likelihood import Likelihood
from ..objectives.gaussian.optimum import Optima
from ..objectives.gaussian.problem import Problem
from ..optimise.trust_region import MOST_STEPS
from ..support.arrays import Floats
from ..support.errors import ConvergenceWarning, CrossedError, DataError, warn
from ..support.limits import require_memory
from ..support.record import record
from .solve import identifiability_note, optimise, prepare, structure_of, threads_for

SINGULAR_TOLERANCE = 1e-4
# Rounding turns a zero eigenvalue into a spread of about this share of the largest.
ROUNDED_SPREAD = 3e-8


@record
class Estimates:
    """The numbers of a fit that do not depend on having its rows.

    `coefficients` and their `covariance` are for an orthonormal X, and `transform` takes them to the data's columns.
    `roots` has a factor F of each term's covariance FF′, in the data's units. `eigenvalues` are the eigenvalues that
    the test of singularity reads; for uncorrelated columns, one for each in their order.
    """

    reml: bool
    deviance: float
    scale: float
    coefficients: Floats
    covariance: Floats
    transform: Floats
    roots: tuple[Floats, ...]
    eigenvalues: tuple[Floats, ...]
    rows: int
    missing: int
    weightless: int
    converged: bool
    gain: float
    steps: int


class Fit:
    """Never changes. Without its rows, it has only what was `kept` of its cached attributes."""

    def __init__(self, recipe: Recipe, estimates: Estimates, live: tuple[Design, Likelihood] | None, **kept: object):
        self.recipe, self.estimates, self._live = recipe, estimates, live
        vars(self).update(kept)

    @property
    def has_rows(self) -> bool:
        return self._live is not None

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
    def problem(self) -> Problem:
        return self.likelihood.problem

    @cached_property
    def fixed_effects(self) -> Floats:
        return self.estimates.transform @ self.estimates.coefficients

    @cached_property
    def covariances(self) -> list[Floats]:
        return [root @ root.T for root in self.estimates.roots]

    @property
    def parameter_count(self) -> int:
        return (
            len(self.estimates.coefficients) + sum(structure_of(part).parameter_count for part in self.recipe.parts) + 1
        )

    @property
    def criteria(self) -> tuple[float, float]:
        return information_criteria(self.estimates.deviance, self.parameter_count, self.estimates.rows)

    def is_singular(self, tolerance: float = SINGULAR_TOLERANCE) -> bool:
        return any(eigenvalues.min() < tolerance**2 for eigenvalues in self.estimates.eigenvalues)

    @cached_property
    def modes(self) -> list[Floats]:
        """Each term's conditional modes, levels by columns."""
        modes = self.likelihood.modes[0, :, -1]
        return [modes[term.places] @ term.transform.T for term in self.problem.pattern.terms]

    @cached_property
    def fixed_part(self) -> Floats:
        return self.problem.unweighted(self.problem.fixed @ self.estimates.coefficients) + self.design.offset_or_zero

    @cached_property
    def fitted_values(self) -> Floats:
        return self.fixed_part + self.problem.pattern.random @ self.likelihood.modes[0, :, -1]

    @cached_property
    def scaled_residuals(self) -> Floats:
        weights = 1.0 if self.design.weights is None else self.design.weights
        return (self.design.response - self.fitted_values) * np.sqrt(weights / self.estimates.scale)

    @cached_property
    def residual_quantiles(self) -> Floats:
        return np.quantile(self.scaled_residuals, [0, 0.25, 0.5, 0.75, 1])

    @cached_property
    def observed(self) -> information.Uncertainty:
        with self._second_derivatives():
            return information.observed_uncertainty(self.likelihood)

    @cached_property
    def expected(self) -> information.Uncertainty:
        with self._second_derivatives():
            return information.expected_uncertainty(self.likelihood)

    def _second_derivatives(self) -> AbstractContextManager[None]:
        numbers = (2 * self.problem.pattern.parameter_count + 1) * sum(self.problem.pattern.plan.panel_sizes)
        require_memory(numbers, "That is for the degrees of freedom: fit with ddf='asymptotic' to do without.")
        return threads_for(self.problem.pattern.plan)

    @cached_property
    def satterthwaite(self) -> information.Sensitivity:
        return information.sensitivity(self.likelihood, self.observed)

    @cached_property
    def kenward_roger(self) -> information.Sensitivity:
        check_kenward_roger(self.recipe, self.estimates.reml)
        return information.adjusted_sensitivity(self.likelihood, self.expected)

    @cached_property
    def identifiability(self) -> str | None:
        """A note on the variances that the data cannot identify, if there are any."""
        with threads_for(self.problem.pattern.plan):
            return identifiability_note(self.likelihood, self.recipe.parts)

    @cached_property
    def by_ml(self) -> "Fit":
        try:
            return self._refit(self.design, self.problem, False) if self.estimates.reml else self
        except DataError:
            raise DataError(
                "This needs a refit by ML, and that likelihood has no maximum: together, the fixed and random effects "
                "can fit every row. Use the F tests, ranova() or the bootstrap, which keep to REML."
            ) from None

    def with_fixed(self, terms: Sequence[tuple[str, ...]]) -> "Fit":
        """With some of the fixed terms, for its deviance."""
        with threads_for(self.problem.pattern.plan):
            design = self.design.with_fixed(terms)
            return self._refit(design, self.problem.with_fixed(design.basis), self.estimates.reml)

    def _refit(self, design: Design, problem: Problem, reml: bool) -> "Fit":
        return fit_at(design, optimise(design, problem, reml, start=self.likelihood.covariance))


def relied_on(fit: Fit) -> Fit:
    if not fit.estimates.converged:
        warn("A fit that this result rests on did not converge, so the result may be wrong.", ConvergenceWarning)
    return fit


def information_criteria(deviance: Any, parameters: Any, rows: int) -> tuple[Any, Any]:
    """AIC and BIC, of one model or of an array of them."""
    return deviance + 2 * parameters, deviance + np.log(rows) * parameters


def without_rows() -> CrossedError:
    return CrossedError("This needs the fit's rows, which remove_data() removed. Keep a copy saved with its data.")


def check_kenward_roger(recipe: Recipe, reml: bool) -> None:
    if not reml:
        raise CrossedError("Kenward-Roger's method is defined for REML fits. Use reml=True, or ddf='satterthwaite'.")
    for part in recipe.parts:
        if structure_of(part).linear_basis() is None:
            raise CrossedError(
                f"Kenward-Roger's method needs a covariance that is linear in its parameters, and that of {part} "
                "is not. Use ddf='satterthwaite'."
            )


def fit_design(design: Design, reml: bool, problem: Problem | None = None, most_steps: int = MOST_STEPS) -> Fit:
    return fit_at(design, optimise(design, problem or prepare(design), reml, most_steps))


def fit_at_covariance(design: Design, problem: Problem, reml: bool, covariance: Floats) -> Fit:
    """The fit at an optimum that is already known."""
    with threads_for(problem.pattern.plan):
        at = Likelihood(problem, problem.responses(design.net_response[None]), reml, covariance)
    return fit_at(design, Optima(at, np.array([True]), np.zeros(1), 0))


def fit_at(design: Design, optima: Optima) -> Fit:
    likelihood = optima.likelihood
    scale, terms = float(likelihood.scale[0]), likelihood.problem.pattern.terms
    roots = [_root(term, likelihood.covariance[:, term.columns, term.columns])[0] for term in terms]
    estimates = Estimates(
        reml=likelihood.reml,
        deviance=float(likelihood.deviance[0]),
        scale=scale * design.mean_weight,
        coefficients=likelihood.fixed_effects[0],
        covariance=scale * likelihood.fixed_covariance[0],
        transform=likelihood.problem.fixed_transform,
        roots=tuple(scale**0.5 * term.transform @ root for term, root in zip(terms, roots, strict=True)),
        eigenvalues=tuple(map(_eigenvalues, terms, roots)),
        rows=len(design),
        missing=design.rows.missing,
        weightless=design.rows.weightless,
        converged=bool(optima.converged[0]),
        gain=float(optima.gain[0]),
        steps=optima.steps,
    )
    return Fit(design.recipe, estimates, (design, likelihood))


def _root(term: ScaledTerm, block: Floats) -> Floats:
    if isinstance(term.structure, Diagonal):
        return np.sqrt(block)
    # Where all pairs share a correlation, a tiny variance must keep its digits too.
    sizes = np.sqrt(block[0].diagonal())[:, None] if isinstance(term.structure, OneCorrelation) else np.ones(1)
    axes, sds = spectrum(block / np.maximum(sizes * sizes.T, 1e-300))
    return sizes * axes * np.where(sds < ROUNDED_SPREAD * sds[:, :1], 0, sds)[:, None]


def _eigenvalues(term: ScaledTerm, root: Floats) -> Floats:
    product = root.T @ term.gram @ root
    return spectrum(product[None])[1][0] ** 2 if isinstance(term.structure, OneCorrelation) else product.diagonal()


def relative_covariance(problem: Problem, roots: Sequence[Floats]) -> Floats:
    """The engine's Σ, as a batch of one, from a factor of each term's covariance over the engine's σ²."""
    covariance = np.zeros((1, problem.pattern.width, problem.pattern.width))
    for term, root in zip(problem.pattern.terms, roots, strict=True):
        whitened = solve_triangular(term.transform, root)
        covariance[0, term.columns, term.columns] = whitened @ whitened.T
    return covariance
