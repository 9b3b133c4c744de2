"""Adjust the p-values and intervals of a family of contrasts, and show the result as letters."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import combinations, compress
from string import ascii_letters

import numpy as np
import pandas as pd
from scipy import special, stats
from scipy.interpolate import CubicSpline
from statsmodels.stats.multitest import multipletests

from ...support import CrossedError, Floats, Indices, LimitError, Mask
from ..coefficients import critical_t
from .functions import MeanFunctions

# A family's p-value, from each test's statistic and df.
Tail = Callable[[Floats, Floats], Floats]

# With more df than this, t is normal to seven digits.
MOST_DF = 1e7
# Two normals are this far apart with a chance of 1e-17.
WIDEST_RANGE = 12
# The cosines between a direction and the tests are rounded to so many steps for each unit.
COSINE_STEPS = 50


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


def tukey_p(count: int, t: Floats, df: Floats) -> Floats:
    """SciPy's double integral is slow. Here, a table for a known SD is averaged over its estimate."""
    shape = np.minimum(df, MOST_DF)[:, None] / 2
    lowest = np.log(special.gammaincinv(shape, 1e-13) / shape)
    highest = np.log(special.gammainccinv(shape, 1e-13) / shape)
    # On few df, the estimate's logarithm has a long tail.
    nodes = np.linspace(0, 1, 400 if df.min() < 10 else 64)
    log_variances = lowest + (highest - lowest) * nodes  # tests × nodes
    weights = special.softmax(shape * (log_variances - np.exp(log_variances)), axis=1)
    ranges = np.sqrt(2) * t[:, None] * np.exp(log_variances / 2)
    return np.vecdot(weights, np.exp(_log_range_tail(count)(ranges.clip(max=WIDEST_RANGE))) * (ranges < WIDEST_RANGE))


@lru_cache(maxsize=4)
def _directions(rank: int) -> Floats:
    """Unit vectors (rank × directions), spread evenly, and the same on every call."""
    points = stats.qmc.Sobol(rank, seed=0).random_base2(13 if rank <= 12 else 15)
    normals = special.ndtri(points.T + 2.0**-31)  # The middle of each point's cell is never 0.
    return np.ascontiguousarray(normals / np.linalg.norm(normals, axis=0), dtype=np.float32)


def multivariate_t_tail(covariance: Floats, tails: int) -> Tail:
    """By Genz and Bretz's spherical-radial form, in which one sample of directions serves every statistic and df.

    The statistics are a radius times the cosines between each test and a uniform direction, and the radius² / rank
    has an F distribution. SciPy's integral starts afresh for each value, and is wrong for a singular covariance.
    """
    sds = np.sqrt(covariance.diagonal())
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(sds, sds))
    rank = int((eigenvalues > 1e-10).sum())
    tests = (eigenvectors[:, -rank:] * np.sqrt(eigenvalues[-rank:]))[:, ::-1]  # tests × rank, each of length 1
    cosines = tests.astype(np.float32) @ _directions(rank)  # tests × directions
    if tails == 2:
        cosines = abs(cosines)
    steps = ((1 + cosines) * COSINE_STEPS).astype(np.int16).clip(0, 2 * COSINE_STEPS - 1)
    of_each = np.bincount(steps.ravel(), minlength=2 * COSINE_STEPS) / steps.size
    of_largest = np.bincount(steps.max(axis=0), minlength=2 * COSINE_STEPS) / steps.shape[1]
    seen = np.flatnonzero(of_each)
    middles = (seen + 0.5) / COSINE_STEPS - 1

    def tail(t: Floats, df: Floats) -> Floats:
        radii = t[:, None] / middles  # tests × cosines
        beyond = special.fdtrc(rank, np.minimum(df, MOST_DF)[:, None], radii.clip(min=0) ** 2 / rank)
        exceeds = np.where(middles > 0, beyond, 1 - beyond)
        sampled = exceeds @ of_largest[seen]
        # One test's chance is known, so a small p keeps its digits if only its ratio to that is sampled.
        with np.errstate(invalid="ignore"):
            ratio = np.nan_to_num(sampled / (exceeds @ of_each[seen]), nan=len(tests))
        by_ratio = np.minimum(tails * special.stdtr(df, -t) * ratio, 1)
        return by_ratio + sampled * (sampled - by_ratio)

    return tail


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
    functions: MeanFunctions,
    families: Indices,
    method: str,
    alternative: str,
    null: float,
    margin: float | None,
    alpha: float,
) -> tuple[pd.DataFrame, list[str]]:
    """The `table` of some `functions` with its tests and intervals adjusted within each family, and notes on how.

    With a `margin`, a two-sided test is of equivalence to the `null`, and a one-sided one of non-inferiority.
    Rows that are not estimable do not count.
    """
    if alternative not in SIDES:
        raise CrossedError(f"alternative must be 'two-sided', 'greater' or 'less', not {alternative!r}.")
    side = SIDES[alternative]
    estimate, se, df = table.to_numpy().T[:3]
    is_equivalence = margin is not None and not side
    with np.errstate(divide="ignore", invalid="ignore"):
        t = (estimate - null + side * (margin or 0)) / se
        evidence = side * t if side else abs(t)
        if is_equivalence:  # Of the two one-sided tests, that against the nearer bound decides.
            t = (abs(estimate - null) - margin) / se
            evidence = -t
    if is_equivalence and method == "mvt":
        raise CrossedError("Tests of equivalence have no multivariate t. Use adjust='holm'.")
    tails = 1 if side or is_equivalence else 2
    p = np.full(len(t), np.nan)
    critical = np.zeros(len(t))
    sizes = set()
    for family in np.unique(families):
        tested = np.flatnonzero((families == family) & np.isfinite(t))
        sizes.add(len(tested))
        own = functions.take(tested)
        p[tested], critical[tested] = _adjusted(method, evidence[tested], df[tested], tails, alpha, own)
    lower = estimate - (np.inf if side < 0 else critical * se)
    upper = estimate + (np.inf if side > 0 else critical * se)
    notes = ["p-values and intervals are not adjusted."]
    if method != "none" and max(sizes) > 1:
        counts = " or ".join(map(str, sorted(sizes)))
        notes = [f"p-values and intervals are adjusted for {counts} tests by {METHODS[method]}."]
    if side:
        beside = "" if margin is None else f" {'less' if side > 0 else 'plus'} the margin"
        notes.append(f"Tests are one-sided, for values {'over' if side > 0 else 'under'} the null{beside}.")
    if is_equivalence:
        notes.append(f"A small p shows equivalence, as does this {100 * (1 - 2 * alpha):g}% interval if within bounds.")
    return pd.DataFrame(np.column_stack([estimate, se, df, t, p, lower, upper]), table.index, table.columns), notes


def _adjusted(
    method: str, t: Floats, df: Floats, tails: int, alpha: float, functions: MeanFunctions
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
    if method == "mvt":
        tail = multivariate_t_tail(functions.uncertainty.covariance_of(functions.fitted_rows()), tails)
    else:
        tail = partial(tukey_p, round((1 + np.sqrt(1 + 8 * count)) / 2))  # So many means have `count` pairs.
    # Far in the tail, the bounds for one test and from Bonferroni are sharper than the integral.
    return tail(t, df).clip(single, count * single), _critical_values(tail, df, tails, alpha)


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


def compact_letters(means: Floats, differ: Mask) -> list[str]:
    """Each mean's letters, with "a" for the lowest, by Piepho's (2004) steps of inserting and absorbing.

    `differ` marks the significant pairs, in the order of `pairs`.
    """
    ranks = np.argsort(np.argsort(means, kind="stable"))
    groups = {frozenset(ranks[~np.isnan(means)].tolist())}
    for pair in sorted(map(sorted, compress(combinations(ranks.tolist(), 2), differ))):
        split = {group for group in groups if group.issuperset(pair)}
        groups -= split
        halves = {group - {rank} for group in split for rank in pair}
        groups |= {half for half in halves if not any(half < other for other in groups | halves)}
        if len(groups) > 20 * len(ascii_letters):
            break
    if len(groups) > len(ascii_letters):
        raise LimitError(f"These means need more than {len(ascii_letters)} letters. Use pairs(), or fewer with at=.")
    lettered = list(zip(ascii_letters, sorted(groups, key=sorted), strict=False))
    return ["".join(letter for letter, group in lettered if rank in group) for rank in ranks]
