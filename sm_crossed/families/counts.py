"""Counts: Poisson, with a variance of μ, and overdispersed, with one of μ + μ²/θ or of μ + φμ."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from ..design import Design
from ..support import Floats, Mask
from .family import Dispersed, Family, Law
from .jets import Jet
from .links import IDENTITY, SQRT, Link, Log
from .outcomes import Outcomes, is_fractional, refuse, require_variation
from .special import LOG_ROOT_TWO_PI, exp, expm1, log, log_beta_kernel, log_rising_ratio, softplus, stirling_error

# Beyond this multiple of the mean, SciPy's distribution loses its digits, and is the Poisson anyway.
LARGEST_SIZE = 1e8
POISSON = "the Poisson model: the data show no overdispersion"


class Counts(Family):
    links = (Log("rate ratio"), SQRT, IDENTITY)
    is_discrete = True

    @property
    def eta_bounds(self) -> tuple[float, float]:
        return self.link.positive_from, np.inf

    def observe(self, design: Design) -> tuple[Family, Outcomes]:
        family, rows = super().observe(design)
        return family, rows.with_values(np.rint(rows.values))

    def check(self, name: str, rows: Outcomes) -> None:
        fault = f"The response {name} must hold counts for the {self.name} family"
        refuse(rows.values < 0, rows.values, fault, "A count cannot be negative.")
        advice = "For a rate, model the count with offset(log(exposure)); for positive amounts, use family='gamma'."
        refuse(is_fractional(rows.values), rows.values, fault, advice)
        # Equal counts above zero can be fitted, as with one event a row and an offset for its waiting time.
        if not rows.values.any():
            require_variation(name, rows.values)

    def separable(self, rows: Outcomes) -> tuple[Mask, Mask]:
        can_fall = (rows.values == 0) & (self.eta_bounds[0] == -np.inf)
        return np.zeros_like(can_fall), can_fall

    def start_eta(self, rows: Outcomes) -> Floats:
        return self.link(rows.values + 0.1)


class Poisson(Counts):
    name = "poisson"
    concave_links = ("log", "sqrt", "identity")

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        log_mean = self.link.log_mean(eta)
        if not rows.has_large_counts:
            return log_mean * rows.values - log_mean.through(exp) - rows.log_factorial
        # About a mean of y + 1, with Stirling's formula for Γ(y + 1).
        near = rows.values + 1
        distance = log_mean - np.log(near)
        at_near = -0.5 * np.log(near) - LOG_ROOT_TWO_PI - stirling_error(near, 0)[0]
        return distance * rows.values - distance.through(expm1) * near + at_near

    def law(self, rows: Outcomes, eta: Floats, own: Floats) -> Law:
        return Law(stats.poisson, (self.link.inverse(eta),))

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return self.link.inverse(eta)

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return 2 * special.kl_div(rows.values, self.link.inverse(eta))


class Overdispersed(Counts):
    """A Poisson count whose mean is drawn from a gamma distribution. Its shape is the `size` θ."""

    @abstractmethod
    def size(self, rows: Outcomes, mean: Floats, own: Floats) -> Floats | float: ...

    def log_size_and_ratio(self, log_mean: Jet, other: Jet) -> tuple[Jet, Jet]:
        """log θ and log(μ/θ), from the other predictor."""
        return other, log_mean - other

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        log_mean = self.link.log_mean(eta)
        log_size, log_ratio = self.log_size_and_ratio(log_mean, *others)
        size = log_size.through(exp)
        total = size + rows.values
        if rows.has_large_counts:
            kernel = log_beta_kernel(size.constant(rows.values + 1), size, log_ratio)
            return kernel + (-log_ratio).through(softplus) - total.through(log)
        free_of_mean = log_rising_ratio(log_size, rows.values) - rows.log_factorial
        return log_mean * rows.values - total * log_ratio.through(softplus) + free_of_mean

    def law(self, rows: Outcomes, eta: Floats, own: Floats) -> Law:
        mean = self.link.inverse(eta).clip(1e-300)
        size = np.minimum(self.size(rows, mean, own), LARGEST_SIZE * mean)
        return Law(stats.nbinom, (size, size / (size + mean)))

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        mean = self.link.inverse(eta)
        return mean + mean**2 / self.size(rows, mean, own)

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        mean = self.link.inverse(eta)
        size = self.size(rows, mean, own)
        counts = rows.values
        return 2 * (special.rel_entr(counts, mean) - (counts + size) * np.log1p((counts - mean) / (mean + size)))


class NegativeBinomial(Overdispersed, Dispersed):
    name = "negativebinomial"
    concave_links = ("log",)
    powers = (("theta", 1.0), ("alpha", -1.0))
    limit = (1, POISSON)

    def size(self, rows: Outcomes, mean: Floats, own: Floats) -> Floats:
        return self.dispersion(rows, own)

    def moment_estimate(self, rows: Outcomes, mean: Floats) -> float:
        alpha = rows.weighted_mean((rows.values - mean) ** 2 - mean) / rows.weighted_mean(mean**2)
        return 1 / float(np.clip(alpha, 0.05, 5))


class KnownNegativeBinomial(Overdispersed):
    """With α = 1/θ given, as statsmodels' family has it."""

    name = "negativebinomial"
    concave_links = ("log",)

    def __init__(self, link: Link, alpha: float) -> None:
        super().__init__(link)
        self.alpha = alpha

    def size(self, rows: Outcomes, mean: Floats, own: Floats) -> float:
        return 1 / self.alpha

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        return super().jet(rows, eta, [eta.constant(-np.log(self.alpha))])


class LinearNegativeBinomial(Overdispersed, Dispersed):
    name = "nbinom1"
    powers = (("phi", 1.0),)
    limit = (-1, POISSON)

    def size(self, rows: Outcomes, mean: Floats, own: Floats) -> Floats:
        return mean / self.dispersion(rows, own)

    def log_size_and_ratio(self, log_mean: Jet, other: Jet) -> tuple[Jet, Jet]:
        return log_mean - other, other

    def moment_estimate(self, rows: Outcomes, mean: Floats) -> float:
        phi = rows.weighted_mean((rows.values - mean) ** 2) / rows.weighted_mean(mean) - 1
        return max(phi, 0.1)
