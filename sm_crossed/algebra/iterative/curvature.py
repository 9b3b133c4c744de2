"""The traces tr(V⁻¹VₛV⁻¹Vₜ) of the exact Hessian, from solves with probes."""

from collections.abc import Iterator

import numpy as np

from ...support import costs
from ...support.arrays import Floats
from .solver import SETS, Solver

# A factor's probes times its levels, for the Hessian's traces. Their relative error is at most √(2 / this).
HESSIAN_SAMPLE = 40_000


def probed_trace_products(solver: Solver, directions: Floats) -> Floats:
    """With Q = Z′V⁻¹Z, the trace of Q Eₛ Q Eₜ is sampled over the levels of the smaller of their two factors."""
    stages = solver.pattern.plan.stages
    total = np.zeros((len(directions), len(directions)))
    for index in sorted(range(len(stages)), key=lambda index: -stages[index].nodes):
        own = solver.pattern.parameters_by_stage[index]
        own_directions = directions[own][:, stages[index].own_columns, stages[index].own_columns]
        traces = sum(_probed_traces(solver, index, probes, directions) for probes in _level_probes(solver, index))
        total[own] = np.einsum("sab,tab->st", own_directions, traces)
        total[:, own] = total[own].T
    return (total + total.T) / 2


def _level_probes(solver: Solver, index: int) -> Iterator[Floats]:
    """Chunks of probes (levels × probes) whose outer products sum to about I, and to just that for few levels."""
    stage = solver.pattern.plan.stages[index]
    count = min(max(HESSIAN_SAMPLE // stage.nodes, SETS), stage.nodes)
    random = np.random.default_rng(index)
    signs = random.choice([-1.0, 1.0], (stage.nodes, 1))
    colours = random.permutation(stage.nodes)[:, None] % count
    step = max(int(5 * costs.NUMBERS_PER_CHUNK // (solver.pattern.effects * stage.size)), 1)
    for start in range(0, count, step):
        yield signs * (colours == np.arange(start, min(start + step, count)))


def _probed_traces(solver: Solver, index: int, probes: Floats, directions: Floats) -> Floats:
    """Σ (Az ⊗ eₐ)′ Q (A ⊗ Eₜ) Q (z ⊗ e_b) over the probes z of one stage (parameters × width × width)."""
    pattern = solver.pattern
    width = pattern.plan.stages[index].size
    relation = pattern.relations[index]

    def scores_of(by_level: Floats) -> list[Floats]:
        vectors = np.zeros((pattern.effects, by_level.shape[1] * width))
        vectors[pattern.plan.starts[index] : pattern.plan.starts[index + 1]] = np.kron(by_level, np.eye(width))
        return pattern.by_stage(solver.solve(solver.gram_times(vectors))[0][None])

    right = scores_of(probes)
    left = pattern.related(scores_of(relation.times(probes)) if relation else right)
    traces = np.zeros((len(directions), width, width))
    for stage, one, other in zip(pattern.plan.stages, left, right, strict=True):
        shape = (stage.nodes, stage.size, -1, width)  # The third axis has the probes.
        pairs = np.tensordot(one.reshape(shape), other.reshape(shape), ((0, 2), (0, 2)))
        traces += np.einsum("tij,iajb->tab", directions[:, stage.own_columns, stage.own_columns], pairs)
    return traces
