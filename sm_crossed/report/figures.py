"""What the plots share: matplotlib, imported on use, and one look."""

import textwrap
from functools import partial
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np

from ..support.errors import CrossedError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# From Okabe and Ito's palette, which survives colour blindness and greyscale.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE = COLOURS[0]
ORANGE = COLOURS[1]
GREY = "0.55"
# With more marks than this, a vector file holds them as one image.
MANY_MARKS = 2000


def new_figure(width: float, height: float, layout: str | None = "constrained") -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    return shown_once(pyplot.figure(figsize=(width, height), layout=layout))


def shown_once(figure: Any) -> "Figure":
    """A notebook shows the value of a cell's last line, and then each figure that is still open."""
    figure._repr_mimebundle_ = partial(_close_if_inline, figure)  # IPython calls this whenever it shows the figure.
    return figure


def _close_if_inline(figure: "Figure", **formats: Any) -> None:
    from matplotlib import pyplot

    if "inline" in pyplot.get_backend():
        pyplot.close(figure)


def new_axes(
    count: int, columns: int, width: float, height: float, ax: Any, share: bool = False, beside: float = 0.0
) -> tuple["Figure", list[Any]]:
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
    text = f"{text:g}" if isinstance(text, float) else str(text)
    return literal(textwrap.fill(text.replace(":", ": "), width).replace(": ", ":"))


def shortened(level: object, width: int = 22) -> str:
    """A level's label, with the middle of a long one left out."""
    text = f"{level:g}" if isinstance(level, float) else str(level)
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
