"""The residuals' distribution at known parameters, in the data's units."""

from dataclasses import replace

import numpy as np

from ..design.assembly import Design
from ..design.recipe import Recipe, ResidualRows
from ..design.tables.labels import examples
from ..objectives.residual.correlation import Occasions, Values
from ..support.errors import DataError
from ..support.types import Floats, Indices, Mask, record
from .residual_layout import ResidualLayout
from .response import Conditions, Generators, ResponseModel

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
        occasions = self.layout.occasions_of(design)
        normal = np.column_stack([generator.standard_normal(len(design)) for generator in generators])
        correlated = self.layout.correlation(occasions).root(self.values).times(normal)
        return linear + self.scales(occasions, conditions_of(design)) * correlated.T

    def normal_variance(self, conditions: Conditions) -> Floats:
        residual = self.layout.residual
        if residual is None or (residual.homogeneous and residual.by is None):
            # All rows are alike to the structure, so one occasion serves for all.
            return self.variances(Occasions.unrelated(1), conditions)
        if conditions.residual is None:
            raise DataError(f"The variance of a new row needs the columns of {residual}, which these rows lack.")
        occasions, is_known = self.new_occasions(conditions.residual)
        return np.where(is_known, self.variances(occasions, conditions), np.nan)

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


def conditions_of(design: Design) -> Conditions:
    """Those of the fitted rows."""
    submodels = {
        name: (rows.columns, 0.0 if rows.offset is None else rows.offset) for name, rows in design.submodels.items()
    }
    return Conditions(submodels, 1.0 if design.weights is None else design.weights, design.residual)
