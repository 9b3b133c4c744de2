"""Known sampling variances of the rows, as in a meta-analysis, and a known covariance among the rows."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ...support.errors import DataError
from ...support.types import Floats, Indices
from .relatedness import ROUNDING
from .table import Table, is_renumbered
from .values import examples, level_text


def read_matrix(table: Table, given: Any) -> tuple[sparse.csr_array, Indices]:
    """The matrix, and each of the table's rows' place in it. A DataFrame is matched by its labels."""
    is_labelled = isinstance(given, pd.DataFrame)
    if given.shape[0] != given.shape[1] or not (is_labelled or given.shape[0] == len(table)):
        raise DataError(
            f"A matrix of variances needs a row and a column for each of the data's {len(table):,} rows, before any "
            f"are dropped, but it has the shape {given.shape}."
        )
    places = np.arange(given.shape[0])
    if is_labelled:
        places = _places_by_label(table, given.index)
        given = given.iloc[:, _columns_by_label(given)]
    try:
        numbers = given if sparse.issparse(given) else np.asarray(given, dtype=float)
    except (TypeError, ValueError):
        raise DataError("The matrix of variances must hold only numbers.") from None
    matrix = sparse.csr_array(numbers, dtype=float, copy=True)
    matrix.eliminate_zeros()
    return matrix, places


def _places_by_label(table: Table, labels: pd.Index) -> Indices:
    if labels.equals(table.index):
        return np.arange(len(labels))
    # The labels 0, 1, 2, … may be pandas' default, and then name no row of a table that has been put in another order.
    may_be_bare = is_renumbered(labels) and len(labels) == len(table)
    if may_be_bare or not (labels.is_unique and table.index.is_unique and table.index.isin(labels).all()):
        raise DataError(
            "The labels of the matrix of variances do not match the data's index one to one, or are only pandas' "
            "default ones. Pass its .to_numpy() if the order is already right, and its .loc[data.index, data.index] "
            "if the labels are."
        )
    return labels.get_indexer(table.index)


def _columns_by_label(frame: pd.DataFrame) -> Indices:
    """The column of each row. They are matched as text, since read_csv makes headers text."""
    rows, columns = (pd.Index([level_text(label) for label in axis.tolist()]) for axis in frame.axes)
    if rows.equals(columns):
        return np.arange(len(rows))
    if not (columns.is_unique and columns.isin(rows).all()):
        raise DataError(
            "The matrix of variances has other labels for its columns than for its rows. "
            "Pass its .to_numpy() if both are in the data's order."
        )
    return columns.get_indexer(rows)


def precisions_of(variances: Floats, labels: pd.Index) -> Floats:
    """The weights of the rows with these `labels`."""
    if (variances <= 0).any():
        rows = examples(labels[variances <= 0].tolist())
        raise DataError(f"Sampling variances must be above zero, and are not in the rows {rows}. Leave those out.")
    return 1 / variances


def correlation_among(matrix: sparse.csr_array, places: Indices, labels: pd.Index) -> sparse.csr_array | None:
    """That of the rows at these `places`, or None if they have none.

    A place that is repeated, as when a study is copied to plan a larger analysis, is an independent copy.
    """
    entries = matrix[places][:, places].tocoo()
    copies = pd.Series(places).groupby(places).cumcount().to_numpy()
    sds = np.sqrt(matrix.diagonal()[places])
    entries.data *= (copies[entries.row] == copies[entries.col]) / sds[entries.row] / sds[entries.col]
    correlation = entries.tocsr()
    gaps = abs(correlation - correlation.T).tocoo()
    if (is_wrong := ~(gaps.data <= ROUNDING)).any():
        first, second = labels[[gaps.row[is_wrong][0], gaps.col[is_wrong][0]]].tolist()
        raise DataError(
            f"The matrix of variances must be symmetric and finite, and is not for the rows {first!r} and {second!r}."
        )
    correlation = (correlation + correlation.T) / 2
    return correlation if correlation.count_nonzero() > len(places) else None
