"""The columns of the fixed effects and of the submodels, with their orthonormal bases."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..support import limits
from ..support.basis import Basis, orthonormalise
from ..support.types import Floats, record
from .coding import Coding
from .recipe import Recipe, Submodel
from .tables.values import Values


@record
class SubmodelRows:
    """A submodel on the fitted rows: its kept `columns` (rows, columns), their unweighted basis, and any `offset`."""

    columns: Floats
    basis: Basis
    offset: Floats | None


def whole_submodel(coding: Coding, offsets: tuple[str, ...] = ()) -> Submodel:
    """With all of its columns, before the rows have shown any to be redundant."""
    width = len(coding.names)
    return Submodel(coding, np.arange(width), np.empty((width, 0)), offsets)


def with_whole_fixed(recipe: Recipe, coding: Coding) -> Recipe:
    """With all of this coding's columns as the fixed part, but for an intercept that thresholds replace."""
    width = len(coding.names)
    kept = np.arange(1 if recipe.has_thresholds else 0, width)
    return replace(recipe, fixed=coding, kept=kept, null_space=np.empty((width, 0)))


def independent_columns(
    submodel: Submodel, values: Mapping[str, Values], rows: int, root_weights: Floats | None = None
) -> tuple[Submodel, Floats, Basis]:
    """The submodel without the columns that earlier ones determine, the rest (rows, kept), and their basis."""
    coding = submodel.coding
    limits.require_at_most(len(coding.names), limits.FIXED_COLUMNS, "The fixed part", "columns")
    columns = coding.matrix(values, rows)
    if len(submodel.kept) < len(coding.names):
        columns = columns[:, submodel.kept]
    basis = orthonormalise(columns, root_weights, lambda: coding.centred_shares(values)[submodel.kept])
    if len(basis.kept) < len(submodel.kept):
        columns = columns[:, basis.kept]
        unknown = np.zeros((len(coding.names), basis.null_space.shape[1]))
        unknown[submodel.kept] = basis.null_space
        null_space = np.hstack([submodel.null_space, unknown])
        submodel = replace(submodel, kept=submodel.kept[basis.kept], null_space=null_space)
    return submodel, columns, replace(basis, kept=submodel.kept, null_space=submodel.null_space)


def fixed_columns(
    recipe: Recipe, values: Mapping[str, Values], rows: int, root_weights: Floats | None
) -> tuple[Recipe, Floats, Basis]:
    """As `independent_columns`, for the fixed part."""
    kept = np.append(0, recipe.kept) if recipe.has_thresholds else recipe.kept
    _, columns, basis = independent_columns(Submodel(recipe.fixed, kept, recipe.null_space), values, rows, root_weights)
    if recipe.has_thresholds:
        # The intercept has done its work: the other columns' basis is centred, and none of them is constant.
        columns = columns[:, 1:]
        basis = replace(basis, kept=basis.kept[1:], transform=basis.transform[1:, 1:], columns=basis.columns[:, 1:])
    return replace(recipe, kept=basis.kept, null_space=basis.null_space), columns, basis
