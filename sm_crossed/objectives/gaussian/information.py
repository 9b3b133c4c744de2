"""What the data say about the covariance parameters. Each function takes the likelihood at one optimum.

The parameters are the terms' θ, then log σ².
"""

import numpy as np

from ...support.arrays import Floats, Mask
from ...support.blocks import eigen
from ...support.record import record
from .likelihood import Likelihood

# With the parameters in units of their step_scale, less information than this is none.
NO_INFORMATION = 1e-8


@record
class Uncertainty:
    """The estimates' covariance is root · root′, for the parameters whose derivatives of Σ are `directions`."""

    directions: Floats
    root: Floats


def open_directions(likelihood: Likelihood) -> Floats:
    """∂Σ/∂θ a little inside the boundary, in units of `step_scale`. They span a linear structure."""
    directions, inside = np.zeros(likelihood.directions.shape), likelihood.problem.pattern.inside(likelihood.covariance)
    for term in likelihood.problem.pattern.terms:
        chart = term.structure.chart(inside[:, term.columns, term.columns], term.noise)
        directions[:, term.parameters, term.columns, term.columns] = (
            chart.directions * chart.step_scale[..., None, None]
        )
    return directions


def observed_uncertainty(likelihood: Likelihood) -> Uncertainty:
    """From the exact Hessian. A variance estimated at zero counts as known, as it does in lmerTest."""
    hessian, step_scale = likelihood.joint_hessian(exact=True)[0], np.append(likelihood.step_scale, 1)
    hessian[:-1, :-1] += likelihood.chart_curvature(likelihood.covariance_gradient)[0]
    return Uncertainty(
        likelihood.directions, step_scale[:, None] * _inverse_root(hessian * np.outer(step_scale, step_scale) / 2)
    )


def expected_uncertainty(likelihood: Likelihood) -> Uncertainty:
    directions = open_directions(likelihood)
    with_scale = np.einsum("sij,ij->s", directions[0], likelihood.traces[0])[:, None]
    among = likelihood.trace_products(directions)[0]
    information = np.block([[among, with_scale], [with_scale.T, np.full((1, 1), likelihood.degrees)]]) / 2
    return Uncertainty(directions, _inverse_root(information))


def _inverse_root(information: Floats) -> Floats:
    values, axes = np.linalg.eigh(information)
    known = values > NO_INFORMATION
    return axes[:, known] / np.sqrt(values[known])


def unidentified(likelihood: Likelihood) -> Mask:
    """For each column of Σ, and lastly σ²: whether it has part in a change that no response could detect."""
    # Average information is nearly free, and can only be regular if the expected information is.
    lengths = np.sqrt((likelihood.directions[0] ** 2).sum((1, 2))) + 1e-100
    # A direction that shrinks towards a boundary is stretched again, to the size of the sampling noise.
    step_scale = np.append(
        np.maximum(likelihood.step_scale, min(term.noise for term in likelihood.problem.pattern.terms) / lengths), 1
    )
    if _is_regular(likelihood.average_information()[0] * step_scale * step_scale[:, None]):
        return np.zeros(likelihood.problem.pattern.width + 1, dtype=bool)
    directions = open_directions(likelihood)
    information = likelihood.average_information(directions)[0]
    if not _is_regular(information):
        information += _information_of_other_responses(likelihood, directions)
    values, axes = np.linalg.eigh(information)
    hidden = axes[:, values < _threshold(information)].T
    changes = abs(np.einsum("hs,sij->hij", hidden[:, :-1], directions[0])).max(axis=(0, 2), initial=0)
    sizes = abs(directions[0]).max(axis=(0, 2))
    return np.append(changes / sizes, abs(hidden[:, -1]).max(initial=0)) > 1e-3


def _information_of_other_responses(likelihood: Likelihood, directions: Floats) -> Floats:
    """One response can lack information by chance, or by having been centred. Enough random ones cannot."""
    problem, random = likelihood.problem, np.random.default_rng(0)
    inside = problem.pattern.inside(likelihood.covariance)
    count = max(
        2 * term.structure.size // max(len(term.places) - problem.fixed.shape[1], 1) for term in problem.pattern.terms
    )
    draws = (
        problem.random_part(inside, random.standard_normal((1, sum(problem.pattern.random.shape))))
        for _ in range(count + 1)
    )
    others = (Likelihood(problem, problem.responses(draw), likelihood.reml, inside) for draw in draws)
    return np.mean([other.average_information(directions)[0] for other in others], axis=0)


def _is_regular(information: Floats) -> bool:
    return eigen(information[None])[0][0, 0] > _threshold(information)


def _threshold(information: Floats) -> float:
    return NO_INFORMATION + 1e-13 * information.max()


@record
class Sensitivity:
    """How the covariance of β moves with the covariance parameters, and the covariance that tests should use.

    Each of `slopes` is its derivative along one of a set of uncorrelated parameters of unit variance.
    """

    slopes: Floats
    covariance: Floats


def sensitivity(likelihood: Likelihood, uncertainty: Uncertainty) -> Sensitivity:
    unscaled, scale = likelihood.fixed_covariance[0], likelihood.scale[0]
    slopes = np.concatenate(
        [unscaled @ likelihood.fixed_products(uncertainty.directions)[0] @ unscaled, unscaled[None]]
    )
    return Sensitivity(scale * np.tensordot(uncertainty.root.T, slopes, 1), scale * unscaled)


def adjusted_sensitivity(likelihood: Likelihood, uncertainty: Uncertainty) -> Sensitivity:
    """With Kenward and Roger's (1997) covariance. The terms in σ² cancel, since it scales the whole of V."""
    plain, unscaled = sensitivity(likelihood, uncertainty), likelihood.fixed_covariance[0]
    independent = np.tensordot(uncertainty.root[:-1].T, uncertainty.directions[0], 1)
    first = likelihood.fixed_products(independent[None])[0]
    scores = [part[..., :-1] for part in likelihood.scores]
    second = sum(likelihood.elimination.quadratic_form(likelihood.along(one[None], scores))[0] for one in independent)
    bias = second - (first @ unscaled @ first).sum(axis=0)
    return Sensitivity(plain.slopes, plain.covariance + 2 * plain.covariance @ bias @ unscaled)
