"""Adjust the p-values and intervals of a family of contrasts."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.stats.multitest import multipletests

from ..support.errors import CrossedError, LimitError
from ..support.types import Floats, Indices
from .contrasts import critical_t
from .largest_t import Tail, multivariate_t_tail, tukey_p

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

    `table` is from `t_tests`. `covariance` gives that of some rows. Rows that are not estimable do not count.
    """
    if alternative not in SIDES:
        raise CrossedError(f"alternative must be 'two-sided', 'greater' or 'less', not {alternative!r}.")
    side = SIDES[alternative]
    estimate, se, df = table.to_numpy().T[:3]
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
    return pd.DataFrame(np.column_stack([estimate, se, df, t, p, lower, upper]), table.index, table.columns), notes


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
    if method not in ("tukey", "mvt"):
        each = 1 - (1 - alpha) ** (1 / count) if method == "sidak" else alpha / count
        return multipletests(single, method=method.replace("fdr", "fdr_bh"))[1], critical_t(df, 2 * each / tails)
    if method == "mvt" and count > LARGEST_MVT_FAMILY:
        raise LimitError(f"adjust='mvt' takes at most {LARGEST_MVT_FAMILY} tests, not {count:,}. Use 'holm'.")
    tail = _tukey_tail(count) if method == "tukey" else multivariate_t_tail(covariance(), tails)
    # Far in the tail, the bounds for one test and from Bonferroni are sharper than the integral.
    return tail(t, df).clip(single, count * single), _critical_values(tail, df, tails, alpha)


def _tukey_tail(pairs: int) -> Tail:
    means = round((1 + np.sqrt(1 + 8 * pairs)) / 2)
    return lambda t, df: tukey_p(t, means, df)


def _critical_values(tail: Tail, df: Floats, tails: int, alpha: float) -> Floats:
    """The t at which each test, on its own df, gives its family the level `alpha`.

    The level of a single test is smooth in the inverse of the df, so a few df are enough to interpolate it.
    """
    inverses = 1 / df
    spread = np.ptp(inverses)
    count = 1 if spread < 1e-7 else 3 + min(int(30 * spread), 12)
    nodes = inverses.min() + spread * (1 + np.polynomial.chebyshev.chebpts1(count)) / 2
    degrees = 1 / nodes.clip(min=1e-100)

    def family_level(each: Floats) -> Floats:
        return tail(-special.stdtrit(degrees, each / tails), degrees)

    levels = _level_of_each(family_level, np.full(count, alpha / len(df) ** 0.9), alpha)
    if count > 1:
        levels = np.exp(np.polynomial.Chebyshev.fit(nodes, np.log(levels), count - 1)(inverses))
    return -special.stdtrit(df, levels / tails)


def _level_of_each(family_level: Callable[[Floats], Floats], start: Floats, alpha: float) -> Floats:
    """The levels at which single tests give a family the level `alpha`.

    On logarithmic scales the one is nearly a line of slope 1 in the other, so a few secant steps find them.
    """
    each = np.log(start)
    excess = np.log(family_level(start) / alpha)
    slope = np.ones(len(start))
    for _ in range(20):
        step = -excess / slope
        each = np.minimum(each + step, np.log(alpha))
        if (abs(step) < 1e-5).all():
            break
        earlier = excess
        excess = np.log(family_level(np.exp(each)) / alpha)
        slope = np.divide(excess - earlier, step, out=slope, where=step != 0).clip(0.1, 1.1)
    return np.exp(each)
