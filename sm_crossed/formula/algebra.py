"""What the formula operators do to sets of terms. The terms come out in the order that patsy gives them."""

from collections.abc import Iterable
from dataclasses import replace

from ..covariance import STRUCTURES
from ..support import limits
from ..support.errors import FormulaError
from ..support.types import record
from .terms import INTERCEPT, RandomTerm, Term


@record
class Sum:
    """`intercept` is None until a 0 or a 1 settles it."""

    terms: tuple[Term, ...] = ()
    intercept: bool | None = None
    random: tuple[RandomTerm, ...] = ()
    offsets: tuple[str, ...] = ()

    @property
    def all_terms(self) -> tuple[Term, ...]:
        return self.terms if self.intercept is False else (INTERCEPT, *self.terms)

    @property
    def is_plain(self) -> bool:
        return not self.random and not self.offsets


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
    )


def subtract(left: Sum, right: Sum) -> Sum:
    removed = set(map(frozenset, right.terms))
    random = left.random
    for term in right.random:
        random = _remove_random(random, term)
    return Sum(
        tuple(term for term in left.terms if frozenset(term) not in removed),
        left.intercept if right.intercept is None else not right.intercept,
        random,
        tuple(offset for offset in left.offsets if offset not in right.offsets),
    )


def _remove_random(present: tuple[RandomTerm, ...], removed: RandomTerm) -> tuple[RandomTerm, ...]:
    for index, term in enumerate(present):
        if term.identity == removed.identity:
            return present[:index] + present[index + 1 :]
        # (1 + x || g) is short for (1 | g) + (0 + x | g), so either part can go.
        is_uncorrelated = not STRUCTURES[term.structure].is_correlated
        is_part = is_uncorrelated and set(term.group) == set(removed.group) and len(removed.terms) == 1
        rest = term.without(removed.terms[0])
        if is_part and rest != term:
            remaining = (rest,) if rest.terms else ()
            return present[:index] + remaining + present[index + 1 :]
    raise FormulaError(f"Cannot remove {removed}: the random terms are {', '.join(map(str, present)) or 'none'}.")


def _products(left: tuple[Term, ...], right: tuple[Term, ...]) -> tuple[Term, ...]:
    limits.require_at_most(len(left) * len(right), 20 * limits.FORMULA_TERMS, "A product in the formula", "terms")
    return distinct(tuple(dict.fromkeys(first + second)) for first in left for second in right)


def interact(left: Sum, right: Sum) -> Sum:
    return replace(add([left, right]), terms=_products(left.terms, right.terms), intercept=None)


def cross(left: Sum, right: Sum) -> Sum:
    return add([left, right, Sum(_products(left.terms, right.terms))])


def within(left: Sum, right: Sum) -> Sum:
    """left %in% right."""
    return interact(left, _merged(right))


def nest(left: Sum, right: Sum) -> Sum:
    return add([left, Sum(_products(_merged(left).terms, right.terms))])


def _merged(terms: Sum) -> Sum:
    return Sum((tuple(dict.fromkeys(variable for term in terms.terms for variable in term)),))


def power(base: Sum, exponent: int) -> Sum:
    result = base
    highest = base.terms
    for _ in range(1, min(exponent, len(base.terms))):
        highest = _products(base.terms, highest)
        result = add([result, Sum(highest)])
    return result
