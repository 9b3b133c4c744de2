"""A record of format 1 as the contents of one of today's format."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ...adapter.inwards import uncorrelated, without_correlations
from ...design.assembly import Design
from ...design.build import build_quietly
from ...design.recipe import Recipe
from ...design.source import Source
from ...fit.estimates import Estimates
from ...fit.kind import Options
from ...fit.response import IndependentNormal
from ...fit.stored import Stored, StoredFit
from ...fit.uncertainty import Sensitivity
from ...kinds.linear.fit import LinearFit, fit_linear, restore_linear
from ...support.errors import (
    ConvergenceWarning,
    CrossedError,
    CrossedWarning,
    IdentifiabilityWarning,
    Note,
    collected_notes,
)
from ..fits import for_new_rows, with_estimates
from ..format2 import unseen_row_causes
from .building import earlier_design
from .causes import adopt_todays_variables, causes_without_rows, design_causes
from .records import Record, read_estimates, read_recipe, read_source

# Up to these sizes, a new search for the optimum adds little to the time that loading takes.
MOST_ROWS = 100_000
MOST_CROSSED_LEVELS = 500
# A fall in the deviance that is more than the optimiser's tolerance.
LEAST_GAIN = 0.01


def migrated(record: Record) -> Record:
    estimates = read_estimates(record["estimates"]) if "estimates" in record else None
    design = None
    with collected_notes():  # They were given when it was fitted.
        if "source" in record:
            design, causes = _design(read_source(record["source"]))
            recipe = design.recipe
        else:
            recipe = read_recipe(record["recipe"])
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
            recipe = replace(recipe, parts=tuple(map(without_correlations, recipe.parts)))
        kept = record["kept"]
        stored = StoredFit(_stored(recipe, estimates, kept))
        return contents | {"fit": stored, "parameter_covariance": kept["parameter_covariance"]}
    fit = _fit(uncorrelated(design) if record["uncorrelated"] else design, estimates)
    return contents | {"fit": fit, "cautions": _missed_optimum(fit)}


def _cautions(causes: Iterable[str]) -> tuple[Note, ...]:
    listed = " ".join(dict.fromkeys(causes))
    if not listed:
        return ()
    message = (
        f"This was saved by release 0.1.0, and keeps the numbers that it had there, which came from a fault. {listed} "
        "Fit the model again, as with update(), for the right ones."
    )
    return (Note(message, CrossedWarning),)


def _design(source: Source) -> tuple[Design, list[str]]:
    """The design that was fitted, and why the same call would now give another."""
    design = earlier_design(source)
    todays = None
    refusal = None
    try:
        todays = build_quietly(source)
    except CrossedError as error:
        refusal = f"The same call is now refused. {error}"
    causes = adopt_todays_variables(design, todays)
    if todays is None:
        return design, causes or [str(refusal)]
    causes = causes or list(unseen_row_causes(design.rows, todays.rows))
    if not causes and np.array_equal(design.rows.fitted, todays.rows.fitted):
        causes = list(design_causes(design, todays))
    elif not causes:
        causes = ["Other rows are now dropped for missing values."]
    has_earlier_variables = any(variable.earlier for variable in design.recipe.variables.values())
    if causes or has_earlier_variables or _labels(design.recipe) != _labels(todays.recipe):
        return design, causes
    return todays, []


def _labels(recipe: Recipe) -> list[Any]:
    return [recipe.names, *((part.names, part.grouping.labels.tolist()) for part in recipe.parts)]


def _fit(design: Design, saved: Estimates) -> LinearFit:
    """The file has no witness but its deviance and coefficients, which the saved covariances must give again."""
    fixed_effects = saved.transform @ saved.coefficients
    sizes = [len(part.names) for part in design.recipe.parts]
    if [len(root) for root in saved.roots] == sizes and len(fixed_effects) == design.fixed.shape[1]:
        fit = restore_linear(
            design, {"reml": saved.reml, "scale": saved.scale, "roots": saved.roots, "solver": "exact"}
        )
        errors = np.sqrt(np.vecdot(saved.transform @ saved.covariance, saved.transform))
        has_deviance = abs(fit.estimates.deviance - saved.deviance) < 1e-3 + 100 * fit.likelihood.rounding[0]
        if has_deviance and (abs(fit.fixed_effects - fixed_effects) <= 1e-3 * errors + 1e-9 * abs(fixed_effects)).all():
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
        gain = (
            estimates.deviance - fit_linear(fit.design, Options(solver="exact", reml=estimates.reml)).estimates.deviance
        )
    except CrossedError:
        return ()
    if gain < LEAST_GAIN:
        return ()
    message = (
        "This fit was saved by release 0.1.0, and keeps the numbers that it had there, which stopped at a local "
        f"optimum: another has a deviance that is lower by {gain:.3g}. Fit the model again, as with update()."
    )
    return (Note(message, ConvergenceWarning),)


def _stored(recipe: Recipe, estimates: Estimates, kept: Record) -> Stored:
    variances = sum(part.covariance_structure.parameter_count for part in recipe.parts) + 1
    sensitivities = kept["sensitivities"].items()
    return Stored(
        recipe=recipe,
        estimates=estimates,
        title=f"Linear mixed model fit by {'REML' if estimates.reml else 'maximum likelihood'}",
        fixed_effects=kept["fixed_effects"],
        modes=kept["modes"],
        residual_quantiles=kept["residual_quantiles"],
        residual_row=estimates.scale,
        response_model=IndependentNormal(estimates.scale),
        parameter_count=len(recipe.names) + variances,
        notes=[Note(kept["identifiability"], IdentifiabilityWarning)] if kept["identifiability"] else [],
        sensitivities={name.replace("_", "-"): Sensitivity(**fields) for name, fields in sensitivities},
        joint_covariance=estimates.covariance,
    )
