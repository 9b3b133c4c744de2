"""Profiles of the Gaussian deviance, through the likelihood at its optimum."""

from collections.abc import Sequence

import numpy as np

from ...optimise.held import Held, HeldExponential, HeldSD, held_entry
from ...optimise.profile import ConstrainedProfile, Profile
from ...optimise.space import Space
from ...optimise.trust_region import Local
from ...support.types import Floats, Indices
from .likelihood import Likelihood

# σ is exp(log σ² / 2).
HALF = np.array([0.5])


class LinearFixedProfile(Profile):
    """Each member holds one combination of β, a row of `constraints`. The rest of β has a closed form."""

    def __init__(self, at: Likelihood, constraints: Floats, highest_start: float) -> None:
        space = at.problem.space
        optimum = space.states(at.covariance)
        super().__init__(space, optimum, at.deviance[0], len(constraints), highest_start, at.problem.batch_size)
        self.at = at
        self.constraints = constraints

    def constrained(self, states: Floats, members: Indices, targets: Floats, exact: bool) -> tuple[Local, Floats]:
        held = (self.constraints[members, None], targets[:, None])
        at = Likelihood(self.at.problem, self.at.responses, self.at.reml, self.space.covariance(states), held=held)
        local = Local(at.deviance, *at.derivatives(exact), at.charts.step_scale, at.rounding)
        return local, 2 * at.multiplier[:, 0] / at.scale


class JointDeviance:
    """The deviance with log σ² as an unbounded parameter, since an SD in the data's units depends on it."""

    tolerance = Profile.tolerance

    def __init__(self, at: Likelihood) -> None:
        self.at = at
        self.space = Space.of(at.problem.pattern.terms, unbounded=1)

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        scale = np.exp(self.space.rest(states)[:, 0])
        at = Likelihood(self.at.problem, self.at.responses, self.at.reml, self.space.covariance(states), scale)
        in_scale = (at.residual_df - at.residual_sum / scale)[:, None]
        return at.charts.local(at.deviance, at.covariance_gradient, in_scale, at.joint_hessian(exact), 1, at.rounding)

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats:
        return self.space.move(states, steps)

    def profile(self, held: Sequence[Held], highest_start: float = np.inf) -> ConstrainedProfile:
        optimum = self.space.states(self.at.covariance, np.log(self.at.scale)[:, None])
        return ConstrainedProfile(self, optimum, self.at.deviance[0], held, highest_start, self.at.problem.batch_size)


def covariance_profile(
    at: Likelihood, places: Sequence[tuple[int, ...]], mean_weight: float, highest_start: float
) -> Profile:
    """Of SDs and correlations, whose targets are in the data's units.

    Each of `places` is a term's position with a row and a column, or is empty for σ.
    """
    deviance = JointDeviance(at)
    sigma = HeldExponential(deviance.space, HALF, np.sqrt(mean_weight))
    held = [held_entry(deviance.space, place[0], place[1], place[2], HALF) if place else sigma for place in places]
    return deviance.profile(held, highest_start)


def ratio_profile(at: Likelihood, position: int, row: int, ratios: Floats) -> tuple[Floats, Floats]:
    """The rise in the deviance, and σ², with a term's variance held at each of some multiples of σ²."""
    deviance = JointDeviance(at)
    profile = deviance.profile([HeldSD(deviance.space, position, row)] * len(ratios))
    rises, _ = profile.point(np.arange(len(ratios)), np.sqrt(ratios))
    return rises, np.exp(deviance.space.rest(profile.states)[:, 0])
