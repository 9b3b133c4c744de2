"""The one joint distribution of the errors in a fit's estimates. Every standard error, test and interval reads it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import block_diag

from ..support import Floats, Indices, Mask, costs, record

# A function has no part in a direction if its share is only what rounding and the optimiser's last step leave.
LEAST_SHARE = 1e-5
# More degrees of freedom than these are what rounding leaves of infinitely many.
MOST_DEGREES = 1e9


class OwnDegrees(Protocol):
    """The degrees of freedom of a covariance that is not the model's."""

    def __call__(self, rows: Floats) -> Floats:
        """For each of some contrasts."""

    def joint(self, rows: Floats, excess: Floats, statistic: float) -> tuple[float, float]:
        """F and its df for independent contrasts, which are `excess` from the null and have this Wald `statistic`."""


@record
class Sensitivity:
    """How the covariance of β moves with the covariance parameters, and the covariance that tests should use.

    It may go on from β to the other coefficients. Each of `slopes` is its derivative along one of a set of uncorrelated
    parameters of unit variance. `degrees` gives the df where they do not come from `slopes`.
    """

    slopes: Floats
    covariance: Floats
    degrees: OwnDegrees | None = None


class WorkingRows(NamedTuple):
    """A fit as a linear model of p coefficients whose covariance is I, for robust errors.

    Over a cluster's rows, `left`′ `right` (p × (p + 1)) is its information X′V⁻¹X beside its score. `root` (k × p)
    leads to the fit's coefficients, whose covariance has a further part `apart`. Only those of the mean, which
    `is_mean` marks, get robust df. Where rows were merged, `merged_row` has each one's place among these.
    """

    root: Floats
    left: Floats
    right: Floats
    apart: Floats | float = 0.0
    is_mean: Mask | bool = True
    merged_row: Indices | None = None


@record
class Flat:
    """The likelihood rises without end along some combination of the columns of `directions` (k × d).

    The columns of `axes` (k × k) are steps of one size in every direction, against which a share is measured.
    """

    directions: Floats
    axes: Floats

    def moves(self, gradients: Floats) -> Mask:
        """Whether each function changes along those directions. Entries past the first k play no part."""
        own = gradients[..., : len(self.axes)]
        along = np.linalg.norm(own @ self.directions, axis=-1)
        return along > LEAST_SHARE * np.linalg.norm(own @ self.axes, axis=-1)


@record
class VarianceErrors:
    """How the estimates change along independent errors of unit variance, which together give the variances' errors.

    `coefficients` (errors × k) follows `Uncertainty.coefficients`. Each random term's covariance, over
    `Estimates.scale`, changes by AB′. `factors` has each term's A (errors × size × size) and B (size × size).
    The logarithm of that scale changes by `log_scale` (errors,).
    """

    coefficients: Floats
    factors: Sequence[tuple[Floats, Floats]]
    log_scale: Floats | float = 0.0

    @property
    def covariances(self) -> list[Floats]:
        return [left @ right.T for left, right in self.factors]


@record
class Uncertainty:
    """The k `coefficients` are β, then those of any dispersion, zero part or thresholds, then any that `extended` adds.

    They belong to well-conditioned columns, where no digits cancel, and the data's are `transform` @ `coefficients`.
    A linear function is given by its *row* over the data's coefficients, which may stop after β, or by its *gradient*
    in these. Both are functions × coefficients.

    Attributes
    ----------
    method
        That for the degrees of freedom.
    covariance, unadjusted
        The covariance (k × k) that tests use, and the model's own, before any robust or small-sample correction.
        Neither has a part along `flat` directions.
    sensitivity
        What gives the degrees of freedom. The coefficients that it does not cover have infinite df.
    """

    method: str
    coefficients: Floats
    transform: Floats
    covariance: Floats
    unadjusted: Floats
    sensitivity: Sensitivity
    flat: Flat | None
    converged: bool
    # How many of the last coefficients are smooths' effects, which play no part in the df.
    smooth_count: int = 0

    def gradients(self, rows: Floats) -> Floats:
        transform = self.transform[: rows.shape[-1]]
        if rows.ndim == 1 or len(rows) <= costs.BAND_ROWS:
            return rows @ transform
        return np.concatenate([band @ transform[used] for band, used in _bands(rows)])

    def estimates(self, rows: Floats) -> Floats:
        return rows @ (self.transform[: rows.shape[-1]] @ self.coefficients)

    def errors(self, rows: Floats) -> Floats:
        """Standard errors, which are NaN for the functions that have none."""
        gradients = self.gradients(rows)
        return np.where(self.has_error(gradients), np.sqrt(self.variances(gradients)), np.nan)

    def covariance_of(self, rows: Floats) -> Floats:
        """With NaN in the row and the column of each function that has no standard error."""
        gradients = self.gradients(rows)
        has_error = self.has_error(gradients)
        return np.where(np.outer(has_error, has_error), gradients @ self.covariance @ gradients.T, np.nan)

    def variances(self, gradients: Floats) -> Floats:
        """They mean something only where `has_error`."""
        return _quadratic_forms(gradients, self.covariance).clip(min=0)

    def is_unbounded(self, gradients: Floats) -> Mask:
        """This depends on a function's direction alone, and so not on how the model is coded."""
        return self.flat.moves(gradients) if self.flat else np.zeros(gradients.shape[:-1], dtype=bool)

    def has_error(self, gradients: Floats) -> Mask:
        """Not if the fit did not converge, if the data put no bound on it, or if a robust one rests on one cluster."""
        has_error = ~self.is_unbounded(gradients) & self.converged
        if self.sensitivity.degrees is not None:
            rows = self.in_fixed(gradients).reshape(has_error.size, len(self.sensitivity.covariance))
            has_error &= ~np.isnan(self.sensitivity.degrees(rows)).reshape(has_error.shape)
        return has_error

    def degrees(self, gradients: Floats) -> Floats:
        """Satterthwaite's df: twice the squared variance of each function, over the variance of its estimate."""
        if self.method == "asymptotic":
            return np.full(len(gradients), np.inf)
        gradients = gradients * (np.arange(gradients.shape[-1]) < len(self.coefficients) - self.smooth_count)
        in_fixed = self.in_fixed(gradients)
        if self.sensitivity.degrees is not None:
            return self.sensitivity.degrees(in_fixed)
        spread = np.zeros(len(gradients))
        for slope in self.sensitivity.slopes:
            spread += _quadratic_forms(in_fixed, slope) ** 2
        variances = _quadratic_forms(gradients, self.unadjusted if self.method == "kenward-roger" else self.covariance)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(2 * variances**2 >= MOST_DEGREES * spread, np.inf, 2 * variances**2 / spread)

    def in_fixed(self, gradients: Floats) -> Floats:
        """The part of some gradients that `sensitivity` covers."""
        return gradients[..., : len(self.sensitivity.covariance)]

    def extended(self, estimates: Floats, with_old: Floats, among: Floats, are_smooths: bool = False) -> "Uncertainty":
        """With m further `estimates`, and their covariances `with_old` ones (m × k) and `among` themselves.

        All tests are then asymptotic, unless they `are_smooths`.
        """
        return replace(
            self,
            method=self.method if are_smooths else "asymptotic",
            smooth_count=len(estimates) * are_smooths,
            coefficients=np.concatenate([self.coefficients, estimates]),
            transform=block_diag(self.transform, np.eye(len(estimates))),
            covariance=np.block([[self.covariance, with_old.T], [with_old, among]]),
            unadjusted=np.block([[self.unadjusted, with_old.T], [with_old, among]]),
        )


def _bands(rows: Floats) -> Iterator[tuple[Floats, slice]]:
    """Some rows at a time, without the zeros at either side. The rows of a coefficient table are mostly those."""
    for start in range(0, len(rows), costs.BAND_ROWS):
        band = rows[start : start + costs.BAND_ROWS]
        filled = np.flatnonzero(band.any(axis=0))
        used = slice(filled[0], filled[-1] + 1) if len(filled) else slice(0)
        yield band[:, used], used


def _quadratic_forms(rows: Floats, matrix: Floats) -> Floats:
    """The diagonal of rows @ matrix @ rows′."""
    if rows.ndim == 1 or len(rows) <= costs.BAND_ROWS:
        return np.vecdot(rows @ matrix, rows)
    return np.concatenate([np.vecdot(band @ matrix[used, used], band) for band, used in _bands(rows)])
