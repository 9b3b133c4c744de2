"""Proportions that are not counts out of a total: variance μ(1 − μ)/(1 + φ)."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from ..support.types import Floats
from .checks import refuse
from .dispersed import Dispersed
from .family import Law
from .jets import Jet
from .links import CLOGLOG, LOGIT, PROBIT
from .outcomes import Outcomes
from .special import LOG_ROOT_TWO_PI, exp, stirling_error


class Beta(Dispersed):
    name = "beta"
    links = (LOGIT, PROBIT, CLOGLOG)
    powers = (("precision", 1.0),)
    is_discrete = False
    eta_bounds = (-np.inf, np.inf)

    def check(self, name: str, rows: Outcomes) -> None:
        values = rows.values
        fault = f"The response {name} must lie strictly between 0 and 1 for the beta family"
        refuse((values < 0) | (values > 1), values, fault, "Divide a percentage by 100.")
        advice = "For counts out of a total, use family='binomial'. To model zeros apart, pass hurdle='~ 1'."
        refuse((values == 0) | (values == 1), values, fault, advice)
        super().check(name, rows)

    def start_eta(self, rows: Outcomes) -> Floats:
        return self.link(rows.values.clip(0.01, 0.99))

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        (log_precision,) = others
        log_mean, log_complement = self.link.logs(eta)
        first = _side(log_mean, log_precision, rows.log_values)
        second = _side(log_complement, log_precision, rows.log_complements)
        return first + second + (log_precision * 0.5 + log_precision.through(exp).through(stirling_error))

    def moment_estimate(self, rows: Outcomes, mean: Floats) -> float:
        share = rows.weighted_mean((rows.values - mean) ** 2) / rows.weighted_mean(mean * (1 - mean))
        return 1 / float(np.clip(share, 1e-10, 0.7)) - 1

    def law(self, rows: Outcomes, eta: Floats, own: Floats) -> Law:
        mean = self.link.inverse(eta).clip(1e-300, 1 - 1e-16)
        precision = self.dispersion(rows, own)
        return Law(stats.beta, (mean * precision, (1 - mean) * precision))

    def draw(self, rows: Outcomes, eta: Floats, own: Floats, generator: np.random.Generator) -> Floats:
        # A draw that rounds to 0 or 1 could not be fitted.
        return super().draw(rows, eta, own, generator).clip(1e-300, 1 - 1e-16)

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        mean = self.link.inverse(eta)
        return mean * (1 - mean) / (1 + self.dispersion(rows, own))


def _side(log_share: Jet, log_precision: Jet, log_value: Floats) -> Jet:
    """What y and its shape μφ add to the log density, with Stirling's formula for Γ. So too 1 − y and (1 − μ)φ."""
    shape = (log_share + log_precision).through(exp)
    kernel = shape * (log_value - log_share) + log_share * 0.5
    return kernel - shape.through(stirling_error) - (log_value + LOG_ROOT_TWO_PI / 2)
