"""Bootstrap intervals that keep their level with few groups.

Percentile intervals do not, because their draws take the fitted variances for the true ones.
"""

import numpy as np
import pandas as pd
from scipy import special

from ...fit.estimates import Parameter
from ...fit.fitted import Fitted
from ...support.types import Floats
from ..coefficients import coefficient_table
from .bootstrap import Bootstrap

# Under this share of its sampling noise, an SD is on the boundary.
VANISHED = 0.01
# A line through fewer draws than this says nothing of those that the boundary hides.
LEAST_DRAWS = 5


def bootstrap_intervals(fit: Fitted, found: Bootstrap, ddf: str, alpha: float) -> pd.DataFrame:
    """Correlations, and the rates of series, keep their percentile intervals."""
    table = found.conf_int(alpha)
    stretch = _stretch(fit, ddf, alpha)
    for end in table:
        table.loc[stretch.index, end] = found.estimate + stretch * (table[end] - found.estimate)
    for parameter in fit.parameters:
        is_rate = parameter.part == "random" and parameter.place[1] != parameter.place[2]
        if parameter.kind == "sd" and not is_rate and len(found.draws):
            table.loc[parameter.name] = _sd_interval(parameter, found.draws[parameter.name].to_numpy(), alpha)
    return table


def _stretch(fit: Fitted, ddf: str, alpha: float) -> pd.Series:
    """How many times wider each coefficient's small-sample t interval is than its z interval (Hesterberg 2015)."""
    method = "kenward-roger" if ddf == "kenward-roger" else "satterthwaite"
    allows_for_fixed = fit.estimates.reml or fit.method_for_errors(method) == method
    small = coefficient_table(fit if allows_for_fixed else fit.refit(fit.design, reml=True), method, alpha)
    large = coefficient_table(fit, "asymptotic", alpha)
    return ((small.upper - small.lower) / (large.upper - large.lower)).fillna(1)


def _sd_interval(parameter: Parameter, draws: Floats, alpha: float) -> Floats:
    """The variance of a level's mean is SD² + noise². Its estimate over its true value has a distribution that does
    not depend on that value in a balanced design, and the draws give that distribution."""
    noise = parameter.noise
    variance = parameter.estimate**2 + noise**2
    # A χ² is nearly normal in its cube root (Wilson and Hilferty 1931).
    roots = np.cbrt((np.sort(draws) ** 2 + noise**2) / variance)
    high, low = np.quantile(roots, [1 - alpha / 2, alpha / 2])
    hidden = np.count_nonzero(draws < VANISHED * noise)
    if alpha / 2 * len(draws) < hidden <= len(draws) - LEAST_DRAWS:
        # The lower tail is piled up on the boundary. The other draws' normal plot shows where it would lie.
        scores = special.ndtri((np.arange(len(draws)) + 0.5) / len(draws))
        low = min(low, np.polyval(np.polyfit(scores[hidden:], roots[hidden:], 1), special.ndtri(alpha / 2)))
    with np.errstate(divide="ignore"):
        return np.sqrt((variance / np.array([high, max(low, 0)]) ** 3 - noise**2).clip(0))


def accelerated_intervals(found: Bootstrap, alpha: float) -> pd.DataFrame:
    """Efron's (1987) BCa, with the acceleration equal to the bias correction, as it is for one variance.

    A variance's estimates are skewed, and with few levels the plain percentiles of its draws lie too low.
    """
    table = pd.DataFrame({"estimate": found.estimate, "lower": np.nan, "upper": np.nan})
    for name, draws in found.draws.items():
        below = (draws <= found.estimate[name] + 1e-9).mean()
        bias = np.clip(special.ndtri(below), 0, 0.25)
        shifted = bias + special.ndtri([alpha / 2, 1 - alpha / 2])
        levels = special.ndtr(bias + shifted / np.maximum(1 - bias * shifted, 1e-9))
        table.loc[name, ["lower", "upper"]] = draws.quantile(levels).to_numpy()
    return table
