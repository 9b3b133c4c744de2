"""t and F tests of combinations of the fixed effects, under each method for the denominator degrees of freedom."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ..fit.fitted import Fitted, Sensitivity
from ..fit.kinds import ddf_for
from ..support.arrays import Floats, Mask
from ..support.errors import CrossedError
from ..support.record import record
from .term_hypotheses import pivot_columns

BAND_ROWS = 256


class FTest(NamedTuple):
    num_df: int
    den_df: float
    F: float
    p: float


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise CrossedError(f"alpha must be between 0 and 1, such as 0.05 for 95% intervals, not {alpha!r}.")


@record
class Contrasts:
    """Tests of rows L (tests × p), given for the data's columns.

    The work is done on orthonormal columns, where no digits cancel: the data's β is `transform` @ `coefficients`.
    `unadjusted` is the covariance of `coefficients` before any correction for small samples. The data's columns
    in `unbounded` have no finite estimate, so nothing that involves them has a Wald test. With
    `ignores_basis`, the df of an F test do not depend on how the fixed effects are coded or ordered.
    """

    method: str
    coefficients: Floats
    transform: Floats
    unadjusted: Floats
    sensitivity: Sensitivity
    unbounded: tuple[int, ...] = ()
    ignores_basis: bool = False

    def estimates(self, rows: Floats) -> Floats:
        return self._orthonormal(rows) @ self.coefficients

    def covariance(self, rows: Floats) -> Floats:
        orthonormal = rows @ self.transform
        return orthonormal @ self.sensitivity.covariance @ orthonormal.T

    def errors(self, rows: Floats) -> Floats:
        variances = _quadratic_forms(self._orthonormal(rows), self.sensitivity.covariance)
        return np.where(self._involve_unbounded(rows), np.nan, np.sqrt(variances.clip(min=0)))

    def degrees(self, rows: Floats) -> Floats:
        return self.orthonormal_degrees(self._orthonormal(rows))

    def orthonormal_degrees(self, rows: Floats) -> Floats:
        """Satterthwaite's df: twice the squared variance of each row, over the variance of its estimate."""
        if self.sensitivity.degrees is not None:
            return self.sensitivity.degrees(rows)
        variances = _quadratic_forms(rows, self.unadjusted)
        uncertainty = np.zeros(len(rows))
        for slope in self.sensitivity.slopes:
            uncertainty += _quadratic_forms(rows, slope) ** 2
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(uncertainty == 0, np.inf, 2 * variances**2 / uncertainty)

    def table(
        self, rows: Floats, index: pd.Index | list[str], alpha: float, shift: Floats | float = 0.0
    ) -> pd.DataFrame:
        """A t test and an interval for each of Lβ + `shift`."""
        check_alpha(alpha)
        estimate = self.estimates(rows) + shift
        df = self.degrees(rows)
        se = np.where(np.isnan(df), np.nan, self.errors(rows))  # A robust error cannot come from one cluster.
        return t_table(estimate, se, df, index, alpha)

    def f_test(self, rows: Floats, values: Floats | float = 0.0, *, keep_basis: bool = False) -> FTest:
        """The test of Lβ = `values`. Rows that repeat others add nothing.

        Satterthwaite's df depend on the basis of the rows. They are therefore found for the reduced echelon form,
        which is the same for every way to write a hypothesis, unless `keep_basis` vouches for the one given.
        """
        whitening = _whitening(rows @ self.transform)
        rank = len(whitening)
        if not rank or self._involve_unbounded(rows).any():
            return FTest(rank, np.nan, np.nan, np.nan)
        excess = whitening @ (self.estimates(rows) - values)
        independent = whitening @ (rows @ self.transform)
        covariance = independent @ self.sensitivity.covariance @ independent.T
        # A robust covariance has a rank under the number of clusters.
        relative = np.linalg.solve(independent @ self.unadjusted @ independent.T, covariance)
        if not np.isfinite(relative).all() or np.linalg.eigvals(relative).real.min() < 1e-10:
            return FTest(rank, np.nan, np.nan, np.nan)
        statistic = float(excess @ np.linalg.solve(covariance, excess)) / rank
        if self.method == "asymptotic":
            return FTest(rank, np.inf, statistic, special.chdtrc(rank, rank * statistic))
        if self.method == "kenward-roger" and rank > 1:
            degrees, factor = self._kenward_roger(independent)
            statistic *= factor
        elif self.sensitivity.degrees is not None and rank > 1:
            # As Hotelling's T². Pooling the rows' own df would reject 14% of true hypotheses of 5 df in 16 clusters.
            wishart = self.sensitivity.degrees.joint(independent)
            degrees = wishart - rank + 1 if wishart > rank - 1 else np.nan
            statistic *= degrees / wishart
        elif self.ignores_basis:
            degrees = self._pooled_degrees(independent, rank)
        else:
            basis = rows if keep_basis or rank == 1 else self._echelon_form(whitening @ rows)
            degrees = self._pooled_degrees(basis @ self.transform, rank)
        return FTest(rank, degrees, statistic, special.fdtrc(rank, degrees, statistic))

    def _orthonormal(self, rows: Floats) -> Floats:
        if rows.ndim == 1 or len(rows) <= BAND_ROWS:
            return rows @ self.transform
        return np.concatenate([band @ self.transform[used] for band, used in _bands(rows)])

    def _involve_unbounded(self, rows: Floats) -> Mask:
        """By more than rounding."""
        floor = 1e-12 * abs(rows).max(axis=-1, keepdims=True, initial=0)
        return (abs(rows[..., list(self.unbounded)]) > floor).any(axis=-1)

    def _echelon_form(self, rows: Floats) -> Floats:
        """Of independent rows. Each column is measured in its coefficient's error, so that units do not matter."""
        scaled = rows * np.linalg.norm(self.transform, axis=1)
        pivots = pivot_columns(scaled / abs(scaled).max())[: len(rows)]
        return np.linalg.solve(rows[:, pivots], rows) if len(pivots) == len(rows) else rows

    def _pooled_degrees(self, rows: Floats, rank: int) -> float:
        """Fai and Cornelius (1996): match the mean of F to that of its independent squared t statistics."""
        # The rows' own scales can differ vastly, so their covariance is factored in an orthonormal basis.
        basis, coordinates = np.linalg.qr(rows.T)
        variances, directions = np.linalg.eigh(basis.T @ self.sensitivity.covariance @ basis)
        axes = np.linalg.svd(coordinates.T @ directions * np.sqrt(variances.clip(min=0)), full_matrices=False)[0]
        degrees = self.orthonormal_degrees(axes[:, :rank].T @ rows)
        if np.allclose(degrees, degrees[0], rtol=0, atol=1e-8):
            return float(degrees.mean())
        return 2.0 if degrees.min() <= 2 else float(2 + rank / (1 / (degrees - 2)).sum())

    def _kenward_roger(self, rows: Floats) -> tuple[float, float]:
        """The degrees of freedom and the factor for F, in the notation of Kenward and Roger (1997)."""
        rank = len(rows)
        changes = np.linalg.solve(rows @ self.unadjusted @ rows.T, rows @ self.sensitivity.slopes @ rows.T)
        a1 = (np.einsum("sii->s", changes) ** 2).sum()
        a2 = np.einsum("sij,sji->", changes, changes)
        if abs(a1 - rank * a2) < 1e-9 * a1:  # The test is exact, and the general form can be 0/0.
            return 2 * rank / a2, 1.0
        b = (a1 + 6 * a2) / (2 * rank)
        g = ((rank + 1) * a1 - (rank + 4) * a2) / ((rank + 2) * a2)
        c1, c2, c3 = np.array([g, rank - g, rank + 2 - g]) / (3 * rank + 2 * (1 - g))
        rho = ((1 - a2 / rank) / (1 - c2 * b)) ** 2 * (1 + c1 * b) / (rank * (1 - c3 * b))
        degrees = 4 + (rank + 2) / (rank * rho - 1)
        return degrees, degrees * (1 - a2 / rank) / (degrees - 2)


def _bands(rows: Floats) -> Iterator[tuple[Floats, slice]]:
    """Some rows at a time, without the zeros at either side. The rows of a coefficient table are mostly those."""
    for start in range(0, len(rows), BAND_ROWS):
        band = rows[start : start + BAND_ROWS]
        filled = np.flatnonzero(band.any(axis=0))
        used = slice(filled[0], filled[-1] + 1) if len(filled) else slice(0)
        yield band[:, used], used


def _quadratic_forms(rows: Floats, matrix: Floats) -> Floats:
    """The diagonal of rows @ matrix @ rows′."""
    if rows.ndim == 1 or len(rows) <= BAND_ROWS:
        return np.vecdot(rows @ matrix, rows)
    return np.concatenate([np.vecdot(band @ matrix[used, used], band) for band, used in _bands(rows)])


def _whitening(rows: Floats) -> Floats:
    """W (rank × rows), such that W @ `rows` is an orthonormal basis for them."""
    lengths = np.linalg.norm(rows, axis=1)
    lengths[lengths == 0] = 1
    left, singular_values, _ = np.linalg.svd(rows / lengths[:, None], full_matrices=False)
    rank = int((singular_values > 1e-10).sum())
    return (left[:, :rank] / singular_values[:rank]).T / lengths


def contrasts_of(fit: Fitted, ddf: str) -> Contrasts:
    method = ddf_for(fit.recipe, ddf)
    found = fit.estimates
    # A factor under `||` promises results that no order of levels changes, which lmerTest's basis would break.
    codings = [part.coding for part in fit.recipe.parts if part.coding]
    ignores_basis = any(block.exchangeable for coding in codings for block in coding.blocks)
    sensitivity = fit.test_sensitivity(method)
    return Contrasts(
        method, found.coefficients, found.transform, found.covariance, sensitivity, found.unbounded, ignores_basis
    )


def fixed_covariance(fit: Fitted, ddf: str) -> Floats:
    """The covariance of the fixed effects. Only Kenward and Roger's needs more than the fit."""
    return contrasts_of(fit, ddf if ddf == "kenward-roger" else "asymptotic").covariance(np.eye(len(fit.fixed_effects)))


def coefficient_table(fit: Fitted, ddf: str, alpha: float) -> pd.DataFrame:
    return contrasts_of(fit, ddf).table(np.eye(len(fit.fixed_effects)), fit.recipe.names, alpha)


def t_table(estimate: Floats, se: Floats, df: Floats, index: pd.Index | list[str], alpha: float) -> pd.DataFrame:
    with np.errstate(divide="ignore", invalid="ignore"):
        t = estimate / se
    half = critical_t(df, alpha) * se
    columns = np.column_stack([estimate, se, df, t, two_sided_p(t, df), estimate - half, estimate + half])
    return pd.DataFrame(columns, index, ["estimate", "se", "df", "t", "p", "lower", "upper"])


def two_sided_p(t: Floats, df: Floats) -> Floats:
    return 2 * special.stdtr(df, -abs(t))


def critical_t(df: Floats, alpha: float) -> Floats:
    distinct, places = np.unique(df, return_inverse=True)  # The quantile is slow, and many rows share their df.
    return -special.stdtrit(distinct, alpha / 2)[places]
