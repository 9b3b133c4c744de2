"""Turn a variable's text into Python: tell columns from the caller's names and ours, and bind R's operators."""

import ast
import builtins
import copy
import difflib
import keyword
import re
from collections.abc import Container, Mapping
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from ...formula import quote
from ...formula.tokens import Token, closing_brackets, tokenise, unquote
from ...support import FormulaError, record
from ..tables.table import Table, is_vector
from ..tables.values import examples
from .functions import FUNCTIONS, SUBSTITUTES, WITH_PATSY_MEANINGS

# Python has no spelling for R's `2:4` and `m[, 1]`, so they become `_range(2, 4)` and `m[_all, 1]`.
RANGE = "_range"
ALL_ROWS = "_all"

# As keywords, R's logical operators bind more loosely than comparisons, as they do in R.
_IN_PYTHON = {"^": "**", "&": "and", "&&": "and", "|": "or", "||": "or"}
_SPECIAL = {"%%": "%", "%/%": "//", "%in%": "in"}
# What ends an operand, for operators that bind ever more tightly.
_ENDS_NOT = {",", "=", ":", "and", "or", "if", "else", "for"}
_ENDS_COMPARISON = _ENDS_NOT | {"!", "not", "in", "is", "<", ">", "<=", ">=", "==", "!="}
_ENDS_SPECIAL = _ENDS_COMPARISON | {"+", "-", "*", "/", "%", "//", "@", *_SPECIAL}


@record
class Expression:
    """`source` is Python, in which `_c0`, `_c1`, … are the `columns`, and `_n0`, `_n1`, … the other `names`.

    A name is paired with whether it is called. `callers_names` are those that the caller has defined.
    """

    text: str
    source: str
    columns: tuple[str, ...]
    names: tuple[tuple[str, bool], ...]
    callers_names: tuple[str, ...] = ()

    @property
    def is_column(self) -> bool:
        return self.source == "_c0"

    @property
    def tree(self) -> "Tree":
        return _parsed(self.source, self.text)

    def column_at(self, node: ast.AST) -> str | None:
        name = getattr(node, "id", "")
        return self.columns[int(name[2:])] if name.startswith("_c") else None

    def name_at(self, node: ast.AST) -> tuple[str, bool]:
        """One of the `names`. Any other node has no name, unless it is one such as `_range`."""
        name = getattr(node, "id", "")
        return self.names[int(name[2:])] if name.startswith("_n") else (name, False)

    @property
    def calls(self) -> list[ast.Call]:
        return [] if self.is_column else [node for node in ast.walk(self.tree.root) if isinstance(node, ast.Call)]


@record
class Tree:
    """`numbers` has a number for each node that reads a column. What a node learns is kept under its number."""

    root: ast.expr
    numbers: dict[ast.AST, int]


@lru_cache(maxsize=512)
def _parsed(source: str, text: str) -> Tree:
    numbers: dict[ast.AST, int] = {}

    def reads_a_column(node: ast.AST) -> bool:
        below = [reads_a_column(child) for child in ast.iter_child_nodes(node)]
        if any(below) or (isinstance(node, ast.Name) and node.id.startswith("_c")):
            numbers[node] = len(numbers)
        return node in numbers

    try:
        root = ast.parse(source, mode="eval").body
        reads_a_column(root)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise FormulaError(
            f"{text!r} is not an expression that can be evaluated. Check its commas and operators, and put named "
            "arguments last."
        ) from None
    return Tree(root, numbers)


def read_expression(text: str, columns: Container[str], outside: Mapping[str, Any]) -> Expression:
    """`outside` holds the caller's names. A column comes before them, except where it would have to be called."""
    if text.isidentifier() and text in columns and not keyword.iskeyword(text):
        return Expression(text, "_c0", (text,), ())
    tokens = _with_q_as_backticks(tokenise(text))
    used: dict[str, int] = {}
    names: dict[tuple[str, bool], int] = {}
    bound = re.findall(r"\w+", " ".join(re.findall(r"\b(?:lambda|for)\b(.*?)(?::|\bin\b)", text)))

    def in_python(token: Token, after: str) -> str:
        word = unquote(token)
        if token.kind == "number":
            return word.removesuffix("L")
        if token.kind not in ("name", "quoted"):
            return _IN_PYTHON.get(word, word)
        if token.kind == "name" and after == "=":
            return word.replace(".", "_")
        column = word if token.kind == "quoted" else _leading_column(word, after == "(", columns, outside)
        if column:
            return f"_c{used.setdefault(column, len(used))}{word[len(column) :]}"
        if word.startswith(".") or keyword.iskeyword(word):
            return word
        head = word.partition(".")[0]
        # R's functions have dots in their names, and Python's objects have attributes.
        is_object = head in outside or head in FUNCTIONS or head in bound or after != "("
        name = head if is_object and word not in FUNCTIONS else word
        is_called = after == "(" and name == word
        return f"_n{names.setdefault((name, is_called), len(names))}{word[len(name) :]}"

    following = [token.text for token in tokens[1:]] + [""]
    words = list(map(in_python, tokens, following))
    source = _bracketed(words, closing_brackets(text, tokens), 0, len(words), "(")
    callers = [name for name, called in names if name in outside and (callable(outside[name]) or not called)]
    return Expression(text, source, tuple(used), tuple(names), tuple(callers))


def _with_q_as_backticks(tokens: list[Token]) -> list[Token]:
    result: list[Token] = []
    for token in tokens:
        result.append(token)
        if [t.kind if t.kind == "string" else t.text for t in result[-4:]] == ["Q", "(", "string", ")"]:
            name = result[-2].text[1:-1].replace("\\'", "'").replace('\\"', '"')
            result[-4:] = [Token("quoted", f"`{name}`", result[-4].start)]
    return result


def _leading_column(word: str, called: bool, columns: Container[str], outside: Mapping[str, Any]) -> str | None:
    """The longest column name that a dotted word starts with: `resp.RT` in `resp.RT.mean`."""
    if not called and word in columns:
        return word
    head = word.partition(".")[0]
    if word in FUNCTIONS or isinstance(outside.get(head, FUNCTIONS.get(head)), ModuleType):
        return None
    while "." in word:
        word = word.rpartition(".")[0]
        if word in columns:
            return word
    return None


def _bracketed(words: list[str], closing: Mapping[int, int], start: int, stop: int, opening: str) -> str:
    """The words inside one pair of brackets, with R's operators bracketed together with their operands."""
    items: list[str] = []  # An inner pair of brackets, with all that it holds, is one item.
    place = start
    while place < stop:
        if place in closing:
            inside = _bracketed(words, closing, place + 1, closing[place], words[place])
            items.append(f"{words[place]} {inside} {words[closing[place]]}")
        else:
            items.append(words[place])
        place = closing.get(place, place) + 1

    takes_columns = opening == "[" and items[:1] == [","]
    if takes_columns:
        items.insert(0, ALL_ROWS)
    # Elsewhere a colon is Python's: a slice or a dict's entry.
    if opening == "(" or takes_columns:
        while ranges := [place for place, item in enumerate(items) if item == ":" and not _is_lambdas(items[:place])]:
            _bind(items, ranges[0], _ENDS_SPECIAL, RANGE + " ( {} , {} )")
    while special := [place for place, item in enumerate(items) if item in _SPECIAL]:
        _bind(items, special[0], _ENDS_SPECIAL, "( {} " + _SPECIAL[items[special[0]]] + " {} )")
    for place in reversed(range(len(items))):
        if items[place] == "!":
            end = _operand_end(items, place, 1, _ENDS_NOT)
            items[place : end + 1] = [f"( not {' '.join(items[place + 1 : end + 1])} )"]
    return " ".join(items)


def _is_lambdas(before: list[str]) -> bool:
    """Whether a colon after these items ends a lambda's arguments."""
    return before.count("lambda") > before.count(":")


def _bind(items: list[str], place: int, ends: set[str], template: str) -> None:
    first = _operand_end(items, place, -1, ends)
    last = _operand_end(items, place, 1, ends)
    items[first : last + 1] = [template.format(" ".join(items[first:place]), " ".join(items[place + 1 : last + 1]))]


def _operand_end(items: list[str], place: int, step: int, ends: set[str]) -> int:
    """The farthest item of the operand to one side of an operator. A sign belongs to its operand."""
    while 0 <= place + step < len(items):
        candidate = place + step
        follows_operator = candidate == 0 or items[candidate - 1] in _ENDS_SPECIAL or items[candidate - 1] == "**"
        is_sign = items[candidate] in ("+", "-") and follows_operator
        if items[candidate] in ends and not is_sign:
            break
        place = candidate
    return place


# Counts the sets of meanings that formulas have had. Those of 0.1.0 are 1, and those of saved format 2 are 2.
MEANINGS = 3


@record
class Scope:
    """The caller's `names` that a model uses. With `patsy_meanings`, names mean what they do in statsmodels.

    A saved model whose formula would now give other columns has earlier `meanings`.
    """

    names: dict[str, Any]
    patsy_meanings: bool
    meanings: int = MEANINGS

    @property
    def has_earlier_meanings(self) -> bool:
        return self.meanings < MEANINGS

    def read(self, text: str, table: Table, outside: Mapping[str, Any]) -> Expression:
        """Bind a variable's names. What the caller has for each row becomes a column, and constants are copied."""
        expression = read_expression(text, table, outside)
        for name in expression.callers_names:
            value = outside[name]
            if isinstance(value, pd.DataFrame) and not _is_contrast(name, text):
                raise FormulaError(
                    f"{text} reads from the data frame {name!r}. Pass that as data, and name its columns alone."
                )
            if _has_rows(value, table) and not _is_looked_up(name, text, value, table):
                if isinstance(value, np.ndarray) and value.ndim == 2:
                    table.columns[name] = value.astype(float)
                else:
                    table.add(name, value, name)
                return self.read(text, table, outside)
            if name not in self.names:
                self.names[name] = _private_copy(value)
        for column in expression.columns:
            if column not in table:
                raise unknown_name(column, table)
        return expression

    def is_callers(self, name: str, called: bool) -> bool:
        return name in self.names and (callable(self.names[name]) or not called)

    def lookup(self, name: str, called: bool) -> Any:
        """A KeyError if nothing has this name."""
        if self.is_callers(name, called):
            return self.names[name]
        if self.patsy_meanings and name in WITH_PATSY_MEANINGS:
            return WITH_PATSY_MEANINGS[name]
        return FUNCTIONS[name] if name in FUNCTIONS else vars(builtins)[name]


def _is_contrast(name: str, text: str) -> bool:
    return bool(re.fullmatch(rf"C\(.+, *(contrast *= *)?{re.escape(name)}(, *levels.*)?\)", text))


def _has_rows(value: Any, table: Table) -> bool:
    """A Series with labels that no row has is a lookup table."""
    if isinstance(value, pd.Series):
        return value.index.dtype.kind != "O" or bool(table.index.isin(value.index).any())
    return is_vector(value) and len(value) == len(table)


def _is_looked_up(name: str, text: str, value: Any, table: Table) -> bool:
    """As in `dose.map(scores)`, or `scores[dose]` where the scores do not cover the rows."""
    name = re.escape(name)
    is_indexed = len(value) < len(table) and re.search(rf"\b{name}(\.loc)?\[", text)
    return bool(is_indexed or re.search(rf"\.map\({name}\)", text))


def _private_copy(value: Any) -> Any:
    """So that the caller's later changes do not reach the fit."""
    if callable(value) or isinstance(value, ModuleType):
        return value
    try:
        return copy.deepcopy(value)
    except Exception:  # It holds a file, a lock or the like.
        return value


def unknown_name(name: str, table: Table) -> FormulaError:
    names = {column.strip().casefold(): column for column in table.names}
    nearest = difflib.get_close_matches(name.casefold(), names, n=1)
    if name in table.index.names:
        advice = "It is a level of the index: pass data.reset_index()."
    elif name in table.names:
        advice = "One that prints so has a name that is not text: pass data.rename(columns=str)."
    elif len(names) == 1 and name in table.names[0] and re.search(r"[;,\t| ]", table.names[0].strip()):
        advice = f"Its only column is {table.names[0]!r}: give read_csv the file's sep=."
    elif nearest:
        advice = f"Did you mean {quote(names[nearest[0]])}?"
    elif "Unnamed: 1" in table.names:
        advice = "Some columns have no name: if the file starts with a title, give read_csv skiprows= or header=."
    else:
        advice = f"Its columns are {examples(table.names, 8)}."
    return FormulaError(f"The data has no column {name!r}. {advice}")


def unknown_function(name: str) -> FormulaError:
    advice = (
        f"Use {SUBSTITUTES[name]}." if name in SUBSTITUTES else "Import or define it, or store the term as a column."
    )
    return FormulaError(f"The formula calls {name}(), which is not defined. {advice}")
