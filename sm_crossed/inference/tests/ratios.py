"""Likelihood-ratio tests: between fits, of fixed terms, and of random terms."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import special

from ...design import Design, Recipe, build_quietly, check_comparable
from ...design.terms.predictors import GroupedTerm, TermRows, intercept_of, with_columns
from ...fit.fitted import Criterion, Fitted, information_criteria, relied_on
from ...formula import INTERCEPT, term_name
from ...support import CrossedError, CrossedWarning, Floats, noted, warn
from .f_tests import notes_on_zeros
from .hypotheses import term_columns, term_hypotheses
from .nesting import part_not_nested

# With this many clusters, a likelihood ratio for an effect between them rejects under 6% of true nulls.
ENOUGH_LEVELS = 40
TOO_SMALL = "these p-values may be too small. Use anova()'s F tests, or smc.anova(bootstrap=)"


def notes_on_few_levels(recipe: Recipe, consequence: str) -> list[str]:
    """For a table that refers likelihood ratios to χ²."""
    few = [
        f"{len(grouping)} levels of {name}"
        for name, grouping in recipe.factors.items()
        if 1 < len(grouping) < ENOUGH_LEVELS
    ]
    return [f"With only {' and '.join(few)}, {consequence}."] if few else []


def criterion(fit: Fitted) -> Criterion:
    estimates = relied_on(fit).estimates
    return Criterion(fit.parameter_count, estimates.deviance, estimates.deviance_error)


def ratio_table(
    models: Sequence[Criterion], others: Sequence[Criterion | None], index: pd.Index, rows: int
) -> pd.DataFrame:
    """Each of `models`, and its test against the matching one of `others`, whichever of the two is larger.

    Where a deviance was estimated by sampling, `chisq_error` bounds the standard error that this leaves.
    """
    npar, deviance, error = np.reshape(models, (-1, 3)).T
    other_npar, other_deviance, other_error = np.reshape([other or [np.nan] * 3 for other in others], (-1, 3)).T
    df = abs(npar - other_npar)
    gain = np.where(npar < other_npar, deviance - other_deviance, other_deviance - deviance)
    chisq = np.maximum(gain, 0)
    aic, bic = information_criteria(deviance, npar, rows)
    columns = {
        "npar": npar.astype(int),
        "aic": aic,
        "bic": bic,
        "loglik": -deviance / 2,
        "deviance": deviance,
        "chisq": chisq,
        "df": df,
        "p": np.where(df > 0, special.chdtrc(np.maximum(df, 1), chisq), np.nan),
    }
    if (error > 0).any() or (other_error > 0).any():
        columns["chisq_error"] = np.hypot(error, other_error)
    return pd.DataFrame(columns, index)


def _against(fit: Fitted, smaller: Mapping[str, Criterion]) -> pd.DataFrame:
    """A row for the model without each term."""
    index = pd.Index(list(smaller), name="term")
    return ratio_table(list(smaller.values()), [criterion(fit)] * len(smaller), index, fit.estimates.sample_size)


def _refuse_robust(fit: Fitted, advice: str) -> None:
    if fit.robust:
        raise CrossedError(f"Likelihood ratios rely on the model's covariance, which CR2 does not. {advice}.")


def on_one_criterion(named: Mapping[str, Fitted]) -> dict[str, Fitted]:
    """The fits by ML and by one integration, from the smallest."""
    fits = list(named.values())
    if len(fits) < 2:
        raise CrossedError("This compares two or more fits. For the F tests of one fit's terms, use fit.anova().")
    for fit in fits[1:]:
        check_comparable(fits[0].design, fit.design)
    values = fits[0].design.response
    models = [fit.response_model for fit in fits]
    if len({(model.is_discrete | np.isin(values, model.point_masses)).sum() for model in models}) > 1:
        raise CrossedError(
            "One fit gives the response a probability and another a density, so neither their likelihoods nor their "
            "AIC can be compared. Compare their predictions for rows that they were not fitted to."
        )
    if len({fit.design.fixed.shape[1] for fit in fits}) > 1:
        for fit in fits:
            _refuse_robust(fit, "Test fixed effects with the larger fit's anova() or f_test()")
    ordered = sorted(named, key=lambda name: named[name].parameter_count)
    return {name: named[name].comparable_with(fits) for name in ordered}


def ranking(fits: Mapping[str, Fitted], by: str) -> pd.DataFrame:
    """From the best fit, each one's criteria, its excess over the least, and its Akaike weight."""
    if by not in ("aic", "aicc", "bic"):
        raise CrossedError(f"criterion must be 'aic', 'aicc' or 'bic', not {by!r}.")
    rows = next(iter(fits.values())).estimates.sample_size
    table = ratio_table([*map(criterion, fits.values())], [None] * len(fits), pd.Index(list(fits), name="model"), rows)
    table["aicc"] = table.aic + 2 * table.npar * (table.npar + 1) / (rows - table.npar - 1).clip(lower=0)
    table = table[["npar", "loglik", "aic", "aicc", "bic"]].sort_values(by, kind="stable")
    delta = table[by] - table[by].min()
    integrations = {f", with {fit.details['Integration']}" for fit in fits.values() if "Integration" in fit.details}
    note = f"By maximum likelihood{''.join(sorted(integrations))}. The differences and weights are those of {by}."
    return noted(table.assign(delta=delta, weight=special.softmax(-delta.to_numpy() / 2)), [note])


def compare(fits: dict[str, Fitted]) -> pd.DataFrame:
    """Each fit against the one before it."""
    models = [criterion(fit) for fit in fits.values()]
    for (first, smaller), (second, larger) in pairwise(fits.items()):
        if larger.parameter_count > smaller.parameter_count and (part := part_not_nested(smaller, larger)):
            warn(
                f"{first} is not nested in {second}, as {part}, so their test is not valid. Compare their AIC or BIC.",
                CrossedWarning,
            )
    rows = next(iter(fits.values())).estimates.sample_size
    table = ratio_table(models, [None, *models[:-1]], pd.Index(list(fits), name="model"), rows)
    has_same_mean = len({len(fit.fixed_effects) for fit in fits.values()}) == 1
    notes = [] if has_same_mean else notes_on_few_levels(larger.recipe, TOO_SMALL)
    ranks = {sum(part.term.rank for part in fit.recipe.random_terms if part.term) for fit in fits.values()}
    if len(ranks) > 1:
        notes.append("A likelihood ratio between ranks has no χ² distribution. Compare the AICs, or use bootstrap=.")
    return noted(table, notes)


def drop_fixed_terms(fit: Fitted) -> pd.DataFrame:
    _refuse_robust(fit, "Use anova()")
    full = fit.by_ml
    columns = term_columns(fit.recipe)
    droppable = [term for term in columns if term and not any(set(other) > set(term) for other in columns)]
    smaller = {}
    for dropped in droppable:
        # The rest is coded anew: without an intercept, another factor may have to take over the column for the mean.
        rest = [term for term in fit.recipe.formula.fixed if term != dropped]
        smaller[term_name(dropped)] = criterion(full.refit(full.design.with_fixed(rest)))
    return noted(_against(full, smaller), notes_on_few_levels(fit.recipe, TOO_SMALL))


def nominal_ratios(fit: Fitted) -> pd.DataFrame:
    """Each main effect that is in no interaction is made nominal in turn."""
    if not fit.recipe.has_thresholds:
        raise CrossedError("Proportional odds are for family='ordinal'.")
    _refuse_robust(fit, "Fit without it")
    fixed = fit.recipe.formula.fixed
    terms = [term for term in fixed if len(term) == 1 and sum(term[0] in other for other in fixed) == 1]
    if not terms:
        raise CrossedError("No term stands outside an interaction. Compare a fit that has nominal= with smc.anova.")
    full = fit.by_ml
    source = full.design.source
    larger = []
    for (variable,) in terms:
        nominal = f"{source.submodels.get('nominal', '~ 1')} + {variable}"
        design = build_quietly(replace(source, submodels=source.submodels | {"nominal": nominal}))
        refit = full.try_refit(partial(replace, design))
        crossed = 0 if refit is None else np.isnan(refit.fitted_values).sum()
        # Where a level lacks a category, its thresholds run past each other without end.
        if refit is None or (crossed and refit.flat):
            refit = None
            warn(
                f"{variable} has no test, since it cannot be fitted as nominal. Merge rare categories.", CrossedWarning
            )
        elif crossed:
            text = f"With {variable} as nominal, the thresholds cross in {crossed:,} rows, so its p may be too small."
            warn(text, CrossedWarning)
        larger.append(None if refit is None else criterion(refit))
    index = pd.Index([term_name(term) for term in terms], name="term")
    table = ratio_table([criterion(full)] * len(terms), larger, index, fit.estimates.sample_size)
    return table.loc[:, "chisq":]


def drop_random_terms(fit: Fitted) -> pd.DataFrame:
    fit = fit.without_prior
    parts = list(zip(fit.recipe.random_terms, fit.design.random_rows, strict=True))
    smaller = {}
    for index in fit.recipe.noise_terms:
        for label, replacement in _reductions(*parts[index], fit.recipe.random_terms):
            rest = [*parts[:index], *replacement, *parts[index + 1 :]]
            smaller[label] = criterion(fit.refit(fit.design.with_random_terms(rest))) if rest else fit.without_random()
    return _against(fit, smaller)


def _reductions(
    part: GroupedTerm, rows: TermRows, parts: Sequence[GroupedTerm]
) -> Iterator[tuple[str, list[tuple[GroupedTerm, TermRows]]]]:
    """Each way to take one effect out of a term. A correlated term keeps the effects that others build on."""
    structure = part.covariance_structure
    if part.term is None or part.homogeneous or structure.shares_correlations or len(part.names) == 1:
        yield part.component or str(part), []
        return
    owners = part.owners
    alike = [other for other in parts if other.grouping is part.grouping and other.predictor == part.predictor]
    has_intercept = any(other.term and INTERCEPT in other.term.terms for other in alike)
    for term in dict.fromkeys(owners):
        if structure.is_correlated and any(set(other) > set(term) for other in owners):
            continue
        kept = np.array([owner != term for owner in owners])
        label = f"{term_name(term)} in {part}"
        if kept.any():
            yield label, [with_columns(part, rows, kept)]
        elif structure.is_free and (rows.values.sum(axis=1) == 1).all() and not has_intercept:
            # The dummies of (0 + f | g) hold an intercept, which stays when f goes.
            yield label, [intercept_of(part, rows)]
        else:
            yield label, []


def likelihood_ratios(fit: Fitted) -> pd.DataFrame:
    """Each smaller model holds a type 3 hypothesis true, which is what dropping sum-coded columns does."""
    _refuse_robust(fit, "Use test='F'")
    full = fit.by_ml
    hypotheses = term_hypotheses(fit.design, 3).items()
    smaller = {term_name(term): criterion(full.refit(constrained(full.design, rows))) for term, rows in hypotheses}
    notes = [*notes_on_zeros(fit.recipe), *notes_on_few_levels(fit.recipe, TOO_SMALL)]
    return noted(_against(full, smaller), ["Likelihood ratios by ML, a row for the model without each term.", *notes])


def constrained(design: Design, rows: Floats) -> Design:
    """The design under Lβ = 0. The free directions are found among orthonormal columns, where no digits cancel."""
    basis = design.basis
    free = np.linalg.qr((rows @ basis.transform).T, mode="complete")[0][:, len(rows) :]  # p × (p - df)
    columns = basis.columns @ free / design.roots_or_one[:, None]
    return design.with_columns(columns, [f"column {number}" for number in range(free.shape[1])])
