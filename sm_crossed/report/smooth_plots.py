"""Smooths as curves in bands, surfaces as contours, and a factor's curves as thin lines."""

from typing import Any

import numpy as np
from scipy.spatial import KDTree

from ..design import MEAN
from ..fit.fitted import Fitted
from ..formula import variable_name
from ..inference.coefficients import critical_t
from ..inference.smooths import smooth_rows, smooth_table
from ..support import CrossedError, Floats, Mask
from .figures import BLUE, GREY, MANY_MARKS, Figure, finish, guides, new_axes, points

CURVE_POINTS = 200
SURFACE_POINTS = 80
MOST_RESIDUALS = 5000
MOST_CURVES = 100
# A surface is not drawn further from every row than this share of the covariates' ranges.
TOO_FAR = 0.12


def plot_smooths(fit: Fitted, name: str | None, data: bool, alpha: float, ax: Any) -> Figure:
    if not isinstance(data, bool | np.bool_):
        raise CrossedError("data says whether to show the rows, and must be True or False.")
    edf = smooth_table(fit).edf
    chosen = _chosen(fit, name)
    figure, panels = new_axes(len(chosen), 2 if len(chosen) == 4 else min(len(chosen), 3), 3.6, 2.8, ax)
    by_call: dict[tuple[object, ...], Any] = {}
    for position, axes in zip(chosen, panels, strict=True):
        term = fit.recipe.smooths[position]
        block = term.block
        is_own = np.broadcast_to(block.multipliers(fit.design.values)[:, 0] != 0, len(fit.design))
        names = [variable_name(name) for name in block.covariates]
        title = f"{term}, edf {edf[str(term)]:.1f}"
        if len(names) == 2:
            _surface(fit, position, is_own, data, axes)
            finish(axes, names[0], names[1], title)
            continue
        _curve(fit, position, is_own, data, alpha, axes)
        finish(axes, names[0], _quantity(fit, position), title)
        if block.level is not None and term.in_population_mean:  # The levels of one `by` are drawn on one scale.
            first = by_call.setdefault((term.predictor, *block.needs), axes)
            if first is not axes:
                axes.sharey(first)
                axes.autoscale(axis="y")
    return figure


def _chosen(fit: Fitted, name: str | None) -> list[int]:
    """`name` is that of one smooth, or of all the levels of a `by`, as in "s(x)"."""
    smooths = fit.recipe.smooths
    labels = {position: str(term).replace(" ", "") for position, term in smooths.items()}
    wanted = str(name).replace(" ", "")
    chosen = [position for position, label in labels.items() if name is None or label == wanted]
    chosen = chosen or [position for position, label in labels.items() if label.startswith(f"{wanted}:")]
    if not chosen:
        raise CrossedError(f"{name!r} is not a smooth of this model. Choose from {list(map(str, smooths.values()))}.")
    drawable = [p for p in chosen if len(smooths[p].block.covariates) <= 1 + smooths[p].in_population_mean]
    if not drawable:
        raise CrossedError(
            f"{smooths[chosen[0]]} has too many dimensions to draw. Plot slices of it with emmeans(at=)."
        )
    return drawable


def _quantity(fit: Fitted, position: int) -> str:
    term = fit.recipe.smooths[position]
    block = term.block
    link = "latent" if fit.recipe.has_thresholds else fit.link.name
    subject = f"Slope in {variable_name(block.by)}" if block.by and block.level is None else "Effect"
    if term.predictor != MEAN:
        return f"{subject} on {term.predictor} ({'log' if term.predictor == 'dispersion' else 'logit'} scale)"
    return f"{subject} on {fit.recipe.outcome_name}" + ("" if link == "identity" else f" ({link} scale)")


def _curve(fit: Fitted, position: int, is_own: Mask, data: bool, alpha: float, axes: Any) -> None:
    term = fit.recipe.smooths[position]
    observed = term.block.points(fit.design.values)[is_own]
    grid = np.linspace(observed.min(axis=0), observed.max(axis=0), CURVE_POINTS)
    guides(axes, y=0)
    if not term.in_population_mean:
        curves = term.block.at(grid) @ fit.modes[position][_spread(len(term.grouping), MOST_CURVES)].T
        axes.plot(grid, curves, color=BLUE, linewidth=0.7, alpha=max(0.25, min(0.9, 10 / curves.shape[1])))
        return
    uncertainty = fit.mean_uncertainty()
    rows = smooth_rows(fit, position, grid)
    curve, half = uncertainty.estimates(rows), critical_t(np.array(np.inf), alpha) * uncertainty.errors(rows)
    if data:
        shown = _spread(len(observed), MOST_RESIDUALS)
        x = observed[shown]
        if fit.response_model.is_normal and (term.block.by is None or term.block.level is not None):
            partial = uncertainty.estimates(smooth_rows(fit, position, x)) + fit.response_residuals[is_own][shown]
            points(axes, x[:, 0], partial, GREY, zorder=1)
        else:  # Such residuals would dwarf the curve, so a rug shows where the rows are.
            rug = np.unique(x)
            style = {"transform": axes.get_xaxis_transform(), "rasterized": len(rug) > MANY_MARKS}
            axes.plot(rug, np.full(len(rug), 0.015), "|", color=GREY, markersize=6, alpha=0.6, **style)
    axes.fill_between(grid[:, 0], curve - half, curve + half, color=BLUE, alpha=0.25, linewidth=0, zorder=2)
    axes.plot(grid, curve, color=BLUE, zorder=3)


def _surface(fit: Fitted, position: int, is_own: Mask, data: bool, axes: Any) -> None:
    observed = np.unique(fit.recipe.smooths[position].block.points(fit.design.values)[is_own], axis=0)
    x, y = np.meshgrid(*np.linspace(observed.min(axis=0), observed.max(axis=0), SURFACE_POINTS).T)
    grid = np.column_stack([x.ravel(), y.ravel()])
    heights = fit.mean_uncertainty().estimates(smooth_rows(fit, position, grid))
    spans = np.ptp(observed, axis=0)
    tree = KDTree(observed / spans)
    # Rows on a coarse grid leave gaps between them, which are drawn all the same.
    reach = max(TOO_FAR, *(0.75 / (len(np.unique(column)) - 1) for column in observed.T))
    heights = np.where(tree.query(grid / spans)[0] > reach, np.nan, heights).reshape(x.shape)
    most = np.nanmax(abs(heights)) + 1e-12
    filled = axes.contourf(x, y, heights, 12, cmap="RdBu_r", vmin=-1.2 * most, vmax=1.2 * most)
    axes.contour(x, y, heights, filled.levels, colors="0.3", linewidths=0.4)
    axes.figure.colorbar(filled, ax=axes).set_label(_quantity(fit, position).replace("$", r"\$"))
    if data:
        shown = observed[_spread(len(observed), MOST_RESIDUALS)]
        points(axes, shown[:, 0], shown[:, 1], "0.2", markersize=1.5)


def _spread(count: int, most: int) -> Floats:
    """All of so many places, or the same random `most` of them each time."""
    return np.arange(count) if count <= most else np.random.default_rng(0).choice(count, most, replace=False)
