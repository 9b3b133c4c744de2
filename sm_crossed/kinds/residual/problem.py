"""A linear model whose response has the covariance σ²(R + ZΣZ′), with R = S C S: its rows, its parameters and a start.

S is diagonal, with each row's own SD over the root of its weight, and C is a `Correlation`. σ² is a fixed unit near
the residual variance, so that all the parameters are near 1.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.linalg import lapack

from ...algebra.pattern import Block
from ...algebra.reweighting import Reweighting
from ...optimise.space import Space
from ...support import Floats, Indices, costs, record
from .correlation import NO_MATRICES, Correlation, Occasions, Values

# A column is dropped when the others leave no more of its sum of squares than rounding does.
ROUNDING = 1e-14
# A residual is not seen through any noise, so its variance matters on a log scale down to about this share of σ².
NOISE = 1e-8
# Beside random terms, V can be at its best where a residual matrix is singular, and so cannot whiten. Its variances
# are therefore this much larger than the state's. That stays within each structure, and moves no other optimum.
NUGGET = 1e-6
NOISE_BESIDE_RANDOM = 1e-3
# The mean of log|z| for a standard normal z.
MEAN_LOG = -0.635
SCORING_STEPS = 3
# The least eigenvalue of a start's correlations. Predicted random effects take some directions out of the residuals.
LEAST_EIGENVALUE, LEAST_BESIDE_RANDOM = 0.02, 0.3


@record
class ResidualData:
    """`columns` (rows × (p + 1)) is √W [X y], with X orthonormal and y less its least-squares fit.

    The log of each row's own SD is `offset` (rows,) plus `dispersion` (rows × k) times k parameters.
    """

    columns: Floats
    dispersion: Floats
    offset: Floats
    occasions: Occasions

    def merged(self) -> "ResidualData":
        """Fewer rows with the same likelihood, if there are no random terms.

        Subjects with the same visits and dispersion enter it only through their number and their cross-products.
        Those have a rank of little more than the number of visits, and so many made-up subjects can stand for all.
        """
        if self.columns.size < costs.LEAST_NUMBERS_TO_MERGE:
            return self
        occasions = self.occasions
        first, patterns = occasions.patterns(self._kinds())
        counts = np.bincount(patterns)
        sizes = occasions.sizes[first]
        is_small = sizes * self.columns.shape[1] <= costs.MOST_MERGED_NUMBERS
        is_merged = is_small & (counts >= sizes + costs.LEAST_SURPLUS)
        kept = np.flatnonzero(~is_merged[patterns][occasions.subjects])
        parts = [(kept, self.columns[kept], occasions.subjects[kept], np.ones(len(kept)))]
        by_pattern = np.split(np.argsort(patterns, kind="stable"), np.cumsum(counts)) if is_merged.any() else []
        parts += [self._stand_ins(by_pattern[pattern]) for pattern in np.flatnonzero(is_merged)]
        sources, columns, subjects, shares = map(np.concatenate, zip(*parts, strict=True))
        subjects = np.unique(subjects, return_inverse=True)[1]
        merged = replace(occasions.take(sources), subjects=subjects, counts=shares)
        return ResidualData(columns, self.dispersion[sources], self.offset[sources], merged)

    def _kinds(self) -> Indices:
        """A code for each row, which is shared by rows of the same group, time and dispersion."""
        described = np.column_stack([self.occasions.groups, self.occasions.times, self.offset, self.dispersion])
        return pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(described), index=False))[0]

    def _stand_ins(self, subjects: Indices) -> tuple[Indices, Floats, Indices, Floats]:
        """For each made-up row: the row that it resembles, its columns, its subject, and how many it stands for."""
        occasions = self.occasions
        size = occasions.sizes[subjects[0]]
        rows = occasions.order[occasions.starts[subjects, None] + np.arange(size)]  # subjects × visits
        root = _gram_root(self.columns.take(rows, axis=0).reshape(len(subjects), -1))[: len(subjects)]
        count = len(root)
        shares = np.full(count * size, len(subjects) / count)
        return rows[:count].ravel(), root.reshape(count * size, -1), subjects[:count].repeat(size), shares


def _gram_root(matrix: Floats) -> Floats:
    """A matrix with the same cross-products, and as few rows as its rank allows, but at least one."""
    gram = matrix.T @ matrix
    lengths = np.sqrt(gram.diagonal()) + 1e-150
    triangle, pivots, rank, _ = lapack.dpstrf(gram / lengths / lengths[:, None], tol=ROUNDING)
    root = np.zeros((max(rank, 1), len(gram)))
    root[:rank, pivots - 1] = np.triu(triangle[:rank])
    return root * lengths


@record
class ResidualProblem:
    """`correlation` is on the occasions of `rows`. `unit` is σ². `random` has Z, and takes R⁻¹ to Z′R⁻¹Z.

    `size` is the number of the data's rows, and `fitted_part` (p,) the least-squares fit that was taken out of y.
    The log determinants are what the weights, and the orthonormalising of X, add to the deviance.
    A row whose log SD would be under `least_log_sd` is held there, and C's matrices have its variance added.

    The parameters are the random terms', C's matrices, C's unbounded ones, and then those of S.
    """

    rows: ResidualData
    correlation: Correlation
    random: Reweighting | None
    root_weights: Floats  # Only beside random terms.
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


def start_from(problem: ResidualProblem, covariance: Floats, residuals: Floats) -> Floats:
    """A state with the random terms' `covariance`, for the weighted `residuals` (rows,) of an unmerged problem."""
    rows = problem.rows
    residuals = residuals / np.sqrt(np.mean(residuals**2)) * np.exp(-rows.offset)
    dispersion = _dispersion(rows.dispersion, residuals, has_scale=not problem.correlation.structures)
    standardised = residuals * np.exp(-rows.dispersion @ dispersion)
    values = problem.correlation.start(standardised, LEAST_BESIDE_RANDOM if problem.random else LEAST_EIGENVALUE)
    return problem.state(covariance, values, dispersion)


def _dispersion(columns: Floats, residuals: Floats, has_scale: bool) -> Floats:
    """Fisher scoring for the log SDs of independent `residuals`, on orthogonal columns with a mean square of 1."""
    rows, count = columns.shape
    if not count:
        return np.empty(0)
    if not has_scale:
        columns = np.column_stack([columns, np.ones(rows)])
    sizes = abs(residuals)
    coefficients = (np.log(np.maximum(sizes, 1e-3 * sizes.mean())) - MEAN_LOG) @ columns / rows
    for _ in range(SCORING_STEPS):
        step = ((residuals * np.exp(-columns @ coefficients)) ** 2 - 1) @ columns / (2 * rows)
        # A step is linear in the variances, and so overshoots one that must grow.
        rise = 2 * abs(columns @ step).max() + 1e-12
        coefficients += step * np.log1p(rise) / rise
    return coefficients[:count]
