"""A design in stock's terms: one set of groups, one correlated term on them, and variance components within them."""

import numpy as np
import pandas as pd
from scipy import sparse
from statsmodels.regression.mixed_linear_model import MixedLM, VCSpec

from ..design.build import Design
from ..design.components import coded_by_group
from ..design.nesting import enclosing
from ..design.tables.labels import Labels
from ..formula import parse_terms, quote
from ..support.arrays import Floats, Indices
from ..support.errors import CrossedError
from ..support.limits import require_memory
from .layout import Layout
from .private import prepare_for_likelihood, relabel


def stock_groups(design: Design) -> Labels:
    """The `groups` argument if the model has no bar terms; else the factor that holds all others, or one group."""
    if design.source.groups and not design.recipe.formula.random:
        return design.rows.group(quote(design.source.groups))
    for part, rows in zip(design.recipe.parts, design.parts, strict=True):
        if rows.codes.shape[1] == 1 and all(
            _group_of_level(other.codes, rows.codes[:, 0]) is not None for other in design.parts
        ):
            return Labels(rows.codes[:, 0], part.grouping.labels)
    return Labels(np.zeros(len(design), dtype=int), pd.RangeIndex(1))


def _group_of_level(codes: Indices, groups: Indices) -> Indices | None:
    return enclosing(codes, codes.max() + 1, groups[:, None])


def _by_group(
    matrix: sparse.csr_array, owners: Indices, names: pd.Index, groups: Labels
) -> tuple[list[Floats], list[list[str]]]:
    """Each group's rows and columns of a matrix whose columns belong to the groups in `owners`."""
    counts = np.bincount(owners, minlength=len(groups.levels))
    require_memory(float(counts @ np.bincount(groups.codes)), "statsmodels holds each group's random effects densely.")
    order = np.argsort(owners, kind="stable")
    ordered, edges, labels = (
        matrix[:, order][np.concatenate(groups.rows_by_level())],
        np.cumsum([0, *counts]),
        names[order].tolist(),
    )
    starts = np.cumsum([0, *np.bincount(groups.codes)])
    spans = list(zip(starts, starts[1:], edges, edges[1:], strict=False))
    return [ordered[a:b, c:d].toarray() for a, b, c, d in spans], [labels[c:d] for *_, c, d in spans]


def given_components(design: Design, groups: Labels) -> VCSpec:
    """The components of `vc_formula` or `exog_vc`, with the columns and names that stock would have."""
    source, rows, found = design.source, design.rows, {}
    expressions = {text: variable.expression for text, variable in rows.variables.items()}
    for name, text in source.vc_formula.items():
        found[name] = coded_by_group(parse_terms(text), expressions, rows.fitted_table(), rows.scope, groups)
    for name, component in source.components.items():
        owners = groups.levels.get_indexer(component.groups)
        matrix = component.matrix[np.flatnonzero(rows.fitted)][:, np.flatnonzero(owners >= 0)]
        found[name] = _by_group(matrix, owners[owners >= 0], component.names[owners >= 0], groups)
    return VCSpec(list(found), [names for _, names in found.values()], [blocks for blocks, _ in found.values()])


def to_stock(design: Design, reml: bool) -> MixedLM:
    recipe, groups = design.recipe, stock_groups(design)
    if design.weights is not None or design.offset is not None:
        raise CrossedError(f"statsmodels' MixedLM has no {'weights' if design.weights is not None else 'offset'}.")
    on_groups = [
        p for p, part in enumerate(recipe.parts) if part.origin != "vc" and len(part.grouping) == len(groups.levels)
    ]
    correlated = [p for p, part in enumerate(recipe.parts) if len(part.names) > 1 and part.structure != "diag"]
    main = next((p for p in [*correlated, *on_groups] if p in on_groups and _fits_cov_re(design, p)), None)
    if unfit := [recipe.parts[position] for position in correlated if position != main]:
        raise CrossedError(
            f"statsmodels' MixedLM cannot express {unfit[0]}: it allows one unstructured covariance, on a factor that "
            "holds all the others. Its other terms must be uncorrelated, as with ||."
        )
    components = _bar_components(design, groups, main) if recipe.formula.random else given_components(design, groups)
    endog = pd.Series(design.response, design.index, name=recipe.response_name)
    exog_re = None if main is None else np.array(design.parts[main].values)
    model = MixedLM(
        endog,
        pd.DataFrame(design.fixed, design.index, recipe.names),
        np.asarray(groups.levels[groups.codes]),
        exog_re,
        components,
    )
    relabel(model, [] if main is None else Layout([recipe.parts[main]]).re_names)
    prepare_for_likelihood(model, reml)
    return model


def _fits_cov_re(design: Design, position: int) -> bool:
    part = design.recipe.parts[position]
    return part.structure == "us" or len(part.names) == 1


def _bar_components(design: Design, groups: Labels, main: int | None) -> VCSpec:
    """One component for each variance of the terms other than `main`, in formula order."""
    names, columns, blocks = [], [], []
    for position, (part, rows) in enumerate(zip(design.recipe.parts, design.parts, strict=True)):
        owners, levels = _group_of_level(rows.codes, groups.codes), part.grouping.labels.astype(str)
        size = len(part.names)
        for shared in [] if position == main else [range(size)] if part.homogeneous else [[c] for c in range(size)]:
            values = [rows.values if size == 1 else rows.values[:, [column]] for column in shared]
            pointers = np.arange(len(design) + 1) * rows.codes.shape[1]
            matrices = [
                sparse.csr_array((v.ravel(), rows.codes.ravel(), pointers), (len(design), len(levels))) for v in values
            ]
            labels = pd.Index([f"{level}: {part.names[column]}" for column in shared for level in levels])
            block, column_names = _by_group(
                sparse.hstack(matrices, format="csr"), np.tile(np.asarray(owners), len(shared)), labels, groups
            )
            names.append(
                part.component or f"{part.grouping.name}: {' = '.join(part.names[column] for column in shared)}"
            )
            blocks.append(block)
            columns.append(column_names)
    return VCSpec(names, columns, blocks)
