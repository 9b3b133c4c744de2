"""What the data say about the covariance parameters, and what that does to tests of the fixed effects."""

import numpy as np

from ...support.types import Floats
from ..gaussian.information import NO_INFORMATION, Sensitivity, inverse_root
from .likelihood import Directions, ResidualLikelihood
from .objective import Expansion

# R counts as singular if a subject's other residuals leave so little of one's variance.
LEAST_SHARE = 2e-6
# Only a variance under this share of the largest is suspected of being zero.
TINY_VARIANCE = 1e-4
# In a long step of a log SD. One degree of freedom gives about 2.
LITTLE_INFORMATION = 0.01
# Where V is regular, the slope is about the nugget itself.
LEAST_NUGGET_SLOPE = 0.25


def independent_changes(at: ResidualLikelihood) -> Directions:
    """Uncorrelated changes in the estimates, each of one standard error, from the observed information.

    A variance estimated at zero counts as known.
    """
    expansion = Expansion(at)
    scale = expansion.step_scale
    hessian = expansion.local(exact=True).hessian[0]
    root = scale[:, None] * inverse_root(hessian * np.outer(scale, scale) / 2)
    return Directions(*(np.tensordot(root.T, part, 1) for part in expansion.directions))


def sensitivities(at: ResidualLikelihood, changes: Directions) -> tuple[Sensitivity, Sensitivity]:
    """Satterthwaite's, and Kenward and Roger's (1997) without the second derivatives of V."""
    unscaled = at.fixed_covariance
    first, second = at.fixed_products(changes)
    covariance = at.problem.unit * unscaled
    slopes = covariance @ first @ unscaled
    bias = second - (first @ unscaled @ first).sum(axis=0)
    return Sensitivity(slopes, covariance), Sensitivity(slopes, covariance + 2 * covariance @ bias @ unscaled)


def _scaled_information(expansion: Expansion) -> Floats:
    return expansion.average_information * np.outer(expansion.step_scale, expansion.step_scale)


def hidden_changes(expansion: Expansion) -> Floats:
    """The projection (parameters × parameters) on the changes that leave V as it is, at a state inside the boundary."""
    values, axes = np.linalg.eigh(_scaled_information(expansion))
    hidden = axes[:, values < NO_INFORMATION + 1e-13 * values[-1]]
    return hidden @ hidden.T


def has_tiny_variance(at: ResidualLikelihood) -> bool:
    variances = at.variances
    return bool(variances.min() < TINY_VARIANCE * variances.max())


def has_vanishing_variance(at: ResidualLikelihood) -> bool:
    """The optimiser stops short of a zero, once the data have nothing more to say about its logarithm."""
    if not has_tiny_variance(at):
        return False
    own = slice(at.problem.random_space.theta_count, None)
    return bool(np.linalg.eigvalsh(_scaled_information(Expansion(at))[own, own])[0] < LITTLE_INFORMATION)


def is_unbounded(at: ResidualLikelihood) -> bool:
    """Beside random terms: whether V itself tends to be singular, and only the nugget or the floor holds it back."""
    return at.problem.random is not None and at.nugget_slope > LEAST_NUGGET_SLOPE


def is_singular(at: ResidualLikelihood) -> bool:
    """Whether some of a subject's residuals determine another."""
    matrices = at.values.matrices
    if not matrices.size:
        return bool(at.root.inflation * LEAST_SHARE > 1)
    sds = np.sqrt(matrices.diagonal(0, 1, 2))
    return bool(np.linalg.eigvalsh(matrices / sds[:, :, None] / sds[:, None]).min() < LEAST_SHARE)
