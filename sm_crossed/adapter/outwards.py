"""A design in stock's terms: one set of groups, one correlated term on them, and variance components within them."""

from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse
from statsmodels.regression.mixed_linear_model import MixedLM, VCSpec

from ..design.assembly import Design
from ..design.tables.values import Labels
from ..design.terms.components import coded_by_group
from ..design.terms.groupings import enclosing
from ..design.terms.predictors import GroupedTerm, TermRows
from ..formula import quote
from ..formula.parser import parse_terms
from ..support.blocks import with_equal_rows
from ..support.errors import CrossedError
from ..support.limits import require_memory
from ..support.types import Floats, Indices
from .layout import ParamsLayout
from .private import prepare_for_likelihood, relabel


def stock_groups(design: Design) -> Labels:
    """The `groups` argument if the model has no bar terms; else the factor that holds all others, or one group."""
    if design.source.groups and not design.recipe.formula.random:
        return design.rows.group(quote(design.source.groups))
    for part, rows in zip(design.recipe.random_terms, design.random_rows, strict=True):
        has_one_level_a_row = rows.codes.shape[1] == 1
        codes = rows.codes[:, 0]
        if has_one_level_a_row and all(_group_of_level(other.codes, codes) is not None for other in design.random_rows):
            return Labels(codes, part.grouping.labels)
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
    block_diagonal = matrix[:, order][np.concatenate(groups.rows_by_level())]
    labels = names[order].tolist()
    row_spans = [slice(*ends) for ends in pairwise(np.cumsum([0, *np.bincount(groups.codes)]))]
    column_spans = [slice(*ends) for ends in pairwise(np.cumsum([0, *counts]))]
    blocks = [block_diagonal[rows, columns].toarray() for rows, columns in zip(row_spans, column_spans, strict=True)]
    return blocks, [labels[columns] for columns in column_spans]


def given_components(design: Design, groups: Labels) -> VCSpec:
    """The components of `vc_formula` or `exog_vc`, with the columns and names that stock would have."""
    source = design.source
    rows = design.rows
    found = {}
    expressions = {text: variable.expression for text, variable in rows.variables.items()}
    for name, text in source.vc_formula.items():
        found[name] = coded_by_group(parse_terms(text), expressions, rows.fitted_table(), rows.scope, groups)
    for name, component in source.components.items():
        owners = groups.levels.get_indexer(component.groups)
        matrix = component.matrix[np.flatnonzero(rows.fitted)][:, np.flatnonzero(owners >= 0)]
        found[name] = _by_group(matrix, owners[owners >= 0], component.names[owners >= 0], groups)
    return VCSpec(list(found), [names for _, names in found.values()], [blocks for blocks, _ in found.values()])


def to_stock(design: Design, reml: bool) -> MixedLM:
    recipe = design.recipe
    if recipe.smooths:
        raise CrossedError("statsmodels' MixedLM has no smooths.")
    groups = stock_groups(design)
    if design.weights is not None or design.offset is not None:
        raise CrossedError(f"statsmodels' MixedLM has no {'weights' if design.weights is not None else 'offset'}.")
    for name, grouping in recipe.groupings.items():
        if grouping.series:
            raise CrossedError(f"statsmodels' MixedLM has no latent series, as {name!r} is here.")
        if grouping.relatedness is not None:
            raise CrossedError(f"statsmodels' MixedLM has no known covariance among levels, as {name!r} has here.")
    main = _main_term(design, groups)
    components = _bar_components(design, groups, main) if recipe.formula.random else given_components(design, groups)
    endog = pd.Series(design.response, design.index, name=recipe.response_name)
    exog_re = None if main is None else np.array(design.random_rows[main].values)
    exog = pd.DataFrame(design.fixed, design.index, recipe.names)
    model = MixedLM(endog, exog, np.asarray(groups.levels[groups.codes]), exog_re, components)
    relabel(model, [] if main is None else ParamsLayout([recipe.random_terms[main]]).re_names)
    prepare_for_likelihood(model, reml)
    return model


def _main_term(design: Design, groups: Labels) -> int | None:
    """The position of the term that becomes stock's `cov_re`. No other may have correlations."""
    parts = design.recipe.random_terms

    def suits(part: GroupedTerm) -> bool:
        is_on_groups = part.origin != "vc" and len(part.grouping) == len(groups.levels)
        return is_on_groups and (part.covariance_structure.is_free or len(part.names) == 1)

    correlated = [position for position, part in enumerate(parts) if part.covariance_structure.is_correlated]
    main = next((position for position in [*correlated, *range(len(parts))] if suits(parts[position])), None)
    for position in correlated:
        if position != main:
            raise CrossedError(
                f"statsmodels' MixedLM cannot express {parts[position]}: it allows one unstructured covariance, on a "
                "factor that holds all the others. Its other terms must be uncorrelated, as with ||."
            )
    return main


def _bar_components(design: Design, groups: Labels, main: int | None) -> VCSpec:
    """One component for each variance of the terms other than `main`, in formula order."""
    spec = VCSpec([], [], [])
    for position, (part, rows) in enumerate(zip(design.recipe.random_terms, design.random_rows, strict=True)):
        if position == main:
            continue
        owners = np.asarray(_group_of_level(rows.codes, groups.codes))
        levels = part.grouping.labels.astype(str)
        columns = list(range(len(part.names)))
        sharing_a_variance = [columns] if part.homogeneous else [[column] for column in columns]
        for shared in sharing_a_variance:
            matrix = sparse.hstack([_effect_matrix(rows, column, len(levels)) for column in shared], format="csr")
            labels = pd.Index([f"{level}: {part.names[column]}" for column in shared for level in levels])
            blocks, names = _by_group(matrix, np.tile(owners, len(shared)), labels, groups)
            effects = " = ".join(part.names[column] for column in shared)
            spec.names.append(part.component or f"{part.grouping.name}: {effects}")
            spec.mats.append(blocks)
            spec.colnames.append(names)
    return spec


def _effect_matrix(rows: TermRows, column: int, levels: int) -> sparse.csr_array:
    """Z (rows × levels) for one of a term's columns. Where a row has several levels, it has a value for each."""
    return with_equal_rows(rows.values if rows.codes.shape[1] > 1 else rows.values[:, [column]], rows.codes, levels)
