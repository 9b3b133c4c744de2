"""Evaluate all of a model's variables, decide once which rows are fitted, and read the response as numbers."""

from collections.abc import Iterable
from dataclasses import field
from typing import Any

import numpy as np
import pandas as pd

from ..support import DataError, DataWarning, Floats, Mask, record, warn
from .expressions.reading import Expression, Scope
from .expressions.variables import Variable, learn, learn_from_all_rows, sees_missing
from .source import Source
from .tables.table import Table
from .tables.values import (
    Labels,
    Values,
    as_group,
    as_labels,
    as_numbers,
    as_predictor,
    check_exact,
    checked_factor,
    examples,
    is_missing,
    is_text,
)

FOR_PLANNING = "To plan a study with assume(), drop its column from the data."
# The variable among a design's values that holds a censored response's ends (rows × 2).
ENDS = "(ends)"
SUMMARY_ROWS = ("total", "totals", "grand total", "sum", "overall", "pooled", "average", "mean")


@record
class FittedRows:
    """`table` is the data after any `subset`. `fitted` marks the rows in use, and `found` has their values."""

    table: Table
    scope: Scope
    variables: dict[str, Variable]
    found: dict[str, Any]
    fitted: Mask
    missing: int
    weightless: int
    _groups: dict[str, Labels] = field(default_factory=dict)

    def numbers(self, text: str, role: str) -> Floats:
        name = self.variables[text].name
        numbers = as_numbers(name, self.found[text], role)
        if numbers.shape[1] != 1:
            raise DataError(f"{role} must be one column, but {name} has {numbers.shape[1]}.")
        return numbers[:, 0]

    def predictor(self, text: str) -> Values:
        name = self.variables[text].name
        values = as_predictor(name, self.found[text])
        if not isinstance(values, Labels):
            return values
        values = checked_factor(name, values)
        check_exact(repr(name), values.levels)
        if len(values.levels) < 2 and not self.scope.patsy_meanings:
            raise DataError(
                f"The factor {name!r} has only the level {values.levels.tolist()[0]!r} in the fitted rows. Remove it."
            )
        return values

    def group(self, text: str) -> Labels:
        if text not in self._groups:
            labels = as_group(self.variables[text].name, self.found[text], self.table.whole_limit)
            if labels.categorical and self.scope.patsy_meanings:  # statsmodels sorts its groups by value.
                labels = as_labels(labels.levels.to_numpy()[labels.codes])
            last = str(labels.levels[labels.codes[-1]])
            if last.strip(" :").lower() in SUMMARY_ROWS and labels.codes[-1] not in labels.codes[:-1]:
                warn(f"The last row's {text} is {last!r}. If that row sums up the others, remove it.", DataWarning)
            self._groups[text] = labels
        return self._groups[text]

    def fitted_table(self) -> Table:
        return self.table if self.fitted.all() else self.table.take(np.flatnonzero(self.fitted))


def evaluate_rows(source: Source, texts: Iterable[str], weights: str | None) -> FittedRows:
    """A row is fitted if it has every variable, and a weight over zero.

    The variables' `texts` start with any response, and `weights` is one of them.
    """
    scope = Scope({}, bool(source.patsy_meanings))
    expressions = {text: scope.read(text, source.table, source.outside) for text in dict.fromkeys(texts)}
    # Reading a column copies it, which must happen before any rows are taken.
    columns = {column: source.table[column] for expression in expressions.values() for column in expression.columns}
    table = source.table if source.subset is None else source.table.take(source.subset)
    if not len(table):
        raise DataError("The data has no rows." if source.subset is None else "subset selects no rows.")

    drops_early = scope.patsy_meanings and any(table.missing(column).any() for column in columns)
    variables, found = _learn_all(expressions, source, table, scope, drops_early or source.subset is not None)
    # Coding text finds its missing values too, and nothing later then needs to read it.
    coded = [text for text, values in found.items() if not isinstance(values, Labels) and is_text(values)]
    found |= {text: as_labels(found[text]) for text in coded}

    gaps = {variables[text].name: is_missing(values) for text, values in found.items()}
    response = next(iter(gaps), None)
    if source.has_response and response and gaps[response].all():
        raise DataError(f"No rows are left: the response {response} is missing in all {len(table):,}. {FOR_PLANNING}")
    missing = _missing_rows({name: gap for name, gap in gaps.items() if gap.any()}, len(table), source.missing)
    weightless = _zero_weights(variables[weights].name, found[weights], missing) if weights else np.zeros_like(missing)
    if source.only is not None:
        missing = missing | (~source.only & ~weightless)
    fitted = ~(missing | weightless)
    if not fitted.all():
        found = {text: values[fitted] for text, values in found.items()}
        found |= {text: found[text].without_unused() for text in coded}
    return FittedRows(table, scope, variables, found, fitted, int(missing.sum()), int(weightless.sum()))


def _learn_all(
    expressions: dict[str, Expression], source: Source, table: Table, scope: Scope, leaves_rows_out: bool
) -> tuple[dict[str, Variable], dict[str, Any]]:
    """Each variable, and its values on the `table`, which has the source's rows after any `subset`."""
    # Code such as x.shift(1) must see the rows that are left out. It then stands for a column of the data.
    whole = {}
    for text, expression in expressions.items() if leaves_rows_out else ():
        if learned := learn_from_all_rows(expression, source.table, scope):
            whole[text] = learned if source.subset is None else (learned[0], learned[1][source.subset])
    others = [expression for text, expression in expressions.items() if text not in whole]

    # statsmodels drops incomplete rows before it evaluates anything, and R does so afterwards.
    gaps = [is_missing(values) for _, values in whole.values()]
    allowed = None
    if scope.patsy_meanings and not any(map(sees_missing, others)):
        gaps += [table.missing(column) for expression in others for column in expression.columns]
        allowed = ~np.any(gaps, axis=0) if gaps else None
    variables = {}
    found = {}
    for text, expression in expressions.items():
        variables[text], found[text] = whole.get(text) or learn(expression, table, scope, allowed)
        if variables[text].reads_other_rows and (source.is_cut or (leaves_rows_out and text not in whole)):
            raise DataError(
                f"{variables[text].name} depends on other rows, and cannot be evaluated on all of the original ones. "
                "Store it as a column of the whole table, and build a new model."
            )
    return variables, found


def _missing_rows(gaps: dict[str, Mask], rows: int, action: str) -> Mask:
    if not gaps:
        return np.zeros(rows, dtype=bool)
    missing = np.asarray(np.any(list(gaps.values()), axis=0))
    counts = ", ".join(f"{name!r} in {gap.sum():,}" for name, gap in gaps.items())
    if missing.all():
        raise DataError(f"No rows are left: all {len(missing):,} have a missing value ({counts}).")
    if action != "drop":
        raise DataError(
            f"{missing.sum():,} rows have a missing value ({counts}). Pass missing='drop' to leave them out."
        )
    return missing


def _zero_weights(name: str, values: Any, missing: Mask) -> Mask:
    weights = np.ones(len(missing))
    weights[~missing] = as_numbers(name, values[~missing], "Weights")[:, 0]
    if (weights < 0).any():
        raise DataError(f"Weights cannot be negative, but {(weights < 0).sum():,} of those in {name!r} are.")
    if not weights[~missing].any():
        raise DataError(f"No rows are left: all the weights in {name!r} are zero.")
    return weights == 0


@record
class Response:
    """`values` (rows,) are numbers, 0 and 1, codes among the `levels`, or the successes out of `trials`."""

    values: Floats
    form: str = "numbers"
    levels: pd.Index | None = None
    trials: Floats | None = None
    ends: Floats | None = None


def read_response(source: Source, text: str, rows: FittedRows) -> Response:
    if not source.has_response:
        return Response(np.full(int(rows.fitted.sum()), np.nan))
    if text.startswith("interval(") and np.shape(rows.found[text])[1:] == (2,):
        if source.family is None:
            raise DataError(f"{text} is a censored response. Fit it with smc.mixedglm, and family='gaussian'.")
        if rows.missing:  # R's Surv takes a missing end as open. Dropping just the censored rows would bias the fit.
            all_ends = rows.variables[text].on_new_rows(rows.table, rows.scope)
            if count := np.count_nonzero(np.isnan(all_ends).sum(axis=1) == 1):
                cause = f"{count:,} rows were dropped, since one end of {text} is missing."
                warn(f"{cause} For an open end, give np.inf or -np.inf.", DataWarning)
        values, ends = read_ends(text, rows.found[text])
        return Response(values, "interval", ends=ends)
    if source.family is not None:
        response = _in_any_form(text, rows)
        if source.family == "ordinal" and response.levels is not None:
            _check_scale(text, rows, response.levels)
        return response
    values = rows.numbers(text, "The response")
    if np.ptp(values) == 0:
        raise DataError(
            f"The response {text} is {values[0]:g} in every fitted row: there is nothing to explain. {FOR_PLANNING}"
        )
    return Response(values, "boolean" if rows.found[text].dtype.kind == "b" else "numbers")


def has_chosen_order(text: str, rows: FittedRows) -> bool:
    """Whether someone put a response's labels in order, and not the alphabet or the order of the rows."""
    variable = rows.variables[text]
    if variable.lists_levels:
        return True
    if any(map(rows.table.is_unordered_dictionary, variable.expression.columns)):
        return False
    # factor(rating) and its like take their order from the column.
    origins = [rows.table[column] for column in variable.factor_columns] or [rows.found[text]]
    unordered = [as_labels(values) for values in origins if not getattr(values, "ordered", False)]
    # A category that was added later, and that no row has, says nothing of the others' order.
    return not any(is_alphabetical(one.levels[: max(one.codes.max(initial=0) + 1, 3)]) for one in unordered)


def is_alphabetical(levels: pd.Index) -> bool:
    """As Python sorts text, or as R does. SPSS leaves numbers among the words where only some codes have labels."""
    words = [level for level in levels if isinstance(level, str)]
    return bool(words) and words in (sorted(words), sorted(words, key=str.casefold))


def _check_scale(text: str, rows: FittedRows, levels: pd.Index) -> None:
    """An ordinal response's labels need an order, and lose those that no row has."""
    variable = rows.variables[text]
    name = variable.name
    if not has_chosen_order(text, rows):
        column = next(iter(variable.expression.columns), name)
        raise DataError(
            f"The response {name} has no order but that of the alphabet or of its storage: "
            f"{examples(levels.tolist(), 8)}. List its levels from lowest to highest, as in data[{column!r}] = "
            f"pd.Categorical(data[{column!r}], categories=['low', 'middle', 'high'], ordered=True). In polars, cast it "
            "to pl.Enum([...]); in the formula, write ordered(..., levels = c(...))."
        )
    labels = as_labels(rows.found[text])
    unused = labels.levels[np.bincount(labels.codes, minlength=len(labels.levels)) == 0].tolist()
    if unused:
        which = "those levels were" if len(unused) > 1 else "that level was"
        warn(f"No fitted row has {examples(unused)} as its {name}, so {which} dropped from the scale.", DataWarning)


def _in_any_form(text: str, rows: FittedRows) -> Response:
    found = rows.found[text]
    name = rows.variables[text].name
    if isinstance(found, Labels) or found.dtype.kind == "O":
        labels = checked_factor(name, found)
        return Response(labels.codes.astype(float), "categorical" if labels.declared else "text", labels.levels)
    numbers = as_numbers(name, found, "The response")
    if numbers.shape[1] > 2:
        raise DataError(
            f"The response {name} has {numbers.shape[1]} columns. Give one, or two as cbind(successes, failures)."
        )
    if numbers.shape[1] == 2:
        return Response(numbers[:, 0].copy(), "pair", trials=numbers.sum(axis=1))
    return Response(numbers[:, 0], "boolean" if found.dtype.kind == "b" else "numbers")


def read_ends(name: str, found: Any) -> tuple[Floats, Floats]:
    """For `interval(lower, upper)`: each row's middle or its one finite end, and the ends. A missing end gives NaN."""
    ends = np.asarray(found, dtype=float)
    lower, upper = ends.T
    faults = {
        "a lower end above its upper one": lower > upper,
        "no finite end, and so says nothing": np.isinf(ends).all(axis=1),
    }
    for fault, is_faulty in faults.items():
        if is_faulty.any():
            shown = examples([tuple(pair) for pair in np.unique(ends[is_faulty], axis=0).tolist()], 4)
            raise DataError(f"In {is_faulty.sum():,} of {len(ends):,} rows, {name} has {fault}: {shown}.")
    return np.where(np.isinf(ends), ends[:, ::-1], ends).mean(axis=1), ends
