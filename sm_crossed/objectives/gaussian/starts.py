"""Where to start: near an optimum, to save Newton steps."""

import numpy as np

from ...covariance import spectrum
from ...optimise import search
from ...optimise.levels import effective_counts, level_grams
from ...optimise.space import Block
from ...support.blocks import diagonal, eigen, product
from ...support.types import Floats
from .likelihood import Likelihood
from .problem import LinearProblem, Responses

# A leap changes no variance by more than this factor.
MOST_CHANGE = 10
# A landing keeps this share of each variance's sampling noise, since Newton's method is slow to leave a zero.
CLEARANCE = 0.003
# After a leap that gains this much deviance, the optimum is seldom near enough for Newton's method.
LONG_LEAP = 1000


def rough_start(problem: LinearProblem, responses: Responses) -> Floats:
    """The spread of each factor's level means, as if no other factor were there. A start is safer too high."""
    pattern = problem.pattern
    sums = pattern.by_level([part[..., -1:] for part in responses.with_effects])
    squares = pattern.level_sums([product(own, own.mT) for own in sums])
    variance = responses.gram[:, -1:, -1] / problem.rows  # batch × 1
    # A column of zeros has no sums either.
    scales = np.maximum(problem.squared_sizes * variance, 1e-300) ** -0.5  # batch × width
    return problem.inside(2 * squares * scales[:, None] * scales[..., None])


def may_have_branches(problem: LinearProblem) -> bool:
    """Whether a profile is worth searching from several starts, which only a small model can afford."""
    if problem.batch_size < search.MOST_STARTS:
        return False
    pattern = problem.pattern
    counts = effective_counts(pattern, level_grams(pattern, problem.cross))
    return search.may_have_branches(problem.space, counts)


def is_worth_another_leap(at: Likelihood, last_gain: float) -> bool:
    """After a long leap that met no boundary, or if some effects vary more than twice as much as Σ predicts."""
    terms = at.problem.pattern.terms
    if last_gain > LONG_LEAP and all(
        (at.charts.sds[:, t.columns] ** 2 > 1.01 * CLEARANCE * t.noise).all() for t in terms
    ):
        return True
    # The gradient is the expected squared scores, which the determinants give, less the observed ones.
    room = (at.covariance_gradient + at.determinant_gradient).diagonal(0, 1, 2)
    return bool((room.min(axis=1) < -1e-6).all())


def leap(at: Likelihood) -> Floats:
    """The states after a step of average information, taken in the precisions of the level means and of the rows.

    In a balanced one-way design that lands on the optimum from anywhere.
    """
    information = at.average_information()  # In θ, then log σ².
    diagonal(information)[...] *= 1 + 1e-10
    diagonal(information)[:, :-1] += 1e-6 / at.charts.step_scale**2
    gradient = np.zeros(information.shape[:-1])
    gradient[:, :-1] = at.charts.slopes(at.covariance_gradient)
    step = np.linalg.solve(information, -gradient[..., None])[..., 0]
    row_precision = np.maximum(1 - step[:, -1:], 0.1)
    change = np.einsum("bs,bsij->bij", step[:, :-1] / row_precision, at.charts.directions)

    def landing(term: Block, block: Floats) -> Floats:
        # A level mean has the covariance block + noise. Each relative change s in it becomes 1 / (1 − s).
        noise = term.noise * term.structure.identity
        axes, sds = spectrum(block + noise)
        whitening = axes / sds[:, None]
        relative_changes, eigenvectors = eigen(whitening.mT @ change[:, term.columns, term.columns] @ whitening)
        root = (axes * sds[:, None]) @ eigenvectors
        inflation = 1 / np.clip(1 - relative_changes, 1 / MOST_CHANGE, MOST_CHANGE)
        total = (root * inflation[:, None]) @ root.mT
        return term.structure.inside(total - noise, CLEARANCE * term.noise)

    space = at.problem.space
    return space.by_block(space.states(at.covariance), landing)
