"""The iterative `Factorisation`. Its models are too large to share a pass, so a batch is a list of solvers."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from ...covariance import spectrum
from ...support import costs
from ...support.arrays import Floats
from ..pattern import Pattern
from ..sparse_products import SparseProducts
from .curvature import probed_trace_products
from .refinement import refined
from .solver import Solver

# What the solves' tolerances leave in a sampled log determinant, as it varies with Σ.
SOLVE_NOISE = 2e-4
# Relative to Σ and its sampling noise.
DIFFERENCE = 3e-7


class Iterative:
    """`Factorisation` describes the methods."""

    def __init__(self, pattern: Pattern, first: Floats, products: SparseProducts, axes: Floats, sds: Floats) -> None:
        self._pattern = pattern
        self._first = first
        self._products = products
        self._covariance = axes * sds[:, None] ** 2 @ axes.mT
        self.solvers = [Solver(pattern, first, products, *member) for member in zip(axes, sds, strict=True)]

    @cached_property
    def log_determinant(self) -> Floats:
        return np.array([solver.log_determinant for solver in self.solvers])

    @cached_property
    def log_determinant_error(self) -> Floats:
        return np.array([solver.log_determinant_error for solver in self.solvers])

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
        return np.array([solver.quadratic_form(own) for solver, own in self._members(whole)])

    def level_precisions(self) -> list[Floats]:
        found = [solver.level_precisions() for solver in self.solvers]
        return [np.array(blocks) for blocks in zip(*found, strict=True)]

    def trace_products(self, directions: Floats) -> Floats:
        if self._pattern.effort.is_exact_within(costs.UNNOTICED_SECONDS / (directions.shape[1] + 1)):
            return np.array([self._differenced(*member) for member in zip(self._covariance, directions, strict=True)])
        return np.array([probed_trace_products(solver, own) for solver, own in self._members(directions)])

    def _differenced(self, covariance: Floats, directions: Floats) -> Floats:
        """Minus the Hessian of the log determinant, to about five digits, from differences of its exact gradient."""
        pattern = self._pattern
        scale = covariance + pattern.by_term(covariance[None], lambda term, _: term.noise * term.structure.identity)[0]
        sizes = np.linalg.norm(np.linalg.solve(scale, directions), axis=(1, 2))
        steps = DIFFERENCE / np.maximum(sizes, 1e-100)
        inside = covariance + 2 * DIFFERENCE * scale  # So that no step leaves the positive definite matrices.

        def gradient(at: Floats) -> Floats:
            axes = np.zeros(at.shape)
            sds = np.empty(len(at))
            for term in pattern.terms:
                axes[term.columns, term.columns], sds[term.columns] = spectrum(at[term.columns, term.columns])
            blocks = Solver(pattern, self._first, self._products, axes, sds).level_precisions()
            return pattern.level_sums([own[None] for own in blocks])[0]

        base = gradient(inside)
        changes = [(base - gradient(inside + step * one)) / step for step, one in zip(steps, directions, strict=True)]
        traces = np.einsum("sij,tij->st", np.array(changes), directions)
        return (traces + traces.T) / 2

    def leverages(self) -> Floats:
        return np.array([solver.leverages() for solver in self.solvers])

    def conditional_products(self, rows: sparse.csr_array, others: sparse.csr_array | None = None) -> Floats:
        return self.solvers[0].conditional_products(rows, others)

    def conditional_blocks(self, rows: sparse.csr_array, sizes: Sequence[int]) -> Iterator[Floats]:
        return self.solvers[0].conditional_blocks(rows, sizes)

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
        return refined(self.solvers[0], loss[0])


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
