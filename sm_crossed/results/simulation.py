"""The methods that simulate, which fits and assumed models share."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..design.assembly import Design
from ..fit.fitted import Fitted
from ..fit.population import Population
from ..inference.power import Study
from ..inference.refitting import Seed, seeds_for
from ..inference.simulation import simulate
from ..report.result_plots import PowerCurve
from ..support.errors import CrossedError


class SimulationMethods:
    @property
    def _population(self) -> Population:
        raise NotImplementedError

    def _fit_design(self, design: Design) -> Fitted:
        raise NotImplementedError

    _method: Callable[[str | None], str]

    def simulate(self, n: int = 1, seed: Seed = None) -> pd.DataFrame:
        """Draw responses from the model, with new random effects.

        Parameters
        ----------
        n : int
            The number of draws.
        seed : int or numpy.random.Generator, optional
            The same seed gives the same draws.

        Returns
        -------
        DataFrame
            A column a draw, in the response's own form: numbers, labels or proportions. For
            ``cbind(successes, failures)``, the successes out of the same trials.

        Examples
        --------
        >>> fit.simulate(100, seed=1).mean().quantile([0.025, 0.975])
        """
        return simulate(self._population, seeds_for(n, seed))

    def power(
        self,
        term: str,
        n: int = 1000,
        *,
        effect: Any = None,
        levels: Mapping[str, Any] | None = None,
        alpha: float = 0.05,
        ddf: str | None = None,
        seed: Seed = None,
        n_jobs: int | None = 1,
    ) -> Any:
        """The share of simulated studies in which a test is significant.

        Parameters
        ----------
        term : str
            A term, for the type 3 test that `anova` makes; or a coefficient's label, for its own test.
        n : int
            The number of simulations.
        effect : float, sequence or dict, optional
            Replaces that term's coefficients, in order or by name.
        levels : dict, optional
            Other numbers of levels, such as ``{"subject": 60}``. Lists of numbers give a row for each size.
        alpha : float
            The test's level.
        ddf : str, optional
            The method for the test's degrees of freedom.
        seed : int or numpy.random.Generator, optional
            The same seed gives the same result for any `n_jobs`.
        n_jobs : int
            The number of processes, as in joblib.

        Returns
        -------
        Series or DataFrame
            `power`, its exact 95% Monte Carlo interval `lower` and `upper`, and the counts `n` and `failed`. A Series
            is named by its test. A table of sizes has that in ``attrs["test"]``, and has ``.plot()``.

        Examples
        --------
        >>> fit.power("so", effect=0.05, levels={"subject": [20, 40, 60]}, seed=1).plot()
        """
        levels = {} if levels is None else levels
        if not isinstance(levels, Mapping):
            raise CrossedError("levels must be a dict of factors and their numbers of levels, such as {'subject': 60}.")
        study = Study(self._population, self._fit_design, term, alpha, self._method(ddf)).with_effect(effect)
        seeds = seeds_for(n, seed)
        if not any(np.ndim(counts) for counts in levels.values()):
            return study.power(levels, seeds, n_jobs)
        curve = PowerCurve(study.curve(levels, seeds, n_jobs))
        curve.attrs["test"] = study.test
        return curve
