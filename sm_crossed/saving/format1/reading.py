"""A variable's text as Python, with 0.1.0's precedence."""

import keyword
import re
from collections.abc import Container, Mapping
from types import ModuleType
from typing import Any

from ...formula.tokens import BRACKETS, Token, tokenise, unquote
from .functions import FUNCTIONS

_IN_PYTHON = {"^": "**", "%%": "%", "%/%": "//", "&": "and", "&&": "and", "|": "or", "||": "or", "!": "not"}
_IN_PYTHON |= {"%in%": "in"}
_LOOSER = {"*", "/", "+", "-", ",", "=", "<", ">", "<=", ">=", "==", "!=", "&", "&&", "|", "||", "!", "if", "else"}
_SEES_MISSING = {"is.na", "ifelse", "isna", "isnull", "notna", "notnull", "isnan", "fillna", "nan_to_num"}
_LOGICAL = {"&", "&&", "|", "||", "%in%"}


def read(text: str, columns: Container[str], outside: Mapping[str, Any]) -> dict[str, Any]:
    """In `source`, `_c0`, `_c1`, … are the `columns`, and `_n0`, `_n1`, … the `names`, as in `Expression`."""
    if text.isidentifier() and text in columns and not keyword.iskeyword(text):
        return {"source": "_c0", "columns": (text,), "names": (), "sees_missing": False, "is_logical": False}
    tokens = _with_r_precedence(_with_ranges(_with_q_as_backticks(tokenise(text))))
    used: dict[str, int] = {}
    names: dict[tuple[str, bool], int] = {}

    def in_python(token: Token, after: str) -> str:
        word = unquote(token)
        if token.kind not in ("name", "quoted"):
            return word.removesuffix("L") if token.kind == "number" else _IN_PYTHON.get(word, word)
        if token.kind == "name" and after == "=":
            return word.replace(".", "_")
        column = word if token.kind == "quoted" else _leading_column(word, after == "(", columns, outside)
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


def _with_q_as_backticks(tokens: list[Token]) -> list[Token]:
    result: list[Token] = []
    for token in tokens:
        result.append(token)
        if [one.kind if one.kind == "string" else one.text for one in result[-4:]] == ["Q", "(", "string", ")"]:
            name = result[-2].text[1:-1].replace("\\'", "'").replace('\\"', '"')
            result[-4:] = [Token("quoted", f"`{name}`", result[-4].start)]
    return result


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


def _leading_column(word: str, called: bool, columns: Container[str], outside: Mapping[str, Any]) -> str | None:
    """The longest column name that a dotted word starts with."""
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
