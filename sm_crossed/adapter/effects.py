"""`random_effects` and `random_effects_cov`: dicts with an item for each group, labelled as statsmodels labels them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ..design.tables.values import Labels, as_predictor
from ..design.terms.components import column_names
from ..design.terms.groupings import enclosing
from ..design.terms.predictors import GroupedTerm
from ..fit.fitted import Fitted
from ..formula.parser import parse_terms
from ..measures.effects import parts_of
from ..support.limits import require_memory
from ..support.types import Floats, Indices
from .layout import ParamsLayout
from .outwards import given_components, stock_groups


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
            blocks[:, i, j] = fit.posterior.covariances(columns[i], columns[j])
            blocks[:, j, i] = blocks[:, i, j]
        found.add(keys, blocks, partial(pd.DataFrame, index=index, columns=index, copy=False))
    return found


def _nested_covariances(fit: Fitted, layout: ParamsLayout) -> dict[Hashable, pd.DataFrame]:
    groups = list(_nested(fit, layout))
    require_memory(
        2.0 * sum(len(places) ** 2 for _, places, _ in groups), "Use ranef() for the standard deviations alone."
    )
    rows = sparse.vstack([fit.posterior.effect_rows(position) for position in range(len(fit.modes))], format="csr")
    components = [fit.recipe.random_terms[position].component for position in layout.in_vcomp]
    priors = dict(zip(components, layout.vcomp(fit.covariances), strict=True))
    found = {}
    order = np.maximum(np.concatenate([places for _, places, _ in groups]), 0)
    blocks = fit.posterior.covariance_blocks(rows[order], [len(places) for _, places, _ in groups])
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
    stock = (
        given_components(design, groups) if any(_may_have_gaps(fit, part) for part in fit.recipe.random_terms) else None
    )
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
