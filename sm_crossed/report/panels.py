"""A panel for each group: its rows, and the lines that different models draw through them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..design.build import Design
from ..design.tables.labels import as_labels
from ..support.arrays import Floats, Indices
from ..support.basis import orthonormalise
from ..support.errors import CrossedError
from .figures import BLUE, GREY, ORANGE, finish, literal, new_figure, points, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_PANELS = 48
LINE_COLOURS = {"pooled regression": GREY, "mixed model": BLUE, "own regression": ORANGE}


def plot_panels(
    design: Design, codes: Indices, labels: pd.Index, lines: Mapping[str, Floats], x: str | None, levels: Any
) -> "Figure":
    """`lines` holds each model's fitted values, which are joined along the predictor `x`."""
    x, positions, ticks = _predictor(design, x)
    chosen = _chosen(labels, levels)
    response = design.net_response
    names, fitted = ["pooled regression", *lines], np.column_stack([_pooled(design), *lines.values()])
    curves = _columns_of(design, x, positions) if ticks is None else None
    columns = min(len(chosen), int(np.ceil(np.sqrt(1.15 * len(chosen)))))
    rows = -(-len(chosen) // columns)
    width, height = max(1.05 * columns + 0.8, 5), max(1.05 * rows + 1.2, 3.2)
    figure = new_figure(width, height, None)
    margins = {"left": 0.75 / width, "right": 1 - 0.1 / width, "bottom": 0.65 / height, "top": 1 - 0.6 / height}
    grid = figure.add_gridspec(rows, columns, wspace=0.1, hspace=0.32, **margins)
    shown = np.isin(codes, chosen)
    limits = [
        np.array([v.min(), v.max()]) + np.ptp(v) * np.array([-pad, pad])
        for v, pad in ((positions, 0.15), (response[shown], 0.06))
    ]
    for number, code in enumerate(chosen):
        axes, own = figure.add_subplot(grid[number], xlim=limits[0], ylim=limits[1]), np.flatnonzero(codes == code)
        points(axes, positions[own], response[own], "0.25", markersize=2.5, alpha=0.6)
        # Other predictors vary within a panel, so each line is the part of the fitted values that x accounts for.
        places, first = np.unique(positions[own], return_index=True)
        basis = 1.0 * (positions[own, None] == places) if curves is None else curves[own]
        along = basis[first] @ np.linalg.lstsq(basis, fitted[own])[0]
        for name, values in zip(names, along.T, strict=True):
            axes.plot(places, values, color=LINE_COLOURS[name], linewidth=1.3, label=name)
        finish(axes)
        axes.set_title(shortened(labels[code], 14), fontsize=8, pad=2, y=1)
        axes.locator_params(nbins=3)
        if ticks is not None:
            axes.set_xticks(*ticks)
        axes.tick_params(
            labelsize=7, length=2, labelleft=not number % columns, labelbottom=number + columns >= len(chosen)
        )
    figure.legend(
        *axes.get_legend_handles_labels(), loc="upper center", ncols=len(lines) + 1, frameon=False, fontsize=9
    )
    which = f"; {len(chosen)} of {len(labels):,} are shown" * (len(chosen) < len(labels))
    figure.supxlabel(literal(f"{x} (a panel for each {labels.name}{which})"), fontsize=10, y=0.08 / height)
    figure.supylabel(
        literal(design.recipe.response_name + " less the offset" * (design.offset is not None)),
        fontsize=10,
        x=0.08 / width,
    )
    return figure


def _pooled(design: Design) -> Floats:
    roots, columns = design.roots_or_one, design.basis.columns
    return columns @ (columns.T @ (roots * design.net_response)) / roots


def _columns_of(design: Design, x: str, positions: Floats) -> Floats:
    """Functions of `x` alone: a line, and the model's own columns in x."""
    recipe = design.recipe
    uses = [set(recipe.columns_read(term)) for term in recipe.owners]
    columns = np.column_stack([np.ones(len(positions)), positions, design.fixed[:, [used == {x} for used in uses]]])
    return orthonormalise(columns).columns


def _chosen(labels: pd.Index, levels: Any) -> Indices:
    if levels is None:
        return np.linspace(0, len(labels) - 1, min(len(labels), MOST_PANELS)).round().astype(int)
    chosen = labels.get_indexer(pd.Index(levels))
    if not len(chosen) or (chosen < 0).any():
        raise CrossedError(f"levels must be a list of levels of {labels.name!r}, such as {labels[:2].tolist()}.")
    return chosen


def _predictor(design: Design, name: str | None) -> tuple[str, Floats, tuple[Floats, list[str]] | None]:
    """Its name, each row's position, and the ticks if it has few values."""
    recipe = design.recipe
    columns = recipe.columns_read(recipe.fixed.variables)
    if not (name in design.rows.table if name else columns):
        raise CrossedError(f"Name the column to draw along with x=. The model's predictors are {columns}.")
    name = name or columns[0]
    values = design.rows.table[name][design.rows.fitted]
    labels = as_labels(values).without_unused()
    if values.dtype.kind not in "fiu":
        return (
            name,
            labels.codes,
            (
                np.arange(len(labels.levels)),
                [shortened(level, max(16 // len(labels.levels), 4)) for level in labels.levels],
            ),
        )
    ticks = (
        (labels.levels.to_numpy(float), [f"{level:g}" for level in labels.levels]) if len(labels.levels) < 4 else None
    )
    return name, np.asarray(values, dtype=float), ticks
