"""The source of one model from another's: with other random terms, or with a changed formula or data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..covariance import STRUCTURES, Diagonal
from ..formula import INTERCEPT, BarTerm, Term, parse, variables_of
from ..formula.parser import parse_submodel
from ..support import CrossedError, Floats
from .assembly import Design
from .coding.columns import Coding, Effect, Subterm, SubtermPlan, has_free_origin, lay_out
from .recipe import Recipe
from .source import Source
from .tables.values import level_text
from .terms.predictors import MEAN, GroupedTerm

# A random term as it is written, or the name of a variance component that no bar term equals.
Written = BarTerm | str
# With the name of its predictor.
Placed = tuple[Written, str]


def as_written(part: GroupedTerm, recipe: Recipe) -> Written:
    """The term as it was fitted, without any effect whose columns the data left out."""
    if part.term is None:
        return part.component
    if part.grouping.series:
        return part.term
    term = replace(part.term, terms=_terms_with_columns(part, recipe))
    # `free` may have removed correlations that were written.
    return term if STRUCTURES[part.structure].is_correlated else replace(term, structure=part.structure)


def _terms_with_columns(part: GroupedTerm, recipe: Recipe) -> tuple[Term, ...]:
    assert part.term is not None
    # Without one of its terms, the factors in the others could be coded otherwise.
    has_factors = any(name in recipe.levels for name in variables_of(part.term.terms))
    return tuple(term for term in part.term.terms if has_factors or term in part.owners)


def without_correlations(part: GroupedTerm, recipe: Recipe) -> BarTerm:
    """A freely correlated term becomes one that does not depend on reference levels or origins."""
    assert part.term is not None
    if not part.covariance_structure.is_free:
        return replace(part.term, structure=Diagonal.name, rank=0)
    terms = _terms_with_columns(part, recipe)
    if INTERCEPT not in terms:
        # Only beside an intercept does || centre a factor by itself.
        terms = tuple(_with_named_contrasts(layout, recipe) for layout in lay_out(terms, recipe.levels))
    return BarTerm(_renamed(terms, part.centred), part.term.group, Diagonal.name, double_bar=True)


def _with_named_contrasts(layout: SubtermPlan, recipe: Recipe) -> Term:
    by_contrasts = {name for name in layout.variables if name in recipe.levels} - layout.in_full
    return tuple(f"contrasts({name})" if name in by_contrasts else name for name in layout.variables)


def _renamed(terms: Sequence[Term], spellings: Mapping[str, str]) -> tuple[Term, ...]:
    return tuple(tuple(spellings.get(name, name) for name in term) for term in terms)


def with_effects(part: GroupedTerm, recipe: Recipe, effects: Sequence[Effect]) -> list[Written]:
    """Some of an uncorrelated term's effects, with the same columns and variances, in as few terms as can be."""
    if part.term is None or not effects:
        return [part.component] if effects else []
    assert part.coding is not None
    plain = _plain_terms(part, recipe, effects, is_correlated=False)
    together: list[Term] = []
    apart: list[Written] = []
    for effect in effects:
        spelled = [effect.owner] if effect.owner in plain else spelled_out(part.coding, effect.columns, recipe.levels)
        has_bare_factor = any(name in recipe.levels for name in variables_of(spelled))
        if effect.owner not in plain and (has_bare_factor or len(spelled) > 1):
            apart.append(BarTerm(tuple(spelled), part.term.group, Diagonal.name, homogeneous=True))
        else:
            together += spelled
    if not together:
        return apart
    term = replace(part.term, terms=tuple(dict.fromkeys(together)), structure=Diagonal.name)
    if len(effects) == 1 and len(effects[0].columns) == 1:
        term = BarTerm(term.terms, term.group)
    return [term, *apart]


def correlated(part: GroupedTerm, recipe: Recipe, effects: Sequence[Effect], origin: GroupedTerm) -> BarTerm:
    """Some of an uncorrelated term's effects, correlated as they were in the `origin` that the term came from."""
    assert part.term is not None and part.coding is not None
    plain = _plain_terms(part, recipe, effects, is_correlated=True)
    listed: list[Term] = []
    for effect in effects:
        listed += [effect.owner] if effect.owner in plain else spelled_out(part.coding, effect.columns, recipe.levels)
    terms = tuple(dict.fromkeys(listed))
    # Where centring no longer changes the model, the covariate gets its own name back.
    names = {new: old for old, new in origin.centred.items() if has_free_origin(new, terms, recipe.levels)}
    rank = min(origin.term.rank if origin.term else 0, sum(len(effect.columns) for effect in effects))
    return BarTerm(_renamed(terms, names), part.term.group, origin.structure, origin.homogeneous, rank=rank)


def _plain_terms(part: GroupedTerm, recipe: Recipe, effects: Sequence[Effect], is_correlated: bool) -> list[Term]:
    """The terms that can stay as they are written: all their columns are wanted, and would be coded as before."""
    assert part.term is not None and part.coding is not None
    wanted = {column for effect in effects for column in effect.columns}
    partial = {owner for column, owner in enumerate(part.coding.term_of_column) if column not in wanted}
    plain = [term for term in part.term.terms if term not in partial]
    if INTERCEPT in partial and not is_correlated:
        # Without the intercept, || would not share a factor's variances.
        sharing = {block.term for block in part.coding.blocks if block.exchangeable & set(block.term)}
        plain = [term for term in plain if term not in sharing]
    before = set(lay_out(part.term.terms, recipe.levels))
    while recoded := {layout.term for layout in lay_out(plain, recipe.levels) if layout not in before}:
        plain = [term for term in plain if term not in recoded]
    return plain


def _bars_in(predictor: str, terms: Sequence[Placed]) -> tuple[BarTerm, ...]:
    distinct = {term.identity: term for term, name in terms if name == predictor and isinstance(term, BarTerm)}
    return tuple(distinct.values())


def text_with(recipe: Recipe, terms: Sequence[Placed]) -> str:
    """The formula with these random terms, and then those of any other predictor that has had some."""
    others = {name: " + ".join(map(str, _bars_in(name, terms))) for name in recipe.submodels if recipe.noise_in(name)}
    formula = replace(recipe.formula, random=_bars_in(MEAN, terms))
    return str(formula) + "".join(f", with {text or 'no random term'} in {name}" for name, text in others.items())


def source_with(design: Design, terms: Sequence[Placed]) -> Source:
    """The model with these random terms, on the same rows. statsmodels' arguments become bar terms where they can."""
    source = design.source
    kept = {term for term, _ in terms if isinstance(term, str)}
    submodels = dict(source.submodels)
    for name in design.recipe.random_predictors:
        submodels[name] = str(replace(parse_submodel(name, submodels[name]), random=_bars_in(name, terms))).strip()
    return replace(
        source,
        formula=str(replace(design.recipe.formula, random=_bars_in(MEAN, terms))),
        submodels=submodels,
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


def spelled_out(coding: Coding, columns: Sequence[int], levels: Mapping[str, pd.Index]) -> list[Term]:
    """Terms for one effect's columns that mean the same whichever other terms stand beside them.

    The exception is an exchangeable factor that is coded in full, which keeps its bare name.
    """
    terms = []
    cells = coding.cells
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
