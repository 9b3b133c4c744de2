"""F tests of the fixed terms: types 1, 2 and 3, with SAS's definitions, which lmerTest follows."""

from collections.abc import Iterator
from math import prod

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular

from ..design.coding import Block, Coding
from ..design.tables.labels import Labels
from ..fit.fitted import Fit
from ..formula import Term, term_name
from ..support.arrays import Floats, Indices
from ..support.basis import orthonormalise
from ..support.errors import CrossedError
from ..support.limits import require_memory
from ..support.threads import limited_threads
from .contrasts import FTest, contrasts_of

_TYPES = {"1": 1, "2": 2, "3": 3, "I": 1, "II": 2, "III": 3}


def columns_by_term(fit: Fit) -> dict[Term, Indices]:
    """The kept columns of each fixed term, in R's order: by degree, then as written."""
    recipe, owners = fit.recipe, fit.recipe.owners
    found = {
        term: np.flatnonzero([owner == term for owner in owners]) for term in sorted(recipe.formula.fixed, key=len)
    }
    return {term: columns for term, columns in found.items() if len(columns)}


def term_table(fit: Fit, kind: int | str, ddf: str) -> pd.DataFrame:
    if str(kind).upper() not in _TYPES:
        raise CrossedError(f"type must be 1, 2 or 3, not {kind!r}. To compare fits, use smc.anova(fit0, fit1).")
    contrasts, columns = contrasts_of(fit, ddf), columns_by_term(fit)
    with limited_threads():
        rows = dict((_sequential, _marginal, _type_three)[_TYPES[str(kind).upper()] - 1](fit, columns))
        tests = {term_name(term): contrasts.f_test(rows[term]) for term in columns if term}
    return pd.DataFrame(list(tests.values()), pd.Index(list(tests), name="term"), FTest._fields)


def _contains(fit: Fit, outer: Term, inner: Term) -> bool:
    """Whether `outer` is `inner` times one or more factors."""
    return set(outer) > set(inner) and all(name in fit.recipe.levels for name in set(outer) - set(inner))


def _triangle(fit: Fit) -> Floats:
    """R in X = QR, without weights."""
    design = fit.design
    transform = design.basis.transform if design.weights is None else orthonormalise(design.fixed).transform
    return solve_triangular(transform, np.eye(len(transform)))


def _adjusted_for(triangle: Floats, earlier: list[Indices], own: Indices) -> Floats:
    """What least squares estimates for the `own` columns, once the `earlier` ones are fitted."""
    rotation, reduced = np.linalg.qr(triangle[:, np.concatenate([*earlier, own])])
    return (rotation.T @ triangle / reduced.diagonal()[:, None])[-len(own) :]


def _sequential(fit: Fit, columns: dict[Term, Indices]) -> Iterator[tuple[Term, Floats]]:
    triangle, in_order = _triangle(fit), list(columns.values())
    for position, (term, own) in enumerate(columns.items()):
        yield term, _adjusted_for(triangle, in_order[:position], own)


def _marginal(fit: Fit, columns: dict[Term, Indices]) -> Iterator[tuple[Term, Floats]]:
    triangle = _triangle(fit)
    for term, own in columns.items():
        others = [found for other, found in columns.items() if other != term and not _contains(fit, other, term)]
        uncontained = len(others) == len(columns) - 1 and len(columns) > 1 + (() in columns)
        yield term, np.eye(len(triangle))[own] if uncontained else _adjusted_for(triangle, others, own)


def _type_three(fit: Fit, columns: dict[Term, Indices]) -> Iterator[tuple[Term, Floats]]:
    """With a dummy for every cell: the estimable functions of a term and those that contain it, less theirs alone."""
    for family in _families(fit, columns):
        places = np.concatenate([columns[term] for term in family])
        functions, owners, is_reference = _cell_functions(fit, family, places)
        for index, term in enumerate(family):
            unrelated = np.array([other != term and not _contains(fit, other, term) for other in family])[owners]
            allowed = _left_null_space(functions[:, unrelated])
            theirs = _left_null_space(functions[:, unrelated | (owners == index)])
            rows = _left_null_space(allowed @ functions @ (theirs @ functions).T) @ allowed
            # The pooled degrees of freedom depend on the basis. This one compares each level with the first.
            cells = np.flatnonzero(owners == index)
            on_cells = rows @ functions[:, cells[np.argsort(is_reference[cells], kind="stable")]]
            hypothesis = np.zeros((len(rows), len(fit.fixed_effects)))
            if len(rows):
                pivots = orthonormalise(np.vstack([np.zeros(len(cells)), on_cells.round(9)])).kept
                hypothesis[:, places] = np.linalg.solve(on_cells[:, pivots[: len(rows)]], rows)
            yield term, hypothesis


def _families(fit: Fit, columns: dict[Term, Indices]) -> list[list[Term]]:
    """Terms with the same numeric variables. No term contains one of another family."""
    families: dict[frozenset[str], list[Term]] = {}
    for term in columns:
        families.setdefault(frozenset(term).difference(fit.recipe.levels), []).append(term)
    return list(families.values())


def _cell_functions(fit: Fit, family: list[Term], places: Indices) -> tuple[Floats, Indices, Indices]:
    """Each cell's dummy as a combination of the fitted columns, its term, and whether it has a first level."""
    design, blocks, is_reference = fit.design, [], []
    for term in family:
        values = [design.values[name] for name in term]
        widths = tuple(len(v.levels) if isinstance(v, Labels) else v.shape[1] for v in values)
        require_memory(2.0 * len(design) * prod(widths), f"The type 3 test of {term_name(term)} has a column a cell.")
        dummies = tuple(np.eye(len(v.levels)) if isinstance(v, Labels) else None for v in values)
        blocks.append(Block(term, term, dummies, widths))
        is_reference += [
            any(c == 0 and d is not None for c, d in zip(cell, dummies, strict=True))
            for cell in blocks[-1].combinations()
        ]
    cells = Coding(tuple(blocks), ("",) * len(is_reference)).matrix(design.values, len(design))
    basis = orthonormalise(design.fixed[:, places])
    functions = np.zeros((len(places), cells.shape[1]))
    functions[basis.kept] = basis.transform @ (basis.columns.T @ cells)
    return functions, np.repeat(np.arange(len(family)), [block.width for block in blocks]), np.array(is_reference)


def _left_null_space(matrix: Floats) -> Floats:
    left, sizes, _ = np.linalg.svd(matrix)
    return left[:, (sizes > 1e-7).sum() :].T
