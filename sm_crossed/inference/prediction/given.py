"""Predictions from rows that the fit has not seen, such as a new level's first, with the fit's parameters held."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import spsolve

from ...design.source import SUPPLIED
from ...design.tables.values import as_labels
from ...design.terms.groupings import Grouping
from ...design.terms.predictors import MEAN, GroupedTerm, times_term
from ...fit.fitted import Fitted
from ...fit.response import Conditions, Evidence, Observed
from ...support.errors import CrossedError, DataError, DataWarning, warn
from ...support.types import Floats, Indices, Mask
from .values import NEW, Cases, Predictions, Random, cases_of, predictor_for

MOST_STEPS = 50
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
    _check_independent(wanted)
    first = cases_of(fit, given, True, offset, weights)
    assert first.table is not None
    response, trials = fit.recipe.response_on(first.table)
    frames = [_columns_of(first, first.weighted_conditions().weights)]
    if np.isinf(frames[0][WEIGHTS]).any():
        raise DataError("The rows of given= need sampling variances above zero. Give the fit's column, or weights=.")
    reopened, earlier = _earlier_rows(first, ~np.isnan(response))
    if len(earlier):
        table = fit.design.rows.fitted_table().take(earlier)
        cases = cases_of(fit, pd.DataFrame({name: table[name] for name in _names_read(fit)}), True, None)
        frames.append(_columns_of(cases, cases.weighted_conditions().weights))
        response = np.append(response, fit.design.response[earlier])
    # A row to predict that has no weight gets the given rows' mean.
    typical = frames[0][WEIGHTS].replace(0, np.nan).mean()
    own_weights = np.nan_to_num(np.array(wanted.cases.weights, dtype=float), nan=typical)
    both = pd.concat([*frames, _columns_of(wanted.cases, own_weights)], ignore_index=True)
    every = predictor_for(cases_of(fit, both, True, OFFSET, WEIGHTS), random, "zero", "mean")
    every = _with_reopened(replace(every, wants_residuals=False), reopened)

    count = len(response)
    conditions = _with_new_ids(every.cases, reopened).with_offsets(every.other_effects)
    is_given = np.zeros(len(both), dtype=bool)
    is_given[:count] = ~np.isnan(response) & ~np.isnan(every.linear[:count])
    is_given &= fit.response_model.has_density(conditions)
    effects = _new_effects(every, reopened)
    if not fit.recipe.residual:
        _check_used(effects, is_given)
    if new_levels == "raise":
        _require_rows(effects, is_given)

    rows = np.flatnonzero(is_given)
    observed = Observed(len(both), conditions, rows, response[rows], None if trials is None else trials[rows])
    evidence = fit.response_model.observed(observed, lambda: fit.design)
    linear = every.linear + effects @ _modes(evidence, every.linear[rows], effects[rows])
    if evidence.carried is not None:
        linear += evidence.carried @ (observed.response - linear[rows])
    # A new level's group means, as in ave(x, g), are those of all its rows, in both tables.
    is_whole = np.isin(_ids_of(wanted.cases), reopened)  # Its fitted residuals are carried over already.
    without_residuals = replace(wanted, wants_residuals=False).linear
    return replace(wanted, shift=linear[count:] - np.where(is_whole, wanted.linear, without_residuals))


def _check_independent(wanted: Predictions) -> None:
    for position in wanted.included:
        grouping = wanted.cases.fit.recipe.random_terms[position].grouping
        if grouping.relatedness is not None or grouping.membership is not None:
            raise CrossedError(
                f"given= is for independent new levels, one to a row, which those of {grouping.name} are not. "
                "Add the rows with update(data=), or leave that factor out of random=."
            )


def _check_used(effects: sparse.csr_array, is_given: Mask) -> None:
    is_unused = np.diff(effects.indptr)[is_given] == 0
    advice = "To add rows to known levels, use update(data=)."
    if is_unused.all():
        raise DataError(f"given= has no complete row of a new level. {advice}")
    if is_unused.any():
        warn(f"{is_unused.sum():,} rows of given= have no new level, and are not used. {advice}", DataWarning)


def _names_read(fit: Fitted) -> list[str]:
    return fit.recipe.columns_read(fit.recipe.variables)


def _columns_of(cases: Cases, weights: Floats | float) -> pd.DataFrame:
    """Those that the model reads, with the `weights`, and with the part of the offset that no formula gives."""
    table = cases.table
    assert table is not None
    columns = {name: table[name] for name in _names_read(cases.fit) if name in table}
    columns |= {WEIGHTS: weights, OFFSET: cases.offset - cases.fit.recipe.offsets(table)}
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
    is_replaced = pd.MultiIndex.from_arrays([fitted.ids, fitted.visits]).isin(
        list(zip(ids[is_further], new.visits[is_further], strict=True))
    )
    return np.unique(ids[is_further]), np.flatnonzero(np.isin(fitted.ids, ids[is_further]) & ~is_replaced)


def _included_noise(every: Predictions) -> list[tuple[int, GroupedTerm]]:
    terms = every.cases.fit.recipe.noise_terms
    return [(position, terms[position]) for position in every.included if position in terms]


def _with_reopened(every: Predictions, reopened: Indices) -> Predictions:
    """Without the fitted effects of the `reopened` ids."""
    included = dict(every.included)
    for position, term in _included_noise(every):
        codes, columns = included[position]
        is_reopened = _is_reopened(every.cases, term.grouping, reopened)
        included[position] = np.where(is_reopened[:, None], NEW, codes), columns
    return replace(every, included=included)


def _is_reopened(cases: Cases, grouping: Grouping, reopened: Indices) -> Mask:
    residual = cases.fit.recipe.residual
    return np.isin(_ids_of(cases), reopened) & (residual is not None and grouping.name == residual.ids.name)


def _with_new_ids(cases: Cases, reopened: Indices) -> Conditions:
    """The rows' conditions, in which each new or `reopened` id has a code. The rows of others are unrelated."""
    conditions = cases.weighted_conditions()
    structure = cases.fit.recipe.residual
    if structure is None:
        return conditions
    if conditions.residual is None:
        raise DataError(f"The rows lack the columns of {structure}.")
    ids = _unseen_codes(cases, structure.ids, reopened)
    ids = np.where(ids >= 0, ids, ids.max() + 1 + np.arange(len(ids)))
    return replace(conditions, residual=replace(conditions.residual, ids=ids))


def _unseen_codes(cases: Cases, grouping: Grouping, reopened: Indices) -> Indices:
    """A code for each level that the fit has not seen or that is `reopened`, and -1 for the other rows."""
    assert cases.table is not None
    recipe = cases.fit.recipe
    labels = pd.DataFrame(
        {
            name: as_labels(recipe.variables[name].on_new_rows(cases.table, recipe.scope)).codes
            for name in grouping.variables
        }
    )
    is_new = (recipe.level_codes(grouping, cases.table) == NEW) | _is_reopened(cases, grouping, reopened)
    codes = np.full(len(labels), -1)
    codes[is_new] = labels[is_new].groupby(list(labels.columns)).ngroup()
    return codes


def _new_effects(every: Predictions, reopened: Indices) -> sparse.csr_array:
    """Z (rows × effects) for the new levels' effects, scaled so that those are standard normal."""
    fit = every.cases.fit
    count = len(every.linear)
    blocks = [sparse.csr_array((count, 0))]
    for position, term in _included_noise(every):
        _, columns = every.included[position]
        codes = _unseen_codes(every.cases, term.grouping, reopened)
        rows = np.flatnonzero(codes >= 0)
        values = np.nan_to_num(times_term(columns[rows], fit.estimates.roots[position]))
        size = values.shape[1]
        places = (rows.repeat(size), (codes[rows, None] * size + np.arange(size)).ravel())
        blocks.append(sparse.csr_array((values.ravel(), places), (count, (codes.max() + 1) * size)))
    return sparse.hstack(blocks, format="csr")


def _require_rows(effects: sparse.csr_array, is_given: Mask) -> None:
    if not np.isin(effects.indices, effects[np.flatnonzero(is_given)].indices).all():
        raise DataError(
            "Some new levels have no row in given=. Leave out new_levels to predict them from the population."
        )


def _modes(evidence: Evidence, linear: Floats, effects: sparse.csr_array) -> Floats:
    """The new effects that are most probable, by Newton's method with halved steps. A normal response needs one."""

    def at(modes: Floats) -> tuple[float, Floats, sparse.csr_array]:
        value, scores, weights = evidence.density(linear + effects @ modes)
        return value - modes @ modes / 2, effects.T @ scores - modes, weights

    modes = np.zeros(effects.shape[1])
    for _ in range(MOST_STEPS if len(modes) else 0):
        value, gradient, weights = at(modes)
        information = effects.T @ weights @ effects + sparse.eye_array(len(modes))
        step = np.atleast_1d(spsolve(information.tocsc(), gradient))
        while step @ gradient > TOLERANCE and not at(modes + step)[0] > value:
            step /= 2
        modes += step
        if not step @ gradient > TOLERANCE:
            break
    return modes
