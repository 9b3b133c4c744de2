"""What the response says about the random effects: their modes, and their variances given it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy import sparse

from ..algebra.factorisation import Factorisation
from ..algebra.pattern import Pattern
from ..design.parts import times_term
from ..support.types import Floats, Indices, record
from .solve import threads_for


@record
class Posterior:
    """Given the response and β, the pattern's effects have the mean `modes` and the covariance `scale` × K.

    K = (Σ⁻¹ + Z′WZ)⁻¹ comes from `factorisation`. `fixed_response` (effects × p) is K Z′WX, for the columns of
    `Estimates.coefficients`: how far the modes fall when one of those rises by 1.
    """

    pattern: Pattern
    factorisation: Factorisation
    scale: float
    modes: Floats
    fixed_response: Floats

    def term_modes(self) -> list[Floats]:
        """Each term's modes (levels × columns), in the data's units."""
        return [self.modes[term.places] @ term.effect_transform.T for term in self.pattern.terms]

    def effect_rows(self, position: int) -> sparse.csr_array:
        """A term's effects in the data's units, as combinations of the pattern's. A level's rows are together."""
        return self.pattern.effect_rows(position)

    def design_rows(self, terms: Mapping[int, tuple[Indices, Floats]], count: int) -> sparse.csr_array:
        """Z for `count` rows, from the level codes and columns of some terms. A negative code has no effect."""
        places = []
        values = []
        for position, (codes, columns) in terms.items():
            term = self.pattern.terms[position]
            places.append(term.places[np.maximum(codes, 0)].reshape(count, codes.shape[1] * term.places.shape[1]))
            values.append(np.nan_to_num(times_term(columns, term.effect_transform)) * (codes >= 0))
        indices = np.hstack(places)
        pointers = np.arange(count + 1) * indices.shape[1]
        return sparse.csr_array((np.hstack(values).ravel(), indices.ravel(), pointers), (count, self.pattern.effects))

    def covariances(self, rows: sparse.csr_array, others: sparse.csr_array | None = None) -> Floats:
        """The covariance of each of `rows` with the same one of `others`, or with itself."""
        with threads_for(self.pattern.plan):
            return self.scale * self.factorisation.conditional_products(rows, others)

    def covariance_blocks(self, rows: sparse.csr_array, sizes: Sequence[int]) -> Iterator[Floats]:
        """The covariance matrix of each run of `rows`, for runs of these `sizes`."""
        return (self.scale * block for block in self.factorisation.conditional_blocks(rows, sizes))

    def variances(self, position: int) -> Floats:
        """Those of a term's effects (levels × columns)."""
        return self.covariances(self.effect_rows(position)).reshape(self.pattern.terms[position].places.shape)
