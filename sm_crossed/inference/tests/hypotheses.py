"""The hypothesis Lβ = 0 of each fixed term: types 1, 2 and 3, with SAS's definitions.

Satterthwaite's df for several rows depend a little on their basis, so each L is in the basis that lmerTest uses.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np
from scipy.linalg import solve_triangular

from ...design import MEAN, Design, Labels, Recipe
from ...design.coding.columns import Coding, Subterm
from ...fit.fitted import Fitted
from ...formula import Term, term_name
from ...support import Floats, Indices, LimitError, Mask, limited_threads, record, require_memory
from ...support.basis import orthonormalise

Hypotheses = dict[Term, Floats]


def term_hypotheses(design: Design, kind: int) -> Hypotheses:
    """L (df × p) for each term but the intercept, on the data's kept columns, in R's order of terms."""
    terms = [term for term in term_columns(design.recipe) if term]
    if not terms:
        return {}
    # The three types agree on a lone term.
    rows_of = _type_one if len(terms) == 1 else {1: _type_one, 2: _type_two, 3: _type_three}[kind]
    width = design.fixed.shape[1]
    if design.recipe.has_thresholds:  # They hold the intercept, for which every hypothesis is adjusted.
        design = design.with_fixed_term(design.recipe.fixed_term.with_intercept())
    with limited_threads():
        rows = dict(rows_of(design))
    return {term: rows[term][:, -width:] for term in terms}


def type_three_of(fit: Fitted) -> Sequence[Floats]:
    """The rows of each term's type 3 hypothesis, or none if there is not the memory for that table."""
    if not fit.has_rows:
        return fit.type_three
    try:
        return list(term_hypotheses(fit.design, 3).values())
    except LimitError:
        return []


def as_mean(design: Design, part: str) -> Design:
    """With another predictor in the mean's place, for the hypotheses of its terms."""
    recipe = design.recipe
    predictor = recipe.predictors[part]
    coding = predictor.fixed.coding
    terms = [term for term in dict.fromkeys(coding.term_of_column) if term not in coding.smooth_part.term_of_column]
    formula = replace(recipe.formula, fixed=tuple(terms))
    recipe = replace(recipe, formula=formula, predictors={MEAN: predictor})
    return replace(design, recipe=recipe, predictors={MEAN: design.predictors[part]})


def term_columns(recipe: Recipe) -> dict[Term, Indices]:
    """The kept columns of each fixed term, in R's order: by degree, then as written."""
    columns: dict[Term, list[int]] = {term: [] for term in sorted(recipe.formula.fixed, key=len)}
    for column, term in enumerate(recipe.owners):
        columns.get(term, []).append(column)  # A smooth's trend is tested with the rest of it.
    return {term: np.array(found) for term, found in columns.items() if found}


def left_null_space(matrix: Floats) -> Floats:
    """Orthonormal rows N with N @ `matrix` = 0, for a matrix whose entries are of the order of 1."""
    left, singular_values, _ = np.linalg.svd(matrix)
    return left[:, (singular_values > 1e-7).sum() :].T


@record
class TermSet:
    """Terms with the same numeric variables, written with a dummy for every cell. No other term contains them.

    `functions` (columns × cells) has each dummy as a combination of the family's `columns` of X. For each cell,
    `owners` is its term's place in `terms`, and `has_first_level` says whether any factor is at its first level.
    """

    terms: list[Term]
    columns: Indices
    functions: Floats
    owners: Indices
    has_first_level: Mask

    def cells_of(self, term: Term) -> Mask:
        return self.owners == self.terms.index(term)

    def unrelated_to(self, term: Term) -> Mask:
        """The cells of the terms that neither are `term` nor contain it."""
        return np.array([not set(other) >= set(term) for other in self.terms])[self.owners]


def _families(design: Design) -> Iterator[TermSet]:
    columns = term_columns(design.recipe)
    by_covariates: dict[frozenset[str], list[Term]] = {}
    for term in columns:
        by_covariates.setdefault(frozenset(term).difference(design.recipe.levels), []).append(term)
    for terms in by_covariates.values():
        yield _family(design, terms, np.concatenate([columns[term] for term in terms]))


def _family(design: Design, terms: list[Term], columns: Indices) -> TermSet:
    blocks = tuple(_dummies(design, term) for term in terms)
    has_first_level = [
        any(level == 0 and dummies is not None for level, dummies in zip(cell, block.contrasts, strict=True))
        for block in blocks
        for cell in block.combinations()
    ]
    cells = Coding(blocks, ("",) * len(has_first_level)).matrix(design.values, len(design))  # rows × cells
    basis = orthonormalise(design.fixed[:, columns])
    functions = np.zeros((len(columns), cells.shape[1]))
    functions[basis.kept] = basis.transform @ (basis.columns.T @ cells)
    owners = np.repeat(np.arange(len(terms)), [block.width for block in blocks])
    return TermSet(terms, columns, functions, owners, np.array(has_first_level))


def _dummies(design: Design, term: Term) -> Subterm:
    values = [design.values[name] for name in term]
    widths = tuple(len(v.levels) if isinstance(v, Labels) else v.shape[1] for v in values)
    require_memory(2.0 * len(design) * prod(widths), f"The test of {term_name(term)} needs a column for each cell.")
    dummies = tuple(np.eye(len(v.levels)) if isinstance(v, Labels) else None for v in values)
    return Subterm(term, term, dummies, widths)


def pivot_columns(matrix: Floats) -> Indices:
    """From left to right. The row of zeros keeps a constant first column from being taken for an intercept."""
    return orthonormalise(np.vstack([np.zeros(matrix.shape[1]), matrix.round(9)])).kept


def _triangle(design: Design) -> Floats:
    """R (p × p) in X = QR, with no weights but those that count rows. Its columns stand in for X's."""
    roots = None if design.counts is None else np.sqrt(design.counts)
    transform = design.basis.transform if design.weights is None else orthonormalise(design.fixed, roots).transform
    return solve_triangular(transform, np.eye(len(transform)))


def _adjusted_for(triangle: Floats, earlier: Floats, own: Floats) -> Floats:
    """What least squares estimates for the `own` columns, once the `earlier` ones are fitted."""
    rotation, reduced = np.linalg.qr(np.hstack([earlier, own]))
    return (rotation.T @ triangle / reduced.diagonal()[:, None])[earlier.shape[1] :]


def _type_one(design: Design) -> Iterator[tuple[Term, Floats]]:
    """Each term after those before it."""
    triangle = _triangle(design)
    columns = term_columns(design.recipe)
    in_order = triangle[:, np.concatenate(list(columns.values()))]
    trends = np.delete(triangle, np.concatenate(list(columns.values())), axis=1)  # Those of any smooths.
    rows = _adjusted_for(triangle, trends, in_order)
    ends = np.cumsum([len(own) for own in columns.values()])
    yield from zip(columns, np.split(rows, ends[:-1]), strict=True)


def _type_two(design: Design) -> Iterator[tuple[Term, Floats]]:
    """Each term after all the cells of those that do not contain it.

    Their coded columns would not do: in `0 + f + h`, those of f hold the mean, which h would hold without them.
    """
    triangle = _triangle(design)
    columns = term_columns(design.recipe)
    for family in _families(design):
        outside = np.delete(triangle, family.columns, axis=1)
        inside = triangle[:, family.columns]
        for term in family.terms:
            others = family.functions[:, family.unrelated_to(term)]
            candidates = np.hstack([others, family.columns[:, None] == columns[term]])
            kept = pivot_columns(candidates)
            earlier = inside @ candidates[:, kept[kept < others.shape[1]]]
            own = inside @ candidates[:, kept[kept >= others.shape[1]]]
            yield term, _adjusted_for(triangle, np.hstack([outside, earlier]), own)


def _type_three(design: Design) -> Iterator[tuple[Term, Floats]]:
    """The estimable functions of a term and those that contain it, orthogonal to those of the latter alone."""
    for family in _families(design):
        functions = family.functions
        for term in family.terms:
            unrelated = family.unrelated_to(term)
            allowed = left_null_space(functions[:, unrelated])
            theirs = left_null_space(functions[:, unrelated | family.cells_of(term)])
            rows = left_null_space(allowed @ functions @ (theirs @ functions).T) @ allowed
            hypothesis = np.zeros((len(rows), design.fixed.shape[1]))
            if len(rows):
                hypothesis[:, family.columns] = _against_first_levels(rows, family, term)
            yield term, hypothesis


def _against_first_levels(rows: Floats, family: TermSet, term: Term) -> Floats:
    """The same hypothesis, in the basis that compares each level with the first."""
    cells = np.flatnonzero(family.cells_of(term))
    first_levels_last = cells[np.argsort(family.has_first_level[cells], kind="stable")]
    on_cells = rows @ family.functions[:, first_levels_last]
    pivots = pivot_columns(on_cells)[: len(rows)]
    return np.linalg.solve(on_cells[:, pivots], rows)
