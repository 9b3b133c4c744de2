"""A fitted generalised model."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, cast

import numpy as np
import pandas as pd

from ...design import MEAN, Design
from ...families import Outcomes
from ...families.family import normal_scores
from ...families.ordinal import Ordinal
from ...fit.effects import Posterior
from ...fit.estimates import (
    Estimates,
    Parameter,
    Part,
    mean_parameters,
    pattern_covariance,
    random_parameters,
    random_values,
    roots_and_eigenvalues,
    row_loadings,
)
from ...fit.fitted import SINGULAR_TOLERANCE, Fitted, Profiles, Refits
from ...fit.kind import ModelKind, Options
from ...fit.response import normal_nodes
from ...fit.uncertainty import Flat, Sensitivity, VarianceErrors, WorkingRows
from ...formula import INTERCEPT
from ...optimise.profile import ConstrainedProfile, HeldLinear, held_entry
from ...optimise.search import may_have_branches
from ...optimise.trust_region import MOST_STEPS, Certificate, minimise
from ...support import CrossedError, Floats, Indices, Note, collected_notes
from . import small_sample
from .cavity import Cavities
from .integrators import common_integrator
from .notes import notes_on, unbounded_parameters
from .objective import DIFFERENCE, WithLongTailSteps
from .optimum import Optimum, expected_changes, find_optimum, optimum_at_state, quietly
from .response import FamilyResponse, assumed_response, own_names
from .search import restart
from .setup import Prepared, prepare
from .stacked import predictor_places

# An unbounded direction has less than this share of the information that the best-known one has.
FLAT_SHARE = 1e-7
# The other rows are taken to leave at least this share of the precision of a row's dispersion or zeros.
LEAST_LEFT = 0.1


class GeneralisedFit(Fitted):
    """`nagq` names the integration that was used, and `options` are as they were asked for."""

    nagq: int | Literal["ep"]

    def __init__(self, prepared: Prepared, optimum: Optimum, options: Options) -> None:
        self.prepared = prepared
        self.optimum = optimum
        self.options = options
        self.family = prepared.family
        self.recipe = prepared.design.recipe
        self.estimates = estimates_at(prepared, optimum, options.prior)
        self.nagq = optimum.integrator.nagq

    @property
    def design(self) -> Design:
        return self.prepared.design

    @property
    def title(self) -> str:
        kind = "Generalised linear mixed model" if self.recipe.random_terms else "Generalised linear model"
        return f"{kind} fit by {'REML' if self.estimates.reml else 'maximum likelihood'}"

    @property
    def details(self) -> dict[str, str]:
        integration = {"Integration": str(self.optimum.integrator)} if self.recipe.random_terms else {}
        return {"Family": f"{self.family.name}, {self.link.name} link"} | integration

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """A constant dispersion, under each name that the family has for it."""
        uncertainty = self.uncertainty()
        errors = uncertainty.errors(np.eye(len(uncertainty.coefficients))[len(self.fixed_effects) :])
        rows = {}
        for quantity in self.family.reported(self.rows_at_modes, self.response_model.own):
            error = abs(quantity.power) * quantity.value * errors[quantity.position]
            rows[quantity.name] = [f"{quantity.value:.4g}", f"{error:.4g}"]
        return {"Dispersion": pd.DataFrame(rows, ["Estimate", "Std.Err."]).T} if rows else {}

    @cached_property
    def notes(self) -> list[Note]:
        with self.threads():
            return notes_on(self.prepared, self.optimum, self.options)

    def threads(self) -> AbstractContextManager[None]:
        return quietly(self.prepared.problem)

    @property
    def batch_size(self) -> int:
        return self.prepared.problem.batch_size

    # ---- Parameters

    @cached_property
    def response_model(self) -> FamilyResponse:
        own = self.prepared.in_data_units(self.optimum.state)[0, len(self.fixed_effects) :]
        return FamilyResponse(self.prepared.family, own)

    @cached_property
    def _to_joint(self) -> Floats:
        """Takes the engine's unbounded parameters to those of `joint_covariance`."""
        width = len(self.fixed_effects)
        transform = self.prepared.to_data.copy()
        transform[:width, :width] = np.sqrt(len(self.design)) * np.eye(width)
        return transform

    @cached_property
    def joint_covariance(self) -> Floats:
        return self._to_joint @ self.optimum.information.covariance @ self._to_joint.T

    @cached_property
    def flat(self) -> Flat | None:
        flat = self.optimum.flat
        return flat and Flat(self._to_joint @ flat.directions, self._to_joint @ flat.axes)

    @cached_property
    def parameters(self) -> list[Parameter]:
        random = random_parameters(self.recipe.random_terms, self.prepared.pattern, self.covariances, 1.0)
        errors = np.sqrt(self.joint_covariance.diagonal().clip(0)).tolist()
        own = self.family.parameters(self.prepared.rows)
        rows = []
        places = range(len(errors) - len(own), len(errors))  # They follow β's.
        for place, name, one, value in zip(places, own_names(own), own, self.response_model.own.tolist(), strict=True):
            part = cast(Part, one.part)
            rows.append(Parameter(name, part, "coefficient", value, errors[place], (place,), label=one.name))
        return [*random, *rows, *mean_parameters(self.recipe.names, self.estimates)]

    @cached_property
    def variance_errors(self) -> VarianceErrors:
        information = self.optimum.information
        by_term = self.prepared.problem.space.in_data_units
        observed = by_term(np.tensordot(information.theta_root.T, self.optimum.at.charts.directions[0], 1))
        coefficients = (self._to_joint @ information.rest_root).T
        if not self.is_singular():
            return VarianceErrors(coefficients, observed)
        # Observed information would call a zero known, so a singular term has the expected, with errors of its own.
        with self.threads():
            changes, _ = expected_changes(self.optimum.at)
        is_singular = [eigenvalues.min() < SINGULAR_TOLERANCE**2 for eigenvalues in self.estimates.eigenvalues]
        factors = [
            (np.concatenate([0 * first, second] if singular else [first, 0 * second]), right)
            for (first, right), (second, _), singular in zip(observed, by_term(changes), is_singular, strict=True)
        ]
        return VarianceErrors(np.pad(coefficients, ((0, len(changes)), (0, 0))), factors)

    def sensitivity(self, ddf: str) -> Sensitivity:
        return self.satterthwaite

    @cached_property
    def satterthwaite(self) -> Sensitivity:
        with self.threads():
            return small_sample.satterthwaite(self.optimum, self._covariance_for_tests(), self._to_joint)

    def working_rows(self) -> WorkingRows:
        if parts := self.recipe.random_predictors:
            raise CrossedError(f"CR2 corrects the mean's equations alone, so {parts[0]}= must have only fixed effects.")
        with self.threads():
            rows = small_sample.working_rows(self.optimum, self._covariance_for_tests(), self._to_joint)
        return rows._replace(merged_row=self.prepared.merged_row)

    def _covariance_for_tests(self) -> Floats:
        """Of the engine's unbounded parameters. A linear model has the same tests, by whichever route it is fitted."""
        is_linear = (self.family.name, self.link.name) == ("gaussian", "identity")
        is_linear &= not self.recipe.random_predictors
        if is_linear and self.fixed_effects.size and not self.prepared.rows.is_censored.any():
            return small_sample.orthogonal_covariance(self.optimum)
        return self.optimum.information.covariance

    # ---- Rows

    @cached_property
    def posterior(self) -> Posterior:
        at = self.optimum.at
        problem = at.problem
        design = self.design
        centres = np.outer(problem.ones, design.fixed_centre @ design.basis.transform)
        columns = problem.fixed / np.sqrt(len(design)) + centres
        # How each row's score falls with each coefficient (rows × coefficients).
        in_own = np.zeros((len(columns), problem.own_count))
        for index, own_columns in enumerate(self.family.columns(at.rows)):
            in_own -= at.derivatives[1, index][0, :, None] * own_columns
        slopes = np.hstack([at.weights[0, :, None] * columns, in_own])
        with self.threads():
            response = at.factorisation.modes(problem.effect_sums(slopes[None]))[0]
        sums = at.problem.pattern.by_stage(at.modes.scores)
        # With the variances as they are reported, a zero one has effects of exactly zero.
        modes = problem.pattern.joined(problem.pattern.along(problem.space.covariance(self.optimum.state), sums))
        to_fixed, to_own = np.hsplit(response, [columns.shape[1]])
        return Posterior(self.prepared.pattern, at.factorisation, 1.0, modes[0, :, 0], to_fixed, to_own)

    @cached_property
    def _other_effects(self) -> dict[str, Floats]:
        """What the modes add to each predictor beside the mean (rows,)."""
        return {name: self.loadings[name] @ self.posterior.modes for name in self.recipe.random_predictors}

    @cached_property
    def rows_at_modes(self) -> Outcomes:
        return self.prepared.rows.with_offsets(self._other_effects)

    @cached_property
    def _given_others(self) -> "GeneralisedFit":
        """The same estimates, with the modes of the other predictors' effects as known offsets."""
        if not self.recipe.random_predictors:
            return self
        count = len(self.design.predictors[MEAN].random)
        pairs = list(zip(self.recipe.random_terms, self.design.random_rows, strict=True))
        design = self.design.with_random_terms(pairs[:count]).with_offsets(self._other_effects)
        changes = {"roots": self.estimates.roots[:count], "nagq": 1, "reml": False, "edge": None}
        return restore_generalised(design, self.state() | changes)

    def _other_cavities(self) -> dict[str, tuple[Floats, Floats]]:
        """What the other rows predict of `_other_effects`: a mean and a variance, from Laplace's posterior."""
        if not (parts := self.recipe.random_predictors):
            return {}
        found = self.family.derivatives(*self._at_modes, 2, 2)
        counts = 1 if self.rows_at_modes.frequencies is None else self.rows_at_modes.frequencies
        cavities = {}
        for name, place in zip(parts, predictor_places(self.family, self.rows_at_modes, parts), strict=True):
            spreads = self.posterior.covariances(self.loadings[name]).clip(0)
            variances = spreads / np.maximum(1 + found[0, place, place] / counts * spreads, LEAST_LEFT)
            cavities[name] = self._other_effects[name] - variances * found[0, place] / counts, variances
        return cavities

    @property
    def _at_modes(self) -> tuple[Outcomes, Floats, Floats]:
        return self.rows_at_modes, self.linear_predictor, self.response_model.own

    @cached_property
    def fitted_values(self) -> Floats:
        return self.family.mean(*self._at_modes)

    @cached_property
    def scaled_residuals(self) -> Floats:
        return self.family.quantile_residuals(*self._at_modes, np.random.default_rng(0))

    def cavities(self, rows: Outcomes) -> Cavities:
        """For the design's rows, in some form of their responses."""
        given = self._given_others
        merged_row = given.prepared.merged_row
        places = np.arange(len(rows)) if merged_row is None else merged_row
        variants = [(chance, rows.with_offsets(added)) for chance, added in normal_nodes(self._other_cavities())]
        return Cavities(given.optimum.at, variants, places, self.linear_predictor, self.variances_from_coefficients())

    @cached_property
    def _predicted_by_others(self) -> tuple[Floats, Floats]:
        """Each row's expected η, and the `cdf_range` of its response (2 × rows)."""

        def cdf_range(rows: Outcomes, linear: Floats, chances: Floats) -> Floats:
            return (chances * self.family.cdf_range(rows, linear, self.response_model.own)).sum(axis=1)

        with self.threads():
            cavities = self.cavities(self.prepared.rows)
            return cavities.means, cavities.summarised(cdf_range, 2)

    def quantile_residuals(self, generator: np.random.Generator) -> Floats:
        return normal_scores(self._predicted_by_others[1], generator)

    @property
    def diagnostic_rows(self) -> tuple[Floats, Floats]:
        return self._predicted_by_others[0], self.quantile_residuals(np.random.default_rng(0))

    @property
    def trials(self) -> Floats | None:
        rows = self.prepared.rows
        return rows.trials if rows.frequencies is None else rows.frequencies * rows.trials_or_one

    @property
    def conditional_deviance(self) -> float:
        return -2 * float(self.family.log_density(*self._at_modes).sum())

    def whiten(self, vectors: Floats) -> Floats:
        """Where a row's own precision is negative, as in a heavy tail, it counts for nothing."""
        return vectors * np.sqrt(self.row_precisions.clip(0))[:, None]

    @property
    def pearson_residuals(self) -> Floats:
        return self.family.pearson_residuals(*self._at_modes)

    @property
    def deviance_residuals(self) -> Floats:
        return self.family.deviance_residuals(*self._at_modes)

    @property
    def row_precisions(self) -> Floats:
        return -self.family.derivatives(*self._at_modes, 2)[2]

    @property
    def hat_values(self) -> Floats:
        if self._given_others is not self:
            return self._given_others.hat_values
        at = self.optimum.at
        problem = at.problem
        merged_row = self.prepared.merged_row
        places = np.arange(len(self.design)) if merged_row is None else merged_row
        rows, eta, own = self._at_modes
        with self.threads():
            # A GLM's weights (rows,). Unlike `row_precisions`, they do not depend on the response, nor fall below zero.
            step = DIFFERENCE * self.prepared.problem.bend
            slopes = (self.family.mean(rows, eta + step, own) - self.family.mean(rows, eta - step, own)) / (2 * step)
            weights = np.nan_to_num(rows.weights_or_one * slopes**2 / self.family.variance(rows, eta, own), posinf=0)
            merged = np.bincount(places, weights)[None]  # 1 × the problem's rows
            factorisation = problem.factorise(merged, at.charts)
            fixed = problem.mean_columns
            weighted = merged[..., None] * fixed
            # What the effects do not make up for, of a change in each coefficient (rows × p).
            net = fixed - problem.random_part(factorisation.modes(problem.effect_sums(weighted)))[0]
            variances = factorisation.conditional_products(problem.pattern.random)
            # What is left of the information along an unbounded direction only shows where the search stopped.
            covariance = np.linalg.pinv(weighted[0].T @ net, FLAT_SHARE if self.flat else 1e-15)
            variances += np.vecdot(net @ covariance, net)
        return weights * variances[places]

    @cached_property
    def residual_variance(self) -> float:
        rows, _, own = self._at_modes
        if self.recipe.random_predictors:
            rows = self._population_rows()
        # A latent variable's variance does not depend on the null model, which then need not be fitted.
        with np.errstate(all="ignore"):
            variance = self.family.link_variance(rows, own, np.nan, np.nan)
        if np.isfinite(variance):
            return variance
        design = self.design.with_fixed((INTERCEPT,), keeps_smooths=False)
        noise = [(term, design.random_rows[position]) for position, term in self.recipe.noise_terms.items()]
        null = self.refit(design.with_random_terms(noise) if self.recipe.mean_smooths else design)
        by_term = row_loadings(null.design, null.estimates.roots)[: len(null.design.predictors[MEAN].random)]
        effects = sum((np.vecdot(loadings, loadings) for loadings in by_term), np.zeros(len(self.design)))
        null_eta, null_variance = np.average([null.fixed_part, effects], axis=1, weights=self.trials)
        return self.family.link_variance(rows, own, null_eta, null_variance)

    @property
    def residual_slope(self) -> float:
        rows, eta, own = self._at_modes
        centre = np.average(eta, weights=self.trials)
        step = DIFFERENCE * self.prepared.problem.bend
        down, up = (self.family.link_variance(rows, own, centre + move, eta.var()) for move in (-step, step))
        return (up - down) / (2 * step)

    def _population_rows(self) -> Outcomes:
        """Each row at each node of a rule over the other predictors' noise, with the node's weight in its own."""
        by_term = row_loadings(self.design, self.estimates.roots)
        parts = self.recipe.random_predictors
        normals: dict[str, list[Any]] = {name: [self.design.effects_on(name, self._mean_effects), 0] for name in parts}
        for position, term in self.recipe.noise_terms.items():
            if term.predictor != MEAN:
                normals[term.predictor][1] += np.vecdot(by_term[position], by_term[position])
        weights, added = zip(*normal_nodes(normals), strict=True)
        rows = self.prepared.rows
        tiled = rows.take(np.tile(np.arange(len(rows)), len(weights)))
        offsets = {name: np.concatenate([node[name] for node in added]) for name in normals}
        return replace(tiled, weights=np.kron(weights, rows.weights_or_one)).with_offsets(offsets)

    # ---- Other fits

    def refit(self, design: Design, reml: bool | None = None) -> "GeneralisedFit":
        asked = self.options._replace(reml=self.options.reml if reml is None else reml, prior=self.estimates.prior)
        return self._refit(design, self.nagq if asked.reml == self.options.reml else asked.nagq, asked)

    def _refit(self, design: Design, nagq: int | str, asked: Options) -> "GeneralisedFit":
        with collected_notes():
            prepared = prepare(design, asked.solver, asked.reml, asked.prior)
        start = None
        if self.has_terms_of(design):
            space = prepared.problem.space
            covariance = pattern_covariance(prepared.pattern, self.estimates.roots)
            start = space.inside(space.states(covariance, space.rest(prepared.start)), 0.05)
        options = asked._replace(nagq=nagq, most_steps=MOST_STEPS)
        return GeneralisedFit(prepared, find_optimum(prepared, options, start), asked)

    def values_in(self, refit: Fitted) -> Sequence[float]:
        """Where a response lacks an ordinal category, that category's thresholds have met, or have gone to infinity."""
        assert isinstance(refit, GeneralisedFit)
        values = super().values_in(refit)
        if not (isinstance(self.family, Ordinal) and isinstance(refit.family, Ordinal)):
            return values
        nominal = self.recipe.submodels.get("nominal")
        cuts, of_scale = refit.family.split(refit.response_model.own, len(nominal.fixed.names) if nominal else 0)
        cuts = np.pad(cuts, ((0, 0), (1, 1)), constant_values=np.nan)
        cuts[0, [0, -1]] = -np.inf, np.inf
        below = np.searchsorted(refit.family.codes, self.family.codes[:-1], side="right")
        random = values[: len(values) - len(refit.joint_covariance)]
        return [*random, *cuts[:, below].ravel(), *of_scale, *refit.fixed_effects]

    def as_first_asked(self) -> "GeneralisedFit":
        """With the integration that its own rows and terms call for."""
        return fit_generalised(self.design, self.options._replace(most_steps=MOST_STEPS))

    def refit_responses(self, responses: Floats) -> Refits:
        prepared = self.prepared
        problem = prepared.problem
        has_own_rows = prepared.merged_row is None and problem.unstacked is problem
        if not has_own_rows or problem.batch_size == 1 or self.recipe.is_censored:
            return super().refit_responses(responses)
        values, is_usable = prepared.response_values(responses)
        # A response that cannot be fitted gives its place to the fit's own.
        values[~is_usable] = problem.rows.values
        with self.threads():
            objective = self.optimum.integrator.objective(problem, self.optimum.at.linear, values)
            start = restart(problem, self.optimum.state, prepared.start)
            found = minimise(WithLongTailSteps(objective, len(values)), start.repeat(len(values), axis=0))
            states = found.states
            if problem.is_restricted:  # β is at its mode, which the search only foresees.
                states = objective.at(states, np.arange(len(values))).at.states
        states = problem.space.snap(states, problem.pattern.is_rough)
        random = [parameter for parameter in self.parameters if parameter.part == "random"]
        fixed, own = np.split(prepared.in_data_units(states), [len(self.fixed_effects)], axis=1)
        table = np.hstack([random_values(random, prepared.pattern, problem.space.covariance(states)), own, fixed])
        deviances = np.where(found.certified & is_usable, found.value + _in_data_columns(prepared), np.nan)
        is_failed = np.isnan(deviances)
        if is_failed.any():  # A fit on its own has more remedies.
            alone = super().refit_responses(responses[is_failed])
            deviances[is_failed] = alone.deviances
            table[is_failed] = alone.values
        return Refits(deviances, table, lambda member: self.refit(self.design.with_response(responses[member])))

    def comparable_with(self, others: Sequence[Fitted]) -> Fitted:
        """By ML, and by an integration that all can use, as accurate as any of theirs."""
        fits = [fit for one in (self, *others) if isinstance(fit := one.by_ml, GeneralisedFit)]
        nagq = common_integrator([(fit.optimum.integrator, fit.optimum.at) for fit in fits]).nagq
        own = fits[0]
        return own if nagq == own.nagq else own._refit(self.design, nagq, own.options)

    def profile(self, parameters: Sequence[Parameter], highest_start: float) -> Profiles:
        prepared = self.prepared
        problem = self.optimum.at.problem
        objective = self.optimum.integrator.objective(problem, self.optimum.at.linear)
        space = prepared.problem.space
        held = [
            held_entry(space, one.place) if one.part == "random" else HeldLinear(space, prepared.to_data[one.place[0]])
            for one in parameters
        ]
        profile = ConstrainedProfile(
            objective, self.optimum.state, self.estimates.deviance, held, highest_start, capacity=problem.batch_size
        )

        def point(members: Indices, targets: Floats, thorough: bool) -> tuple[Floats, Floats]:
            profile.states[members] = restart(problem, profile.states[members], prepared.start, clearance=0)
            return profile.point(members, targets, thorough)

        products = problem.maps.cross_products(problem.sizes(self.optimum.at.weights))
        return Profiles(point, may_have_branches(problem.pattern, products, problem.batch_size, problem.own_count))

    def state(self) -> dict[str, Any]:
        at = self.optimum.at
        return {
            "roots": list(self.estimates.roots),
            "fixed": self.fixed_effects,
            "own": self.response_model.own,
            "nagq": self.nagq,
            "reml": self.options.reml,
            "options": list(self.options),
            "certificate": list(self.optimum.certificate),
            "runs_on": self.optimum.runs_on,
            "edge": at.modes.linear if self.optimum.is_on_edge or at.problem.is_coupled else None,
        }


def fit_generalised(design: Design, options: Options) -> GeneralisedFit:
    prepared = prepare(design, options.solver, options.reml, options.prior)
    return GeneralisedFit(prepared, find_optimum(prepared, options), options)


def _in_data_columns(prepared: Prepared) -> float:
    """What the REML criterion gains where β is integrated in the data's units, and not in the engine's."""
    width = prepared.problem.fixed.shape[1] * prepared.problem.is_restricted
    return -2 * float(np.linalg.slogdet(prepared.to_data[:width, :width])[1])


def restore_generalised(design: Design, state: Mapping[str, Any]) -> GeneralisedFit:
    """The fit at the parameters of a `GeneralisedFit.state()`, without a search for the optimum."""
    options = Options(*state["options"])._replace(reml=state.get("reml", False))  # Earlier files are all by ML.
    prepared = prepare(design, options.solver, options.reml, options.prior)
    known = prepared.state_of(state["roots"], np.concatenate([state["fixed"], state["own"]]))
    optimum = optimum_at_state(prepared, known, Certificate(*state["certificate"]), state["nagq"], state["edge"])
    if prepared.problem.is_coupled:  # Its modes were kept because a level can have several.
        optimum = replace(optimum, is_on_edge=False)
    fit = GeneralisedFit(prepared, replace(optimum, runs_on=state.get("runs_on", False)), options)
    fit.response_model = replace(fit.response_model, own=state["own"])  # To the last digit.
    return fit


def estimates_at(prepared: Prepared, optimum: Optimum, prior: str | None) -> Estimates:
    design = prepared.design
    space = prepared.problem.space
    width = design.fixed.shape[1]
    penalty = prepared.problem.prior.local(optimum.at.states).value[0] if prepared.problem.prior else 0
    roots, eigenvalues = roots_and_eigenvalues(prepared.pattern, space.covariance(optimum.state))
    return Estimates.of(
        design,
        reml=prepared.problem.is_restricted,
        deviance=float(optimum.local.value[0]) - float(penalty) + _in_data_columns(prepared),
        prior=prior,
        scale=1.0,
        coefficients=space.rest(optimum.state)[0, :width] * np.sqrt(len(design)),
        covariance=optimum.information.covariance[:width, :width] * len(design),
        roots=roots,
        eigenvalues=eigenvalues,
        deviance_error=float(optimum.at.factorisation.log_determinant_error[0]),
        unbounded=tuple(np.flatnonzero(unbounded_parameters(prepared, optimum)[:width]).tolist()),
        **optimum.certificate._asdict(),
    )


KIND = ModelKind(fit_generalised, restore_generalised, assumed_response, has_scale=False)
