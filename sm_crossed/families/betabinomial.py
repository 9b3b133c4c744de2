"""Successes out of trials whose probability varies between rows: variance μ(1 − μ)(φ + n) / (n(φ + 1))."""

from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from ..support.errors import DataError
from ..support.types import Floats
from .binomial import Trials, proportion_variance
from .dispersed import Dispersed
from .family import Law
from .jets import Jet
from .links import CLOGLOG, LOGIT, PROBIT
from .outcomes import Outcomes
from .rising import log_rising_ratio

# Beyond this, SciPy's distribution loses its digits, and is the binomial anyway.
LARGEST_PRECISION = 1e8
# SciPy sums the probabilities of all lower counts. Beyond this many trials an integral is quicker.
MOST_SUMMED = 200
_NODES, _WEIGHTS = special.roots_hermitenorm(32)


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

    def cdf(self, rows: Outcomes, eta: Floats, own: Floats, values: Floats) -> Floats:
        trials, first, second, values = np.broadcast_arrays(*self.law(rows, eta, own).arguments, np.floor(values))
        is_long = (trials > MOST_SUMMED) & (values >= 0) & (values < trials)
        found = stats.betabinom.cdf(np.where(is_long, 0, values), trials, first, second)
        # There are at most k successes if the probability is below the (k + 1)th lowest of n uniform numbers.
        order_statistic = np.array([values + 1, trials - values])[:, is_long]
        found[is_long] = _chance_of_less(np.array([first, second])[:, is_long], order_statistic)
        return found

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        precision = self.dispersion(rows, own)
        return proportion_variance(self.link, rows, eta) * (precision + rows.trials_or_one) / (precision + 1)


def _chance_of_less(left: Floats, right: Floats) -> Floats:
    """P(L < R) for independent beta variables, each given by its shapes (2 × rows).

    The wider one's distribution function is smooth over the narrower one, whose normal scores are the nodes.
    """
    is_left_wider = special.polygamma(1, left).sum(axis=0) > special.polygamma(1, right).sum(axis=0)  # As logits.
    # L < R whenever 1 − R < 1 − L, and a complement has its shapes swapped.
    wide = np.where(is_left_wider, left, right[::-1])
    narrow = np.where(is_left_wider, right, left[::-1])
    quantiles = special.betaincinv(*narrow, special.ndtr(_NODES)[:, None])  # nodes × rows
    return np.average(special.betainc(*wide, quantiles), axis=0, weights=_WEIGHTS)
