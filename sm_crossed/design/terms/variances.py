"""Which of a random term's columns have one variance, and the origins about which its slopes are uncorrelated."""

import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...formula import Term, variable_name, variables_of
from ...support.types import Floats
from ..coding.columns import Coding, Subterm
from ..tables.values import Values, factors_among

# A mean under this share of the range is only rounding error.
NEGLIGIBLE_MEAN = 1e-9
# Two values code a balanced factor if the share of rows with each is this close to a half.
BALANCE = 0.1
_ALREADY_CENTRED = re.compile(r"(center|scale|standardize|poly)\([^=]*\)")


class Effect(NamedTuple):
    """The `columns` of a coding that have one variance. They are part or all of the formula's term `owner`."""

    name: str
    owner: Term
    columns: tuple[int, ...]


def effects_of(coding: Coding) -> list[Effect]:
    """A term's columns share a variance if they differ only in its exchangeable factors."""
    shared: dict[tuple[object, ...], list[int]] = {}
    names = {}
    for column, (block, parts) in enumerate(coding.cells):
        own = dict(zip(block.variables, parts, strict=True))
        distinct = [(name, part) for name, part in own.items() if name not in block.exchangeable]
        key: tuple[object, ...] = (block.term, *distinct) if block.exchangeable else (block.term, column)
        shared.setdefault(key, []).append(column)
        names[key] = _shared_name(block, own)
    effects = []
    for key, columns in shared.items():
        name = names[key] if len(columns) > 1 else coding.names[columns[0]]
        effects.append(Effect(name, coding.term_of_column[columns[0]], tuple(columns)))
    return effects


def _shared_name(block: Subterm, parts: Mapping[str, int]) -> str:
    """The term's own name, with the number of the column of any variable whose columns have separate variances."""
    labels = []
    for name, width in zip(block.variables, block.widths, strict=True):
        is_split = width > 1 and name not in block.exchangeable
        labels.append(variable_name(name) + (f"[{parts[name]}]" if is_split else ""))
    return ":".join(labels)


def centred_spellings(terms: Sequence[Term], values: Mapping[str, Values]) -> dict[str, str]:
    """How to write, about its centre, each covariate whose origin does not matter while the terms are correlated."""
    spellings = {}
    for name in variables_of(terms):
        numbers = values.get(name)
        if isinstance(numbers, np.ndarray) and has_free_origin(name, terms, factors_among(values)):
            spelling = _about_its_centre(name, numbers)
            if spelling != name:
                spellings[name] = spelling
    return spellings


def has_free_origin(name: str, terms: Sequence[Term], factors: Container[str]) -> bool:
    """Whether the terms span the same columns when a constant is added to this covariate."""

    def is_spanned(margin: set[str]) -> bool:
        return any(margin <= set(term) and all(other in factors for other in set(term) - margin) for term in terms)

    return all(is_spanned(set(term) - {name}) for term in terms if name in term)


def _about_its_centre(name: str, numbers: Floats) -> str:
    if _ALREADY_CENTRED.fullmatch(name):
        return name
    lowest = numbers.min()
    highest = numbers.max()
    is_highest = numbers == highest
    has_two_values = numbers.shape[1] == 1 and (is_highest | (numbers == lowest)).all()
    if has_two_values and abs(is_highest.mean() - 0.5) <= BALANCE:
        # Like a factor, whose levels count alike. Codes of ±1 then stay as they are when a few rows are missing.
        middle = float(lowest + highest) / 2
        if abs(middle) <= NEGLIGIBLE_MEAN * (highest - lowest):
            return name
        return f"I({name} {'-' if middle > 0 else '+'} {abs(middle):.15g})"
    is_centred = (abs(numbers.mean(axis=0)) <= NEGLIGIBLE_MEAN * (highest - lowest)).all()
    return name if is_centred else f"center({name})"
