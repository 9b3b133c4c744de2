"""Algebra on stacks of matrices, shaped (..., nodes, rows, columns)."""

import numpy as np
from scipy.linalg import lapack

from ..arrays import Floats

# BLAS pays a fixed price for each matrix. For many tiny ones, arithmetic along the stack is far quicker.
TINY, MANY = 3, 300
LARGE = 24


def product(left: Floats, right: Floats) -> Floats:
    rows, inner = left.shape[-2:]
    if inner == 1:
        return left * right
    if inner <= TINY and rows <= TINY and max(left.size // rows, right.size // right.shape[-1]) >= MANY * inner:
        return np.einsum("...ij,...jk->...ik", _nodes_adjacent(left), _nodes_adjacent(right))
    return left @ right


def stacked(blocks: Floats) -> Floats:
    """The blocks one above another, as one tall matrix."""
    *batch, nodes, rows, columns = blocks.shape
    return blocks.reshape(*batch, nodes * rows, columns)


def summed_product(left: Floats, right: Floats) -> Floats:
    """Σⱼ leftⱼ′ rightⱼ over the nodes."""
    return stacked(left).mT @ stacked(right)


def diagonal(blocks: Floats) -> Floats:
    """A writable view of the diagonals."""
    return np.einsum("...ii->...i", blocks)


def eigen(matrices: Floats) -> tuple[Floats, Floats]:
    """`eigh` of a batch. NumPy's wrapper costs several times what LAPACK needs for one small matrix."""
    if matrices.shape[-1] == 1:
        return matrices[..., 0], np.ones(matrices.shape)
    if matrices.ndim != 3 or len(matrices) > 1:
        return np.linalg.eigh(matrices)
    values, axes, _ = lapack.dsyevd(matrices[0])
    return values[None], axes[None]


def invert(blocks: Floats) -> tuple[Floats, Floats]:
    """The inverses of positive definite blocks, which are overwritten, and the sum of their log determinants.

    A block that rounding has left indefinite gives a log determinant of NaN.
    """
    size = blocks.shape[-1]
    if size == 1:
        return 1 / blocks, np.log(blocks[..., 0, 0]).sum(-1)
    if size >= LARGE or blocks.size == size**2:
        return _invert_each(np.ascontiguousarray(blocks))
    if size <= TINY + 1 and blocks.size >= MANY * size**2:
        return _sweep(_nodes_adjacent(blocks))
    signs, log_determinants = np.linalg.slogdet(blocks)
    if signs.min() <= 0:
        blocks[signs <= 0], log_determinants[signs <= 0] = np.eye(size), np.nan
    return np.linalg.inv(blocks), log_determinants.sum(-1)


def _nodes_adjacent(blocks: Floats) -> Floats:
    if blocks.shape[-3] == 1 or blocks.strides[-3] == blocks.itemsize:
        return blocks
    return np.moveaxis(np.moveaxis(blocks, (-2, -1), (0, 1)).copy(), (0, 1), (-2, -1))


def _sweep(blocks: Floats) -> tuple[Floats, Floats]:
    determinants = 1.0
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
        factor, failed = lapack.dpotrf(blocks[index].T, lower=True, overwrite_a=True)
        pivots[index] = np.nan if failed else factor.diagonal()
        lapack.dpotri(factor, lower=True, overwrite_c=True)
    diagonal(blocks)[...] /= 2
    return blocks + blocks.mT, 2 * np.log(pivots).sum((-2, -1))
