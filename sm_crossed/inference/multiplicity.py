"""Adjust the p-values and intervals of a family of contrasts."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import pandas as pd
from scipy import special, stats
from scipy.interpolate import CubicSpline
from statsmodels.stats.multitest import multipletests

from ..support.arrays import Floats, Indices
from ..support.errors import CrossedError, LimitError
from .contrasts import critical_t

METHODS = {
    "tukey": "Tukey's method",
    "mvt": "the multivariate t distribution",
    "holm": "Holm's method, with Bonferroni's intervals",
    "bonferroni": "Bonferroni's method",
    "sidak": "Šidák's method",
    "fdr": "the false discovery rate, with Bonferroni's intervals",
    "none": "",
}
OTHER_NAMES = {"dunnett": "mvt", "bh": "fdr", "fdr_bh": "fdr"}
# The side that speaks against the hypothesis, by SciPy's names and by statsmodels'.
SIDES = {"two-sided": 0, "greater": 1, "larger": 1, "less": -1, "smaller": -1}
LARGEST_MVT_FAMILY = 100
# Two normals are this far apart with a chance of 1e-17.
WIDEST_RANGE = 12


def adjustment_named(method: str | None) -> str:
    name = str(method).lower()
    name = OTHER_NAMES.get(name, name)
    if name not in METHODS:
        raise CrossedError(f"adjust must be one of {list(METHODS)}, not {method!r}.")
    return name


def adjusted_table(
    table: pd.DataFrame,
    families: Indices,
    method: str,
    alternative: str,
    null: float,
    alpha: float,
    covariance: Callable[[Indices], Floats],
) -> tuple[pd.DataFrame, list[str]]:
    """A table of contrasts with its tests and intervals adjusted within each family, and sentences that say how.

    `covariance` gives that of some rows. Rows that are not estimable do not count.
    """
    if alternative not in SIDES:
        raise CrossedError(f"alternative must be 'two-sided', 'greater' or 'less', not {alternative!r}.")
    side = SIDES[alternative]
    estimate, se, df = table[["estimate", "se", "df"]].to_numpy().T
    with np.errstate(divide="ignore", invalid="ignore"):
        t = (estimate - null) / se
    evidence = side * t if side else abs(t)
    p = np.full(len(t), np.nan)
    critical = np.zeros(len(t))
    sizes = set()
    for family in np.unique(families):
        tested = np.flatnonzero((families == family) & np.isfinite(t))
        sizes.add(len(tested))
        p[tested], critical[tested] = _adjusted(
            method, evidence[tested], df[tested], 1 if side else 2, alpha, partial(covariance, tested)
        )
    lower = estimate - (np.inf if side < 0 else critical * se)
    upper = estimate + (np.inf if side > 0 else critical * se)
    notes = ["p-values and intervals are not adjusted."]
    if method != "none" and max(sizes) > 1:
        counts = " or ".join(map(str, sorted(sizes)))
        notes = [f"p-values and intervals are adjusted for {counts} tests by {METHODS[method]}."]
    if side:
        notes.append(f"Tests are one-sided, for values {'over' if side > 0 else 'under'} the null.")
    return table.assign(t=t, p=p, lower=lower, upper=upper), notes


def _adjusted(
    method: str, t: Floats, df: Floats, tails: int, alpha: float, covariance: Callable[[], Floats]
) -> tuple[Floats, Floats]:
    """The p-value and the critical t of each test in one family. Large `t` speaks against the hypothesis.

    Stepwise methods have no intervals of their own, and get Bonferroni's.
    """
    count = len(t)
    single = tails * special.stdtr(df, -t)
    if method == "none" or count < 2:
        return single, critical_t(df, 2 * alpha / tails)
    if method == "tukey":
        means = round((1 + np.sqrt(1 + 8 * count)) / 2)  # So many have `count` pairs.
        p = tukey_p(t, means, df)
        critical = _tukey_critical(means, df, alpha)
    elif method == "mvt":
        p, critical = _multivariate_t(t, df, tails, alpha, covariance())
    else:
        each = 1 - (1 - alpha) ** (1 / count) if method == "sidak" else alpha / count
        return multipletests(single, method=method.replace("fdr", "fdr_bh"))[1], critical_t(df, 2 * each / tails)
    # Far in the tail, the bounds for one test and from Bonferroni are sharper than the integral.
    return p.clip(single, count * single), critical


@lru_cache(maxsize=32)
def _log_range_tail(count: int) -> CubicSpline:
    """log P(range of `count` normals > w): the largest is z, and not all of the others are within w of it."""
    ranges = np.linspace(0, WIDEST_RANGE, 161)
    largest = np.linspace(-7, 14, 141)
    below = special.ndtr(largest)
    density = special.softmax((count - 1) * np.log(below) - largest**2 / 2)
    with np.errstate(divide="ignore"):
        log_within = np.log1p(-special.ndtr(largest - ranges[:, None]) / below)  # ranges × nodes
    return CubicSpline(ranges, np.log(-np.expm1((count - 1) * log_within) @ density))


def tukey_p(t: Floats, count: int, df: Floats) -> Floats:
    """SciPy's double integral is slow. Here, a table for a known SD is averaged over its estimate."""
    shape = np.minimum(df, 1e7)[:, None] / 2
    lowest = np.log(special.gammaincinv(shape, 1e-13) / shape)
    highest = np.log(special.gammainccinv(shape, 1e-13) / shape)
    log_variances = lowest + (highest - lowest) * np.linspace(0, 1, 400)  # tests × nodes
    weights = special.softmax(shape * (log_variances - np.exp(log_variances)), axis=1)
    ranges = np.sqrt(2) * t[:, None] * np.exp(log_variances / 2)
    return np.vecdot(weights, np.exp(_log_range_tail(count)(ranges.clip(max=WIDEST_RANGE))) * (ranges < WIDEST_RANGE))


def _tukey_critical(count: int, df: Floats, alpha: float) -> Floats:
    distinct, places = np.unique(df.round(6), return_inverse=True)

    def family_level(each: Floats) -> Floats:
        return tukey_p(-special.stdtrit(distinct, each / 2), count, distinct)

    each = _level_of_each(family_level, np.full(len(distinct), alpha / count), alpha, 1e-8)
    return -special.stdtrit(distinct, each / 2)[places]


def _level_of_each(family_level: Callable[[Floats], Floats], start: Floats, alpha: float, tolerance: float) -> Floats:
    """The levels at which single tests give a family the level `alpha`.

    On logarithmic scales the one is nearly a line of slope 1 in the other, so a few secant steps find them.
    """
    each = np.log(start)
    excess = np.log(family_level(start) / alpha)
    slope = np.ones(len(start))
    for _ in range(20):
        step = -excess / slope
        each = np.minimum(each + step, np.log(alpha))
        if (abs(step) < tolerance).all():
            break
        earlier = excess
        excess = np.log(family_level(np.exp(each)) / alpha)
        slope = np.divide(excess - earlier, step, out=slope, where=step != 0).clip(0.1, 1.1)
    return np.exp(each)


def _multivariate_t(t: Floats, df: Floats, tails: int, alpha: float, covariance: Floats) -> tuple[Floats, Floats]:
    """Refer each statistic to the largest of the family's, on its own df."""
    count = len(t)
    if count > LARGEST_MVT_FAMILY:
        raise LimitError(f"adjust='mvt' takes at most {LARGEST_MVT_FAMILY} tests, not {count:,}. Use 'holm'.")
    sds = np.sqrt(covariance.diagonal())
    # SciPy's integral is wrong for a singular matrix, as that of all pairs is, and right for one that is nearly so.
    correlations = covariance / np.outer(sds, sds) + 1e-7 * np.eye(count)
    # For an error of about 0.001 in p. The integrand of a nearly singular matrix has steps, and needs more points.
    points = 500 * count if np.linalg.eigvalsh(correlations)[0] > 0.05 else 20_000

    def exceedance(limit: float, degrees: float) -> float:
        upper = np.full(count, limit)
        lower = -upper if tails == 2 else None
        options = {"allow_singular": True, "maxpts": points, "lower_limit": lower, "random_state": 0}
        return 1 - float(stats.multivariate_t.cdf(upper, shape=correlations, df=degrees, **options))

    finite = np.minimum(df, 1e7)
    p = np.array([exceedance(limit, degrees) for limit, degrees in zip(t, finite, strict=True)])
    # The level of each test changes slowly with the df, and about linearly in their inverse.
    nodes = np.linspace(1 / finite.max(), 1 / finite.min(), 1 + min(int(50 * np.ptp(1 / finite)), 4))

    def family_level(each: Floats) -> Floats:
        limits = -special.stdtrit(1 / nodes, each / tails)
        return np.clip([*map(exceedance, limits, 1 / nodes)], each, count * each)

    levels = _level_of_each(family_level, np.full(len(nodes), alpha / count), alpha, 5e-3)
    return p, -special.stdtrit(df, np.interp(1 / finite, nodes, levels) / tails)
