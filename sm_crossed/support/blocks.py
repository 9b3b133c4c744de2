"""Algebra on stacks of matrices, shaped (..., nodes, rows, columns)."""

import itertools
from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy.linalg import blas, lapack

from .arrays import Floats

# BLAS pays a fixed price for each matrix. For many tiny ones, arithmetic along the stack is far quicker.
TINY, MANY = 3, 300
LARGE = 40
# From this many multiplications on, a product is worth the threads of SciPy's BLAS.
HEAVY = 3e6
STRIP = 96
_BELOW = np.tri(STRIP, k=-1, dtype=bool)
_COFACTOR_SIGNS = np.array([[1.0, -1.0], [-1.0, 1.0]])


def product(left: Floats, right: Floats) -> Floats:
    rows, inner = left.shape[-2:]
    if inner == 1:
        return left * right
    columns = right.shape[-1]
    if rows == columns == 1 and left.size >= MANY * inner:
        return np.einsum("...ij,...jk->...ik", left, right)
    if inner > TINY:
        return left @ right if rows * inner * columns < HEAVY else multiply(left, right)
    if left.size + right.size >= MANY * inner * (inner + columns) and rows <= TINY and columns <= 2 * TINY:
        return np.einsum("...ij,...jk->...ik", _nodes_adjacent(left), _nodes_adjacent(right))
    return left @ right


def multiply(left: Floats, right: Floats) -> Floats:
    if left.shape[-2] * left.shape[-1] * right.shape[-1] < HEAVY:
        return left @ right
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (np.broadcast_to(side, batch + side.shape[-2:]) for side in (left, right))
    result = np.empty((*batch, left.shape[-2], right.shape[-1]))
    for index in np.ndindex(batch):
        # BLAS reads by columns, so it is given the transposed product, with each side as it lies in memory.
        (a, flip_a), (b, flip_b) = (
            (m.T, False) if m.flags.c_contiguous else (m, True) for m in (right[index], left[index])
        )
        blas.dgemm(1.0, a, b, c=result[index].T, trans_a=flip_a, trans_b=flip_b, overwrite_c=True)
    return result


def weighted_square(weights: Floats, tall: Floats) -> Floats:
    """tall′ diag(weights) tall, for weights that are not negative, in half the operations of a product."""
    return mirror(blas.dsyrk(1.0, (np.sqrt(weights)[:, None] * tall).T, lower=True).T)


def times_half(tall: Floats, symmetric: Floats) -> Floats:
    """tall times a triangle T with T + T′ = `symmetric`, in half the operations of a product."""
    half = symmetric.copy()
    diagonal(half)[...] /= 2
    return blas.dtrmm(1.0, half.T, tall.T).T


def mirror(blocks: Floats) -> Floats:
    """Copy each block's upper triangle to its lower one, in place. Strips keep a large transpose in the cache."""
    for start in range(0, blocks.shape[-1], STRIP):
        strip, rest = slice(start, start + STRIP), slice(start + STRIP, None)
        corner = blocks[..., strip, strip]
        np.copyto(corner, corner.mT, where=_BELOW[: corner.shape[-1], : corner.shape[-1]])
        blocks[..., rest, strip] = blocks[..., strip, rest].mT
    return blocks


def stacked(blocks: Floats) -> Floats:
    """The blocks one above another, as one tall matrix."""
    shape = blocks.shape
    return blocks.reshape(shape[:-3] + (shape[-3] * shape[-2], shape[-1]))  # noqa: RUF005 (called very often)


def summed_product(left: Floats, right: Floats) -> Floats:
    """Σⱼ leftⱼ′ rightⱼ over the nodes."""
    return product(stacked(left).mT, stacked(right))


def level_sum(blocks: Floats) -> Floats:
    """The sum over the nodes. For many small blocks, a product with ones is several times quicker than `sum`."""
    shape = blocks.shape
    if shape[-3] < MANY:
        return blocks.sum(-3)
    return (np.ones(shape[-3]) @ blocks.reshape(*shape[:-2], -1)).reshape(shape[:-3] + shape[-2:])


@cache
def _small_identity(size: int) -> Floats:
    return np.eye(size)


def add_identity(blocks: Floats) -> Floats:
    """In place."""
    if blocks.shape[-1] < LARGE:
        blocks += _small_identity(blocks.shape[-1])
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
        return np.linalg.eigh(matrices if np.isfinite(matrices.sum()) else np.nan_to_num(matrices, posinf=0, neginf=0))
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
    if size < LARGE and blocks.size == size**2:
        factor, inverse, failed = lapack.dposv(blocks.reshape(size, size), _small_identity(size))
        log_determinant = np.nan if failed else 2 * np.log(factor.diagonal()).sum()
        return inverse.reshape(blocks.shape), np.full(blocks.shape[:-3], log_determinant)
    if 2 * size > LARGE:
        return _invert_each(np.ascontiguousarray(blocks))
    if size <= TINY + 1 and blocks.size >= MANY * size**2:
        return _sweep(_nodes_adjacent(blocks))
    signs, log_determinants = np.linalg.slogdet(blocks)
    if signs.min() <= 0:
        blocks[signs <= 0], log_determinants[signs <= 0] = np.eye(size), np.nan
    return np.linalg.inv(blocks), log_determinants.sum(-1)


def invert_in_pieces(blocks: Floats, pieces: Sequence[Sequence[slice]]) -> tuple[Floats, Floats]:
    """`invert`, for blocks that are zero between some `pieces`, each of which is a list of runs of rows."""
    if not pieces:
        return invert(blocks)
    total = np.zeros(blocks.shape[:-3])
    for runs in pieces:
        inverse, log_determinant = invert(np.block([[blocks[..., rows, columns] for columns in runs] for rows in runs]))
        edges = itertools.accumulate((run.stop - run.start for run in runs), initial=0)
        places = list(zip(runs, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
        for (rows, own_rows), (columns, own_columns) in itertools.product(places, repeat=2):
            blocks[..., rows, columns] = inverse[..., own_rows, own_columns]
        total += log_determinant
    return blocks, total


def _nodes_adjacent(blocks: Floats) -> Floats:
    if blocks.shape[-3] == 1 or blocks.strides[-3] == blocks.itemsize:
        return blocks
    return np.moveaxis(np.moveaxis(blocks, (-2, -1), (0, 1)).copy(), (0, 1), (-2, -1))


def _sweep(blocks: Floats) -> tuple[Floats, Floats]:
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
    pivots = np.empty(blocks.shape[:-1])
    for index in np.ndindex(blocks.shape[:-2]):
        factor, failed = lapack.dpotrf(blocks[index].T, lower=True, clean=False, overwrite_a=True)
        pivots[index] = np.nan if failed else factor.diagonal()
        lapack.dpotri(factor, lower=True, overwrite_c=True)
    return mirror(blocks), 2 * np.log(pivots).sum((-2, -1))
