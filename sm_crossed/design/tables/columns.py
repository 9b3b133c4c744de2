"""One conversion for a column from any library. It keeps missing values, the order of levels and long integers."""

import contextlib
from importlib import import_module
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

# From here on, neighbouring whole numbers share a float.
FLOAT_WHOLE_LIMIT = 2**53


def as_series(values: Any) -> pd.Series:
    """A vector from pandas, polars, Arrow, NumPy or Python. Anything else is a ValueError."""
    if isinstance(values, pd.Series):
        return values
    if isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(values)
    if _is_arrow(values):
        return pd.Series(pd.arrays.ArrowExtensionArray(_decoded(values)))
    if nw.dependencies.is_polars_series(values):
        return _from_polars(nw.from_native(values, series_only=True))
    if isinstance(values, np.ma.MaskedArray):
        values = values.tolist()
    # As objects, so that a None does not turn a list of integers into floats.
    array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(f"it has shape {array.shape}")
    return pd.Series(array, dtype=object if array.dtype.kind in "OU" else None, copy=False)


def is_vector(values: Any) -> bool:
    """Whether it has a length, and holds its values in order."""
    if isinstance(values, np.ndarray):
        return values.ndim > 0
    known = list | tuple | range | pd.Series | pd.Index | pd.api.extensions.ExtensionArray
    return isinstance(values, known) or _is_arrow(values) or nw.dependencies.is_polars_series(values)


def _is_arrow(values: Any) -> bool:
    arrow = nw.dependencies.get_pyarrow()
    return arrow is not None and isinstance(values, arrow.Array | arrow.ChunkedArray)


def _decoded(values: Any) -> Any:
    """pandas would turn run-length encoded integers into floats, and has no place for a null among the levels."""
    arrow = nw.dependencies.get_pyarrow()
    if arrow.types.is_run_end_encoded(values.type):
        return import_module("pyarrow.compute").run_end_decode(values)
    chunks = getattr(values, "chunks", [values])
    if arrow.types.is_dictionary(values.type) and any(chunk.dictionary.null_count for chunk in chunks):
        return values.cast(values.type.value_type).dictionary_encode()
    return values


def _from_polars(column: nw.Series[Any]) -> pd.Series:
    """Not by `to_pandas`, which needs pyarrow."""
    dtype = column.dtype
    if isinstance(dtype, nw.Enum):
        return pd.Series(pd.Categorical(column.to_numpy(), categories=dtype.categories, ordered=True))
    if isinstance(dtype, nw.Categorical):
        return pd.Series(pd.Categorical(column.to_numpy()))
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return pd.Series(column.to_native().to_numpy()).dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    if dtype.is_integer() and not isinstance(dtype, nw.Int128 | nw.UInt128):
        return pd.Series(pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy()))
    if dtype.is_float() or isinstance(dtype, nw.Datetime | nw.Duration | nw.Date | nw.Boolean):
        return pd.Series(column.to_numpy())
    return pd.Series(column.to_list(), dtype=object)


def plain(column: pd.Series) -> Any:
    """A copy in one of few types.

    Those are NumPy's float64, int64, uint64, bool and object, and pandas' arrays for categories, text, times,
    and integers or Booleans with gaps.
    """
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind not in "iuf":
        column = column.array.__arrow_array__().to_pandas(date_as_object=False)
    elif isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if column.dtype == object:
        column = _typed(column)
    is_numpy = isinstance(column.dtype, np.dtype)
    kind = column.dtype.kind
    if kind == "f":
        return column.to_numpy(float, copy=True) if is_numpy else column.to_numpy(float, na_value=np.nan, copy=True)
    if kind in "iub":
        is_long = kind == "u" and column.count() > 0 and int(column.max()) >= 2**63
        dense, nullable = (
            (bool, "boolean") if kind == "b" else (np.uint64, "UInt64") if is_long else (np.int64, "Int64")
        )
        if not is_numpy and column.hasnans:
            return column.astype(nullable).array.copy()
        return column.to_numpy(dense, copy=True)
    return column.to_numpy(copy=True) if column.dtype == object else column.array.copy()


def _typed(column: pd.Series) -> pd.Series:
    """Python objects in the type that they share, if there is one."""
    if pd.api.types.infer_dtype(column) == "string":
        return column
    present = column.notna()
    values = column[present]
    kind = pd.api.types.infer_dtype(values)
    if kind == "boolean":
        return column.where(present, None).astype("boolean")
    if kind == "integer":
        return _integers(column, present)
    if kind in ("floating", "mixed-integer-float", "decimal", "empty"):
        floats = column.where(present, np.nan).astype(float)
        long = column[floats.abs() >= FLOAT_WHOLE_LIMIT]
        are_exact = len(long) > 0 and not any(isinstance(value, float) for value in long)
        if are_exact and np.isfinite(floats[present]).all() and all(value == int(value) for value in values):
            return _integers(pd.Series([*map(_whole, column, present)], column.index, dtype=object), present)
        return floats
    # Times in several zones, or out of pandas' range, stay as they are.
    with contextlib.suppress(ValueError, OverflowError):
        if kind in ("date", "datetime", "datetime64"):
            return pd.to_datetime(column)
        if kind in ("timedelta", "timedelta64"):
            return pd.to_timedelta(column)
    return column.where(present, None)


def _whole(value: Any, is_present: bool) -> int | None:
    return int(value) if is_present else None


def _integers(column: pd.Series, present: pd.Series) -> pd.Series:
    """Those too long for 64 bits stay Python's integers."""
    try:
        integers = column.where(present, 0).to_numpy().astype(np.int64)
    except OverflowError:
        return column.where(present, None)
    return pd.Series(pd.arrays.IntegerArray(integers, ~present.to_numpy()))
