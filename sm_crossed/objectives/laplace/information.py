"""What the Hessian at an optimum says: the estimates' covariance, and the directions in which they are unbounded."""

import numpy as np

from ...optimise.space import Charts
from ...optimise.trust_region import Local
from ...support.blocks import eigen
from ...support.types import Floats, Mask, record
from .deviance import Laplace

# With the parameters in units of their `step_scale`, less curvature than this is none.
NO_CURVATURE = 1e-8
# Only a direction with less curvature than this for each row is examined.
SUSPECT = 1e-4
# A row with a smaller weight than this has reached the end of its range.
SATURATED = 1e-5


@record
class Information:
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


def information_at(at: Laplace, local: Local) -> Information:
    """For a batch of one. A variance that is zero, or that the data cannot determine, counts as known."""
    count = at.problem.space.theta_count
    scale = local.step_scale[0]
    information = local.hessian[0] * scale * scale[:, None] / 2
    if not np.isfinite(information).all():
        size = len(scale) - count
        unknown = np.full((len(scale), size), np.nan)
        return Information(unknown[count:], unknown[:count], unknown[count:], np.empty((size, 0)), True)
    theta_root = _inverse_root(information[:count, :count])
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
    return Information(root @ root.T, whole_root, rest_root, directions[:, flat], theta_root.shape[1] == count)


def _inverse_root(information: Floats) -> Floats:
    (values,), (axes,) = eigen(information[None])
    known = values > NO_CURVATURE
    return axes[:, known] / np.sqrt(values[known])


def _is_saturated(at: Laplace, direction: Floats) -> bool:
    """Whether all that the data say of a direction comes from rows whose density has stopped changing along it.

    Little curvature alone does not show this: an outlying value of a predictor also gives that.
    """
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
    total = information.sum() / sizes.max() ** 2
    weights = information / np.maximum(sizes**2, 1e-300)
    return bool(total < 1e-18 or (total < SATURATED and weights @ information < SATURATED * information.sum()))


def expected_changes(at: Laplace) -> tuple[Floats, Mask]:
    """From the expected information at these weights, which a boundary does not spoil: the changes in Σ along
    independent errors (errors × width × width), and for each column of Σ, whether no response could determine it."""
    space = at.problem.space
    inside = Charts(space, space.covariance(space.inside(at.states)))
    directions = inside.directions * inside.step_scale[..., None, None]
    (values,), (axes,) = eigen(at.factorisation.trace_products(directions) / 2)
    known = values > NO_CURVATURE
    along_axes = np.tensordot(axes.T, directions[0], 1)
    hidden = abs(along_axes[~known]).max(axis=(0, 2), initial=0) / abs(directions[0]).max(axis=(0, 2))
    return along_axes[known] / np.sqrt(values[known])[:, None, None], hidden > 1e-3
