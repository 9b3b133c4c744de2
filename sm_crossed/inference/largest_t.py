"""The chance that the largest of a family's t statistics exceeds a value: Tukey's, and for any correlations."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy import special, stats
from scipy.interpolate import CubicSpline

from ..support.types import Floats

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


def tukey_p(t: Floats, count: int, df: Floats) -> Floats:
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
