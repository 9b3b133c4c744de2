"""From what the caller asked for to a checked design: evaluate the variables, choose their coding, and assemble."""

from dataclasses import replace

import numpy as np

from ..formula import Term, quote
from ..support import CrossedError, Floats, FormulaError, collected_notes, issue, limited_threads
from .assembly import Design, assemble, frequencies
from .expressions.variables import learn
from .recipe import Recipe
from .rows import ENDS, FittedRows, evaluate_rows, read_response
from .source import Source
from .tables.relatedness import precisions_of
from .tables.values import Labels
from .terms.builder import Formulas, check_levels, parse_all, term_builder
from .terms.predictors import MEAN, Observations
from .terms.times import read_residual

THREADED_ROWS = 20_000


def build_design(source: Source, beside: Term | None = None) -> Design:
    """The design, with its notes issued as warnings."""
    design = build_quietly(source, beside)
    issue(design.notes)
    return design


def build_quietly(source: Source, beside: Term | None = None) -> Design:
    """The design, whose `notes` are left for the caller to issue.

    With `beside`, those variables are evaluated too.
    """
    with limited_threads(large=len(source.table) > THREADED_ROWS), collected_notes() as notes:
        design = assemble(*evaluate(source, beside))
    for term in design.recipe.random_terms:
        if term.predictor == "nominal":
            raise FormulaError(f"Nominal effects are fixed, so the model cannot have {term}.")
        if term.predictor != MEAN and source.family is None:
            raise FormulaError(f"In mixedlm the dispersion is fixed. For {term}, use smc.mixedglm(..., 'gaussian').")
    for term in design.recipe.noise_terms.values():
        check_levels(term, len(design), source)
    return replace(design, notes=tuple(dict.fromkeys(notes)))


def evaluate(source: Source, beside: Term | None = None) -> tuple[Source, Recipe, FittedRows, Observations]:
    """The arguments of `assemble`: the source with its names bound, a recipe with all its columns, and the values."""
    if source.is_outdated:
        raise CrossedError("This model's rows or columns were made from another's, so it cannot be built again.")
    formulas = parse_all(source)
    # A source that was built before may have lost a factor that it names.
    is_new = source.patsy_meanings is None
    source, rows, formulas = _evaluate_variables(source, formulas, beside or ())
    response = read_response(source, formulas.predictors[MEAN].response, rows)
    if source.simulated is not None:
        response = replace(response, values=source.simulated[rows.fitted])

    weights = _weights(source, rows)
    counts = frequencies(weights, response, source.family, bool(source.submodels))
    builder = term_builder(source, formulas, rows)
    values = builder.values if response.ends is None else builder.values | {ENDS: response.ends}
    predictors = {name: builder.predictor(name, formula, counts) for name, formula in formulas.predictors.items()}
    names = [grouping.name for grouping in builder.groupings.values()]
    for name in source.covariances if is_new else ():
        if name not in names:
            raise CrossedError(f"covariances names {name!r}, but the grouping factors of the random terms are {names}.")
    residual, residual_rows = read_residual(formulas.residual, rows) if formulas.residual else (None, None)

    recipe = Recipe(
        formula=formulas.predictors[MEAN],
        scope=rows.scope,
        variables=rows.variables,
        levels={text: found.levels for text, found in values.items() if isinstance(found, Labels)},
        predictors=predictors,
        weights=source.weights,
        offset=source.offset,
        family=source.family,
        link=source.link,
        fixed_dispersion=source.fixed_dispersion,
        own_family=source.own_family,
        response_form=response.form,
        response_levels=response.levels,
        residual=residual,
        text=source.formula,
        variances=source.variances,
    )
    offsets = {name: builder.offset(name, formula) for name, formula in formulas.predictors.items()}
    observed = Observations(
        response.values, response.trials, weights, values, builder.codes, builder.entries, offsets, residual_rows
    )
    return source, recipe, rows, observed


def _weights(source: Source, rows: FittedRows) -> Floats | None:
    """Known sampling variances are the inverses of weights, beside a σ² of 1."""
    if source.variances is None:
        return rows.numbers(quote(source.weights), "Weights") if source.weights else None
    for name in ("weights", "residual", "dispersion"):
        if name in source.submodels or getattr(source, name, None):
            raise CrossedError(
                f"variances= gives the residuals' whole covariance, so it cannot go with {name}=. Give correlated "
                "sampling errors as a matrix, and model the true effects with random terms, such as "
                "us(0 + outcome | study) or diag(0 + group | study)."
            )
    return precisions_of(rows.numbers(quote(source.variances), "Sampling variances"), rows.table.index[rows.fitted])


def _evaluate_variables(source: Source, formulas: Formulas, beside: Term) -> tuple[Source, FittedRows, Formulas]:
    mean = formulas.predictors[MEAN]
    if source.patsy_meanings is None:
        is_stock_call = source.groups is not None and not (mean.random or mean.smooths)
        source = replace(source, patsy_meanings=is_stock_call and source.is_plain_linear)
    source = replace(source, table=source.table.copy())
    texts = [mean.response] if source.has_response else []
    columns = (source.weights, source.offset, source.groups, source.variances, source.sampling_places)
    arguments = [quote(column) for column in columns if column]
    texts += [*formulas.variables, *beside, *arguments]
    only = source.only
    if source.simulated is not None:
        is_simulated = ~np.isnan(source.simulated)
        only = is_simulated if only is None else only & is_simulated
    weights = quote(source.weights) if source.weights else None
    rows = evaluate_rows(replace(source, simulated=None, only=only), texts, weights)
    for text in formulas.further_variables(rows):
        if text not in rows.variables:
            expression = rows.scope.read(text, rows.table, source.outside)
            rows.variables[text], found = learn(expression, rows.table, rows.scope, None)
            rows.found[text] = found[rows.fitted]
    formulas = formulas.with_smooths(rows, source.outside)
    return replace(source, outside=rows.scope.names), rows, formulas
