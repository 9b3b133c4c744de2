"""Responses drawn from a model, as a table in the form of the data's own."""

import numpy as np
import pandas as pd

from ..fit.population import Population, Seeds

NUMBERS_PER_BATCH = 1e6


def simulate(population: Population, seeds: Seeds) -> pd.DataFrame:
    """A column a draw. Labels are drawn as labels, and `cbind(successes, failures)` as the successes."""
    design = population.design
    size = int(NUMBERS_PER_BATCH // len(design)) + 1
    responses = np.empty((len(seeds), len(design)))
    for start in range(0, len(seeds), size):
        responses[start : start + size] = population.draw(seeds[start : start + size])
    levels = design.recipe.response_levels
    if design.recipe.response_form == "boolean":
        return pd.DataFrame(responses.T > 0, design.index)
    if levels is None:
        return pd.DataFrame(responses.T, design.index, copy=False)
    dtype = pd.CategoricalDtype(levels, ordered=design.recipe.has_thresholds)
    draws = (pd.Categorical.from_codes(codes, dtype=dtype) for codes in responses.astype(int))
    return pd.DataFrame(dict(enumerate(draws)), design.index)
