"""A fitted model of any kind, as the functions that test, measure and report it see it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import block_diag

from ..design import MEAN, Design, Recipe
from ..families.links import Link
from ..fit.uncertainty import Sensitivity
from ..support import ConvergenceWarning, CrossedError, DataError, Floats, Indices, Note, record, warn
from .effects import Posterior, by_predictor
from .estimates import Estimates, Parameter
from .population import Population
from .response import Conditions, ResponseModel
from .smoothing import Smoothing, StandardEffects
from .uncertainty import Flat, Uncertainty, VarianceErrors, WorkingRows

# Of a row's variance, the fit leaves no more than rounding where it has a coefficient of its own.
NO_SHARE = 1e-10
SINGULAR_TOLERANCE = 1e-4


class Criterion(NamedTuple):
    """What a likelihood-ratio test needs of a model. `error` is the deviance's sampling error."""

    parameters: int
    deviance: float
    error: float = 0.0


class Robust(NamedTuple):
    """Cluster-robust errors. With no `cluster`, the clusters are the levels of the factor that holds all others."""

    cluster: str | None
    sensitivity: Sensitivity


@record
class Profiles:
    """The profiles of a batch of parameters.

    `point(members, targets, thorough)` holds each of some members at its target (an SD, a correlation or a
    coefficient, in the data's units), and gives the rise in the deviance and its slope in the target. With `thorough`
    it tries several starts, which a profile that `may_have_branches` needs at every end.
    """

    point: Callable[[Indices, Floats, bool], tuple[Floats, Floats]]
    may_have_branches: bool = False


@record
class Refits:
    """Fits of one design to a batch of responses. `fit` gives a member as a whole model.

    `deviances` (batch,) is NaN where a refit failed. `values` (batch × parameters) follows `Fitted.parameters`.
    """

    deviances: Floats
    values: Floats
    fit: Callable[[int], "Fitted"]


class Fitted(ABC):
    """Never changes. Each kind of model gives the abstract members, and may speed up or replace the others."""

    recipe: Recipe
    estimates: Estimates

    # ---- What each kind of model gives

    @property
    @abstractmethod
    def title(self) -> str:
        """Such as "Linear mixed model fit by REML"."""

    @property
    @abstractmethod
    def design(self) -> Design: ...

    @property
    @abstractmethod
    def parameters(self) -> Sequence[Parameter]:
        """Every parameter that the likelihood counts: the random terms', the residuals' or family's, then β."""

    @property
    @abstractmethod
    def response_model(self) -> ResponseModel: ...

    @property
    @abstractmethod
    def posterior(self) -> Posterior:
        """Not asked of a model without random terms."""

    @property
    @abstractmethod
    def scaled_residuals(self) -> Floats:
        """Residuals (rows,) that are about standard normal and independent if the model holds."""

    @property
    @abstractmethod
    def residual_variance(self) -> float:
        """The mean variance of a row about its linear predictor, on that scale, for R² and the ICC."""

    @property
    @abstractmethod
    def variance_errors(self) -> VarianceErrors:
        """The random terms' part of the joint covariance. It is asked for apart, since it can cost more than a fit."""

    @abstractmethod
    def refit(self, design: Design, reml: bool | None = None) -> "Fitted":
        """The same kind of fit, with the same options, to another design. It starts from this one where it can.

        It gives no warnings, and raises a `DataError` where a first fit would.
        """

    @abstractmethod
    def threads(self) -> AbstractContextManager[None]:
        """The setting in which its likelihood is evaluated."""

    @abstractmethod
    def profile(self, parameters: Sequence[Parameter], highest_start: float) -> Profiles:
        """For parameters of one kind and part. A point that rises over `highest_start` starts no later search."""

    # ---- What a kind of model may replace

    has_rows = True
    robust: Robust | None = None
    # That of `residual_variance` in the mean of the linear predictor.
    residual_slope = property(lambda self: 0.0)
    # The value of that argument which gives this fit's integration, if its likelihood is approximated.
    nagq: int | str | None = None
    # The terms' hypotheses of type 3, which only a fit without rows has to keep.
    type_three: Sequence[Floats] = ()
    # And the same of the table of its smooths.
    smooth_table: pd.DataFrame | None = None

    @property
    def details(self) -> dict[str, str]:
        """Lines for the head of the summary, such as {"Family": "binomial, logit link"}."""
        return {}

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """More tables of text for the summary, by caption, such as a residual structure's parameters."""
        return {}

    @property
    def trials(self) -> Floats | None:
        """Each row's number of trials (rows,), if the response has them."""
        return None

    @property
    def residual_row(self) -> float | None:
        """The variance in the row "Residual" of a table of variances, if all residuals have one."""
        return None

    @property
    def notes(self) -> Sequence[Note]:
        """What is particular to this fit, other than singularity and convergence."""
        return ()

    @property
    def batch_size(self) -> int:
        """How many refits or profiles are worth running side by side."""
        return 1

    @property
    def joint_covariance(self) -> Floats:
        """Of `Estimates.coefficients`, then of `other_coefficients`."""
        return self.estimates.covariance

    @property
    def flat(self) -> Flat | None:
        """The directions, among the coefficients of `joint_covariance`, in which the data put no bound on them."""
        return None

    @property
    def pearson_residuals(self) -> Floats:
        """Each row's residual over its SD."""
        return self.scaled_residuals

    @property
    def deviance_residuals(self) -> Floats:
        return self.pearson_residuals

    @property
    def row_precisions(self) -> Floats:
        """The weight (rows,) of each row in the equations for β and the modes, if rows are independent given those."""
        raise CrossedError("With correlated residuals, single rows have no leverage. Use influence() of a factor.")

    def sensitivity(self, ddf: str) -> Sensitivity:
        """What tests of β need under one of the kind's small-sample methods for the df."""
        raise NotImplementedError

    @property
    def residual_log_determinant(self) -> float:
        """That of the covariance of normal residuals."""
        return -float(np.log(self.row_precisions).sum())

    @property
    def conditional_deviance(self) -> float:
        """Minus twice the log likelihood with all effects at their modes, and at its best σ² unless that is known."""
        squares = self.scaled_residuals**2
        scale = 1.0 if self.recipe.variances else squares.mean()
        return self.residual_log_determinant + float((np.log(2 * np.pi * scale) + squares / scale).sum())

    def state(self) -> dict[str, Any]:
        """Plain values in the data's units, from which its kind's `restore` gives this fit again."""
        raise without_rows()

    def whiten(self, vectors: Floats) -> Floats:
        """Vectors (rows × columns) times the inverse of a root of the residuals' covariance."""
        return vectors * np.sqrt(self.row_precisions)[:, None]

    def working_rows(self) -> WorkingRows:
        design = self.design
        root = np.linalg.cholesky(self.estimates.covariance)
        fixed = design.basis.columns / design.roots_or_one[:, None]
        net = fixed  # What the random effects leave of X. R⁻¹ times it is V⁻¹X.
        if self.recipe.random_terms:
            net = fixed - self.posterior.pattern.random @ self.posterior.fixed_response
        right = np.column_stack([self.whiten(net @ root), self.scaled_residuals])
        return WorkingRows(root, self.whiten(fixed @ root), right)

    def refit_responses(self, responses: Floats) -> Refits:
        """For responses (batch × rows) in the form of `design.response`."""
        deviances = np.full(len(responses), np.nan)
        values = np.full((len(responses), len(self.parameters)), np.nan)
        fits = {}
        for member, response in enumerate(responses):
            if fit := self.try_refit(partial(self.design.with_response, response)):
                fits[member] = fit
                deviances[member] = fit.estimates.deviance
                values[member] = self.values_in(fit)
        return Refits(deviances, values, fits.__getitem__)

    def without_random(self) -> Criterion:
        """That of the same model with no random terms, and no prior."""
        fit = self._forgetting_prior().refit(self.design.with_random_terms([]))
        return Criterion(fit.parameter_count, fit.estimates.deviance)

    def values_in(self, refit: "Fitted") -> Sequence[float]:
        """A refit's estimates of this fit's `parameters`."""
        return [parameter.estimate for parameter in refit.parameters]

    def as_first_asked(self) -> "Fitted":
        """A refit keeps the choices that its original made for itself. This is the fit that makes its own."""
        return self

    def comparable_with(self, others: Sequence["Fitted"]) -> "Fitted":
        """This model by the criterion on which it and the `others` can all be compared."""
        return self.by_ml

    def residual_cov(self, level: Hashable = None) -> pd.DataFrame:
        """The labelled covariance of one subject's residuals."""
        if self.residual_row is None or level is not None:
            raise CrossedError("This model has no residual structure. Fit one with smc.mixedlm(..., residual=).")
        return pd.DataFrame(self.residual_row, ["Residual"], ["Residual"])

    def carried_residuals(self, conditions: Conditions) -> tuple[sparse.csr_array, Floats]:
        """Where residuals are correlated: the weights (new rows × fitted rows) that predict the residuals of new
        rows from the fitted ones, and the share (new rows,) of each one's variance that is left."""
        raise without_rows()

    # ---- The same for all

    @property
    def link(self) -> Link:
        return self.response_model.link

    @cached_property
    def fixed_effects(self) -> Floats:
        return self.estimates.transform @ self.estimates.coefficients

    @cached_property
    def covariances(self) -> list[Floats]:
        """Each random term's, in the data's units."""
        return [root @ root.T for root in self.estimates.roots]

    @cached_property
    def other_coefficients(self) -> list[Parameter]:
        """Those of the dispersion, the zero part and the thresholds."""
        return [p for p in self.parameters if p.kind == "coefficient" and p.part != "mean"]

    @property
    def other_names(self) -> list[str]:
        """Their names alone, which a kind may know without their errors."""
        return [parameter.name for parameter in self.other_coefficients]

    @property
    def parameter_count(self) -> int:
        """The smooths' variances count, although `parameters` leaves them out."""
        smooths = self.recipe.mean_smooths.values()
        return len(self.parameters) + sum(term.covariance_structure.parameter_count for term in smooths)

    @cached_property
    def criteria(self) -> tuple[float, float]:
        """AIC and BIC. With smooths they are mgcv's: conditional on all the effects, which count by their edf."""
        if not self.recipe.smooths:
            return information_criteria(self.estimates.deviance, self.parameter_count, self.estimates.sample_size)
        variances = sum(term.covariance_structure.parameter_count for term in self.recipe.random_terms)
        changes = [self.estimates.scale * change for change in self.variance_errors.covariances]
        count = self.parameter_count - variances + sum(self.edf) + self.standard_effects.edf_of_variances(changes)
        return information_criteria(self.conditional_deviance, count, self.estimates.sample_size)

    @cached_property
    def standard_effects(self) -> StandardEffects:
        return StandardEffects(self.posterior, self.estimates.roots, self.uncertainty().unadjusted)

    @cached_property
    def edf(self) -> list[float]:
        """The effective df of each random term's effects."""
        return [self.standard_effects.edf(position) for position in range(len(self.recipe.random_terms))]

    @cached_property
    def smoothing(self) -> Smoothing:
        rows = self.posterior.effect_rows(*self.recipe.mean_smooths)
        return Smoothing.of(self.posterior, rows, len(self.uncertainty().coefficients))

    def mean_uncertainty(self, ddf: str = "asymptotic") -> Uncertainty:
        """As `uncertainty`, with the effects of the smooths of the population's mean after the coefficients."""
        return self.smoothing.joined(self.uncertainty(ddf)) if self.recipe.mean_smooths else self.uncertainty(ddf)

    def is_singular(self, tolerance: float = SINGULAR_TOLERANCE) -> bool:
        return any(self.estimates.eigenvalues[position].min() < tolerance**2 for position in self.recipe.noise_terms)

    def is_unbounded(self, parameter: Parameter) -> bool:
        """Whether the likelihood rises without end along a coefficient."""
        if self.flat is None:
            return False
        uncertainty = self.uncertainty()
        return bool(uncertainty.is_unbounded(uncertainty.transform[parameter.place[0]]))

    @cached_property
    def modes(self) -> list[Floats]:
        """Each term's conditional modes (levels × columns), in the data's units."""
        terms = self.posterior.pattern.terms if self.recipe.random_terms else ()
        return [self.posterior.modes[term.used_places] @ term.effect_transform.T for term in terms]

    @cached_property
    def loadings(self) -> dict[str, sparse.csr_array]:
        """The Z of each predictor that the posterior's effects enter."""
        return by_predictor(self.posterior.pattern, self.recipe)

    @cached_property
    def fixed_part(self) -> Floats:
        """Xβ with any offset (rows,)."""
        return self.design.fixed @ self.fixed_effects + self.design.offset_or_zero

    @cached_property
    def linear_predictor(self) -> Floats:
        """The fixed part plus the modes' part (rows,)."""
        if not self.recipe.random_terms:
            return self.fixed_part
        return self.fixed_part + self.loadings[MEAN] @ self.posterior.modes

    @cached_property
    def fitted_values(self) -> Floats:
        """The mean of each row, given the modes."""
        return self.linear_predictor

    @property
    def response_residuals(self) -> Floats:
        """The response less its fitted mean (rows,). A censored row has none."""
        ends = self.design.ends
        residuals = self.design.response - self.fitted_values
        return residuals if ends is None else np.where(ends[:, 0] < ends[:, 1], np.nan, residuals)

    @cached_property
    def residual_quantiles(self) -> Floats:
        counts = self.design.counts
        method = "linear" if counts is None else "inverted_cdf"
        return np.quantile(self.scaled_residuals, [0, 0.25, 0.5, 0.75, 1], method=method, weights=counts)  # type: ignore[call-overload]

    @cached_property
    def leverages(self) -> Floats:
        """How far each row's linear predictor follows its own response (rows,), with the variances held."""
        return self.row_precisions * self._linear_variances()

    def _linear_variances(self, mixing: sparse.csr_array | None = None) -> Floats:
        """What the fit leaves open of the rows' linear predictors, or of the combinations that `mixing` has."""
        variances = self.variances_from_coefficients(mixing)
        if not self.recipe.random_terms:
            return variances
        effects = self.loadings[MEAN]
        return self.posterior.covariances(effects if mixing is None else mixing @ effects) + variances

    def variances_from_coefficients(self, mixing: sparse.csr_array | None = None) -> Floats:
        """The part of `_linear_variances` that the coefficients' errors cause."""
        uncertainty = self.uncertainty()
        fixed = uncertainty.gradients(self.about_origin(self.design.fixed))  # rows × k
        if self.recipe.random_terms:
            fixed = fixed - self.posterior.response(self.loadings[MEAN], fixed.shape[1])
        fixed = fixed if mixing is None else mixing @ fixed
        return np.vecdot(fixed @ uncertainty.unadjusted, fixed)

    @property
    def residual_precision(self) -> sparse.csr_array:
        """The inverse of the residuals' covariance (rows × rows)."""
        return sparse.diags_array(self.row_precisions, format="csr")

    def quantile_residuals(self, generator: np.random.Generator) -> Floats:
        """Each row against its prediction from the other rows, as a normal score. NaN where they predict nothing."""
        precision = self.residual_precision
        own = precision.diagonal()
        mixing = sparse.diags_array(own**-0.5) @ precision
        left = 1 - self._linear_variances(mixing)
        return mixing @ self.response_residuals / np.sqrt(np.where(left > NO_SHARE, left, np.nan))

    @property
    def diagnostic_rows(self) -> tuple[Floats, Floats]:
        """A linear predictor and a residual for each row, which show no trend if the model holds."""
        return self.linear_predictor, self.scaled_residuals

    def about_origin(self, rows: Floats) -> Floats:
        """Rows over β, continued over the other coefficients. An ordinal scale's origin is its mean threshold."""
        origin = np.zeros(len(self.other_names))
        if self.recipe.has_thresholds:
            count = sum(parameter.part == "thresholds" for parameter in self.other_coefficients)
            nominal = self.design.submodels.get("nominal")
            typical = np.empty(0) if nominal is None else np.average(nominal.columns, 0, self.design.counts)
            shares = np.append(1, typical).repeat(count) / count
            origin[: len(shares)] = -shares
        return np.hstack([rows, np.tile(origin, (len(rows), 1))])

    @property
    def hat_values(self) -> Floats:
        """The leverages (rows,) under the weights that go with Pearson residuals. They lie between 0 and 1."""
        return self.leverages

    def uncertainty(self, ddf: str = "asymptotic") -> Uncertainty:
        """That of all the coefficients, with robust errors if the fit has those, and with this method for the df."""
        estimates = self.estimates
        if self.robust and ddf == "kenward-roger":
            raise CrossedError("Kenward-Roger's method corrects the model's own errors. With CR2, use 'satterthwaite'.")
        if self.robust:
            sensitivity = self.robust.sensitivity
        elif ddf == "asymptotic":
            sensitivity = Sensitivity(np.empty((0, *estimates.covariance.shape)), estimates.covariance)
        else:
            sensitivity = self.sensitivity(ddf)
        coefficients, transform = estimates.coefficients, estimates.transform
        covariance, unadjusted = sensitivity.covariance, estimates.covariance
        if others := [parameter.estimate for parameter in self.other_coefficients]:
            width = len(sensitivity.covariance)
            coefficients = np.append(coefficients, others)
            transform = block_diag(transform, np.eye(len(others)))
            unadjusted = self.joint_covariance
            covariance = unadjusted.copy()
            covariance[:width, :width] = sensitivity.covariance
        return Uncertainty(
            ddf, coefficients, transform, covariance, unadjusted, sensitivity, self.flat, estimates.converged
        )

    def method_for_errors(self, ddf: str) -> str:
        """`ddf` if it changes the errors as well as the df, and otherwise the method that costs nothing."""
        return ddf if ddf == "kenward-roger" or self.recipe.family else "asymptotic"

    @property
    def _mean_effects(self) -> dict[int, Floats]:
        terms = enumerate(self.recipe.random_terms)
        return {position: self.modes[position] for position, term in terms if term.in_population_mean}

    @property
    def population_mean(self) -> Floats:
        """The linear predictor (rows,) without the grouping factors' noise."""
        return self.design.population_mean(self.fixed_effects, self._mean_effects)

    @property
    def population(self) -> Population:
        """The fitted model, as a source of new responses."""
        pattern = self.posterior.pattern if self.recipe.random_terms else None
        return Population(
            self.design, pattern, self.fixed_effects, self.estimates.roots, self.response_model, self._mean_effects
        )

    @property
    def by_ml(self) -> "Fitted":
        """By the likelihood itself, with no prior."""
        return self._refit_by_ml if self.estimates.reml or self.estimates.prior else self

    @property
    def without_prior(self) -> "Fitted":
        return self._forgetting_prior().refit(self.design) if self.estimates.prior else self

    def _forgetting_prior(self) -> "Fitted":
        """This fit, as the start of refits that have none."""
        twin = copy(self)
        twin.estimates = replace(self.estimates, prior=None)
        return twin

    @cached_property
    def _refit_by_ml(self) -> "Fitted":
        try:
            return self._forgetting_prior().refit(self.design, reml=False)
        except DataError:
            raise DataError(
                "This needs a refit by ML, and that likelihood has no maximum: together, the fixed and random effects "
                "can fit every row. Use the F tests, ranova() or the bootstrap, which keep to REML."
            ) from None

    def has_terms_of(self, design: Design) -> bool:
        """Whether a design's random terms are like this fit's, so that its covariances can be a start."""

        def shapes(recipe: Recipe) -> list[tuple[object, ...]]:
            return [(part.grouping.name, part.names, part.structure, part.homogeneous) for part in recipe.random_terms]

        return shapes(design.recipe) == shapes(self.recipe)

    def try_refit(self, make_design: Callable[[], Design]) -> "Fitted | None":
        """One of many refits: None if its data cannot support the model, or if it does not converge."""
        try:
            fit = self.refit(make_design())
        except DataError:
            return None
        return fit if fit.estimates.converged else None


def relied_on(fit: Fitted) -> Fitted:
    if not fit.estimates.converged:
        warn("A fit that this result rests on did not converge, so the result may be wrong.", ConvergenceWarning)
    return fit


def information_criteria(deviance: Any, parameters: Any, rows: int) -> tuple[Any, Any]:
    """AIC and BIC, of one model or of an array of them."""
    return deviance + 2 * parameters, deviance + np.log(rows) * parameters


def without_rows() -> CrossedError:
    return CrossedError("This needs the fit's rows, which remove_data() removed. Keep a copy saved with its data.")
