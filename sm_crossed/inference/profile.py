"""Intervals from the profile likelihood: each end is where the ML deviance has risen by a χ² quantile."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import special

from ..covariance import OneCorrelation
from ..fit.fitted import Fit, relied_on
from ..fit.solve import threads_for
from ..objectives.gaussian.profiles import CovarianceProfile, FixedProfile, Held
from ..objectives.gaussian.starts import may_have_branches
from ..support.arrays import Floats, Indices
from ..support.errors import ConvergenceWarning, warn
from ..support.progress import progress
from ..support.record import record
from .parameters import Parameter, covariance_parameters, parameter_values

MOST_ROUNDS, MOST_SEARCHES = 25, 4
# One Newton step from this near the wanted signed root leaves an error of about its square.
CLOSE = 2e-3
# A bound is tried this far inside, where the constraint is still smooth.
MARGIN = 1e-5


@record
class Ends:
    """A batch of searches, downwards for even members and upwards for odd ones, on a scale x where ζ is near linear.

    `point` gives the rise and its slope in x. `units` are rough standard errors.
    """

    point: Callable[[Indices, Floats, bool], tuple[Floats, Floats]]
    centres: Floats
    units: Floats
    bounds: Floats

    def find(self, root: float, thorough: bool) -> Floats:
        """An end that seems found is searched from other starts, in case a lower branch of the profile passes it."""
        scales = self.units * np.tile([-1, 1], len(self.units) // 2)
        room = (self.bounds - self.centres) / scales
        distances, settled = np.minimum(root, room), room <= 0
        for _ in range(MOST_SEARCHES):
            active = np.flatnonzero(~settled)
            settled[active] = self._follow(active, distances, scales, room, root)
            doubted = active[(distances[active] < room[active]) & (thorough | ~settled[active])]
            if not len(doubted):
                break
            rise, _ = self.point(doubted, self.centres[doubted] + scales[doubted] * distances[doubted], True)
            settled[doubted] = abs(np.sqrt(rise.clip(0)) - root) < CLOSE
            if settled.all():
                break
        return np.where(settled, np.where(distances < room, self.centres + scales * distances, self.bounds), np.nan)

    def _follow(self, members: Indices, distances: Floats, scales: Floats, room: Floats, root: float) -> Floats:
        """Newton's method on the signed root ζ of the rise, within a bracket. Moves `distances`; says which arrived."""
        active, arrived = members, np.zeros(len(distances), dtype=bool)
        inside, outside = np.zeros(len(distances)), np.full(len(distances), np.inf)
        for _ in range(MOST_ROUNDS):
            if not len(active):
                break
            here = distances[active]
            rise, slope = self.point(active, self.centres[active] + scales[active] * here, False)
            reached = np.sqrt(rise.clip(1e-12))
            inside[active], outside[active] = np.where(reached < root, [here, outside[active]], [inside[active], here])
            step = here + (root - reached) * 2 * reached / np.fmax(slope * scales[active], 1e-9)
            step = np.minimum(np.minimum(step, 4 * here), room[active])
            bracketed = (inside[active] <= step) & (step < outside[active])
            close, at_bound = abs(root - reached) < CLOSE, (here >= room[active]) & (reached < root)
            otherwise = np.where(close | at_bound, here, (inside[active] + np.minimum(outside[active], 4 * here)) / 2)
            distances[active], arrived[active] = np.where(bracketed, step, otherwise), close | at_bound
            active = active[~arrived[active] & (outside[active] - inside[active] > 1e-7)]
        return arrived[members]


def profile_intervals(fit: Fit, alpha: float, wanted: Callable[[str], bool]) -> pd.DataFrame:
    fit, root = relied_on(fit.by_ml), -special.ndtri(alpha / 2)
    parameters = covariance_parameters(fit)
    correlations = [p for p in parameters if p.is_correlation and wanted(p.name)]
    positions = {p.position for p in correlations}
    sds = [p for p in parameters if not p.is_correlation and (wanted(p.name) or p.position in positions)]
    columns = [name for name in fit.recipe.names if wanted(name)]
    size, total = max(fit.problem.batch_size // 2, 1), len(sds) + len(correlations) + len(columns) + wanted("sigma")
    ends: dict[object, Floats] = {}
    with threads_for(fit.problem.pattern.plan), progress("Profiling", "parameters", total) as advance:

        def run(search: Callable[..., Floats], chosen: Sequence[object]) -> None:
            for start in range(0, len(chosen), size):
                batch = chosen[start : start + size]
                ends.update(zip(batch, search(fit, batch, root).reshape(-1, 2), strict=True))
                advance(len(batch))

        run(_spread_ends, [*sds, *[None] * wanted("sigma")])
        # Where a variance can be zero, its correlations can be anything.
        vanishing = {(p.position, p.row) for p in sds if ends[p][0] == 0}
        ends.update({p: _bounds(fit, p) for p in correlations if _is_open(fit, p, vanishing)})
        run(_correlation_ends, [p for p in correlations if p not in ends])
        run(_fixed_ends, columns)
    shown = [p for p in [*parameters, None] if wanted(p.name if p else "sigma")]
    names = [*(p.name if p else "sigma" for p in shown), *columns]
    table = pd.DataFrame([ends[key] for key in [*shown, *columns]], names, ["lower", "upper"], dtype=float)
    if len(lost := table.index[table.isna().any(axis=1)]):
        warn(f"The profile of {', '.join(lost)} could not be followed to an end, which is NaN.", ConvergenceWarning)
    return table


def _bounds(fit: Fit, correlation: Parameter) -> Floats:
    structure = fit.problem.pattern.terms[correlation.position].structure
    return np.array([structure.lowest if isinstance(structure, OneCorrelation) else -1.0, 1.0])


def _is_open(fit: Fit, correlation: Parameter, vanishing: set[tuple[int, int]]) -> bool:
    structure, position = fit.problem.pattern.terms[correlation.position].structure, correlation.position
    if not isinstance(structure, OneCorrelation):
        return bool(vanishing & {(position, correlation.row), (position, correlation.column)})
    gone = np.array([(position, 0 if structure.homogeneous else row) in vanishing for row in range(structure.size)])
    # Only pairs whose correlation is ρ itself can hold its sign.
    return bool((gone | gone[:, None])[structure.powers == 1].all())


def _spread_ends(fit: Fit, parameters: Sequence[Parameter | None], root: float) -> Floats:
    """On the scale log(SD + its sampling noise), which is linear near zero. None stands for σ."""
    at, problem = fit.likelihood, fit.problem
    held = [p.held(problem) if p else Held(None) for p in parameters for _ in range(2)]
    functionals = np.array([one.functionals(problem.pattern.width)[0] for one in held])
    noise = np.sqrt(at.scale * np.einsum("bii->b", functionals) * [one.term.noise if one.term else 0 for one in held])
    sds = np.sqrt(at.scale * np.where(noise > 0, np.einsum("bij,ij->b", functionals, at.covariance[0]).clip(0), 1))
    units = np.array([len(one.term.places) if one.term else problem.rows for one in held]) ** -0.5 * 0.7
    profile = CovarianceProfile(at, held, (root + 0.1) ** 2)

    def point(members: Indices, x: Floats, thorough: bool) -> tuple[Floats, Floats]:
        spread = np.exp(x) - noise[members]
        rise, slope = profile.point(members, 2 * np.log(spread), thorough)
        return rise, slope * 2 * np.exp(x) / spread

    with np.errstate(divide="ignore"):
        bounds = np.where(np.arange(len(held)) % 2, np.inf, np.log(noise * (1 + MARGIN)))
    ends = Ends(point, np.log(sds + noise), units, bounds).find(root, may_have_branches(problem))
    return np.where(ends == bounds, 0, np.exp(ends) - noise) * np.where(noise > 0, 1, fit.design.mean_weight**0.5)


def _correlation_ends(fit: Fit, parameters: Sequence[Parameter], root: float) -> Floats:
    at, problem = fit.likelihood, fit.problem
    held, limits = (
        [p.held(problem) for p in parameters for _ in range(2)],
        np.ravel([_bounds(fit, p) for p in parameters]),
    )
    centres = np.nan_to_num(parameter_values(list(parameters), problem, at.covariance, at.scale)[0]).repeat(2)
    # Columns far from zero have a correlation near ±1 whatever the data say, so the margin follows their own.
    grams = np.array([one.functionals(problem.pattern.width).trace(axis1=1, axis2=2) for one in held])
    slack = 1 - grams[:, 2] ** 2 / (grams[:, 0] * grams[:, 1])
    bounds = limits * (1 - MARGIN * slack)
    units = np.maximum(1 - centres**2, 0.2 * slack) / np.sqrt([len(one.term.places) for one in held if one.term])
    ends = Ends(CovarianceProfile(at, held, (root + 0.1) ** 2).point, centres, units, bounds).find(
        root, may_have_branches(problem)
    )
    return np.where(ends == bounds, limits, ends)


def _fixed_ends(fit: Fit, names: Sequence[str], root: float) -> Floats:
    rows = np.repeat(fit.estimates.transform[[*map(fit.recipe.names.index, names)]], 2, axis=0)
    units, bounds = np.sqrt(np.vecdot(rows @ fit.estimates.covariance, rows)), np.tile([-np.inf, np.inf], len(names))
    ends = Ends(
        FixedProfile(fit.likelihood, rows, (root + 0.1) ** 2).point, rows @ fit.estimates.coefficients, units, bounds
    )
    return ends.find(root, may_have_branches(fit.problem))


def profile_at_ratios(fit: Fit, position: int, row: int, ratios: Floats) -> Floats:
    """A variance and the log likelihood, with that variance held at each of some multiples of σ²."""
    ratios = ratios * fit.design.mean_weight
    profile = CovarianceProfile(
        fit.likelihood, [Held(fit.problem.pattern.terms[position], row, row, True)] * len(ratios)
    )
    with threads_for(fit.problem.pattern.plan):
        rise, _ = profile.point(np.arange(len(ratios)), np.log(ratios))
    return np.column_stack([ratios * np.exp(profile.states[:, -1]), -(fit.estimates.deviance + rise) / 2])
