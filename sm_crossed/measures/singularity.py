"""Which random terms are degenerate, why, and the next simpler model."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from ..design.editing import Piece, formula_with, pieces_of
from ..design.recipe import RandomPart
from ..design.tables.labels import examples
from ..fit.fitted import SINGULAR_TOLERANCE, Fit
from ..support.arrays import Floats
from ..support.display import Displayed
from ..support.record import record
from .effects import correlations, parts_of


@record
class Singularity(Displayed):
    """`terms` has a row for each degenerate term. `components` are each factor's principal components, as in lme4's
    `rePCA`: their `sd` is relative to the residual's. `suggestion` is the next simpler formula, if one is needed."""

    terms: pd.DataFrame
    components: pd.DataFrame
    suggestion: str | None

    def __bool__(self) -> bool:
        return len(self.terms) > 0

    def sections(self) -> list[str | pd.DataFrame]:
        components: list[str | pd.DataFrame] = ["Principal components of the random effects:", self.components]
        if not self:
            return ["The fit is not singular.", *components]
        return ["The fit is singular.", self.terms, *components, f"Next simpler model: {self.suggestion}"]


def degenerate_terms(fit: Fit, tolerance: float = SINGULAR_TOLERANCE) -> list[tuple[str, str, int, int, str]]:
    """The term, its factor, its size, its rank and the cause."""
    return [
        (
            part.component or str(part),
            part.grouping.name,
            len(eigenvalues),
            rank,
            _cause(part, covariance, eigenvalues, tolerance),
        )
        for part, covariance, eigenvalues in zip(
            fit.recipe.parts, fit.covariances, fit.estimates.eigenvalues, strict=True
        )
        if (rank := int((eigenvalues >= tolerance**2).sum())) < len(eigenvalues)
    ]


def _cause(part: RandomPart, covariance: Floats, eigenvalues: Floats, tolerance: float) -> str:
    names, variances = np.array(part.names, dtype=object), covariance.diagonal()
    zero = eigenvalues < tolerance**2
    if part.structure != "diag" and not zero.all():
        zero = variances == 0
    if zero.any():
        return f"a zero variance for {examples(names[zero].tolist())}"
    matrix = correlations(covariance)
    row, column = max(combinations(range(len(names)), 2), key=lambda pair: abs(matrix[pair]))
    if abs(matrix[row, column]) > 0.9999 or len(names) == 2:
        return f"a correlation of {np.sign(matrix[row, column]):+.0f} between {names[row]!r} and {names[column]!r}"
    return "a combination of the effects has zero variance"


def singular_note(fit: Fit) -> str:
    causes = "; ".join(f"in {term}, {cause}" for term, *_, cause in degenerate_terms(fit))
    return f"The fit is singular: {causes}. See singularity() and simplify()."


def principal_components(fit: Fit) -> pd.DataFrame:
    tables = {}
    for name, grouping in fit.recipe.groupings.items():
        root = block_diag(*(fit.estimates.roots[position] for position, _ in parts_of(fit, grouping)))
        sds = np.linalg.svd(root, compute_uv=False) / fit.estimates.scale**0.5
        shares = sds**2 / (sds @ sds or np.nan)
        columns = {"sd": sds, "proportion": shares, "cumulative": shares.cumsum()}
        tables[name] = pd.DataFrame(columns, range(1, len(sds) + 1))
    return pd.concat(tables, names=["group", "component"])


def next_simpler(fit: Fit, pieces: Sequence[Piece], tolerance: float) -> tuple[list[Piece], str]:
    """From the `pieces` that a singular fit's terms stand for, those of the next model, and what changed."""
    zero = [eigenvalues < tolerance**2 for eigenvalues in fit.estimates.eigenvalues]
    correlated = [len(z) > 1 and z.any() and p.structure != "diag" for p, z in zip(pieces, zero, strict=True)]
    if any(correlated):
        simpler = [replace(p, structure="diag") if change else p for p, change in zip(pieces, correlated, strict=True)]
        groups = dict.fromkeys(p.part.grouping.name for p, change in zip(pieces, correlated, strict=True) if change)
        return simpler, f"drop the correlations by {' and '.join(groups)}"
    gone = [np.array(piece.columns)[is_zero] for piece, is_zero in zip(pieces, zero, strict=True)]
    highest = max(piece.order(column) for piece, columns in zip(pieces, gone, strict=True) for column in columns)
    simpler, names = [], []
    for piece, columns in zip(pieces, gone, strict=True):
        dropped = [c for c in piece.columns if c in columns and piece.order(c) == highest]
        names += [f"{piece.part.names[column]} by {piece.part.grouping.name}" for column in dropped]
        if kept := tuple(column for column in piece.columns if column not in dropped):
            simpler.append(replace(piece, columns=kept))
    return simpler, f"drop {', '.join(names)}"


def singularity(fit: Fit, tolerance: float) -> Singularity:
    terms = pd.DataFrame(
        degenerate_terms(fit, tolerance), columns=["term", "group", "size", "rank", "cause"]
    ).set_index("term")
    suggestion = None
    if len(terms):
        suggestion = str(formula_with(fit.recipe, next_simpler(fit, pieces_of(fit.recipe), tolerance)[0]))
    return Singularity(terms, principal_components(fit), suggestion)
