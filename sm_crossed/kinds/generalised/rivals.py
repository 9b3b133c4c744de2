"""Under long-tailed errors a level's effects can have several modes. These functions climb to the highest.

A level can side with some of its rows and call the others outliers, or call them all outliers and stay near zero.
"""

import numpy as np

from ...families import Derivatives, Outcomes
from ...support.types import Floats, Indices
from .problem import GeneralisedProblem

# A level is examined if this share of its rows are outliers, or if its effects are this many SDs from zero.
OUTLYING_SHARE = 0.2
FAR_SDS = 2.0
ROWS_TRIED = 4
CLIMBS = 6
LEAST_GAIN = 1e-6


def climbing_weights(problem: GeneralisedProblem, rows: Outcomes, linear: Floats, found: Derivatives) -> Floats:
    """Those of iteratively reweighted least squares: each row's score over its residual."""
    errors = problem.family.start_eta(rows) - linear
    return abs(np.where(abs(errors) > 1e-6 * problem.bend, found[1] / errors, found[2]))


def higher_start(
    problem: GeneralisedProblem, rows: Outcomes, own: Floats, covariance: Floats, linear: Floats, effects: Floats
) -> Floats:
    """For one search that ended at `effects` and η (rows,): an η at which the joint density is higher, or the same."""
    random = problem.pattern.random
    is_outlier = problem.family.derivatives(rows, linear, own, 2)[2] > 0
    for term in problem.pattern.terms:
        width = term.places.shape[1]
        entries = np.flatnonzero(np.isin(random.indices, term.places, kind="table"))
        if term.relation or len(entries) != len(rows) * width:
            continue
        places, values = random.indices[entries].reshape(-1, width), random.data[entries].reshape(-1, width)
        pulled = values @ covariance[term.columns, term.columns]
        variances = np.vecdot(pulled, values)
        present = np.vecdot(values, effects[places])
        level = places[:, 0]
        is_suspect = np.bincount(level, is_outlier - OUTLYING_SHARE) >= 0
        is_suspect[level[present**2 > FAR_SDS**2 * variances]] = True
        chosen = np.flatnonzero(is_suspect[level] & (variances > 0))
        if not len(chosen):
            continue
        chosen = chosen[np.lexsort((~is_outlier[chosen], level[chosen]))]
        starts = np.unique(level[chosen], return_index=True)[1]
        arrays = (each[chosen] for each in (linear, values, pulled, present))
        moves = _best_moves(problem, rows.take(chosen), own, starts, *arrays)
        if moves.any():  # One term at a time, since two could each make up for the same rows.
            return linear + np.bincount(chosen, moves, len(rows))
    return linear


def _best_moves(
    problem: GeneralisedProblem,
    rows: Outcomes,
    own: Floats,
    starts: Indices,
    linear: Floats,
    values: Floats,
    pulled: Floats,
    present: Floats,
) -> Floats:
    """The changes in η, for rows in order of level, with each level's outliers first and its first row in `starts`.

    `values` has each row's z, `pulled` Σz and `present` z′b. A try moves one row's η by `shift` at the least cost to
    the prior, starting from that row's response or from no effect, and climbs by iteratively reweighted least squares.
    """
    family = problem.family
    sizes = np.diff(starts, append=len(rows))
    tried = starts + np.append(0, np.arange(ROWS_TRIED))[:, None] % sizes  # tries × levels
    variances = np.vecdot(pulled, values)[tried]
    along = np.vecdot((pulled[tried] / variances[..., None]).repeat(sizes, axis=1), values)  # tries × rows
    errors = family.start_eta(rows) - linear
    shift = np.vstack([-present[tried[:1]], errors[tried[1:]]])
    for _ in range(CLIMBS):
        moves = along * shift.repeat(sizes, axis=1)
        found = family.derivatives(rows, linear + moves, own, 2)
        weights = climbing_weights(problem, rows, linear + moves, found)
        slope = np.add.reduceat(found[1] * along, starts, axis=1) - (present[tried] + shift) / variances
        shift = shift + slope / (np.add.reduceat(weights * along**2, starts, axis=1) + 1 / variances)
    moves = along * shift.repeat(sizes, axis=1)
    changes = family.log_density(rows, linear + moves, own) - family.log_density(rows, linear, own)
    gains = np.add.reduceat(changes, starts, axis=1) - shift * (present[tried] + shift / 2) / variances
    gains = np.where((gains > LEAST_GAIN) & (abs(shift) > 0.1 * problem.bend), gains, 0)
    best = gains.argmax(axis=0).repeat(sizes)
    return moves[best, np.arange(len(rows))] * (gains.max(axis=0) > 0).repeat(sizes)
