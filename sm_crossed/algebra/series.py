"""Levels whose correlations A depend on a parameter: the points of latent series, one series after another.

With Φ holding each point's correlation with the one before it, and L = (I − Φ)⁻¹, A is L + L′ − I. So A and its
derivatives in r are applied by recursions, and A⁻¹ has three diagonals.

The effects' covariance C = Σ₀₀ A(Σ₀₁ / Σ₀₀) is not linear in Σ, but it changes by dΣ₀₀ M₀ + dΣ₀₁ M₁, where M₁ = A′ and
M₀ = A − rA′, and it equals Σ₀₀ M₀ + Σ₀₁ M₁. So each level has a second effect that no row uses, and where related
levels have A times their scores, a series has M₀ and M₁ times those of its first effect. Gradients need no more.
"""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from ..covariance.stationary import Chain
from ..support import Floats, record

# Under this variance, rounding swamps the log determinant's slope in r, which then moves the likelihood by nothing.
NO_VARIANCE = 1e-13


@record
class SeriesRelation:
    """The `gaps` (levels,) lead to each point from the one before it, and are infinite where a series starts.

    It has the members of a `Relation`, for one `persistence` r.
    """

    structure: Chain
    gaps: Floats
    persistence: float = 0.5
    unit = 1.0

    def at(self, covariance: Floats) -> "SeriesRelation":
        """For the term's block of one Σ."""
        return SeriesRelation(self.structure, self.gaps, self.structure.persistence(covariance))

    @cached_property
    def _carried(self) -> Floats:
        """Φ's entries, and their first two derivatives (3 × levels)."""
        is_linked = np.isfinite(self.gaps)
        return np.array(self.structure.carried(self.persistence, np.where(is_linked, self.gaps, 1))) * is_linked

    @cached_property
    def _innovations(self) -> Floats:
        """The variance of each point, given the one before it."""
        return (1 - self._carried[0] ** 2).clip(min=1e-15)

    @cached_property
    def whitening(self) -> sparse.csr_array:
        scales = self._innovations**-0.5
        return sparse.diags_array([scales, -(scales * self._carried[0])[1:]], offsets=[0, -1], format="csr")

    @cached_property
    def precision(self) -> sparse.csr_array:
        return sparse.csr_array(self.whitening.T @ self.whitening)

    @property
    def links(self) -> sparse.csr_array:
        """Not zero wherever the precision can be, whatever r is."""
        return SeriesRelation(self.structure, np.where(np.isfinite(self.gaps), 1, np.inf)).precision

    @property
    def log_determinant(self) -> float:
        return float(np.log(self._innovations).sum())

    def _recursion(self, values: Floats, is_backward: bool = False) -> Floats:
        """L, or else L′, times `values` (levels × columns)."""
        bands = np.array([np.ones(len(values)), -np.roll(self._carried[0], -1)])
        return lapack.dtbtrs(bands, values, "L", "T" if is_backward else "N", "U")[0] if values.size else values

    def _shifted(self, values: Floats, order: int, is_backward: bool = False) -> Floats:
        """A derivative of Φ, or else of Φ′, times `values`."""
        entries = self._carried[order][:, None]
        return np.roll(entries * values, -1, axis=0) if is_backward else entries * np.roll(values, 1, axis=0)

    def correlate(self, independent: Floats) -> Floats:
        return self._recursion(np.sqrt(self._innovations)[:, None] * independent)

    def derivatives_times(self, values: Floats, count: int) -> Floats:
        """A and its first derivatives in r, `count` matrices in all, times `values` (count × levels × columns)."""
        total = np.zeros((count, *values.shape))
        total[0] = -values
        for is_backward in (False, True):
            found = [self._recursion(values, is_backward)]
            for order in range(1, count):  # By differentiating x = values + Φx.
                pushed = order * self._shifted(found[-1], 1, is_backward)
                if order == 2:
                    pushed += self._shifted(found[0], 2, is_backward)
                found.append(self._recursion(pushed, is_backward))
            total += found
        return total

    def related(self, scores: Floats) -> Floats:
        """M₀ and M₁ times the first effect's `scores`, in their shape (levels × 2 × columns)."""
        plain, slope = self.derivatives_times(scores[:, 0], 2)
        return np.stack([plain - self.persistence * slope, slope], axis=1)

    def determinant_slopes(self, variance: float, own: Floats, with_earlier: Floats) -> Floats:
        """Each level's part of tr(A′Z′V⁻¹Z), from K's entries for it alone and `with_earlier`, the level before it."""
        if variance < NO_VARIANCE:
            return np.zeros(len(own))
        carried, slopes, _ = self._carried
        earlier = np.roll(own, 1)
        # The posterior's variance of each innovation, and its covariance with the point before, over the prior's.
        spread = (own - 2 * carried * with_earlier + carried**2 * earlier) / (variance * self._innovations)
        shared = (with_earlier - carried * earlier) / variance
        return 2 * slopes * (carried * (spread - 1) - shared) / (variance * self._innovations)
