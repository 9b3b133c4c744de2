"""What the response says about a fit's smooths: their coefficients' posterior, and their effective df.

Each effect is measured in its prior SD. With V the effects' posterior covariance, the edf are then the diagonal of
I − V, and the edf that allow for smoothing bias that of I − V² (Wood 2017, section 6.1.2).
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from ..algebra.series import SeriesRelation
from ..support import Floats, record
from .effects import Posterior, threads_for
from .uncertainty import Uncertainty

# An SD under this share of its sampling noise has no edf to speak of, and rounding would give it some.
LEAST_SD = 1e-5


@record
class Smoothing:
    """Some combinations of the effects: those of the smooths of the population's mean, or those in marginal means.

    `modes` (m,) have the `covariance` (m × m) given β, and fall by `response` (m × k) as each coefficient rises.
    """

    modes: Floats
    covariance: Floats
    response: Floats

    @classmethod
    def of(cls, posterior: Posterior, rows: sparse.csr_array, width: int) -> "Smoothing":
        (covariance,) = posterior.covariance_blocks(rows, [rows.shape[0]])
        return cls(rows @ posterior.modes, covariance, posterior.response(rows, width))

    def joined(self, uncertainty: Uncertainty, are_smooths: bool = True) -> Uncertainty:
        """With these effects after the coefficients. Beside smooths, a function keeps the df of its part in those."""
        with_coefficients = -self.response @ uncertainty.covariance
        among = self.covariance - with_coefficients @ self.response.T
        return uncertainty.extended(self.modes, with_coefficients, among, are_smooths)


@record
class StandardEffects:
    """All of a fit's effects, as independent standard normals a priori.

    `roots` are those of the terms' covariances, and `covariance` is that of the coefficients.
    """

    posterior: Posterior
    roots: Sequence[Floats]
    covariance: Floats

    @cached_property
    def _whitenings(self) -> list[Floats]:
        """For each term, what standardises one level's effects in the pattern's units (rank × size)."""
        found = []
        for term, root in zip(self.posterior.pattern.terms, self.roots, strict=True):
            axes, sds, _ = np.linalg.svd(np.linalg.solve(term.transform, root)[: term.size], full_matrices=False)
            varies = sds > LEAST_SD * np.sqrt(term.noise * self.posterior.scale)
            found.append((axes[:, varies] / sds[varies]).T)
        return found

    @cached_property
    def by_term(self) -> list[sparse.csr_array]:
        """Each term's, as combinations of the pattern's effects. A level's are together."""
        pattern = self.posterior.pattern
        found = []
        for term, root, whitening in zip(pattern.terms, self.roots, self._whitenings, strict=True):
            levels = term.relation.at(root @ root.T).whitening if term.relation else sparse.eye_array(len(term.places))
            own = sparse.eye_array(pattern.effects, format="csr")[term.used_places.ravel()]
            found.append(sparse.csr_array(sparse.kron(levels, whitening) @ own))
        return found

    @cached_property
    def _every(self) -> sparse.csr_array:
        return sparse.vstack(self.by_term, format="csr")

    def edf(self, position: int) -> float:
        rows = self.by_term[position]
        response = self.posterior.response(rows, len(self.covariance))
        variances = self.posterior.covariances(rows) + np.vecdot(response @ self.covariance, response)
        return max(float((1 - variances).sum()), 0.0)

    def _times_covariance(self, vectors: Floats) -> Floats:
        """V times some vectors (effects × columns)."""
        if not vectors.size:
            return vectors
        posterior = self.posterior
        with threads_for(posterior.pattern.plan):
            given = posterior.scale * self._every @ posterior.factorisation.modes((self._every.T @ vectors)[None])[0]
        response = posterior.response(self._every, len(self.covariance))
        return given + response @ (self.covariance @ (response.T @ vectors))

    def of_smooth(self, position: int) -> tuple[Floats, Floats, float]:
        """A term of one level: its modes, its block of V, and its edf that allow for smoothing bias."""
        first, count = sum(rows.shape[0] for rows in self.by_term[:position]), self.by_term[position].shape[0]
        columns = self._times_covariance(np.eye(self._every.shape[0], count, -first))
        modes = self.by_term[position] @ self.posterior.modes
        return modes, columns[first : first + count], max(count - float((columns**2).sum()), 0.0)

    def edf_of_variances(self, changes: Sequence[Floats]) -> float:
        """What the errors in the variances add to the edf, to the first order (Wood, Pya and Säfken 2016).

        `changes` has those of each term's covariance along independent errors (errors × size × size).
        """
        pulls = []
        terms = zip(self.posterior.pattern.terms, self._whitenings, self.by_term, self.roots, changes, strict=True)
        for term, whitening, rows, root, change in terms:
            if isinstance(term.relation, SeriesRelation):
                own = rows[:, term.places[:, 0]] / term.transform[0, 0]  # Standardises effects in the data's units.
                scores = own.T @ (rows @ self.posterior.modes)
                related = term.relation.at(root @ root.T).related(scores[:, None, None])[..., 0]
                pulls.append(own @ related @ change[:, 0].T)
                continue
            scaled = whitening @ np.linalg.inv(term.transform)
            modes = (rows @ self.posterior.modes).reshape(len(term.places), len(whitening))
            pulls.append((modes @ scaled @ change @ scaled.T).reshape(len(change), modes.size).T)
        moves = self._times_covariance(np.vstack(pulls))
        return float((moves * (np.vstack(pulls) - moves)).sum())
