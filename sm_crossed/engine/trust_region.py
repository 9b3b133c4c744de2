"""Newton's method in a trust region, for a batch of problems at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ..arrays import Floats, Indices, Mask

MOST_STEPS = 300
# A certificate allows this much deviance still to be gained, beyond what rounding hides.
CERTIFIED_GAIN = 1e-6


class Local(NamedTuple):
    """A quadratic model of each problem. `reach` scales its parameters, and `rounding` bounds its value's error."""

    value: Floats
    gradient: Floats
    hessian: Floats
    reach: Floats
    rounding: Floats


class Objective(Protocol):
    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        """The model at the `states` of some `members` of the batch, with the exact Hessian or a cheaper one."""

    def move(self, states: Floats, steps: Floats) -> Floats: ...


@dataclass(frozen=True)
class Minimum:
    """`gain` is the most that the quadratic model still promises, along its gradient or its negative curvature."""

    states: Floats
    local: Local
    gain: Floats
    steps: int

    @property
    def certified(self) -> Mask:
        return self.gain <= CERTIFIED_GAIN + 100 * self.local.rounding


def minimise(
    objective: Objective, start: Floats, on_step: Callable[[], object] = lambda: None, most_steps: int = MOST_STEPS
) -> Minimum:
    states, active = start.copy(), np.arange(len(start))
    local = Local(*(np.array(part) for part in _evaluate(objective, states, active, exact=False)))
    radius, gains = np.ones(len(start)), np.full(len(start), np.inf)
    exact = False
    for count in range(most_steps + 1):
        here = local if len(active) == len(start) else Local(*(part[active] for part in local))
        steps, gain = _best_steps(here, radius[active])
        # Average information is close to the Hessian only where the data are plenty.
        exact = exact or (count > 2 and np.median((gain < 0.1) & (gain > 0.1 * gains[active])) > 0)
        gains[active] = gain
        moving = (gain > here.rounding) & (count < most_steps)
        if not moving.all():
            here, active, steps, gain = (
                Local(*(part[moving] for part in here)),
                active[moving],
                steps[moving],
                gain[moving],
            )
            if not len(active):
                break
        moved = objective.move(states[active], steps * here.reach)
        trial = _evaluate(objective, moved, active, exact)
        agreement = (here.value - trial.value + 10 * here.rounding) / (gain + 10 * here.rounding)
        length = np.sqrt(np.vecdot(steps, steps))
        radius[active] = np.where(
            agreement < 0.25, length / 3, np.maximum(radius[active], 2 * length * (agreement > 0.7))
        )
        better = agreement > 0
        states[active[better]] = moved[better]
        for kept, new in zip(local, trial, strict=True):
            kept[active[better]] = new[better]
        on_step()
    if (radius < 0.1).any():
        gains = _best_steps(local, np.maximum(radius, 0.1))[1]
    return Minimum(states, local, np.where(np.isfinite(local.value), gains, np.inf), count)


def _evaluate(objective: Objective, states: Floats, members: Indices, exact: bool) -> Local:
    """A point where the arithmetic fails is infinitely bad, and flat."""
    with np.errstate(all="ignore"):
        local = objective.local(states, members, exact)
    failed = ~np.isfinite(local.value + local.hessian.sum((1, 2)) + local.gradient.sum(1))
    if failed.any():
        local.value[failed], local.gradient[failed], local.hessian[failed], local.rounding[failed] = np.inf, 0, 0, 1
    return local


def _best_steps(local: Local, radius: Floats) -> tuple[Floats, Floats]:
    """The step within each radius that minimises the quadratic model, in units of `reach`, and its gain."""
    curvatures, axes = np.linalg.eigh(local.hessian * local.reach[:, None] * local.reach[..., None])
    slopes = ((local.gradient * local.reach)[:, None] @ axes)[:, 0]
    # The small constant keeps directions that the data cannot determine from being followed on rounding error.
    shifted = curvatures + (np.maximum(-curvatures[:, :1], 0) + 1e-9 + 1e-14 * abs(curvatures[:, -1:]))
    for _ in range(50):
        steps = -slopes / shifted
        squares = np.vecdot(steps, steps)
        excess = np.sqrt(squares) / radius - 1
        if excess.max() < 0.05:
            break
        shifted += (np.maximum(excess, 0) * squares / (np.vecdot(steps, steps / shifted) + 1e-300))[:, None]
    saddle = (curvatures[:, 0] < -1e-7) & (excess < -0.05)
    if saddle.any():
        spare = np.sqrt(np.maximum(radius**2 - squares + steps[:, 0] ** 2, 0))
        steps[saddle, 0] = np.copysign(spare, steps[:, 0])[saddle]
    return (axes @ steps[..., None])[..., 0], -np.vecdot(steps, slopes + curvatures * steps / 2)
