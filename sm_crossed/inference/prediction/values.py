"""The rows to predict, coded as the fit coded its own, and their predictions with none, some or all of the effects."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial, reduce
from math import ceil
from typing import Any, get_args

import numpy as np
import pandas as pd
from scipy import sparse, special

from ...design import MEAN, SUPPLIED, FixedTerm, GroupedTerm, Grouping, Recipe, Table, plain, read_table, times_term
from ...design.tables.values import as_numbers, examples
from ...fit.fitted import Fitted
from ...fit.response import Conditions, ResponseModel, conditions_of, normal_nodes
from ...formula import quote
from ...support import (
    CrossedError,
    DataError,
    DataWarning,
    Floats,
    FormulaError,
    IdentifiabilityWarning,
    Indices,
    Mask,
    record,
    warn,
)
from ...support.choices import Which

# The codes of a missing id, and of a level that the fit has not seen.
MISSING = -1
NEW = -2


@record
class Cases:
    """The rows to predict: new ones in `table`, the fitted ones, or a bare matrix.

    `weights` is None if the fit has weights, and these rows come with none.
    """

    fit: Fitted
    fixed: Floats
    offset: Floats | float
    index: pd.Index | None
    table: Table | None = None
    are_fitted: bool = False
    weights: Floats | float | None = None

    def columns(self, position: int) -> Floats:
        """A random term's values (rows × columns), or its one column times each of a row's weights of membership."""
        if self.are_fitted:
            return self.fit.design.random_rows[position].values
        part, table = self._coded(position)
        recipe = self.fit.recipe
        if part.grouping.series:
            return self.in_series(position)[1]
        columns = part.columns(recipe.values(part.variables, table), len(table))
        return columns if part.grouping.membership is None else columns * recipe.members(part.grouping, table)[1]

    def codes(self, position: int, new_levels: str | None) -> Indices:
        """Each row's levels (rows × memberships). A missing id is a new level if `new_levels` is given."""
        if self.are_fitted:
            return self.fit.design.random_rows[position].codes
        part, table = self._coded(position)
        grouping = part.grouping
        if quote(SUPPLIED["groups"]) in grouping.variables and SUPPLIED["groups"] not in table:
            raise DataError(
                f"groups was given as a vector. Put the new rows' groups in a column named {SUPPLIED['groups']!r}."
            )
        codes = self.in_series(position)[0] if grouping.series else self.fit.recipe.term_codes(part, table)
        if new_levels is not None:
            codes = np.where(codes == MISSING, NEW, codes)
        if new_levels != "zero" and (codes == NEW).any():
            ids = grouping.series.axis.ids if grouping.series else grouping
            raise self._unseen_error(ids, table, (codes == NEW).any(axis=1))
        return codes

    def in_series(self, position: int) -> tuple[Indices, Floats, Floats]:
        """New rows' places among the points of a series, as `LatentSeries.between` gives them."""
        part, table = self._coded(position)
        recipe, series = self.fit.recipe, part.grouping.series
        assert series is not None
        times = recipe.variables[series.axis.term.time].on_new_rows(table, recipe.scope)
        return series.between(recipe.level_codes(series.axis.ids, table), times, self.fit.covariances[position])

    def _unseen_error(self, grouping: Grouping, table: Table, is_new: Mask) -> DataError:
        columns = [table[name][is_new] for name in self.fit.recipe.columns_read(grouping.variables)]
        separator = ":" if grouping.membership is None else " or "
        unseen = dict.fromkeys(separator.join(map(str, row)) for row in zip(*columns, strict=True))
        relatives = "" if grouping.relatedness is None else " To predict from relatives, add them to its covariance."
        return DataError(
            f"The fit has not seen {examples(list(unseen))} of {grouping.name!r}. "
            f"Pass new_levels='zero' to predict new levels from the population.{relatives}"
        )

    def conditions(self) -> Conditions:
        """What the rows' means depend on, beside their linear predictor."""
        recipe = self.fit.recipe
        if self.are_fitted:
            return conditions_of(self.fit.design)
        if self.table is None:
            if recipe.submodels or recipe.residual:
                raise CrossedError("A bare matrix has only the mean's columns. Pass a table with all the predictors.")
            return Conditions()
        submodels = {name: recipe.predictor_columns(name, self.table) for name in recipe.submodels}
        residual = None
        if recipe.residual:
            with suppress(FormulaError):  # One variance for all needs none of the structure's columns.
                residual = recipe.residual_rows(self.table)
        return Conditions(submodels, residual=residual)

    def weighted_conditions(self) -> Conditions:
        """What their variances depend on too."""
        if self.weights is None:
            column = self.fit.recipe.weights
            lacking = "none" if column == SUPPLIED["weights"] else f"no column {column!r}"
            raise DataError(f"The fit has weights, and the new rows have {lacking}. Pass theirs as weights=.")
        return replace(self.conditions(), weights=self.weights)

    @cached_property
    def trials(self) -> Floats | float | None:
        """Each row's number of trials, if the response has them."""
        recipe = self.fit.recipe
        if recipe.response_form != "pair":
            is_proportion = recipe.weights and self.fit.design.counts is None and self.fit.trials is not None
            return self.weighted_conditions().weights if is_proportion else None
        if self.are_fitted:
            return self.fit.design.trials
        columns = recipe.columns_read([recipe.formula.response])
        if self.table is None or not all(name in self.table for name in columns):
            raise DataError(f"This depends on the number of trials. Give the new rows the columns {columns}.")
        return recipe.response_on(self.table)[1]

    def _coded(self, position: int) -> tuple[GroupedTerm, Table]:
        part = self.fit.recipe.random_terms[position]
        fault = "The random effects cannot be applied to these rows"
        if self.table is None:
            raise CrossedError(f"{fault}: a bare matrix has no groups or smooths.")
        if part.coding is None:
            raise CrossedError(f"{fault}: {part} is tied to the fitted rows.")
        return part, self.table


def cases_of(fit: Fitted, data: Any, transform: bool, offset: Any, weights: Any = None) -> Cases:
    """`offset` and `weights` are by default the fit's own, or the new rows' columns of the same names."""
    recipe = fit.recipe
    if data is None:
        design = fit.design
        if offset is not None:
            raise CrossedError("offset= is for new rows. Pass the data too.")
        table = None if weights is None else design.rows.fitted_table()
        own = _weights(recipe, table, design.weights if weights is None else weights)
        return Cases(fit, design.fixed, design.offset_or_zero, design.index, are_fitted=True, weights=own)
    if not transform:
        if offset is None and recipe.has_offset:
            raise CrossedError("The model has an offset, which a bare matrix does not give. Pass offset= too.")
        fixed = np.atleast_2d(bare_rows(recipe, data))
        index = data.index if isinstance(data, pd.DataFrame | pd.Series) and len(data) == len(fixed) else None
        offset = 0.0 if offset is None else np.asarray(offset, dtype=float)
        return Cases(fit, fixed, offset, index, weights=_weights(recipe, None, weights))
    if isinstance(data, pd.Series):
        used = recipe.columns_read(recipe.variables)
        data = data.to_frame() if data.name in used else data.to_frame().T.infer_objects()
    table = data if isinstance(data, Table) else read_table(data)
    if offset is None and recipe.offset and recipe.offset not in table:
        raise DataError(f"The fit has an offset, and the new rows have no column {recipe.offset!r}. Pass offset=.")
    given = _vector(table, recipe.offset if offset is None else offset, "offset", 0.0)
    fixed = estimable_rows(recipe, recipe.columns(recipe.fixed, table))
    offset = recipe.offsets(table) + given
    return Cases(fit, fixed, offset, table.index, table, weights=_weights(recipe, table, weights))


def _weights(recipe: Recipe, table: Table | None, given: Any) -> Floats | float | None:
    if given is None and recipe.variances is not None:
        # A row that has no sampling variance stands for a true effect.
        has_column = table is not None and recipe.variances in table
        variances = _vector(table, recipe.variances if has_column else None, "variances", 0.0)
        if np.less(variances, 0).any():
            raise DataError(f"Sampling variances cannot be negative, but the new rows' {recipe.variances!r} is.")
        with np.errstate(divide="ignore"):
            return np.divide(1, variances)
    if given is None and recipe.weights is not None:
        if table is None or recipe.weights not in table:
            return None
        given = recipe.weights
    weights = _vector(table, given, "weights", 1.0)
    if negative := np.count_nonzero(np.less(weights, 0)):
        raise DataError(f"Weights cannot be negative, but {negative:,} of the new rows' are.")
    return weights


def bare_rows(recipe: Recipe, data: Any) -> Floats:
    """A matrix of the fitted columns, or of all the columns before any were dropped."""
    try:
        rows = np.asarray(data, dtype=float)
    except (TypeError, ValueError):
        raise DataError(f"With no formula to apply, the new rows must be a matrix of {recipe.names}.") from None
    rows = rows.reshape(-1, 1) if len(recipe.names) == 1 and rows.ndim < 2 else rows
    if rows.shape[-1:] not in ((len(recipe.names),), (len(recipe.fixed.names),)):
        raise DataError(f"The matrix has shape {rows.shape}, and the fit has the columns {recipe.names}.")
    return rows if rows.shape[-1] == len(recipe.names) else estimable_rows(recipe, np.atleast_2d(rows))


def _vector(table: Table | None, given: Any, argument: str, default: float) -> Floats | float:
    """An argument that is a number, a column's name or a vector. A bare matrix has no `table`."""
    if not isinstance(given, str) and (table is None or np.ndim(given) == 0):
        return default if given is None else np.asarray(given, dtype=float)
    if table is None or (isinstance(given, str) and given not in table):
        raise DataError(f"The rows have no column {given!r} for {argument}.")
    values = table[given] if isinstance(given, str) else plain(table.aligned(given, argument))
    return as_numbers(argument, values, argument)[:, 0]


def estimable_rows(recipe: Recipe, rows: Floats) -> Floats:
    """Combinations of all the fixed columns as ones of the kept columns, or NaN where the data leave them open."""
    if len(recipe.kept) == rows.shape[1]:
        return rows
    estimable = recipe.fixed_term.estimable(rows)
    warn_unless_estimable(estimable, recipe.fixed_term)
    return np.where(estimable[:, None], rows[:, recipe.kept], np.nan)


def warn_unless_estimable(estimable: Mask, fixed: FixedTerm | None) -> None:
    if lost := (~estimable).sum():
        dropped = fixed and fixed.dropped
        cause = f"{examples(dropped)}, which the fit dropped" if dropped else "a cell that has no rows"
        message = f"{lost:,} of {len(estimable):,} values are not estimable, and are NaN: they depend on {cause}."
        warn(message, IdentifiabilityWarning)


Random = bool | str | Sequence[str] | None


@record
class Predictions:
    """`included` has the level codes and columns of each term, by position, whose effects are wanted.

    With `is_average`, the mean is over the distribution of all the effects. `shift` adds to the linear predictor.
    """

    cases: Cases
    included: dict[int, tuple[Indices, Floats]]
    is_average: bool
    which: str
    wants_residuals: bool
    shift: Floats | float = 0.0

    @cached_property
    def carried(self) -> tuple[sparse.csr_array, Floats] | None:
        """As in `Fitted.carried_residuals`. An id's residuals count among its random effects."""
        cases = self.cases
        if not self.wants_residuals or cases.table is None or cases.fit.recipe.residual is None:
            return None
        # The rows of new ids need no weights, since nothing is carried to them.
        is_needed = (cases.fit.recipe.residual_rows(cases.table).ids >= 0).any()
        return cases.fit.carried_residuals(cases.weighted_conditions()) if is_needed else None

    @cached_property
    def linear(self) -> Floats:
        fit = self.cases.fit
        linear = self.cases.fixed @ fit.fixed_effects + self.cases.offset + self.shift + self._effects_on(MEAN)
        if self.carried:
            linear = linear + self.carried[0] @ (fit.design.response - fit.linear_predictor)
            places = self.cases.conditions().residual
            assert places is not None
            linear[(places.ids >= 0) & (places.visits == MISSING)] = np.nan
        return linear

    def _effects_on(self, predictor: str) -> Floats | float:
        """What the included effects add to it."""
        fit = self.cases.fit
        added: Floats | float = 0.0
        for position, (codes, columns) in self.included.items():
            if fit.recipe.random_terms[position].predictor == predictor:
                modes = fit.modes[position]
                # The codes of a new level and of a missing id count from the end.
                padded = np.vstack([modes, np.zeros(modes.shape[1]), np.full(modes.shape[1], np.nan)])
                added = added + np.vecdot(padded[codes].reshape(columns.shape), columns)
        return added

    @property
    def other_effects(self) -> dict[str, Floats | float]:
        return {name: self._effects_on(name) for name in self.cases.fit.recipe.random_predictors}

    @cached_property
    def conditions(self) -> Conditions:
        is_normal = self.cases.fit.response_model.is_normal
        return Conditions() if is_normal else self.cases.conditions().with_offsets(self.other_effects)

    @cached_property
    def averaged_parts(self) -> dict[str, Floats]:
        """The variance of the effects in each other predictor that the predictions depend on and average over."""
        fit = self.cases.fit
        at = partial(self._given, fit.response_model, linear=self.linear)
        found = {}
        for name in fit.recipe.random_predictors if self.is_average and self.which != "linear" else ():
            if not np.array_equal(at(self.conditions), at(self.conditions.with_offsets({name: 1})), equal_nan=True):
                found[name] = self.effect_variance_under([(root, root) for root in fit.estimates.roots], name)
        return found

    @cached_property
    def total_effect_variance(self) -> Floats:
        """The variance of each row's sum of effects."""
        return self.effect_variance_under([(root, root) for root in self.cases.fit.estimates.roots])

    def effect_variance_under(self, factors: Sequence[tuple[Floats, Floats]], predictor: str = MEAN) -> Floats:
        """The same for other covariances AB′ of the terms, or its change for such changes in them."""
        noise = self.cases.fit.recipe.noise_in(predictor)
        by_term = (self._variances(position, *factors[position]).sum(axis=1) for position in noise)
        return sum(by_term, np.zeros(len(self.linear)))

    def unknown_variance(self, position: int) -> Floats:
        """The variance that one term adds to each row, through the effects that the prediction lacks."""
        root = self.cases.fit.estimates.roots[position]
        if position not in self.included:
            return self._variances(position, root, root).sum(axis=1)
        is_new = self.included[position][0] == NEW
        return np.vecdot(self._variances(position, root, root), is_new) if is_new.any() else np.zeros(1)

    @cached_property
    def innovations(self) -> Floats | float:
        """The variance that a series has at new times, beyond what follows from its fitted points."""
        terms = self.cases.fit.recipe.random_terms
        series = [position for position in self.included if terms[position].grouping.series]
        return 0.0 if self.cases.are_fitted else sum(self.cases.in_series(position)[2] for position in series)

    def _variances(self, position: int, left: Floats, right: Floats) -> Floats:
        """Rows by memberships. A plain intercept needs no data. A related level has the levels' mean variance."""
        part = self.cases.fit.recipe.random_terms[position]
        is_intercept = part.names == (f"{part.prefix}Intercept",) and part.grouping.membership is None
        columns = np.ones((1, 1)) if is_intercept and not self.cases.are_fitted else self.cases.columns(position)
        # Through the whole covariance, the digits of a column far from zero would cancel.
        squares = times_term(columns, left) * times_term(columns, right)
        if part.grouping.relatedness is not None:
            squares = squares * part.grouping.relatedness.variances.mean()
        return squares if len(part.names) == 1 else squares.sum(axis=1, keepdims=True)

    def values(
        self, model: ResponseModel | None = None, shift: Floats | float = 0.0, conditions: Conditions | None = None
    ) -> Floats:
        """The predictions; or those under another `model` or other `conditions`, or with a `shift` in η."""
        model = model or self.cases.fit.response_model
        linear = self.linear + shift
        if self.which == "linear":
            return linear
        at = partial(self._at, model, conditions or self.conditions)
        if not self.is_average or (model.link.name == "identity" and self.which == "mean"):
            return at(linear)
        return self._integrals(at, linear, np.sqrt(self.total_effect_variance), 1)[0]

    def expansion(self) -> tuple[Floats, Floats, Floats]:
        """The population's means, and their slopes in the linear predictor and in the effects' variance.

        By Stein's identity all three are integrals of the same values. Each is (rows,), or categories × rows.
        """
        model = self.cases.fit.response_model
        at = partial(self._at, model, self.conditions)
        # The identity divides by the SD, so one of nearly zero is raised, and the mean is then taken back.
        unit = np.nanmean(abs(self.linear)) if model.link.positive_from == 0 else 1.0
        variances = np.maximum(self.total_effect_variance, (1e-3 * unit) ** 2)
        mean, first, second = (one.T for one in self._integrals(at, self.linear, np.sqrt(variances), 3))
        in_variance = second / (2 * variances)
        return mean + in_variance * (self.total_effect_variance - variances), first / np.sqrt(variances), in_variance

    def _at(self, model: ResponseModel, conditions: Conditions, linear: Floats) -> Floats:
        """At a known linear predictor, with any other predictor's effects averaged over."""
        nodes = normal_nodes({name: (0, variances) for name, variances in self.averaged_parts.items()})
        values = (weight * self._given(model, conditions.with_offsets(added), linear) for weight, added in nodes)
        return reduce(np.add, values)

    def _given(self, model: ResponseModel, conditions: Conditions, linear: Floats) -> Floats:
        if self.which == "zero":
            return model.zero_probability(linear, conditions, self.cases.trials)
        return (model.probabilities if self.which == "prob" else model.mean)(linear, conditions)

    def _integrals(self, at: Callable[[Floats], Floats], linear: Floats, sds: Floats, count: int) -> Floats:
        """Over a standard normal z, the prediction at `linear` + z × `sds`, times the first `count` of 1, z and z² − 1.

        The trapezoid rule is good to nine digits for a smooth mean, and copes with a link that is nearly a step.
        """
        link = self.cases.fit.link.name
        # An exponential mean has its mass so many SDs out.
        largest = min(np.nanmax(sds, initial=0.5), 10)
        reach = 7.5 + (largest if link == "log" else 0)
        nodes = np.linspace(-reach, reach, 1 + 2 * ceil(reach * largest / 0.35))
        if link == "inverse_squared" and (linear < reach * sds).any():
            raise CrossedError("With this link, the mean over normal effects does not exist. Use random=False.")
        densities = special.softmax(-(nodes**2) / 2)
        polynomials = np.array([np.ones(len(nodes)), nodes, nodes**2 - densities @ nodes**2])[:count]
        total: Any = 0.0
        for node, weights in zip(nodes, (densities * polynomials).T, strict=True):
            total += np.multiply.outer(weights, at(linear + node * sds))
        return total


def predictor_for(cases: Cases, random: Random, new_levels: str | None, which: str) -> Predictions:
    if new_levels not in (None, "raise", "zero"):
        raise CrossedError(f"new_levels must be 'raise' or 'zero', not {new_levels!r}.")
    if which not in get_args(Which):
        raise CrossedError(f"which must be 'mean', 'linear', 'prob' or 'zero', not {which!r}.")
    recipe = cases.fit.recipe
    if random is None:
        random = new_levels is not None
    is_average = isinstance(random, str) and random == "average" and random not in recipe.groupings
    if is_average and cases.fit.link.name == "inverse":
        raise CrossedError("With the inverse link, the mean over normal effects does not exist. Use random=False.")
    if is_average and cases.fit.response_model.name in ("lognormal", "weibull") and recipe.noise_in("dispersion"):
        raise CrossedError("With a random dispersion, this family's population mean is infinite. Use random=False.")
    wants_all = isinstance(random, bool | np.bool_) and bool(random)
    if is_average or isinstance(random, bool | np.bool_):
        wanted = list(recipe.groupings.values()) if wants_all else []
    else:
        wanted = [recipe.grouping(name) for name in ([random] if isinstance(random, str) else random)]
    included = {
        position: (cases.codes(position, new_levels), cases.columns(position))
        for position, part in enumerate(recipe.random_terms)
        if (part.in_population_mean or part.grouping in wanted) and (part.predictor == MEAN or which != "linear")
    }
    if cases.table is not None:
        for note in recipe.beyond_smooths(cases.table, (recipe.random_terms[position] for position in included)):
            warn(note, DataWarning)
    return Predictions(cases, included, is_average, which, wants_all)
