"""Covariance structures: what the parameters of a random term, or of a group's residuals, mean.

A new structure is one subclass of `Structure`, named in `STRUCTURES`.
"""

from functools import lru_cache

from .factored import Diagonal, ReducedRank, Unstructured
from .stationary import Autoregressive, CompoundSymmetric, Toeplitz
from .structure import ContinuousTime, Structure, StructureKind, spectrum

__all__ = ["STRUCTURES", "Diagonal", "ReducedRank", "Structure", "Unstructured", "kinds", "spectrum", "structure_named"]

STRUCTURES: dict[str, type[Structure]] = {
    kind.name: kind for kind in (Unstructured, Diagonal, CompoundSymmetric, Autoregressive, Toeplitz, ReducedRank)
}


def kinds() -> dict[str, type[StructureKind]]:
    """All that a formula can name: the structures, and continuous time."""
    return {**STRUCTURES, ContinuousTime.name: ContinuousTime}


@lru_cache(maxsize=64)
def structure_named(
    name: str, size: int, homogeneous: bool, groups: tuple[str, ...] | None = None, rank: int = 0
) -> Structure:
    """The structure that a formula calls `name`. With one column, all are the same."""
    if size == 1:
        return Diagonal(1)
    if name == ReducedRank.name:
        return ReducedRank(size, rank=rank) if rank < size else Unstructured(size)
    return STRUCTURES[name](size, homogeneous, groups)
