"""How far the fixed effects move without each level of a factor, and how much each row pulls on its own fit."""

from functools import partial

import numpy as np
import pandas as pd

from ...fit.fitted import Fitted, relied_on
from ...support.errors import CrossedError, IdentifiabilityWarning, warn
from ...support.types import Floats, Indices
from .bootstrap import in_parallel


def level_influence(fit: Fitted, codes: Indices, labels: pd.Index, n_jobs: int | None) -> pd.DataFrame:
    """From a refit without each level. `codes` (rows,) are places among the `labels`."""
    relied_on(fit)
    present, codes = np.unique(codes, return_inverse=True)  # Related levels need not have rows.
    labels = labels[present]
    levels = len(labels)
    width = len(fit.fixed_effects)
    found = in_parallel(partial(_without_each, fit, codes), range(levels), fit.batch_size, n_jobs, "Influence")
    changes, errors = np.hsplit(np.array(found), 2)
    # lme4's form of Cook's distance has the factor (m − p)/m, which is no use with p levels or fewer.
    factor = (levels - width) / levels if levels > width else 1.0
    # Along a direction without a bound, a change only shows where the searches stopped.
    precision = np.linalg.pinv(fit.estimates.covariance, rtol=1e-12 if fit.flat else 0, hermitian=True)
    distances = factor * np.vecdot(changes @ precision, changes) / width
    if lost := np.isnan(distances).sum():
        warn(
            f"Without {lost:,} of the levels the model cannot be fitted, so their rows are NaN.", IdentifiabilityWarning
        )
    values = np.column_stack([distances, changes @ fit.estimates.transform.T / errors])
    return pd.DataFrame(values, labels, ["cooks_d", *(f"dfb_{name}" for name in fit.recipe.names)])


def _without_each(fit: Fitted, codes: Indices, levels: range) -> Floats:
    """For each level: the change in `Estimates.coefficients`, then the refit's standard errors in the data's units."""
    results = np.full((len(levels), 2 * len(fit.fixed_effects)), np.nan)
    for result, level in zip(results, levels, strict=True):
        if refit := fit.try_refit(partial(fit.design.take, np.flatnonzero(codes != level))):
            change = np.linalg.solve(fit.estimates.transform, refit.fixed_effects - fit.fixed_effects)
            errors = refit.uncertainty().errors(np.eye(len(change)))
            result[:] = np.append(change, errors)
    return results


def row_influence(fit: Fitted) -> pd.DataFrame:
    """With the variances held at their estimates, as in lme4."""
    leverage = fit.hat_values
    pearson = fit.pearson_residuals
    try:
        deviance = fit.deviance_residuals
    except CrossedError:  # Not every family has a deviance.
        deviance = pearson
    with np.errstate(divide="ignore", invalid="ignore"):
        odds = leverage / (1 - leverage)
        studentised = np.sign(pearson) * np.sqrt(deviance**2 + odds * pearson**2)
        distances = pearson**2 * odds / (1 - leverage) / len(fit.fixed_effects)
    return pd.DataFrame({"leverage": leverage, "student_resid": studentised, "cooks_d": distances}, fit.design.index)
