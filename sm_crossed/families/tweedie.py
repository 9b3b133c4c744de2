"""Amounts with exact zeros: the sum of a Poisson number of gamma variables, with variance φμᵖ for 1 < p < 2.

The number has the mean λ = μ²⁻ᵖ/(φ(2 − p)), and each variable has the shape α = (2 − p)/(p − 1).
"""

from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from ..support import Floats, Mask
from .continuous import Positive
from .family import Limit, Reported
from .jets import Jet, where
from .outcomes import Outcomes, refuse, require_variation
from .special import LOG_ROOT_TWO_PI, exp, expm1, log, softplus, stirling_error

# The density is a series over the number of variables. It equals the integral of its terms once they have this
# variance, and once the first is so many units of log below the largest.
SMOOTH_VARIANCE = 1.5
CLEAR_OF_FIRST = 30
# Only a power within about 0.001 of 1 needs more. The density is then a row of spikes.
MOST_TERMS = 2000
_NODES, _WEIGHTS = (each[:, None] for each in special.roots_hermitenorm(10))


class Tweedie(Positive):
    """The other predictors are log φ and logit(p − 1), which is −log α, as in glmmTMB."""

    name = "tweedie"
    concave_links = ("log",)
    powers = (("dispersion", 1.0),)
    shapes = ("logit(power - 1)",)
    point_masses = (0.0,)
    takes_zero_part = False

    def check(self, name: str, rows: Outcomes) -> None:
        refuse(rows.values < 0, rows.values, f"The response {name} cannot be negative for the tweedie family")
        require_variation(name, rows.values)

    def separable(self, rows: Outcomes) -> tuple[Mask, Mask]:
        can_fall = (rows.values == 0) & (self.link.name == "log")
        return np.zeros_like(can_fall), can_fall

    def reported(self, rows: Outcomes, own: Floats) -> list[Reported]:
        above_one = float(special.expit(own[-1]))
        slope = above_one * (1 - above_one) / (1 + above_one)
        return [*super().reported(rows, own), Reported("power", 1 + above_one, len(own) - 1, slope)]

    def limits(self, rows: Outcomes) -> tuple[Limit, ...]:
        return (self.shape_limit(rows, 0, 1, "the gamma model: the power is 2"),) if rows.values.all() else ()

    def start_eta(self, rows: Outcomes) -> Floats:
        return self.link(rows.values + 0.1 * rows.values.mean())

    def moment_estimate(self, rows: Outcomes, mean: Floats) -> float:
        """The mean deviance at a power of 1.5."""
        deviance = 4 * rows.weighted_mean((np.sqrt(rows.values) - np.sqrt(mean)) ** 2 / np.sqrt(mean))
        return max(deviance, 1e-10 * np.sqrt(mean.mean()))

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        """The log density where μ = y, less the deviance over 2φ. A zero's terms are taken about ½."""
        constant, below_two, of_rising, of_falling = rows.remembered(_apart_from_mean, others)
        distance = self.link.log_mean(eta) - rows.without_zeros.log_values
        rising = distance * below_two
        return constant - of_rising * rising.through(expm1) - of_falling * (rising - distance).through(expm1)

    def _compound(self, rows: Outcomes, eta: Floats, own: Floats) -> tuple[Floats, Floats, Floats]:
        """λ, α and the gamma variables' scale."""
        mean = self.link.inverse(eta)
        logit = self.predictors(rows, own)[1]
        below_two = special.expit(-logit)
        rate = mean**below_two / (self.dispersion(rows, own) * below_two)
        return rate, np.exp(-logit), mean * np.exp(logit) / rate

    def zero_probability(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return np.exp(-self._compound(rows, eta, own)[0])

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return self.dispersion(rows, own) * self.link.inverse(eta) ** (1 + special.expit(own[..., -1:]))

    def kurtosis(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        rate, shape, _ = self._compound(rows, eta, own)
        return 3 + (shape + 2) * (shape + 3) / (rate * shape * (shape + 1))

    def draw(self, rows: Outcomes, eta: Floats, own: Floats, generator: np.random.Generator) -> Floats:
        rate, shape, scale = self._compound(rows, eta, own)
        return generator.gamma(generator.poisson(rate) * shape, scale)

    def cdf(self, rows: Outcomes, eta: Floats, own: Floats, values: Floats) -> Floats:
        """Where the terms change slowly with the number of variables, evenly spaced ones stand for them all."""
        rate, shape, scale = self._compound(rows, eta, own)
        reach = 9 * np.sqrt(rate) + 10
        first = np.floor(rate - reach).clip(0)
        stride = np.floor(np.sqrt(rate / (1 + shape)) / 3).clip(1)
        below = total = np.zeros(())
        for step in range(int(np.max((rate + reach - first) / stride)) + 1):
            number = first + step * stride
            chance = stats.poisson.pmf(number, rate)
            below = below + chance * np.where(number > 0, special.gammainc(number * shape, values / scale), 1)
            total = total + chance
        return np.where(values < 0, 0, below / total)

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        single = Outcomes(rows.values, submodels=rows.submodels)
        at_peak = self.log_density(single, self.link(rows.without_zeros.values), own) * (rows.values > 0)
        return 2 * self.dispersion(rows, own) * (at_peak - self.log_density(single, eta, own))


def _apart_from_mean(rows: Outcomes, log_dispersion: Jet, logit: Jet) -> list[Jet]:
    """The log density where μ = y; 2 − p; and λ and λα there. Rows that share a value and a φ share the work."""
    values, places = rows.values, np.arange(len(rows))
    if values.ndim == 1 and log_dispersion.value.shape[-1] == 1:
        values, places = np.unique(values, return_inverse=True)
    is_zero = values == 0
    log_values = np.log(np.where(is_zero, 0.5, values))
    log_below_two = -logit.through(softplus)
    below_two = log_below_two.through(exp)
    log_rate = below_two * log_values - log_below_two - log_dispersion
    rate = log_rate.through(exp)
    # The series runs along the axis before the rows'.
    series = _log_series(*(each.map(lambda term: term[..., None, :]) for each in (log_rate, -logit)))
    peak = series.map(lambda term: term[..., 0, :]) - logit * 0.5 - (log_values + 2 * LOG_ROOT_TWO_PI)
    by_value = where(is_zero, -rate, peak), rate, rate * (-logit).through(exp) * ~is_zero
    constant, of_rising, of_falling = (each.map(lambda term: term[..., places]) for each in by_value)
    return [constant, below_two, of_rising, of_falling]


def _log_series(log_rate: Jet, log_shape: Jet) -> Jet:
    """log Σⱼ exp[(1 + α)(j − λ − j log(j/λ)) − s(j) − s(jα)], where s is the error of Stirling's formula."""
    rate = log_rate.through(exp)
    shape = log_shape.through(exp)
    depth = rate * (shape + 1.0)
    is_smooth = (rate.value > SMOOTH_VARIANCE * (1 + shape.value)) & (depth.value > CLEAR_OF_FIRST)

    def corrections(number: Jet) -> Jet:
        return number.through(stirling_error) + (number * shape).through(stirling_error)

    largest = np.where(is_smooth, 0, rate.value + 8 * np.sqrt(rate.value / (1 + shape.value))) + 12
    is_short = largest < MOST_TERMS
    counts = np.arange(1.0, largest.max(where=is_short, initial=2))[:, None]
    terms = (log_rate + (1 - np.log(counts))) * ((shape + 1.0) * counts) - corrections(rate.constant(counts))
    summed = _log_sum(terms) - depth + np.where(is_short, 0, np.nan)
    if not is_smooth.any():
        return summed
    # The terms are nearly normal in √j. Nodes that move with λ keep the derivatives from cancelling.
    spacing = 0.5 / np.sqrt(depth.value)
    roots = 1 + spacing * _NODES
    fall = (roots - 1) * (roots + 1) - 2 * roots**2 * np.log(roots)
    log_weights = np.log(2 * spacing * roots * _WEIGHTS) + _NODES**2 / 2
    return where(is_smooth, _log_sum(depth * fall - corrections(rate * roots**2) + log_weights) + log_rate, summed)


def _log_sum(terms: Jet) -> Jet:
    largest = terms.value.max(axis=-2, keepdims=True)
    return (terms - largest).through(exp).map(lambda term: term.sum(axis=-2, keepdims=True)).through(log) + largest
