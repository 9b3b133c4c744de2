"""Z′WZ as sparse matrices, for a plan that gives each factor a stage."""

from functools import cached_property
from itertools import combinations_with_replacement, pairwise, product

import numpy as np
from scipy import sparse

from ..support import Floats, Indices, record
from ..support.blocks import block_diagonal, diagonal_blocks, sums_by
from .plan import Plan


@record
class SparseProducts:
    """The blocks of Z′WZ = [[D, B], [B′, C]], where D belongs to the stage that is eliminated exactly.

    `first` is D (levels × width × width), `border` is B (its effects × the later ones), and `later` is C.
    The first two are empty if no stage is eliminated.
    """

    plan: Plan
    first: Floats
    border: sparse.csr_array
    later: sparse.csr_array

    @cached_property
    def border_blocks(self) -> list[sparse.bsr_array]:
        """B's columns for each later stage, with a block for each pair of levels that meet."""
        plan = self.plan
        height = plan.stages[0].size if plan.eliminated else 1
        found = []
        for stage, span in zip(plan.later_stages, plan.later_spans, strict=True):
            part = self.border if len(plan.later_stages) == 1 else self.border[:, span]
            found.append(part.tobsr((height, stage.size), copy=False))
        return found

    @cached_property
    def pair_count(self) -> float:
        """The multiplications that forming B′MB would take."""
        return float((np.diff(self.border.indptr).astype(float) ** 2).sum())

    def later_blocks(self) -> list[Floats]:
        """For each later stage, its levels' diagonal blocks of C (levels × width × width)."""
        spans = zip(self.plan.later_stages, self.plan.later_spans, strict=True)
        return [diagonal_blocks(self.later, span, stage.size) for stage, span in spans]


class Meetings:
    """Which pairs of levels meet in the rows, for two factors. Sorting them once makes each reweighting cheap."""

    def __init__(self, pairs: Indices, shape: tuple[int, int]) -> None:
        """`shape` has the numbers of levels. `pairs`, which is overwritten, has each row's flat place in it."""
        self.shape = shape
        index_type = sparse.get_index_dtype(maxval=max(len(pairs), *shape))
        order = np.argsort(pairs)
        keys = pairs
        keys.sort()
        is_new = np.ones(len(keys), dtype=bool)
        np.not_equal(keys[1:], keys[:-1], out=is_new[1:])
        self.pair_of_row = np.empty(len(keys), dtype=index_type)
        self.pair_of_row[order] = np.cumsum(is_new, dtype=index_type)
        self.pair_of_row -= 1
        del order  # This is the peak of a huge fit's memory.
        keys = keys[is_new]
        self.pointers = np.searchsorted(keys, np.arange(shape[0] + 1) * shape[1]).astype(index_type)
        keys %= shape[1]
        self.columns = keys.astype(index_type)

    def sums(self, left: Floats, right: Floats) -> sparse.csr_array:
        """Σ leftᵢ rightᵢ′ over each pair's rows, for values shaped rows × width."""
        height = left.shape[1]
        width = right.shape[1]
        blocks = sums_by(self.pair_of_row, len(self.columns), left, right)
        shape = (self.shape[0] * height, self.shape[1] * width)
        if height == width == 1:
            return sparse.csr_array((blocks.ravel(), self.columns, self.pointers), shape)
        return sparse.bsr_array((blocks, self.columns, self.pointers), shape).tocsr()


class Summation:
    """Forms Z′WZ under any weights. `random` is Z, whose rows all have the same number of entries."""

    def __init__(self, plan: Plan, random: sparse.csr_array) -> None:
        self._plan = plan
        self._random = random
        self._meetings: dict[tuple[int, int], Meetings] = {}
        stage_of_entry = np.searchsorted(plan.starts, random.indices[: random.indptr[1]], side="right") - 1
        # For each stage, the runs of a row's entries that belong to one level. Most factors have one run.
        self._runs: list[list[slice]] = []
        for index, stage in enumerate(plan.stages):
            own = np.flatnonzero(stage_of_entry == index).tolist()
            edges = range(own[0], own[-1] + 2, stage.size)
            self._runs.append([slice(start, stop) for start, stop in pairwise(edges)])

    def products(self, weights: Floats | None) -> SparseProducts:
        plan = self._plan
        later = range(plan.eliminated, len(plan.stages))
        upper = {pair: self._between(*pair, weights) for pair in combinations_with_replacement(later, 2)}
        blocks = [[upper[row, column] if row <= column else upper[column, row].T for column in later] for row in later]
        among_later = sparse.block_array(blocks, format="csr")
        if not plan.eliminated:
            return SparseProducts(plan, np.empty((0, 1, 1)), sparse.csr_array((0, among_later.shape[1])), among_later)
        parts = [self._between(0, column, weights) for column in later]
        border = parts[0] if len(parts) == 1 else sparse.hstack(parts, format="csr")
        return SparseProducts(plan, self._own_blocks(0, self._runs[0][0], weights), border, among_later)

    def _levels(self, stage: int, run: slice) -> Indices:
        effects = self._random.indices.reshape(self._random.shape[0], -1)[:, run.start]
        return (effects - int(self._plan.starts[stage])) // self._plan.stages[stage].size

    def _values(self, run: slice, weights: Floats | None = None) -> Floats:
        values = self._random.data.reshape(self._random.shape[0], -1)[:, run]
        return values if weights is None else values * weights[:, None]

    def _own_blocks(self, stage: int, run: slice, weights: Floats | None) -> Floats:
        count = self._plan.stages[stage].nodes
        return sums_by(self._levels(stage, run), count, self._values(run, weights), self._values(run))

    def _between(self, row: int, column: int, weights: Floats | None) -> sparse.csr_array:
        """The part of Z′WZ between two stages."""
        shape = (self._plan.stages[row].nodes, self._plan.stages[column].nodes)
        parts = []
        for left, right in product(self._runs[row], self._runs[column]):
            if left == right:
                parts.append(block_diagonal([self._own_blocks(row, left, weights)]))
                continue
            key = (left.start, right.start)
            if key not in self._meetings:
                pairs = self._levels(row, left).astype(np.int64) * shape[1] + self._levels(column, right)
                self._meetings[key] = Meetings(pairs, shape)
                del pairs
            parts.append(self._meetings[key].sums(self._values(left, weights), self._values(right)))
        return sum(parts[1:], parts[0])


def split_gram(plan: Plan, gram: sparse.csr_array) -> SparseProducts:
    """What `Summation.products` gives, from a symmetric matrix (effects × effects)."""
    first = int(plan.starts[plan.eliminated])
    own = diagonal_blocks(gram, slice(0, first), plan.stages[0].size) if first else np.empty((0, 1, 1))
    return SparseProducts(plan, own, gram[:first, first:], gram[first:, first:])
