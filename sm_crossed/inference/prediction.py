"""Predictions, with none, some or all of the random effects, and their uncertainty."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ..design.parts import times_term
from ..design.recipe import RandomPart, Recipe
from ..design.source import SUPPLIED
from ..design.tables.labels import examples
from ..design.tables.table import Table, plain, read_table
from ..design.tables.values import as_numbers
from ..fit.conditional import conditional_products
from ..fit.fitted import Fit
from ..formula import quote
from ..support.arrays import Floats, Indices
from ..support.display import Displayed
from ..support.errors import CrossedError, DataError, IdentifiabilityWarning, warn
from ..support.record import record
from .contrasts import check_alpha, contrasts_of, critical_t

Random = bool | str | Sequence[str]


@record
class Cases:
    """The rows to predict: new ones in `table`, the fitted ones, or a bare matrix."""

    fit: Fit
    fixed: Floats
    offset: Floats | float
    index: pd.Index | None
    table: Table | None = None
    are_fitted: bool = False

    def columns(self, position: int) -> Floats:
        if self.are_fitted:
            return self.fit.design.parts[position].values
        part, table = self._coded(position)
        return self.fit.recipe.columns(part.coding, table)[:, part.kept]  # type: ignore[arg-type]

    def codes(self, position: int, new_levels: str) -> Indices:
        if self.are_fitted:
            return self.fit.design.parts[position].codes
        part, table = self._coded(position)
        if quote(SUPPLIED["groups"]) in part.grouping.variables and SUPPLIED["groups"] not in table:
            raise DataError(
                f"groups was given as a vector. Put the new rows' groups in a column named {SUPPLIED['groups']!r}."
            )
        codes = self.fit.recipe.level_codes(part.grouping, table)
        if new_levels == "raise" and (codes == -2).any():
            names = self.fit.recipe.columns_read(part.grouping.variables)
            unseen = dict.fromkeys(
                ":".join(map(str, row)) for row in zip(*(table[c][codes == -2] for c in names), strict=True)
            )
            raise DataError(
                f"The fit has not seen {examples(list(unseen))} of {part.grouping.name!r}. "
                "Pass new_levels='zero' to predict new levels from the population."
            )
        return codes[:, None]

    def _coded(self, position: int) -> tuple[RandomPart, Table]:
        part = self.fit.recipe.parts[position]
        if self.table is None or part.coding is None:
            cause = "a bare matrix has no groups" if self.table is None else f"{part} is tied to the fitted rows"
            raise CrossedError(f"The random effects cannot be applied to these rows: {cause}.")
        return part, self.table


def cases_of(fit: Fit, data: Any, transform: bool, offset: Any) -> Cases:
    if data is None:
        design = fit.design
        if offset is not None:
            raise CrossedError("offset= is for new rows. Pass the data too.")
        return Cases(fit, design.fixed, design.offset_or_zero, design.index, are_fitted=True)
    if not transform:
        return _bare_cases(fit, data, offset)
    if isinstance(data, pd.Series):
        used = fit.recipe.columns_read(fit.recipe.variables)
        data = data.to_frame() if data.name in used else data.to_frame().T.infer_objects()
    if isinstance(data, dict) and not any(map(np.ndim, data.values())):
        data = pd.DataFrame([data])
    recipe, table = fit.recipe, read_table(data)
    if offset is None and recipe.offset and recipe.offset not in table:
        raise DataError(f"The fit has an offset, and the new rows have no column {recipe.offset!r}. Pass offset=.")
    given = _vector(table, recipe.offset if offset is None else offset, "offset", 0.0)
    return Cases(
        fit,
        estimable_rows(recipe, recipe.columns(recipe.fixed, table)),
        recipe.offsets(table) + given,
        table.index,
        table,
    )


def bare_rows(recipe: Recipe, data: Any) -> Floats:
    """A matrix of the fitted columns, or of all the columns before any were dropped."""
    try:
        rows = np.asarray(data, dtype=float)
    except (TypeError, ValueError):
        raise DataError(f"With no formula to apply, the new rows must be a matrix of {recipe.names}.") from None
    rows = rows.reshape(-1, 1) if len(recipe.names) == 1 and rows.ndim < 2 else rows
    if rows.shape[-1:] not in ((len(recipe.names),), (len(recipe.fixed.names),)):
        raise DataError(f"The matrix has shape {rows.shape}, and the fit has the columns {recipe.names}.")
    return rows if rows.shape[-1] == len(recipe.names) else estimable_rows(recipe, np.atleast_2d(rows))


def _bare_cases(fit: Fit, data: Any, offset: Any) -> Cases:
    if offset is None and fit.recipe.has_offset:
        raise CrossedError("The model has an offset, which a bare matrix does not give. Pass offset= too.")
    fixed = np.atleast_2d(bare_rows(fit.recipe, data))
    index = data.index if isinstance(data, pd.DataFrame | pd.Series) and len(data) == len(fixed) else None
    return Cases(fit, fixed, 0.0 if offset is None else np.asarray(offset, dtype=float), index)


def _vector(table: Table | None, given: Any, argument: str, default: float) -> Floats | float:
    """An argument that is a number, a column's name or a vector. A bare matrix has no `table`."""
    if not isinstance(given, str) and (table is None or np.ndim(given) == 0):
        return default if given is None else np.asarray(given, dtype=float)
    if table is None or (isinstance(given, str) and given not in table):
        raise DataError(f"The rows have no column {given!r} for {argument}.")
    values = table[given] if isinstance(given, str) else plain(table.aligned(given, argument))
    return as_numbers(argument, values, argument)[:, 0]


def _weights(cases: Cases, given: Any) -> Floats | float:
    """By default the fit's own, or the new rows' column of the same name."""
    if cases.are_fitted:
        design = cases.fit.design
        own = 1.0 if design.weights is None else design.weights
        return own if given is None else _vector(design.rows.fitted_table(), given, "weights", 1.0)
    if given is None and cases.table is not None and cases.fit.recipe.weights in cases.table:
        given = cases.fit.recipe.weights
    return _vector(cases.table, given, "weights", 1.0)


def estimable_rows(recipe: Recipe, rows: Floats) -> Floats:
    """Combinations of all the fixed columns as ones of the kept columns, or NaN where the data leave them open."""
    if not recipe.null_space.size:
        return rows
    estimable = recipe.estimable(rows)
    if not estimable.all():
        warn(
            f"{(~estimable).sum():,} of {len(rows):,} values are not estimable, and are NaN: they depend on "
            f"{examples(recipe.dropped)}, which the fit dropped.",
            IdentifiabilityWarning,
        )
    return np.where(estimable[:, None], rows[:, recipe.kept], np.nan)


def _included(cases: Cases, random: Random, new_levels: str) -> dict[int, tuple[Indices, Floats]]:
    """The codes and columns of each term whose effects are wanted."""
    if new_levels not in ("raise", "zero"):
        raise CrossedError(f"new_levels must be 'raise' or 'zero', not {new_levels!r}.")
    recipe = cases.fit.recipe
    if random is None or isinstance(random, bool | np.bool_):
        wanted = list(recipe.groupings.values()) if random else []
    else:
        wanted = [recipe.grouping(name) for name in ([random] if isinstance(random, str) else random)]
    positions = [position for position, part in enumerate(recipe.parts) if part.grouping in wanted]
    return {position: (cases.codes(position, new_levels), cases.columns(position)) for position in positions}


def _mean(cases: Cases, included: dict[int, tuple[Indices, Floats]]) -> Floats:
    mean = cases.fixed @ cases.fit.fixed_effects + cases.offset
    for position, (codes, columns) in included.items():
        modes = cases.fit.modes[position]
        padded = np.vstack([modes, np.zeros(modes.shape[1]), np.full(modes.shape[1], np.nan)])
        mean = mean + np.vecdot(padded[codes].reshape(columns.shape), columns)
    return mean


def predict(cases: Cases, random: Random, new_levels: str) -> Floats:
    return _mean(cases, _included(cases, random, new_levels))


@record
class Prediction(Displayed):
    """Predicted means with their standard errors. `se_obs` is for a new observation."""

    predicted_mean: Floats
    se_mean: Floats
    se_obs: Floats
    df: Floats
    row_labels: pd.Index | None

    @property
    def var_pred_mean(self) -> Floats:
        return self.se_mean**2

    def conf_int(self, obs: bool = False, alpha: float = 0.05) -> Floats:
        return self._intervals(alpha, self.se_obs if obs else self.se_mean)

    def _intervals(self, alpha: float, *errors: Floats) -> Floats:
        check_alpha(alpha)
        critical = critical_t(self.df, alpha)
        return np.column_stack([self.predicted_mean + sign * critical * se for se in errors for sign in (-1, 1)])

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        values = np.column_stack([self.predicted_mean, self.se_mean, self._intervals(alpha, self.se_mean, self.se_obs)])
        columns = ["mean", "mean_se", "mean_ci_lower", "mean_ci_upper", "obs_ci_lower", "obs_ci_upper"]
        return pd.DataFrame(values, self.row_labels, columns)

    def sections(self) -> list[str | pd.DataFrame]:
        return [self.summary_frame()]


def predict_with_errors(cases: Cases, random: Random, new_levels: str, ddf: str, weights: Any) -> Prediction:
    fit, included = cases.fit, _included(cases, random, new_levels)
    contrasts, mean = contrasts_of(fit, ddf), _mean(cases, included)
    fixed, variance = cases.fixed @ contrasts.transform, np.zeros(len(mean))
    degrees = contrasts.orthonormal_degrees(fixed)
    if included:
        effects = _effect_rows(fit, included, len(mean))
        # An error in β is partly made up by the effects, which are estimated from what β leaves.
        fixed = fixed - effects @ fit.likelihood.modes[0, :, :-1]
        variance = conditional_products(fit, effects)
    variance = np.where(np.isnan(mean), np.nan, variance + np.vecdot(fixed @ contrasts.sensitivity.covariance, fixed))
    with np.errstate(divide="ignore"):
        unexplained = fit.estimates.scale / _weights(cases, weights)
    for position, root in enumerate(fit.estimates.roots):
        codes, columns = included.get(position) or (np.full((1, 1), -2), _columns_for_variance(cases, position))
        spread = times_term(columns, root)
        unexplained = unexplained + (codes[:, 0] == -2) * np.vecdot(spread, spread)
    return Prediction(mean, np.sqrt(variance), np.sqrt(variance + unexplained), degrees, cases.index)


def _columns_for_variance(cases: Cases, position: int) -> Floats:
    """An intercept needs no data. A slope whose column the rows lack leaves the interval for an observation unknown."""
    part = cases.fit.recipe.parts[position]
    if part.names == ("Intercept",):
        return np.ones((1, 1))
    try:
        return cases.columns(position)
    except CrossedError as error:
        warn(
            f"The intervals for new observations are NaN, since they need the columns of {part}. {error}",
            IdentifiabilityWarning,
        )
        return np.full((1, len(part.names)), np.nan)


def _effect_rows(fit: Fit, included: dict[int, tuple[Indices, Floats]], count: int) -> sparse.csr_array:
    """Z for the predicted rows, in the engine's columns."""
    places, values = [], []
    for position, (codes, columns) in included.items():
        term = fit.problem.pattern.terms[position]
        places.append(term.places[np.maximum(codes, 0)].reshape(count, codes.shape[1] * term.places.shape[1]))
        whitened = times_term(columns, term.transform)
        values.append(np.nan_to_num(whitened) * (codes >= 0))
    indices = np.hstack(places)
    pointers = np.arange(count + 1) * indices.shape[1]
    return sparse.csr_array(
        (np.hstack(values).ravel(), indices.ravel(), pointers), (count, fit.problem.pattern.random.shape[1])
    )
