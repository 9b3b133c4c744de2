"""V = W⁻¹ + ZΣZ′ factorised iteratively: the first stage is eliminated exactly, and the remainder stays sparse.

At an optimum, `refined` decides what more effort is needed. It reads no clock, so a fit can be repeated exactly.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from ...covariance import spectrum
from ...support import Floats, costs, fits_in_memory
from ...support.blocks import block_diagonal, chunks
from ..cholesky.factor import ChainCholesky, Cholesky
from ..cholesky.fronts import ChainFronts, affordable_fronts
from ..pattern import Effort, Pattern
from ..sparse_products import SparseProducts
from . import inverse
from .remainder import SETS, ConjugateGradients, Probes, Remainder

# Of a solve's residual. Quadratic forms have twice as many digits.
TOLERANCE = 1e-7
# What the solves' tolerances leave in a sampled log determinant, as it varies with Σ.
SOLVE_NOISE = 2e-4
# Relative to Σ and its sampling noise.
DIFFERENCE = 3e-7
CENTRAL_DIFFERENCE = 1e-5
# A factor's probes times its levels, for the Hessian's traces. Their relative error is at most √(2 / this).
HESSIAN_SAMPLE = 40_000
# The aims: the estimates' squared sampling errors, in units of their standard errors, and the deviance's error.
LOSS = 0.007**2
DEVIANCE_ERROR = 0.03
# Errors are estimated roughly, so this many times the probes that seem needed are taken.
MARGIN = 1.3
# For the same reason, once probes have been added, this many times the loss is near enough.
SLACK = 1.5
# With this many times too few probes, errors are three times the aims, which is the most that we promise.
BEYOND_REACH = 9


class Solver:
    """The methods of a `Factorisation`, without the batch axis. Vectors are effects × columns."""

    def __init__(self, pattern: Pattern, products: SparseProducts, axes: Floats, sds: Floats) -> None:
        self.pattern = pattern
        self.effort = pattern.effort
        self.remainder = Remainder(pattern, products, axes, sds)
        self._first_effects = products.border.shape[0]

    @cached_property
    def gradients(self) -> ConjugateGradients:
        return ConjugateGradients(self.remainder, self.effort.slow)

    @cached_property
    def cholesky(self) -> Cholesky | None:
        method = ChainCholesky if isinstance(self.effort.fronts, ChainFronts) else Cholesky
        return method(self.effort.fronts, self.remainder.matrix) if self.effort.fronts else None

    @cached_property
    def probes(self) -> Probes:
        return Probes(self.gradients, SETS, self.effort.colours)

    @cached_property
    def sampled(self) -> inverse.SampledPrecisions:
        return inverse.SampledPrecisions(self.remainder, self.probes, self.pattern.width)

    @cached_property
    def _border_blocks(self) -> Floats:
        """H, the diagonal blocks of B K B′ (levels × width × width), from the Cholesky factor."""
        assert self.cholesky
        rows = self.remainder.border @ self.remainder.scaling
        return self.cholesky.diagonal_blocks(rows, rows, self.remainder.first_cross.shape[-1])

    def _solve_remainder(self, vectors: Floats) -> Floats:
        if self.effort.exact_traces and self.cholesky:
            return self.cholesky.solve(vectors)
        # A relation's large eigenvalues magnify what error is left in the scores.
        return self.gradients.solve(vectors, TOLERANCE / 100 if any(self.remainder.relations) else TOLERANCE)

    def _forward(self, with_effects: Floats) -> tuple[Floats, Floats]:
        """The first stage's modes if the later effects were zero, and the later part net of the first stage."""
        first_modes = self.remainder.posterior @ with_effects[: self._first_effects]
        return first_modes, with_effects[self._first_effects :] - self.remainder.border.T @ first_modes

    def modes(self, with_effects: Floats) -> Floats:
        first_modes, net = self._forward(with_effects)
        modes = self.remainder.effects(self._solve_remainder(self.remainder.transposed_scaling @ net))
        modes[: self._first_effects] += first_modes
        return modes

    def solve(self, with_effects: Floats) -> tuple[Floats, Floats]:
        """The scores and the explained part. The solve's own residual corrects both."""
        remainder = self.remainder
        first = with_effects[: self._first_effects]
        first_modes, net = self._forward(with_effects)
        scaled = remainder.transposed_scaling @ net
        solution = self._solve_remainder(scaled)
        later_modes = remainder.scaling @ solution
        through_border = remainder.border @ later_modes
        unexplained = net - remainder.net_times(later_modes, through_border)
        residual = remainder.transposed_scaling @ unexplained - remainder.prior @ solution
        first_scores = block_diagonal([remainder.first_shrinkage]) @ (first - through_border)
        later_scores = unexplained - remainder.own @ (remainder.scaling @ residual)
        explained = first.T @ first_modes + scaled.T @ solution + solution.T @ residual
        return np.concatenate([first_scores, later_scores]), (explained + explained.T) / 2

    def gram_times(self, vectors: Floats) -> Floats:
        """Z′WZ times `vectors`."""
        remainder = self.remainder
        first, later = np.split(vectors, [self._first_effects])
        first_part = block_diagonal([remainder.first_cross]) @ first + remainder.border @ later
        return np.concatenate([first_part, remainder.border.T @ first + remainder.later @ later])

    def level_precisions(self) -> list[Floats]:
        if self.effort.exact_traces and self.cholesky:
            return inverse.exact_precisions(self.remainder, self.cholesky, self._border_blocks)
        return self.sampled.blocks

    def slope_deviations(self, directions: Floats, weight_changes: Floats | None) -> Floats:
        """Of each set's gradient of the log determinant from their mean (sets × parameters)."""
        in_theta = np.einsum("cij,sij->cs", self.sampled.deviations, directions)
        if weight_changes is None:
            return in_theta
        by_set = self._sampled_leverages[1]
        parts = [by_set[:, chunk] @ weight_changes[chunk] for chunk in chunks(len(weight_changes), SETS)]
        slopes = np.sum(parts, axis=0)
        slopes[:, : len(directions)] += in_theta
        return slopes - slopes.mean(axis=0)

    def _first_products(self, rows: sparse.csr_array, others: sparse.csr_array) -> Floats:
        """The part of the diagonal of rows · K · others′ that M gives."""
        padded = self.remainder.posterior.copy()
        padded.resize(self.pattern.effects, self.pattern.effects)
        return inverse.row_products(rows, padded, others)

    def leverages(self) -> Floats:
        """zᵢ′Kzᵢ for each row of Z. Single ones may be noisy, but their weighted sums are unbiased."""
        if self.effort.exact_traces:
            return self.conditional_products(self.pattern.random, None)
        return self._sampled_leverages[0]

    @cached_property
    def _sampled_leverages(self) -> tuple[Floats, Floats]:
        """The estimates, and each set's own sampled part of them (sets × rows), for which few digits will do."""
        rows = self.pattern.random
        by_set = np.zeros((SETS, rows.shape[0]), dtype=np.float32)
        later = inverse.by_sampling(self.remainder, self.probes, rows, rows, by_set)
        return self._first_products(rows, rows) + later, by_set

    def conditional_products(self, rows: sparse.csr_array, others: sparse.csr_array | None) -> Floats:
        """Exact where that is affordable: from the Cholesky factor's pattern, or by a solve for each row."""
        paired = rows if others is None else others
        later = np.full(rows.shape[0], np.nan)
        if self.cholesky and rows.shape[0] > costs.LEAST_CONDITIONAL_PROBES:
            later = inverse.by_lookup(self.remainder, self.cholesky, self._border_blocks, rows, paired)
        missing = np.flatnonzero(np.isnan(later))
        if len(missing):
            chosen = rows[missing]
            later[missing] = self._off_pattern(chosen, chosen if others is None else others[missing])
        return self._first_products(rows, paired) + (np.maximum(later, 0) if others is None else later)

    def _off_pattern(self, rows: sparse.csr_array, others: sparse.csr_array) -> Floats:
        if self.cholesky:
            seconds = rows.shape[0] * 4 * costs.SOLVE_FLOP * self.cholesky.fronts.offsets[-1]
            if seconds <= max(costs.UNNOTICED_SECONDS, 6 * self.cholesky.fronts.seconds):
                return inverse.by_solves(self.remainder, self.cholesky.solve, rows, others)
        # A precise solve takes about twice a probe's iterations.
        if 2 * rows.shape[0] <= self._conditional_probe_count:
            return inverse.by_solves(self.remainder, self._solve_remainder, rows, others)
        return inverse.by_sampling(self.remainder, self._conditional_probes, rows, others)

    @cached_property
    def _conditional_probe_count(self) -> int:
        affordable = costs.UNNOTICED_SECONDS / self.probes.seconds_each
        return int(np.clip(affordable, costs.LEAST_CONDITIONAL_PROBES, costs.MOST_CONDITIONAL_PROBES))

    @cached_property
    def _conditional_probes(self) -> Probes:
        if self.probes.count >= self._conditional_probe_count:
            return self.probes
        return Probes(self.gradients, self._conditional_probe_count)


class Iterative:
    """The iterative `Factorisation`. Its models are too large to share a pass, so a batch is a list of solvers."""

    def __init__(self, pattern: Pattern, products: SparseProducts, axes: Floats, sds: Floats) -> None:
        self._pattern = pattern
        self._products = products
        self.solvers = [Solver(pattern, products, *member) for member in zip(axes, sds, strict=True)]

    @cached_property
    def log_determinant(self) -> Floats:
        known = np.array([solver.remainder.known_log_determinant for solver in self.solvers])
        return known + [(solver.cholesky or solver.probes).log_determinant for solver in self.solvers]

    @cached_property
    def log_determinant_error(self) -> Floats:
        if self._pattern.effort.fronts:
            return np.zeros(len(self.solvers))
        return np.array([solver.probes.log_determinant_error for solver in self.solvers])

    def _members(self, arrays: Floats) -> Iterator[tuple[Solver, Floats]]:
        """Each solver with its array. Either side may have one member for the whole batch."""
        for index in range(max(len(self.solvers), len(arrays))):
            yield self.solvers[index % len(self.solvers)], arrays[index % len(arrays)]

    def solve(self, with_effects: Sequence[Floats]) -> tuple[list[Floats], Floats]:
        found = [solver.solve(vectors) for solver, vectors in self._members(self._pattern.joined(with_effects))]
        scores, explained = map(np.array, zip(*found, strict=True))
        return self._pattern.by_stage(scores), explained

    def modes(self, with_effects: Floats) -> Floats:
        return np.array([solver.modes(vectors) for solver, vectors in self._members(with_effects)])

    def quadratic_form(self, vectors: Sequence[Floats]) -> Floats:
        whole = np.zeros((len(vectors[0]), self._pattern.effects, vectors[-1].shape[-1]))
        for part, given in zip(self._pattern.by_stage(whole), vectors, strict=True):
            part[..., : given.shape[-1]] = given
        with_effects = np.array([self.solvers[0].gram_times(own) for own in whole])
        return whole.mT @ with_effects - self.solve(self._pattern.by_stage(with_effects))[1]

    def level_precisions(self) -> list[Floats]:
        found = [solver.level_precisions() for solver in self.solvers]
        return [np.array(blocks) for blocks in zip(*found, strict=True)]

    def trace_products(self, directions: Floats) -> Floats:
        is_quick = self._pattern.effort.is_exact_within(costs.UNNOTICED_SECONDS / (directions.shape[1] + 1))
        if is_quick and not self._pattern.series:
            return self.determinant_bends(directions)
        return np.array([_probed_trace_products(solver, own) for solver, own in self._members(directions)])

    def determinant_bends(self, directions: Floats) -> Floats:
        """Minus the Hessian of the log determinant, which is `trace_products` unless the model has a series."""
        covariances = [solver.remainder.covariance for solver in self.solvers]
        return np.array([self._differenced(*member) for member in zip(covariances, directions, strict=True)])

    def _differenced(self, covariance: Floats, directions: Floats) -> Floats:
        """To about five digits, from differences of the exact gradient."""
        pattern = self._pattern
        difference = CENTRAL_DIFFERENCE if pattern.series else DIFFERENCE
        scale = covariance.copy()
        inside = covariance.copy()  # So that no step leaves the positive definite matrices.
        for term in pattern.terms:
            own = term.columns, term.columns
            if term in pattern.series:  # Its r is a ratio of entries, so steps must be in proportion to those.
                scale[own] += 1e-3 * covariance[own][0, 0] * term.structure.identity
            else:
                scale[own] += term.noise * term.structure.identity
                inside[own] += 2 * difference * term.noise * term.structure.identity
        steps = difference / np.maximum(np.linalg.norm(np.linalg.solve(scale, directions), axis=(1, 2)), 1e-100)

        def gradient(at: Floats) -> Floats:
            axes = np.zeros(at.shape)
            sds = np.empty(len(at))
            for term in pattern.terms:
                axes[term.columns, term.columns], sds[term.columns] = spectrum(at[term.columns, term.columns])
            blocks = Solver(pattern, self._products, axes, sds).level_precisions()
            return pattern.level_sums([own[None] for own in blocks])[0]

        moves = steps[:, None, None] * directions
        after = np.array([gradient(inside + move) for move in moves])
        if pattern.series:  # Where σ² tends to zero, the Hessian is a small difference and needs more digits.
            changes = (np.array([gradient(inside - move) for move in moves]) - after) / 2
        else:
            changes = gradient(inside) - after
        traces = np.einsum("sij,tij->st", changes, directions) / steps[:, None]
        return (traces + traces.T) / 2

    def conditional_products(self, rows: sparse.csr_array, others: sparse.csr_array | None = None) -> Floats:
        return self.solvers[0].conditional_products(rows, others)

    def conditional_blocks(self, rows: sparse.csr_array, sizes: Sequence[int]) -> Iterator[Floats]:
        modes = self.solvers[0].modes
        step = max(int(5 * costs.NUMBERS_PER_CHUNK // self._pattern.effects), 8)
        for start, stop in pairwise(np.cumsum([0, *sizes])):
            own = rows[start:stop]
            parts = [own @ modes(own[first : first + step].T.toarray()) for first in range(0, stop - start, step)]
            block = np.hstack(parts) if parts else np.empty((0, 0))
            yield (block + block.T) / 2

    def sampling_loss(self, directions: Floats, information: Floats, weight_changes: Floats | None = None) -> Floats:
        losses = np.zeros(len(self.solvers))
        for index, solver in enumerate(self.solvers):
            if not solver.effort.exact_traces:
                changes = None if weight_changes is None else weight_changes[index]
                losses[index] = _loss(solver.slope_deviations(directions[index], changes), information[index])
        return losses

    def noise(self, loss: Floats) -> Floats:
        # A step of δ standard errors gains δ², and a gradient that is e of them off misjudges that by 2eδ.
        floor = self._pattern.tolerance if self._pattern.effort.exact_traces else SOLVE_NOISE
        return floor + 2 * loss

    def refined(self, loss: Floats) -> Pattern | None:
        is_final = self._pattern.effort.exact_traces or not np.isfinite(loss[0])
        return None if is_final else refined(self._pattern, self.solvers[0].probes, loss[0])


def _loss(deviations: Floats, information: Floats) -> float:
    """g′H⁻¹g / 2 for the error g of a mean gradient, from each set's `deviations` (sets × parameters) about it."""
    if not np.isfinite(deviations.sum() + information.sum()):
        return np.nan
    units = np.sqrt(abs(information.diagonal())) + 1e-100
    curvatures, axes = np.linalg.eigh(information / np.outer(units, units))
    is_determined = abs(curvatures) > 1e-10
    squares = (deviations / units @ axes[:, is_determined]) ** 2 / abs(curvatures[is_determined])
    sets = len(deviations)
    return float(squares.sum()) / (2 * sets * (sets - 1))


def _probed_trace_products(solver: Solver, directions: Floats) -> Floats:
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
    covariance = solver.remainder.covariance[None]
    vectors = np.zeros((1, pattern.effects, probes.shape[1] * width))
    vectors[0, pattern.plan.starts[index] : pattern.plan.starts[index + 1]] = np.kron(probes, np.eye(width))

    def scores() -> list[Floats]:
        return pattern.by_stage(solver.solve(solver.gram_times(vectors[0]))[0][None])

    right = left = scores()
    if pattern.relations[index]:  # For a series, both M₀z and M₁z must be in the effect that the rows have.
        related = pattern.related(pattern.by_stage(vectors), covariance)[index]
        turned = related.reshape(len(probes), width, -1, width).swapaxes(1, 3)
        pattern.by_stage(vectors)[index][...] = turned.reshape(related.shape)
        left = scores()
    left = list(pattern.related(left, covariance))
    traces = np.zeros((len(directions), width, width))
    for stage, one, other in zip(pattern.plan.stages, left, right, strict=True):
        shape = (stage.nodes, stage.size, -1, width)  # The third axis has the probes.
        pairs = np.tensordot(one.reshape(shape), other.reshape(shape), ((0, 2), (0, 2)))
        traces += np.einsum("tij,iajb->tab", directions[:, stage.own_columns, stage.own_columns], pairs)
    return traces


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
