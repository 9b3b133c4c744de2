"""The parts of a saved record, written and read field by field so that the format outlives the classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ..design.build import Design
from ..design.coding import Block, Coding
from ..design.expressions.reading import read_expression
from ..design.expressions.variables import Scope, Variable
from ..design.recipe import Grouping, RandomPart, Recipe
from ..design.source import Component, Source
from ..design.tables.table import Table
from ..fit.estimates import Estimates
from ..fit.linear import LinearFit as Fit
from ..formula import Formula, RandomTerm
from ..objectives.gaussian.information import Sensitivity
from ..support.arrays import Floats
from .values import column_record, index_record, names_record, read_column, read_index, read_names

Record = dict[str, Any]
_SOURCE = ("formula", "groups", "re_formula", "vc_formula", "weights", "offset", "missing", "only", "simulated")
_SOURCE += ("patsy_meanings", "re_names", "origin")  # type: ignore[assignment]
_ESTIMATES = ("reml", "deviance", "scale", "coefficients", "covariance", "transform", "roots")
_ESTIMATES += ("rows", "missing", "weightless", "converged", "gain", "steps")  # type: ignore[assignment]
_PART = ("names", "structure", "homogeneous", "kept", "origin", "component")
_TERM = ("terms", "group", "structure", "homogeneous")
_BLOCK = ("term", "variables", "contrasts", "widths")


def _fields(value: Any, names: tuple[str, ...]) -> Record:
    return {name: getattr(value, name) for name in names}


def source_record(design: Design) -> Record:
    source, table = design.source, design.rows.table
    used = design.recipe.columns_read(design.recipe.variables)
    components = {
        name: {
            "entries": (c.matrix.data, c.matrix.indices, c.matrix.indptr),
            "groups": index_record(c.groups),
            "names": index_record(c.names),
        }
        for name, c in source.components.items()
    }
    columns = {name: column_record(table[name]) for name in used}
    return _fields(source, _SOURCE) | {
        "index": index_record(table.index),
        "columns": columns,
        "is_subset": source.subset is not None,
        "names": names_record(source.outside),
        "components": components,
    }


def read_source(record: Record) -> Source:
    index = read_index(record["index"])
    table = Table(pd.DataFrame(index=index), {name: read_column(column) for name, column in record["columns"].items()})
    components = {}
    for name, saved in record["components"].items():
        groups, names = read_index(saved["groups"]), read_index(saved["names"])
        components[name] = Component(sparse.csr_array(saved["entries"], (len(index), len(names))), groups, names)
    return Source(
        table=table,
        subset=np.arange(len(index)) if record["is_subset"] else None,
        outside=read_names(record["names"]),
        components=components,
        **{name: record[name] for name in _SOURCE},
    )


def estimates_record(estimates: Estimates) -> Record:
    return _fields(estimates, _ESTIMATES) | {"strengths": estimates.eigenvalues}


def read_estimates(record: Record) -> Estimates:
    return Estimates(**{name: record[name] for name in _ESTIMATES}, eigenvalues=record["strengths"])


def kept_record(fit: Fit, ddf: str, parameter_covariance: Floats) -> Record:
    """What the summary, the tests and predictions need once the rows are gone."""
    methods = {
        "satterthwaite": ["satterthwaite"],
        "kenward-roger": ["satterthwaite", "kenward_roger"],
        "asymptotic": [],
    }[ddf]
    sensitivities = {name: _fields(getattr(fit, name), ("slopes", "covariance")) for name in methods}
    kept = _fields(fit, ("modes", "residual_quantiles", "identifiability", "fixed_effects"))
    return {**kept, "sensitivities": sensitivities, "parameter_covariance": parameter_covariance}


def read_kept(record: Record) -> Record:
    kept = {name: record[name] for name in ("modes", "residual_quantiles", "identifiability", "fixed_effects")}
    return kept | {name: Sensitivity(**fields) for name, fields in record["sensitivities"].items()}


def _coding_record(coding: Coding | None) -> Record | None:
    return coding and {"names": coding.names, "blocks": [_fields(block, _BLOCK) for block in coding.blocks]}  # type: ignore[return-value]


def _read_coding(record: Record) -> Coding:
    return Coding(tuple(Block(**block) for block in record["blocks"]), record["names"])


def recipe_record(recipe: Recipe) -> Record:
    formula = recipe.formula
    return {
        "formula": _fields(formula, ("response", "fixed", "offsets"))
        | {"random": [_fields(t, _TERM) for t in formula.random]},
        "names": names_record(recipe.scope.names),
        "patsy_meanings": recipe.scope.patsy_meanings,
        "variables": {
            text: {"columns": v.expression.columns, "state": v.state, "row_wise": v.row_wise}
            for text, v in recipe.variables.items()
        },
        "levels": {text: index_record(levels) for text, levels in recipe.levels.items()},
        "fixed": _coding_record(recipe.fixed),
        **_fields(recipe, ("kept", "null_space", "weights", "offset")),
        "groupings": {
            name: {"variables": g.variables, "levels": [*map(index_record, g.levels)], "cells": g.cells}
            for name, g in recipe.groupings.items()
        },
        "parts": [
            _fields(part, _PART)
            | {
                "grouping": part.grouping.name,
                "term": part.term and _fields(part.term, _TERM),
                "coding": _coding_record(part.coding),
            }
            for part in recipe.parts
        ],
    }


def read_recipe(record: Record, known_names: Mapping[str, Any] | None) -> Recipe:
    names = read_names(record["names"]) if known_names is None else dict(known_names)
    formula = Formula(
        **{**record["formula"], "random": tuple(RandomTerm(**term) for term in record["formula"]["random"])}
    )
    variables = {
        text: Variable(read_expression(text, saved["columns"], names), saved["state"], saved["row_wise"])
        for text, saved in record["variables"].items()
    }
    groupings = {
        name: Grouping(name, saved["variables"], tuple(map(read_index, saved["levels"])), saved["cells"])
        for name, saved in record["groupings"].items()
    }
    parts = tuple(
        RandomPart(
            grouping=groupings[saved["grouping"]],
            term=saved["term"] and RandomTerm(**saved["term"]),
            coding=saved["coding"] and _read_coding(saved["coding"]),
            **{name: saved[name] for name in _PART},
        )
        for saved in record["parts"]
    )
    levels = {text: read_index(saved) for text, saved in record["levels"].items()}
    scope, fixed = Scope(names, record["patsy_meanings"]), _read_coding(record["fixed"])
    return Recipe(
        formula,
        scope,
        variables,
        levels,
        fixed,
        record["kept"],
        record["null_space"],
        record["weights"],
        record["offset"],
        parts,
    )
