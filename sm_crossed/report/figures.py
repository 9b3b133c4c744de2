"""What the plots share: matplotlib, imported on use, one look, and the plot with a panel for each group."""

import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..design import Design, as_labels
from ..families.links import IDENTITY, Link
from ..inference.means.grid import fitted_column, spelled
from ..support import CrossedError, Floats, Indices
from ..support.basis import orthonormalise

if TYPE_CHECKING:
    from matplotlib.axes import Axes as Axes
    from matplotlib.figure import Figure as Figure
else:
    Axes = Figure = Any

# From Okabe and Ito's palette, which survives colour blindness and greyscale.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE = COLOURS[0]
ORANGE = COLOURS[1]
GREY = "0.55"
# With more marks than this, a vector file holds them as one image.
MANY_MARKS = 2000
MOST_PANELS = 48
LINE_COLOURS = {"pooled regression": GREY, "fixed effects": GREY, "mixed model": BLUE, "own regression": ORANGE}


def new_figure(width: float, height: float, layout: str | None = "constrained") -> Figure:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    return shown_once(pyplot.figure(figsize=(width, height), layout=layout))


def shown_once(figure: Any) -> Figure:
    """A notebook shows the value of a cell's last line, and then each figure that is still open."""
    figure._repr_mimebundle_ = partial(_close_if_inline, figure)  # IPython calls this whenever it shows the figure.
    return figure


def _close_if_inline(figure: Figure, **formats: Any) -> None:
    from matplotlib import pyplot

    if "inline" in pyplot.get_backend():
        pyplot.close(figure)


def new_axes(
    count: int, columns: int, width: float, height: float, ax: Any, share: bool = False, beside: float = 0.0
) -> tuple[Figure, list[Any]]:
    """`count` panels of a size in inches, with room `beside` them for a legend, or else the user's own axes."""
    if ax is not None:
        if count > 1 or not hasattr(ax, "plot"):
            raise CrossedError(f"ax= takes one matplotlib Axes for a plot of one panel. This plot has {count}.")
        return shown_once(ax.figure.figure), [ax]  # The outer figure, if the axes are in a subfigure.
    rows = ceil(count / columns)
    scale = 1.3 if count == 1 else 1.0
    figure = new_figure(scale * width * columns + 0.5 + beside, scale * height * rows + 0.4)
    panels = [figure.add_subplot(rows, columns, 1)]
    shared = {"sharex": panels[0], "sharey": panels[0]} if share else {}
    for number in range(1, count):
        panels.append(figure.add_subplot(rows, columns, number + 1, **shared))
        panels[-1].tick_params(labelleft=not (share and number % columns))
    return figure, panels


def colours_for(count: int) -> list[Any]:
    """No two alike."""
    from matplotlib import colormaps

    return list(COLOURS if count <= len(COLOURS) else colormaps["turbo"](np.linspace(0.05, 0.95, count)))


def literal(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def wrapped(text: object, width: int = 30) -> str:
    """An interaction's name may break after a colon."""
    return literal(textwrap.fill(spelled(text).replace(":", ": "), width).replace(": ", ":"))


def shortened(level: object, width: int = 22) -> str:
    """A level's label, with the middle of a long one left out."""
    text = spelled(level)
    return literal(text if len(text) <= width else f"{text[: width // 2 - 1]}…{text[-(width // 2) :]}")


def finish(axes: Any, x: object = "", y: object = "", title: object = "") -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel=wrapped(x), ylabel=wrapped(y))
    axes.set_title(literal(title), fontsize="medium")


def points(axes: Any, x: Any, y: Any, colour: str = BLUE, **style: Any) -> None:
    """Marks that grow smaller and fainter as they grow many."""
    look: dict[str, Any] = {"markersize": 4, "alpha": 0.9, "markeredgewidth": 0}
    if len(x) > 100:
        look |= {"markersize": 3, "alpha": 0.5}
    if len(x) > MANY_MARKS:
        look |= {"markersize": 1.5, "alpha": 0.3, "rasterized": True}
    axes.plot(x, y, "o", color=colour, **(look | style))


def guides(axes: Any, x: float | None = None, y: float | None = None) -> None:
    for draw, place in ((axes.axvline, x), (axes.axhline, y)):
        if place is not None:
            draw(place, color=GREY, linewidth=0.8, linestyle="--", zorder=1)


def plot_panels(
    design: Design,
    codes: Indices,
    labels: pd.Index,
    lines: Mapping[str, Floats],
    x: str | None,
    levels: Any,
    ax: Any,
    slopes: Sequence[str] = (),
    link: Link = IDENTITY,
) -> Figure:
    """`lines` holds each model's linear predictor, with any offset. By default, `x` is the first of the `slopes`."""
    x, positions, ticks = abscissa(design, x, slopes)
    chosen = _chosen(labels, levels)
    response = design.response if design.trials is None else design.response / design.trials
    quantity = design.recipe.outcome_name
    if link.name == "identity":
        offset = design.offset_or_zero
        response = response - offset
        lines = {name: line - offset for name, line in lines.items()}
        if not design.recipe.mean_smooths:  # Least squares has no counterpart of a smooth.
            lines = {"pooled regression": _pooled(design), **lines}
        quantity += "" if design.offset is None else " less the offset"
    fitted = np.column_stack(list(lines.values()))  # rows × lines
    curves = _functions_of(design, x, positions) if ticks is None else None
    columns = min(len(chosen), ceil(np.sqrt(1.15 * len(chosen))))
    figure, panels = _small_panels(len(chosen), columns) if ax is None else new_axes(len(chosen), 1, 0, 0, ax)
    shown = np.isin(codes, chosen)
    heights = np.append(response[shown], link.inverse(fitted[shown]))
    limits = {"xlim": _padded(positions, 0.15), "ylim": _padded(heights, 0.06)}
    for number, (code, axes) in enumerate(zip(chosen, panels, strict=True)):
        own = np.flatnonzero((codes == code) & ~np.isnan(positions))
        axes.set(**limits)
        points(axes, positions[own], response[own], "0.25", markersize=2.5, alpha=0.6)
        # Other predictors vary within a panel, so each line is the part of the fitted values that x accounts for.
        places, firsts = np.unique(positions[own], return_index=True)
        basis = 1.0 * (positions[own, None] == places) if curves is None else curves[own]
        roots = design.roots_or_one[own, None]
        along = link.inverse(basis[firsts] @ np.linalg.lstsq(roots * basis, roots * fitted[own])[0])
        for name, values in zip(lines, along.T, strict=True):
            axes.plot(places, values, color=LINE_COLOURS[name], linewidth=1.3, label=name)
        if ticks is not None:
            axes.set_xticks(*ticks)
        if ax is None:
            _finish_small(axes, labels[code], number % columns == 0, number + columns >= len(chosen))
        else:
            finish(axes, x, quantity, f"{labels.name} {labels[code]}")
            axes.legend(frameon=False)
    if ax is None:
        width, height = figure.get_size_inches()
        figure.legend(*axes.get_legend_handles_labels(), loc="upper center", ncols=3, frameon=False, fontsize=9)
        which = f"; {len(chosen)} of {len(labels):,} are shown" if len(chosen) < len(labels) else ""
        figure.supxlabel(literal(f"{x} (a panel for each {labels.name}{which})"), fontsize=10, y=0.08 / height)
        figure.supylabel(literal(quantity), fontsize=10, x=0.08 / width)
    return figure


def _small_panels(count: int, columns: int) -> tuple[Figure, list[Any]]:
    """With fixed margins, since a layout engine is slow for so many."""
    rows = ceil(count / columns)
    width = max(1.05 * columns + 0.8, 5)
    height = max(1.05 * rows + 1.2, 3.2)
    figure = new_figure(width, height, None)
    margins = {"left": 0.75 / width, "right": 1 - 0.1 / width, "bottom": 0.65 / height, "top": 1 - 0.6 / height}
    grid = figure.add_gridspec(rows, columns, wspace=0.1, hspace=0.32, **margins)
    return figure, [figure.add_subplot(grid[number]) for number in range(count)]


def _finish_small(axes: Any, level: Any, is_leftmost: bool, is_lowest: bool) -> None:
    finish(axes)
    axes.set_title(shortened(level, 14), fontsize=8, pad=2, y=1)
    for axis in (axes.xaxis, axes.yaxis):
        if axis.isDefault_majloc:
            axis.get_major_locator().set_params(nbins=3)
    axes.tick_params(labelsize=7, length=2, labelleft=is_leftmost, labelbottom=is_lowest)


def _padded(values: Floats, share: float) -> tuple[float, float]:
    low = np.nanmin(values)
    high = np.nanmax(values)
    margin = share * (high - low) or 0.5
    return low - margin, high + margin


def _pooled(design: Design) -> Floats:
    """The least-squares fit of the fixed part."""
    roots = design.roots_or_one
    columns = design.basis.columns
    return columns @ (columns.T @ (roots * design.net_response)) / roots


def _functions_of(design: Design, x: str, positions: Floats) -> Floats:
    """A basis (rows × columns) for a line in `x`, and for the model's own columns in `x` alone."""
    recipe = design.recipe
    needs = {block.term: block.needs for block in recipe.fixed.blocks}
    in_x_alone = [recipe.columns_read(needs[term]) == [x] for term in recipe.owners]
    line = np.column_stack([np.ones(len(positions)), np.where(np.isnan(positions), np.nanmean(positions), positions)])
    blocks = [term.block for term in recipe.smooths.values() if recipe.columns_read(term.block.covariates) == [x]]
    bends = [block.at(block.points(design.values)) for block in blocks[:1]]
    return orthonormalise(np.hstack([line, design.fixed[:, in_x_alone], *bends])).columns


def _chosen(labels: pd.Index, levels: Any) -> Indices:
    if levels is None:
        return np.linspace(0, len(labels) - 1, min(len(labels), MOST_PANELS)).round().astype(int)
    chosen = labels.get_indexer(pd.Index(levels if np.ndim(levels) else [levels]))
    if not len(chosen) or (chosen < 0).any():
        raise CrossedError(f"levels must be a list of levels of {labels.name!r}, such as {labels[:2].tolist()}.")
    return chosen


def abscissa(design: Design, name: str | None, slopes: Sequence[str]) -> tuple[str, Floats, Any]:
    """The column along the axis: its name, each row's position, and the ticks' places and labels if it has few values.

    Without a name or a slope, it is the first fixed predictor that is a number, or else the first factor.
    """
    recipe = design.recipe
    in_order = sorted(recipe.fixed.variables, key=lambda variable: variable in recipe.levels)
    columns = recipe.columns_read([*slopes, *in_order])
    if name and name not in design.rows.table:
        raise CrossedError(f"The data has no column {name!r}. The model's predictors are {columns}.")
    if not (name or columns):
        raise CrossedError(f"Name the column to draw along with x=. The model's predictors are {columns}.")
    name = name or columns[0]
    values = fitted_column(design, name)
    present = ~np.asarray(pd.isna(values))
    labels = as_labels(values[present]).without_unused()
    count = len(labels.levels)
    is_number = values.dtype.kind in "fiu"
    places = labels.levels.to_numpy(float) if is_number else np.arange(count)
    positions = np.full(len(values), np.nan)
    positions[present] = places[labels.codes]
    if is_number and count > 3:
        return name, positions, None
    width = 22 if is_number else max(16 // count, 4)
    return name, positions, (places, [shortened(level, width) for level in labels.levels])
