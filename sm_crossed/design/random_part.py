"""A random term as a recipe holds it: its grouping factor, its columns and their covariance structure."""

from dataclasses import field
from functools import cached_property, reduce

import numpy as np
import pandas as pd

from ..covariance import Structure, structure_named
from ..formula import Membership, RandomTerm, Term, variables_of
from ..support.types import Indices, record
from .coding import Coding
from .relatedness import Relatedness
from .variances import Effect, effects_of


@record
class Grouping:
    """A grouping factor. Each row of `cells` is a level: its place in the `levels` of each of the `variables`.

    With multiple `membership`, all the variables have one set of levels. With `relatedness`, the levels are its own,
    and some may have no rows.
    """

    name: str
    variables: Term
    levels: tuple[pd.Index, ...]
    cells: Indices
    membership: Membership | None = None
    relatedness: Relatedness | None = None

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def labels(self) -> pd.Index:
        """Parts are joined by colons, and quoted if two levels would otherwise read the same."""
        if len(self.levels) == 1:
            return self.levels[0][self.cells[:, 0]]
        for spelling in (str, repr):
            texts = (np.array([*map(spelling, part.tolist())], dtype=object) for part in self.levels)
            parts = (text[codes] for text, codes in zip(texts, self.cells.T, strict=True))
            labels = pd.Index(reduce(lambda left, right: left + ":" + right, parts))
            if labels.is_unique:
                break
        return labels


@record
class RandomPart:
    """One random term. `origin` is "bar", "re" (for `re_formula`) or "vc" (for the variance `component`).

    A component with arbitrary columns has no `term` or `coding`: each of its columns is a level of its `grouping`.
    `names` are those of the `kept` columns of `coding`. `centred` says how to write its covariates about their
    centres, should its correlations be dropped.
    """

    grouping: Grouping
    names: tuple[str, ...]
    structure: str
    homogeneous: bool
    term: RandomTerm | None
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
