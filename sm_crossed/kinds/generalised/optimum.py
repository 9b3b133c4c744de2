"""Find a generalised model's optimum, the estimates' covariance there, and the directions that have no bound."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ...fit.effects import fitting_progress, threads_for
from ...fit.kind import Options
from ...fit.uncertainty import Flat
from ...optimise.trust_region import Certificate, Local
from ...support import CrossedError, DataError, Floats, Mask, costs, record
from ...support.blocks import eigen
from ..linear.information import inverse_root
from .integrators import LAPLACE, PROPAGATION, Integrated, Integrator, accurate_enough, integrator_for
from .laplace import Laplace
from .objective import LaplaceDeviance
from .problem import GeneralisedProblem
from .restricted import RestrictedLaplace
from .search import NEAR_EDGE, ONLY, least_deviance
from .setup import Prepared

# With the parameters in units of their `step_scale`, less curvature than this is none.
NO_CURVATURE = 1e-8
# Only a direction with less curvature than this for each row is examined.
SUSPECT = 1e-4
# A row with a smaller weight than this has reached the end of its range.
SATURATED = 1e-5
# A smaller share of the largest move is the direction's own error, since the search stopped short of infinity.
LEAST_MOVE = 1e-8


@record
class Curvature:
    """`covariance` is that of β and the own parameters, allowing for θ's uncertainty. θ's own is root · root′.

    `rest_root` has the changes in β and the own parameters along the same independent errors as `theta_root`.
    The likelihood rises without end along some combination of the columns of `flat` (unbounded × directions), along
    which `covariance` has no part.
    """

    covariance: Floats
    theta_root: Floats
    rest_root: Floats
    flat: Floats
    knows_theta: bool


@record
class Optimum:
    """`state` (1 × state) has each negligible variance set to zero. `at` has the modes there.

    `runs_on` says that an accurate integration found no bound to a variance, and `is_accurate` that "auto" has already
    found a better one to make no difference.
    """

    state: Floats
    integrator: Integrator
    at: Laplace
    local: Local
    information: Curvature
    certificate: Certificate
    is_on_edge: bool
    sampling_loss: float
    runs_on: bool = False
    is_accurate: bool = False

    @property
    def flat(self) -> Flat | None:
        """Among the engine's own parameters."""
        scales = self.at.problem.rest_scale(self.at.charts.covariance)[0]
        return Flat(self.information.flat, np.diag(scales)) if self.information.flat.size else None


@contextmanager
def quietly(problem: GeneralisedProblem) -> Iterator[None]:
    """On the right number of threads, and silent about trial points where the arithmetic fails."""
    with threads_for(problem.pattern.plan), np.errstate(all="ignore"):
        yield


def find_optimum(prepared: Prepared, options: Options, start: Floats | None = None) -> Optimum:
    """`start` (1 × state) is tried before the problem's own."""
    problem = prepared.problem
    if options.reml:  # The fit keeps the `nagq` that was asked for, for its refits by ML.
        if options.nagq not in ("auto", 1):
            raise CrossedError(
                f"REML takes Laplace's approximation, and not nagq={options.nagq!r}. Leave out one or the other."
            )
        options = options._replace(nagq=1)
    is_automatic = isinstance(options.nagq, str) and options.nagq == "auto"
    integrator = LAPLACE if is_automatic else integrator_for(options.nagq, problem)
    seconds = costs.LINEAR_FITS * problem.pattern.expected_seconds + costs.GENERALISED_ROW * problem.pattern.rows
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
            is_on_edge = not abs(problem.edge_distances(at.linear)).min() > NEAR_EDGE * problem.bend
            objective = LaplaceDeviance(problem, at.modes.linear)
        if is_on_edge and integrator != LAPLACE:
            raise DataError(
                f"Under the {problem.family.link.name} link the optimum lies on the edge of valid means, where "
                "only Laplace's approximation applies. Use nagq=1, or the family's usual link."
            )
        laplace = Integrated(LAPLACE, objective, found, prepared.start)
        best = laplace.continued(integrator, advance, options.most_steps)
        is_accurate = False
        if is_automatic and problem.pattern.terms and not is_on_edge:
            best, is_accurate = accurate_enough(best, prepared.to_data, advance, options.most_steps)
        # Where quadrature stops on its way to infinity is a matter of rounding, whereas Laplace's optimum is not.
        kept = laplace if is_automatic and best.runs_on else best
        optimum = _optimum(kept.integrator, kept.objective, kept.found.states, kept.found.certificate, is_on_edge)
        return replace(optimum, runs_on=best.runs_on, is_accurate=is_accurate)


def _no_modes(prepared: Prepared) -> str:
    family = prepared.family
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


def deviance_at(prepared: Prepared, state: Floats, nagq: int | str) -> float:
    """Infinite where the effects have no modes that give valid means."""
    if isinstance(nagq, str) and nagq != "ep":
        raise CrossedError(f"Here nagq must be a number of points or 'ep', such as a fit's nagq, not {nagq!r}.")
    integrator = integrator_for(nagq, prepared.problem)
    with quietly(prepared.problem):
        objective = integrator.objective(prepared.problem, prepared.first_guess)
        objective.at(state, ONLY)  # Finds the modes to full precision.
        return float(objective.local(state, ONLY, exact=integrator == PROPAGATION).value[0])


def optimum_at_state(
    prepared: Prepared, state: Floats, certificate: Certificate, nagq: int | str, edge_guess: Floats | None
) -> Optimum:
    """At an optimum that is already known. On an edge of valid means, its modes are found only from a near guess."""
    integrator = integrator_for(nagq, prepared.problem)
    with quietly(prepared.problem):
        guess = prepared.first_guess if edge_guess is None else edge_guess
        objective = integrator.objective(prepared.problem, guess)
        while finer := objective.at(state, ONLY).refined():
            objective = integrator.objective(finer, guess)
        return _optimum(integrator, objective, state, certificate, edge_guess is not None)


def _optimum(
    integrator: Integrator, objective: LaplaceDeviance, state: Floats, certificate: Certificate, is_on_edge: bool
) -> Optimum:
    hessian = objective.at(state, ONLY)
    at = hessian.at
    local = objective.local(state, ONLY, exact=integrator != LAPLACE or hessian.is_worth_correcting)
    snapped = objective.space.snap(at.states, objective.problem.pattern.is_rough)
    sampling_loss = float(hessian.sampling_loss[0])
    return Optimum(snapped, integrator, at, local, information_at(at, local), certificate, is_on_edge, sampling_loss)


def information_at(at: Laplace, local: Local) -> Curvature:
    """For a batch of one. A variance that is zero, or that the data cannot determine, counts as known."""
    count = at.problem.space.theta_count
    scale = local.step_scale[0]
    information = local.hessian[0] * scale * scale[:, None] / 2
    if not np.isfinite(information).all():
        size = len(scale) - count
        unknown = np.full((len(scale), size), np.nan)
        return Curvature(unknown[count:], unknown[:count], unknown[count:], np.empty((size, 0)), True)
    theta_root = inverse_root(information[:count, :count])
    through_theta = theta_root.T @ information[:count, count:]
    net = information[count:, count:] - through_theta.T @ through_theta
    (curvatures,), (axes,) = eigen(net[None]) if net.size else (np.empty((1, 0)), net[None])
    root = axes / np.sqrt(np.maximum(abs(curvatures), NO_CURVATURE))
    directions = scale[count:, None] * axes
    suspects = np.flatnonzero(curvatures < SUSPECT * at.problem.pattern.rows)
    flat = [index for index in suspects if _is_saturated(at, directions[:, index])]
    carried = -theta_root @ through_theta @ np.delete(root, flat, axis=1)
    root = scale[count:, None] * np.delete(root, flat, axis=1)
    whole_root = scale[:count, None] * np.hstack([theta_root, carried])
    rest_root = np.hstack([np.zeros((len(root), theta_root.shape[1])), root])
    return Curvature(root @ root.T, whole_root, rest_root, directions[:, flat], theta_root.shape[1] == count)


def _is_saturated(at: Laplace, direction: Floats) -> bool:
    """Whether all that the data say of a direction comes from rows whose density has stopped changing along it.

    Little curvature alone does not show this: an outlying value of a predictor also gives that.
    """
    if isinstance(at, RestrictedLaplace) and at.is_held_by_prior(direction):
        return True
    problem = at.problem
    derivatives = at.derivatives
    width = problem.fixed.shape[1]
    linear = problem.fixed @ direction[:width]
    others = [columns @ direction[width:] for columns in at.own_columns]
    slopes = derivatives[1][0] * linear
    curvatures = derivatives[2][0] * linear**2
    for index, change in enumerate(others):
        slopes += derivatives[0, index][0] * change
        curvatures += 2 * derivatives[1, index][0] * linear * change
        for other, other_change in enumerate(others):
            curvatures += derivatives[0, index, other][0] * change * other_change
    sizes = np.max(np.abs([linear / problem.bend, *others]), axis=0)  # Of each row's move.
    # A row on the edge of valid means can have a slope and no curvature.
    information = abs(curvatures) + abs(slopes) * sizes
    information[sizes < LEAST_MOVE * sizes.max()] = 0
    total = information.sum() / sizes.max() ** 2
    weights = information / np.maximum(sizes**2, 1e-300)
    return bool(total < 1e-18 or (total < SATURATED and weights @ information < SATURATED * information.sum()))


def expected_changes(at: Laplace) -> tuple[Floats, Mask]:
    """From the expected information at these weights, which a boundary does not spoil: the changes in Σ along
    independent errors (errors × width × width), and for each column of Σ, whether no response could determine it."""
    directions = at.problem.space.open_directions(at.charts.covariance)
    (values,), (axes,) = eigen(at.factorisation.trace_products(directions) / 2)
    known = values > NO_CURVATURE
    along_axes = np.tensordot(axes.T, directions[0], 1)
    hidden = abs(along_axes[~known]).max(axis=(0, 2), initial=0) / abs(directions[0]).max(axis=(0, 2))
    return along_axes[known] / np.sqrt(values[known])[:, None, None], hidden > 1e-3
