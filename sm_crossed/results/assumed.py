"""A model with assumed parameters, for planning a study."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..design.assembly import Design
from ..design.build import build_quietly
from ..fit.fitted import Fitted
from ..fit.kind import Options
from ..fit.population import Population, assumed_population, number
from ..kinds import kind_of
from ..measures.effects import covariance_table
from ..support.display import Displayed
from ..support.errors import CrossedError, FormulaError
from .simulation import SimulationMethods


class AssumedModel(SimulationMethods, Displayed):
    """What `model.assume` returns. It has `simulate` and `power`, and analyses each study as `model.fit()` would."""

    def __init__(self, population: Population, others: dict[str, float]) -> None:
        self._assumed = population
        self._others = others

    @property
    def _population(self) -> Population:
        return self._assumed

    def _fit_design(self, design: Design) -> Fitted:
        return kind_of(design.recipe).fit(design, Options())

    def _method(self, ddf: str | None) -> str:
        return kind_of(self._assumed.design.recipe).ddf_for(ddf)

    def sections(self) -> list[str | pd.DataFrame]:
        population = self._assumed
        recipe = population.design.recipe
        values = np.append(population.fixed_effects, list(self._others.values()))
        sections: list[str | pd.DataFrame] = [
            f"Assumed parameters of {recipe.formula}, on {len(population.design):,} rows",
            pd.DataFrame({"value": values}, [*recipe.names, *self._others]),
        ]
        if recipe.parts:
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
    design = _with_trials(design)
    values = dict(others or {})
    if sigma is not None:
        values["sigma"] = sigma
    # For ids without correlated effects of their own, `cor` can only mean the correlation of their residuals.
    residual = design.recipe.residual
    if residual and isinstance(cor, Mapping) and residual.ids.name in cor:
        own = [part for part in design.recipe.parts if part.grouping.name == residual.ids.name]
        if not any(len(part.covariance_structure.correlation_entries) for part in own):
            cor = dict(cor)
            values["cor"] = cor.pop(residual.ids.name)
    values = {name: number(value, name) for name, value in values.items()}
    response_model = kind_of(design.recipe).assume(design, values)
    return AssumedModel(assumed_population(design, fixed, sd, cor, response_model), response_model.defaults | values)
