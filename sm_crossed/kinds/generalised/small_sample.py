"""Errors and degrees of freedom that allow for few levels, for a fit by any integration.

ML variances are too small where β uses up many of a factor's levels. Adding log|X′V⁻¹X| to the fit's own deviance,
with the rows' η held, gives the variances of REML (Cox and Reid 1987). β's covariance grows by as much as (X′V⁻¹X)⁻¹
does between the two, and that criterion's Hessian gives Satterthwaite's df. No estimate changes.
"""

from functools import cached_property

import numpy as np

from ...families.binomial import Binomial
from ...families.ordinal import Ordinal
from ...fit.uncertainty import Sensitivity, WorkingRows
from ...optimise.space import WithTerm
from ...optimise.trust_region import Local, minimise
from ...support import Floats
from ...support.blocks import runs
from .laplace import Laplace
from .optimum import Curvature, Optimum, expected_changes, information_at
from .restricted import DIFFERENCE, FixedInformation
from .search import ONLY

# A search for the REML variances starts this share of their sampling noise inside the boundary.
CLEARANCE = 0.01
MOST_STEPS = 30
MANY_ROWS = 10_000
# Beyond those, steps are dear, and this gain is left, which is a hundredth of a variance's standard error.
ROUGH_TOLERANCE = 1e-4
# With these levels too, the fit's own Hessian gives the REML variances in one step, if it is this short.
MANY_LEVELS = 100
SHORT_STEP = 0.25
# Differences through more numbers than this cost more than a fit, and change the df by about a hundredth.
MOST_NUMBERS = 1e6
# Beside the working model's, a smaller variance than this is none: the direction is flat.
NO_VARIANCE = 1e-6
# Where a prior has this share of the information, as under separation, the residuals are too small to show an error.
# The model's own variance then stays.
HELD_BY_PRIOR = 0.04


class Restriction:
    """log|X′V⁻¹X| at a batch of states. The weights are those of the fit `at`, and move only with a dispersion."""

    def __init__(self, at: Laplace, states: Floats) -> None:
        self.at = at
        self.states = states
        self.problem = problem = at.problem.for_tests
        space = problem.space
        parts = [parameter.part for parameter in problem.family.parameters(at.rows)]
        self._is_dispersion = np.array(["mean"] * problem.fixed.shape[1] + parts) == "dispersion"
        # The places in a step of θ and of the dispersion's parameters.
        self.moving = np.flatnonzero(np.append(np.ones(space.theta_count), self._is_dispersion))
        shape = len(states), problem.pattern.rows
        self.derivatives = at.derivatives
        if self._is_dispersion.any():
            own = problem.own(np.where(self._is_dispersion, space.rest(states), space.rest(at.states)))
            self.derivatives = problem.family.derivatives(at.rows, np.broadcast_to(at.linear, shape), own, 3, 1)
        self.charts = space.charts(states)
        weights = -np.broadcast_to(self.derivatives[2], shape)
        self.fixed = FixedInformation(problem, problem.factorise(weights, self.charts), self.charts, weights)

    @cached_property
    def weight_slopes(self) -> Floats:
        """In each of the family's own parameters (batch × rows × own)."""
        slopes = np.zeros((*self.derivatives[2].shape, self.problem.own_count))
        for index, columns in enumerate(self.at.own_columns):
            slopes -= self.derivatives[2, index][..., None] * columns
        return slopes * self._is_dispersion[self.problem.fixed.shape[1] :]

    @cached_property
    def gradients(self) -> tuple[Floats, Floats]:
        """In Σ, and in the unbounded parameters."""
        in_own = (self.fixed.leverages[:, None] @ self.weight_slopes)[:, 0]
        in_rest = np.pad(in_own, ((0, 0), (self.problem.fixed.shape[1], 0))) + self.problem.unit_slopes
        return -self.problem.pattern.level_sums(self.fixed.level_products), in_rest

    @cached_property
    def changes(self) -> Floats:
        """The slopes of (X′V⁻¹X)⁻¹ in the `moving` parameters, where it is I (moving × p × p). For a batch of one."""
        pattern = self.problem.pattern
        scores = self.fixed.scores @ self.fixed.root
        by_stage = pattern.by_stage(scores)
        moved = (pattern.along(one[None], by_stage, self.charts.covariance) for one in self.charts.directions[0])
        changes = [scores[0].T @ pattern.joined(effects)[0] for effects in moved]
        net = self.fixed.net[0] @ self.fixed.root[0]
        of_dispersion = self.weight_slopes[0].T[self._is_dispersion[self.problem.fixed.shape[1] :]]
        changes += [-net.T * slopes @ net for slopes in of_dispersion]
        return np.reshape(changes, (-1, *self.fixed.root.shape[1:]))

    def spread_share(self, information: Curvature) -> float:
        """The share of this term's sampling variance that the working model expects. For a batch of one.

        For categories, the rest is doubt about the scale of η, which moves an estimate and its error alike. The
        criterion counts the deviance 1 / share times, so that this doubt does not weaken a test.
        """
        if not isinstance(self.problem.family, Binomial | Ordinal) or not self.problem.pattern.terms:
            return 1.0
        in_covariance = self.gradients[0]
        observed = np.sum((self.charts.slopes(in_covariance) @ information.theta_root) ** 2)
        expected = np.sum(np.tensordot(expected_changes(self.at)[0], in_covariance[0]) ** 2)
        return float(expected / observed) if 0 < expected < observed else 1.0

    def local(self, exact: bool, share: float) -> Local:
        """Of that `share` of it, for a batch of one. The cheaper Hessian is exact in θ where the design is balanced."""
        space = self.problem.space
        moving = self.moving
        hessian = np.zeros((1, *(space.theta_count + space.unbounded,) * 2))
        if exact and len(moving) * self.fixed.net.size < MOST_NUMBERS and not self.problem.pattern.is_rough:
            sizes = DIFFERENCE * np.append(self.charts.step_scale, np.ones(space.unbounded))[moving, None]
            steps = sizes * np.eye(hessian.shape[1])[moving]
            for run in runs(len(steps), self.problem.batch_size):
                there = Restriction(self.at, space.move(self.states.repeat(len(steps[run]), axis=0), steps[run]))
                in_covariance, in_rest = map(np.subtract, there.gradients, self.gradients)
                in_theta = np.einsum("tij,bij->bt", self.charts.directions[0], in_covariance)
                hessian[0, moving[run]] = np.hstack([in_theta, in_rest]) / sizes[run]
        else:
            hessian[0][np.ix_(moving, moving)] = np.tensordot(self.changes, self.changes, ((1, 2), (1, 2)))
        value = share * (self.fixed.log_determinant + space.rest(self.states) @ self.problem.unit_slopes)
        in_covariance, in_rest = (share * gradient for gradient in self.gradients)
        hessian = share * (hessian + hessian.mT) / 2
        return self.charts.local(value, in_covariance, in_rest, hessian, 1, self.fixed.rounding)


def satterthwaite(optimum: Optimum, covariance: Floats, to_joint: Floats) -> Sensitivity:
    """Of all the coefficients, which `to_joint` gives from the engine's. `covariance` is the fit's own for those."""
    at = optimum.at
    problem = at.problem.for_tests
    uncorrected = Sensitivity(np.empty((0, *covariance.shape)), to_joint @ covariance @ to_joint.T)
    if optimum.is_on_edge or optimum.runs_on or not optimum.certificate.converged or not problem.mean_columns.size:
        return uncorrected  # A warning has said that no test holds.
    directions = to_joint @ _bounded_directions(optimum)
    before = after = Restriction(at, at.states)
    information = optimum.information
    share = before.spread_share(information)
    if not problem.is_restricted:
        after, information = _restricted_optimum(optimum, before, share)
    old_root, root = (directions @ one.fixed.root[0] for one in (before, after))
    errors = np.vstack([information.theta_root, information.rest_root])[after.moving] * share**0.5  # moving × errors
    slopes = root @ np.tensordot(np.linalg.qr(errors.T, mode="r"), after.changes, 1) @ root.T
    corrected = uncorrected.covariance + root @ root.T - old_root @ old_root.T
    # Negative weights can leave the working model without information, and then there is nothing to correct by.
    return Sensitivity(slopes, corrected) if np.isfinite(slopes.sum() + corrected.sum()) else uncorrected


def _restricted_optimum(optimum: Optimum, before: Restriction, share: float) -> tuple[Restriction, Curvature]:
    at = optimum.at
    is_large = at.problem.pattern.rows > MANY_ROWS
    if is_large and all(len(term.places) >= MANY_LEVELS for term in at.problem.pattern.terms):
        root = np.vstack([optimum.information.theta_root, optimum.information.rest_root])
        in_covariance, in_rest = before.gradients
        step = -share / 2 * np.hstack([at.charts.slopes(in_covariance), in_rest]) @ root  # In standard errors.
        if np.linalg.norm(step) < SHORT_STEP:
            return Restriction(at, at.problem.space.move(at.states, step @ root.T)), optimum.information
    own = optimum.integrator.objective(at.problem, at.linear)
    objective = WithTerm(own, lambda states, exact: Restriction(at, states).local(exact, share))
    if is_large:
        objective.tolerance = max(own.tolerance, ROUGH_TOLERANCE)
    states = minimise(objective, own.space.inside(at.states, CLEARANCE), most_steps=MOST_STEPS).states
    there = own.at(states, ONLY)
    local = objective.local(states, ONLY, exact=not is_large or there.is_worth_correcting)
    return Restriction(at, states), information_at(there.at, local)


def _bounded_directions(optimum: Optimum) -> Floats:
    """`GeneralisedProblem.mean_directions`, without their parts along which the data put no bound."""
    flat = optimum.information.flat
    directions = optimum.at.problem.for_tests.mean_directions
    return directions - flat @ np.linalg.pinv(flat) @ directions


def orthogonal_covariance(optimum: Optimum) -> Floats:
    """That of the unbounded parameters, if the variances say nothing of β, as in a linear model."""
    at = optimum.at
    width = at.problem.fixed.shape[1]
    root = _bounded_directions(optimum) @ FixedInformation(at.problem, at.factorisation, at.charts, at.weights).root[0]
    covariance = root @ root.T
    covariance[width:, width:] = optimum.information.covariance[width:, width:]
    return covariance


def working_rows(optimum: Optimum, covariance: Floats, to_joint: Floats) -> WorkingRows:
    """The linear model at the modes' weights, with Laplace's scores. The other arguments are as for `satterthwaite`."""
    at = optimum.at
    problem = at.problem
    fixed = FixedInformation(problem, at.factorisation, at.charts, at.weights)
    weighted = at.weights[0, :, None] * fixed.net[0]
    # The clusters share the data's information, without a prior's.
    shares, axes = np.linalg.eigh(np.nan_to_num(fixed.root[0].T @ (problem.mean_columns.T @ weighted) @ fixed.root[0]))
    whitening = fixed.root[0] @ axes / np.sqrt(shares.clip(NO_VARIANCE))
    columns = problem.mean_columns @ whitening
    weighted = weighted @ whitening
    # Under another integration, or a prior, the scores do not quite sum to zero. A step in β makes them.
    scores = -at.row_terms(1)[0] / 2
    scores -= weighted @ (columns.T @ scores)
    # The fit's own covariance takes the place of the working model's, and carries the other coefficients along.
    coordinates = np.linalg.pinv(problem.mean_directions @ whitening)
    variances, axes = np.linalg.eigh(np.nan_to_num(coordinates @ covariance @ coordinates.T))
    sds = np.sqrt(np.where(variances > NO_VARIANCE, variances, np.inf))
    root = covariance @ coordinates.T @ (axes / sds) @ axes.T
    root[:, shares < 1 - HELD_BY_PRIOR] = 0
    apart = to_joint @ (covariance - root @ root.T) @ to_joint.T
    is_mean = np.linalg.norm(problem.mean_directions, axis=1) > 0
    return WorkingRows(to_joint @ root, columns, np.column_stack([weighted, scores]), apart, is_mean)
