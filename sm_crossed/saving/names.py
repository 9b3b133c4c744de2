"""The caller's own names, and whether a saved formula's functions still give what they gave.

Constants are saved. Of a module, a function or any other object, only where to find it is, with some of its values.
"""

import importlib
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date, time, timedelta
from decimal import Decimal
from functools import reduce
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy

from ..design import Recipe, Scope, Table, Variable
from ..design.tables.values import are_same, as_labels, is_numeric
from ..support import CrossedError, CrossedWarning, FormulaError, collected_notes, outside_frames, record, warn

PATSY_CONTRASTS = {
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
# Where in a column's range the made-up rows lie.
_PLACES = np.array([0.03, 0.21, 0.38, 0.52, 0.69, 0.84, 0.97])
# A column whose every value is shared by so many rows, and that has few values, holds labels and not anyone's row.
FEWEST_SHARING = 5
MOST_LABELS = 20
_LIBRARIES = ("numpy", "pandas", "scipy", "patsy", "math")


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
    return value is None or value is pd.NA or isinstance(value, _SCALARS + _TABLES) or type(value) in PATSY_CONTRASTS


def with_references(names: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if is_constant(value) else reference_to(value, name) for name, value in names.items()}


def reference_to(value: Any, name: str) -> Reference:
    if isinstance(value, ModuleType):
        return Reference(name, value.__name__, "")
    paths = [str(getattr(value, "__qualname__", None) or getattr(value, "__name__", name)), name]
    module = getattr(value, "__module__", None)
    if isinstance(value, np.ufunc):  # It may not know its module.
        module = pickle.whichmodule(value, paths[0])  # type: ignore[attr-defined]
    # A bound method has its class's path, and a lambda has none of its own.
    found = next((path for path in paths if _at(sys.modules.get(module or ""), path) is value), None)
    return Reference(name, _public(module), found)


def _public(module: str | None) -> str | None:
    """Our own functions are found at the top of the package, since its modules may move."""
    return "sm_crossed" if module and module.startswith("sm_crossed.") else module


def _at(module: ModuleType | None, path: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), path.split(".") if path else (), module)


def find(name: str, module: str | None, path: str | None) -> Any:
    """In its module, or else under its name in the code that is loading the fit."""
    with suppress(ImportError):
        found = None if path is None else _at(importlib.import_module(_public(module) or "builtins"), path)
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


@record
class Witness:
    """A variable's `outputs` for some rows, whose columns are the `inputs`."""

    inputs: dict[str, Any]
    outputs: Any


def witnesses_of(recipe: Recipe, table: Table, with_rows: bool) -> dict[str, Witness]:
    """The caller's own code is tried on all the rows, if those are saved. All else is tried on made-up ones."""
    witnesses = {}
    for text, variable in recipe.variables.items():
        on_all_rows = with_rows and bool(callers_code(variable, recipe.scope))
        if variable.expression.is_column or variable.has_changed or not (variable.row_wise or on_all_rows):
            continue
        inputs = {name: table[name] for name in variable.expression.columns}
        if not on_all_rows:
            inputs = {name: _made_up(values, turn) for turn, (name, values) in enumerate(inputs.items())}
        outputs = _outputs(variable, inputs, recipe.scope) if inputs else None
        # Random numbers, as in a jitter, bear witness to nothing.
        if outputs is not None and are_same(outputs, _outputs(variable, inputs, recipe.scope)):
            witnesses[text] = Witness(inputs, outputs)
    return witnesses


def check_witnesses(recipe: Recipe, witnesses: Mapping[str, Witness]) -> None:
    """The caller can put their own function right. After any other change, the variable refuses new rows."""
    for text, witness in witnesses.items():
        variable = recipe.variables[text]
        if are_same(witness.outputs, _outputs(variable, witness.inputs, recipe.scope)):
            continue
        if names := callers_code(variable, recipe.scope):
            raise CrossedError(
                f"{variable.name} no longer gives the values that it gave when the fit was saved. "
                f"One of the names that it uses must have changed its meaning since: {names}."
            )
        recipe.variables[text] = replace(variable, has_changed=True)
    for variable in recipe.variables.values():
        if variable.has_changed:
            warn(
                f"A function in {variable.name} has changed since this fit was saved. The fit is as it was, but it "
                "cannot code new rows. Fit the model again for those.",
                CrossedWarning,
            )


def callers_code(variable: Variable, scope: Scope) -> list[str]:
    """The names in it that stand for neither constants nor the numerical libraries."""

    def is_own(value: Any) -> bool:
        module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
        return not (is_constant(value) or module.partition(".")[0] in _LIBRARIES)

    return [name for name in variable.expression.callers_names if is_own(scope.names.get(name))]


def _outputs(variable: Variable, inputs: dict[str, Any], scope: Scope) -> Any:
    """None if it cannot be evaluated."""
    rows = len(next(iter(inputs.values())))
    try:
        with collected_notes():
            outputs = variable.among(Table.of(range(rows), inputs), scope)
    except CrossedError:
        return None
    return outputs if is_numeric(outputs) else replace(as_labels(outputs), contrast=None)


def _made_up(values: Any, turn: int) -> Any:
    """A few values like a column's that are no row's own. Each column has another `turn`, so that they do not align."""
    places = np.roll(_PLACES, 2 * turn)
    if values.ndim > 1:
        return np.column_stack([_made_up(column, turn + place) for place, column in enumerate(values.T)])
    column = pd.Series(values).dropna()
    is_fractional = column.dtype.kind == "f" and (column % 1 != 0).any()
    are_labels = not is_fractional and all(map(pd.api.types.is_hashable, column if column.dtype == object else ()))
    counts = column.value_counts(sort=False) if are_labels else pd.Series([])
    shared = counts.index[counts >= FEWEST_SHARING]
    if len(shared) and (counts > 0).sum() <= MOST_LABELS:
        chosen = shared[(places * len(shared)).astype(int)]
        return chosen.to_numpy() if isinstance(values, np.ndarray) else chosen.array
    if column.dtype.kind in "fiu":
        numbers = column.to_numpy(float)
        low, high = (float(f"{end:.3g}") for end in np.quantile(numbers[np.isfinite(numbers)], [0.05, 0.95]))
        if is_fractional:
            return low + np.sqrt(places) * (high - low)
        return np.rint(low + places * (high - low)).astype(float if column.dtype.kind == "f" else np.int64)
    if column.dtype.kind in "Mm":
        spans = pd.to_timedelta(np.rint(places * 400), "D")
        return (spans if column.dtype.kind == "m" else spans + pd.Timestamp("2020-01-01", tz=column.dt.tz)).array
    return np.array([f"{place:.0%} made up" for place in places], dtype=object)
