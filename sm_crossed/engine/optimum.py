"""Find the best optimum of the deviance: where to start, when to look again, and what counts as the boundary."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..arrays import Floats, Indices, Mask
from .likelihood import Likelihood, by_term
from .problem import Problem, Responses, Term
from .trust_region import MOST_STEPS, Local, minimise

# A variance this small beside its sampling noise costs no likelihood to drop.
NEGLIGIBLE = 1e-9


@dataclass(frozen=True)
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
        self._latest: tuple[Likelihood, Indices] | None = None

    def likelihood(self, states: Floats, members: Indices) -> Likelihood:
        latest = self._latest
        if latest and np.array_equal(latest[0].covariance, states) and np.array_equal(latest[1], members):
            return latest[0]
        latest = self._latest = None  # A factorisation may fill much of the memory: never hold two.
        self._latest = Likelihood(self.problem, self.responses.take(members), self.reml, states.copy()), members
        return self._latest[0]

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        likelihood = self.likelihood(states, members)
        return Local(likelihood.deviance, *likelihood.derivatives(exact), likelihood.reach, likelihood.rounding)

    def move(self, states: Floats, steps: Floats) -> Floats:
        return by_term(self.problem, states, lambda term, block: term.structure.move(block, steps[:, term.parameters]))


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
    if start is None:
        start = np.eye(problem.width) * 0.3
    start = np.broadcast_to(start, (len(members), *start.shape[-2:]))
    best = minimise(objective, _moment_step(objective.likelihood(start, members)), on_step, most_steps)
    snapped = by_term(problem, best.states, lambda term, block: term.structure.snap(block, NEGLIGIBLE * term.noise))
    return Optima(objective.likelihood(snapped, members), best.certified, best.gain, best.steps)


def _moment_step(likelihood: Likelihood) -> Floats:
    """The Σ that would be the optimum if every level were as well observed as the average one."""

    def step(term: Term, block: Floats) -> Floats:
        traces, gradient = (
            m[:, term.columns, term.columns] for m in (likelihood.traces, likelihood.covariance_gradient)
        )
        inverse = np.linalg.inv(traces + 1e-6 / term.noise * np.eye(term.structure.size))
        return term.structure.nearest(block - len(term.places) * inverse @ gradient @ inverse, 0.1 * term.noise)

    return by_term(likelihood.problem, likelihood.covariance, step)
