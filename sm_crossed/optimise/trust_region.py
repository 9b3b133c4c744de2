"""Newton's method in a trust region, for a batch of problems at once.

Steps, their lengths and the region's radius are all in units of each parameter's `step_scale`.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from ..support import Floats, Indices, Mask, record
from ..support.blocks import eigen

MOST_STEPS = 300
# A descent that takes longer than this is crawling, on a cheaper Hessian that is far too stiff.
MOST_CHEAP_STEPS = 30
# A certificate allows this much deviance still to be gained, beyond what rounding hides,
# within at least this radius.
CERTIFIED_GAIN = 1e-6
CERTIFIED_RADIUS = 0.1
MOST_ROUNDING = 0.01


class Local(NamedTuple):
    """A quadratic model for each member. `step_scale` has the parameters' units; `rounding` bounds a value's error."""

    value: Floats  # batch
    gradient: Floats  # batch × parameters
    hessian: Floats  # batch × parameters × parameters
    step_scale: Floats  # batch × parameters
    rounding: Floats  # batch

    def plus(self, term: "Local") -> "Local":
        """The model of a sum, in this one's `step_scale`."""
        return Local._make(map(np.add, self, term))._replace(step_scale=self.step_scale)

    @classmethod
    def joined(cls, batches: Iterable["Local"]) -> "Local":
        return cls._make(map(np.concatenate, zip(*batches, strict=True)))


class Objective(Protocol):
    tolerance: float  # A gain that is not worth another step.

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        """The model at the `states` of some `members` of the batch, with the exact Hessian or a cheaper one."""

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats: ...


class Certificate(NamedTuple):
    """What a fit reports of its search, under the names that `Estimates` has."""

    converged: bool
    gain: float
    steps: int


@record
class Minimum:
    """`gain` is the most that the quadratic model still promises, along its gradient or its negative curvature."""

    states: Floats
    value: Floats
    gain: Floats
    certified: Mask
    steps: int

    @property
    def certificate(self) -> Certificate:
        """That of a batch of one."""
        return Certificate(bool(self.certified[0]), float(self.gain[0]), self.steps)

    def after(self, steps: int) -> "Minimum":
        """With the steps of an earlier search counted too."""
        return replace(self, steps=steps + self.steps)


def minimise(
    objective: Objective,
    start: Floats,
    on_step: Callable[[], object] = lambda: None,
    most_steps: int = MOST_STEPS,
    radius: float = 1.0,
    exact_cost: float = 0,
    members: Indices | None = None,
    tolerance: float = 0,
) -> Minimum:
    """From a state for each of the objective's `members`, or for all. Each leaves the batch as it finishes.

    An exact Hessian adds `exact_cost` steps. A `tolerance` above the objective's own ends the search sooner.
    """
    batch = len(start)
    found = Minimum(start.copy(), np.empty(batch), np.empty(batch), np.empty(batch, dtype=bool), 0)
    count = 0
    with np.errstate(all="ignore"):
        descent = _Descent(objective, start, np.arange(batch) if members is None else members, radius)
        while True:
            steps, gain = _best_steps(descent.here, descent.radius)
            moving = descent.is_worth(gain) & (gain > tolerance) & (count < most_steps)
            if not moving.all():
                descent.record(found, gain)
                is_stuck = ~moving & ~found.certified[descent.places] & (descent.radius < CERTIFIED_RADIUS)
                if is_stuck.any() and not descent.exact and count < most_steps:
                    # Along a flat ridge the cheaper Hessian promises gains that are not there.
                    descent.restart_exactly(is_stuck)
                    continue
                if not moving.any():
                    return replace(found, steps=count)
                descent.keep(moving)
                steps = steps[moving]
                gain = gain[moving]
            if count > MOST_CHEAP_STEPS or (count > 3 and descent.is_slow(gain, exact_cost)):
                descent.exact = True
            descent.take(steps, gain)
            count += 1
            on_step()


class _Descent:
    """The members that are still moving: where they are, and how their last steps went."""

    def __init__(self, objective: Objective, start: Floats, members: Indices, radius: float) -> None:
        batch = len(start)
        self.objective = objective
        self.exact = False
        self.members = members
        self.places = np.arange(batch)  # In the batch.
        self.states = start
        self.here = self._model_at(start)
        self.radius = np.full(batch, radius)
        self.last_gain = np.full(batch, np.inf)  # As promised.

    def _model_at(self, states: Floats) -> Local:
        """A point where the arithmetic fails is infinitely bad, and flat."""
        local = self.objective.local(states, self.members, self.exact)
        if np.isfinite(local.value.sum() + local.hessian.sum()):
            return local
        is_sound = np.isfinite(local.value + local.hessian.sum((1, 2)))
        failure = Local._make(np.array(number) for number in (np.inf, 0.0, 0.0, 1.0, 1.0))
        return _either_model(is_sound, local, failure)

    def is_worth(self, gain: Floats) -> Mask:
        # The gradient loses fewer digits than the value, so steps go on helping after values stop showing it.
        is_stalled = (gain < self.here.rounding) & ((gain > self.last_gain / 2) | (gain < 1e-8))
        return (gain > self.objective.tolerance) & ~is_stalled

    def is_slow(self, gain: Floats, exact_cost: float) -> bool:
        """Whether gains shrink so slowly near the optimum that two steps with the exact Hessian would be quicker."""
        rate = 1e-7 ** (1 / (8.5 + 2 * exact_cost))  # At which the last seven digits take that many steps.
        return bool(np.mean((gain < 1e-3) & (gain > rate * self.last_gain)) >= 0.5)

    def record(self, found: Minimum, gain: Floats) -> None:
        rounding = self.here.rounding
        # A step can also promise little because the region has shrunk, which certifies nothing.
        if self.radius.min() < CERTIFIED_RADIUS:
            _, gain = _best_steps(self.here, np.maximum(self.radius, CERTIFIED_RADIUS))
        found.states[self.places] = self.states
        found.value[self.places] = self.here.value
        found.gain[self.places] = gain
        found.certified[self.places] = (gain <= CERTIFIED_GAIN + rounding) & (rounding < MOST_ROUNDING)

    def restart_exactly(self, is_stuck: Mask) -> None:
        self.exact = True
        self.here = self._model_at(self.states)
        self.radius[is_stuck] = CERTIFIED_RADIUS
        self.last_gain[is_stuck] = np.inf

    def keep(self, moving: Mask) -> None:
        self.members = self.members[moving]
        self.places = self.places[moving]
        self.states = self.states[moving]
        self.here = Local._make(part[moving] for part in self.here)
        self.radius = self.radius[moving]
        self.last_gain = self.last_gain[moving]

    def take(self, steps: Floats, gain: Floats) -> None:
        """Try the steps, keep those that help, and resize the regions by how well they kept their promise."""
        moved = self.objective.move(self.states, steps * self.here.step_scale, self.members)
        there = self._model_at(moved)
        slack = 10 * self.here.rounding
        self.last_gain = gain
        length = np.sqrt(np.vecdot(steps, steps))
        reduction_ratio = (self.here.value - there.value + slack) / (gain + slack)  # Actual gain over promised.
        grown = np.where(reduction_ratio > 0.7, np.maximum(self.radius, 2 * length), self.radius)
        self.radius = np.where(reduction_ratio > 0.25, grown, length / 3)
        helped = reduction_ratio > 0
        self.states = _either(helped, moved, self.states)
        self.here = there if helped.all() else _either_model(helped, there, self.here)


def _either(chosen: Mask, first: Floats, second: Floats) -> Floats:
    return np.where(chosen, first.T, second.T).T


def _either_model(chosen: Mask, first: Local, second: Local) -> Local:
    return Local._make(_either(chosen, one, other) for one, other in zip(first, second, strict=True))


def _best_steps(local: Local, radius: Floats) -> tuple[Floats, Floats]:
    """A step within each radius, and the gain that the quadratic model promises for it."""
    scale = local.step_scale
    curvatures, axes = eigen(local.hessian * scale[:, None] * scale[..., None])  # Least first.
    slopes = ((local.gradient * scale)[:, None] @ axes)[:, 0]
    # The small constant keeps directions that the data cannot determine from being followed on rounding error.
    shifted = abs(curvatures) + (1e-9 + 1e-14 * curvatures[:, -1:])
    # Raise the curvatures until the step fits, by Moré and Sorensen's (1983) iteration.
    for _ in range(50):
        steps = -slopes / shifted
        squares = np.vecdot(steps, steps)
        if (squares < 1.1 * radius**2).all():
            break
        excess = np.maximum(np.sqrt(squares) / radius - 1, 0)
        shifted += (excess * squares / (np.vecdot(steps, steps / shifted) + 1e-300))[:, None]
    if curvatures.min(initial=0) < -1e-7:
        # Negative curvature no larger than the gradient is the charts' own, and vanishes with it.
        # More marks a saddle, which is left by going along it to the region's edge.
        is_saddle = curvatures[:, 0] < -1e-7 - 10 * np.sqrt(np.vecdot(slopes, slopes))
        to_edge = np.sqrt(np.maximum(radius**2 - squares, 0) + steps[:, 0] ** 2)
        steps[:, 0] = np.where(is_saddle, np.copysign(to_edge, steps[:, 0]), steps[:, 0])
    gain = -np.vecdot(steps, slopes + curvatures * steps / 2)
    return (axes @ steps[..., None])[..., 0], gain
