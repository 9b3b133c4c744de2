"""Link functions. Each gives the mean, and the logs that densities need, as jets of η."""

from abc import ABC, abstractmethod
from math import prod

import numpy as np
from scipy import special

from ..support import Floats, Mask
from .jets import Jet, expansion_of, where
from .special import LARGEST_EXPONENT, exp, log, log_gumbel_cdf, log_normal_cdf, log_one_minus_exp, softplus


class Link(ABC):
    """η = g(μ).

    `ratio` names the exponential of a difference in η, where that has a meaning. `latent_variance` is that of
    the distribution whose distribution function is the inverse link. A mean is positive for η > `positive_from`.
    """

    name: str
    ratio: str | None = None
    latent_variance: float | None = None
    positive_from = -np.inf

    @property
    def is_unit_free(self) -> bool:
        """Whether a difference in η has none of the response's units."""
        return bool(self.ratio or self.latent_variance)

    def __repr__(self) -> str:
        return f"<{self.name} link>"

    @abstractmethod
    def __call__(self, mean: Floats) -> Floats:
        """η at a mean."""

    @abstractmethod
    def inverse(self, eta: Floats) -> Floats:
        """The mean at η."""

    @abstractmethod
    def log_mean(self, eta: Jet) -> Jet:
        """log μ: NaN where the mean is not positive."""

    def mean(self, eta: Jet) -> Jet:
        return self.log_mean(eta).through(exp)

    def log_complement(self, eta: Jet) -> Jet:
        """log(1 − μ)."""
        return self.log_mean(eta).through(log_one_minus_exp)

    def logs(self, eta: Jet) -> tuple[Jet, Jet]:
        """log μ and log(1 − μ)."""
        return self.log_mean(eta), self.log_complement(eta)

    def log_between(self, lower: Jet, upper: Jet, is_bottom: Mask, is_top: Mask) -> Jet:
        """log[F(u) − F(l)], where F is the inverse link. The masks say where l, and where u, stands for infinity.

        It is F(u) · (1 − F(l)) · (1 − odds(l)/odds(u)), whose factors lose no digits in either tail.
        """
        below_upper, above_lower, log_odds_ratio = self._factors(lower, upper)
        between = where(is_top | is_bottom, 0.0, log_odds_ratio.through(log_one_minus_exp))
        return below_upper * ~is_top + above_lower * ~is_bottom + between

    def _factors(self, lower: Jet, upper: Jet) -> tuple[Jet, Jet, Jet]:
        below_upper, above_upper = self.logs(upper)
        below_lower, above_lower = self.logs(lower)
        return below_upper, above_lower, (below_lower - above_lower) - (below_upper - above_upper)

    def derivatives(self, eta: Floats, order: int) -> list[Floats]:
        """The mean and its derivatives in η, up to the fourth."""
        eta = np.asarray(eta, dtype=float)
        with np.errstate(all="ignore"):
            return [term + np.zeros_like(eta) for term in expansion_of(self.mean)(eta, order)]

    def slope(self, eta: Floats) -> Floats:
        """dμ/dη."""
        return self.derivatives(eta, 1)[1]


class Logit(Link):
    name = "logit"
    ratio = "odds ratio"
    latent_variance = np.pi**2 / 3
    __call__ = staticmethod(special.logit)
    inverse = staticmethod(special.expit)

    def log_mean(self, eta: Jet) -> Jet:
        return -(-eta).through(softplus)

    def log_complement(self, eta: Jet) -> Jet:
        return -eta.through(softplus)

    def logs(self, eta: Jet) -> tuple[Jet, Jet]:
        log_complement = self.log_complement(eta)
        return eta + log_complement, log_complement

    def _factors(self, lower: Jet, upper: Jet) -> tuple[Jet, Jet, Jet]:
        return self.log_mean(upper), self.log_complement(lower), lower - upper


class Probit(Link):
    name = "probit"
    latent_variance = 1.0
    __call__ = staticmethod(special.ndtri)
    inverse = staticmethod(special.ndtr)

    def log_mean(self, eta: Jet) -> Jet:
        return eta.through(log_normal_cdf)

    def log_complement(self, eta: Jet) -> Jet:
        return (-eta).through(log_normal_cdf)


class ComplementaryLogLog(Link):
    name = "cloglog"
    ratio = "hazard ratio"
    latent_variance = np.pi**2 / 6

    def __call__(self, mean: Floats) -> Floats:
        return np.log(-np.log1p(-mean))

    def inverse(self, eta: Floats) -> Floats:
        return -np.expm1(-np.exp(np.minimum(eta, LARGEST_EXPONENT)))

    def log_mean(self, eta: Jet) -> Jet:
        return eta.through(log_gumbel_cdf)

    def log_complement(self, eta: Jet) -> Jet:
        # Kept finite, since a row with no failures multiplies it by zero.
        return -eta.through(lambda x, order: exp(np.minimum(x, LARGEST_EXPONENT / 2), order))


class Log(Link):
    __call__ = staticmethod(np.log)  # type: ignore[assignment]
    inverse = staticmethod(np.exp)  # type: ignore[assignment]

    def __init__(self, ratio: str = "ratio") -> None:
        self.name = "log"
        self.ratio = ratio

    def log_mean(self, eta: Jet) -> Jet:
        return eta


class Power(Link):
    """η = μᵖ."""

    positive_from = 0.0

    def __init__(self, name: str, power: float) -> None:
        self.name = name
        self.power = power

    def __call__(self, mean: Floats) -> Floats:
        return np.power(mean, self.power)

    def inverse(self, eta: Floats) -> Floats:
        return eta if self.power == 1 else np.power(eta, 1 / self.power)

    def log_mean(self, eta: Jet) -> Jet:
        return eta.through(log) * (1 / self.power)

    def mean(self, eta: Jet) -> Jet:
        return eta if self.power == 1 else eta.through(self._powers)

    def _powers(self, eta: Floats, order: int) -> list[Floats | float]:
        exponent = 1 / self.power
        factors = [prod(exponent - step for step in range(n)) for n in range(order + 1)]
        return [factor * eta ** (exponent - n) if factor else 0.0 for n, factor in enumerate(factors)]


LOGIT = Logit()
PROBIT = Probit()
CLOGLOG = ComplementaryLogLog()
IDENTITY = Power("identity", 1.0)
SQRT = Power("sqrt", 0.5)
INVERSE = Power("inverse", -1.0)
INVERSE_SQUARED = Power("inverse_squared", -2.0)
