"""At an optimum that was found with little effort, decide what more is needed to trust it.

Every decision rests on counts and on the constants in `costs`, never on a clock, so a fit can be repeated exactly.
"""

from dataclasses import replace

import numpy as np

from ...support import costs
from ...support.limits import fits_in_memory
from ...support.types import Floats
from ..cholesky.fronts import affordable_fronts
from ..pattern import Effort, Pattern
from ..sparse_products import SparseProducts
from .probes import SETS, ConjugateGradients, Probes

# The aims: the estimates' squared sampling errors, in units of their standard errors, and the deviance's error.
LOSS = 0.007**2
DEVIANCE_ERROR = 0.03
# Errors are estimated roughly, so this many times the probes that seem needed are taken.
MARGIN = 1.3
# For the same reason, once probes have been added, this many times the loss is near enough.
SLACK = 1.5
# With this many times too few probes, errors are three times the aims, which is the most that we promise.
BEYOND_REACH = 9


def refined(pattern: Pattern, sampled: Probes, loss: float) -> Pattern | None:
    """The pattern with more effort, or None if this is enough, or all that is affordable."""
    effort = pattern.effort
    remainder = sampled.solver.remainder
    size = remainder.size
    probes = sampled.count
    seconds = sampled.seconds_each
    deviance_error = 0 if effort.fronts else sampled.log_determinant_error
    # The numbers of probes that would meet the aims, and the most that there is time and memory for.
    for_estimates = probes * loss / LOSS
    if effort.colours is not None and loss < SLACK * LOSS:
        for_estimates = min(for_estimates, probes)
    for_both = max(for_estimates, probes * (deviance_error / DEVIANCE_ERROR) ** 2)
    most = min(max(costs.PATIENT_SECONDS / seconds, costs.PATIENT_PROBES), costs.MOST_PROBE_NUMBERS / size)

    # A few more probes are cheaper than a Cholesky factor's inverse, unless all is cheap.
    needs_few_more = probes < for_estimates < costs.FEW_PROBES and probes * seconds > costs.AFFORDABLE_SECONDS / 30
    if not effort.is_refined and not needs_few_more:
        budget = max(costs.AFFORDABLE_SECONDS if for_both > probes else costs.INSTANT_SECONDS, SETS * seconds)
        if for_estimates > BEYOND_REACH * most:
            budget = max(budget, costs.LAST_RESORT_SECONDS)
        elif for_both > probes:
            budget = max(budget, min(2 * for_both * seconds, max(costs.PATIENT_SECONDS, most * seconds)))
        if exact := _exact(pattern, remainder.products, budget, for_estimates > probes):
            return exact
        effort = replace(effort, slow=_slow_directions(sampled.solver) if for_both > probes else None, is_refined=True)
        if effort.slow is not None:
            return replace(pattern, effort=effort)

    # A deviance that is out of reach is not worth the wait: its error is reported.
    wanted = for_both if effort.is_refined and for_both <= BEYOND_REACH * most else for_estimates
    colours = int(min(np.ceil(MARGIN * wanted / SETS), most // SETS, size))
    while not fits_in_memory(2.0 * colours * SETS * size):
        colours //= 2
    if wanted <= probes or colours * SETS < MARGIN * probes:
        return None
    shuffled = np.random.default_rng(0).permutation(size)
    return replace(pattern, effort=replace(effort, colours=shuffled % colours))


def _exact(pattern: Pattern, products: SparseProducts, most_seconds: float, needs_traces: bool) -> Pattern | None:
    """The pattern with a Cholesky factor, or in stages if that factor would be dense and its inverse is wanted."""
    fronts = affordable_fronts(products, pattern.later_prior, most_seconds)
    if fronts is None:
        return None
    traces_seconds = 2 * fronts.seconds + costs.LOOKUP * products.pair_count
    affordable = 2 * most_seconds if needs_traces else costs.AFFORDABLE_SECONDS
    effort = replace(pattern.effort, fronts=fronts, exact_traces=traces_seconds <= affordable, is_refined=True)
    size = len(fronts.rank)
    is_dense = effort.exact_traces and costs.FLOP * size**3 < fronts.seconds + traces_seconds
    if is_dense and pattern.plan.solver == "auto" and pattern.plan.eliminated and not any(pattern.relations):
        of_rows = pattern.random.nnz**2 / pattern.rows  # The pairs of entries that `Reweighting` keeps.
        if fits_in_memory(costs.PANEL_COPIES * size**2 + 4 * (products.pair_count + of_rows)):
            return replace(pattern, plan=pattern.plan.in_two_stages(), summation=None, effort=Effort())
    return replace(pattern, effort=effort)


def _slow_directions(solver: ConjugateGradients) -> Floats | None:
    """Eigenvectors of T whose eigenvalues are far from 1, if they are few enough to eliminate.

    Clusters of levels, such as departments, give one each. They are found by subspace iteration with T + T⁻¹ − 2I.
    """
    remainder = solver.remainder
    for block in costs.SEARCH_BLOCKS:
        if 2 * block > remainder.size or block * remainder.size > costs.MOST_PROBE_NUMBERS / 4:
            return None
        basis = np.random.default_rng(0).standard_normal((remainder.size, block))
        for _ in range(2):
            basis = np.linalg.qr(solver.solve(basis, 1e-2) + remainder.times(basis) - 2 * basis)[0]
        eigenvalues, axes = np.linalg.eigh(basis.T @ remainder.times(basis))
        is_slow = abs(np.log(eigenvalues)) > np.log(costs.SLOW_RATIO)
        if is_slow.mean() < 0.8:
            return basis @ axes[:, is_slow] if is_slow.any() else None
        if remainder.is_explicit:  # Levels that meet few others are slow in very many directions.
            return None
    return None
