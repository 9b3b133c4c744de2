"""What the names in a formula stand for: columns, the caller's own objects, or our functions."""

import builtins
import copy
import difflib
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from ...formula import quote
from ...support.errors import FormulaError
from ...support.types import record
from ..tables.columns import is_vector
from ..tables.labels import examples
from ..tables.table import Table
from .functions import FUNCTIONS, SUBSTITUTES, WITH_PATSY_MEANINGS
from .reading import Expression, read_expression

# Counts the sets of meanings that formulas have had. Those of 0.1.0 are 1, and those of saved format 2 are 2.
MEANINGS = 3


@record
class Scope:
    """The caller's `names` that a model uses. With `patsy_meanings`, names mean what they do in statsmodels.

    A saved model whose formula would now give other columns has earlier `meanings`.
    """

    names: dict[str, Any]
    patsy_meanings: bool
    meanings: int = MEANINGS

    @property
    def has_earlier_meanings(self) -> bool:
        return self.meanings < MEANINGS

    def read(self, text: str, table: Table, outside: Mapping[str, Any]) -> Expression:
        """Bind a variable's names. What the caller has for each row becomes a column, and constants are copied."""
        expression = read_expression(text, table, outside)
        for name in expression.callers_names:
            value = outside[name]
            if isinstance(value, pd.DataFrame) and not _is_contrast(name, text):
                raise FormulaError(
                    f"{text} reads from the data frame {name!r}. Pass that as data, and name its columns alone."
                )
            if _has_rows(value, table) and not _is_looked_up(name, text, value, table):
                if isinstance(value, np.ndarray) and value.ndim == 2:
                    table.columns[name] = value.astype(float)
                else:
                    table.add(name, value, name)
                return self.read(text, table, outside)
            if name not in self.names:
                self.names[name] = _private_copy(value)
        for column in expression.columns:
            if column not in table:
                raise unknown_name(column, table)
        return expression

    def is_callers(self, name: str, called: bool) -> bool:
        return name in self.names and (callable(self.names[name]) or not called)

    def lookup(self, name: str, called: bool) -> Any:
        """A KeyError if nothing has this name."""
        if self.is_callers(name, called):
            return self.names[name]
        if self.patsy_meanings and name in WITH_PATSY_MEANINGS:
            return WITH_PATSY_MEANINGS[name]
        return FUNCTIONS[name] if name in FUNCTIONS else vars(builtins)[name]


def _is_contrast(name: str, text: str) -> bool:
    return bool(re.fullmatch(rf"C\(.+, *(contrast *= *)?{re.escape(name)}(, *levels.*)?\)", text))


def _has_rows(value: Any, table: Table) -> bool:
    """A Series with labels that no row has is a lookup table."""
    if isinstance(value, pd.Series):
        return value.index.dtype.kind != "O" or bool(table.index.isin(value.index).any())
    return is_vector(value) and len(value) == len(table)


def _is_looked_up(name: str, text: str, value: Any, table: Table) -> bool:
    """As in `dose.map(scores)`, or `scores[dose]` where the scores do not cover the rows."""
    name = re.escape(name)
    is_indexed = len(value) < len(table) and re.search(rf"\b{name}(\.loc)?\[", text)
    return bool(is_indexed or re.search(rf"\.map\({name}\)", text))


def _private_copy(value: Any) -> Any:
    """So that the caller's later changes do not reach the fit."""
    if callable(value) or isinstance(value, ModuleType):
        return value
    try:
        return copy.deepcopy(value)
    except Exception:  # It holds a file, a lock or the like.
        return value


def unknown_name(name: str, table: Table) -> FormulaError:
    names = {column.strip().casefold(): column for column in table.names}
    nearest = difflib.get_close_matches(name.casefold(), names, n=1)
    if name in table.index.names:
        advice = "It is a level of the index: pass data.reset_index()."
    elif name in table.names:
        advice = "One that prints so has a name that is not text: pass data.rename(columns=str)."
    elif len(names) == 1 and name in table.names[0] and re.search(r"[;,\t| ]", table.names[0].strip()):
        advice = f"Its only column is {table.names[0]!r}: give read_csv the file's sep=."
    elif nearest:
        advice = f"Did you mean {quote(names[nearest[0]])}?"
    elif "Unnamed: 1" in table.names:
        advice = "Some columns have no name: if the file starts with a title, give read_csv skiprows= or header=."
    else:
        advice = f"Its columns are {examples(table.names, 8)}."
    return FormulaError(f"The data has no column {name!r}. {advice}")


def unknown_function(name: str) -> FormulaError:
    advice = (
        f"Use {SUBSTITUTES[name]}." if name in SUBSTITUTES else "Import or define it, or store the term as a column."
    )
    return FormulaError(f"The formula calls {name}(), which is not defined. {advice}")
