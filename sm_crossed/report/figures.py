"""What the plots share: matplotlib, imported on use, and one look."""

import textwrap
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# From Okabe and Ito's palette, which survives colour blindness and greyscale.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, ORANGE, GREY = COLOURS[0], COLOURS[1], "0.55"
# With more marks than this, a vector file holds them as one image.
MANY_MARKS = 2000


def new_figure(width: float, height: float, layout: str | None = "constrained") -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    return pyplot.figure(figsize=(width, height), layout=layout)


def literal(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def wrapped(text: object, width: int = 30) -> str:
    return literal(textwrap.fill(str(text).replace(":", ": "), width).replace(": ", ":"))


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
    size, opacity = (4, 0.9) if len(x) <= 100 else (3, 0.5) if len(x) <= MANY_MARKS else (1.5, 0.3)
    style = {"markersize": size, "alpha": opacity, "markeredgewidth": 0, "rasterized": len(x) > MANY_MARKS, **style}
    axes.plot(x, y, "o", color=colour, **style)


def guides(axes: Any, x: float | None = None, y: float | None = None) -> None:
    for draw, place in ((axes.axvline, x), (axes.axhline, y)):
        if place is not None:
            draw(place, color=GREY, linewidth=0.8, linestyle="--", zorder=1)
