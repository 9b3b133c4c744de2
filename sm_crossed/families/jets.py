"""The chain rule, written once: arithmetic on values that carry their own derivatives.

Variable 0 is η, and variables 1, 2, ... are a family's other predictors. A derivative is named by its
sorted variables, so (0, 0, 1) is ∂³/∂η²∂τ₁ and () is the value. One that is absent is zero.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations_with_replacement, product
from math import comb, prod
from typing import Any, NamedTuple

import numpy as np

from ..support import Floats, Mask

Key = tuple[int, ...]
# f(x, order) gives [f(x), f′(x), ...] up to that order.
Expansion = Callable[[Floats, int], Sequence[Any]]


class Orders(NamedTuple):
    """The highest total order that is wanted, and how much of it may be in the other predictors."""

    total: int
    others: int

    def allow(self, key: Key) -> bool:
        return len(key) <= self.total and len(key) - key.count(0) <= self.others


class Jet:
    """A value with its derivatives. Each term is an array, or a float where all rows share it."""

    __slots__ = ("orders", "terms")
    __array_ufunc__ = None  # so that array * jet comes here

    def __init__(self, terms: dict[Key, Any], orders: Orders) -> None:
        self.terms = terms
        self.orders = orders

    @classmethod
    def variable(cls, value: Floats, number: int, orders: Orders) -> "Jet":
        slope: dict[Key, Any] = {(number,): 1.0} if orders.allow((number,)) else {}
        return cls({(): value, **slope}, orders)

    @property
    def value(self) -> Floats:
        return self.terms[()]

    def constant(self, value: Any) -> "Jet":
        """A jet of the same orders that depends on no variable."""
        return Jet({(): np.atleast_1d(value)}, self.orders)

    def up_to(self, orders: Orders) -> "Jet":
        return Jet({key: term for key, term in self.terms.items() if orders.allow(key)}, orders)

    def map(self, function: Callable[[Floats], Floats]) -> "Jet":
        """A linear function of the rows, such as a sum or a selection."""
        ones = np.ones(np.shape(self.value))
        return Jet({key: function(term * ones) for key, term in self.terms.items()}, self.orders)

    def __add__(self, other: Any) -> "Jet":
        terms = dict(self.terms)
        for key, term in _terms_of(other).items():
            terms[key] = terms[key] + term if key in terms else term
        return Jet(_without_zeros(terms), self.orders)

    def __sub__(self, other: Any) -> "Jet":
        terms = dict(self.terms)
        for key, term in _terms_of(other).items():
            terms[key] = terms[key] - term if key in terms else -term
        return Jet(_without_zeros(terms), self.orders)

    def __neg__(self) -> "Jet":
        return Jet({key: -term for key, term in self.terms.items()}, self.orders)

    def __rsub__(self, other: Any) -> "Jet":
        return Jet({(): other}, self.orders) - self

    def __mul__(self, other: Any) -> "Jet":
        others = _terms_of(other)
        terms: dict[Key, Any] = {}
        for key, count, left, right in _leibniz(tuple(self.terms), tuple(others), self.orders):
            term = _product(count, self.terms[left], others[right])
            terms[key] = terms[key] + term if key in terms else term
        return Jet(terms, self.orders)

    __radd__ = __add__
    __rmul__ = __mul__

    def through(self, function: Expansion) -> "Jet":
        """A function of this jet, by Faà di Bruno's formula."""
        order, summands = _faa_di_bruno(tuple(self.terms), self.orders)
        outer = function(self.value, order)
        terms: dict[Key, Any] = {(): outer[0]}
        for key, count, blocks in summands:
            term = _product(count, *(self.terms[block] for block in blocks), outer[len(blocks)])
            terms[key] = terms[key] + term if key in terms else term
        return Jet(terms, self.orders)


def where(condition: Mask, chosen: Any, otherwise: Jet) -> Jet:
    """As `np.where`. Nothing of the branch that is not taken gets through, not even a NaN."""
    first = _terms_of(chosen)
    second = otherwise.terms
    terms = {key: np.where(condition, first.get(key, 0.0), second.get(key, 0.0)) for key in first | second}
    return Jet(terms, otherwise.orders)


def expansion_of(formula: Callable[[Jet], Jet]) -> Expansion:
    """A formula in one variable, differentiated apart from whatever jet it is then applied to."""

    def expansion(x: Floats, order: int) -> list[Any]:
        terms = formula(Jet.variable(x, 0, Orders(order, 0))).terms
        return [terms.get((0,) * n, 0.0) for n in range(order + 1)]

    return expansion


def _terms_of(operand: Any) -> dict[Key, Any]:
    return operand.terms if isinstance(operand, Jet) else {(): operand}


def _without_zeros(terms: dict[Key, Any]) -> dict[Key, Any]:
    return {key: term for key, term in terms.items() if not key or type(term) is not float or term}


def _product(scale: float, *factors: Any) -> Any:
    """Floats are multiplied first, so that a factor of one costs no pass over the rows."""
    result = None
    for factor in factors:
        if type(factor) is float:
            scale *= factor
        else:
            result = factor if result is None else result * factor
    if result is None:
        return scale
    return result if scale == 1.0 else scale * result


@cache
def _leibniz(lefts: tuple[Key, ...], rights: tuple[Key, ...], orders: Orders) -> list[tuple[Key, float, Key, Key]]:
    """Each summand of a product's derivatives: where it goes, its binomial count and its two factors."""
    summands = []
    for left, right in product(lefts, rights):
        key = tuple(sorted(left + right))
        if orders.allow(key):
            count = prod(comb(key.count(variable), left.count(variable)) for variable in set(key))
            summands.append((key, float(count), left, right))
    return summands


@cache
def _faa_di_bruno(present: tuple[Key, ...], orders: Orders) -> tuple[int, list[tuple[Key, float, tuple[Key, ...]]]]:
    """The outer function's highest order, and each summand: where it goes, its count and its inner factors."""
    variables = sorted({variable for key in present for variable in key})
    summands = []
    for length in range(1, orders.total + 1):
        for key in filter(orders.allow, combinations_with_replacement(variables, length)):
            for blocks, count in Counter(_partitions(key)).items():
                if all(block in present for block in blocks):
                    summands.append((key, float(count), blocks))
    return max((len(blocks) for _, _, blocks in summands), default=0), summands


def _partitions(key: Key) -> Iterator[tuple[Key, ...]]:
    """Every way to split a derivative's variables into blocks."""
    if not key:
        yield ()
        return
    first = key[:1]
    for blocks in _partitions(key[1:]):
        yield tuple(sorted((first, *blocks)))
        for position, block in enumerate(blocks):
            yield tuple(sorted((*blocks[:position], first + block, *blocks[position + 1 :])))
