"""Responses that may be known only to lie in an interval: a location plus σ times an error, or its exponential."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special, stats

from ..support import Floats, Mask
from .continuous import Gaussian
from .family import Dispersed, Law
from .jets import Jet, where
from .links import CLOGLOG, PROBIT, Link, Log
from .outcomes import Outcomes, refuse, require_positive
from .special import LOG_ROOT_TWO_PI, exp


class Censored(Dispersed):
    """The inverse of the link `errors` is their distribution function. No value lies at or below `lowest`."""

    errors: Link = PROBIT
    lowest = -np.inf

    def check(self, name: str, rows: Outcomes) -> None:
        if rows.ends is not None:
            lower = rows.ends[:, 0]
            fault = f"The ends of {name} cannot be negative for the {self.name} family"
            refuse(np.isfinite(lower) & (lower < self.lowest), lower, fault)
            fault = f"The lower end of {name} must be above {self.lowest:g} where the upper is open"
            refuse(np.logical_and(*self.separable(rows)), lower, fault, "Such a row says nothing, so drop it.")
        super().check(name, rows)

    def separable(self, rows: Outcomes) -> tuple[Mask, Mask]:
        if rows.ends is None:
            return super().separable(rows)
        return rows.ends[:, 1] == np.inf, rows.ends[:, 0] <= self.lowest

    def observed(self, rows: Outcomes) -> Floats:
        return np.where(rows.is_censored, np.nan, rows.values)

    def errors_at(self, values: Floats, eta: Jet) -> Jet:
        """σ times the errors that would give these values."""
        return values - self.link.mean(eta)

    def log_exact(self, rows: Outcomes, error: Jet) -> Jet:
        """The log density of the values, but for the −log σ."""
        return error * error * -0.5 - LOG_ROOT_TWO_PI

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        (log_sigma,) = others
        precision = (-log_sigma).through(exp)
        exact = self.log_exact(rows, self.errors_at(rows.values, eta) * precision) - log_sigma
        if rows.ends is None:
            return exact
        is_top, is_bottom = self.separable(rows)
        # An open end gets a finite value, which is then left out.
        lower = self.errors_at(np.where(is_bottom, rows.values, rows.ends[:, 0]), eta) * precision
        upper = self.errors_at(np.where(is_top, rows.values, rows.ends[:, 1]), eta) * precision
        return where(rows.is_censored, self.errors.log_between(lower, upper, is_bottom, is_top), exact)

    def cdf_range(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        if rows.ends is None:
            return super().cdf_range(rows, eta, own)
        return np.stack([self.cdf(rows, eta, own, end) for end in rows.ends.T])


class CensoredGaussian(Censored, Gaussian):
    bend = Gaussian.sigma_in_eta

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return super().unit_deviance(replace(rows, values=self.observed(rows)), eta, own)


class Duration(Censored):
    """log y = η + σ times an error, as in survival's `survreg`. So exp(η) is a quantile of y, and not its mean."""

    links = (Log(),)
    concave_links = ("log",)
    powers: tuple[tuple[str, float], ...] = (("sigma", 1.0),)
    is_discrete = False
    eta_bounds = (-np.inf, np.inf)
    lowest = 0.0

    def check(self, name: str, rows: Outcomes) -> None:
        super().check(name, rows)
        require_positive(name, rows.values, self.name)

    def start_eta(self, rows: Outcomes) -> Floats:
        return rows.log_values

    def moment_estimate(self, rows: Outcomes, mean: Floats) -> float:
        return max(np.sqrt(rows.weighted_mean(np.log(rows.values / mean) ** 2)), 1e-8)

    def bend(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return self.dispersion(rows, own)

    def errors_at(self, values: Floats, eta: Jet) -> Jet:
        return np.log(values) - eta

    def link_variance(self, rows: Outcomes, own: Floats, null_eta: float, null_variance: float) -> float:
        assert self.errors.latent_variance is not None
        return rows.weighted_mean(self.dispersion(rows, own) ** 2) * self.errors.latent_variance


class LogNormal(Duration):
    name = "lognormal"

    def log_exact(self, rows: Outcomes, error: Jet) -> Jet:
        return super().log_exact(rows, error) - rows.log_values

    def law(self, rows: Outcomes, eta: Floats, own: Floats) -> Law:
        return Law(stats.lognorm, (self.dispersion(rows, own), 0.0, np.exp(eta)))

    def mean(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return np.exp(eta + self.dispersion(rows, own) ** 2 / 2)

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return self.mean(rows, eta, own) ** 2 * np.expm1(self.dispersion(rows, own) ** 2)


class Weibull(Duration):
    name = "weibull"
    powers = (("sigma", 1.0), ("shape", -1.0))
    errors = CLOGLOG

    def log_exact(self, rows: Outcomes, error: Jet) -> Jet:
        return error - error.through(exp) - rows.log_values

    def law(self, rows: Outcomes, eta: Floats, own: Floats) -> Law:
        return Law(stats.weibull_min, (1 / self.dispersion(rows, own), 0.0, np.exp(eta)))

    def mean(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return np.exp(eta) * special.gamma(1 + self.dispersion(rows, own))

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return np.exp(2 * eta) * special.gamma(1 + 2 * self.dispersion(rows, own)) - self.mean(rows, eta, own) ** 2
