"""At an optimum that was found with little effort, decide what more is needed to trust it.

Every decision rests on counts and on the constants in `costs`, never on a clock, so a fit can be repeated exactly.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from ...support import costs
from ...support.arrays import Floats, Indices
from ...support.limits import fits_in_memory
from ..effort import Effort
from ..fronts import Fronts, plan_fronts
from ..pattern import Pattern
from ..sparse_products import SparseProducts, block_diagonal
from .remainder import Remainder
from .solver import SETS, Solver

# The aims: the estimates' squared sampling errors, in units of their standard errors, and the deviance's error.
LOSS = 0.007**2
DEVIANCE_ERROR = 0.03
# The most that one refinement multiplies the probes by.
MODERATE = 12
# The search for slow directions: its block's sizes, and how far from 1 an eigenvalue must be, as a ratio.
SEARCH_BLOCKS = (48, 192)
SLOW_RATIO = 1.5
COLOURING_SWEEPS = 10


def refined(solver: Solver, loss: float) -> Pattern | None:
    """The pattern with more effort, or None if this is enough, or all that is affordable."""
    effort = solver.effort
    if effort.exact_traces or not np.isfinite(loss):
        return None
    # How many times the present probes would meet the aims.
    for_loss = loss / LOSS
    for_both = max(for_loss, (solver.log_determinant_error / DEVIANCE_ERROR) ** 2)
    probing = solver.probes.count * solver.seconds_per_probe
    most_seconds = max(costs.PATIENT_SECONDS, costs.PATIENT_PROBINGS * probing)
    # Moderately more probes are cheaper than a Cholesky factor's inverse, unless all is cheap.
    is_moderate = effort.colours is None and 1 < for_loss < MODERATE and probing > costs.AFFORDABLE_SECONDS / 30
    if not effort.is_refined and not is_moderate:
        needed = 0 if for_both <= 1 else min(2 * for_both * probing, most_seconds)
        found = _exact_effort(solver, max(costs.AFFORDABLE_SECONDS, probing, needed), for_loss > 1)
        if found is not None:
            return replace(solver.pattern, effort=found)
        effort = replace(effort, slow=slow_directions(solver) if for_both > 1 else None, is_refined=True)
        if effort.slow is not None:
            return replace(solver.pattern, effort=effort)
    most_probes = min(most_seconds / solver.seconds_per_probe, costs.MOST_PROBE_NUMBERS / solver.remainder.size)
    # A deviance that is out of reach is not worth the wait: its error is reported.
    is_in_reach = effort.is_refined and for_both * solver.probes.count <= 4 * most_probes
    multiple = for_both if is_in_reach else for_loss
    present = solver.probes.count // SETS
    # Colours often do far better than their number promises, so they are added by stages.
    count = int(min(np.ceil(1.3 * multiple * present), MODERATE * present, most_probes // SETS, solver.remainder.size))
    if multiple <= 1 or count < 1.3 * present:
        return None
    return replace(solver.pattern, effort=replace(effort, colours=colouring(solver.remainder, count)))


def _exact_effort(solver: Solver, most_seconds: float, needs_traces: bool) -> Effort | None:
    products = solver.remainder.products
    fronts = affordable_fronts(solver.pattern, products, most_seconds)
    if fronts is None:
        return None
    traces_seconds = 2 * fronts.seconds + costs.LOOKUP * products.pair_count
    affordable = 2 * most_seconds if needs_traces else costs.AFFORDABLE_SECONDS
    return replace(solver.effort, fronts=fronts, exact_traces=traces_seconds <= affordable, is_refined=True)


def affordable_fronts(pattern: Pattern, products: SparseProducts, most_seconds: float) -> Fronts | None:
    """A plan for the remainder's Cholesky factor, unless it would take longer than that, or too much memory."""
    size = products.later.shape[0]
    entries = min(products.pair_count + products.later.nnz, float(size) ** 2)
    forming = 2 * costs.SPARSE_PAIR * products.pair_count + costs.ASSEMBLED_ENTRY * entries
    if forming > most_seconds or not fits_in_memory(8 * entries):
        return None
    fronts = plan_fronts(_graph(pattern, products), most_seconds - forming)
    return fronts if fronts and fits_in_memory(fronts.numbers) else None


def _graph(pattern: Pattern, products: SparseProducts) -> sparse.csr_array:
    """Positive wherever T can be other than zero, whatever Σ is."""
    plan = pattern.plan
    levels = block_diagonal([np.ones((stage.nodes, stage.size, stage.size)) for stage in plan.later_stages])
    graph = _ones(products.later) + sparse.block_diag(
        [
            sparse.kron(_ones(relation.precision), np.ones((stage.size, stage.size)))
            if relation
            else sparse.eye_array(stage.nodes * stage.size)
            for stage, relation in zip(plan.later_stages, pattern.relations[plan.eliminated :], strict=True)
        ],
        format="csr",
    )
    if plan.eliminated:
        border = _ones(products.border)
        by_level = sparse.csr_array(
            (border.data, border.indices, border.indptr[:: plan.stages[0].size]),
            (plan.stages[0].nodes, border.shape[1]),
        )
        graph = graph + by_level.T @ by_level
    return sparse.csr_array(levels @ graph @ levels if levels.nnz > levels.shape[0] else graph)


def _ones(matrix: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array((np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape)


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


def colouring(remainder: Remainder, count: int) -> Indices:
    """A colour for each effect, such that near neighbours seldom share one. Random, where T is not at hand."""
    random = np.random.default_rng(0)
    colours = random.permutation(remainder.size) % count
    if not remainder.is_explicit or count == remainder.size:
        return colours
    strengths = sparse.triu(remainder.matrix, 1, format="csr").power(2)
    strengths = sparse.csr_array(strengths + strengths.T).astype(np.float32)
    for _ in range(COLOURING_SWEEPS):
        # How much of each colour an effect meets within three steps (effects × colours).
        met = np.zeros((remainder.size, count), dtype=np.float32)
        for _ in range(3):
            met[np.arange(remainder.size), colours] += 1
            met = strengths @ met
        moving = np.flatnonzero(random.random(remainder.size) < 0.4)
        colours[moving] = (met[moving] + 1e-12 * random.random((len(moving), count), dtype=np.float32)).argmin(axis=1)
    # No colour may fall out of use, or the next refinement would ask for the same number again.
    unused = np.setdiff1d(np.arange(count), colours)
    return colours if not len(unused) else random.permutation(remainder.size) % count
