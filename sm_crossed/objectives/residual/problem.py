"""A linear model whose response has the covariance σ²(R + ZΣZ′), with R = S C S.

S is diagonal, with each row's own SD over the root of its weight, and C is a `Correlation`. σ² is a fixed unit near
the residual variance, so that all the parameters are near 1.
"""

from functools import cached_property

import numpy as np

from ...algebra.pattern import Pattern
from ...algebra.reweighting import Reweighting
from ...optimise.space import Block, Space
from ...support.types import Floats, record
from .correlation import NO_MATRICES, Correlation, Values
from .rows import Rows

# A residual is not seen through any noise, so its variance matters on a log scale down to about this share of σ².
NOISE = 1e-8
# Beside random terms, V can be at its best where a residual matrix is singular, and so cannot whiten. Its variances
# are therefore this much larger than the state's. That stays within each structure, and moves no other optimum.
NUGGET = 1e-6
NOISE_BESIDE_RANDOM = 1e-3


@record
class RandomTerms:
    """Z, the map from R⁻¹ to Z′R⁻¹Z, and the square roots (rows,) of the weights."""

    pattern: Pattern
    reweighting: Reweighting
    root_weights: Floats


@record
class ResidualProblem:
    """`correlation` is on the occasions of `rows`. `unit` is σ².

    `size` is the number of the data's rows, and `fitted_part` (p,) the least-squares fit that was taken out of y.
    The log determinants are what the weights, and the orthonormalising of X, add to the deviance.
    A row whose log SD would be under `least_log_sd` is held there, and C's matrices have its variance added.

    The parameters are the random terms', C's matrices, C's unbounded ones, and then those of S.
    """

    rows: Rows
    correlation: Correlation
    random: RandomTerms | None
    unit: float
    size: int
    fitted_part: Floats
    weights_log_determinant: float
    fixed_log_determinant: float
    least_log_sd: float = -np.inf

    @cached_property
    def random_space(self) -> Space:
        return Space.of(self.random.pattern.terms) if self.random else Space()

    @cached_property
    def space(self) -> Space:
        space = Space(self.random_space.blocks, self.correlation.unbounded + self.rows.dispersion.shape[1])
        occasions = self.rows.occasions
        subjects = round((occasions.counts / occasions.sizes[occasions.subjects]).sum())
        noise = NOISE_BESIDE_RANDOM if self.random else NOISE
        for structure in self.correlation.structures:
            space = space.with_block(structure, noise, subjects // len(self.correlation.structures))
        return space

    @property
    def residual_blocks(self) -> tuple[Block, ...]:
        return self.space.blocks[len(self.random_space.blocks) :]

    @cached_property
    def nugget(self) -> Floats | float:
        """What multiplies each entry of a state's residual matrices, to give C's."""
        structures = self.correlation.structures
        return 1 + NUGGET * structures[0].identity if self.random and structures else 1.0

    def values(self, covariance: Floats, rest: Floats) -> Values:
        """C's part of some directions, which have a state's two parts."""
        matrices = [block.of(covariance) for block in self.residual_blocks]
        stacked = np.stack(matrices, axis=-3) if matrices else np.empty((*rest.shape[:-1], *NO_MATRICES.shape))
        return Values(stacked * self.nugget, rest[..., : self.correlation.unbounded])

    @cached_property
    def floor(self) -> Floats | float:
        """What is then added to them."""
        structures = self.correlation.structures
        return np.exp(2 * self.least_log_sd) * structures[0].identity if structures else 0.0

    def values_at(self, state: Floats) -> Values:
        values = self.values(self.space.covariance(state[None])[0], self.space.rest(state[None])[0])
        return values._replace(matrices=values.matrices + self.floor)

    def dispersion(self, rest: Floats) -> Floats:
        """The parameters of S, from the unbounded ones."""
        return rest[..., self.correlation.unbounded :]

    def joined(self, random: Floats, values: Values, dispersion: Floats) -> tuple[Floats, Floats]:
        """The two parts of a state or of a gradient, from the random terms' Σ, C's values and those of S."""
        covariance = np.zeros((self.space.width, self.space.width))
        covariance[: len(random), : len(random)] = random
        for block, matrix in zip(self.residual_blocks, values.matrices, strict=True):
            block.of(covariance)[...] = matrix
        return covariance, np.concatenate([values.unbounded, dispersion])

    def state(self, random: Floats, values: Values, dispersion: Floats) -> Floats:
        matrices = (values.matrices - self.floor) / self.nugget
        covariance, rest = self.joined(random, values._replace(matrices=matrices), dispersion)
        return self.space.states(covariance[None], rest[None])[0]
