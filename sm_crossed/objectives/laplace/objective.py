"""Laplace's deviance as the optimiser sees it."""

from typing import NamedTuple

import numpy as np

from ...families import Outcomes
from ...optimise.trust_region import Local
from ...support.types import Floats, Indices
from .deviance import Laplace
from .hessian import Hessian
from .problem import Problem

# A step's effect on η is foreseen up to this multiple of `Problem.bend`.
FORESEEN = 1.0
# From this `Problem.overlap`, a factorisation for each of a few θ repays itself in fewer steps.
LARGE_OVERLAP = 0.25
FEW_PARAMETERS = 6


class _Point(NamedTuple):
    value: float
    state: Floats
    linear: Floats


class LaplaceDeviance:
    """For one response, or for a batch of `responses` (members × rows) in place of the problem's own.

    `guess` (1 × rows) is a valid η near the modes'. Each later search for the modes starts from the nearest last one.
    """

    def __init__(self, problem: Problem, guess: Floats, responses: Floats | None = None) -> None:
        self.problem = problem
        self.space = problem.space
        self.responses = responses
        self.tolerance = problem.pattern.tolerance
        self._first_guess = guess
        is_affordable = self.space.theta_count <= max(problem.batch_size, FEW_PARAMETERS)
        self._corrects_theta = is_affordable and problem.overlap > LARGE_OVERLAP
        self._guesses: tuple[Floats, Indices, Floats] | None = None
        self._least = _Point(np.inf, np.full((1, 1), np.inf), guess)
        self._latest: Hessian | None = None
        self._latest_members = np.empty(0, dtype=int)

    def rows(self, members: Indices) -> Outcomes:
        rows = self.problem.rows
        return rows if self.responses is None else rows.with_values(self.responses[members])

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        size = self.problem.batch_size
        if len(states) > size:
            starts = range(0, len(states), size)
            parts = [self.local(states[i : i + size], members[i : i + size], exact) for i in starts]
            return Local(*map(np.concatenate, zip(*parts, strict=True)))
        # Where the deviance is nearly level, the error of rough modes is more than its slope.
        hessian = self.at(states, members, is_rough=not exact)
        if exact:
            return hessian.local(hessian.exact())
        return hessian.local(hessian.exact_in_theta() if self._corrects_theta else hessian.rough)

    def at(self, states: Floats, members: Indices, is_rough: bool = False) -> Hessian:
        """The deviance and its derivatives. The latest are kept."""
        if self._latest and self._is_latest(states, members) and (is_rough or self._latest.at.modes.is_tight):
            return self._latest
        guess = self._guess(states, members)
        self._latest = None  # A factorisation may fill much of the memory: never hold two.
        at = Laplace(self.problem, self.rows(members), states, guess, is_rough)
        found = np.isfinite(at.value)
        if found.all():
            self._guesses = states, members, at.modes.linear
        elif found.any():
            self._guesses = states[found], members[found], at.modes.linear[found]
        if len(states) == 1 and at.value[0] < self._least.value:
            self._least = _Point(at.value[0], states, at.modes.linear)
        self._latest = Hessian(at)
        self._latest_members = members
        return self._latest

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats:
        moved = self.space.move(states, steps)
        if self._latest is not None and self._is_latest(states, members):
            change = (self._latest.linear @ steps[..., None])[..., 0]
            # Only a short step's effect on η can be foreseen.
            is_short = abs(change).max(axis=1, keepdims=True) < FORESEEN * self.problem.bend
            at = self._latest.at
            foreseen = at.linear + np.where(is_short, change, 0)
            self._guesses = moved, members, np.where(self.problem.is_valid(foreseen), foreseen, at.modes.linear)
        return moved

    def _is_latest(self, states: Floats, members: Indices) -> bool:
        return (
            self._latest is not None
            and self._latest.at.states.tobytes() == states.tobytes()
            and self._latest_members.tobytes() == members.tobytes()
        )

    def _guess(self, states: Floats, members: Indices) -> Floats:
        if self._guesses is None:
            return self._first_guess.repeat(len(states), axis=0)
        known_states, known_members, linear = self._guesses
        if known_states is states:
            return linear
        # Beside an edge, the modes may not be found from those of a trial that went too far.
        is_alone = self.responses is None and len(states) == 1
        if is_alone and abs(states - self._least.state).sum() < abs(states - known_states).sum(axis=1).min():
            return self._least.linear
        is_same = members[:, None] == known_members
        distances = np.where(is_same, abs(states[:, None] - known_states).sum(axis=-1), np.inf)
        return np.where(is_same.any(axis=1, keepdims=True), linear[distances.argmin(axis=1)], self._first_guess)
