"""The results' intraclass correlations and reliabilities."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, overload

import pandas as pd

from ..inference.coefficients import check_alpha
from ..inference.resampling.bootstrap import Seed, bootstrap, seeds_for
from ..measures import effects, explained
from ..support.display import noted
from .base import ResultsBase

Counts = Mapping[str, float] | float | None


class ReliabilityMethods(ResultsBase):
    @overload
    def icc(self, average: Counts = None, *, interval: Literal[False] = False) -> pd.Series: ...

    @overload
    def icc(
        self,
        average: Counts = None,
        *,
        interval: Literal[True],
        alpha: float = ...,
        n: int = ...,
        seed: Seed = ...,
        n_jobs: int | None = ...,
    ) -> pd.DataFrame: ...

    def icc(
        self,
        average: Counts = None,
        *,
        interval: bool = False,
        alpha: float = 0.05,
        n: int = 1000,
        seed: Seed = 0,
        n_jobs: int | None = 1,
    ) -> Any:
        """Each grouping factor's share of the random plus residual variance.

        Parameters
        ----------
        average : dict or number, optional
            Gives the shares in a mean, and so its reliability: over so many levels of some factors, or so many rows.
        interval : bool
            Gives a table of `estimate, lower, upper`, by a parametric bootstrap.
        alpha : float
            0.05 gives 95% intervals.
        n, seed, n_jobs
            As in `parametric_bootstrap`.

        Examples
        --------
        >>> fit.icc(average={"rater": 4})["target"]
        >>> fit.icc(interval=True)
        """
        statistic = partial(explained.intraclass_correlations, average=average)
        if not interval:
            return statistic(self._fit)
        check_alpha(alpha)
        found = bootstrap(self._fit, seeds_for(n, seed), n_jobs, statistic)
        note = f"{100 * (1 - alpha):g}% intervals from {len(found.draws):,} replicates of a parametric bootstrap."
        return noted(explained.accelerated_intervals(found, alpha), [note])

    def reliability(self, group: str | None = None, effect: str | None = None) -> float:
        """Cullis's heritability: the share of the differences between levels that their predicted effects capture.

        Parameters
        ----------
        group : str, optional
            The grouping factor, if there are several.
        effect : str, optional
            One of its random effects, by default the first.

        Examples
        --------
        >>> fit.reliability("variety")
        """
        return effects.cullis_reliability(self._fit, self._grouping(group), effect)
