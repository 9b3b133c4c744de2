"""t tests and intervals of linear functions of the coefficients, and each predictor's table of them."""

import numpy as np
import pandas as pd
from scipy import special

from ..fit.fitted import Fitted
from ..fit.uncertainty import Uncertainty
from ..support import CrossedError, Floats


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise CrossedError(f"alpha must be between 0 and 1, such as 0.05 for 95% intervals, not {alpha!r}.")


def t_tests(
    uncertainty: Uncertainty, rows: Floats, index: pd.Index | list[str], alpha: float, shift: Floats | float = 0.0
) -> pd.DataFrame:
    """A test and an interval for each of some functions, plus `shift`."""
    check_alpha(alpha)
    degrees = uncertainty.degrees(uncertainty.gradients(rows))
    return t_table(uncertainty.estimates(rows) + shift, uncertainty.errors(rows), degrees, index, alpha)


def coefficient_table(fit: Fitted, ddf: str, alpha: float) -> pd.DataFrame:
    """Of β and then the other coefficients, under the names that `confint()` gives them."""
    names = [*fit.recipe.names, *fit.other_names]
    return t_tests(fit.uncertainty(ddf), np.eye(len(names)), names, alpha)


def fixed_covariance(fit: Fitted, ddf: str) -> Floats:
    return fit.uncertainty(fit.method_for_errors(ddf)).covariance_of(np.eye(len(fit.fixed_effects)))


def t_table(estimate: Floats, se: Floats, df: Floats, index: pd.Index | list[str], alpha: float) -> pd.DataFrame:
    with np.errstate(divide="ignore", invalid="ignore"):
        t = estimate / se
    half = critical_t(df, alpha) * se
    p = 2 * special.stdtr(df, -abs(t))
    columns = np.column_stack([estimate, se, df, t, p, estimate - half, estimate + half])
    return pd.DataFrame(columns, index, ["estimate", "se", "df", "t", "p", "lower", "upper"])


def critical_t(df: Floats, alpha: float) -> Floats:
    distinct, places = np.unique(df, return_inverse=True)  # The quantile is slow, and many rows share their df.
    return -special.stdtrit(distinct, alpha / 2)[places]


def coefficient_parts(fit: Fitted) -> list[str]:
    """Those beside the mean."""
    return list(dict.fromkeys(parameter.part for parameter in fit.other_coefficients))


def part_table(fit: Fitted, part: str, ddf: str, alpha: float, exponentiate: bool = False) -> pd.DataFrame:
    parts = ["mean"] * len(fit.fixed_effects) + [parameter.part for parameter in fit.other_coefficients]
    if part != "mean" and part not in parts:
        raise CrossedError(f"This model has no part {part!r}. Choose from {['mean', *coefficient_parts(fit)]}.")
    labels = [*fit.recipe.names, *(parameter.label or parameter.name for parameter in fit.other_coefficients)]
    own = [place for place, owner in enumerate(parts) if owner == part]
    table = t_tests(fit.uncertainty(ddf), np.eye(len(parts))[own], [labels[place] for place in own], alpha)
    if not exponentiate:
        return table
    if part in ("mean", "thresholds", "nominal") and not (fit.response_model.is_normal or fit.link.ratio):
        raise CrossedError(f"With the {fit.link.name} link, the exponentials are not ratios. Use emmeans().")
    with np.errstate(over="ignore"):
        ratios = np.exp(table[["estimate", "lower", "upper"]])
    return table.assign(**ratios, se=table.se * ratios.estimate)
