"""Plots of the tables that a fit gives: marginal means, their contrasts, and power by sample size.

The means have one column along the axis, a line for others, and panels for the rest.
"""

import textwrap
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..inference.means.grid import distinct, fitted_column
from ..inference.means.marginal_means import Means, Names, names_in
from ..support import CrossedError, Floats, Indices, NotedFrame
from . import figures
from .figures import COLOURS, Axes, Figure, finish, guides, literal, new_axes, points, shortened

MARKERS = "osD^vPX"
# More values of a number than this make a curve with a band.
MOST_POINTS = 6
# More levels than this are a list, such as varieties, which a line would only clutter.
MOST_JOINED = 12
# So many characters of a note fit in an inch.
NOTE_CHARACTERS = 15
MOST_ROWS = 120
# The column along the axis, those with lines, and those with panels.
Roles = tuple[str, list[str], list[str]]


class Placement(NamedTuple):
    """Where the means go along the axis: the `ticks` of the `levels`, and each mean's position beside its tick.

    `gap` is the least distance between ticks, and `lane` that between two lines' means at one tick.
    """

    levels: pd.Index
    ticks: Floats
    positions: Floats
    gap: float
    lane: float
    is_curve: bool
    is_joined: bool


class Caption(NamedTuple):
    """What a plot of a table says. A dashed line is drawn at any `null`."""

    heading: str
    quantity: str
    null: float | None


class Contrasts(NotedFrame):
    """What `pairs` and `contrast` return: a row for each contrast. Tables made from it have pandas' own `plot`."""

    _metadata = ["caption"]  # noqa: RUF012
    caption: Caption

    @classmethod
    def of(cls, table: pd.DataFrame, means: Means, null: float, is_ratio: bool, level: float) -> "Contrasts":
        quantity = f"Difference in {'the slope of ' * bool(means.slope_in)}{means.response_name}"
        if is_ratio:
            scale = None if means.population else means.scale or means.back_transform().scale
            quantity = f"{scale.ratio} of {scale.name}" if scale else f"Ratio of {means.response_name}"
        contrasts = cls(table)
        contrasts.attrs = table.attrs
        heading = f"Contrasts with {100 * level:g}% intervals"
        contrasts.caption = Caption(heading, quantity[0].upper() + quantity[1:], null)
        return contrasts

    def plot(self, x: str | None = None, trace: Names = None, panel: Names = None, *, ax: Axes | None = None) -> Figure:
        """The contrasts with their intervals and a line at the null. Along a covariate, a curve in a band.

        Parameters
        ----------
        x : str, optional
            The column along the axis, by default the first of `by`. With "contrast", or no `by`, each has a row.
        trace, panel, ax
            As for the `plot` of the means.

        Examples
        --------
        >>> fit.emmeans("arm", by="age", at={"age": range(20, 61)}).pairs().plot()
        """
        table = pd.DataFrame(self, copy=True)
        # A one-sided interval runs to the edge.
        ends = np.append(table[["estimate", "lower", "upper"]], self.caption.null or 0)
        ends = ends[np.isfinite(ends)]
        table[["lower", "upper"]] = table[["lower", "upper"]].clip(ends.min(), ends.max())
        table.attrs = self.attrs
        contrast, *by = table.index.names
        if x == contrast or (x is None and not by):
            return _plot_rows(table, self.caption, ax)
        roles = _roles([*by[:1], contrast, *by[1:]], x, trace, panel, one_panel=ax is not None)
        return _plot_table(table, roles, self.caption, ax)


def _plot_rows(table: pd.DataFrame, caption: Caption, ax: Any) -> Figure:
    """A forest of estimates, from the top down."""
    if len(table) > MOST_ROWS:
        raise CrossedError(f"That would be {len(table):,} rows. Choose some levels with at=, or other contrasts.")
    figure, (axes,) = new_axes(1, 1, 4.2, 0.6 + 0.2 * len(table), ax)
    places = np.arange(len(table))
    axes.hlines(places, table.lower, table.upper, color=COLOURS[0], linewidth=1.5)
    points(axes, table.estimate, places, markersize=6, alpha=1)
    guides(axes, x=caption.null)
    names = [", ".join(shortened(level, 40) for level in row) for row in table.index.to_frame().to_numpy()]
    axes.set_yticks(places, names)
    axes.set_ylim(len(table) - 0.5, -0.5)
    axes.locator_params("x", nbins=6)
    finish(axes, caption.quantity, "", caption.heading)
    _write_notes(figure, ax, table.attrs["notes"])
    return figure


def plot_means(means: Means, x: str | None, trace: Names, panel: Names, data: str | None, ax: Any) -> Figure:
    table = means.table
    labels = table.index.to_frame(index=False)
    roles = _roles(_in_order(means, labels), x, trace, panel, one_panel=ax is not None)
    raw = None if data is None else _raw_means(means, labels, data)
    heading = f"{means.title} with {100 * (1 - means.alpha):g}% intervals"
    if data is not None:
        has_zero_part = means.fit.recipe.submodels.keys() - {"dispersion"}
        heading += f"\nDots: the raw means of each {data}{', zeros included' if has_zero_part else ''}"
    quantity = means.response_name if means.slope_in is None else f"Slope of {means.response_name}"
    caption = Caption(heading, quantity, 0 if means.slope_in else None)
    return _plot_table(table, roles, caption, ax, raw, is_random=roles[0] in means.fit.recipe.groupings)


def _plot_table(
    table: pd.DataFrame, roles: Roles, caption: Caption, ax: Any, raw: pd.Series | None = None, is_random: bool = False
) -> Figure:
    x, trace, panel = roles
    labels = table.index.to_frame(index=False)
    traces, trace_names = _combinations(labels, trace)
    panels, panel_names = _combinations(labels, panel)
    if len(panel_names) > figures.MOST_PANELS:
        raise CrossedError(f"That would be {len(panel_names):,} panels. Choose some levels of {panel} with at=.")
    layout = _layout(labels[x], traces, is_random)
    # With several columns for the panels, the first runs across and the others down.
    across = labels[panel[0]].nunique(dropna=False) if len(panel) > 1 else len(panel_names)
    columns = across if across <= 4 else max(ceil(len(panel_names) ** 0.5), 3)
    width = 3.2 if layout.is_curve else min(1.6 + 0.45 * len(layout.levels), 8)
    figure, grid = new_axes(len(panel_names), columns, width, 2.8, ax, share=True, beside=1.3 if trace else 0)
    colours = figures.colours_for(len(trace_names))
    handles = {}
    for number, axes in enumerate(grid):
        for line in np.unique(traces[panels == number]):
            rows = np.flatnonzero((panels == number) & (traces == line))
            if raw is not None:
                _draw_raw(axes, layout, raw[raw.index.isin(rows)], colours[line])
            handles[line] = _draw_means(axes, layout, table, rows, colours[line], MARKERS[line % len(MARKERS)])
        guides(axes, y=caption.null)
        _label_ticks(axes, layout)
        is_lowest = number + columns >= len(grid)
        finish(axes, x if is_lowest else "", "" if number % columns else caption.quantity)
        own = labels[panels == number]
        axes.set_title("\n".join(f"{literal(name)}: {shortened(own[name].iloc[0])}" for name in panel), size="medium")
        axes.tick_params(labelbottom=is_lowest)

    set_heading = figure.suptitle if panel else grid[0].set_title
    set_heading(literal(caption.heading), fontsize="medium")
    _write_notes(figure, ax, table.attrs.get("notes", []))
    if trace:
        entries = [handles[line] for line in range(len(trace_names))], trace_names
        look: dict[str, Any] = {"title": literal(", ".join(trace)), "frameon": False, "ncols": ceil(len(handles) / 12)}
        if ax is None:
            figure.legend(*entries, loc="outside right center", **look)
        elif figure.get_layout_engine():
            ax.legend(*entries, loc="center left", bbox_to_anchor=(1, 0.5), **look)
        else:  # Nothing would make room beside the axes.
            ax.legend(*entries, loc="best", **look)
    return figure


def _in_order(means: Means, labels: pd.DataFrame) -> list[str]:
    """The columns in the order that they take roles. With one factor and one `by`, the more like a time comes first."""
    if len(means.factors) != 1 or len(means.by) != 1 or labels[means.factors[0]].nunique() > len(COLOURS):
        return list(labels)
    design = means.fit.design
    recipe = design.recipe
    times = recipe.columns_read([recipe.residual.term.time]) if recipe.residual else []
    units = next((design.codes_of(each) for each in recipe.factors.values() if each.membership is None), None)

    def likeness(name: str) -> tuple[bool, bool, bool, int]:
        count = labels[name].nunique()
        is_number = labels[name].dtype.kind in "fiu" and count > 2
        is_repeated = units is not None and pd.Series(fitted_column(design, name)).groupby(units).nunique().max() > 1
        return name in times, is_number, is_repeated, count

    return sorted(labels, key=likeness, reverse=True)


def _write_notes(figure: Figure, ax: Any, notes: list[str]) -> None:
    """Under the figure, which grows to hold them, or under the user's own axes."""
    if not notes:
        return
    inches = figure.get_figwidth() * (1 if ax is None else ax.get_position().width)
    lines = textwrap.wrap(" ".join(notes), max(int(NOTE_CHARACTERS * inches), 30))
    text = literal("\n".join(lines))
    look: dict[str, Any] = {"fontsize": 8, "color": "0.3"}
    if ax is None:
        figure.set_figheight(figure.get_figheight() + 0.14 * len(lines))
        figure.supxlabel(text, **look)
    else:
        ax.annotate(text, (0.5, 0), (0, -4), ax.xaxis.label, "offset points", ha="center", va="top", **look)


def _layout(along: pd.Series, traces: Indices, is_random: bool) -> Placement:
    steps, levels = pd.factorize(along, use_na_sentinel=False)
    is_number = levels.dtype.kind in "fiu" and not is_random
    is_curve = is_number and len(levels) > MOST_POINTS
    ticks = levels.to_numpy(float) if is_number else np.arange(len(levels), dtype=float)
    gap = np.diff(np.sort(ticks)).min() if len(ticks) > 1 else 1.0
    # Lines that share a tick are moved aside a little, so that their intervals do not hide each other.
    share_ticks = len(set(zip(steps, traces, strict=True))) > len(levels)
    lane = gap * min(0.16, 0.6 / (traces.max() + 1))
    shifts = lane * (traces - traces.max() / 2) if share_ticks and not is_curve else 0.0
    is_joined = is_curve or (len(levels) <= MOST_JOINED and not is_random)
    return Placement(levels, ticks, ticks[steps] + shifts, gap, lane, is_curve, is_joined)


def _roles(columns: list[str], x: str | None, trace: Names, panel: Names, one_panel: bool) -> Roles:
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
    firsts, codes = distinct((labels[name] for name in reversed(names)), len(labels))
    return codes, [", ".join(shortened(labels[name][row]) for name in names) for row in firsts]


def _draw_means(axes: Any, layout: Placement, table: pd.DataFrame, rows: Indices, colour: Any, marker: str) -> Any:
    """One line, from some `rows` of the table."""
    rows = rows[np.argsort(layout.positions[rows])]
    positions = layout.positions[rows]
    estimate, lower, upper = table[["estimate", "lower", "upper"]].to_numpy()[rows].T
    if layout.is_curve:
        axes.fill_between(positions, lower, upper, color=colour, alpha=0.2, linewidth=0)
    else:
        axes.vlines(positions, lower, upper, color=colour, linewidth=1.5, zorder=3)
    style = {"marker": "" if layout.is_curve else marker, "linestyle": "-" if layout.is_joined else ""}
    return axes.plot(positions, estimate, color=colour, zorder=3, **style)[0]


def _draw_raw(axes: Any, layout: Placement, raw: pd.Series, colour: Any) -> None:
    # Multiples of the golden ratio scatter the dots evenly, and alike on every call.
    jitter = 0.7 * layout.lane * (np.arange(len(raw)) * 0.618034 % 1 - 0.5)
    points(axes, layout.positions[raw.index] + jitter, raw.to_numpy(), colour, alpha=0.35, markersize=3, zorder=2)


def _label_ticks(axes: Any, layout: Placement) -> None:
    if layout.is_curve:
        return
    count = len(layout.levels)
    names = [shortened(level, 30) if count > 8 else figures.wrapped(level, 12) for level in layout.levels]
    step = ceil(count / 60)
    rotation = 90 if count > 8 and count * max(map(len, names)) > 60 else 0
    axes.set_xticks(layout.ticks[::step], names[::step], rotation=rotation, fontsize=8 if count > 20 else "medium")
    axes.set_xlim(layout.ticks.min() - layout.gap / 2, layout.ticks.max() + layout.gap / 2)


def _raw_means(means: Means, labels: pd.DataFrame, unit: str) -> pd.Series:
    """Each unit's mean response in each of the table's cells, on the table's scale, indexed by the cell's place."""
    design = means.fit.design
    if not isinstance(unit, str) or unit not in design.rows.table:
        raise CrossedError(f"data must name a column, such as a grouping factor: {list(means.fit.recipe.groupings)}.")
    has_link = means.fit.link.name != "identity"
    if means.slope_in or design.recipe.has_thresholds or design.recipe.is_censored:
        raise CrossedError("Slopes, latent means and censored responses have no raw values to show. Leave out data=.")
    if has_link and not (means.scale or means.population):
        raise CrossedError("Raw means go with means on the response's scale. For a link, call back_transform() first.")
    columns = [pd.Series(fitted_column(design, name)).astype(object) for name in labels]
    cells = pd.MultiIndex.from_frame(labels.astype(object)).get_indexer(pd.MultiIndex.from_arrays(columns))
    cells[~means.grid.rows_on_grid()] = -1
    if (cells < 0).all():
        raise CrossedError(f"No row has the values of {list(labels)} that the means are at, so there are no raw means.")
    weights = np.ones(len(design)) if design.weights is None else design.weights
    trials = 1.0 if design.trials is None else design.trials
    response = design.response
    if design.recipe.has_offset and means.population != "rows":
        # Each row is brought to the offset that its mean is at.
        excess = design.offset_or_zero - means.grid.offsets()[cells]
        if means.fit.link.name == "log":
            trials = trials * np.exp(excess)
        elif has_link:
            raise CrossedError("With this link, raw means cannot allow for an offset. Leave out data=.")
        else:
            response = response - excess
    rows = pd.DataFrame({"total": weights * response, "weight": weights * trials})
    sums = rows.groupby([cells, pd.factorize(fitted_column(design, unit))[0]]).sum().drop(-1, errors="ignore")
    raw = (sums.total / sums.weight).droplevel(1)
    return pd.Series(means.scale.inverse(raw.to_numpy()), raw.index) if means.scale and not has_link else raw


class PowerCurve(pd.DataFrame):
    """What `power` returns for several sizes: a row for each. Tables made from it are plain DataFrames."""

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Power against the first factor's number of levels, with Monte Carlo intervals.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw.

        Examples
        --------
        >>> fit.power("so", levels={"subject": [20, 40, 60], "item": [16, 32]}).plot()
        """
        table = pd.DataFrame(self).rename(columns={"power": "estimate"})
        table.index = table.index.set_names([f"Levels of {name}" for name in table.index.names])
        sizes = table.index.to_frame()
        across, *others = [name for name in sizes if sizes[name].nunique() > 1] or list(sizes)[:1]
        figure = _plot_table(table, (across, others, []), Caption(self.attrs.get("test", ""), "Power", None), ax)
        (ax or figure.axes[0]).set_ylim(0, 1.02)
        return figure
