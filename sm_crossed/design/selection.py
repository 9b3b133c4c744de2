"""The source, rows and levels of a design that is made of some of another's rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from ..support.errors import DataError
from ..support.types import Indices
from .observations import Observations
from .random_part import Grouping
from .recipe import Recipe
from .rows import Rows
from .source import Source


def selected_rows(source: Source, rows: Rows, chosen: Indices) -> tuple[Source, Rows]:
    """`chosen` are positions among the fitted rows."""
    places = np.flatnonzero(rows.fitted)[chosen]
    found = {text: values[chosen] for text, values in rows.found.items()}
    if (np.diff(places) > 0).all():
        # A plain selection needs no copy of the table.
        table = rows.table
        fitted = np.zeros(len(table), dtype=bool)
        fitted[places] = True
        source = replace(source, only=fitted)
    else:
        table = rows.table.take(places)
        fitted = np.ones(len(table), dtype=bool)
        simulated = None if source.simulated is None else source.simulated[places]
        components = {name: replace(old, matrix=old.matrix[places]) for name, old in source.components.items()}
        source = replace(
            source, table=table, subset=None, only=None, simulated=simulated, components=components, is_cut=True
        )
    return source, Rows(table, rows.scope, rows.variables, found, fitted, rows.missing, rows.weightless)


def with_present_levels(
    recipe: Recipe, observed: Observations, new_codes: Mapping[str, Indices]
) -> tuple[Recipe, Observations]:
    """Each factor with only the levels that have rows. One that is named in `new_codes` has those as its levels."""
    groupings = {}
    codes = {}
    for name, grouping in recipe.groupings.items():
        groupings[name], codes[name] = _renumbered(grouping, observed.codes[name], new_codes.get(name))
    parts = tuple(replace(part, grouping=groupings[part.grouping.name]) for part in recipe.parts)
    residual = recipe.residual
    places = observed.residual
    if residual is not None and places is not None:
        if residual.by is not None and not np.bincount(places.by, minlength=len(residual.by)).all():
            raise DataError(f"These rows leave a level of {residual.by.name!r} in {residual} without data.")
        ids, id_codes = _renumbered(residual.ids, places.ids, new_codes.get(residual.ids.name))
        residual = replace(residual, ids=ids)
        places = replace(places, ids=id_codes)
    return replace(recipe, parts=parts, residual=residual), replace(observed, codes=codes, residual=places)


def _renumbered(grouping: Grouping, codes: Indices, new_codes: Indices | None) -> tuple[Grouping, Indices]:
    if grouping.relatedness is not None:
        return grouping, codes  # A level without rows still links its relatives.
    if new_codes is not None:
        codes = np.reshape(new_codes, codes.shape)
        count = int(codes.max()) + 1
        grouping = replace(grouping, levels=(pd.RangeIndex(count),), cells=np.arange(count)[:, None])
    present = np.bincount(codes.ravel(), minlength=len(grouping)) > 0
    if present.all():
        return grouping, codes
    return replace(grouping, cells=grouping.cells[present]), (np.cumsum(present) - 1)[codes]
