"""The response as numbers, whichever form the caller gave it in."""

import numpy as np
import pandas as pd

from ..support.errors import DataError, DataWarning, warn
from ..support.types import Floats, record
from .rows import FOR_PLANNING, Rows
from .source import Source
from .tables.checks import check_not_numbers_as_text, check_spelling
from .tables.labels import Labels, as_labels, examples
from .tables.values import as_numbers


@record
class Response:
    """`values` (rows,) are numbers, 0 and 1, codes among the `levels`, or the successes out of `trials`."""

    values: Floats
    form: str = "numbers"
    levels: pd.Index | None = None
    trials: Floats | None = None


def read_response(source: Source, text: str, rows: Rows) -> Response:
    if not source.has_response:
        return Response(np.full(int(rows.fitted.sum()), np.nan))
    if source.family is not None:
        response = _in_any_form(text, rows)
        if source.family == "ordinal" and response.levels is not None:
            _check_chosen_order(text, rows, response.levels)
            _note_unused_levels(text, rows)
        return response
    values = rows.numbers(text, "The response")
    if np.ptp(values) == 0:
        raise DataError(
            f"The response {text} is {values[0]:g} in every fitted row: there is nothing to explain. {FOR_PLANNING}"
        )
    return Response(values, "boolean" if rows.found[text].dtype.kind == "b" else "numbers")


def has_chosen_order(text: str, rows: Rows) -> bool:
    """Whether someone put a response's labels in order, and not the alphabet or the order of the rows."""
    variable = rows.variables[text]
    if variable.lists_levels:
        return True
    if any(map(rows.table.is_unordered_dictionary, variable.expression.columns)):
        return False
    # factor(rating) and its like take their order from the column.
    origins = [rows.table[column] for column in variable.factor_columns] or [rows.found[text]]
    return all(getattr(values, "ordered", False) or not is_alphabetical(as_labels(values).levels) for values in origins)


def is_alphabetical(levels: pd.Index) -> bool:
    """As Python sorts text, or as R does. SPSS leaves numbers among the words where only some codes have labels."""
    words = [level for level in levels if isinstance(level, str)]
    return bool(words) and words in (sorted(words), sorted(words, key=str.casefold))


def _check_chosen_order(text: str, rows: Rows, levels: pd.Index) -> None:
    if not has_chosen_order(text, rows):
        variable = rows.variables[text]
        column = next(iter(variable.expression.columns), variable.name)
        raise DataError(
            f"The response {variable.name} has no order but that of the alphabet or of its storage: "
            f"{examples(levels.tolist(), 8)}. List its levels from lowest to highest, as in data[{column!r}] = "
            f"pd.Categorical(data[{column!r}], categories=['low', 'middle', 'high'], ordered=True). In polars, cast it "
            "to pl.Enum([...]); in the formula, write ordered(..., levels = c(...))."
        )


def _note_unused_levels(text: str, rows: Rows) -> None:
    labels = as_labels(rows.found[text])
    unused = labels.levels[np.bincount(labels.codes, minlength=len(labels.levels)) == 0].tolist()
    if unused:
        which = "those levels were" if len(unused) > 1 else "that level was"
        name = rows.variables[text].name
        warn(f"No fitted row has {examples(unused)} as its {name}, so {which} dropped from the scale.", DataWarning)


def _in_any_form(text: str, rows: Rows) -> Response:
    found = rows.found[text]
    name = rows.variables[text].name
    if isinstance(found, Labels) or found.dtype.kind == "O":
        labels = as_labels(found).without_unused()
        check_not_numbers_as_text(name, labels)
        check_spelling(name, labels)
        return Response(labels.codes.astype(float), "categorical" if labels.declared else "text", labels.levels)
    numbers = as_numbers(name, found, "The response")
    if numbers.shape[1] > 2:
        raise DataError(
            f"The response {name} has {numbers.shape[1]} columns. Give one, or two as cbind(successes, failures)."
        )
    if numbers.shape[1] == 2:
        return Response(numbers[:, 0].copy(), "pair", trials=numbers.sum(axis=1))
    return Response(numbers[:, 0], "boolean" if found.dtype.kind == "b" else "numbers")
