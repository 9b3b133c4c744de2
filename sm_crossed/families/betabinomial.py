"""Successes out of trials whose probability varies between rows: variance μ(1 − μ)(φ + n) / (n(φ + 1))."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from ..support.arrays import Floats
from ..support.errors import DataError
from .binomial import Trials, proportion_variance
from .dispersed import Dispersed
from .family import Law
from .jets import Jet
from .links import CLOGLOG, LOGIT, PROBIT
from .outcomes import Outcomes
from .rising import log_rising_ratio

# Beyond this, SciPy's distribution loses its digits, and is the binomial anyway.
LARGEST_PRECISION = 1e8


class BetaBinomial(Trials, Dispersed):
    name = "betabinomial"
    links = (LOGIT, PROBIT, CLOGLOG)
    powers = (("precision", 1.0),)
    limit = (1, "the binomial model: the data show no overdispersion")

    def check(self, name: str, rows: Outcomes) -> None:
        if not self.allows_row_effects(rows):
            raise DataError(
                f"The response {name} has one trial a row, which cannot show overdispersion. Use family='binomial', "
                "or give cbind(successes, failures), or a proportion with its trials as weights=."
            )
        super().check(name, rows)

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        (log_precision,) = others
        log_mean, log_complement = self.link.logs(eta)
        binomial = log_mean * rows.values + log_complement * rows.failures + rows.log_choose
        successes = log_rising_ratio(log_mean + log_precision, rows.values)
        failures = log_rising_ratio(log_complement + log_precision, rows.failures)
        trials = log_rising_ratio(log_precision, np.atleast_1d(rows.trials_or_one))
        return binomial + successes + failures - trials

    def moment_estimate(self, rows: Outcomes, mean: Floats) -> float:
        trials = rows.trials_or_one
        binomial = trials * mean * (1 - mean)
        excess = rows.weighted_mean((rows.values - trials * mean) ** 2 - binomial)
        correlation = excess / rows.weighted_mean(binomial * (trials - 1))
        return 1 / float(np.clip(correlation, 0.02, 0.5)) - 1

    def law(self, rows: Outcomes, eta: Floats, own: Floats) -> Law:
        mean = self.link.inverse(eta).clip(1e-300, 1 - 1e-16)
        precision = np.minimum(self.dispersion(rows, own), LARGEST_PRECISION)
        trials = np.asarray(rows.trials_or_one, dtype=np.int64)
        return Law(stats.betabinom, (trials, mean * precision, (1 - mean) * precision))

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        precision = self.dispersion(rows, own)
        return proportion_variance(self.link, rows, eta) * (precision + rows.trials_or_one) / (precision + 1)
