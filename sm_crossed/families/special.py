"""Functions of one variable with their first four derivatives, in forms that hold far into the tails.

Each takes x and the highest order that is wanted, and gives [f(x), f′(x), ...], for `Jet.through`.
"""

from math import factorial, prod
from typing import Any

import numpy as np
from scipy import special

from ..support.types import Floats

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


def exp(x: Floats, order: int) -> list[Floats]:
    return [np.exp(x)] * (order + 1)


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
    slopes = [slope]
    if order >= 2:
        first = density[0] - slope
        slopes.append(slope * first)
    if order >= 3:
        second = density[1] - slopes[1]
        slopes.append(slopes[1] * first + slope * second)
    if order >= 4:
        third = density[2] - slopes[2]
        slopes.append(slopes[2] * first + 2 * slopes[1] * second + slope * third)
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
            formulas = _formula_slope(shifted, n) - _formula_slope(x, n)
            result[n] += (-1) ** n * (factorial(n - 2) * formulas + factorial(n - 1) * powers.sum(axis=0))
    return result


def _formula_slope(x: Floats, n: int) -> Floats:
    """The nth derivative of Stirling's formula, from the second on, over (−1)ⁿ (n − 2)!."""
    return (x + 0.5 * (n - 1)) / _whole_power(x, n)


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


def _whole_power(x: Floats, n: int) -> Floats:
    """Several times as fast as `x ** n`."""
    return x if n == 1 else x * _whole_power(x, n - 1)
