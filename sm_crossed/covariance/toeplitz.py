"""`toep`: one correlation for each distance between columns."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..support.types import Floats, Mask
from .stationary import Stationary
from .structure import Parameter

# Once earlier columns leave less than this share of a column's variance, later lags are fixed by them.
LEAST_UNEXPLAINED = 1e-14
MOST_STEPS = 60
LONGEST_STEP = 0.2


class Toeplitz(Stationary):
    """The angles give the partial autocorrelations, each of which is free to lie in [-1, 1].

    The Durbin-Levinson recursion leads from those to the correlations, and back.
    """

    name = "toep"
    is_ordered = True
    special_cases = ("cs", "ar1", "ou")

    @cached_property
    def correlation_entries(self) -> Mask:
        return np.array([np.eye(self.size, k=-lag, dtype=bool) for lag in range(1, self.size)])

    def correlation_names(self, names: Sequence[str]) -> list[str]:
        return [f"cor_lag{lag}" for lag in range(1, self.size)]

    def by_lag(self, correlations: Floats) -> Floats:
        return np.concatenate([np.ones((*correlations.shape[:-1], 1)), correlations], axis=-1)

    def correlations_at(self, angles: Floats) -> Floats:
        partials = -np.cos(2 * angles)
        series = _Series(partials)
        for lag in range(self.size - 1):
            series.extend(partials[..., lag])
        return series.correlations

    def angles_of(self, correlations: Floats) -> Floats:
        partials = np.empty(correlations.shape)
        series = _Series(correlations)
        for lag in range(self.size - 1):
            surprise = correlations[..., lag] - series.predicted()
            partial = surprise / np.maximum(series.unexplained, LEAST_UNEXPLAINED)
            partials[..., lag] = np.clip(partial, -1, 1)
            series.extend(partials[..., lag])
        return np.arccos(-partials) / 2

    def with_correlation(self, covariance: Floats, transform: Floats, correlation: Parameter, target: float) -> Floats:
        """By Newton's method in the angles, since other lags may have to follow. NaN if that fails."""
        lag = correlation.row - correlation.column
        angles = self._angles(covariance[None])[0]
        for _ in range(MOST_STEPS):
            correlations = self.correlations_at(angles)
            gap = target - correlations[lag - 1]
            if abs(gap) < 1e-13:
                return self.assemble(self.variances(covariance[None]), correlations[None])[0]
            slopes = self._slopes(angles)[:, lag]
            length = np.linalg.norm(slopes)
            angles = angles + slopes / length * np.clip(gap / length, -LONGEST_STEP, LONGEST_STEP)
        return np.full(covariance.shape, np.nan)


class _Series:
    """The Durbin-Levinson recursion: the regression of a column on more and more of those before it."""

    def __init__(self, like: Floats) -> None:
        self.correlations = like[..., :0]  # ... × lags so far
        self.coefficients = like[..., :0]  # ... × lags so far
        self.unexplained = np.ones(like.shape[:-1])

    def predicted(self) -> Floats:
        """The next correlation, if its partial autocorrelation were zero."""
        return (self.coefficients * self.correlations[..., ::-1]).sum(axis=-1)

    def extend(self, partial: Floats) -> None:
        correlation = self.predicted() + partial * self.unexplained
        earlier = self.coefficients - partial[..., None] * self.coefficients[..., ::-1]
        self.correlations = np.concatenate([self.correlations, correlation[..., None]], axis=-1)
        self.coefficients = np.concatenate([earlier, partial[..., None]], axis=-1)
        self.unexplained = self.unexplained * (1 - partial**2)
