"""Tables of the random effects: their variances, and each level's conditional mode and standard deviation."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import spsolve_triangular

from ..design import GroupedTerm, Grouping, Recipe, Relatedness
from ..fit.fitted import Fitted
from ..support import CrossedError, Floats, Mask, require_memory


def correlations(covariance: Floats) -> Floats:
    """NaN where a variance is zero."""
    sds = np.sqrt(covariance.diagonal())
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.clip(covariance / np.outer(sds, sds), -1, 1)


def distinct_variances(part: GroupedTerm) -> dict[int, str]:
    """The name of each variance, by its first column. A factor's contrasts share one under `||`."""
    return {part.variance_names.index(name): name for name in part.variance_names}


def covariance_table(recipe: Recipe, covariances: Sequence[Floats], residual: float | None = None) -> pd.DataFrame:
    rows: list[tuple[Any, ...]] = []
    for position, part in recipe.noise_terms.items():
        covariance = covariances[position]
        group = part.grouping.name
        names = part.names
        for column, name in distinct_variances(part).items():
            variance = covariance[column, column]
            rows.append((group, name, None, variance, np.sqrt(variance)))
        if series := part.grouping.series:
            structure = series.structure
            value = structure.reported(correlations(covariance)[1, 0])
            rows.append((group, names[0], structure.correlation_names(names)[0], np.nan, float(value)))
        if part.covariance_structure.is_correlated:
            matrix = correlations(covariance)
            for first, second in combinations(range(len(names)), 2):
                rows.append((group, names[first], names[second], covariance[first, second], matrix[first, second]))
    if residual is not None:
        rows.append(("Residual", None, None, residual, np.sqrt(residual)))
    table = pd.DataFrame(rows, columns=["group", "term1", "term2", "vcov", "sdcor"])
    return table.where(table.notna(), np.nan)  # Before version 3, pandas would keep None.


def parts_of(fit: Fitted, grouping: Grouping) -> Iterator[tuple[int, GroupedTerm]]:
    return ((position, part) for position, part in fit.recipe.noise_terms.items() if part.grouping is grouping)


def has_variance(fit: Fitted, position: int) -> Mask:
    """For each of a term's columns."""
    return fit.covariances[position].diagonal()[: len(fit.recipe.random_terms[position].names)] > 0


def conditional_variances(fit: Fitted, position: int) -> Floats:
    """Those of a term's effects (levels × columns), given the response and β."""
    variances = fit.posterior.covariances(fit.posterior.effect_rows(position))
    return np.where(has_variance(fit, position), variances.reshape(fit.modes[position].shape), 0)


def effect_table(fit: Fitted, groupings: list[Grouping]) -> pd.DataFrame:
    tables = []
    for grouping in groupings:
        for position, part in parts_of(fit, grouping):
            levels = np.arange(len(grouping) * len(part.names)) % len(grouping)
            columns = {
                "group": grouping.name,
                "level": grouping.labels[levels],
                "term": pd.Index(part.names).repeat(len(grouping)),
            }
            sds = np.sqrt(conditional_variances(fit, position))
            tables.append(pd.DataFrame({**columns, "estimate": fit.modes[position].T.ravel(), "sd": sds.T.ravel()}))
    if len({table.level.dtype for table in tables}) > 1:
        tables = [table.astype({"level": object}) for table in tables]
    return pd.concat(tables, ignore_index=True)


def fixed_counterparts(fit: Fitted, names: Sequence[str]) -> Mask:
    """For each of a term's columns, a row that marks the fixed effect of the same name, however it is spelled."""

    def spelling(name: str) -> list[str]:
        return sorted(name.replace("**", "^").split(":"))

    fixed = [*map(spelling, fit.recipe.names)]
    return np.array([[spelling(name) == other for other in fixed] for name in names], dtype=bool)


def coefficients_by_level(fit: Fitted, grouping: Grouping) -> pd.DataFrame:
    """An effect with no counterpart among the mean's coefficients comes first, with any in its own predictor."""
    values = np.tile(fit.fixed_effects, (len(grouping), 1))
    extra: dict[str, Floats] = {}
    others = {parameter.name: parameter.estimate for parameter in fit.other_coefficients}
    for position, part in parts_of(fit, grouping):
        counterparts = fixed_counterparts(fit, part.names).astype(float)  # columns × fixed
        is_unmatched = ~counterparts.any(axis=1)
        if part.is_recoded and is_unmatched.any():
            # An effect on a centred column changes several coefficients, the intercept among them.
            counterparts[is_unmatched] = fit.design.in_fixed_columns(position)[is_unmatched]
        values += fit.modes[position] @ counterparts
        for column in np.flatnonzero(~counterparts.any(axis=1)).tolist():
            name = part.names[column]
            extra[name] = extra.get(name, others.get(name, 0)) + fit.modes[position][:, column]
    labels = grouping.labels.rename(grouping.name)
    return pd.DataFrame(np.column_stack([*extra.values(), values]), labels, [*extra, *fit.recipe.names])


def coefficient_errors(fit: Fitted, position: int) -> Floats:
    """The SD of the error in each level's fixed plus random effect. The two errors are negatively correlated."""
    modes = fit.modes[position]
    rows = fixed_counterparts(fit, fit.recipe.random_terms[position].names)
    uncertainty = fit.uncertainty()
    fixed = uncertainty.gradients(rows)
    response = fit.posterior.response(fit.posterior.effect_rows(position), fixed.shape[1])
    net = fixed - response.reshape(*modes.shape, fixed.shape[1])
    errors = np.sqrt(conditional_variances(fit, position) + np.vecdot(net @ uncertainty.unadjusted, net))
    return np.where(uncertainty.has_error(fixed), errors, np.nan)


def prediction_error_covariance(fit: Fitted, grouping: Grouping) -> pd.DataFrame:
    """Of all of a factor's effects, with a level's together."""
    posterior = fit.posterior
    own = list(parts_of(fit, grouping))
    rows = posterior.effect_rows(*dict(own))
    require_memory(3.0 * rows.shape[0] ** 2, f"That is for every pair of {grouping.name}'s effects: use ranef().")
    levels = np.concatenate([np.arange(len(grouping)).repeat(len(part.names)) for _, part in own])
    rows = rows[np.argsort(levels, kind="stable")]
    (conditional,) = posterior.covariance_blocks(rows, [rows.shape[0]])
    response = posterior.response(rows, len(fit.joint_covariance))
    names = [name for _, part in own for name in part.names]
    index = grouping.labels.rename(grouping.name)
    if len(names) > 1:
        index = pd.MultiIndex.from_product([index, names], names=[grouping.name, "term"])
    return pd.DataFrame(conditional + response @ fit.joint_covariance @ response.T, index, index)


def cullis_reliability(fit: Fitted, grouping: Grouping, effect: str | None) -> float:
    """One less the error variance of the difference of two levels' effects, as a share of that difference's variance.

    Over all pairs, the sum of a covariance's variances of differences is a multiple of its trace less its mean row sum.
    """
    if grouping.series:
        raise CrossedError(f"The levels of {grouping.name} are points of a series. Use the SDs of ranef().")
    places: dict[str, list[tuple[int, int]]] = {}  # An effect that is in several terms is the sum of its parts.
    for position, part in parts_of(fit, grouping):
        for column, name in enumerate(part.names):
            places.setdefault(name, []).append((position, column))
    if effect is not None and effect not in places:
        raise CrossedError(f"{effect!r} does not vary by {grouping.name}. Choose from {list(places)}.")
    parts = places[effect or next(iter(places))]
    variance = sum(fit.covariances[position][column, column] for position, column in parts)
    if not variance:
        return 0.0
    count = len(grouping)
    posterior = fit.posterior
    rows: Any = sum(posterior.effect_rows(at)[column :: len(fit.covariances[at])] for at, column in parts)
    (of_sum,) = posterior.covariance_blocks(sparse.csr_array(np.ones((1, count))) @ rows, [1])
    response = rows @ posterior.fixed_response  # levels × p
    response -= response.mean(axis=0)
    given_fixed = posterior.covariances(rows).sum() - of_sum.item() / count
    errors = given_fixed + np.sum(response @ fit.estimates.covariance * response)
    spread = count - 1.0
    if isinstance(known := grouping.relatedness, Relatedness):
        sums = spsolve_triangular(known.root.T.tocsr(), np.ones(count), lower=False)
        spread = known.variances.sum() - sums @ sums / count
    return float(1 - errors / (variance * spread))
