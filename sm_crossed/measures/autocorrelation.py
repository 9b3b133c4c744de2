"""The autocorrelation of the residuals within each level of a factor, as nlme's `ACF` defines it."""

import numpy as np
import pandas as pd

from ..design.expressions.transforms import time_numbers
from ..design.expressions.vectors import series
from ..fit.fitted import Fitted
from ..inference.means.grid import fitted_column
from ..support.errors import CrossedError
from ..support.types import Floats, Indices


def autocorrelations(fit: Fitted, group: str, time: str | None, lags: int) -> tuple[pd.DataFrame, str]:
    """A row for each lag that some `pairs` of rows have, and what the lags count."""
    if not isinstance(lags, int | np.integer) or lags < 1:
        raise CrossedError(f"lags must be a positive whole number, not {lags!r}.")
    factors = fit.recipe.factors
    ids = fit.design.codes_of(factors[group]) if group in factors else pd.factorize(_column(fit, group))[0]
    steps, unit = _steps(ids, _times(fit, time))
    residuals = {"Residuals": fit.scaled_residuals}
    if fit.recipe.residual:
        residuals = {"Before whitening": fit.pearson_residuals, "After whitening": fit.scaled_residuals}
    values = np.column_stack(list(residuals.values()))
    keys = pd.Index(ids * (steps.max() + 1 + lags) + steps)
    if keys.has_duplicates:
        raise CrossedError(f"Some {group} has two rows at one time. Name the column whose levels are series.")
    rows = {}
    for lag in range(1, min(lags, steps.max()) + 1):
        later = keys.get_indexer(keys + lag)
        if pairs := (later >= 0).sum():
            products = values[later >= 0] * values[later[later >= 0]]
            rows[lag] = [*(products.mean(axis=0) / (values**2).mean(axis=0)), pairs]
    if not rows:
        raise CrossedError(f"No {group} has two rows within {lags} steps of each other.")
    return pd.DataFrame.from_dict(rows, orient="index", columns=[*residuals, "pairs"]), unit


def _times(fit: Fitted, time: str | None) -> Floats | None:
    design = fit.design
    if time is None:
        return design.residual.times * fit.recipe.residual.step if design.residual and fit.recipe.residual else None
    column = _column(fit, time)
    try:
        return time_numbers({}, column)
    except ValueError:
        raise CrossedError(f"The time {time!r} must be numbers, dates, or a Categorical in its order.") from None


def _column(fit: Fitted, name: str) -> pd.Series:
    if name not in fit.design.rows.table or (column := series(fitted_column(fit.design, name))).hasnans:
        raise CrossedError(f"The data has no column {name!r} with a value in every fitted row.")
    return column


def _steps(ids: Indices, times: Floats | None) -> tuple[Indices, str]:
    """Each row's place in its series. Times on a common step keep their gaps, and others give only an order."""
    if times is not None:
        since_first = times - pd.Series(times).groupby(ids).transform("min").to_numpy()
        gaps = np.diff(since_first[np.lexsort((times, ids))])
        step = gaps[gaps > 0].min(initial=np.inf)
        steps = since_first / step
        if np.allclose(steps, np.rint(steps), rtol=0, atol=1e-4):
            return np.rint(steps).astype(int), f"steps of {step:.4g}"
    order = pd.Series(np.arange(len(ids)) if times is None else times)
    return order.groupby(ids).rank(method="dense").to_numpy(int), "rows"
