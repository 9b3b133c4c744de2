"""The covariances that a smooth's penalties stand for. No formula names them."""

from functools import cached_property

import numpy as np

from ..support.types import Floats, record
from .factored import Diagonal
from .structure import LEAST_VARIANCE, Chart


class Penalty(Diagonal):
    """The columns are scaled so that each penalty is a sum of squares, and its weight is one over a variance."""

    def eigenvalues(self, root: Floats, gram: Floats) -> Floats:
        """A variance of zero is a straight line: an ordinary answer, which makes no fit singular."""
        return np.full(self.size, np.inf)


@record
class TensorPenalty(Penalty):
    """Column c has the precision Σⱼ `penalties`[j, c] / θⱼ², for an SD θⱼ in the direction of each margin."""

    penalties: Floats = None  # type: ignore[assignment]

    @cached_property
    def parameter_count(self) -> int:
        return len(self.penalties)

    def linear_basis(self) -> None:  # type: ignore[override]
        return None

    def _margin_variances(self, matrix: Floats) -> Floats:
        """θ² (batch × margins) for the diagonal of a matrix: exactly, or by least squares in the relative errors."""
        variances = np.nan_to_num(matrix.diagonal(0, -2, -1)).clip(min=LEAST_VARIANCE)
        shares = variances[:, :, None] * self.penalties.T  # batch × size × margins. Times 1 / θ², a row sums to 1.
        sizes = shares.max(axis=1)
        precisions = np.linalg.pinv(shares / sizes[:, None], rcond=1e-12).sum(axis=2)
        return sizes / precisions.clip(min=1e-6)

    def _with_variances(self, variances: Floats) -> Floats:
        return self.identity / ((1 / variances.clip(min=LEAST_VARIANCE)) @ self.penalties)[:, None]

    def chart(self, covariance: Floats, noise: Floats | float) -> Chart:
        squares = self._margin_variances(covariance)
        sds = np.sqrt(squares)[:, :, None]
        precisions = self.penalties / sds**2  # batch × margins × size
        variances = 1 / precisions.sum(axis=1, keepdims=True)
        shares = precisions * variances
        rates = shares / sds  # Half the slope of each log variance.

        def curvature(gradient: Floats) -> Floats:
            weighted = rates * variances * gradient.diagonal(0, -2, -1)[:, None]
            return 8 * weighted @ rates.mT - 6 * (weighted / sds).sum(axis=2, keepdims=True) * np.eye(len(sds[0]))

        directions = (2 * variances * rates)[..., None] * self.identity
        return Chart(self.identity, np.sqrt(variances[:, 0]), directions, curvature, np.sqrt(squares + noise))

    def move(self, covariance: Floats, step: Floats) -> Floats:
        return self._with_variances((np.sqrt(self._margin_variances(covariance)) + step) ** 2)

    def nearest(self, matrix: Floats, floor: Floats | float) -> Floats:
        return self._with_variances(np.maximum(self._margin_variances(np.maximum(matrix, 1e-6 * floor)), floor))

    def snap(self, covariance: Floats, negligible: Floats | float) -> Floats:
        """A margin's vanishing variance takes others with it, at rates that its parameter is read from."""
        return covariance
