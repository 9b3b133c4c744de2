"""The power of a fixed term's test, by simulation, for a chosen effect and chosen numbers of levels."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.linalg import solve_triangular

from ..arrays import Floats, Indices
from ..engine import information
from ..engine.likelihood import Likelihood
from ..engine.plan import enclosing
from ..engine.problem import Problem
from ..errors import CrossedError
from ..fitted import Fit, check_kenward_roger, relative_covariance
from ..formula import term_name
from .contrasts import Contrasts, check_alpha
from .refitting import in_parallel, report_failures, sample_of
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


def resized(fit: Fit, levels: Mapping[str, int]) -> tuple[Problem, float]:
    """The problem, and its mean weight, when each new level repeats the rows of an old one."""
    sample = sample_of(fit)
    if any(term.codes.shape[1] > 1 for term in sample.effects):
        raise CrossedError("The levels cannot be changed in a model whose variance components have arbitrary columns.")
    for name, count in levels.items():
        if not isinstance(count, int | np.integer) or count < 2:
            raise CrossedError(f"The number of levels of {name!r} must be a whole number of at least 2, not {count!r}.")
        copied = sample.effects[[part.grouping for part in fit.recipe.parts].index(fit.recipe.grouping(name))]
        codes = {id(term.codes): term.codes[:, 0] for term in sample.effects}
        sample = sample.take(*_copy_levels(codes, id(copied.codes), count, sample.fixed @ fit.estimates.transform))
    if not (problem := sample.problem()):
        raise CrossedError("With so few levels, some of the model's effects cannot be estimated.")
    return problem, 1.0 if sample.weights is None else sample.weights.mean()


def _copy_levels(codes: dict[int, Indices], key: int, count: int, fixed: Floats) -> tuple[Indices, dict[int, Indices]]:
    """The rows to repeat, and every factor's new codes. A factor nested in the copied one gets new levels too."""
    own, sizes = codes[key], np.bincount(codes[key])
    nested = {k for k, values in codes.items() if enclosing(values, values.max() + 1, own) is not None}
    # Sorting the levels by what they were given lets an even spacing keep the conditions and lists in balance.
    given = fixed @ np.cos(np.arange(fixed.shape[1]))
    met = sum((np.cos(values + 1.0) for k, values in codes.items() if k not in nested), np.zeros(len(own)))
    order = np.lexsort([(np.bincount(own, kind) / sizes).round(9) for kind in (given * met, given)])
    sources = order[((np.arange(count) + 0.5) * len(sizes) / count).astype(int)]
    copy = np.repeat(np.arange(count), sizes[sources])
    starts, new_starts = np.cumsum(sizes) - sizes, np.cumsum(sizes[sources]) - sizes[sources]
    rows = np.argsort(own, kind="stable")[np.arange(len(copy)) + (starts[sources] - new_starts)[copy]]
    renumbered = {k: values[rows] + (k in nested) * copy * (values.max() + 1) for k, values in codes.items()}
    return rows, {k: np.unique(values, return_inverse=True)[1] for k, values in renumbered.items()}
