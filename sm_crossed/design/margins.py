"""Which of a term's factors are coded in full, and which by contrasts, given the terms before it.

The rule is patsy's, so that columns are those of `smf.mixedlm`. A product of factors spans one subspace for each
subset of them. A term gets the subspaces that no earlier term has, and these are then merged: the contrasts of
`a`, and those times the contrasts of `b`, together are the contrasts of `a` times `b` in full.
"""

import heapq
from collections.abc import Container, Sequence
from itertools import combinations
from typing import NamedTuple

from ..formula import Term


class Layout(NamedTuple):
    """One block of a `term`'s columns: the product of some of its `variables`, with some factors `in_full`."""

    term: Term
    variables: Term
    in_full: frozenset[str]


class _Subspace(NamedTuple):
    by_contrasts: frozenset[str]
    in_full: frozenset[str]


def lay_out(terms: Sequence[Term], factors: Container[str]) -> list[Layout]:
    """The blocks in their order: terms of factors alone come first, and lower orders before higher."""
    # Only terms with the same numeric variables can overlap.
    families: dict[frozenset[str], list[Term]] = {frozenset(): []}
    for term in terms:
        families.setdefault(frozenset(name for name in term if name not in factors), []).append(term)
    layouts = []
    for numeric, family in families.items():
        taken: set[frozenset[str]] = set()
        for term in sorted(family, key=len):
            own = [name for name in term if name in factors]
            subsets = [frozenset(subset) for size in range(len(own) + 1) for subset in combinations(own, size)]
            for by_contrasts, in_full in _merged([subset for subset in subsets if subset not in taken], own):
                used = numeric | by_contrasts | in_full
                layouts.append(Layout(term, tuple(name for name in term if name in used), in_full))
            taken.update(subsets)
    return layouts


def _merged(subsets: Sequence[frozenset[str]], factors: Sequence[str]) -> list[_Subspace]:
    """Always merge the first subspace that can be, into the first that has one more factor's contrasts."""
    at = {place: _Subspace(subset, frozenset()) for place, subset in enumerate(subsets)}
    place_of = {subspace: place for place, subspace in at.items()}
    waiting = list(at)  # A heap of the places that may have a partner.
    while waiting:
        place = heapq.heappop(waiting)
        if place not in at:
            continue
        by_contrasts, in_full = at[place]
        larger = {name: _Subspace(by_contrasts | {name}, in_full) for name in factors if name not in by_contrasts}
        partners = [(place_of[other], name) for name, other in larger.items() if place_of.get(other, -1) > place]
        if not partners:
            continue
        target, name = min(partners)
        merged = _Subspace(by_contrasts, in_full | {name})
        del place_of[at.pop(place)]
        del place_of[at[target]]
        at[target] = merged
        place_of[merged] = target
        # The new subspace may merge again, into a larger one or with a smaller one.
        heapq.heappush(waiting, target)
        for name in by_contrasts:
            smaller = _Subspace(by_contrasts - {name}, merged.in_full)
            if smaller in place_of:
                heapq.heappush(waiting, place_of[smaller])
    return list(at.values())
