"""At an optimum that was found with little effort, decide what more is needed to trust it.

Every decision rests on counts and on the constants in `costs`, never on a clock, so a fit can be repeated exactly.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy import sparse

from ...support import costs
from ...support.arrays import Floats
from ...support.limits import fits_in_memory
from ..cross_products import cross_products
from ..effort import Effort
from ..fronts import Fronts, plan_fronts
from ..pattern import Pattern
from ..sparse_products import SparseProducts, block_diagonal
from .solver import SETS, Solver

# The aims: the estimates' squared sampling errors, in units of their standard errors, and the deviance's error.
LOSS = 0.007**2
DEVIANCE_ERROR = 0.03
# Errors are estimated roughly, so this many times the probes that seem needed are taken.
MARGIN = 1.3
FEW_PROBES = 100
# For the same reason, once probes have been added, this many times the loss is near enough.
SLACK = 1.5
# With this many times too few probes, errors are three times the aims, which is the most that we promise.
BEYOND_REACH = 9
# The search for slow directions: its block's sizes, and how far from 1 an eigenvalue must be, as a ratio.
SEARCH_BLOCKS = (48, 192)
SLOW_RATIO = 1.5


def refined(solver: Solver, loss: float) -> Pattern | None:
    """The pattern with more effort, or None if this is enough, or all that is affordable."""
    effort = solver.effort
    if effort.exact_traces or not np.isfinite(loss):
        return None
    size = solver.remainder.size
    probes = solver.probes.count
    seconds = solver.seconds_per_probe
    # The numbers of probes that would meet the aims, and the most that there is time and memory for.
    for_estimates = probes * loss / LOSS
    if effort.colours is not None and loss < SLACK * LOSS:
        for_estimates = min(for_estimates, probes)
    for_both = max(for_estimates, probes * (solver.log_determinant_error / DEVIANCE_ERROR) ** 2)
    most = min(max(costs.PATIENT_SECONDS / seconds, costs.PATIENT_PROBES), costs.MOST_PROBE_NUMBERS / size)

    # A few more probes are cheaper than a Cholesky factor's inverse, unless all is cheap.
    needs_few_more = probes < for_estimates < FEW_PROBES and probes * seconds > costs.AFFORDABLE_SECONDS / 30
    if not effort.is_refined and not needs_few_more:
        budget = max(costs.AFFORDABLE_SECONDS, SETS * seconds)
        if for_estimates > BEYOND_REACH * most:
            budget = max(budget, costs.LAST_RESORT_SECONDS)
        elif for_both > probes:
            budget = max(budget, min(2 * for_both * seconds, max(costs.PATIENT_SECONDS, most * seconds)))
        exact = _exact_effort(solver, budget, for_estimates > probes)
        if exact:
            return replace(solver.pattern, effort=exact)
        effort = replace(effort, slow=slow_directions(solver) if for_both > probes else None, is_refined=True)
        if effort.slow is not None:
            return replace(solver.pattern, effort=effort)

    # A deviance that is out of reach is not worth the wait: its error is reported.
    wanted = for_both if effort.is_refined and for_both <= BEYOND_REACH * most else for_estimates
    colours = int(min(np.ceil(MARGIN * wanted / SETS), most // SETS, size))
    while not fits_in_memory(2.0 * colours * SETS * size):
        colours //= 2
    if wanted <= probes or colours * SETS < MARGIN * probes:
        return None
    shuffled = np.random.default_rng(0).permutation(size)
    return replace(solver.pattern, effort=replace(effort, colours=shuffled % colours))


def _exact_effort(solver: Solver, most_seconds: float, needs_traces: bool) -> Effort | None:
    products = solver.remainder.products
    fronts = affordable_fronts(solver.pattern, products, most_seconds)
    if fronts is None:
        return None
    traces_seconds = 2 * fronts.seconds + costs.LOOKUP * products.pair_count
    affordable = 2 * most_seconds if needs_traces else costs.AFFORDABLE_SECONDS
    return replace(solver.effort, fronts=fronts, exact_traces=traces_seconds <= affordable, is_refined=True)


def with_cholesky(pattern: Pattern, most_seconds: float) -> Pattern | None:
    """The pattern for an exact fit throughout, if its Cholesky factor takes no longer than that."""
    products = cross_products(pattern).sparse
    assert products is not None
    fronts = affordable_fronts(pattern, products, most_seconds)
    return replace(pattern, effort=Effort(fronts=fronts, exact_traces=True, is_refined=True)) if fronts else None


def affordable_fronts(pattern: Pattern, products: SparseProducts, most_seconds: float) -> Fronts | None:
    """A plan for the remainder's Cholesky factor, unless it would take longer than that, or too much memory."""
    size = products.later.shape[0]
    most_entries = min(products.pair_count + products.later.nnz, float(size) ** 2)
    most_seconds -= 2 * costs.SPARSE_PAIR * products.pair_count
    if most_seconds < 0 or not fits_in_memory(8 * most_entries):
        return None
    graph = _graph(pattern, products)
    most_seconds -= costs.ASSEMBLED_ENTRY * graph.nnz
    fronts = plan_fronts(graph, most_seconds) if most_seconds > 0 else None
    return fronts if fronts and fits_in_memory(fronts.numbers) else None


def _graph(pattern: Pattern, products: SparseProducts) -> sparse.csr_array:
    """True wherever T can be other than zero, whatever Σ is."""
    plan = pattern.plan
    levels = _ones(block_diagonal([np.ones((stage.nodes, stage.size, stage.size)) for stage in plan.later_stages]))
    graph = _ones(products.later) + sparse.block_diag(
        [
            sparse.kron(_ones(relation.precision), np.ones((stage.size, stage.size)))
            if relation
            else sparse.eye_array(stage.nodes * stage.size)
            for stage, relation in zip(plan.later_stages, pattern.relations[plan.eliminated :], strict=True)
        ],
        format="csr",
    )
    graph = levels @ _ones(sparse.csr_array(graph)) @ levels
    if plan.eliminated:
        border = _ones(products.border)
        by_level = sparse.csr_array(
            (border.data, border.indices, border.indptr[:: plan.stages[0].size]),
            (plan.stages[0].nodes, border.shape[1]),
        )
        graph = _with_cliques(graph, by_level @ levels)
    return graph


def _with_cliques(graph: sparse.csr_array, cliques: sparse.csr_array) -> sparse.csr_array:
    """Joins the effects in each row of `cliques`. It takes some effects at a time, so that Ctrl-C is heard."""
    by_effect = cliques.T.tocsr()
    seconds = np.cumsum(costs.GRAPH_ENTRY * (by_effect @ np.diff(cliques.indptr).astype(float)))
    starts = np.unique(seconds // costs.LONGEST_CALL, return_index=True)[1]
    runs = [slice(*ends) for ends in pairwise([*starts, len(seconds)])]
    return sparse.vstack([graph[run] + by_effect[run] @ cliques for run in runs], format="csr")


def _ones(matrix: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array((np.ones(matrix.nnz, dtype=bool), matrix.indices, matrix.indptr), matrix.shape)


def slow_directions(solver: Solver) -> Floats | None:
    """Eigenvectors of T whose eigenvalues are far from 1, if they are few enough to eliminate.

    Clusters of levels, such as departments, give one each. They are found by subspace iteration with T + T⁻¹ − 2I.
    """
    remainder = solver.remainder
    for block in SEARCH_BLOCKS:
        if 2 * block > remainder.size or block * remainder.size > costs.MOST_PROBE_NUMBERS / 4:
            return None
        basis = np.random.default_rng(0).standard_normal((remainder.size, block))
        for _ in range(2):
            basis = np.linalg.qr(solver.gradients.solve(basis, 1e-2) + remainder.times(basis) - 2 * basis)[0]
        eigenvalues, axes = np.linalg.eigh(basis.T @ remainder.times(basis))
        is_slow = abs(np.log(eigenvalues)) > np.log(SLOW_RATIO)
        if is_slow.mean() < 0.8:
            return basis @ axes[:, is_slow] if is_slow.any() else None
        if remainder.is_explicit:  # Levels that meet few others are slow in very many directions.
            return None
    return None
