"""Plots of a fit's random effects and of its residuals."""

from collections.abc import Sequence
from itertools import combinations
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ..covariance import STRUCTURES
from ..design import MEAN, Grouping
from ..design.expressions.transforms import time_numbers
from ..design.expressions.vectors import series
from ..fit.fitted import Fitted
from ..inference.means.grid import fitted_column
from ..measures import effects
from ..measures.effects import parts_of
from ..support import CrossedError, Floats, Indices
from . import figures
from .figures import BLUE, GREY, MANY_MARKS, ORANGE, Figure, finish, guides, new_axes, points, shortened
from .lmlist import by_group

MOST_LABELS = 60
PANELS_IN_A_ROW = 4


class Effects(NamedTuple):
    """A factor's effects from all of its terms: `modes` (levels × names), and the `fixed` effects of the same names."""

    names: list[str]
    modes: Floats
    fixed: Floats


def _effects(fit: Fitted, grouping: Grouping) -> Effects:
    parts = list(parts_of(fit, grouping))
    names = [name for _, part in parts for name in part.names]
    # A variance of zero can leave modes of rounding error, which a plot would magnify.
    modes = np.hstack([fit.modes[place] * effects.has_variance(fit, place) for place, _ in parts])
    return Effects(names, modes, effects.fixed_counterparts(fit, names) @ fit.fixed_effects)


def _columns(fit: Fitted, grouping: Grouping) -> Floats:
    """What a factor's effects multiply (rows × names) in the mean."""
    rows = fit.design.random_rows
    return np.hstack([rows[position].values * (part.predictor == MEAN) for position, part in parts_of(fit, grouping)])


def _levels_with_rows(fit: Fitted, grouping: Grouping) -> tuple[Indices, Indices]:
    """Their codes, and each row's place among them. Related levels need not have rows."""
    return np.unique(fit.design.codes_of(grouping), return_inverse=True)


def _thinned(count: int) -> Indices:
    """Ranks to draw. Of very many, the middle ones overlap: all of both tails are kept, and some of the middle."""
    ranks = np.arange(count)
    return ranks[(ranks < 500) | (ranks >= count - 500) | (ranks % (count // 3000 + 1) == 0)]


def plot_effects(fit: Fitted, groupings: Sequence[Grouping], add_fixed: bool, alpha: float, ax: Any) -> Figure:
    """Caterpillar plots: each factor starts a new row of panels."""
    widths = [len(_effects(fit, grouping).names) for grouping in groupings]
    columns = min(max(widths), PANELS_IN_A_ROW)
    if ax is not None:
        figure, panels = new_axes(sum(widths), 1, 0, 0, ax)
        _caterpillars(panels, fit, groupings[0], add_fixed, alpha)
        return figure
    rows = [ceil(width / columns) for width in widths]
    heights = np.repeat([0.9 + 0.125 * len(g) if len(g) <= MOST_LABELS else 3.2 for g in groupings], rows)
    figure = figures.new_figure(1.2 + 2.6 * columns, heights.sum())
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    for number, grouping in enumerate(groupings):
        first = sum(rows[:number]) * columns
        panels = [figure.add_subplot(grid[first + column]) for column in range(widths[number])]
        _caterpillars(panels, fit, grouping, add_fixed, alpha)
    return figure


def _caterpillars(panels: Sequence[Any], fit: Fitted, grouping: Grouping, add_fixed: bool, alpha: float) -> None:
    names, modes, fixed = _effects(fit, grouping)
    positions = [position for position, _ in parts_of(fit, grouping)]
    if add_fixed:
        errors = np.hstack([effects.coefficient_errors(fit, position) for position in positions])
    else:
        errors = np.hstack([np.sqrt(effects.conditional_variances(fit, position)) for position in positions])
    labelled = len(grouping) <= MOST_LABELS
    places = _thinned(len(grouping))
    lines = {"color": BLUE, "linewidth": 1.0} if labelled else {"color": "#9CC7E0", "linewidth": 0.4}
    side = grouping.name if labelled else f"{grouping.name}, by rank"
    for column, axes in enumerate(panels):
        centre = fixed[column] if add_fixed else 0.0
        # Labelled levels keep one order across the panels, so that a level can be followed.
        order = np.argsort(modes[:, 0 if labelled else column], kind="stable")[places]
        values = centre + modes[order, column]
        half = -special.ndtri(alpha / 2) * errors[order, column]
        axes.hlines(places, values - half, values + half, rasterized=len(places) > MANY_MARKS, **lines)
        points(axes, values, places, alpha=1, markersize=3.5 if labelled else 1.5)
        guides(axes, x=centre)
        leads_a_row = column % PANELS_IN_A_ROW == 0
        meaning = "fixed plus random effect" if add_fixed else "random effect"
        finish(axes, f"{names[column]}, {meaning}", side if leads_a_row else "")
        axes.locator_params("x", nbins=5)
        if not half.any():
            axes.set(xlim=(centre - 1, centre + 1), xticks=[centre])
        if labelled:
            shown = order if leads_a_row else order[:0]
            axes.set_yticks(places[: len(shown)], [*map(shortened, grouping.labels[shown])], fontsize=7)
            axes.set_ylim(-1, len(places))


def plot_lines(fit: Fitted, grouping: Grouping, x: str | None, levels: Any, ax: Any) -> Figure:
    """By default along the factor's first random slope, or else the time of the residual structure."""
    recipe = fit.recipe
    if recipe.has_thresholds:
        raise CrossedError("Ordered categories have no line to draw. Use plot_ranef(), or predict(which='prob').")
    present, codes = _levels_with_rows(fit, grouping)
    slopes = [name for _, part in parts_of(fit, grouping) if part.coding for name in part.coding.variables]
    slopes += [recipe.residual.term.time] if recipe.residual else []
    lines = {"mixed model": fit.population_mean}
    if grouping.name in recipe.groupings:  # The ids of a residual structure need have no effects.
        modes = _effects(fit, grouping).modes[present]
        lines["mixed model"] = fit.population_mean + np.vecdot(_columns(fit, grouping), modes[codes])
    if fit.link.name == "identity" and not recipe.smooths:  # With no penalty, a level's own curve would be noise.
        lines["own regression"] = fit.design.response
    else:
        lines["fixed effects"] = fit.population_mean
    labels = grouping.labels[present].rename(grouping.name)
    return figures.plot_panels(fit.design, codes, labels, lines, x, levels, ax, slopes, fit.link)


def _pair_axes(count: int, ax: Any) -> tuple[Figure, list[Any]]:
    return new_axes(count, min(count, 3 if count < 7 else PANELS_IN_A_ROW), 3.2, 2.9, ax)


def plot_shrinkage(fit: Fitted, grouping: Grouping, ax: Any) -> Figure:
    """Both points are a level's regression on the factor's columns: of its responses, and of the model's values."""
    if fit.link.name != "identity":
        raise CrossedError(
            f"Under a {fit.link.name} link, a level's own fit is often infinite. Use plot_ranef() or plot_groups()."
        )
    if others := [part for _, part in parts_of(fit, grouping) if part.predictor != MEAN]:
        raise CrossedError(f"A level's own regression has no counterpart of {others[0]}. Use plot_ranef().")
    design = fit.design
    names, modes, fixed = _effects(fit, grouping)
    columns = _columns(fit, grouping)
    present, codes = _levels_with_rows(fit, grouping)
    own, _, _ = by_group(columns, design.net_response, codes, design.weights)
    expected = np.tile(fixed, (len(present), 1))
    others = design.fixed @ fit.fixed_effects - columns @ fixed
    if abs(others).max() > 1e-9 * abs(design.response).max():
        expected += by_group(columns, others, codes, design.weights)[0]
    mixed = expected + modes[present]
    centres: list[float | None] = list(np.ma.masked_invalid(expected).mean(axis=0).filled(np.nan))
    if len(names) == 1:
        rank = np.argsort(np.argsort(mixed[:, 0]))
        names = [*names, f"{grouping.name}, by rank"]
        centres.append(None)
        own = np.column_stack([own, rank])
        mixed = np.column_stack([mixed, rank])
    figure, panels = _pair_axes(len(names) - 1, ax)
    for column, axes in enumerate(panels, start=1):
        _draw_shrinkage(axes, own[:, [0, column]].T, mixed[:, [0, column]].T)
        guides(axes, centres[0], centres[column])
        finish(axes, names[0], names[column])
    entries = panels[0].get_legend_handles_labels()
    if ax is None:
        legend = figure.legend(*entries, loc="outside upper center", ncols=2, frameon=False)
    else:
        legend = ax.legend(*entries, frameon=False)
    for handle in legend.legend_handles:
        handle.set(markersize=5, alpha=1)  # type: ignore[union-attr]
    return figure


def _draw_shrinkage(axes: Any, own: Floats, mixed: Floats) -> None:
    """Both have the shape (2, levels)."""
    count = own.shape[1]
    few = count <= 100
    segments = np.stack([own, mixed, np.full(own.shape, np.nan)], axis=-1).reshape(2, -1)
    axes.plot(*segments, color=GREY if few else "0.85", linewidth=0.7 if few else 0.3, rasterized=count > MANY_MARKS)
    hollow = {"markerfacecolor": "none", "markeredgewidth": 0.9 if few else 0.4}
    points(axes, own[0], own[1], ORANGE, label="own regression", **hollow)
    points(axes, mixed[0], mixed[1], label="mixed model")
    if not few and np.isfinite(mixed).any(axis=1).all():
        # Among many small groups, a few wild regressions would hide the rest.
        low, high = np.nanquantile(np.hstack([own, mixed]), [0.005, 0.995], axis=1)
        low = np.minimum(low, np.nanmin(mixed, axis=1))
        high = np.maximum(high, np.nanmax(mixed, axis=1))
        x_limits, y_limits = np.column_stack([low, high]) + np.outer(high - low + 1e-12, [-0.05, 0.05])
        axes.set(xlim=x_limits, ylim=y_limits)


def plot_correlation(fit: Fitted, grouping: Grouping, ax: Any) -> Figure:
    names, modes, _ = _effects(fit, grouping)
    if len(names) < 2:
        raise CrossedError(f"{grouping.name!r} has one random effect, so there is no pair to plot. See plot_ranef().")
    titles = {}
    start = 0
    for position, part in parts_of(fit, grouping):
        matrix = effects.correlations(fit.covariances[position])
        if STRUCTURES[part.structure].is_correlated:
            for row, column in combinations(range(len(matrix)), 2):
                titles[start + row, start + column] = f"estimated correlation {matrix[row, column]:.2f}"
        start += len(matrix)
    pairs = list(combinations(range(len(names)), 2))
    figure, panels = _pair_axes(len(pairs), ax)
    for axes, (first, second) in zip(panels, pairs, strict=True):
        points(axes, modes[:, first], modes[:, second])
        guides(axes, 0, 0)
        title = titles.get((first, second), "fitted as uncorrelated")
        finish(axes, f"{names[first]} by {grouping.name}", f"{names[second]} by {grouping.name}", title)
    return figure


def plot_diagnostics(fit: Fitted, against: str | None) -> Figure:
    fitted, residuals = fit.diagnostic_rows
    ticks = None
    along = "Fitted value" if fit.link.name == "identity" else "Linear predictor"
    if against is not None:
        along, fitted, ticks = figures.abscissa(fit.design, against, ())
        column = pd.Series(fitted_column(fit.design, against))
        if column.dtype.kind in "Mm":
            fitted, ticks = time_numbers({}, column), None
            fitted, along = fitted - np.nanmin(fitted), f"{against}, in days from the first"
    # Fixed margins save a third of the time.
    figure = figures.new_figure(7.2, 6.2, None)
    margins = {"left": 0.1, "right": 0.97, "bottom": 0.08, "top": 0.95, "wspace": 0.28, "hspace": 0.36}
    (trend, normal), (spread, of_effects) = figure.subplots(2, 2, gridspec_kw=margins)
    order = np.argsort(fitted)[: np.isfinite(fitted).sum()]
    distinct, starts = np.unique(fitted[order], return_index=True)
    bins = np.array_split(order, int(np.clip(len(order) // 50, 3, 20)))
    if against is not None and len(distinct) <= 30:
        bins = np.split(order, starts[1:])
    # Multiples of the golden ratio spread a level's rows evenly.
    jitter = 0.3 * np.diff(distinct).min(initial=1) * (np.arange(len(fitted)) * 0.618034 % 1 - 0.5) if ticks else 0.0
    # Of very many rows, a regular sample and the largest residuals.
    shown = np.union1d(np.arange(0, len(fitted), len(fitted) // 20_000 + 1), np.argsort(abs(residuals))[-2000:])
    for axes, values in ((trend, residuals), (spread, np.sqrt(abs(residuals)))):
        points(axes, (fitted + jitter)[shown], values[shown])
        axes.plot([fitted[rows].mean() for rows in bins], [values[rows].mean() for rows in bins], color=ORANGE)
        if ticks:
            step = ceil(len(ticks[0]) / 12)
            names = [shortened(level, 9) for level in column.iloc[order[starts]]]
            axes.set_xticks(distinct[::step], names[::step], rotation=30 * (len(names) > 4), fontsize=8)
    guides(trend, y=0)
    finish(trend, along, "Scaled residual", "Residuals, with binned means")
    finish(spread, along, "√|scaled residual|", "Spread of the residuals")
    _normal_plot(normal, residuals)
    _finish_normal_plot(normal, "Scaled residual", "Normality of the residuals")
    _effects_normal_plot(of_effects, fit)
    return figure


def plot_acf(fit: Fitted, group: str, time: str | None, lags: int, ax: Any) -> Figure:
    table, unit = _autocorrelations(fit, group, time, lags)
    figure, (axes,) = new_axes(1, 1, 4.2, 2.8, ax)
    bound = special.ndtri(0.975) / np.sqrt(table.pop("pairs"))
    axes.bar(table.index, 2 * bound, 1, -bound, color="0.9", label="95% bounds for independent residuals")
    for number, (name, values) in enumerate(table.items()):
        places = table.index + 0.2 * (number - (table.shape[1] - 1) / 2)
        colour = BLUE if number == table.shape[1] - 1 else ORANGE
        axes.vlines(places, 0, values, color=colour)
        points(axes, places, values, colour, markersize=5, label=name)
    guides(axes, y=0)
    axes.use_sticky_edges = False
    axes.locator_params("x", integer=True)
    finish(axes, f"Lag, in {unit}", "Autocorrelation", f"Residuals within {group}")
    axes.legend(frameon=False, fontsize=8)
    return figure


def _effects_normal_plot(axes: Any, fit: Fitted) -> None:
    groupings = fit.recipe.groupings.values()
    for grouping, colour in zip(groupings, figures.colours_for(len(groupings)), strict=False):
        modes = _effects(fit, grouping).modes
        varying = modes[:, modes.std(axis=0) > 0]
        if varying.size:
            standardised = varying / np.sqrt((varying**2).mean(axis=0))
            # The space keeps matplotlib from hiding a name that starts with an underscore.
            _normal_plot(axes, standardised.ravel(), colour, label=figures.literal(f" {grouping.name}"))
    if not axes.lines:
        axes.remove()
        return
    axes.legend(fontsize=8, loc="lower right", markerscale=1.5)
    _finish_normal_plot(axes, "Standardised effect", "Normality of the random effects")


def _normal_plot(axes: Any, values: Floats, colour: Any = BLUE, **style: Any) -> None:
    ranks = _thinned(len(values))
    points(axes, special.ndtri((ranks + 0.5) / len(values)), np.sort(values)[ranks], colour, **style)


def _finish_normal_plot(axes: Any, quantity: str, title: str) -> None:
    axes.axline((0, 0), slope=1, color=GREY, linewidth=0.8, linestyle="--", zorder=1)
    finish(axes, "Normal quantile", quantity, title)


def _autocorrelations(fit: Fitted, group: str, time: str | None, lags: int) -> tuple[pd.DataFrame, str]:
    """As nlme's `ACF` defines them: a row for each lag that some `pairs` of rows have, and what the lags count."""
    if not isinstance(lags, int | np.integer) or lags < 1:
        raise CrossedError(f"lags must be a positive whole number, not {lags!r}.")
    factors = fit.recipe.factors
    ids = fit.design.codes_of(factors[group]) if group in factors else pd.factorize(_column(fit, group))[0]
    steps, unit = _steps(ids, _times(fit, time))
    residuals = {"Residuals": fit.scaled_residuals}
    if fit.recipe.residual:
        residuals = {"Before whitening": fit.pearson_residuals, "After whitening": fit.scaled_residuals}
    values = np.column_stack(list(residuals.values()))
    keys = pd.Index(ids * (steps.max() + 1 + lags) + steps)
    if keys.has_duplicates:
        raise CrossedError(f"Some {group} has two rows at one time. Name the column whose levels are series.")
    rows = {}
    for lag in range(1, min(lags, steps.max()) + 1):
        later = keys.get_indexer(keys + lag)
        if pairs := (later >= 0).sum():
            products = values[later >= 0] * values[later[later >= 0]]
            rows[lag] = [*(products.mean(axis=0) / (values**2).mean(axis=0)), pairs]
    if not rows:
        raise CrossedError(f"No {group} has two rows within {lags} steps of each other.")
    return pd.DataFrame.from_dict(rows, orient="index", columns=[*residuals, "pairs"]), unit


def _times(fit: Fitted, time: str | None) -> Floats | None:
    design = fit.design
    if time is None and design.residual and fit.recipe.residual:
        return design.residual.times * fit.recipe.residual.step
    if time is None:
        groupings = fit.recipe.groupings.values()
        along = (one.series.times[design.codes_of(one)] * one.series.axis.step for one in groupings if one.series)
        return next(along, None)
    column = _column(fit, time)
    try:
        return time_numbers({}, column)
    except ValueError:
        raise CrossedError(f"The time {time!r} must be numbers, dates, or a Categorical in its order.") from None


def _column(fit: Fitted, name: str) -> pd.Series:
    if name not in fit.design.rows.table or (column := series(fitted_column(fit.design, name))).hasnans:
        raise CrossedError(f"The data has no column {name!r} with a value in every fitted row.")
    return column


def _steps(ids: Indices, times: Floats | None) -> tuple[Indices, str]:
    """Each row's place in its series. Times on a common step keep their gaps, and others give only an order."""
    if times is not None:
        since_first = times - pd.Series(times).groupby(ids).transform("min").to_numpy()
        gaps = np.diff(since_first[np.lexsort((times, ids))])
        step = gaps[gaps > 0].min(initial=np.inf)
        steps = since_first / step
        if np.allclose(steps, np.rint(steps), rtol=0, atol=1e-4):
            return np.rint(steps).astype(int), f"steps of {step:.4g}"
    order = pd.Series(np.arange(len(ids)) if times is None else times)
    return order.groupby(ids).rank(method="dense").to_numpy(int), "rows"
