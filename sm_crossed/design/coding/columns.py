"""Terms to columns, with the contrasts, names and order that patsy gives them, and which of those share a variance.

Which of a term's factors are coded in full depends on the terms before it. A product of factors spans one subspace for
each subset of them. A term gets the subspaces that no earlier term has, and these are then merged: the contrasts of
`a`, and those times the contrasts of `b`, together are the contrasts of `a` times `b` in full.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial, reduce
from itertools import combinations, product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy

from ...formula import Term, variable_name, variables_of
from ...formula.terms import read_contrasts
from ...support import Floats, FormulaError, Indices, record
from ..tables.values import Labels, Values, factors_among
from .contrasts import Columns, factor_columns, level_names, orthonormal


class SubtermPlan(NamedTuple):
    """One block of a `term`'s columns: the product of some of its `variables`, with some factors `in_full`."""

    term: Term
    variables: Term
    in_full: frozenset[str]


def lay_out(terms: Sequence[Term], factors: Container[str]) -> list[SubtermPlan]:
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
            for used, in_full in _merged([subset for subset in subsets if subset not in taken], own).items():
                layouts.append(SubtermPlan(term, tuple(name for name in term if name in numeric | used), in_full))
            taken.update(subsets)
    return layouts


def _merged(subsets: Sequence[frozenset[str]], factors: Sequence[str]) -> dict[frozenset[str], frozenset[str]]:
    """The subsets that are left, each with its factors that are in full. One merges into the first that it can."""
    in_full: dict[frozenset[str], frozenset[str]] = dict.fromkeys(subsets, frozenset())
    count = 0
    while count != len(in_full):
        count = len(in_full)
        for subset in list(in_full):
            for name in factors:
                if name not in subset and in_full.get(subset | {name}) == in_full[subset]:
                    in_full[subset | {name}] = in_full.pop(subset) | {name}
                    break
    return in_full


@record
class Subterm:
    """Part of a term: the product of its `variables`, with a matrix of `contrasts` (levels, columns) for factors.

    In a random term, the columns of the `exchangeable` factors share a variance.
    """

    term: Term
    variables: Term
    contrasts: tuple[Floats | None, ...]
    widths: tuple[int, ...]
    exchangeable: frozenset[str] = frozenset()
    is_smooth = False

    @property
    def width(self) -> int:
        return prod(self.widths)

    @property
    def needs(self) -> tuple[str, ...]:
        """The variables that its term reads."""
        return self.term

    def fill(self, target: Floats, values: Mapping[str, Values]) -> None:
        """Write its columns into the rows of `target` (width × rows)."""
        rows = target.shape[1]
        pairs = zip(self.variables, self.contrasts, strict=True)
        factors = [_columns(values[name], contrast) for name, contrast in pairs]  # each (columns, rows)
        one = np.ones((1, 1))
        *others, last = factors or [one]
        earlier = reduce(lambda fast, slow: (slow[:, None] * fast).reshape(-1, rows), others or [one])
        np.multiply(last[:, None], earlier, out=target.reshape(len(last), len(earlier), rows))

    def combinations(self) -> Iterator[tuple[int, ...]]:
        """For each of the block's columns, the column that each variable contributes. The first varies fastest."""
        return (combination[::-1] for combination in product(*map(range, self.widths[::-1])))


@record
class Coding:
    blocks: tuple[Subterm, ...]
    names: tuple[str, ...]

    @property
    def variables(self) -> list[str]:
        return evaluated_variables([block.needs for block in self.blocks])

    def __add__(self, other: "Coding") -> "Coding":
        return Coding(self.blocks + other.blocks, self.names + other.names)

    @cached_property
    def smooth_part(self) -> "Coding":
        """The columns that smooths leave unpenalised, which come last."""
        blocks = tuple(block for block in self.blocks if block.is_smooth)
        return Coding(blocks, self.names[len(self.names) - sum(block.width for block in blocks) :])

    @cached_property
    def term_of_column(self) -> list[Term]:
        return [block.term for block in self.blocks for _ in range(block.width)]

    @property
    def cells(self) -> list[tuple[Subterm, tuple[int, ...]]]:
        return [(block, combination) for block in self.blocks for combination in block.combinations()]

    def matrix(self, values: Mapping[str, Values], rows: int) -> Floats:
        """Rows by columns. A missing value, or a code under 0, gives NaN."""
        columns = np.empty((len(self.names), rows))
        start = 0
        for block in self.blocks:
            block.fill(columns[start : start + block.width], values)
            start += block.width
        return columns.T

    def centred_shares(self, values: Mapping[str, Values]) -> Floats:
        """How much shorter each column would be if its numeric variables were centred."""
        shares = {}
        for name in self.variables:
            numbers = values[name]
            if not isinstance(numbers, Labels):
                shares[name] = numbers.std(axis=0) / (np.sqrt((numbers**2).mean(axis=0)) + 1e-300)
        # A smooth's columns are no product of variables, and keep their length.
        cells = [zip(block.variables, columns, strict=False) for block, columns in self.cells]
        return np.array([prod(shares[name][column] for name, column in cell if name in shares) for cell in cells])


def _columns(values: Values, contrast: Floats | None) -> Floats:
    if not isinstance(values, Labels):
        return values.T
    assert contrast is not None
    for_negative_codes = np.full((contrast.shape[1], 2), np.nan)
    return np.column_stack([contrast.T, for_negative_codes]).take(values.codes, axis=1)


def evaluated_variables(terms: Sequence[Term]) -> list[str]:
    """The variables whose values these terms need, which for `contrasts(f)` is `f`."""
    return list(dict.fromkeys(read_contrasts(name).variable for name in variables_of(terms)))


def column_counts(terms: Sequence[Term], values: Mapping[str, Values]) -> list[int]:
    """At least how many columns each term has, found without building any contrast."""

    def width(name: str) -> int:
        call = read_contrasts(name)
        found = values[call.variable]
        if call.column is not None:
            return 1
        return len(found.levels) - 1 if isinstance(found, Labels) else found.shape[1]

    return [prod(map(width, term)) for term in terms]


def choose_coding(terms: Sequence[Term], values: Mapping[str, Values], double_bar: bool = False) -> Coding:
    """With `double_bar`, as in `(terms || group)`: no level of a factor without a given coding is singled out."""
    centres_factors = double_bar and () in terms
    factor = cache(partial(_factor, values, centres_factors))
    blocks = []
    names = []
    for layout in lay_out(terms, factors_among(values)):
        variables = tuple(read_contrasts(text).variable for text in layout.variables)
        contrasts: list[Floats | None] = []
        labels = []
        exchangeable = set()
        for text, name in zip(layout.variables, variables, strict=True):
            found = values[name]
            if isinstance(found, Labels) or text != name:
                matrix, suffixes = factor(text, text in layout.in_full)
                contrasts.append(matrix)
                if double_bar and _is_symmetric(values, centres_factors, text):
                    exchangeable.add(name)
            else:
                suffixes = [f"[{column}]" for column in range(found.shape[1])] if found.shape[1] > 1 else [""]
                contrasts.append(None)
            labels.append([variable_name(name) + suffix for suffix in suffixes])
        widths = tuple(map(len, labels))
        blocks.append(Subterm(layout.term, variables, tuple(contrasts), widths, frozenset(exchangeable)))
        # The first variable's columns vary fastest.
        names += [":".join(parts[::-1]) or "Intercept" for parts in product(*labels[::-1])]
    return Coding(tuple(blocks), tuple(names))


def _is_symmetric(values: Mapping[str, Values], centres_factors: bool, text: str) -> bool:
    """Whether a factor's contrasts are the centred orthonormal ones, which treat all its levels alike."""
    name = read_contrasts(text).variable
    return getattr(values[name], "contrast", None) is None and (text != name or centres_factors)


def _factor(values: Mapping[str, Values], centres_factors: bool, text: str, in_full: bool) -> Columns:
    name, column = read_contrasts(text)
    labels = values[name]
    if not isinstance(labels, Labels):
        raise FormulaError(f"{text} needs a factor, but {name} is numeric. Write contrasts(factor({name})).")
    if _is_symmetric(values, centres_factors, text) and not in_full:
        columns = orthonormal(level_names(labels.levels))
    else:
        columns = factor_columns(variable_name(name), labels, in_full)
    if column is None:
        return columns
    if not 1 <= column <= len(columns.suffixes):
        raise FormulaError(f"{text} is out of range: {name} has the contrasts 1 to {len(columns.suffixes)}.")
    return Columns(columns.matrix[:, [column - 1]], [columns.suffixes[column - 1]])


@dataclass(frozen=True)
class PatsyFactor:
    """A variable as patsy's protocol wants it."""

    text: str
    evaluate: Callable[[Any], Any] = field(compare=False)
    origin = None

    def name(self) -> str:
        return variable_name(self.text)

    def memorize_passes_needed(self, state: Any, environment: Any) -> int:
        return 0

    def eval(self, state: Any, data: Any) -> Any:
        return self.evaluate(data)


def design_info(
    coding: Coding, kept: Indices, levels: Mapping[str, pd.Index], evaluate: Callable[[str, Any], Any]
) -> patsy.DesignInfo:
    """`evaluate` gives a named variable's values in some data. With dropped columns or smooths, it has just names."""
    if len(kept) < len(coding.names) or coding.smooth_part.blocks:
        return patsy.DesignInfo([coding.names[column] for column in kept])
    factors = {name: PatsyFactor(name, partial(evaluate, name)) for name in coding.variables}
    infos = {}
    subterms: OrderedDict[patsy.Term, list[patsy.SubtermInfo]] = OrderedDict()
    for block in coding.blocks:
        matrices = {}
        for name, contrast, width in zip(block.variables, block.contrasts, block.widths, strict=True):
            factor = factors[name]
            if contrast is None:
                infos[factor] = patsy.FactorInfo(factor, "numerical", {}, num_columns=width)
            else:
                infos[factor] = patsy.FactorInfo(factor, "categorical", {}, categories=levels[name].tolist())
                matrices[factor] = patsy.ContrastMatrix(contrast, [f"[{column}]" for column in range(width)])
        subterm = patsy.SubtermInfo([factors[name] for name in block.variables], matrices, block.width)
        subterms.setdefault(patsy.Term([factors[name] for name in block.term]), []).append(subterm)
    return patsy.DesignInfo(list(coding.names), infos, subterms)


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
    cells = coding.cells
    for column, (block, parts) in enumerate(cells):
        own = zip(block.variables, parts, strict=True)
        distinct = [(name, part) for name, part in own if name not in block.exchangeable]
        shared.setdefault((block.term, *distinct) if block.exchangeable else (block.term, column), []).append(column)
    effects = []
    for columns in shared.values():
        name = _shared_name(*cells[columns[-1]]) if len(columns) > 1 else coding.names[columns[0]]
        effects.append(Effect(name, coding.term_of_column[columns[0]], tuple(columns)))
    return effects


def _shared_name(block: Subterm, parts: Sequence[int]) -> str:
    """The term's own name, with the number of the column of any variable whose columns have separate variances."""
    labels = []
    for name, width, part in zip(block.variables, block.widths, parts, strict=True):
        is_split = width > 1 and name not in block.exchangeable
        labels.append(variable_name(name) + (f"[{part}]" if is_split else ""))
    return ":".join(labels)


def centred_spellings(terms: Sequence[Term], values: Mapping[str, Values]) -> dict[str, str]:
    """How to write, about its centre, each covariate whose origin does not matter while the terms are correlated."""
    spellings = {}
    for name in variables_of(terms):
        numbers = values.get(name)
        if isinstance(numbers, np.ndarray) and has_free_origin(name, terms, factors_among(values)):
            spellings[name] = _about_its_centre(name, numbers)
    return {name: spelling for name, spelling in spellings.items() if spelling != name}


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
