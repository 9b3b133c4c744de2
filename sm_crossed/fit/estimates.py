"""The numbers of a fit that do not depend on having its rows."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import solve_triangular

from ..algebra.pattern import Pattern
from ..design.assembly import Design
from ..design.parts import times_term
from ..support.types import Floats, record


@record
class Estimates:
    """The same for every kind of model.

    Attributes
    ----------
    deviance, deviance_error
        Minus twice the log likelihood or the REML criterion, and the standard error that sampling leaves in it.
    scale
        σ², which the test of singularity measures variances against. It is 1 in a generalised model.
    coefficients, covariance, transform
        β (p,) and its covariance (p × p) for well-conditioned columns. The data's β is `transform` @ β.
    roots
        For each random term, a factor F of its covariance FF′, in the data's units.
    eigenvalues
        For each random term, those that the test of singularity reads.
    rows, missing, weightless
        How many rows were fitted, dropped for a missing value, and dropped for a weight of zero.
    converged, gain, steps
        The optimiser's certificate, the deviance that it could still gain, and its number of steps.
    counted
        How many rows the fitted ones stand for, if their weights are frequencies.
    unbounded
        The fixed effects, by column, whose likelihood rises without end. They have no Wald test.
    """

    reml: bool
    deviance: float
    scale: float
    coefficients: Floats
    covariance: Floats
    transform: Floats
    roots: tuple[Floats, ...]
    eigenvalues: tuple[Floats, ...]
    rows: int
    missing: int
    weightless: int
    converged: bool
    gain: float
    steps: int
    deviance_error: float = 0.0
    unbounded: tuple[int, ...] = ()
    counted: int | None = None

    @property
    def sample_size(self) -> int:
        return self.counted or self.rows


def roots_and_eigenvalues(
    pattern: Pattern, covariance: Floats, scale: float = 1.0
) -> tuple[tuple[Floats, ...], tuple[Floats, ...]]:
    """Those of `Estimates`, from the pattern's Σ (1 × width × width), which is relative to `scale`."""
    roots = []
    eigenvalues = []
    for term in pattern.terms:
        root = term.structure.root(covariance[:, term.columns, term.columns])[0]
        roots.append(scale**0.5 * term.transform @ root)
        eigenvalues.append(term.structure.eigenvalues(root, term.gram))
    return tuple(roots), tuple(eigenvalues)


def row_loadings(design: Design, roots: Sequence[Floats]) -> list[Floats]:
    """For each term, a matrix (rows × columns) whose rows' sums of squares are the variances of their effects."""
    found = []
    for part, rows, root in zip(design.recipe.parts, design.parts, roots, strict=True):
        known = part.grouping.relatedness
        found.append(times_term(rows.values, root) * (1 if known is None else np.sqrt(known.variances)[rows.codes]))
    return found


def pattern_covariance(pattern: Pattern, roots: Sequence[Floats], scale: float = 1.0) -> Floats:
    """The pattern's Σ (1 × width × width), relative to `scale`, from each term's root in the data's units."""
    covariance = np.zeros((1, pattern.width, pattern.width))
    for term, root in zip(pattern.terms, roots, strict=True):
        whitened = solve_triangular(term.transform, root)
        covariance[0, term.columns, term.columns] = whitened @ whitened.T / scale
    return covariance
