"""The caller's own names. Constants are saved; of a module, a function or any other object, only where to find it."""

import importlib
import pickle
import sys
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from functools import reduce
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy

from ..support.errors import FormulaError, outside_frames
from .kind import Kind, Parts, by_fields

_PATSY_CONTRASTS = {
    patsy.Treatment: "reference",
    patsy.Sum: "omit",
    patsy.Poly: "scores",
    patsy.Helmert: "",
    patsy.Diff: "",
    patsy.ContrastMatrix: "matrix column_suffixes",
}
_SCALARS = (str, bytes, int, float, complex, Decimal, range, date, time, timedelta, np.generic, pd.Period, pd.Interval)
_TABLES = (np.ndarray, pd.api.extensions.ExtensionArray, pd.Index, pd.Series, pd.DataFrame)
# These load a file for someone else.
_LOADERS = ("pickle", "copy", "shelve", "joblib", "pandas", "cloudpickle", "dill")


class Reference(NamedTuple):
    """The object that the caller knows by `name` is at `path` in `module`. With no path, it is not in any module."""

    name: str
    module: str | None
    path: str | None


def is_constant(value: Any) -> bool:
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(is_constant, value))
    if isinstance(value, dict):
        has_own_default = isinstance(getattr(value, "default_factory", None), FunctionType)
        return not has_own_default and all(map(is_constant, value.items()))
    return value is None or value is pd.NA or isinstance(value, _SCALARS + _TABLES) or type(value) in _PATSY_CONTRASTS


def with_references(names: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if is_constant(value) else reference_to(value, name) for name, value in names.items()}


def reference_to(value: Any, name: str) -> Reference:
    if isinstance(value, ModuleType):
        return Reference(name, value.__name__, "")
    paths = [str(getattr(value, "__qualname__", None) or getattr(value, "__name__", name)), name]
    module = getattr(value, "__module__", None)
    if isinstance(value, np.ufunc):  # It may not know its module.
        module = pickle.whichmodule(value, paths[0])  # type: ignore[attr-defined]
    for path in paths:
        # A bound method has its class's path, and a lambda has none of its own.
        if _at(sys.modules.get(module or ""), path) is value:
            return Reference(name, _public(module), path)
    return Reference(name, _public(module), None)


def _public(module: str | None) -> str | None:
    """Our own functions are found at the top of the package, since its modules may move."""
    return "sm_crossed" if module and module.startswith("sm_crossed.") else module


def _at(module: ModuleType | None, path: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), path.split(".") if path else (), module)


def find(name: str, module: str | None, path: str | None) -> Any:
    """In its module, or else under its name in the code that is loading the fit."""
    try:
        found = None if path is None else _at(importlib.import_module(_public(module) or "builtins"), path)
    except ImportError:
        found = None
    if found is not None:
        return found
    for names in _loading_names():
        if name in names and (not is_constant(names[name]) or path == "<instance>"):
            return names[name]
    raise FormulaError(
        f"The saved formula uses {name!r}, from {module}, which cannot be found. Define or import it, then load again."
    )


def _loading_names() -> list[Mapping[str, Any]]:
    """Those of the code that called for the file, then those of the script or notebook."""
    script = vars(sys.modules["__main__"])
    for _, frame in outside_frames():
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LOADERS:
            return [frame.f_locals, frame.f_globals, script]
    return [script]


def _code_parts(code: Any) -> Parts:
    return reference_to(code, code.__name__)._asdict()


NAME_KINDS = [
    by_fields(Reference, "name module path", find),
    Kind("code", (type, FunctionType, BuiltinFunctionType, ModuleType), _code_parts, find),
    *(by_fields(cls, fields, name=f"patsy.{cls.__name__}") for cls, fields in _PATSY_CONTRASTS.items()),
]
