"""Tables of the random effects: their variances, and each level's conditional mode and standard deviation."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from ..design.recipe import Grouping, RandomPart
from ..fit.conditional import conditional_variances, effect_rows
from ..fit.fitted import Fit
from ..support.arrays import Floats, Mask


def correlations(covariance: Floats) -> Floats:
    """NaN where a variance is zero."""
    sds = np.sqrt(covariance.diagonal())
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.clip(covariance / np.outer(sds, sds), -1, 1)


def variance_table(fit: Fit) -> pd.DataFrame:
    rows: list[tuple[str, str | None, str | None, float, float]] = []
    for part, covariance in zip(fit.recipe.parts, fit.covariances, strict=True):
        group, names = part.grouping.name, part.names
        rows += [(group, name, None, v, np.sqrt(v)) for name, v in zip(names, covariance.diagonal(), strict=True)]
        if part.structure != "diag":
            matrix, pairs = correlations(covariance), zip(*np.triu_indices(len(names), 1), strict=True)
            rows += [(group, names[i], names[j], covariance[i, j], matrix[i, j]) for i, j in pairs]
    rows.append(("Residual", None, None, fit.estimates.scale, np.sqrt(fit.estimates.scale)))
    return pd.DataFrame(rows, columns=["group", "term1", "term2", "vcov", "sdcor"])


def parts_of(fit: Fit, grouping: Grouping) -> Iterator[tuple[int, RandomPart]]:
    return ((position, part) for position, part in enumerate(fit.recipe.parts) if part.grouping is grouping)


def effect_table(fit: Fit, groupings: list[Grouping]) -> pd.DataFrame:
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


def fixed_counterparts(fit: Fit, names: Sequence[str]) -> Mask:
    """For each of a term's columns, a row that marks the fixed effect of the same name, however it is spelled."""

    def spelling(name: str) -> list[str]:
        return sorted(name.replace("**", "^").split(":"))

    fixed = [*map(spelling, fit.recipe.names)]
    return np.array([[spelling(name) == other for other in fixed] for name in names], dtype=bool)


def coefficients_by_level(fit: Fit, grouping: Grouping) -> pd.DataFrame:
    """An effect with no fixed counterpart stands alone, before the others."""
    values, extra = np.tile(fit.fixed_effects, (len(grouping), 1)), dict[str, Floats]()
    for position, part in parts_of(fit, grouping):
        matches = fixed_counterparts(fit, part.names)
        values += fit.modes[position] @ matches
        for column in np.flatnonzero(~matches.any(axis=1)).tolist():
            extra[part.names[column]] = extra.get(part.names[column], 0) + fit.modes[position][:, column]
    labels = grouping.labels.rename(grouping.name)
    return pd.DataFrame(np.column_stack([*extra.values(), values]), labels, [*extra, *fit.recipe.names])


def coefficient_errors(fit: Fit, position: int) -> Floats:
    """The SD of the error in each level's fixed plus random effect. The two errors are negatively correlated."""
    modes = fit.modes[position]
    fixed = fixed_counterparts(fit, fit.recipe.parts[position].names) @ fit.estimates.transform
    net = fixed - (effect_rows(fit, position) @ fit.likelihood.modes[0, :, :-1]).reshape(*modes.shape, fixed.shape[1])
    return np.sqrt(conditional_variances(fit, position) + np.vecdot(net @ fit.estimates.covariance, net))
