"""Which values each column takes on the reference grid, and which factors are nested in others."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np
import pandas as pd

from ...design import Design, Expression, Labels, Recipe, Table, Variable, as_labels, is_within
from ...design.expressions.transforms import TYPICAL
from ...design.expressions.vectors import Memory
from ...support import CrossedError, DataError
from .grid import WEIGHTS, Axis, Grid, fitted_column, fitted_mean


def reference_grid(
    design: Design,
    shown: Sequence[str],
    at: Mapping[str, Any],
    weights: str,
    random: Sequence[int],
    slope_in: str | None,
    further: Sequence[str] = (),
) -> Grid:
    """The grid of the fixed part, of the random terms at the positions `random`, and of some `further` variables."""
    if not isinstance(at, Mapping) or any(not np.size(values) or np.any(pd.isna(values)) for values in at.values()):
        raise CrossedError("at must be a dict of columns and their values, none missing, such as {'age': [20, 40]}.")
    if not isinstance(weights, str) or weights not in WEIGHTS:
        raise CrossedError(f"weights must be one of {list(WEIGHTS)}, not {weights!r}.")
    recipe = design.recipe
    parts = [recipe.random_terms[position] for position in random]
    variables = [*recipe.fixed.variables, *recipe.formula.offsets, *further]
    variables += [name for part in parts for name in part.variables]
    groups = recipe.columns_read(name for part in parts for name in part.grouping.variables)
    columns = list(dict.fromkeys([*recipe.columns_read(variables), *groups]))
    _check_names(recipe, [*shown, *at], columns)
    factors = [name for name in variables if name in recipe.levels]
    # A numeric column can name groups too, as in ave(x, school).
    grouping = {*groups, *(column for name in variables for column in recipe.variables[name].factor_columns)}
    if slope_in is not None:
        _check_slope(design, slope_in, recipe.columns_read(variables), {*grouping, *recipe.columns_read(factors)})
    observed = {name: _axis(design, name, factors, name in grouping) for name in columns}
    # Groups that only give a covariate its centre or its mean are not averaged over: one typical group stands in.
    in_own_right = {*shown, *at, *groups, *recipe.columns_read(factors)}
    summarised = [recipe.variables[name] for name in variables if _group_memories(recipe.variables[name])]
    typical = sorted({column for variable in summarised for column in variable.factor_columns} - in_own_right)
    if typical:
        design = _with_typical_groups(design, variables, typical)
        observed |= {name: Axis(observed[name].values[:1]) for name in typical}
    # A fixed factor that is nested in another leaves X short of full rank.
    nests = _nests(recipe, observed, [*recipe.columns_read(factors), *groups] if recipe.fixed_term.dropped else groups)
    axes = {name: _restricted(axis, at[name]) if name in at else axis for name, axis in observed.items()}
    in_nests = {*nests, *(parent for parents in nests.values() for parent in parents)}
    for name in in_nests:
        unseen = axes[name].values.difference(observed[name].values)
        if len(unseen):
            raise DataError(f"{name!r} has no level {unseen.tolist()[0]!r} in the fitted rows.")
    for part in (part for part in parts if not part.in_population_mean):
        # With a known covariance among the levels, those without rows have effects too.
        name, *others = recipe.columns_read(part.grouping.variables)
        if not others and name not in [*at, *in_nests] and len(part.grouping) > len(axes[name]):
            axes[name] = Axis(part.grouping.labels)
    parents = [parent for name in shown for parent in nests.get(name, ())]
    return Grid(design, axes, nests, list(dict.fromkeys([*shown, *parents])), weights, typical)


def with_lags_as_columns(design: Design) -> Design:
    """A variable with a lag in it is held and set as a column of its own would be, and not through its row's time."""
    recipe, rows = design.recipe, design.rows
    variables = dict(recipe.variables)
    table = rows.table.copy()
    places = np.where(rows.fitted, np.cumsum(rows.fitted) - 1, -1)
    for text, variable in recipe.variables.items():
        if variable.has_lag:
            values = rows.found[text]
            if isinstance(values, Labels):
                values = pd.Categorical.from_codes(values.codes, values.levels)
            table.columns[variable.name] = values[places]  # Only the fitted rows are ever read.
            variables[text] = Variable(Expression(text, "_c0", (variable.name,), ()))
    if variables == recipe.variables:
        return design
    return replace(design, recipe=replace(recipe, variables=variables), rows=replace(rows, table=table))


def _check_names(recipe: Recipe, names: Sequence[str], columns: Sequence[str]) -> None:
    unknown = [name for name in names if name not in columns]
    choices = list(columns)
    for grouping in recipe.groupings.values():
        own = recipe.columns_read(grouping.variables)
        if grouping.membership is None:
            choices += own
        elif set(own).intersection(names) - set(recipe.columns_read(recipe.fixed.variables)):
            raise CrossedError(f"{grouping.name} has several levels a row, and so no means. Use ranef().")
    if unknown:
        raise CrossedError(
            f"{unknown[0]!r} is not a column in the fixed part of the model, nor a random factor named with all of "
            f"its columns. Choose from {list(dict.fromkeys(choices))}."
        )


def _check_slope(design: Design, name: str, columns: Sequence[str], labelled: set[str]) -> None:
    """A slope is in one of the `columns` that is numeric, and not `labelled` as a factor or a group."""
    numeric = [column for column in columns if fitted_column(design, column).dtype.kind in "fiu"]
    covariates = [column for column in numeric if column not in labelled]
    if name not in covariates:
        advice = f"Choose from {covariates}" if covariates else "The fixed part has none"
        raise CrossedError(f"{name!r} is not a covariate that has a slope. {advice}.")


def _group_memories(variable: Variable) -> list[Memory]:
    """What its calls of `ave(x, g)` and `center(x, by = g)` have learned."""
    return [memory for call in variable.state.values() for memory in call.values() if "summaries" in memory]


def _with_typical_groups(design: Design, names: Sequence[str], groups: Sequence[str]) -> Design:
    """Each summary within these groups is held at its mean over the fitted rows, as a column of it would be."""
    recipe = design.recipe
    variables = dict(recipe.variables)
    for name in names:
        if variables[name].factor_columns.isdisjoint(groups):
            continue
        variable = replace(variables[name], state=deepcopy(variables[name].state))
        for memory in _group_memories(variable):
            memory[TYPICAL] = None
        variable.on_new_rows(design.rows.fitted_table(), recipe.scope)  # It learns the means from these rows.
        variables[name] = variable
    return replace(design, recipe=replace(recipe, variables=variables))


def _axis(design: Design, name: str, factors: Sequence[str], is_group: bool) -> Axis:
    """A factor's levels, or a covariate's mean. As in R's emmeans, a covariate with two values counts as a factor."""
    values = fitted_column(design, name)
    if values.ndim > 1:
        raise CrossedError(f"{name!r} is a matrix, which has no place on a grid. Give its columns names of their own.")
    missing = np.asarray(pd.isna(values))
    present = values[~missing]
    readers = [factor for factor in factors if name in design.recipe.columns_read([factor])]
    is_covariate = (
        values.dtype.kind in "fiumM"
        and not is_group
        and len(pd.unique(present)) > 2
        and not any(_makes_levels_of(design, factor, name) for factor in readers)
    )
    if is_covariate:
        labels = Labels(np.zeros(len(present), dtype=int), pd.Index([fitted_mean(design, name)]))
    else:
        labels = as_labels(present).without_unused()
    codes = np.full(len(values), -1)
    codes[~missing] = labels.codes
    # As in f.fillna("none"), rows without a value join another's level or make one of their own.
    for factor in readers if missing.any() else ():
        levels = as_labels(design.values[factor]).codes
        code_of_level = np.full(levels.max() + 1, -1)
        code_of_level[levels[~missing]] = labels.codes
        codes[missing] = code_of_level[levels[missing]]
        if (codes < 0).any():
            codes[missing] = len(labels.levels)
            return Axis(labels.levels.astype(object).append(pd.Index([None], dtype=object)), codes)
    return Axis(labels.levels, None if is_covariate else codes)


def _makes_levels_of(design: Design, factor: str, name: str) -> bool:
    """Whether a factor takes a numeric column's values for levels, as `C(dose)` does and `I(dose > 2)` does not."""
    values = pd.Series(fitted_column(design, name))
    if is_within(as_labels(design.values[factor]).codes, pd.factorize(values, use_na_sentinel=False)[0]):
        return True
    row = {column: fitted_column(design, column)[:1] for column in design.recipe.columns_read([factor])}
    try:
        design.recipe.values([factor], Table(pd.DataFrame({**row, name: [values.mean()]})))
    except DataError:  # The mean is not in any level.
        return True
    return False


def _nests(recipe: Recipe, axes: Mapping[str, Axis], candidates: Sequence[str]) -> dict[str, list[str]]:
    """The factors that each of the `candidates` is nested in. Of two that match, the later is nested in the earlier.

    Either each of its levels occurs in one of the other's, or it is fitted as in `a / b` and some cells are empty.
    """
    codes = {name: axis.codes for name, axis in axes.items() if axis.codes is not None and len(axis) > 1}
    terms = [recipe.columns_read(term) for term in recipe.formula.fixed]
    terms_with = {name: {place for place, columns in enumerate(terms) if name in columns} for name in codes}
    nests: dict[str, list[str]] = {}
    for outer, inner in permutations(codes, 2):
        if inner not in candidates or inner in nests.get(outer, ()):
            continue
        is_nested = is_within(codes[inner], codes[outer])
        if not is_nested and terms_with[inner] and terms_with[inner] < terms_with[outer]:
            filled = len(np.unique(codes[inner] * len(axes[outer]) + codes[outer]))
            is_nested = filled < len(axes[inner]) * len(axes[outer])
        if is_nested:
            nests.setdefault(inner, []).append(outer)
    return nests


def _restricted(axis: Axis, wanted: Any) -> Axis:
    values = pd.Index(wanted if np.ndim(wanted) else [wanted]).unique()
    if axis.codes is None:
        return Axis(values)
    places = values.astype(object).get_indexer(axis.values.astype(object))
    if np.isin(np.arange(len(values)), places).all():
        return Axis(values, np.append(places, -1)[axis.codes])
    return Axis(values)  # Values that no row has cannot be weighted by their rows.
