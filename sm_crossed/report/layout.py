"""A grid of text cells as plain text, HTML or LaTeX. Whatever came from the user's data stays text."""

from html import escape

from ..support.record import record

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "`": r"\textasciigrave{}",
}


@record
class Grid:
    """The first `labels` columns are aligned left, and the rest right. The first `headers` rows are headings."""

    caption: str
    rows: list[list[str]]
    labels: int
    headers: int

    def as_text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        lines = [f"{self.caption}:"] if self.caption else []
        for row in self.rows:
            cells = (
                cell.ljust(width) if column < self.labels else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            lines.append("  ".join(cells).rstrip())
        return "\n".join(lines)

    def as_html(self) -> str:
        lines = [f'<table class="simpletable"><caption style="text-align: left">{escape(self.caption)}</caption>']
        for number, row in enumerate(self.rows):
            tag = "th" if number < self.headers else "td"
            cells = (
                f'<{tag} style="text-align: {"left" if column < self.labels else "right"}">{escape(cell)}</{tag}>'
                for column, cell in enumerate(row)
            )
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return "\n".join([*lines, "</table>"])

    def as_latex(self, columns: str | None = None) -> str:
        columns = columns or "l" * self.labels + "r" * (len(self.rows[0]) - self.labels)
        lines = [" & ".join(map(latex_text, row)) + r" \\" for row in self.rows]
        if self.headers:
            lines.insert(self.headers, r"\hline")
        return "\n".join([rf"\begin{{tabular}}{{{columns}}}", r"\hline", *lines, r"\hline", r"\end{tabular}"])


def latex_text(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))
