"""Solves with the remainder T by deflated conjugate gradients, and Lanczos quadrature of its logarithm."""

import numpy as np
from scipy.linalg import eigh_tridiagonal

from ...support import costs
from ...support.arrays import Floats
from ...support.errors import LimitError
from .remainder import Remainder

MOST_ITERATIONS = 20_000
LEAST_COLUMNS = 8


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
        self.iterations = 0  # In the latest run.

    def project(self, vectors: Floats) -> Floats:
        """Π times `vectors`."""
        return vectors - self.root @ (self._image.T @ vectors)

    def solve(self, vectors: Floats, tolerance: float) -> Floats:
        """T⁻¹ times `vectors`, with residuals of at most `tolerance` times their lengths."""
        coarse = self.root.T @ vectors
        net = vectors - self._image @ coarse
        step = self.columns_per_run
        parts = [self.run(net[:, start : start + step], tolerance)[0] for start in range(0, net.shape[1], step)]
        return self.root @ coarse + self.project(np.hstack(parts)) if parts else net

    @property
    def columns_per_run(self) -> int:
        """Enough to share the reading of the sparse matrices, and few enough for the cache."""
        return int(max(costs.NUMBERS_PER_RUN / self.remainder.size, LEAST_COLUMNS))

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


def mean_logarithm(alpha: Floats, beta: Floats) -> float:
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
