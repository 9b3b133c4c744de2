"""What the other rows predict of each row's η. A row's own response pulls the modes towards it, but not this *cavity*.

It is the posterior of expectation propagation at the fit's estimates, with the row's own site taken out.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from scipy import special

from ...families import Outcomes
from ...support import Floats, Indices, costs
from ...support.blocks import runs
from .integrators import meets_invalid_means, row_variances
from .laplace import Laplace
from .propagation import TIGHT, Propagation, Sites

# Where the data put no bound on a row's η, its SD is taken as this multiple of `Regression.bend`.
LARGEST_SD = 3
# A cavity whose variance is under this share of the row's own is integrated by one plain rule.
NARROW = 0.3
_PLAIN_RULE = [each[:, None] for each in special.roots_hermitenorm(7)]
# A wider one is cut at so many posterior SDs, since the row's density may change within a small part of it.
CUTS = np.array([-np.inf, -6, -3, -1, 1, 3, 6, np.inf])
FARTHEST = 9
_PIECE_NODES, _PIECE_WEIGHTS = special.roots_legendre(6)

# From some rows, and their possible η with its probabilities (both nodes × rows), to numbers (k × rows).
Summary = Callable[[Outcomes, Floats, Floats], Floats]


class Cavities:
    """The `means` and `variances` (rows,) for each of the `rows`. Where weights count rows, only one is left out.

    `places` has each one's row of the problem, `modes` its η at the modes, and `of_coefficients` the variance that β
    adds to its posterior. The rows come as `variants`, with their chances, if other predictors are uncertain too.
    """

    def __init__(
        self,
        at: Laplace,
        variants: list[tuple[float, Outcomes]],
        places: Indices,
        modes: Floats,
        of_coefficients: Floats,
    ) -> None:
        self._variants = variants
        self.rows = rows = variants[0][1]
        self._problem = problem = at.problem
        sites = Sites(problem, at.rows)
        natural = sites.tangent(at.linear, at.own, -np.inf)
        posterior = at
        if problem.pattern.terms and not meets_invalid_means(at):
            propagated = Propagation(problem, at.rows, at.states, sites.tangent(at.linear, at.own), TIGHT)
            if np.isfinite(propagated.value[0]):  # Otherwise Laplace's sites serve.
                posterior = propagated
                natural = propagated.natural

        # τ and ν for a density with a weight of 1: 2 × copies × rows.
        units = np.nan_to_num(natural[:, 0] / sites.powers).reshape(2, sites.copies, -1)[..., places]
        held = np.stack([rows.values, rows.failures]) if sites.copies == 2 else 1.0
        precisions, pulls = (units * held).sum(axis=1) * (rows.weights_or_one if rows.frequencies is None else 1)
        largest = (LARGEST_SD * problem.bend) ** 2
        centres = posterior.linear[0, places]
        self._centres = modes + centres - at.linear[0, places]  # The engine's η has another origin in an ordinal model.
        spreads = posterior.leverages[0, places].clip(0) + np.nan_to_num(of_coefficients).clip(0, largest)
        # Rounding or sampling can take the share of the precision that the other rows leave to zero, or below.
        left = np.maximum(1 - precisions * spreads, 1e-14)
        self.variances = np.minimum(spreads / left, largest + 2 * row_variances(at)[places])
        self.means = self._centres - self.variances * (pulls - precisions * centres)
        self._sds = np.sqrt(np.minimum(spreads, self.variances))
        self._is_narrow = self.variances * np.maximum(precisions, problem.bend**-2) < NARROW

    def summarised(self, summary: Summary, count: int) -> Floats:
        """A summary's `count` numbers for each row (count × rows)."""
        found = np.empty((count, len(self.rows)))
        for is_narrow in (True, False):
            indices = np.flatnonzero(self._is_narrow == is_narrow)
            for run in runs(len(indices), costs.SMALL_PANEL // 4):
                chosen = indices[run]
                normal, weights = _PLAIN_RULE if is_narrow else self._rule_by_pieces(chosen)
                linear = self.means[chosen] + normal * np.sqrt(self.variances[chosen])
                is_valid = self._problem.is_valid(linear)
                weights = weights * is_valid + 1e-300
                linear = np.where(is_valid, linear, self._centres[chosen])
                weights /= weights.sum(axis=0)
                summaries = (chance * summary(rows.take(chosen), linear, weights) for chance, rows in self._variants)
                found[:, chosen] = sum(summaries)
        return found

    def _rule_by_pieces(self, chosen: Indices) -> tuple[Floats, Floats]:
        """Nodes for a standard normal, and their weights: both nodes × the chosen rows."""
        cuts = self._centres[chosen] + CUTS[:, None] * self._sds[chosen]
        cuts = ((cuts - self.means[chosen]) / np.sqrt(self.variances[chosen])).clip(-FARTHEST, FARTHEST)
        nodes = []
        weights = []
        for low, high in pairwise(cuts):
            nodes.append((low + high + _PIECE_NODES[:, None] * (high - low)) / 2)
            densities = _PIECE_WEIGHTS[:, None] * np.exp(-(nodes[-1] ** 2) / 2)
            mass = np.where(low > 0, special.ndtr(-low) - special.ndtr(-high), special.ndtr(high) - special.ndtr(low))
            weights.append(densities * mass / densities.sum(axis=0))
        return np.concatenate(nodes), np.concatenate(weights)
