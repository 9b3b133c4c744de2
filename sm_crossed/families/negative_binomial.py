"""Overdispersed counts, with a variance of μ + μ²/θ or of μ + φμ."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from ..support.types import Floats
from .dispersed import Dispersed
from .family import Law
from .jets import Jet
from .links import Link
from .outcomes import Outcomes
from .poisson import Counts
from .rising import log_rising_ratio
from .special import exp, softplus

# Beyond this multiple of the mean, SciPy's distribution loses its digits, and is the Poisson anyway.
LARGEST_SIZE = 1e8
POISSON = "the Poisson model: the data show no overdispersion"


class Overdispersed(Counts):
    """A Poisson count whose mean is drawn from a gamma distribution. Its shape is the `size` θ."""

    @abstractmethod
    def size(self, rows: Outcomes, mean: Floats, own: Floats) -> Floats | float: ...

    def jet_at_size(self, rows: Outcomes, log_mean: Jet, log_size: Jet, log_ratio: Jet) -> Jet:
        """`log_ratio` is log(μ/θ)."""
        total = log_size.through(exp) + rows.values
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
    powers = (("theta", 1.0), ("alpha", -1.0))
    limit = (1, POISSON)

    @property
    def is_log_concave(self) -> bool:
        return self.link.name == "log"

    def size(self, rows: Outcomes, mean: Floats, own: Floats) -> Floats:
        return self.dispersion(rows, own)

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        (log_size,) = others
        log_mean = self.link.log_mean(eta)
        return self.jet_at_size(rows, log_mean, log_size, log_mean - log_size)

    def moment_estimate(self, rows: Outcomes, mean: Floats) -> float:
        alpha = rows.weighted_mean((rows.values - mean) ** 2 - mean) / rows.weighted_mean(mean**2)
        return 1 / float(np.clip(alpha, 0.05, 5))


class KnownNegativeBinomial(Overdispersed):
    """With α = 1/θ given, as statsmodels' family has it."""

    name = "negativebinomial"

    def __init__(self, link: Link, alpha: float) -> None:
        super().__init__(link)
        self.alpha = alpha

    @property
    def is_log_concave(self) -> bool:
        return self.link.name == "log"

    def size(self, rows: Outcomes, mean: Floats, own: Floats) -> float:
        return 1 / self.alpha

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        log_size = Jet({(): -np.log([self.alpha])}, eta.orders)
        log_mean = self.link.log_mean(eta)
        return self.jet_at_size(rows, log_mean, log_size, log_mean - log_size)


class LinearNegativeBinomial(Overdispersed, Dispersed):
    name = "nbinom1"
    powers = (("phi", 1.0),)
    limit = (-1, POISSON)

    def size(self, rows: Outcomes, mean: Floats, own: Floats) -> Floats:
        return mean / self.dispersion(rows, own)

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        (log_phi,) = others
        log_mean = self.link.log_mean(eta)
        return self.jet_at_size(rows, log_mean, log_mean - log_phi, log_phi)

    def moment_estimate(self, rows: Outcomes, mean: Floats) -> float:
        phi = rows.weighted_mean((rows.values - mean) ** 2) / rows.weighted_mean(mean) - 1
        return max(phi, 0.1)
