"""statsmodels' variance components: columns that are coded within each group, and share one variance."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import product

import numpy as np
import pandas as pd
from scipy import sparse

from ...formula import INTERCEPT, BarTerm, Term, variable_name, variables_of
from ...support import DataError, Floats, Indices
from ..coding.columns import SubtermPlan, choose_coding, lay_out
from ..expressions.reading import Expression
from ..expressions.variables import Variable, learn
from ..rows import FittedRows
from ..source import Component
from ..tables.table import Table
from ..tables.values import Labels, Values, as_predictor, check_finite, combine, factors_among
from .groupings import Grouping
from .predictors import GroupedTerm


def as_random_term(terms: Sequence[Term], values: Mapping[str, Values], group: Term) -> BarTerm | None:
    """The bar term that equals a component such as `0 + C(item)` or `0 + C(item):x`, if there is one."""
    if len(terms) > 1:
        return None
    factors = tuple(name for name in terms[0] if isinstance(values[name], Labels))
    slope = tuple(name for name in terms[0] if name not in factors)
    wide = any(np.shape(values[name])[1] > 1 for name in slope)  # type: ignore[arg-type]
    if wide or not (group or factors):
        return None
    return BarTerm((slope or INTERCEPT,), tuple(dict.fromkeys(group + factors)))


def has_plain_contrasts(terms: Sequence[Term], values: Mapping[str, Values]) -> bool:
    return all(getattr(values[name], "contrast", None) is None for term in terms for name in term)


def column_names(variables: Term, levels: Mapping[str, pd.Index], suffixes: Mapping[str, str], count: int) -> pd.Index:
    """patsy's names for `count` columns, from each factor's level in each; `suffixes` go with the other variables."""
    parts = []
    for name in variables:
        suffix = suffixes.get(name, "")
        if name in levels:
            texts = np.array([str(level) for level in levels[name].tolist()], dtype=object)
            parts.append(f"{variable_name(name)}[{suffix}" + texts + "]")
        else:
            parts.append(np.full(count, variable_name(name) + suffix, dtype=object))
    return pd.Index(reduce(lambda left, right: left + ":" + right, parts or [np.full(count, "Intercept")]))


def treatment_coded(terms: Sequence[Term], values: Mapping[str, Values], groups: Labels) -> Component:
    """Any component with default contrasts, for all groups at once."""
    layouts = lay_out(terms, factors_among(values))
    pieces = [piece for layout in layouts for piece in _block_columns(layout, values, groups)]
    first, *others = pieces
    return Component(
        sparse.hstack([piece.matrix for piece in pieces], format="csr"),
        first.groups.append([piece.groups for piece in others]),
        first.names.append([piece.names for piece in others]),
    )


def _block_columns(layout: SubtermPlan, values: Mapping[str, Values], groups: Labels) -> Iterator[Component]:
    """For each product of the numeric variables' columns, a column for each cell of the group and the factors."""
    factors = {name: found for name in layout.variables if isinstance(found := values[name], Labels)}
    numeric = {name: found for name in layout.variables if not isinstance(found := values[name], Labels)}
    by_contrasts = [name for name in factors if name not in layout.in_full]
    is_coded = np.ones(len(groups.codes), dtype=bool)
    for name in by_contrasts:
        is_coded &= factors[name].codes != _reference_codes(factors[name], groups)
    rows = np.flatnonzero(is_coded)
    codes, cells = combine([groups[rows], *(labels[rows] for labels in factors.values())])
    levels = {name: factors[name].levels[cell] for name, cell in zip(factors, cells.T[1:], strict=True)}

    # The first variable's columns vary fastest.
    last_first = list(numeric)[::-1]
    for columns in product(*(range(numeric[name].shape[1]) for name in last_first)):
        entries = np.ones(len(rows))
        suffixes = dict.fromkeys(by_contrasts, "T.")
        for name, column in zip(last_first, columns, strict=True):
            entries *= numeric[name][rows, column]
            suffixes[name] = f"[{column}]" if numeric[name].shape[1] > 1 else ""
        matrix = sparse.csr_array((entries, (rows, codes)), shape=(len(is_coded), len(cells)))
        names = column_names(layout.variables, levels, suffixes, len(cells))
        yield Component(matrix, groups.levels[cells[:, 0]], names)


def _reference_codes(labels: Labels, groups: Labels) -> Indices | int:
    """patsy finds a plain column's levels in each group, so each group has its own first level."""
    if labels.categorical:
        return 0
    first = np.full(len(groups.levels), len(labels.levels))
    np.minimum.at(first, groups.codes, labels.codes)
    return first[groups.codes]


def from_blocks(name: str, blocks: Sequence[Floats], names: Sequence[Sequence[str]], groups: Labels) -> Component:
    """From one matrix for each group, as a `VCSpec` holds them."""
    if [block.shape[0] for block in blocks] != np.bincount(groups.codes).tolist():
        raise DataError(f"The variance component {name!r} needs one matrix for each group, with that group's rows.")
    by_group = sparse.block_diag([sparse.coo_array(block) for block in blocks], format="csr", dtype=float)
    matrix = sparse.csr_array(by_group)[np.argsort(np.argsort(groups.codes, kind="stable"))]
    owners = groups.levels.repeat([block.shape[1] for block in blocks])
    return Component(matrix, owners, pd.Index([str(label) for labels in names for label in labels]))


def memberships(matrix: sparse.csr_array, padding: Indices) -> tuple[Indices, Floats]:
    """Each row's nonzero columns and values. Shorter rows get zeros on their first column, or on their `padding`."""
    counts = np.diff(matrix.indptr)
    slots = np.arange(counts.max())
    used = slots < counts[:, None]
    places = np.minimum(matrix.indptr[:-1, None] + slots * used, matrix.nnz - 1)
    return np.where(used[:, :1], matrix.indices[places], padding[:, None]), matrix.data[places] * used


def component_part(name: str, component: Component, groups: Labels) -> tuple[GroupedTerm, Indices, Floats]:
    """A part whose levels are the component's columns that are not all zero, with each row's codes and values."""
    matrix = component.matrix.copy()
    matrix.eliminate_zeros()
    check_finite(f"The variance component {name!r}", np.where(np.isnan(matrix.data), np.inf, matrix.data))
    used = np.flatnonzero(np.bincount(matrix.indices, minlength=matrix.shape[1]))
    if not len(used):
        raise DataError(f"The variance component {name!r} has no columns, or only zeros.")
    owners = groups.levels.get_indexer(component.groups[used])
    padding = np.zeros(len(groups.levels), dtype=int)
    padding[owners] = np.arange(len(used))
    codes, values = memberships(matrix[:, used], padding[groups.codes])
    columns, labels = pd.factorize(component.names[used])
    grouping = Grouping(name, (), (groups.levels, labels), np.column_stack([owners, columns]))
    names = ("Intercept" if values.shape[1] == 1 and (values == 1).all() else name,)
    return GroupedTerm(grouping, names, "us", False, None, None, np.arange(1), "vc", name), codes, values


def _names_levels(expression: Expression) -> bool:
    """Whether it gives numbers to a factor's levels, which it must do alike in groups that lack some of them."""
    return any(name in ("dummy", "coded") for name, _ in expression.names)


def differs_by_group(variable: Variable) -> bool:
    """Whether statsmodels, which evaluates a component within each group, would give a variable other values."""
    return bool(variable.state or not variable.row_wise) and not _names_levels(variable.expression)


def coded_by_group(terms: Sequence[Term], rows: FittedRows, groups: Labels) -> tuple[list[Floats], list[list[str]]]:
    """Each group's matrix and column names, from evaluating the formula on that group alone, as statsmodels does."""
    table = rows.fitted_table()
    used = {name: rows.variables[name].expression for name in variables_of(terms)}
    overall = {name: learn(used[name], table, rows.scope, None)[1] for name in used if _names_levels(used[name])}
    blocks = []
    names = []
    for places in groups.rows_by_level():
        own = Table.of(places, {column: table[column][places] for one in used.values() for column in one.columns})
        values = {}
        for name, expression in used.items():
            found = overall[name][places] if name in overall else learn(expression, own, rows.scope, None)[1]
            values[name] = as_predictor(name, found)
        coding = choose_coding(terms, values)
        blocks.append(coding.matrix(values, len(places)))
        names.append(list(coding.names))
    return blocks, names
