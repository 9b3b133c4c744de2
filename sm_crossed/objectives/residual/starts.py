"""Where to start: moments of the residuals of a fit that takes them to be independent."""

import numpy as np

from ...support.types import Floats
from .problem import ResidualProblem

# The mean of log|z| for a standard normal z.
MEAN_LOG = -0.635
SCORING_STEPS = 3
# The least eigenvalue of a start's correlations. Predicted random effects take some directions out of the residuals.
LEAST_EIGENVALUE, LEAST_BESIDE_RANDOM = 0.02, 0.3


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
