"""Show a result as text, or as HTML in a notebook. Whatever came from the user's data stays text."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from html import escape

import pandas as pd

MOST_ROWS = 60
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
        parts = (
            paragraph(part) if isinstance(part, str) else part.to_html(max_rows=MOST_ROWS, float_format=NUMBER)
            for part in self.sections()
        )
        return without_mathjax("\n".join(parts))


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
        return without_mathjax("\n".join([table, *map(paragraph, self.attrs.get("notes", ()))]))


def noted(table: pd.DataFrame, notes: Iterable[str]) -> NotedFrame:
    frame = NotedFrame(table)
    frame.attrs["notes"] = list(notes)
    return frame


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def without_mathjax(html: str) -> str:
    """A notebook would typeset whatever lies between two dollar signs. The classes are MathJax 2's and 3's."""
    return f'<div class="tex2jax_ignore mathjax_ignore">\n{html}\n</div>'
