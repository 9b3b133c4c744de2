"""What is left of Σ⁻¹ + Z′WZ once the first stage is eliminated, scaled so that each level's own block is I."""

from functools import cached_property

import numpy as np
from scipy import sparse

from ...support import costs
from ...support.blocks import add_identity, block_diagonal, diagonal, product
from ...support.types import Floats
from ..pattern import Pattern
from ..sparse_products import SparseProducts
from ..staged.elimination import eliminate


class Remainder:
    """The operator T = L⁻¹(Q + Λ′RΛ)L⁻ᵀ, for one Σ = ΛΛ′.

    R = C − B′MB is the later effects' cross-products net of the first stage, and Q is the identity, or the precision
    among related levels. L is the Cholesky factor of the diagonal blocks. With `scaling` F = ΛL⁻ᵀ, the later
    effects' part of K is F T⁻¹ F′. Vectors are effects × columns, with no batch axis.
    """

    def __init__(self, pattern: Pattern, products: SparseProducts, axes: Floats, sds: Floats) -> None:
        self.plan = pattern.plan
        self.products = products
        self.border = products.border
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
        self.relations = pattern.relations_at(covariance)[self.plan.eliminated :]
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
        return sparse.csr_array(self.products.later - self.border.T @ (self.posterior @ self.border))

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
        return self.products.later @ effects - self.border.T @ (self.posterior @ through_border)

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

    @cached_property
    def seconds_per_product(self) -> float:
        """The expected time of one iteration of conjugate gradients, for one column."""
        entries = self.matrix.nnz if self.is_explicit else 2 * self.border.nnz + self.products.later.nnz
        return costs.SPARSE_ENTRY * entries + costs.ITERATION_EFFECT * self.size


def _inverse_cholesky(blocks: Floats) -> Floats:
    """L⁻¹ for each block, or NaN if one is not positive definite."""
    if blocks.shape[-1] == 1:
        return np.where(blocks > 0, blocks, np.nan) ** -0.5
    try:
        return np.linalg.inv(np.linalg.cholesky(blocks))
    except np.linalg.LinAlgError:
        return np.full(blocks.shape, np.nan)
