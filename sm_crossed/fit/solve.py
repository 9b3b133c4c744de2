"""Hand a design to the solver and the optimiser, and turn what can go wrong there into messages about the model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NoReturn

import numpy as np

from ..algebra.pattern import Pattern, RandomEffects, Relation, factors_of
from ..algebra.plan import Plan
from ..algebra.routes import SOLVERS, routed_pattern
from ..design.assembly import Design
from ..design.random_part import RandomPart
from ..objectives.gaussian.information import unidentified
from ..objectives.gaussian.likelihood import Likelihood
from ..objectives.gaussian.optimum import Deviance, Optima, find_optima
from ..objectives.gaussian.problem import LinearProblem, Responses, build_problem
from ..optimise.trust_region import MOST_STEPS, minimise
from ..support import costs, limits
from ..support.display import progress
from ..support.errors import ConvergenceWarning, CrossedError, DataError, LimitError, Note
from ..support.limits import limited_threads
from ..support.types import Floats, Indices

# Shares of a sum of squares that are only rounding error. Without convergence, a larger one is the likely cause.
LEAST_LEFT_BY_FIXED = 1e-26
LEAST_LEFT_BY_RANDOM = 1e-15
LEAST_LEFT_UNCONVERGED = 1e-11
# In standard errors.
MOST_SAMPLING_ERROR = 0.02


def effects_of(design: Design) -> list[RandomEffects]:
    relations = {
        name: Relation.of(known.root, known.order, float(known.variances.mean()))
        for name, grouping in design.recipe.groupings.items()
        if (known := grouping.relatedness) is not None
    }
    effects = []
    for part, rows in zip(design.recipe.parts, design.parts, strict=True):
        name = part.grouping.name
        levels = len(part.grouping)
        structure = part.covariance_structure
        effects.append(RandomEffects(name, rows.codes, levels, rows.values, structure, rows.basis, relations.get(name)))
    return effects


def threads_for(plan: Plan) -> AbstractContextManager[None]:
    return limited_threads(plan.is_worth_threads)


def fitting_progress(seconds: float, label: str = "Fitting") -> AbstractContextManager[Callable[..., object]]:
    """A count of steps, for work that is expected to take about that long."""
    return progress(label, "steps", None, seconds > costs.NOTICEABLE_SECONDS, seconds > costs.SLOW_SECONDS)


def prepare(design: Design, solver: str = "auto") -> LinearProblem:
    """A linear model's cross-products, laid out for one of `SOLVERS`."""
    with fitting_progress(costs.PREPARED_ROW * len(design), "Preparing") as advance:
        pattern = pattern_of(design, solver, design.root_weights)
        advance()
        with threads_for(pattern.plan):
            return build_problem(pattern, design.basis, design.root_weights)


def pattern_of(
    design: Design, solver: str = "auto", root_weights: Floats | None = None, linked: Indices | None = None
) -> Pattern:
    """Z for any kind of model, as `routed_pattern` lays it out. Refuses a model that is past a limit."""
    if not isinstance(solver, str) or solver not in SOLVERS:
        raise CrossedError(f"solver must be 'auto', 'exact' or 'iterative', not {solver!r}.")
    effects = effects_of(design)
    count = sum(term.structure.parameter_count for term in effects)
    limits.require_at_most(count, limits.COVARIANCE_PARAMETERS, "The random part", "variances and covariances")
    pattern = routed_pattern(effects, solver, root_weights, linked, lambda plan: _require_memory(plan, effects, design))
    if solver == "exact" and pattern.plan.iterative and not pattern.effort.fronts:
        _refuse_exact(pattern, design.recipe.parts)
    return pattern


def linked_pattern_of(design: Design, linked: Indices) -> Pattern:
    """Z for an exact fit, where the residuals of each set of `linked` rows (sets × members) are correlated."""
    return pattern_of(design, "exact", design.root_weights, linked)


def _require_memory(plan: Plan, effects: Sequence[RandomEffects], design: Design) -> None:
    """Refuse a fit whose peak would not fit, and name the largest of its needs."""
    parts = design.recipe.parts
    counts = [term.structure.parameter_count for term in effects]
    widest = parts[int(np.argmax(counts))]
    entries = sum(term.values.shape[1] for term in effects)
    columns = design.fixed.shape[1]
    largest = int(np.argmax(plan.panel_sizes))
    slots = max(plan.stages[largest].slots, key=lambda slots: slots.count * slots.width)
    factors, members = factors_of(effects)
    crossed = next(
        parts[own[0]] for factor, own in zip(factors, members, strict=True) if factor.columns == slots.columns
    )

    # Each need, in numbers, by its cause.
    for_rows = f"The cause is its {len(design):,} rows, each with {entries} random and {columns} fixed columns."
    for_width = (
        f"The cause is {widest}, whose {len(widest.names)} columns have {max(counts):,} variances and covariances."
    )
    for_levels = f"The cause is {crossed}, whose {len(crossed.grouping):,} levels cross with those of another factor."
    needs = {
        for_rows: len(design) * (1.5 * entries + 2) + 5.0 * plan.starts[-1] * columns,
        # The exact Hessian has two copies of the first stage's blocks for each parameter.
        for_width: sum(counts) * (4.0 * plan.starts[-1] + 2 * plan.panel_sizes[0] * (not plan.iterative)),
        for_levels: costs.PANEL_COPIES * sum(plan.panel_sizes),
    }
    if plan.iterative:
        needs[for_rows] += len(design) * (entries**2 + 2.0) + costs.ITERATIVE_VECTORS * plan.starts[-1]
    limits.require_memory(sum(needs.values()), max(needs, key=needs.__getitem__))


def _refuse_exact(pattern: Pattern, parts: Sequence[RandomPart]) -> NoReturn:
    by_size = sorted(parts, key=lambda part: -len(part.grouping) * len(part.names))
    cause = next((part for part in by_size if part.grouping is not by_size[0].grouping), by_size[0])
    size = 8e-9 * costs.PANEL_COPIES * float(pattern.plan.later_spans[-1].stop) ** 2
    raise LimitError(
        f"An exact fit of this model needs about {size:,.1f} GB of memory, more than is free. The cause is "
        f"{cause}, whose {len(cause.grouping):,} levels are too closely connected. Use solver='auto'."
    )


def check_variance_left(name: str, left: float, fitted_part: Floats) -> None:
    """From the sum of squares that least squares leaves of the response, and its coefficients for the orthonormal X."""
    if left <= LEAST_LEFT_BY_FIXED * (fitted_part**2).sum():
        raise DataError(
            f"The fixed effects fit {name} exactly, leaving no variance. Is the response among the predictors?"
        )


def optimise(
    design: Design, problem: LinearProblem, reml: bool, most_steps: int = MOST_STEPS, start: Floats | None = None
) -> Optima:
    name = design.recipe.response_name
    with threads_for(problem.pattern.plan), fitting_progress(problem.pattern.expected_seconds) as advance:
        responses = problem.responses(design.net_response[None])
        left = responses.gram[0, -1, -1]
        check_variance_left(name, left, responses.fitted_part)
        if start is not None and problem.pattern.is_rough and problem.pattern.effort.is_refined:
            optima = _polish(problem, responses, reml, start, advance, most_steps)
        else:
            optima = find_optima(problem, responses, reml, start, advance, most_steps)
        while finer := optima.likelihood.refined():
            start = optima.likelihood.covariance
            steps = optima.steps
            del optima  # Frees its factorisation before the next is made.
            with fitting_progress(finer.pattern.expected_seconds, "Refining") as advance:
                optima = _polish(finer, responses, reml, start, advance, max(most_steps - steps, 0))
            optima = replace(optima, steps=steps + optima.steps)
    least = LEAST_LEFT_BY_RANDOM if optima.converged[0] else LEAST_LEFT_UNCONVERGED
    if not optima.likelihood.residual_sum[0] > least * left:
        raise DataError(
            f"The random effects fit {name} exactly, or to six digits, leaving no residual variance to estimate. "
            "Is it constant within the levels of a grouping factor? If so, keep one row for each level."
        )
    return optima


def _polish(
    problem: LinearProblem,
    responses: Responses,
    reml: bool,
    start: Floats,
    on_step: Callable[[], object],
    most_steps: int,
) -> Optima:
    """Newton's method alone, from a Σ near the optimum, since each evaluation is now costly."""
    objective = Deviance(problem, responses, reml)
    space = problem.space
    found = minimise(objective, space.states(start), on_step, most_steps)
    snapped = space.covariance(space.snap(found.states, problem.pattern.is_rough))
    likelihood = objective.likelihood(found.states, np.arange(1)).nudged_to(snapped)
    return Optima(likelihood, found.certified, found.gain, found.steps)


def sampling_notes(loss: float) -> list[Note]:
    """A warning, if all the probes that were affordable leave the estimates too far from the exact ones."""
    if not loss > MOST_SAMPLING_ERROR**2:
        return []
    message = (
        f"Sampling by the iterative solver leaves the variances about {loss**0.5:.1%} of a standard error from the "
        "exact estimates. solver='exact' removes that, if there is time and memory for it."
    )
    return [Note(message, ConvergenceWarning)]


def identifiability_note(likelihood: Likelihood, parts: Sequence[RandomPart]) -> str | None:
    hidden = unidentified(likelihood)
    names = [
        f"{name} by {part.grouping.name}"
        for part, term in zip(parts, likelihood.pattern.terms, strict=True)
        for name, unknown in zip(part.names, hidden[term.columns], strict=True)
        if unknown
    ]
    if not names:
        return None
    if hidden[-1]:
        names.append("the residual")
    variances = "variances" if len(names) > 1 else "variance"
    return (
        f"The data cannot identify the {variances} of {', '.join(names)}: other values fit "
        "equally well. Look for a factor that is both fixed and random, one factor under two names, an effect "
        "that is in two terms, or a slope that is constant within groups."
    )
