"""How far the fixed effects move when each level of a factor is left out and the model is refitted."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from ..design.recipe import Grouping
from ..fit.fitted import Fit, relative_covariance
from ..objectives.gaussian.optimum import find_optima
from ..support.arrays import Floats, Indices
from ..support.errors import IdentifiabilityWarning, warn
from .refitting import Sample, in_parallel, sample_of


def influence(fit: Fit, grouping: Grouping, n_jobs: int | None) -> pd.DataFrame:
    codes = fit.design.codes_of(grouping)
    estimates, levels, width = fit.estimates, len(grouping), len(fit.fixed_effects)
    # On the orthonormal X, a change keeps its digits however the data's columns are scaled.
    sample = replace(sample_of(fit), fixed=fit.design.basis.columns / fit.design.roots_or_one[:, None])
    start = [root / fit.likelihood.scale[0] ** 0.5 for root in estimates.roots]
    work = partial(_without_each, sample, fit.design.net_response, codes, start, estimates.reml, estimates.transform)
    refits = in_parallel(work, range(levels), fit.problem, n_jobs, "Influence")
    changes, errors = refits[:, :width] - estimates.coefficients, refits[:, width:]
    # lme4's form of Cook's distance has the factor (m − p)/m, which is no use with p levels or fewer.
    factor = (levels - width) / levels if levels > width else 1.0
    distances = factor * np.vecdot(changes @ np.linalg.inv(estimates.covariance), changes) / width
    if lost := np.isnan(distances).sum():
        warn(
            f"Without {lost:,} of the levels the model cannot be fitted, so their rows are NaN.", IdentifiabilityWarning
        )
    values = np.column_stack([distances, changes @ estimates.transform.T / errors])
    return pd.DataFrame(
        values, grouping.labels.rename(grouping.name), ["cooks_d", *(f"dfb_{n}" for n in fit.recipe.names)]
    )


def _without_each(
    sample: Sample, response: Floats, codes: Indices, start: list[Floats], reml: bool, transform: Floats, levels: range
) -> Floats:
    """For each level: the coefficients of the sample's columns, then the standard errors of `transform` times them."""
    results = np.full((len(levels), 2 * len(transform)), np.nan)
    for result, level in zip(results, levels, strict=True):
        rows = np.flatnonzero(codes != level)
        if problem := sample.take(rows).problem():
            optima = find_optima(
                problem, problem.responses(response[None, rows]), reml, relative_covariance(problem, start)
            )
            at, both = optima.likelihood, transform @ problem.fixed_transform
            if optima.converged[0]:
                errors = np.sqrt(at.scale[0] * np.vecdot(both @ at.fixed_covariance[0], both))
                result[:] = np.append(problem.fixed_transform @ at.fixed_effects[0], errors)
    return results
