"""Nodes that each meet a few effects of one large dense block, when a table of their pairs would cost too much."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ..support import costs
from ..support.arrays import Floats, Indices
from .coupling import block_rows


class ScatteredCoupling:
    """`rows` is B, with `size` rows a node. Each chunk has some nodes, the columns that each meets, and B on those."""

    def __init__(self, rows: sparse.csr_array, size: int) -> None:
        self._rows = rows
        self._transposed = rows.T.tocsr()
        self._size = size
        nodes = rows.shape[0] // size
        width = rows.shape[1]
        entries = rows.tocoo()
        keys, key = np.unique(entries.row.astype(int) // size * width + entries.col, return_inverse=True)
        # For each pair of a node and a column. A last entry of zero pads each node to the widest of its chunk.
        columns = np.append(keys % width, 0)
        values = np.zeros((len(keys) + 1, size))
        values[key, entries.row % size] = entries.data
        counts = np.bincount(keys // width, minlength=nodes)
        starts = np.cumsum(counts) - counts
        order = np.argsort(counts, kind="stable")
        chunk_of = np.cumsum(counts[order] ** 2) // costs.GATHERED_PAIRS_PER_CHUNK
        self._chunks: list[tuple[Indices, Indices, Floats]] = []
        for chosen in np.split(order, np.flatnonzero(np.diff(chunk_of)) + 1):
            slots = np.arange(counts[chosen[-1]])
            places = np.where(slots < counts[chosen, None], starts[chosen, None] + slots, -1)
            self._chunks.append((chosen, columns[places], values[places]))

    def downdates(self, middle: Floats) -> list[Floats]:
        nodes = middle.shape[-3]
        width = self._rows.shape[1]
        panel = np.empty((*middle.shape[:-3], 1, width, width))
        for index in np.ndindex(middle.shape[:-3]):
            weighted = block_rows(middle[index], np.arange(nodes), nodes) @ self._rows
            (self._transposed @ weighted).toarray(out=panel[index][0])
        return [panel]

    def quadratic(self, inverse: Sequence[Floats]) -> Floats:
        (panel,) = inverse
        size = self._size
        entries = panel.reshape(len(panel), -1)
        result = np.empty((len(panel), self._rows.shape[0] // size, size, size))
        for nodes, columns, values in self._chunks:
            met = entries.take(columns[..., None] * panel.shape[-1] + columns[:, None], axis=1)
            result[:, nodes] = values.mT @ met @ values
        return result
