"""What is saved of a design and of a fit, with or without rows, and the fit that those give again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..design.assembly import Design
from ..design.expressions.reading import Scope
from ..design.recipe import Recipe
from ..design.tables.table import Table
from ..design.tables.values import Labels
from ..fit.estimates import Estimates
from ..fit.fitted import Fitted
from ..kinds import kind_of
from ..support.types import Floats


class FitWithRows(NamedTuple):
    """The arguments of `restored_fit`. `state` is the fit's own."""

    design: Design
    state: dict[str, Any]
    estimates: Estimates
    fixed_effects: Floats


def with_used_columns(design: Design, cluster: str | None = None) -> Design:
    """With only the columns that the call named, and the rows that any `subset` kept unless a variable reads others."""
    rows = design.rows
    used = design.recipe.columns_read(design.recipe.variables)
    coded = design.source.contrasts if isinstance(design.source.contrasts, Mapping) else ()
    used += [name for name in (cluster, *coded) if name is not None and name in rows.table]
    table = _with_columns(rows.table, used)
    # The recipe's scope has the caller's names, and the design's values have the contrasts.
    source = replace(design.source, table=table, outside={})
    if source.subset is not None and any(variable.reads_other_rows for variable in rows.variables.values()):
        source = replace(source, table=_with_columns(design.source.table, used))
    elif source.subset is not None:
        is_cut = source.is_cut or len(table) < len(design.source.table)
        source = replace(source, subset=np.arange(len(table)), is_cut=is_cut)
    found = {text: _uncoded(values) for text, values in rows.found.items()}
    groups = {text: _uncoded(labels) for text, labels in rows._groups.items()}
    return replace(design, source=source, rows=replace(rows, table=table, found=found, _groups=groups))


def _with_columns(table: Table, names: list[str]) -> Table:
    return Table(pd.DataFrame(index=table.index), {name: table[name] for name in names})


def _uncoded(values: Any) -> Any:
    return replace(values, contrast=None) if isinstance(values, Labels) and values.contrast is not None else values


def for_new_rows(recipe: Recipe) -> Recipe:
    """A variable that cannot be repeated on new rows needs no constants and no state, which may hold fitted rows."""
    variables = {
        text: variable.without_rows() if variable.row_wise else replace(variable, state={}, earlier=None)
        for text, variable in recipe.variables.items()
    }
    needed = {name for one in variables.values() if one.row_wise for name in one.expression.callers_names}
    names = {name: value for name, value in recipe.scope.names.items() if name in needed}
    return replace(recipe, variables=variables, scope=Scope(names, recipe.scope.patsy_meanings, recipe.scope.meanings))


def restored_fit(design: Design, state: dict[str, Any], estimates: Estimates, fixed_effects: Floats) -> Fitted:
    """The fit at the saved parameters. Nothing is optimised again."""
    return with_estimates(kind_of(design.recipe).restore(design, state), estimates, fixed_effects)


def with_estimates(fit: Fitted, saved: Estimates, fixed_effects: Floats) -> Fitted:
    """A fit that was just made again, with the numbers that were saved, to the last digit."""
    own = fit.estimates
    sizes = abs(own.transform).max(axis=1, keepdims=True, initial=0)
    if not (abs(own.transform - saved.transform) <= 1e-9 * sizes).all():
        # The saved coefficients belong to another basis than the one that the rest of this fit uses.
        saved = replace(saved, coefficients=own.coefficients, covariance=own.covariance, transform=own.transform)
    fit.estimates = saved
    fit.fixed_effects = fixed_effects
    return fit
