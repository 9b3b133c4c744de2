"""Z′WZ for wide terms, such as smooths, whose rows have too many pairs of entries to keep a product for each.

A *cell* is the rows, or the pairs of rows, that have the same effects. Its share of Z′WZ is one dense product.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from ..support import costs
from ..support.blocks import chunks
from ..support.types import Floats, Indices, record
from .pattern import Pattern


def combined(*columns: Floats) -> Indices:
    """A code, from 0 up, for each distinct combination of some vectors' values."""
    codes = np.zeros(len(columns[0]), dtype=int)
    for column in columns:
        own, found = pd.factorize(column)
        if len(found) > 1:
            codes = pd.factorize(codes * len(found) + own)[0] if codes.any() else own
    return codes


def examples_of(codes: Indices) -> Indices:
    """The place of one member of each code."""
    places = np.empty(codes.max() + 1, dtype=int)
    places[codes] = np.arange(len(codes))
    return places


@record
class Cells:
    """Pairs of a pattern's rows, `left` and `right`, with the cell of each as its one of `codes`."""

    pattern: Pattern
    left: Indices
    right: Indices
    codes: Indices

    @classmethod
    def of(cls, pattern: Pattern, pairs: tuple[Indices, Indices] | None) -> "Cells | None":
        """None unless the rows are wide, and the cells large enough to repay their products."""
        effects = pattern.random.indices.reshape(pattern.rows, -1)
        if not costs.WIDE_ROW <= effects.shape[1] == pattern.width:
            return None
        # A level's effects are side by side, so the first of each run tells the rest.
        of_rows = combined(effects[:, 0], *effects[:, 1:][:, (np.diff(effects, axis=1) != 1).any(axis=0)].T)
        left, right = pairs or (np.arange(pattern.rows),) * 2
        codes = combined(of_rows[left], of_rows[right]) if pairs else of_rows
        return cls(pattern, left, right, codes) if len(codes) >= costs.LARGE_CELL * (codes.max() + 1) else None

    def take(self, chosen: Indices) -> "Cells":
        return Cells(self.pattern, self.left[chosen], self.right[chosen], self.codes[chosen])

    @cached_property
    def _runs(self) -> Indices:
        """The pairs in runs of one cell and one length (runs × length), with −1 in the places that are left over."""
        counts = np.bincount(self.codes)
        length = int(min(np.median(counts[counts > 0]), costs.LONGEST_RUN))
        padded = -(-counts // length) * length
        runs = np.full(padded.sum(), -1)
        shifts = np.cumsum(padded - counts) - (padded - counts)
        runs[np.arange(len(self.codes)) + shifts.repeat(counts)] = np.argsort(self.codes, kind="stable")
        return runs.reshape(-1, length)

    def _chunks(self) -> Iterator[tuple[Indices, Floats, Floats]]:
        """Some runs, and the values of their left and their right rows (runs × length × entries)."""
        values = self.pattern.random.data.reshape(self.pattern.rows, -1)
        entries = values.shape[1]
        for chunk in chunks(len(self._runs), entries * (self._runs.shape[1] + entries), costs.NUMBERS_IN_CACHE):
            runs = self._runs[chunk]
            left = values.take(self.left[runs], axis=0)
            yield runs, left, left if self.left is self.right else values.take(self.right[runs], axis=0)

    def sums(self, weights: Floats, positions: Indices, size: int) -> Floats:
        """Σₖ wₖ z[leftₖ] z[rightₖ]′, with each cell's entries added at its `positions` (cells × entries²)."""
        total = np.zeros(size)
        padded = np.append(weights, 0)
        for runs, left, right in self._chunks():
            blocks = left.mT @ (right * padded[runs][..., None])
            np.add.at(total, positions[self.codes[runs[:, 0]]].ravel(), blocks.ravel())
        return total

    def forms(self, matrix: Floats, positions: Indices) -> Floats:
        """The transpose of `sums`: z[leftₖ]′ K z[rightₖ] for each pair, from the flat entries of K."""
        found = np.empty(len(self.codes) + 1)
        for runs, left, right in self._chunks():
            blocks = matrix[positions[self.codes[runs[:, 0]]]].reshape(len(runs), left.shape[2], -1)
            found[runs] = np.vecdot(left @ blocks, right)
        return found[:-1]

    def sums_by_kind(self, kinds: Indices, weights: Floats, positions: Indices, size: int) -> sparse.csr_array:
        """The `sums` of the pairs of each kind (kinds × size)."""
        by_kind = (np.flatnonzero(kinds == kind) for kind in range(kinds.max() + 1))
        rows = [sparse.csr_array(self.take(own).sums(weights[own], positions, size)[None]) for own in by_kind]
        return sparse.vstack(rows, format="csr")
