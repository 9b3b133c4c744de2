"""Counts whose variance is their mean."""

from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from ..design.assembly import Design
from ..support.types import Floats, Mask
from .checks import require_counts, require_variation
from .family import Family, Law
from .jets import Jet
from .links import IDENTITY, SQRT, Log
from .outcomes import Outcomes
from .special import exp


class Counts(Family):
    """What the Poisson and the negative binomials share."""

    links = (Log("rate ratio"), SQRT, IDENTITY)
    is_discrete = True

    @property
    def eta_bounds(self) -> tuple[float, float]:
        return self.link.positive_from, np.inf

    def observe(self, design: Design) -> tuple[Family, Outcomes]:
        family, rows = super().observe(design)
        return family, rows.with_values(np.rint(rows.values))

    def check(self, name: str, rows: Outcomes) -> None:
        require_counts(name, rows.values, self.name)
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

    @property
    def is_log_concave(self) -> bool:
        return True

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        log_mean = self.link.log_mean(eta)
        return log_mean * rows.values - log_mean.through(exp) - rows.log_factorial

    def law(self, rows: Outcomes, eta: Floats, own: Floats) -> Law:
        return Law(stats.poisson, (self.link.inverse(eta),))

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return self.link.inverse(eta)

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return 2 * special.kl_div(rows.values, self.link.inverse(eta))
