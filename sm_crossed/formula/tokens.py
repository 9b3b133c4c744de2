"""Split a formula, or an expression within one, into tokens. R's and Python's spellings are both accepted."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import patsy

from ..support import FormulaError, limits

NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
_TOKEN = re.compile(
    rf"""\s*(?:
      (?P<string>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')
    | (?P<quoted>`(?:[^`\\]|\\.)+`)
    | (?P<number>(?:[0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?L?)
    | (?:(?:base|stats|splines|MASS|lme4)::)?(?P<name>{NAME})  # These packages' functions need no prefix.
    | (?P<symbol>%in%|%/%|%%|\*\*|//|\|\||&&|[<>=!]=|[-+*/:^~|&!<>=%@,()\[\]{{}}])
    | (?P<stray>\S)
    )""",
    re.VERBOSE | re.DOTALL,
)
BRACKETS = {"(": ")", "[": "]", "{": "}"}
_ONLY_IN_R = {"%in%", "%/%", "%%", "||", "&&", "!"}


class Token(NamedTuple):
    kind: str
    text: str
    start: int


def fault(text: str, position: int, message: str) -> FormulaError:
    """An error that shows the formula with a mark under the place."""
    first = max(0, position - 60)
    shown = re.sub(r"\s", " ", text[first : position + 40])
    return FormulaError(f"{message}\n    {shown}\n    {' ' * (position - first)}^")


def tokenise(text: str) -> list[Token]:
    limits.require_at_most(len(text), limits.FORMULA_CHARACTERS, "The formula", "characters")
    tokens = []
    for match in _TOKEN.finditer(text.rstrip()):
        kind = str(match.lastgroup)
        token = Token(kind, match[kind], match.start(kind))
        if kind == "stray":
            message = f"{token.text!r} has no meaning in a formula. If it is in a name, put that in backticks."
            raise fault(text, token.start, "This quotation mark is never closed." if token.text in "\"'`" else message)
        tokens.append(token)
    return tokens


def closing_brackets(text: str, tokens: Sequence[Token]) -> dict[int, int]:
    """For each opening bracket, the position in `tokens` of the one that closes it."""
    closing = {}
    waiting = []
    for index, token in enumerate(tokens):
        if token.text in BRACKETS:
            waiting.append(index)
            limits.require_at_most(len(waiting), limits.FORMULA_NESTING, "The formula", "levels of brackets")
        elif token.text in BRACKETS.values():
            if not waiting or BRACKETS[tokens[waiting[-1]].text] != token.text:
                raise fault(text, token.start, "This bracket closes nothing.")
            closing[waiting.pop()] = index
    if waiting:
        raise fault(text, tokens[waiting[-1]].start, "This bracket is never closed.")
    return closing


def unquote(token: Token) -> str:
    return re.sub(r"\\([`\\])", r"\1", token.text[1:-1]) if token.kind == "quoted" else token.text


def quote(name: str) -> str:
    """A column's name as a formula spells it."""
    plain = re.fullmatch(NAME, name) and name != "."
    return name if plain else "`" + re.sub(r"([`\\])", r"\\\1", name) + "`"


def spell(tokens: Sequence[Token]) -> str:
    """The expression with patsy's spacing, so that coefficients are named as statsmodels names them."""
    if len(tokens) == 1:
        return quote(unquote(tokens[0])) if tokens[0].kind == "quoted" else tokens[0].text
    # Python's tokeniser must not see what only R can spell.
    hidden: list[str] = []
    pieces = []
    for token in tokens:
        if token.kind != "symbol" or token.text in _ONLY_IN_R:
            pieces.append(f"_{len(hidden)}_")
            hidden.append(token.text)
        else:
            pieces.append(token.text)
    spaced = re.sub(r"_(\d+)_", lambda m: hidden[int(m[1])], patsy.EvalFactor(" ".join(pieces)).name())
    unchanged = [token.text for token in tokenise(spaced)] == [token.text for token in tokens]
    return spaced if unchanged else " ".join(token.text for token in tokens)
