"""Open the fits that release 0.1.0 saved: a record of format 1 as the contents of one of today's format.

Recipes, terms and stored fits are `built` under their saved names, so that `fields.py` alone follows their changes.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ...adapter.inwards import uncorrelated, without_correlations
from ...design import Component, Design, Recipe, Scope, Source, Table, Variable, build_quietly
from ...fit.estimates import Estimates
from ...fit.kind import Options
from ...kinds.linear.fit import LinearFit, fit_linear, restore_linear
from ...support import CrossedError, Note, collected_notes, errors
from ..evaluator1 import earlier_variable
from ..evaluator1.functions import is_read_alike, plain
from ..fields import for_new_rows, with_estimates
from ..format2 import unseen_row_causes
from ..names import find
from ..plain import built
from .design import adopt_todays_variables, causes_without_rows, design_causes, earlier_design, mark_factors

# Up to these sizes, a new search for the optimum adds little to the time that loading takes.
MOST_ROWS = 100_000
MOST_CROSSED_LEVELS = 500
# A fall in the deviance that is more than the optimiser's tolerance.
LEAST_GAIN = 0.01
Record = dict[str, Any]
_SOURCE = "formula groups re_formula vc_formula weights offset missing only simulated patsy_meanings re_names origin"
_PART = "names structure homogeneous kept origin component"


def migrated(record: Record) -> Record:
    fields = dict(record.get("estimates", {}))
    estimates = built("Estimates", eigenvalues=fields.pop("strengths"), **fields) if fields else None
    design = None
    with collected_notes():  # They were given when it was fitted.
        if "source" in record:
            design, causes = _design(_source(record["source"]))
            recipe = design.recipe
        else:
            recipe = _recipe(record["recipe"])
            causes = list(causes_without_rows(recipe, estimates))
            recipe = for_new_rows(recipe)
    contents = {
        "model": "CrossedLM",
        "recipe": recipe,
        "design": design,
        "origin": design.source.origin if design else record["origin"],
        "rows": len(design) if design else record["rows"],
        "witnesses": {},
        "use_sqrt": record["use_sqrt"],
        "reml": record["reml"],
        "missing_response": None,
        "model_cautions": _cautions(causes),
    }
    if estimates is None:
        return contents
    options = {"reml": record["reml"], "ddf": record["ddf"], "free": record["free"]}
    contents |= {"options": options, "hist": record["hist"], "cautions": (), "wrapped": False}
    if design is None:
        if record["uncorrelated"]:
            recipe = recipe.with_mean(random=tuple(map(without_correlations, recipe.random_terms)))
        kept = record["kept"]
        stored = built("StoredFit", stored=_stored(recipe, estimates, kept))
        return contents | {"fit": stored, "parameter_covariance": kept["parameter_covariance"]}
    fit = _fit(uncorrelated(design) if record["uncorrelated"] else design, estimates)
    return contents | {"fit": fit, "cautions": _missed_optimum(fit)}


def _cautions(causes: Iterable[str]) -> tuple[Note, ...]:
    listed = " ".join(dict.fromkeys(causes))
    message = (
        f"This was saved by release 0.1.0, and keeps the numbers that it had there, which came from a fault. {listed} "
        "Fit the model again, as with update(), for the right ones."
    )
    return (Note(message, errors.CrossedWarning),) if listed else ()


def _design(source: Source) -> tuple[Design, list[str]]:
    """The design that was fitted, and why the same call would now give another."""
    design = earlier_design(source)
    try:
        todays = build_quietly(source)
    except CrossedError as error:
        return design, adopt_todays_variables(design, None) or [f"The same call is now refused. {error}"]
    if smooths := todays.recipe.formula.smooths:
        refusal = f"{smooths[0]} was a column with no penalty, and is now a smooth."
        return design, adopt_todays_variables(design, None) or [refusal]
    causes = adopt_todays_variables(design, todays) or list(unseen_row_causes(design.rows, todays.rows))
    if not causes and np.array_equal(design.rows.fitted, todays.rows.fitted):
        causes = list(design_causes(design, todays))
    elif not causes:
        causes = ["Other rows are now dropped for missing values."]
    has_earlier_variables = any(variable.earlier for variable in design.recipe.variables.values())
    if causes or has_earlier_variables or _labels(design.recipe) != _labels(todays.recipe):
        return design, causes
    return todays, []


def _labels(recipe: Recipe) -> list[Any]:
    return [recipe.names, *((part.names, part.grouping.labels.tolist()) for part in recipe.random_terms)]


def _fit(design: Design, saved: Estimates) -> LinearFit:
    """The file has no witness but its deviance and coefficients, which the saved covariances must give again."""
    fixed_effects = saved.transform @ saved.coefficients
    sizes = [len(part.names) for part in design.recipe.random_terms]
    if [len(root) for root in saved.roots] == sizes and len(fixed_effects) == design.fixed.shape[1]:
        state = {"reml": saved.reml, "scale": saved.scale, "roots": saved.roots, "solver": "exact"}
        fit = restore_linear(design, state)
        ses = np.sqrt(np.vecdot(saved.transform @ saved.covariance, saved.transform))
        has_deviance = abs(fit.estimates.deviance - saved.deviance) < 1e-3 + 100 * fit.likelihood.rounding[0]
        if has_deviance and (abs(fit.fixed_effects - fixed_effects) <= 1e-3 * ses + 1e-9 * abs(fixed_effects)).all():
            with_estimates(fit, saved, fixed_effects)
            return fit
    raise CrossedError(
        "The saved rows no longer give the saved fit. One of the names that its formula uses must have changed "
        f"its meaning since: {list(design.recipe.scope.names)}."
    )


def _missed_optimum(fit: LinearFit) -> tuple[Note, ...]:
    estimates = fit.estimates
    crossed_levels = sum(sorted(map(len, fit.recipe.groupings.values()))[:-1])
    if not estimates.converged or estimates.rows > MOST_ROWS or crossed_levels > MOST_CROSSED_LEVELS:
        return ()
    try:
        best = fit_linear(fit.design, Options(solver="exact", reml=estimates.reml))
    except CrossedError:
        return ()
    gain = estimates.deviance - best.estimates.deviance
    if gain < LEAST_GAIN:
        return ()
    message = (
        "This fit was saved by release 0.1.0, and keeps the numbers that it had there, which stopped at a local "
        f"optimum: another has a deviance that is lower by {gain:.3g}. Fit the model again, as with update()."
    )
    return (Note(message, errors.ConvergenceWarning),)


def _stored(recipe: Recipe, estimates: Estimates, kept: Record) -> Any:
    variances = sum(part.covariance_structure.parameter_count for part in recipe.random_terms) + 1
    sensitivities = kept["sensitivities"].items()
    return built(
        "Stored",
        recipe=recipe,
        estimates=estimates,
        title=f"Linear mixed model fit by {'REML' if estimates.reml else 'maximum likelihood'}",
        fixed_effects=kept["fixed_effects"],
        modes=kept["modes"],
        residual_quantiles=kept["residual_quantiles"],
        residual_row=estimates.scale,
        response_model=built("IndependentNormal", scale=estimates.scale),
        parameter_count=len(recipe.names) + variances,
        notes=[Note(kept["identifiability"], errors.IdentifiabilityWarning)] if kept["identifiability"] else [],
        sensitivities={name.replace("_", "-"): built("Sensitivity", **fields) for name, fields in sensitivities},
        joint_covariance=estimates.covariance,
        flat=None,
    )


def _column(saved: Record) -> Any:
    match saved["kind"]:
        case "categorical":
            return pd.Categorical.from_codes(saved["codes"], _index(saved["levels"]), saved["ordered"])
        case "zoned":
            return pd.Series(saved["values"]).dt.tz_localize("UTC").dt.tz_convert(saved["zone"]).array
        case "labels":
            levels = pd.Series([*saved["levels"], None], dtype=object)
            if pd.api.types.infer_dtype(levels) in ("string", "period", "interval"):
                levels = levels.infer_objects()
            return plain(levels.iloc[saved["codes"]])
    return saved["values"]


def _index(saved: Record) -> pd.Index:
    if "range" in saved:
        return pd.RangeIndex(*saved["range"], name=saved["names"][0])
    index = pd.MultiIndex.from_arrays([_column(level) for level in saved["levels"]], names=saved["names"])
    return index if index.nlevels > 1 else index.get_level_values(0)


def _names(saved: dict[str, Record]) -> dict[str, Any]:
    names = {}
    for name, entry in saved.items():
        if "series" in entry:
            names[name] = pd.Series(_column(entry["series"]), _index(entry["index"]))
        else:
            names[name] = entry["value"] if "value" in entry else find(name, **entry)
    return names


def _source(saved: Record) -> Source:
    index = _index(saved["index"])
    columns = {name: _column(column) for name, column in saved["columns"].items()}
    components = {}
    for name, component in saved["components"].items():
        names = _index(component["names"])
        matrix = sparse.csr_array(component["entries"], (len(index), len(names)))
        components[name] = Component(matrix, _index(component["groups"]), names)
    return Source(
        table=Table.of(index, columns),
        subset=np.arange(len(index)) if saved["is_subset"] else None,
        is_cut=saved["is_subset"],
        outside=_names(saved["names"]),
        components=components,
        **{name: saved[name] for name in _SOURCE.split()},
    )


def _coding(saved: Record) -> Any:
    return built("Coding", blocks=tuple(built("Block", **block) for block in saved["blocks"]), names=saved["names"])


def _term(saved: Record, factors: dict[str, pd.Index]) -> Any:
    """`diag` and `||` were one, and they still are for numeric columns."""
    has_factor = any(name in factors for term in saved["terms"] for name in term)
    double_bar = saved["structure"] == "diag" and not (has_factor or saved["homogeneous"])
    return built("RandomTerm", **saved, double_bar=double_bar)


def _recipe(saved: Record) -> Recipe:
    scope = Scope(_names(saved["names"]), saved["patsy_meanings"], meanings=1)
    levels = {text: _index(index) for text, index in saved["levels"].items()}
    groupings = {}
    for name, one in saved["groupings"].items():
        own = tuple(map(_index, one["levels"]))
        groupings[name] = built("Grouping", name=name, variables=one["variables"], levels=own, cells=one["cells"])
    parts = tuple(
        built(
            "RandomPart",
            grouping=groupings[part["grouping"]],
            term=part["term"] and _term(part["term"], levels),
            coding=part["coding"] and _coding(part["coding"]),
            **{name: part[name] for name in _PART.split()},
        )
        for part in saved["parts"]
    )
    random = tuple(_term(term, levels) for term in saved["formula"]["random"])
    recipe = built(
        "Recipe",
        formula=built("Formula", **saved["formula"] | {"random": random}),
        scope=scope,
        variables={
            text: earlier_variable(text, one["columns"], scope, one["state"], one["row_wise"])
            for text, one in saved["variables"].items()
        },
        levels=levels,
        fixed=_coding(saved["fixed"]),
        parts=parts,
        **{name: saved[name] for name in ("kept", "null_space", "weights", "offset")},
    )
    labels = mark_factors(recipe)
    for text, variable in recipe.variables.items():
        if variable.expression.is_column and (text not in labels or is_read_alike(labels[text])):
            recipe.variables[text] = Variable(variable.expression)
    return recipe
