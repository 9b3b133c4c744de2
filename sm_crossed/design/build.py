"""From what the caller asked for to a checked design: evaluate the variables, choose their coding, and assemble."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..covariance.stationary import Autoregressive
from ..formula import (
    Term,
    quote,
    term_name,
    variable_name,
    variables_of,
)
from ..support import limits
from ..support.errors import CrossedError, collected_notes, issue
from ..support.limits import limited_threads
from ..support.types import Floats, Indices
from .assembly import Design, Observations, assemble, fixed_terms, whole_submodel, with_whole_fixed
from .coding.columns import choose_coding, column_counts, evaluated_variables
from .coding.contrasts import check_argument, with_contrast
from .expressions.variables import learn
from .recipe import Recipe
from .rows import FittedRows, evaluate_rows, read_response
from .source import Component, Source
from .tables.values import Labels, Values
from .terms.builder import (
    Formulas,
    Request,
    check_has_random_part,
    check_levels,
    choose_part,
    component_requests,
    grouped_column,
    groupings_of,
    parse_all,
)
from .terms.components import component_part
from .terms.grouped import GroupedTerm
from .terms.groupings import membership_of
from .terms.times import check_not_mmrm_spelling, read_residual, time_factor, with_gaps

THREADED_ROWS = 20_000


def build_design(source: Source, beside: Term | None = None) -> Design:
    """The design, with its notes issued as warnings."""
    design = build_quietly(source, beside)
    issue(design.notes)
    return design


def build_quietly(source: Source, beside: Term | None = None) -> Design:
    """The design, whose `notes` are left for the caller to issue.

    With `beside`, those variables are evaluated too, and the model needs no random term.
    """
    with limited_threads(large=len(source.table) > THREADED_ROWS), collected_notes() as notes:
        design = assemble(*evaluate(source, beside))
    for part in design.recipe.parts:
        check_levels(part, len(design), source)
    return replace(design, notes=tuple(dict.fromkeys(notes)))


def evaluate(source: Source, beside: Term | None = None) -> tuple[Source, Recipe, FittedRows, Observations]:
    """The arguments of `assemble`: the source with its names bound, a recipe with all its columns, and the values."""
    if source.is_outdated:
        raise CrossedError("This model's rows or columns were made from another's, so it cannot be built again.")
    formulas = parse_all(source)
    if beside is None:
        check_has_random_part(source, formulas)
    is_new = source.is_new
    source, rows = _evaluate_variables(source, formulas, beside or ())
    response = read_response(source, formulas.main.response, rows)
    if source.simulated is not None:
        response = replace(response, values=source.simulated[rows.fitted])

    wanted: list[Request | tuple[str, Component]] = [*formulas.requests]
    if source.groups:
        wanted += component_requests(source, formulas.components, rows)
    values = _predictors(source, formulas, [item for item in wanted if isinstance(item, Request)], rows)
    parts, codes, entries = _random_parts(source, wanted, rows, values)
    if is_new:
        _check_covariances(source, parts)
    residual, residual_rows = read_residual(formulas.residual, rows) if formulas.residual else (None, None)

    recipe = Recipe(
        formula=formulas.main,
        scope=rows.scope,
        variables=rows.variables,
        levels={text: found.levels for text, found in values.items() if isinstance(found, Labels)},
        fixed=choose_coding((), values),
        kept=np.arange(0),
        null_space=np.empty((0, 0)),
        weights=source.weights,
        offset=source.offset,
        parts=tuple(parts),
        family=source.family,
        link=source.link,
        fixed_dispersion=source.fixed_dispersion,
        own_family=source.own_family,
        response_form=response.form,
        response_levels=response.levels,
        submodels={
            name: whole_submodel(choose_coding(terms, values), formulas.submodel_offsets[name])
            for name, terms in formulas.submodel_terms.items()
        },
        residual=residual,
        text=source.formula,
    )
    coding = choose_coding(fixed_terms(formulas.main.fixed, recipe.has_thresholds), values)
    observed = Observations(
        response=response.values,
        trials=response.trials,
        offset=_summed_offsets([*formulas.main.offsets, *_quoted(source.offset)], rows),
        weights=rows.numbers(quote(source.weights), "Weights") if source.weights else None,
        values=values,
        codes=codes,
        entries=entries,
        submodel_offsets={name: _summed_offsets(texts, rows) for name, texts in formulas.submodel_offsets.items()},
        residual=residual_rows,
    )
    return source, with_whole_fixed(recipe, coding), rows, observed


def _quoted(*columns: str | None) -> list[str]:
    return [quote(column) for column in columns if column]


def _evaluate_variables(source: Source, formulas: Formulas, beside: Term) -> tuple[Source, FittedRows]:
    patsy_meanings = source.patsy_meanings
    if patsy_meanings is None:
        patsy_meanings = source.is_plain_linear and not formulas.main.random
    source = replace(source, table=source.table.copy(), patsy_meanings=patsy_meanings)
    texts = [formulas.main.response] if source.has_response else []
    texts += [*formulas.variables, *beside, *_quoted(source.weights, source.offset, source.groups)]
    only = source.only
    if source.simulated is not None:
        is_simulated = ~np.isnan(source.simulated)
        only = is_simulated if only is None else only & is_simulated
    weights = quote(source.weights) if source.weights else None
    rows = evaluate_rows(replace(source, simulated=None, only=only), texts, weights, patsy_meanings)
    # These decide no row's place in the fit: the column inside a component's C(), and a member that has no weight.
    for text in variables_of(term for terms in formulas.components.values() for term in terms):
        _add_variable(grouped_column(text, rows), rows, source)
    for request in formulas.requests:
        membership = membership_of(request.term.group)
        for text in () if membership is None else membership.members:
            _add_variable(text, rows, source)
    return replace(source, outside=rows.scope.names), rows


def _add_variable(text: str, rows: FittedRows, source: Source) -> None:
    if text not in rows.variables:
        expression = rows.scope.read(text, rows.table, source.outside)
        rows.variables[text], found = learn(expression, rows.table, rows.scope, None)
        rows.found[text] = found[rows.fitted]


def _check_covariances(source: Source, parts: Sequence[GroupedTerm]) -> None:
    names = list(dict.fromkeys(part.grouping.name for part in parts if part.term is not None))
    for name in source.covariances:
        if name not in names:
            raise CrossedError(f"covariances names {name!r}, but the grouping factors of the random terms are {names}.")


def _summed_offsets(texts: Sequence[str], rows: FittedRows) -> Floats | None:
    return np.sum([rows.numbers(text, "An offset") for text in texts], axis=0) if texts else None


def _predictors(source: Source, formulas: Formulas, requests: Sequence[Request], rows: FittedRows) -> dict[str, Values]:
    """The values of every variable that is coded into columns, once it is known that those will fit in memory."""
    sized = [("The fixed part", formulas.main.fixed, limits.FIXED_COLUMNS)]
    sized += [("A random term", request.term.terms, limits.RANDOM_COLUMNS) for request in requests]
    sized += [(f"The {name} formula", terms, limits.FIXED_COLUMNS) for name, terms in formulas.submodel_terms.items()]
    all_terms = [term for _, terms, _ in sized for term in terms]
    values = _with_contrasts({text: rows.predictor(text) for text in evaluated_variables(all_terms)}, source, rows)
    for request in requests:
        check_not_mmrm_spelling(request.term, [text for text in values if isinstance(values[text], Labels)])
        name = time_factor(request.term, values)
        # A factor that is used as nothing but a time can be predicted at a level that has no rows.
        if name is not None and sum(name in evaluated_variables([term]) for term in all_terms) == 1:
            # In any other structure, a later time would need parameters of its own.
            forecasts = request.term.structure == Autoregressive.name and request.term.homogeneous
            values[name] = with_gaps(name, values[name], rows, forecasts)  # type: ignore[arg-type]
    for subject, terms, limit in sized:
        counts = column_counts(terms, values)
        if not counts:
            continue
        total = sum(counts)
        widest = f"{term_name(terms[counts.index(max(counts))])} alone has {max(counts):,}."
        limits.require_at_most(total, limit, subject, "or more columns", f"{widest} Is it meant as a grouping factor?")
        limits.require_memory(4.0 * len(rows.fitted) * total, f"{subject} has {total:,} columns; {widest}")
    return values


def _with_contrasts(values: dict[str, Values], source: Source, rows: FittedRows) -> dict[str, Values]:
    """The argument `contrasts` knows `factor(dose)` by that name, and also as `dose`."""
    coded = dict(values)
    factors = set()
    numbers = set()
    for text, found in values.items():
        columns = rows.variables[text].expression.columns
        names = [variable_name(text), *(columns if len(columns) == 1 else ())]
        if isinstance(found, Labels):
            coded[text] = with_contrast(found, names, source.contrasts, rows.scope.patsy_meanings)
            factors.update(names)
        else:
            numbers.add(variable_name(text))
    check_argument(source.contrasts, factors, numbers, source.table)
    return coded


def _random_parts(
    source: Source, wanted: Sequence[Request | tuple[str, Component]], rows: FittedRows, values: Mapping[str, Values]
) -> tuple[list[GroupedTerm], dict[str, Indices], dict[str, Floats]]:
    """The random terms, then the `codes` and `entries` of their `Observations`."""
    groupings = groupings_of([item for item in wanted if isinstance(item, Request)], rows, source)
    codes = {found.grouping.name: found.codes for found in groupings.values()}
    entries = {found.grouping.name: found.weights for found in groupings.values() if found.weights is not None}
    parts = []
    for item in wanted:
        if isinstance(item, Request):
            grouping = groupings[frozenset(item.term.group)].grouping
            part = choose_part(item, grouping, values, rows)
            if part.origin == "re" and source.re_names:
                part = replace(part, names=source.re_names)
        else:
            part, levels, numbers = component_part(*item, rows.group(quote(str(source.groups))))
            while part.grouping.name in codes:
                part = replace(part, grouping=replace(part.grouping, name=f"{part.grouping.name}_"))
            codes[part.grouping.name] = levels
            entries[part.grouping.name] = numbers
        parts.append(part)
    return parts, codes, entries
