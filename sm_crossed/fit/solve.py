"""Hand a design to the engine, and turn what can go wrong there into messages about the model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np

from ..algebra.pattern import Pattern, RandomEffects, build_pattern, factors_of, plan_for
from ..algebra.plan import Plan
from ..covariance import Structure, structure_named
from ..design.build import Design
from ..design.recipe import RandomPart
from ..objectives.gaussian.information import unidentified
from ..objectives.gaussian.likelihood import Likelihood
from ..objectives.gaussian.optimum import Optima, find_optima
from ..objectives.gaussian.problem import Problem, build_problem
from ..optimise.trust_region import MOST_STEPS
from ..support import limits
from ..support.arrays import Floats
from ..support.errors import CrossedError, DataError
from ..support.progress import progress
from ..support.threads import limited_threads

SOLVERS = ("auto", "exact", "iterative")
# Blocks this large are worth BLAS's threads.
THREADED_BLOCK = 300
# So many copies of each panel are alive at the peak of a step.
PANEL_COPIES = 7
# With panels of so many numbers a fit may take seconds, and with so many each step does.
NOTICEABLE, SLOW = 1e6, 1.5e7
# Shares of a sum of squares that are only rounding error. Without convergence, a larger one is the likely cause.
LEAST_LEFT_BY_FIXED, LEAST_LEFT_BY_RANDOM, LEAST_LEFT_UNCONVERGED = 1e-26, 1e-15, 1e-11


def structure_of(part: RandomPart) -> Structure:
    return structure_named(part.structure, len(part.names), part.homogeneous)


def effects_of(design: Design) -> list[RandomEffects]:
    return [
        RandomEffects(part.grouping.name, rows.codes, len(part.grouping), rows.values, structure_of(part), rows.basis)
        for part, rows in zip(design.recipe.parts, design.parts, strict=True)
    ]


def is_threaded(plan: Plan) -> bool:
    return max(stage.size for stage in plan.stages) >= THREADED_BLOCK


def threads_for(plan: Plan) -> AbstractContextManager[None]:
    return limited_threads(is_threaded(plan))


def prepare(design: Design, solver: str = "auto") -> Problem:
    """A linear model's cross-products, laid out for one of `SOLVERS`."""
    pattern = pattern_of(design, solver, design.root_weights)
    with threads_for(pattern.plan):
        return build_problem(pattern, design.basis, design.root_weights)


def pattern_of(design: Design, solver: str = "auto", root_weights: Floats | None = None) -> Pattern:
    """Z for any kind of model, laid out for one of `SOLVERS`. Refuses a model that is past a limit."""
    if solver not in SOLVERS:
        raise CrossedError(f"solver must be 'auto', 'exact' or 'iterative', not {solver!r}.")
    effects = effects_of(design)
    count = sum(term.structure.parameter_count for term in effects)
    limits.require_at_most(count, limits.COVARIANCE_PARAMETERS, "The random part", "variances and covariances")
    plan = plan_for(effects)
    vectors = float(plan.starts[-1]) * (5 * design.fixed.shape[1] + 4 * count)
    limits.require_memory(
        PANEL_COPIES * sum(plan.panel_sizes) + vectors, _largest_cause(plan, effects, design.recipe.parts)
    )
    with threads_for(plan):
        return build_pattern(plan, effects, root_weights)


def _largest_cause(plan: Plan, effects: Sequence[RandomEffects], parts: Sequence[RandomPart]) -> str:
    stage = plan.stages[int(np.argmax(plan.panel_sizes))]
    columns = max(stage.slots, key=lambda slots: slots.rows.stop - slots.rows.start).columns
    part = next(parts[own[0]] for factor, own in zip(*factors_of(effects), strict=True) if factor.columns == columns)
    return f"The cause is {part}, whose {len(part.grouping):,} levels cross with those of another large factor."


def optimise(
    design: Design, problem: Problem, reml: bool, most_steps: int = MOST_STEPS, start: Floats | None = None
) -> Optima:
    name, size = design.recipe.response_name, sum(problem.pattern.plan.panel_sizes)
    with (
        threads_for(problem.pattern.plan),
        progress("Fitting", "steps", None, size > NOTICEABLE, size > SLOW) as advance,
    ):
        responses = problem.responses(design.net_response[None])
        left = responses.gram[0, -1, -1]
        if left <= LEAST_LEFT_BY_FIXED * (responses.fitted_part**2).sum():
            raise DataError(
                f"The fixed effects fit {name} exactly, leaving no variance. Is the response among the predictors?"
            )
        optima = find_optima(problem, responses, reml, start, advance, most_steps)
    least = LEAST_LEFT_BY_RANDOM if optima.converged[0] else LEAST_LEFT_UNCONVERGED
    if not optima.likelihood.residual_sum[0] > least * left:
        raise DataError(
            f"The random effects fit {name} exactly, or to six digits, leaving no residual variance to estimate. "
            "Is it constant within the levels of a grouping factor? If so, keep one row for each level."
        )
    return optima


def identifiability_note(likelihood: Likelihood, parts: Sequence[RandomPart]) -> str | None:
    hidden = unidentified(likelihood)
    names = [
        f"{name} by {part.grouping.name}"
        for part, term in zip(parts, likelihood.problem.pattern.terms, strict=True)
        for name, unknown in zip(part.names, hidden[term.columns], strict=True)
        if unknown
    ]
    if not names:
        return None
    names += ["the residual"] * int(hidden[-1])
    return (
        f"The data cannot identify the variance{'s' * (len(names) > 1)} of {', '.join(names)}: other values fit "
        "equally well. Look for a factor that is both fixed and random, one factor under two names, an effect "
        "that is in two terms, or a slope that is constant within groups."
    )
