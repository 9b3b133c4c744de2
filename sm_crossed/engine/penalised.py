"""Points on a profile of the deviance.

Minimising the deviance plus a pull on some function ψ of the parameters gives an exact point of ψ's profile, and
its slope there, whatever the pull. No constraint is needed, so the boundary is met as it is in a fit.
"""

from dataclasses import dataclass

import numpy as np

from ..arrays import Floats, Indices, Mask
from .likelihood import Likelihood
from .optimum import Deviance
from .trust_region import Local, minimise

# The pull, against a deviance that rises by about 1 when ψ moves by one of its `units`.
STIFFNESS = 4.0
# An error in a profile point moves it along the profile, and off it only by its square.
PROFILE_TOLERANCE = 1e-8


@dataclass(frozen=True)
class Functions:
    """A batch of ψ. With (a, b, c) the inner products of Σ with `functionals`, it is either c/√(ab), or
    log(σ^(2·`power`) · a + `floor`), where `shift` is added to a."""

    functionals: Floats
    is_correlation: Mask
    power: Floats
    shift: Floats
    floor: Floats

    def take(self, members: Indices) -> "Functions":
        return Functions(*(values[members] for values in vars(self).values()))

    def derivatives(self, covariance: Floats, log_scale: Floats) -> tuple[Floats, Floats, Floats]:
        """ψ, and its gradient and Hessian in (a, b, c, log σ²)."""
        a, b, c = np.einsum("bfij,bij->fb", self.functionals, covariance)
        zero, factor = np.zeros(len(a)), np.exp(self.power * log_scale)
        total = factor * (a + self.shift) + self.floor
        value, gradient = np.log(total), np.array([factor, zero, zero, self.power * (total - self.floor)]) / total
        hessian = -gradient[:, None] * gradient
        hessian[3] += self.power * gradient
        hessian[:3, 3] = hessian[3, :3]
        if self.is_correlation.any():
            a, b = np.maximum(a, 1e-100), np.maximum(b, 1e-100)
            root = 1 / np.sqrt(a * b)
            rho, da, db = c * root, -0.5 / a, -0.5 / b
            slopes = np.array([rho * da, rho * db, root, zero])
            rows = (
                [3 * rho * da**2, rho * da * db, root * da],
                [rho * da * db, 3 * rho * db**2, root * db],
                [root * da, root * db, zero],
            )
            bends = np.pad(np.array(rows), ((0, 1), (0, 1), (0, 0)))
            pairs = (rho, value), (slopes, gradient), (bends, hessian)
            value, gradient, hessian = (np.where(self.is_correlation, *pair) for pair in pairs)
        return value, gradient.T, hessian.transpose(2, 0, 1)

    def jacobian(self, directions: Floats) -> Floats:
        """The derivatives of (a, b, c, log σ²) in (θ, log σ²)."""
        jacobian = np.pad(np.einsum("bfij,bsij->bfs", self.functionals, directions), ((0, 0), (0, 1), (0, 1)))
        jacobian[:, -1, -1] = 1
        return jacobian


class Pulled:
    """The deviance plus STIFFNESS · ((ψ − anchor) / unit)². A state is Σ, flattened, then log σ²."""

    def __init__(self, optimum: Likelihood, functions: Functions, units: Floats) -> None:
        self.optimum, self.functions, self.units = optimum, functions, units
        self.deviance = Deviance(optimum.problem, optimum.responses, optimum.reml)
        self.tolerance = PROFILE_TOLERANCE
        self.states = np.tile(np.append(optimum.covariance, np.log(optimum.scale)), (len(units), 1))
        self._anchors, self._members = np.zeros(len(units)), np.arange(len(units))

    def _split(self, states: Floats) -> tuple[Floats, Floats]:
        return states[:, :-1].reshape(-1, *self.optimum.covariance.shape[1:]), states[:, -1]

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        chosen, (covariance, log_scale) = self._members[members], self._split(states)
        functions, problem = self.functions.take(chosen), self.optimum.problem
        at = Likelihood(problem, self.optimum.responses, self.optimum.reml, covariance, np.exp(log_scale))
        value, slopes, bends = functions.derivatives(covariance, log_scale)
        weight, excess = STIFFNESS / self.units[chosen] ** 2, value - self._anchors[members]
        force = 2 * weight * excess
        pull = np.einsum("bf,bfij->bij", force[:, None] * slopes[:, :3], functions.functionals)
        gradient, curvature = at.in_parameters(at.covariance_gradient + pull)
        jacobian = functions.jacobian(at.directions)
        bends = force[:, None, None] * bends + 2 * weight[:, None, None] * slopes[:, None] * slopes[..., None]
        hessian = at.joint_hessian(exact) + jacobian.mT @ bends @ jacobian
        hessian[:, :-1, :-1] += curvature
        gradient = np.column_stack([gradient, at.degrees - at.residual_sum / at.scale + force * slopes[:, 3]])
        reach = np.column_stack([at.reach, np.ones(len(states))])
        return Local(at.deviance + weight * excess**2, gradient, hessian, reach, at.rounding)

    def move(self, states: Floats, steps: Floats) -> Floats:
        covariance = self.deviance.move(self._split(states)[0], steps)
        return np.column_stack([covariance.reshape(len(states), -1), states[:, -1] + steps[:, -1]])

    def point(self, members: Indices, anchors: Floats) -> tuple[Floats, Floats, Floats]:
        """For each anchor: ψ, the rise in the deviance, and the profile's slope. Each starts from its last point."""
        self._members, self._anchors = members, anchors
        found = minimise(self, self.states[members])
        self.states[members] = found.states
        value = self.functions.take(members).derivatives(*self._split(found.states))[0]
        weight, excess = STIFFNESS / self.units[members] ** 2, anchors - value
        return value, found.value - weight * excess**2 - self.optimum.deviance, 2 * weight * excess


class Held(Deviance):
    """The deviance with one combination of β, a row of `constraints`, held at an anchor."""

    def __init__(self, optimum: Likelihood, constraints: Floats) -> None:
        super().__init__(optimum.problem, optimum.responses, optimum.reml)
        self.optimum, self.constraints, self.tolerance = optimum, constraints[:, None], PROFILE_TOLERANCE
        self.states = np.repeat(optimum.covariance, len(constraints), axis=0)
        self._held = self.constraints, np.zeros((len(constraints), 1))

    def likelihood(self, states: Floats, members: Indices) -> Likelihood:
        held = self._held[0][members], self._held[1][members]
        return Likelihood(self.problem, self.responses, self.reml, states, held=held)

    def point(self, members: Indices, anchors: Floats) -> tuple[Floats, Floats, Floats]:
        self._held = self.constraints[members], anchors[:, None]
        self.states[members] = minimise(self, self.states[members]).states
        at = self.likelihood(self.states[members], np.arange(len(members)))
        return anchors, at.deviance - self.optimum.deviance, 2 * at.force[:, 0] / at.scale
