"""A fit of any kind without its rows: the values that its summary, tests and predictions need."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import field, fields
from typing import Any, NoReturn, cast

import pandas as pd

from ..design import Recipe
from ..fit.uncertainty import Sensitivity
from ..support import CrossedError, Floats, Note, record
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


def _refuse(*arguments: Any, **options: Any) -> NoReturn:
    raise without_rows()


class StoredFit(Fitted):
    has_rows = False
    # These hide the properties of `Fitted`, in favour of the stored values.
    title = details = tables = notes = residual_row = response_model = cast(Any, None)
    parameter_count = joint_covariance = flat = cast(Any, None)

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        vars(self).update(vars(stored))
        if stored.criteria is None:  # Without smooths, they follow from the estimates.
            del self.criteria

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
    values: dict[str, Any] = {
        "recipe": recipe,
        "response_model": response_model,
        "sensitivities": {method: fit.sensitivity(method) for method in _methods(fit, ddf)},
        "residual_covs": _residual_covs(fit),
        "type_three": list(fit.type_three),
        "smoothing": fit.smoothing if recipe.mean_smooths else None,
        "criteria": fit.criteria if recipe.smooths else None,
    }
    members = {one.name: getattr(fit, one.name) for one in fields(Stored) if one.name not in values}
    return Stored(**values | members)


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
