"""Tables of the linear map from the first stage's M to B′MB, for a border B that is sparse and constant."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from ..support.arrays import Floats, Indices
from ..support.record import record

# A later stage's panel: its nodes, the size of a block, and the panel's width.
Shape = tuple[int, int, int]


@record
class Table:
    """Maps the M of some `nodes`, column by column, to the upper triangle of B′MB in one later `stage`'s panel.

    Each of the nodes stands for all of its kind: those with the same cross-products, and so the same M.
    The diagonal is halved, so that adding the transpose completes the panel.
    """

    nodes: Indices
    stage: int
    matrix: sparse.csr_array

    def downdate(self, middle: Floats) -> Floats:
        """From the blocks of all nodes (batch × nodes × size × size), the flattened panel."""
        by_column = np.moveaxis(middle[..., self.nodes, :, :], -1, -3)
        return times_each(self.matrix.T, by_column.reshape(*middle.shape[:-3], 1, -1, 1))

    def quadratic(self, inverse: Floats, size: int) -> Floats:
        """The transposed map: from a panel of K, half of each kind's sum of B K B′ (batch × kinds × size × size)."""
        batch = inverse.shape[:-3]
        by_column = times_each(self.matrix, inverse.reshape(*batch, 1, -1, 1))
        return np.moveaxis(by_column.reshape(*batch, size, -1, size), -3, -1)


def times_each(matrix: sparse.sparray, blocks: Floats) -> Floats:
    """A sparse matrix times the stacked blocks of each member of a batch (batch × its rows × columns)."""
    *batch, _, _, columns = blocks.shape
    rows, inner = matrix.shape
    side_by_side = blocks.reshape(-1, inner, columns).swapaxes(0, 1).reshape(inner, -1)
    return (matrix @ side_by_side).reshape(rows, -1, columns).swapaxes(0, 1).reshape(*batch, -1, columns)


def rows_of(nodes: Indices, size: int) -> Indices:
    """The nodes' rows of B."""
    return (nodes[:, None] * size + np.arange(size)).ravel()


def build_tables(
    nodes: Indices, kinds: Indices, size: int, parts: list[sparse.csr_array], shapes: Sequence[Shape]
) -> Iterator[Table]:
    """A table for each later stage. `parts` are B's columns for each of them, and `kinds` has every node's kind."""
    _, first, kind = np.unique(kinds[nodes], return_index=True, return_inverse=True)
    own_rows = [part[rows_of(nodes, size)] for part in parts]
    for index, shape in enumerate(shapes):
        # One sparse product sums each kind's pairs: its rows are (kind, effect, later effect), and only those in use.
        left = own_rows[index].tocoo()
        effects = left.shape[1]
        node, effect = np.divmod(left.row, size)
        keys, key = np.unique((kind[node] * size + effect) * effects + left.col, return_inverse=True)
        by_key = sparse.csr_array((left.data, (key, node)), shape=(len(keys), len(nodes)))
        key_starts = np.searchsorted(keys, np.arange(len(first) * size + 1) * effects)
        onward = [_within_node(part, later[1]) for part, later in zip(own_rows[index:], shapes[index:], strict=True)]
        right = sparse.hstack(onward).tocsr()
        by_column = [
            _upper_triangle(by_key @ right[column::size], keys % effects, shape, key_starts) for column in range(size)
        ]
        yield Table(nodes[first], index, sparse.vstack(by_column, format="csr") if size > 1 else by_column[0])


def _within_node(part: sparse.csr_array, size: int) -> sparse.csr_array:
    return sparse.csr_array((part.data, part.indices % size, part.indptr), shape=(part.shape[0], size))


def _upper_triangle(sums: sparse.csr_array, effect: Indices, shape: Shape, key_starts: Indices) -> sparse.csr_array:
    """Regroup the rows of `sums`, each of which is for one later `effect`, into table rows."""
    nodes, size, width = shape
    entries = nodes * size * width
    index_type = sparse.get_index_dtype(maxval=max(entries, sums.nnz))
    past_diagonal = sums.indices - np.repeat((effect % size).astype(index_type), np.diff(sums.indptr))
    sums.data[past_diagonal == 0] /= 2
    kept = np.flatnonzero(past_diagonal >= 0)
    pointers = np.searchsorted(kept, sums.indptr).astype(index_type)
    row_starts = np.repeat((effect * width).astype(index_type), np.diff(pointers))
    places = sums.indices[kept].astype(index_type) + row_starts
    return sparse.csr_array((sums.data[kept], places, pointers[key_starts]), (len(key_starts) - 1, entries))
