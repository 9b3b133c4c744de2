"""A parsed formula. A variable is its text, and a term is the variables that it multiplies."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..covariance import Unstructured, kinds
from .tokens import closing_brackets, tokenise, unquote

Term = tuple[str, ...]
INTERCEPT: Term = ()
_CONTRASTS_CALL = re.compile(r"contrasts\((?P<variable>.+?)(?:, (?P<column>\d+))?\)")


def variable_name(variable: str) -> str:
    """How results label a variable: without the backticks or brackets that the formula needs around it."""
    if variable[0] not in "`(":
        return variable
    tokens = tokenise(variable)
    if len(tokens) == 1:
        return unquote(tokens[0])
    return variable[1:-1] if closing_brackets(variable, tokens).get(0) == len(tokens) - 1 else variable


class ContrastsCall(NamedTuple):
    variable: str
    column: int | None


def read_contrasts(text: str) -> ContrastsCall:
    """The arguments of `contrasts(f)` or `contrasts(f, 2)` in a random term. Any other variable is itself."""
    found = _CONTRASTS_CALL.fullmatch(text)
    if not found:
        return ContrastsCall(text, None)
    return ContrastsCall(found["variable"], int(found["column"]) if found["column"] else None)


def term_name(term: Term) -> str:
    return ":".join(map(variable_name, term)) or "Intercept"


def terms_text(terms: Iterable[Term], spelling: Callable[[str], str] = str) -> list[str]:
    """The summands that spell out these terms, starting with 1 or 0 for the intercept."""
    terms = list(terms)
    return ["1" if INTERCEPT in terms else "0", *(":".join(map(spelling, term)) for term in terms if term)]


@dataclass(frozen=True)
class RandomTerm:
    """`structure(terms | group)`. A "diag" term that was written with a `double_bar` treats a factor's levels alike."""

    terms: tuple[Term, ...]
    group: Term
    structure: str = Unstructured.name
    homogeneous: bool = False
    double_bar: bool = False

    def __str__(self) -> str:
        effects = " + ".join(terms_text(self.terms))
        group = ":".join(self.group)
        if self.structure == Unstructured.name:
            return f"({effects} | {group})"
        if self.double_bar and not self.homogeneous:
            return f"({effects} || {group})"
        bar = "||" if self.double_bar else "|"
        return f"{self.structure}({effects} {bar} {group}{_hom_text(self.structure, self.homogeneous)})"

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for terms that differ only in spelling."""
        shape = (Unstructured.name, False) if self.terms == (INTERCEPT,) else (self.structure, self.homogeneous)
        return frozenset(map(frozenset, self.terms)), frozenset(self.group), shape

    def without(self, term: Term) -> "RandomTerm":
        return replace(self, terms=tuple(other for other in self.terms if set(other) != set(term)))


@dataclass(frozen=True)
class ResidualTerm:
    """`structure(time | group, hom = homogeneous, by = by)`. Without the last option, `by` is empty."""

    structure: str
    time: str
    group: Term
    homogeneous: bool
    by: Term = ()

    def __str__(self) -> str:
        options = _hom_text(self.structure, self.homogeneous)
        if self.by:
            options += f", by = {':'.join(self.by)}"
        return f"{self.structure}({self.time} | {':'.join(self.group)}{options})"

    @property
    def variables(self) -> list[str]:
        return variables_of([(self.time,), self.group, self.by])


def _hom_text(structure: str, homogeneous: bool) -> str:
    default = kinds()[structure].homogeneous_choices[0]
    return "" if homogeneous == default else f", hom = {str(homogeneous).upper()}"


@dataclass(frozen=True)
class Formula:
    response: str
    fixed: tuple[Term, ...]
    random: tuple[RandomTerm, ...] = ()
    offsets: tuple[str, ...] = ()

    def __str__(self) -> str:
        summands = terms_text(self.fixed)
        if summands[0] == "1" and len(summands) > 1:
            summands = summands[1:]
        return f"{self.response} ~ {' + '.join([*summands, *self.offsets, *map(str, self.random)])}"


def variables_of(terms: Iterable[Term]) -> list[str]:
    return list(dict.fromkeys(variable for term in terms for variable in term))
