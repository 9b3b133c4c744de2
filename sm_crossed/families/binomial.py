"""Successes out of trials, with or without overdispersion, and binary responses."""

from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from ..design import Design, examples
from ..support import DataError, Floats, Indices, Mask
from .family import Dispersed, Family, Law, predictors_of
from .jets import Jet
from .links import CLOGLOG, LOGIT, PROBIT, Log
from .outcomes import Outcomes, Pooled, distinct_rows, is_fractional, refuse
from .special import exp, log, log_beta_kernel, log_rising_ratio, softplus

# Beyond this, SciPy's distribution loses its digits, and is the binomial anyway.
LARGEST_PRECISION = 1e8
# SciPy sums the probabilities of all lower counts. Beyond this many trials an integral is quicker.
MOST_SUMMED = 200
_NODES, _WEIGHTS = special.roots_hermitenorm(32)


class Trials(Family):
    """What the binomial and the beta-binomial share: the forms of their response."""

    is_discrete = True

    def observe(self, design: Design) -> tuple[Family, Outcomes]:
        name = design.recipe.response_name
        levels = design.recipe.response_levels
        if levels is not None and len(levels) > 2:
            raise DataError(
                f"The response {name} has {len(levels):,} labels ({examples(levels.tolist())}), and the {self.name} "
                f"family takes two. Name the success, as in I({name} == {levels.tolist()[-1]!r}), "
                "or use family='ordinal' for ordered labels."
            )
        if levels is not None and np.ptp(design.response) == 0:
            label = levels.tolist()[int(design.response[0])]
            raise DataError(f"The response {name} is {label!r} in every fitted row: there is nothing to explain.")
        if design.trials is None:
            _check_proportions(name, design.response, design.weights)
        else:
            for counts in (design.response, design.trials - design.response):
                fault = f"The response {name} must hold counts of successes and of failures"
                refuse(counts < 0, counts, fault, "The second column is the failures, not the trials.")
                refuse(is_fractional(counts), counts, fault)
        return super().observe(design)

    def outcomes(self, design: Design) -> Outcomes:
        submodels = predictors_of(design)
        if design.trials is not None:
            return Outcomes(np.rint(design.response), np.rint(design.trials), design.weights, submodels)
        trials = _weights_as_trials(design)
        if trials is not None:
            return Outcomes(np.rint(design.response * trials), trials, None, submodels)
        return Outcomes(design.response, None, design.weights, submodels)

    def as_response(self, design: Design, values: Floats) -> Floats:
        trials = _weights_as_trials(design)
        return values if trials is None else values / np.maximum(trials, 1)

    def check(self, name: str, rows: Outcomes) -> None:
        if not rows.values.any():
            raise DataError(f"The response {name} is 0 in every fitted row: with no successes, nothing can be fitted.")
        if not rows.failures.any():
            fault = f"The response {name} is 1 in every fitted row: with no failures, nothing can be fitted."
            raise DataError(f"{fault} {_advice_for_sum(name)}".strip())

    def observed(self, rows: Outcomes) -> Floats:
        return rows.values / np.maximum(rows.trials_or_one, 1)

    def allows_row_effects(self, rows: Outcomes) -> bool:
        return rows.trials is not None and bool((rows.trials > 1).any())

    def separable(self, rows: Outcomes) -> tuple[Mask, Mask]:
        can_rise = (rows.failures == 0) & (self.eta_bounds[1] == np.inf)
        return can_rise, rows.values == 0

    def start_eta(self, rows: Outcomes) -> Floats:
        return self.link((rows.values + 0.5) / (rows.trials_or_one + 1))

    @property
    def eta_bounds(self) -> tuple[float, float]:
        return -np.inf, 0.0 if self.link.name == "log" else np.inf

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        """μ(1 − μ)/n, which is infinite for a row with no trials."""
        mean = self.link.inverse(eta)
        with np.errstate(divide="ignore", invalid="ignore"):
            return mean * (1 - mean) / rows.trials_or_one

    def link_variance(self, rows: Outcomes, own: Floats, null_eta: float, null_variance: float) -> float:
        """That of one trial, however the trials are gathered into rows."""
        if self.link.latent_variance is not None:
            return self.link.latent_variance
        probability = min(np.exp(null_eta + null_variance / 2), 1.0)
        return float(-np.log(probability))


class Binomial(Trials):
    name = "binomial"
    concave_links = ("logit", "probit", "cloglog", "log")
    links = (LOGIT, PROBIT, CLOGLOG, Log("risk ratio"))

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        if rows.has_large_counts:
            log_mean, log_complement = self.link.logs(eta)
            return _binomial_of_large(rows, log_mean - log_complement)
        if self.link is LOGIT:
            density = eta * rows.values - eta.through(softplus) * rows.trials_or_one
        else:
            log_mean, log_complement = self.link.logs(eta)
            density = log_mean * rows.values + log_complement * rows.failures
        return density if rows.trials is None else density + rows.log_choose

    def pool(self, rows: Outcomes, codes: Indices) -> Pooled:
        """Successes and failures add up, whatever each row's own are."""
        first, index = distinct_rows(codes)
        weights = rows.weights_or_one
        successes = np.bincount(index, weights * rows.values)
        failures = np.bincount(index, weights * rows.failures)
        merged = Outcomes(successes, successes + failures)
        constant = np.sum(weights * rows.log_choose) - np.sum(merged.log_choose)
        return Pooled(merged, first, index, float(constant))

    def law(self, rows: Outcomes, eta: Floats, own: Floats) -> Law:
        return Law(stats.binom, (np.asarray(rows.trials_or_one, dtype=np.int64), self.link.inverse(eta)))

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        proportion = self.observed(rows)
        saturated = special.xlogy(rows.values, proportion) + special.xlog1py(rows.failures, -proportion)
        unweighted = Outcomes(rows.values, rows.trials)
        return 2 * (saturated + rows.log_choose - self.log_density(unweighted, eta, own))


def _binomial_of_large(rows: Outcomes, logit: Jet) -> Jet:
    """The log density is that of a beta distribution with shapes y + 1 and n − y + 1, over n + 1."""
    kernel = log_beta_kernel(logit.constant(rows.values + 1), logit.constant(rows.failures + 1), logit)
    return kernel + logit.through(softplus) + (-logit).through(softplus) - np.log1p(rows.trials_or_one)


def _weights_as_trials(design: Design) -> Floats | None:
    """Whole weights of a numeric response count its trials. Any others multiply the log density."""
    if design.weights is None or design.recipe.response_form != "numbers" or is_fractional(design.weights).any():
        return None
    return np.rint(design.weights)


def _advice_for_sum(name: str) -> str:
    """statsmodels reads `hits + misses ~` as two columns, and R as their sum."""
    hits, plus, misses = name.partition(" + ")
    if not plus or hits.count("(") != hits.count(")"):
        return ""
    return f"As in R, + adds the columns. For successes and failures, write cbind({hits}, {misses})."


def _check_proportions(name: str, values: Floats, weights: Floats | None) -> None:
    advice = f"For counts out of a total, write cbind({name}, total - {name}); for a code, name the success with ==."
    advice = _advice_for_sum(name) or advice
    refuse((values < 0) | (values > 1), values, f"The response {name} must be 0 or 1, or a proportion", advice)
    is_between = (values > 0) & (values < 1)
    if weights is None:
        advice = "Give a proportion's trials as weights=, or use family='beta' if it is not a count out of a total."
        refuse(is_between, values, f"The response {name} must be 0 or 1 when it has no trials", advice)
    elif is_between.any():
        refuse(is_fractional(weights), weights, f"The weights of the proportion {name} must count its trials")
        fault = f"The proportion {name} times its weights must be a whole number of successes"
        advice = "If the proportions were rounded, give the counts as cbind(successes, failures)."
        refuse(is_fractional(values * weights), values * weights, fault, advice)


class BetaBinomial(Trials, Dispersed):
    """The probability varies between rows: variance μ(1 − μ)(φ + n) / (n(φ + 1))."""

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
        if rows.has_large_counts:
            # By Bayes's rule, it is the binomial times the prior over the posterior, at any probability.
            prior = (log_mean + log_precision).through(exp), (log_complement + log_precision).through(exp)
            posterior = prior[0] + rows.values, prior[1] + rows.failures
            logit = posterior[0].through(log) - posterior[1].through(log)
            return _binomial_of_large(rows, logit) + log_beta_kernel(*prior, logit) - log_beta_kernel(*posterior, logit)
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
        return super().variance(rows, eta, own) * (precision + rows.trials_or_one) / (precision + 1)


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
