"""Find the best optimum of the deviance: where to start, when to look again, and what counts as the boundary."""

from collections.abc import Callable
from copy import copy

import numpy as np

from ...optimise.trust_region import CERTIFIED_GAIN, MOST_ROUNDING, MOST_STEPS, Local, Minimum, minimise
from ...support.arrays import Floats, Indices, Mask
from ...support.record import record
from .likelihood import Likelihood
from .problem import Problem, Responses
from .starts import is_worth_another_leap, leap, other_starts, rough_start

# A variance this small beside its sampling noise costs no likelihood to drop.
NEGLIGIBLE = 1e-9
MOST_LEAPS = 20
ROUGH_TOLERANCE, ROUGH_STEPS = 1e-5, 60


@record
class Optima:
    """The likelihood at each response's optimum, and the optimiser's record."""

    likelihood: Likelihood
    converged: Mask
    gain: Floats
    steps: int


class Deviance:
    """The profiled deviance as an objective whose states are Σ."""

    def __init__(self, problem: Problem, responses: Responses, reml: bool) -> None:
        self.problem, self.responses, self.reml = problem, responses, reml
        # About six digits of the worst determined variance.
        self.tolerance = 1e-11 * problem.pattern.levels.min()
        self._latest: dict[bytes, Likelihood] = {}

    def likelihood(self, states: Floats, members: Indices) -> Likelihood:
        key = states.tobytes() + members.tobytes()
        if key not in self._latest:
            self._latest.clear()  # A factorisation may fill much of the memory: never hold two.
            self._latest[key] = Likelihood(self.problem, self.responses.take(members), self.reml, states.copy())
        return self._latest[key]

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        likelihood = self.likelihood(states, members)
        return Local(likelihood.deviance, *likelihood.derivatives(exact), likelihood.step_scale, likelihood.rounding)

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats:
        return self.problem.pattern.by_term(
            states, lambda term, block: term.structure.move(block, steps[:, term.parameters])
        )


def find_optima(
    problem: Problem,
    responses: Responses,
    reml: bool,
    start: Floats | None = None,
    on_step: Callable[[], object] = lambda: None,
    most_steps: int = MOST_STEPS,
) -> Optima:
    """Minimise the deviance of each response. `start` is a Σ near the optima, if one is known."""
    objective, members = Deviance(problem, responses, reml), np.arange(len(responses.values))
    start = (
        rough_start(problem, responses) if start is None else np.broadcast_to(start, (len(members), *start.shape[-2:]))
    )
    with np.errstate(all="ignore"):
        start = _approach(objective, start, members, on_step)
    best = minimise(objective, start, on_step, most_steps)
    if len(members) == 1 and (better := _better_start(objective, best, on_step, most_steps)) is not None:
        best = minimise(objective, better, on_step, most_steps)
    snapped = problem.pattern.by_term(
        best.states, lambda term, block: term.structure.snap(block, NEGLIGIBLE * term.noise)
    )
    return Optima(objective.likelihood(best.states, members).nudged_to(snapped), best.certified, best.gain, best.steps)


def _better_start(objective: Deviance, best: Minimum, on_step: Callable[[], object], most_steps: int) -> Floats | None:
    """A Σ near a better optimum, if there is reason to look for one, and there is one."""
    problem = objective.problem
    if not len(starts := other_starts(problem, best.states)):
        return None
    rough = copy(objective)  # It shares the one factorisation that is held.
    rough.tolerance = ROUGH_TOLERANCE
    batches = np.array_split(starts, -(-len(starts) // problem.batch_size))
    found = min(
        (minimise(rough, batch, on_step, min(most_steps, ROUGH_STEPS)) for batch in batches),
        key=lambda m: m.value.min(),
    )
    return found.states[found.value.argmin(), None] if found.value.min() < best.value[0] - CERTIFIED_GAIN else None


def _approach(objective: Deviance, states: Floats, members: Indices, on_step: Callable[[], object]) -> Floats:
    """Leap once, and again for as long as the last leap came a long way, or left a variance far too small."""
    gain = 0.0
    for count in range(MOST_LEAPS):
        at = objective.likelihood(states, members)
        if count and not (is_worth_another_leap(at, gain) and at.rounding.max() <= MOST_ROUNDING):
            break
        deviance, landing = at.deviance, leap(at)
        del at
        on_step()
        gain = (deviance - objective.likelihood(landing, members).deviance).sum() / len(members)
        # The first landing is kept even if it is worse: the start's own factorisation is gone by now.
        if not gain > (0 if count else -np.inf):
            break
        states = landing
    return states
