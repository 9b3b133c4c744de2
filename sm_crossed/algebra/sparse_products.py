"""Z′WZ as sparse matrices, for a plan that gives each factor a stage; and the making of sparse matrices."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from math import prod

import numpy as np
from scipy import sparse

from ..support import costs
from ..support.types import Floats, Indices, record
from .plan import Plan


@record
class SparseProducts:
    """The blocks of Z′WZ = [[D, B], [B′, C]], where D belongs to the stage that is eliminated exactly.

    `border` is B (its effects × the later ones), which has no rows if no stage is eliminated. `later` is C.
    """

    plan: Plan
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


def diagonal_blocks(matrix: sparse.sparray, span: slice, width: int) -> Floats:
    """The blocks (levels × width × width) on a `span` of a sparse matrix's diagonal."""
    effects = np.arange(span.start, span.stop).reshape(-1, width)
    rows, columns = np.broadcast_arrays(effects[:, :, None], effects[:, None, :])
    return matrix[rows.ravel(), columns.ravel()].reshape(rows.shape)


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


def sums_by(groups: Indices, count: int, left: Floats, right: Floats) -> Floats:
    """Σ leftᵢ rightᵢ′ over each group's rows (count × left's width × right's width)."""
    sums = np.zeros((count, left.shape[1], right.shape[1]))
    for row, column in np.ndindex(sums.shape[1:]):
        np.add.at(sums[:, row, column], groups, left[:, row] * right[:, column])
    return sums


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

    def products(self, weights: Floats | None) -> tuple[list[Floats], SparseProducts]:
        """Each stage's diagonal blocks (levels × width × width), and the rest."""
        plan = self._plan
        later = range(plan.eliminated, len(plan.stages))
        grid = {
            (row, column): self._between(row, column, weights) for row in later for column in later[row - later[0] :]
        }
        blocks = [[grid[row, column] if row <= column else grid[column, row].T for column in later] for row in later]
        among_later = sparse.block_array(blocks, format="csr")
        if not plan.eliminated:
            products = SparseProducts(plan, sparse.csr_array((0, among_later.shape[1])), among_later)
            return products.later_blocks(), products
        parts = [self._between(0, column, weights) for column in later]
        border = parts[0] if len(parts) == 1 else sparse.hstack(parts, format="csr")
        products = SparseProducts(plan, border, among_later)
        return [self._own_blocks(0, self._runs[0][0], weights), *products.later_blocks()], products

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
        for left in self._runs[row]:
            for right in self._runs[column]:
                if left == right:
                    parts.append(block_diagonal([self._own_blocks(row, left, weights)]))
                    continue
                key = (left.start, right.start)
                if key not in self._meetings:
                    self._meetings[key] = Meetings(
                        self._levels(row, left).astype(np.int64) * shape[1] + self._levels(column, right), shape
                    )
                parts.append(self._meetings[key].sums(self._values(left, weights), self._values(right)))
        return sum(parts[1:], parts[0])


def split_gram(plan: Plan, gram: sparse.csr_array) -> tuple[list[Floats], SparseProducts]:
    """What `Summation.products` gives, from a symmetric matrix (effects × effects)."""
    first = int(plan.starts[plan.eliminated])
    products = SparseProducts(plan, gram[:first, first:], gram[first:, first:])
    own = [diagonal_blocks(gram, slice(0, first), plan.stages[0].size)] if plan.eliminated else []
    return own + products.later_blocks(), products


def with_equal_rows(values: Floats, columns: Indices, width: int) -> sparse.csr_array:
    """The sparse matrix whose rows have these `values` in these `columns` (both rows × entries)."""
    index_type = sparse.get_index_dtype(maxval=max(values.size, width))
    pointers = np.arange(0, values.size + 1, values.shape[1], dtype=index_type)
    return sparse.csr_array(
        (values.ravel(), columns.astype(index_type, copy=False).ravel(), pointers), (len(values), width)
    )


def block_diagonal(stacks: list[Floats]) -> sparse.csr_array:
    """The sparse matrix with these stacks of square blocks on its diagonal. Zeros inside a block are stored."""
    widths = np.concatenate([np.full(stack.shape[0] * stack.shape[1], stack.shape[1]) for stack in stacks])
    columns = []
    start = 0
    for stack in stacks:
        levels, width, _ = stack.shape
        effects = np.arange(start, start + levels * width).reshape(levels, 1, width)
        columns.append(np.broadcast_to(effects, stack.shape).ravel())
        start += levels * width
    index_type = sparse.get_index_dtype(maxval=widths.sum())
    pointers = np.concatenate([[0], np.cumsum(widths)]).astype(index_type)
    values = np.concatenate([stack.ravel() for stack in stacks])
    return sparse.csr_array((values, np.concatenate(columns).astype(index_type), pointers), (start, start))


def block_rows(blocks: Floats, places: Indices, width: int) -> sparse.csr_array:
    """The sparse matrix, `width` blocks wide, with one block in each row of blocks."""
    nodes, rows, columns = blocks.shape
    return sparse.bsr_array((blocks, places, np.arange(nodes + 1)), shape=(nodes * rows, width * columns)).tocsr()


def times_batch(matrix: sparse.sparray, vectors: Floats) -> Floats:
    """A sparse matrix times each member of a batch (… × rows × columns)."""
    *batch, rows, columns = vectors.shape
    if batch == [1]:
        return (matrix @ vectors[0])[None]
    side_by_side = np.moveaxis(vectors, -2, 0).reshape(rows, prod(batch) * columns)
    found = (matrix @ side_by_side).reshape(matrix.shape[0], *batch, columns)
    return np.ascontiguousarray(np.moveaxis(found, 0, -2))


def chunks(count: int, numbers_each: float, numbers: float = costs.NUMBERS_PER_CHUNK) -> Iterator[slice]:
    """Runs of `count` items, each of which holds about so many `numbers`."""
    step = int(numbers // numbers_each) + 1
    return (slice(start, start + step) for start in range(0, count, step))
