"""Which of a random term's columns have one variance, and how a formula names those columns alone."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...covariance import Structure, structure_named
from ...formula import BarTerm, Term, variable_name, variables_of
from ...support.types import Floats, Indices, record
from ..coding.columns import Coding, Subterm
from ..tables.values import level_text
from .groupings import Grouping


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


def _shared_name(block: Subterm, parts: Mapping[str, int]) -> str:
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


def _factor_spelling(block: Subterm, name: str, contrast: Floats, part: int, levels: pd.Index) -> str:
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


@record
class GroupedTerm:
    """One random term. `origin` is "bar", "re" (for `re_formula`) or "vc" (for the variance `component`).

    A component with arbitrary columns has no `term` or `coding`: each of its columns is a level of its `grouping`.
    `names` are those of the `kept` columns of `coding`. `centred` says how to write its covariates about their
    centres, should its correlations be dropped.
    """

    grouping: Grouping
    names: tuple[str, ...]
    structure: str
    homogeneous: bool
    term: BarTerm | None
    coding: Coding | None
    kept: Indices
    origin: str = "bar"
    component: str = ""
    centred: dict[str, str] = field(default_factory=dict)

    @property
    def owners(self) -> list[Term]:
        """The term that each kept column belongs to."""
        return self.coding.owners(self.kept) if self.coding else []

    @property
    def is_recoded(self) -> bool:
        """Whether `||` or `simplify()` may have centred its columns, so that names do not match the fixed effects'."""
        if self.term is None:
            return False
        names = variables_of(self.term.terms)
        if any(name.startswith(("center(", "contrasts(")) for name in names):
            return True
        has_centred_factor = self.coding is not None and any(block.exchangeable for block in self.coding.blocks)
        return has_centred_factor or (self.term.double_bar and any(name.startswith("I(") for name in names))

    @cached_property
    def effects(self) -> list[Effect]:
        """The sets of kept columns that have one variance, unless the term is `homogeneous`."""
        if self.coding is None:
            return [Effect(self.names[0], (self.component,), (0,))]
        names = dict(zip(self.kept.tolist(), self.names, strict=True))
        effects = []
        for effect in effects_of(self.coding):
            present = [column for column in effect.columns if column in names]
            if present:
                effects.append(effect if len(effect.columns) > 1 else effect._replace(name=names[present[0]]))
        return effects

    @cached_property
    def variance_names(self) -> tuple[str, ...]:
        """For each kept column, the name of its variance: its own name, unless it shares one."""
        if self.coding is None or not any(block.exchangeable for block in self.coding.blocks):
            return self.names
        names = {column: effect.name for effect in self.effects for column in effect.columns}
        return tuple(names[column] for column in self.kept.tolist())

    @cached_property
    def covariance_structure(self) -> Structure:
        shared = None if self.variance_names == self.names else self.variance_names
        return structure_named(self.structure, len(self.names), self.homogeneous, shared)

    def __str__(self) -> str:
        return f"the variance component {self.component!r}" if self.component else str(self.term)
