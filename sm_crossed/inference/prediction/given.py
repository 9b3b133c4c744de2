"""Predictions from rows that the fit has not seen, such as a new level's first, with the fit's parameters held."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ...design import MEAN, SUPPLIED, Grouping, Table, as_labels
from ...fit.effects import CodedTerm, RowEffects
from ...fit.fitted import Fitted
from ...fit.response import Conditions, Observed
from ...support import CrossedError, DataError, DataWarning, Floats, Indices, Mask, warn
from .values import NEW, Cases, Predictions, Random, cases_of, predictor_for

TOLERANCE = 1e-10
OFFSET = SUPPLIED["offset"]
WEIGHTS = SUPPLIED["weights"]


def predictor_given(
    fit: Fitted, data: Any, given: Any, random: Random, new_levels: str | None, which: str, offset: Any, weights: Any
) -> Predictions:
    """Levels that the fit has seen keep their effects, but for an id of a residual structure that has given rows."""
    if data is None or not all(name is None or isinstance(name, str) for name in (offset, weights)):
        raise CrossedError(
            "given= needs the rows to predict as a table, with any offset and weights as columns of both tables."
        )
    if parts := [term.predictor for term in fit.recipe.noise_terms.values() if term.predictor != MEAN]:
        raise CrossedError(f"given= finds the mean's effects alone, not those of {parts[0]}=. Use update(data=).")
    random = True if random is None else random
    wanted = predictor_for(cases_of(fit, data, True, offset, weights), random, "zero", which)
    noise = {position: term for position, term in fit.recipe.noise_terms.items() if position in wanted.included}
    for grouping in (fit.recipe.random_terms[position].grouping for position in wanted.included):
        if grouping.relatedness is not None or grouping.membership is not None:
            raise CrossedError(
                f"given= is for independent new levels, one to a row, which those of {grouping.name} are not. "
                "Add the rows with update(data=), or leave that factor out of random=."
            )
    first = cases_of(fit, given, True, offset, weights)
    assert first.table is not None
    response, trials = fit.recipe.response_on(first.table)
    frames = [_columns_of(first, first.weighted_conditions().weights)]
    if np.isinf(frames[0][WEIGHTS]).any():
        raise DataError("The rows of given= need sampling variances above zero. Give the fit's column, or weights=.")
    reopened, earlier = _earlier_rows(first, ~np.isnan(response))
    if len(earlier):
        cases = cases_read(fit, fit.design.rows.fitted_table().take(earlier))
        frames.append(_columns_of(cases, cases.weighted_conditions().weights))
        response = np.append(response, fit.design.response[earlier])
    # A row to predict that has no weight gets the given rows' mean.
    typical = frames[0][WEIGHTS].replace(0, np.nan).mean()
    own_weights = np.nan_to_num(np.array(wanted.cases.weights, dtype=float), nan=typical)
    both = pd.concat([*frames, _columns_of(wanted.cases, own_weights)], ignore_index=True)
    every = predictor_for(cases_of(fit, both, True, OFFSET, WEIGHTS), random, "zero", "mean")
    included = dict(every.included)
    terms = []
    for position, term in noise.items():  # The reopened ids lose their fitted effects, and count as new levels.
        codes, columns = included[position]
        unseen = _new_codes(every.cases, term.grouping, reopened)[:, None]
        included[position] = np.where(unseen >= 0, NEW, codes), columns
        terms.append(CodedTerm(term, fit.estimates.roots[position], unseen, columns))
    every = replace(every, included=included, wants_residuals=False)

    count = len(response)
    conditions = _with_new_ids(every.cases, reopened).with_offsets(every.other_effects)
    is_given = np.zeros(len(both), dtype=bool)
    is_given[:count] = ~np.isnan(response) & ~np.isnan(every.linear[:count])
    is_given &= fit.response_model.has_density(conditions)
    rows = np.flatnonzero(is_given)
    effects = RowEffects.of(terms, len(both), rows)
    loadings = effects.loadings
    if not fit.recipe.residual:
        _check_used(loadings, is_given)
    if new_levels == "raise" and not np.isin(loadings.indices, loadings[rows].indices).all():
        raise DataError(
            "Some new levels have no row in given=. Leave out new_levels to predict them from the population."
        )

    observed = Observed(len(both), conditions, rows, response[rows], None if trials is None else trials[rows])
    evidence = fit.response_model.observed(observed, lambda: fit.design)
    linear = every.linear + loadings @ effects.mode(evidence, every.linear[rows], TOLERANCE)[0]
    if evidence.carried is not None:
        linear += evidence.carried @ (observed.response - linear[rows])
    # A new level's group means, as in ave(x, g), are those of all its rows, in both tables.
    is_whole = np.isin(_ids_of(wanted.cases), reopened)  # Its fitted residuals are carried over already.
    without_residuals = replace(wanted, wants_residuals=False).linear
    return replace(wanted, shift=linear[count:] - np.where(is_whole, wanted.linear, without_residuals))


def _check_used(effects: sparse.csr_array, is_given: Mask) -> None:
    is_unused = np.diff(effects.indptr)[is_given] == 0
    advice = "To add rows to known levels, use update(data=)."
    if is_unused.all():
        raise DataError(f"given= has no complete row of a new level. {advice}")
    if is_unused.any():
        warn(f"{is_unused.sum():,} rows of given= have no new level, and are not used. {advice}", DataWarning)


def cases_read(fit: Fitted, table: Table) -> Cases:
    """Of some rows of the model's own table, from the columns that its formulas read."""
    return cases_of(fit, {name: table[name] for name in fit.recipe.columns_read(fit.recipe.variables)}, True, None)


def _columns_of(cases: Cases, weights: Floats | float) -> pd.DataFrame:
    """Those that the model reads, with the `weights`, and with the part of the offset that no formula gives."""
    table, recipe = cases.table, cases.fit.recipe
    assert table is not None
    columns = {name: table[name] for name in recipe.columns_read(recipe.variables) if name in table}
    columns |= {WEIGHTS: weights, OFFSET: cases.offset - recipe.offsets(table)}
    return pd.DataFrame(columns, pd.RangeIndex(len(table)))


def _ids_of(cases: Cases) -> Indices:
    """Each row's code among a residual structure's ids, which is negative for one that the fit has not seen."""
    residual = cases.conditions().residual if cases.fit.recipe.residual else None
    return np.full(len(cases.fixed), NEW) if residual is None else residual.ids


def _earlier_rows(given: Cases, has_response: Mask) -> tuple[Indices, Indices]:
    """The known ids that have given rows, and their fitted rows at other visits. Those ids are predicted afresh."""
    ids = _ids_of(given)
    is_further = has_response & (ids >= 0)
    if not is_further.any():
        return np.empty(0, dtype=int), np.empty(0, dtype=int)
    new, fitted = given.conditions().residual, given.fit.design.residual
    assert new is not None and fitted is not None
    further = list(zip(ids[is_further], new.visits[is_further], strict=True))
    is_replaced = pd.MultiIndex.from_arrays([fitted.ids, fitted.visits]).isin(further)
    return np.unique(ids[is_further]), np.flatnonzero(np.isin(fitted.ids, ids[is_further]) & ~is_replaced)


def _with_new_ids(cases: Cases, reopened: Indices) -> Conditions:
    """The rows' conditions, in which each new or `reopened` id has a code. The rows of others are unrelated."""
    conditions = cases.weighted_conditions()
    structure = cases.fit.recipe.residual
    if structure is None:
        return conditions
    if conditions.residual is None:
        raise DataError(f"The rows lack the columns of {structure}.")
    ids = _new_codes(cases, structure.ids, reopened)
    ids = np.where(ids >= 0, ids, ids.max() + 1 + np.arange(len(ids)))
    return replace(conditions, residual=replace(conditions.residual, ids=ids))


def _new_codes(cases: Cases, grouping: Grouping, reopened: Indices) -> Indices:
    """As `unseen_codes`, for the levels that the fit has not seen or that are `reopened`."""
    assert cases.table is not None
    recipe = cases.fit.recipe
    is_new = recipe.level_codes(grouping, cases.table) == NEW
    if recipe.residual and grouping.name == recipe.residual.ids.name:
        is_new |= np.isin(_ids_of(cases), reopened)
    return unseen_codes(cases.fit, grouping, cases.table, is_new)


def unseen_codes(fit: Fitted, grouping: Grouping, table: Table, is_new: Mask) -> Indices:
    """Codes from zero for the levels of the rows that are new, and -1 for the other rows."""
    recipe = fit.recipe
    labels = [as_labels(recipe.variables[name].on_new_rows(table, recipe.scope)).codes for name in grouping.variables]
    codes = np.full(len(table), -1)
    codes[is_new] = np.unique(np.column_stack(labels)[is_new], axis=0, return_inverse=True)[1].ravel()
    return codes
