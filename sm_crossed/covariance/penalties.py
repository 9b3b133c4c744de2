"""The covariances that a smooth's penalties stand for. No formula names them."""

from functools import cached_property

import numpy as np

from ..support.types import Floats, record
from .factored import Diagonal
from .structure import LEAST_VARIANCE, Chart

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
