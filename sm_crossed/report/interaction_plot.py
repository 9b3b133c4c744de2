"""Marginal means with their intervals: one column along the axis, a line for others, and panels for the rest."""

from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..inference.marginal_means import MarginalMeans, Names, names_in
from ..inference.reference_grid import fitted_column
from ..support.arrays import Floats, Indices
from ..support.errors import CrossedError
from .figures import BLUE, colours_for, finish, literal, new_axes, points, shortened, wrapped

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MARKERS = "osD^vPX"
MOST_PANELS = 48
# More values of a number than this make a curve with a band.
MOST_POINTS = 6
# More levels than this are a list, such as varieties, which a line would only clutter.
MOST_JOINED = 12


def plot_means(means: MarginalMeans, x: str | None, trace: Names, panel: Names, data: str | None, ax: Any) -> "Figure":
    table = means.table
    labels = table.index.to_frame(index=False)
    x, trace, panel = _roles(list(labels), x, trace, panel, one_panel=ax is not None)
    steps, levels = pd.factorize(labels[x], use_na_sentinel=False)
    traces, trace_names = _combinations(labels, trace)
    panels, panel_names = _combinations(labels, panel)
    if len(panel_names) > MOST_PANELS:
        raise CrossedError(f"That would be {len(panel_names):,} panels. Choose some levels of {panel} with at=.")
    is_number = levels.dtype.kind in "fiu" and x not in means.fit.recipe.groupings
    is_curve = is_number and len(levels) > MOST_POINTS
    ticks = levels.to_numpy(float) if is_number else np.arange(len(levels), dtype=float)
    gap = np.diff(np.sort(ticks)).min() if len(ticks) > 1 else 1.0
    # Each line's means are moved aside a little, so that their intervals do not hide each other.
    lane = 0.0 if is_curve else gap * min(0.16, 0.6 / len(trace_names))
    positions = ticks[steps] + lane * (traces - (len(trace_names) - 1) / 2)
    raw = None if data is None else _raw_means(means, labels, data)

    columns = _panels_in_a_row(labels, panel, len(panel_names))
    width = 3.2 if is_curve else min(1.6 + 0.45 * len(levels), 9)
    figure, grid = new_axes(len(panel_names), columns, width, 2.8, ax, share=True, beside=1.3 * bool(trace))
    colours = colours_for(len(trace_names)) if trace else [BLUE]
    handles = {}
    for number, axes in enumerate(grid):
        for line in np.unique(traces[panels == number]):
            rows = np.flatnonzero((panels == number) & (traces == line))
            rows = rows[np.argsort(positions[rows])]
            if raw is not None:
                _draw_raw(axes, raw[raw.index.isin(rows)], positions, lane or 0.1 * gap, colours[line])
            style = {"color": colours[line], "label": " " + trace_names[line]}
            marker = None if is_curve else MARKERS[line % len(MARKERS)]
            handles[line] = _draw_means(axes, positions[rows], table.iloc[rows], marker, style)
        if not is_curve:
            _label_ticks(axes, ticks, levels, gap)
        is_lowest = number + columns >= len(grid)
        quantity = means.response_name if means.slope_in is None else f"Slope of {means.response_name}"
        finish(axes, x if is_lowest else "", "" if number % columns else quantity)
        axes.set_title(_panel_title(labels[panel][panels == number]), fontsize="medium")
        axes.tick_params(labelbottom=is_lowest)

    heading = literal(f"{means.title} with {100 * (1 - means.alpha):g}% intervals")
    heading += literal(f"\nDots: the raw means of each {data}") if data else ""
    if panel:
        figure.suptitle(heading, fontsize="medium")
    else:
        grid[0].set_title(heading, fontsize="medium")
    if trace:
        owner, place = (figure, "outside right center") if ax is None else (ax, "best")
        in_order = [handles[line] for line in sorted(handles)]
        title = literal(", ".join(trace))
        owner.legend(handles=in_order, loc=place, title=title, frameon=False, ncols=ceil(len(handles) / 12))
    return figure


def _roles(
    columns: list[str], x: str | None, trace: Names, panel: Names, one_panel: bool
) -> tuple[str, list[str], list[str]]:
    """Every column gets one role."""
    traces = names_in(trace)
    panels = names_in(panel)
    given = [*names_in(x), *traces, *panels]
    free = [name for name in columns if name not in given]
    if len(given) + len(free) > len(columns) or not (isinstance(x, str) or (x is None and free)):
        raise CrossedError(f"x, trace and panel must share out the means' columns, with one for x: {columns}.")
    x = x or free.pop(0)
    if trace is None and free:
        traces.append(free.pop(0))
    if one_panel and panels:
        raise CrossedError("ax= holds one panel. Leave out either it or panel=.")
    return (x, traces + free, panels) if one_panel else (x, traces, panels + free)


def _combinations(labels: pd.DataFrame, names: list[str]) -> tuple[Indices, list[str]]:
    """Each mean's combination of some columns, and the combinations' names. The first column changes fastest."""
    keys = np.zeros(len(labels), dtype=int)
    for name in reversed(names):
        codes, levels = pd.factorize(labels[name], use_na_sentinel=False)
        keys = keys * len(levels) + codes
    _, firsts, codes = np.unique(keys, return_index=True, return_inverse=True)
    return codes, [", ".join(shortened(labels[name][row]) for name in names) for row in firsts]


def _panels_in_a_row(labels: pd.DataFrame, panel: list[str], count: int) -> int:
    """With several columns, the first runs across and the others down."""
    across = labels[panel[0]].nunique(dropna=False) if len(panel) > 1 else count
    return across if across <= 4 else max(ceil(count**0.5), 3)


def _panel_title(labels: pd.DataFrame) -> str:
    return "\n".join(f"{literal(name)}: {shortened(labels[name].iloc[0])}" for name in labels)


def _draw_means(axes: Any, positions: Floats, table: pd.DataFrame, marker: str | None, style: dict[str, Any]) -> Any:
    """Without a marker, a curve in a band."""
    if marker is None:
        axes.fill_between(positions, table.lower, table.upper, color=style["color"], alpha=0.2, linewidth=0)
    else:
        axes.vlines(positions, table.lower, table.upper, color=style["color"], linewidth=1.5, zorder=3)
    joined = marker is None or len(positions) <= MOST_JOINED
    return axes.plot(positions, table.estimate, marker=marker, linestyle="-" if joined else "", zorder=3, **style)[0]


def _draw_raw(axes: Any, raw: pd.Series, positions: Floats, lane: float, colour: Any) -> None:
    # Multiples of the golden ratio scatter the dots evenly, and alike on every call.
    jitter = 0.7 * lane * (np.arange(len(raw)) * 0.618034 % 1 - 0.5)
    points(axes, positions[raw.index] + jitter, raw.to_numpy(), colour, alpha=0.3, markersize=3, zorder=2)


def _label_ticks(axes: Any, ticks: Floats, levels: pd.Index, gap: float) -> None:
    many = len(levels) > 8
    names = [shortened(level, 30) if many else wrapped(level, 12) for level in levels]
    step = ceil(len(levels) / 60)
    rotation = 90 if many and max(map(len, names)) > 3 else 0
    axes.set_xticks(ticks[::step], names[::step], rotation=rotation, fontsize=8 if len(levels) > 20 else None)
    axes.set_xlim(ticks.min() - 0.5 * gap, ticks.max() + 0.5 * gap)


def _raw_means(means: MarginalMeans, labels: pd.DataFrame, unit: str) -> pd.Series:
    """Each unit's mean response in each of the table's cells, on the table's scale, indexed by the cell's place."""
    design = means.fit.design
    if not isinstance(unit, str) or unit not in design.rows.table:
        raise CrossedError(f"data must name a column, such as a grouping factor: {list(means.fit.recipe.groupings)}.")
    has_link = means.fit.link.name != "identity"
    if means.slope_in or design.recipe.has_thresholds or (has_link and not means.scale):
        raise CrossedError("Raw means go with means on the response's scale. For a link, call back_transform() first.")
    columns = [pd.Series(fitted_column(design, name)).astype(object) for name in labels]
    cells = pd.MultiIndex.from_frame(labels.astype(object)).get_indexer(pd.MultiIndex.from_arrays(columns))
    if (cells < 0).all():
        raise CrossedError(f"No row has the values of {list(labels)} that the means are at, so there are no raw means.")
    weights = np.ones(len(design)) if design.weights is None else design.weights
    trials = 1.0 if design.trials is None else design.trials
    rows = pd.DataFrame({"total": weights * design.response, "weight": weights * trials})
    sums = rows.groupby([cells, pd.factorize(fitted_column(design, unit))[0]]).sum().drop(-1, errors="ignore")
    raw = (sums.total / sums.weight).droplevel(1)
    return pd.Series(means.scale.inverse(raw.to_numpy()), raw.index) if means.scale and not has_link else raw
