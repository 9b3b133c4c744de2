"""A fitted linear model whose residuals are correlated, or have a model for their variance."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import block_diag

from ...design import SUPPLIED, Design, Labels, examples
from ...fit.estimates import Estimates, Parameter, mean_parameters, random_parameters, roots_and_eigenvalues
from ...fit.fitted import Fitted, Profiles
from ...fit.kind import ModelKind, Options
from ...fit.prior import WeakPrior
from ...fit.response import Conditions, conditions_of
from ...fit.uncertainty import Sensitivity, VarianceErrors
from ...formula import variable_name
from ...optimise.profile import ConstrainedProfile, Profile
from ...optimise.trust_region import Certificate
from ...support import CrossedError, Floats, Indices, Note, SingularFitWarning, costs, progress, require_memory
from ..linear.fit import NormalFit, check_kenward_roger
from ..linear.information import inverse_root
from .correlation import Values
from .likelihood import Directions, MixedLikelihood, ResidualLikelihood
from .objective import Expansion, ResidualDeviance, check_bounded, check_identified, degeneracy, find_optimum
from .parameters import ResidualFixedProfile, assumed_residuals, held_for, residual_parameters, residual_table, unit_of
from .response import DISPERSION, ResidualModel, carried_slopes
from .setup import Setup, set_up, starting_point
from .visits import likelihood_at


def fit_residual(design: Design, options: Options) -> "ResidualFit":
    """The whole way from a design to a fit. The package's docstring says where each step is."""
    if options.solver not in ("auto", "exact"):
        raise CrossedError(
            f"With residual=, dispersion= or variances=, solver must be 'auto' or 'exact', not {options.solver!r}."
        )
    setup = set_up(design)
    size = setup.problem.rows.columns.size
    shown = progress("Fitting", "steps", None, size > costs.NOTICEABLE_NUMBERS, size > costs.SLOW_NUMBERS)
    with setup.threads(), shown as advance:
        setup, start = starting_point(setup, options.reml)
        objective = ResidualDeviance(setup.problem, options.reml)
        check_identified(setup, objective.expansion(start))
        at, certificate = find_optimum(objective, start, advance, options.most_steps)
        check_bounded(design.recipe, at, certificate.converged)
        if options.prior and design.recipe.random_terms:
            objective = ResidualDeviance(at.problem, options.reml)
            prior = WeakPrior.of(design.recipe, objective.space)
            found = prior.minimum(objective, at.state[None], advance, options.most_steps).after(certificate.steps)
            at, certificate = objective.expansion(found.states[0]).at, found.certificate
    return ResidualFit(replace(setup, problem=at.problem), at, certificate, options.prior)


class ResidualFit(NormalFit):
    """`Estimates.scale` is the mean residual variance of the rows, each taken at a weight of 1."""

    def __init__(
        self, setup: Setup, likelihood: ResidualLikelihood, certificate: Certificate, prior: str | None = None
    ) -> None:
        design = setup.design
        problem = setup.problem
        self.setup = setup
        self.likelihood = likelihood
        self.recipe = design.recipe
        self._model = setup.model(likelihood.state)
        self._scales = self._model.scales(setup.correlation.occasions, conditions_of(design))
        self._variances = self._model.variances(setup.correlation.occasions, conditions_of(design))
        scale = float(np.mean(self._variances * design.roots_or_one**2))  # For weights with a mean of 1.
        roots: tuple[Floats, ...] = ()
        eigenvalues: tuple[Floats, ...] = ()
        if isinstance(likelihood, MixedLikelihood):
            self.plain = likelihood.plain
            width = self.plain.pattern.width
            snapped = problem.random_space.snap(likelihood.covariance[:width, :width].reshape(1, -1))
            relative = snapped.reshape(1, width, width) * problem.unit / scale
            roots, eigenvalues = roots_and_eigenvalues(self.plain.pattern, relative, scale)
        self.estimates = Estimates.of(
            design,
            reml=likelihood.reml,
            deviance=float(likelihood.deviance),
            scale=scale * design.mean_weight,
            coefficients=likelihood.fixed_effects,
            covariance=problem.unit * likelihood.fixed_covariance,
            roots=roots,
            eigenvalues=eigenvalues,
            prior=prior,
            **certificate._asdict(),
        )

    @property
    def design(self) -> Design:
        return self.setup.design

    @property
    def response_model(self) -> ResidualModel:
        return self._model

    @property
    def details(self) -> dict[str, str]:
        source = self.design.source
        lines = {"Residuals": self.recipe.residual, "Dispersion": source.submodels.get(DISPERSION)}
        if source.variances:
            given = "given" if source.sampling_matrix is None else "given as a matrix"
            lines["Known variances"] = source.variances.replace(SUPPLIED["variances"], given)
        return {name: str(text) for name, text in lines.items() if text is not None}

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"Residual covariance": residual_table(self._model)} if self.recipe.residual else {}

    @property
    def residual_row(self) -> float | None:
        residual = self.recipe.residual
        has_one = residual is not None and residual.homogeneous and residual.by is None and not self.recipe.submodels
        return self.estimates.scale if has_one else None

    @cached_property
    def notes(self) -> list[Note]:
        notes = self.identifiability_notes()
        if singular := degeneracy(self.recipe, self.likelihood):
            notes.append(Note(f"{singular} Tests may be unreliable: try a simpler model.", SingularFitWarning))
        return notes

    def threads(self) -> AbstractContextManager[None]:
        return self.setup.threads()

    # ---- Parameters

    @cached_property
    def parameters(self) -> list[Parameter]:
        return self._parameters(np.sqrt(self._dispersion_covariance.diagonal()))

    def _parameters(self, errors: Floats | None = None) -> list[Parameter]:
        """The dispersion's `errors` need second derivatives, which some callers can do without."""
        terms = self.recipe.random_terms
        unit = self.setup.problem.unit
        random = random_parameters(terms, self.plain.pattern, self.covariances, unit) if terms else []
        residual = residual_parameters(self._model, errors)
        return [*random, *residual, *mean_parameters(self.recipe.names, self.estimates)]

    @cached_property
    def other_coefficients(self) -> list[Parameter]:
        return [row for row in self.parameters if row.part == "dispersion"] if self.other_names else []

    @property
    def other_names(self) -> list[str]:
        return [row.name for row in residual_parameters(self._model) if row.part == "dispersion"]

    @property
    def parameter_count(self) -> int:
        space = self.setup.problem.space
        return len(self.estimates.coefficients) + space.theta_count + space.unbounded

    @cached_property
    def _changes(self) -> Directions:
        """Uncorrelated changes in the estimates, each of one standard error, from the observed information.

        Every error of a variance parameter, and all degrees of freedom, come from these. A zero counts as known.
        """
        with self.threads():
            expansion = Expansion(self.likelihood)
            scale = expansion.step_scale
            hessian = expansion.local(exact=True).hessian[0]
            root = scale[:, None] * inverse_root(hessian * np.outer(scale, scale) / 2)
            return Directions(*(np.tensordot(root.T, part, 1) for part in expansion.directions))

    @property
    def _dispersion_changes(self) -> Floats:
        """Those of the dispersion formula's coefficients (errors × coefficients)."""
        scales = self.setup.scales
        return self.setup.problem.dispersion(self._changes.rest) @ scales.transform[scales.leading :].T

    @property
    def _dispersion_covariance(self) -> Floats:
        return self._dispersion_changes.T @ self._dispersion_changes if self.other_names else np.empty((0, 0))

    @property
    def joint_covariance(self) -> Floats:
        return block_diag(self.estimates.covariance, self._dispersion_covariance)

    @cached_property
    def variance_errors(self) -> VarianceErrors:
        problem = self.setup.problem
        # The scale is a function of the estimates too.
        weighted = self._variances * self.design.roots_or_one**2
        in_logs = self.likelihood.log_variance_changes(self._changes) @ weighted / weighted.sum()
        changes = self._changes.covariance - in_logs[:, None, None] * self.likelihood.covariance
        changes *= problem.unit / self.estimates.scale
        factors = problem.random_space.in_data_units(changes)
        coefficients = np.pad(self._dispersion_changes, ((0, 0), (len(self.fixed_effects), 0)))
        return VarianceErrors(coefficients, factors, in_logs)

    def sensitivity(self, ddf: str) -> Sensitivity:
        if ddf == "kenward-roger":
            check_kenward_roger(self.recipe, self.estimates.reml)
        satterthwaite, kenward_roger = self._sensitivities
        return kenward_roger if ddf == "kenward-roger" else satterthwaite

    @cached_property
    def _sensitivities(self) -> tuple[Sensitivity, Sensitivity]:
        """Satterthwaite's, and Kenward and Roger's (1997) without the second derivatives of V."""
        unscaled = self.likelihood.fixed_covariance
        covariance = self.estimates.covariance
        with self.threads():
            first, second = self.likelihood.fixed_products(self._changes)
            slopes = covariance @ first @ unscaled
            bias = second - (first @ unscaled @ first).sum(axis=0)
        return Sensitivity(slopes, covariance), Sensitivity(slopes, covariance + 2 * covariance @ bias @ unscaled)

    # ---- Rows

    def whiten(self, vectors: Floats) -> Floats:
        return self.setup.correlation.root(self._model.values).solve(vectors / self._scales[:, None])

    @cached_property
    def scaled_residuals(self) -> Floats:
        """Each is what the subject's earlier rows do not predict of a residual, over the SD of that."""
        return self.whiten(self.response_residuals[:, None])[:, 0]

    @property
    def diagnostic_rows(self) -> tuple[Floats, Floats]:
        """In a meta-analysis each row's own effect takes up much of its residual, so the other rows predict it."""
        if not self.recipe.variances:
            return super().diagnostic_rows
        return self.population_mean, np.nan_to_num(self.quantile_residuals(np.random.default_rng(0)))

    @property
    def residual_log_determinant(self) -> float:
        return float(self.likelihood.log_determinant + len(self.design) * np.log(self.setup.problem.unit))

    @property
    def pearson_residuals(self) -> Floats:
        return self.response_residuals / np.sqrt(self._variances)

    @property
    def row_precisions(self) -> Floats:
        is_independent = self.recipe.residual is None and self.design.sampling_correlation is None
        return 1 / self._variances if is_independent else super().row_precisions

    @property
    def residual_precision(self) -> sparse.csr_array:
        correlation = self.setup.correlation
        if correlation.pairs is None:
            return sparse.diags_array(1 / self._variances, format="csr")
        left, right = correlation.pairs
        values = correlation.root(self._model.values).precision() / (self._scales[left] * self._scales[right])
        return sparse.csr_array((values, (left, right)))

    @property
    def residual_variance(self) -> float:
        if not self.recipe.variances:
            return float(self._variances.mean())
        # Higgins and Thompson's (2002) typical sampling variance, (n − p) / tr(P), where P = R⁻¹ − R⁻¹X(X′R⁻¹X)⁻¹X′R⁻¹.
        design = self.design
        root = self.likelihood.root
        basis = np.linalg.qr(root.solve(design.basis.columns))[0]
        explained = root.solve(basis, transposed=True)  # rows × p
        pairs = self.setup.correlation.pairs
        diagonal = 1.0 if pairs is None else np.bincount(pairs[0], root.precision() * (pairs[0] == pairs[1]))
        traces = diagonal - np.vecdot(explained, explained)
        return (len(design) - basis.shape[1]) / float(traces @ (1 / self._variances))

    def carried_residuals(self, conditions: Conditions) -> tuple[sparse.csr_array, Floats]:
        """Nothing is carried to a new subject, or to a visit that was fitted: its prediction stays its fitted value."""
        assert conditions.residual is not None
        new, is_known = self._model.new_occasions(conditions.residual)
        chosen = np.flatnonzero(is_known & (new.subjects >= 0))
        slopes, shares = carried_slopes(self._model, self.setup.correlation, new, chosen)
        slopes.data *= self._model.scales(new, conditions)[slopes.row] / self._scales[slopes.col]
        return slopes.tocsr(), shares

    def residual_cov(self, level: Hashable = None) -> pd.DataFrame:
        """That of one subject's rows, or that of the visits in one group or in each, for a weight of 1."""
        residual = self._model.layout.residual
        if self.recipe.variances:
            raise CrossedError("This model's residual covariance is known: it is the one that was given as variances=.")
        if residual is None:
            return self._diagonal_cov(level)
        occasions = self.setup.correlation.occasions
        groups = pd.Index([None]) if residual.by is None else residual.by.labels
        if level is None:
            tables = [self._cov_of_group(group) for group in range(len(groups))]
            return tables[0] if residual.by is None else pd.concat(tables, keys=groups, names=[residual.by.name])
        if level in groups:
            return self._cov_of_group(groups.get_loc(level))
        if level not in residual.ids.labels:
            choices = f"{residual.ids.name!r}, such as {examples(residual.ids.labels.tolist(), 3)}"
            if residual.by is not None:
                choices = f"{residual.by.name!r} ({examples(groups.tolist(), 8)}) or of {choices}"
            raise CrossedError(f"{level!r} is not a level of {choices}.")
        rows = occasions.order[occasions.subjects[occasions.order] == residual.ids.labels.get_loc(level)]
        return self._cov_of_rows(rows, self._scales[rows])

    def _cov_of_group(self, group: int) -> pd.DataFrame:
        assert self.design.residual is not None and self.recipe.residual is not None
        occasions = self.setup.correlation.occasions
        scales = self._model.scales(occasions, replace(conditions_of(self.design), weights=1.0))
        own = np.flatnonzero(occasions.groups == group)
        _, first, visits = np.unique(self.design.residual.visits[own], return_index=True, return_inverse=True)
        if not np.allclose(scales[own], scales[own[first]][visits], rtol=1e-10, atol=0):
            ids = self.recipe.residual.ids
            raise CrossedError(
                f"With this dispersion formula, the residual covariance differs among the levels of {ids.name!r}. "
                f"Name one, as in residual_cov({ids.labels.tolist()[0]!r})."
            )
        return self._cov_of_rows(own[first], scales[own[first]])

    def _cov_of_rows(self, rows: Indices, scales: Floats) -> pd.DataFrame:
        assert self.design.residual is not None and self.recipe.residual is not None
        require_memory(4.0 * len(rows) ** 2, f"That is for a table of {len(rows):,} times.")
        occasions = self.setup.correlation.occasions
        matrix = self.setup.correlation.between(self._model.values, occasions.take(rows[:, None]), occasions.take(rows))
        residual = self.recipe.residual
        labels = residual.visits[self.design.residual.visits[rows]].rename(variable_name(residual.term.time))
        return pd.DataFrame(matrix * np.outer(scales, scales), labels, labels)

    def _diagonal_cov(self, level: Hashable) -> pd.DataFrame:
        """A diagonal matrix: over the rows of a level of a grouping factor, or over the dispersion formula's cells."""
        design = self.design
        if level is not None:
            for grouping in self.recipe.groupings.values():
                if level in grouping.labels:
                    rows = design.codes_of(grouping) == grouping.labels.get_loc(level)
                    labels = design.index[rows]
                    return pd.DataFrame(np.diag(self._variances[rows]), labels, labels)
            raise CrossedError(f"{level!r} is not a level of any of the model's grouping factors.")
        variances = self._model.variances(self.setup.correlation.occasions, replace(conditions_of(design), weights=1.0))
        values = {name: design.values[name] for name in self.recipe.submodels[DISPERSION].fixed.coding.variables}
        found = {name: value for name, value in values.items() if isinstance(value, Labels)}
        if design.submodels[DISPERSION].offset is not None or len(found) < len(values):
            raise CrossedError(
                "With this dispersion formula, each row has its own residual variance. "
                "See coef_table(part='dispersion'), or name a level of a grouping factor."
            )
        categories = {name: pd.Categorical.from_codes(value.codes, value.levels) for name, value in found.items()}
        factors = [pd.Series(column, name=variable_name(name)) for name, column in categories.items()]
        cells = pd.Series(variances).groupby(factors or np.full(len(design), "Residual"), observed=True).first()
        return pd.DataFrame(np.diag(cells), cells.index, cells.index)

    # ---- Other fits

    def refit(self, design: Design, reml: bool | None = None) -> "ResidualFit":
        """It starts afresh: the moments of new residuals are as near the optimum as this fit, and never on a bound."""
        reml = self.estimates.reml if reml is None else reml
        return fit_residual(design, Options(reml=reml, prior=self.estimates.prior))

    def values_in(self, refit: Fitted) -> list[float]:
        assert isinstance(refit, ResidualFit)
        return [parameter.estimate for parameter in refit._parameters()]

    def profile(self, parameters: Sequence[Parameter], highest_start: float) -> Profiles:
        at = self.likelihood
        units = np.ones(len(parameters))
        profile: Profile
        if parameters[0].part == "mean":
            rows = self.estimates.transform[[parameter.place[0] for parameter in parameters]]
            profile = ResidualFixedProfile(at, rows, highest_start)
        else:
            held = [held_for(self.setup, parameter) for parameter in parameters]
            units = np.array([unit_of(self.setup, parameter) for parameter in parameters])
            objective = ResidualDeviance(at.problem, at.reml)
            profile = ConstrainedProfile(objective, at.state[None], at.deviance, held, highest_start)

        def point(members: Indices, targets: Floats, thorough: bool) -> tuple[Floats, Floats]:
            rises, slopes = profile.point(members, targets / units[members], thorough)
            return rises, slopes / units[members]

        return Profiles(point)

    def state(self) -> dict[str, Any]:
        estimates = self.estimates
        model = self._model
        return {
            "reml": estimates.reml,
            "scale": self.setup.unit,
            "least_log_sd": self.setup.problem.least_log_sd,
            "roots": estimates.roots,
            "matrices": model.values.matrices,
            "serial": model.values.unbounded,
            "log_sds": model.log_sds,
            "dispersion": model.coefficients,
            "converged": estimates.converged,
            "gain": estimates.gain,
            "steps": estimates.steps,
        }


def restore_residual(design: Design, state: Mapping[str, Any]) -> ResidualFit:
    setup = set_up(design).with_unit(state["scale"] / design.mean_weight)
    setup = replace(setup, problem=replace(setup.problem, least_log_sd=state["least_log_sd"]))
    values = Values(state["matrices"], state["serial"])
    model = ResidualModel(design.recipe, setup.layout, values, state["log_sds"], setup.scales.kept, state["dispersion"])
    with setup.threads():
        setup = setup.merged()
        at = likelihood_at(setup.problem, state["reml"], setup.state(state["roots"], model))
    return ResidualFit(setup, at, Certificate(state["converged"], state["gain"], state["steps"]))


KIND = ModelKind(fit_residual, restore_residual, assumed_residuals)
