"""Positive amounts with a long right tail: variance φμ³."""

from collections.abc import Sequence

from scipy import stats

from ..support.types import Floats
from .family import Law
from .gamma import Positive
from .jets import Jet
from .links import INVERSE_SQUARED
from .outcomes import Outcomes
from .special import LOG_ROOT_TWO_PI, exp


class InverseGaussian(Positive):
    name = "inversegaussian"
    links = (*Positive.links, INVERSE_SQUARED)
    powers = (("dispersion", 1.0), ("shape", -1.0))

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        (log_dispersion,) = others
        error = (rows.log_values - self.link.log_mean(eta)).through(exp) - 1.0
        precision = (-log_dispersion).through(exp) * (0.5 / rows.values)
        normalising = log_dispersion * -0.5 - (LOG_ROOT_TWO_PI + 1.5 * rows.log_values)
        return normalising - error * error * precision

    def moment_estimate(self, rows: Outcomes, mean: Floats) -> float:
        deviance = rows.weighted_mean((rows.values / mean - 1) ** 2 / rows.values)
        return max(deviance, 1e-10 / rows.weighted_mean(rows.values))

    def law(self, rows: Outcomes, eta: Floats, own: Floats) -> Law:
        dispersion = self.dispersion(rows, own)
        return Law(stats.invgauss, (self.link.inverse(eta) * dispersion, 0.0, 1 / dispersion))

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return self.dispersion(rows, own) * self.link.inverse(eta) ** 3

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return (rows.values / self.link.inverse(eta) - 1) ** 2 / rows.values
