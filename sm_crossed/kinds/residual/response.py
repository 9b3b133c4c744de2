"""The residuals' distribution at known parameters, in the data's units, and what some rows tell of others."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from ...design import SUPPLIED, Design, Recipe, ResidualRows, examples
from ...fit.response import (
    MOST_VISITS,
    Conditions,
    Evidence,
    Generators,
    Observed,
    ResponseModel,
    conditions_of,
    normal_evidence,
)
from ...formula import quote
from ...support import CrossedError, DataError, Floats, Indices, Mask, record
from .correlation import Correlation, Occasions, Values
from .layout import ResidualLayout

DISPERSION = "dispersion"
# The codes of new rows' values.
MISSING, UNSEEN = -1, -2


@record
class ResidualModel(ResponseModel):
    """A subject's residuals have the covariance S C S, where C is the `layout`'s correlation at its `values`.

    S is diagonal. The log of a row's entry is the sum of: for a series, its entry of `log_sds` (groups · places);
    the dispersion formula's `kept` columns times `coefficients`, and any offset; and minus half its weight's log.
    """

    recipe: Recipe
    layout: ResidualLayout
    values: Values
    log_sds: Floats
    kept: Indices
    coefficients: Floats

    def shifted(self, change: Floats) -> "ResidualModel":
        return replace(self, coefficients=self.coefficients + change)

    def scales(self, occasions: Occasions, conditions: Conditions) -> Floats:
        """The diagonal of S (rows,)."""
        logs = np.zeros(len(occasions))
        if len(self.log_sds):
            logs += self.log_sds[self.layout.variance_codes(occasions)]
        if DISPERSION in conditions.submodels:
            columns, offset = conditions.submodels[DISPERSION]
            logs = logs + columns[:, self.kept] @ self.coefficients + offset
        with np.errstate(divide="ignore"):
            return np.exp(logs) / np.sqrt(conditions.weights)

    def variances(self, occasions: Occasions, conditions: Conditions) -> Floats:
        variances = self.scales(occasions, conditions) ** 2
        if self.values.matrices.size:
            variances *= self.values.matrices[occasions.groups, occasions.visits, occasions.visits]
        return variances

    def draw(self, design: Design, linear: Floats, generators: Generators) -> Floats:
        correlation = self.layout.correlation_on(design)
        normal = np.column_stack([generator.standard_normal(len(design)) for generator in generators])
        correlated = correlation.root(self.values).times(normal)
        return linear + self.scales(correlation.occasions, conditions_of(design)) * correlated.T

    def draw_new(
        self, fitted: Design, new: Conditions, trials: Floats | None, generator: np.random.Generator, linear: Floats
    ) -> Floats:
        occasions = Occasions.unrelated(len(linear)) if new.residual is None else self.new_occasions(new.residual)[0]
        normal = generator.standard_normal((len(linear), 1))
        correlated = self.layout.correlation(occasions).root(self.values).times(normal)
        return linear + self.scales(occasions, new) * correlated[:, 0]

    def normal_variance(self, conditions: Conditions) -> Floats:
        residual = self.layout.residual
        if residual is None or (residual.homogeneous and residual.by is None):
            # All rows are alike to the structure, so one occasion serves for all.
            return self.variances(Occasions.unrelated(1), conditions)
        if conditions.residual is None:
            raise DataError(f"The variance of a new row needs the columns of {residual}, which these rows lack.")
        occasions, is_known = self.new_occasions(conditions.residual)
        return np.where(is_known, self.variances(occasions, conditions), np.nan)

    def has_density(self, conditions: Conditions) -> Mask:
        has_visit = conditions.residual is None or conditions.residual.visits != MISSING
        return super().has_density(conditions) & has_visit

    def observed(self, new: Observed, fitted: Callable[[], Design]) -> Evidence:
        if quote(SUPPLIED["sampling_places"]) in self.recipe.variables:
            raise CrossedError(
                "With a matrix of variances, single rows cannot be given or imputed, since their sampling errors are "
                "correlated. Add the rows with update(data=, variances=)."
            )
        if self.layout.residual is None or not len(new.rows):
            return super().observed(new, fitted)
        return normal_evidence(new, *given_residuals(self, new.conditions, new.rows))

    def without_rows(self, recipe: Recipe) -> tuple["ResidualModel", Recipe]:
        """A series with one variance predicts at any time, so it need not know the fitted ones."""
        layout = self.layout
        residual = layout.residual
        is_alike_in_time = residual and layout.serial and residual.homogeneous and residual.is_numeric
        if residual and is_alike_in_time and len(residual.visits) > MOST_VISITS:
            residual = replace(residual, visits=pd.Index([0.0]), times=np.zeros(1))
            layout = replace(layout, residual=residual, columns=np.zeros(1, dtype=int))
            recipe = replace(recipe, residual=residual)
        return replace(self, recipe=recipe, layout=layout), recipe

    @property
    def visit_names(self) -> list[str]:
        return self.layout.names

    def new_occasions(self, rows: ResidualRows) -> tuple[Occasions, Mask]:
        """Those of new rows, and which rows have a visit and a group. A new or missing subject is negative."""
        layout = self.layout
        residual = layout.residual
        assert residual is not None and layout.columns is not None
        if residual.by is not None and (rows.by == UNSEEN).any():
            raise DataError(f"{residual} has no parameters for a new level of {residual.by.name!r}.")
        places = np.where(rows.visits >= 0, layout.columns[rows.visits.clip(0)], -1)
        times = rows.times
        if layout.has_alike_visits and (residual.is_numeric or layout.is_exchangeable):
            places[:] = 0
            # A new label is another visit than any known one, and than any other row's.
            times = np.where(np.isnan(times), -1.0 - np.arange(len(times)), times)
        if ((places < 0) & (rows.visits != MISSING)).any():
            known = examples(residual.visits[layout.columns >= 0].tolist(), 12)
            raise DataError(f"The new rows have a visit for which {residual} has no covariances. It has {known}.")
        is_known = (rows.by >= 0) & (rows.visits != MISSING)
        occasions = Occasions(rows.ids, rows.by.clip(0), places.clip(0), np.nan_to_num(times), np.ones(len(places)))
        return occasions, is_known


def given_residuals(
    model: ResidualModel, conditions: Conditions, rows: Indices
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Among new rows: R⁻¹ of the `rows` whose responses are given, and the regression of all residuals on theirs."""
    assert conditions.residual is not None
    new, is_known = model.new_occasions(conditions.residual)
    new = replace(new, subjects=pd.Index(np.unique(new.subjects[rows])).get_indexer(pd.Index(new.subjects)))
    given = new.take(rows)
    if np.count_nonzero(given.distances) + len(given.sizes) < len(rows):
        raise DataError(f"{model.layout.residual} needs at most one row of given= for each id and visit.")
    correlation = model.layout.correlation(given)
    scales = np.broadcast_to(model.scales(new, conditions), len(new))
    assert correlation.pairs is not None
    left, right = correlation.pairs
    entries = correlation.root(model.values).precision() / scales[rows[left]] / scales[rows[right]]
    is_wanted = is_known & (new.subjects >= 0)
    is_wanted[rows] = False
    slopes, _ = carried_slopes(model, correlation, new, np.flatnonzero(is_wanted))
    slopes.data *= scales[slopes.row] / scales[rows[slopes.col]]
    return sparse.csr_array((entries, (left, right)), (len(rows), len(rows))), slopes.tocsr()


def carried_slopes(
    model: ResidualModel, correlation: Correlation, new: Occasions, chosen: Indices
) -> tuple[sparse.coo_array, Floats]:
    """The regression of the `chosen` new rows on the `correlation`'s own, without scales, and the shares left."""
    rows = correlation.informative(new.take(chosen))  # chosen × most
    fitted = correlation.occasions
    if ((fitted.groups[rows] != new.groups[chosen, None]) & (rows >= 0)).any():
        raise DataError(f"In the new rows, a subject has another level of `by` than it has in {model.layout.residual}.")
    is_fitted = ((fitted.times[rows] == new.times[chosen, None]) & (rows >= 0)).any(axis=1)
    chosen = chosen[~is_fitted]
    rows = rows[~is_fitted]
    used = rows >= 0
    values = model.values
    with_new = correlation.between(values, new.take(chosen[:, None]), fitted.take(rows)) * used
    slopes = correlation.regression(values, rows, with_new)
    shares = np.ones(len(new))
    shares[chosen] -= np.vecdot(slopes, with_new) / correlation.between(values, new.take(chosen), new.take(chosen))
    places = chosen[np.nonzero(used)[0]], rows[used]
    return sparse.coo_array((slopes[used], places), shape=(len(new), len(fitted))), shares.clip(0)
