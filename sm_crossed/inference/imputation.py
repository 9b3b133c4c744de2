"""Multiple imputation of missing responses.

Each table has parameters of its own, from a refit to a simulated response. Under those, the random effects are drawn
given the observed rows, and then each missing response given the effects and its subject's observed residuals.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..design import SUPPLIED, Design, Grouping, Table, plain
from ..design.expressions.inverse import inverse_of
from ..design.tables.values import as_numbers
from ..fit.effects import CodedTerm, RowEffects
from ..fit.fitted import Fitted, relied_on
from ..fit.population import Population, Seeds
from ..fit.response import Observed
from ..support import CrossedError, DataError, DataWarning, Floats, Indices, Mask, collected_notes, record, warn
from .prediction.given import cases_read, unseen_codes
from .prediction.values import MISSING, NEW
from .resampling import in_parallel

MOST_ATTEMPTS = 30


def impute(fit: Fitted, seeds: Seeds, shift: Any, n_jobs: int | None) -> list[pd.DataFrame]:
    """A copy of the caller's table for each seed."""
    design = relied_on(fit).design
    whole = design.source.table
    places = np.arange(len(whole)) if design.source.subset is None else design.source.subset
    column = _response_column(fit)
    wanted = np.flatnonzero(design.rows.table.missing(column) & ~design.rows.fitted)
    if not len(wanted):
        raise DataError(f"No row has a missing {column}. Add a row for each missed visit, with its predictors.")
    is_complete = _can_be_drawn(fit, design.rows.table.take(wanted), column)
    if not is_complete.all():
        message = (
            f"{(~is_complete).sum():,} of the {len(wanted):,} missing values of {column} cannot be imputed: their rows "
            "lack a predictor, a level, a weight or another part of the response, or their cell has no fitted row."
        )
        if not is_complete.any():
            raise DataError(message)
        warn(f"{message} They stay missing.", DataWarning)
    wanted = wanted[is_complete]
    table = design.rows.table.take(np.append(np.flatnonzero(design.rows.fitted), wanted))
    to_column = _writer(fit, table, column)
    rows = Rows.of(fit, table, column)
    draw = partial(_draw, fit, fit.population.written_out(), rows, _shifts(whole, shift, places[wanted]))
    frame = whole.to_frame().drop(columns=list(SUPPLIED.values()), errors="ignore")
    original = pd.Series(whole[column], whole.index)
    copies = []
    for drawn in in_parallel(lambda batch: [*map(draw, batch)], seeds, 5, n_jobs, "Imputing"):
        values = to_column(np.append(design.response, drawn))[len(design) :]
        copies.append(frame.assign(**{column: _filled(original, places[wanted], values).array}))
    return copies


# ---- The caller's table


def _response_column(fit: Fitted) -> str:
    """Of several, as in `I(y - baseline)`, it is the one with the most gaps."""
    recipe = fit.recipe
    if fit.design.source.origin != "formula" or any(term.coding is None for term in recipe.random_terms):
        raise CrossedError("impute() needs a model from a formula and a table, as smc.mixedlm builds.")
    table = fit.design.rows.table
    column = max(recipe.columns_read([recipe.formula.response]), key=lambda name: table.missing(name).sum())
    if column in recipe.columns_read(set(recipe.variables) - {recipe.formula.response}):
        raise CrossedError(f"A predictor reads {column} itself, so it cannot be imputed. Use residual= for a series.")
    return column


def _with_value(table: Table, column: str, value: float) -> Table:
    return replace(table, columns=table.columns | {column: np.full(len(table), value)})


def _trials(fit: Fitted, table: Table, column: str) -> Floats | None:
    if fit.design.trials is None:
        return None
    trials, again = (fit.recipe.response_on(_with_value(table, column, value))[1] for value in (0, 1))
    assert trials is not None and again is not None
    if not np.array_equal(trials, again, equal_nan=True) or np.isnan(trials).all():
        raise DataError(
            f"Without {column}, {fit.recipe.response_name} does not say how many trials a row has. Put them in a "
            "column n, and write cbind(k, n - k)."
        )
    return trials


def _can_be_drawn(fit: Fitted, table: Table, column: str) -> Mask:
    recipe = fit.recipe
    with collected_notes():
        cases = cases_read(fit, table)
    conditions = cases.weighted_conditions()
    numbers = [cases.fixed, cases.offset, *map(cases.columns, range(len(recipe.random_terms)))]
    gaps = [np.isnan(np.column_stack(numbers)).any(axis=1)]
    gaps += [(recipe.term_codes(term, table) == MISSING).any(axis=1) for term in recipe.random_terms]
    gaps += [table.missing(name) for name in recipe.columns_read([recipe.formula.response]) if name != column]
    if conditions.residual is not None:
        gaps.append(conditions.residual.ids == MISSING)
    _trials(fit, table, column)
    is_complete = ~np.any(gaps, axis=0) & fit.response_model.has_density(conditions)
    if fit.design.counts is not None and (np.greater(conditions.weights, 1) & is_complete).any():
        raise DataError(f"A weight counts several rows whose {column} is missing. Give each a row of its own.")
    uncertainty = fit.uncertainty()
    if uncertainty.is_unbounded(uncertainty.gradients(cases.fixed[is_complete])).any():
        raise DataError(
            f"The data put no bound on the mean of some rows whose {column} is missing, as when a level has no "
            "events, so all their draws would be the same. Fit a model whose coefficients are finite."
        )
    return is_complete


def _writer(fit: Fitted, table: Table, column: str) -> Callable[[Floats], Any]:
    """What takes the response of the `table`'s rows, as a design has it, to the values of its `column`.

    The fitted rows come first, and it must give their values back.
    """
    recipe = fit.recipe
    variable = recipe.variables[recipe.formula.response]
    known = table[column][: len(fit.design)]
    inverse = inverse_of(variable, recipe.scope)

    def written(response: Floats) -> Any:
        if recipe.response_levels is not None:
            return np.asarray(recipe.response_levels)[response.astype(int)]
        if variable.expression.is_column:
            return response
        if inverse is not None:
            return inverse(response)
        # Any other must be linear in the column, as I(y - baseline) and cbind(k, n - k) are.
        zero, one = (recipe.response_on(_with_value(table, column, value))[0] for value in (0, 1))
        with np.errstate(divide="ignore", invalid="ignore"):
            return (response - zero) / (one - zero)

    if not variable.expression.is_column:
        restored = written(np.resize(fit.design.response, len(table)))[: len(known)]
        if not _are_equal(restored, np.asarray(known)):
            raise CrossedError(
                f"A value of {variable.name} does not give one of {column}. Fit the response as a column of its own."
            )
    return written


def _are_equal(restored: Any, known: Any) -> bool:
    if restored.dtype.kind != "f" or known.dtype.kind not in "fiu":
        return np.array_equal(restored, known)
    return np.allclose(restored, known, rtol=1e-7, atol=1e-9 * np.ptp(known))


def _filled(original: pd.Series, places: Indices, values: Any) -> pd.Series:
    """A column of integers stays one if the values are whole."""
    kind = original.dtype.kind
    if values.dtype.kind == "f" and kind in "fiub":
        is_whole = np.allclose(values, np.rint(values), rtol=1e-12, atol=0)
        values = np.rint(values) if is_whole else values
        if not is_whole or (kind == "b" and not np.isin(values, (0, 1)).all()):
            original = original.astype(float)
    filled = original.copy()
    filled.iloc[places] = pd.array(values, original.dtype)
    return filled


def _shifts(table: Table, shift: Any, places: Indices) -> Floats:
    if isinstance(shift, str) and shift not in table:
        raise DataError(f"The data has no column {shift!r} for shift.")
    shift = shift if isinstance(shift, str) or np.ndim(shift) else [shift] * len(table)
    values = table[shift] if isinstance(shift, str) else plain(table.aligned(shift, "shift"))
    shifts = as_numbers("shift", values[places], "shift")[:, 0]
    if not np.isfinite(shifts).all():
        raise DataError("shift needs a number for each row to impute. Give 0 where there is none.")
    return shifts


# ---- The draws


@record
class Rows:
    """The fitted rows, which are those `observed`, and then the rows to impute.

    In the `terms`, a level that has no fitted row follows the others, and a series has the points of all these rows.
    """

    observed: Observed
    fixed: Floats
    offset: Floats | float
    trials: Floats | None
    terms: list[CodedTerm]

    @classmethod
    def of(cls, fit: Fitted, table: Table, column: str) -> "Rows":
        design = fit.design
        recipe = fit.recipe
        cases = cases_read(fit, table)
        conditions = cases.weighted_conditions()
        if recipe.residual and (places := conditions.residual):
            ids = _with_new_levels(fit, recipe.residual.ids, places.ids, table)
            if pd.MultiIndex.from_arrays([ids, places.visits, places.times]).has_duplicates:
                raise DataError(
                    f"{recipe.residual} needs at most one row for each id and visit, missing ones included."
                )
            conditions = replace(conditions, residual=replace(places, ids=ids))
        terms = []
        for position, (term, root) in enumerate(zip(recipe.random_terms, fit.estimates.roots, strict=True)):
            if series := term.grouping.series:
                ids = _with_new_levels(fit, series.axis.ids, recipe.level_codes(series.axis.ids, table), table)
                times = recipe.variables[series.axis.term.time].on_new_rows(table, recipe.scope)
                series, codes = series.through(ids, times)
                terms.append(CodedTerm(term, root, codes, np.ones(codes.shape), series))
            else:
                codes = _with_new_levels(fit, term.grouping, recipe.term_codes(term, table), table)
                terms.append(CodedTerm(term, root, codes, cases.columns(position), term.grouping.relatedness))
        observed = Observed(
            len(table), conditions, np.arange(len(design)), design.response, design.trials, recipe.random_predictors
        )
        return cls(observed, cases.fixed, cases.offset, _trials(fit, table, column), terms)


def _with_new_levels(fit: Fitted, grouping: Grouping, codes: Indices, table: Table) -> Indices:
    """All the rows of a subject who was never observed share its effects."""
    is_new = codes == NEW
    if not is_new.any():
        return codes
    if grouping.relatedness is not None or grouping.membership is not None:
        raise DataError(f"Some rows to impute have a level of {grouping.name} that the fit has not seen. Drop them.")
    unseen = unseen_codes(fit, grouping, table, is_new.ravel()).reshape(codes.shape)
    return np.where(is_new, len(grouping) + unseen, codes)


def _draw(fit: Fitted, population: Population, rows: Rows, shifts: Floats, seed: np.random.SeedSequence) -> Floats:
    """The missing responses of one table. Parameters under which the observed rows are impossible are drawn again."""
    generator = np.random.default_rng(seed)
    for _ in range(MOST_ATTEMPTS):
        (response,) = population.draw(seed.spawn(1))
        refit = fit.try_refit(partial(population.design.with_response, response))
        if refit is not None and refit.other_names == fit.other_names:  # Not if an ordinal category is lost.
            with fit.threads():
                drawn = _given_observed(refit, fit.design, rows, shifts, generator)
            if drawn is not None:
                return drawn
    raise CrossedError(
        f"{MOST_ATTEMPTS} refits in a row failed, or gave some rows a mean outside the response's range. "
        "Impute from a simpler model, with the family's usual link."
    )


def _given_observed(
    refit: Fitted, design: Design, rows: Rows, shifts: Floats, generator: np.random.Generator
) -> Floats | None:
    model = refit.response_model
    observed = rows.observed
    count = len(observed.rows)
    evidence = model.observed(observed, lambda: design)
    terms = [term._replace(root=root) for term, root in zip(rows.terms, refit.estimates.roots, strict=True)]
    effects = RowEffects.of(terms, observed.count, observed.rows, observed.parts)
    effects = replace(effects, is_iterative=bool(terms) and refit.posterior.pattern.plan.iterative)
    linear = rows.fixed @ refit.fixed_effects + rows.offset
    if not model.is_normal:
        if not model.is_valid(linear).all():
            return None
        sampled = effects.sampled(evidence, np.pad(linear[:count], (0, count * len(observed.parts))), generator)
        in_mean, *added = np.split(effects.loadings @ sampled, 1 + len(observed.parts))
        linear = linear + in_mean
        linear[count:] += shifts
        conditions = observed.conditions.with_offsets(dict(zip(observed.parts, added, strict=True)))
        is_valid = model.is_valid(linear).all()
        return model.draw_new(design, conditions, rows.trials, generator, linear)[count:] if is_valid else None
    # With normal residuals, an exact draw is the estimate from data, and from a prior mean, that have noise added.
    noise = model.draw_new(design, observed.conditions, rows.trials, generator, np.zeros(observed.count))
    linear += noise
    prior_scores = effects.prior_noise(generator)
    solve = effects.solver(evidence.density(linear[:count])[2])

    def with_effects(linear: Floats) -> Floats:
        scores = evidence.density(linear[:count])[1]
        return linear + effects.loadings @ solve(effects.observed.T @ scores + prior_scores)

    # β is drawn given the observed rows too. Where dropout depends on those, its error depends on the covariances'.
    transform = refit.estimates.transform
    scores = evidence.density(with_effects(linear)[:count])[1] @ rows.fixed[:count] @ transform
    linear = with_effects(linear + rows.fixed @ (transform @ (refit.estimates.covariance @ scores)))
    if evidence.carried is not None:
        linear += evidence.carried @ (observed.response - linear[:count])
    return linear[count:] + shifts
