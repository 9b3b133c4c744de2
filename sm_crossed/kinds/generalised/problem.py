"""A generalised model as the engine holds it: identical rows merged, and parameters free of units and origins."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag, lapack

from ...algebra.factorisation import Factorisation, factorise
from ...algebra.pattern import Pattern
from ...algebra.reweighting import Reweighting
from ...algebra.sparse_products import Summation
from ...families import Family, Outcomes
from ...fit.prior import WeakPrior, spread_precision
from ...optimise.space import Charts, Space
from ...support import Floats, Mask, costs, record
from ...support.blocks import times_batch

# Under REML, this share of the weak prior keeps the mode of separated responses finite, and moves no other visibly.
VAGUE = 1e-6


@record
class Regression:
    """The model without its random effects. A vector `rest` holds β and then the family's own parameters."""

    family: Family
    rows: Outcomes
    fixed: Floats  # X (rows × p), orthogonal and with a mean square of 1 before any rows were merged.
    offset: Floats | float
    own_transform: Floats  # Takes the last part of `rest` to the family's own parameters.
    constant: float  # What merging rows took from the log likelihood.
    bend: float  # The change in η over which the link bends: about 1, unless η has the response's units.

    @property
    def own_count(self) -> int:
        return len(self.own_transform)

    @property
    def unstacked(self) -> "Regression":
        """On the rows themselves, where `stacked.py` has repeated those for several predictors."""
        return self

    def fixed_part(self, rest: Floats) -> Floats:
        """Xβ with the offset (batch × rows)."""
        return rest[:, : self.fixed.shape[1]] @ self.fixed.T + self.offset

    def own(self, rest: Floats) -> Floats:
        """The family's own parameters (batch × k), as it reads them."""
        return rest[:, self.fixed.shape[1] :] @ self.own_transform.T

    def is_valid(self, linear: Floats) -> Mask:
        lower, upper = self.family.eta_bounds
        return (lower < linear) & (linear < upper)

    def sizes(self, weights: Floats) -> Floats:
        """Weights (batch × rows) like these, but never negative."""
        return abs(weights)

    def edge_distances(self, linear: Floats) -> Floats:
        """From the nearest η without a valid mean: negative if that is above, and infinite if there is none."""
        lower, upper = self.family.eta_bounds
        return linear - np.where(linear - lower < upper - linear, lower, upper)

    def own_columns(self, rows: Outcomes) -> list[Floats]:
        """The derivatives (… × rows × k) of each of the family's other predictors in the last part of `rest`."""
        scaled = [columns @ self.own_transform for columns in self.family.columns(rows)]
        return [columns if columns.shape[-2] > 1 else columns.repeat(len(rows), axis=-2) for columns in scaled]


@record
class GeneralisedProblem(Regression):
    """Z is scaled so that a typical row has a weight of 1, as in a linear model. `unit` is that row's SD in η.

    With a `barrier`, the deviance gains that multiple of −Σ log(each row's distance from the edge of valid means).
    If it `is_restricted`, the criterion is REML's. The objectives add any `prior`.
    """

    maps: Reweighting
    unit: float
    barrier: float = 0.0
    is_restricted: bool = False
    prior: WeakPrior | None = None

    @property
    def is_coupled(self) -> bool:
        """Whether a row's density is no function of its own η alone, as all integrations but Laplace's need."""
        return False

    @property
    def for_tests(self) -> "GeneralisedProblem":
        """The problem whose `mean_columns` are those of all the coefficients that share a predictor with effects."""
        return self

    @cached_property
    def ones(self) -> Floats:
        """What an intercept adds to each row's η."""
        return np.ones(len(self.fixed))

    @property
    def pattern(self) -> Pattern:
        return self.maps.pattern

    @cached_property
    def space(self) -> Space:
        return Space.of(self.pattern.terms, self.fixed.shape[1] + self.own_count)

    @cached_property
    def batch_size(self) -> int:
        """How many fits to run side by side: enough to share Python's overhead, and few enough to stay in the cache."""
        if not self.maps.takes_batches:
            return 1
        parameters = self.space.theta_count + self.space.unbounded
        numbers = self.maps.size + (self.pattern.rows + self.pattern.effects) * (parameters + 4)
        return int(min(max(costs.NUMBERS_PER_GENERALISED_BATCH // numbers, 1), costs.LARGEST_BATCH))

    @cached_property
    def overlap(self) -> float:
        """The largest mean squared canonical correlation of two grouping factors: 1 if one is nested in the other."""
        pattern = self.pattern
        effects = pattern.random.indices.reshape(pattern.rows, -1)
        places = pattern.by_level(pattern.by_stage(np.arange(pattern.effects).reshape(1, -1, 1)))
        # One effect of each row stands for its level.
        factors = [effects[:, np.isin(effects[0], own).argmax()] for own in places]
        overlaps = [0.0]
        for first, second in combinations(factors, 2):
            table = sparse.csr_array((np.ones(pattern.rows), (first, second))).tocoo()
            totals = [np.bincount(first), np.bincount(second)]
            squares = table.data**2 / (totals[0][table.row] * totals[1][table.col])
            overlaps.append(squares.sum() / min(map(np.count_nonzero, totals)))
        return max(overlaps)

    @cached_property
    def mean_columns(self) -> Floats:
        """X (rows × p), and then the columns whose work thresholds do: an intercept, and any nominal ones."""
        if self.family.has_intercept:
            return self.fixed
        return np.hstack([self.fixed, self.ones[:, None] * self.family.shifts(self.rows)[0]])

    @cached_property
    def mean_directions(self) -> Floats:
        """The change in `rest` (unbounded × p) that does what each of those columns does."""
        of_own = np.linalg.solve(self.own_transform, self.family.shifts(self.rows)[1])
        return block_diag(np.eye(self.fixed.shape[1]), of_own)

    @cached_property
    def unit_slopes(self) -> Floats:
        """Those of a term that is linear in `rest`, and makes REML's flat prior flat in the average row's unit of η.

        Without it, an ordinal model's scale effects would depend on their predictors' origins.
        """
        single = self.unstacked
        of_own = single.family.unit_slopes(single.rows) @ self.own_transform
        return 2 * self.mean_columns.shape[1] * np.append(np.zeros(self.fixed.shape[1]), of_own)

    @cached_property
    def mean_precision(self) -> Floats:
        """That of the prior (p × p) under which their coefficients are integrated out."""
        width = self.fixed.shape[1]
        precision = self.weak_precision[:width, :width] * (1 if self.prior else VAGUE)
        return np.pad(precision, (0, self.mean_columns.shape[1] - width))

    @cached_property
    def weak_precision(self) -> Floats:
        """That of the unbounded parameters under the weak prior. Where η has units, nothing can separate."""
        family = self.family
        single = self.unstacked
        weights = single.rows.weights_or_one * single.rows.trials_or_one
        of_own = np.zeros((self.own_count,) * 2)
        for columns in self.own_columns(single.rows)[0 if family.has_intercept else 2 :]:  # Thresholds are finite.
            of_own += spread_precision(columns, weights)
        return block_diag(family.link.is_unit_free * spread_precision(single.fixed, weights), of_own)

    @cached_property
    def penalty(self) -> WeakPrior | None:
        """What an objective adds for the prior. The REML criterion has β's part already."""
        if not (self.prior and self.is_restricted):
            return self.prior
        precision = self.prior.precision.copy()
        precision[: self.fixed.shape[1]] = 0
        return replace(self.prior, precision=precision)

    def rest_scale(self, covariance: Floats) -> Floats:
        """A long step in each unbounded parameter (batch × unbounded): for β, about a row's SD with its effects."""
        scale = np.ones((len(covariance), self.space.unbounded))
        spread = self.unit * np.sqrt(1 + covariance.trace(0, 1, 2))
        scale[:, : self.fixed.shape[1]] = np.minimum(spread, 2 * self.bend)[:, None]
        return scale

    def effect_sums(self, values: Floats) -> Floats:
        """Z′ times (batch × rows × columns)."""
        return times_batch(self.pattern.transposed, values)

    def random_part(self, effects: Floats) -> Floats:
        """Z times (batch × effects × columns)."""
        return times_batch(self.pattern.random, effects)

    def factorise(self, weights: Floats, charts: Charts) -> Factorisation:
        return factorise(self.pattern, self.maps.cross_products(weights), charts.axes, charts.sds)

    def solve(self, factorisation: Factorisation, charts: Charts, sums: Floats) -> tuple[Floats, Floats]:
        """(I + Z′WZΣ)⁻¹ times `sums` (batch × effects × columns), and Σ times that."""
        pattern = self.pattern
        scores, _ = factorisation.solve(pattern.by_stage(sums))
        return pattern.joined(scores), pattern.joined(pattern.along(charts.covariance, scores))


def regression_of(family: Family, rows: Outcomes, fixed: Floats, offset: Floats | float, constant: float) -> Regression:
    own_transform = np.empty((0, 0))
    if family.parameters(rows):  # Make the other predictors' columns orthogonal, with a mean square of 1.
        stack = np.vstack([columns / np.sqrt(len(columns)) for columns in family.columns(rows)])
        own_transform = lapack.dtrtri(np.linalg.qr(stack, mode="r"))[0]
    return Regression(family, rows, fixed, offset, own_transform, constant, _bend(family, rows))


def in_units(pattern: Pattern, units: Sequence[float] | float) -> Pattern:
    """The pattern whose effects are this one's over `units`: one for all terms, or one for each."""
    scales = np.ones(pattern.effects)
    terms = []
    for term, unit in zip(pattern.terms, np.broadcast_to(units, len(pattern.terms)), strict=True):
        terms.append(replace(term, transform=term.transform * unit))
        scales[term.places] = unit
    random = pattern.scaled_by(scales)
    summation = pattern.summation and Summation(pattern.plan, random)
    return replace(pattern, terms=tuple(terms), random=random, summation=summation)


def _bend(family: Family, rows: Outcomes) -> float:
    """The change in η that would about double a typical mean, or its slope."""
    linear = family.start_eta(rows)
    mean, slope, curvature = family.link.derivatives(linear[:: len(linear) // 200 + 1], 2)
    with np.errstate(divide="ignore", invalid="ignore"):
        bend = float(np.fmin(abs(mean / slope), abs(np.divide(slope, curvature))).mean())
    return bend if 0 < bend < np.inf else 1.0
