"""Turn a variable's text into Python: tell columns from functions, and give R's operators their precedence."""

import keyword
import re
from collections.abc import Container, Mapping
from types import ModuleType
from typing import Any

from ...formula.tokens import BRACKETS, Token, tokenise, unquote
from ...support.record import record
from .functions import CONTRASTS_IN_PATSY, FUNCTIONS, IN_PATSY, LOGICAL, SEES_MISSING

_PYTHON_OPERATORS = {"^": "**", "%%": "%", "%/%": "//"}
# As keywords, R's logical operators bind more loosely than comparisons, as they do in R.
_AS_KEYWORDS = {"&": "and", "&&": "and", "|": "or", "||": "or", "!": "not", "%in%": "in"}
_LOOSER = {*["*", "/", "+", "-", ",", "=", "<", ">", "<=", ">=", "==", "!=", "&", "&&", "|", "||", "!", "if", "else"]}


@record
class Expression:
    """`source` is Python, in which `_c0`, `_c1`, … are the `columns`, and `_n0`, `_n1`, … the other `names`.

    A name is paired with whether it is called.
    """

    text: str
    source: str
    columns: tuple[str, ...]
    names: tuple[tuple[str, bool], ...]
    for_patsy: str
    sees_missing: bool = False
    is_logical: bool = False

    @property
    def is_column(self) -> bool:
        return self.source == "_c0"


def read_expression(text: str, columns: Container[str], outside: Mapping[str, Any]) -> Expression:
    """`outside` holds the caller's names. A column comes before them, except where it would have to be called."""
    if text.isidentifier() and text in columns and not keyword.iskeyword(text):
        return Expression(text, "_c0", (text,), (), text)
    tokens = _with_r_precedence(_with_ranges(_with_q_as_backticks(tokenise(text))))
    used: dict[str, int] = {}
    names: dict[tuple[str, bool], int] = {}
    pieces: list[tuple[str, str]] = []
    for token, after in zip(tokens, [*(token.text for token in tokens[1:]), ""], strict=True):
        word = unquote(token)
        if token.kind not in ("name", "quoted"):
            word = _PYTHON_OPERATORS.get(word, word.removesuffix("L") if token.kind == "number" else word)
            pieces.append((_AS_KEYWORDS.get(word, word),) * 2)
        elif token.kind == "name" and after == "=":
            pieces.append((word.replace(".", "_"),) * 2)
        elif column := word if token.kind == "quoted" else _leading_column(word, after == "(", columns, outside):
            legal = column.isidentifier() and not keyword.iskeyword(column)
            attributes = word[len(column) :]
            pieces.append(
                (
                    f"_c{used.setdefault(column, len(used))}{attributes}",
                    (column if legal else f"Q({column!r})") + attributes,
                )
            )
        elif word.startswith(".") or keyword.iskeyword(word):
            pieces.append((word, word))
        else:
            name = word if word in FUNCTIONS else word.partition(".")[0]
            number = names.setdefault((name, after == "(" and name == word), len(names))
            translated = (
                word
                if name in outside
                else (IN_PATSY if after == "(" else IN_PATSY | CONTRASTS_IN_PATSY).get(
                    word, name.replace(".", "_") + word[len(name) :]
                )
            )
            pieces.append((f"_n{number}{word[len(name) :]}", translated))
    sees_missing = any(token.text in SEES_MISSING or token.text.rpartition(".")[2] in SEES_MISSING for token in tokens)
    is_logical = any(token.text in LOGICAL for token in tokens)
    source, for_patsy = (" ".join(side) for side in zip(*pieces, strict=True))
    return Expression(text, source, tuple(used), tuple(names), for_patsy, sees_missing, is_logical)


def _with_q_as_backticks(tokens: list[Token]) -> list[Token]:
    result: list[Token] = []
    for token in tokens:
        result.append(token)
        if [t.kind if t.kind == "string" else t.text for t in result[-4:]] == ["Q", "(", "string", ")"]:
            name = result[-2].text[1:-1].replace("\\'", "'").replace('\\"', '"')
            result[-4:] = [Token("quoted", f"`{name}`", result[-4].start)]
    return result


def _with_ranges(tokens: list[Token]) -> list[Token]:
    """R's `2:4`, outside of subscripts, as a list."""
    result: list[Token] = []
    brackets: list[str] = []
    for token in tokens:
        brackets = (
            [*brackets, token.text]
            if token.text in BRACKETS
            else brackets[:-1]
            if token.text in BRACKETS.values()
            else brackets
        )
        result.append(token)
        if brackets[-1:] in ([], ["("]) and (
            ends := re.fullmatch(r"(\d{1,4}):(\d{1,4})", "".join(t.text for t in result[-3:]))
        ):
            first, last = map(int, ends.groups())
            step = 1 if first <= last else -1
            result[-3:] = [Token("symbol", str([*range(first, last + step, step)]), token.start)]
    return result


def _with_r_precedence(tokens: list[Token]) -> list[Token]:
    """Bracket each %%, %/% and %in% with its operands: in R they bind more tightly than * and /."""

    def operand_end(index: int, step: int) -> int:
        depth = 0
        while 0 <= index + step < len(tokens):
            token, before = tokens[index + step], tokens[max(index + step - 1, 0)]
            depth += step * ((token.text in BRACKETS) - (token.text in BRACKETS.values()))
            is_sign = token.text in ("+", "-") and (
                token is before or (before.kind == "symbol" and before.text not in BRACKETS.values())
            )
            if depth < 0 or (depth == 0 and token.text in _LOOSER and not is_sign):
                break
            index += step
        return index

    spans = {
        (operand_end(i, -1), operand_end(i, 1)) for i, token in enumerate(tokens) if token.text in ("%%", "%/%", "%in%")
    }
    opening, closing = ([span[side] for span in spans] for side in (0, 1))
    left, right = Token("symbol", "(", 0), Token("symbol", ")", 0)
    return [
        t for i, token in enumerate(tokens) for t in (*[left] * opening.count(i), token, *[right] * closing.count(i))
    ]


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
