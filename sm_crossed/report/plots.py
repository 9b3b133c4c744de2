"""Plots of a fit's random effects, its residuals and its marginal means."""

from collections.abc import Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from ..design.recipe import Grouping
from ..fit.fitted import Fit
from ..inference.regressions import Regressions, by_group
from ..measures.effects import coefficient_errors, conditional_variances, correlations, fixed_counterparts, parts_of
from ..support.arrays import Floats, Indices
from ..support.errors import CrossedError
from .figures import (
    BLUE,
    COLOURS,
    GREY,
    MANY_MARKS,
    ORANGE,
    finish,
    guides,
    literal,
    new_figure,
    points,
    shortened,
    wrapped,
)
from .panels import plot_panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_LABELS = 60
PANELS_IN_A_ROW = 4


def _effects(fit: Fit, grouping: Grouping) -> tuple[list[str], Floats, Floats]:
    """A factor's effects side by side: their names, their modes, and the fixed effects of the same names."""
    parts = list(parts_of(fit, grouping))
    names = [name for _, part in parts for name in part.names]
    modes = np.hstack([fit.modes[position] for position, _ in parts])
    return names, modes, fixed_counterparts(fit, names) @ fit.fixed_effects


def _thinned(count: int) -> Indices:
    """Ranks to draw. Of very many, the middle ones overlap: all of both tails are kept, and some of the middle."""
    return np.unique(np.r_[: min(count, 500), max(count - 500, 0) : count, : count : count // 3000 + 1])


def plot_effects(fit: Fit, groupings: Sequence[Grouping], add_fixed: bool, alpha: float) -> "Figure":
    effects = [_effects(fit, grouping) for grouping in groupings]
    columns = min(max(len(names) for names, *_ in effects), PANELS_IN_A_ROW)
    counts = [-(-len(names) // columns) for names, *_ in effects]
    heights = np.repeat([0.9 + 0.125 * len(g) if len(g) <= MOST_LABELS else 3.2 for g in groupings], counts)
    figure = new_figure(1.2 + 2.6 * columns, heights.sum())
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    for grouping, (names, modes, fixed), first in zip(groupings, effects, np.cumsum([0, *counts]), strict=False):
        positions = [position for position, _ in parts_of(fit, grouping)]
        errors = np.hstack(
            [coefficient_errors(fit, p) if add_fixed else np.sqrt(conditional_variances(fit, p)) for p in positions]
        )
        labelled, places = len(grouping) <= MOST_LABELS, _thinned(len(grouping))
        for column, name in enumerate(names):
            axes, centre = figure.add_subplot(grid[first * columns + column]), fixed[column] * add_fixed
            # Labelled levels keep one order across the panels, so that a level can be followed.
            order = np.argsort(modes[:, 0 if labelled else column], kind="stable")[places]
            values, half = centre + modes[order, column], -special.ndtri(alpha / 2) * errors[order, column]
            lines: dict[str, Any] = {"linewidth": 1.0 if labelled else 0.4, "rasterized": len(places) > MANY_MARKS}
            axes.hlines(places, values - half, values + half, color=BLUE if labelled else "#9CC7E0", **lines)
            points(axes, values, places, alpha=1, markersize=3.5 if labelled else 1.5)
            guides(axes, x=centre)
            leading, side = not column % columns, grouping.name if labelled else f"{grouping.name}, by rank"
            finish(axes, f"{name}, {'fixed plus random' if add_fixed else 'random'} effect", side * leading)
            axes.locator_params("x", nbins=5)
            if not half.any():
                axes.set(xlim=(centre - 1, centre + 1), xticks=[centre])
            if labelled:
                shown = order if leading else order[:0]
                axes.set_yticks(places[: len(shown)], [*map(shortened, grouping.labels[shown])], fontsize=7)
                axes.set_ylim(-1, len(places))
    return figure


def _own_regressions(fit: Fit, grouping: Grouping) -> tuple[Indices, Floats, Floats, Regressions]:
    """Each row's level, the factor's columns, the rest of the fixed part, and each level's own regression."""
    design, (_, _, fixed) = fit.design, _effects(fit, grouping)
    codes = design.codes_of(grouping)
    columns = np.hstack([design.parts[position].values for position, _ in parts_of(fit, grouping)])
    rest = design.fixed @ fit.fixed_effects - columns @ fixed
    return codes, columns, rest, by_group(columns, design.net_response - rest, codes, design.weights)


def plot_lines(fit: Fit, grouping: Grouping, x: str | None, levels: Any) -> "Figure":
    (codes, columns, rest, own), (_, modes, fixed) = _own_regressions(fit, grouping), _effects(fit, grouping)
    lines = {"mixed model": rest + np.vecdot(columns, (fixed + modes)[codes])}
    lines["own regression"] = rest + own.fitted
    return plot_panels(fit.design, codes, grouping.labels.rename(grouping.name), lines, x, levels)


def _pair_axes(pairs: Sequence[tuple[int, int]]) -> tuple["Figure", list[Any]]:
    columns = min(len(pairs), PANELS_IN_A_ROW - (len(pairs) < 7))
    rows = -(-len(pairs) // columns)
    figure = new_figure(*((5.2, 4.4) if len(pairs) == 1 else (3.0 * columns, 2.8 * rows + 0.3)))
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(len(pairs))]


def plot_shrinkage(fit: Fit, grouping: Grouping) -> "Figure":
    (names, modes, fixed), own = _effects(fit, grouping), _own_regressions(fit, grouping)[-1].estimates
    mixed, population = fixed + modes, list(fixed)
    if len(names) == 1:
        rank = np.argsort(np.argsort(mixed[:, 0]))
        names, population = [*names, f"{grouping.name}, by rank"], [*population, None]
        own, mixed = np.column_stack([own, rank]), np.column_stack([mixed, rank])
    pairs = [(0, column) for column in range(1, len(names))]
    figure, panels = _pair_axes(pairs)
    for axes, pair in zip(panels, pairs, strict=True):
        start, end = own[:, pair].T, mixed[:, pair].T
        segments = np.stack([start, end, np.full(end.shape, np.nan)], axis=-1).reshape(2, -1)
        few = len(grouping) <= 100
        axes.plot(
            *segments,
            color=GREY if few else "0.85",
            linewidth=0.7 if few else 0.3,
            rasterized=len(grouping) > MANY_MARKS,
        )
        points(
            axes,
            start[0],
            start[1],
            ORANGE,
            label="own regression",
            markerfacecolor="none",
            markeredgewidth=0.9 if few else 0.4,
        )
        points(axes, *end, label="mixed model")
        guides(axes, population[0], population[pair[1]])
        if not few:  # Among many small groups, a few wild regressions would hide the rest.
            low, high = np.nanquantile(np.hstack([start, end]), [0.005, 0.995], axis=1)
            low, high = np.minimum(low, end.min(axis=1)), np.maximum(high, end.max(axis=1))
            x_limits, y_limits = np.column_stack([low, high]) + np.outer(high - low + 1e-12, [-0.05, 0.05])
            axes.set(xlim=x_limits, ylim=y_limits)
        finish(axes, names[0], names[pair[1]])
    legend = figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    for handle in legend.legend_handles:
        handle.set(markersize=5, alpha=1)  # type: ignore[union-attr]
    return figure


def plot_correlation(fit: Fit, grouping: Grouping) -> "Figure":
    names, modes, _ = _effects(fit, grouping)
    if len(names) < 2:
        raise CrossedError(f"{grouping.name!r} has one random effect, so there is no pair to plot. See plot_ranef().")
    estimated, start = {}, 0
    for position, part in parts_of(fit, grouping):
        matrix = correlations(fit.covariances[position])
        for row, column in combinations(range(len(matrix)), 2) if part.structure != "diag" else ():
            estimated[start + row, start + column] = f"estimated correlation {matrix[row, column]:.2f}"
        start += len(matrix)
    pairs = list(combinations(range(len(names)), 2))
    figure, panels = _pair_axes(pairs)
    for axes, (first, second) in zip(panels, pairs, strict=True):
        points(axes, modes[:, first], modes[:, second])
        guides(axes, 0, 0)
        title = estimated.get((first, second), "fitted as uncorrelated")
        finish(axes, f"{names[first]} by {grouping.name}", f"{names[second]} by {grouping.name}", title)
    return figure


def _normal_plot(axes: Any, values: Floats, colour: str = BLUE, **style: Any) -> None:
    count, ranks = len(values), _thinned(len(values))
    points(axes, special.ndtri((ranks + 0.5) / count), np.sort(values)[ranks], colour, **style)


def plot_diagnostics(fit: Fit) -> "Figure":
    # No label here depends on the data, and fixed margins save a third of the time.
    figure = new_figure(7.2, 6.2, None)
    margins = {"left": 0.1, "right": 0.97, "bottom": 0.08, "top": 0.95, "wspace": 0.28, "hspace": 0.36}
    (trend, normal), (spread, effects) = figure.subplots(2, 2, gridspec_kw=margins)
    fitted, residuals = fit.fitted_values, fit.scaled_residuals
    bins = np.array_split(np.argsort(fitted), int(np.clip(len(fitted) // 50, 3, 20)))
    shown = np.union1d(np.arange(0, len(fitted), len(fitted) // 20_000 + 1), np.argsort(abs(residuals))[-2000:])
    for axes, values in ((trend, residuals), (spread, np.sqrt(abs(residuals)))):
        points(axes, fitted[shown], values[shown])
        axes.plot(*np.transpose([(fitted[rows].mean(), values[rows].mean()) for rows in bins]), color=ORANGE)
    guides(trend, y=0)
    _normal_plot(normal, residuals)
    for number, (name, grouping) in enumerate(fit.recipe.groupings.items()):
        modes = _effects(fit, grouping)[1]
        if (varying := modes.std(axis=0) > 0).any():
            standardised = modes[:, varying] / np.sqrt((modes[:, varying] ** 2).mean(axis=0))
            _normal_plot(effects, standardised.ravel(), COLOURS[number % len(COLOURS)], label=literal(f" {name}"))
    if effects.lines:
        effects.legend(fontsize=8, loc="lower right", markerscale=1.5)
    for axes in (normal, effects):
        axes.axline((0, 0), slope=1, color=GREY, linewidth=0.8, linestyle="--", zorder=1)
    finish(trend, "Fitted value", "Scaled residual", "Residuals, with binned means")
    finish(spread, "Fitted value", "√|scaled residual|", "Spread of the residuals")
    finish(normal, "Normal quantile", "Scaled residual", "Normality of the residuals")
    finish(effects, "Normal quantile", "Standardised effect", "Normality of the random effects")
    return figure


def plot_marginal_means(
    table: pd.DataFrame, factors: list[str], by: list[str], response: str, alpha: float
) -> "Figure":
    """The first factor runs along the axis, and each combination of the others has a colour."""
    along, others = table.index.get_level_values(factors[0]), [*factors[1:], *by]
    levels = along.unique()
    continuous = levels.dtype.kind in "fiu" and len(levels) > 4
    positions = along.to_numpy(float) if continuous else levels.get_indexer(along)
    series = np.arange(len(table)).reshape(-1, len(levels))
    figure = new_figure(min(2.6 + 0.9 * len(levels) * (not continuous), 10) + 1.4 * (bool(others) + continuous), 3.8)
    axes = figure.add_subplot()
    for number, rows in enumerate(series):
        part, colour = table.iloc[rows], COLOURS[number % len(COLOURS)]
        label = " " + ", ".join(shortened(part.index.get_level_values(name)[0]) for name in others)
        if continuous:
            axes.fill_between(positions[rows], part.lower, part.upper, color=colour, alpha=0.2, linewidth=0)
            axes.plot(positions[rows], part.estimate, color=colour, label=label)
        else:
            shift, reach = (
                0.4 * (number - (len(series) - 1) / 2) / len(series),
                [part.estimate - part.lower, part.upper - part.estimate],
            )
            axes.errorbar(
                positions[rows] + shift,
                part.estimate,
                reach,
                fmt="osD^v"[number % 5],
                color=colour,
                capsize=3,
                label=label,
            )
    if not continuous:
        names = [wrapped(shortened(level, 40).replace(r"\$", "$"), 12 if len(levels) < 9 else 40) for level in levels]
        axes.set_xticks(range(len(levels)), names, rotation=90 * (len(levels) > 8 and max(map(len, names)) > 4))
        axes.set_xlim(-0.6, len(levels) - 0.4)
    if others:
        figure.legend(loc="outside right upper", title=literal(", ".join(others)), frameon=False)
    finish(axes, factors[0], response, f"Marginal means with {100 * (1 - alpha):g}% intervals")
    return figure
