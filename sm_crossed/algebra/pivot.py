"""Eliminate one stage's blocks."""

from ..support.arrays import Floats
from ..support.blocks import add_identity, invert
from ..support.record import record
from .border import Border
from .stage import PerLevel, Stage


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
