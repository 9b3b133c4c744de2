"""Which of a random term's columns have one variance, and how a formula names those columns alone."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..formula import Term, variable_name
from ..support.types import Floats
from .coding import Block, Coding
from .tables.labels import level_text


class Effect(NamedTuple):
    """The `columns` of a coding that have one variance. They are part or all of the formula's term `owner`."""

    name: str
    owner: Term
    columns: tuple[int, ...]


def effects_of(coding: Coding) -> list[Effect]:
    """A term's columns share a variance if they differ only in its exchangeable factors."""
    shared: dict[tuple[object, ...], list[int]] = {}
    names = {}
    column = 0
    for block in coding.blocks:
        for parts in block.combinations():
            own = dict(zip(block.variables, parts, strict=True))
            distinct = [(name, part) for name, part in own.items() if name not in block.exchangeable]
            key: tuple[object, ...] = (block.term, *distinct) if block.exchangeable else (block.term, column)
            shared.setdefault(key, []).append(column)
            names[key] = _shared_name(block, own)
            column += 1
    effects = []
    for key, columns in shared.items():
        name = names[key] if len(columns) > 1 else coding.names[columns[0]]
        effects.append(Effect(name, coding.term_of_column[columns[0]], tuple(columns)))
    return effects


def _shared_name(block: Block, parts: Mapping[str, int]) -> str:
    """The term's own name, with the number of the column of any variable whose columns have separate variances."""
    labels = []
    for name, width in zip(block.variables, block.widths, strict=True):
        is_split = width > 1 and name not in block.exchangeable
        labels.append(variable_name(name) + (f"[{parts[name]}]" if is_split else ""))
    return ":".join(labels)


def spelled_out(coding: Coding, columns: Sequence[int], levels: Mapping[str, pd.Index]) -> list[Term]:
    """Terms for one effect's columns that mean the same whichever other terms stand beside them.

    The exception is an exchangeable factor that is coded in full, which keeps its bare name.
    """
    terms = []
    cells = [(block, parts) for block in coding.blocks for parts in block.combinations()]
    for block, parts in (cells[column] for column in columns):
        term = []
        for name, contrast, width, part in zip(block.variables, block.contrasts, block.widths, parts, strict=True):
            if contrast is None:
                term.append(name if width == 1 else f"column({name}, {part})")
            else:
                term.append(_factor_spelling(block, name, contrast, part, levels[name]))
        terms.append(tuple(term))
    return list(dict.fromkeys(terms))


def _factor_spelling(block: Block, name: str, contrast: Floats, part: int, levels: pd.Index) -> str:
    for text in block.term:
        if text.startswith(f"contrasts({name}, "):
            return text
    in_full = contrast.shape[1] >= len(levels)
    if name in block.exchangeable:
        return name if in_full else f"contrasts({name})"
    codes = {level_text(levels[row]): float(contrast[row, part]) for row in np.flatnonzero(contrast[:, part])}
    if list(codes.values()) == [1]:
        return f"dummy({name}, {next(iter(codes))!r})"
    if in_full:
        return f"coded({name}, {codes})"
    return f"contrasts({name})" if contrast.shape[1] == 1 else f"contrasts({name}, {part + 1})"
