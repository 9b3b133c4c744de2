"""The response as numbers, whichever form the caller gave it in."""

import numpy as np
import pandas as pd

from ..support.arrays import Floats
from ..support.errors import DataError, DataWarning, warn
from ..support.record import record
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
        if source.family == "ordinal":
            _note_unused_levels(text, rows)
        return _in_any_form(text, rows)
    values = rows.numbers(text, "The response")
    if np.ptp(values) == 0:
        raise DataError(
            f"The response {text} is {values[0]:g} in every fitted row: there is nothing to explain. {FOR_PLANNING}"
        )
    return Response(values, "boolean" if rows.found[text].dtype.kind == "b" else "numbers")


def _note_unused_levels(text: str, rows: Rows) -> None:
    found = rows.found[text]
    if not isinstance(found, Labels | pd.Categorical):
        return
    labels = as_labels(found)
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
