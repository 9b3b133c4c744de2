"""0.1.0's functions. Saved files hold the attributes of the classes that learn, by their names."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import patsy
from patsy import builtins
from scipy import special

from ...design.tables.table import Table
from ...design.tables.table import plain as todays_plain
from ...design.tables.values import as_labels, combine
from ...support.types import Floats


class _Learning:
    """patsy's protocol for a function that learns from the fitted rows, and repeats that on new ones."""

    def memorize_finish(self) -> None:
        pass


class _Scale(_Learning):
    """R's `scale`."""

    def memorize_chunk(self, x: Any, center: Any = True, scale: Any = True) -> None:
        x = np.asarray(x, dtype=float)
        self.centre = x.mean(axis=0) * center if isinstance(center, bool) else center
        root_mean_square = np.sqrt(((x - self.centre) ** 2).sum(axis=0) / (len(x) - 1))
        self.spread = (root_mean_square if scale else 1.0) if isinstance(scale, bool) else scale

    def transform(self, x: Any, *_: Any, **__: Any) -> Floats:
        return (np.asarray(x, dtype=float) - self.centre) / self.spread


class _Standardize(_Scale):
    """patsy's `standardize`, whose own version loops over the rows."""

    def memorize_chunk(self, x: Any, center: Any = True, rescale: Any = True, ddof: int = 0) -> None:
        x = np.asarray(x, dtype=float)
        self.centre = x.mean(axis=0) * center
        self.spread = x.std(axis=0, ddof=ddof) if rescale else 1.0


class _Poly(_Learning):
    """By the three-term recurrence, whose constants are in `state` under each degree."""

    def memorize_chunk(self, x: Any, degree: int = 1, raw: bool = False) -> None:
        self.centre = 0.0 if raw else float(np.mean(x))
        self.degree = int(degree)
        self.raw = raw
        self.state: dict[str, dict[int, float]] = {"alpha": {}, "norms2": {}}
        self.transform(x, degree, raw)

    def transform(self, x: Any, degree: int = 1, raw: bool = False) -> Floats:
        x = np.asarray(x, dtype=float) - self.centre
        powers = range(1, int(degree) + 1)
        if raw:
            return np.column_stack([x**power for power in powers])
        means = self.state["alpha"]
        squares = self.state["norms2"]
        squares.setdefault(0, float(len(x)))
        columns = [np.ones(len(x))]
        for power in powers:
            last = columns[-1]
            column = (x - means.setdefault(power - 1, x @ last**2 / squares[power - 1])) * last
            if power > 1:
                column -= squares[power - 1] / squares[power - 2] * columns[-2]
            squares.setdefault(power, column @ column)
            columns.append(column)
        return np.column_stack([columns[power] / np.sqrt(squares[power]) for power in powers])


class _Center(_Scale):
    def memorize_chunk(self, x: Any) -> None:  # type: ignore[override]
        super().memorize_chunk(x, scale=False)


class _Factor(_Learning):
    def memorize_chunk(self, x: Any, levels: Any = None, labels: Any = None, ordered: bool = False) -> None:
        self.levels = None if levels is None and labels is None else list(pd.Categorical(x, levels).categories)

    def transform(self, x: Any, levels: Any = None, labels: Any = None, ordered: bool = False) -> pd.Series:
        if self.levels is None:
            return pd.Series(x).astype("category")
        result = _in_levels(x, self.levels)
        return result if labels is None else result.cat.rename_categories(list(labels))


class _Relevel(_Learning):
    def memorize_chunk(self, x: Any, ref: Any) -> None:
        levels = list(pd.Categorical(x).categories)
        typed = like(pd.Series(levels), ref)
        named = [level for level in levels if isinstance(ref, str) and level == typed]
        first = levels[ref - 1] if isinstance(ref, int) else named[0]
        self.levels = [first, *(level for level in levels if level != first)]

    def transform(self, x: Any, ref: Any) -> pd.Series:
        return _in_levels(x, self.levels)


class _AsNumeric(_Learning):
    """As in R, a factor gives the positions of its levels."""

    def memorize_chunk(self, x: Any) -> None:
        self.levels = list(x.cat.categories) if isinstance(getattr(x, "dtype", None), pd.CategoricalDtype) else None

    def transform(self, x: Any) -> Any:
        if self.levels is None:
            return pd.to_numeric(pd.Series(x)).astype(float)
        return _in_levels(x, self.levels).cat.codes.replace(-1, np.nan) + 1.0


class _AsInteger(_AsNumeric):
    def transform(self, x: Any) -> Any:
        return np.trunc(super().transform(x))


def _in_levels(x: Any, levels: list[Any]) -> pd.Series:
    x = pd.Series(x).astype(object)
    unlisted = x[~x.isin(levels) & x.notna()]
    if len(unlisted):
        raise ValueError(f"the value {unlisted.tolist()[0]!r} is not among the levels")
    return pd.Series(pd.Categorical(x, levels))


class _Coded(_Learning):
    """A number for each level of a factor, and 0 for those not listed."""

    def memorize_chunk(self, x: Any, codes: dict[Any, float]) -> None:
        pass

    def transform(self, x: Any, codes: dict[Any, float]) -> Any:
        x = _unboxed(x)
        labels = as_labels(x)
        examples = x.drop_duplicates()
        typed = {like(examples, level): code for level, code in codes.items()}
        return np.array([*(typed.get(level, 0) for level in labels.levels.tolist()), np.nan])[labels.codes]


class _Dummy(_Learning):
    """lme4's `dummy`: a column for each of some levels, by default all but the first."""

    def memorize_chunk(self, x: Any, level: Any = None) -> None:
        self.levels = as_labels(_unboxed(x)).levels.tolist()[1:] if level is None else _concatenate(level)

    def transform(self, x: Any, level: Any = None) -> Floats:
        levels = self.levels if level is None else _concatenate(level)
        columns = [_Coded().transform(x, {one: 1}) for one in levels]
        return np.column_stack(columns) if columns[1:] else columns[0]


def _unboxed(x: Any) -> pd.Series:
    return pd.Series(x.data if isinstance(x, CategoricalBox) else x)


def _interaction(*parts: Any) -> pd.Series:
    """As in R, the first part varies fastest among the levels."""
    labels = [as_labels(_unboxed(part)) for part in parts]
    present = np.all([part.codes >= 0 for part in labels], axis=0)
    codes = np.full(len(present), -1)
    codes[present], cells = combine([part[present] for part in labels[::-1]])
    texts = ([level_text(level).replace(".", r"\.") for level in part.levels.tolist()] for part in labels)
    names = zip(
        *(np.array(text, dtype=object)[cell] for text, cell in zip(texts, cells.T[::-1], strict=True)), strict=True
    )
    return pd.Series(pd.Categorical.from_codes(codes, [*map(".".join, names)]))


def _concatenate(*items: Any) -> list[Any]:
    return [value for item in items for value in (item if isinstance(item, list) else [item])]


def _summary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *, na_rm=True: function(np.asarray(x, dtype=float))


def _if_else(test: Any, yes: Any, no: Any) -> pd.Series:
    test = pd.Series(test).astype("Float64")
    return pd.Series(np.where(test.fillna(0).to_numpy(bool), yes, no)).where(test.notna().to_numpy())


class _TreatmentByPosition(builtins.Treatment):
    """patsy would take a number for a level of that name, if there is one."""

    def code_without_intercept(self, levels: Any) -> Any:
        return builtins.Treatment(levels[self.reference - 1]).code_without_intercept(levels)


CategoricalBox = type(builtins.C(None))

_NUMPY = ["sqrt", "exp", "expm1", "log10", "log2", "log1p", "sin", "cos", "tan", "tanh", "pi"]
_NUMPY += ["abs", "floor", "sign", "trunc", "round"]

PATSY_SCALE = patsy.stateful_transform(_Standardize)
FUNCTIONS: dict[str, Any] = {
    **{name: getattr(builtins, name) for name in builtins.__all__ if name != "Q"},
    **{name: getattr(np, name) for name in _NUMPY},
    "np": np,
    "pd": pd,
    "center": patsy.stateful_transform(_Center),
    "standardize": PATSY_SCALE,
    "scale": patsy.stateful_transform(_Scale),
    "poly": patsy.stateful_transform(_Poly),
    "factor": patsy.stateful_transform(_Factor),
    "as.factor": patsy.stateful_transform(_Factor),
    "ordered": patsy.stateful_transform(_Factor),
    "relevel": patsy.stateful_transform(_Relevel),
    "interaction": _interaction,
    "as.numeric": patsy.stateful_transform(_AsNumeric),
    "as.integer": patsy.stateful_transform(_AsInteger),
    "as.character": lambda x: pd.Series(x).astype(object).map(level_text, na_action="ignore"),
    "column": lambda matrix, index: np.asarray(matrix)[:, index],
    "coded": patsy.stateful_transform(_Coded),
    "dummy": patsy.stateful_transform(_Dummy),
    "offset": builtins.I,
    "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    "ceiling": np.ceil,
    "asin": np.arcsin,
    "atan": np.arctan,
    "atanh": np.arctanh,
    "qlogis": special.logit,
    "plogis": special.expit,
    "pmin": lambda x, y, third=None: np.minimum(x, y, out=third),
    "pmax": lambda x, y, third=None: np.maximum(x, y, out=third),
    "ifelse": _if_else,
    "is.na": pd.isna,
    "c": _concatenate,
    "mean": _summary(np.nanmean),
    "median": _summary(np.nanmedian),
    "sd": _summary(lambda x: np.nanstd(x, ddof=1)),
    "min": lambda *parts, na_rm=True: np.nanmin(np.hstack(parts)),
    "max": lambda *parts, na_rm=True: np.nanmax(np.hstack(parts)),
    "contr.sum": lambda n=None: builtins.Sum(),
    "contr.treatment": lambda n=None, base=1: _TreatmentByPosition(base),
    "contr.helmert": lambda n=None: builtins.Helmert(),
    "contr.poly": lambda n=None: builtins.Poly(),
    "TRUE": True,
    "FALSE": False,
    "T": True,
    "F": False,
    "NA": np.nan,
}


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
    """As R spells it, so that 2 and 2.0 read alike."""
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
