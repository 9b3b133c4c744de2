"""Intervals from the profile likelihood: each end is where the ML deviance has risen by a χ² quantile."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special

from ..arrays import Floats, Indices
from ..engine.penalised import STIFFNESS, Functions, Held, Pulled
from ..engine.structures import OneCorrelation
from ..errors import ConvergenceWarning, warn
from ..fitted import Fit
from ..progress import progress
from ..solve import threads_for
from .parameters import Parameter, covariance_parameters

Point = Callable[[Indices, Floats], tuple[Floats, Floats, Floats]]
MOST_ROUNDS = 40
# One Newton step from this near the wanted signed root leaves an error of about its square.
CLOSE = 2e-3


def profile_intervals(fit: Fit, alpha: float, wanted: Callable[[str], bool]) -> pd.DataFrame:
    fit, root = fit.by_ml, -special.ndtri(alpha / 2)
    parameters = covariance_parameters(fit)
    correlations = [p for p in parameters if p.is_correlation and wanted(p.name)]
    positions = {p.position for p in correlations}
    spreads = [p for p in parameters if not p.is_correlation and (wanted(p.name) or p.position in positions)]
    columns = [column for column, name in enumerate(fit.recipe.names) if wanted(name)]
    size = max(fit.problem.batch_size // 2, 1)
    ends: dict[Parameter | None, Floats] = {}
    total = len(spreads) + len(correlations) + len(columns) + wanted("sigma")
    with threads_for(fit.problem.plan), progress("Profiling", "parameters", total) as advance:

        def run(chosen: list[Parameter | None]) -> None:
            for start in range(0, len(chosen), size):
                batch = chosen[start : start + size]
                ends.update(zip(batch, _covariance_ends(fit, batch, root), strict=True))
                advance(len(batch))

        run([*spreads, *[None] * wanted("sigma")])
        # Where a variance can be zero, its correlations can be anything.
        vanishing = {(p.position, p.row) for p in spreads if ends[p][0] == 0}
        ends.update({p: _bounds(fit, p) for p in correlations if _is_open(fit, p, vanishing)})
        run([p for p in correlations if p not in ends])
        fixed = [
            row
            for start in range(0, len(columns), size)
            for row in _fixed_ends(fit, columns[start : start + size], root)
        ]
    shown = [p for p in [*parameters, None] if wanted(p.name if p else "sigma")]
    names = [*(p.name if p else "sigma" for p in shown), *(fit.recipe.names[column] for column in columns)]
    table = pd.DataFrame([*(ends[p] for p in shown), *fixed], names, ["lower", "upper"], dtype=float)
    if len(lost := table.index[table.isna().any(axis=1)]):
        warn(f"The profile of {', '.join(lost)} could not be followed to an end, which is NaN.", ConvergenceWarning)
    return table


def _bounds(fit: Fit, correlation: Parameter) -> Floats:
    structure = fit.problem.terms[correlation.position].structure
    return np.array([structure.lowest if isinstance(structure, OneCorrelation) else -1.0, 1.0])


def _is_open(fit: Fit, correlation: Parameter, vanishing: set[tuple[int, int]]) -> bool:
    structure, position = fit.problem.terms[correlation.position].structure, correlation.position
    if not isinstance(structure, OneCorrelation):
        return bool(vanishing & {(position, correlation.row), (position, correlation.column)})
    certain = sum((position, row) not in vanishing for row in range(len(structure.variance_of_column)))
    return certain < (1 if structure.homogeneous else 2)


def functions_of(fit: Fit, parameters: list[Parameter | None], power: float = 1.0) -> tuple[Functions, Floats, Floats]:
    """A ψ for each parameter, with None for σ; its estimate; and roughly its standard error."""
    problem, at = fit.problem, fit.likelihood
    functionals = np.array(
        [p.functionals(problem) if p else np.zeros((3, problem.width, problem.width)) for p in parameters]
    )
    # The deviance is nearly quadratic in the log of a variance plus its sampling noise.
    noise = np.array([problem.terms[p.position].noise if p else 0.0 for p in parameters])
    floor = noise * np.einsum("bii->b", functionals[:, 0]) * at.scale**power
    kinds = np.array([bool(p and p.is_correlation) for p in parameters])
    functions = Functions(functionals, kinds, np.full(len(floor), power), 1.0 * (noise == 0), floor)
    value, slopes, _ = functions.derivatives(at.covariance, np.log(at.scale))
    gradient = (slopes[:, None] @ functions.jacobian(fit.expected.directions))[:, 0]
    return functions, value, np.linalg.norm(gradient @ fit.expected.root, axis=1).clip(1e-12, 1.0)


def _covariance_ends(fit: Fit, parameters: list[Parameter | None], root: float) -> Floats:
    both = [parameter for parameter in parameters for _ in range(2)]
    functions, centres, units = functions_of(fit, both)
    with np.errstate(divide="ignore"):
        lowest = np.log(functions.floor)
    limits = [
        _bounds(fit, p) if p and p.is_correlation else (low, np.inf)
        for p, low in zip(parameters, lowest[::2], strict=True)
    ]
    bounds = np.array(limits).ravel()
    ends = _follow(Pulled(fit.likelihood, functions, units).point, centres, units, bounds, root, 1 / (2 * STIFFNESS))
    spreads = np.where(ends == bounds, 0, np.sqrt(np.maximum(np.exp(ends) - functions.floor, 0)))
    spreads *= np.where(functions.shift, fit.design.mean_weight**0.5, 1)
    return np.where(functions.is_correlation, ends, spreads).reshape(-1, 2)


def _fixed_ends(fit: Fit, columns: list[int], root: float) -> Floats:
    rows = np.repeat(fit.estimates.transform[columns], 2, axis=0)
    units = np.sqrt(np.vecdot(rows @ fit.estimates.covariance, rows))
    bounds = np.tile([-np.inf, np.inf], len(columns))
    return _follow(Held(fit.likelihood, rows).point, rows @ fit.estimates.coefficients, units, bounds, root, 0).reshape(
        -1, 2
    )


def _follow(point: Point, centres: Floats, units: Floats, bounds: Floats, root: float, give: float) -> Floats:
    """Newton's method on the signed root of the rise, downwards for even members and upwards for odd ones.

    Distances are in `units` from the centre. An anchor must lie beyond its point by `give` times the slope there.
    """
    scales = units * np.tile([-1, 1], len(units) // 2)
    room = (bounds - centres) / scales
    ends = np.where(room < 1e-7, bounds, np.nan)
    anchors, inside, outside = (
        np.full(len(units), root * (1 + 2 * give)),
        np.zeros(len(units)),
        np.full(len(units), np.inf),
    )
    for _ in range(MOST_ROUNDS):
        if not len(active := np.flatnonzero(np.isnan(ends))):
            break
        scale, anchor = scales[active], anchors[active]
        value, rise, slope = point(active, centres[active] + scale * anchor)
        distance, reached, slope = (
            (value - centres[active]) / scale,
            np.sqrt(rise.clip(1e-12)),
            (slope * scale).clip(1e-9),
        )
        target = np.minimum(distance + (root - reached) * 2 * reached / slope, room[active])
        inside[active], outside[active] = np.where(reached < root, [anchor, outside[active]], [inside[active], anchor])
        found = (abs(root - reached) < CLOSE) | (outside[active] - inside[active] < 1e-6)
        ends[active[found]] = (centres[active] + scale * np.where(abs(root - reached) < CLOSE, target, distance))[found]
        at_bound = (room[active] - distance < 1e-6) & (reached < root) | found & (target == room[active])
        ends[active[at_bound]] = bounds[active[at_bound]]
        proposal = np.minimum(target + give * slope * root / reached, 4 * anchor)
        bracketed = (inside[active] < proposal) & (proposal < outside[active])
        anchors[active] = np.where(bracketed, proposal, np.minimum((inside[active] + outside[active]) / 2, 2 * anchor))
    return ends


def profile_at_ratios(fit: Fit, parameter: Parameter, ratios: Floats) -> Floats:
    """A variance and the log likelihood, with that variance held at each of some multiples of σ²."""
    functions, _, units = functions_of(fit, [parameter] * len(ratios), power=0.0)
    targets = np.log(ratios * fit.design.mean_weight + functions.floor)
    profile, anchors = Pulled(fit.likelihood, functions, units / 30), targets.copy()
    with threads_for(fit.problem.plan):
        for _ in range(4):
            value, rise, _ = profile.point(np.arange(len(ratios)), anchors)
            anchors = anchors + targets - value
    variances = (np.exp(value) - functions.floor) * np.exp(profile.states[:, -1])
    return np.column_stack([variances, -(fit.estimates.deviance + rise) / 2])
