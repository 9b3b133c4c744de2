"""Functions of one variable with their first four derivatives, in forms that hold far into the tails.

Each takes x and the highest order that is wanted, and gives [f(x), f′(x), ...], for `Jet.through`.
"""

from math import factorial, prod
from typing import Any

import numpy as np
from scipy import special

from ..support.arrays import Floats

LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)
# Beyond this, exp overflows or loses its digits.
LARGEST_EXPONENT = 700.0
# Stirling's series Σ cₖ / x²ᵏ⁻¹, and the x from which it is exact to double precision.
STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
STIRLING_FROM = 10
# On more values than this, SciPy's polygamma is slower than a recurrence.
FEW_VALUES = 200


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
    is_small = x < STIRLING_FROM
    if is_small.all():
        return _stirling_error_of_small(x, order)
    result = [_stirling_series(x, n) for n in range(order + 1)]
    if is_small.any():
        for whole, part in zip(result, _stirling_error_of_small(x[is_small], order), strict=True):
            whole[is_small] = part
    return result


def _stirling_error_of_small(x: Floats, order: int) -> list[Floats]:
    return [log_gamma - _stirling_formula(x, n) for n, log_gamma in enumerate(_log_gamma(x, order))]


def _log_gamma(x: Floats, order: int) -> list[Floats]:
    result = [special.gammaln(x)]
    if order >= 1:
        result.append(special.digamma(x))
    if order < 2 or x.size <= FEW_VALUES:
        return result + [(-1) ** n * factorial(n - 1) * special.zeta(n, x) for n in range(2, order + 1)]
    # log Γ(x) = log Γ(x + m) − Σ log(x + j), over j < m.
    shifted = x + STIRLING_FROM
    steps = _log_slopes(np.add.outer(np.arange(STIRLING_FROM), x), order)  # each (m, *x.shape)
    for n in range(2, order + 1):
        result.append(_stirling_formula(shifted, n) + _stirling_series(shifted, n) - steps[n - 1].sum(axis=0))
    return result


def _stirling_formula(x: Floats, n: int) -> Floats:
    """The nth derivative of (x − ½) log x − x + ½ log 2π."""
    if n == 0:
        return (x - 0.5) * np.log(x) - x + LOG_ROOT_TWO_PI
    if n == 1:
        return np.log(x) - 0.5 / x
    return (-1) ** n * factorial(n - 2) * (x + 0.5 * (n - 1)) / _whole_power(x, n)


def _stirling_series(x: Floats, n: int) -> Floats:
    """The series' nth derivative, by Horner's rule."""
    inverse_square = 1 / (x * x)
    total = 0.0
    for k in reversed(range(len(STIRLING_SERIES))):
        power = 2 * k + 1
        total = total * inverse_square + (-1) ** n * prod(range(power, power + n)) * STIRLING_SERIES[k]
    return total / _whole_power(x, n + 1)


def _whole_power(x: Floats, n: int) -> Floats:
    """Several times as fast as `x ** n`."""
    return x if n == 1 else x * _whole_power(x, n - 1)
