"""Longer steps towards an unbounded estimate, to which Newton's method would take twenty equal ones."""

import numpy as np

from ...optimise.space import SpaceObjective
from ...optimise.trust_region import Local
from ...support.blocks import eigen
from ...support.types import Floats, Indices

# Along a tail, a step is so many times Newton's.
STRIDE = 5
# On a tail a step is the last one to within this share, the curvature has fallen to at most this share,
# and there is at most this deviance to gain.
ALIKE = 0.2
FALLEN = 0.5
SMALL_GAIN = 0.5


class WithLongTailSteps:
    """The same objective, for `count` searches. Along a tail the deviance falls exponentially."""

    def __init__(self, objective: SpaceObjective, count: int) -> None:
        self.objective = objective
        self.space = space = objective.space
        self.tolerance = objective.tolerance
        self._rest = slice(space.theta_count, None)
        self._hessians = np.zeros((count, space.unbounded, space.unbounded))
        self._last_hessians = self._hessians.copy()
        self._last_steps = np.zeros((count, space.unbounded))

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        local = self.objective.local(states, members, exact)
        self._last_hessians[members] = self._hessians[members]
        self._hessians[members] = local.hessian[:, self._rest, self._rest]
        return local

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats:
        own = steps[:, self._rest]
        last = self._last_steps[members]
        self._last_steps[members] = own
        if (np.vecdot(own - last, own - last) < 0.25 * np.vecdot(own, own)).any():
            curvatures, axes = eigen(self._hessians[members])
            last_curvatures = np.vecdot(axes.mT, axes.mT @ self._last_hessians[members])
            now = (own[:, None] @ axes)[:, 0]
            before = (last[:, None] @ axes)[:, 0]
            is_tail = abs(now - before) < ALIKE * abs(now)
            is_tail &= abs(curvatures) < FALLEN * abs(last_curvatures)
            is_tail &= abs(curvatures) * now**2 / 2 < SMALL_GAIN
            steps = steps.copy()
            steps[:, self._rest] += (STRIDE - 1) * (axes @ (now * is_tail)[..., None])[..., 0]
        return self.objective.move(states, steps, members)
