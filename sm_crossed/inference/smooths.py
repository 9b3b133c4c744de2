"""Each smooth's curve with its errors, its test, and a check that its basis is large enough."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import special
from scipy.spatial import KDTree

from ..design import MEAN
from ..design.tables.values import Values
from ..design.terms.smooths import SmoothColumns, SmoothTerm, distinct_points
from ..fit.fitted import Fitted
from ..support import CrossedError, Floats, noted

# A smooth that uses more than this share of its basis may want a larger one.
CROWDED = 0.8
NEIGHBOURS = 3


def smooth_rows(fit: Fitted, position: int, points: Floats) -> Floats:
    """A population's smooth at some points, as rows over the coefficients of `Fitted.mean_uncertainty`."""
    recipe = fit.recipe
    term = recipe.smooths[position]
    own = recipe.predictors[term.predictor].fixed
    fixed = [
        block.at(points)
        if isinstance(block, SmoothColumns) and block.term == term.block.term
        else np.zeros((len(points), block.width))
        for block in own.coding.blocks
    ]
    effects = [
        term.block.at(points) if other is term else np.zeros((len(points), len(other.names)))
        for other in recipe.mean_smooths.values()
    ]
    parts = np.array([MEAN] * len(recipe.names) + [parameter.part for parameter in fit.other_coefficients])
    rows = np.zeros((len(points), len(parts)))
    rows[:, parts == term.predictor] = np.hstack([rows[:, :0], *fixed])[:, own.kept]
    return np.hstack([rows, *effects])


def smooth_table(fit: Fitted) -> pd.DataFrame:
    if not fit.recipe.smooths:
        raise CrossedError("This model has no smooths. Add one to its formula, as in y ~ s(x) + (1 | g).")
    table = _from_rows(fit) if fit.smooth_table is None else fit.smooth_table.copy()
    notes = []
    if not fit.recipe.smooths.keys() <= fit.recipe.mean_smooths.keys():
        notes.append("Curves for a factor's levels are random effects, which ranova() tests.")
    if crowded := table.index[(table.k_p < 0.05) & (table.edf > CROWDED * table.max_edf)].tolist():
        notes.append(
            f"k may be too small for {', '.join(crowded)}: most of the basis is in use, and neighbouring residuals are "
            "alike. Double k, and see whether the curve changes."
        )
    return noted(table, notes)


def _from_rows(fit: Fitted) -> pd.DataFrame:
    recipe = fit.recipe
    is_normal = fit.response_model.is_normal
    has_scale = is_normal and not recipe.variances
    residual_df = max(fit.estimates.rows - len(fit.fixed_effects) - sum(fit.edf), 1) if has_scale else np.inf
    residuals = fit.scaled_residuals if is_normal else fit.pearson_residuals
    rows = {}
    for position, term in recipe.smooths.items():
        trends = recipe.predictors[term.predictor].fixed.owners.count(term.block.term)
        rank = statistic = p = index = index_p = np.nan
        if term.in_population_mean:
            modes, covariance, corrected = fit.standard_effects.of_smooth(position)
            if trends:
                rank = max(trends + corrected, 1)
                statistic, p = _wald_test(fit, position, rank, residual_df)
            elif fit.estimates.converged:
                rank = len(term.names)
                statistic, p = _variance_test(modes, covariance, residual_df)
        if term.in_population_mean and term.predictor == MEAN:  # The residuals say little of another's shape.
            index, index_p = _neighbour_check(term, fit.design.values, residuals)
        sizes = [trends + fit.edf[position], trends + len(term.names) * len(term.grouping)]
        rows[str(term)] = [*sizes, rank, statistic / rank if is_normal else statistic, p, index, index_p]
    columns = ["edf", "max_edf", "ref_df", "F" if is_normal else "chisq", "p", "k_index", "k_p"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("smooth")


def _wald_test(fit: Fitted, position: int, rank: float, residual_df: float) -> tuple[float, float]:
    """Wood's (2013a) test that a smooth is zero, on its fitted values' leading components, to a fractional rank."""
    term = fit.recipe.smooths[position]
    block = term.block
    uncertainty = fit.mean_uncertainty()
    multipliers = np.broadcast_to(block.multipliers(fit.design.values), (len(fit.design), 1))
    own = np.flatnonzero(multipliers)
    points, places = distinct_points(block.points(fit.design.values)[own])
    rows = smooth_rows(fit, position, points)
    used = np.flatnonzero(rows.any(axis=0))
    columns = np.zeros((len(multipliers), len(used)))
    columns[own] = rows[:, used][places] * multipliers[own]
    weighted = fit.whiten(columns) if term.predictor == MEAN else columns
    sizes, axes = np.linalg.eigh(weighted.T @ weighted)
    root = np.zeros((len(used), rows.shape[1]))  # It has the cross-products of the rows.
    root[:, used] = (axes * np.sqrt(sizes.clip(0))).T
    covariance = uncertainty.covariance_of(root)
    if not np.isfinite(covariance).all():
        return np.nan, np.nan
    variances, axes = np.linalg.eigh(covariance)
    whole, fraction = divmod(min(round(rank, 6), (variances > 1e-14 * variances[-1]).sum()), 1)
    count = int(whole) + (fraction > 0)
    scores = (uncertainty.estimates(root) @ axes)[::-1][:count] / np.sqrt(variances[::-1][:count])
    weights = np.ones(count)
    if not fraction:
        return scores @ scores, _tail(scores @ scores, weights, residual_df)
    statistic = scores[:-1] @ scores[:-1] + fraction * scores[-1] ** 2
    weights[-2:] = (1 + fraction + np.array([1, -1]) * np.sqrt(1 - fraction**2)) / 2
    # The last two components share a term whose sign is arbitrary, so both signs are taken.
    shared = np.sqrt(2 * fraction * (1 - fraction)) * scores[-2] * scores[-1]
    return statistic, sum(_tail(statistic + sign * shared, weights, residual_df) for sign in (-1, 1)) / 2


def _variance_test(modes: Floats, covariance: Floats, residual_df: float) -> tuple[float, float]:
    """Wood's (2013b) test for a smooth that is penalised whole, from the posterior of its standardised effects."""
    variances, axes = np.linalg.eigh(covariance)
    statistic = (modes @ axes) ** 2 @ (1 / variances)
    return statistic, _tail(statistic, (1 - variances).clip(min=0), residual_df)


def _tail(statistic: float, weights: Floats, residual_df: float) -> float:
    """The chance that a weighted sum of squared normals, over an estimate of their variance, exceeds the statistic.

    The moment generating function is inverted along a ray from its saddle point, which keeps the digits of a small p.
    """
    if not statistic > 0:
        return 1.0

    def log_integrand(s: Floats) -> Floats:
        scaled = statistic * s / weights.max()
        of_variance = scaled if np.isinf(residual_df) else residual_df / 2 * np.log(1 + 2 * scaled / residual_df)
        return -np.log(1 - 2 * np.outer(s, weights / weights.max())).sum(axis=1) / 2 - of_variance - np.log(s)

    candidates = special.expit(np.linspace(-12, 12, 200)) / 2
    saddle = candidates[log_integrand(candidates).argmin()]
    step = 0.1
    ray = np.exp(np.arange(-40, 40, step) + 3j * np.pi / 8)
    return min(float((np.exp(log_integrand(saddle + ray)) @ ray).imag * step / np.pi), 1.0)


def _neighbour_check(term: SmoothTerm, values: Mapping[str, Values], residuals: Floats) -> tuple[float, float]:
    """One less the correlation of residuals that are neighbours in the covariates, and the chance of so low a value.

    Rows at one point are neighbours in every order alike, so the order of the table does not matter.
    """
    is_own = np.broadcast_to(term.block.multipliers(values)[:, 0] != 0, residuals.shape)
    points, places = distinct_points(term.block.points(values)[is_own])
    residuals = residuals[is_own] - residuals[is_own].mean()
    if len(points) <= NEIGHBOURS:
        return np.nan, np.nan
    counts, sums, squares = (np.bincount(places, weights) for weights in (None, residuals, residuals**2))
    if points.shape[1] == 1:
        order = np.argsort(points[:, 0])
        first, second = order[:-1], order[1:]
    else:
        scaled = points / np.ptp(points, axis=0).clip(min=1e-300) if len(term.block.margins) > 1 else points
        nearest = KDTree(scaled).query(scaled, NEIGHBOURS + 1)[1]
        pairs = np.column_stack([nearest[:, 0].repeat(NEIGHBOURS), nearest[:, 1:].ravel()])
        first, second = np.unique(np.sort(pairs, axis=1), axis=0).T
    means = sums / counts
    products = (((sums**2 - squares) / counts).sum() + means[first] @ means[second]) / np.mean(residuals**2)
    links = len(residuals) - len(points) + len(first)
    variance = (2 * (counts - 1) / counts).sum() + (1 / counts[first]) @ (1 / counts[second])
    return float(1 - products / links), float(special.ndtr(-products / np.sqrt(variance)))
