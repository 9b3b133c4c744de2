"""Columns, indexes and the caller's own names as plain data: Python's built-in types and NumPy arrays."""

import importlib
from collections.abc import Mapping
from datetime import date, timedelta
from functools import reduce
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from ..design.tables.table import plain
from ..support.callers import outside_frames
from ..support.errors import FormulaError


def column_record(values: Any) -> dict[str, Any]:
    series = pd.Series(values, copy=False)
    if isinstance(series.dtype, pd.CategoricalDtype):
        return {
            "kind": "categorical",
            "codes": series.cat.codes.to_numpy(),
            "levels": index_record(series.cat.categories),
            "ordered": series.cat.ordered,
        }
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        return {"kind": "zoned", "values": series.dt.tz_convert(None).to_numpy(), "zone": series.dt.tz}
    if isinstance(series.dtype, np.dtype) and series.dtype != object:
        return {"kind": "array", "values": series.to_numpy()}
    codes, levels = pd.factorize(series)
    return {"kind": "labels", "codes": codes.astype(np.int32), "levels": levels.tolist()}


def read_column(record: dict[str, Any]) -> Any:
    match record["kind"]:
        case "categorical":
            return pd.Categorical.from_codes(record["codes"], read_index(record["levels"]), record["ordered"])
        case "zoned":
            return pd.Series(record["values"]).dt.tz_localize("UTC").dt.tz_convert(record["zone"]).array
        case "labels":
            levels = pd.Series([*record["levels"], None], dtype=object)
            inferred = (
                levels.infer_objects()
                if pd.api.types.infer_dtype(levels) in ("string", "period", "interval")
                else levels
            )
            return plain(inferred.iloc[record["codes"]])
    return record["values"]


def index_record(index: pd.Index) -> dict[str, Any]:
    if isinstance(index, pd.RangeIndex):
        return {"range": (index.start, index.stop, index.step), "names": list(index.names)}
    return {
        "levels": [column_record(index.get_level_values(level)) for level in range(index.nlevels)],
        "names": list(index.names),
    }


def read_index(record: dict[str, Any]) -> pd.Index:
    if "range" in record:
        return pd.RangeIndex(*record["range"], name=record["names"][0])
    index = pd.MultiIndex.from_arrays([read_column(level) for level in record["levels"]], names=record["names"])
    return index if index.nlevels > 1 else index.get_level_values(0)


def is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | set):
        return all(map(is_plain, value))
    if isinstance(value, dict):
        return all(map(is_plain, value.items()))
    return value is None or isinstance(value, str | int | float | range | date | timedelta | np.generic | np.ndarray)


def names_record(names: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Constants are kept. Of a module or a function, only where to find it."""
    record: dict[str, dict[str, Any]] = {}
    for name, value in names.items():
        if is_plain(value):
            record[name] = {"value": value}
        elif isinstance(value, pd.Series):
            record[name] = {"series": column_record(value), "index": index_record(value.index)}
        elif isinstance(value, ModuleType):
            record[name] = {"module": value.__name__, "path": ""}
        else:
            record[name] = {
                "module": getattr(value, "__module__", None),
                "path": getattr(value, "__qualname__", "<instance>"),
            }
    return record


def read_names(record: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    return {name: _read_name(name, saved) for name, saved in record.items()}


def _read_name(name: str, saved: dict[str, Any]) -> Any:
    if "series" in saved:
        return pd.Series(read_column(saved["series"]), read_index(saved["index"]))
    return saved["value"] if "value" in saved else _find(name, **saved)


def _find(name: str, module: str | None, path: str) -> Any:
    """In its module, or else under its name in the code that is loading the fit."""
    try:
        return reduce(getattr, path.split(".") if path else (), importlib.import_module(module or "builtins"))
    except (ImportError, AttributeError):
        for _, frame in outside_frames():
            for names in (frame.f_locals, frame.f_globals):
                if name in names and not is_plain(names[name]):
                    return names[name]
    raise FormulaError(
        f"The saved formula uses {name!r}, from {module}, which cannot be found. Define or import it, then load again."
    )
