"""Positive amounts whose SD is in proportion to their mean: variance μ²/shape."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from ..support.types import Floats
from .checks import require_positive, require_variation
from .dispersed import Dispersed
from .family import Law
from .jets import Jet
from .links import IDENTITY, INVERSE, Link, Log
from .outcomes import Outcomes
from .special import LOG_ROOT_TWO_PI, exp, stirling_error


class Positive(Dispersed):
    """What the gamma and the inverse Gaussian share."""

    links: tuple[Link, ...] = (Log(), IDENTITY, INVERSE)
    is_discrete = False

    @property
    def eta_bounds(self) -> tuple[float, float]:
        return self.link.positive_from, np.inf

    def check(self, name: str, rows: Outcomes) -> None:
        require_positive(name, rows.values, self.name)
        require_variation(name, rows.values)

    def start_eta(self, rows: Outcomes) -> Floats:
        return self.link(rows.values)


class Gamma(Positive):
    name = "gamma"
    powers = (("shape", 1.0), ("dispersion", -1.0), ("sigma", -0.5))

    @property
    def is_log_concave(self) -> bool:
        return self.link is not IDENTITY

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        (log_shape,) = others
        shape = log_shape.through(exp)
        log_ratio = rows.log_values - self.link.log_mean(eta)
        normalising = log_shape * 0.5 - shape.through(stirling_error) - LOG_ROOT_TWO_PI
        return shape * (log_ratio - log_ratio.through(exp) + 1.0) + normalising - rows.log_values

    def moment_estimate(self, rows: Outcomes, mean: Floats) -> float:
        # The mean deviance, unlike Pearson's statistic, is not ruled by the largest value.
        ratio = rows.values / mean
        deviance = max(2 * rows.weighted_mean(ratio - 1 - np.log(ratio)), 1e-10)
        return (6 + 2 * deviance) / (deviance * (6 + deviance))

    def law(self, rows: Outcomes, eta: Floats, own: Floats) -> Law:
        shape = self.dispersion(rows, own)
        return Law(stats.gamma, (shape, 0.0, self.link.inverse(eta) / shape))

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return self.link.inverse(eta) ** 2 / self.dispersion(rows, own)

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        ratio = rows.values / self.link.inverse(eta)
        return 2 * (ratio - 1 - np.log(ratio))
