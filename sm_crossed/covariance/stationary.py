"""`cs`, `ar1`, `toep` and latent series: structures in which a correlation depends only on a pair's distance."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..support import Floats, Indices, Mask, record
from ..support.blocks import diagonal
from .structure import LEAST_VARIANCE, Chart, Structure, StructureParameter, spectrum, with_floor

# A start keeps its correlations this share of the way to their bounds, at most.
CLEAR_OF_BOUND = 0.99
# A complex step gives first derivatives to full precision, and their differences the second to ten digits.
COMPLEX_STEP = 1e-30
DIFFERENCE_STEP = 1e-5


class Stationary(Structure):
    """Σ = S R S, for a diagonal S of standard deviations and a correlation matrix R.

    θ is the square roots of the SDs, which keeps the SDs' signs, and then some angles. Any angles
    give a valid R, and R is singular where one of them is a multiple of π/2.
    A subclass needs no derivatives, but its arithmetic must work on complex numbers.
    """

    shares_correlations = True

    @abstractmethod
    def correlations_at(self, angles: Floats) -> Floats:
        """The correlation parameters (... × correlations), from as many angles."""

    @abstractmethod
    def angles_of(self, correlations: Floats) -> Floats:
        """The inverse of `correlations_at`, in [0, π/2]. Invalid correlations get valid ones' angles."""

    @abstractmethod
    def by_lag(self, correlations: Floats) -> Floats:
        """R's first column (... × size), from the correlation parameters."""

    @cached_property
    def lags(self) -> Indices:
        """How far apart each pair of columns is (size × size)."""
        return abs(np.arange(self.size)[:, None] - np.arange(self.size))

    def correlation_matrix(self, correlations: Floats) -> Floats:
        return self.by_lag(correlations)[..., self.lags]

    def linear_basis(self) -> Floats | None:
        """With one variance, the family is linear if each covariance is a parameter."""
        entries = self.correlation_entries
        if not self.homogeneous or entries.sum() < self.size * (self.size - 1) // 2:
            return None
        return np.concatenate([self.identity[None], entries | entries.mT])

    def root(self, covariance: Floats) -> Floats:
        """From R's root, since a tiny variance must keep its digits to keep its correlations."""
        sds = np.sqrt(covariance.diagonal(0, -2, -1))[..., None]
        return sds * super().root(covariance / np.maximum(sds * sds.mT, 1e-300))

    def eigenvalues(self, root: Floats, gram: Floats) -> Floats:
        _, sds = spectrum((root.T @ gram @ root)[None])
        # A time that no row has keeps its column, but is no reason to call the fit singular.
        return sds[0, : np.count_nonzero(gram.diagonal())] ** 2

    def _angles(self, covariance: Floats) -> Floats:
        return self.angles_of(self.correlations(covariance))

    def _slopes(self, angles: Floats) -> Floats:
        """The derivatives of R's first column (... × angles × size)."""
        stepped = angles[..., None, :] + 1j * COMPLEX_STEP * np.eye(angles.shape[-1])
        return self.by_lag(self.correlations_at(stepped)).imag / COMPLEX_STEP

    def _second_derivatives(self, angles: Floats) -> Floats:
        """Of R's first column (batch × angles × angles × size)."""
        steps = DIFFERENCE_STEP * np.eye(angles.shape[-1])
        above, below = self._slopes(np.array([angles[:, None] + steps, angles[:, None] - steps]))
        return (above - below) / (2 * DIFFERENCE_STEP)

    def chart(self, covariance: Floats, noise: Floats | float) -> Chart:
        columns = self.variance_of_column
        variances = self.variances(covariance)
        angles = self._angles(covariance)
        correlation = self.correlation_matrix(self.correlations_at(angles))  # batch × size × size
        correlation_slopes = self._slopes(angles)[..., self.lags]  # batch × angles × size × size
        sds = np.sqrt(variances) @ columns  # batch × size
        sd_slopes = 2 * variances[..., None] ** 0.25 * columns  # batch × variances × size
        sd_products = sds[:, :, None] * sds[:, None]

        def curvature(gradient: Floats) -> Floats:
            weighted = gradient * correlation
            among_sds = 2 * sd_slopes @ weighted @ sd_slopes.mT
            diagonal(among_sds)[...] += 4 * np.vecdot(weighted, sds[:, None]) @ columns.T
            mixed = 2 * sd_slopes @ np.einsum("bij,baij,bj->bia", gradient, correlation_slopes, sds)
            at_lag = np.equal.outer(self.lags.ravel(), np.arange(self.size))
            lag_gradient = (gradient * sd_products).reshape(len(sds), -1) @ at_lag
            among_angles = np.vecdot(self._second_derivatives(angles), lag_gradient[:, None, None])
            return np.block([[among_sds, mixed], [mixed.mT, (among_angles + among_angles.mT) / 2]])

        half = sd_slopes[..., None] * (sds[:, None] * correlation)[:, None]
        directions = np.concatenate([half + half.mT, sd_products[:, None] * correlation_slopes], axis=1)
        step_scale = np.column_stack([(variances + noise) ** 0.25 / 2, np.full(angles.shape, 0.5)])
        return Chart(*spectrum(covariance, LEAST_VARIANCE), directions, curvature, step_scale)

    def move(self, covariance: Floats, step: Floats) -> Floats:
        count = len(self.variance_of_column)
        variances = (self.variances(covariance) ** 0.25 + step[:, :count]) ** 4
        correlations = self.correlations_at(self._angles(covariance) + step[:, count:])
        # A variance of exactly zero would lose its correlations.
        return self.assemble(np.maximum(variances, 1e-60), correlations)

    def nearest(self, matrix: Floats, floor: Floats | float) -> Floats:
        matrix = with_floor(matrix, floor)
        return self.assemble(self.variances(matrix), self.correlations_at(self._angles(matrix)))

    def inside(self, covariance: Floats, noise: Floats | float) -> Floats:
        correlations = self.correlations_at(self._angles(covariance))
        # Each family holds R = I well inside it, so shrinking towards that clears the boundary.
        _, sds = spectrum(self.correlation_matrix(correlations))
        is_near_bound = sds[:, -1:] ** 2 < 1 - CLEAR_OF_BOUND
        correlations = np.where(is_near_bound, CLEAR_OF_BOUND * correlations, correlations)
        return self.assemble(np.maximum(self.variances(covariance), noise), correlations)

    def snap(self, covariance: Floats, negligible: Floats | float) -> Floats:
        variances = self.variances(covariance)
        largest = variances.max(axis=-1, keepdims=True)
        angles = self._angles(covariance)
        bounds = np.round(angles / (np.pi / 2)) * np.pi / 2
        angles = np.where(2 * (angles - bounds) ** 2 * largest < negligible, bounds, angles)
        # Covariances are linear in a standard deviation, so that is what must be negligible.
        variances = np.where(variances * largest < negligible**2, 0, variances)
        return self.assemble(variances, self.correlations_at(angles))


class OneCorrelation(Stationary):
    """One correlation ρ, which runs from its lowest value to 1 as the squared sine of an angle."""

    def correlation_names(self, names: Sequence[str]) -> list[str]:
        return ["cor"]

    def shown_correlations(self, row: int) -> Sequence[int]:
        return range(max(row - 1, 0), row)

    def correlations_at(self, angles: Floats) -> Floats:
        lowest = self.lowest_correlation
        return lowest + (1 - lowest) * np.sin(angles) ** 2

    def angles_of(self, correlations: Floats) -> Floats:
        lowest = self.lowest_correlation
        return np.arcsin(np.sqrt((correlations - lowest) / (1 - lowest)))

    def with_correlation(
        self, covariance: Floats, transform: Floats, correlation: StructureParameter, target: float
    ) -> Floats:
        return self.assemble(self.variances(covariance[None]), np.array([[target]]))[0]


class CompoundSymmetric(OneCorrelation):
    """Every pair of columns has the same correlation."""

    name = "cs"

    @property
    def lowest_correlation(self) -> float:  # type: ignore[override]
        return -1 / (self.size - 1)

    @cached_property
    def correlation_entries(self) -> Mask:
        return np.tri(self.size, k=-1, dtype=bool)[None]

    def by_lag(self, correlations: Floats) -> Floats:
        return np.where(np.arange(self.size) == 0, 1, correlations)


class Autoregressive(OneCorrelation):
    """Columns that are k apart have the correlation ρᵏ."""

    name = "ar1"
    homogeneous_choices = (True, False)
    is_ordered = True
    special_cases = ("ou",)

    @cached_property
    def correlation_entries(self) -> Mask:
        return np.eye(self.size, k=-1, dtype=bool)[None]

    def by_lag(self, correlations: Floats) -> Floats:
        return np.cumprod(np.where(np.arange(self.size) == 0, 1, correlations), axis=-1)

    def linear_basis(self) -> None:
        return None


# Once earlier columns leave less than this share of a column's variance, later lags are fixed by them.
LEAST_UNEXPLAINED = 1e-14
MOST_STEPS = 60
LONGEST_STEP = 0.2


class Toeplitz(Stationary):
    """The angles give the partial autocorrelations, each of which is free to lie in [-1, 1].

    The Durbin-Levinson recursion leads from those to the correlations, and back.
    """

    name = "toep"
    is_ordered = True
    special_cases = ("cs", "ar1", "ou")

    @cached_property
    def correlation_entries(self) -> Mask:
        return np.array([np.eye(self.size, k=-lag, dtype=bool) for lag in range(1, self.size)])

    def correlation_names(self, names: Sequence[str]) -> list[str]:
        return [f"cor_lag{lag}" for lag in range(1, self.size)]

    def by_lag(self, correlations: Floats) -> Floats:
        return np.concatenate([np.ones((*correlations.shape[:-1], 1)), correlations], axis=-1)

    def correlations_at(self, angles: Floats) -> Floats:
        partials = -np.cos(2 * angles)
        series = _Series(partials)
        for lag in range(self.size - 1):
            series.extend(partials[..., lag])
        return series.correlations

    def angles_of(self, correlations: Floats) -> Floats:
        partials = np.empty(correlations.shape)
        series = _Series(correlations)
        for lag in range(self.size - 1):
            surprise = correlations[..., lag] - series.predicted()
            partial = surprise / np.maximum(series.unexplained, LEAST_UNEXPLAINED)
            partials[..., lag] = np.clip(partial, -1, 1)
            series.extend(partials[..., lag])
        return np.arccos(-partials) / 2

    def with_correlation(
        self, covariance: Floats, transform: Floats, correlation: StructureParameter, target: float
    ) -> Floats:
        """By Newton's method in the angles, since other lags may have to follow. NaN if that fails."""
        lag = correlation.row - correlation.column
        angles = self._angles(covariance[None])[0]
        for _ in range(MOST_STEPS):
            correlations = self.correlations_at(angles)
            gap = target - correlations[lag - 1]
            if abs(gap) < 1e-13:
                return self.assemble(self.variances(covariance[None]), correlations[None])[0]
            slopes = self._slopes(angles)[:, lag]
            length = np.linalg.norm(slopes)
            angles = angles + slopes / length * np.clip(gap / length, -LONGEST_STEP, LONGEST_STEP)
        return np.full(covariance.shape, np.nan)


class _Series:
    """The Durbin-Levinson recursion: the regression of a column on more and more of those before it."""

    def __init__(self, like: Floats) -> None:
        self.correlations = like[..., :0]  # ... × lags so far
        self.coefficients = like[..., :0]  # ... × lags so far
        self.unexplained = np.ones(like.shape[:-1])

    def predicted(self) -> Floats:
        """The next correlation, if its partial autocorrelation were zero."""
        return (self.coefficients * self.correlations[..., ::-1]).sum(axis=-1)

    def extend(self, partial: Floats) -> None:
        correlation = self.predicted() + partial * self.unexplained
        earlier = self.coefficients - partial[..., None] * self.coefficients[..., ::-1]
        self.correlations = np.concatenate([self.correlations, correlation[..., None]], axis=-1)
        self.coefficients = np.concatenate([earlier, partial[..., None]], axis=-1)
        self.unexplained = self.unexplained * (1 - partial**2)


# A series forgets at least this share from one point to the next, since with none it would have no precision.
LEAST_DECAY = 1e-7
# Keeps the rate of independent points finite.
LEAST_PERSISTENCE = 1e-12
# The r of a start that says nothing of it.
START = 0.6


class Chain(Autoregressive):
    """A latent series, whose levels are its points in time and follow each other as a Markov chain.

    Its Σ is σ² [[1, r], [r, 1]], where r says how slowly it forgets. The second column belongs to no row.
    """

    is_correlated = False

    @abstractmethod
    def carried(self, r: float, gaps: Floats) -> tuple[Floats, Floats, Floats]:
        """The correlations of points that are `gaps` steps apart, and their first two derivatives in r."""

    def persistence(self, covariance: Floats) -> float:
        """The r of one Σ."""
        return float(self.correlations(covariance[None] / max(covariance[0, 0], 1e-300))[0, 0])

    def inside(self, covariance: Floats, noise: Floats | float) -> Floats:
        correlations = np.where(covariance[:, 1:, 0] == 0, START, self.correlations(covariance))
        clear = correlations.clip(self.lowest_correlation + 1 - CLEAR_OF_BOUND, CLEAR_OF_BOUND)
        return self.assemble(np.maximum(self.variances(covariance), noise), clear)


class SteppedChain(Chain):
    """`ar1`, in which r is the correlation at one step, and gaps are whole numbers."""

    def carried(self, r: float, gaps: Floats) -> tuple[Floats, Floats, Floats]:
        kept = 1 - LEAST_DECAY
        powers = [(kept * r) ** np.maximum(gaps - less, 0) for less in range(3)]
        return powers[0], kept * gaps * powers[1], kept**2 * gaps * (gaps - 1) * powers[2]


@record
class DecayingChain(Chain):
    """`ou`, with r = 1 / (1 + rate × `step`). Correlations are smooth in that at both ends, whatever the gaps."""

    step: float = 1.0
    name = "ou"
    lowest_correlation = 0.0

    def correlation_names(self, names: Sequence[str]) -> list[str]:
        return ["rate"]

    def carried(self, r: float, gaps: Floats) -> tuple[Floats, Floats, Floats]:
        r = max(r, LEAST_PERSISTENCE)
        correlations = np.exp(-gaps * (1 / r - 1) - LEAST_DECAY * (gaps > 0))
        slopes = correlations * gaps / r**2
        return correlations, slopes, slopes * (gaps / r**2 - 2 / r)

    def reported(self, correlations: Floats) -> Floats:
        return (1 / np.maximum(correlations, LEAST_PERSISTENCE) - 1) / self.step

    def unreported(self, values: Floats) -> Floats:
        return 1 / (1 + values * self.step)

    def unreported_slope(self, values: Floats) -> Floats:
        return -self.step * self.unreported(values) ** 2
