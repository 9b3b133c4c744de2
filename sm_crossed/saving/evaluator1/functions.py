"""0.1.0's types for a column, its functions and its operators.

A function that learns has the protocol of today's. Saved files hold its `memory`, whose keys must therefore stay.
"""

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from patsy import builtins
from scipy import special

from ...design import Table, as_labels
from ...design import plain as todays_plain
from ...design.expressions import factors, transforms, vectors
from ...design.expressions.functions import CONSTANTS, ELEMENTWISE
from ...design.expressions.reading import RANGE
from ...design.expressions.vectors import CategoricalBox, Memory, Remembering
from ...support import Floats

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def plain(column: pd.Series) -> Any:
    """It differs from today's in keeping dates as objects, and in losing the digits of long ids."""
    if column.dtype == object:
        kind = pd.api.types.infer_dtype(column)
        if kind in ("floating", "mixed-integer-float", "decimal"):
            return column.where(column.notna(), np.nan).to_numpy(float)
        if kind not in ("integer", "boolean", "empty"):
            return column.to_numpy(copy=True)
    if column.dtype == np.uint64:
        return column.to_numpy(np.int64)
    return todays_plain(column)


def column_of(table: Table, name: str) -> Any:
    if name in table.frame.columns and table.frame[name].ndim == 1:
        return plain(table.frame[name])
    given = table.foreign.get(name)
    if isinstance(given, list | np.ndarray | pd.Series) and np.ndim(given) == 1 and table.chosen is None:
        return plain(pd.Series(given))
    return table[name]


def is_read_alike(values: Any) -> bool:
    """Whether today's conversion gives new rows the type and the digits that these values, or levels, have."""
    if values.dtype == object:
        return pd.api.types.infer_dtype(values) in ("string", "boolean")
    if values.dtype.kind in "fi":
        return not (np.abs(pd.Series(values).dropna().to_numpy(float)) >= 2**53).any()
    return True


def level_text(level: Any) -> str:
    if isinstance(level, bool | np.bool_):
        return str(level).upper()
    return str(level).removesuffix(".0") if isinstance(level, float) else str(level)


def like(values: Any, level: Any) -> Any:
    """A level that was typed into a formula, in the type that a column has. In R, 2 equals "2", and TRUE "TRUE"."""
    if np.ndim(values) != 1 or np.ndim(level) or pd.isna(level):
        return level
    kind = pd.api.types.infer_dtype(values.cat.categories if hasattr(values, "cat") else values)
    if kind == "string":
        return level_text(level)
    if isinstance(level, str) and kind == "boolean":
        return {"TRUE": True, "FALSE": False}.get(level.upper(), level)
    if isinstance(level, str) and kind in ("integer", "floating") and _NUMBER.fullmatch(level):
        return float(level)
    return level


def _scale(memory: Memory, x: Any, center: Any = True, scale: Any = True) -> Floats:
    """Unlike today's, it takes a factor of numbers, and one centre for all of a matrix's columns."""
    x = np.asarray(x, dtype=float)
    if not memory:
        centre = x.mean(axis=0) * center if isinstance(center, bool) else center
        root_mean_square = np.sqrt(((x - centre) ** 2).sum(axis=0) / (len(x) - 1))
        memory.update(centre=centre, spread=(root_mean_square if scale else 1.0) if isinstance(scale, bool) else scale)
    return (x - memory["centre"]) / memory["spread"]


def _standardize(memory: Memory, x: Any, center: Any = True, rescale: Any = True, ddof: int = 0) -> Floats:
    return transforms.standardize(memory, np.asarray(x, dtype=float), bool(center), bool(rescale), ddof)


def _poly(memory: Memory, x: Any, degree: int = 1, raw: bool = False) -> Floats:
    return transforms.poly(todays_memory(memory), np.asarray(x, dtype=float), int(degree), raw=bool(raw))


def todays_memory(memory: Memory) -> Memory:
    """0.1.0's `poly` kept the constants of its recurrence in `state`, under each degree."""
    match memory:
        case {"degree": degree, "raw": True}:
            return {"degree": degree}
        case {"centre": centre, "degree": degree, "state": {"alpha": means, "norms2": squares}}:
            lengths = np.sqrt([1, *(squares[power] for power in range(degree + 1))])
            shifts = [means[power] for power in range(degree)]
            return {"centre": centre, "degree": degree, "shifts": shifts, "norms": lengths[1:] / lengths[:-1]}
    return memory


def _factor(memory: Memory, x: Any, levels: Any = None, labels: Any = None, ordered: bool = False) -> pd.Series:
    if levels is None and labels is None:
        return pd.Series(x).astype("category")
    if not memory:
        memory["levels"] = list(pd.Categorical(x, levels).categories)
    result = _in_levels(x, memory["levels"])
    return result if labels is None else result.cat.rename_categories(list(labels))


def _relevel(memory: Memory, x: Any, ref: Any) -> pd.Series:
    if not memory:
        levels = list(pd.Categorical(x).categories)
        first = levels.pop(ref - 1 if isinstance(ref, int) else levels.index(like(pd.Series(levels), ref)))
        memory["levels"] = [first, *levels]
    return _in_levels(x, memory["levels"])


def _as_numeric(memory: Memory, x: Any) -> Any:
    if not memory:
        is_factor = isinstance(getattr(x, "dtype", None), pd.CategoricalDtype)
        memory["levels"] = list(x.cat.categories) if is_factor else None
    if memory["levels"] is None:
        return pd.to_numeric(pd.Series(x)).astype(float)
    return _in_levels(x, memory["levels"]).cat.codes.replace(-1, np.nan) + 1.0


def _in_levels(x: Any, levels: list[Any]) -> pd.Series:
    x = pd.Series(x).astype(object)
    if unlisted := x[~x.isin(levels) & x.notna()].tolist():
        raise ValueError(f"the value {unlisted[0]!r} is not among the levels")
    return pd.Series(pd.Categorical(x, levels))


def _coded(memory: Memory, x: Any, codes: dict[Any, float]) -> Floats:
    examples = _unboxed(x).drop_duplicates()
    labels = as_labels(_unboxed(x))
    typed = {like(examples, level): code for level, code in codes.items()}
    return np.array([*(typed.get(level, 0) for level in labels.levels.tolist()), np.nan])[labels.codes]


def _dummy(memory: Memory, x: Any, level: Any = None) -> Floats:
    if not memory:
        memory["levels"] = as_labels(_unboxed(x)).levels.tolist()[1:]
    columns = [_coded({}, x, {one: 1}) for one in (memory["levels"] if level is None else _concatenate(level))]
    return np.column_stack(columns) if columns[1:] else columns[0]


def _unboxed(x: Any) -> pd.Series:
    return pd.Series(x.data if isinstance(x, CategoricalBox) else x)


def _interaction(*parts: Any) -> pd.Series:
    """Today's without the empty cells, and with 0.1.0's spelling of the levels."""
    labels = [as_labels(_unboxed(part)) for part in parts]
    spelled = [pd.Categorical.from_codes(part.codes, [*map(level_text, part.levels.tolist())]) for part in labels]
    return factors.interaction(*spelled, drop=True)


def _concatenate(*items: Any) -> list[Any]:
    return [value for item in items for value in (item if isinstance(item, list) else [item])]


def _if_else(test: Any, yes: Any, no: Any) -> pd.Series:
    test = pd.Series(test).astype("Float64")
    return pd.Series(np.where(test.fillna(0).to_numpy(bool), yes, no)).where(test.notna().to_numpy())


class _TreatmentByPosition(builtins.Treatment):
    """patsy would take a number for a level of that name, if there is one."""

    def code_without_intercept(self, levels: Any) -> Any:
        return builtins.Treatment(levels[self.reference - 1]).code_without_intercept(levels)


FUNCTIONS: dict[str, Any] = {
    **{name: getattr(builtins, name) for name in builtins.__all__ if name != "Q"},
    **{name: getattr(np, ufunc) for name, ufunc in ELEMENTWISE.items()},
    **dict.fromkeys(["factor", "as.factor", "ordered"], Remembering(_factor)),
    **CONSTANTS,
    "np": np,
    "pd": pd,
    "round": np.round,
    "center": Remembering(lambda memory, x: _scale(memory, x, scale=False)),
    "standardize": Remembering(_standardize),
    "scale": Remembering(_scale),
    "poly": Remembering(_poly),
    "relevel": Remembering(_relevel),
    "as.numeric": Remembering(_as_numeric),
    "as.integer": Remembering(lambda memory, x: np.trunc(_as_numeric(memory, x))),
    "coded": Remembering(_coded),
    "dummy": Remembering(_dummy),
    "interaction": _interaction,
    "as.character": lambda x: pd.Series(x).astype(object).map(level_text, na_action="ignore"),
    "column": lambda matrix, index: np.asarray(matrix)[:, index],
    "offset": builtins.I,
    "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    "qlogis": special.logit,
    "plogis": special.expit,
    "pmin": lambda x, y, third=None: np.minimum(x, y, out=third),
    "pmax": lambda x, y, third=None: np.maximum(x, y, out=third),
    "ifelse": _if_else,
    "is.na": pd.isna,
    "c": _concatenate,
    "mean": lambda x, *, na_rm=True: np.nanmean(np.asarray(x, dtype=float)),
    "median": lambda x, *, na_rm=True: np.nanmedian(np.asarray(x, dtype=float)),
    "sd": lambda x, *, na_rm=True: np.nanstd(np.asarray(x, dtype=float), ddof=1),
    "min": lambda *parts, na_rm=True: np.nanmin(np.hstack(parts)),
    "max": lambda *parts, na_rm=True: np.nanmax(np.hstack(parts)),
    "contr.sum": lambda n=None: builtins.Sum(),
    "contr.treatment": lambda n=None, base=1: _TreatmentByPosition(base),
    "contr.helmert": lambda n=None: builtins.Helmert(),
    "contr.poly": lambda n=None: builtins.Poly(),
}


def _arithmetic(function: Callable[..., Any], widened: str, *operands: Any) -> Any:
    """NumPy adds Booleans as `or` and lets integers overflow, so arrays of the `widened` kinds become floats."""
    return function(*(x * 1.0 if hasattr(x, "dtype") and x.dtype.kind in widened else x for x in operands))


def _comparison(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    missing = np.asarray(pd.isna(left) | pd.isna(right))
    result = function(like(right, left), like(left, right))
    if np.ndim(result) != 1:
        return result
    return pd.Series(result, dtype="boolean").mask(missing) if missing.any() else result.astype(bool)


def _is_in(values: Any, options: Any) -> pd.Series:
    values = pd.Series(values)
    options = np.atleast_1d(np.asarray(options, dtype=object))
    examples = values.drop_duplicates()
    found = values.isin([like(examples, option) for option in options])
    return (found | (values.isna() & pd.isna(options).any())).astype(bool)


def _logical(settled_by: bool, *operands: Any) -> Any:
    result = vectors.logical(settled_by, *operands)
    return pd.Series(result) if result.ndim == 1 else result[()]


OPERATORS = {
    RANGE: lambda first, last: vectors.sequence(first, last).tolist(),
    "_Add": partial(_arithmetic, operator.add, "b"),
    "_Sub": partial(_arithmetic, operator.sub, "b"),
    "_USub": partial(_arithmetic, operator.neg, "b"),
    "_Mult": partial(_arithmetic, operator.mul, "bi"),
    "_Pow": lambda base, exponent: np.power(base * 1.0, exponent),
    "_And": partial(_logical, False),
    "_Or": partial(_logical, True),
    "_Not": lambda operand: _comparison(operator.eq, operand, 0),
    "_Eq": partial(_comparison, operator.eq),
    "_NotEq": partial(_comparison, operator.ne),
    "_Lt": partial(_comparison, operator.lt),
    "_LtE": partial(_comparison, operator.le),
    "_Gt": partial(_comparison, operator.gt),
    "_GtE": partial(_comparison, operator.ge),
    "_In": _is_in,
}
