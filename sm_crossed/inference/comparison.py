"""Likelihood-ratio tests: between fits, of fixed terms, and of random terms."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import special

from ..design.comparable import check_comparable
from ..design.parts import PartRows, intercept_of, with_columns
from ..design.recipe import RandomPart
from ..fit.fitted import Fit, fit_design, information_criteria, relied_on
from ..formula import INTERCEPT, term_name
from ..objectives.gaussian.likelihood import Likelihood
from ..support.errors import CrossedError, CrossedWarning, warn
from .term_tests import columns_by_term

Criterion = tuple[int, float]


def criterion(fit: Fit) -> Criterion:
    """The number of parameters and the deviance."""
    return fit.parameter_count, relied_on(fit).estimates.deviance


def criterion_without_random(fit: Fit) -> Criterion:
    at = fit.likelihood
    zero = Likelihood(at.problem, at.responses, at.reml, np.zeros(at.covariance.shape))
    return len(fit.fixed_effects) + 1, float(zero.deviance[0])


def ratio_table(
    models: Sequence[Criterion], others: Sequence[Criterion | None], index: pd.Index, rows: int
) -> pd.DataFrame:
    """Each of `models`, and its test against the matching one of `others`, whichever of the two is larger."""
    npar, deviance = np.array(models, dtype=float).reshape(-1, 2).T
    other_npar, other_deviance = np.array([other or (np.nan, np.nan) for other in others], dtype=float).reshape(-1, 2).T
    df = abs(npar - other_npar)
    chisq = np.maximum(np.where(npar < other_npar, -1, 1) * (other_deviance - deviance), 0)
    aic, bic = information_criteria(deviance, npar, rows)
    columns = {"npar": npar.astype(int), "aic": aic, "bic": bic}
    p = np.where(df > 0, special.chdtrc(np.maximum(df, 1), chisq), np.nan)
    return pd.DataFrame(
        {**columns, "loglik": -deviance / 2, "deviance": deviance, "chisq": chisq, "df": df, "p": p}, index
    )


def in_order_of_size(fits: Sequence[Fit]) -> dict[str, Fit]:
    """The ML fits from the smallest, named by their places among the arguments."""
    if len(fits) < 2:
        raise CrossedError("smc.anova compares two or more fits. For the F tests of one fit's terms, use fit.anova().")
    for fit in fits[1:]:
        check_comparable(fits[0].design, fit.design)
    return {
        f"fit{index}": fit.by_ml for index, fit in sorted(enumerate(fits), key=lambda pair: pair[1].parameter_count)
    }


def _may_contain(larger: Fit, smaller: Fit) -> bool:
    """A model fits at least as well as any nested in it, and its fixed part spans theirs."""
    if larger.estimates.deviance > smaller.estimates.deviance + 1e-3:
        return False
    outer, inner = larger.design, smaller.design
    if not np.array_equal(outer.response, inner.response):
        return True
    return bool(((outer.basis.columns.T @ inner.basis.columns) ** 2).sum() > inner.fixed.shape[1] - 1e-4)


def compare(fits: dict[str, Fit]) -> pd.DataFrame:
    models = [criterion(fit) for fit in fits.values()]
    for (first, smaller), (second, larger) in pairwise(fits.items()):
        if larger.parameter_count > smaller.parameter_count and not _may_contain(larger, smaller):
            warn(
                f"{first} is not nested in {second}, so their test is not valid. Compare their AIC or BIC.",
                CrossedWarning,
            )
    return ratio_table(
        models, [None, *models[:-1]], pd.Index(list(fits), name="model"), next(iter(fits.values())).estimates.rows
    )


def drop_fixed_terms(fit: Fit) -> pd.DataFrame:
    full, columns = fit.by_ml, columns_by_term(fit)
    droppable = [term for term in columns if term and not any(set(other) > set(term) for other in columns)]
    # The rest is coded anew: without an intercept, another factor may have to take over the column for the mean.
    term_lists = ([term for term in fit.recipe.formula.fixed if term != dropped] for dropped in droppable)
    smaller = (full.with_fixed(terms) for terms in term_lists)
    index = pd.Index([term_name(term) for term in droppable], name="term")
    return ratio_table([*map(criterion, smaller)], [criterion(full)] * len(index), index, fit.estimates.rows)


def drop_random_terms(fit: Fit) -> pd.DataFrame:
    parts = list(zip(fit.recipe.parts, fit.design.parts, strict=True))
    smaller = {}
    for index, (part, rows) in enumerate(parts):
        for label, replacement in _reductions(part, rows, fit.recipe.parts):
            rest = [*parts[:index], *replacement, *parts[index + 1 :]]
            reduced = fit_design(fit.design.with_parts(rest), fit.estimates.reml) if rest else None
            smaller[label] = criterion(reduced) if reduced else criterion_without_random(fit)
    labels = pd.Index(list(smaller), name="term")
    return ratio_table(list(smaller.values()), [criterion(fit)] * len(smaller), labels, fit.estimates.rows)


def _reductions(
    part: RandomPart, rows: PartRows, parts: Sequence[RandomPart]
) -> Iterator[tuple[str, list[tuple[RandomPart, PartRows]]]]:
    """Each way to take one effect out of a term. A correlated term keeps the effects that others build on."""
    if part.coding is None or part.homogeneous or part.structure in ("cs", "ar1") or len(part.names) == 1:
        yield part.component or str(part), []
        return
    owners = part.owners
    for term in dict.fromkeys(owners):
        if part.structure == "diag" or not any(set(other) > set(term) for other in owners):
            kept = np.array([owner != term for owner in owners])
            label = f"{term_name(term)} in {part}"
            if kept.any():
                yield label, [with_columns(part, rows, kept)]
            elif part.structure == "us" and (rows.values.sum(axis=1) == 1).all() and not _has_intercept(part, parts):
                yield label, [intercept_of(part, rows)]
            else:
                yield label, []


def _has_intercept(part: RandomPart, parts: Sequence[RandomPart]) -> bool:
    return any(other.grouping is part.grouping and other.term and INTERCEPT in other.term.terms for other in parts)
