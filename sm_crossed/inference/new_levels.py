"""Predictions for new levels from their first rows, with the fit's parameters held."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import spsolve

from ..design.parts import times_term
from ..design.random_part import Grouping
from ..design.tables.labels import as_labels
from ..design.tables.table import Table, read_table
from ..fit.fitted import Fitted
from ..fit.residual_model import MISSING, ResidualModel
from ..fit.residual_rows import given_residuals
from ..support.arrays import Floats, Indices, Mask
from ..support.errors import CrossedError, DataError
from .cases import NEW, Cases, cases_of
from .prediction import Predictor, Random, predictor_for

MOST_STEPS = 50
TOLERANCE = 1e-10


def predictor_given(
    fit: Fitted, data: Any, given: Any, random: Random, new_levels: str | None, which: str, offset: Any
) -> Predictor:
    """Levels that the fit has seen keep their own effects."""
    if data is None or not (offset is None or isinstance(offset, str)):
        raise CrossedError("given= needs the rows to predict as a table, with any offset as a column of both tables.")
    wanted = predictor_for(cases_of(fit, data, True, offset), True if random is None else random, "zero", which)
    for position in wanted.included:
        grouping = fit.recipe.parts[position].grouping
        if grouping.relatedness is not None or grouping.membership is not None:
            raise CrossedError(
                f"given= is for independent new levels, one to a row, which those of {grouping.name} are not. "
                "Add the rows with update(data=), or leave that factor out of random=."
            )
    first = read_table(given)
    both = Table(_stacked(fit, first, read_table(data), offset))
    every = predictor_for(cases_of(fit, both.frame, True, offset), True if random is None else random, "zero", "linear")
    every = replace(every, wants_residuals=False)

    response, trials = fit.recipe.response_on(first)
    is_given = np.zeros(len(both), dtype=bool)
    is_given[: len(first)] = ~np.isnan(response) & ~np.isnan(every.linear[: len(first)])
    if fit.recipe.family is None:
        is_given &= _has_variance(every.cases)
    effects = _new_effects(every)
    if not (effects[np.flatnonzero(is_given)].nnz or fit.recipe.residual):
        raise DataError("given= has no complete row of a new level. To add rows to known levels, use update(data=).")
    if new_levels == "raise":
        _require_rows(effects, is_given)

    chosen = is_given[: len(first)]
    if fit.recipe.family:
        shift = effects @ _modes(every, effects, is_given, response[chosen], None if trials is None else trials[chosen])
    else:
        shift = _best_linear_shift(every, effects, is_given, response[chosen])
    # A new level's group means, as in ave(x, g), are those of all its rows, in both tables.
    shift = (every.linear + shift)[len(first) :] - replace(wanted, wants_residuals=False).linear
    return replace(wanted, shift=shift)


def _stacked(fit: Fitted, first: Table, second: Table, offset: str | None) -> pd.DataFrame:
    """The columns that the model reads, with the given rows above those to predict."""
    recipe = fit.recipe
    used = [*recipe.columns_read(recipe.variables), recipe.weights, offset or recipe.offset]
    names = [name for name in dict.fromkeys(used) if name and name in first]
    frames = [pd.DataFrame({name: table[name] for name in names if name in table}) for table in (first, second)]
    return pd.concat(frames, ignore_index=True)


def _has_variance(cases: Cases) -> Mask:
    """As in a fit, a row counts only with a weight over zero, and with all that its residual's variance needs."""
    conditions = cases.conditions()
    with np.errstate(divide="ignore"):
        is_finite = np.isfinite(np.asarray(cases.fit.response_model.normal_variance(conditions)))
    if conditions.residual is None:
        return np.asarray(is_finite)
    return np.asarray(is_finite & (conditions.residual.visits != MISSING))


def _unseen_codes(cases: Cases, grouping: Grouping) -> Indices:
    """A code for each level that the fit has not seen, and -1 for the other rows."""
    assert cases.table is not None
    recipe = cases.fit.recipe
    labels = pd.DataFrame(
        {
            name: as_labels(recipe.variables[name].on_new_rows(cases.table, recipe.scope)).codes
            for name in grouping.variables
        }
    )
    is_new = recipe.level_codes(grouping, cases.table) == NEW
    codes = np.full(len(labels), -1)
    codes[is_new] = labels[is_new].groupby(list(labels.columns)).ngroup()
    return codes


def _new_effects(every: Predictor) -> sparse.csr_array:
    """Z (rows × effects) for the new levels' effects, scaled so that those are standard normal."""
    fit = every.cases.fit
    count = len(every.linear)
    blocks = [sparse.csr_array((count, 0))]
    for position, (_, columns) in every.included.items():
        codes = _unseen_codes(every.cases, fit.recipe.parts[position].grouping)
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


def _best_linear_shift(every: Predictor, effects: sparse.csr_array, is_given: Mask, response: Floats) -> Floats:
    """For a normal response: the expected sum of each row's new effects, and of its residual if that is correlated."""
    cases = every.cases
    conditions = cases.conditions()
    model = cases.fit.response_model
    structure = cases.fit.recipe.residual
    rows = np.flatnonzero(is_given)
    if structure and len(rows):
        assert isinstance(model, ResidualModel)
        if conditions.residual is None:
            raise DataError(f"The rows lack the columns of {structure}.")
        ids = _unseen_codes(cases, structure.ids)
        # The rows of other ids are taken as unrelated to each other.
        ids = np.where(ids >= 0, ids, ids.max() + 1 + np.arange(len(ids)))
        # A row to predict that has no weight gets the given rows' mean.
        weights = np.nan_to_num(conditions.weights, nan=np.mean(np.broadcast_to(conditions.weights, len(ids))[rows]))
        conditions = replace(conditions, weights=weights, residual=replace(conditions.residual, ids=ids))
        precision, carried = given_residuals(model, conditions, rows)
    else:
        variances = np.broadcast_to(np.asarray(model.normal_variance(conditions)), len(is_given))
        precision = sparse.diags_array(1 / variances[rows], format="csr")
        carried = sparse.csr_array((len(is_given), len(rows)))
    known = effects[rows]
    residuals = response - every.linear[rows]
    modes = np.zeros(known.shape[1])
    if len(modes):
        information = known.T @ precision @ known + sparse.eye_array(len(modes))
        modes[:] = spsolve(information.tocsc(), known.T @ (precision @ residuals))
    return effects @ modes + carried @ (residuals - known @ modes)


def _modes(every: Predictor, effects: sparse.csr_array, is_given: Mask, response: Floats, trials: Any) -> Floats:
    """The new effects that are most probable given the responses, by Newton's method with halved steps."""
    rows = np.flatnonzero(is_given)
    known = effects[rows]
    fit = every.cases.fit
    density = fit.response_model.log_density(fit.design, response, trials, every.cases.conditions().take(rows))

    def at(modes: Floats) -> tuple[float, Floats, Floats]:
        values, scores, weights = density(every.linear[rows] + known @ modes)
        return values.sum() - modes @ modes / 2, known.T @ scores - modes, weights.clip(0)

    modes = np.zeros(known.shape[1])
    for _ in range(MOST_STEPS):
        value, gradient, weights = at(modes)
        information = known.T @ sparse.diags_array(weights) @ known + sparse.eye_array(len(modes))
        step = np.atleast_1d(spsolve(information.tocsc(), gradient))
        while step @ gradient > TOLERANCE and not at(modes + step)[0] > value:
            step /= 2
        modes += step
        if not step @ gradient > TOLERANCE:
            break
    return modes
