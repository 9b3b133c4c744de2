"""Weak penalties that keep covariances off their boundary and coefficients finite, as one term in any objective.

A covariance adds −log|Σ| to the deviance, which is the prior of Chung and others (2013, 2015). That fades out for a Σ
far above its sampling noise, so that it cannot drive a variance to infinity where there are few levels. Coefficients
have a normal prior on the scale of Gelman and others (2008), for the spread of their predictor over the rows. Neither
depends on a variable's units or origin, and the second does not depend on how factors are coded.
"""

from collections.abc import Callable, Sequence
from typing import get_args

import numpy as np

from ..covariance import ReducedRank
from ..design import Recipe
from ..optimise.space import Charts, Space, SpaceObjective, WithTerm
from ..optimise.trust_region import Local, Minimum, minimise
from ..support import CrossedError, Floats, record
from ..support.blocks import eigen
from ..support.choices import Prior

# The penalty on a variance fades from this multiple of its sampling noise.
FADING = 100
# The axes that a reduced rank leaves out count with this share of it, so that their penalty is a finite constant.
ABSENT_AXIS = 1e-4
# The prior SD of a coefficient, for a column with an SD of 1.
COEFFICIENT_SD = 2.5
# A search starts this share of each variance's sampling noise inside the boundary.
CLEARANCE = 0.1


@record
class WeakPrior:
    """For the `blocks` of a space, by position. `precision` is that of its unbounded parameters."""

    space: Space
    blocks: Sequence[int]
    precision: Floats

    @classmethod
    def of(cls, recipe: Recipe, space: Space, precision: Floats | None = None) -> "WeakPrior":
        """For the random terms. A smooth is left alone, since a straight line is an ordinary answer."""
        smooths = recipe.smooths | recipe.mean_smooths
        blocks = [position for position in range(len(recipe.random_terms)) if position not in smooths]
        return cls(space, blocks, np.zeros((space.unbounded,) * 2) if precision is None else precision)

    def local(self, states: Floats, exact: bool = True) -> Local:
        space = self.space
        charts = Charts(space, space.covariance(states))
        rest = space.rest(states)
        value = np.vecdot(rest @ self.precision, rest)
        gradient = np.zeros(charts.covariance.shape)
        hessian = np.zeros((len(states), *(space.theta_count + space.unbounded,) * 2))
        hessian[:, space.theta_count :, space.theta_count :] = 2 * self.precision
        for block in (space.blocks[position] for position in self.blocks):
            # A variance counts once, however many columns share it.
            weight = len(block.structure.variance_of_column) / block.structure.size
            variances, axes = eigen(block.of(charts.covariance))
            directions = block.of(charts.directions[:, block.parameters])
            least = ABSENT_AXIS * block.noise * isinstance(block.structure, ReducedRank)
            for power, shift in ((-weight, least), (weight, FADING * block.noise)):
                shifted = variances.clip(1e-30) + shift
                inverse = (axes / shifted[:, None]) @ axes.mT
                relative = inverse[:, None] @ directions
                value += power * np.log(shifted).sum(axis=1)
                block.of(gradient)[...] += power * inverse
                traces = np.einsum("bsij,btji->bst", relative, relative)
                hessian[:, block.parameters, block.parameters] -= power * traces
        return charts.local(value, gradient, 2 * rest @ self.precision, hessian, 1, np.zeros(len(states)))

    def minimum(
        self, objective: SpaceObjective, near: Floats, on_step: Callable[[], object], most_steps: int
    ) -> Minimum:
        """Of an objective with this term, from states `near` its own minimum."""
        return minimise(WithTerm(objective, self.local), self.space.inside(near, CLEARANCE), on_step, most_steps)


def spread_precision(columns: Floats, weights: Floats) -> Floats:
    """The prior precision (k × k) of the coefficients of some `columns` (rows × k). A constant has none."""
    shares = weights / weights.sum()
    centred = columns - shares @ columns
    return centred.T * shares @ centred / COEFFICIENT_SD**2


def check_prior(prior: object) -> None:
    if prior is not None and not (isinstance(prior, str) and prior in get_args(Prior)):
        raise CrossedError(f"prior must be 'weak' or None, not {prior!r}.")
