"""What a user must be told of a generalised fit: unbounded estimates, limiting models and hidden variances."""

import numpy as np

from ..design.tables.labels import examples
from ..objectives.laplace.information import expected_changes
from ..support.arrays import Mask
from ..support.errors import IdentifiabilityWarning, Note
from .generalised_optimum import Optimum, Options
from .generalised_problem import Prepared
from .generalised_response import own_names

# A parameter has no part in a direction if its share is only what rounding and the last step leave.
LEAST_SHARE = 1e-5


def unbounded_parameters(prepared: Prepared, optimum: Optimum) -> Mask:
    """For each of β and the family's own parameters, whether the likelihood rises without end as it grows or falls."""
    scale = prepared.problem.rest_scale(optimum.at.charts.covariance)[0]
    changes = np.linalg.norm(prepared.to_data @ optimum.information.flat, axis=1)
    return changes > LEAST_SHARE * np.linalg.norm(prepared.to_data * scale, axis=1)


def notes_on(prepared: Prepared, optimum: Optimum, options: Options) -> list[Note]:
    return [*_on_unbounded(prepared, optimum), *_on_hidden_variances(prepared, optimum)]


def _on_unbounded(prepared: Prepared, optimum: Optimum) -> list[Note]:
    is_unbounded = unbounded_parameters(prepared, optimum)
    if not is_unbounded.any():
        return []
    recipe = prepared.design.recipe
    family = prepared.problem.family
    width = len(recipe.names)
    own = prepared.in_data_units(optimum.state)[0, width:]
    notes = []
    for limit in family.limits(prepared.rows):
        predictor = prepared.rows.submodel(limit.part).at(own[limit.indices])
        is_there = (limit.direction * predictor > 0).all()
        n_flat = np.linalg.matrix_rank(optimum.information.flat[width + limit.indices], LEAST_SHARE)
        if is_there and n_flat == len(limit.indices):
            notes.append(Note(f"The fit is on a boundary, and equals {limit.description}."))
            is_unbounded[width + limit.indices] = False
    names = np.array([*recipe.names, *own_names(family.parameters(prepared.rows))])[is_unbounded].tolist()
    if names:
        many = len(names) > 1
        text = (
            f"The data put no bound on {examples(names, 8)}: the likelihood keeps rising as "
            f"{'they move' if many else 'it moves'} away from zero, as when a predictor or a cell separates the "
            f"responses. {'Their estimates are' if many else 'Its estimate is'} only where the search stopped, with "
            "no Wald test. Use likelihood ratios, or confint(method='profile') for a one-sided interval."
        )
        notes.append(Note(text, IdentifiabilityWarning))
    return notes


def _on_hidden_variances(prepared: Prepared, optimum: Optimum) -> list[Note]:
    if optimum.information.knows_theta:
        return []
    _, is_hidden = expected_changes(optimum.at)
    names = [
        f"{name} by {part.grouping.name}"
        for part, term in zip(prepared.design.recipe.parts, prepared.pattern.terms, strict=True)
        for name, hidden in zip(part.names, is_hidden[term.columns], strict=True)
        if hidden
    ]
    if not names:
        return []
    text = (
        f"The data cannot identify the variance{'s' * (len(names) > 1)} of {', '.join(names)}: other values fit "
        "equally well. Look for one factor under two names, an effect that is in two terms, or a slope that is "
        "constant within groups."
    )
    return [Note(text, IdentifiabilityWarning)]
