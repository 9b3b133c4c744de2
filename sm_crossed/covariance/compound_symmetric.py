"""`cs`: every pair of columns has the same correlation."""

from functools import cached_property

import numpy as np

from ..support.types import Floats, Mask
from .stationary import OneCorrelation


class CompoundSymmetric(OneCorrelation):
    name = "cs"

    @property
    def lowest_correlation(self) -> float:
        return -1 / (self.size - 1)

    @cached_property
    def correlation_entries(self) -> Mask:
        return np.tri(self.size, k=-1, dtype=bool)[None]

    def by_lag(self, correlations: Floats) -> Floats:
        return np.where(np.arange(self.size) == 0, 1, correlations)
