"""`ar1`: columns that are k apart have the correlation ρᵏ."""

from functools import cached_property

import numpy as np

from ..support.types import Floats, Mask
from .stationary import OneCorrelation


class Autoregressive(OneCorrelation):
    name = "ar1"
    homogeneous_choices = (True, False)
    is_ordered = True
    special_cases = ("ou",)

    @cached_property
    def correlation_entries(self) -> Mask:
        return np.eye(self.size, k=-1, dtype=bool)[None]

    def by_lag(self, correlations: Floats) -> Floats:
        return np.cumprod(np.where(np.arange(self.size) == 0, 1, correlations), axis=-1)

    def linear_basis(self) -> None:
        return None
