"""The forest plot of a meta-analysis."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ..design import Design, Labels
from ..design.expressions.reading import unknown_name
from ..fit.fitted import Fitted
from ..inference.prediction.errors import predict_with_errors
from ..inference.prediction.values import cases_of, predictor_for
from ..measures.explained import check_meta_analysis
from ..support import Floats, Indices
from .figures import BLUE, GREY, MANY_MARKS, ORANGE, Figure, finish, guides, new_axes, shortened

MOST_LABELS = 120
MOST_DIAMONDS = 12
LABEL_WIDTH = 40
# In inches.
LINE_HEIGHT = 0.16
PALE_ORANGE = "#F0B88C"


def plot_forest(fit: Fitted, labels: Any, exponentiate: bool, alpha: float, ddf: str, ax: Any) -> Figure:
    check_meta_analysis(fit, "plot_ranef()")
    design = fit.design
    assert design.weights is not None
    # An infinite weight leaves the sampling error out, so that the prediction interval is for a true effect.
    cases = cases_of(fit, None, True, None, np.inf)
    prediction = predict_with_errors(predictor_for(cases, False, None, "mean"), ddf)
    half = -special.ndtri(alpha / 2) / np.sqrt(design.weights)
    observed = design.response[:, None] + np.outer(half, [0, -1, 1])  # rows × (estimate, lower, upper)
    means = np.column_stack([prediction.predicted_mean, prediction.conf_int(alpha=alpha)])
    spreads = prediction.conf_int(obs=True, alpha=alpha)
    precisions = 1 / (1 / design.weights + np.nan_to_num(prediction.se_obs**2 - prediction.se_mean**2))  # type: ignore[operator]
    names = _row_names(design, labels)
    is_labelled = len(design) <= MOST_LABELS
    # Each row's line, counted from the top. Too many to label are in order of size, and fill a fixed height.
    places = np.arange(len(design)) if is_labelled else np.argsort(np.argsort(design.response)) * 30 / len(design)
    if exponentiate:
        observed, means, spreads = np.exp(observed), np.exp(means), np.exp(spreads)

    cells, cell_names = _cells(design)
    below = places.max() + 1.7 + 1.2 * np.arange(len(cells))
    bottom = np.append(places, below).max() + 1
    figure, (axes,) = new_axes(1, 1, 5.5, (0.9 + LINE_HEIGHT * bottom) / 1.3, ax)
    from matplotlib.collections import PolyCollection
    from matplotlib.ticker import LogLocator

    look = {"color": BLUE, "rasterized": len(design) > MANY_MARKS}
    axes.hlines(
        places, *observed[:, 1:].T, linewidth=1 if is_labelled else 0.2, alpha=1 if is_labelled else 0.4, **look
    )
    areas = (40 if is_labelled else 3) * precisions / precisions.max()
    axes.scatter(observed[:, 0], places, areas + 2 * is_labelled, marker="s", linewidth=0, zorder=3, **look)

    # The model's values go below the rows, or else behind each one.
    rows, lines = (cells, below) if len(cells) else (np.arange(len(design)), places)
    level = f"{100 * (1 - alpha):g}%"
    if fit.recipe.noise_terms:
        style = {"color": GREY, "linewidth": 1.5} if len(cells) else {"color": "0.88", "linewidth": 3}
        axes.hlines(lines, *spreads[rows].T, zorder=1, label=f"{level} prediction interval", **style)
    heights = lines[:, None] + np.array([0, -0.4, 0, 0.4]) * (1 if len(cells) or is_labelled else 0.1)
    corners = np.stack([means[rows][:, [1, 0, 2, 0]], heights], axis=-1)  # rows × 4 × 2
    name, colour = ("mean", ORANGE) if len(cells) else ("fitted mean", PALE_ORANGE)
    diamonds = PolyCollection(
        list(corners), color=colour, linewidth=0, label=f"{name} with {level} interval", zorder=1.5
    )
    axes.add_collection(diamonds)

    shown = slice(None if is_labelled else 0)
    ticks = np.append(places[shown], below)
    axes.set_yticks(ticks, [shortened(name, LABEL_WIDTH) for name in [*names[shown], *cell_names]], fontsize=8)
    numbers = axes.secondary_yaxis("right")
    numbers.set_yticks(ticks, _intervals_as_text(np.vstack([observed[shown], means[cells]])), fontsize=8)
    for side, spine in ((axes, "left"), (numbers, "right")):
        side.tick_params(axis="y", length=0)
        side.spines[spine].set_visible(False)
    axes.set(ylim=(bottom, -1))
    if exponentiate:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if observed.max() < 1e3 * observed.min() else (1,)))
        axes.minorticks_off()
        axes.xaxis.set_major_formatter("{x:g}")
    guides(axes, x=float(exponentiate))
    response = fit.recipe.response_name
    finish(axes, f"exp({response})" if exponentiate else response, "" if is_labelled else "rows, by rank")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize=8)
    return figure


def _row_names(design: Design, labels: Any) -> list[str]:
    """From nothing, some columns' names, or a vector over the fitted rows or over the data's."""
    if labels is None:
        return [str(label) for label in design.index]
    table = design.rows.fitted_table()
    labels = [labels] if isinstance(labels, str) else labels
    if isinstance(labels, list | tuple) and (len(labels) < len(design) or all(name in table for name in labels)):
        if unknown := [name for name in labels if name not in table]:
            raise unknown_name(str(unknown[0]), table)
        return [" ".join(map(str, parts)) for parts in zip(*(table[name] for name in labels), strict=True)]
    if np.size(labels) == len(design):
        return [str(label) for label in table.aligned(labels, "labels")]
    source = design.source
    given = source.table.aligned(labels, "labels")
    given = given if source.subset is None else given.iloc[source.subset]
    return [str(label) for label in given[design.rows.fitted]]


def _cells(design: Design) -> tuple[Indices, list[str]]:
    """A row and a name for each combination of the moderators. There are none if that is no short list."""
    factors = [found for found in design.values.values() if isinstance(found, Labels)]
    has_members = any(grouping.membership for grouping in design.recipe.groupings.values())
    if len(factors) < len(design.values) or design.offset is not None or has_members:
        return np.arange(0), []
    codes = np.column_stack([np.zeros(len(design)), *(factor.codes for factor in factors)])
    _, rows = np.unique(codes, axis=0, return_index=True)
    rows = rows[: len(rows) * (len(rows) <= MOST_DIAMONDS)]
    names = [", ".join(str(factor.levels[factor.codes[row]]) for factor in factors) for row in rows]
    return rows, [f"Pooled: {name}" if name else "Pooled" for name in names]


def _intervals_as_text(values: Floats) -> list[str]:
    """Rows of an estimate and its two ends, with decimals enough for two digits of a typical width."""
    width = pd.Series(values[:, 2] - values[:, 1]).median()
    decimals = int(np.fmax(2, 1 - np.floor(np.log10(width))))
    return [f"{middle:z.{decimals}f} [{low:z.{decimals}f}, {high:z.{decimals}f}]" for middle, low, high in values]
