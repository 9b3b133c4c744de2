"""V = I + ZΣZ′ factorised stage by stage, and all that needs its inverse."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from ..support.arrays import Floats
from ..support.blocks import add_identity, invert_in_pieces, product, stacked, summed_product
from ..support.record import record
from .coupling import Coupling, DenseCoupling, block_rows
from .cross_products import CrossProducts
from .pattern import Pattern
from .stage import PerLevel, Stage


@record
class Pivot:
    """One eliminated stage. Its `cross` D and `coupling` B are net of the earlier stages.

    `posterior` is M = (Σ⁻¹ + D)⁻¹ and `shrinkage` is N = (I + DΣ)⁻¹.
    """

    stage: Stage
    cross: Floats
    coupling: Coupling | None
    posterior: Floats
    shrinkage: Floats


def _factorise(stage: Stage, cross: Floats, factor: Floats, inverse_factor: Floats) -> tuple[Floats, Floats, Floats]:
    """M, N and the log determinant, from W = (I + Λ′DΛ)⁻¹, where Σ = ΛΛ′."""
    own = stage.own_columns
    if own.stop - own.start == 1:  # Λ is one number, so N is W.
        variance = factor[:, None, own, own] ** 2
        shrinkage, log_determinant = invert_in_pieces(add_identity(variance * cross), stage.pieces)
        return variance * shrinkage, shrinkage, log_determinant
    shrink, grow = PerLevel(stage, factor.mT), PerLevel(stage, factor)
    inner = add_identity(shrink.transposed_after(shrink.times(cross), overwrite=True))
    inner, log_determinant = invert_in_pieces(inner, stage.pieces)
    inner = grow.transposed_after(inner, overwrite=True)
    return grow.times(inner), PerLevel(stage, inverse_factor).times(inner, overwrite=True), log_determinant


class Elimination:
    """The factorisation for a batch of Σ = axes · diag(spreads²) · axes′. Vectors are lists with an item a stage."""

    def __init__(self, pattern: Pattern, products: CrossProducts, axes: Floats, sds: Floats) -> None:
        factor, inverse_factor = axes * sds[:, None], axes / sds[:, None]
        panels = list(products.panels)
        self.width, self._plan = pattern.width, pattern.plan
        self.pivots: list[Pivot] = []
        self.log_determinant = np.zeros(len(axes))
        for index, stage in enumerate(pattern.plan.stages):
            cross, links = panels[index][..., : stage.size], products.links[index]
            coupling = (
                DenseCoupling(panels[index][..., stage.size :], links)
                if links
                else None
                if index
                else products.coupling
            )
            posterior, shrinkage, log_determinant = _factorise(stage, cross, factor, inverse_factor)
            self.pivots.append(Pivot(stage, cross, coupling, posterior, shrinkage))
            self.log_determinant += log_determinant
            if coupling:
                for later, downdate in enumerate(coupling.downdates(posterior), index + 1):
                    panels[later] = np.subtract(panels[later], downdate, out=downdate)

    def forward(self, with_effects: Sequence[Floats]) -> tuple[list[Floats], Floats]:
        """From Z′U, each stage's part net of the earlier stages, and U′U − U′V⁻¹U."""
        net, explained = list(with_effects), np.zeros(())
        for index, pivot in enumerate(self.pivots):
            effects = product(pivot.posterior, net[index])
            explained = explained + summed_product(net[index], effects)
            if pivot.coupling:
                for later, part in enumerate(pivot.coupling.transposed_times(effects), index + 1):
                    net[later] = net[later] - part
        return net, explained

    def backward(self, net: Sequence[Floats]) -> list[Floats]:
        """From what `forward` left, the scores Z′V⁻¹U. Σ times them gives the conditional modes."""
        scores: list[Floats] = []
        effects: list[Floats] = []
        for pivot, part in zip(self.pivots[::-1], net[::-1], strict=True):
            if pivot.coupling:
                part = part - pivot.coupling.times(effects)
            scores.insert(0, product(pivot.shrinkage, part))
            if pivot is not self.pivots[0]:
                effects.insert(0, product(pivot.posterior, part))
        return scores

    def quadratic_form(self, vectors: Sequence[Floats]) -> Floats:
        """W′Z′V⁻¹ZW. A stage may leave out W's last columns where they are zero in it and in all earlier ones."""
        width = vectors[-1].shape[-1]
        total = np.zeros((len(vectors[0]), width, width))
        carried: dict[int, Floats] = {}
        for index, (pivot, own) in enumerate(zip(self.pivots, vectors, strict=True)):
            net, columns = product(pivot.shrinkage.mT, own), own.shape[-1]
            if index:
                earlier = carried.pop(index)
                known = earlier.shape[-1]
                net[..., :known] -= product(pivot.posterior, earlier)
                total[:, :known, :columns] += summed_product(earlier, net)
                total[:, :columns, :known] += summed_product(own, earlier)
            total[:, :columns, :columns] += summed_product(own, product(pivot.cross, net))
            if pivot.coupling:
                for later, part in enumerate(pivot.coupling.transposed_times(net), index + 1):
                    if later in carried:
                        part[..., : carried[later].shape[-1]] += carried[later]
                    carried[later] = part
        return total

    @cached_property
    def inverse(self) -> tuple[list[Floats], list[Floats | None]]:
        """The panels of K = (Σ⁻¹ + Z′Z)⁻¹ for each stage after the first, and each stage's blocks H of B K B′."""
        panels: list[Floats] = []
        quadratics: list[Floats | None] = []
        for pivot in self.pivots[:0:-1]:
            coupling, posterior = pivot.coupling, pivot.posterior
            if isinstance(coupling, DenseCoupling):
                spread = coupling.times_inverse(coupling.border, panels)
                quadratic = product(spread, coupling.border.mT)
                block = posterior + product(posterior, product(quadratic, posterior))
                panels.insert(0, np.concatenate([block, -product(posterior, spread)], axis=-1))
                quadratics.insert(0, quadratic)
            else:
                panels, quadratics = [posterior], [None]
        first = self.pivots[0].coupling
        return panels, [first.quadratic(panels) if first else None, *quadratics]

    def level_precisions(self) -> Iterator[list[Floats]]:
        """By stage and then by factor, each level's Zⱼ′V⁻¹Zⱼ. Their sum is the gradient of log|V| in Σ."""
        for pivot, quadratic in zip(self.pivots, self.inverse[1], strict=True):
            net = pivot.cross if quadratic is None else pivot.cross - product(pivot.shrinkage, quadratic)
            yield [slots.level_products(pivot.shrinkage, net) for slots in pivot.stage.slots]

    def conditional_factors(
        self, rows: sparse.csr_array
    ) -> Iterator[tuple[sparse.csr_array, Floats | sparse.csr_array]]:
        """Pairs (A, B) whose A B′ sum to rows · K · rows′, for a batch of one."""
        net = [rows[:, start:stop] for start, stop in pairwise(self._plan.starts)]
        direct = [net[-1]]
        for index, (posterior, couplings) in enumerate(self._as_matrices):
            if index and isinstance(posterior, np.ndarray):
                # A row meets many of a dense block's levels through one earlier level, which other rows share.
                through = sparse.hstack(direct, format="csr")
                used = np.unique(through.indices)
                weighted = through[:, used] @ (self._into_last[used] @ posterior)
            else:
                weighted = net[index] @ posterior
                direct.append(weighted)
            yield net[index], weighted
            for later, coupling in enumerate(couplings, index + 1):
                net[later] = net[later] - weighted @ coupling

    @cached_property
    def _into_last(self) -> sparse.csr_array:
        """What the last stage's effects, and then each earlier stage's, add to a row's net part in the last stage."""
        own = sparse.eye_array(self.pivots[-1].stage.size, format="csr")
        return sparse.vstack([own, *(-couplings[-1] for _, couplings in self._as_matrices[:-1])], format="csr")

    @cached_property
    def _as_matrices(self) -> list[tuple[Floats | sparse.csr_array, list[sparse.csr_array]]]:
        return [
            (
                block_rows(p.posterior[0], np.arange(p.stage.nodes), p.stage.nodes),
                p.coupling.matrices() if p.coupling else [],
            )
            if p.coupling or p.stage.nodes > 1
            else (np.ascontiguousarray(stacked(p.posterior[0])), [])
            for p in self.pivots
        ]
