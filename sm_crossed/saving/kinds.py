"""How a kind of object is taken apart for a saved record, and the kinds of NumPy, SciPy and pandas."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timezone, tzinfo
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from scipy import sparse

Parts = dict[str, Any]
_MISSING = {"NaT": pd.NaT, "NA": pd.NA}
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
    is_plain = isinstance(labelled.dtype, np.dtype)
    return labelled.to_numpy() if is_plain else labelled.array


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


# The first that a value is an instance of is its kind.
TABLE_KINDS = [
    SavedKind("objects", np.ndarray, _object_parts, _object_array),
    SavedKind(
        "sparse",
        (sparse.sparray, sparse.spmatrix),
        _sparse_parts,
        lambda values, columns, starts, shape: sparse.csr_array((values, columns, starts), shape),
    ),
    SavedKind(
        "missing",
        (type(pd.NaT), type(pd.NA)),
        lambda value: {"name": "NA" if value is pd.NA else "NaT"},
        lambda name: _MISSING[name],
    ),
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
