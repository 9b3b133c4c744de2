"""Algebra on stacks of matrices, shaped (..., nodes, rows, columns)."""

from collections.abc import Iterator
from math import prod

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from . import costs
from .types import Floats, Indices

STRIP = 96
_BELOW = np.tri(STRIP, k=-1, dtype=bool)
_COFACTOR_SIGNS = np.array([[1.0, -1.0], [-1.0, 1.0]])


def product(left: Floats, right: Floats) -> Floats:
    """left @ right, by whichever way is quickest for their shapes."""
    rows, inner = left.shape[-2:]
    if inner == 1:
        return left * right
    columns = right.shape[-1]
    if rows == columns == 1 and left.size >= costs.MANY_BLOCKS * inner:
        return np.einsum("...ij,...jk->...ik", left, right)
    if inner > costs.TINY_BLOCK:
        return left @ right if rows * inner * columns < costs.HEAVY_PRODUCT else multiply(left, right)
    is_tiny = rows <= costs.TINY_BLOCK and columns <= 2 * costs.TINY_BLOCK
    if is_tiny and left.size + right.size >= costs.MANY_BLOCKS * inner * (inner + columns):
        return np.einsum("...ij,...jk->...ik", _nodes_adjacent(left), _nodes_adjacent(right))
    return left @ right


def multiply(left: Floats, right: Floats) -> Floats:
    """left @ right, on the threads of SciPy's BLAS if it is heavy."""
    if left.shape[-2] * left.shape[-1] * right.shape[-1] < costs.HEAVY_PRODUCT:
        return left @ right
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left = np.broadcast_to(left, batch + left.shape[-2:])
    right = np.broadcast_to(right, batch + right.shape[-2:])
    result = np.empty((*batch, left.shape[-2], right.shape[-1]))
    for index in np.ndindex(batch):
        # BLAS reads by columns, so it is asked for the transposed product, right′ left′.
        first, flip_first = _transposed_for_blas(right[index])
        second, flip_second = _transposed_for_blas(left[index])
        blas.dgemm(1.0, first, second, c=result[index].T, trans_a=flip_first, trans_b=flip_second, overwrite_c=True)
    return result


def _transposed_for_blas(matrix: Floats) -> tuple[Floats, bool]:
    """An array that BLAS can read without a copy, and whether BLAS must still transpose it."""
    return (matrix.T, False) if matrix.flags.c_contiguous else (matrix, True)


def symmetric_square(tall: Floats) -> Floats:
    """tall′ tall, in half the operations of a product."""
    return mirror(blas.dsyrk(1.0, tall.T, lower=True).T)


def times_half(tall: Floats, symmetric: Floats) -> Floats:
    """tall times a triangle T with T + T′ = `symmetric`, in half the operations of a product."""
    half = symmetric.copy()
    diagonal(half)[...] /= 2
    return blas.dtrmm(1.0, half.T, tall.T).T


def mirror(blocks: Floats) -> Floats:
    """Copy each block's upper triangle to its lower one, in place. Strips keep a large transpose in the cache."""
    for start in range(0, blocks.shape[-1], STRIP):
        strip = slice(start, start + STRIP)
        rest = slice(start + STRIP, None)
        corner = blocks[..., strip, strip]
        np.copyto(corner, corner.mT, where=_BELOW[: corner.shape[-1], : corner.shape[-1]])
        blocks[..., rest, strip] = blocks[..., strip, rest].mT
    return blocks


def stacked(blocks: Floats) -> Floats:
    """The blocks one above another, as one tall matrix."""
    *batch, nodes, rows, columns = blocks.shape
    return blocks.reshape(*batch, nodes * rows, columns)


def summed_product(left: Floats, right: Floats) -> Floats:
    """Σⱼ leftⱼ′ rightⱼ over the nodes."""
    return product(stacked(left).mT, stacked(right))


def level_sum(blocks: Floats) -> Floats:
    """The sum over the nodes. For many small blocks, a product with ones is several times quicker than `sum`."""
    shape = blocks.shape
    if shape[-3] < costs.MANY_BLOCKS:
        return blocks.sum(-3)
    return (np.ones(shape[-3]) @ blocks.reshape(*shape[:-2], -1)).reshape(shape[:-3] + shape[-2:])


def add_identity(blocks: Floats) -> Floats:
    """In place."""
    if blocks.shape[-1] < costs.LARGE_BLOCK:
        blocks += np.eye(blocks.shape[-1])
    else:
        diagonal(blocks)[...] += 1
    return blocks


def diagonal(blocks: Floats) -> Floats:
    """A writable view of the diagonals."""
    return np.einsum("...ii->...i", blocks)


def eigen(matrices: Floats) -> tuple[Floats, Floats]:
    """`eigh` of a batch. NumPy's wrapper costs several times what LAPACK needs for one small matrix."""
    if matrices.shape[-1] == 1:
        return matrices[..., 0], np.ones(matrices.shape)
    if matrices.ndim != 3 or len(matrices) > 1:
        if not np.isfinite(matrices.sum()):  # One failed member must not stop the others.
            matrices = np.nan_to_num(matrices, posinf=0, neginf=0)
        return np.linalg.eigh(matrices)
    values, axes, _ = lapack.dsyevd(matrices[0], lower=True)  # As `eigh` does, which keeps the axes' signs.
    return values[None], axes[None]


def invert(blocks: Floats) -> tuple[Floats, Floats]:
    """The inverses of positive definite blocks, which are overwritten, and the sum of their log determinants.

    A block in which rounding has made a pivot negative gives a log determinant of NaN, unless two cancel in it.
    """
    size = blocks.shape[-1]
    if size == 0:
        return blocks, np.zeros(blocks.shape[:-3])
    if size == 1:
        return 1 / blocks, np.log(blocks).sum((-3, -2, -1))
    if size == 2:
        determinants = blocks[..., :1, :1] * blocks[..., 1:, 1:] - blocks[..., :1, 1:] ** 2
        return blocks[..., ::-1, ::-1] * _COFACTOR_SIGNS / determinants, np.log(determinants).sum((-3, -2, -1))
    if size < costs.LARGE_BLOCK and blocks.size == size**2:
        factor, inverse, failed = lapack.dposv(blocks.reshape(size, size), np.eye(size))
        log_determinant = np.nan if failed else 2 * np.log(factor.diagonal()).sum()
        return inverse.reshape(blocks.shape), np.full(blocks.shape[:-3], log_determinant)
    if 2 * size > costs.LARGE_BLOCK:
        return _invert_each(np.ascontiguousarray(blocks))
    if size <= costs.TINY_BLOCK + 1 and blocks.size >= costs.MANY_BLOCKS * size**2:
        return _sweep(_nodes_adjacent(blocks))
    signs, log_determinants = np.linalg.slogdet(blocks)
    if signs.min() <= 0:
        blocks[signs <= 0] = np.eye(size)
        log_determinants[signs <= 0] = np.nan
    return np.linalg.inv(blocks), log_determinants.sum(-1)


def _nodes_adjacent(blocks: Floats) -> Floats:
    """The same blocks, laid out in memory so that arithmetic along the stack is contiguous."""
    if blocks.shape[-3] == 1 or blocks.strides[-3] == blocks.itemsize:
        return blocks
    return np.moveaxis(np.moveaxis(blocks, (-2, -1), (0, 1)).copy(), (0, 1), (-2, -1))


def _sweep(blocks: Floats) -> tuple[Floats, Floats]:
    """`invert` for many tiny blocks, by the sweep operator on all of them at once."""
    determinants = np.ones(blocks.shape[:-2])
    for index in range(blocks.shape[-1]):
        column = blocks[..., index].copy(order="K")
        pivot = column[..., index, None]
        scaled = column / pivot
        blocks -= scaled[..., :, None] * column[..., None, :]
        blocks[..., index] = blocks[..., index, :] = scaled
        blocks[..., index, index] = -1 / pivot[..., 0]
        determinants = determinants * pivot[..., 0]
    return -blocks, np.log(determinants).sum(-1)


def _invert_each(blocks: Floats) -> tuple[Floats, Floats]:
    """`invert` for large blocks, by a Cholesky factor of each, in place."""
    pivots = np.empty(blocks.shape[:-1])
    for index in np.ndindex(blocks.shape[:-2]):
        factor, failed = lapack.dpotrf(blocks[index].T, lower=True, clean=False, overwrite_a=True)
        pivots[index] = np.nan if failed else factor.diagonal()
        lapack.dpotri(factor, lower=True, overwrite_c=True)
    return mirror(blocks), 2 * np.log(pivots).sum((-2, -1))


def level_traces(directions: Floats, precisions: Floats, gradients: Floats) -> Floats:
    """Σⱼ tr(QⱼEₛGⱼEₜ) over one factor's levels, batch axis first. A wide factor's levels share their mean Q."""
    batch, count, width, _ = directions.shape
    levels = precisions.shape[1]
    if width > costs.NARROW_FACTOR:
        left = directions @ level_sum(precisions)[:, None]
        right = level_sum(gradients)[:, None] @ directions
        used = np.count_nonzero(precisions[0].trace(0, 1, 2)) or 1  # The other levels are padding.
        return left.reshape(batch, count, -1) @ right.reshape(batch, count, -1).mT / used
    pairs = precisions.reshape(batch, levels, -1).mT @ gradients.reshape(batch, levels, -1)
    pairs = pairs.reshape(batch, width, width, width, width).swapaxes(2, 3).reshape(pairs.shape)
    flat = directions.reshape(batch, count, width**2)
    return flat @ pairs @ flat.mT


# Between stacks and sparse matrices.


def with_equal_rows(values: Floats, columns: Indices, width: int) -> sparse.csr_array:
    """The sparse matrix whose rows have these `values` in these `columns` (both rows × entries)."""
    index_type = sparse.get_index_dtype(maxval=max(values.size, width))
    pointers = np.arange(0, values.size + 1, values.shape[1], dtype=index_type)
    indices = columns.astype(index_type, copy=False).ravel()
    return sparse.csr_array((values.ravel(), indices, pointers), (len(values), width))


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
    side_by_side = np.moveaxis(vectors, -2, 0).reshape(rows, prod(batch) * columns)
    found = (matrix @ side_by_side).reshape(matrix.shape[0], *batch, columns)
    return np.ascontiguousarray(np.moveaxis(found, 0, -2))


def runs(count: int, length: int) -> Iterator[slice]:
    """`count` items, so many at a time."""
    return (slice(start, start + length) for start in range(0, count, length))


def chunks(count: int, numbers_each: float, numbers: float = costs.NUMBERS_PER_CHUNK) -> Iterator[slice]:
    """Runs of `count` items, each of which holds about so many `numbers`."""
    return runs(count, int(numbers // numbers_each) + 1)


def diagonal_blocks(matrix: sparse.sparray, span: slice, width: int) -> Floats:
    """The blocks (levels × width × width) on a `span` of a sparse matrix's diagonal."""
    effects = np.arange(span.start, span.stop).reshape(-1, width)
    rows, columns = np.broadcast_arrays(effects[:, :, None], effects[:, None, :])
    return matrix[rows.ravel(), columns.ravel()].reshape(rows.shape)


def sums_by(groups: Indices, count: int, left: Floats, right: Floats) -> Floats:
    """Σ leftᵢ rightᵢ′ over each group's rows (count × left's width × right's width)."""
    sums = np.zeros((count, left.shape[1], right.shape[1]))
    for row, column in np.ndindex(sums.shape[1:]):
        np.add.at(sums[:, row, column], groups, left[:, row] * right[:, column])
    return sums
