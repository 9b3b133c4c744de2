"""The first stage's cross-products B with the later ones, when most of them are zero."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ..support.arrays import Floats, Indices
from ..support.blocks import diagonal, mirror
from ..support.record import record
from .coupling import DenseCoupling
from .scattered_coupling import ScatteredCoupling
from .stage import Stage
from .tables import Shape, Table, times_each


@record
class SparseCoupling:
    """A `Coupling` whose `parts` are B's columns for each later stage, which have panels of these `shapes`.

    Most nodes are in `tables`, and the others are `untabled` in some other form. For each node, `first_of_kind` is the
    one that stands for its kind, and `kind_size` (nodes × 1 × 1) counts that kind.
    """

    stage: Stage
    shapes: Sequence[Shape]
    parts: list[sparse.csr_array]
    tables: Sequence[Table]
    first_of_kind: Indices
    kind_size: Floats
    untabled: Sequence[tuple[Indices, DenseCoupling | ScatteredCoupling]]

    def downdates(self, middle: Floats) -> list[Floats]:
        panels: dict[int, Floats] = {}
        for table in self.tables:
            part = table.downdate(middle).reshape(*middle.shape[:-3], *self.shapes[table.stage])
            _accumulate(panels, table.stage, part)
        for panel in panels.values():
            blocks = mirror(panel[..., : panel.shape[-2]])
            diagonal(blocks)[...] *= 2
        for nodes, coupling in self.untabled:
            for stage, part in enumerate(coupling.downdates(middle[..., nodes, :, :])):
                _accumulate(panels, stage, part)
        return list(panels.values())

    def quadratic(self, inverse: Sequence[Floats]) -> Floats:
        size = self.stage.size
        half = np.zeros((*inverse[0].shape[:-3], self.stage.nodes, size, size))
        panels = [np.ascontiguousarray(panel) for panel in inverse]
        for table in self.tables:
            half[..., table.nodes, :, :] += table.quadratic(panels[table.stage], size)
        half = half.take(self.first_of_kind, axis=-3) / self.kind_size
        result = half + half.mT
        for nodes, coupling in self.untabled:
            result[..., nodes, :, :] = coupling.quadratic(inverse)
        return result

    def times(self, vectors: Sequence[Floats]) -> Floats:
        first, *rest = map(times_each, self.parts, vectors)
        return sum(rest, first).reshape(*first.shape[:-2], self.stage.nodes, self.stage.size, -1)

    def transposed_times(self, vectors: Floats) -> list[Floats]:
        return [
            times_each(part.T, vectors).reshape(*vectors.shape[:-3], nodes, size, -1)
            for part, (nodes, size, _) in zip(self.parts, self.shapes, strict=True)
        ]

    def matrices(self) -> list[sparse.csr_array]:
        return self.parts


def _accumulate(totals: dict[int, Floats], key: int, part: Floats) -> None:
    """Add in place. A panel may be large, so the first part becomes the total."""
    if key in totals:
        totals[key] += part
    else:
        totals[key] = part
