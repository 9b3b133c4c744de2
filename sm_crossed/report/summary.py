"""The summary of a fit, with all that lme4's shows, as text, HTML and LaTeX."""

import textwrap
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.iolib import summary2

from ..design.source import SUPPLIED
from ..fit.fitted import Fit
from ..inference.contrasts import coefficient_table, fixed_covariance
from ..measures.effects import correlations
from ..measures.singularity import singular_note
from ..support.arrays import Floats
from ..support.display import paragraph
from ..support.errors import CrossedError

MOST_CORRELATED = 12
_METHODS = {
    "satterthwaite": "Satterthwaite's df",
    "kenward-roger": "Kenward-Roger's df and SEs",
    "asymptotic": "z tests",
}
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}"}


class Summary(summary2.Summary):
    """`tables` are the overview, the fixed effects, the random effects, the residuals and the correlations."""

    def __init__(self, title: str, tables: dict[str, pd.DataFrame], notes: Sequence[str]) -> None:
        super().__init__()
        self.title, self.extra_txt = title, list(notes)
        for table in tables.values():
            self.add_df(table)
        self._captions = list(tables)

    def _grids(self) -> list[tuple[str, list[list[str]], int, bool]]:
        """Each table's caption, its cells, how many columns hold labels, and if the first row is a header."""
        grids = []
        for caption, table in zip([*self._captions, *[""] * len(self.tables)], self.tables, strict=False):
            labelled = not isinstance(table.index, pd.RangeIndex)
            cells = (table.reset_index(allow_duplicates=True) if labelled else table).to_numpy().tolist()
            header = not isinstance(table.columns, pd.RangeIndex)
            labels = [name or "" for name in table.index.names] * labelled
            rows = [[*map(str, row)] for row in [[*labels, *table.columns]] * header + cells]
            grids.append((caption, rows, len(labels) if header else len(rows[0]), header))
        # The fixed effects stay second in `tables`, where code written for statsmodels looks for them.
        return [grids[index] for index in (0, 3, 2, 1)] + grids[4:]

    def as_text(self) -> str:
        sections = [self.title]
        for caption, rows, labels, _ in self._grids():
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines = (
                "  ".join(
                    c.ljust(w) if i < labels else c.rjust(w) for i, (c, w) in enumerate(zip(row, widths, strict=True))
                )
                for row in rows
            )
            sections.append("\n".join([f"{caption}:"] * bool(caption) + [line.rstrip() for line in lines]))
        return "\n\n".join([*sections, *(textwrap.fill(note, 100) for note in self.extra_txt)]) + "\n"

    def as_html(self) -> str:
        sections = [f"<p><strong>{escape(self.title)}</strong></p>"]
        for caption, rows, labels, header in self._grids():
            sections.append(f'<table class="simpletable"><caption style="text-align: left">{escape(caption)}</caption>')
            for number, row in enumerate(rows):
                tag = "th" if header and not number else "td"
                cells = (
                    f'<{tag} style="text-align: {"left" if i < labels else "right"}">{escape(c)}</{tag}>'
                    for i, c in enumerate(row)
                )
                sections.append(f"<tr>{''.join(cells)}</tr>")
            sections.append("</table>")
        return "\n".join([*sections, *map(paragraph, self.extra_txt)])

    def as_latex(self, label: str = "") -> str:
        lines = [r"\begin{table}", rf"\caption{{{_latex(self.title)}}}", *[rf"\label{{{label}}}"] * bool(label)]
        for caption, rows, labels, header in self._grids():
            body = [" & ".join(map(_latex, row)) + r" \\" for row in rows]
            columns = "l" * labels + "r" * (len(rows[0]) - labels) if header else r"lp{0.7\linewidth}"
            lines += [
                rf"\par\medskip\noindent {_latex(caption)}\par\noindent",
                rf"\begin{{tabular}}{{{columns}}}",
                r"\hline",
            ]
            lines += [*[body[0], r"\hline"] * header, *body[header:], r"\hline", r"\end{tabular}"]
        notes = (rf"\par\medskip\noindent {_latex(note)}" for note in self.extra_txt)
        return "\n".join([*lines, *notes, r"\end{table}"])


def _latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def _aligned(values: Floats, guides: Floats) -> list[str]:
    """Numbers with the same decimals, enough to give each of the `guides` four digits, unless that takes too many."""
    smallest = guides[guides > 0].min(initial=1e3)
    decimals = int(3 - np.floor(np.log10(smallest)))
    return [f"{value:z.{decimals}f}" if decimals <= 7 else f"{value:.5g}" for value in values]


def _overview(fit: Fit, response: str, show_formula: bool) -> pd.DataFrame:
    estimates = fit.estimates
    rows = {
        "Formula:": str(fit.recipe.formula) if show_formula else "",
        "Dependent variable:": response * (not show_formula or response != fit.recipe.response_name),
        "Weights:": (fit.recipe.weights or "").replace(SUPPLIED["weights"], "given"),
        "Offset:": (fit.recipe.offset or "").replace(SUPPLIED["offset"], "given"),
        "Observations:": str(estimates.rows),
        "Groups:": "; ".join(f"{name}, {len(grouping)}" for name, grouping in fit.recipe.groupings.items()),
        "REML criterion:" if estimates.reml else "Deviance:": f"{estimates.deviance:.1f}",
        "Log-likelihood:": f"{-estimates.deviance / 2:.2f}",
        "AIC, BIC:": ", ".join(f"{value:.1f}" for value in fit.criteria),
        "Converged:": "Yes" if estimates.converged else "No",
    }
    return pd.DataFrame([row for row in rows.items() if row[1]])


def _fixed(fit: Fit, names: Sequence[str], ddf: str, alpha: float) -> pd.DataFrame:
    table, statistic = coefficient_table(fit, ddf, alpha), "z" if ddf == "asymptotic" else "t"
    estimates, errors, lower, upper = (
        _aligned(table[c].to_numpy(), table.se.to_numpy()) for c in ("estimate", "se", "lower", "upper")
    )
    columns = {
        "Coef.": estimates,
        "Std.Err.": errors,
        **({} if ddf == "asymptotic" else {"df": [f"{df:.1f}" for df in table.df]}),
        statistic: [f"{t:.3f}" for t in table.t],
        f"P>|{statistic}|": [f"{p:.4f}" if p >= 1e-4 else f"{p:.1e}" for p in table.p],
        f"[{alpha / 2:g}": lower,
        f"{1 - alpha / 2:g}]": upper,
    }
    return pd.DataFrame(columns, pd.Index(names, dtype=object))


def _random(fit: Fit, renamed: Mapping[tuple[int, Any], str]) -> pd.DataFrame:
    labels, variances, rows = [], [], []
    for position, (part, covariance) in enumerate(zip(fit.recipe.parts, fit.covariances, strict=True)):
        matrix, short = correlations(covariance), part.structure in ("cs", "ar1")
        for row, name in enumerate(part.names):
            first = row if part.structure == "diag" else max(row - 1, 0) if short else 0
            shown = matrix[row, first:row]
            rows.append([f"{value:.2f}" for value in shown] + [f"({part.structure})"] * (short and row == 1))
            labels.append((part.grouping.name * (not row), renamed.get((position, row), name)))
            variances.append(covariance[row, row])
    sds = np.sqrt([*variances, fit.estimates.scale])
    width = max(map(len, rows))
    cells = zip(_aligned(sds**2, sds**2), _aligned(sds, sds), [*rows, []], strict=True)
    index = pd.MultiIndex.from_tuples([*labels, ("Residual", "")], names=["Groups", "Name"])
    columns = ["Variance", "Std.Dev.", *["Corr", *[""] * width][:width]]
    return pd.DataFrame(
        [[variance, spread, *row, *[""] * (width - len(row))] for variance, spread, row in cells], index, columns
    )


def notes_on(fit: Fit) -> list[str]:
    estimates, notes = fit.estimates, [fit.identifiability] if fit.identifiability else []
    total = estimates.rows + estimates.missing + estimates.weightless
    if estimates.missing:
        notes.append(f"{estimates.missing} of {total} rows dropped for missing values.")
    if estimates.weightless:
        notes.append(f"{estimates.weightless} rows dropped for a weight of zero.")
    if fit.recipe.dropped:
        notes.append(f"Fixed effects dropped as collinear with earlier ones: {', '.join(fit.recipe.dropped)}.")
    return notes + ([singular_note(fit)] if fit.is_singular() else [])


def summarise(
    fit: Fit,
    ddf: str,
    alpha: float,
    show_formula: bool,
    response: str | None,
    names: Sequence[str] | None,
    renamed: Mapping[tuple[int, Any], str],
    title: str | None,
) -> Summary:
    if names is not None and len(names) != len(fit.fixed_effects):
        raise CrossedError(f"xname_fe should be a list of length {len(fit.fixed_effects)}.")
    names, notes = fit.recipe.names if names is None else list(names), notes_on(fit)
    tables = {
        "": _overview(fit, response or fit.recipe.response_name, show_formula),
        f"Fixed effects, with {_METHODS[ddf]}": _fixed(fit, names, ddf, alpha),
        "Random effects": _random(fit, renamed),
        "Scaled residuals": pd.DataFrame(
            [[f"{q:.3f}" for q in fit.residual_quantiles]], columns=["Min", "1Q", "Median", "3Q", "Max"]
        ),
    }
    if len(names) > MOST_CORRELATED:
        notes.append(f"The correlations of over {MOST_CORRELATED} fixed effects are not shown. See cov_params().")
    elif len(names) > 1:
        matrix = correlations(fixed_covariance(fit, ddf))
        cells = [
            [f"{value:z.3f}" * (column < row) for column, value in enumerate(matrix[row, :-1])]
            for row in range(1, len(names))
        ]
        tables["Correlation of fixed effects"] = pd.DataFrame(
            cells, names[1:], [name if len(name) < 13 else f"{name[:4]}..{name[-6:]}" for name in names[:-1]]
        )
    return Summary(
        title or f"Linear mixed model fit by {'REML' if fit.estimates.reml else 'maximum likelihood'}", tables, notes
    )
