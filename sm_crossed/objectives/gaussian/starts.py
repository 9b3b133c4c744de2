"""Where to start: near an optimum, to save Newton steps, and elsewhere if it may not be the best."""

import numpy as np

from ...algebra.pattern import ScaledTerm
from ...covariance import OneCorrelation, Unstructured, spectrum
from ...support.arrays import Floats
from ...support.blocks import diagonal, eigen
from .likelihood import Likelihood
from .problem import Problem, Responses

# A leap changes no variance by more than this factor.
MOST_CHANGE = 10
# A landing keeps this share of each variance's sampling noise, since Newton's method is slow to leave a zero.
CLEARANCE = 0.003
# After a leap that gains this much deviance, the optimum is seldom near enough for Newton's method.
LONG_LEAP = 1000
# With fewer levels than this beyond its size, a term may have several modes.
FEW_LEVELS = 10
MOST_STARTS = 32
# The least eigenvalue of the scaled Z′Z/n, for columns that are not nearly collinear.
COLLINEAR = 0.01


def rough_start(problem: Problem, responses: Responses) -> Floats:
    """The spread of each factor's level means, as if no other factor were there. A start is safer too high."""
    squares = np.zeros((len(responses.gram), problem.pattern.width, problem.pattern.width))
    for stage, sums in zip(problem.pattern.plan.stages, responses.with_effects, strict=True):
        own = sums[..., -1:]
        stage.add_level_sums(squares, own, own)
    scales = (problem.squared_sizes * responses.gram[:, -1:, -1] / problem.rows) ** -0.5
    spread = 2 * squares * scales[:, None] * scales[..., None]
    return problem.pattern.inside(spread)


def _with_few_levels(problem: Problem) -> list[ScaledTerm]:
    return [
        t for t in problem.pattern.terms if problem.effective_levels[t.columns].min() < FEW_LEVELS + t.structure.size
    ]


def may_have_branches(problem: Problem) -> bool:
    """Whether a profile is worth searching from several starts. Away from the optimum, modes arise more easily."""
    if problem.batch_size < MOST_STARTS:
        return False
    unequal = any(
        isinstance(t.structure, OneCorrelation) and not t.structure.homogeneous for t in problem.pattern.terms
    )
    return unequal or (problem.pattern.width > 1 and bool(_with_few_levels(problem)))


def scattered_starts(problem: Problem, count: int) -> Floats:
    """One Σ near zero, one large, and the rest of random sizes and directions: always the same ones."""
    random = np.random.default_rng(0)
    sds = 10 ** random.uniform(-1.7, 1, (count, problem.pattern.width, 1))
    sds[0], sds[1] = 1e-3, 3
    roots = random.normal(size=(count, problem.pattern.width, problem.pattern.width)) * sds / problem.pattern.width**0.5
    return problem.pattern.inside(roots @ roots.mT, 1e-4)


def other_starts(problem: Problem, optimum: Floats) -> Floats:
    """Starts from which to look for a better optimum; none unless there is reason to doubt this one.

    With few levels, or a few dominant ones, there can be one mode inside and one at zero. Equal levels rule that out.
    """
    few, evenness = _with_few_levels(problem), problem.effective_levels / problem.pattern.levels
    if problem.batch_size < MOST_STARTS:  # Each start costs a fit here, so it takes more to warrant them.
        doubtful = [term for term in few if evenness[term.columns].min() < 0.5]
    else:
        doubtful = list(problem.pattern.terms) if few and evenness.min() < 1 - 1e-9 else []
    doubtful += [term for term in problem.pattern.terms if _is_confined(term, optimum[:, term.columns, term.columns])]
    if not doubtful:
        return optimum[:0]
    count = min(4 + 4 * problem.pattern.width, MOST_STARTS, max(problem.batch_size, 2))
    scattered = scattered_starts(problem, count)
    starts = np.repeat(optimum, count, axis=0)
    for term in doubtful:
        # Nearly collinear columns need large variances that nearly cancel.
        stretch = max(np.linalg.eigvalsh(term.gram)[0], 1e-10) ** -(np.arange(count) % 3 / 2)
        starts[:, term.columns, term.columns] = stretch[:, None, None] * scattered[:, term.columns, term.columns]
    return starts


def _is_confined(term: ScaledTerm, block: Floats) -> bool:
    """Whether a structure may be trapping the search: its columns are nearly collinear, or a zero hides its ρ."""
    if isinstance(term.structure, Unstructured) or term.structure.size == 1:
        return False
    hidden = isinstance(term.structure, OneCorrelation) and spectrum(block)[1].min() ** 2 < 1e-6 * term.noise
    return hidden or eigen(term.gram[None])[0].min() < COLLINEAR


def is_worth_another_leap(at: Likelihood, last_gain: float) -> bool:
    """After a long leap that met no boundary, or if some effects vary more than twice as much as Σ predicts."""
    if last_gain > LONG_LEAP and all(
        (at.sds[:, term.columns] ** 2 > 1.01 * CLEARANCE * term.noise).all() for term in at.problem.pattern.terms
    ):
        return True
    return bool(((at.covariance_gradient + at.traces).diagonal(0, 1, 2).min(axis=1) < -1e-6).all())


def leap(at: Likelihood) -> Floats:
    """A step of average information, taken in the precisions of the level means and of the rows.

    In a balanced one-way design that lands on the optimum from anywhere.
    """
    information, gradient = (
        at.average_information(),
        np.zeros((len(at.covariance), at.problem.pattern.parameter_count + 1, 1)),
    )
    gradient[:, :-1, 0] = at.slopes(at.covariance_gradient)
    diagonal(information)[...] *= 1 + 1e-10
    diagonal(information)[:, :-1] += 1e-6 / at.step_scale**2
    step = np.linalg.solve(information, -gradient)[..., 0]
    change = np.einsum("bs,bsij->bij", step[:, :-1] / np.maximum(1 - step[:, -1:], 0.1), at.directions)

    def landing(term: ScaledTerm, block: Floats) -> Floats:
        noise = term.noise * term.structure.identity
        axes, sds = spectrum(block + noise)
        whitening = axes / sds[:, None]
        shares, turns = eigen(whitening.mT @ change[:, term.columns, term.columns] @ whitening)
        root = axes * sds[:, None] @ turns
        total = root / np.clip(1 - shares, 1 / MOST_CHANGE, MOST_CHANGE)[:, None] @ root.mT
        return term.structure.inside(total - noise, CLEARANCE * term.noise)

    return at.problem.pattern.by_term(at.covariance, landing)
