"""V = W⁻¹ + ZΣZ′ factorised exactly, stage by stage, and the derivatives of its log determinant."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from ...support import Floats, record
from ...support.blocks import add_identity, block_rows, chunks, invert, product, summed_product
from ..pattern import Pattern
from ..plan import PerLevel, Stage, sum_levels
from .border import Border, DenseBorder


@record
class Pivot:
    """One eliminated stage. Its `cross` D and `border` B are net of the earlier stages.

    `posterior` is M = (Σ⁻¹ + D)⁻¹ and `shrinkage` is N = (I + DΣ)⁻¹. All three are batch × nodes × size × size.
    `log_determinant` is log|I + DΣ|, summed over the nodes.
    """

    stage: Stage
    cross: Floats
    border: Border | None
    posterior: Floats
    shrinkage: Floats
    log_determinant: Floats


def eliminate(stage: Stage, cross: Floats, border: Border | None, axes: Floats, sds: Floats) -> Pivot:
    """With Σ = ΛΛ′ and Λ = axes · diag(sds), all follows from (I + Λ′DΛ)⁻¹, in which a zero SD costs no accuracy."""
    own = stage.own_columns
    if own.stop - own.start == 1:  # Λ is one number, so N is that inverse itself.
        variance = sds[:, None, None, own] ** 2
        shrinkage, log_determinant = invert(add_identity(variance * cross))
        return Pivot(stage, cross, border, variance * shrinkage, shrinkage, log_determinant)
    root = PerLevel(stage, axes * sds[:, None])  # Λ
    transposed_root = PerLevel(stage, (axes * sds[:, None]).mT)
    inverse_root = PerLevel(stage, axes / sds[:, None])  # Λ⁻ᵀ
    # A dense stage may fill much of the memory, so each step overwrites the last.
    work = transposed_root.times(cross)  # Λ′D
    work = transposed_root.transposed_after(work, overwrite=True)  # Λ′DΛ
    work, log_determinant = invert(add_identity(work))  # (I + Λ′DΛ)⁻¹
    work = root.transposed_after(work, overwrite=True)  # (I + Λ′DΛ)⁻¹ Λ′
    posterior = root.times(work)
    shrinkage = inverse_root.times(work, overwrite=True)
    return Pivot(stage, cross, border, posterior, shrinkage, log_determinant)


class Elimination:
    """The exact `Factorisation`, whose docstrings describe the public methods. docs/method.md has the symbols."""

    def __init__(
        self, pattern: Pattern, panels: Sequence[Floats], border: Border | None, axes: Floats, sds: Floats
    ) -> None:
        self._pattern = pattern
        self.pivots: list[Pivot] = []
        self.log_determinant = np.zeros(len(sds))
        self.log_determinant_error = np.zeros(len(sds))
        panels = list(panels)
        for index, stage in enumerate(pattern.plan.stages):
            if index:
                ancestries = pattern.plan.ancestries[index]
                border = DenseBorder(panels[index][..., stage.size :], ancestries) if ancestries else None
            pivot = eliminate(stage, panels[index][..., : stage.size], border, axes, sds)
            self.pivots.append(pivot)
            self.log_determinant += pivot.log_determinant
            if border:
                for later, downdate in enumerate(border.downdates(pivot.posterior), index + 1):
                    panels[later] = np.subtract(panels[later], downdate, out=downdate)

    def solve(self, with_effects: Sequence[Floats]) -> tuple[list[Floats], Floats]:
        net, explained = self._forward(with_effects)
        unexplained, _ = self._backward(net)
        return [product(pivot.shrinkage, part) for pivot, part in zip(self.pivots, unexplained, strict=True)], explained

    def modes(self, with_effects: Floats) -> Floats:
        net, _ = self._forward(self._pattern.by_stage(with_effects))
        unexplained, later_modes = self._backward(net)
        return self._pattern.joined([product(self.pivots[0].posterior, unexplained[0]), *later_modes])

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

    def _backward(self, net: Sequence[Floats]) -> tuple[list[Floats], list[Floats]]:
        """From what `_forward` left: each stage's part net of all other stages, and the later stages' modes."""
        unexplained = list(net)
        modes: list[Floats] = []
        for index, pivot in reversed(list(enumerate(self.pivots))):
            if pivot.border:
                unexplained[index] = net[index] - pivot.border.times(modes)
            if index:
                modes.insert(0, product(pivot.posterior, unexplained[index]))
        return unexplained, modes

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
    def inverse(self) -> tuple[list[Floats], list[Floats | None]]:
        """K's panels for the stages after the first, and every stage's blocks H of B K B′. The last has no B."""
        panels: list[Floats] = []
        quadratics: list[Floats | None] = []
        for pivot in self.pivots[:0:-1]:
            panel, quadratic = pivot.posterior, None  # Those of the last stage.
            if isinstance(pivot.border, DenseBorder):
                panel, quadratic = pivot.border.inverse_panel(pivot.posterior, panels)
            panels.insert(0, panel)
            quadratics.insert(0, quadratic)
        first = self.pivots[0].border
        return panels, [first.quadratic(panels) if first else None, *quadratics]

    def level_precisions(self) -> list[Floats]:
        precisions = []
        _, quadratics = self.inverse
        for pivot, quadratic in zip(self.pivots, quadratics, strict=True):
            net = pivot.cross if quadratic is None else pivot.cross - product(pivot.shrinkage, quadratic)
            precisions += [slots.level_products(pivot.shrinkage, net) for slots in pivot.stage.slots]
        return precisions

    def trace_products(self, directions: Floats) -> Floats:
        """These are minus the second derivatives of log|V|, and are found without forming Z′V⁻¹Z.

        Each stage adds its own, and those along the changes that earlier stages' parameters make to its panel.
        Such changes have a parameter axis before the batch axis.
        """
        inverse, quadratics = self.inverse
        batch, count, width, _ = directions.shape
        total = np.zeros((batch, count, count))
        changes: list[Floats] = []  # In each later panel, along the earlier parameters.
        earlier = np.empty(0, dtype=int)
        for index, (pivot, own) in enumerate(zip(self.pivots, self._pattern.parameters_by_stage, strict=True)):
            own_directions = directions[:, own].swapaxes(0, 1)
            per_level = PerLevel(pivot.stage, own_directions)
            total[:, own[:, None], own] += _own_products(pivot, per_level, quadratics[index])
            if index:
                among, gradients, passed_on = _inherited_products(pivot, changes.pop(0), inverse[index:], width)
                total[:, earlier[:, None], earlier] += among
                mixed = -np.einsum("sbij,tbij->bst", own_directions, gradients)
                total[:, own[:, None], earlier] += mixed
                total[:, earlier[:, None], own] += mixed.mT
                changes = [change - part for change, part in zip(changes, passed_on, strict=True)]
            if pivot.border:
                fresh = pivot.border.downdates(-product(pivot.shrinkage.mT, per_level.times(pivot.shrinkage)))
                changes = [np.concatenate(pair) for pair in zip(changes, fresh, strict=True)] if index else fresh
            earlier = np.concatenate([earlier, own])
        return (total + total.mT) / 2

    def sampling_loss(self, directions: Floats, information: Floats, weight_changes: Floats | None = None) -> Floats:
        return np.zeros(len(directions))

    def noise(self, loss: Floats) -> Floats:
        return loss

    def refined(self, loss: Floats) -> None:
        return None

    def conditional_products(self, rows: sparse.csr_array, others: sparse.csr_array | None = None) -> Floats:
        totals = np.zeros(rows.shape[0])
        # Rows of one level of the largest factor share most of their work, if they are in one chunk.
        indices = np.append(rows.indices, rows.shape[1])  # The last row may be empty.
        order = np.argsort(np.minimum.reduceat(indices, rows.indptr[:-1]), kind="stable")
        for run in chunks(len(totals), sum(pivot.stage.size for pivot in self.pivots)):
            chunk = order[run]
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


def _inner(left: Floats, right: Floats) -> Floats:
    """Σ leftₛ ∘ rightₜ over all of a batch member's entries."""
    left = left.reshape(*left.shape[:2], -1).swapaxes(0, 1)
    right = right.reshape(*right.shape[:2], -1).swapaxes(0, 1)
    return left @ right.mT


def _own_products(pivot: Pivot, directions: PerLevel, quadratic: Floats | None) -> Floats:
    """The traces for pairs of this stage's own parameters, as if they changed no later panel."""
    precision = product(pivot.shrinkage, pivot.cross)
    left = directions.times(precision)
    if quadratic is None:
        return _inner(left, left.mT)
    net = precision - 2 * product(pivot.shrinkage, product(quadratic, pivot.shrinkage.mT))
    return _inner(left, directions.transposed_after(net))


def _inherited_products(
    pivot: Pivot, change: Floats, inverse: Sequence[Floats], width: int
) -> tuple[Floats, Floats, list[Floats]]:
    """Along changes to this stage's panel: their own traces, the changes in its gradient, and in the later panels."""
    size = pivot.stage.size
    border = pivot.border
    cross_change = change[..., :size]
    weighted = product(pivot.posterior, cross_change)
    among = _inner(weighted, weighted.mT)
    shrunk = product(pivot.shrinkage, cross_change)
    passed_on = []
    if isinstance(border, DenseBorder):
        regression = product(pivot.posterior, border.values)
        explained = product(cross_change, regression)
        net = change[..., size:] - explained
        net_inverse = border.times_inverse(net, inverse)
        among += 2 * _inner(product(pivot.posterior, net), net_inverse)
        both = product(net_inverse, border.values.mT)
        shrunk = shrunk - product(pivot.shrinkage, both + both.mT)
        half = net + explained / 2
        pairs = zip(border.cross(half, regression), border.cross(regression, half), strict=True)
        passed_on = [first + second for first, second in pairs]
    by_level = [slots.level_products(shrunk, pivot.shrinkage) for slots in pivot.stage.slots]
    gradients = sum_levels(pivot.stage.slots, by_level, width)
    return among, gradients, passed_on
