"""Show a result as text, or as HTML in a notebook. Whatever came from the user's data stays text."""

from abc import ABC, abstractmethod
from html import escape

import pandas as pd

MOST_ROWS = 60


class Displayed(ABC):
    @abstractmethod
    def sections(self) -> list[str | pd.DataFrame]:
        """Sentences and tables, in order."""

    def __repr__(self) -> str:
        return "\n\n".join(
            part if isinstance(part, str) else part.to_string(max_rows=MOST_ROWS, float_format="{:.6g}".format)
            for part in self.sections()
        )

    def _repr_html_(self) -> str:
        return "\n".join(
            paragraph(part) if isinstance(part, str) else part.to_html(max_rows=MOST_ROWS, float_format="{:.6g}".format)
            for part in self.sections()
        )


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"
