"""V = W⁻¹ + ZΣZ′ for one Σ: the first stage is eliminated exactly, and the remainder stays sparse."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from ...support import costs
from ...support.arrays import Floats
from ..pattern import Pattern
from ..sparse_products import SparseProducts, block_diagonal
from . import conditional
from .cholesky import Cholesky
from .gradients import ConjugateGradients
from .probes import Probes
from .remainder import Remainder
from .traces import SampledPrecisions, exact_precisions

# Of a solve's residual. Quadratic forms have twice as many digits.
TOLERANCE = 1e-7
# Independent sets of probes in a fit: enough to show their own error.
SETS = 8
LEAST_CONDITIONAL_PROBES = 96
MOST_CONDITIONAL_PROBES = 2048


class Solver:
    """The methods of a `Factorisation`, without the batch axis. Vectors are effects × columns."""

    def __init__(self, pattern: Pattern, first: Floats, products: SparseProducts, axes: Floats, sds: Floats) -> None:
        self.pattern = pattern
        self.effort = pattern.effort
        self.remainder = Remainder(pattern, first, products, axes, sds)
        self._first_effects = products.border.shape[0]

    @cached_property
    def gradients(self) -> ConjugateGradients:
        return ConjugateGradients(self.remainder, self.effort.slow)

    @cached_property
    def cholesky(self) -> Cholesky | None:
        return Cholesky(self.effort.fronts, self.remainder.matrix) if self.effort.fronts else None

    @cached_property
    def probes(self) -> Probes:
        return Probes(self.gradients, SETS, self.effort.colours)

    @cached_property
    def sampled(self) -> SampledPrecisions:
        return SampledPrecisions(self.remainder, self.probes, self.pattern.width)

    @cached_property
    def _border_blocks(self) -> Floats:
        """H, the diagonal blocks of B K B′ (levels × width × width), from the Cholesky factor."""
        assert self.cholesky
        rows = self.remainder.border @ self.remainder.scaling
        return self.cholesky.diagonal_blocks(rows, rows, self.remainder.first_cross.shape[-1])

    @property
    def seconds_per_probe(self) -> float:
        """Expected, from the iterations that the fit's own probes took."""
        return (self.probes.iterations + 3) * self.remainder.seconds_per_product

    @property
    def log_determinant(self) -> float:
        return self.remainder.known_log_determinant + (self.cholesky or self.probes).log_determinant

    @property
    def log_determinant_error(self) -> float:
        return 0.0 if self.effort.fronts else self.probes.log_determinant_error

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
        return np.concatenate([first_part, remainder.border.T @ first + remainder.products.later @ later])

    def quadratic_form(self, vectors: Floats) -> Floats:
        with_effects = self.gram_times(vectors)
        return vectors.T @ with_effects - self.solve(with_effects)[1]

    def level_precisions(self) -> list[Floats]:
        if self.effort.exact_traces and self.cholesky:
            return exact_precisions(self.remainder, self.cholesky, self._border_blocks)
        return self.sampled.blocks

    def slope_deviations(self, directions: Floats, weight_changes: Floats | None) -> Floats:
        """Of each set's gradient of the log determinant from their mean (sets × parameters)."""
        in_theta = np.einsum("cij,sij->cs", self.sampled.deviations, directions)
        if weight_changes is None:
            return in_theta
        by_set = self._sampled_leverages[1]
        chunks = conditional.chunks(len(weight_changes), SETS)
        slopes = np.sum([by_set[:, chunk] @ weight_changes[chunk] for chunk in chunks], axis=0)
        slopes[:, : len(directions)] += in_theta
        return slopes - slopes.mean(axis=0)

    def _first_products(self, rows: sparse.csr_array, others: sparse.csr_array) -> Floats:
        """The part of the diagonal of rows · K · others′ that M gives."""
        padded = self.remainder.posterior.copy()
        padded.resize(self.pattern.effects, self.pattern.effects)
        return conditional.sparse_products(rows, padded, others)

    def leverages(self) -> Floats:
        rows = self.pattern.random
        if self.effort.exact_traces:
            return self.conditional_products(rows, None)
        return self._sampled_leverages[0]

    @cached_property
    def _sampled_leverages(self) -> tuple[Floats, Floats]:
        """The estimates, and each set's own sampled part of them (sets × rows), for which few digits will do."""
        rows = self.pattern.random
        by_set = np.zeros((SETS, rows.shape[0]), dtype=np.float32)
        later = conditional.by_sampling(self.remainder, self.probes, rows, rows, by_set)
        return self._first_leverages() + later, by_set

    def _first_leverages(self) -> Floats | float:
        """`_first_products` for Z's own rows, which each have one level of the first stage."""
        if not self.pattern.plan.eliminated:
            return 0.0
        assert self.pattern.summation
        levels, values = self.pattern.summation.first_stage()
        return np.einsum("ri,rij,rj->r", values, self.remainder.first_posterior[levels], values)

    def conditional_products(self, rows: sparse.csr_array, others: sparse.csr_array | None) -> Floats:
        """Exact where that is affordable: from the Cholesky factor's pattern, or by a solve for each row."""
        paired = rows if others is None else others
        later = np.full(rows.shape[0], np.nan)
        if self.cholesky and rows.shape[0] > LEAST_CONDITIONAL_PROBES:
            later = conditional.by_lookup(self.remainder, self.cholesky, self._border_blocks, rows, paired)
        missing = np.flatnonzero(np.isnan(later))
        if len(missing):
            chosen = rows[missing]
            later[missing] = self._off_pattern(chosen, chosen if others is None else others[missing])
        return self._first_products(rows, paired) + (np.maximum(later, 0) if others is None else later)

    def _off_pattern(self, rows: sparse.csr_array, others: sparse.csr_array) -> Floats:
        if self.cholesky:
            seconds = rows.shape[0] * 4 * costs.SOLVE_FLOP * self.cholesky.fronts.offsets[-1]
            if seconds <= max(costs.UNNOTICED_SECONDS, 6 * self.cholesky.fronts.seconds):
                return conditional.by_solves(self.remainder, self.cholesky.solve, rows, others)
        # A precise solve takes about twice a probe's iterations.
        if 2 * rows.shape[0] <= self._conditional_probe_count:
            return conditional.by_solves(self.remainder, self._solve_remainder, rows, others)
        return conditional.by_sampling(self.remainder, self._conditional_probes, rows, others)

    @cached_property
    def _conditional_probe_count(self) -> int:
        affordable = costs.UNNOTICED_SECONDS / self.seconds_per_probe
        return int(np.clip(affordable, LEAST_CONDITIONAL_PROBES, MOST_CONDITIONAL_PROBES))

    @cached_property
    def _conditional_probes(self) -> Probes:
        if self.probes.count >= self._conditional_probe_count:
            return self.probes
        return Probes(self.gradients, self._conditional_probe_count)

    def conditional_blocks(self, rows: sparse.csr_array, sizes: Sequence[int]) -> Iterator[Floats]:
        step = max(int(5 * costs.NUMBERS_PER_CHUNK // self.pattern.effects), 8)
        for start, stop in pairwise(np.cumsum([0, *sizes])):
            own = rows[start:stop]
            parts = [own @ self.modes(own[first : first + step].T.toarray()) for first in range(0, stop - start, step)]
            block = np.hstack(parts) if parts else np.empty((0, 0))
            yield (block + block.T) / 2
