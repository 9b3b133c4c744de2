"""A grid of text cells as plain text, HTML, LaTeX or Markdown. Whatever came from the user's data stays text."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from html import escape

from ..support import record

INDENT = "    "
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
# pdfLaTeX stops at these, and other engines' default fonts leave them out.
_SYMBOLS = zip(
    "±×÷·µ→≤≥≠≈−∞′αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ₀₁₂₃₄₅₆₇₈₉",
    r"""\pm \times \div \cdot \mu \rightarrow \leq \geq \neq \approx - \infty ' \alpha \beta \gamma \delta
    \varepsilon \zeta \eta \theta \iota \kappa \lambda \mu \nu \xi \pi \rho \sigma \tau \upsilon \varphi \chi \psi
    \omega \Gamma \Delta \Theta \Lambda \Xi \Pi \Sigma \Phi \Psi \Omega _0 _1 _2 _3 _4 _5 _6 _7 _8 _9""".split(),  # noqa: SIM905
    strict=True,
)
_LATEX |= {character: rf"\ensuremath{{{{}}{symbol}}}" for character, symbol in _SYMBOLS}
_LATEX |= {raised: rf"\textsuperscript{{{sign}}}" for raised, sign in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-", strict=True)}
_COMMANDS = zip(
    "ßæÆœŒøØłŁı°€£‰§…–—‘’“”",
    """ss ae AE oe OE o O l L i textdegree texteuro pounds textperthousand S dots textendash textemdash
    textquoteleft textquoteright textquotedblleft textquotedblright""".split(),  # noqa: SIM905
    strict=True,
)
_LATEX |= {character: rf"\{command}{{}}" for character, command in _COMMANDS}
# Unicode's combining marks, and LaTeX's accents.
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327", "`'^~=u.\"rHvdc", strict=True)
)


@record
class TextTable:
    """The first `labels` columns are aligned left, and the rest right. The first `headers` rows are headings.

    Each heading in the very first row stands over `span` columns. The rows at `sections` head those below them.
    In text and LaTeX, a label in the first column that is longer than `widest` takes several lines.
    """

    caption: str
    rows: list[list[str]]
    labels: int
    headers: int
    sections: tuple[int, ...] = ()
    span: int = 1
    widest: int | None = None

    def _spans(self, number: int) -> list[tuple[int, str, int]]:
        """A row's cells, each with its first column and its number of columns."""
        row = self.rows[number]
        span = 1 if number else self.span
        columns = [*range(self.labels), *range(self.labels, len(row), span)]
        return [(column, row[column], 1 if column < self.labels else span) for column in columns]

    def _wrapped(self, widest: int) -> "TextTable":
        """With a row for each line of a long label, of which the first has the numbers."""
        rows: list[list[str]] = []
        sections = []
        for number, (label, *cells) in enumerate(self.rows):
            if number in self.sections:
                sections.append(len(rows))
            first, *further = _lines_of(label, widest)
            rows.append([first, *cells])
            rows += [[INDENT + line, *[""] * len(cells)] for line in further]
        return replace(self, rows=rows, sections=tuple(sections), widest=None)

    def as_text(self) -> str:
        if self.widest:
            return self._wrapped(self.widest).as_text()
        widths = [0] * len(self.rows[0])
        for number in reversed(range(len(self.rows))):
            for column, cell, span in self._spans(number):
                room = sum(widths[column : column + span]) + 2 * (span - 1)
                widths[column] += max(len(cell) - room, 0)
        lines = [f"{self.caption}:"] if self.caption else []
        for number in range(len(self.rows)):
            cells = []
            for column, cell, span in self._spans(number):
                width = sum(widths[column : column + span]) + 2 * (span - 1)
                align = "<" if column < self.labels else "^" if span > 1 else ">"
                cells.append(f"{cell:{align}{width}}")
            if number in self.sections[1:]:
                lines.append("")
            lines.append("  ".join(cells).rstrip())
        return "\n".join(lines)

    def as_html(self) -> str:
        lines = [f'<table class="simpletable"><caption style="text-align: left">{escape(self.caption)}</caption>']
        for number in range(len(self.rows)):
            tag = "th" if number < self.headers or number in self.sections else "td"
            cells = []
            for column, cell, span in self._spans(number):
                align = "left" if column < self.labels else "center" if span > 1 else "right"
                wide = f' colspan="{span}"' if span > 1 else ""
                cells.append(f'<{tag}{wide} style="text-align: {align}">{escape(cell)}</{tag}>')
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return "\n".join([*lines, "</table>"])

    def as_latex(self, columns: str | None = None) -> str:
        if self.widest:
            return self._wrapped(self.widest).as_latex(columns)
        columns = columns or "l" * self.labels + "r" * (len(self.rows[0]) - self.labels)
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline"]
        for number in range(len(self.rows)):
            cells = []
            for column, cell, span in self._spans(number):
                text = latex_text(cell)
                if self.sections and cell.startswith(INDENT):
                    text = rf"\quad {text}"
                if self.sections and column >= self.labels and number >= self.headers:
                    text = re.sub(r"(?<!e)-", "$-$", text)
                if number in self.sections and text:
                    text = rf"\textit{{{text}}}"
                cells.append(rf"\multicolumn{{{span}}}{{c}}{{{text}}}" if span > 1 else text)
            if number in self.sections or 0 < number == self.headers:
                lines.append(r"\hline")
            lines.append(" & ".join(cells) + r" \\")
        return "\n".join([*lines, r"\hline", r"\end{tabular}"])

    def as_markdown(self) -> str:
        """Markdown has one row of headings, so the others are set in italics below it."""
        lines = []
        for number, row in enumerate(self.rows):
            mark = "**" if number in self.sections else "*" if 0 < number < self.headers else ""
            lines.append([f"{mark}{markdown_text(cell)}{mark}" if cell else "" for cell in row])
        lines.insert(1, [":--" if column < self.labels else "--:" for column in range(len(self.rows[0]))])
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _lines_of(label: str, width: int) -> list[str]:
    """Broken between the parts of an interaction if that will do, and otherwise between words."""
    lines = [""]
    for piece in re.split(r"(?<=:)(?! )|(?<=, )|(?= \| )", label):
        if lines[-1] and len(lines[-1] + piece) > width:
            lines.append("")
        lines[-1] += piece
    return [part for line in lines for part in textwrap.wrap(line.strip(), width)] or [""]


def markdown_text(text: str) -> str:
    """R Markdown reads an escaped bracket as mathematics, so only one that would make a link is hidden, by its code."""
    escaped = re.sub(r"([\\`*_|$~^@#])", r"\\\1", " ".join(text.split()))
    return re.sub(r"\](?=[(\[{])", "&#93;", escape(escaped, quote=False))


def markdown_paragraph(text: str) -> str:
    """At the start of a line, "1." or "-" would open a list, and a bracket would define a link."""
    escaped = re.sub(r"^\[", "&#91;", markdown_text(text))
    return re.sub(r"^(\(?\w*)([-+.)])(?= )", r"\1\\\2", escaped)


def latex_float(body: list[str], caption: str, label: str, settings: Sequence[str] = ()) -> str:
    heading = [rf"\caption{{{latex_text(caption)}}}"] if caption else []
    heading += [rf"\label{{{label}}}"] if label else []
    return "\n".join([r"\begin{table}", *settings, *heading, *body, r"\end{table}"])


def latex_text(text: str) -> str:
    """In ASCII, so that it is the same in a file of any encoding."""
    composed = unicodedata.normalize("NFC", " ".join(text.split()))
    escaped = "".join(map(_latex_character, composed))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would make a dash.


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if not (letter.isalpha() and letter.isascii() and _ACCENTS.keys() >= set(marks)):
        return rf"\symbol{{{ord(character)}}}"  # Other scripts need XeLaTeX or LuaLaTeX, and a font that has them.
    for mark in marks:
        letter = rf"\{_ACCENTS[mark]}{{{letter}}}"
    return letter
