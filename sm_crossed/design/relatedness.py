"""A known covariance among a grouping factor's levels: kinship, a phylogeny, or distances in space."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse
from scipy.linalg import solve_triangular

from ..support import limits
from ..support.display import Displayed
from ..support.errors import CrossedError, DataError
from ..support.types import Floats, Indices, record
from .tables.labels import examples, level_text

# Shares of the mean variance. A matrix that was saved with six digits is asymmetric or indefinite by less than
# `ROUNDING`. A singular one has its eigenvalues raised to `LEAST_EIGENVALUE`, so that it has an inverse.
ROUNDING = 1e-5
LEAST_EIGENVALUE = 1e-8


@record
class Relatedness(Displayed):
    """A covariance matrix A among the `levels`, whose diagonal is `variances`.

    It is held as a sparse lower triangular `root` R with R′R = A⁻¹, whose rows and columns are the levels in `order`.
    """

    levels: pd.Index
    variances: Floats
    root: sparse.csr_array
    order: Indices

    @property
    def inbreeding(self) -> pd.Series:
        """For a pedigree, each animal's coefficient of inbreeding."""
        return pd.Series(self.variances - 1, self.levels, name="inbreeding")

    def to_frame(self) -> pd.DataFrame:
        """The matrix itself, with the levels as its rows and columns.

        Examples
        --------
        >>> smc.pedigree(parents).to_frame().loc["calf", "sire"]
        """
        count = len(self.levels)
        limits.require_memory(4.0 * count**2, f"That is for a dense matrix of {count:,} levels.")
        factor = solve_triangular(self.root.toarray(), np.eye(count), lower=True)[np.argsort(self.order)]
        return pd.DataFrame(factor @ factor.T, self.levels, self.levels)

    def sections(self) -> list[str | pd.DataFrame]:
        return [f"A covariance among {len(self.levels):,} levels, with a mean variance of {self.variances.mean():.4g}"]


def read_covariances(covariances: Any) -> dict[str, Relatedness]:
    """From the argument `covariances`."""
    if covariances is None:
        return {}
    if not isinstance(covariances, Mapping):
        raise CrossedError("covariances must be a dict by grouping factor, such as {'animal': A}.")
    return {name: _read(f"The covariance of {name!r}", given) for name, given in covariances.items()}


def _read(subject: str, given: Any) -> Relatedness:
    if isinstance(given, Relatedness):
        return given
    if not isinstance(given, pd.DataFrame):
        raise CrossedError(
            f"{subject} must be a DataFrame with the levels as its index and columns, or come from smc.pedigree. "
            "For an array, write pd.DataFrame(A, index=ids, columns=ids)."
        )
    limits.require_memory(6.0 * given.size, f"{subject} is a dense matrix of {len(given):,} levels.")
    matrix = _symmetric(subject, _aligned(subject, given), given.index)
    factor = _cholesky(subject, matrix)
    root, _ = linalg.lapack.dtrtri(factor, lower=True)
    return Relatedness(given.index.copy(), matrix.diagonal().copy(), sparse.csr_array(root), np.arange(len(matrix)))


def _aligned(subject: str, frame: pd.DataFrame) -> Floats:
    """With the columns in the order of the rows. They are matched as text, since read_csv makes headers text."""
    rows = pd.Index([level_text(label) for label in frame.index.tolist()])
    columns = pd.Index([level_text(label) for label in frame.columns.tolist()])
    if len(rows) != len(columns) or not len(rows):
        raise DataError(f"{subject} must be square, not {frame.shape}. If a column holds the ids, make it the index.")
    if not rows.is_unique:
        raise DataError(f"{subject} has more than one row for {examples(frame.index[rows.duplicated()].tolist())}.")
    unmatched = frame.index[~rows.isin(columns)]
    if len(unmatched):
        raise DataError(f"{subject} has rows without a column of the same label: {examples(unmatched.tolist())}.")
    try:
        matrix = frame.to_numpy(float, na_value=np.nan)[:, columns.get_indexer(rows)]
    except (TypeError, ValueError):
        raise DataError(f"{subject} must hold only numbers.") from None
    if not np.isfinite(matrix).all():
        raise DataError(f"{subject} has {(~np.isfinite(matrix)).sum():,} missing or infinite entries.")
    return np.asarray(matrix)


def _symmetric(subject: str, matrix: Floats, levels: pd.Index) -> Floats:
    gaps = abs(matrix - matrix.T)
    if gaps.max() > ROUNDING * abs(matrix).max():
        row, column = np.unravel_index(gaps.argmax(), gaps.shape)
        first, second = levels[[row, column]].tolist()
        raise DataError(
            f"{subject} is not symmetric: it has {matrix[row, column]:g} for {first!r} and {second!r}, but "
            f"{matrix[column, row]:g} for {second!r} and {first!r}."
        )
    return (matrix + matrix.T) / 2


def _cholesky(subject: str, matrix: Floats) -> Floats:
    """The lower triangular factor, of the nearest matrix that is clearly positive definite if this one is not."""
    unit = matrix.diagonal().mean()
    factor, failed = linalg.lapack.dpotrf(matrix, lower=True, clean=True)
    if not failed and factor.diagonal().min() ** 2 > ROUNDING * unit:
        return np.asarray(factor)
    eigenvalues, axes = linalg.eigh(matrix, driver="evd")
    if not unit > 0 or eigenvalues[0] < -ROUNDING * unit * np.sqrt(len(matrix)):
        raise DataError(
            f"{subject} is not positive semidefinite: its eigenvalues run from {eigenvalues[0]:.3g} to "
            f"{eigenvalues[-1]:.3g}. Is it a matrix of distances, or of correlations from pairwise complete data?"
        )
    raised = axes * np.maximum(eigenvalues, LEAST_EIGENVALUE * unit) @ axes.T
    return np.asarray(linalg.cholesky(raised, lower=True))
