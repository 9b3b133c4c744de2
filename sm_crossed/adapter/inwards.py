"""Stock's arguments in this package's terms.

The columns of arrays and of stock models go into a table, under a formula that names them. Each argument of `fit` is
honoured, or changes nothing about the model, or is refused.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMParams

from ..design import SUPPLIED, Design, GroupedTerm, Source, Table, as_labels, build_design, caller_names, plain
from ..design.terms.components import from_blocks
from ..formula import Formula, quote, variable_name
from ..optimise.trust_region import MOST_STEPS
from ..support import CrossedError, DataError, DataWarning, warn
from .layout import ParamsLayout
from .private import as_vcspec, formula_names, names_and_index

_OPTIMISER_OPTIONS = {"gtol", "maxiter", "eps", "maxcor", "ftol", "tol", "disp", "maxls"}
_ADVICE = {
    "reml": " Write .fit(reml=False) for ML.",
    "family": " For a generalised model, use smc.mixedglm.",
    "residual": " It is an argument of smc.mixedlm. In a generalised model, use a random term, such as ar1().",
    "variances": " It is an argument of smc.mixedlm, for effect sizes such as log odds ratios.",
    "weights": " Give it to smc.mixedlm.",
    "offset": " Give it to smc.mixedlm.",
}


def _add_columns(table: Table, names: Sequence[str], values: Any, argument: str) -> tuple[tuple[str], ...]:
    """Terms for the columns, each under its own name unless the table has another column by that name."""
    if isinstance(values, pd.DataFrame | pd.Series):
        columns = [table.aligned(column, argument) for _, column in pd.DataFrame(values).items()]
    else:
        columns = [table.aligned(column, argument) for column in np.atleast_2d(np.asarray(values).T)]
    terms: list[tuple[str]] = []
    for name, column in zip(names, columns, strict=True):
        if column.dtype.kind not in "fiub" and plain(column).dtype.kind not in "fiub":
            raise DataError(f"{argument} must be numeric, but its column {name!r} is not.")
        numbers = column.to_numpy(float, na_value=np.nan)
        while (quote(name),) in terms or (name in table and not pd.Series(table[name]).equals(pd.Series(numbers))):
            name += "_"
        table.columns[name] = numbers.copy()
        terms.append((quote(name),))
    return tuple(terms)


def _fixed_formula(table: Table, endog: Any, exog: Any, response: str, names: list[str]) -> Formula:
    fixed = _add_columns(table, names, exog, "exog")
    (response_term,) = _add_columns(table, [response], endog, "endog")
    return Formula(response_term[0], fixed)


def source_of_arrays(endog: Any, exog: Any, groups: Any, exog_re: Any, exog_vc: Any, missing: str) -> Source:
    response, names, index = names_and_index(endog, exog)
    table = Table(pd.DataFrame(index=pd.RangeIndex(len(endog)) if index is None else index))
    formula = _fixed_formula(table, endog, exog, response, names)
    origin = "arrays" if index is None else "frames"
    source = Source(str(formula), table, {}, missing=missing, patsy_meanings=True, origin=origin)
    return _with_random_arrays(source, groups, exog_re, exog_vc)


def _with_random_arrays(
    source: Source, groups: Any, exog_re: Any, exog_vc: Any, re_names: Sequence[str] = ()
) -> Source:
    """With stock's `groups`, `exog_re` and `exog_vc` as its random part."""
    table = source.table
    column = SUPPLIED["groups"]
    # Bare arrays have no index to align with, so statsmodels' reading by position holds.
    bare = source.origin == "arrays"
    table.add(column, np.asarray(groups) if bare else groups, "groups")
    re_formula = None
    if exog_re is not None:
        if not re_names and isinstance(exog_re, pd.DataFrame | pd.Series) and getattr(exog_re, "name", "") is not None:
            re_names = [*map(str, pd.DataFrame(exog_re).columns)]
        re_names = re_names or [f"x_re{number + 1}" for number in range(np.size(exog_re) // len(table))]
        terms = _add_columns(table, re_names, np.asarray(exog_re) if bare else exog_re, "exog_re")
        re_formula = " + ".join(["0", *(name for (name,) in terms)])
    exog_vc = as_vcspec(exog_vc)
    components = {}
    for name, blocks, names in zip(exog_vc.names, exog_vc.mats, exog_vc.colnames, strict=True) if exog_vc else ():
        if table.missing(column).any():
            raise DataError("groups has missing values, so the rows of exog_vc cannot be matched to it.")
        # statsmodels sorts the groups by value, even if they are a Categorical in another order.
        components[name] = from_blocks(name, blocks, names, as_labels(np.asarray(table[column])))
    return replace(
        source, groups=column, re_formula=re_formula, re_names=tuple(re_names) or None, components=components
    )


def source_like(design: Design, endog: Any, exog: Any) -> Source:
    """Another response and fixed part for a design's fitted rows, with its random terms, weights and offset."""
    if _are_resampled(design, endog, exog):
        raise NotImplementedError(
            "These are the model's own rows, moved away from their groups. Resampling rows is wrong for grouped data. "
            "Use Mediation's method='parametric', or parametric_bootstrap()."
        )
    if design.recipe.smooths:
        raise NotImplementedError("A model with smooths cannot be rebuilt from arrays. Use a fit's update().")
    response, names, index = names_and_index(endog, exog)
    table = design.rows.fitted_table().copy()
    formula = _fixed_formula(table, np.asarray(endog), np.asarray(exog), response, names)
    formula = replace(formula, random=design.recipe.formula.random, offsets=design.recipe.formula.offsets)
    source = design.source.on_rows(table, np.flatnonzero(design.rows.fitted))
    is_cut = source.is_cut or len(table) < len(design.source.table)
    origin = "arrays" if index is None else "frames"
    return replace(source, formula=str(formula), simulated=None, origin=origin, is_cut=is_cut)


def _are_resampled(design: Design, endog: Any, exog: Any) -> bool:
    """`Mediation`'s bootstrap moves the rows, and leaves their groups where they were."""
    own = design.fixed
    if np.shape(exog) != own.shape or np.array_equal(exog, own) or np.array_equal(endog, design.response):
        return False
    known = set(map(tuple, np.column_stack([design.response, own])))
    return known.issuperset(map(tuple, np.column_stack([endog, exog])))


def design_of_stock(model: MixedLM) -> Design:
    """A stock model keeps its random part only as arrays, but its formula lets the fit predict from new data."""
    data = model.data
    frame = getattr(data, "frame", None)
    names = list(data.exog_re_names)
    if model.k_re == 1 and not hasattr(model, "formula"):
        names = [name.removesuffix(" Var") for name in names]
    names = names or ["Group"] * model.k_re
    exog_re = model.exog_re if model.k_re else None
    arrays = (model.groups, exog_re, model.exog_vc, names)
    if isinstance(frame, pd.DataFrame) and len(frame) == model.nobs:
        outside = {**caller_names(), **formula_names(model)}
        source = Source(model.formula, Table(frame.copy(deep=False)), outside, patsy_meanings=True)
        with contextlib.suppress(CrossedError):
            design = build_design(_named(_with_random_arrays(source, *arrays), frame, names))
            # The formula engine, or a change to the frame since, can give other columns than the stock model has.
            if design.recipe.fixed.names == tuple(data.xnames) and _same_numbers(design, model):
                return design
        warn(
            "The stock model's formula and frame no longer give its columns, so predict() will need a matrix.",
            DataWarning,
        )
    source = source_of_arrays(data.orig_endog, data.orig_exog, model.groups, None, None, "none")
    return build_design(_with_random_arrays(source, *arrays))


def _same_numbers(design: Design, model: MixedLM) -> bool:
    ours = np.column_stack([design.response, design.fixed])
    theirs = np.column_stack([model.endog, model.exog[:, design.recipe.kept]])
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-10, atol=1e-12)


def _named(source: Source, frame: pd.DataFrame, re_names: Sequence[str]) -> Source:
    """Stock forgets the name of the `groups` column, and calls the random intercept by it."""
    table = source.table
    groups = table[SUPPLIED["groups"]]
    candidates = [name for name in [*re_names[:1], *frame.columns] if isinstance(name, str) and name in frame]
    matches = [name for name in candidates if np.array_equal(frame[name], groups)]
    terms = (source.re_formula or "0").split(" + ")[1:]
    if terms and re_names[0] in ("Group", *matches[:1]) and (table[variable_name(terms[0])] == 1).all():
        named = re_names[0] != "Group"
        source = replace(source, re_formula=" + ".join(["1", *terms[1:]]), re_names=("Intercept", *re_names[1:]))
        return replace(source, groups=matches[0]) if named else source
    return replace(source, groups=matches[0]) if matches else source


def refuse_unknown(function: str, names: Iterable[str]) -> None:
    for name in names:
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}.{_ADVICE.get(name.lower(), '')}")


def most_steps_of(options: Mapping[str, Any]) -> int:
    refuse_unknown("fit", sorted(set(options) - _OPTIMISER_OPTIONS))
    return MOST_STEPS if options.get("maxiter") is None else int(options["maxiter"])


def check_start(layout: ParamsLayout, width: int, start: Any, has_others: bool) -> bool:
    """Whether the start has covariances, which `free` would hold at those values.

    A model that `has_others` has parameters beyond stock's, which are counted only once it is fitted.
    """
    if start is None or (has_others and np.ndim(start) == 1):
        return False
    if isinstance(start, MixedLMParams):
        return bool(np.tril(start.cov_re, -1).any())
    count = len(layout.entries)
    if np.ndim(start) != 1 or len(start) not in (count, width + count):
        raise CrossedError(f"start_params must have {count} or {width + count} values. For ML, write fit(reml=False).")
    values = np.asarray(start)[-count:]
    return any(value and entry.row != entry.column for entry, value in zip(layout.entries, values, strict=True))


def with_free_pattern(
    design: Design, layout: ParamsLayout, free: MixedLMParams | None, starts_correlated: bool
) -> Design:
    """The design that stock's `free` asks for. A zero in it holds a parameter at its start."""
    if free is None:
        return design
    pattern = np.asarray(free.cov_re) != 0
    size = len(layout.re_names)
    holds_only_cov_re = np.all(free.fe_params) and np.all(free.vcomp)
    if holds_only_cov_re and pattern.shape == (size, size) and not design.recipe.formula.random:
        if pattern[np.tril_indices(size)].all():
            return design
        if np.array_equal(np.tril(pattern), np.eye(size)) and not starts_correlated:
            return uncorrelated(design)
    raise NotImplementedError(
        "free may only hold all the covariances of re_formula at zero. For other patterns, write the terms with bars, "
        "as in (1 + x | g) + (0 + z | g), and hold a fixed effect with offset()."
    )


def without_correlations(part: GroupedTerm) -> GroupedTerm:
    return replace(part, structure="diag", term=part.term and replace(part.term, structure="diag"))


def uncorrelated(design: Design) -> Design:
    parts = map(without_correlations, design.recipe.random_terms)
    return design.with_random_terms(list(zip(parts, design.random_rows, strict=True)))
