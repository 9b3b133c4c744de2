"""Adjust the p-values and intervals of a family of contrasts."""

from functools import lru_cache

import numpy as np
import pandas as pd
from scipy import special, stats
from scipy.interpolate import CubicSpline
from scipy.optimize.elementwise import find_root
from statsmodels.stats.multitest import multipletests

from ..support.arrays import Floats
from ..support.errors import CrossedError
from .contrasts import critical_t

METHODS = {"tukey": "", "holm": "holm", "bonferroni": "bonferroni", "sidak": "sidak", "fdr": "fdr_bh", "none": ""}


def adjusted(table: pd.DataFrame, families: int, means: int, method: str | None, alpha: float) -> pd.DataFrame:
    """`table` holds equally long families, each of contrasts among so many `means`. Those not estimable do not count.

    Stepwise methods have no intervals of their own, and get Bonferroni's.
    """
    method = str(method).lower()
    if method not in METHODS:
        raise CrossedError(f"adjust must be one of {list(METHODS)}, not {method!r}.")
    t, df, p = (table[column].to_numpy(copy=True) for column in ("t", "df", "p"))
    critical = critical_t(df, alpha)
    for family in np.arange(len(table)).reshape(families, -1):
        tested = family[~np.isnan(p[family])]
        if method == "none" or len(tested) < 2:
            continue
        if method == "tukey":
            count = means if len(tested) == len(family) else round((1 + np.sqrt(1 + 8 * len(tested))) / 2)
            # Far in the tail, the bounds for one test and from Bonferroni are sharper than the integral.
            p[tested] = tukey_p(abs(t[tested]), count, df[tested]).clip(p[tested], len(tested) * p[tested])
            critical[tested] = _tukey_critical(count, df[tested], alpha)
        else:
            p[tested] = multipletests(p[tested], method=METHODS[method])[1]
            each = 1 - (1 - alpha) ** (1 / len(tested)) if method == "sidak" else alpha / len(tested)
            critical[tested] = critical_t(df[tested], each)
    return table.assign(p=p, lower=table.estimate - critical * table.se, upper=table.estimate + critical * table.se)


@lru_cache(maxsize=32)
def _log_range_tail(count: int) -> CubicSpline:
    """log P(range of `count` normals > w), for as far as SciPy has digits for it."""
    ranges = np.linspace(0, 10, 161)
    return CubicSpline(ranges, np.log(stats.studentized_range.sf(ranges, count, np.inf)))


def tukey_p(t: Floats, count: int, df: Floats) -> Floats:
    """SciPy takes a double integral for each value, so its table for a known SD is averaged over the estimate of it."""
    shape = np.minimum(df, 1e7)[:, None] / 2
    lowest, highest = (np.log(find(shape, 1e-13) / shape) for find in (special.gammaincinv, special.gammainccinv))
    log_variances = lowest + (highest - lowest) * np.linspace(0, 1, 400)
    weights = special.softmax(shape * (log_variances - np.exp(log_variances)), axis=1)
    ranges = np.sqrt(2) * t[:, None] * np.exp(log_variances / 2)
    return np.vecdot(weights, np.exp(_log_range_tail(count)(ranges.clip(max=10))) * (ranges < 10))


def _tukey_critical(count: int, df: Floats, alpha: float) -> Floats:
    """It lies between the critical values for one test and for Bonferroni's method."""
    bracket = critical_t(df, alpha), critical_t(df, alpha / count**2)
    return find_root(
        lambda t, df: np.log(tukey_p(t, count, df) / alpha), bracket, args=(df,), tolerances={"xrtol": 1e-8}
    ).x
