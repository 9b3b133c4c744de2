"""Tests of whether a generalised model's response varies as its family says, and has as many zeros."""

import numpy as np
import pandas as pd
from scipy import special, stats

from ..design.parts import times_term
from ..support.arrays import Floats
from .generalised import GeneralisedFit

# The variance of the sum of squared Pearson residuals is estimated from about so many simulated rows.
SIMULATED_ROWS = 200_000
MOST_DRAWS = 400
_NODES, _WEIGHTS = special.roots_hermitenorm(9)
_WEIGHTS /= _WEIGHTS.sum()


def overdispersion(fit: GeneralisedFit) -> pd.DataFrame:
    linear = _possible_predictors(fit)
    rows = {"dispersion": _dispersion(fit, linear), "zeros": _zeros(fit, linear)}
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["observed", "expected", "p"])
    table.insert(2, "ratio", table.observed / table.expected)
    return table


def _possible_predictors(fit: GeneralisedFit) -> Floats:
    """Quadrature nodes (nodes × rows) for what the data leave open of each row's linear predictor.

    The modes follow the responses, so tests at the modes alone would find too little variation.
    """
    derivatives = fit.family.derivatives(fit.prepared.rows, fit.linear_predictor, fit.response_model.own, 3)
    with np.errstate(divide="ignore", invalid="ignore"):
        variances = np.nan_to_num(fit.leverages / -derivatives[2], posinf=0, neginf=0).clip(0)
        skew = np.nan_to_num(derivatives[3] / -derivatives[2], posinf=0, neginf=0)
    # A skewed posterior has its mean beside its mode. The data's share of the precision sets how far.
    prior = _prior_variances(fit)
    informed = 1 - np.minimum(variances / np.maximum(prior, 1e-300), 1)
    linear = fit.linear_predictor + variances * informed * skew / 2 + _NODES[:, None] * np.sqrt(variances)
    lower, upper = fit.family.eta_bounds
    return np.where((linear > lower) & (linear < upper), linear, fit.linear_predictor)


def _prior_variances(fit: GeneralisedFit) -> Floats:
    """Those of each row's sum of effects."""
    parts = (times_term(rows.values, root) for rows, root in zip(fit.design.parts, fit.estimates.roots, strict=True))
    return np.sum([np.vecdot(part, part) for part in parts], axis=0)


def _dispersion(fit: GeneralisedFit, linear: Floats) -> tuple[float, float, float]:
    """The sum of squares is referred to the gamma distribution with its mean and variance under the model."""
    outcomes = fit.prepared.rows
    family = fit.family
    own = fit.response_model.own
    observed = float((fit.pearson_residuals**2).sum())
    weights = np.broadcast_to(outcomes.weights_or_one, len(outcomes))
    # Fitting β and the modes takes each row's leverage off its squared residual.
    shares = (1 - fit.leverages).clip(0)
    degrees = float(shares @ weights)
    averaged = (_WEIGHTS @ family.pearson_residuals(outcomes, linear, own) ** 2).sum()
    statistic = max(averaged - weights.sum() + degrees, 1e-300)
    expected = observed * degrees / statistic
    # One trial's variance, or one rating's, follows from its probabilities.
    if fit.recipe.has_thresholds or (outcomes.trials is not None and outcomes.trials.max() == 1):
        return observed, degrees, np.nan

    count = min(SIMULATED_ROWS // len(shares) + 1, MOST_DRAWS)
    fitted = np.broadcast_to(fit.linear_predictor, (count, len(shares)))
    draws = outcomes.with_values(family.draw(outcomes, fitted, own, np.random.default_rng(0)))
    squares = family.pearson_residuals(draws, fitted, own) ** 2  # draws × rows
    variance = np.nanmean((squares - weights) ** 2, axis=0) @ shares
    law = stats.gamma(degrees**2 / variance, scale=variance / degrees)
    return observed, expected, float(min(2 * law.cdf(statistic), 2 * law.sf(statistic), 1))


def _zeros(fit: GeneralisedFit, linear: Floats) -> tuple[float, float, float]:
    outcomes = fit.prepared.rows
    if fit.recipe.has_thresholds:
        return np.nan, np.nan, np.nan
    weights = outcomes.weights_or_one
    observed = float(weights @ (outcomes.values == 0))
    chances = _WEIGHTS @ fit.family.zero_probability(outcomes, linear, fit.response_model.own)
    expected = float(weights @ chances)
    if expected == 0:
        return observed, np.nan, np.nan
    excess = max(abs(observed - expected) - 0.5, 0)
    return observed, expected, float(2 * special.ndtr(-excess / np.sqrt((weights * chances) @ (1 - chances))))
