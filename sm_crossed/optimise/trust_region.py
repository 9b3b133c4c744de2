"""Newton's method in a trust region, for a batch of problems at once."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from ..support.arrays import Floats, Indices, Mask
from ..support.blocks import eigen
from ..support.record import record

MOST_STEPS = 300
# A certificate allows this much deviance still to be gained, beyond what rounding hides.
CERTIFIED_GAIN = 1e-6
MOST_ROUNDING = 0.01
# No longer step, in units of `step_scale`, can pass the tests in `_secant_factors`.
SHORT = 0.03


class Local(NamedTuple):
    """Quadratic models. `step_scale` has the parameters' units; `rounding` bounds each value's error."""

    value: Floats
    gradient: Floats
    hessian: Floats
    step_scale: Floats
    rounding: Floats


class Objective(Protocol):
    @property
    def tolerance(self) -> float:
        """A gain that is not worth another step."""

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        """The model at the `states` of some `members` of the batch, with the exact Hessian or a cheaper one."""

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats: ...


@record
class Minimum:
    """`gain` is the most that the quadratic model still promises, along its gradient or its negative curvature."""

    states: Floats
    value: Floats
    gain: Floats
    certified: Mask
    steps: int


def minimise(
    objective: Objective, start: Floats, on_step: Callable[[], object] = lambda: None, most_steps: int = MOST_STEPS
) -> Minimum:
    ends, values, gains, certified = start.copy(), *np.empty((2, len(start))), np.empty(len(start), dtype=bool)
    states, members, exact = start, np.arange(len(start)), False
    radius = agreement = length = np.ones(len(start))
    last_gain = np.full(len(start), np.inf)
    with np.errstate(all="ignore"):
        here = _evaluate(objective, states, members, exact)
        for count in range(most_steps + 1):
            steps, gain = _best_steps(here, radius)
            # The gradient loses fewer digits than the value, so steps go on helping after values stop showing it.
            stalled = (gain < here.rounding) & ((gain > last_gain / 2) | (gain < 1e-8))
            moving = (gain > objective.tolerance) & ~stalled & (count < most_steps)
            if not moving.all():
                # A step can also promise little because the region has shrunk, which certifies nothing.
                promised = gain if radius.min() >= 0.1 else _best_steps(here, np.maximum(radius, 0.1))[1]
                ends[members], values[members], gains[members] = states, here.value, promised
                certified[members] = (promised <= CERTIFIED_GAIN + here.rounding) & (here.rounding < MOST_ROUNDING)
                if not moving.any():
                    break
                here, members = Local(*(part[moving] for part in here)), members[moving]
                states, radius, steps, gain, last_gain, agreement, length = (
                    part[moving] for part in (states, radius, steps, gain, last_gain, agreement, length)
                )
            # The cheaper Hessian needs plenty of data. Gains that shrink slowly near the optimum show a lack.
            exact = exact or bool(count > 3 and np.mean((gain < 1e-3) & (gain > 0.15 * last_gain)) >= 0.5)
            if length.min() < SHORT:
                factors = _secant_factors(gain / last_gain, 1 - agreement, length)
                steps, gain = steps * factors[:, None], gain * factors * (2 - factors)
            moved, last_gain = objective.move(states, steps * here.step_scale, members), gain
            trial = _evaluate(objective, moved, members, exact)
            slack, length = 10 * here.rounding, np.sqrt(np.vecdot(steps, steps))
            agreement = (here.value - trial.value + slack) / (gain + slack)
            radius = np.where(agreement > 0.25, np.maximum(radius, 2 * length * (agreement > 0.7)), length / 3)
            if (worse := ~(agreement > 0)).any():
                moved, trial = _keeping(worse, states, moved), Local(*map(_keeping, [worse] * len(here), here, trial))
            states, here = moved, trial
            on_step()
    return Minimum(ends, values, gains, certified, count)


def _secant_factors(contraction: Floats, shortfall: Floats, length: Floats) -> Floats:
    """What to multiply steps by, where the last one showed the cheaper Hessian to be off along one direction.

    That step, of this `length`, fell short of its promise by one share, and left another still to gain.
    """
    error = contraction / shortfall
    # A long step falls short even with the right Hessian, and errors in several directions hide each other.
    return np.where((abs(error) > 10 * length) & (error**2 < np.minimum(4 * contraction, 0.1)), 1 / (1 + error), 1)


def _keeping(kept: Mask, old: Floats, new: Floats) -> Floats:
    return np.where(kept, old.T, new.T).T


def _evaluate(objective: Objective, states: Floats, members: Indices, exact: bool) -> Local:
    """A point where the arithmetic fails is infinitely bad, and flat."""
    local = objective.local(states, members, exact)
    if np.isfinite(local.value.sum() + local.hessian.sum()):
        return local
    sound = np.isfinite(local.value + local.hessian.sum((1, 2)))
    return Local(*map(_keeping, [sound] * len(local), local, map(np.array, (np.inf, 0.0, 0.0, 1.0, 1.0))))


def _best_steps(local: Local, radius: Floats) -> tuple[Floats, Floats]:
    """A step within each radius, in units of `step_scale`, and the gain that the quadratic model promises for it."""
    curvatures, axes = eigen(local.hessian * local.step_scale[:, None] * local.step_scale[..., None])
    slopes = ((local.gradient * local.step_scale)[:, None] @ axes)[:, 0]
    # The small constant keeps directions that the data cannot determine from being followed on rounding error.
    shifted = abs(curvatures) + (1e-9 + 1e-14 * curvatures[:, -1:])
    for _ in range(50):
        steps = -slopes / shifted
        squares = np.vecdot(steps, steps)
        if (squares < 1.1 * radius**2).all():
            break
        excess = np.maximum(np.sqrt(squares) / radius - 1, 0)
        shifted += (excess * squares / (np.vecdot(steps, steps / shifted) + 1e-300))[:, None]
    if curvatures[:, 0].min() < -1e-7:
        # Negative curvature no larger than the gradient is the charts' own, and vanishes with it. More marks a saddle.
        saddle = curvatures[:, 0] < -1e-7 - 10 * np.sqrt(np.vecdot(slopes, slopes))
        spare = np.sqrt(np.maximum(radius**2 - squares, 0) + steps[:, 0] ** 2)
        steps[:, 0] = np.where(saddle, np.copysign(spare, steps[:, 0]), steps[:, 0])
    return (axes @ steps[..., None])[..., 0], -np.vecdot(steps, slopes + curvatures * steps / 2)
