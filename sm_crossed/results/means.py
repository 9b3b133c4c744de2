"""The results' tests of terms and marginal means."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ..inference.marginal_means import MarginalMeans, marginal_means
from ..inference.term_tests import term_table, type_named
from .base import ResultsBase


class MeansMethods(ResultsBase):
    def anova(self, type: int | str = 3, ddf: str | None = None) -> pd.DataFrame:
        """F tests of type 1, 2 or 3, a row a fixed term: `num_df, den_df, F, p`."""
        return term_table(self._fit, type_named(type), self._method(ddf))

    def emmeans(
        self,
        factors: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        *,
        ddf: str | None = None,
        alpha: float = 0.05,
    ) -> MarginalMeans:
        """Marginal means of some columns, over other factors equally, with covariates at their means or `at`."""
        return marginal_means(self._fit, factors, by, at, self._method(ddf), alpha)
