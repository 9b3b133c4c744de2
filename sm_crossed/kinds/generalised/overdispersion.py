"""Tests of whether a generalised model's response varies as its family says, and has as many zeros."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from scipy import special, stats

from ...families import Outcomes
from ...families.binomial import Binomial, Trials
from ...support import CrossedError, Floats
from .fit import GeneralisedFit

# A row whose squared residual has a larger variance than this counts for less, in proportion. Otherwise one rare
# event, or rows whose response is certain, would decide the test.
LARGEST_VARIANCE = 10


def overdispersion(fit: GeneralisedFit) -> pd.DataFrame:
    outcomes = fit.prepared.rows
    design = fit.design
    # Zeros and ones with whole weights are fitted as trials, but they are a tally of binary rows.
    if isinstance(fit.family, Binomial) and design.trials is None and np.isin(design.response, (0, 1)).all():
        outcomes = Outcomes(design.response, None, design.weights)
    if outcomes.is_censored.any():
        raise CrossedError("Censored rows have no Pearson residuals to test. Use resid_quantile().")
    with fit.threads():
        *squares, of_zero = fit.cavities(outcomes).summarised(partial(_expectations, fit), 4)
        rows = {"dispersion": _dispersion(fit, outcomes, *squares), "zeros": _zeros(fit, outcomes, of_zero)}
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["observed", "expected", "p"])
    table.insert(2, "ratio", table.observed / table.expected)
    return table


def _expectations(fit: GeneralisedFit, outcomes: Outcomes, linear: Floats, chances: Floats) -> Floats:
    """For some rows, with the values of η that the other rows leave open and their probabilities (nodes × rows).

    Returns (4 × rows) what each squared residual counts for, its excess over 1 and its variance, both so counted, and
    the probability of a zero. The modes follow the responses, so tests at the modes would find too little variation.
    """
    if fit.recipe.has_thresholds:
        return np.full((4, len(outcomes)), np.nan)
    family = fit.family
    own = fit.response_model.own
    single = replace(outcomes, weights=None)
    of_zero = (chances * family.zero_probability(single, linear, own)).sum(axis=0)
    # A square has a mean of 1 at the true η, and so over the η that are possible given the row's own response too.
    given_own = special.softmax(np.log(chances) + family.log_density(single, linear, own), axis=0)
    variances = family.kurtosis(single, linear, own) - 1
    counted = given_own * np.minimum(LARGEST_VARIANCE / variances, 1)
    excesses = family.pearson_residuals(single, linear, own) ** 2 - 1
    terms = [counted, counted * excesses, counted * np.minimum(variances, LARGEST_VARIANCE)]
    return np.vstack([np.nansum(terms, axis=1), of_zero])


def _dispersion(
    fit: GeneralisedFit, outcomes: Outcomes, counted: Floats, excesses: Floats, variances: Floats
) -> tuple[float, float, float]:
    """The sum of squares is referred to the gamma distribution with its mean and variance under the model."""
    family = fit.family
    observed = float((fit.pearson_residuals**2).sum())
    weights = outcomes.weights_or_one * (outcomes.trials_or_one > 0)
    # Fitting β and the modes takes each row's leverage off its squared residual.
    shares = (weights - fit.leverages).clip(0)
    # One trial's variance, or one rating's, follows from its probabilities. Effects for each row can leave nothing.
    is_binary = isinstance(getattr(family, "base", family), Trials) and not family.allows_row_effects(outcomes)
    if fit.recipe.has_thresholds or is_binary or shares.sum() < 1:
        return observed, shares.sum(), np.nan

    degrees = counted @ shares
    variance = variances @ shares
    statistic = max(excesses @ weights + degrees, 1e-300)
    law = stats.gamma(degrees**2 / variance, scale=variance / degrees)
    return observed, observed * degrees / statistic, float(2 * np.minimum(law.cdf(statistic), law.sf(statistic)))


def _zeros(fit: GeneralisedFit, outcomes: Outcomes, of_zero: Floats) -> tuple[float, float, float]:
    if fit.recipe.has_thresholds:
        return np.nan, np.nan, np.nan
    weights = outcomes.weights_or_one
    observed = float(weights @ (outcomes.values == 0))
    expected = float(weights @ of_zero)
    if expected == 0:
        return observed, np.nan, np.nan
    excess = max(abs(observed - expected) - 0.5, 0)
    return observed, expected, float(2 * special.ndtr(-excess / np.sqrt(weights @ (of_zero * (1 - of_zero)).clip(0))))
