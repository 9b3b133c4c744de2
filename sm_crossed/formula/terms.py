"""A parsed formula, and what its operators do. A variable is its text, and a term the variables that it multiplies."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from ..covariance import Unstructured, kinds
from ..support import FormulaError, limits, record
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


def terms_text(terms: Sequence[Term]) -> list[str]:
    """The summands that spell out these terms, starting with 1 or 0 for the intercept."""
    return ["1" if INTERCEPT in terms else "0", *(":".join(term) for term in terms if term)]


@dataclass(frozen=True)
class BarTerm:
    """`structure(terms | group)`. A "diag" term that was written with a `double_bar` treats a factor's levels alike.

    Only an "rr" term has a `rank`.
    """

    terms: tuple[Term, ...]
    group: Term
    structure: str = Unstructured.name
    homogeneous: bool = False
    double_bar: bool = False
    rank: int = 0

    def __str__(self) -> str:
        effects = " + ".join(terms_text(self.terms))
        effects = effects.removeprefix("0 + ") if kinds()[self.structure].is_continuous else effects
        group = ":".join(self.group)
        if self.structure == Unstructured.name:
            return f"({effects} | {group})"
        if self.double_bar and not self.homogeneous:
            return f"({effects} || {group})"
        bar = "||" if self.double_bar else "|"
        option = f", d = {self.rank}" if self.rank else _hom_text(self.structure, self.homogeneous)
        return f"{self.structure}({effects} {bar} {group}{option})"

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for terms that differ only in spelling."""
        shape = (Unstructured.name, False) if self.terms == (INTERCEPT,) else (self.structure, self.homogeneous)
        return frozenset(map(frozenset, self.terms)), frozenset(self.group), shape, self.rank


@dataclass(frozen=True)
class ResidualTerm:
    """`structure(time | group, hom = homogeneous, by = by)`. Without the last option, `by` is empty."""

    structure: str
    time: str
    group: Term
    homogeneous: bool
    by: Term = ()

    def __str__(self) -> str:
        hom = _hom_text(self.structure, self.homogeneous)
        by = f", by = {':'.join(self.by)}" if self.by else ""
        return f"{self.structure}({self.time} | {':'.join(self.group)}{hom}{by})"


def _hom_text(structure: str, homogeneous: bool) -> str:
    default = kinds()[structure].homogeneous_choices[0]
    return "" if homogeneous == default else f", hom = {str(homogeneous).upper()}"


@dataclass(frozen=True)
class SmoothCall:
    """`function(variables, options, by = by)`. Each option is a name and the text of its value."""

    function: str
    variables: tuple[str, ...]
    options: tuple[tuple[str, str], ...] = ()
    by: str | None = None

    def __str__(self) -> str:
        options = [*self.options, *([("by", self.by)] if self.by else [])]
        return f"{self.function}({', '.join([*self.variables, *map(' = '.join, options)])})"

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for smooths that a model could not tell apart, and that `update` takes for the same."""
        return self.function, frozenset(self.variables), self.by

    @property
    def needs(self) -> tuple[str, ...]:
        """All the variables that it reads."""
        return (*self.variables, self.by) if self.by else self.variables


@dataclass(frozen=True)
class Formula:
    response: str
    fixed: tuple[Term, ...]
    random: tuple[BarTerm, ...] = ()
    offsets: tuple[str, ...] = ()
    smooths: tuple[SmoothCall, ...] = ()

    def __str__(self) -> str:
        summands = terms_text(self.fixed)
        if summands[0] == "1" and len(summands) > 1:
            summands = summands[1:]
        others = [*self.smooths, *self.offsets, *self.random]
        return f"{self.response} ~ {' + '.join([*summands, *map(str, others)])}"


def variables_of(terms: Iterable[Term]) -> list[str]:
    return list(dict.fromkeys(variable for term in terms for variable in term))


@record
class Sum:
    """Terms, in the order that patsy gives them. `intercept` is None until a 0 or a 1 settles it."""

    terms: tuple[Term, ...] = ()
    intercept: bool | None = None
    random: tuple[BarTerm, ...] = ()
    offsets: tuple[str, ...] = ()
    smooths: tuple[SmoothCall, ...] = ()

    def formula(self, response: str) -> Formula:
        return Formula(response, self.all_terms, self.random, self.offsets, self.smooths)

    @property
    def all_terms(self) -> tuple[Term, ...]:
        return self.terms if self.intercept is False else (INTERCEPT, *self.terms)

    @property
    def is_plain(self) -> bool:
        return not (self.random or self.offsets or self.smooths)

    @property
    def merged(self) -> Term:
        """The interaction of all its variables."""
        return tuple(variables_of(self.terms))

    def subtract(self, right: "Sum") -> "Sum":
        removed = set(map(frozenset, right.terms))
        unwanted = {call.identity for call in right.smooths}
        if absent := [call for call in right.smooths if call.identity not in {own.identity for own in self.smooths}]:
            raise FormulaError(f"Cannot remove {absent[0]}: the model has no such smooth.")
        return Sum(
            tuple(term for term in self.terms if frozenset(term) not in removed),
            self.intercept if right.intercept is None else not right.intercept,
            reduce(_remove_random, right.random, self.random),
            tuple(offset for offset in self.offsets if offset not in right.offsets),
            tuple(call for call in self.smooths if call.identity not in unwanted),
        )

    def interact(self, right: "Sum") -> "Sum":
        return replace(add([self, right]), terms=_products(self.terms, right.terms), intercept=None)

    def cross(self, right: "Sum") -> "Sum":
        return add([self, right, Sum(_products(self.terms, right.terms))])

    def within(self, right: "Sum") -> "Sum":
        return self.interact(Sum((right.merged,)))

    def nest(self, right: "Sum") -> "Sum":
        return add([self, Sum(_products((self.merged,), right.terms))])

    def power(self, exponent: int) -> "Sum":
        orders = accumulate([self.terms] * min(exponent, len(self.terms)), lambda lower, own: _products(own, lower))
        return add([self, *map(Sum, orders)])


def distinct(terms: Iterable[Term]) -> tuple[Term, ...]:
    found: dict[frozenset[str], Term] = {}
    for term in terms:
        found.setdefault(frozenset(term), term)
        limits.require_at_most(len(term), limits.TERM_VARIABLES, "An interaction", "variables")
        limits.require_at_most(len(found), limits.FORMULA_TERMS, "The formula", "or more terms")
    return tuple(found.values())


def add(parts: list[Sum]) -> Sum:
    return Sum(
        distinct(term for part in parts for term in part.terms),
        next((part.intercept for part in parts[::-1] if part.intercept is not None), None),
        tuple(term for part in parts for term in part.random),
        tuple(dict.fromkeys(offset for part in parts for offset in part.offsets)),
        tuple(call for part in parts for call in part.smooths),
    )


def _remove_random(present: tuple[BarTerm, ...], removed: BarTerm) -> tuple[BarTerm, ...]:
    for index, term in enumerate(present):
        if term.identity == removed.identity:
            return present[:index] + present[index + 1 :]
        # (1 + x || g) is short for (1 | g) + (0 + x | g), so either part can go.
        is_uncorrelated = not kinds()[term.structure].is_correlated
        is_part = is_uncorrelated and set(term.group) == set(removed.group) and len(removed.terms) == 1
        rest = replace(term, terms=tuple(other for other in term.terms if set(other) != set(removed.terms[0])))
        if is_part and rest != term:
            remaining = (rest,) if rest.terms else ()
            return present[:index] + remaining + present[index + 1 :]
    raise FormulaError(f"Cannot remove {removed}: the random terms are {', '.join(map(str, present)) or 'none'}.")


def _products(left: tuple[Term, ...], right: tuple[Term, ...]) -> tuple[Term, ...]:
    limits.require_at_most(len(left) * len(right), 20 * limits.FORMULA_TERMS, "A product in the formula", "terms")
    return distinct(tuple(dict.fromkeys(first + second)) for first in left for second in right)


class Membership(NamedTuple):
    """The variables that hold a row's levels, and those or the numbers that hold their `weights`, if any.

    If `is_scaled`, a row's weights are divided by their sum.
    """

    members: tuple[str, ...]
    weights: tuple[str, ...] = ()
    is_scaled: bool = True

    @property
    def name(self) -> str:
        return f"mm({', '.join(self.members)})"
