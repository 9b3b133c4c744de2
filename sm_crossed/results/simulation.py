"""The methods that simulate, which fits share with a model whose parameters are assumed."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..design import Design, build_quietly
from ..fit.fitted import Fitted
from ..fit.kind import Options
from ..fit.population import Population, assumed_population, number
from ..inference.resampling import Seed, Study, seeds_for, simulate
from ..kinds import kind_of
from ..measures.effects import covariance_table
from ..report.result_plots import PowerCurve
from ..support import CrossedError, Displayed, FormulaError
from ..support.choices import Ddf


class SimulationMethods:
    _population: Population
    _fit_design: Callable[[Design], Fitted]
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
        ddf: Ddf | None = None,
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
        seed, n_jobs
            As in a fit's `parametric_bootstrap`.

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


class AssumedModel(SimulationMethods, Displayed):
    """What `model.assume` returns. It has `simulate` and `power`, and analyses each study as `model.fit()` would."""

    def __init__(self, population: Population, others: dict[str, float]) -> None:
        self._population = population
        self._others = others

    def _fit_design(self, design: Design) -> Fitted:
        kind = kind_of(design.recipe)
        return kind.fit(design, Options(reml=kind.reml_for(design.recipe, None)))

    def _method(self, ddf: str | None) -> str:
        recipe = self._population.design.recipe
        return kind_of(recipe).ddf_for(recipe, {"ddf": ddf})

    def sections(self) -> list[str | pd.DataFrame]:
        population = self._population
        recipe = population.design.recipe
        values = np.append(population.fixed_effects, list(self._others.values()))
        sections: list[str | pd.DataFrame] = [
            f"Assumed parameters of {recipe.formula}, on {len(population.design):,} rows",
            pd.DataFrame({"value": values}, [*recipe.names, *self._others]),
        ]
        if recipe.random_terms:
            sections.append(covariance_table(recipe, [root @ root.T for root in population.roots]).fillna(""))
        return sections


def _with_trials(design: Design) -> Design:
    """Without its successes, `cbind(k, n - k)` still says how many trials a row has, which any k reveals."""
    source = design.source
    response = design.recipe.response_name
    if source.has_response or not response.startswith("cbind("):
        return design
    successes = response.removeprefix("cbind(").partition(",")[0].strip("` ")
    table = source.table.copy()
    if successes not in table:
        table.add(successes, np.zeros(len(table)), "The successes")
    try:
        return build_quietly(replace(source, table=table, has_response=True))
    except FormulaError:
        raise CrossedError(
            f"The data do not say how many trials {response} has. Put them in a column n, and write cbind(k, n - k)."
        ) from None


def assumed_model(design: Design, fixed: Any, sd: Any, cor: Any, sigma: float | None, others: Any) -> AssumedModel:
    """From the arguments of `model.assume`."""
    design.recipe.refuse_smooths("assume() takes no curves", "Put the curve in an offset(), or use a pilot's power()")
    design = _with_trials(design)
    values = dict(others or {})
    if sigma is not None:
        values["sigma"] = sigma
    # For ids without correlated effects of their own, `cor` can only mean the correlation of their residuals.
    residual = design.recipe.residual
    if residual and isinstance(cor, Mapping) and residual.ids.name in cor:
        own = [part for part in design.recipe.random_terms if part.grouping.name == residual.ids.name]
        if not any(len(part.covariance_structure.correlation_entries) for part in own):
            cor = dict(cor)
            values["cor"] = cor.pop(residual.ids.name)
    values = {name: number(value, name) for name, value in values.items()}
    response_model = kind_of(design.recipe).assume(design, values)
    return AssumedModel(assumed_population(design, fixed, sd, cor, response_model), response_model.defaults | values)
