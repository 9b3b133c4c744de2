"""A population from parameters that the caller assumes, in place of a fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..design.assembly import Design
from ..design.recipe import RandomPart, Recipe
from ..formula import term_name
from ..support.arrays import Floats
from ..support.errors import CrossedError
from .population import Population
from .response import ResponseModel
from .solve import pattern_of


def assumed_population(design: Design, fixed: Any, sd: Any, cor: Any, response_model: ResponseModel) -> Population:
    recipe = design.recipe
    sds = _by_factor(recipe, sd, "sd")
    correlations = _by_factor(recipe, cor, "cor")
    for name, grouping in recipe.groupings.items():
        parts = [part for part in recipe.parts if part.grouping is grouping]
        _check_factor(name, parts, sds.get(name), correlations.get(name))
    roots = [_root(part, sds[part.grouping.name], correlations.get(part.grouping.name, 0.0)) for part in recipe.parts]
    pattern = pattern_of(design, root_weights=design.root_weights) if recipe.parts else None
    return Population(design, pattern, _fixed_effects(recipe, fixed), roots, response_model)


def number(value: Any, subject: str, lowest: float = -np.inf, highest: float = np.inf) -> float:
    if not isinstance(value, int | float | np.number) or not np.isfinite(value) or not lowest <= value <= highest:
        limits = "" if np.isinf(lowest) else f" from {lowest:g}" + ("" if np.isinf(highest) else f" to {highest:g}")
        raise CrossedError(f"{subject} must be a number{limits}, not {value!r}.")
    return float(value)


def _as_dict(given: Any, argument: str, example: str) -> dict[Any, Any]:
    if given is not None and not isinstance(given, Mapping | pd.Series):
        raise CrossedError(f"{argument} must be a dict, such as {example}.")
    return {} if given is None else dict(given.items())


def _column_named(names: Sequence[str], owners: Sequence[tuple[str, ...]]) -> dict[str, int]:
    """A column goes by its label, and by its term's name if the term has no other."""
    terms = [term_name(owner) for owner in owners]
    alone = {term: column for column, term in enumerate(terms) if terms.count(term) == 1}
    return alone | {name: column for column, name in enumerate(names)}


def _fixed_effects(recipe: Recipe, given: Any) -> Floats:
    columns = _column_named(recipe.names, recipe.owners)
    values = np.zeros(len(recipe.names))
    for name, value in _as_dict(given, "fixed", "{'x': 0.5}").items():
        if name not in columns:
            raise CrossedError(f"{name!r} is not a fixed effect. Choose from {recipe.names}.")
        values[columns[name]] = number(value, f"The effect of {name}")
    return values


def _by_factor(recipe: Recipe, given: Any, argument: str) -> dict[str, Any]:
    return {recipe.grouping(name).name: value for name, value in _as_dict(given, argument, "{'subject': 0.3}").items()}


def _sd_names(part: RandomPart) -> list[list[str]]:
    """For each column, the names that its SD goes by: its variance's, its own and its term's."""
    terms = [term_name(owner) for owner in part.owners] or list(part.names)
    return [list(names) for names in zip(part.variance_names, part.names, terms, strict=True)]


def _check_factor(name: str, parts: Sequence[RandomPart], sds: Any, correlations: Any) -> None:
    """An SD that is left out would overstate the power, and one that is misspelt would be ignored."""
    columns = [column for part in parts for column in part.names]
    if sds is None:
        raise CrossedError(f"sd needs the factor {name!r}, with an SD for each of {columns}.")
    known = {spelling for part in parts for spellings in _sd_names(part) for spelling in spellings}
    if isinstance(sds, Mapping | pd.Series) and (unknown := [key for key in dict(sds) if key not in known]):
        raise CrossedError(f"{unknown[0]!r} does not vary by {name}. Choose from {columns}.")
    correlated = [part for part in parts if len(part.covariance_structure.correlation_entries)]
    if correlations and not correlated:
        raise CrossedError(f"The model has no correlation by {name}, so cor cannot give one.")
    for pair in correlations if isinstance(correlations, Mapping) else ():
        places = [_pair_in(part, pair) for part in correlated]
        if not any(places):
            raise CrossedError(f"{pair!r} is not a pair of correlated effects by {name}. Choose two of {columns}.")


def _pair_in(part: RandomPart, pair: Any) -> tuple[int, int] | None:
    columns = _column_named(part.names, part.owners)
    if not isinstance(pair, tuple) or len(set(pair)) != 2 or not all(name in columns for name in pair):
        return None
    return max(columns[name] for name in pair), min(columns[name] for name in pair)


def _root(part: RandomPart, sds: Any, correlations: Any) -> Floats:
    """A factor of the term's covariance. One number stands for all of its SDs, or for all of its correlations."""
    structure = part.covariance_structure
    group = part.grouping.name
    variances = np.empty(structure.size)
    for column, spellings in enumerate(_sd_names(part)):
        value = sds
        if isinstance(sds, Mapping | pd.Series):
            value = next((sds[spelling] for spelling in spellings if spelling in sds), None)
        if value is None:
            raise CrossedError(f"sd needs {spellings[0]!r} by {group}. Give 0 for an effect that does not vary.")
        variances[column] = number(value, f"The SD of {spellings[0]} by {group}", 0) ** 2
    shared = structure.variances(np.diag(variances)[None])
    if not np.allclose(shared @ structure.variance_of_column, variances):
        raise CrossedError(f"In {part} some effects share one SD, but sd gives them different ones.")

    values = np.zeros(len(structure.correlation_entries))
    if isinstance(correlations, Mapping):
        for pair, value in correlations.items():
            if place := _pair_in(part, pair):
                values[structure.correlation_entries[:, *place]] = number(value, f"The correlation of {pair}", -1, 1)
    else:
        values[:] = number(correlations, f"The correlation by {group}", -1, 1)
    if np.linalg.eigvalsh(structure.correlation_matrix(values[None])[0])[0] < -1e-10:
        raise CrossedError(f"No effects can have the correlations that cor gives for {part}. Make them weaker.")
    sizes = np.sqrt(variances)[:, None]
    return sizes * structure.root(structure.correlation_matrix(values[None]))[0]
