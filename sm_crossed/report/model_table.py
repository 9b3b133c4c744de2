"""Models side by side, for a paper."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ..fit.fitted import Fitted
from ..inference.coefficients import coefficient_parts, part_table
from ..measures.effects import variance_table
from ..measures.explained import nakagawa
from ..support.display import paragraph, without_mathjax
from ..support.record import record
from .grid import Grid, latex_text, markdown_text
from .summary import tests_of

COLUMNS = ["estimate", "se", "lower", "upper", "p"]
SECTIONS = ("Fixed effects", "Dispersion", "Zero inflation", "Hurdle", "Thresholds", "Random effects", "Fit")
# So many significant digits are shown at least, however small the data's units.
SIGNIFICANT = 2


@record
class Row:
    """One model's part of a row. `values` follow `COLUMNS`, and may stop after the estimate.

    A row that `is_last` follows those of its section that later models bring.
    """

    section: str
    label: str
    values: Sequence[float]
    decimals: int | None = None
    is_last: bool = False


class ModelTable:
    """Prints as text, and shows as HTML in a notebook.

    Attributes
    ----------
    frame : DataFrame
        The numbers, unrounded. Each model has the columns `estimate, se, lower, upper, p`.
    """

    def __init__(self, models: Mapping[str, Sequence[Row]], notes: Sequence[str], alpha: float, digits: int) -> None:
        self._models = {name: {(row.section, row.label): row for row in rows} for name, rows in models.items()}
        self._notes = notes
        self._alpha = alpha
        self._digits = digits
        rows = {key: row for own in self._models.values() for key, row in own.items()}
        self._keys = sorted(rows, key=lambda key: (SECTIONS.index(key[0]), rows[key].is_last))

    @property
    def frame(self) -> pd.DataFrame:
        values = np.full((len(self._keys), len(self._models), len(COLUMNS)), np.nan)
        for model, rows in enumerate(self._models.values()):
            for position, key in enumerate(self._keys):
                if key in rows:
                    values[position, model, : len(rows[key].values)] = rows[key].values
        own_labels = ("Fixed effects", "Random effects", "Fit", "Thresholds")
        index = [label if section in own_labels else f"{section}: {label}" for section, label in self._keys]
        columns = pd.MultiIndex.from_product([list(self._models), COLUMNS], names=["model", None])
        return pd.DataFrame(values.reshape(len(index), -1), index, columns)

    def _grid(self) -> Grid:
        headings = ["Estimate", f"{100 * (1 - self._alpha):g}% CI", "p"]
        rows = [["", *(cell for name in self._models for cell in (name, "", ""))], ["", *headings * len(self._models)]]
        sections = []
        for position, (section, label) in enumerate(self._keys):
            if position == 0 or section != self._keys[position - 1][0]:
                sections.append(len(rows))
                rows.append([section, *[""] * 3 * len(self._models)])
            own = [model.get((section, label)) for model in self._models.values()]
            rows.append([label, *(cell for row in own for cell in self._cells(row))])
        return Grid("", rows, labels=1, headers=2, sections=tuple(sections), span=3)

    def _cells(self, row: Row | None) -> list[str]:
        if row is None:
            return ["", "", ""]
        estimate = row.values[0]
        if len(row.values) == 1:
            return [_number(estimate, self._decimals(estimate) if row.decimals is None else row.decimals), "", ""]
        _, se, lower, upper, p = row.values
        decimals = self._decimals(se)
        if np.isnan(se):
            return [_number(estimate, decimals), "", ""]
        interval = f"[{_number(lower, decimals)}, {_number(upper, decimals)}]"
        return [_number(estimate, decimals), interval, "<0.001" if p < 0.001 else f"{p:.3f}"]

    def _decimals(self, size: float) -> int:
        if not 0 < abs(size) < np.inf:
            return self._digits
        return max(self._digits, SIGNIFICANT - 1 - int(np.floor(np.log10(abs(size)))))

    def as_text(self) -> str:
        """The table as `print` shows it."""
        return "\n\n".join([self._grid().as_text(), "\n".join(self._notes)])

    def as_html(self) -> str:
        """The table as HTML, which a word processor can paste."""
        return without_mathjax("\n".join([self._grid().as_html(), *map(paragraph, self._notes)]))

    def as_markdown(self) -> str:
        """The table in GitHub's and Pandoc's Markdown."""
        return "\n\n".join([self._grid().as_markdown(), *map(markdown_text, self._notes)]) + "\n"

    def as_latex(self, caption: str = "", label: str = "") -> str:
        """The table as a LaTeX float that needs no package.

        Parameters
        ----------
        caption : str
            Plain text.
        label : str
            For ``\\ref``.

        Examples
        --------
        >>> Path("models.tex").write_text(smc.table(null, full).as_latex("Reading times", "tab:models"))
        """
        lines = [r"\begin{table}", r"\centering"]
        if caption:
            lines.append(rf"\caption{{{latex_text(caption)}}}")
        if label:
            lines.append(rf"\label{{{label}}}")
        lines += [self._grid().as_latex(), rf"\par\smallskip{{\footnotesize {latex_text(' '.join(self._notes))}\par}}"]
        return "\n".join([*lines, r"\end{table}"]) + "\n"

    __repr__ = as_text
    _repr_html_ = as_html


def _number(value: float, decimals: int) -> str:
    if np.isnan(value):
        return ""
    return f"{value:z.{decimals}f}" if decimals <= 7 else f"{value:.3g}"


def rows_of(fit: Fitted, ddf: str, alpha: float, exponentiate: bool, labels: Mapping[str, str]) -> list[Row]:
    """`labels` replace the names of coefficients, effects and factors, and any whole row's."""

    def shown(name: str) -> str:
        return labels.get(name, name)

    rows = []
    for part in ["mean", *coefficient_parts(fit)]:
        section = "Fixed effects" if part == "mean" else part.replace("_", " ").capitalize()
        table = part_table(fit, part, ddf, alpha, exponentiate and part == "mean")
        rows += [
            Row(section, shown(name), values)
            for name, values in zip(table.index, table[COLUMNS].to_numpy(), strict=True)
        ]
    for group, first, second, variance, correlation in variance_table(fit).itertuples(index=False):
        if pd.isna(first):
            rows.append(Row("Random effects", "Residual variance", [variance], is_last=True))
        elif pd.isna(second):
            rows.append(Row("Random effects", f"Variance: {shown(first)} | {shown(group)}", [variance]))
        else:
            label = f"Correlation: {shown(first)}, {shown(second)} | {shown(group)}"
            rows.append(Row("Random effects", label, [correlation], 2))
    if fit.recipe.residual:
        residual = [
            p for p in fit.parameters if p.part == "residual" and (p.name != "sigma" or fit.residual_row is None)
        ]
        rows += [Row("Random effects", parameter.name, [parameter.estimate], is_last=True) for parameter in residual]
    rows.append(Row("Fit", "Observations", [fit.estimates.rows], 0))
    rows += [Row("Fit", f"Levels: {shown(name)}", [len(grouping)], 0) for name, grouping in fit.recipe.factors.items()]
    rows += [Row("Fit", name, [value], 1, True) for name, value in zip(("AIC", "BIC"), fit.criteria, strict=True)]
    if fit.has_rows:
        rows += [Row("Fit", f"R² {name}", [value], 3, True) for name, value in nakagawa(fit).items()]
    return [replace(row, label=shown(row.label)) for row in rows]


def note_on(name: str, fit: Fitted, ddf: str, exponentiate: bool) -> str:
    facts = [f"{fit.recipe.response_name} by {'REML' if fit.estimates.reml else 'ML'}"]
    if fit.recipe.family:
        facts.append(f"{fit.recipe.family} with the {fit.link.name} link")
    if exponentiate:
        facts.append(f"fixed effects as {fit.link.ratio or 'ratio'}s")
    facts.append(tests_of(fit, ddf))
    if fit.is_singular():
        facts.append("singular")
    if not fit.estimates.converged:
        facts.append("did not converge")
    return f"{name}: {', '.join(facts)}."
