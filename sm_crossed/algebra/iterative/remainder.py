"""The remainder T: what is left of Σ⁻¹ + Z′WZ once the first stage is eliminated, with each level's own block as I.

Conjugate gradients solve with it, and on fixed random probes they estimate log|T| and T⁻¹.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import eigh_tridiagonal

from ...support import Floats, Indices, LimitError, costs
from ...support.blocks import add_identity, block_diagonal, diagonal, product, runs
from ..pattern import Pattern
from ..sparse_products import SparseProducts
from ..staged.elimination import eliminate

MOST_ITERATIONS = 20_000
# What may be left of a probe's squared length. The error in a log determinant is less than this.
RESIDUAL_SQUARES = 3e-4
# Independent sets of probes in a fit: enough to show their own error.
SETS = 8


class Remainder:
    """The operator T = L⁻¹(Q + Λ′RΛ)L⁻ᵀ, for one Σ = ΛΛ′.

    R = C − B′MB is the later effects' cross-products net of the first stage, and Q is the identity, or the precision
    among related levels. L is the Cholesky factor of the diagonal blocks. With `scaling` F = ΛL⁻ᵀ, the later
    effects' part of K is F T⁻¹ F′. Vectors are effects × columns, with no batch axis.
    """

    def __init__(self, pattern: Pattern, products: SparseProducts, axes: Floats, sds: Floats) -> None:
        self.plan = pattern.plan
        self.products = products
        self.border, self.later = products.border, products.later
        self.size = products.later.shape[0]
        # The part of log|I + ΣZ′WZ| that is not log|T|.
        self.known_log_determinant = 0.0
        # D, M and N for the first stage (levels × width × width), which stay empty if it is not eliminated.
        self.first_cross = self.first_posterior = self.first_shrinkage = products.first
        if self.plan.eliminated:
            pivot = eliminate(self.plan.stages[0], products.first[None], None, axes[None], sds[None])
            self.first_posterior = pivot.posterior[0]
            self.first_shrinkage = pivot.shrinkage[0]
            self.known_log_determinant += pivot.log_determinant[0]
        self.posterior = block_diagonal([self.first_posterior])  # M

        self.covariance = covariance = axes * sds**2 @ axes.T
        pairs = zip(self.plan.later_stages, pattern.relations[self.plan.eliminated :], strict=True)
        self.relations = [own and own.at(covariance[stage.own_columns, stage.own_columns]) for stage, own in pairs]
        for term in pattern.series:  # Its second effect is in no row, and so may as well be independent of the first.
            axes, sds = axes.copy(), sds.copy()
            axes[term.columns, term.columns] = np.eye(2)
            sds[term.columns] = np.sqrt(covariance.diagonal()[term.columns])
        self.sds = sds
        root = axes * sds
        inverse_root = axes / sds  # Λ⁻ᵀ
        if not pattern.effort.exact_traces:
            # A probe must mean the same at nearby Σ, and the principal axes can flip or swap.
            root = root @ axes.T
            inverse_root = inverse_root @ axes.T
        # Each of these has a stack of blocks (levels × width × width) for each later stage.
        self.own_blocks = self._net_blocks()  # of R
        self.whitening: list[Floats] = []  # L⁻ᵀ
        self.scaling_blocks: list[Floats] = []  # F
        self.score_blocks: list[Floats] = []  # Σ⁻¹F
        for stage, cross, relation in zip(self.plan.later_stages, self.own_blocks, self.relations, strict=True):
            own = (stage.own_columns, stage.own_columns)
            blocks = product(root[own].T[None], product(cross, root[own][None]))
            if relation:
                diagonal(blocks)[...] += relation.precision.diagonal()[:, None]
                self.known_log_determinant += stage.size * relation.log_determinant
            else:
                add_identity(blocks)
            whitening = _inverse_cholesky(blocks).mT
            self.known_log_determinant -= 2 * np.log(diagonal(whitening)).sum()
            self.whitening.append(whitening)
            self.scaling_blocks.append(product(root[own][None], whitening))
            self.score_blocks.append(product(inverse_root[own][None], whitening))
        self.scaling = block_diagonal(self.scaling_blocks)
        self.transposed_scaling = block_diagonal([blocks.mT for blocks in self.scaling_blocks])
        self.own = block_diagonal(self.own_blocks)
        self.prior = self._scaled_prior(pattern)
        # T is formed if levels of the first stage meet so few others that this is as cheap as applying it.
        self.is_explicit = products.pair_count <= costs.EXPLICIT_PAIRS_PER_ENTRY * products.border.nnz

    def _net_blocks(self) -> list[Floats]:
        found = self.products.later_blocks()
        if not self.plan.eliminated:
            return found
        for total, border in zip(found, self.products.border_blocks, strict=True):
            counts = np.diff(border.indptr)
            chunks = int(border.data.size // costs.NUMBERS_PER_CHUNK) + 1
            for levels in np.array_split(np.arange(len(counts)), min(chunks, len(counts))):
                pairs = slice(border.indptr[levels[0]], border.indptr[levels[-1] + 1])
                posterior = np.repeat(self.first_posterior[levels], counts[levels], axis=0)
                lost = product(border.data[pairs].mT, product(posterior, border.data[pairs]))
                for row, column in np.ndindex(total.shape[1:]):
                    total[:, row, column] -= np.bincount(border.indices[pairs], lost[:, row, column], len(total))
        return found

    def _scaled_prior(self, pattern: Pattern) -> sparse.csr_array:
        """L⁻¹QL⁻ᵀ."""
        if not any(self.relations):
            return block_diagonal([product(blocks.mT, blocks) for blocks in self.whitening])
        whitening = block_diagonal(self.whitening)
        prior = pattern.later_prior
        if pattern.series:
            prior = pattern.prior_of([relation and relation.precision for relation in self.relations])
        return sparse.csr_array(whitening.T @ prior @ whitening)

    @cached_property
    def net_matrix(self) -> sparse.csr_array:
        """R itself, which can be far larger than B."""
        return sparse.csr_array(self.later - self.border.T @ (self.posterior @ self.border))

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """T itself."""
        return sparse.csr_array(self.prior + self.transposed_scaling @ self.net_matrix @ self.scaling)

    def net_times(self, effects: Floats, through_border: Floats | None = None) -> Floats:
        """R times `effects`. `through_border` is B times them, if that is at hand."""
        if self.is_explicit:
            return self.net_matrix @ effects
        if through_border is None:
            through_border = self.border @ effects
        return self.later @ effects - self.border.T @ (self.posterior @ through_border)

    def times(self, vectors: Floats) -> Floats:
        """T times `vectors`."""
        if self.is_explicit:
            return self.matrix @ vectors
        return self.prior @ vectors + self.transposed_scaling @ self.net_times(self.scaling @ vectors)

    def effects(self, vectors: Floats) -> Floats:
        """[−MB; I] F times `vectors`, for all the stages. K is M, and that matrix times T⁻¹ times its transpose."""
        later = self.scaling @ vectors
        return np.concatenate([-(self.posterior @ (self.border @ later)), later])

    def net_rows(self, rows: sparse.csr_array) -> sparse.csr_array:
        """`rows` times that same matrix."""
        first = self.border.shape[0]
        return sparse.csr_array((rows[:, first:] - rows[:, :first] @ self.posterior @ self.border) @ self.scaling)

    def constants(self) -> Floats:
        """For each later column of Σ, the direction in which all its levels rise together (effects × columns).

        Another factor's fall can hide such a rise from the data, which gives T a tiny eigenvalue.
        """
        found = []
        for span, whitening in zip(self.plan.later_spans, self.whitening, strict=True):
            own = np.zeros((self.size, whitening.shape[-1]))
            inverse = 1 / whitening if whitening.shape[-1] == 1 else np.linalg.inv(whitening)
            own[span] = inverse.reshape(-1, whitening.shape[-1])
            found.append(own)
        return np.hstack(found)


def _inverse_cholesky(blocks: Floats) -> Floats:
    """L⁻¹ for each block, or NaN if one is not positive definite."""
    if blocks.shape[-1] == 1:
        return np.where(blocks > 0, blocks, np.nan) ** -0.5
    try:
        return np.linalg.inv(np.linalg.cholesky(blocks))
    except np.linalg.LinAlgError:
        return np.full(blocks.shape, np.nan)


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
        entries = remainder.matrix.nnz if remainder.is_explicit else 2 * remainder.border.nnz + remainder.later.nnz
        self.seconds_per_product = costs.SPARSE_ENTRY * entries + costs.ITERATION_EFFECT * remainder.size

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
        self.seconds_each = (solver.iterations + 3) * solver.seconds_per_product  # Expected, for one probe.
        self.log_determinant = solver.known_log_determinant + solver.trace + logarithms.mean()
        # The SD of Student's t allows for the few sets that the error is estimated from.
        sampling = np.sqrt(logarithms.var(ddof=3) / sets)
        self.log_determinant_error = np.hypot(sampling, RESIDUAL_SQUARES)

    def _probes(self, chunk: slice) -> Floats:
        is_own_colour = self._colours[:, None] == self._colour_of_probe[chunk]
        return (self._signs[:, self._set_of_probe[chunk]] * is_own_colour).astype(float, order="C")

    def __iter__(self) -> Iterator[tuple[Floats, Floats, Floats, Indices]]:
        """Runs of probes z (effects × columns), with their left = Π T̃⁻¹ z, their right = Π z, and each one's set."""
        for chunk, solutions in self._solutions:
            probes = self._probes(chunk)
            yield probes, self.solver.project(solutions), self.solver.project(probes), self._set_of_probe[chunk]
