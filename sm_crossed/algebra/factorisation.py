"""From Z′WZ to a factorisation of V = W⁻¹ + ZΣZ′, and what an objective may ask of that, by any method.

Z′V⁻¹ and K = (Σ⁻¹ + Z′WZ)⁻¹ are well defined for a singular Σ, and for weights of either sign. Every array has a
leading batch axis. Vectors "by stage" are the lists that `Pattern.by_stage` makes and `Pattern.joined` undoes.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from scipy import sparse

from ..support import Floats, Indices, costs, record
from ..support.blocks import with_equal_rows
from .iterative.solver import Iterative
from .pattern import Pattern
from .plan import Panels, Plan
from .routes import crowded_nodes
from .sparse_products import SparseProducts, split_gram
from .staged.border import Border, BorderEntries, SparseBorder, dense_border
from .staged.elimination import Elimination


@record
class CrossProducts:
    """Z′WZ as the elimination reads it: a panel for each stage (batch × nodes × size × columns).

    The first stage's panel holds its diagonal blocks alone, and `border` has the rest.
    For an iterative plan every panel does, the batch is of one, and `sparse` has the rest.
    """

    panels: list[Floats]
    border: Border | None = None
    sparse: SparseProducts | None = None


def cross_products(pattern: Pattern, weights: Floats | None = None) -> CrossProducts:
    """Under one weight for each row, which may be negative."""
    if pattern.summation:
        return _for_iterating(pattern.summation.products(weights))
    stages = pattern.plan.stages
    values = pattern.random.data.reshape(pattern.rows, -1)  # rows × entries
    weighted = values if weights is None else values * weights[:, None]
    size = stages[0].size
    if len(stages) == 1 and size == stages[0].slots[0].width == values.shape[1]:
        # All of a row's values belong to one block.
        return CrossProducts([(pattern.transposed @ weighted).reshape(1, -1, size, size)])
    effects = pattern.random.indices.reshape(values.shape)
    return from_gram(pattern.plan, _gram(values, weighted, effects, pattern.effects))


def _gram(left: Floats, right: Floats, effects: Indices, count: int) -> sparse.csc_array:
    """L′R, for two matrices with `count` columns whose values (rows × entries) are in the same `effects`.

    A sparse product reads rows in no order, so many rows are halved until they fit in the cache.
    """
    rows, entries = effects.shape
    if effects.size > max(costs.ENTRIES_PER_GRAM, 4 * count * entries):
        top = slice(None, rows // 2)
        bottom = slice(rows // 2, None)
        upper = _gram(left[top], right[top], effects[top], count)
        return upper + _gram(left[bottom], right[bottom], effects[bottom], count)
    return with_equal_rows(left, effects, count).T @ with_equal_rows(right, effects, count)


def from_gram(plan: Plan, gram: sparse.csc_array) -> CrossProducts:
    """From any symmetric matrix (effects × effects) that is zero wherever the plan needs it to be."""
    if plan.iterative:
        return _for_iterating(split_gram(plan, sparse.csr_array(gram)))
    layout = Panels(plan.stages, first_is_square=True)
    starts = plan.starts
    panels = []
    border = None
    for index, (nodes, size, width) in enumerate(layout.shapes):
        # By symmetry, the stage's columns of `gram` are also its rows.
        pointers = gram.indptr[starts[index] : starts[index + 1] + 1]
        columns = gram.indices[pointers[0] : pointers[-1]]
        values = gram.data[pointers[0] : pointers[-1]]
        is_kept = columns >= starts[index] if index else columns < starts[1]
        kept = np.flatnonzero(is_kept)
        kept_pointers = np.searchsorted(kept, pointers - pointers[0])
        panel = np.zeros((nodes * size, width))
        rows = np.repeat(np.arange(len(panel)), np.diff(kept_pointers))
        panel[rows, layout.column[columns[kept]] - layout.edges[index]] = values[kept]
        panels.append(panel.reshape(1, nodes, size, width))
        if index == 0 and len(plan.stages) > 1:
            border_pointers = pointers - kept_pointers.astype(pointers.dtype)
            entries = (values[~is_kept], columns[~is_kept] - int(starts[1]), border_pointers)
            border = _border(plan, sparse.csr_array(entries, (len(panel), starts[-1] - starts[1])))
    return CrossProducts(panels, border)


def _border(plan: Plan, matrix: sparse.csr_array) -> Border:
    """B (the first stage's effects × the later ones), in the form that suits it."""
    size = plan.stages[0].size
    is_crowded = crowded_nodes(plan.stages, lambda: np.diff(matrix.indptr).reshape(-1, size).max(axis=1))
    if is_crowded is None:
        return dense_border(plan.stages, matrix)
    by_node = matrix.T.tocsr().tobsr((1, size)).T  # Transposing sorts each node's later effects.
    return SparseBorder(BorderEntries(plan.stages, by_node, is_crowded), by_node.data[..., 0])


def _for_iterating(products: SparseProducts) -> CrossProducts:
    blocks = [products.first] * products.plan.eliminated + products.later_blocks()
    return CrossProducts([stack[None] for stack in blocks], sparse=products)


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
