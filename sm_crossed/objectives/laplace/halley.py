"""Better first steps in the SDs.

In an SD the deviance is steep below the optimum and flat above it, so from far off Newton's steps fall short or
overshoot. Halley's method allows for that third derivative, by a term that vanishes with the gradient.
"""

import numpy as np

from ...optimise.trust_region import Local
from ...support.arrays import Floats, Indices
from ...support.blocks import diagonal
from .objective import LaplaceDeviance

HALLEY_STEPS = 2
# For m (log v + s²/v) near its optimum, −f‴/2f″ in the SD is this multiple of the slope of log v.
THIRD_DERIVATIVE = 1.25
MOST_LOWERED = 0.3


class WithHalleysFirstSteps:
    """The same objective, for searches that no constraint holds."""

    def __init__(self, objective: LaplaceDeviance) -> None:
        self.objective = objective
        self.space = objective.space
        self.tolerance = objective.tolerance
        self.move = objective.move
        self._steps_left = HALLEY_STEPS

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        local = self.objective.local(states, members, exact)
        if not self._steps_left:
            return local
        self._steps_left -= 1
        space = self.space
        theta = slice(space.theta_count)
        with_noise = space.by_block(states, lambda block, own: own + block.noise * block.structure.identity)
        charts = self.objective.at(states, members, is_rough=True).at.charts
        growth = charts.slopes(np.linalg.inv(space.covariance(with_noise)))  # Of log(variance + noise).
        # About SD / √(variance + noise): near zero, the deviance is quadratic in the SD as it is.
        share = abs(growth) * charts.step_scale / 2
        curvatures = diagonal(local.hessian)[:, theta]
        correction = THIRD_DERIVATIVE * local.gradient[:, theta] * growth * share
        curvatures += np.maximum(correction, -MOST_LOWERED * abs(curvatures))
        return local
