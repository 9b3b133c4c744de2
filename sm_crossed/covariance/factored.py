"""`us`, `rr`, `diag` and a smooth's penalties: the structures whose parameters are the entries of a factor of Σ."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..support import Floats, Indices, Mask, record
from ..support.blocks import eigen
from .structure import LEAST_VARIANCE, Chart, Structure, StructureParameter, spectrum, with_floor


@record
class Unstructured(Structure):
    """Any Σ. θ is a Cholesky factor in its principal axes, whose zero pivots come last and so hide no direction."""

    rank: int | None = None  # The factor's columns, if they are fewer than its rows.
    name = "us"
    homogeneous_choices = (False,)
    is_free = True

    @cached_property
    def parameter_count(self) -> int:
        return len(self._triangle[0])

    @cached_property
    def _triangle(self) -> tuple[Indices, ...]:
        """The row and column of each θ in the factor."""
        return np.tril_indices(self.size, 0, self.rank)

    @cached_property
    def _pairs(self) -> tuple[Indices, ...]:
        """The row and column of each correlation that is a parameter."""
        return np.tril_indices(self.size, -1, (self.rank or self.size) - 1)

    @cached_property
    def correlation_entries(self) -> Mask:
        rows, columns = self._pairs
        entries = np.zeros((len(rows), self.size, self.size), dtype=bool)
        entries[np.arange(len(rows)), rows, columns] = True
        return entries

    def correlation_names(self, names: Sequence[str]) -> list[str]:
        return [f"cor_{names[row]}.{names[column]}" for row, column in zip(*self._pairs, strict=True)]

    def linear_basis(self) -> Floats:
        rows, columns = self._triangle
        basis = np.zeros((len(rows), self.size, self.size))
        basis[np.arange(len(rows)), rows, columns] = 1
        return np.maximum(basis, basis.mT)

    def chart(self, covariance: Floats, noise: Floats | float) -> Chart:
        axes, sds = spectrum(covariance, LEAST_VARIANCE)
        rows, columns = self._triangle
        # Each θ adds one axis to one column of the factor. Both are batch × θ × size.
        added = axes.mT.take(rows, 1)
        present = (axes.mT * sds[..., None]).take(columns, 1)
        half = added[..., None] * present[:, :, None]

        def curvature(gradient: Floats) -> Floats:
            return 2 * (added @ gradient @ added.mT) * np.equal.outer(columns, columns)

        return Chart(axes, sds, half + half.mT, curvature, np.sqrt(sds**2 + noise).take(rows, 1))

    def move(self, covariance: Floats, step: Floats) -> Floats:
        axes, sds = spectrum(covariance)
        rows, columns = self._triangle
        change = np.zeros(covariance.shape)
        change[:, rows, columns] = step
        factor = axes * sds[:, None] + axes @ change
        return factor @ factor.mT

    def nearest(self, matrix: Floats, floor: Floats | float) -> Floats:
        return with_floor(matrix, floor)

    def snap(self, covariance: Floats, negligible: Floats | float) -> Floats:
        variances, axes = eigen(covariance)
        if variances.min() >= negligible:
            return covariance
        return axes * np.where(variances < negligible, 0, variances)[:, None] @ axes.mT

    def with_scaled_sd(self, covariance: Floats, transform: Floats, sd: StructureParameter, factor: float) -> Floats:
        effect = transform[sd.row]
        change = self.identity + (factor - 1) * np.outer(effect, effect) / (effect @ effect)
        return change @ covariance @ change.T

    def with_correlation(
        self, covariance: Floats, transform: Floats, correlation: StructureParameter, target: float
    ) -> Floats:
        """The second effect becomes a mix of itself and the first, with the same variance."""
        pair = transform[[correlation.row, correlation.column]]  # 2 × size
        among = pair @ covariance @ pair.T
        first_sd, second_sd = np.sqrt(abs(among.diagonal()) + 1e-100)
        present = np.clip(among[0, 1] / (first_sd * second_sd), -1 + 1e-15, 1 - 1e-15)
        of_itself = np.sqrt((1 - target**2) / (1 - present**2))
        of_first = (target - of_itself * present) * second_sd / first_sd
        added = of_first * pair[0] + (of_itself - 1) * pair[1]
        change = self.identity + np.outer(np.linalg.pinv(pair)[:, 1], added)
        return change @ covariance @ change.T


@record
class ReducedRank(Unstructured):
    """Any Σ of at most this `rank`, whose factor has only so many columns.

    The SDs and each column's correlations with the first `rank` − 1 are as many as θ, and give the rest but for signs.
    """

    rank: int = 1
    name = "rr"
    is_free = False

    def linear_basis(self) -> None:  # type: ignore[override]
        return None

    def eigenvalues(self, root: Floats, gram: Floats) -> Floats:
        return super().eigenvalues(root, gram)[: self.rank]

    def _leading(self, covariance: Floats) -> Floats:
        """The part of Σ along its first principal axes."""
        axes, sds = spectrum(covariance)
        factor = (axes * sds[:, None])[..., : self.rank]
        return factor @ factor.mT

    def move(self, covariance: Floats, step: Floats) -> Floats:
        return self._leading(super().move(covariance, step))

    def nearest(self, matrix: Floats, floor: Floats | float) -> Floats:
        return self._leading(with_floor(matrix, floor))


class Diagonal(Structure):
    """Uncorrelated columns. θ is the standard deviations."""

    name = "diag"
    is_correlated = False

    def root(self, covariance: Floats) -> Floats:
        return np.sqrt(covariance)

    def linear_basis(self) -> Floats:
        return self.variance_of_column[:, None] * self.identity

    def _with_variances(self, variances: Floats) -> Floats:
        return (variances @ self.variance_of_column)[:, None] * self.identity

    def chart(self, covariance: Floats, noise: Floats | float) -> Chart:
        columns = self.variance_of_column
        variances = self.variances(covariance)
        sds = np.sqrt(variances + LEAST_VARIANCE)

        def curvature(gradient: Floats) -> Floats:
            return 2 * columns * gradient.diagonal(0, -2, -1)[:, None] @ columns.T

        directions = 2 * sds[..., None, None] * columns[:, None] * self.identity
        return Chart(self.identity, sds @ columns, directions, curvature, np.sqrt(variances + noise))

    def move(self, covariance: Floats, step: Floats) -> Floats:
        return self._with_variances((np.sqrt(self.variances(covariance)) + step) ** 2)

    def nearest(self, matrix: Floats, floor: Floats | float) -> Floats:
        return self._with_variances(np.maximum(self.variances(matrix), floor))

    def snap(self, covariance: Floats, negligible: Floats | float) -> Floats:
        return np.where(covariance < negligible, 0, covariance)


# Where two margins' variances both vanish, the likelihood has a corner, in their ratio. This floor rounds it off.
FLOOR = 1e-9


class Penalty(Diagonal):
    """The columns are scaled so that each penalty is a sum of squares, and its weight is one over a variance."""

    def eigenvalues(self, root: Floats, gram: Floats) -> Floats:
        """A variance of zero is a straight line: an ordinary answer, which makes no fit singular."""
        return np.full(self.size, np.inf)


@record
class TensorPenalty(Penalty):
    """Column c has the precision Σⱼ `penalties`[j, c] / τⱼ², where each margin has τ² = θ² + `FLOOR`."""

    penalties: Floats = None  # type: ignore[assignment]

    @cached_property
    def parameter_count(self) -> int:
        return len(self.penalties)

    def linear_basis(self) -> None:  # type: ignore[override]
        return None

    def _margin_variances(self, matrix: Floats, least_share: float = 1e-13) -> Floats:
        """τ² (batch × margins) for the diagonal of a matrix: exactly, or by least squares in the relative errors."""
        variances = np.nan_to_num(matrix.diagonal(0, -2, -1)).clip(min=LEAST_VARIANCE)
        shares = variances[:, :, None] * self.penalties.T  # batch × size × margins. Times 1 / τ², a row sums to 1.
        sizes = shares.max(axis=1)
        precisions = np.linalg.pinv(shares / sizes[:, None], rcond=1e-12).sum(axis=2)
        return sizes / precisions.clip(min=least_share)

    def _with_variances(self, variances: Floats) -> Floats:
        return self.identity / ((1 / variances.clip(min=FLOOR)) @ self.penalties)[:, None]

    def _sds(self, covariance: Floats) -> Floats:
        """θ (batch × margins)."""
        return np.sqrt((self._margin_variances(covariance) - FLOOR).clip(min=LEAST_VARIANCE))

    def chart(self, covariance: Floats, noise: Floats | float) -> Chart:
        sds = self._sds(covariance)[:, :, None]
        squares = sds**2 + FLOOR
        precisions = self.penalties / squares  # batch × margins × size
        variances = 1 / precisions.sum(axis=1, keepdims=True)
        in_squares = precisions * variances / squares  # The slope of each log variance in τ².
        rates = 2 * sds * in_squares  # And in θ.

        def curvature(gradient: Floats) -> Floats:
            weights = variances * gradient.diagonal(0, -2, -1)[:, None]
            own = (weights * in_squares * (2 - 8 * sds**2 / squares)).sum(axis=2, keepdims=True)
            return 2 * (weights * rates) @ rates.mT + own * np.eye(len(self.penalties))

        directions = (variances * rates)[..., None] * self.identity
        return Chart(self.identity, np.sqrt(variances[:, 0]), directions, curvature, np.sqrt(squares[..., 0] + noise))

    def move(self, covariance: Floats, step: Floats) -> Floats:
        return self._with_variances((self._sds(covariance) + step) ** 2 + FLOOR)

    def nearest(self, matrix: Floats, floor: Floats | float) -> Floats:
        # A start where one penalty has no weight would be on a plateau.
        variances = self._margin_variances(np.maximum(matrix, 1e-6 * floor), least_share=0.01)
        return self._with_variances(np.maximum(variances, floor))

    def snap(self, covariance: Floats, negligible: Floats | float) -> Floats:
        """A margin's vanishing variance takes others with it, at rates that its parameter is read from."""
        return covariance
