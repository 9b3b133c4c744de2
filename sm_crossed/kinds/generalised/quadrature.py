"""The deviance by quadrature as the optimiser sees it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...families import Outcomes
from ...optimise.trust_region import Local
from ...support import Floats, Indices, costs, require_memory
from ...support.blocks import eigen, runs
from .clusters import Integrals, Panel, hermite_rule, panels_of, through_cholesky
from .laplace import Laplace, Modes, ModeSearch
from .objective import LaplaceDeviance
from .problem import GeneralisedProblem

# With fewer points, Louis's identity is too rough even to choose steps.
POINTS_FOR_LOUIS = 5
# It gives the standard errors too, if it is off by no more than this share. They are then off by half as much.
LOUIS_ERROR = 4e-3
# Nested factors cost far more. From so many points it goes unchecked, being no worse than the rule itself, and a step
# that would move no estimate by 0.1% of its standard error is not taken.
POINTS_TO_TRUST = 11
NESTED_TOLERANCE = 1e-6
# In units of `step_scale`. Central differences are then good to about eight digits.
DIFFERENCE = 1e-4


class Sums(NamedTuple):
    """The deviance, its gradients in Σ and in the unbounded parameters, and a Hessian as if Σ were linear in θ."""

    value: Floats
    covariance_gradient: Floats
    rest_gradient: Floats
    hessian: Floats


class QuadratureDeviance(LaplaceDeviance):
    """With so many `points` in each dimension. The modes, and where to start looking for them, are Laplace's."""

    def __init__(
        self, problem: GeneralisedProblem, guess: Floats, responses: Floats | None = None, *, points: int
    ) -> None:
        super().__init__(problem, guess, responses)
        self.points = points
        self._latest_sums: tuple[bytes, Sums] | None = None
        is_nested = len(problem.pattern.plan.slots) > 1
        self._trusts_louis = is_nested and points >= POINTS_TO_TRUST
        if is_nested:
            self.tolerance = max(self.tolerance, NESTED_TOLERANCE)
        nodes = points**problem.pattern.width
        self.panels = panels_of(problem, points, may_merge=responses is None)
        largest = nodes * max(panel.rows.size for panel in self.panels)
        require_memory(30.0 * largest, f"nagq={points} gives {nodes:,} nodes for each level.")
        self.batch_size = min(max(costs.NODES_PER_BATCH // largest, 1), problem.batch_size)

    def _local(self, states: Floats, members: Indices, exact: bool) -> Local:
        at = self.at(states, members).at
        if self._latest_sums is None or self._latest_sums[0] != self._latest_key:
            self._latest_sums = self._latest_key, self._sums(at.rows, at.modes, with_hessian=True)
        sums = self._latest_sums[1]
        rest_scale = self.problem.rest_scale(at.charts.covariance)
        local = at.charts.local(*sums, rest_scale, at.rounding)
        is_checked = exact and not self._trusts_louis
        if self.points < POINTS_FOR_LOUIS or (is_checked and not self._is_right(at, members, sums.hessian, local)):
            scale = local.step_scale
            hessian = self._times_hessian(at, members, np.eye(scale.shape[1]) * scale[:, None]) / scale[..., None]
            return at.charts.local(*sums._replace(hessian=(hessian + hessian.mT) / 2), rest_scale, at.rounding)
        return local

    def _is_right(self, at: Laplace, members: Indices, hessian: Floats, local: Local) -> bool:
        """Whether Louis's Hessian agrees with a difference along one step, of about an SE on each of its axes."""
        if not np.isfinite(local.hessian).all():
            return False
        scale = local.step_scale
        curvatures, axes = eigen(local.hessian * scale[:, None] * scale[..., None])
        root = scale[..., None] * axes / np.sqrt(np.maximum(abs(curvatures), 1))[:, None]
        step = root.sum(axis=-1)[:, None]
        errors = (self._times_hessian(at, members, step) - step @ hessian) @ root
        return bool(abs(errors).max() < LOUIS_ERROR)

    def _sums(self, rows: Outcomes, modes: Modes, with_hessian: bool) -> Sums:
        problem = self.problem
        responses = None if self.responses is None else rows.values
        sums = integrate(problem, self.panels, self.points, modes, responses, with_hessian)
        value = sums.value - 2 * problem.constant
        return sums._replace(value=np.where(modes.found & np.isfinite(value), value, np.inf))

    def _times_hessian(self, at: Laplace, members: Indices, steps: Floats) -> Floats:
        """`steps` (batch × steps × parameters) times the Hessian, from the exact gradients on both sides."""
        space = self.space
        batch, count, parameters = steps.shape
        source = np.arange(batch).repeat(2 * count)
        both_ways = DIFFERENCE * np.concatenate([steps, -steps], axis=1)
        moved = space.move(at.states[source], both_ways.reshape(-1, parameters))
        found = []
        for part in runs(len(moved), self.batch_size):
            rows = self.rows(members[source[part]])
            modes = ModeSearch(self.problem, rows, moved[part], at.linear[source[part]]).settle()
            sums = self._sums(rows, modes, with_hessian=False)
            in_theta = np.einsum("btij,bij->bt", at.charts.directions[source[part]], sums.covariance_gradient)
            found.append(np.concatenate([in_theta, sums.rest_gradient], axis=1))
        gradients = np.concatenate(found).reshape(batch, 2, count, parameters)
        return (gradients[:, 0] - gradients[:, 1]) / (2 * DIFFERENCE)


def integrate(
    problem: GeneralisedProblem,
    panels: Sequence[Panel],
    points: int,
    modes: Modes,
    responses: Floats | None = None,
    with_hessian: bool = False,
) -> Sums:
    order = panels[0].order
    rule = hermite_rule(points, len(order))
    charts = modes.charts
    # The nodes follow Σ's Cholesky root, which is smooth where its principal axes are not.
    axes = charts.axes[..., order[:, None], order]
    sds = charts.sds[:, order]
    rotation, triangle = np.linalg.qr((axes * sds[:, None]).mT)
    root = triangle.mT
    if with_hessian:
        # Any root serves for Louis's identity. The symmetric one's changes solve a Lyapunov equation.
        on_axes = axes.mT[:, None] @ charts.directions[..., order[:, None], order] @ axes[:, None]
        root_changes = axes[:, None] @ (on_axes / (sds[:, :, None] + sds[:, None])[:, None]) @ rotation[:, None]

    count = problem.space.theta_count
    value = np.zeros(len(root))
    in_root = np.zeros(root.shape)
    in_rest = np.zeros((len(root), problem.space.unbounded))
    hessian = np.zeros((len(root), count + in_rest.shape[1], count + in_rest.shape[1]))
    for panel in panels:
        outcomes = panel.outcomes if responses is None else panel.outcomes.with_values(responses[:, panel.rows.ravel()])
        integrals = Integrals(problem, panel, outcomes, rule, modes, root, 2 if with_hessian else 1)
        value += integrals.deviance
        in_root += integrals.gradient[0]
        in_rest += integrals.gradient[1]
        if with_hessian:
            hessian += integrals.hessian(root_changes)

    inverse = rotation.mT @ (axes / sds[:, None]).mT
    in_block = inverse.mT @ through_cholesky(root.mT @ in_root) @ inverse
    if with_hessian:
        hessian[:, :count, :count] -= 2 * np.einsum("bsij,btij->bst", in_block[:, None] @ root_changes, root_changes)
    in_covariance = np.zeros(charts.covariance.shape)
    in_covariance[..., order[:, None], order] = in_block
    return Sums(value, in_covariance, in_rest, hessian)
