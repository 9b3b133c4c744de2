"""The conditional modes of the random effects, by Newton's method on the penalised deviance."""

from typing import NamedTuple

import numpy as np

from ...algebra.factorisation import Factorisation, factorise
from ...families import Derivatives, Outcomes
from ...optimise.space import Charts
from ...support.arrays import Floats, Mask
from ...support.record import record
from .problem import Problem

MOST_UPDATES = 60
MOST_HALVINGS = 12
# Steps are measured by the largest change in a row's η, in units of `Problem.bend`.
# The last one is not taken but allowed for, which leaves an error of its square in the deviance.
TIGHT = 1e-5
LOOSE = 0.1
# So short a step needs no line search.
SAFE = 0.2
# An old factorisation serves while each step is at most this share of the last.
CONTRACTION = 0.4


@record
class Modes:
    """The rows' `derivatives` and the `factorisation` are at `linear`, which is `remainder` short of the modes' η.

    The modes are `effects` = Σ · `scores`, both batch × effects × 1. Nothing holds for a member that is not `found`.
    """

    linear: Floats
    remainder: Floats
    scores: Floats
    effects: Floats
    derivatives: Derivatives
    factorisation: Factorisation
    found: Mask
    is_tight: bool


class _Step(NamedTuple):
    scores: Floats
    effects: Floats
    linear: Floats


def find_modes(
    problem: Problem, rows: Outcomes, charts: Charts, rest: Floats, guess: Floats, is_rough: bool = False
) -> Modes:
    """Start from any valid η, `guess` (batch × rows), whether or not some effects would give it.

    With `is_rough`, modes that lie far from the guess are found less precisely: the parameters are still moving.
    """
    family = problem.family
    own = problem.own(rest)
    linear = guess
    gap = guess - problem.fixed_part(rest)  # What the effects do not yet give of η.
    scores = effects = np.zeros((len(rest), problem.pattern.effects, 1))
    alive = np.ones(len(rest), dtype=bool)
    derivatives = family.derivatives(rows, linear, own, 2)
    tolerance = np.full(len(rest), TIGHT / 1000 if problem.barrier else TIGHT)
    last_size = np.inf
    is_complete = False
    is_fresh = True
    for count in range(MOST_UPDATES):
        if is_fresh:
            factorisation = None  # It may fill much of the memory: never hold two.
            factorisation, weights, is_definite = _factorise(problem, charts, -derivatives[2])
        step = _newton_step(problem, charts, factorisation, derivatives[1] + weights * gap, scores, gap)
        sizes = abs(step.linear).max(axis=1) / problem.bend
        alive &= np.isfinite(sizes)
        if is_rough and count == 0 and not problem.barrier:
            tolerance = np.clip(0.3 * sizes, TIGHT, LOOSE)
        is_open = alive & (sizes > tolerance)
        if count == MOST_UPDATES - 1 or (is_fresh and not is_open.any()):
            break
        size = sizes.max(initial=0, where=alive)
        is_fresh = not (problem.reuses_factorisations and is_open.any() and size < CONTRACTION * last_size)
        last_size = size
        is_complete = is_fresh and bool((sizes**2 < 3 * tolerance)[alive].all())
        orders = (4, 2) if is_complete else (2, 0)
        shares = np.ones((len(rest), 1))
        for _ in range(MOST_HALVINGS):
            trial = family.derivatives(rows, linear + shares * step.linear, own, *orders)
            is_bad = alive & _overshoots(derivatives, trial, step, shares[:, 0], sizes)
            if not is_bad.any():
                break
            shares[is_bad] /= 2
            is_fresh = True
        else:
            alive &= ~is_bad
        derivatives = trial
        linear = linear + shares * step.linear
        gap = gap * (1 - shares)
        scores = scores + shares[..., None] * step.scores
        effects = effects + shares[..., None] * step.effects
    if not is_complete:
        derivatives = family.derivatives(rows, linear, own, 4, 2)
    found = alive & ~is_open & is_definite & is_fresh
    is_tight = bool((sizes <= TIGHT)[alive].all())
    scores = scores + step.scores
    return Modes(linear, step.linear, scores, effects + step.effects, derivatives, factorisation, found, is_tight)


def _factorise(problem: Problem, charts: Charts, weights: Floats) -> tuple[Factorisation, Floats, Mask | bool]:
    """Where negative weights leave the curvature indefinite, their sizes give a step that still descends."""
    factorisation = factorise(problem.pattern, problem.maps.cross_products(weights), charts.axes, charts.sds)
    if problem.family.is_log_concave:
        return factorisation, weights, True
    is_definite = np.isfinite(factorisation.log_determinant)
    if not is_definite.all():
        weights = np.where(is_definite[:, None], weights, abs(weights))
        factorisation = factorise(problem.pattern, problem.maps.cross_products(weights), charts.axes, charts.sds)
    return factorisation, weights, is_definite


def _newton_step(
    problem: Problem, charts: Charts, factorisation: Factorisation, working: Floats, scores: Floats, gap: Floats
) -> _Step:
    change, effects = problem.solve(factorisation, charts, problem.effect_sums(working[..., None]) - scores)
    return _Step(change, effects, problem.random_part(effects)[..., 0] - gap)


def _overshoots(here: Derivatives, trial: Derivatives, step: _Step, shares: Floats, sizes: Floats) -> Mask:
    """Whether a share of the step leaves the valid means, or meets so much more curvature that it gains nothing."""
    change = (trial[0] - here[0]).sum(axis=1)
    if sizes.max() < SAFE:
        return ~np.isfinite(change)
    shortfall = shares * np.vecdot(here[1], step.linear) - change
    from_rows = np.vecdot(abs(here[2]), step.linear**2)
    from_penalty = np.vecdot(step.scores[..., 0], step.effects[..., 0])
    allowed = shares * (0.9 * from_rows + (0.9 - shares / 2) * from_penalty)
    return ~np.isfinite(change) | ((sizes >= SAFE) & (shortfall > allowed + 1e-9))
