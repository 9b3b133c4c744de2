"""Laplace's deviance as the optimiser sees it, with its Hessian in θ, β and the family's own parameters.

The Hessian is taken as if Σ were linear in θ. One solve gives every parameter's effect on the modes, from which all is
exact but the log determinant's own curvature in Σ and the weights. That is taken level by level, and corrected by
differences where it matters.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ...algebra.reweighting import reweighting_of
from ...families import Outcomes
from ...optimise.space import SpaceObjective
from ...optimise.trust_region import Local
from ...support import Floats, Indices
from ...support.blocks import diagonal, eigen, product, runs, stacked
from .laplace import Laplace
from .problem import GeneralisedProblem
from .restricted import RestrictedLaplace

# In units of `step_scale`. The differences are then good to about six digits.
DIFFERENCE = 1e-6
# Sampled traces come from solves of limited precision, so these are good to about three.
SAMPLED_DIFFERENCE = 2e-3
# Under this `GeneralisedProblem.overlap`, `rough` gives standard errors to three or four digits.
SMALL_OVERLAP = 0.1
# A step's effect on η is foreseen up to this multiple of `GeneralisedProblem.bend`.
FORESEEN = 1.0
# From this `GeneralisedProblem.overlap`, a factorisation for each of a few θ repays itself in fewer steps.
LARGE_OVERLAP = 0.25
FEW_PARAMETERS = 6
# Along a tail, a step is so many times Newton's.
STRIDE = 5
# On a tail a step is the last one to within this share, the curvature has fallen to at most this share,
# and there is at most this deviance to gain.
ALIKE = 0.2
FALLEN = 0.5
SMALL_GAIN = 0.5
# For m (log v + s²/v) near its optimum, −f‴/2f″ in the SD is this multiple of the slope of log v.
THIRD_DERIVATIVE = 1.25
# Halley's correction is made in so many steps, and takes at most this share off a curvature.
HALLEY_STEPS = 2
MOST_LOWERED = 0.3


class Hessian:
    """`theta`, `fixed` and `own` are the parts of the parameters. Every matrix is batch × parameters × parameters."""

    def __init__(self, at: Laplace) -> None:
        problem = at.problem
        direct = self._direct_moves(at, at.modes.scores, at.adjoint[0])
        # What each parameter does to the rows' scores while a stays as it is (batch × rows × parameters).
        pulls = direct * at.derivatives[2][..., None]
        for index, columns in enumerate(at.own_columns):
            pulls[..., self.own] += at.derivatives[1, index][..., None] * columns

        # The total derivatives of a, Σa (with Σ fixed), η and w, with a last axis for the parameters.
        self.scores, self.effects = problem.solve(at.factorisation, at.charts, problem.effect_sums(pulls))
        self.linear = np.add(direct, problem.random_part(self.effects), out=direct)
        self.weights = np.multiply(self.linear, -at.derivatives[3][..., None], out=pulls)
        for index, columns in enumerate(at.own_columns):
            self.weights[..., self.own] -= at.derivatives[2, index][..., None] * columns

    def _direct_moves(self, at: Laplace, scores: Floats, adjoint: Floats) -> Floats:
        """Lay out the parameters, and give what each does to η while a stays as it is (batch × rows × parameters)."""
        self.at = at
        problem = at.problem
        pattern = problem.pattern
        self.theta = slice(problem.space.theta_count)
        self.fixed = slice(self.theta.stop, self.theta.stop + problem.fixed.shape[1])
        self.own = slice(self.fixed.stop, None)

        # ∂Σ/∂θ times a and times c, each batch × effects × θ.
        both = pattern.by_stage(np.concatenate([scores, adjoint], axis=-1))
        along = pattern.along(at.charts.directions.swapaxes(0, 1), both, at.charts.covariance)
        moved = np.concatenate([stacked(part) for part in along], -2)
        moved_scores, self._moved_adjoint = moved.transpose(3, 1, 2, 0)

        direct = np.zeros((len(at.states), pattern.rows, self.fixed.stop + problem.own_count))
        direct[..., self.theta] = problem.random_part(moved_scores)
        direct[..., self.fixed] = problem.fixed
        return direct

    @cached_property
    def rough(self) -> Floats:
        """Exact for one grouping factor. It leaves out the log determinant's curvature between levels."""
        total = self._apart_from_determinant() + self._within_levels
        return (total + total.mT) / 2

    @property
    def is_worth_correcting(self) -> bool:
        """For standard errors: where it matters, or costs little."""
        problem = self.at.problem
        if any(problem.pattern.relations) or problem.maps.has_separate_levels or problem.is_coupled:
            return True
        return self.weights.shape[-1] <= problem.batch_size or problem.overlap > SMALL_OVERLAP

    def exact_in_theta(self) -> Floats:
        """`rough`, with exact rows and columns for θ. Between nested factors that halves the number of steps."""
        theta = self.theta
        scale = self.step_scale
        steps = np.eye(scale.shape[1])[theta] * scale[:, None]
        lacking = np.zeros(self.rough.shape)
        lacking[:, theta] = self.correction(steps) / scale[:, theta, None]
        lacking[:, theta, theta] /= 2
        return self.rough + lacking + lacking.mT

    def _apart_from_determinant(self) -> Floats:
        """Only its symmetric part counts."""
        at = self.at
        total = self.linear.mT @ (self.linear * at.row_terms(2)[..., None]) + 2 * self.scores.mT @ self.effects
        total[:, self.theta] += 2 * self._moved_adjoint.mT @ self.scores
        for index, columns in enumerate(at.own_columns):
            total[:, self.own] += 2 * (at.row_terms(1, index)[..., None] * columns).mT @ self.linear
            for other, other_columns in enumerate(at.own_columns[: index + 1]):
                terms = at.row_terms(0, other, index) * (1 if other == index else 2)
                total[:, self.own, self.own] += (terms[..., None] * columns).mT @ other_columns
        return total

    @cached_property
    def _within_levels(self) -> Floats:
        """Σⱼ −tr(QEQE) + 2 tr(E N D N′) − tr(KDKD), with E the change in Σ and D that in a level's Z′WZ."""
        at = self.at
        batch, _, count = self.weights.shape
        total = np.zeros((batch, count, count))
        if not at.problem.pattern.terms:
            return total
        changes = at.problem.maps.level_blocks(self.weights)
        blocks = at.problem.maps.level_blocks(at.weights[..., None])
        factors = zip(at.problem.pattern.plan.slots, at.level_precisions, changes, blocks, strict=True)
        for (_, slots), precision, change, block in factors:
            width = slots.width
            covariance = at.charts.covariance[:, None, slots.columns, slots.columns]
            directions = at.charts.directions[..., slots.columns, slots.columns]
            # N = (I + Z′WZΣ)⁻¹ and K = ΣN hold the other levels fixed, or what they share would count once for each.
            shrinkage = np.linalg.inv(np.eye(width) + product(block[..., 0], covariance))
            wide = (batch, -1, width, width * count)
            tall = (batch, -1, width * count)
            shrunk = product(shrinkage, change.reshape(wide))
            weighted = product(covariance, shrunk).reshape(change.shape)
            total -= weighted.reshape(batch, -1, count).mT @ weighted.swapaxes(2, 3).reshape(batch, -1, count)
            mixed = stacked(shrinkage.mT).mT @ shrunk.reshape(change.shape).swapaxes(2, 3).reshape(tall)
            flat = directions.reshape(batch, -1, width**2)
            total[:, self.theta] += 2 * flat @ mixed.reshape(batch, width**2, count)
            side_by_side = directions.transpose(0, 2, 3, 1).reshape(batch, 1, width, -1)
            turned = product(precision, side_by_side).reshape(*change.shape[:-1], -1)  # QE
            pairs = [one.reshape(batch, -1, self.theta.stop) for one in (turned, turned.swapaxes(2, 3))]
            total[:, self.theta, self.theta] -= pairs[0].mT @ pairs[1]
        return (total + total.mT) / 2

    def _differences(self, steps: Floats) -> tuple[Floats, Floats]:
        """Along some `steps`, the slopes of the leverages and of the log determinant's gradient in θ."""
        at = self.at
        problem = at.problem
        batch, count, _ = steps.shape
        traces = problem.pattern.level_sums(at.level_precisions)
        directions = at.charts.directions.reshape(batch, self.theta.stop, problem.space.width**2)
        is_sampled = problem.pattern.plan.iterative and not problem.pattern.effort.exact_traces
        difference = SAMPLED_DIFFERENCE if is_sampled else DIFFERENCE
        leverages = np.empty((batch, count, problem.pattern.rows))
        changes = np.empty((batch, count, directions.shape[-1]))
        for run in runs(count, max(problem.batch_size // batch, 1)):
            small = difference * steps[:, run]
            states = problem.space.move(at.states.repeat(small.shape[1], axis=0), small.reshape(-1, small.shape[-1]))
            weights = at.weights[:, None] + small @ self.weights.mT  # batch × steps × rows
            factorisation = problem.factorise(weights.reshape(len(states), -1), problem.space.charts(states))
            leverages[:, run] = problem.maps.leverages(factorisation).reshape(weights.shape)
            moved_traces = problem.pattern.level_sums(factorisation.level_precisions())
            changes[:, run] = moved_traces.reshape(*small.shape[:2], -1) - traces.reshape(batch, 1, -1)
        bending = problem.pattern.bending(at.charts.directions, *at.gradient_scores, at.charts.covariance)
        in_theta = changes @ directions.mT / difference + steps[..., self.theta] @ bending
        return (leverages - at.leverages[:, None]) / difference, in_theta

    def correction(self, steps: Floats) -> Floats:
        """What `rough` lacks, times each of some `steps` (batch × steps × parameters), from a factorisation each."""
        in_leverages, in_theta = self._differences(steps)
        slopes = in_leverages @ self.weights
        slopes[..., self.theta] += in_theta
        return slopes - steps @ self._within_levels

    @cached_property
    def step_scale(self) -> Floats:
        charts = self.at.charts
        return np.concatenate([charts.step_scale, self.at.problem.rest_scale(charts.covariance)], axis=1)

    @cached_property
    def sampling_loss(self) -> Floats:
        """The squared distance that sampled traces and leverages move the optimum, in standard errors."""
        return self.at.factorisation.sampling_loss(self.at.charts.directions, self.rough, self.weights)

    def local(self, hessian: Floats) -> Local:
        at = self.at
        rest_scale = self.step_scale[:, self.theta.stop :]
        rounding = at.rounding + at.factorisation.noise(self.sampling_loss)
        return at.charts.local(at.value, at.covariance_gradient, at.rest_gradient, hessian, rest_scale, rounding)

    def refined(self) -> GeneralisedProblem | None:
        """At an optimum: the problem with more precise traces, if it samples them and they are too coarse."""
        pattern = self.at.factorisation.refined(self.sampling_loss)
        return None if pattern is None else replace(self.at.problem, maps=reweighting_of(pattern))

    def exact(self) -> Floats:
        """The differences run along `rough`'s own axes, so that their errors do not swamp a nearly flat direction."""
        if self.at.problem.maps.has_separate_levels:  # Then `rough` lacks nothing.
            return self.rough
        step_scale = self.step_scale
        scales = step_scale[:, None] * step_scale[..., None]
        _, axes = eigen(self.rough * scales)
        steps = axes.mT * step_scale[:, None]
        lacking = self.correction(steps) @ steps.mT
        return self.rough + axes @ (lacking + lacking.mT) @ axes.mT / (2 * scales)


class LaplaceDeviance(SpaceObjective):
    """For one response, or for a batch of `responses` (members × rows) in place of the problem's own.

    `guess` (1 × rows) is a valid η near the modes'. Each later search for the modes starts from the nearest last one.
    """

    def __init__(self, problem: GeneralisedProblem, guess: Floats, responses: Floats | None = None) -> None:
        self.problem = problem
        self.space = problem.space
        self.responses = responses
        self.tolerance = problem.pattern.tolerance
        self.batch_size = problem.batch_size
        self._first_guess = guess
        is_affordable = self.space.theta_count <= max(problem.batch_size, FEW_PARAMETERS)
        self._corrects_theta = (is_affordable and problem.overlap > LARGE_OVERLAP) or bool(problem.pattern.series)
        self._guesses: tuple[Floats, Indices, Floats] | None = None
        self._least_value = np.inf
        self._at_least = np.full((1, 1), np.inf), guess  # Its state and its η.
        self._latest: Hessian | None = None
        self._latest_key = b""

    def rows(self, members: Indices) -> Outcomes:
        rows = self.problem.rows
        return rows if self.responses is None else rows.with_values(self.responses[members])

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        if len(states) > self.batch_size:
            batches = runs(len(states), self.batch_size)
            return Local.joined(self.local(states[run], members[run], exact) for run in batches)
        local = self._local(states, members, exact)
        return local.plus(self.problem.penalty.local(states)) if self.problem.penalty else local

    def _local(self, states: Floats, members: Indices, exact: bool) -> Local:
        # Where the deviance is nearly level, the error of rough modes is more than its slope.
        hessian = self.at(states, members, is_rough=not exact)
        if isinstance(at := hessian.at, RestrictedLaplace):
            return hessian.local(at.joint_hessian(hessian.rough, hessian.linear, hessian.step_scale, exact))
        if exact:
            return hessian.local(hessian.exact())
        return hessian.local(hessian.exact_in_theta() if self._corrects_theta else hessian.rough)

    def at(self, states: Floats, members: Indices, is_rough: bool = False) -> Hessian:
        """The deviance and its derivatives. The latest are kept."""
        if self._latest and self._is_latest(states, members) and (is_rough or self._latest.at.modes.is_tight):
            return self._latest
        guess = self._guess(states, members)
        self._latest = None  # A factorisation may fill much of the memory: never hold two.
        criterion = RestrictedLaplace if self.problem.is_restricted else Laplace
        at = criterion(self.problem, self.rows(members), states, guess, is_rough)
        found = np.isfinite(at.value)
        if found.all():
            self._guesses = states, members, at.modes.linear
        elif found.any():
            self._guesses = states[found], members[found], at.modes.linear[found]
        if len(states) == 1 and at.value[0] < self._least_value:
            self._least_value = at.value[0]
            self._at_least = states, at.modes.linear
        self._latest = Hessian(at)
        self._latest_key = states.tobytes() + members.tobytes()
        return self._latest

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats:
        moved = self.space.move(states, steps)
        if self._latest is not None and self._is_latest(states, members):
            change = (self._latest.linear @ steps[..., None])[..., 0]
            # Only a short step's effect on η can be foreseen.
            is_short = abs(change).max(axis=1, keepdims=True) < FORESEEN * self.problem.bend
            at = self._latest.at
            moved += at.states - states  # Under REML, β has gone to its mode.
            foreseen = at.linear + np.where(is_short, change, 0)
            self._guesses = moved, members, np.where(self.problem.is_valid(foreseen), foreseen, at.modes.linear)
        return moved

    def _is_latest(self, states: Floats, members: Indices) -> bool:
        return self._latest_key == states.tobytes() + members.tobytes()

    def _guess(self, states: Floats, members: Indices) -> Floats:
        if self._guesses is None:
            return self._first_guess.repeat(len(states), axis=0)
        known_states, known_members, linear = self._guesses
        if known_states is states:
            return linear
        # Beside an edge, the modes may not be found from those of a trial that went too far.
        is_alone = self.responses is None and len(states) == 1
        least_state, least_linear = self._at_least
        if is_alone and abs(states - least_state).sum() < abs(states - known_states).sum(axis=1).min():
            return least_linear
        is_same = members[:, None] == known_members
        distances = np.where(is_same, abs(states[:, None] - known_states).sum(axis=-1), np.inf)
        return np.where(is_same.any(axis=1, keepdims=True), linear[distances.argmin(axis=1)], self._first_guess)


class WithLongTailSteps:
    """The same objective, for `count` searches. Along a tail the deviance falls exponentially."""

    def __init__(self, objective: LaplaceDeviance, count: int) -> None:
        self.objective = objective
        self.space = space = objective.space
        self.tolerance = objective.tolerance
        self._rest = slice(space.theta_count, None)
        self._hessians = np.zeros((count, space.unbounded, space.unbounded))
        self._last_hessians = self._hessians.copy()
        self._last_steps = np.zeros((count, space.unbounded))
        self._is_on_tail = False

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        if self._is_on_tail:  # Steps stay long to the end, so the modes would stay rough, and certify a wrong point.
            self.objective.at(states, members)
        local = self.objective.local(states, members, exact)
        self._last_hessians[members] = self._hessians[members]
        self._hessians[members] = local.hessian[:, self._rest, self._rest]
        return local

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats:
        own = steps[:, self._rest]
        last = self._last_steps[members]
        self._last_steps[members] = own
        if (np.vecdot(own - last, own - last) < 0.25 * np.vecdot(own, own)).any():
            curvatures, axes = eigen(self._hessians[members])
            last_curvatures = np.vecdot(axes.mT, axes.mT @ self._last_hessians[members])
            now = (own[:, None] @ axes)[:, 0]
            before = (last[:, None] @ axes)[:, 0]
            is_tail = abs(now - before) < ALIKE * abs(now)
            is_tail &= abs(curvatures) < FALLEN * abs(last_curvatures)
            is_tail &= abs(curvatures) * now**2 / 2 < SMALL_GAIN
            self._is_on_tail |= bool(is_tail.any())
            steps = steps.copy()
            steps[:, self._rest] += (STRIDE - 1) * (axes @ (now * is_tail)[..., None])[..., 0]
        return self.objective.move(states, steps, members)


class FromAfar(WithLongTailSteps):
    """For a search that starts far off, where Halley's correction saves about one step in four.

    In an SD the deviance is steep below the optimum and flat above it. The correction allows for that third derivative.
    """

    objective: LaplaceDeviance
    _steps_left = HALLEY_STEPS

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        local = super().local(states, members, exact)
        if self._steps_left and self.space.blocks:
            self._steps_left -= 1
            space = self.space
            with_noise = space.by_block(states, lambda block, own: own + block.noise * block.structure.identity)
            charts = self.objective.at(states, members, is_rough=True).at.charts
            growth = charts.slopes(np.linalg.inv(space.covariance(with_noise)))  # Of log(variance + noise).
            # About SD / √(variance + noise): near zero, the deviance is quadratic in the SD as it is.
            share = abs(growth) * charts.step_scale / 2
            correction = THIRD_DERIVATIVE * local.gradient[:, : space.theta_count] * growth * share
            curvatures = diagonal(local.hessian)[:, : space.theta_count]
            curvatures += np.maximum(correction, -MOST_LOWERED * abs(curvatures))
        return local
