"""The summary of a fit, with all that lme4's shows."""

import textwrap
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.iolib import summary2

from ..design import SUPPLIED, GroupedTerm
from ..fit.fitted import Fitted
from ..inference.coefficients import coefficient_parts, fixed_covariance, part_table
from ..inference.smooths import smooth_table
from ..measures.effects import correlations, distinct_variances
from ..measures.singularity import singular_note
from ..support import CrossedError, Floats, html_of
from .grid import TextTable, latex_float, latex_text

MOST_CORRELATED = 12
WIDEST_HEADING = 12
_METHODS = {
    "satterthwaite": "Satterthwaite's df",
    "kenward-roger": "Kenward-Roger's df and SEs",
    "asymptotic": "z tests",
    "rubin": "Rubin's rules for imputed data",
}
_PARTS = {
    "dispersion": "Dispersion model",
    "zero_inflation": "Zero-inflation model, as logits",
    "hurdle": "Hurdle model, as logits of a zero",
    "shape": "Shape of the distribution",
    "thresholds": "Thresholds",
    "nominal": "Nominal effects, which add to the thresholds",
}


class Summary(summary2.Summary):
    """`tables` are the overview, the fixed effects, the random effects and the residuals, then any others."""

    def __init__(self, title: str, tables: dict[str, pd.DataFrame], notes: Sequence[str]) -> None:
        super().__init__()
        self.title = title
        self.extra_txt = list(notes)
        for table in tables.values():
            self.add_df(table)
        self._captions = list(tables)

    def _grids(self) -> list[TextTable]:
        # The fixed effects are second in `tables`, where code written for statsmodels looks for them.
        order = [0, 3, 2, 1, *range(4, len(self.tables))]
        captions = dict(enumerate(self._captions))
        return [_grid(captions.get(index, ""), self.tables[index]) for index in order if self.tables[index].size]

    def as_text(self) -> str:
        """The summary as `print` shows it."""
        notes = (textwrap.fill(note, 100) for note in self.extra_txt)
        return "\n\n".join([self.title, *(grid.as_text() for grid in self._grids()), *notes]) + "\n"

    def as_html(self) -> str:
        """The summary as HTML tables."""
        title = f"<p><strong>{escape(self.title)}</strong></p>"
        return html_of([title, *(grid.as_html() for grid in self._grids())], self.extra_txt)

    def as_latex(self, label: str = "") -> str:
        """The summary as one LaTeX float, with a `label` to refer to it by."""
        lines = []
        for grid in self._grids():
            lines.append(rf"\par\medskip\noindent {latex_text(grid.caption)}\par\noindent")
            lines.append(grid.as_latex(None if grid.headers else r"lp{0.7\linewidth}"))
        lines += [rf"\par\medskip\noindent {latex_text(note)}" for note in self.extra_txt]
        return latex_float(lines, self.title, label)


def _grid(caption: str, table: pd.DataFrame) -> TextTable:
    has_labels = not isinstance(table.index, pd.RangeIndex)
    cells = (table.reset_index(allow_duplicates=True) if has_labels else table).to_numpy().tolist()
    rows = [[str(cell) for cell in row] for row in cells]
    if isinstance(table.columns, pd.RangeIndex):
        return TextTable(caption, rows, len(rows[0]), 0)
    labels = [name or "" for name in table.index.names] if has_labels else []
    return TextTable(caption, [[*labels, *map(str, table.columns)], *rows], len(labels), 1)


def summarise(
    fit: Fitted,
    ddf: str,
    alpha: float,
    formula: str | None,
    response: str | None,
    names: Sequence[str] | None,
    renamed: Mapping[tuple[int, Any], str],
    title: str | None,
) -> Summary:
    """`names` and `renamed` replace those of the fixed effects, and of a term's columns by position and row."""
    if names is not None and len(names) != len(fit.fixed_effects):
        raise CrossedError(f"xname_fe should be a list of length {len(fit.fixed_effects)}.")
    names = fit.recipe.names if names is None else list(names)
    notes = notes_on(fit)
    quantiles = [f"{quantile:.3f}" for quantile in fit.residual_quantiles]
    residuals = pd.DataFrame([quantiles], columns=["Min", "1Q", "Median", "3Q", "Max"])
    tables = {
        "": _overview(fit, response or fit.recipe.response_name, formula),
        f"Fixed effects, with {tests_of(fit, ddf)}": _coefficients(fit, "mean", ddf, alpha).set_axis(names),
        "Random effects": _random(fit, renamed),
        "Scaled residuals" if fit.response_model.is_normal else "Quantile residuals": residuals,
    }
    if fit.recipe.smooths:
        smooths = smooth_table(fit)
        tables["Smooths"] = _smooths(smooths)
        notes += smooths.attrs["notes"]
    for part in coefficient_parts(fit):
        tables[_PARTS[part]] = _coefficients(fit, part, ddf, alpha)
    tables |= fit.tables
    if len(names) > MOST_CORRELATED:
        notes.append(f"The correlations of over {MOST_CORRELATED} fixed effects are not shown. See cov_params().")
    elif len(names) > 1:
        tables["Correlation of fixed effects"] = _correlations(correlations(fixed_covariance(fit, ddf)), names)
    return Summary(title or fit.title, tables, notes)


def summarise_pooled(fit: Fitted, alpha: float, missing_information: Floats, notes: Sequence[str]) -> Summary:
    """Of several imputations' fits as one, which has no likelihood and no residuals."""
    coefficients = _coefficients(fit, "mean", "rubin", alpha).assign(FMI=[f"{one:.3f}" for one in missing_information])
    residual = {one.name: f"{one.estimate:#.5g}" for one in fit.parameters if one.part == "residual"}
    tables = {
        "": _overview(fit, fit.recipe.response_name, fit.recipe.text),
        f"Fixed effects, with {tests_of(fit, 'rubin')}": coefficients,
        "Random effects": _random(fit, {}),
        "Residual covariance": pd.DataFrame({"Estimate": residual if fit.recipe.residual else {}}),
    }
    tables |= {_PARTS[part]: _coefficients(fit, part, "rubin", alpha) for part in coefficient_parts(fit)}
    return Summary(fit.title, tables, notes)


def tests_of(fit: Fitted, ddf: str) -> str:
    if fit.robust is None:
        return _METHODS[ddf]
    by = f" by {fit.robust.cluster}" if fit.robust.cluster else ""
    return f"cluster-robust (CR2) errors{by} and {_METHODS[ddf]}"


def aligned(values: Floats, guides: Floats) -> list[str]:
    """Numbers with the same decimals, enough to give each of the `guides` four digits, unless that takes too many."""
    smallest = guides[guides > 0].min(initial=1e3)
    decimals = int(3 - np.floor(np.log10(smallest)))
    return [f"{value:z.{decimals}f}" if decimals <= 7 else f"{value:.5g}" for value in values]


def _p_value(p: float) -> str:
    if p < 1e-300:
        return "<1e-300"
    return f"{p:.1e}" if p < 1e-4 else f"{p:.4f}"


def _overview(fit: Fitted, response: str, formula: str | None) -> pd.DataFrame:
    estimates = fit.estimates
    recipe = fit.recipe
    error = f" ± {estimates.deviance_error:.2g} (sampling SE)" if estimates.deviance_error else ""
    penalised = "covariances (log determinant)" + " and coefficients (normal, SD 2.5)" * fit.link.is_unit_free
    rows = {
        "Formula": " ".join((formula or "").split()),
        "Dependent variable": response if not formula or response != recipe.response_name else "",
        "Modelled outcome": recipe.outcome_name if recipe.outcome_name != recipe.response_name else "",
        **fit.details,
        "Prior": f"{estimates.prior}, on {penalised}" if estimates.prior else "",
        "Weights": (recipe.weights or "").replace(SUPPLIED["weights"], "given"),
        "Offset": (recipe.offset or "").replace(SUPPLIED["offset"], "given"),
        "Observations": str(estimates.rows),
        "Groups": "; ".join(f"{name}, {len(grouping)}" for name, grouping in recipe.factors.items()),
        "REML criterion" if estimates.reml else "Deviance": f"{estimates.deviance:.1f}{error}",
        "Log-likelihood": f"{-estimates.deviance / 2:.2f}",
        "Conditional AIC, BIC" if recipe.smooths else "AIC, BIC": ", ".join(f"{value:.1f}" for value in fit.criteria),
        "Converged": "Yes" if estimates.converged else "No",
    }
    if np.isnan(estimates.deviance):  # Pooled fits have no likelihood.
        rows = {name: text for name, text in rows.items() if text not in ("nan", "nan, nan")}
    return pd.DataFrame([(f"{name.removesuffix(':')}:", text) for name, text in rows.items() if text])


def _coefficients(fit: Fitted, part: str, ddf: str, alpha: float) -> pd.DataFrame:
    table = part_table(fit, part, ddf, alpha)
    has_df = ddf != "asymptotic" and (part == "mean" or np.isfinite(table.df).any())
    statistic = "t" if has_df else "z"

    def shown(column: str) -> list[str]:
        return aligned(table[column].to_numpy(), table.se.to_numpy())

    columns = {"Coef.": shown("estimate"), "Std.Err.": shown("se")}
    if has_df:
        columns["df"] = [">1e6" if 1e6 < df < np.inf else f"{df:.1f}" for df in table.df]
    columns[statistic] = [f"{t:.3f}" for t in table.t]
    columns[f"P>|{statistic}|"] = [_p_value(p) for p in table.p]
    columns[f"[{alpha / 2:g}"] = shown("lower")
    columns[f"{1 - alpha / 2:g}]"] = shown("upper")
    return pd.DataFrame(columns, table.index.astype(object))


def _smooths(table: pd.DataFrame) -> pd.DataFrame:
    formats = {"max_edf": str, "p": _p_value, "k_p": _p_value}
    cells = {name: table[name].map(formats.get(name, "{:.2f}".format), na_action="ignore") for name in table.columns}
    return pd.DataFrame(cells, dtype=object).fillna("").rename_axis(None)


def variance_names(part: GroupedTerm) -> dict[int, str]:
    """As `distinct_variances`, but a term with one variance for all shows it once, unless each pair needs a name."""
    structure = part.covariance_structure
    if part.homogeneous and len(part.names) > 1 and (structure.shares_correlations or not structure.is_correlated):
        return {0: f"{part.names[0]} to {part.names[-1]}"}
    return distinct_variances(part)


def _random(fit: Fitted, renamed: Mapping[tuple[int, Any], str]) -> pd.DataFrame:
    lines = []  # Each has its labels, a variance, and the cells of its correlations.
    for position, part in fit.recipe.noise_terms.items():
        covariance = fit.covariances[position]
        structure = part.covariance_structure
        matrix = correlations(covariance)
        names = variance_names(part)
        for row, name in names.items():
            if len(names) > 1:
                shown = [(row, column) for column in structure.shown_correlations(row)]
            else:
                shown = [(each.row, each.column) for each in structure.parameters(part.names) if each.kind != "sd"]
            cells = [f"{matrix[place]:.2f}" for place in shown]
            if (series := part.grouping.series) and series.axis.structure == "ou":
                unit = f" a {series.axis.units.removesuffix('s')}" if series.axis.units else ""
                cells = [f"rate {structure.reported(matrix[1, 0]):.4g}{unit}"]
            if structure.shares_correlations and cells and row <= 1:
                cells.append(f"({structure.name})")
            label = "" if row else part.grouping.name, renamed.get((position, row), name)
            lines.append((label, covariance[row, row], cells))
    if fit.residual_row is not None:
        lines.append((("Residual", ""), fit.residual_row, []))
    if not lines:
        return pd.DataFrame()
    labels, variances, correlation_cells = zip(*lines, strict=True)
    sds = np.sqrt(variances)
    index = pd.MultiIndex.from_tuples(labels, names=["Groups", "Name"])
    width = max(map(len, correlation_cells))
    columns = ["Variance", "Std.Dev.", *("" if column else "Corr" for column in range(width))]
    rows = [
        [variance, sd, *cells, *[""] * (width - len(cells))]
        for variance, sd, cells in zip(aligned(sds**2, sds**2), aligned(sds, sds), correlation_cells, strict=True)
    ]
    return pd.DataFrame(rows, index, columns)


def _correlations(matrix: Floats, names: Sequence[str]) -> pd.DataFrame:
    """Those below the diagonal. Names that are too long to head a column are numbered."""
    cells = [
        [f"{matrix[row, column]:z.3f}" if column < row else "" for column in range(len(names) - 1)]
        for row in range(len(names))
    ]
    if max(map(len, names[:-1])) <= WIDEST_HEADING:
        return pd.DataFrame(cells[1:], names[1:], names[:-1])
    numbers = [f"({number})" for number in range(1, len(names) + 1)]
    return pd.DataFrame(cells, [f"{number} {name}" for number, name in zip(numbers, names, strict=True)], numbers[:-1])


def notes_on(fit: Fitted) -> list[str]:
    estimates = fit.estimates
    notes = [note.message for note in fit.notes]
    total = estimates.rows + estimates.missing + estimates.weightless
    if estimates.missing:
        notes.append(f"{estimates.missing} of {total} rows dropped for missing values.")
    if estimates.weightless:
        notes.append(f"{estimates.weightless} rows dropped for a weight of zero.")
    if dropped := fit.recipe.fixed_term.dropped:
        notes.append(f"Fixed effects dropped as collinear with earlier ones: {', '.join(dropped)}.")
    if fit.recipe.response_form == "boolean" and fit.response_model.is_normal:
        notes.append("The response is Boolean, and was fitted as 0 and 1. For a logistic model, use smc.mixedglm.")
    if fit.is_singular():
        notes.append(singular_note(fit))
    return notes
