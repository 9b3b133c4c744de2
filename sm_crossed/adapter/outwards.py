"""A design and its fitted effects in stock's terms: one set of groups, one correlated term, and variance components."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from statsmodels.regression.mixed_linear_model import MixedLM, VCSpec

from ..design import Design, GroupedTerm, enclosing
from ..design.tables.values import Labels, as_predictor
from ..design.terms.components import coded_by_group, column_names
from ..fit.fitted import Fitted
from ..formula import quote
from ..formula.parser import parse_terms
from ..measures.effects import parts_of
from ..support import CrossedError, Floats, Indices, require_memory
from ..support.blocks import with_equal_rows
from .layout import ParamsLayout
from .private import prepare_stock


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
    found = {name: coded_by_group(parse_terms(text), rows, groups) for name, text in source.vc_formula.items()}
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
    prepare_stock(model, [] if main is None else ParamsLayout([recipe.random_terms[main]]).re_names, reml)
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
            # Where a row has several levels, the term has one column, with a value for each of those.
            values = [rows.values] if rows.codes.shape[1] > 1 else [rows.values[:, [column]] for column in shared]
            matrix = sparse.hstack([with_equal_rows(own, rows.codes, len(levels)) for own in values], format="csr")
            labels = pd.Index([f"{level}: {part.names[column]}" for column in shared for level in levels])
            blocks, names = _by_group(matrix, np.tile(owners, len(shared)), labels, groups)
            effects = " = ".join(part.names[column] for column in shared)
            spec.names.append(part.component or f"{part.grouping.name}: {effects}")
            spec.mats.append(blocks)
            spec.colnames.append(names)
    return spec


def _factors(fit: Fitted, layout: ParamsLayout) -> Iterator[tuple[list[Any], list[int], list[str]]]:
    """For each factor of a model without nested components: its keys, its terms, and their effects' names."""
    for name, grouping in fit.recipe.groupings.items():
        positions = [position for position, _ in parts_of(fit, grouping)]
        levels = grouping.labels.tolist()
        names = [column for position in positions for column in fit.recipe.random_terms[position].names]
        if layout.is_stock:
            yield levels, positions, layout.re_names
        else:
            yield [(name, level) for level in levels], positions, names


def random_effects(fit: Fitted, layout: ParamsLayout) -> dict[Hashable, pd.Series]:
    if layout.is_stock and layout.in_vcomp:
        # The zero at the end is for the place -1: an effect that no row has.
        modes = np.append(np.concatenate([values.ravel() for values in fit.modes]), 0)
        return {key: pd.Series(modes[places], names) for key, places, names in _nested(fit, layout)}
    found = LabelledDict()
    for keys, positions, names in _factors(fit, layout):
        modes = np.hstack([fit.modes[position] for position in positions])  # levels × effects
        found.add(keys, modes, partial(pd.Series, index=pd.Index(names), copy=False))
    return found


def random_effects_cov(fit: Fitted, layout: ParamsLayout) -> dict[Hashable, pd.DataFrame]:
    if layout.is_stock and layout.in_vcomp:
        return _nested_covariances(fit, layout)
    found = LabelledDict()
    for keys, positions, names in _factors(fit, layout):
        by_term = [(fit.posterior.effect_rows(position), fit.modes[position].shape[1]) for position in positions]
        columns = [rows[column::size] for rows, size in by_term for column in range(size)]
        blocks = np.empty((len(keys), len(names), len(names)))
        index = pd.Index(names)
        for i, j in zip(*np.tril_indices(len(names)), strict=True):
            blocks[:, i, j] = blocks[:, j, i] = fit.posterior.covariances(columns[i], columns[j])
        found.add(keys, blocks, partial(pd.DataFrame, index=index, columns=index, copy=False))
    return found


def _nested_covariances(fit: Fitted, layout: ParamsLayout) -> dict[Hashable, pd.DataFrame]:
    groups = list(_nested(fit, layout))
    sizes = [len(places) for _, places, _ in groups]
    require_memory(2.0 * sum(size**2 for size in sizes), "Use ranef() for the standard deviations alone.")
    rows = sparse.vstack([fit.posterior.effect_rows(position) for position in range(len(fit.modes))], format="csr")
    components = [fit.recipe.random_terms[position].component for position in layout.in_vcomp]
    priors = dict(zip(components, layout.vcomp(fit.covariances), strict=True))
    found = {}
    order = np.maximum(np.concatenate([places for _, places, _ in groups]), 0)
    blocks = fit.posterior.covariance_blocks(rows[order], sizes)
    for (key, places, names), block in zip(groups, blocks, strict=True):
        # An effect that no row has is independent of the rest, and keeps its component's variance.
        block[places < 0] = 0
        block[:, places < 0] = 0
        for unused in np.flatnonzero(places < 0):
            block[unused, unused] = next(v for name, v in priors.items() if names[unused].startswith(f"{name}["))
        found[key] = pd.DataFrame(block, names, names, copy=False)
    return found


def _nested(fit: Fitted, layout: ParamsLayout) -> Iterator[tuple[Hashable, Indices, list[str]]]:
    """For each of stock's groups: its effects' places among all the modes, or -1 if no row has one, and their names."""
    design = fit.design
    groups = stock_groups(fit.design)
    owners = []
    labels = []
    for part, rows in zip(fit.recipe.random_terms, design.random_rows, strict=True):
        if part.term is None:
            group_of_level = part.grouping.cells[:, 0]
        else:
            group_of_level = np.asarray(enclosing(rows.codes, len(part.grouping), groups.codes[:, None]))
        owners.append(np.repeat(group_of_level, len(part.names)))
        if part.origin == "re":
            labels += layout.re_names * len(part.grouping)
        else:
            labels += [f"{part.component}[{column}]" for column in _column_names(fit, part)]
    by_group = Labels(np.concatenate(owners), groups.levels).rows_by_level()
    has_gaps = any(_may_have_gaps(fit, part) for part in fit.recipe.random_terms)
    stock = given_components(design, groups) if has_gaps else None
    for number, (key, places) in enumerate(zip(groups.levels.tolist(), by_group, strict=True)):
        names = [labels[place] for place in places]
        if stock:
            known = dict(zip(names, places, strict=True))
            names = list(layout.re_names)
            for component, columns in zip(stock.names, stock.colnames, strict=True):
                names += [f"{component}[{column}]" for column in columns[number]]
            places = np.array([known.get(name, -1) for name in names], dtype=int)
        yield key, places, names


def _component_variables(fit: Fitted, part: GroupedTerm) -> tuple[str, ...]:
    return parse_terms(fit.design.source.vc_formula[part.component])[0]


def _factors_in(fit: Fitted, part: GroupedTerm) -> dict[str, Labels]:
    found = {name: as_predictor(name, fit.design.rows.found[name]) for name in _component_variables(fit, part)}
    return {name: values for name, values in found.items() if isinstance(values, Labels)}


def _column_names(fit: Fitted, part: GroupedTerm) -> pd.Index:
    """Stock's name for each level of a variance component."""
    if part.term is None:
        return part.grouping.levels[1][part.grouping.cells[:, 1]]
    rows = np.empty(len(part.grouping), dtype=int)  # One row of each level.
    rows[fit.design.random_rows[fit.recipe.random_terms.index(part)].codes[:, 0]] = np.arange(len(fit.design))
    levels = {name: labels.levels[labels.codes[rows]] for name, labels in _factors_in(fit, part).items()}
    return column_names(_component_variables(fit, part), levels, {}, len(rows))


def _may_have_gaps(fit: Fitted, part: GroupedTerm) -> bool:
    """Whether stock would also list effects that no row has."""
    if part.origin != "vc" or part.term is None:
        return part.origin == "vc"
    factors = list(_factors_in(fit, part).values())
    return len(factors) > 1 or any(labels.categorical for labels in factors)


class LabelledDict(dict[Hashable, Any]):
    """Holds bare arrays, and labels each when it is first read. Labelling them all takes longer than a fit.

    It is a `dict`, since pandas treats only those as tables.
    """

    def __init__(self) -> None:
        self._labellers: dict[Hashable, Callable[[Floats], Any]] = {}

    def add(self, keys: list[Any], arrays: Iterable[Floats], label: Callable[[Floats], Any]) -> None:
        self.update(zip(keys, arrays, strict=True))
        self._labellers.update(dict.fromkeys(keys, label))

    def __getitem__(self, key: Hashable) -> Any:
        value = super().__getitem__(key)
        label = self._labellers.pop(key, None)
        if label and isinstance(value, np.ndarray):
            value = self[key] = label(value.copy())
        return value

    def __iter__(self) -> Iterator[Hashable]:
        """Having its own makes `dict(self)`, `copy` and `|` read through `__getitem__`."""
        return super().__iter__()

    # These of `Mapping` read through `__getitem__` too, which dict's own do not.
    get: Any = Mapping.get
    items: Any = Mapping.items
    values: Any = Mapping.values
    setdefault: Any = MutableMapping.setdefault

    def pop(self, key: Hashable, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def popitem(self) -> tuple[Hashable, Any]:
        self.get(next(reversed(self), None))
        return super().popitem()

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
