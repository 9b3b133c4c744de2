"""Evaluate a variable as release 0.1.0 did, faults included. Never correct them.

Its files hold a formula and its rows, or what its functions had learned, so they need that release's meanings. Only
such fits, and their copies in a later format, load this module. They hold each `memory`, whose keys must stay.
"""

import ast
import builtins
import operator
import re
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import lru_cache, partial, reduce
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd
import patsy.builtins
from scipy import special

from ..design.expressions import factors, transforms, vectors
from ..design.expressions.functions import CONSTANTS, ELEMENTWISE
from ..design.expressions.reading import RANGE, Expression, Scope, read_expression
from ..design.expressions.variables import Variable
from ..design.expressions.vectors import CategoricalBox, Memory, Remembering, remembering, spread_over
from ..design.tables.table import Table
from ..design.tables.table import plain as todays_plain
from ..design.tables.values import Labels, as_labels, examples, is_missing
from ..formula.tokens import tokenise
from ..support.errors import CrossedError, DataWarning, FormulaError, warn
from ..support.types import Floats, Indices, Mask, record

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
    """As in R, a factor gives the positions of its levels."""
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
    """A number for each level of a factor, and 0 for those not listed."""
    examples = _unboxed(x).drop_duplicates()
    labels = as_labels(_unboxed(x))
    typed = {like(examples, level): code for level, code in codes.items()}
    return np.array([*(typed.get(level, 0) for level in labels.levels.tolist()), np.nan])[labels.codes]


def _dummy(memory: Memory, x: Any, level: Any = None) -> Floats:
    """lme4's `dummy`: a column for each of some levels, by default all but the first."""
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


class _TreatmentByPosition(patsy.Treatment):
    """patsy would take a number for a level of that name, if there is one."""

    def code_without_intercept(self, levels: Any) -> Any:
        return patsy.Treatment(levels[self.reference - 1]).code_without_intercept(levels)


FUNCTIONS: dict[str, Any] = {
    **{name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__ if name != "Q"},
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
    "offset": patsy.builtins.I,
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
    "contr.sum": lambda n=None: patsy.Sum(),
    "contr.treatment": lambda n=None, base=1: _TreatmentByPosition(base),
    "contr.helmert": lambda n=None: patsy.Helmert(),
    "contr.poly": lambda n=None: patsy.Poly(),
}


def _arithmetic(function: Callable[..., Any], widened: str, *operands: Any) -> Any:
    """NumPy adds Booleans as `or` and lets integers overflow, so arrays of the `widened` kinds become floats."""
    return function(*(x * 1.0 if hasattr(x, "dtype") and x.dtype.kind in widened else x for x in operands))


def _comparison(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """NumPy finds a missing value unequal to everything, and R finds the answer missing."""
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


PROBED_ROWS = 6
# Their results for one row depend on no other row, or they remember what they learned.
_ROW_WISE = set(FUNCTIONS) - {"np", "pd"}
_SEES_MISSING = {"is.na", "ifelse", "isna", "isnull", "notna", "notnull", "isnan", "fillna", "nan_to_num"}
_LOGICAL = {"&", "&&", "|", "||", "%in%"}
# Code that may run many times cannot have one number for each of its calls.
UNTOUCHED = (ast.Lambda, ast.comprehension, ast.ListComp, ast.GeneratorExp, ast.DictComp)


class EarlierVariable(Variable):
    """Under "learned", `earlier` has what each call learned, by the call's number.

    It also says whether the variable "sees_missing" values, "is_logical", or "is_factor": used only for its labels.
    """

    earlier: dict[str, Any]

    def among(self, table: Table, scope: Scope) -> Any:
        return _evaluate(self, table, scope, None, learning=False)

    def _repeated(self, table: Table, scope: Scope) -> Any:
        if not self.row_wise:
            raise self._not_row_wise()
        if self.converts_numbers and any(table[name].dtype.kind in "Mm" for name in self.expression.columns):
            warn(
                f"In this fit from release 0.1.0, {self.name} counts in the unit that a column of times is stored in. "
                "The new rows must have the unit that the fitted ones had. It is safer to fit the model again.",
                DataWarning,
            )
        values = self.among(table, scope)
        if not self.earlier.get("is_factor"):
            return values
        labels = as_labels(values)
        return replace(labels, levels=labels.levels.astype(object))  # As floats, long ids would be refused.

    @property
    def converts_numbers(self) -> bool:
        return any(name in ("as.numeric", "as.integer") for name, _ in self.expression.names)


def earlier_variable(
    text: str, columns: Container[str], scope: Scope, learned: dict[int, Any] | None = None, row_wise: bool = True
) -> EarlierVariable:
    """Its `state` is in today's form, for the tools that read it and evaluate nothing."""
    expression = read_expression(text, columns, scope.names)
    words = [] if expression.is_column else [token.text for token in tokenise(text)]
    earlier = {
        "learned": learned or {},
        "sees_missing": any(word in _SEES_MISSING or word.rpartition(".")[2] in _SEES_MISSING for word in words),
        "is_logical": any(word in _LOGICAL for word in words),
    }
    return EarlierVariable(expression, _todays_state(expression, learned or {}), row_wise, meanings=1, earlier=earlier)


def learn(variable: EarlierVariable, table: Table, scope: Scope, allowed: Mask | None) -> tuple[EarlierVariable, Any]:
    """The variable with what it learns from these rows, and its values on them."""
    variable = replace(variable, earlier=variable.earlier | {"learned": {}})
    values = _evaluate(variable, table, scope, allowed, learning=True)
    variable = replace(variable, state=_todays_state(variable.expression, variable.earlier["learned"]))
    names = [name for name, _ in variable.expression.names]
    if "." in variable.expression.source or any(name not in _ROW_WISE or name in scope.names for name in names):
        probes = probed_rows(variable, table, values)
        variable = replace(variable, row_wise=all(variable.repeats(values, table, scope, rows) for rows in probes))
    return variable, values


def probed_rows(variable: Variable, table: Table, values: Any) -> list[Indices]:
    """A few rows from all over the table, and for each numeric column those with its lowest values."""
    present = np.flatnonzero(~is_missing(values))
    probes = [present[::-1][:: max(len(table) // 5, 2)]]
    for column in (table[name] for name in variable.expression.columns):
        if column.dtype.kind in "fi" and len(present) > PROBED_ROWS:
            numbers = pd.Series(column[present]).to_numpy(float, na_value=np.nan)
            probes.append(present[np.argpartition(numbers, PROBED_ROWS)[:PROBED_ROWS]])
    return probes


def _lookup(scope: Scope, name: str, called: bool) -> Any:
    """None if nothing has this name, which a comprehension may then bind."""
    if "." in name and name not in FUNCTIONS:
        head, *attributes = name.split(".")
        return reduce(getattr, attributes, _lookup(scope, head, called=False))
    if scope.is_callers(name, called):
        return scope.names[name]
    if name == "scale" and scope.patsy_meanings:
        return FUNCTIONS["standardize"]
    return FUNCTIONS.get(name, vars(builtins).get(name))


def _evaluate(variable: EarlierVariable, table: Table, scope: Scope, allowed: Mask | None, learning: bool) -> Any:
    """Only the rows that have all of the variable's columns take part."""
    earlier = variable.earlier
    # A copy in format 2 has the source and the names as 0.1.0 read them.
    expression = replace(
        variable.expression, **{part: earlier[part] for part in ("source", "names") if part in earlier}
    )
    columns = {name: column_of(table, name) for name in expression.columns}
    if expression.is_column:
        return columns[expression.columns[0]]
    present = np.ones(len(table), dtype=bool) if allowed is None else allowed.copy()
    if not (earlier["sees_missing"] or (earlier["is_logical"] and not scope.patsy_meanings)):
        for values in columns.values():
            present &= ~is_missing(values)
    count = int(present.sum())
    if not count:
        return np.full(len(table), np.nan)
    namespace = {**OPERATORS, "_call": _Caller(earlier["learned"], count, learning)}
    for number, (name, values) in enumerate(columns.items()):
        series = pd.Series(values[present], name=name, copy=False)
        namespace[f"_c{number}"] = series if isinstance(series.dtype, np.dtype) else pd.Series(plain(series), name=name)
    for number, (name, called) in enumerate(expression.names):
        namespace[f"_n{number}"] = _lookup(scope, name, called)
    try:
        with np.errstate(all="ignore"):
            result = eval(_compiled(expression.source, expression.text), namespace)
            return spread_over(_as_column(result, count), present)
    except CrossedError:
        raise
    except Exception as error:
        raise FormulaError(f"{variable.name} cannot be evaluated: {error}") from error


def _as_column(result: Any, rows: int) -> Any:
    if isinstance(result, CategoricalBox):
        labels = as_labels(_as_column(result.data, rows))
        if result.levels is not None:
            codes, unlisted = labels.recoded(pd.Index(result.levels))
            if unlisted:
                raise ValueError(f"its levels leave out {examples(unlisted)}")
            labels = Labels(codes, pd.Index(result.levels), categorical=True)
        contrast = result.contrast() if callable(result.contrast) else result.contrast
        return replace(labels, declared=True, contrast=contrast)
    if np.shape(result)[:1] != (rows,) or np.ndim(result) > 2:
        raise ValueError("it does not give one value for each row")
    return np.asarray(result, dtype=float) if np.ndim(result) == 2 else plain(pd.Series(result, copy=False))


@record
class _Caller:
    """Makes an expression's calls, so that what they learn from the fitted rows holds for new ones."""

    learned: dict[int, Any]
    rows: int
    learning: bool

    def __call__(self, number: int, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if isinstance(function, Remembering) or hasattr(function, "__patsy_stateful_transform__"):
            return self._transform(number, function, *arguments, **options)
        if number in self.learned:
            return self.learned[number]
        result = function(*arguments, **options)
        is_short = isinstance(result, np.ndarray) and len(result) != self.rows
        if self.learning and (is_short or isinstance(result, int | float | np.number)):
            self.learned[number] = result
        return result

    def _transform(self, number: int, function: Any, first: Any, /, *arguments: Any, **options: Any) -> Any:
        """A function that learns sees no missing numbers."""
        present = np.ones(self.rows, dtype=bool)
        if np.ndim(first) == 1 and np.asarray(first).dtype.kind == "f":
            present = ~np.isnan(np.asarray(first))
            first = first if present.all() else first[present]
        memory = self.learned.setdefault(number, {}) if self.learning else self.learned[number]
        result = remembering(function).function(memory, first, *arguments, **options)
        if present.all():
            return result
        result = spread_over(_as_column(result, int(present.sum())), present)
        return pd.Series(result) if result.ndim == 1 else result


@lru_cache(maxsize=512)
def _compiled(source: str, text: str) -> CodeType:
    """The code, with every call passed through `_call` and the operators through `OPERATORS`."""
    return compile(ast.fix_missing_locations(_Rewriter().visit(ast.parse(source, mode="eval"))), text, "eval")


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.calls = 0

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, UNTOUCHED):
            return node
        match node:
            case ast.Call(func=ast.Name(name), args=[ast.BinOp(base, ast.Pow(), first), last]) if name == RANGE:
                node = ast.BinOp(base, ast.Pow(), ast.Call(node.func, [first, last], []))  # `2^0:3` was `2^(0:3)`.
        match self.generic_visit(node):
            case ast.Call(func=ast.Name(name)) if name == RANGE:
                return node
            case ast.Call(func=function, args=arguments, keywords=keywords):
                self.calls += 1
                numbered = [ast.Constant(self.calls), function, *arguments]
                return ast.Call(ast.Name("_call", ast.Load()), numbered, keywords)
            case ast.BinOp(left=left, op=op, right=right) if f"_{type(op).__name__}" in OPERATORS:
                operands = [left, right]
            case ast.BoolOp(op=op, values=operands):
                pass
            case ast.UnaryOp(op=ast.Not() | ast.USub() as op, operand=operand):
                operands = [operand]
            case ast.Compare(left=left, ops=[op], comparators=[right]) if f"_{type(op).__name__}" in OPERATORS:
                operands = [left, right]
            case _:
                return node
        return ast.Call(ast.Name(f"_{type(op).__name__}", ast.Load()), operands, [])


def _todays_state(expression: Expression, learned: dict[int, Any]) -> dict[int, Any]:
    """What the calls learned, in today's form, so that `model.formula` can write out its centres and scales."""
    state: dict[int, Any] = {}
    for number, call in enumerate(_calls(expression.tree.root) if learned else (), start=1):
        place = expression.tree.numbers.get(call)
        found = learned.get(number)
        if place is None:  # It reads no column.
            continue
        if isinstance(found, int | float | np.number):
            state[place] = {"summary": found}
        elif isinstance(found, dict) and ("spread" in found or "degree" in found):
            state[place] = {"memory": todays_memory(found)}
    return state


def _calls(node: ast.AST) -> Iterator[ast.Call]:
    """In the order in which 0.1.0 numbered them. To it, `2:4` was no call."""
    if isinstance(node, UNTOUCHED):
        return
    for child in ast.iter_child_nodes(node):
        yield from _calls(child)
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) != RANGE:
        yield node
