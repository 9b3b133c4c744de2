"""Find a generalised model's optimum, and gather what is known there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..objectives.integrators import LAPLACE, Integrated, Integrator, accurate_enough, integrator_for
from ..objectives.laplace.deviance import Laplace
from ..objectives.laplace.information import Information, information_at
from ..objectives.laplace.objective import LaplaceDeviance
from ..objectives.laplace.optimum import ONLY, is_clear_of_edge, least_deviance
from ..objectives.laplace.problem import Problem
from ..optimise.trust_region import MOST_STEPS, Local, Minimum
from ..support.errors import CrossedError, DataError
from ..support.types import Floats, record
from .generalised_problem import Prepared
from .solve import fitting_progress, threads_for

# A fit takes about as long as so many linear ones, and so much for each row.
LINEAR_FITS = 3
SECONDS_PER_ROW = 3e-6


class Options(NamedTuple):
    nagq: int | str = "auto"
    most_steps: int = MOST_STEPS
    solver: str = "auto"


@record
class Optimum:
    """`state` (1 × state) has each negligible variance set to zero. `at` has the modes there.

    `runs_on` says that quadrature found no bound to a variance.
    """

    state: Floats
    deviance: float
    integrator: Integrator
    at: Laplace
    local: Local
    information: Information
    converged: bool
    gain: float
    steps: int
    is_on_edge: bool
    sampling_loss: float
    runs_on: bool = False


@contextmanager
def quietly(problem: Problem) -> Iterator[None]:
    """On the right number of threads, and silent about trial points where the arithmetic fails."""
    with threads_for(problem.pattern.plan), np.errstate(all="ignore"):
        yield


def find_optimum(prepared: Prepared, options: Options, start: Floats | None = None) -> Optimum:
    """`start` (1 × state) is tried before the problem's own."""
    problem = prepared.problem
    is_automatic = isinstance(options.nagq, str) and options.nagq == "auto"
    integrator = LAPLACE if is_automatic else integrator_for(options.nagq, prepared.pattern)
    seconds = LINEAR_FITS * problem.pattern.expected_seconds + SECONDS_PER_ROW * problem.pattern.rows
    with quietly(problem), fitting_progress(seconds) as advance:
        for first in (prepared.start,) if start is None else (start, prepared.start):
            objective, found = least_deviance(problem, first, prepared.start, advance, options.most_steps)
            if found.certified[0]:
                break
        if not np.isfinite(found.value[0]):
            raise DataError(_no_modes(prepared))
        is_on_edge = False
        if objective.problem.barrier:
            at = objective.at(found.states, ONLY).at
            is_on_edge = not is_clear_of_edge(at)
            objective = LaplaceDeviance(problem, at.modes.linear)
        if is_on_edge and integrator != LAPLACE:
            raise DataError(
                f"Under the {problem.family.link.name} link the optimum lies on the edge of valid means, where "
                "quadrature does not apply. Use nagq=1, or the family's usual link."
            )
        laplace = Integrated(LAPLACE, objective, found, prepared.start)
        best = laplace.continued(integrator, advance, options.most_steps)
        if is_automatic and not is_on_edge:
            best = accurate_enough(best, prepared.to_data, advance, options.most_steps)
        # Where quadrature stops on its way to infinity is a matter of rounding, whereas Laplace's optimum is not.
        kept = laplace if is_automatic and best.runs_on else best
        return replace(_optimum(kept.integrator, kept.objective, kept.found, is_on_edge), runs_on=best.runs_on)


def _no_modes(prepared: Prepared) -> str:
    family = prepared.problem.family
    offset = prepared.design.offset
    text = f"The random effects have no modes that give valid means under the {family.link.name} link, even with very "
    if offset is not None and family.link.name == "log":
        return f"{text}small variances. {offset_advice(offset)}"
    if family.link.name == family.links[0].name:
        return f"{text}small variances. Look for extreme values of the response, the predictors or an offset."
    return f"{text}small variances. Use the family's usual link."


def offset_advice(offset: Floats) -> str:
    return (
        f"The offset runs from {offset.min():.4g} to {offset.max():.4g}, and is added to the log of the mean. "
        "If it is an exposure, give its log, as in offset(log(exposure))."
    )


def deviance_at(prepared: Prepared, state: Floats, nagq: int) -> float:
    """Infinite where the effects have no modes that give valid means."""
    if isinstance(nagq, str):
        raise CrossedError(f"Here nagq must be a number of points, such as a fit's nagq, not {nagq!r}.")
    integrator = integrator_for(nagq, prepared.pattern)
    with quietly(prepared.problem):
        objective = integrator.objective(prepared.problem, prepared.first_guess)
        objective.at(state, ONLY)  # Finds the modes to full precision.
        return float(objective.local(state, ONLY, exact=False).value[0])


def optimum_at_state(prepared: Prepared, found: Minimum, nagq: int, edge_guess: Floats | None = None) -> Optimum:
    """At an optimum that is already known. On an edge of valid means, its modes are found only from a near guess."""
    integrator = integrator_for(nagq, prepared.pattern)
    with quietly(prepared.problem):
        guess = prepared.first_guess if edge_guess is None else edge_guess
        objective = integrator.objective(prepared.problem, guess)
        while finer := objective.at(found.states, ONLY).refined():
            objective = integrator.objective(finer, guess)
        return _optimum(integrator, objective, found, edge_guess is not None)


def _optimum(integrator: Integrator, objective: LaplaceDeviance, found: Minimum, is_on_edge: bool) -> Optimum:
    hessian = objective.at(found.states, ONLY)
    at = hessian.at
    local = objective.local(found.states, ONLY, exact=integrator != LAPLACE or hessian.is_worth_correcting)
    return Optimum(
        state=objective.space.snap(found.states, objective.problem.pattern.is_rough),
        deviance=float(local.value[0]),
        integrator=integrator,
        at=at,
        local=local,
        information=information_at(at, local),
        converged=bool(found.certified[0]),
        gain=float(found.gain[0]),
        steps=found.steps,
        is_on_edge=is_on_edge,
        sampling_loss=float(hessian.sampling_loss[0]),
    )
