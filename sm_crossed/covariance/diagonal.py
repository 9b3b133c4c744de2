"""`diag`: uncorrelated columns."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..support.types import Floats, Mask
from .structure import LEAST_VARIANCE, Chart, Structure


class Diagonal(Structure):
    """θ is the standard deviations."""

    name = "diag"
    is_correlated = False

    @property
    def correlation_entries(self) -> Mask:
        return np.empty((0, self.size, self.size), dtype=bool)

    def correlation_names(self, names: Sequence[str]) -> list[str]:
        return []

    def root(self, covariance: Floats) -> Floats:
        return np.sqrt(covariance)

    @cached_property
    def _basis(self) -> Floats:
        """∂Σ/∂variance (variances × size × size)."""
        return self.variance_of_column[:, None] * self.identity

    def linear_basis(self) -> Floats:
        return self._basis

    def _with_variances(self, variances: Floats) -> Floats:
        return (variances @ self.variance_of_column)[:, None] * self.identity

    def chart(self, covariance: Floats, noise: Floats | float) -> Chart:
        columns = self.variance_of_column
        variances = self.variances(covariance)
        sds = np.sqrt(variances + LEAST_VARIANCE)

        def curvature(gradient: Floats) -> Floats:
            return 2 * columns * gradient.diagonal(0, -2, -1)[:, None] @ columns.T

        directions = 2 * sds[..., None, None] * self._basis
        return Chart(self.identity, sds @ columns, directions, curvature, np.sqrt(variances + noise))

    def move(self, covariance: Floats, step: Floats) -> Floats:
        return self._with_variances((np.sqrt(self.variances(covariance)) + step) ** 2)

    def nearest(self, matrix: Floats, floor: Floats | float) -> Floats:
        return self._with_variances(np.maximum(self.variances(matrix), floor))

    def snap(self, covariance: Floats, negligible: Floats | float) -> Floats:
        return np.where(covariance < negligible, 0, covariance)
