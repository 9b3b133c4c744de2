"""What is saved of each kind of object in formats 2 and 3, field by field, and how it is built again.

A record is saved under its own fields' names. A file from an earlier release lacks any field that was added since, so a
new field needs a default that means what those files meant. To rename a field or a class, keep its saved name here.
Any other change needs a new format.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timezone, tzinfo
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import patsy
from pandas.api.extensions import ExtensionArray
from scipy import sparse
from scipy.linalg import block_diag

from ..covariance import Structure, structure_named
from ..covariance.residual import Autoregression, Exchangeable, OrnsteinUhlenbeck, PositiveAutoregression
from ..design import Component, FittedRows, Grouping, Labels, Recipe, Relatedness, Source, Table, Variable
from ..design.assembly import Design, assemble
from ..design.build import THREADED_ROWS
from ..design.coding.columns import Coding, Subterm
from ..design.coding.contrasts import factor_columns
from ..design.expressions.reading import Expression, Scope
from ..design.terms.predictors import MEAN, FixedTerm, GroupedTerm, Observations, Predictor
from ..design.terms.smooth_bases import Spline, ThinPlate
from ..design.terms.smooths import SmoothColumns, SmoothTerm
from ..design.terms.times import LatentSeries, Residual, ResidualRows
from ..families.ordinal import Ordinal
from ..fit.estimates import Estimates, Parameter
from ..fit.fitted import Fitted, Robust
from ..fit.response import IndependentNormal
from ..fit.robust import ClusterDegrees
from ..fit.smoothing import Smoothing
from ..fit.stored import Stored, StoredFit
from ..fit.uncertainty import Flat, Sensitivity
from ..formula import BarTerm, Formula
from ..formula.terms import Membership, ResidualTerm, SmoothCall
from ..kinds import kind_of
from ..kinds.generalised.response import FamilyResponse
from ..kinds.generalised.setup import family_of
from ..kinds.residual.correlation import Values
from ..kinds.residual.layout import ResidualLayout
from ..kinds.residual.response import ResidualModel
from ..support import CrossedError, Floats, FormulaError, Note, collected_notes, errors, limited_threads, record
from .names import PATSY_CONTRASTS, Reference, Witness, find, reference_to, with_references

Parts = dict[str, Any]
_MISSING = (type(pd.NaT), type(pd.NA))
_MASKED = (pd.arrays.IntegerArray, pd.arrays.BooleanArray, pd.arrays.FloatingArray)


class SavedKind(NamedTuple):
    """`build` takes the `parts` of an object as keywords. Saved files hold the `name`, so it must never change.

    `fields` names the parts if they are just attributes.
    """

    name: str
    types: type | tuple[type, ...]
    parts: Callable[[Any], Parts]
    build: Callable[..., Any]
    fields: tuple[str, ...] = ()


def by_fields(
    cls: type, fields: str | None = None, build: Callable[..., Any] | None = None, name: str = ""
) -> SavedKind:
    """A kind whose parts are the attributes in `fields`, with spaces between them, or else the class's arguments."""
    listed = tuple(inspect.signature(cls).parameters if fields is None else fields.split())

    def parts(value: Any) -> Parts:
        return {field: getattr(value, field) for field in listed}

    return SavedKind(name or cls.__name__, cls, parts, build or cls, listed)


def objects(items: list[Any]) -> np.ndarray:
    """A vector of these, even if they are tuples."""
    return np.fromiter(items, dtype=object, count=len(items))


def _object_parts(array: np.ndarray) -> Parts:
    flat = array.ravel()
    if pd.api.types.infer_dtype(flat) != "string":
        return {"items": flat.tolist(), "codes": None, "shape": array.shape}
    codes, texts = pd.factorize(flat)
    return {"items": [*texts, None], "codes": codes, "shape": array.shape}


def _object_array(items: list[Any], codes: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    return (objects(items) if codes is None else objects(items)[codes]).reshape(shape)


def _missing_parts(value: Any) -> Parts:
    return {"name": "NA" if value is pd.NA else "NaT"}


def _zone_parts(zone: tzinfo) -> Parts:
    """By its name, or else by its offset. Zones from pytz and dateutil become the standard library's."""
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    name = name or getattr(zone, "_filename", "").partition("zoneinfo/")[2]
    offset = zone.utcoffset(None)
    if name and name != "UTC":
        return {"name": name, "offset": None}
    return {"name": None, "offset": datetime.now(zone).utcoffset() if offset is None else offset}


def _times_parts(times: Any) -> Parts:
    return {"values": (times.tz_convert(None) if times.tz else times).to_numpy(), "zone": times.tz}


def _zoned(times: Any, zone: tzinfo | None) -> Any:
    """By the zone's name where it has one, since pandas 2 makes that pytz's, and finds ZoneInfo's unequal to it."""
    return times if zone is None else times.tz_localize(UTC).tz_convert(getattr(zone, "key", zone))


def _datetime_parts(time: datetime) -> Parts:
    return {"text": time.replace(tzinfo=None).isoformat(), "zone": time.tzinfo, "fold": time.fold}


def _masked_parts(array: Any) -> Parts:
    values = array.to_numpy(array.dtype.numpy_dtype, na_value=array.dtype.numpy_dtype.type(0))
    return {"values": values, "missing": array.isna()}


def _masked_array(values: np.ndarray, missing: np.ndarray) -> Any:
    kinds = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}
    return kinds.get(values.dtype.kind, pd.arrays.IntegerArray)(values, missing)


def _other_array(values: np.ndarray, dtype: str) -> Any:
    """Text, or Arrow's types. They stay objects where this pandas, or the lack of pyarrow, has no such type."""
    with suppress(TypeError, ValueError, ImportError, NotImplementedError):
        if isinstance(pd.api.types.pandas_dtype(dtype), pd.api.extensions.ExtensionDtype):
            return pd.array(values, dtype=dtype)
    return values


def _values(labelled: pd.Index | pd.Series) -> Any:
    return labelled.to_numpy() if isinstance(labelled.dtype, np.dtype) else labelled.array


def _index_parts(index: pd.Index) -> Parts:
    has_frequency = isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex)
    return {"values": _values(index), "name": index.name, "frequency": index.freqstr if has_frequency else None}


def _index(values: Any, name: Any, frequency: str | None) -> pd.Index:
    index = pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    if frequency:
        with suppress(ValueError):  # pandas renames its frequencies from time to time.
            index.freq = frequency
    return index


def _multi_index_parts(index: pd.MultiIndex) -> Parts:
    used = index.remove_unused_levels()
    return {"levels": list(used.levels), "codes": [np.asarray(codes) for codes in used.codes], "names": [*used.names]}


def _frame_parts(frame: pd.DataFrame) -> Parts:
    values = [_values(column) for _, column in frame.items()]
    return {"values": values, "index": frame.index, "columns": frame.columns, "attrs": dict(frame.attrs)}


def _frame(values: list[Any], index: pd.Index, columns: pd.Index, attrs: dict[Any, Any]) -> pd.DataFrame:
    by_place = {place: pd.Series(column, dtype=column.dtype) for place, column in enumerate(values)}
    frame = pd.DataFrame(by_place, pd.RangeIndex(len(index))).set_axis(index).set_axis(columns, axis=1)
    frame.attrs = attrs
    return frame


def _sparse_parts(matrix: Any) -> Parts:
    rows = sparse.csr_array(matrix)
    return {"values": rows.data, "columns": rows.indices, "starts": rows.indptr, "shape": rows.shape}


def _sparse(values: Floats, columns: np.ndarray, starts: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((values, columns, starts), shape)


# The first that a value is an instance of is its kind.
TABLE_KINDS = [
    SavedKind("objects", np.ndarray, _object_parts, _object_array),
    SavedKind("sparse", (sparse.sparray, sparse.spmatrix), _sparse_parts, _sparse),
    SavedKind("missing", _MISSING, _missing_parts, lambda name: getattr(pd, name)),
    SavedKind("zone", tzinfo, _zone_parts, lambda name, offset: ZoneInfo(name) if name else timezone(offset)),
    SavedKind("Timestamp", pd.Timestamp, _times_parts, lambda values, zone: _zoned(pd.Timestamp(values), zone)),
    SavedKind("Timedelta", pd.Timedelta, lambda span: {"value": span.to_numpy()}, pd.Timedelta),
    SavedKind(
        "datetime",
        datetime,
        _datetime_parts,
        lambda text, zone, fold: datetime.fromisoformat(text).replace(tzinfo=zone, fold=fold),
    ),
    SavedKind("Period", pd.Period, lambda period: {"ordinal": period.ordinal, "freq": period.freqstr}, pd.Period),
    by_fields(pd.Interval, "left right closed"),
    by_fields(pd.Categorical, "codes categories ordered", pd.Categorical.from_codes),
    SavedKind("times", pd.arrays.DatetimeArray, _times_parts, lambda values, zone: _zoned(pd.array(values), zone)),
    SavedKind("durations", pd.arrays.TimedeltaArray, lambda spans: {"data": spans.to_numpy()}, pd.array),
    by_fields(pd.arrays.IntervalArray, "left right closed", pd.arrays.IntervalArray.from_arrays),
    SavedKind("masked", _MASKED, _masked_parts, _masked_array),
    SavedKind(
        "other array",
        ExtensionArray,
        lambda array: {"values": np.asarray(array, dtype=object), "dtype": str(array.dtype)},
        _other_array,
    ),
    by_fields(pd.RangeIndex, "start stop step name"),
    SavedKind("MultiIndex", pd.MultiIndex, _multi_index_parts, pd.MultiIndex),
    SavedKind("Index", pd.Index, _index_parts, _index),
    SavedKind(
        "Series",
        pd.Series,
        lambda series: {"values": _values(series), "index": series.index, "name": series.name},
        lambda values, index, name: pd.Series(values, index, values.dtype, name),
    ),
    SavedKind("DataFrame", pd.DataFrame, _frame_parts, _frame),
]


class FitWithRows(NamedTuple):
    """The arguments of `restored_fit`. `state` is the fit's own."""

    design: Design
    state: dict[str, Any]
    estimates: Estimates
    fixed_effects: Floats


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
        return patsy.ContrastMatrix(*factor_columns("", labels, in_full))
    except (FormulaError, AttributeError):
        return None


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


_LABELS = by_fields(Labels)
_SCOPE = by_fields(Scope)
# A class comes before any that it extends.
PACKAGE_KINDS = [
    # The formula.
    *map(by_fields, (Formula, SmoothCall, ResidualTerm, Membership)),
    by_fields(BarTerm, name="RandomTerm"),
    # How to code new rows.
    *map(by_fields, (Expression, Witness, Coding, FixedTerm, Predictor)),
    *map(by_fields, (Spline, ThinPlate, SmoothColumns, SmoothTerm)),
    *map(by_fields, (Grouping, Relatedness, LatentSeries, Residual)),
    by_fields(Variable, build=_variable),
    _SCOPE._replace(parts=lambda scope: _SCOPE.parts(scope) | {"names": with_references(scope.names)}),
    by_fields(Subterm, name="Block"),
    by_fields(GroupedTerm, name="RandomPart"),
    SavedKind("Submodel", (), vars, lambda offsets, **fields: Predictor((FixedTerm(**fields),), offsets)),  # Only read.
    by_fields(Recipe, build=_recipe),
    # The rows.
    *map(by_fields, (Source, Component, SavedContrast, ResidualRows)),
    by_fields(Table, "index columns", Table.of),
    _LABELS._replace(parts=_labels_parts),
    by_fields(FittedRows, name="Rows"),
    by_fields(Observations, build=_observations),
    by_fields(Design, "source recipe rows observations notes", _design),
    SavedKind(
        "Note", Note, _note_parts, lambda message, category: Note(message, category and getattr(errors, category))
    ),
    # The fit.
    *map(by_fields, (Estimates, Parameter, Sensitivity, ClusterDegrees, Smoothing, Flat, Robust, StoredFit)),
    by_fields(FitWithRows, build=restored_fit),
    by_fields(Stored, build=_stored),
    # Its response's distribution.
    *map(by_fields, (IndependentNormal, ResidualModel, ResidualLayout)),
    *map(by_fields, (Autoregression, PositiveAutoregression, OrnsteinUhlenbeck, Exchangeable)),
    SavedKind("FamilyResponse", FamilyResponse, _family_parts, dict),
    by_fields(Values, name="CorrelationValues"),
    by_fields(Structure, "name size homogeneous groups", structure_named),
]
_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)
NAME_KINDS = [
    by_fields(Reference, build=find),
    SavedKind("code", _CODE, lambda code: reference_to(code, code.__name__)._asdict(), find),
    *(by_fields(cls, fields, name=f"patsy.{cls.__name__}") for cls, fields in PATSY_CONTRASTS.items()),
]
