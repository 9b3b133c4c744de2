"""A saved fit: a versioned record of plain data. docs/saving.md describes the format.

Saved files name `restore_results` and `restore_model` in this module, so those two names must stay.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from statsmodels.regression.mixed_linear_model import MixedLMParams

from ..adapter.private import ModelArrays, results_inside
from ..design import Design, Labels, Table
from ..fit.stored import StoredFit, stored_values
from ..inference.smooths import smooth_table
from ..inference.tests.hypotheses import type_three_of
from ..support import CrossedError, LimitError, issue
from . import format2
from .fields import FitWithRows, for_new_rows
from .names import check_witnesses, witnesses_of
from .plain import Reader, Writer

FORMAT = 3
Record = dict[str, Any]
# The classes of models enter themselves here, by the names that saved files know them by.
MODELS: dict[str, Any] = {}


def model_record(model: Any) -> Record:
    return {"format": FORMAT, **Writer()(_model_contents(model, model._arrays.design))}


def results_record(results: Any, with_rows: bool, wrapped: bool = False) -> Record:
    """A record that is `wrapped` opens inside statsmodels' wrapper."""
    return {"format": FORMAT, **Writer()(_results_contents(results, with_rows)), "wrapped": wrapped}


def restore_model(record: Record) -> Any:
    contents = _read(record)
    issue(contents["model_cautions"])
    return _model(contents)


def restore_results(record: Record) -> Any:
    contents = _read(record)
    results = _results(contents)
    issue([*contents["model_cautions"], *contents["cautions"]])
    return results if contents["wrapped"] else results_inside(results)


def without_rows(results: Any) -> Any:
    """New results, as they would open if they were saved without their rows."""
    return results_inside(_results(_results_contents(results, with_rows=False)))


def _read(record: Record) -> Record:
    if record["format"] > FORMAT:
        raise CrossedError(
            f"This file has format {record['format']}, from a later release. Upgrade sm_crossed to open it."
        )
    if record["format"] == 1:
        from .format1 import migrated  # Only such files need the earlier meanings.

        return migrated(record)
    contents: Record = Reader()(format2.with_todays_fields(record) if record["format"] == 2 else record)
    check_witnesses(contents["recipe"], contents["witnesses"])
    if record["format"] == 2:
        contents["model_cautions"] = (*contents["model_cautions"], *format2.cautions(contents))
    return contents


def _model_contents(model: Any, design: Design | None, cluster: str | None = None) -> Record:
    """Without a `design`, those of the model without its rows."""
    recipe = model._recipe
    witnesses = model._witnesses
    if model._arrays.design is not None:
        recipe = recipe if design else for_new_rows(recipe)
        witnesses = witnesses_of(recipe, model._rows.rows.table, with_rows=design is not None)
    return {
        "model": model._saved_as,
        "recipe": recipe,
        "design": design and _with_used_columns(design, cluster),
        "origin": model._origin,
        "rows": model.nobs,
        "witnesses": witnesses,
        "use_sqrt": model.use_sqrt,
        "reml": model.reml,
        "missing_response": model._missing_response,
        "model_cautions": model._cautions,
    }


def _with_used_columns(design: Design, cluster: str | None = None) -> Design:
    """With only the columns that the call named, and the rows that any `subset` kept unless a variable reads others."""
    rows = design.rows
    used = design.recipe.columns_read(design.recipe.variables)
    coded = design.source.contrasts if isinstance(design.source.contrasts, Mapping) else ()
    used += [name for name in (cluster, *coded) if name is not None and name in rows.table]
    table = _with_columns(rows.table, used)
    # The recipe's scope has the caller's names, and the design's values have the contrasts.
    source = replace(design.source, table=table, outside={})
    if source.subset is not None and any(variable.reads_other_rows for variable in rows.variables.values()):
        source = replace(source, table=_with_columns(design.source.table, used))
    elif source.subset is not None:
        is_cut = source.is_cut or len(table) < len(design.source.table)
        source = replace(source, subset=np.arange(len(table)), is_cut=is_cut)
    found = {text: _uncoded(values) for text, values in rows.found.items()}
    groups = {text: _uncoded(labels) for text, labels in rows._groups.items()}
    return replace(design, source=source, rows=replace(rows, table=table, found=found, _groups=groups))


def _with_columns(table: Table, names: list[str]) -> Table:
    return Table.of(table.index, {name: table[name] for name in names})


def _uncoded(values: Any) -> Any:
    return replace(values, contrast=None) if isinstance(values, Labels) and values.contrast is not None else values


def _model(contents: Record) -> Any:
    design = contents["design"]
    arrays = ModelArrays(contents["recipe"], design, contents["origin"], contents["rows"])
    model = MODELS[contents["model"]]._of(arrays, contents["use_sqrt"])
    model.reml = contents["reml"]
    model._missing_response = contents["missing_response"]
    model._cautions = contents["model_cautions"]
    if design is None:
        model._witnesses = contents["witnesses"]
    return model


def _results_contents(results: Any, with_rows: bool) -> Record:
    fit = results._fit
    model = results.model
    options = dict(results._options)
    if free := options.get("free"):
        options["free"] = {name: np.array(getattr(free, name)) for name in ("fe_params", "cov_re", "vcomp")}
    cluster = options.get("cluster")
    contents = _model_contents(model, model._rows if with_rows else None, cluster)
    contents |= {"options": options, "hist": results.hist, "cautions": results._cautions}
    if with_rows:
        # `free` gives the fit other random terms than its model has.
        design = contents["design"] if fit.design is model._rows else _with_used_columns(fit.design, cluster)
        return contents | {"fit": FitWithRows(design, fit.state(), fit.estimates, fit.fixed_effects)}
    contents["parameter_covariance"] = None
    with suppress(LimitError):  # A fit that is too large for these errors can still lose its rows.
        if fit.has_rows or "_parameter_covariance" in vars(results):
            contents["parameter_covariance"] = results._parameter_covariance
    if not fit.has_rows:
        return contents | {"fit": fit}
    stored = stored_values(fit, results.ddf, contents["recipe"].with_mean(random=fit.recipe.random_terms))
    if len(set(fit.recipe.owners)) < len(fit.recipe.owners):
        stored = replace(stored, type_three=list(type_three_of(fit)))
    if fit.recipe.smooths:
        stored = replace(stored, smooth_table=smooth_table(fit))
    return contents | {"fit": StoredFit(stored), "recipe": stored.recipe.with_mean(random=model._recipe.random_terms)}


def _results(contents: Record) -> Any:
    options = dict(contents["options"])
    if options.get("free"):
        options["free"] = MixedLMParams.from_components(**options["free"])
    results = _model(contents)._results(contents["fit"], options)
    inner = results_inside(results)
    inner.hist = contents["hist"]
    inner._cautions = contents["cautions"]
    if contents.get("parameter_covariance") is not None:
        # Earlier formats have no covariances between the variances and the coefficients.
        saved = contents["parameter_covariance"]
        inner._parameter_covariance = np.pad(saved, ((0, 0), (len(inner.params) - saved.shape[1], 0)))
    return results
