"""A model with known parameters, from a fit or as the caller assumes them, from which responses are drawn."""

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np
import pandas as pd

from ..algebra.pattern import Pattern
from ..covariance import ReducedRank
from ..covariance.stationary import DecayingChain
from ..design import MEAN, Design, GroupedTerm, Recipe
from ..formula import Term, term_name
from ..support import CrossedError, Floats, Indices, record
from .effects import by_predictor, pattern_of
from .estimates import pattern_covariance
from .response import Generators, ResponseModel

Seeds = Sequence[np.random.SeedSequence]
MOST_REDRAWS = 200


@record
class Population:
    """`fixed_effects` and `roots` are in the data's units, as in `Estimates`. `pattern` is the design's Z."""

    design: Design
    pattern: Pattern | None
    fixed_effects: Floats
    roots: Sequence[Floats]
    response_model: ResponseModel
    # The effects of the random terms that belong to the mean, by position. They are not drawn anew.
    held: Mapping[int, Floats] = field(default_factory=dict)

    def on(self, design: Design) -> "Population":
        """The same parameters for other rows."""
        pattern = self.pattern and pattern_of(design, root_weights=design.root_weights)
        return replace(self, design=design, pattern=pattern)

    def written_out(self) -> "Population":
        """With a row for each one that the weights count, since each of those has a response of its own."""
        rows = self.response_model.repeated_rows(self.design)
        return self if rows is None else self.on(without_weights(self.design, rows))

    def draw(self, seeds: Seeds) -> Floats:
        """Responses (seeds × rows) with new effects. A seed each makes a draw the same however work is divided."""
        generators = [np.random.default_rng(seed) for seed in seeds]
        fixed_part = self.design.population_mean(self.fixed_effects, self.held)
        linear = np.tile(fixed_part, (len(seeds), 1))
        added = {} if self.pattern is None else self._effects(self.pattern, linear, generators)
        linear += added.pop(MEAN, 0)
        if not added:
            return self.response_model.draw(self.design, linear, generators)
        held = {name: self.design.effects_on(name, self.held) for name in added}
        responses = []
        for member, generator in enumerate(generators):
            design = self.design.with_offsets({name: held[name] + added[name][member] for name in added})
            responses.append(self.response_model.draw(design, linear[member, None], [generator]))
        return np.vstack(responses)

    def _effects(self, pattern: Pattern, fixed_part: Floats, generators: Generators) -> dict[str, Floats]:
        """What new effects add to each predictor (draws × rows).

        Effects that take a mean out of its range have no likelihood, so their levels are drawn again.
        """
        loadings = by_predictor(pattern, self.design.recipe)
        roots = [root * (position not in self.held) for position, root in enumerate(self.roots)]
        covariance = pattern_covariance(pattern, roots)
        normal = np.array([generator.standard_normal(pattern.effects) for generator in generators])
        for _ in range(MOST_REDRAWS):
            effects = pattern.draw_effects(covariance, normal)
            added = {name: (matrix @ effects.T).T for name, matrix in loadings.items()}
            is_invalid = ~self.response_model.is_valid(fixed_part + added[MEAN])  # draws × rows
            if not is_invalid.any():
                return added
            for member in np.flatnonzero(is_invalid.any(axis=1)).tolist():
                places = np.unique(pattern.random[is_invalid[member]].indices)
                normal[member, places] = generators[member].standard_normal(len(places))
        raise CrossedError(
            f"Under the {self.response_model.link.name} link, these parameters give some rows a mean outside the "
            "response's range, so nothing can be drawn. Use smaller effects, or the family's usual link."
        )


def without_weights(design: Design, rows: Indices) -> Design:
    taken = design.take(rows)
    source = replace(taken.source, weights=None)
    return replace(taken, weights=None, source=source, recipe=replace(taken.recipe, weights=None))


def assumed_population(design: Design, fixed: Any, sd: Any, cor: Any, response_model: ResponseModel) -> Population:
    recipe = design.recipe
    sds = _by_factor(recipe, sd, "sd")
    correlations = {name: _by_pair(value) for name, value in _by_factor(recipe, cor, "cor").items()}
    for name, grouping in recipe.groupings.items():
        parts = [part for part in recipe.random_terms if part.grouping is grouping]
        _check_factor(name, parts, sds.get(name), correlations.get(name))
    roots = [
        _root(part, sds[part.grouping.name], correlations.get(part.grouping.name, 0.0)) for part in recipe.random_terms
    ]
    pattern = pattern_of(design, root_weights=design.root_weights) if recipe.random_terms else None
    fixed_effects = np.zeros(len(recipe.names))
    for name, effect in _as_dict(fixed, "fixed", "{'x': 0.5}").items():
        fixed_effects = with_effects(recipe, fixed_effects, name, effect)
    return Population(design, pattern, fixed_effects, roots, response_model)


def number(value: Any, subject: str, lowest: float = -np.inf, highest: float = np.inf) -> float:
    if not isinstance(value, int | float | np.number) or not np.isfinite(value) or not lowest <= value <= highest:
        limits = "" if np.isinf(lowest) else f" from {lowest:g}" + ("" if np.isinf(highest) else f" to {highest:g}")
        raise CrossedError(f"{subject} must be a number{limits}, not {value!r}.")
    return float(value)


def _as_dict(given: Any, argument: str, example: str) -> dict[Any, Any]:
    if given is not None and not isinstance(given, Mapping | pd.Series):
        raise CrossedError(f"{argument} must be a dict, such as {example}.")
    return {} if given is None else dict(given.items())


def columns_named(recipe: Recipe, name: Any) -> Indices:
    """The columns of a term, whose variables may come in any order, or the one with this label."""
    for term in dict.fromkeys(recipe.owners):
        if is_name_of(term, name):
            if term in recipe.fixed.smooth_part.term_of_column:
                raise CrossedError(f"{name} is a smooth. For its power, test each of simulate() with smooth_table().")
            return np.flatnonzero([owner == term for owner in recipe.owners])
    if name in recipe.names:
        return np.array([recipe.names.index(name)])
    choices = dict.fromkeys([*map(term_name, recipe.owners), *recipe.names])
    raise CrossedError(f"{name!r} is not a fixed effect or term. Choose from {list(choices)}.")


def is_name_of(term: Term, name: Any) -> bool:
    return bool(term) and sorted(term_name(term).split(":")) == sorted(str(name).split(":"))


def with_effects(recipe: Recipe, fixed_effects: Floats, name: Any, effect: Any) -> Floats:
    """With other values for one coefficient, or for a term's, in order or by label."""
    columns = columns_named(recipe, name)
    labels = [recipe.names[column] for column in columns]
    is_labelled = isinstance(effect, Mapping) or (isinstance(effect, pd.Series) and effect.index.dtype.kind == "O")
    values = np.ravel([effect.get(label, np.nan) for label in labels] if is_labelled else effect)
    if len(values) != len(labels) or values.dtype.kind not in "fiu" or not np.isfinite(values).all():
        raise CrossedError(f"The effect needs one number for each of {labels}, in that order or by name.")
    changed = fixed_effects.copy()
    changed[columns] = values
    return changed


def _by_pair(correlations: Any) -> Any:
    """A labelled matrix as a dict of its pairs."""
    if isinstance(correlations, pd.DataFrame):
        return {pair: value for pair, value in correlations.stack().items() if pair[0] != pair[1]}
    if isinstance(correlations, Mapping) or np.isscalar(correlations):
        return correlations
    raise CrossedError("A factor's cor is one number, a dict such as {('Intercept', 'x'): 0.3}, or a labelled matrix.")


def _by_factor(recipe: Recipe, given: Any, argument: str) -> dict[str, Any]:
    return {recipe.grouping(name).name: value for name, value in _as_dict(given, argument, "{'subject': 0.3}").items()}


def _sd_names(part: GroupedTerm) -> list[list[str]]:
    """For each column, the names that its SD goes by: its variance's, its own and its term's."""
    terms = [part.prefix + term_name(owner) for owner in part.owners] or list(part.names)
    return [list(names) for names in zip(part.variance_names, part.names, terms, strict=True)]


def _check_factor(name: str, parts: Sequence[GroupedTerm], sds: Any, correlations: Any) -> None:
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
        if not any(_pair_in(part, pair) for part in correlated):
            raise CrossedError(f"{pair!r} is not a pair of correlated effects by {name}. Choose two of {columns}.")


def _pair_in(part: GroupedTerm, pair: Any) -> tuple[int, int] | None:
    """A column goes by its label, and by its term's name if the term has no other."""
    terms = [term_name(owner) for owner in part.owners]
    columns = {term: column for column, term in enumerate(terms) if terms.count(term) == 1}
    columns |= {name: column for column, name in enumerate(part.names)}
    if not isinstance(pair, tuple) or len(set(pair)) != 2 or not all(name in columns for name in pair):
        return None
    return max(columns[name] for name in pair), min(columns[name] for name in pair)


def _root(part: GroupedTerm, sds: Any, correlations: Any) -> Floats:
    """A factor of the term's covariance. One number stands for all of its SDs, or for all of its correlations."""
    structure = part.covariance_structure
    if isinstance(structure, ReducedRank):
        raise CrossedError(f"SDs and correlations do not fix the rank of {part}. Drop rr(), or use a pilot's power().")
    group = part.grouping.name
    variances = np.empty(structure.size)
    for column, spellings in enumerate(_sd_names(part)):
        value = sds
        if isinstance(sds, Mapping | pd.Series):
            value = next((sds[spelling] for spelling in spellings if spelling in sds), None)
        if value is None:
            raise CrossedError(f"sd needs {spellings[0]!r} by {group}. Give 0 for an effect that does not vary.")
        variances[column:] = number(value, f"The SD of {spellings[0]} by {group}", 0) ** 2  # A series has one name.
    shared = structure.variances(np.diag(variances)[None])
    if not np.allclose(shared @ structure.variance_of_column, variances):
        raise CrossedError(f"In {part} some effects share one SD, but sd gives them different ones.")

    values = np.zeros(len(structure.correlation_entries))
    if isinstance(structure, DecayingChain):
        rate = number(correlations or None, f"For {part}, cor gives the rate, which is needed and", 0)
        values[:] = structure.unreported(np.array(rate))
    elif isinstance(correlations, Mapping):
        for pair, value in correlations.items():
            if place := _pair_in(part, pair):
                values[structure.correlation_entries[:, *place]] = number(value, f"The correlation of {pair}", -1, 1)
    else:
        values[:] = number(correlations, f"The correlation by {group}", -1, 1)
    matrix = structure.correlation_matrix(values[None])
    if np.linalg.eigvalsh(matrix[0])[0] < -1e-10:
        raise CrossedError(f"No effects can have the correlations that cor gives for {part}. Make them weaker.")
    return np.sqrt(variances)[:, None] * structure.root(matrix)[0]
