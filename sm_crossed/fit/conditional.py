"""The variances and covariances of the random effects, given the response."""

import numpy as np
from scipy import sparse

from ..support.arrays import Floats
from .fitted import Fit
from .solve import threads_for

NUMBERS_PER_CHUNK = 2e6


def effect_rows(fit: Fit, position: int) -> sparse.csr_array:
    """A term's effects in the data's units as combinations of the engine's, with a level's rows together."""
    term = fit.problem.pattern.terms[position]
    levels, size = term.places.shape
    entries = np.tile(term.transform.ravel(), levels), np.repeat(term.places, size, axis=0).ravel()
    return sparse.csr_array(
        (*entries, np.arange(levels * size + 1) * size), (levels * size, fit.problem.pattern.random.shape[1])
    )


def conditional_products(fit: Fit, rows: sparse.csr_array, others: sparse.csr_array | None = None) -> Floats:
    """The covariance of each of `rows` with the same one of `others`, or with itself, given y and β."""
    elimination, stages = fit.likelihood.elimination, fit.problem.pattern.plan.stages
    size = int(NUMBERS_PER_CHUNK // sum(stage.size for stage in stages)) + 1
    totals = np.zeros(rows.shape[0])
    # Rows of one level of the largest factor share most of their work, if they are in one chunk.
    order = np.argsort(np.minimum.reduceat(rows.indices, rows.indptr[:-1]), kind="stable")
    with threads_for(fit.problem.pattern.plan):
        for start in range(0, len(totals), size):
            chunk = order[start : start + size]
            found = list(elimination.conditional_factors(rows[chunk]))
            paired = found if others is None else elimination.conditional_factors(others[chunk])
            totals[chunk] = sum(
                left.multiply(right).sum(axis=1) for (left, _), (_, right) in zip(found, paired, strict=True)
            )
    return fit.likelihood.scale[0] * totals


def conditional_variances(fit: Fit, position: int) -> Floats:
    variances = conditional_products(fit, effect_rows(fit, position)).reshape(fit.modes[position].shape)
    return np.where(fit.covariances[position].diagonal() > 0, variances, 0)
