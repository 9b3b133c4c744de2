"""The continuous families: normal errors, positive amounts and proportions."""

from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from ..support import CrossedError, DataError, Floats, Mask
from .family import FAR, Dispersed, Law, Limit, Reported
from .jets import Jet, where
from .links import CLOGLOG, IDENTITY, INVERSE, INVERSE_SQUARED, LOGIT, PROBIT, Link, Log
from .outcomes import Outcomes, refuse, require_positive, require_variation
from .special import LOG_ROOT_TWO_PI, exp, log1p, log_one_minus_exp, softplus, stirling_error


class Gaussian(Dispersed):
    """Normal errors about a mean that may have a link."""

    name = "gaussian"
    concave_links: tuple[str, ...] = ("identity",)
    links = (IDENTITY, Log(), INVERSE)
    powers: tuple[tuple[str, float], ...] = (("sigma", 1.0), ("dispersion", 2.0))
    is_discrete = False
    eta_bounds = (-np.inf, np.inf)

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

    def sigma_in_eta(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return self.dispersion(rows, own) / (1.0 if self.link is IDENTITY else abs(self.link.slope(eta)))

    def law(self, rows: Outcomes, eta: Floats, own: Floats) -> Law:
        return Law(stats.norm, (self.link.inverse(eta), self.dispersion(rows, own)))

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return self.dispersion(rows, own) ** 2 * np.ones_like(eta)

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return (rows.values - self.link.inverse(eta)) ** 2


class Student(Gaussian):
    """Errors that are σ times a t variable, whose long tails leave outliers little pull."""

    name = "t"
    concave_links = ()
    powers = (("sigma", 1.0),)
    shapes = ("log(df)",)
    has_long_tails = True
    takes_zero_part = False
    bend = Gaussian.sigma_in_eta

    def reported(self, rows: Outcomes, own: Floats) -> list[Reported]:
        return [*super().reported(rows, own), Reported("df", float(np.exp(own[-1])), len(own) - 1, 1.0)]

    def limits(self, rows: Outcomes) -> tuple[Limit, ...]:
        return (self.shape_limit(rows, 0, 1, "the gaussian model: the errors show no long tails"),)

    def start_shapes(self, rows: Outcomes) -> list[float]:
        return [np.log(8)]

    def moment_estimate(self, rows: Outcomes, mean: Floats) -> float:
        return max(rows.weighted_mean(abs(rows.values - mean)), 1e-8 * rows.values.std())

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        log_sigma, log_df = others
        half = log_df.through(exp) * 0.5
        corrections = (half + 0.5).through(stirling_error) - half.through(stirling_error)
        normalising = half * (-log_df).through(exp).through(log1p) + corrections - (0.5 + LOG_ROOT_TWO_PI)
        error = self.link.mean(eta) - rows.values
        relative = error * error * (log_sigma * -2.0 - log_df).through(exp)
        return (normalising - log_sigma) - (half + 0.5) * relative.through(log1p)

    def law(self, rows: Outcomes, eta: Floats, own: Floats) -> Law:
        return Law(stats.t, (np.exp(own[..., -1:]), self.link.inverse(eta), self.dispersion(rows, own)))

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        df = np.exp(own[..., -1:])
        if (df <= 2).any():
            raise CrossedError(
                f"This needs the errors' variance, but a t distribution with {df.min():.3g} df has none. "
                "Use resid_quantile() for residuals, and varcorr() with the summary's sigma for the sizes of effects."
            )
        return super().variance(rows, eta, own) * df / (df - 2)

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        df = np.exp(own[..., -1:])
        return (df + 1) * np.log1p(super().unit_deviance(rows, eta, own) / (df * self.dispersion(rows, own) ** 2))


class Positive(Dispersed):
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
    """Positive amounts whose SD is in proportion to their mean: variance μ²/shape."""

    name = "gamma"
    concave_links = ("log", "inverse")
    powers = (("shape", 1.0), ("dispersion", -1.0), ("sigma", -0.5))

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


class InverseGaussian(Positive):
    """Positive amounts with a long right tail: variance φμ³."""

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


class Beta(Dispersed):
    """Proportions that are not counts out of a total: variance μ(1 − μ)/(1 + φ)."""

    name = "beta"
    links: tuple[Link, ...] = (LOGIT, PROBIT, CLOGLOG)
    powers = (("precision", 1.0),)
    is_discrete = False
    eta_bounds = (-np.inf, np.inf)

    def check(self, name: str, rows: Outcomes) -> None:
        values = rows.values
        fault = f"The response {name} must lie strictly between 0 and 1 for the beta family"
        refuse((values < 0) | (values > 1), values, fault, "Divide a percentage by 100.")
        advice = (
            "For counts out of a total, use family='binomial'. Otherwise use 'orderedbeta', or hurdle='~ 1' for zeros."
        )
        refuse((values == 0) | (values == 1), values, fault, advice)
        super().check(name, rows)

    def start_eta(self, rows: Outcomes) -> Floats:
        return self.link(rows.values.clip(0.01, 0.99))

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        (log_precision,) = others
        log_mean, log_complement = self.link.logs(eta)
        first = _side(log_mean, log_precision, rows.log_values)
        second = _side(log_complement, log_precision, np.log1p(-rows.values))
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


class OrderedBeta(Beta):
    """Proportions with exact zeros and ones (Kubinec, 2023).

    η plus a logistic variable gives 0 below one cutpoint and 1 above another. Between them, the response is beta.
    """

    name = "orderedbeta"
    links = (LOGIT,)
    shapes = ("lower cutpoint", "upper cutpoint")
    point_masses = (0.0, 1.0)
    takes_zero_part = False

    def check(self, name: str, rows: Outcomes) -> None:
        values = rows.values
        fault = f"The response {name} must lie from 0 to 1 for the orderedbeta family"
        refuse((values < 0) | (values > 1), values, fault, "Divide a percentage by 100.")
        require_variation(name, values)
        if np.isin(values, (0, 1)).all():
            raise DataError(f"The response {name} is never between 0 and 1. Use family='binomial'.")

    def separable(self, rows: Outcomes) -> tuple[Mask, Mask]:
        return rows.values == 1, rows.values == 0

    def limits(self, rows: Outcomes) -> tuple[Limit, ...]:
        ends = [end for end in (0, 1) if end not in rows.values]
        return tuple(self.shape_limit(rows, end, 2 * end - 1, f"the model in which no row is {end}") for end in ends)

    def start_shapes(self, rows: Outcomes) -> list[float]:
        shares = [rows.weighted_mean(rows.values == 0), rows.weighted_mean(rows.values < 1)]
        return list(np.clip(special.logit(shares) + rows.weighted_mean(self.start_eta(rows)), -FAR, FAR))

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        log_precision, lower, upper = others
        is_one, is_zero = self.separable(rows)
        # As an ordinal response's three categories. Each factor's sign says which side of its cutpoint the row is on.
        past_lower = ((eta - lower) * np.where(is_zero, 1.0, -1.0)).through(softplus) * ~is_one
        past_upper = ((eta - upper) * np.where(is_one, -1.0, 1.0)).through(softplus) * ~is_zero
        interior = rows.with_values(np.where(is_zero | is_one, 0.5, rows.values))
        between = super().jet(interior, eta, [log_precision]) + (lower - upper).through(log_one_minus_exp)
        return where(is_zero | is_one, 0.0, between) - past_lower - past_upper

    def zero_probability(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return special.expit(own[..., -2:-1] - eta)

    def _chances(self, rows: Outcomes, eta: Floats, own: Floats) -> tuple[Floats, Floats, Floats]:
        """Those of 0, of a value between, and of 1."""
        zero, one = self.zero_probability(rows, eta, own), special.expit(eta - own[..., -1:])
        return zero, 1 - zero - one, one

    def mean(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        _, between, one = self._chances(rows, eta, own)
        return between * self.link.inverse(eta) + one

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        zero, between, one = self._chances(rows, eta, own)
        mean = self.mean(rows, eta, own)
        inside = super().variance(rows, eta, own) + (self.link.inverse(eta) - mean) ** 2
        return zero * mean**2 + between * inside + one * (1 - mean) ** 2

    def kurtosis(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        zero, between, one = self._chances(rows, eta, own)
        mean = self.mean(rows, eta, own)
        centre, variance, skew, excess = stats.beta.stats(*self.law(rows, eta, own).arguments, moments="mvsk")
        above = (centre - mean) / np.sqrt(variance)
        inside = variance**2 * (excess + 3 + 4 * skew * above + 6 * above**2 + above**4)
        return (zero * mean**4 + between * inside + one * (1 - mean) ** 4) / self.variance(rows, eta, own) ** 2

    def draw(self, rows: Outcomes, eta: Floats, own: Floats, generator: np.random.Generator) -> Floats:
        latent = generator.logistic(eta)
        return np.select([latent < own[-2], latent > own[-1]], [0, 1], super().draw(rows, eta, own, generator))

    def cdf(self, rows: Outcomes, eta: Floats, own: Floats, values: Floats) -> Floats:
        zero, between, one = self._chances(rows, eta, own)
        return zero * (values >= 0) + between * super().cdf(rows, eta, own, values) + one * (values >= 1)


def _side(log_share: Jet, log_precision: Jet, log_value: Floats) -> Jet:
    """What y and its shape μφ add to the log density, with Stirling's formula for Γ. So too 1 − y and (1 − μ)φ."""
    shape = (log_share + log_precision).through(exp)
    kernel = shape * (log_value - log_share) + log_share * 0.5
    return kernel - shape.through(stirling_error) - (log_value + LOG_ROOT_TWO_PI / 2)
