"""Rubin's rules: the errors of estimates that are averaged over the fits to several imputed tables."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..fit.uncertainty import Sensitivity, Uncertainty
from ..support.types import Floats, record


@record
class Analysis:
    """One fit's k quantities, which are its `rows` (k × coefficients) as `uncertainty` takes them, plus `offset`.

    `joint_degrees` takes some rows to the denominator df of that fit's own F test of them.
    """

    uncertainty: Uncertainty
    rows: Floats
    offset: Floats | float
    joint_degrees: Callable[[Floats], float]

    @cached_property
    def gradients(self) -> Floats:
        """A quantity that is not estimable has a NaN estimate, and must not spread that to the others' errors."""
        return np.nan_to_num(self.uncertainty.gradients(self.rows))

    def degrees(self, weights: Floats) -> Floats:
        """For combinations (functions × k) of the quantities. It is NaN for one that has no error in this fit."""
        gradients = weights @ self.gradients
        return np.where(self.uncertainty.has_error(gradients), self.uncertainty.degrees(gradients), np.nan)


@record
class Rubin:
    """The mean `estimates` (k,), and the two parts (k × k) of their covariance.

    `within` is the mean of the fits' own, and `between` is 1 + 1/m times the covariance of their m estimates.
    It is an `OwnDegrees`, whose `rows` or `weights` (functions × k) combine the quantities.
    """

    analyses: Sequence[Analysis]
    estimates: Floats
    within: Floats
    between: Floats

    @classmethod
    def of(cls, analyses: Sequence[Analysis]) -> "Rubin":
        count = len(analyses)
        each = np.array([one.uncertainty.estimates(one.rows) + one.offset for one in analyses])  # m × k
        estimates = each.mean(axis=0)
        deviations = np.nan_to_num(each - estimates)
        within = sum(one.gradients @ one.uncertainty.covariance @ one.gradients.T for one in analyses)
        between = (1 + 1 / count) * deviations.T @ deviations / (count - 1)
        return cls(analyses, estimates, np.divide(within, count), between)

    @cached_property
    def covariance(self) -> Floats:
        return self.within + self.between

    def uncertainty(self, transform: Floats) -> Uncertainty:
        """For quantities that `transform` takes to the data's coefficients."""
        covariance = self.covariance
        sensitivity = Sensitivity(np.empty((0, *covariance.shape)), covariance, self)
        return Uncertainty("rubin", self.estimates, transform, covariance, covariance, sensitivity, None, True)

    def __call__(self, rows: Floats) -> Floats:
        """Barnard and Rubin's (1999) df. Those of the complete data are the mean of the fits' own."""
        complete = np.mean([one.degrees(rows) for one in self.analyses], axis=0)
        share = self._missing_share(rows)
        with np.errstate(divide="ignore"):
            return 1 / (share**2 / (len(self.analyses) - 1) + 1 / ((1 - share) * _shrunk(complete)))

    def missing_information(self, weights: Floats) -> Floats:
        """The fraction of the information on each function that the missing values would have given."""
        share = self._missing_share(weights)
        return share + (1 - share) * 2 / (self(weights) + 3)

    def _missing_share(self, weights: Floats) -> Floats:
        total = np.vecdot(weights @ self.covariance, weights)
        return np.vecdot(weights @ self.between, weights) / np.where(total > 0, total, 1)

    def joint(self, rows: Floats) -> float:
        """The denominator df of `d1`, for independent functions."""
        rank = len(rows)
        increase = self._increase(rows)
        complete = _shrunk(np.mean([one.joint_degrees(rows @ np.nan_to_num(one.rows)) for one in self.analyses]))
        t = rank * (len(self.analyses) - 1)
        with np.errstate(divide="ignore"):
            if t <= 4:  # Li, Raghunathan and Rubin's (1991), for large samples.
                large = t * (1 + 1 / rank) * (1 + 1 / increase) ** 2 / 2
            else:
                large = 4 + (t - 4) * (1 + (1 - 2 / t) / increase) ** 2
                a = increase * t / (t - 2)
                if 4 * (1 + a) < complete < np.inf:
                    return _reiter(t, a, complete)
            # Where Reiter's expansion does not exist, the two are combined as in Barnard and Rubin's.
            return float(1 / (1 / large + (1 + increase) / complete))

    def d1(self, weights: Floats, excess: Floats) -> float:
        """The F statistic of independent functions, whose estimates are `excess` from their values under the null.

        Few imputations say little of `between`, so it is taken to be a multiple of `within`.
        """
        wald = excess @ np.linalg.solve(weights @ self.within @ weights.T, excess)
        return float(wald / len(weights) / (1 + self._increase(weights)))

    def _increase(self, weights: Floats) -> np.float64:
        """The mean relative increase in variance that the missing values cause."""
        relative = np.linalg.solve(weights @ self.within @ weights.T, weights @ self.between @ weights.T)
        return np.trace(relative) / len(weights)


def _shrunk(degrees: Any) -> Any:
    """ν(ν + 1)/(ν + 3), in a form that takes infinity."""
    return degrees * (1 - 2 / (degrees + 3))


def _reiter(t: int, a: np.float64, complete: float) -> float:
    """Reiter's (2007) df for small samples, in his notation."""
    c1 = complete - 2 * (1 + a)
    c2 = complete - 4 * (1 + a)
    terms = [
        c1 / ((1 + a) ** 2 * c2),
        8 * c1 / ((1 + a) * c2**2),
        4 / ((1 + a) * c2),
        4 / (c1 * c2),
        16 * c1 / c2**3,
        8 / c2**2,
    ]
    return float(4 + 1 / (1 / c2 + a**2 * sum(terms) / (t - 4)))
