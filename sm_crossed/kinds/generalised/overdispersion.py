"""Tests of whether a generalised model's response varies as its family says, and has as many zeros."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special, stats

from ...families import Outcomes
from ...families.binomial import Binomial, Trials
from ...fit.estimates import row_loadings
from ...support.types import Floats
from .fit import GeneralisedFit

# A row whose squared residual has a larger variance than this counts for less, in proportion. Otherwise one rare
# event, or rows whose response is certain, would decide the test.
LARGEST_VARIANCE = 10
# Where the data put no bound on a row's η, its SD is taken as this multiple of `Regression.bend`.
LARGEST_SD = 3
# A row's skew stands for its level's, but has no bound where the row's own curvature passes through zero.
LARGEST_SKEW = 3
_NODES, _WEIGHTS = special.roots_hermitenorm(9)


def overdispersion(fit: GeneralisedFit) -> pd.DataFrame:
    outcomes = _outcomes(fit)
    with np.errstate(all="ignore"):
        linear, chances = _possible_predictors(fit, outcomes)
        rows = {
            "dispersion": _dispersion(fit, outcomes, linear, chances),
            "zeros": _zeros(fit, outcomes, linear, chances),
        }
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["observed", "expected", "p"])
    table.insert(2, "ratio", table.observed / table.expected)
    return table


def _outcomes(fit: GeneralisedFit) -> Outcomes:
    """Zeros and ones with whole weights are fitted as trials, but they are a tally of binary rows."""
    rows = fit.prepared.rows
    design = fit.design
    if isinstance(fit.family, Binomial) and design.trials is None and np.isin(design.response, (0, 1)).all():
        return Outcomes(design.response, None, design.weights)
    return rows


def _possible_predictors(fit: GeneralisedFit, outcomes: Outcomes) -> tuple[Floats, Floats]:
    """Values of η that the data leave open for each row, and their probabilities: both nodes × rows.

    The modes follow the responses, so tests at the modes alone would find too little variation.
    """
    family = fit.family
    own = fit.response_model.own
    single = replace(outcomes, weights=None)
    mode = fit.linear_predictor
    at_mode = family.derivatives(single, mode, own, 3)
    leverages = fit.leverages / outcomes.weights_or_one
    bend = fit.prepared.problem.bend
    variances = np.nan_to_num(leverages / -at_mode[2], posinf=0, neginf=0).clip(0, (LARGEST_SD * bend) ** 2)
    skew = np.nan_to_num(at_mode[3] / -at_mode[2]).clip(-LARGEST_SKEW / bend, LARGEST_SKEW / bend)
    # A skewed posterior has its mean beside its mode. The other rows' share of the precision sets how far.
    prior = sum(np.vecdot(loadings, loadings) for loadings in row_loadings(fit.design, fit.estimates.roots))
    informed = np.nan_to_num(1 - variances / prior - leverages).clip(0, 1)
    changes = variances * informed * skew / 2 + _NODES[:, None] * np.sqrt(variances)
    # The row's own density takes the place of its quadratic approximation.
    quadratic = at_mode[0] + at_mode[1] * changes + at_mode[2] * changes**2 / 2
    log_ratios = family.log_density(single, mode + changes, own) - quadratic
    chances = special.softmax(np.log(_WEIGHTS)[:, None] + log_ratios, axis=0)
    return np.where(chances > 0, mode + changes, mode), chances


def _dispersion(fit: GeneralisedFit, outcomes: Outcomes, linear: Floats, chances: Floats) -> tuple[float, float, float]:
    """The sum of squares is referred to the gamma distribution with its mean and variance under the model."""
    family = fit.family
    own = fit.response_model.own
    observed = float((fit.pearson_residuals**2).sum())
    weights = outcomes.weights_or_one * (outcomes.trials_or_one > 0)
    # Fitting β and the modes takes each row's leverage off its squared residual.
    shares = (weights - fit.leverages).clip(0)
    # One trial's variance, or one rating's, follows from its probabilities. Effects for each row can leave nothing.
    is_binary = isinstance(getattr(family, "base", family), Trials) and not family.allows_row_effects(outcomes)
    if fit.recipe.has_thresholds or is_binary or shares.sum() < 1:
        return observed, shares.sum(), np.nan

    single = replace(outcomes, weights=None)
    variances = family.kurtosis(single, linear, own) - 1  # Of the squares, nodes × rows.
    counted = chances * np.minimum(LARGEST_VARIANCE / variances, 1)
    excess = np.nansum(counted * (family.pearson_residuals(single, linear, own) ** 2 - 1), axis=0) @ weights
    degrees = np.nansum(counted, axis=0) @ shares
    variance = np.nansum(counted * np.minimum(variances, LARGEST_VARIANCE), axis=0) @ shares
    statistic = max(excess + degrees, 1e-300)
    law = stats.gamma(degrees**2 / variance, scale=variance / degrees)
    return observed, observed * degrees / statistic, float(2 * np.minimum(law.cdf(statistic), law.sf(statistic)))


def _zeros(fit: GeneralisedFit, outcomes: Outcomes, linear: Floats, chances: Floats) -> tuple[float, float, float]:
    if fit.recipe.has_thresholds:
        return np.nan, np.nan, np.nan
    weights = outcomes.weights_or_one
    observed = float(weights @ (outcomes.values == 0))
    of_zero = (chances * fit.family.zero_probability(outcomes, linear, fit.response_model.own)).sum(axis=0)
    expected = float(weights @ of_zero)
    if expected == 0:
        return observed, np.nan, np.nan
    excess = max(abs(observed - expected) - 0.5, 0)
    return observed, expected, float(2 * special.ndtr(-excess / np.sqrt(weights @ (of_zero * (1 - of_zero)).clip(0))))
