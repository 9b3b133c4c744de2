"""The design that 0.1.0 made of a source. Its data passed that release's checks, so none is made again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ...design.assembly import Design, assemble
from ...design.coding.columns import choose_coding
from ...design.expressions.reading import Scope
from ...design.recipe import Recipe
from ...design.rows import FittedRows
from ...design.source import Component, Source
from ...design.tables.values import Labels, as_labels, as_predictor, is_missing, is_text
from ...design.terms import components
from ...design.terms.builder import Request, TermBuilder, Wanted, component_requests, parse_all
from ...design.terms.predictors import MEAN, Observations
from ...formula import Term, quote, variables_of
from ...support.types import Mask
from ..evaluator1 import earlier_variable, learn


def earlier_design(source: Source) -> Design:
    formulas = parse_all(source, has_smooths=False)
    formula = formulas.predictors[MEAN]
    columns = [quote(name) for name in (source.weights, source.offset, source.groups) if name]
    rows = _rows(source, variables_of([(formula.response, *formulas.variables, *columns)]))

    wanted: list[Wanted] = [*formulas.requests, *_component_requests(source, formulas.components, rows)]
    requests = [item for item in wanted if isinstance(item, Request)]
    coded = [*formula.fixed, *(term for request in requests for term in request.term.terms)]
    values = {text: as_predictor(text, rows.found[text]) for text in variables_of(coded)}
    factors = {text: found.without_unused() for text, found in values.items() if isinstance(found, Labels)}
    values |= factors
    for text in variables_of(request.term.group for request in requests):
        if text not in rows.variables:  # The column inside a component's C().
            rows.variables[text] = earlier_variable(text, rows.table, rows.scope)
            rows.found[text] = rows.variables[text].among(rows.table, rows.scope)[rows.fitted]
        _group(text, rows)
    builder = _EarlierBuilder(source, rows, values, wanted)
    levels = {text: found.levels for text, found in factors.items()}
    predictors = {MEAN: builder.predictor(MEAN, formula)}
    recipe = Recipe(
        formula, rows.scope, rows.variables, levels, predictors, source.weights, source.offset, text=source.formula
    )
    mark_factors(recipe)
    response = rows.numbers(formula.response, "The response")
    weights = rows.numbers(quote(source.weights), "Weights") if source.weights else None
    offsets = {MEAN: builder.offset(MEAN, formula)}
    observed = Observations(response, None, weights, values, builder.codes, builder.entries, offsets)
    return assemble(source, recipe, rows, observed)


def mark_factors(recipe: Recipe) -> dict[str, pd.Index]:
    """Tell the earlier variables of which the model uses only the labels. Gives the levels of every factor."""
    labels = dict(recipe.levels)
    for grouping in recipe.groupings.values():
        labels |= dict(zip(grouping.variables, grouping.levels, strict=False))
    codings = [recipe.fixed, *(part.coding for part in recipe.random_terms if part.coding)]
    numeric = {name for coding in codings for name in coding.variables} - set(recipe.levels)
    numeric |= {recipe.formula.response, *recipe.formula.offsets}
    for text, variable in recipe.variables.items():
        if variable.earlier is not None and text in labels and text not in numeric:
            recipe.variables[text] = replace(variable, earlier=variable.earlier | {"is_factor": True})
    return labels


def allowed_rows(rows_of: Source, variables: Mapping[str, Any]) -> Mask | None:
    """In a call without bar terms, rows with a gap in any column were dropped before anything was evaluated."""
    if not rows_of.patsy_meanings or any(variable.earlier["sees_missing"] for variable in variables.values()):
        return None
    columns = {name for variable in variables.values() for name in variable.expression.columns}
    return ~np.any([rows_of.table.missing(name) for name in columns], axis=0)


def _rows(source: Source, texts: list[str]) -> FittedRows:
    """The first of the `texts` is the response."""
    table = source.table
    scope = Scope(dict(source.outside), bool(source.patsy_meanings), meanings=1)
    variables: dict[str, Any] = {text: earlier_variable(text, table, scope) for text in texts}
    allowed = allowed_rows(source, variables)
    found = {}
    for text in texts:
        variables[text], found[text] = learn(variables[text], table, scope, allowed)
    if source.simulated is not None:
        found[texts[0]] = source.simulated
    missing = np.any([is_missing(values) for values in found.values()], axis=0)
    weightless = np.zeros(len(table), dtype=bool)
    if source.weights:
        weightless[~missing] = np.asarray(found[quote(source.weights)][~missing] == 0)
    if source.only is not None:
        missing |= ~source.only & ~weightless
    fitted = ~(missing | weightless)
    for text, values in found.items():
        is_plain_text = not isinstance(values, Labels) and is_text(values)
        found[text] = as_labels(values[fitted]) if is_plain_text else values[fitted]
    return FittedRows(table, scope, variables, found, fitted, int(missing.sum()), int(weightless.sum()))


def _group(text: str, rows: FittedRows) -> Labels:
    """It is entered in the rows' cache, where `FittedRows.group` then finds it without today's checks."""
    if text not in rows._groups:
        labels = as_labels(rows.found[text]).without_unused()
        if labels.categorical and rows.scope.patsy_meanings:
            labels = as_labels(labels.levels.to_numpy()[labels.codes])
        rows._groups[text] = labels
    return rows._groups[text]


def _component_requests(source: Source, formulas: Mapping[str, Sequence[Term]], rows: FittedRows) -> Iterator[Wanted]:
    """Today's, but for those that are evaluated within each group."""
    if source.groups is None:
        return
    groups = _group(quote(source.groups), rows)
    for name, terms in formulas.items():
        variables: list[Any] = [rows.variables[text] for text in variables_of(terms)]
        by_group = any(variable.earlier["learned"] or not variable.row_wise for variable in variables)
        if (by_group and len(groups.levels) > 1) or not components.has_plain_contrasts(terms, rows.found):
            yield name, _coded_by_group(name, terms, rows, groups)
        else:
            yield from component_requests(replace(source, components={}), {name: terms}, rows)
    yield from component_requests(source, {}, rows)


def _coded_by_group(name: str, terms: Sequence[Term], rows: FittedRows, groups: Labels) -> Component:
    variables: dict[str, Any] = {text: rows.variables[text] for text in variables_of(terms)}
    table = rows.fitted_table()
    blocks = []
    names = []
    for places in groups.rows_by_level():
        own = table.take(places)
        values = {text: as_predictor(text, learn(one, own, rows.scope, None)[1]) for text, one in variables.items()}
        coding = choose_coding(terms, values)
        blocks.append(coding.matrix(values, len(own)))
        names.append(coding.names)
    return components.from_blocks(name, blocks, names, groups)


class _EarlierBuilder(TermBuilder):
    def bar_term(self, request: Request, grouping: Any) -> Any:
        """`||` kept a factor's literal columns, and ar1 had no place for a column of zeros."""
        term = request.term
        if any(isinstance(self.values[name], Labels) for name in variables_of(term.terms)):
            term = replace(term, double_bar=False)
        coding = choose_coding(term.terms, self.values)
        is_free = len(coding.names) == 2 and term.structure in ("cs", "ar1") and not term.homogeneous
        structure = "us" if is_free else term.structure
        # Today's builder takes the columns of these two structures as they are, with no check of times.
        unchecked = replace(term, structure="us" if structure == "us" else "diag", double_bar=False)
        part = replace(super().bar_term(replace(request, term=unchecked), grouping), structure=structure, term=term)
        if structure != "ar1":
            return part
        kept = np.flatnonzero(coding.matrix(self.values, int(self.rows.fitted.sum())).any(axis=0))
        return replace(part, names=tuple(coding.names[column] for column in kept), kept=kept)
