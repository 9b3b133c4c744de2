"""V = W⁻¹ + ZΣZ′ factorised exactly, stage by stage."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..support import costs
from ..support.arrays import Floats
from ..support.blocks import product, summed_product
from .border import Border, DenseBorder
from .cross_products import CrossProducts
from .curvature import trace_products
from .pattern import Pattern
from .pivot import Pivot, eliminate
from .sparse_products import block_rows


class SelectedInverse(NamedTuple):
    """The parts of K = (Σ⁻¹ + Z′Z)⁻¹ that derivatives need."""

    panels: list[Floats]  # Of K, for each stage after the first.
    quadratics: list[Floats | None]  # For every stage, the diagonal blocks H of B K B′. The last has no B.


class Elimination:
    """The exact `Factorisation`, whose docstrings describe the public methods. docs/method.md has the symbols."""

    def __init__(self, pattern: Pattern, products: CrossProducts, axes: Floats, sds: Floats) -> None:
        self._pattern = pattern
        self.pivots: list[Pivot] = []
        self.log_determinant = np.zeros(len(sds))
        self.log_determinant_error = np.zeros(len(sds))
        panels = list(products.panels)
        for index, stage in enumerate(pattern.plan.stages):
            border: Border | None = None
            if index == 0:
                border = products.border
            elif pattern.plan.ancestries[index]:
                border = DenseBorder(panels[index][..., stage.size :], pattern.plan.ancestries[index])
            pivot = eliminate(stage, panels[index][..., : stage.size], border, axes, sds)
            self.pivots.append(pivot)
            self.log_determinant += pivot.log_determinant
            if border:
                for later, downdate in enumerate(border.downdates(pivot.posterior), index + 1):
                    panels[later] = np.subtract(panels[later], downdate, out=downdate)

    def solve(self, with_effects: Sequence[Floats]) -> tuple[list[Floats], Floats]:
        net, explained = self._forward(with_effects)
        return self._backward(net), explained

    def modes(self, with_effects: Floats) -> Floats:
        net, _ = self._forward(self._pattern.by_stage(with_effects))
        effects: list[Floats] = []
        for pivot, part in zip(self.pivots[::-1], net[::-1], strict=True):
            if pivot.border:
                part = part - pivot.border.times(effects)
            effects.insert(0, product(pivot.posterior, part))
        return self._pattern.joined(effects)

    def _forward(self, with_effects: Sequence[Floats]) -> tuple[list[Floats], Floats]:
        """From Z′U, each stage's part net of the earlier stages, and U′U − U′V⁻¹U."""
        net = list(with_effects)
        explained = np.zeros(())
        for index, pivot in enumerate(self.pivots):
            effects = product(pivot.posterior, net[index])
            explained = explained + summed_product(net[index], effects)
            if pivot.border:
                for later, part in enumerate(pivot.border.transposed_times(effects), index + 1):
                    net[later] = net[later] - part
        return net, explained

    def _backward(self, net: Sequence[Floats]) -> list[Floats]:
        """From what `_forward` left, the scores Z′V⁻¹U. Σ times them gives the conditional modes."""
        scores: list[Floats] = []
        effects: list[Floats] = []
        for pivot, part in zip(self.pivots[::-1], net[::-1], strict=True):
            if pivot.border:
                part = part - pivot.border.times(effects)
            scores.insert(0, product(pivot.shrinkage, part))
            if pivot is not self.pivots[0]:
                effects.insert(0, product(pivot.posterior, part))
        return scores

    def quadratic_form(self, vectors: Sequence[Floats]) -> Floats:
        width = vectors[-1].shape[-1]
        total = np.zeros((len(vectors[0]), width, width))
        carried: dict[int, Floats] = {}  # For each later stage, B′ times the earlier stages' net vectors.
        for index, (pivot, own) in enumerate(zip(self.pivots, vectors, strict=True)):
            columns = own.shape[-1]
            net = product(pivot.shrinkage.mT, own)
            if index:
                earlier = carried.pop(index)
                known = earlier.shape[-1]
                net[..., :known] -= product(pivot.posterior, earlier)
                total[:, :known, :columns] += summed_product(earlier, net)
                total[:, :columns, :known] += summed_product(own, earlier)
            total[:, :columns, :columns] += summed_product(own, product(pivot.cross, net))
            if pivot.border:
                for later, part in enumerate(pivot.border.transposed_times(net), index + 1):
                    if later in carried:
                        part[..., : carried[later].shape[-1]] += carried[later]
                    carried[later] = part
        return total

    @cached_property
    def inverse(self) -> SelectedInverse:
        """From the last stage back to the first."""
        panels: list[Floats] = []
        quadratics: list[Floats | None] = []
        for pivot in self.pivots[:0:-1]:
            if isinstance(pivot.border, DenseBorder):
                panel, quadratic = pivot.border.inverse_panel(pivot.posterior, panels)
                panels.insert(0, panel)
                quadratics.insert(0, quadratic)
            else:  # The last stage.
                panels.append(pivot.posterior)
                quadratics.append(None)
        first = self.pivots[0].border
        return SelectedInverse(panels, [first.quadratic(panels) if first else None, *quadratics])

    def level_precisions(self) -> list[Floats]:
        precisions = []
        for pivot, quadratic in zip(self.pivots, self.inverse.quadratics, strict=True):
            net = pivot.cross if quadratic is None else pivot.cross - product(pivot.shrinkage, quadratic)
            precisions += [slots.level_products(pivot.shrinkage, net) for slots in pivot.stage.slots]
        return precisions

    def trace_products(self, directions: Floats) -> Floats:
        return trace_products(self._pattern, self.pivots, self.inverse.panels, self.inverse.quadratics, directions)

    def leverages(self) -> Floats:
        return self.conditional_products(self._pattern.random)[None]

    def sampling_loss(self, directions: Floats, information: Floats, weight_changes: Floats | None = None) -> Floats:
        return np.zeros(len(directions))

    def noise(self, loss: Floats) -> Floats:
        return loss

    def refined(self, loss: Floats) -> None:
        return None

    def conditional_products(self, rows: sparse.csr_array, others: sparse.csr_array | None = None) -> Floats:
        size = int(costs.NUMBERS_PER_CHUNK // sum(pivot.stage.size for pivot in self.pivots)) + 1
        totals = np.zeros(rows.shape[0])
        # Rows of one level of the largest factor share most of their work, if they are in one chunk.
        order = np.argsort(np.minimum.reduceat(rows.indices, rows.indptr[:-1]), kind="stable")
        for start in range(0, len(totals), size):
            chunk = order[start : start + size]
            found = list(self._conditional_factors(rows[chunk]))
            paired = found if others is None else self._conditional_factors(others[chunk])
            for (left, _), (_, right) in zip(found, paired, strict=True):
                totals[chunk] += left.multiply(right).sum(axis=1)
        return totals

    def conditional_blocks(self, rows: sparse.csr_array, sizes: Sequence[int]) -> Iterator[Floats]:
        factors = list(self._conditional_factors(rows))
        for start, stop in pairwise(np.cumsum([0, *sizes])):
            block = np.zeros((stop - start, stop - start))
            for left, right in factors:
                part = left[start:stop] @ right[start:stop].T
                block += part if isinstance(part, np.ndarray) else part.toarray()
            yield block

    def _conditional_factors(
        self, rows: sparse.csr_array
    ) -> Iterator[tuple[sparse.csr_array, Floats | sparse.csr_array]]:
        """Pairs (A, B) whose A B′ sum to rows · K · rows′, for a batch of one."""
        net = [rows[:, start:stop] for start, stop in pairwise(self._pattern.plan.starts)]
        direct = [net[-1]]
        for index, (posterior, borders) in enumerate(self._as_matrices):
            if index and isinstance(posterior, np.ndarray):
                # A row meets many of a dense block's levels through one earlier level, which other rows share.
                through = sparse.hstack(direct, format="csr")
                used = np.unique(through.indices)
                weighted = through[:, used] @ (self._into_last[used] @ posterior)
            else:
                weighted = net[index] @ posterior
                direct.append(weighted)
            yield net[index], weighted
            for later, border in enumerate(borders, index + 1):
                net[later] = net[later] - weighted @ border

    @cached_property
    def _into_last(self) -> sparse.csr_array:
        """What the last stage's effects, and then each earlier stage's, add to a row's net part in the last stage."""
        own = sparse.eye_array(self.pivots[-1].stage.size, format="csr")
        return sparse.vstack([own, *(-borders[-1] for _, borders in self._as_matrices[:-1])], format="csr")

    @cached_property
    def _as_matrices(self) -> list[tuple[Floats | sparse.csr_array, list[sparse.csr_array]]]:
        """For each stage, M as one matrix, and B as a sparse matrix for each later stage."""
        found = []
        for pivot in self.pivots:
            nodes = pivot.stage.nodes
            if pivot.border or nodes > 1:
                posterior = block_rows(pivot.posterior[0], np.arange(nodes), nodes)
            else:
                posterior = np.ascontiguousarray(pivot.posterior[0, 0])
            found.append((posterior, pivot.border.matrices() if pivot.border else []))
        return found
