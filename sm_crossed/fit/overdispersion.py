"""Tests of whether a generalised model's response varies as its family says, and has as many zeros."""

import numpy as np
import pandas as pd
from scipy import special, stats

from ..support.arrays import Floats
from .generalised import GeneralisedFit

# The variance of the sum of squared Pearson residuals is estimated from about so many simulated rows.
SIMULATED_ROWS = 200_000
MOST_DRAWS = 400


def overdispersion(fit: GeneralisedFit) -> pd.DataFrame:
    leverages = fit.leverages
    rows = {"dispersion": _dispersion(fit, leverages), "zeros": _zeros(fit, leverages)}
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["observed", "expected", "p"])
    table.insert(2, "ratio", table.observed / table.expected)
    return table


def _dispersion(fit: GeneralisedFit, leverages: Floats) -> tuple[float, float, float]:
    """The sum is referred to the gamma distribution with its mean and variance under the model."""
    outcomes = fit.prepared.rows
    own = fit.response_model.own
    observed = float((fit.pearson_residuals**2).sum())
    # Fitting β and the modes takes each row's leverage off its squared residual.
    shares = (1 - leverages).clip(0)
    expected = float(shares @ outcomes.weights_or_one) if outcomes.weights is not None else float(shares.sum())
    # One trial's variance, or one rating's, follows from its probabilities.
    if fit.recipe.has_thresholds or (outcomes.trials is not None and outcomes.trials.max() == 1):
        return observed, expected, np.nan
    linear = np.broadcast_to(fit.linear_predictor, (min(SIMULATED_ROWS // len(shares) + 1, MOST_DRAWS), len(shares)))
    draws = outcomes.with_values(fit.family.draw(outcomes, linear, own, np.random.default_rng(0)))
    squares = fit.family.pearson_residuals(draws, linear, own) ** 2  # draws × rows
    variance = np.nanmean((squares - outcomes.weights_or_one) ** 2, axis=0) @ shares
    law = stats.gamma(expected**2 / variance, scale=variance / expected)
    return observed, expected, float(min(2 * law.cdf(observed), 2 * law.sf(observed), 1))


def _zeros(fit: GeneralisedFit, leverages: Floats) -> tuple[float, float, float]:
    """Each row's chance of a zero is averaged over what the data leave open of its linear predictor."""
    outcomes = fit.prepared.rows
    own = fit.response_model.own
    if fit.recipe.has_thresholds:
        return np.nan, np.nan, np.nan
    observed = float((outcomes.values == 0).sum())
    derivatives = fit.family.derivatives(outcomes, fit.linear_predictor, own, 3)
    with np.errstate(divide="ignore", invalid="ignore"):
        variances = np.nan_to_num(leverages / -derivatives[2], posinf=0, neginf=0).clip(0)
    # A skewed posterior has its mean beside its mode, by a share of the third derivative.
    centres = fit.linear_predictor + variances * leverages * np.nan_to_num(derivatives[3] / -derivatives[2]) / 2
    nodes, weights = special.roots_hermitenorm(9)
    linear = centres + nodes[:, None] * np.sqrt(variances)
    chances = weights @ np.nan_to_num(fit.family.zero_probability(outcomes, linear, own)) / weights.sum()
    expected = float(chances.sum())
    if expected == 0:
        return observed, np.nan, np.nan
    excess = max(abs(observed - expected) - 0.5, 0)
    return observed, expected, float(2 * special.ndtr(-excess / np.sqrt(chances @ (1 - chances))))
