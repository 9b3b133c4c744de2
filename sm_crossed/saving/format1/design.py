"""The design that 0.1.0 made of a source, and which of its faults touched that.

Its data passed that release's checks, so none is made again. Each cause is a sentence for the warning.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ...design import Component, FittedRows, Recipe, Scope, Source, Table
from ...design.assembly import Design, assemble
from ...design.coding.columns import Coding, choose_coding
from ...design.expressions import variables as today
from ...design.tables.values import Labels, are_same, as_labels, as_predictor, is_missing, is_numeric, is_text
from ...design.terms import components
from ...design.terms.builder import Request, TermBuilder, Wanted, component_requests, parse_all
from ...design.terms.predictors import MEAN, Observations
from ...fit.estimates import Estimates
from ...formula import INTERCEPT, Term, quote, variable_name, variables_of
from ...support import CrossedError, Mask, collected_notes
from ..evaluator1 import EarlierVariable, earlier_variable, learn, probed_rows
from ..evaluator1.functions import is_read_alike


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


SECONDS_IN_A_DAY = 86_400
# The first pattern that a term's text has explains why its values have changed.
_FAULTS = {
    r"\bp(min|max)\(.*,.*,": "pmin and pmax ignored a third argument",
    r"\b[pq]logis\(.*,": "plogis and qlogis ignored a second argument",
    r"\bas\.(numeric|integer)\((factor|ordered)\(": "factor() kept levels that no row has",
    r"\bas\.(numeric|integer)\(": "as.numeric counted dates in their storage unit, and levels in its own way",
    r"(\bc\(.*\)|\d: ?\d+) *[-+*]|[-+*] *(c\(|\d+: ?\d)": "arithmetic on c() or a:b joined or repeated lists",
    r"\bround\(": "round differed from R's at ties",
}


def _fault_in(variable: EarlierVariable, has_gaps: bool) -> str:
    reasons = [reason for pattern, reason in _FAULTS.items() if re.search(pattern, variable.expression.text)]
    if has_gaps:
        reasons.append("it was evaluated only on the rows that had all of its columns")
    return reasons[0] if reasons else "a function or operator in it has been corrected"


def adopt_todays_variables(design: Design, todays: Design | None) -> list[str]:
    """Give the design today's variable wherever that has the same values. Gives the causes where it has not."""
    rows = design.rows
    allowed = allowed_rows(design.source, rows.variables)
    # A row that only today's meanings keep shows a difference too.
    compared = rows.fitted if todays is None else rows.fitted | todays.rows.fitted
    causes = []
    for text, earlier in list(rows.variables.items()):
        assert isinstance(earlier, EarlierVariable)
        variable, cause = _compared(earlier, rows.table, rows.scope, allowed, compared)
        causes += [cause] if cause else []
        if variable and all(is_read_alike(rows.table[name]) for name in earlier.expression.columns):
            rows.variables[text] = variable
    return causes


def _compared(
    earlier: EarlierVariable, table: Table, scope: Scope, allowed: Mask | None, compared: Mask
) -> tuple[today.Variable | None, str | None]:
    """Today's variable if it can stand in for the earlier one, and the cause if their numbers differ."""
    values = learn(earlier, table, scope, allowed)[1]
    try:
        expression = scope.read(earlier.expression.text, table, dict(scope.names))
        variable, found = today.learn(expression, table, scope, allowed)
    except CrossedError as error:
        return None, f"{earlier.name} is now refused. {error}"
    if not are_same(values[compared], found[compared]):
        if _are_relabelled(values[compared], found[compared]):
            return None, None
        has_gaps = any(table.missing(name).any() for name in earlier.expression.columns)
        return None, f"{earlier.name} now has other values: {_fault_in(earlier, has_gaps)}."
    single_rows: Any = probed_rows(earlier, table, values)[0][:, None] if earlier.row_wise else []
    # To refuse a row is not to mislead.
    if any(earlier.repeats(values, table, scope, row) is False for row in single_rows):
        return None, f"{earlier.name} depends on the other rows, so its predictions for new rows are wrong."
    if earlier.row_wise and not variable.row_wise:
        return None, f"{earlier.name} depends on the other rows, so its predictions for new rows may be wrong."
    return variable, None


def _are_relabelled(first: Any, second: Any) -> bool:
    """Whether two factors put the rows in the same levels, in the same order."""
    if is_numeric(first) or is_numeric(second):
        return False
    return np.array_equal(as_labels(first).without_unused().codes, as_labels(second).without_unused().codes)


def coding_causes(recipe: Recipe, coding: Coding) -> Iterator[str]:
    """Those that the saved matrices of contrasts show."""
    for block in coding.blocks:
        for text, matrix in zip(block.variables, block.contrasts, strict=True):
            is_from_r = "contr." in text
            if matrix is None or not (is_from_r or (not recipe.scope.patsy_meanings and _has_matrix(text, recipe))):
                continue
            name = variable_name(text)
            levels, columns = matrix.shape
            if columns < levels - 1:
                yield f"{name} had too few contrasts, and was not completed as in R."
            elif _is_in_full(text, block.term, coding, matrix) and not np.array_equal(matrix, np.eye(levels)):
                yield f"{name} kept its contrasts where R codes a factor by indicators."


def _has_matrix(text: str, recipe: Recipe) -> bool:
    names = (recipe.scope.names.get(name) for name in recipe.variables[text].expression.callers_names)
    is_named = any(isinstance(value, list | np.ndarray) and np.ndim(value) == 2 for value in names)
    return is_named or bool(re.search(r", *(contrast *= *)?(np\.\w+\()?\[\[", text))


def _is_in_full(text: str, term: tuple[str, ...], coding: Coding, matrix: np.ndarray) -> bool:
    """A bare matrix kept its shape there, so that is told by the lack of the term without the factor."""
    margin = set(term) - {text}
    others = [set(block.term) for block in coding.blocks if text not in block.term]
    return matrix.shape[0] == matrix.shape[1] or not any(other >= margin for other in others)


def double_bar_causes(recipe: Recipe) -> Iterator[str]:
    for part in recipe.random_terms:
        if part.origin != "bar" or part.structure != "diag" or part.homogeneous or not part.term or not part.coding:
            continue
        uncoded = [text for text in part.coding.variables if text in recipe.levels and not re.match(r"C\(.*,", text)]
        if uncoded and INTERCEPT in part.term.terms:
            yield (
                f"|| gave each dummy of {variable_name(uncoded[0])} its own variance by {part.grouping.name}, "
                "so the tests depend on the reference level."
            )


def design_causes(design: Design, todays: Design) -> Iterator[str]:
    """For variables whose values have not changed."""
    recipe = design.recipe
    if not are_same(design.fixed, todays.fixed):
        yield from list(coding_causes(recipe, recipe.fixed)) or ["The fixed effects are now coded otherwise."]
    triples = zip(recipe.random_terms, design.random_rows, todays.random_rows, strict=True)
    for part, rows, todays_rows in triples:
        # Today's term may end in columns of zeros, for times that it can forecast.
        within, ahead = np.hsplit(todays_rows.values, [rows.values.shape[1]])
        if are_same(rows.values, within) and not ahead.any():
            continue
        found = [*double_bar_causes(recipe.with_mean(random=(part,)))]
        found += coding_causes(recipe, part.coding) if part.coding else []
        if part.structure == "ar1" or (part.term and part.term.structure == "ar1"):
            found = found or [f"{part} gave no place in time to a level that has no rows."]
        yield from found or [f"The columns of {part} are now coded otherwise."]


def causes_without_rows(recipe: Recipe, estimates: Estimates | None) -> Iterator[str]:
    """What the recipe shows, and what made-up numbers show of each term."""
    for coding in [recipe.fixed, *(part.coding for part in recipe.random_terms if part.coding)]:
        yield from coding_causes(recipe, coding)
    yield from double_bar_causes(recipe)
    has_gaps = bool(estimates and estimates.missing) and not recipe.scope.patsy_meanings
    for text, variable in recipe.variables.items():
        if not isinstance(variable, EarlierVariable) or variable.expression.is_column:
            continue
        if re.search(r"\bcontr\.\w+\(['\"]", text):
            yield f"{variable.name} is now refused: the level in its contrasts was ignored."
        elif _differs_on_made_up_rows(variable, recipe.scope, has_gaps=False):
            yield f"{variable.name} now has other values: {_fault_in(variable, False)}."
        elif has_gaps and _differs_on_made_up_rows(variable, recipe.scope, has_gaps=True):
            yield f"{variable.name} may now have other values: {_fault_in(variable, True)}."
        elif variable.converts_numbers and estimates and _sd_of(text, recipe, estimates) > SECONDS_IN_A_DAY:
            yield f"{variable.name} may now have other values: as.numeric counted dates in their storage unit."
    for grouping in recipe.groupings.values():
        if any(levels.dtype.kind == "f" and not is_read_alike(levels) for levels in grouping.levels):
            yield f"The ids of {grouping.name} were read as floats, which cannot keep such long ones apart."


def _differs_on_made_up_rows(earlier: EarlierVariable, scope: Scope, has_gaps: bool) -> bool:
    """On measurements and on small whole numbers. A term that needs other types of column shows nothing."""
    generator = np.random.default_rng(0)
    for draw in (generator.uniform, generator.integers):
        columns = {name: draw(0, 9, 60) for name in earlier.expression.columns}
        if has_gaps:
            columns = {name: np.where(generator.random(60) < 0.15, np.nan, x) for name, x in columns.items()}
        table = Table.of(range(60), columns)
        try:
            with collected_notes():
                values = learn(earlier, table, scope, None)[1]
                found = today.learn(earlier.expression, table, scope, None)[1]
        except CrossedError:
            continue
        is_comparable = isinstance(values, Labels) == isinstance(found, Labels) and not is_missing(values).all()
        if is_comparable and not (are_same(values, found) or _are_relabelled(values, found)):
            return True
    return False


def _sd_of(text: str, recipe: Recipe, estimates: Estimates) -> float:
    """That of a main effect's column about the earlier columns, from the basis. It is 0 if the model has none."""
    if (text,) not in recipe.owners:
        return 0.0
    column = recipe.owners.index((text,))
    return float(1 / abs(estimates.transform[column, column]) / np.sqrt(estimates.rows))
