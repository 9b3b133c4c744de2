"""Points on a profile: an objective's least value with an SD, a correlation or a coefficient held at a target.

Each held quantity is a monotone function of h = f(a, b, c) + `weights` · the unbounded parameters, where a and b
are two variances in Σ and c is their covariance. The optimiser holds h.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ..support import Floats, Indices
from ..support.blocks import runs
from .search import scattered_starts
from .space import Space, SpaceObjective
from .trust_region import Local, minimise

MOST_STEPS = 80
OTHER_STARTS = 10
# A point short of its minimum would make an interval too narrow, so it counts as not found.
MOST_GAIN_LEFT = 1e-3
# A variance of zero cannot be scaled to a target, so a search starts this share of its noise inside.
CLEARANCE = 1e-3


class Held(ABC):
    """The inner products of `functionals` (3 × width × width) with Σ are a, b and c."""

    def __init__(self, space: Space, weights: Floats | None) -> None:
        self.functionals = np.zeros((3, space.width, space.width))
        self.weights = np.zeros(space.unbounded) if weights is None else np.asarray(weights, dtype=float)

    def derivatives(self, a: float, b: float, c: float) -> tuple[Floats, Floats]:
        """The gradient and Hessian of f."""
        return np.zeros(3), np.zeros((3, 3))

    def rate(self, target: float) -> float:
        """The derivative of h in the quantity."""
        return 1.0

    @abstractmethod
    def restore(self, covariance: Floats, rest: Floats, target: float) -> None:
        """Move one Σ and its unbounded parameters to the target, in place and as little as possible."""


class HeldLinear(Held):
    """`weights` · the unbounded parameters."""

    def restore(self, covariance: Floats, rest: Floats, target: float) -> None:
        rest += self.weights * (target - self.weights @ rest) / (self.weights @ self.weights)


class HeldExponential(HeldLinear):
    """`unit` × exp(`weights` · the unbounded parameters), such as a σ whose logarithm is a parameter."""

    def __init__(self, space: Space, weights: Floats, unit: float = 1.0) -> None:
        super().__init__(space, weights)
        self.unit = unit

    def rate(self, target: float) -> float:
        return 1 / target

    def restore(self, covariance: Floats, rest: Floats, target: float) -> None:
        super().restore(covariance, rest, np.log(target / self.unit))


class _HeldEntry(Held):
    """The parameter of the block at `position` that holds entry (`row`, `column`), in the data's columns."""

    def __init__(self, space: Space, position: int, row: int, column: int, weights: Floats | None) -> None:
        super().__init__(space, weights)
        self.block = space.blocks[position]
        structure = self.block.structure
        parameters = structure.parameters([""] * structure.size)
        self.parameter = next(one for one in parameters if one.entries[max(row, column), min(row, column)])
        first, second = self.block.transform[[row, column]]
        mixed = np.outer(first, second)
        self.block.of(self.functionals)[...] = [np.outer(first, first), np.outer(second, second), (mixed + mixed.T) / 2]


class HeldSD(_HeldEntry):
    """The SD of a block's column, times exp(`weights` · the unbounded parameters) if Σ is relative to a scale."""

    def derivatives(self, a: float, b: float, c: float) -> tuple[Floats, Floats]:
        """f is log(a) / 2."""
        return np.array([0.5 / a, 0, 0]), np.diag([-0.5 / a**2, 0, 0])

    def rate(self, target: float) -> float:
        return 1 / target

    def restore(self, covariance: Floats, rest: Floats, target: float) -> None:
        variance = abs(np.vdot(self.functionals[0], covariance)) + 1e-100
        factor = target / np.exp(self.weights @ rest) / np.sqrt(variance)
        own = self.block.of(covariance)
        own[...] = self.block.structure.with_scaled_sd(own, self.block.transform, self.parameter, factor)


class HeldCorrelation(_HeldEntry):
    """The correlation of two of a block's columns."""

    def derivatives(self, a: float, b: float, c: float) -> tuple[Floats, Floats]:
        """f is c / √(ab)."""
        gradient = np.array([-c / (2 * a), -c / (2 * b), 1])
        hessian = np.array(
            [
                [3 * c / (4 * a * a), c / (4 * a * b), -1 / (2 * a)],
                [c / (4 * a * b), 3 * c / (4 * b * b), -1 / (2 * b)],
                [-1 / (2 * a), -1 / (2 * b), 0],
            ]
        )
        return gradient / np.sqrt(a * b), hessian / np.sqrt(a * b)

    def rate(self, target: float) -> float:
        return float(self.block.structure.unreported_slope(np.array(target)))

    def restore(self, covariance: Floats, rest: Floats, target: float) -> None:
        structure = self.block.structure
        own = self.block.of(covariance)
        correlation = float(structure.unreported(np.array(target)))
        own[...] = structure.with_correlation(own, self.block.transform, self.parameter, correlation)


def held_entry(space: Space, place: Sequence[int], weights: Floats | None = None) -> Held:
    """At a block's position, row and column: an SD, or else a correlation, which no scale changes."""
    position, row, column = place
    if row == column:
        return HeldSD(space, position, row, column, weights)
    return HeldCorrelation(space, position, row, column, None)


class Profile(ABC):
    """`count` profiles through one `optimum` (1 × state), at which the objective has its least `value`.

    Each member starts from its last point that rose by less than `highest_start`.
    `capacity` is how many states are worth evaluating side by side.
    """

    tolerance = 1e-7

    def __init__(
        self, space: Space, optimum: Floats, value: float, count: int, highest_start: float, capacity: int = 1
    ) -> None:
        self.space = space
        self.optimum = optimum
        self.value = value
        self.highest_start = highest_start
        self.capacity = capacity
        self.states = np.repeat(optimum, count, axis=0)

    @abstractmethod
    def constrained(self, states: Floats, members: Indices, targets: Floats, exact: bool) -> tuple[Local, Floats]:
        """The quadratic model along each member's constraint, and the objective's slope in its target."""

    def on_target(self, states: Floats, members: Indices, targets: Floats) -> Floats:
        """The nearest states that meet the constraints."""
        return states

    def point(self, members: Indices, targets: Floats, thorough: bool = False) -> tuple[Floats, Floats]:
        """The rise in the objective, and its slope in the target. With `thorough`, the best of several starts.

        The rise is infinite where no minimum was found.
        """
        count = len(members)
        starts = [self.states[members]]
        if thorough:
            starts += [np.tile(start, (count, 1)) for start in scattered_starts(self.space, self.optimum, OTHER_STARTS)]
        ends = []
        for together in runs(len(starts), max(self.capacity // count, 1)):
            some = starts[together]
            search = _HeldSearch(self, np.tile(members, len(some)), np.tile(targets, len(some)))
            with np.errstate(all="ignore"):
                inside = self.space.inside(np.concatenate(some), CLEARANCE)
                start = self.on_target(inside, search.members, search.targets)
            found = minimise(search, start, most_steps=MOST_STEPS)
            ends.append((np.where(found.gain < MOST_GAIN_LEFT, found.value, np.inf), search.slopes, found.states))
        values, slopes, states = (np.concatenate(parts) for parts in zip(*ends, strict=True))
        best = values.reshape(-1, count).argmin(axis=0) * count + np.arange(count)
        states = states[best]
        rises = values[best] - self.value
        # A point far out may lie on another branch, which a search from there would never leave.
        kept = rises < self.highest_start
        self.states[members[kept]] = states[kept]
        return rises, slopes[best]


class _HeldSearch:
    """The objective of some of a profile's members, at their targets."""

    def __init__(self, profile: Profile, members: Indices, targets: Floats) -> None:
        self.profile = profile
        self.tolerance = profile.tolerance
        self.members = members
        self.targets = targets
        # Each member's least value so far, and the slope there.
        self.least = np.full(len(members), np.inf)
        self.slopes = np.full(len(members), np.nan)

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        local, slopes = self.profile.constrained(states, self.members[members], self.targets[members], exact)
        better = local.value < self.least[members] + 10 * local.rounding
        self.least[members[better]] = local.value[better]
        self.slopes[members[better]] = slopes[better]
        return local

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats:
        moved = self.profile.space.move(states, steps)
        return self.profile.on_target(moved, self.members[members], self.targets[members])


class ConstrainedProfile(Profile):
    """For any objective with one response: Newton's method along the constraint, each step brought back onto it.

    Member i holds the quantity `held[i]`. The objective is evaluated on batches whose `members` are all 0.
    """

    def __init__(
        self,
        objective: SpaceObjective,
        optimum: Floats,
        value: float,
        held: Sequence[Held],
        highest_start: float = np.inf,
        capacity: int = 1,
    ) -> None:
        super().__init__(objective.space, optimum, value, len(held), highest_start, capacity)
        self.objective = objective
        self.held = held
        self.functionals = np.array([one.functionals for one in held])  # members × 3 × width × width
        self.weights = np.array([one.weights for one in held])  # members × unbounded

    def on_target(self, states: Floats, members: Indices, targets: Floats) -> Floats:
        covariance = self.space.covariance(states).copy()
        rest = self.space.rest(states).copy()
        for index, member in enumerate(members):
            self.held[member].restore(covariance[index], rest[index], targets[index])
        return self.space.states(covariance, rest)

    def _constraint(self, states: Floats, members: Indices) -> tuple[Floats, Floats]:
        """The gradient and Hessian of each member's held function, in a step's parameters."""
        charts = self.space.charts(states)
        functionals = self.functionals[members]
        entries = np.einsum("bfij,bij->bf", functionals, charts.covariance)
        by_member = [self.held[member].derivatives(*own) for member, own in zip(members, entries, strict=True)]
        slopes, bends = map(np.array, zip(*by_member, strict=True))
        jacobian = np.einsum("bfij,bsij->bfs", functionals, charts.directions)  # batch × 3 × θ
        gradient = np.einsum("bf,bfij->bij", slopes, functionals)
        count = self.space.theta_count
        normal = np.concatenate([charts.slopes(gradient), self.weights[members]], axis=1)
        hessian = np.zeros((*normal.shape, normal.shape[1]))
        hessian[:, :count, :count] = jacobian.mT @ bends @ jacobian + charts.curvature(gradient)
        return normal, hessian

    def constrained(self, states: Floats, members: Indices, targets: Floats, exact: bool) -> tuple[Local, Floats]:
        free = self.objective.local(states, np.zeros(len(states), dtype=int), exact)
        normal, bending = self._constraint(states, members)
        # Lengths and angles are in units of `step_scale`.
        scale = free.step_scale
        scales = scale[:, None] * scale[..., None]
        gradient = free.gradient * scale
        normal = normal * scale
        squared_length = np.vecdot(normal, normal)
        multiplier = np.vecdot(gradient, normal) / squared_length  # Lagrange's
        hessian = (free.hessian - multiplier[:, None, None] * bending) * scales
        across = normal[:, None] * normal[..., None] / squared_length[:, None, None]
        along = np.eye(normal.shape[1]) - across
        # Across the constraint the model is a bowl with no slope, so that no step leaves it.
        local = free._replace(
            gradient=(gradient - multiplier[:, None] * normal) / scale,
            hessian=(along @ hessian @ along + across) / scales,
        )
        rates = [self.held[member].rate(target) for member, target in zip(members, targets, strict=True)]
        return local, multiplier * rates
