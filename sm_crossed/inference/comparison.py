"""Likelihood-ratio tests: between fits, of fixed terms, and of random terms."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import special

from ..arrays import Floats, Mask
from ..design.build import Design
from ..design.parts import PartRows
from ..design.recipe import RandomPart
from ..engine.likelihood import Likelihood
from ..errors import ConvergenceWarning, CrossedError, CrossedWarning, DataError, warn
from ..fitted import Fit, fit_design
from ..formula import INTERCEPT, term_name
from .term_tests import columns_by_term

Criterion = tuple[int, float]


def criterion(fit: Fit) -> Criterion:
    """The number of parameters and the deviance."""
    if not fit.estimates.converged:
        warn("A fit in this comparison did not converge, so its test may be wrong.", ConvergenceWarning)
    return fit.parameter_count, fit.estimates.deviance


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
    columns = {"npar": npar.astype(int), "aic": deviance + 2 * npar, "bic": deviance + np.log(rows) * npar}
    p = np.where(df > 0, special.chdtrc(np.maximum(df, 1), chisq), np.nan)
    return pd.DataFrame(
        {**columns, "loglik": -deviance / 2, "deviance": deviance, "chisq": chisq, "df": df, "p": p}, index
    )


def check_comparable(first: Design, second: Design) -> None:
    advice = "Drop the incomplete rows first, so that both models are fitted to the same ones."
    if len(first) != len(second):
        raise DataError(f"The fits use different rows: {len(first):,} and {len(second):,} of them. {advice}")
    order: Floats | slice = slice(None)
    if first.index.equals(second.index):
        one_table = first.rows.table.index.equals(second.rows.table.index)
        same_rows = not one_table or np.array_equal(first.rows.fitted, second.rows.fitted)
    elif first.index.is_unique and second.index.is_unique and first.index.isin(second.index).all():
        order, same_rows = second.index.get_indexer(first.index), True
    else:
        same_rows = _renumbered(first.index) or _renumbered(second.index)
    if not same_rows or not _same_groups(first, second, order):
        raise DataError(f"The fits use different rows, though equally many. {advice}")
    if not np.allclose(first.response, second.response[order], rtol=1e-12, atol=0):
        names = dict.fromkeys(design.recipe.response_name for design in (first, second))
        raise DataError(
            f"The fits have different responses or rows ({' and '.join(names)}), so they cannot be compared."
        )
    ours, theirs = (np.ones(len(first)) if d.root_weights is None else d.root_weights for d in (first, second))
    if not np.allclose(ours, theirs[order], rtol=1e-9, atol=0):
        raise DataError("The fits have different weights, so they cannot be compared.")


def _renumbered(index: pd.Index) -> bool:
    return index.equals(pd.RangeIndex(len(index)))


def _same_groups(first: Design, second: Design, order: Floats | slice) -> bool:
    """Rows that lost their labels to reset_index are known by their response and the factors that both fits use."""
    if first.rows.table.index.equals(second.rows.table.index) and not first.index.equals(second.index):
        return bool(np.array_equal(first.rows.fitted, second.rows.fitted))
    grouped = [
        {name for part in d.recipe.parts if part.origin == "bar" for name in part.grouping.variables}
        for d in (first, second)
    ]
    codes = ((first.rows.group(name).codes, second.rows.group(name).codes[order]) for name in grouped[0] & grouped[1])
    return all(np.array_equal(pd.factorize(ours)[0], pd.factorize(theirs)[0]) for ours, theirs in codes)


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
    smaller = [fit_design(fit.design.with_fixed(terms), False) for terms in term_lists]
    index = pd.Index([term_name(term) for term in droppable], name="term")
    return ratio_table([*map(criterion, smaller)], [criterion(full)] * len(smaller), index, fit.estimates.rows)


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
    owners = [part.coding.term_of_column[column] for column in part.kept]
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


def with_columns(part: RandomPart, rows: PartRows, kept: Mask) -> tuple[RandomPart, PartRows]:
    names = tuple(name for name, keep in zip(part.names, kept, strict=True) if keep)
    return replace(part, names=names, kept=part.kept[kept]), PartRows(rows.codes, rows.values[:, kept])


def intercept_of(part: RandomPart, rows: PartRows) -> tuple[RandomPart, PartRows]:
    intercept = replace(part, names=("Intercept",), structure="us", homogeneous=False, kept=np.arange(1))
    return intercept, PartRows(rows.codes, np.ones((len(rows.codes), 1)))
