"""From what the caller asked for to a checked design."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from ..formula import INTERCEPT, Formula, RandomTerm, Term, parse, parse_terms, quote, term_name, variables_of
from ..support import limits
from ..support.arrays import Floats, Indices
from ..support.basis import Basis, orthonormalise
from ..support.errors import CrossedError, DataError, FormulaError, IdentifiabilityWarning, warn
from ..support.record import record
from ..support.threads import limited_threads
from .coding import Coding, choose_coding, column_counts
from .components import component_part
from .expressions.variables import learn
from .parts import PartBuilder, PartRows, Request, check_levels, component_requests, grouped_column
from .recipe import Grouping, RandomPart, Recipe
from .rows import Rows, evaluate_rows
from .source import Component, Source
from .tables.labels import Labels, examples
from .tables.values import Values

THREADED_ROWS = 20_000


@record
class Design:
    """The fitted rows' arrays. `root_weights` are the square roots of `weights` over their mean."""

    source: Source
    recipe: Recipe
    rows: Rows
    values: dict[str, Values]
    response: Floats
    offset: Floats | None
    weights: Floats | None
    root_weights: Floats | None
    fixed: Floats
    basis: Basis
    parts: tuple[PartRows, ...]

    def __len__(self) -> int:
        return len(self.response)

    @cached_property
    def index(self) -> pd.Index:
        return self.rows.table.index[self.rows.fitted] if len(self) < len(self.rows.table) else self.rows.table.index

    @property
    def offset_or_zero(self) -> Floats:
        return np.zeros(len(self)) if self.offset is None else self.offset

    @property
    def roots_or_one(self) -> Floats:
        return np.ones(len(self)) if self.root_weights is None else self.root_weights

    @property
    def net_response(self) -> Floats:
        return self.response if self.offset is None else self.response - self.offset

    @property
    def mean_weight(self) -> float:
        return 1.0 if self.weights is None else float(self.weights.mean())

    def codes_of(self, grouping: Grouping) -> Indices:
        """Each row's level of a factor."""
        codes = self.parts[[part.grouping for part in self.recipe.parts].index(grouping)].codes
        if codes.shape[1] > 1:
            raise CrossedError(f"The variance component {grouping.name!r} has arbitrary columns, and so no groups.")
        return codes[:, 0]

    def with_fixed(self, terms: Sequence[Term]) -> "Design":
        """With some of the fixed terms. Only for a deviance and variances: `recipe` still describes the old columns."""
        coding = choose_coding(terms, self.values)
        fixed = coding.matrix(self.values, len(self))
        basis = orthonormalise(fixed, self.root_weights, lambda: coding.centred_shares(self.values))
        return replace(self, fixed=fixed[:, basis.kept], basis=basis)

    def with_parts(self, parts: Sequence[tuple[RandomPart, PartRows]]) -> "Design":
        recipe = replace(self.recipe, parts=tuple(part for part, _ in parts))
        return replace(self, recipe=recipe, parts=tuple(rows for _, rows in parts))


def build_design(source: Source, beside: Term | None = None) -> Design:
    """With `beside`, those variables are evaluated too, and the model needs no random term."""
    with limited_threads(large=len(source.table) > THREADED_ROWS):
        return _build(source, beside)


def _build(source: Source, beside: Term | None) -> Design:
    formula = parse(source.formula)
    requests, vc_terms = _requests(source, formula)
    if beside is None and not (requests or vc_terms or source.components):
        raise FormulaError(
            f"{source.formula!r} has no random term. Add one, such as (1 | subject), or pass groups=. "
            "For a model without random effects, use statsmodels' ols."
        )
    patsy_meanings = not formula.random if source.patsy_meanings is None else source.patsy_meanings
    source = replace(source, table=source.table.copy(), patsy_meanings=patsy_meanings)
    weights_text, offset_text, groups_text = (
        name and quote(name) for name in (source.weights, source.offset, source.groups)
    )
    texts = [formula.response, *variables_of(formula.fixed), *formula.offsets, *(beside or ())]
    texts += [text for request in requests for text in variables_of((*request.term.terms, request.term.group))]
    texts += [text for terms in vc_terms.values() for text in variables_of(terms)]
    rows = evaluate_rows(
        source, [*texts, *filter(None, (weights_text, offset_text, groups_text))], weights_text, patsy_meanings
    )
    source = replace(source, outside=rows.scope.names)

    response = rows.numbers(formula.response, "The response")
    if np.ptp(response) == 0:
        raise DataError(
            f"The response {formula.response} is {response[0]:g} in every fitted row: there is nothing to explain."
        )
    offsets = [rows.numbers(text, "An offset") for text in (*formula.offsets, offset_text) if text]
    weights = rows.numbers(weights_text, "Weights") if weights_text else None
    root_weights = None if weights is None else np.sqrt(weights / weights.mean())

    _add_grouped_columns(vc_terms, rows)
    wanted = [*requests, *(component_requests(source, vc_terms, rows) if source.groups else ())]
    term_lists = [formula.fixed, *(item.term.terms for item in wanted if isinstance(item, Request))]
    values = {text: rows.predictor(text) for text in variables_of([term for terms in term_lists for term in terms])}
    _check_widths(term_lists, values, len(response))
    coding, *codings = (choose_coding(terms, values) for terms in term_lists)
    fixed, basis = _fixed_part(coding, values, len(response), root_weights)

    parts = _random_parts(source, PartBuilder(rows, values, root_weights), wanted, codings)
    levels = {text: found.levels for text, found in values.items() if isinstance(found, Labels)}
    recipe = Recipe(
        formula,
        rows.scope,
        rows.variables,
        levels,
        coding,
        basis.kept,
        basis.null_space,
        source.weights,
        source.offset,
        (),
    )
    offset = np.sum(offsets, axis=0) if offsets else None
    return Design(source, recipe, rows, values, response, offset, weights, root_weights, fixed, basis, ()).with_parts(
        parts
    )


def _random_parts(
    source: Source, builder: PartBuilder, wanted: Sequence[Request | tuple[str, Component]], codings: Sequence[Coding]
) -> list[tuple[RandomPart, PartRows]]:
    """`codings` has one for each request among the `wanted`."""
    requests = [item for item in wanted if isinstance(item, Request)]
    # A factor takes its name from its intercept's component.
    for request in sorted(requests, key=lambda request: INTERCEPT not in request.term.terms):
        builder.factor(request)
    parts = []
    for item in wanted:
        if isinstance(item, Request):
            part, rows = builder.build(item, codings[requests.index(item)])
            if part.origin == "re" and source.re_names:
                part = replace(part, names=tuple(source.re_names[column] for column in part.kept))
        else:
            part, codes, entries = component_part(item[0], item[1], builder.rows.group(quote(str(source.groups))))
            rows = PartRows(codes, entries)
        check_levels(part, len(rows.codes), bool(source.vc_formula or source.components))
        parts.append((part, rows))
    return parts


def _requests(source: Source, formula: Formula) -> tuple[list[Request], dict[str, tuple[Term, ...]]]:
    """The bar terms and `re_formula`'s term, and the terms of each `vc_formula`."""
    requests = [Request(term) for term in formula.random]
    if source.groups is None:
        if source.re_formula is not None or source.vc_formula:
            raise FormulaError("re_formula and vc_formula need groups=. Or write the terms with bars: (1 + x | g).")
        return requests, {}
    default = "0" if source.vc_formula or source.components else "1"
    if terms := parse_terms(default if source.re_formula is None else source.re_formula):
        term = RandomTerm(terms, (quote(source.groups),))
        if any(term.identity == other.identity for other in formula.random):
            raise FormulaError(
                f"groups= adds the random term {term}, which the formula has already. Use one of the two."
            )
        requests.append(Request(term, "re", group_name=source.group_name))
    vc_terms = {name: parse_terms(text) for name, text in source.vc_formula.items()}
    if empty := [name for name, terms in vc_terms.items() if not terms]:
        raise FormulaError(f"The variance component {empty[0]!r} has no columns.")
    return requests, vc_terms


def _add_grouped_columns(vc_terms: Mapping[str, Sequence[Term]], rows: Rows) -> None:
    for text in (text for terms in vc_terms.values() for text in variables_of(terms)):
        if (column := grouped_column(text, rows)) not in rows.variables:
            rows.variables[column], found = learn(rows.scope.read(column, rows.table, {}), rows.table, rows.scope, None)
            rows.found[column] = found[rows.fitted]


def _check_widths(term_lists: Sequence[Sequence[Term]], values: Mapping[str, Values], rows: int) -> None:
    for position, terms in enumerate(term_lists):
        if counts := column_counts(terms, values):
            widest = f"{term_name(terms[counts.index(max(counts))])} alone has {max(counts):,}."
            subject, limit = (
                ("A random term", limits.RANDOM_COLUMNS) if position else ("The fixed part", limits.FIXED_COLUMNS)
            )
            limits.require_at_most(
                sum(counts), limit, subject, "or more columns", f"{widest} Is it meant as a grouping factor?"
            )
            limits.require_memory(4.0 * rows * sum(counts), f"{subject} has {sum(counts):,} columns; {widest}")


def _fixed_part(
    coding: Coding, values: Mapping[str, Values], rows: int, root_weights: Floats | None
) -> tuple[Floats, Basis]:
    limits.require_at_most(len(coding.names), limits.FIXED_COLUMNS, "The fixed part", "columns")
    fixed = coding.matrix(values, rows)
    basis = orthonormalise(fixed, root_weights, lambda: coding.centred_shares(values))
    if len(basis.kept) >= rows:
        raise DataError(
            f"{len(coding.names):,} fixed effects fit the {rows:,} rows exactly, leaving no variance to estimate."
        )
    if len(basis.kept) == len(coding.names):
        return fixed, basis
    dropped = [name for column, name in enumerate(coding.names) if column not in basis.kept]
    warn(
        f"Dropped {examples(dropped, 8)} from the fixed effects: the earlier columns determine "
        f"{'them' if dropped[1:] else 'it'}. Look for a duplicated predictor or an empty cell.",
        IdentifiabilityWarning,
    )
    return fixed[:, basis.kept], basis
