"""The parameters of a latent series, whose levels are its points in time and follow each other as a Markov chain.

Its Σ is σ² [[1, r], [r, 1]]: the variance of a point, and a number r that says how slowly the series forgets.
"""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from ..support.types import Floats, record
from .stationary import CLEAR_OF_BOUND, Autoregressive

# A series forgets at least this share from one point to the next, since with none it would have no precision.
LEAST_DECAY = 1e-7
# Keeps the rate of independent points finite.
LEAST_PERSISTENCE = 1e-12
# The r of a start that says nothing of it.
START = 0.6


class Chain(Autoregressive):
    """One column of effects. Σ's second column belongs to no row, and only holds r."""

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

    @property
    def lowest_correlation(self) -> float:
        return 0.0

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
