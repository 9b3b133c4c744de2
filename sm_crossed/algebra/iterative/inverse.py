"""The parts of K that are needed when it is too large to hold, from probes or from a Cholesky factor.

The gradient of the log determinant is the sum of each level's *precision* Zⱼ′V⁻¹Zⱼ. For a level with net
cross-products D and shrinkage N = (I + DΣ)⁻¹, that block is ND − N H N′. Here H is the level's block of O K O′, and O
its cross-products with the later effects, apart from its own. Related levels need the block of A Z′V⁻¹Z = Σ⁻¹ K R.

Leverages and the variances of predictions are the diagonal of rows · K · others′. That is u′Mu + g′T⁻¹g, where u is a
row's part in the first stage and g is `Remainder.net_rows`. Each `by_…` function is a way to find the second term.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from ...support import Floats, costs
from ...support.blocks import block_diagonal, chunks, product
from ..cholesky.factor import Cholesky
from ..series import SeriesRelation
from .remainder import Probes, Remainder


def exact_precisions(remainder: Remainder, cholesky: Cholesky, border_blocks: Floats) -> list[Floats]:
    """A stack of blocks (levels × width × width) for each stage. `border_blocks` are the first stage's H."""
    plan = remainder.plan
    found = []
    if plan.eliminated:
        shrinkage = remainder.first_shrinkage
        found.append(product(shrinkage, remainder.first_cross - product(border_blocks, shrinkage.mT)))
    left = block_diagonal(remainder.score_blocks)
    right = remainder.net_matrix @ remainder.scaling
    found = [(blocks + blocks.mT) / 2 for blocks in found]
    for stage, span, relation in zip(plan.later_stages, plan.later_spans, remainder.relations, strict=True):
        blocks = cholesky.diagonal_blocks(left[span], right[span], stage.size)
        found.append((blocks + blocks.mT) / 2)
        if isinstance(relation, SeriesRelation):  # Its blocks' first rows have the parts of M₀ and of M₁.
            points = remainder.scaling[span][::2]
            earlier = points[np.arange(stage.nodes) - np.isfinite(relation.gaps)]
            entries = cholesky.row_products(points, points), cholesky.row_products(points, earlier)
            slopes = relation.determinant_slopes(remainder.sds[stage.own_columns.start] ** 2, *entries)
            found[-1][:, 0] += np.outer(slopes, [-relation.persistence, 1])
    return found


class SampledPrecisions:
    """`blocks` has a stack (levels × width × width) for each stage.

    `deviations` (sets × Σ's shape) are those of each set's estimate of the gradient from their mean.
    """

    def __init__(self, remainder: Remainder, probes: Probes, width: int) -> None:
        self._remainder = remainder
        self._shrinkages = [remainder.first_shrinkage] if remainder.plan.eliminated else []
        self.blocks = [product(shrinkage, remainder.first_cross) for shrinkage in self._shrinkages]
        later = zip(remainder.own_blocks, remainder.scaling_blocks, remainder.relations, strict=True)
        for cross, scaling, relation in later:
            shrinkage = np.eye(cross.shape[-1]) - product(cross, product(scaling, scaling.mT))
            self._shrinkages.append(shrinkage)
            self.blocks.append(np.zeros(cross.shape) if relation else product(shrinkage, cross))

        for blocks, (left, right) in zip(self.blocks, self._sides(probes.solver.root, probes.solver.root), strict=True):
            blocks -= np.einsum("lic,ljc->lij", left, right)
        by_set = np.zeros((probes.sets, width, width))
        for _, solved, projected, sets in probes:
            sides = self._sides(solved, projected)
            for stage, blocks, (left, right) in zip(remainder.plan.stages, self.blocks, sides, strict=True):
                blocks -= np.einsum("lic,ljc->lij", left, right) / probes.sets
                own = by_set[:, stage.own_columns, stage.own_columns]
                np.subtract.at(own, sets, np.einsum("lic,ljc->cij", left, right))
        self.blocks = [(blocks + blocks.mT) / 2 for blocks in self.blocks]
        self.deviations = by_set - by_set.mean(axis=0)

    def _sides(self, left: Floats, right: Floats) -> list[tuple[Floats, Floats]]:
        """For each stage, the two factors (levels × width × columns) of what left · right′ in T⁻¹ takes away."""
        remainder = self._remainder
        plan = remainder.plan
        columns = left.shape[1]
        effects = remainder.scaling @ np.hstack([left, right])
        through_border = remainder.border @ effects
        net = remainder.net_times(effects, through_border)
        off_diagonal = net - remainder.own @ effects
        parts = [through_border] if plan.eliminated else []
        parts += [off_diagonal[span] for span in plan.later_spans]
        sides = []
        for shrinkage, part in zip(self._shrinkages, parts, strict=True):
            both = part.reshape(*shrinkage.shape[:2], -1)  # levels × width × (2 · columns)
            if shrinkage.shape[-1] == 1:
                both *= shrinkage  # In place, since this is the largest array of a step.
            else:
                both = product(shrinkage, both)
            sides.append((both[..., :columns], both[..., columns:]))
        for index, (span, to_scores) in enumerate(zip(plan.later_spans, remainder.score_blocks, strict=True)):
            if remainder.relations[index]:
                shape = (*to_scores.shape[:2], columns)
                scores = product(to_scores, left[span].reshape(shape))
                sides[plan.eliminated + index] = (-scores, net[span, columns:].reshape(shape))
        return sides


def row_products(rows: sparse.csr_array, middle: sparse.csr_array, others: sparse.csr_array) -> Floats:
    """The diagonal of rows · middle · others′, for a block-diagonal `middle`."""
    totals = np.empty(rows.shape[0])
    for chunk in chunks(len(totals), 4):
        totals[chunk] = (rows[chunk] @ middle).multiply(others[chunk]).sum(axis=1)
    return totals


def by_lookup(
    remainder: Remainder, cholesky: Cholesky, border_blocks: Floats, rows: sparse.csr_array, others: sparse.csr_array
) -> Floats:
    """Exact, but NaN for a row that joins levels which the factor does not.

    With g = v − B′Mu, the part that has u on both sides comes from `border_blocks`, which a level's rows share.
    """
    first = remainder.border.shape[0]
    width = border_blocks.shape[-1]
    border = remainder.border @ remainder.scaling
    shared = block_diagonal([border_blocks])
    totals = np.empty(rows.shape[0])
    for chunk in chunks(len(totals), 1 + remainder.products.pair_count / max(remainder.border.nnz, 1)):
        left_first, right_first = (side[chunk][:, :first] @ remainder.posterior for side in (rows, others))
        left_later, right_later = (side[chunk][:, first:] @ remainder.scaling for side in (rows, others))
        across = cholesky.row_products(left_later, right_first @ border)
        across += across if others is rows else cholesky.row_products(right_later, left_first @ border)
        found = row_products(left_first, shared, right_first) - across + cholesky.row_products(left_later, right_later)
        both = (abs(left_first) + abs(right_first)).tocsr()
        by_level = sparse.csr_array((both.data, both.indices // width, both.indptr), both.shape)
        by_level.sum_duplicates()
        totals[chunk] = np.where(np.diff(by_level.indptr) > 1, np.nan, found)
    return totals


def by_solves(
    remainder: Remainder, solve: Callable[[Floats], Floats], rows: sparse.csr_array, others: sparse.csr_array
) -> Floats:
    """Exact, at the price of a solve for each row."""
    totals = np.empty(rows.shape[0])
    for chunk in chunks(len(totals), min(remainder.size, costs.NUMBERS_PER_CHUNK / costs.LEAST_SOLVES)):
        solved = solve(remainder.net_rows(others[chunk]).T.toarray())
        totals[chunk] = remainder.net_rows(rows[chunk]).multiply(solved.T).sum(axis=1)
    return totals


def by_sampling(
    remainder: Remainder, probes: Probes, rows: sparse.csr_array, others: sparse.csr_array, by_set: Floats | None = None
) -> Floats:
    """Unbiased. What each set of probes contributes is added to `by_set` (sets × rows), if that is given."""
    first = remainder.border.shape[0]
    totals = np.zeros(rows.shape[0])
    slow = remainder.effects(probes.solver.root)
    # What a row's later effects would give if T were I is known, so its noise is taken out. One effect makes none.
    has_several = len(remainder.plan.later_stages) > 1 or remainder.plan.later_stages[0].size > 1
    scaling = sparse.vstack([sparse.csr_array((first, remainder.size)), remainder.scaling], format="csr")
    if has_several:
        totals += row_products(rows, sparse.csr_array(scaling @ scaling.T), others)
    for index, (signs, solved, projected, sets) in enumerate(probes):
        sides = [(remainder.effects(solved), remainder.effects(projected))]
        if has_several:
            direct = scaling @ signs
            sides.append((-direct, direct))
        in_set = sets == np.arange(probes.sets)[:, None]  # sets × probes
        for chunk in chunks(len(totals), 8 * len(sets)):
            own = rows[chunk]
            other = own if others is rows else others[chunk]
            if index == 0:
                totals[chunk] += np.einsum("ij,ij->i", own @ slow, other @ slow)
            for left, right in sides:
                terms = own @ left  # rows × probes
                terms *= other @ right
                totals[chunk] += terms @ np.full(len(sets), 1 / probes.sets)
                if by_set is not None:
                    by_set[:, chunk] += in_set @ terms.T
    return totals
