"""Read the parts of a record of format 1."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ...design.coding.columns import Coding, Subterm
from ...design.expressions.reading import Scope
from ...design.expressions.variables import Variable
from ...design.recipe import Recipe
from ...design.source import Component, Source
from ...design.tables.table import Table
from ...design.terms.grouped import GroupedTerm
from ...design.terms.groupings import Grouping
from ...fit.estimates import Estimates
from ...formula import BarTerm, Formula
from ..names import find
from .functions import is_read_alike, plain
from .variables import earlier_variable

Record = dict[str, Any]
_SOURCE = "formula groups re_formula vc_formula weights offset missing only simulated patsy_meanings re_names origin"
_PART = "names structure homogeneous kept origin component"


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


def read_source(saved: Record) -> Source:
    index = _index(saved["index"])
    columns = {name: _column(column) for name, column in saved["columns"].items()}
    components = {}
    for name, component in saved["components"].items():
        names = _index(component["names"])
        matrix = sparse.csr_array(component["entries"], (len(index), len(names)))
        components[name] = Component(matrix, _index(component["groups"]), names)
    return Source(
        table=Table(pd.DataFrame(index=index), columns),
        subset=np.arange(len(index)) if saved["is_subset"] else None,
        is_cut=saved["is_subset"],
        outside=_names(saved["names"]),
        components=components,
        **{name: saved[name] for name in _SOURCE.split()},
    )


def read_estimates(saved: Record) -> Estimates:
    fields = dict(saved)
    return Estimates(eigenvalues=fields.pop("strengths"), **fields)


def _coding(saved: Record) -> Coding:
    return Coding(tuple(Subterm(**block) for block in saved["blocks"]), saved["names"])


def _term(saved: Record, factors: dict[str, pd.Index]) -> BarTerm:
    """`diag` and `||` were one, and they still are for numeric columns."""
    has_factor = any(name in factors for term in saved["terms"] for name in term)
    return BarTerm(**saved, double_bar=saved["structure"] == "diag" and not (has_factor or saved["homogeneous"]))


def read_recipe(saved: Record) -> Recipe:
    scope = Scope(_names(saved["names"]), saved["patsy_meanings"], meanings=1)
    levels = {text: _index(index) for text, index in saved["levels"].items()}
    groupings = {
        name: Grouping(name, one["variables"], tuple(map(_index, one["levels"])), one["cells"])
        for name, one in saved["groupings"].items()
    }
    parts = tuple(
        GroupedTerm(
            grouping=groupings[part["grouping"]],
            term=part["term"] and _term(part["term"], levels),
            coding=part["coding"] and _coding(part["coding"]),
            **{name: part[name] for name in _PART.split()},
        )
        for part in saved["parts"]
    )
    random = tuple(_term(term, levels) for term in saved["formula"]["random"])
    recipe = Recipe(
        formula=Formula(**saved["formula"] | {"random": random}),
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


def mark_factors(recipe: Recipe) -> dict[str, pd.Index]:
    """Tell the earlier variables of which the model uses only the labels. Gives the levels of every factor."""
    labels = dict(recipe.levels)
    for grouping in recipe.groupings.values():
        labels |= dict(zip(grouping.variables, grouping.levels, strict=False))
    codings = [recipe.fixed, *(part.coding for part in recipe.parts if part.coding)]
    numeric = {name for coding in codings for name in coding.variables} - set(recipe.levels)
    numeric |= {recipe.formula.response, *recipe.formula.offsets}
    for text, variable in recipe.variables.items():
        if variable.earlier is not None and text in labels and text not in numeric:
            recipe.variables[text] = replace(variable, earlier=variable.earlier | {"is_factor": True})
    return labels
