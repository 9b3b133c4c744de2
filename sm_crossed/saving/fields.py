"""The package's own records in formats 2 and 3, field by field.

A file from an earlier release lacks any field that was added since, so a new field needs a default that means what
those files meant. To rename a field or a class, keep its saved name here. Any other change needs a new format.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import patsy
from scipy.linalg import block_diag

from ..covariance import Structure, structure_named
from ..covariance.residual import Autoregression, Exchangeable, OrnsteinUhlenbeck, PositiveAutoregression
from ..design.assembly import Design, assemble
from ..design.coding.columns import Coding, Subterm
from ..design.coding.contrasts import factor_columns
from ..design.expressions.reading import Expression, Scope
from ..design.expressions.variables import Variable
from ..design.recipe import Recipe
from ..design.rows import FittedRows
from ..design.source import Component, Source
from ..design.tables.relatedness import Relatedness
from ..design.tables.table import Table
from ..design.tables.values import Labels
from ..design.terms.groupings import Grouping
from ..design.terms.predictors import MEAN, FixedTerm, GroupedTerm, Observations, Predictor
from ..design.terms.series import LatentSeries
from ..design.terms.smooth_bases import Spline, ThinPlate
from ..design.terms.smooths import SmoothColumns, SmoothTerm
from ..design.terms.times import Residual, ResidualRows
from ..families.ordinal import Ordinal
from ..fit.estimates import Estimates, Parameter
from ..fit.fitted import Robust
from ..fit.response import IndependentNormal
from ..fit.robust import ClusterDegrees
from ..fit.smoothing import Smoothing
from ..fit.stored import Stored, StoredFit
from ..fit.uncertainty import Flat, Sensitivity
from ..formula import BarTerm, Formula
from ..formula.smooths import SmoothCall
from ..formula.terms import Membership, ResidualTerm
from ..kinds.generalised.response import FamilyResponse
from ..kinds.generalised.setup import family_of
from ..kinds.residual.correlation import Values
from ..kinds.residual.layout import ResidualLayout
from ..kinds.residual.response import ResidualModel
from ..support import errors
from ..support.errors import CrossedError, FormulaError, Note, collected_notes
from ..support.limits import limited_threads
from ..support.types import record
from .fits import FitWithRows, restored_fit
from .kinds import Parts, SavedKind, by_fields
from .names import Witness, with_references

THREADED_ROWS = 20_000


@record
class SavedContrast:
    """A factor's two codings as the fit had them, in patsy's protocol. One that could not be made is None."""

    contrasts: patsy.ContrastMatrix | None
    in_full: patsy.ContrastMatrix | None

    def code_without_intercept(self, levels: Any) -> patsy.ContrastMatrix:
        return self._given(self.contrasts)

    def code_with_intercept(self, levels: Any) -> patsy.ContrastMatrix:
        return self._given(self.in_full)

    @staticmethod
    def _given(coding: patsy.ContrastMatrix | None) -> patsy.ContrastMatrix:
        if coding is None:
            raise ValueError("they do not give the columns that this term needs")
        return coding


def _labels_parts(labels: Labels) -> Parts:
    contrast = labels.contrast
    if contrast is not None and not isinstance(contrast, SavedContrast):
        contrast = SavedContrast(_coded(labels, in_full=False), _coded(labels, in_full=True))
    return _LABELS.parts(labels) | {"contrast": contrast}


def _coded(labels: Labels, in_full: bool) -> patsy.ContrastMatrix | None:
    try:
        matrix, suffixes = factor_columns("", labels, in_full)
    except (FormulaError, AttributeError):
        return None
    return patsy.ContrastMatrix(matrix, suffixes)


_TERM_FIELDS = "grouping names structure homogeneous term coding kept origin component centred predictor"


def _variable(**fields: Any) -> Variable:
    if fields["meanings"] > 1:
        return Variable(**fields)
    from .evaluator1 import EarlierVariable  # Few fits need it.

    return EarlierVariable(**fields)


def _recipe(**fields: Any) -> Recipe:
    """Earlier files have the mean's terms among the recipe's own fields, and the other predictors as `submodels`."""
    if "predictors" not in fields:
        has_thresholds = fields.get("family") == "ordinal"
        fixed = FixedTerm(fields.pop("fixed"), fields.pop("kept"), fields.pop("null_space"), has_thresholds)
        random: tuple[GroupedTerm, ...] = fields.pop("parts")
        mean = Predictor((fixed, *random), fields["formula"].offsets)
        fields["predictors"] = {MEAN: mean} | fields.pop("submodels", {})
    return Recipe(**fields)


def _observations(**fields: Any) -> Observations:
    if "offsets" not in fields:
        fields["offsets"] = {MEAN: fields.pop("offset")} | fields.pop("submodel_offsets")
    return Observations(**fields)


def _design_parts(design: Design) -> Parts:
    return {
        "source": design.source,
        "recipe": design.recipe,
        "rows": design.rows,
        "observations": design.observations,
        "notes": design.notes,
    }


def _design(
    source: Source, recipe: Recipe, rows: FittedRows, observations: Observations, notes: tuple[Note, ...]
) -> Design:
    source = replace(source, outside=recipe.scope.names)
    with limited_threads(large=len(rows.table) > THREADED_ROWS), collected_notes() as lost:
        design = assemble(source, recipe, rows, observations)
    if lost:
        raise CrossedError(f"The saved rows do not give the saved columns. {lost[0].message}")
    return replace(design, recipe=recipe, notes=notes)


def _note_parts(note: Note) -> Parts:
    return {"message": note.message, "category": note.category and note.category.__name__}


def _family_parts(model: FamilyResponse) -> Parts:
    """The recipe names the family. Only an ordinal one learns more from the rows."""
    family = model.family
    scale = None if family.levels is None else (family.levels, family.codes)  # type: ignore[attr-defined]
    return {"own": model.own, "scale": scale}


def _stored(recipe: Recipe, response_model: Any, **fields: Any) -> Stored:
    if recipe.family:
        family = family_of(recipe)
        if response_model["scale"] is not None:
            family = Ordinal(family.link, *response_model["scale"])
        response_model = FamilyResponse(family, response_model["own"])
    if "flat" not in fields:
        fields["flat"] = _flat_along_coefficients(fields["estimates"], fields["other_coefficients"])
    return Stored(recipe=recipe, response_model=response_model, **fields)


def _flat_along_coefficients(estimates: Estimates, others: list[Parameter]) -> Flat | None:
    """Format 2 says only which coefficients are unbounded, so any function that involves one counts as unbounded."""
    columns = [*estimates.unbounded, *(parameter.place[0] for parameter in others if np.isnan(parameter.error))]
    if not columns:
        return None
    axes = block_diag(np.linalg.inv(estimates.transform), np.eye(len(others)))
    axes /= np.linalg.norm(axes, axis=0)
    return Flat(axes[:, columns], axes)


_LABELS = by_fields(Labels, "codes levels declared categorical contrast")
_SCOPE = by_fields(Scope, "names patsy_meanings meanings")
PACKAGE_KINDS = [
    # The formula.
    by_fields(Formula, "response fixed random offsets smooths"),
    by_fields(SmoothCall, "function variables options by"),
    by_fields(BarTerm, "terms group structure homogeneous double_bar rank", name="RandomTerm"),
    by_fields(ResidualTerm, "structure time group homogeneous by"),
    # How to code new rows.
    by_fields(Expression, "text source columns names callers_names"),
    by_fields(Variable, "expression state row_wise row_shape meanings earlier has_changed", _variable),
    by_fields(Witness, "inputs outputs"),
    _SCOPE._replace(parts=lambda scope: _SCOPE.parts(scope) | {"names": with_references(scope.names)}),
    # The smooths' kinds come before those that they extend.
    by_fields(Spline, "origin unit knots coefficients degree beyond"),
    by_fields(ThinPlate, "origin unit knots weights order"),
    by_fields(SmoothColumns, "term variables contrasts widths exchangeable covariates margins weights ranges by level"),
    by_fields(SmoothTerm, f"{_TERM_FIELDS} penalties"),
    by_fields(Subterm, "term variables contrasts widths exchangeable", name="Block"),
    by_fields(Coding, "blocks names"),
    by_fields(Membership, "members weights is_scaled"),
    by_fields(Relatedness, "levels variances root order"),
    by_fields(LatentSeries, "axis ids times"),
    by_fields(Grouping, "name variables levels cells membership relatedness"),
    by_fields(GroupedTerm, _TERM_FIELDS, name="RandomPart"),
    by_fields(FixedTerm, "coding kept null_space has_thresholds"),
    by_fields(Predictor, "terms offsets"),
    SavedKind("Submodel", (), vars, lambda offsets, **fields: Predictor((FixedTerm(**fields),), offsets)),  # Only read.
    by_fields(Residual, "term ids visits times is_numeric by step units"),
    by_fields(
        Recipe,
        "formula scope variables levels predictors weights offset family link fixed_dispersion response_form "
        "response_levels residual text own_family variances",
        _recipe,
    ),
    # The rows.
    SavedKind(
        "Table",
        Table,
        lambda table: {"index": table.index, "columns": table.columns},
        lambda index, columns: Table(pd.DataFrame(index=index), columns),
    ),
    _LABELS._replace(parts=_labels_parts),
    by_fields(SavedContrast, "contrasts in_full"),
    by_fields(Component, "matrix groups names"),
    by_fields(
        Source,
        "formula table outside groups re_formula vc_formula weights offset missing subset only simulated "
        "patsy_meanings re_names components origin family link fixed_dispersion submodels residual contrasts "
        "covariances has_response is_outdated is_cut own_family variances sampling_matrix sampling_places",
    ),
    by_fields(FittedRows, "table scope variables found fitted missing weightless _groups", name="Rows"),
    by_fields(ResidualRows, "ids visits times by"),
    by_fields(Observations, "response trials weights values codes entries offsets residual", _observations),
    SavedKind("Design", Design, _design_parts, _design),
    SavedKind(
        "Note", Note, _note_parts, lambda message, category: Note(message, category and getattr(errors, category))
    ),
    # The fit.
    by_fields(
        Estimates,
        "reml deviance scale coefficients covariance transform roots eigenvalues rows missing weightless converged "
        "gain steps deviance_error unbounded counted prior",
    ),
    by_fields(FitWithRows, "design state estimates fixed_effects", restored_fit),
    by_fields(StoredFit, "stored"),
    by_fields(Parameter, "name part kind estimate error place noise lowest pairs label highest"),
    by_fields(Sensitivity, "slopes covariance degrees"),
    by_fields(ClusterDegrees, "root axes shares"),
    by_fields(Smoothing, "modes covariance response"),
    by_fields(Flat, "directions axes"),
    by_fields(Robust, "cluster sensitivity"),
    by_fields(IndependentNormal, "scale"),
    SavedKind("FamilyResponse", FamilyResponse, _family_parts, dict),
    by_fields(ResidualModel, "recipe layout values log_sds kept coefficients"),
    by_fields(ResidualLayout, "residual columns structure serial"),
    by_fields(Values, "matrices unbounded", name="CorrelationValues"),
    by_fields(Structure, "name size homogeneous groups", structure_named),
    by_fields(Autoregression, "step"),
    by_fields(PositiveAutoregression, ""),
    by_fields(OrnsteinUhlenbeck, ""),
    by_fields(Exchangeable, "size least"),
    by_fields(
        Stored,
        "recipe estimates title fixed_effects modes residual_quantiles residual_row response_model parameter_count "
        "notes sensitivities joint_covariance other_coefficients parameters details tables residual_covs robust nagq "
        "smoothing smooth_table criteria type_three flat",
        _stored,
    ),
]
