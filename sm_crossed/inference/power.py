"""The power of a fixed term's test, by simulation, for a chosen effect and chosen numbers of levels."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.linalg import solve_triangular

from ..fit.fitted import Fit, check_kenward_roger, relative_covariance
from ..formula import term_name
from ..objectives.gaussian import information
from ..objectives.gaussian.likelihood import Likelihood
from ..support.arrays import Floats, Indices
from ..support.errors import CrossedError
from .contrasts import Contrasts, check_alpha
from .refitting import in_parallel, report_failures
from .resizing import resized
from .simulation import Population, Seeds, member_of
from .term_tests import columns_by_term


def power(
    fit: Fit,
    term: str,
    seeds: Seeds,
    effect: Any,
    levels: Mapping[str, int],
    alpha: float,
    ddf: str,
    n_jobs: int | None,
) -> pd.Series:
    check_alpha(alpha)
    if ddf == "kenward-roger":
        check_kenward_roger(fit.recipe, fit.estimates.reml)
    columns, fixed_effects = _columns(fit, term), fit.fixed_effects.copy()
    if effect is not None:
        fixed_effects[columns] = _effects(effect, [fit.recipe.names[column] for column in columns])
    if not isinstance(levels, Mapping):
        raise CrossedError("levels must be a dict of factors and their numbers of levels, such as {'subject': 60}.")
    problem, weight = resized(fit, levels) if levels else (fit.problem, fit.design.mean_weight)
    scale = fit.estimates.scale / weight
    covariance = relative_covariance(problem, [root / scale**0.5 for root in fit.estimates.roots])
    population = Population(problem, solve_triangular(problem.fixed_transform, fixed_effects), covariance, scale)
    work = partial(_p_values, population, fit.estimates.reml, np.eye(len(fixed_effects))[columns], ddf)
    p = in_parallel(work, seeds, problem, n_jobs, "Power")
    failed = int(np.isnan(p).sum())
    report_failures(failed, len(p))
    test = stats.binomtest(int((p < alpha).sum()), max(len(p) - failed, 1))
    lower, upper = test.proportion_ci()
    return pd.Series(
        {"power": test.statistic, "lower": lower, "upper": upper, "n": len(p) - failed, "failed": failed}, name=term
    )


def _effects(effect: Any, names: list[str]) -> Floats:
    labelled = isinstance(effect, Mapping) or (isinstance(effect, pd.Series) and effect.index.dtype.kind == "O")
    values = np.ravel([effect.get(name, np.nan) for name in names] if labelled else effect)
    if len(values) != len(names) or values.dtype.kind not in "fiu" or not np.isfinite(values).all():
        raise CrossedError(f"effect needs one number for each of {names}, in that order or by name.")
    return values


def _columns(fit: Fit, term: str) -> Indices:
    choices = {term_name(found): columns for found, columns in columns_by_term(fit).items()}
    choices |= {name: np.array([column]) for column, name in enumerate(fit.recipe.names)}
    if term not in choices:
        raise CrossedError(f"{term!r} is not a fixed term or coefficient. Choose from {list(choices)}.")
    return choices[term]


def _p_values(population: Population, reml: bool, rows: Floats, ddf: str, seeds: Seeds) -> Floats:
    optima = population.refit(population.draw(seeds), reml)
    tests = (
        _contrasts(member_of(optima.likelihood, member), ddf).f_test(rows)
        for member in np.flatnonzero(optima.converged).tolist()
    )
    p = np.full(len(seeds), np.nan)
    p[optima.converged] = [test.p for test in tests]
    return p


def _contrasts(at: Likelihood, ddf: str) -> Contrasts:
    covariance = at.scale[0] * at.fixed_covariance[0]
    if ddf == "kenward-roger":
        sensitivity = information.adjusted_sensitivity(at, information.expected_uncertainty(at))
    elif ddf == "satterthwaite":
        sensitivity = information.sensitivity(at, information.observed_uncertainty(at))
    else:
        sensitivity = information.Sensitivity(np.empty(0), covariance)
    return Contrasts(ddf, at.fixed_effects[0], at.problem.fixed_transform, covariance, sensitivity)
