"""A model with assumed parameters, for planning a study."""

import numpy as np
import pandas as pd

from ..design.assembly import Design
from ..fit.fitted import Fitted
from ..fit.kinds import ddf_for, fit_design
from ..fit.population import Population
from ..measures.effects import covariance_table
from ..support.display import Displayed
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
        return fit_design(design)

    def _method(self, ddf: str | None) -> str:
        return ddf_for(self._assumed.design.recipe, ddf)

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
