"""Normal errors about a mean that may have a link."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from ..support.errors import DataError
from ..support.types import Floats
from .dispersed import Dispersed
from .family import Law
from .jets import Jet
from .links import IDENTITY, INVERSE, Log
from .outcomes import Outcomes
from .special import LOG_ROOT_TWO_PI, exp


class Gaussian(Dispersed):
    name = "gaussian"
    links = (IDENTITY, Log(), INVERSE)
    powers = (("sigma", 1.0), ("dispersion", 2.0))
    is_discrete = False
    eta_bounds = (-np.inf, np.inf)

    @property
    def is_log_concave(self) -> bool:
        return self.link is IDENTITY

    def check(self, name: str, rows: Outcomes) -> None:
        super().check(name, rows)
        if self.link.name == "log" and rows.values.max() <= 0:
            raise DataError(f"The log link gives positive means, but the response {name} is never above 0.")

    def start_eta(self, rows: Outcomes) -> Floats:
        if self.link is IDENTITY:
            return rows.values
        # These links cannot cross zero, so keep to the side where the data are.
        sign = -1.0 if self.link is INVERSE and rows.values.mean() < 0 else 1.0
        return self.link(sign * np.maximum(sign * rows.values, 0.1 * np.abs(rows.values).mean()))

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        (log_sigma,) = others
        error = self.link.mean(eta) - rows.values
        half_precision = (log_sigma * -2.0).through(exp) * 0.5
        return (-log_sigma - LOG_ROOT_TWO_PI) - error * error * half_precision

    def moment_estimate(self, rows: Outcomes, mean: Floats) -> float:
        return max(np.sqrt(rows.weighted_mean((rows.values - mean) ** 2)), 1e-8 * rows.values.std())

    def law(self, rows: Outcomes, eta: Floats, own: Floats) -> Law:
        return Law(stats.norm, (self.link.inverse(eta), self.dispersion(rows, own)))

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return self.dispersion(rows, own) ** 2 * np.ones_like(eta)

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return (rows.values - self.link.inverse(eta)) ** 2
