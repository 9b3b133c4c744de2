"""Successes out of trials, and binary responses."""

from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from ..design.assembly import Design
from ..design.tables.values import examples
from ..support.errors import DataError
from ..support.types import Floats, Indices, Mask
from .checks import is_fractional, refuse
from .family import Family, Law, predictors_of
from .jets import Jet
from .links import CLOGLOG, LOGIT, PROBIT, Link, Log
from .outcomes import Outcomes, Pooled, distinct_rows
from .special import softplus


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
        if rows.trials is None:
            return rows.values
        return rows.values / np.maximum(rows.trials, 1)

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

    def link_variance(self, rows: Outcomes, own: Floats, null_eta: float, null_variance: float) -> float:
        """That of one trial, however the trials are gathered into rows."""
        if self.link.latent_variance is not None:
            return self.link.latent_variance
        probability = min(np.exp(null_eta + null_variance / 2), 1.0)
        return float(-np.log(probability))


class Binomial(Trials):
    name = "binomial"
    links = (LOGIT, PROBIT, CLOGLOG, Log("risk ratio"))

    @property
    def is_log_concave(self) -> bool:
        return True

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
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

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return proportion_variance(self.link, rows, eta)

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        proportion = self.observed(rows)
        saturated = special.xlogy(rows.values, proportion) + special.xlog1py(rows.failures, -proportion)
        unweighted = Outcomes(rows.values, rows.trials)
        return 2 * (saturated + rows.log_choose - self.log_density(unweighted, eta, own))


def proportion_variance(link: Link, rows: Outcomes, eta: Floats) -> Floats:
    """μ(1 − μ)/n, which is infinite for a row with no trials."""
    mean = link.inverse(eta)
    with np.errstate(divide="ignore", invalid="ignore"):
        return mean * (1 - mean) / rows.trials_or_one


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
