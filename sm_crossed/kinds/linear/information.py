"""What the data say about the covariance parameters. Each function takes the likelihood at one optimum.

The parameters are the terms' θ, then log σ².
"""

import numpy as np

from ...fit.uncertainty import Sensitivity
from ...support import Floats, Mask, record
from ...support.blocks import eigen
from .likelihood import Likelihood

# With the parameters in units of their step_scale, less information than this is none.
NO_INFORMATION = 1e-8
# A variance that moves by less than this, in an undetectable change of length 1, has no part in it.
LEAST_PART = 1e-3


@record
class VarianceRoot:
    """The estimates' covariance is root · root′, for the parameters whose derivatives of Σ are `directions`."""

    directions: Floats
    root: Floats


def observed_uncertainty(likelihood: Likelihood) -> VarianceRoot:
    """From the exact Hessian. A variance estimated at zero counts as known, as it does in lmerTest."""
    hessian = likelihood.joint_hessian(exact=True)[0]
    hessian[:-1, :-1] += likelihood.charts.curvature(likelihood.covariance_gradient)[0]
    step_scale = np.append(likelihood.charts.step_scale, 1)
    information = hessian * np.outer(step_scale, step_scale) / 2
    return VarianceRoot(likelihood.charts.directions, step_scale[:, None] * inverse_root(information))


def expected_uncertainty(likelihood: Likelihood) -> VarianceRoot:
    directions = likelihood.problem.space.open_directions(likelihood.covariance)
    with_scale = np.einsum("sij,ij->s", directions[0], likelihood.determinant_gradient[0])[:, None]
    among = likelihood.trace_products(directions)[0]
    information = np.block([[among, with_scale], [with_scale.T, np.full((1, 1), likelihood.residual_df)]]) / 2
    return VarianceRoot(directions, inverse_root(information))


def inverse_root(information: Floats) -> Floats:
    """An F whose FF′ is the inverse of `information`, in the directions that have any."""
    values, axes = np.linalg.eigh(information)
    known = values > NO_INFORMATION
    return axes[:, known] / np.sqrt(values[known])


def unidentified(likelihood: Likelihood, knows_scale: bool) -> Mask:
    """For each column of Σ, and lastly σ²: whether it has part in a change that no response could detect."""
    pattern = likelihood.problem.pattern
    # To know σ² is to have information on it alone.
    prior = np.diag(np.append(np.zeros(pattern.parameter_count), knows_scale * pattern.rows))
    if _is_plainly_identified(likelihood, prior):
        return np.zeros(pattern.width + 1, dtype=bool)
    inside = likelihood.problem.space.clear_of_boundary(likelihood.covariance)
    directions = likelihood.problem.space.open_directions(likelihood.covariance)
    information = _information_of_random_responses(likelihood, inside, directions) + prior
    values, axes = np.linalg.eigh(information)
    hidden = axes[:, values < _threshold(information)].T  # changes × (θ, log σ²)
    # Σ is relative to σ², so a term whose own variance stays put has a change that cancels σ²'s.
    changes = np.tensordot(hidden, np.concatenate([directions[0], inside]), 1)
    by_column = abs(changes).max(axis=(0, 2), initial=0) / abs(directions[0]).max(axis=(0, 2))
    of_scale = abs(hidden[:, -1]).max(initial=0)
    return np.append(by_column, of_scale) > LEAST_PART


def _is_plainly_identified(likelihood: Likelihood, prior: Floats) -> bool:
    """By the average information, which is nearly free, and can only be regular if the expected information is."""
    lengths = np.sqrt((likelihood.charts.directions[0] ** 2).sum((1, 2))) + 1e-100
    # A direction that shrinks towards a boundary is stretched again, to the size of the sampling noise.
    noise = min(term.noise for term in likelihood.problem.pattern.terms)
    step_scale = np.append(np.maximum(likelihood.charts.step_scale, noise / lengths), 1)
    information = likelihood.average_information()[0] * np.outer(step_scale, step_scale) + prior
    values, _ = eigen(information[None])
    return values[0, 0] > _threshold(information)


def _information_of_random_responses(likelihood: Likelihood, covariance: Floats, directions: Floats) -> Floats:
    """One response can lack information by chance, or by having been centred. Enough random ones cannot.

    All are taken at one `covariance`: a ridge may curve, so that the information of two points adds to full rank.
    """
    problem = likelihood.problem
    pattern = problem.pattern
    width = problem.fixed.shape[1]
    count = 2 + max(2 * term.structure.size // max(term.levels - width, 1) for term in pattern.terms)
    normal = np.random.default_rng(0).standard_normal((count, pattern.rows + pattern.effects))
    effects = pattern.draw_effects(covariance, normal[:, : pattern.effects])
    errors = normal[:, pattern.effects :] / (1 if problem.root_weights is None else problem.root_weights)
    responses = problem.responses((pattern.random @ effects.T).T + errors)
    at = Likelihood(problem, responses, likelihood.reml, covariance)  # One factorisation serves them all.
    return at.average_information(directions.repeat(count, axis=0)).mean(axis=0)


def _threshold(information: Floats) -> float:
    return NO_INFORMATION + 1e-13 * information.max()


def sensitivity(likelihood: Likelihood, uncertainty: VarianceRoot) -> Sensitivity:
    unscaled = likelihood.fixed_covariance[0]
    scale = likelihood.scale[0]
    in_theta = likelihood.fixed_products(uncertainty.directions, likelihood.fixed_covariance)[0]
    slopes = np.concatenate([in_theta, unscaled[None]])  # (θ, log σ²) × columns × columns
    return Sensitivity(scale * np.tensordot(uncertainty.root.T, slopes, 1), scale * unscaled)


def adjusted_sensitivity(likelihood: Likelihood, uncertainty: VarianceRoot) -> Sensitivity:
    """With Kenward and Roger's (1997) covariance. The terms in σ² cancel, since it scales the whole of V."""
    plain = sensitivity(likelihood, uncertainty)
    unscaled = likelihood.fixed_covariance[0]
    independent = np.tensordot(uncertainty.root[:-1].T, uncertainty.directions[0], 1)
    first = likelihood.fixed_products(independent[None])[0]
    scores = [part[..., :-1] for part in likelihood.scores]
    moved = (likelihood.pattern.along(one[None], scores) for one in independent)
    second = sum(likelihood.factorisation.quadratic_form(vectors)[0] for vectors in moved)
    bias = second - (first @ unscaled @ first).sum(axis=0)
    return Sensitivity(plain.slopes, plain.covariance + 2 * plain.covariance @ bias @ unscaled)
