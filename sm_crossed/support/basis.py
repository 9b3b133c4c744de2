"""An orthonormal basis for a matrix's columns, found without losing digits to their units or origin."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from . import costs
from .blocks import multiply
from .types import Floats, Indices, record

# A column is redundant when the earlier ones leave less than this share of its spread. It is lme4's threshold.
REDUNDANT = 1e-7
# What rounding leaves of a dependent column: these shares of its length before centring, and after.
ROUNDING = 1e-14
ROUNDING_IN_QR = 1e-12
# Above this share, a Cholesky factor of X′X has digits to spare, and costs far less than a QR decomposition.
CLEARLY_INDEPENDENT = 1e-3


@record
class Basis:
    """√w · X[:, kept] @ transform = columns, which are orthonormal.

    `transform` is upper triangular. X @ `null_space` is zero, with one direction for each column not kept.
    """

    kept: Indices
    transform: Floats
    columns: Floats
    null_space: Floats


def orthonormalise(
    matrix: Floats, root_weights: Floats | None = None, centred_shares: Callable[[], Floats] | None = None
) -> Basis:
    """Orthonormalise from left to right, passing over each column that the earlier ones explain.

    `centred_shares` gives the share of each column's length that is not due to its variables' distance from zero.
    """
    rows, width = matrix.shape
    centred = matrix
    shifts = np.zeros(width)  # matrix = centred + matrix[:, :1] * shifts
    has_intercept = width > 1 and matrix[0, 0] != 0 and (matrix[:, 0] == matrix[0, 0]).all()
    if has_intercept:
        means = matrix.mean(axis=0)
        means[0] = 0
        centred = matrix - means
        shifts = means / matrix[0, 0]
    if root_weights is not None:
        centred = centred * root_weights[:, None]
    triangle = _clear_cholesky(centred) if width <= rows else None
    kept = np.arange(width)
    null_space = np.empty((width, 0))
    if triangle is None:
        full = np.asarray(np.linalg.qr(centred, mode="r"))
        lengths = np.linalg.norm(full, axis=0)
        sizes = np.linalg.norm(full + full[:, :1] * shifts, axis=0)
        reference = np.minimum(lengths, sizes * centred_shares()) if centred_shares else lengths
        kept = _independent_columns(full, REDUNDANT * reference + ROUNDING * sizes + ROUNDING_IN_QR * lengths)
        rotation, triangle = np.linalg.qr(full[:, kept])
        null_space = np.delete(np.eye(width), kept, axis=1)
        null_space[kept] = -np.linalg.solve(triangle, rotation.T @ np.delete(full, kept, axis=1))
        centred = centred[:, kept]
    transform = lapack.dtrtri(triangle)[0] if len(kept) else triangle
    columns = multiply(centred, transform) if width > costs.LARGE_BLOCK else centred @ transform
    if has_intercept:
        transform[0] -= shifts[kept] @ transform
        null_space[0] -= shifts @ null_space
    return Basis(kept, np.ascontiguousarray(transform), columns, null_space)


def _clear_cholesky(matrix: Floats) -> Floats | None:
    """The upper Cholesky factor of X′X, if the columns are clearly independent."""
    gram = matrix.T @ matrix
    triangle, failed = lapack.dpotrf(gram)
    is_unclear = failed or (triangle.diagonal() < CLEARLY_INDEPENDENT * np.sqrt(gram.diagonal())).any()
    return None if is_unclear else triangle


def _independent_columns(matrix: Floats, thresholds: Floats) -> Indices:
    """By Gram-Schmidt, those that the earlier ones leave more than their threshold of."""
    kept: list[int] = []
    found = np.empty(matrix.shape[::-1])
    for index, column in enumerate(matrix.T):
        span = found[: len(kept)]
        for _ in range(2):  # The second pass removes what rounding left of the first.
            column = column - (span @ column) @ span
        length = np.linalg.norm(column)
        if length > thresholds[index]:
            found[len(kept)] = column / length
            kept.append(index)
        if len(kept) == len(matrix):  # They span every column that is left.
            break
    return np.array(kept, dtype=int)
