"""Which random terms are degenerate, why, and the next simpler model."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from ..design.editing import Written, as_written, formula_with, with_effects, without_correlations
from ..design.tables.values import examples
from ..design.terms.grouped import Effect, GroupedTerm
from ..fit.fitted import SINGULAR_TOLERANCE, Fitted
from ..support.display import Displayed
from ..support.types import Floats, Mask, record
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


class DegenerateTerm(NamedTuple):
    term: str
    group: str
    size: int
    rank: int
    cause: str


def degenerate_terms(fit: Fitted, tolerance: float = SINGULAR_TOLERANCE) -> list[DegenerateTerm]:
    found = []
    for part, covariance, eigenvalues in zip(fit.recipe.parts, fit.covariances, fit.estimates.eigenvalues, strict=True):
        is_zero = eigenvalues < tolerance**2
        if is_zero.any():
            cause = _cause(part, covariance, is_zero)
            rank = int((~is_zero).sum())
            found.append(DegenerateTerm(part.component or str(part), part.grouping.name, len(is_zero), rank, cause))
    return found


def _cause(part: GroupedTerm, covariance: Floats, is_zero: Mask) -> str:
    """`is_zero` marks the negligible eigenvalues, which for uncorrelated columns are in their order."""
    if part.covariance_structure.is_correlated and not is_zero.all():
        is_zero = covariance.diagonal() == 0
    if is_zero.any():
        without_variance = dict.fromkeys(part.variance_names[column] for column in np.flatnonzero(is_zero))
        return f"a zero variance for {examples(list(without_variance))}"
    names = part.names
    matrix = correlations(covariance)
    row, column = max(combinations(range(len(names)), 2), key=lambda pair: abs(matrix[pair]))
    if abs(matrix[row, column]) > 0.9999 or len(names) == 2:
        return f"a correlation of {np.sign(matrix[row, column]):+.0f} between {names[row]!r} and {names[column]!r}"
    return "a combination of the effects has zero variance"


def singular_note(fit: Fitted) -> str:
    causes = "; ".join(f"in {found.term}, {found.cause}" for found in degenerate_terms(fit))
    return f"The fit is singular: {causes}. See singularity() and simplify()."


def principal_components(fit: Fitted) -> pd.DataFrame:
    tables = {}
    for name, grouping in fit.recipe.groupings.items():
        root = block_diag(*(fit.estimates.roots[position] for position, _ in parts_of(fit, grouping)))
        sds = np.linalg.svd(root, compute_uv=False) / fit.estimates.scale**0.5
        shares = sds**2 / (sds @ sds or np.nan)
        columns = {"sd": sds, "proportion": shares, "cumulative": shares.cumsum()}
        tables[name] = pd.DataFrame(columns, range(1, len(sds) + 1))
    if not tables:
        return pd.DataFrame(columns=["sd", "proportion", "cumulative"], dtype=float)
    return pd.concat(tables, names=["group", "component"])


def next_simpler(fit: Fitted, tolerance: float) -> tuple[list[list[Written]], str]:
    """What takes the place of each of a singular fit's random terms in the next model, and what has changed."""
    recipe = fit.recipe
    are_zero = [eigenvalues < tolerance**2 for eigenvalues in fit.estimates.eigenvalues]
    terms = [[as_written(part, recipe)] for part in recipe.parts]

    groups = []
    for place, part in enumerate(recipe.parts):
        if part.covariance_structure.is_correlated and are_zero[place].any():
            terms[place] = [without_correlations(part, recipe)]
            groups.append(part.grouping.name)
    if groups:
        return terms, f"drop the correlations by {' and '.join(dict.fromkeys(groups))}"

    vanished = [_vanished(part, is_zero) for part, is_zero in zip(recipe.parts, are_zero, strict=True)]
    highest = max(len(effect.owner) for effects in vanished for effect in effects)
    names = []
    for place, part in enumerate(recipe.parts):
        dropped = [effect for effect in vanished[place] if part.homogeneous or len(effect.owner) == highest]
        if dropped:
            terms[place] = with_effects(part, recipe, [effect for effect in part.effects if effect not in dropped])
            names += [f"{effect.name} by {part.grouping.name}" for effect in dropped]
    return terms, f"drop {', '.join(names)}"


def _vanished(part: GroupedTerm, is_zero: Mask) -> list[Effect]:
    """The effects of an uncorrelated term that have no variance."""
    columns = set(part.kept[is_zero].tolist())
    return [effect for effect in part.effects if columns.intersection(effect.columns)]


def singularity(fit: Fitted, tolerance: float) -> Singularity:
    terms = pd.DataFrame(degenerate_terms(fit, tolerance), columns=DegenerateTerm._fields).set_index("term")
    suggestion = None
    if len(terms):
        replacements, _ = next_simpler(fit, tolerance)
        suggestion = str(formula_with(fit.recipe, [term for own in replacements for term in own]))
    return Singularity(terms, principal_components(fit), suggestion)
