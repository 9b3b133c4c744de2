"""Look for a better optimum than one that has been found, from other starts."""

import numpy as np

from ..support.arrays import Floats
from .space import Space

# With fewer levels than this beyond its size, a term may have several modes.
FEW_LEVELS = 10


def scattered_starts(space: Space, optimum: Floats, count: int) -> Floats:
    """One Σ near zero, one large, and the rest of random sizes and directions: always the same ones.

    The unbounded parameters are those of `optimum` (1 × state).
    """
    random = np.random.default_rng(0)
    sds = 10 ** random.uniform(-1.7, 1, (count, space.width, 1))
    sds[0] = 1e-3
    sds[1] = 3
    roots = random.normal(size=(count, space.width, space.width)) * sds / max(space.width, 1) ** 0.5
    rest = np.repeat(space.rest(optimum), count, axis=0)
    return space.inside(space.states(roots @ roots.mT, rest), 1e-4)


def may_have_branches(space: Space) -> bool:
    """Whether a profile is worth searching from several starts. Away from the optimum, modes arise more easily."""
    for block in space.blocks:
        structure = block.structure
        if structure.shares_correlations and not structure.homogeneous:
            return True
        if space.width > 1 and block.levels < FEW_LEVELS + structure.size:
            return True
    return False
