"""Models side by side, for a paper."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from ..covariance import kinds
from ..covariance.stationary import DecayingChain
from ..fit.fitted import Fitted, relied_on
from ..inference.coefficients import coefficient_parts, part_table
from ..inference.smooths import smooth_table
from ..measures.effects import correlations
from ..measures.explained import nakagawa
from ..support import CrossedError, html_of, primed, record
from .grid import TextTable, latex_float, latex_text, markdown_paragraph
from .summary import tests_of, variance_names

COLUMNS = ["estimate", "se", "lower", "upper", "p"]
_SUBMODELS = ("Dispersion", "Shape", "Zero inflation", "Hurdle", "Nominal")
SECTIONS = ("Fixed effects", "Smooths", *_SUBMODELS, "Thresholds", "Random effects", "Residual structure", "Fit")
WIDEST_LABEL = 44
# So many significant digits are shown at least, however small the data's units.
SIGNIFICANT = 2
CORRELATION_DECIMALS = 2


@record
class Row:
    """One model's part of a row. `values` follow `COLUMNS`, and may stop after the estimate. An unbounded one has none.

    A row that `is_last` follows those of its section that later models bring.
    """

    section: str
    label: str
    values: Sequence[float]
    decimals: int | None = None
    is_last: bool = False


class ModelTable:
    """What `smc.table` returns. It prints as text, and shows as HTML in a notebook.

    Attributes
    ----------
    frame : DataFrame
        The numbers, unrounded. Each model has five columns, named as "Model 1: estimate" is, for `estimate, se, lower,
        upper, p`. An unbounded coefficient is NaN.
    """

    def __init__(self, models: Mapping[str, Sequence[Row]], notes: Sequence[str], alpha: float, digits: int) -> None:
        self._models = {name: _by_place(rows) for name, rows in models.items()}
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
        columns = [f"{name}: {column}" for name in self._models for column in COLUMNS]
        return pd.DataFrame(values.reshape(len(self._keys), -1), pd.Index(self._index(), name="term"), columns)

    def _index(self) -> list[str]:
        """A coefficient is named with its section, if it is not the mean's or another row has its label."""
        counts = Counter(label for section, label in self._keys if section not in _SUBMODELS)
        index = []
        for section, label in self._keys:
            is_shared = section in ("Fixed effects", "Thresholds") and counts[label] > 1
            index.append(f"{section}: {label}" if is_shared or section in _SUBMODELS else label)
        return primed(index)

    def _grid(self) -> TextTable:
        headings = ["Estimate", f"{100 * (1 - self._alpha):g}% CI", "p"]
        rows = [["", *(cell for name in self._models for cell in (name, "", ""))], ["", *headings * len(self._models)]]
        sections = []
        for position, (section, label) in enumerate(self._keys):
            if position == 0 or section != self._keys[position - 1][0]:
                sections.append(len(rows))
                rows.append([section, *[""] * 3 * len(self._models)])
            own = [model.get((section, label)) for model in self._models.values()]
            rows.append([label, *(cell for row in own for cell in self._cells(row))])
        return TextTable("", rows, labels=1, headers=2, sections=tuple(sections), span=3, widest=WIDEST_LABEL)

    def _cells(self, row: Row | None) -> list[str]:
        if row is None:
            return ["", "", ""]
        if not len(row.values):
            return ["unbounded", "", ""]
        estimate = row.values[0]
        if len(row.values) == 1:
            return [_number(estimate, self._decimals(estimate) if row.decimals is None else row.decimals), "", ""]
        _, se, lower, upper, p = row.values
        decimals = self._decimals(se)
        interval = "" if np.isnan(se) else f"[{_number(lower, decimals)}, {_number(upper, decimals)}]"
        return [_number(estimate, decimals), interval, "<0.001" if p < 0.001 else _number(p, 3)]

    def _decimals(self, size: float) -> int:
        if not 0 < abs(size) < np.inf:
            return self._digits
        return max(self._digits, SIGNIFICANT - 1 - int(np.floor(np.log10(abs(size)))))

    def as_text(self) -> str:
        """The table as `print` shows it."""
        return "\n\n".join([self._grid().as_text(), "\n".join(self._notes)])

    def as_html(self) -> str:
        """The table as HTML, which a word processor can paste."""
        return html_of([self._grid().as_html()], self._notes)

    def as_markdown(self) -> str:
        """The table in GitHub's and Pandoc's Markdown."""
        return "\n\n".join([self._grid().as_markdown(), *map(markdown_paragraph, self._notes)]) + "\n"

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
        # The box lets a wide table stand out equally into both margins.
        lines = [r"\makebox[\linewidth]{%", self._grid().as_latex() + "}"]
        lines.append(rf"\par\smallskip{{\footnotesize {latex_text(' '.join(self._notes))}\par}}")
        return latex_float(lines, caption, label, [r"\centering", r"\small"]) + "\n"

    __repr__ = as_text
    _repr_html_ = as_html


def _by_place(rows: Sequence[Row]) -> dict[tuple[str, str], Row]:
    places: dict[tuple[str, str], Row] = {}
    for section in SECTIONS:
        own = [row for row in rows if row.section == section]
        places |= {(section, label): row for label, row in zip(primed([r.label for r in own]), own, strict=True)}
    return places


def _number(value: float, decimals: int) -> str:
    if np.isnan(value):
        return ""
    return f"{value:z.{decimals}f}" if decimals <= 7 else f"{value:.3g}"


def model_table(
    fits: Mapping[str, Fitted],
    ddfs: Sequence[str],
    alpha: float,
    exponentiate: bool,
    labels: Mapping[str, str],
    digits: int,
) -> ModelTable:
    models, compared, notes = {}, {}, []
    for (name, fit), ddf in zip(fits.items(), ddfs, strict=True):
        # Approximations differ by more than models do, so the AIC and BIC of rivals come from one.
        rivals = [other for other in fits.values() if other is not fit and _are_rivals(fit, other)]
        compared[name] = fit.comparable_with(rivals) if rivals else fit
        if compared[name] is not fit:
            relied_on(compared[name])
        as_ratios = exponentiate and (_has_ratios(fit) or not any(map(_has_ratios, fits.values())))
        models[name] = _rows_of(fit, compared[name].criteria, ddf, alpha, as_ratios, labels)
        notes.append(_note_on(name, fit, ddf, as_ratios))
        if len({(row.section, row.label) for row in models[name]}) < len(models[name]) and labels:
            raise CrossedError(f"labels gives two rows of {name} the same name.")
    if any(not len(row.values) for rows in models.values() for row in rows):
        notes.append("An unbounded coefficient has no finite estimate, as when a level has no events.")
    notes += _notes_on_integration(compared)
    notes += _notes_on_criteria([fit for fit in fits.values() if fit.estimates.deviance < np.inf])
    return ModelTable(models, notes, alpha, digits)


def _rows_of(
    fit: Fitted, criteria: Sequence[float], ddf: str, alpha: float, exponentiate: bool, labels: Mapping[str, str]
) -> list[Row]:
    """`criteria` are AIC and BIC. `labels` replace the names of predictors, coefficients, effects, factors and rows."""
    shown = partial(_renamed, labels)
    rows, trends = [], []
    if fit.recipe.smooths and (fit.has_rows or fit.smooth_table is not None):  # Pooled fits have no such table.
        for name, edf, p in smooth_table(fit)[["edf", "p"]].itertuples():
            rows.append(Row("Smooths", f"edf: {shown(name)}", [edf, np.nan, np.nan, np.nan, p]))
            trends.append(f"{name}[trend")  # Its test would be taken for the smooth's.
    for part in ["mean", *coefficient_parts(fit)]:
        section = "Fixed effects" if part == "mean" else part.replace("_", " ").capitalize()
        table = part_table(fit, part, ddf, alpha, exponentiate and part == "mean")
        # A standard error is missing too where a fit merely stopped early, or where clusters are too few for CR2.
        can_be_unbounded = fit.estimates.unbounded if part == "mean" else fit.estimates.converged
        for name, values in zip(table.index, table[COLUMNS].to_numpy(), strict=True):
            if np.isnan(table.se[name]) and can_be_unbounded:
                rows.append(Row(section, shown(name), []))
            elif not (name if part == "mean" else f"{part}: {name}").startswith(tuple(trends)):
                rows.append(Row(section, shown(name), values))
    others = [*_random_rows(fit, shown), *_residual_rows(fit, shown), *_fit_rows(fit, criteria, shown)]
    return rows + [replace(row, label=labels.get(row.label, row.label)) for row in others]


def _renamed(labels: Mapping[str, str], name: str) -> str:
    """A name that has no label of its own takes those of its parts, as `dose[T.low]:age` does of `dose` and `age`."""
    if name in labels:
        return labels[name]
    parts = []
    for part in re.split(r":(?![^\[(]*[\])])", name):  # at each colon outside of brackets
        predictor, bracket, level = part.partition("[")
        parts.append(labels.get(part, labels.get(predictor, predictor) + bracket + level))
    return ":".join(parts)


def _random_rows(fit: Fitted, shown: Callable[[str], str]) -> Iterator[Row]:
    for position, part in fit.recipe.noise_terms.items():
        covariance = fit.covariances[position]
        suffix = f" | {shown(part.grouping.name)}"
        for column, name in variance_names(part).items():
            yield Row("Random effects", f"Variance: {shown(name)}{suffix}", [covariance[column, column]])
        structure = part.covariance_structure
        names = [shown(name) for name in part.names]
        matrix = correlations(covariance)
        for entry in structure.parameters(part.names, covariance):
            if isinstance(structure, DecayingChain) and entry.kind == "correlation":
                yield Row("Random effects", f"Rate of decay{suffix}", [float(structure.reported(matrix[1, 0]))])
            elif entry.kind == "correlation":
                is_for_all = structure.shares_correlations and not structure.is_ordered
                pair = structure.pair_name(names, sorted([entry.row, entry.column]))
                pair = "any two effects" if is_for_all else pair
                value = matrix[entry.row, entry.column]
                yield Row("Random effects", f"Correlation: {pair}{suffix}", [value], CORRELATION_DECIMALS)
    if fit.residual_row is not None:
        yield Row("Random effects", "Residual variance", [fit.residual_row], is_last=True)


def _residual_rows(fit: Fitted, shown: Callable[[str], str]) -> Iterator[Row]:
    """A residual structure's variances, as the random terms have, and then its correlations or its rate."""
    residual = fit.recipe.residual
    if residual is None:
        return
    visits = [shown(name) for name in fit.response_model.visit_names]
    for parameter in fit.parameters:
        if parameter.part != "residual" or (parameter.name == "sigma" and fit.residual_row is not None):
            continue
        group, *places = parameter.place
        suffix = f" | {shown(residual.ids.name)}"
        if residual.by is not None:
            suffix += f", {shown(residual.by.name)} = {shown(str(residual.by.labels[group]))}"
        if parameter.kind == "sd" and places:  # A rate is positive too, but belongs to no visit.
            visit = "" if residual.homogeneous else f": {visits[places[0]]}"
            yield Row("Residual structure", f"Residual variance{visit}{suffix}", [parameter.estimate**2])
        elif parameter.kind == "correlation":
            pair = kinds()[residual.structure].pair_name(visits, sorted(places))
            label = f"Residual correlation: {pair}{suffix}"
            yield Row("Residual structure", label, [parameter.estimate], CORRELATION_DECIMALS, is_last=True)
        else:
            yield Row("Residual structure", f"Correlation's rate of decay{suffix}", [parameter.estimate], is_last=True)


def _fit_rows(fit: Fitted, criteria: Sequence[float], shown: Callable[[str], str]) -> Iterator[Row]:
    yield Row("Fit", "Observations", [fit.estimates.rows], decimals=0)
    for name, grouping in fit.recipe.factors.items():
        yield Row("Fit", f"Levels: {shown(name)}", [len(grouping)], decimals=0)
    for name, value in zip(("AIC", "BIC"), criteria, strict=True):
        if not np.isnan(value):  # Pooled fits have none.
            yield Row("Fit", name, [value], decimals=1, is_last=True)
    with suppress(CrossedError):  # There is no R² without rows, or where a variance is infinite.
        for name, value in nakagawa(fit).items():
            yield Row("Fit", f"R² {name}", [value], decimals=3, is_last=True)


def _has_ratios(fit: Fitted) -> bool:
    """Whether the exponentials of the fixed effects are meant: under a link, or for a response's natural logarithm."""
    is_logarithm = re.fullmatch(r"(np\.|numpy\.)?log(1p)?\([^,]*\)", fit.recipe.response_name)
    return fit.link.name != "identity" or bool(is_logarithm)


def _note_on(name: str, fit: Fitted, ddf: str, exponentiate: bool) -> str:
    recipe = fit.recipe
    facts = [f"{recipe.outcome_name} by {'REML' if fit.estimates.reml else 'ML'}"]
    is_normal = fit.response_model.is_normal
    if not is_normal:
        facts.append(f"{fit.response_model.name} with the {fit.link.name} link")
    if recipe.residual:
        facts.append(f"residuals {recipe.residual}")
    parts = coefficient_parts(fit)
    if "dispersion" in parts:
        facts.append("dispersion as the log of the residual SD" if is_normal else "dispersion on the log scale")
    if "zero_inflation" in parts or "hurdle" in parts:
        facts.append("zeros as log odds")
    if exponentiate:
        form = f"as {fit.link.ratio or 'ratio'}s" if _has_ratios(fit) else "exponentiated"
        facts.append(f"fixed effects {form}")
    if fit.estimates.prior:
        facts.append(f"a {fit.estimates.prior} prior")
    facts.append(tests_of(fit, ddf))
    if fit.is_singular():
        facts.append("singular")
    if not fit.estimates.converged:
        facts.append("did not converge")
    return f"{name}: {', '.join(facts)}."


def _are_rivals(*fits: Fitted) -> bool:
    """Whether they are approximated likelihoods of one response, and can be refitted."""
    can_refit = all(fit.nagq and fit.has_rows and not fit.estimates.reml for fit in fits)
    return can_refit and len({(fit.recipe.response_name, fit.estimates.rows) for fit in fits}) == 1


def _notes_on_integration(fits: Mapping[str, Fitted]) -> list[str]:
    """For the named fits that give AIC and BIC."""
    methods = {name: fit.details["Integration"] for name, fit in fits.items() if "Integration" in fit.details}
    notes = []
    if len(methods) > 1:
        for method in dict.fromkeys(methods.values()):
            names = ", ".join(name for name in methods if methods[name] == method)
            notes.append(f"AIC and BIC of {names} are by {method}.")
    if len(notes) > 1:
        notes.append("AIC and BIC cannot be compared between different integrations.")
    return notes


def _notes_on_criteria(fits: Sequence[Fitted]) -> list[str]:
    """Side by side, AIC and BIC invite a comparison that is not always valid."""
    if len({(fit.recipe.response_name, fit.estimates.rows) for fit in fits}) > 1:
        return ["AIC and BIC cannot be compared between models of different responses or rows."]
    if len({fit.response_model.is_discrete for fit in fits}) > 1:
        return ["AIC and BIC cannot be compared between a discrete family and a continuous one."]
    if len({fit.response_model.point_masses for fit in fits}) > 1:
        return ["AIC and BIC cannot be compared if one model gives exact zeros a probability and another a density."]
    if len({fit.estimates.sample_size for fit in fits}) > 1:
        return ["AIC and BIC cannot be compared between models whose weights count different numbers of rows."]
    if any(fit.recipe.smooths for fit in fits):
        is_mixed = not all(fit.recipe.smooths for fit in fits)
        caution = ", and cannot be compared with those of a model without. Use smc.anova" * is_mixed
        return [f"With smooths, AIC and BIC are conditional on the effects, which count by their edf{caution}."]
    fixed_parts = {(fit.estimates.reml, frozenset(fit.recipe.names)) for fit in fits}
    if len(fixed_parts) > 1 and any(fit.estimates.reml for fit in fits):
        return ["AIC and BIC by REML can be compared only among REML fits with the same fixed effects."]
    return []
