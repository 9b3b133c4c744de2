"""Functions of one variable with their first four derivatives, in forms that hold far into the tails.

Each takes x and the highest order that is wanted, and gives [f(x), f′(x), ...], for `Jet.through`.
The ratio of gamma functions in the negative binomial and beta-binomial densities is built from them.
"""

from functools import partial
from math import comb, factorial, prod
from typing import Any

import numpy as np
from scipy import special

from ..support import Floats
from .jets import Jet, expansion_of, where

LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)
# Beyond this, exp overflows or loses its digits.
LARGEST_EXPONENT = 700.0
# Stirling's series Σ cₖ / x²ᵏ⁻¹, and the x from which it is exact to double precision.
STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
STIRLING_FROM = 10
# Row n has the coefficients of the series' nth derivative.
_SERIES_SLOPES = np.array(
    [[(-1) ** n * prod(range(2 * k + 1, 2 * k + 1 + n)) * c for k, c in enumerate(STIRLING_SERIES)] for n in range(5)]
)

LONGEST_TABLE = 2000
# A row's terms are added one by one up to this count, if most rows have few.
MOST_TERMS = 40
MOST_MEAN_TERMS = 7
_LOG_STEPS = np.log(np.arange(1, MOST_TERMS))


def exp(x: Floats, order: int) -> list[Floats]:
    return [np.exp(x)] * (order + 1)


def expm1(x: Floats, order: int) -> list[Floats]:
    return [np.expm1(x), *exp(x, order)[1:]]


def log(x: Floats, order: int) -> list[Floats]:
    return [np.log(x), *_log_slopes(x, order)]


def log1p(x: Floats, order: int) -> list[Floats]:
    return [np.log1p(x), *_log_slopes(1 + x, order)]


def _log_slopes(x: Floats, order: int) -> list[Floats]:
    slopes = [1 / x] if order else []
    for n in range(1, order):
        slopes.append(-n * slopes[-1] * slopes[0])
    return slopes


def softplus(x: Floats, order: int) -> list[Floats]:
    """log(1 + eˣ), whose slope is the logistic function."""
    odds = np.exp(np.minimum(x, LARGEST_EXPONENT))
    result = [np.maximum(np.log1p(odds), x)]
    if order >= 1:
        complement = 1 / (1 + odds)
        probability = odds * complement
        result.append(probability)
    if order >= 2:
        variance = probability * complement
        result.append(variance)
    if order >= 3:
        result.append(variance * (complement - probability))
    if order >= 4:
        result.append(variance * (1 - 6 * variance))
    return result


def log_one_minus_exp(x: Floats, order: int) -> list[Floats]:
    """log(1 − eˣ), for negative x."""
    complement = -np.expm1(x)
    result = [np.log(complement)]
    if order >= 1:
        odds = np.exp(x) / complement
        result.append(-odds)
    if order >= 2:
        curvature = -odds / complement
        result.append(curvature)
    if order >= 3:
        result.append(curvature * (1 + 2 * odds))
    if order >= 4:
        result.append(curvature * (1 - 6 * curvature))
    return result


def log_normal_cdf(x: Floats, order: int) -> list[Floats]:
    value = special.log_ndtr(x)
    if order == 0:
        return [value]
    slope = np.sqrt(2 / np.pi) / special.erfcx(-np.sqrt(0.5) * x)
    return [value, *_log_cdf_slopes(slope, (-x, -1.0, 0.0), order)]


def log_gumbel_cdf(x: Floats, order: int) -> list[Floats]:
    """log(1 − exp(−eˣ)), which tends to x on the left."""
    rate = np.exp(np.clip(x, -LARGEST_EXPONENT, LARGEST_EXPONENT))
    value = np.log(-np.expm1(-rate)) + np.minimum(x + LARGEST_EXPONENT, 0)
    if order == 0:
        return [value]
    return [value, *_log_cdf_slopes(rate / np.expm1(rate), (1 - rate, -rate, -rate), order)]


def _log_cdf_slopes(slope: Floats, density: tuple[Any, Any, Any], order: int) -> list[Floats]:
    """The derivatives of log F, from its slope f / F and the first three derivatives of log f."""
    slopes: list[Any] = [slope]
    of_ratio = []  # The derivatives of log(f / F), by which Leibniz's rule multiplies those of f / F.
    for n in range(order - 1):
        of_ratio.append(density[n] - slopes[n])
        slopes.append(sum(comb(n, k) * slopes[n - k] * of_ratio[k] for k in range(n + 1)))
    return slopes


def stirling_error(x: Floats, order: int) -> list[Floats]:
    """log Γ(x) less Stirling's formula. Densities that are written with it lose no digits at a large x."""
    flat = x.ravel()
    is_small = flat < STIRLING_FROM
    if is_small.all():
        result = _stirling_error_of_small(flat, order)
    else:
        result = _stirling_series(flat, order)
        if is_small.any():
            result[:, is_small] = _stirling_error_of_small(flat[is_small], order)
    return list(result.reshape(-1, *x.shape))


def _stirling_error_of_small(x: Floats, order: int) -> Floats:
    """The derivatives (order + 1 × values) of log Γ, less those of (x − ½) log x − x + ½ log 2π."""
    result = np.empty((order + 1, len(x)))
    log_x = np.log(x)
    result[0] = special.gammaln(x) - (x - 0.5) * log_x + x - LOG_ROOT_TWO_PI
    if order >= 1:
        result[1] = special.digamma(x) - log_x + 0.5 / x
    if order >= 2:
        # log Γ(x) = log Γ(x + m) − Σ log(x + j), over j < m. SciPy's polygamma is several times as slow.
        shifted = x + STIRLING_FROM
        inverses = 1 / np.add.outer(np.arange(STIRLING_FROM), x)  # m × values
        powers = inverses
        result[2:] = _stirling_series(shifted, order)[2:]
        for n in range(2, order + 1):
            powers = powers * inverses
            # The change in the nth derivative of Stirling's formula, over (−1)ⁿ (n − 2)!.
            formulas = (shifted + 0.5 * (n - 1)) / shifted**n - (x + 0.5 * (n - 1)) / x**n
            result[n] += (-1) ** n * (factorial(n - 2) * formulas + factorial(n - 1) * powers.sum(axis=0))
    return result


def _stirling_series(x: Floats, order: int) -> Floats:
    """The series and its derivatives (order + 1 × values), which share their powers of 1/x."""
    inverse = 1 / x
    inverse_square = inverse * inverse
    powers = np.empty((len(STIRLING_SERIES), len(x)))
    powers[0] = inverse
    for k in range(1, len(powers)):
        np.multiply(powers[k - 1], inverse_square, out=powers[k])
    result = _SERIES_SLOPES[: order + 1] @ powers
    for n in range(1, order + 1):
        result[n:] *= inverse
    return result


def log_beta_kernel(first: Jet, second: Jet, logit: Jet) -> Jet:
    """log[pᵃ (1 − p)ᵇ / B(a, b)] at the `logit` of p, as its peak less the fall from there (Loader, 2000).

    The plain terms are as large as a and b, and cancel. These are small wherever the density is not negligible.
    """
    total = first + second
    log_first, log_second, log_total = (each.through(log) for each in (first, second, total))
    corrections = total.through(stirling_error) - first.through(stirling_error) - second.through(stirling_error)
    peak = (log_first + log_second - log_total) * 0.5 - LOG_ROOT_TWO_PI + corrections
    # The fall is symmetric in a and b, and keeps its digits from the side of the smaller.
    is_first = first.value < second.value
    distance = (logit - log_first + log_second) * np.where(is_first, 1.0, -1.0)
    share = (where(is_first, log_first, log_second) - log_total).through(exp)
    return peak + where(is_first, first, second) * distance - total * (share * distance.through(expm1)).through(log1p)


def log_rising_ratio(log_size: Jet, counts: Floats) -> Jet:
    """log[Γ(θ + y) / (Γ(θ) θʸ)] = Σ log(1 + j/θ) over j < y. It tends to zero, stably, as θ grows."""
    if log_size.value.shape[-1] == 1 and counts.max() <= LONGEST_TABLE:
        return log_size.through(partial(_from_table, counts))
    if counts.mean() > MOST_MEAN_TERMS:
        return log_size.through(expansion_of(partial(_from_stirling, counts)))
    return log_size.through(partial(_for_each_row, counts))


def _for_each_row(counts: Floats, log_size: Floats, order: int) -> list[Floats]:
    """Counts of 0 and 1 have no terms, and those of other small counts are quicker to add than Stirling's series."""
    counts, log_size = np.broadcast_arrays(counts, log_size)
    result = np.zeros((order + 1, *counts.shape))
    is_large = counts > MOST_TERMS
    if is_large.any():
        result[:, is_large] = expansion_of(partial(_from_stirling, counts[is_large]))(log_size[is_large], order)
    is_small = (counts > 1) & ~is_large
    if is_small.any():
        result[:, is_small] = _from_terms(counts[is_small], log_size[is_small], order)
    return list(result)


def _from_terms(counts: Floats, log_size: Floats, order: int) -> list[Floats]:
    lengths = counts.astype(np.intp) - 1
    starts = lengths.cumsum() - lengths
    steps = np.arange(lengths.sum()) - starts.repeat(lengths)  # Each row's j − 1, end to end.
    terms = softplus(_LOG_STEPS[steps] - log_size.repeat(lengths), order)
    return [(-1) ** n * np.add.reduceat(term, starts) for n, term in enumerate(terms)]


def _from_table(counts: Floats, log_size: Floats, order: int) -> list[Floats]:
    """All rows share θ, so the sums are made once, and each row looks its own up."""
    positions = counts.astype(np.intp)
    # Entry y of the table adds the term j = y − 1. The first two add nothing, as log 0 makes them.
    steps = np.maximum(np.arange(-1, positions.max()), 0)
    result = []
    for n, terms in enumerate(softplus(np.log(steps) - log_size, order)):
        table = np.cumsum(-terms if n % 2 else terms, axis=-1)  # (..., largest count + 1)
        result.append(look_up(table, positions))
    return result


def _from_stirling(counts: Floats, log_size: Jet) -> Jet:
    size = log_size.through(exp)
    total = size + counts
    log_growth = ((-log_size).through(exp) * counts).through(log1p)
    corrections = total.through(stirling_error) - size.through(stirling_error)
    return (total - 0.5) * log_growth - counts + corrections


def look_up(table: Floats, positions: Floats) -> Floats:
    """Each row's entry of a table (..., entries), where either may have batch axes."""
    batch = np.broadcast_shapes(table.shape[:-1], positions.shape[:-1])
    table = np.broadcast_to(table, (*batch, table.shape[-1]))
    return np.take_along_axis(table, np.broadcast_to(positions, (*batch, positions.shape[-1])), axis=-1)
