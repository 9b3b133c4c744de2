"""The population's mean response, with the random effects integrated out: over the fitted rows, or on a grid."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Self

import numpy as np
import pandas as pd

from ...design import MEAN, Table
from ...fit.fitted import Fitted
from ...fit.uncertainty import Uncertainty
from ...support import CrossedError, Floats, collected_notes, record
from ..prediction.errors import scaled_effects, slope_in_part, slopes_in_others, through_variances
from ..prediction.values import cases_of, predictor_for
from .functions import NO_BOUND, MeanFunctions
from .grid import SMALL_GRID, Grid, distinct, fitted_column


@record
class RowGrid(Grid):
    """Each cell stands for all the fitted rows, which take its values and keep their own in the other columns.

    A row counts as often as its one of `counts` (rows,), so that it does not matter whether trials are written out.
    """

    counts: Floats | None = None

    @classmethod
    def of(cls, grid: Grid, named: Sequence[str], counts: Floats | None) -> Self:
        axes = {name: axis for name, axis in grid.axes.items() if name in [*grid.shown, *named]}
        nests = {name: parents for name, parents in grid.nests.items() if {name, *parents} <= set(axes)}
        return cls(grid.design, axes, nests, grid.shown, "equal", counts=counts)

    @property
    def size(self) -> int:
        return super().size * len(self.design)

    def notes(self, slope_in: str | None) -> list[str]:
        given = f", each given these values of {', '.join(self.axes)}" if self.axes else ""
        return [f"Averaged over the fitted rows{given}.", *super().notes(slope_in)]

    @property
    def held_offset(self) -> None:
        return None

    def average(self, columns: Sequence[str], evaluate: Callable[[Table], Floats]) -> Floats:
        own = {name: fitted_column(self.design, name) for name in columns if name not in self.axes}
        rows, places = distinct(own.values(), len(self.design))
        shares = np.bincount(places, self.counts)
        shares = shares / shares.sum()
        set_by_cells = [name for name in columns if name in self.axes]

        def over_rows(cells: Table) -> Floats:
            given = {name: cells[name] for name in set_by_cells}
            firsts, of_cell = distinct(given.values(), len(cells))
            averages = []
            for batch in np.array_split(firsts, ceil(len(firsts) / ceil(SMALL_GRID / len(rows)))):
                crossed = {name: values[np.tile(rows, len(batch))] for name, values in own.items()}
                crossed |= {name: values[batch.repeat(len(rows))] for name, values in given.items()}
                found = evaluate(Table(pd.DataFrame(index=pd.RangeIndex(len(batch) * len(rows))), crossed))
                averages.append(shares @ found.reshape(len(batch), len(rows), found.shape[1]))
            return np.vstack(averages)[of_cell]

        return super().average(set_by_cells, over_rows)


def population_variables(fit: Fitted) -> list[str]:
    """Those beside the fixed part's on which the mean depends: random slopes, and the other predictors."""
    if fit.response_model.is_normal:
        return []
    predictors = fit.recipe.predictors.values()
    in_terms = [name for predictor in predictors for term in predictor.terms for name in term.variables]
    return [*in_terms, *(name for predictor in predictors for name in predictor.offsets)]


def population_functions(fit: Fitted, grid: Grid, slope_in: str | None, ddf: str) -> MeanFunctions:
    """By the delta method. The means' rows are their slopes in the estimates, whose errors alone are kept."""
    recipe = grid.design.recipe
    columns = recipe.columns_read(population_variables(fit))
    for grouping in recipe.groupings.values():
        if grouping.membership is None:
            continue
        if not isinstance(grid, RowGrid):
            raise CrossedError(f"The variance of {grouping.name} differs by row, and so has no grid. Use average().")
        weights = [name for name in grouping.membership.weights if name in recipe.variables]
        columns += recipe.columns_read([*grouping.variables, *weights])
    if recipe.offset and grid.held_offset is None:
        columns.append(recipe.offset)
    # The grid's own recipe may hold some groups' means at their average.
    coded = copy(fit)
    coded.recipe = recipe
    evaluate = partial(_values_and_slopes, fit, coded, fit.uncertainty(ddf), grid.held_offset)
    if slope_in is not None:
        grid.columns(recipe.fixed, slope_in)  # It refuses a corner.
        evaluate = partial(grid.slopes, evaluate, slope_in)
    with collected_notes():  # The table of means says which of them are not estimable.
        found = grid.average(list(dict.fromkeys(columns)), evaluate)
    uncertainty = fit.mean_uncertainty(ddf)
    notes = []
    if recipe.noise_terms:
        notes.append("These are the population's means, over the distribution of the random effects.")
        with_variances = fit.variance_errors.coefficients  # errors × k
        if recipe.mean_smooths:
            with_variances = np.hstack([with_variances, -with_variances @ fit.smoothing.response.T])
        count = len(with_variances)
        extended = uncertainty.extended(np.zeros(count), with_variances, np.eye(count))
        uncertainty = replace(extended, method=uncertainty.method)
    values, rows = np.split(found, [1], axis=1)
    errors = replace(uncertainty, coefficients=np.zeros(rows.shape[1]))
    notes += grid.beyond_smooths(list(recipe.mean_smooths.values()))
    if recipe.submodels.keys() & {"zero_inflation", "hurdle"}:
        notes.append("They include the model for zeros.")
    if recipe.has_thresholds:
        notes.append("Categories that are not numbers count as 1, 2, and so on.")
    if fit.estimates.unbounded:
        notes.append(NO_BOUND)
    return MeanFunctions(None, errors, rows, values[:, 0], tuple(notes))


def _values_and_slopes(
    fit: Fitted, coded: Fitted, uncertainty: Uncertainty, offset: float | None, table: Table
) -> Floats:
    """Each row's mean, then its slopes in the coefficients, any smooths' effects and the variances' errors."""
    predictor = predictor_for(cases_of(coded, table, True, offset, 1.0), "average", None, "mean")
    mean, slope, in_variance = predictor.expansion()
    width = predictor.cases.fixed.shape[1]
    in_others = slopes_in_others(predictor, uncertainty, mean.shape)[:, width:]
    found = [mean, slope[:, None] * predictor.cases.fixed, in_others]
    parts = {term.predictor for term in fit.recipe.mean_smooths.values()} - {MEAN}
    slopes = {MEAN: slope} | {part: slope_in_part(predictor, part) for part in parts}
    found += [columns for _, columns in scaled_effects(predictor, slopes).values()]
    if fit.recipe.noise_terms:
        found += through_variances(predictor, in_variance)
    return np.column_stack(found)
