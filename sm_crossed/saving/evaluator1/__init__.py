"""Evaluate a variable as release 0.1.0 did, faults included. Never correct them.

Its files hold a formula and its rows, or what its functions had learned, so they need that release's meanings. Only
such fits, and their copies in a later format, load this package.
"""

import ast
import builtins
import keyword
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd

from ...design.expressions.reading import RANGE, Expression, Scope, leading_column, read_expression, with_q_as_backticks
from ...design.expressions.variables import Variable
from ...design.expressions.vectors import CategoricalBox, Remembering, taken
from ...design.tables.table import Table
from ...design.tables.values import Labels, are_same, as_labels, examples, is_missing
from ...formula.tokens import BRACKETS, Token, tokenise, unquote
from ...support.errors import CrossedError, DataWarning, FormulaError, warn
from ...support.types import Indices, Mask, record
from .functions import FUNCTIONS, OPERATORS, column_of, plain, todays_memory

PROBED_ROWS = 6
# Their results for one row depend on no other row, or they remember what they learned.
_ROW_WISE = set(FUNCTIONS) - {"np", "pd"}
_IN_PYTHON = {"^": "**", "%%": "%", "%/%": "//", "&": "and", "&&": "and", "|": "or", "||": "or", "!": "not"}
_IN_PYTHON |= {"%in%": "in"}
_LOOSER = {"*", "/", "+", "-", ",", "=", "<", ">", "<=", ">=", "==", "!=", "&", "&&", "|", "||", "!", "if", "else"}
_SEES_MISSING = {"is.na", "ifelse", "isna", "isnull", "notna", "notnull", "isnan", "fillna", "nan_to_num"}
_LOGICAL = {"&", "&&", "|", "||", "%in%"}
# Code that may run many times cannot have one number for each of its calls.
UNTOUCHED = (ast.Lambda, ast.comprehension, ast.ListComp, ast.GeneratorExp, ast.DictComp)


class EarlierVariable(Variable):
    """`earlier` has what `_read` gives, and under "learned" what each call learned, by the call's number.

    It `is_factor` if the model uses only its labels.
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
        return any(name in ("as.numeric", "as.integer") for name, _ in self.earlier["names"])


def earlier_variable(
    text: str, columns: Container[str], scope: Scope, learned: dict[int, Any] | None = None, row_wise: bool = True
) -> EarlierVariable:
    """Its `expression` and `state` are in today's form, for the tools that read them and evaluate nothing."""
    earlier = _read(text, columns, scope.names)
    callers = tuple(name for name, _ in earlier["names"] if name in scope.names)
    expression = Expression(text, earlier["source"], earlier["columns"], earlier["names"], callers)
    today = read_expression(text, earlier["columns"], scope.names)
    if today.columns == expression.columns:
        expression = today
    learned = learned or {}
    state = _todays_state(expression, learned)
    return EarlierVariable(expression, state, row_wise, meanings=1, earlier=earlier | {"learned": learned})


def learn(variable: EarlierVariable, table: Table, scope: Scope, allowed: Mask | None) -> tuple[EarlierVariable, Any]:
    """The variable with what it learns from these rows, and its values on them."""
    variable = replace(variable, earlier=variable.earlier | {"learned": {}})
    values = _evaluate(variable, table, scope, allowed, learning=True)
    variable = replace(variable, state=_todays_state(variable.expression, variable.earlier["learned"]))
    names = [name for name, _ in variable.earlier["names"]]
    if "." in variable.earlier["source"] or any(name not in _ROW_WISE or name in scope.names for name in names):
        probes = probed_rows(variable, table, values)
        variable = replace(variable, row_wise=all(_repeats(variable, table, scope, values, rows) for rows in probes))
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


def _repeats(variable: EarlierVariable, table: Table, scope: Scope, values: Any, rows: Indices) -> bool:
    try:
        return are_same(values[rows], variable.among(table.take(rows), scope))
    except CrossedError:
        return False


def _lookup(scope: Scope, name: str, called: bool) -> Any:
    """None if nothing has this name, which a comprehension may then bind."""
    if scope.is_callers(name, called):
        return scope.names[name]
    if name == "scale" and scope.patsy_meanings:
        return FUNCTIONS["standardize"]
    return FUNCTIONS.get(name, vars(builtins).get(name))


def _evaluate(variable: EarlierVariable, table: Table, scope: Scope, allowed: Mask | None, learning: bool) -> Any:
    """Only the rows that have all of the variable's columns take part."""
    earlier = variable.earlier
    columns = {name: column_of(table, name) for name in earlier["columns"]}
    if earlier["source"] == "_c0":
        return columns[earlier["columns"][0]]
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
    for number, (name, called) in enumerate(earlier["names"]):
        namespace[f"_n{number}"] = _lookup(scope, name, called)
    try:
        with np.errstate(all="ignore"):
            result = eval(_compiled(earlier["source"], variable.expression.text), namespace)
            return _spread_over(_as_column(result, count), present)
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


def _spread_over(values: Any, present: Mask) -> Any:
    return values if present.all() else taken(values, np.where(present, np.cumsum(present) - 1, -1))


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
        """A function that learns sees no missing numbers. One of patsy's keeps what it learned in its attributes."""
        present = np.ones(self.rows, dtype=bool)
        if np.ndim(first) == 1 and np.asarray(first).dtype.kind == "f":
            present = ~np.isnan(np.asarray(first))
            first = first if present.all() else first[present]
        memory = self.learned.setdefault(number, {}) if self.learning else self.learned[number]
        if isinstance(function, Remembering):
            result = function.function(memory, first, *arguments, **options)
        else:
            transform = function.__patsy_stateful_transform__()
            if self.learning:
                transform.memorize_chunk(first, *arguments, **options)
                transform.memorize_finish()
                memory.update(vars(transform))
            vars(transform).update(memory)
            result = transform.transform(first, *arguments, **options)
        if present.all():
            return result
        result = _spread_over(_as_column(result, int(present.sum())), present)
        return pd.Series(result) if result.ndim == 1 else result


def _read(text: str, columns: Container[str], outside: Mapping[str, Any]) -> dict[str, Any]:
    """In `source`, `_c0`, `_c1`, … are the `columns`, and `_n0`, `_n1`, … the `names`, as in `Expression`."""
    if text.isidentifier() and text in columns and not keyword.iskeyword(text):
        return {"source": "_c0", "columns": (text,), "names": (), "sees_missing": False, "is_logical": False}
    tokens = _with_r_precedence(_with_ranges(with_q_as_backticks(tokenise(text))))
    used: dict[str, int] = {}
    names: dict[tuple[str, bool], int] = {}

    def in_python(token: Token, after: str) -> str:
        word = unquote(token)
        if token.kind not in ("name", "quoted"):
            return word.removesuffix("L") if token.kind == "number" else _IN_PYTHON.get(word, word)
        if token.kind == "name" and after == "=":
            return word.replace(".", "_")
        column = word if token.kind == "quoted" else leading_column(word, after == "(", columns, outside)
        if column:
            return f"_c{used.setdefault(column, len(used))}{word[len(column) :]}"
        if word.startswith(".") or keyword.iskeyword(word):
            return word
        name = word if word in FUNCTIONS else word.partition(".")[0]
        is_called = after == "(" and name == word
        return f"_n{names.setdefault((name, is_called), len(names))}{word[len(name) :]}"

    words = [token.text for token in tokens]
    return {
        "source": " ".join(map(in_python, tokens, [*words[1:], ""])),
        "columns": tuple(used),
        "names": tuple(names),
        "sees_missing": any(word in _SEES_MISSING or word.rpartition(".")[2] in _SEES_MISSING for word in words),
        "is_logical": any(word in _LOGICAL for word in words),
    }


def _with_ranges(tokens: list[Token]) -> list[Token]:
    """R's `2:4`, outside of subscripts, as a list."""
    result: list[Token] = []
    brackets: list[str] = []
    for token in tokens:
        if token.text in BRACKETS:
            brackets.append(token.text)
        elif token.text in BRACKETS.values():
            del brackets[-1:]
        result.append(token)
        ends = re.fullmatch(r"(\d{1,4}):(\d{1,4})", "".join(one.text for one in result[-3:]))
        if ends and brackets[-1:] in ([], ["("]):
            first, last = map(int, ends.groups())
            step = 1 if first <= last else -1
            result[-3:] = [Token("symbol", str([*range(first, last + step, step)]), token.start)]
    return result


def _with_r_precedence(tokens: list[Token]) -> list[Token]:
    """Bracket each %%, %/% and %in% with its operands."""
    special = [place for place, token in enumerate(tokens) if token.text in ("%%", "%/%", "%in%")]
    spans = {(_operand_end(tokens, place, -1), _operand_end(tokens, place, 1)) for place in special}
    result = []
    for place, token in enumerate(tokens):
        result += [Token("symbol", "(", 0) for first, _ in spans if first == place]
        result.append(token)
        result += [Token("symbol", ")", 0) for _, last in spans if last == place]
    return result


def _operand_end(tokens: list[Token], place: int, step: int) -> int:
    depth = 0
    while 0 <= place + step < len(tokens):
        token = tokens[place + step]
        before = tokens[max(place + step - 1, 0)]
        depth += step * ((token.text in BRACKETS) - (token.text in BRACKETS.values()))
        follows_operator = token is before or (before.kind == "symbol" and before.text not in BRACKETS.values())
        is_sign = token.text in ("+", "-") and follows_operator
        if depth < 0 or (depth == 0 and token.text in _LOOSER and not is_sign):
            break
        place += step
    return place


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
        match self.generic_visit(node):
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
