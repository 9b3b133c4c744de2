"""What an objective may ask of V = W⁻¹ + ZΣZ′, however it was factorised.

Z′V⁻¹ and K = (Σ⁻¹ + Z′WZ)⁻¹ are well defined for a singular Σ, and for weights of either sign. Every array has a
leading batch axis. Vectors "by stage" are the lists that `Pattern.by_stage` makes and `Pattern.joined` undoes.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

from scipy import sparse

from ..support.types import Floats
from .cross_products import CrossProducts
from .iterative.solver import Iterative
from .pattern import Pattern
from .staged.elimination import Elimination


class Factorisation(Protocol):
    @property
    def log_determinant(self) -> Floats:
        """log|I + ΣZ′WZ|, which is NaN if negative weights leave Σ⁻¹ + Z′WZ indefinite."""

    @property
    def log_determinant_error(self) -> Floats:
        """The standard error that sampling leaves in it: zero if it is exact."""

    def solve(self, with_effects: Sequence[Floats]) -> tuple[list[Floats], Floats]:
        """From Z′WU by stage: the scores Z′V⁻¹U by stage, and the explained part U′WU − U′V⁻¹U."""

    def modes(self, with_effects: Floats) -> Floats:
        """K times vectors (batch × effects × columns). For Z′WU, these are Σ times the scores."""

    def quadratic_form(self, vectors: Sequence[Floats]) -> Floats:
        """U′Z′V⁻¹ZU, for U by stage. A stage may omit U's last columns, if they are zero up to and including it."""

    def level_precisions(self) -> list[Floats]:
        """For each of `Plan.slots`, the blocks Zⱼ′V⁻¹Zⱼ (batch × levels × width × width).

        Their sum is the gradient of the log determinant in Σ. Single blocks may be approximate.
        """

    def trace_products(self, directions: Floats) -> Floats:
        """tr(V⁻¹VₛV⁻¹Vₜ), for `directions` ∂Σ/∂θ (batch × parameters × Σ's shape)."""

    def conditional_products(self, rows: sparse.csr_array, others: sparse.csr_array | None = None) -> Floats:
        """The diagonal of rows · K · others′, for a batch of one. `others` are the `rows` unless given."""

    def conditional_blocks(self, rows: sparse.csr_array, sizes: Sequence[int]) -> Iterator[Floats]:
        """The diagonal blocks of rows · K · rows′, for runs of rows of these `sizes`, and a batch of one."""

    def sampling_loss(self, directions: Floats, information: Floats, weight_changes: Floats | None = None) -> Floats:
        """The expected squared distance, in standard errors, by which sampling moves an objective's optimum.

        `information` is its Hessian (batch × parameters × parameters), and `directions` ∂Σ/∂θ for the first of those
        parameters. If they move the weights too, `weight_changes` are those derivatives (batch × rows × parameters).
        """

    def noise(self, loss: Floats) -> Floats:
        """With that `loss`: how far a change in the log determinant may be from the one that its gradient implies."""

    def refined(self, loss: Floats) -> Pattern | None:
        """At an optimum with that `loss`: a pattern with which to seek it more precisely, if needed and affordable."""


def factorise(pattern: Pattern, products: CrossProducts, axes: Floats, sds: Floats) -> Factorisation:
    """For a batch of Σ = axes · diag(sds²) · axes′, by the method that the plan names. No SD may be quite zero."""
    if products.sparse:
        return Iterative(pattern, products.sparse, axes, sds)
    return Elimination(pattern, products.panels, products.border, axes, sds)
