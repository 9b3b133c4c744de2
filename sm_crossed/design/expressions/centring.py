"""Centring and scaling, overall and within groups. Missing values are skipped."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...support.errors import DataWarning, warn
from ...support.types import Floats
from ..tables.labels import as_labels, examples, level_text
from ..tables.values import check_finite
from . import numeric
from .factors import interaction
from .vectors import Memory, flag, is_factor, kind_of, number, numbers

# Marginal means put this key in a copy of the memory. Every group then gets the mean of the fitted rows' summaries.
TYPICAL = "typical"


def finite_numbers(x: Any) -> Floats:
    """One infinite value would spoil all the rows."""
    values = numbers(x)
    if values.ndim == 0:
        raise ValueError("it needs a column, not one number")
    check_finite("its input", values)
    return values


def scale(memory: Memory, x: Any, center: Any = True, scale: Any = True) -> Floats:
    """R's: each of `center` and `scale` is TRUE, FALSE, or a number for each column."""
    values = finite_numbers(x)
    if not memory:
        count = (~np.isnan(values)).sum(axis=0)
        centre = _chosen(center, np.nansum(values, axis=0) / count, 0.0)
        root_mean_square = np.sqrt(np.nansum((values - centre) ** 2, axis=0) / np.maximum(count - 1, 1))
        memory.update(centre=centre, spread=_chosen(scale, root_mean_square, 1.0))
    return _scaled(values, memory)


def _chosen(argument: Any, if_true: Any, if_false: float) -> Any:
    if kind_of(argument) == "flag" and np.ndim(argument) == 0:
        return if_true if argument else if_false
    if np.size(argument) != np.size(if_true):
        raise ValueError("center and scale are each TRUE, FALSE, or one number for each column")
    return numbers(argument).reshape(np.shape(if_true))


def _scaled(values: Floats, memory: Memory) -> Floats:
    if np.any(memory["spread"] == 0):
        raise ValueError("a constant cannot be scaled")
    return (values - memory["centre"]) / memory["spread"]


def standardize(memory: Memory, x: Any, center: Any = True, rescale: Any = True, ddof: Any = 0) -> Floats:
    """patsy's, which divides by the SD with n."""
    values = finite_numbers(x)
    if not memory:
        count = (~np.isnan(values)).sum(axis=0)
        mean = np.nansum(values, axis=0) / count
        sd = np.sqrt(np.nansum((values - mean) ** 2, axis=0) / (count - number(ddof, "ddof")))
        memory["centre"] = mean if flag(center, "center") else 0.0
        memory["spread"] = sd if flag(rescale, "rescale") else 1.0
    return _scaled(values, memory)


def center(memory: Memory, x: Any, by: Any = None) -> Floats:
    """Less its mean, or less the mean of its group."""
    if by is None:
        return scale(memory, x, scale=False)
    return numbers(x) - _group_summaries(memory, x, [by], numeric.mean)


def ave(memory: Memory, x: Any, *groups: Any, FUN: Callable[[Any], Any] = numeric.mean) -> Floats:
    """For each row, the mean of its group, or another summary."""
    return _group_summaries(memory, x, groups or [np.zeros(len(x))], FUN)


def _group_summaries(memory: Memory, x: Any, groups: Sequence[Any], summary: Callable[[Any], Any]) -> Floats:
    """A fitted group keeps its fitted value. A new group gets that of its own rows."""
    values = finite_numbers(x)
    if values.ndim > 1 or any(not is_factor(group) and np.shape(group) != values.shape for group in groups):
        raise ValueError("it takes one column, and groups that are columns too, named without quotes")
    cells = as_labels(interaction(*groups, drop=True)).without_unused()
    grouped = cells.codes >= 0
    by_group = pd.Series(values[grouped]).groupby(cells.codes[grouped])
    own = (
        by_group.mean() if summary is numeric.mean else by_group.agg(lambda rows: number(summary(rows), "FUN's value"))
    )
    names = list(map(level_text, cells.levels.tolist()))
    if not memory:
        memory.update(groups=names, summaries=own.to_numpy(float))
    places = pd.Index(memory["groups"], dtype=object).get_indexer(pd.Index(names, dtype=object))
    fitted = np.append(memory["summaries"], np.nan)[places]
    summaries = np.where(np.isnan(fitted), own.to_numpy(float), fitted)
    by_row = np.append(summaries, np.nan)[cells.codes]
    if TYPICAL not in memory:
        if new := [names[place] for place in np.flatnonzero(np.isnan(fitted) & own.notna())]:
            warn(
                f"ave() or center(by=) has no fitted value for the new group {examples(new)}, and takes one from the "
                "rows at hand. Pass all of a new group's rows together: with fewer, its predictions change.",
                DataWarning,
            )
        return by_row
    if memory[TYPICAL] is None:
        memory[TYPICAL] = np.nanmean(by_row)
    return np.full(len(values), memory[TYPICAL])
