"""A saved fit: a versioned record of plain data. docs/saving.md describes the format.

Saved files name `restore_results` and `restore_model` in this module, so those two names must stay.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from statsmodels.regression.mixed_linear_model import MixedLMParams

from ..adapter.arguments import uncorrelated, without_correlations
from ..adapter.arrays import ModelArrays
from ..design.build import build_design
from ..fit.estimates import pattern_covariance
from ..fit.linear import LinearFit as Fit
from ..fit.linear import fit_at_covariance
from ..fit.solve import prepare
from ..support.errors import CrossedError, CrossedWarning
from . import records

if TYPE_CHECKING:
    from ..model.linear import CrossedLM

FORMAT = 1
Record = dict[str, Any]


def model_record(model: Any, with_rows: bool = True) -> Record:
    record = {"format": FORMAT, "use_sqrt": model.use_sqrt, "reml": model.reml}
    if with_rows and model._arrays.design is not None:
        return {**record, "source": records.source_record(model._rows)}
    return {**record, "recipe": records.recipe_record(model._recipe), "origin": model._origin, "rows": model.nobs}


def restore_model(record: Record, names: Mapping[str, Any] | None = None) -> "CrossedLM":
    from ..model.linear import CrossedLM

    if record["format"] > FORMAT:
        raise CrossedError(
            f"This file has format {record['format']}, from a later release. Upgrade sm_crossed to open it."
        )
    if "source" in record:
        with warnings.catch_warnings(action="ignore", category=CrossedWarning):  # They were given when it was fitted.
            model = CrossedLM._of(build_design(records.read_source(record["source"])))
    else:
        model = CrossedLM._of(
            ModelArrays(records.read_recipe(record["recipe"], names), None, record["origin"], record["rows"])
        )
    model.use_sqrt, model.reml = record["use_sqrt"], record["reml"]
    return model


def results_record(results: Any, with_rows: bool) -> Record:
    fit, free = results._fit, results.freepat
    record = model_record(results.model, with_rows)
    record |= {
        "reml": results.reml,
        "ddf": results.ddf,
        "hist": results.hist,
        "estimates": records.estimates_record(fit.estimates),
    }
    record["free"] = free and {name: np.array(getattr(free, name)) for name in ("fe_params", "cov_re", "vcomp")}
    record["uncorrelated"] = [part.structure for part in fit.recipe.parts] != [
        part.structure for part in results.model._recipe.parts
    ]
    if not with_rows:
        record["kept"] = records.kept_record(fit, results.ddf, results._parameter_covariance)
    return record


def restore_results(record: Record, names: Mapping[str, Any] | None = None) -> Any:
    from ..results.linear import CrossedLMResults

    model = restore_model(record, names)
    fit = _fit_with_rows(model, record) if "source" in record else _fit_without_rows(model, record)
    free = record["free"] and MixedLMParams.from_components(**record["free"])
    results = CrossedLMResults(model, fit, {"reml": record["reml"], "ddf": record["ddf"], "free": free})
    results.hist = record["hist"]
    if "kept" in record:
        results._parameter_covariance = record["kept"]["parameter_covariance"]
    return results


def _fit_without_rows(model: "CrossedLM", record: Record) -> Fit:
    recipe = model._recipe
    if record["uncorrelated"]:
        recipe = replace(recipe, parts=tuple(map(without_correlations, recipe.parts)))
    return Fit(recipe, records.read_estimates(record["estimates"]), None, **records.read_kept(record["kept"]))


def _fit_with_rows(model: "CrossedLM", record: Record) -> Fit:
    """The saved covariances, evaluated on the saved rows. Nothing is optimised again."""
    saved = record["estimates"]
    design = uncorrelated(model._rows) if record["uncorrelated"] else model._rows
    problem = prepare(design) if record["uncorrelated"] else model._problem
    roots = [root * (design.mean_weight / saved["scale"]) ** 0.5 for root in saved["roots"]]
    same = [len(root) for root in roots] == [term.structure.size for term in problem.pattern.terms]
    if same:
        fit = fit_at_covariance(design, problem, saved["reml"], pattern_covariance(problem.pattern, roots))
        at = fit.likelihood
        estimates = saved["transform"] @ saved["coefficients"]
        errors = np.sqrt(np.vecdot(saved["transform"] @ saved["covariance"], saved["transform"]))
        same = (
            abs(at.deviance[0] - saved["deviance"]) < 1e-3 + 100 * at.rounding[0]
            and estimates.shape == fit.fixed_effects.shape
        )
        same = same and (abs(fit.fixed_effects - estimates) <= 1e-3 * errors + 1e-9 * abs(estimates)).all()
    if not same:
        raise CrossedError(
            "The saved rows no longer give the saved fit. One of the names that its formula uses must have changed "
            f"its meaning since: {list(design.recipe.scope.names)}."
        )
    # The numbers stay those that were saved, to the last digit.
    kept = {name: saved[name] for name in ("deviance", "scale", "roots", "converged", "gain", "steps")}
    return Fit(
        design.recipe, replace(fit.estimates, **kept, eigenvalues=saved["strengths"]), fit.live, fixed_effects=estimates
    )
