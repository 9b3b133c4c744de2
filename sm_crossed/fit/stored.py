"""A fit of any kind without its rows: the values that its summary, tests and predictions need."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import field
from typing import Any, NoReturn

import pandas as pd

from ..design.recipe import Recipe
from ..fit.uncertainty import Sensitivity
from ..support.errors import CrossedError, Note
from ..support.types import Floats, record
from .estimates import Estimates, Parameter
from .fitted import Fitted, Robust, without_rows
from .response import MOST_VISITS, ResponseModel
from .smoothing import Smoothing
from .uncertainty import Flat


@record
class Stored:
    """Each field is the member of `Fitted` that has its name.

    `sensitivities` are by method for the df, and `residual_covs` by the argument of `residual_cov`.
    `type_three` has the terms' hypotheses, which decide Satterthwaite's df for an F test.
    """

    recipe: Recipe
    estimates: Estimates
    title: str
    fixed_effects: Floats
    modes: list[Floats]
    residual_quantiles: Floats
    residual_row: float | None
    response_model: ResponseModel
    parameter_count: int
    notes: Sequence[Note]
    sensitivities: dict[str, Sensitivity]
    joint_covariance: Floats
    other_coefficients: list[Parameter] = field(default_factory=list)
    parameters: Sequence[Parameter] | None = None
    details: dict[str, str] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    residual_covs: dict[Hashable, pd.DataFrame] = field(default_factory=dict)
    robust: Robust | None = None
    nagq: int | str | None = None
    type_three: list[Floats] = field(default_factory=list)
    flat: Flat | None = None
    smoothing: Smoothing | None = None
    smooth_table: pd.DataFrame | None = None
    criteria: tuple[float, float] | None = None


def _stored(name: str) -> Any:
    return property(lambda fit: getattr(fit.stored, name))


def _refuse(*arguments: Any, **options: Any) -> NoReturn:
    raise without_rows()


class StoredFit(Fitted):
    has_rows = False

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self.recipe = stored.recipe
        self.estimates = stored.estimates
        self.robust = stored.robust
        self.nagq = stored.nagq
        self.type_three = stored.type_three
        self.smooth_table = stored.smooth_table
        if stored.criteria:
            self.criteria = stored.criteria

    title = _stored("title")
    details = _stored("details")
    tables = _stored("tables")
    notes = _stored("notes")
    fixed_effects = _stored("fixed_effects")
    modes = _stored("modes")
    residual_quantiles = _stored("residual_quantiles")
    residual_row = _stored("residual_row")
    response_model = _stored("response_model")
    parameter_count = _stored("parameter_count")
    joint_covariance = _stored("joint_covariance")
    other_coefficients = _stored("other_coefficients")
    flat = _stored("flat")
    smoothing = _stored("smoothing")

    design = posterior = scaled_residuals = residual_variance = variance_errors = property(_refuse)
    row_precisions = diagnostic_rows = property(_refuse)
    refit = without_random = profile = threads = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        """What only one kind of fit has, such as a generalised one's quantile residuals, needs rows too."""
        if name in ("prepared", "optimum", "family", "likelihood", "problem"):
            raise without_rows()
        raise AttributeError(name)

    @property
    def parameters(self) -> Sequence[Parameter]:
        return _refuse() if self.stored.parameters is None else self.stored.parameters

    def sensitivity(self, ddf: str) -> Sensitivity:
        return self.stored.sensitivities[ddf] if ddf in self.stored.sensitivities else _refuse()

    def residual_cov(self, level: Hashable = None) -> pd.DataFrame:
        if not (self.recipe.residual or (self.recipe.submodels and self.response_model.is_normal)):
            return super().residual_cov(level)
        return self.stored.residual_covs[level].copy() if level in self.stored.residual_covs else _refuse()


def stored_values(fit: Fitted, ddf: str, recipe: Recipe) -> Stored:
    """`ddf` is the method that the fit's tests use. The `recipe` is its own, less what only fitted rows need."""
    response_model, recipe = fit.response_model.without_rows(recipe)
    return Stored(
        recipe=recipe,
        estimates=fit.estimates,
        title=fit.title,
        fixed_effects=fit.fixed_effects,
        modes=fit.modes,
        residual_quantiles=fit.residual_quantiles,
        residual_row=fit.residual_row,
        response_model=response_model,
        parameter_count=fit.parameter_count,
        notes=fit.notes,
        sensitivities={method: fit.sensitivity(method) for method in _methods(fit, ddf)},
        joint_covariance=fit.joint_covariance,
        other_coefficients=fit.other_coefficients,
        parameters=fit.parameters,
        details=fit.details,
        tables=fit.tables,
        residual_covs=_residual_covs(fit),
        robust=fit.robust,
        nagq=fit.nagq,
        flat=fit.flat,
        smoothing=fit.smoothing if recipe.mean_smooths else None,
        criteria=fit.criteria if recipe.smooths else None,
    )


def _methods(fit: Fitted, ddf: str) -> list[str]:
    """The fit's own method for the df, Satterthwaite's if that is part of it, and any that it has computed."""
    if fit.robust:
        return []
    wanted = {ddf, "satterthwaite"} if ddf == "kenward-roger" else {ddf}
    methods = ("satterthwaite", "kenward-roger")
    return [method for method in methods if method in wanted or method.replace("-", "_") in vars(fit)]


def _residual_covs(fit: Fitted) -> dict[Hashable, pd.DataFrame]:
    """Those that are not of one subject's rows."""
    residual = fit.recipe.residual
    if residual and len(residual.visits) > MOST_VISITS:
        return {}
    tables = {}
    for level in [None, *(residual.by.labels if residual and residual.by else ())]:
        with suppress(CrossedError):
            tables[level] = fit.residual_cov(level)
    return tables
