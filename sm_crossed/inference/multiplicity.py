"""Adjust the p-values and intervals of a family of contrasts."""

import numpy as np
import pandas as pd
from scipy import optimize, stats
from scipy.interpolate import BarycentricInterpolator
from statsmodels.stats.multitest import multipletests

from ..arrays import Floats
from ..errors import CrossedError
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
            count = means if len(tested) == len(family) else (1 + np.sqrt(1 + 8 * len(tested))) / 2
            p[tested] = stats.studentized_range.sf(np.sqrt(2) * abs(t[tested]), count, df[tested]).clip(
                p[tested], len(tested) * p[tested]
            )
            critical[tested] = _tukey_critical(count, df[tested], alpha)
        else:
            p[tested] = multipletests(p[tested], method=METHODS[method])[1]
            each = 1 - (1 - alpha) ** (1 / len(tested)) if method == "sidak" else alpha / len(tested)
            critical[tested] = critical_t(df[tested], each)
    return table.assign(p=p, lower=table.estimate - critical * table.se, upper=table.estimate + critical * table.se)


def _tukey_critical(count: float, df: Floats, alpha: float) -> Floats:
    """SciPy's quantile takes a long search, so this starts from Bonferroni's value, and interpolates in 1/df."""

    def ratio(inverse_df: float) -> float:
        degrees = 1 / max(inverse_df, 1e-12)
        bound = critical_t(np.array(degrees), 2 * alpha / (count * (count - 1)))

        def excess(share: float) -> float:
            return np.log(stats.studentized_range.sf(np.sqrt(2) * share * bound, count, degrees) / alpha)

        return optimize.newton(excess, 0.95, x1=0.97, tol=1e-6)

    nodes = np.unique((1 / df).round(7))
    if len(nodes) > 3:
        nodes = (
            nodes[0]
            + np.ptp(nodes) * np.polynomial.chebyshev.chebpts2(3 if np.ptp(nodes) < 0.03 else 7) / 2
            + np.ptp(nodes) / 2
        )
    ratios = [*map(ratio, nodes)]
    shares = BarycentricInterpolator(nodes, ratios)(1 / df) if len(nodes) > 1 else ratios[0]
    return shares * critical_t(df, 2 * alpha / (count * (count - 1)))
