"""t and F tests of combinations of the fixed effects, under each method for the denominator degrees of freedom."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ..fit.fitted import Fit
from ..objectives.gaussian.information import Sensitivity
from ..support.arrays import Floats
from ..support.errors import CrossedError
from ..support.record import record

METHODS = ("satterthwaite", "kenward-roger", "asymptotic")


class FTest(NamedTuple):
    num_df: int
    den_df: float
    F: float
    p: float


def method_named(ddf: str) -> str:
    if str(ddf).lower() not in METHODS:
        raise CrossedError(f"ddf must be one of {', '.join(map(repr, METHODS))}, not {ddf!r}.")
    return ddf.lower()


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise CrossedError(f"alpha must be between 0 and 1, such as 0.05 for 95% intervals, not {alpha!r}.")


@record
class Contrasts:
    """Tests of rows L, given for the data's columns. The work is done on orthonormal ones, where no digits cancel."""

    method: str
    coefficients: Floats
    transform: Floats
    unadjusted: Floats
    sensitivity: Sensitivity

    def estimates(self, rows: Floats) -> Floats:
        return rows @ self.transform @ self.coefficients

    def covariance(self, rows: Floats) -> Floats:
        rows = rows @ self.transform
        return rows @ self.sensitivity.covariance @ rows.T

    def errors(self, rows: Floats) -> Floats:
        rows = rows @ self.transform
        return np.sqrt(np.vecdot(rows @ self.sensitivity.covariance, rows))

    def degrees(self, rows: Floats) -> Floats:
        return self.orthonormal_degrees(rows @ self.transform)

    def orthonormal_degrees(self, rows: Floats) -> Floats:
        spread = sum((np.vecdot(rows @ slope, rows) ** 2 for slope in self.sensitivity.slopes), np.zeros(len(rows)))
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(spread == 0, np.inf, 2 * np.vecdot(rows @ self.unadjusted, rows) ** 2 / spread)

    def table(
        self, rows: Floats, index: pd.Index | list[str], alpha: float, shift: Floats | float = 0.0
    ) -> pd.DataFrame:
        check_alpha(alpha)
        estimate, se, df = self.estimates(rows) + shift, self.errors(rows), self.degrees(rows)
        with np.errstate(divide="ignore", invalid="ignore"):
            t = estimate / se
        half = critical_t(df, alpha) * se
        columns = np.column_stack([estimate, se, df, t, two_sided_p(t, df), estimate - half, estimate + half])
        return pd.DataFrame(columns, index, ["estimate", "se", "df", "t", "p", "lower", "upper"])

    def f_test(self, rows: Floats, values: Floats | float = 0.0) -> FTest:
        """The test of Lβ = `values`. Rows that repeat others add nothing."""
        excess, rows = self.estimates(rows) - values, rows @ self.transform
        left, sizes, _ = np.linalg.svd(rows / (lengths := np.linalg.norm(rows, axis=1) + 1e-300)[:, None], False)
        rank = int((sizes > 1e-10).sum())
        if not rank:
            return FTest(0, np.nan, np.nan, np.nan)
        whitening = (left[:, :rank] / sizes[:rank]).T / lengths
        excess, independent = whitening @ excess, whitening @ rows
        statistic = excess @ np.linalg.solve(independent @ self.sensitivity.covariance @ independent.T, excess) / rank
        if self.method == "asymptotic":
            return FTest(rank, np.inf, statistic, special.chdtrc(rank, rank * statistic))
        if self.method == "kenward-roger" and rank > 1:
            degrees, factor = self._kenward_roger(independent)
        else:
            degrees, factor = self._pooled_degrees(rows, rank), 1.0
        return FTest(rank, degrees, factor * statistic, special.fdtrc(rank, degrees, factor * statistic))

    def _pooled_degrees(self, rows: Floats, rank: int) -> float:
        """Fai and Cornelius (1996): match the mean of F to that of its independent squared t statistics."""
        axes = np.linalg.svd(rows @ np.linalg.cholesky(self.unadjusted), full_matrices=False)[0]
        degrees = self.orthonormal_degrees(axes[:, :rank].T @ rows)
        if np.ptp(degrees) < 1e-8:
            return float(degrees.mean())
        return 2.0 if degrees.min() <= 2 else float(2 + rank / (1 / (degrees - 2)).sum())

    def _kenward_roger(self, rows: Floats) -> tuple[float, float]:
        """The degrees of freedom and the factor for F, in the notation of Kenward and Roger (1997)."""
        rank = len(rows)
        changes = np.linalg.solve(rows @ self.unadjusted @ rows.T, rows @ self.sensitivity.slopes @ rows.T)
        a1, a2 = (np.einsum("sii->s", changes) ** 2).sum(), np.einsum("sij,sji->", changes, changes)
        if abs(a1 - rank * a2) < 1e-9 * a1:  # The test is exact, and the general form can be 0/0.
            return 2 * rank / a2, 1.0
        b, g = (a1 + 6 * a2) / (2 * rank), ((rank + 1) * a1 - (rank + 4) * a2) / ((rank + 2) * a2)
        c1, c2, c3 = np.array([g, rank - g, rank + 2 - g]) / (3 * rank + 2 * (1 - g))
        rho = ((1 - a2 / rank) / (1 - c2 * b)) ** 2 * (1 + c1 * b) / (rank * (1 - c3 * b))
        degrees = 4 + (rank + 2) / (rank * rho - 1)
        return degrees, degrees * (1 - a2 / rank) / (degrees - 2)


def contrasts_of(fit: Fit, ddf: str) -> Contrasts:
    method, estimates = method_named(ddf), fit.estimates
    if method == "asymptotic":
        sensitivity = Sensitivity(np.empty((0, *estimates.covariance.shape)), estimates.covariance)
    else:
        sensitivity = fit.kenward_roger if method == "kenward-roger" else fit.satterthwaite
    return Contrasts(method, estimates.coefficients, estimates.transform, estimates.covariance, sensitivity)


def fixed_covariance(fit: Fit, ddf: str) -> Floats:
    """The covariance of the fixed effects. Only Kenward and Roger's needs more than the fit."""
    return contrasts_of(fit, ddf if ddf == "kenward-roger" else "asymptotic").covariance(np.eye(len(fit.fixed_effects)))


def coefficient_table(fit: Fit, ddf: str, alpha: float) -> pd.DataFrame:
    return contrasts_of(fit, ddf).table(np.eye(len(fit.fixed_effects)), fit.recipe.names, alpha)


def two_sided_p(t: Floats, df: Floats) -> Floats:
    return 2 * special.stdtr(df, -abs(t))


def critical_t(df: Floats, alpha: float) -> Floats:
    distinct, places = np.unique(df, return_inverse=True)  # The quantile is slow, and many rows share their df.
    return -special.stdtrit(distinct, alpha / 2)[places]
