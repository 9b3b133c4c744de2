"""What the user sees: results as text or HTML, where their own text stays text, and a bar for long work."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from html import escape

import pandas as pd

MOST_ROWS = 60
SECONDS_BEFORE_SHOWING = 2.0
NUMBER = "{:.6g}".format


class Displayed(ABC):
    @abstractmethod
    def sections(self) -> list[str | pd.DataFrame]:
        """Sentences and tables, in order."""

    def __repr__(self) -> str:
        return "\n\n".join(
            part if isinstance(part, str) else part.to_string(max_rows=MOST_ROWS, float_format=NUMBER)
            for part in self.sections()
        )

    def _repr_html_(self) -> str:
        return html_of(
            _paragraph(part) if isinstance(part, str) else part.to_html(max_rows=MOST_ROWS, float_format=NUMBER)
            for part in self.sections()
        )


class NotedFrame(pd.DataFrame):
    """A DataFrame that shows the sentences in its `attrs["notes"]` under itself."""

    @property
    def _constructor(self) -> type["NotedFrame"]:
        return NotedFrame

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *self.attrs.get("notes", ())])

    def _repr_html_(self) -> str | None:
        table = super()._repr_html_()
        if table is None:  # The user has turned pandas' HTML off.
            return None
        return html_of([table], self.attrs.get("notes", ()))


def noted(table: pd.DataFrame, notes: Iterable[str]) -> NotedFrame:
    frame = NotedFrame(table)
    frame.attrs["notes"] = list(notes)
    return frame


def html_of(parts: Iterable[str], notes: Iterable[str] = ()) -> str:
    """Pieces of HTML, and then a paragraph for each note.

    A notebook would typeset whatever lies between two dollar signs. The classes tell MathJax 2 and 3 not to.
    """
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *parts, *map(_paragraph, notes), "</div>"])


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def primed(labels: Iterable[str]) -> list[str]:
    """A label that is taken gains a prime."""
    found: dict[str, None] = {}
    for label in labels:
        while label in found:
            label += "'"
        found[label] = None
    return list(found)


@contextmanager
def progress(
    label: str, unit: str, total: int | None = None, wanted: bool = True, at_once: bool = False
) -> Iterator[Callable[..., object]]:
    """Gives a function to call after each `unit` of work. The bar shows after a delay, or `at_once`."""
    if not wanted:
        yield lambda count=1: None
        return
    from tqdm import tqdm  # Slow to import, and most fits show no bar.

    # A notebook's stream is not a terminal, but redraws a line as one does.
    hidden = False if "ipykernel" in sys.modules else None
    delay = 0 if at_once else SECONDS_BEFORE_SHOWING
    with tqdm(desc=label, total=total, unit=f" {unit}", delay=delay, leave=False, disable=hidden) as bar:
        yield bar.update
