"""The grid of predictor values that marginal means average over, and the weight of each of its cells."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ...design import Coding, Design, GroupedTerm, Table
from ...families.outcomes import distinct_rows
from ...support import CrossedError, DataError, Floats, Indices, Mask, record, require_memory

WEIGHTS = {
    "equal": "equal weights",
    "proportional": "weights proportional to their counts",
    "outer": "weights proportional to each one's own counts",
    "cells": "weights proportional to the cells' counts",
}
# A number with at most so many whole values may be a factor's codes.
MOST_CODES = 20
# Up to so many cells times columns, coding a whole grid at once is quickest.
SMALL_GRID = 100_000
# For each of some columns, the place of each cell among its axis's values.
Cells = dict[str, Indices]


@record
class Axis:
    """A column's values on the grid. `codes` has each fitted row's place among them, or -1; a covariate has none."""

    values: pd.Index
    codes: Indices | None = None

    def __len__(self) -> int:
        return len(self.values)


@record
class Grid:
    """There is a mean for each combination of the `shown` columns.

    `nests` has the parents of each nested factor. The columns in `typical` only name the groups of `ave` or `center`.
    """

    design: Design
    axes: dict[str, Axis]
    nests: dict[str, list[str]]
    shown: list[str]
    weights: str
    typical: Sequence[str] = ()

    @property
    def size(self) -> int:
        """How many rows it would take to write the whole grid out."""
        return prod(map(len, self.axes.values()))

    @property
    def held_offset(self) -> float | None:
        """The value of an `offset=` argument, or None if each row keeps its own."""
        name = self.design.recipe.offset
        return float(fitted_mean(self.design, name)) if name else 0.0

    def cells(self, columns: Sequence[str] = ()) -> Cells:
        """The combinations of the shown columns and these that nesting allows. The first changes fastest."""
        names = list(dict.fromkeys([*self.shown, *columns]))
        sizes = [len(self.axes[name]) for name in names]
        require_memory(10.0 * prod(sizes), f"The grid of {names} is too large.")
        cells = dict(zip(names, np.indices(sizes[::-1]).reshape(len(names), prod(sizes))[::-1], strict=True))
        for name, parents in self.nests.items():
            if name in cells:
                cells = _some_of(cells, self._counts(cells, [name, *parents]) > 0)
        return cells

    def index(self) -> pd.Index:
        """The means' labels."""
        columns = [self.axes[name].values[codes].rename(name) for name, codes in self.cells().items()]
        if len(columns) > 1:
            return pd.MultiIndex.from_arrays(columns)
        return columns[0] if columns else pd.Index(["overall"], name="mean")

    def notes(self, slope_in: str | None) -> list[str]:
        """What was averaged over, and what was held fixed."""
        hidden = {name: axis.values for name, axis in self.axes.items() if name not in [*self.shown, *self.typical]}
        notes = []
        if averaged := [name for name, values in hidden.items() if len(values) > 1]:
            notes.append(f"Averaged over {', '.join(averaged)}, with {WEIGHTS[self.weights]}.")
        if held := [f"{name} = {spelled(values[0])}" for name, values in hidden.items() if len(values) == 1]:
            notes.append(f"At {', '.join(held)}.")
        if self.typical:
            notes.append(f"Means within {', '.join(self.typical)} are held at their average over the rows.")
        if self.design.recipe.offset and self.held_offset is not None and not slope_in:
            notes.append(f"The offset is at its mean, {self.held_offset:.4g}.")
        notes += [f"{name} is nested in {', '.join(parents)}." for name, parents in self.nests.items()]
        for name in self.shown:
            if len(self.axes[name]) == 1 and not self._is_counted(name):
                values = pd.Series(fitted_column(self.design, name)).dropna().unique()
                if values.dtype.kind in "fiu" and len(values) <= MOST_CODES and not (values % 1).any():
                    notes.append(
                        f"{name} was fitted as a number, and so has one row. If its values are codes, write C({name}) "
                        f"in the formula. Otherwise give values, as in at={{{name!r}: {np.sort(values)[:3].tolist()}}}."
                    )
        return notes

    def table(self, cells: Cells) -> Table:
        """The cells' values, in the types that the data's columns have."""
        columns = {}
        for name, codes in cells.items():
            values = self.axes[name].values
            dtype = self.design.rows.table[name].dtype
            if isinstance(dtype, pd.CategoricalDtype) and values.dropna().isin(dtype.categories).all():
                values = values.astype(dtype)
            columns[name] = values[codes]
        return Table(pd.DataFrame(columns, pd.RangeIndex(_count(cells))))

    def average(self, columns: Sequence[str], evaluate: Callable[[Table], Floats]) -> Floats:
        """The average (means × values) of a function of some columns, which is evaluated on their own grid."""
        nested = [column for name, parents in self.nests.items() for column in (name, *parents)]
        cells = self.cells([*columns, *nested])
        weights = self._weights(cells)
        cells = _some_of(cells, weights > 0)
        weights = weights[weights > 0]
        keys = self._keys(self.cells(), self.shown)
        owners = np.searchsorted(keys, self._keys(cells, self.shown))
        sums = sparse.csr_array((weights, (owners, np.arange(len(owners)))), (len(keys), len(owners)))
        with np.errstate(invalid="ignore"):  # A mean that has no cell with any weight is NaN.
            return sums @ self._evaluated(cells, columns, evaluate) / sums.sum(axis=1)[:, None]

    def columns(self, coding: Coding, slope_in: str | None = None) -> Floats:
        """The averages (means × columns) of a coding's columns, or of their slopes in a covariate.

        The whole grid can be far too large, and each term is then averaged over its own columns alone.
        """
        columns_read = self.design.recipe.columns_read
        if self.size * len(coding.names) <= SMALL_GRID:
            return self.average(columns_read(coding.variables), partial(self._coded, coding, slope_in))
        parts = [np.empty((_count(self.cells()), 0))]
        for _, found in groupby(coding.blocks, lambda block: block.term):
            blocks = tuple(found)
            own = Coding(blocks, ("",) * sum(block.width for block in blocks))
            parts.append(self.average(columns_read(blocks[0].needs), partial(self._coded, own, slope_in)))
        return np.hstack(parts)

    def offsets(self, slope_in: str | None = None) -> Floats:
        """An `offset()` term is evaluated on the grid, and an `offset=` argument is at its mean."""
        recipe = self.design.recipe
        given = float(fitted_mean(self.design, recipe.offset)) if recipe.offset and not slope_in else 0.0
        if not recipe.formula.offsets:
            return np.full(_count(self.cells()), given)

        def of_terms(table: Table) -> Floats:
            return recipe.offsets(table)[:, None]

        evaluate = partial(self.slopes, of_terms, slope_in) if slope_in else of_terms
        return given + self.average(recipe.columns_read(recipe.formula.offsets), evaluate)[:, 0]

    def beyond_smooths(self, terms: Sequence[GroupedTerm]) -> list[str]:
        """Notes on the values at which these terms' smooths are extrapolated."""
        recipe = self.design.recipe
        columns = recipe.columns_read(name for term in terms if term.is_smooth for name in term.variables)
        columns = [name for name in columns if name in self.axes]
        return recipe.beyond_smooths(self.table(self.cells(columns)), terms) if columns else []

    def rows_on_grid(self) -> Mask:
        """The fitted rows whose level of every factor is among those that `at` keeps."""
        kept = [axis.codes >= 0 for axis in self.axes.values() if axis.codes is not None]
        return np.all([np.ones(len(self.design), dtype=bool), *kept], axis=0)

    def slopes(self, evaluate: Callable[[Table], Floats], slope_in: str, table: Table) -> Floats:
        """Those of a smooth function in a covariate, by central differences."""
        if slope_in not in table:
            return 0 * evaluate(table)
        step = self._steps(slope_in, table)
        below, above = (_moved(table, slope_in, sign * step) for sign in (-1, 1))
        return (evaluate(above) - evaluate(below)) / (above[slope_in] - below[slope_in])[:, None]

    def _steps(self, slope_in: str, table: Table) -> Floats:
        size = abs(np.asarray(table[slope_in], dtype=float))
        step = 1e-5 * np.nanstd(np.asarray(fitted_column(self.design, slope_in), dtype=float))
        # A skewed covariate's SD can dwarf the value itself, at which a logarithm bends.
        return np.where(size > step * 1e-4, np.minimum(step, 1e-4 * size), step)

    def _coded(self, coding: Coding, slope_in: str | None, table: Table) -> Floats:
        recipe = self.design.recipe
        if slope_in is None:
            return recipe.columns(coding, table)
        if slope_in not in recipe.columns_read(coding.variables):
            return np.zeros((len(table), len(coding.names)))
        centre = np.asarray(table[slope_in], dtype=float)
        step = self._steps(slope_in, table)

        def slopes(distance: Floats) -> tuple[Floats, Floats]:
            """Over that distance below each cell's value, and above it. Each is cells × columns."""
            moved = (_moved(table, slope_in, sign * distance) for sign in (-1, 1))
            below, above = ((recipe.columns(coding, one) - here) / (one[slope_in] - centre)[:, None] for one in moved)
            return below, above

        here = recipe.columns(coding, table)
        below, above = slopes(step)
        gap = abs(above - below)
        sizes = abs(here) + 10 * bool(recipe.smooths)  # A smooth's column is a sum of parts near 1, which may cancel.
        is_broken = gap > 1e-3 * (abs(above) + abs(below)) + 1e-13 * sizes / step[:, None]
        if is_broken.any():  # On a smooth curve, the gap between the two sides shrinks with the distance.
            is_broken &= gap > abs(np.subtract(*slopes(10 * step))) / 2
        if is_broken.any():
            raise CrossedError(
                f"The model has a step or a corner at {slope_in} = {centre[is_broken.any(axis=1)][0]:.6g}, and so no "
                "slope there. Take slopes on either side of it with at=, or compare means with emmeans()."
            )
        return (above + below) / 2

    def _evaluated(self, cells: Cells, read: Sequence[str], evaluate: Callable[[Table], Floats]) -> Floats:
        """A factor such as `interaction(a, b)` has no level for an empty cell, whose values are then NaN."""
        try:
            return evaluate(self.table(cells))
        except DataError:
            recipe = self.design.recipe
            seen = np.ones(_count(cells), dtype=bool)
            for columns in (recipe.columns_read([name]) for name in recipe.levels):
                if len(columns) > 1 and set(columns) <= set(read) and all(map(self._is_counted, columns)):
                    seen &= self._counts(cells, columns) > 0
            if seen.all():
                raise
        found = evaluate(self.table(_some_of(cells, seen)))
        values = np.full((len(seen), found.shape[1]), np.nan)
        values[seen] = found
        return values

    def _weights(self, cells: Cells) -> Floats:
        """Each cell's weight within its mean, up to a factor."""
        hidden = [name for name in cells if name not in self.shown and self._is_counted(name)]
        if self.weights == "cells":
            return self._counts(cells, [*hidden, *filter(self._is_counted, self.shown)])
        # As in emmeans, nested factors make counts those within each of their parents.
        all_parents = [parent for name in hidden for parent in self.nests.get(name, ())]
        if self.weights == "proportional":
            return self._counts(cells, [*hidden, *all_parents])
        weights = np.ones(_count(cells))
        for name in hidden:
            parents = self.nests.get(name, [])
            if self.weights == "outer":
                within = [*parents, *(parent for parent in all_parents if parent in self.shown)]
                weights *= self._counts(cells, [name, *within]) / self._counts(cells, within)
            elif parents:
                keys = self._keys(cells, parents)
                _, firsts = np.unique(self._keys(cells, [name, *parents]), return_index=True)
                weights /= np.bincount(keys[firsts])[keys]
        return weights

    def _is_counted(self, name: str) -> bool:
        return self.axes[name].codes is not None

    def _counts(self, cells: Cells, names: Sequence[str]) -> Floats:
        """For each cell, the total weight of the fitted rows on the grid that match it in the columns `names`."""
        names = list(dict.fromkeys(names))
        rows = {name: axis.codes for name, axis in self.axes.items() if axis.codes is not None}
        if not names:
            return np.ones(_count(cells))
        on_grid = self.rows_on_grid()
        prior = None if self.design.recipe.variances else self.design.weights
        factors = [found for found in (prior, self.design.trials) if found is not None]
        weights = np.prod(factors, axis=0)[on_grid] if factors else None
        size = prod(len(self.axes[name]) for name in names)
        return np.bincount(self._keys(_some_of(rows, on_grid), names), weights, size)[self._keys(cells, names)]

    def _keys(self, cells: Cells, names: Sequence[str]) -> Indices:
        """A number for each cell's combination of some columns, in the order of `cells()`."""
        keys = np.zeros(_count(cells), dtype=int)
        for name in reversed(names):
            keys = keys * len(self.axes[name]) + cells[name]
        return keys


def _moved(table: Table, name: str, distance: Floats) -> Table:
    return replace(table, columns=table.columns | {name: np.asarray(table[name], dtype=float) + distance})


def spelled(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _count(cells: Cells) -> int:
    return max(map(len, cells.values()), default=1)


def _some_of(cells: Cells, chosen: Mask) -> Cells:
    return {name: codes[chosen] for name, codes in cells.items()}


def distinct(columns: Iterable[Any], count: int) -> tuple[Indices, Indices]:
    """The first row of each combination of some columns' values, and each row's. The last column changes fastest."""
    codes = (pd.factorize(values, use_na_sentinel=False)[0] for values in columns)
    return distinct_rows(np.zeros(count, dtype=int), *codes)


def fitted_mean(design: Design, name: str) -> Any:
    """That of a column of numbers or times, with each row as often as its weight counts it."""
    values = pd.Series(fitted_column(design, name))
    plain = values.mean()
    if design.counts is None:
        return plain
    return plain + ((values - plain) * (design.counts / design.counts[values.notna()].sum())).sum()


def fitted_column(design: Design, name: str) -> Any:
    return design.rows.table[name][design.rows.fitted]
