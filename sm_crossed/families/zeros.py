"""A family with extra zeros: zero inflation, which adds to its own, or a hurdle, which replaces them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from ..design import Design
from ..support import CrossedError, DataError, Floats, Mask
from .family import FAR, Family, Limit, OwnParameter, Reported
from .jets import Jet, where
from .outcomes import Outcomes
from .special import log_one_minus_exp, softplus


class WithZeros(Family):
    """The base family's own parameters come first, then those of the logit of π, which is the last predictor.

    `part` is "zero_inflation" or "hurdle". Every row is zero with probability π, and otherwise comes from the base.
    """

    def __init__(self, base: Family, part: str) -> None:
        super().__init__(base.link)
        self.base = base
        self.part = part
        self.name = base.name
        self.links = base.links
        self.is_discrete = base.is_discrete
        self.point_masses = () if base.is_discrete else (0.0,)

    def __repr__(self) -> str:
        return f"<{self.name} family, {self.link.name} link, with {self.part}>"

    outcomes = property(lambda self: self.base.outcomes)
    as_response = property(lambda self: self.base.as_response)
    observed = property(lambda self: self.base.observed)
    allows_row_effects = property(lambda self: self.base.allows_row_effects)
    eta_bounds = property(lambda self: self.base.eta_bounds)

    def observe(self, design: Design) -> tuple[Family, Outcomes]:
        if self.is_discrete:
            return self, self.base.observe(design)[1]
        _, rows = super().observe(design)
        self.base.check(design.recipe.response_name, rows.take(np.flatnonzero(rows.values)))
        return self, rows

    def separable(self, rows: Outcomes) -> tuple[Mask, Mask]:
        return self.base.separable(rows)

    def bend(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats | float:
        return self.base.bend(rows, eta, self._split(rows, own)[0])

    def start_eta(self, rows: Outcomes) -> Floats:
        """A zero says little of its row's mean, so it starts at the others' average."""
        others = np.flatnonzero(rows.values)
        found = self.base.start_eta(rows.take(others))
        eta = np.full(len(rows), found.mean())
        eta[others] = found
        return eta

    def _split(self, rows: Outcomes, own: Floats) -> tuple[Floats, Floats]:
        """The base family's parameters, and the logit of π."""
        submodel = rows.submodel(self.part)
        first = own.shape[-1] - submodel.columns.shape[1]
        return own[..., :first], submodel.at(own[..., first:])

    def parameters(self, rows: Outcomes) -> tuple[OwnParameter, ...]:
        added = (OwnParameter(name, self.part) for name in rows.submodel(self.part).names)
        return (*self.base.parameters(rows), *added)

    def columns(self, rows: Outcomes) -> list[Floats]:
        added = rows.submodel(self.part).columns
        padded = [np.pad(columns, ((0, 0), (0, added.shape[1]))) for columns in self.base.columns(rows)]
        return [*padded, np.pad(added, ((0, 0), (len(self.base.parameters(rows)), 0)))]

    def predictors(self, rows: Outcomes, own: Floats) -> list[Floats]:
        base_own, logit = self._split(rows, own)
        return [*self.base.predictors(rows, base_own), logit]

    def reported(self, rows: Outcomes, own: Floats) -> list[Reported]:
        return self.base.reported(rows, self._split(rows, own)[0])

    def limits(self, rows: Outcomes) -> tuple[Limit, ...]:
        submodel = rows.submodel(self.part)
        can_vanish = isinstance(self, ZeroInflated) or rows.values.all()  # Whether π = 0 could give these rows.
        if not can_vanish or not submodel.can_be_constant():
            return self.base.limits(rows)
        indices = len(self.base.parameters(rows)) + np.arange(submodel.columns.shape[1])
        description = "the model without extra zeros: the data show none"
        return (*self.base.limits(rows), Limit(self.part, indices, -1, submodel.nearest(-FAR), description))

    def link_variance(self, rows: Outcomes, own: Floats, null_eta: float, null_variance: float) -> float:
        """Under the log link the extra zeros add to it, as they do in R. Otherwise it is the base family's."""
        if self.link.name != "log":
            return self.base.link_variance(rows, self._split(rows, own)[0], null_eta, null_variance)
        eta = np.array([null_eta + null_variance / 2])
        variance = rows.weighted_mean(self.variance(rows, eta, own))
        return float(np.log1p(variance / rows.weighted_mean(self.mean(rows, eta, own)) ** 2))

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        raise CrossedError(f"A model with {self.part}= has no deviance residuals. Use resid_quantile().")

    def _base_share(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        """What multiplies the base family's probability of each value but zero."""
        return special.expit(-self._split(rows, own)[1])

    def mean(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return self._base_share(rows, eta, own) * self.base.mean(rows, eta, self._split(rows, own)[0])

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        share = self._base_share(rows, eta, own)
        at = rows, eta, self._split(rows, own)[0]
        return share * (self.base.variance(*at) + (1 - share) * self.base.mean(*at) ** 2)

    def kurtosis(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        share = self._base_share(rows, eta, own)
        distribution, arguments = self.base.law(rows, eta, self._split(rows, own)[0])
        mean, variance, skew, excess = distribution.stats(*arguments, moments="mvsk")
        # In the base's SDs, its mean lies `above` the whole distribution's, and zero `below`.
        below = share * mean / np.sqrt(variance)
        above = (1 - share) * mean / np.sqrt(variance)
        fourth = share * (excess + 3 + 4 * skew * above + 6 * above**2 + above**4) + (1 - share) * below**4
        return fourth / (share * (1 + above**2) + (1 - share) * below**2) ** 2

    def cdf(self, rows: Outcomes, eta: Floats, own: Floats, values: Floats) -> Floats:
        share = self._base_share(rows, eta, own)
        return share * self.base.cdf(rows, eta, self._split(rows, own)[0], values) + (1 - share) * (values >= 0)

    def draw(self, rows: Outcomes, eta: Floats, own: Floats, generator: np.random.Generator) -> Floats:
        base_own, logit = self._split(rows, own)
        values = self._draw_base(rows, eta, base_own, generator)
        return np.where(generator.random(values.shape) < special.expit(logit), 0.0, values)

    def _draw_base(self, rows: Outcomes, eta: Floats, own: Floats, generator: np.random.Generator) -> Floats:
        return self.base.draw(rows, eta, own, generator)


class ZeroInflated(WithZeros):
    """For a discrete family, whose own zeros cannot be told from the extra ones."""

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        *base_others, logit = others
        base = self.base.jet(rows, eta, base_others)
        either_zero = logit + (base - logit).through(softplus)
        return where(rows.values == 0, either_zero, base) - logit.through(softplus)

    def start(self, rows: Outcomes, eta: Floats) -> Floats:
        base_own = self.base.start(rows, eta)
        expected = rows.weighted_mean(self.base.zero_probability(rows, eta, base_own))
        excess = (rows.weighted_mean(rows.values == 0) - expected) / max(1 - expected, 1e-6)
        logit = special.logit(np.clip(excess, 0.1, 0.9))
        return np.concatenate([base_own, rows.submodel(self.part).nearest(logit)])


class Hurdle(WithZeros):
    """π is the probability of zero, and the other rows come from the base family without its zeros."""

    def observe(self, design: Design) -> tuple[Family, Outcomes]:
        family, rows = super().observe(design)
        if self.is_discrete and rows.values.max() == 1:
            raise DataError(
                f"The response {design.recipe.response_name} is never above 1, so nothing lies beyond a hurdle. "
                "Use family='binomial' without one."
            )
        return family, rows

    def separable(self, rows: Outcomes) -> tuple[Mask, Mask]:
        """A zero is the same at any η. Beyond the hurdle, 1 is the lowest count."""
        is_zero = rows.values == 0
        can_rise, _ = self.base.separable(rows)
        _, can_fall = self.base.separable(replace(rows, values=rows.values - 1))
        return can_rise | is_zero, can_fall | is_zero

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        *base_others, logit = others
        return where(rows.values == 0, logit, self.beyond(rows, eta, base_others)) - logit.through(softplus)

    def beyond(self, rows: Outcomes, eta: Jet, base_others: Sequence[Jet]) -> Jet:
        """The log density of a row that is not zero, given that."""
        if not self.is_discrete:
            return self.base.jet(rows.without_zeros, eta, base_others)
        log_above_zero = self.base.jet(rows.at_zero, eta, base_others).through(log_one_minus_exp)
        return self.base.jet(rows, eta, base_others) - log_above_zero

    def start(self, rows: Outcomes, eta: Floats) -> Floats:
        others = np.flatnonzero(rows.values)
        logit = special.logit(np.clip(rows.weighted_mean(rows.values == 0), 0.01, 0.99))
        base_own = self.base.start(rows.take(others), eta[others])
        return np.concatenate([base_own, rows.submodel(self.part).nearest(logit)])

    def zero_probability(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return special.expit(self._split(rows, own)[1]) * np.ones_like(eta)

    def _above_zero(self, rows: Outcomes, eta: Floats, base_own: Floats) -> Floats:
        return -np.expm1(self.base.log_density(rows.at_zero, eta, base_own))

    def _base_share(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        share = super()._base_share(rows, eta, own)
        return share / self._above_zero(rows, eta, self._split(rows, own)[0]) if self.is_discrete else share

    def _draw_base(self, rows: Outcomes, eta: Floats, own: Floats, generator: np.random.Generator) -> Floats:
        if not self.is_discrete:
            return self.base.draw(rows, eta, own, generator)
        distribution, arguments = self.base.law(rows, eta, own)
        above_zero = self._above_zero(rows, eta, own)
        tail = above_zero * (1 - generator.random(above_zero.shape))
        # A tail too small for SciPy to tell from zero belongs to a row whose count is almost surely 1.
        values = distribution.isf(np.maximum(tail, 1e-15), *arguments)
        return np.maximum(values, 1)
