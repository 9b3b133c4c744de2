"""The grid of predictor values that marginal means average over."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from ..design.coding import Coding
from ..design.tables.labels import as_labels
from ..design.tables.table import Table
from ..fit.fitted import Fit
from ..support.arrays import Floats
from ..support.errors import CrossedError
from ..support.limits import require_memory


def reference_values(fit: Fit, at: Mapping[str, Any], named: Sequence[str]) -> dict[str, pd.Index]:
    """A factor's levels, and a covariate's mean. As in R's emmeans, a covariate with two values counts as a factor."""
    recipe, rows = fit.recipe, fit.design.rows
    columns = recipe.columns_read([*recipe.fixed.variables, *recipe.formula.offsets])
    if not isinstance(at, Mapping) or any(not np.size(values) or np.any(pd.isna(values)) for values in at.values()):
        raise CrossedError("at must be a dict of columns and their values, none missing, such as {'age': [20, 40]}.")
    if unknown := [name for name in [*named, *at] if name not in columns]:
        raise CrossedError(f"{unknown[0]!r} is not a column in the fixed part of the model. Choose from {columns}.")
    # As in C(dose), where each number is a level.
    level_counts = {(*recipe.variables[name].expression.columns, len(levels)) for name, levels in recipe.levels.items()}
    reference = {}
    for name in columns:
        values = rows.table[name][rows.fitted]
        if name in at:
            reference[name] = pd.Index(at[name] if np.ndim(at[name]) else [at[name]]).unique()
        elif values.dtype.kind in "fiu" and (count := len(pd.unique(values))) > 2 and (name, count) not in level_counts:
            reference[name] = pd.Index([np.nanmean(np.asarray(values, dtype=float))])
        else:
            reference[name] = as_labels(values[~pd.isna(values)]).without_unused().levels
    return reference


def grid_index(values: Mapping[str, pd.Index]) -> pd.MultiIndex:
    """Every combination, with the first name changing fastest."""
    return pd.MultiIndex.from_product(list(values.values())[::-1], names=list(values)[::-1]).reorder_levels(
        list(values)
    )


def averaged_rows(fit: Fit, reference: Mapping[str, pd.Index], shown: Sequence[str]) -> tuple[Floats, Floats]:
    """For each combination of the `shown` columns, the mean row of X and the mean offset over the others.

    Each term is averaged over its own columns alone, since the whole grid can be far too large.
    """
    recipe, count = fit.recipe, prod(len(reference[name]) for name in shown)

    def grid(variables: Sequence[str]) -> Table:
        values = {name: reference[name] for name in [*shown, *recipe.columns_read(variables)]}
        require_memory(10.0 * prod(map(len, values.values())), f"The grid of {list(values)} is too large.")
        frame = grid_index(values).to_frame(index=False)
        dtypes = {
            name: dtype
            for name in values
            if isinstance(dtype := fit.design.rows.table[name].dtype, pd.CategoricalDtype)
        }
        return Table(
            frame.astype({name: dtype for name, dtype in dtypes.items() if frame[name].isin(dtype.categories).all()})
        )

    parts = [np.empty((count, 0))]
    for term, found in groupby(recipe.fixed.blocks, lambda block: block.term):
        blocks = tuple(found)
        columns = recipe.columns(Coding(blocks, ("",) * sum(block.width for block in blocks)), grid(term))
        parts.append(columns.reshape(len(columns) // count, count, columns.shape[1]).mean(axis=0))
    offset = recipe.offsets(grid(recipe.formula.offsets)).reshape(-1, count).mean(axis=0)
    if recipe.offset:
        offset += np.asarray(fit.design.rows.table[recipe.offset][fit.design.rows.fitted], dtype=float).mean()
    return np.hstack(parts), offset
