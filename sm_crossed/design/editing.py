"""The source of one model from another's: with some of its random effects, or with a changed formula or data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..formula import INTERCEPT, Formula, RandomTerm, Term, parse
from ..support.errors import CrossedError
from ..support.record import record
from .build import Design
from .recipe import RandomPart, Recipe
from .source import Source


@record
class Piece:
    """Some `columns` of a random term, in their order, as a term with a `structure` of its own."""

    part: RandomPart
    columns: tuple[int, ...]
    structure: str

    def order(self, column: int) -> int:
        """0 for an intercept, 1 for a main effect, 2 for a two-way interaction, and so on."""
        return len(self.part.owners[column]) if self.part.coding else 1

    def term(self, recipe: Recipe) -> RandomTerm | None:
        part = self.part
        if part.term is None or part.coding is None:
            return None
        terms, owners = part.term.terms, part.coding.term_of_column
        if len(self.columns) < len(part.coding.names):
            chosen = part.kept[list(self.columns)].tolist()
            terms = tuple(dict.fromkeys(owners[column] for column in chosen))
            whole = [column for column, owner in enumerate(owners) if owner in terms] == chosen
            # Leaving out a term that a factor's term builds on would change that factor's coding.
            recoded = any(
                set(gone) < set(term) and set(term) & set(recipe.levels)
                for term in terms
                for gone in set(owners) - set(terms)
            )
            if recoded or not whole:
                spelled = _column_terms(part, recipe)
                terms = tuple(spelled[column] for column in chosen)
        single = len(self.columns) == 1
        return RandomTerm(terms, part.term.group, "us" if single else self.structure, part.homogeneous and not single)


def _column_terms(part: RandomPart, recipe: Recipe) -> list[Term]:
    """Each of a term's columns as a product of numeric variables."""
    assert part.coding is not None
    terms = []
    for block in part.coding.blocks:
        for columns in block.combinations():
            term = []
            for name, contrast, width, column in zip(
                block.variables, block.contrasts, block.widths, columns, strict=True
            ):
                if contrast is None:
                    term.append(name if width == 1 else f"column({name}, {column})")
                    continue
                codes = {
                    str(recipe.levels[name][row]): float(contrast[row, column])
                    for row in np.flatnonzero(contrast[:, column])
                }
                term.append(
                    f"dummy({name}, {next(iter(codes))!r})"
                    if list(codes.values()) == [1]
                    else f"coded({name}, {codes})"
                )
            terms.append(tuple(term) or INTERCEPT)
    return terms


def pieces_of(recipe: Recipe) -> list[Piece]:
    return [Piece(part, tuple(range(len(part.names))), part.structure) for part in recipe.parts]


def formula_with(recipe: Recipe, pieces: Sequence[Piece]) -> Formula:
    terms = {term.identity: term for piece in pieces if (term := piece.term(recipe))}
    return replace(recipe.formula, random=tuple(terms.values()))


def in_built_order(recipe: Recipe, pieces: Sequence[Piece]) -> list[Piece]:
    """The pieces as `source_with` will give them: each distinct bar term, then the other components."""
    bars = {term.identity: piece for piece in pieces if (term := piece.term(recipe))}
    return [*bars.values(), *(piece for piece in pieces if piece.part.term is None)]


def source_with(design: Design, pieces: Sequence[Piece]) -> Source:
    """The model with these random effects, on the same rows. statsmodels' arguments become bar terms where they can."""
    source, kept = design.source, {piece.part.component for piece in pieces if piece.part.term is None}
    return replace(
        source,
        formula=str(formula_with(design.recipe, pieces)),
        groups=source.groups if kept else None,
        re_formula=None,
        re_names=None,
        vc_formula={name: text for name, text in source.vc_formula.items() if name in kept},
        components={name: component for name, component in source.components.items() if name in kept},
        only=design.rows.fitted,
    )


def updated_source(design: Design, formula: str | None, data: object, outside: Mapping[str, Any]) -> Source:
    old = design.recipe.formula
    new = old if formula is None else parse(formula, previous=old)
    if design.source.simulated is not None and (data is not None or new.response != old.response):
        raise CrossedError(
            "A bootstrap replicate has a simulated response, so its data and response cannot be changed."
        )
    source = design.source if data is None else design.source.with_data(data)
    if formula is None:
        return source
    return replace(source, formula=str(new), outside={**outside, **source.outside})
