"""Points on a profile: the least deviance with one function of the parameters held at a target."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ...algebra.pattern import ScaledTerm
from ...covariance import OneCorrelation
from ...optimise.trust_region import Local, minimise
from ...support.arrays import Floats, Indices
from ...support.record import record
from .likelihood import Likelihood
from .optimum import Deviance
from .starts import scattered_starts

MOST_STEPS = 80
OTHER_STARTS = 10
MOST_GAIN_LEFT = 1e-3


class Profile(ABC):
    """A batch of profiles through one optimum. Each member starts from its last point under `highest_start`."""

    tolerance = 1e-7

    def __init__(self, optimum: Likelihood, count: int, highest_start: float) -> None:
        self.optimum, self.problem, self.highest_start = optimum, optimum.problem, highest_start
        self.deviance = Deviance(optimum.problem, optimum.responses, optimum.reml)
        self.states = self.states_of(np.repeat(optimum.covariance, count, axis=0))
        self.members, self.targets = np.arange(count), np.zeros(count)

    def states_of(self, covariance: Floats) -> Floats:
        return covariance

    def start_at(self, states: Floats) -> Floats:
        return states

    @abstractmethod
    def local(self, states: Floats, members: Indices, exact: bool) -> Local: ...

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats:
        return self.deviance.move(states, steps, members)

    @abstractmethod
    def slopes(self, states: Floats) -> Floats:
        """The deviance's derivative in each target."""

    def point(self, members: Indices, targets: Floats, thorough: bool = False) -> tuple[Floats, Floats]:
        """The rise in the deviance, and its slope. With `thorough`, the best of several starts."""
        values, states = self._minimised(members, targets, self.states[members])
        for start in scattered_starts(self.problem, OTHER_STARTS) if thorough else ():
            found, others = self._minimised(members, targets, self.states_of(np.tile(start, (len(members), 1, 1))))
            states[found < values], values = others[found < values], np.minimum(found, values)
        # A point far out may lie on another branch, which a search from there would never leave.
        kept = values - self.optimum.deviance < self.highest_start
        self.states[members[kept]] = states[kept]
        with np.errstate(all="ignore"):
            return values - self.optimum.deviance, self.slopes(states)

    def _minimised(self, members: Indices, targets: Floats, states: Floats) -> tuple[Floats, Floats]:
        self.members, self.targets = members, targets
        found = minimise(self, self.start_at(states), most_steps=MOST_STEPS)
        # A point short of its minimum would make an interval too narrow, so it counts as not found.
        return np.where(found.gain < MOST_GAIN_LEFT, found.value, np.inf), found.states


class FixedProfile(Profile):
    """Each member holds one combination of β, a row of `constraints`."""

    def __init__(self, optimum: Likelihood, constraints: Floats, highest_start: float) -> None:
        super().__init__(optimum, len(constraints), highest_start)
        self.constraints = constraints

    def _at(self, states: Floats, members: Indices) -> Likelihood:
        held = self.constraints[self.members[members], None], self.targets[members, None]
        return Likelihood(self.problem, self.optimum.responses, self.optimum.reml, states, held=held)

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        at = self._at(states, members)
        return Local(at.deviance, *at.derivatives(exact), at.step_scale, at.rounding)

    def slopes(self, states: Floats) -> Floats:
        at = self._at(states, np.arange(len(states)))
        return 2 * at.multiplier[:, 0] / at.scale


@record
class Held:
    """A log variance of `term`'s column `row`, or its correlation with `column`; with no term, log σ².

    The variance is in the data's units, or `relative` to σ².
    """

    term: ScaledTerm | None
    row: int = 0
    column: int = 0
    relative: bool = False

    def functionals(self, width: int) -> Floats:
        """Three matrices whose inner products with Σ are the two variances and their covariance."""
        first, second = np.zeros((2, width))
        if self.term:
            first[self.term.columns], second[self.term.columns] = self.term.transform[[self.row, self.column]]
        mixed = np.outer(first, second)
        return np.array([np.outer(first, first), np.outer(second, second), (mixed + mixed.T) / 2])

    def derivatives(self, a: float, b: float, c: float) -> tuple[Floats, Floats]:
        """The gradient and Hessian in those three numbers and log σ²."""
        if not self.term:
            return np.array([0, 0, 0, 1.0]), np.zeros((4, 4))
        if self.row == self.column:
            power = 0 if self.relative else 1
            return np.array([1 / a, 0, 0, power]), np.diag([-1 / a**2, 0, 0, 0])
        root, rates, unit = (a * b) ** -0.5, np.array([-0.5 / a, -0.5 / b, 0, 0]), np.eye(4)[2]
        mixed = np.outer(rates, unit)
        bends = c * (np.outer(rates, rates) + 2 * np.diag(rates**2)) + mixed + mixed.T
        return root * (c * rates + unit), root * bends

    def restore(self, covariance: Floats, log_scale: float, target: float) -> float:
        """Move Σ, in place and as little as its structure allows, to the target. Returns log σ²."""
        if not self.term:
            return target
        structure, block = self.term.structure, covariance[self.term.columns, self.term.columns]
        pair = self.term.transform[[self.row, self.column]]
        (a, c), (_, b) = pair @ block @ pair.T
        a, b = abs(a) + 1e-100, abs(b) + 1e-100
        if self.row == self.column:
            along = structure.identity if structure.homogeneous else np.outer(*pair) / (pair[0] @ pair[0])
            change = along * (np.sqrt(np.exp(target - log_scale * (not self.relative)) / a) - 1)
        elif isinstance(structure, OneCorrelation):
            block[:] = structure.assemble(structure.variances(block[None]), np.array([[target]]))[0]
            return log_scale
        else:
            # The second effect becomes a mix of itself and the first, with the same variance.
            rho = np.clip(c / np.sqrt(a * b), -1 + 1e-15, 1 - 1e-15)
            own = np.sqrt((1 - target**2) / (1 - rho**2))
            change = np.outer(np.linalg.pinv(pair)[:, 1], [(target - own * rho) * np.sqrt(b / a), own - 1] @ pair)
        block[:] = (structure.identity + change) @ block @ (structure.identity + change).T
        return log_scale


class CovarianceProfile(Profile):
    """Newton's method along the constraint, each step brought back onto it. A state is Σ flattened, then log σ²."""

    def __init__(self, optimum: Likelihood, held: Sequence[Held], highest_start: float = np.inf) -> None:
        super().__init__(optimum, len(held), highest_start)
        self.held, self.functionals = held, np.array([one.functionals(optimum.problem.pattern.width) for one in held])

    def states_of(self, covariance: Floats) -> Floats:
        return np.column_stack(
            [covariance.reshape(len(covariance), -1), np.log(self.optimum.scale).repeat(len(covariance))]
        )

    def _covariance(self, states: Floats) -> Floats:
        return states[:, :-1].reshape(-1, self.problem.pattern.width, self.problem.pattern.width)

    def start_at(self, states: Floats) -> Floats:
        """A little inside the boundary, since a variance of zero cannot be scaled to a target."""
        inside = self.problem.pattern.inside(self._covariance(states), 1e-3)
        return self._on_target(inside, states[:, -1], np.arange(len(states)))

    def _on_target(self, covariance: Floats, log_scales: Floats, members: Indices) -> Floats:
        held = [self.held[member] for member in self.members[members]]
        restored = [*map(Held.restore, held, covariance, log_scales, self.targets[members])]
        return np.column_stack([covariance.reshape(len(held), -1), restored])

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats:
        covariance = self.deviance.move(self._covariance(states), steps, members)
        return self._on_target(covariance, states[:, -1] + steps[:, -1], members)

    def _first_order(self, states: Floats, members: Indices) -> tuple[Likelihood, Floats, Floats, Floats, Floats]:
        """The likelihood, the step_scale, and in its units: the gradient, and the constraint's gradient and Hessian."""
        chosen, covariance, count = (
            self.members[members],
            self._covariance(states),
            self.problem.pattern.parameter_count,
        )
        at = Likelihood(self.problem, self.optimum.responses, self.optimum.reml, covariance, np.exp(states[:, -1]))
        functionals, step_scale = self.functionals[chosen], np.column_stack([at.step_scale, np.ones(len(states))])
        entries = np.einsum("bfij,bij->fb", functionals, covariance)
        found = [*map(Held.derivatives, (self.held[member] for member in chosen), *entries)]
        slopes, bends = map(np.array, zip(*found, strict=True))
        jacobian = np.zeros((len(states), 4, count + 1))
        jacobian[:, :3, :-1], jacobian[:, 3, -1] = np.einsum("bfij,bsij->bfs", functionals, at.directions), 1
        bend = jacobian.mT @ bends @ jacobian
        bend[:, :-1, :-1] += at.chart_curvature(np.einsum("bf,bfij->bij", slopes[:, :3], functionals))
        gradient = np.column_stack([at.slopes(at.covariance_gradient), at.degrees - at.residual_sum / at.scale])
        return at, step_scale, gradient * step_scale, (slopes[:, None] @ jacobian)[:, 0] * step_scale, bend

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        at, step_scale, gradient, normal, bend = self._first_order(states, members)
        multiplier = np.vecdot(gradient, normal) / np.vecdot(normal, normal)
        hessian = at.joint_hessian(exact) - multiplier[:, None, None] * bend
        hessian[:, :-1, :-1] += at.chart_curvature(at.covariance_gradient)
        across = normal[:, None] * normal[..., None] / np.vecdot(normal, normal)[:, None, None]
        along, units = np.eye(len(across[0])) - across, step_scale[:, None] * step_scale[..., None]
        hessian = (along @ (hessian * units) @ along + across) / units
        return Local(
            at.deviance, (gradient - multiplier[:, None] * normal) / step_scale, hessian, step_scale, at.rounding
        )

    def slopes(self, states: Floats) -> Floats:
        _, _, gradient, normal, _ = self._first_order(states, np.arange(len(states)))
        return np.vecdot(gradient, normal) / np.vecdot(normal, normal)
