"""A known covariance A among a factor's levels, so that its effects have the covariance A ⊗ Σ."""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from ..support.types import Floats, Indices, record


@record
class Relation:
    """A, given by a lower triangular `root` R with R′R = A⁻¹, whose rows and columns are the levels in `order`.

    For a pedigree, parents come before their offspring, and a row of R is an animal's standardised
    deviation from its parents' mean. The data's covariance is `unit`² × A.
    """

    root: sparse.csr_array
    order: Indices
    unit: float = 1.0

    @classmethod
    def of(cls, root: sparse.csr_array, order: Indices, mean_variance: float) -> "Relation":
        """With a mean variance of 1, as independent levels have, whatever units the data's covariance has."""
        unit = mean_variance**0.5
        return cls(root * unit, order, unit)

    @cached_property
    def precision(self) -> sparse.csr_array:
        """A⁻¹ (levels × levels)."""
        by_level = self.root[:, np.argsort(self.order)]
        if by_level.nnz > len(self.order) ** 2 / 10:  # From a dense A.
            by_level = by_level.toarray()
        return sparse.csr_array(by_level.T @ by_level)

    @cached_property
    def log_determinant(self) -> float:
        """log|A|."""
        return -2 * float(np.log(abs(self.root.diagonal())).sum())

    @cached_property
    def _solver(self) -> SuperLU:
        return splu(sparse.csc_array(self.root), permc_spec="NATURAL", diag_pivot_thresh=0)

    def times(self, values: Floats) -> Floats:
        """A times `values` (levels × columns)."""
        return self.correlate(self._solver.solve(values[self.order], trans="T"))

    def correlate(self, independent: Floats) -> Floats:
        """Columns with the covariance A, from `independent` ones (levels × columns) of unit variance."""
        result = np.empty(independent.shape)
        result[self.order] = self._solver.solve(independent)
        return result
