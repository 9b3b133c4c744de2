"""Conjugate gradients solve with the remainder T, and on fixed random probes they estimate log|T| and T⁻¹."""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import eigh_tridiagonal

from ...support import costs
from ...support.blocks import runs
from ...support.errors import LimitError
from ...support.types import Floats, Indices, record
from .remainder import Remainder

MOST_ITERATIONS = 20_000
# What may be left of a probe's squared length. The error in a log determinant is less than this.
RESIDUAL_SQUARES = 3e-4
# Independent sets of probes in a fit: enough to show their own error.
SETS = 8


class ConjugateGradients:
    """T with a few slow directions U eliminated exactly, which leaves T̃ = T − TU E⁻¹U′T + UU′, where E = U′TU.

    For any orthonormal U, log|T| = log|E| + log|T̃| and T⁻¹ = U E⁻¹U′ + Π T̃⁻¹ Π′, with Π = I − U E⁻¹U′T.
    """

    def __init__(self, remainder: Remainder, slow: Floats | None) -> None:
        """`slow` has directions (effects × columns) to eliminate beside the remainder's constants."""
        self.remainder = remainder
        directions = remainder.constants() if slow is None else np.hstack([remainder.constants(), slow])
        basis = np.linalg.qr(np.nan_to_num(directions))[0]
        image = remainder.times(basis)
        eigenvalues, axes = np.linalg.eigh(np.nan_to_num(basis.T @ image))
        eigenvalues[eigenvalues <= 0] = np.nan
        self.basis = basis @ axes  # U, turned so that E is diagonal.
        self.root = self.basis / np.sqrt(eigenvalues)  # U E^(−1/2)
        self._image = image @ axes / np.sqrt(eigenvalues)  # T U E^(−1/2)
        self._both = np.hstack([self.basis, self._image])
        self._signs = np.repeat([1.0, -1.0], len(eigenvalues))[:, None]
        self.known_log_determinant = float(np.log(eigenvalues).sum())
        # The mean eigenvalue of T is 1.
        self.trace = remainder.size + len(eigenvalues) - float(np.vdot(self._image, self._image))
        self.columns_per_run = int(max(costs.NUMBERS_PER_RUN / remainder.size, costs.LEAST_COLUMNS))
        self.iterations = 0  # In the latest run.

    def project(self, vectors: Floats) -> Floats:
        """Π times `vectors`."""
        return vectors - self.root @ (self._image.T @ vectors)

    def solve(self, vectors: Floats, tolerance: float) -> Floats:
        """T⁻¹ times `vectors`, with residuals of at most `tolerance` times their lengths."""
        coarse = self.root.T @ vectors
        net = vectors - self._image @ coarse
        parts = [self.run(net[:, chunk], tolerance)[0] for chunk in runs(net.shape[1], self.columns_per_run)]
        return self.root @ coarse + self.project(np.hstack(parts)) if parts else net

    def run(self, vectors: Floats, tolerance: float) -> tuple[Floats, Floats, Floats]:
        """T̃⁻¹ times `vectors`, and the method's coefficients α and β (iterations × columns).

        α is zero once a column has converged. Everything is NaN if T is not positive definite.
        """
        solution = np.zeros(vectors.shape)
        residual = np.array(vectors, order="C")
        direction = residual.copy()
        squares = _inner(residual, residual)
        target = tolerance**2 * squares
        alphas: list[Floats] = []
        betas: list[Floats] = []
        while (active := squares > target).any():
            if len(alphas) == MOST_ITERATIONS:
                raise LimitError("The iterative solver makes no progress on this design. Try solver='exact'.")
            image = self.remainder.times(direction)
            image += self._both @ (self._signs * (self._both.T @ direction))
            curvature = np.where(active, _inner(direction, image), 1)
            alpha = active * squares / np.where(curvature > 0, curvature, np.nan)
            image *= alpha
            residual -= image
            solution += np.multiply(direction, alpha, out=image)
            earlier = np.where(active, squares, np.inf)
            squares = _inner(residual, residual)
            beta = squares / earlier
            direction *= beta
            direction += residual
            alphas.append(alpha)
            betas.append(beta)
        self.iterations = len(alphas)
        solution[:, np.isnan(squares)] = np.nan
        shape = (len(alphas), vectors.shape[1])
        return solution, np.reshape(alphas, shape), np.reshape(betas, shape)


def _inner(left: Floats, right: Floats) -> Floats:
    return np.einsum("ij,ij->j", left, right)


def _mean_logarithm(alpha: Floats, beta: Floats) -> float:
    """z′ log(T̃) z / z′z, from one column's coefficients, which are those of the Lanczos matrix in another form."""
    if not len(alpha) or np.isnan(alpha).any():
        return np.nan
    count = np.count_nonzero(alpha)
    alpha = alpha[:count]
    beta = beta[: count - 1]
    main = 1 / alpha
    main[1:] += beta / alpha[:-1]
    nodes, vectors = eigh_tridiagonal(main, np.sqrt(beta) / alpha[:-1], check_finite=False)
    return float(vectors[0] ** 2 @ np.log(nodes))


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
        for chunk in runs(self.count, solver.columns_per_run):
            probes = self._probes(chunk)
            solutions, alphas, betas = solver.run(probes, (RESIDUAL_SQUARES / size) ** 0.5)
            self._solutions.append((chunk, solutions))
            means = np.array([_mean_logarithm(alpha, beta) for alpha, beta in zip(alphas.T, betas.T, strict=True)])
            # z′T̃z/z′z, whose sum is known, follows the logarithm closely: taking it out removes most of the noise.
            linear = 1 / alphas[0]
            np.add.at(logarithms, self._set_of_probe[chunk], (means - linear) * np.count_nonzero(probes, axis=0))
        self.seconds_each = (solver.iterations + 3) * solver.remainder.seconds_per_product  # Expected, for one probe.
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
