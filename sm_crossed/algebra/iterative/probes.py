"""Estimates of log|T| and T⁻¹ from random probes, which are the same on every call."""

from collections.abc import Iterator

import numpy as np

from ...support.arrays import Floats, Indices
from ...support.record import record
from .gradients import ConjugateGradients, mean_logarithm

# What may be left of a probe's squared length. The error in a log determinant is less than this.
RESIDUAL_SQUARES = 3e-4


@record
class Sample:
    """Some probes z (effects × columns), with `left` = Π T̃⁻¹ z and `right` = Π z. `sets` has each one's set."""

    probes: Floats
    left: Floats
    right: Floats
    sets: Indices


class Probes:
    """Independent `sets` of probes. A set gives each effect a random sign, and has a probe for each colour.

    Each set's sum of left · right′ is an unbiased estimate of T⁻¹ − U E⁻¹U′. Only pairs of effects that share
    a colour add noise to it, so with a colour for each effect it is exact.
    """

    def __init__(self, solver: ConjugateGradients, sets: int, colours: Indices | None = None, seed: int = 0) -> None:
        size = solver.remainder.size
        self.solver = solver
        self.sets = sets
        self._colours = np.zeros(size, dtype=int) if colours is None else colours
        self._signs = 2 * np.random.default_rng(seed).integers(2, size=(sets, size), dtype=np.int8).T - 1
        palette = np.unique(self._colours)
        self._set_of_probe = np.repeat(np.arange(sets), len(palette))
        self._colour_of_probe = np.tile(palette, sets)
        self.count = len(self._set_of_probe)
        self._solutions: list[tuple[slice, Floats]] = []
        logarithms = np.zeros(sets)
        for start in range(0, self.count, solver.columns_per_run):
            chunk = slice(start, start + solver.columns_per_run)
            probes = self._probes(chunk)
            solutions, alphas, betas = solver.run(probes, (RESIDUAL_SQUARES / size) ** 0.5)
            self._solutions.append((chunk, solutions))
            means = np.array([mean_logarithm(alpha, beta) for alpha, beta in zip(alphas.T, betas.T, strict=True)])
            # z′T̃z/z′z, whose sum is known, follows the logarithm closely: taking it out removes most of the noise.
            linear = 1 / alphas[0]
            np.add.at(logarithms, self._set_of_probe[chunk], (means - linear) * np.count_nonzero(probes, axis=0))
        self.iterations = solver.iterations
        self.log_determinant = solver.known_log_determinant + solver.trace + logarithms.mean()
        # The SD of Student's t allows for the few sets that the error is estimated from.
        sampling = np.sqrt(logarithms.var(ddof=3) / sets)
        self.log_determinant_error = np.hypot(sampling, RESIDUAL_SQUARES)

    def _probes(self, chunk: slice) -> Floats:
        is_own_colour = self._colours[:, None] == self._colour_of_probe[chunk]
        return (self._signs[:, self._set_of_probe[chunk]] * is_own_colour).astype(float, order="C")

    def __iter__(self) -> Iterator[Sample]:
        for chunk, solutions in self._solutions:
            probes = self._probes(chunk)
            yield Sample(probes, self.solver.project(solutions), self.solver.project(probes), self._set_of_probe[chunk])
