"""The numbers of a fit that do not depend on having its rows, and the one table of its parameters."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from scipy.linalg import solve_triangular

from ..algebra.pattern import Pattern
from ..covariance import Structure
from ..covariance.stationary import DecayingChain
from ..design import Design, GroupedTerm, times_term
from ..support import Floats, primed, record

# In a typical gap between a series' times, rates of decay beyond these are as good as none and as good as infinite.
RATES = (1e-6, 1e6)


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
    prior
        The one under which the estimates were found, if any. `deviance` leaves its penalties out.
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
    prior: str | None = None

    @classmethod
    def of(cls, design: Design, **found: Any) -> "Estimates":
        """What a kind of model has `found`, with what the design says."""
        found |= {"rows": len(design), "missing": design.rows.missing, "weightless": design.rows.weightless}
        counted = None if design.counts is None else int(design.counts.sum())
        return cls(transform=design.basis.transform, counted=counted, **found)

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
    for part, rows, root in zip(design.recipe.random_terms, design.random_rows, roots, strict=True):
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


Part = Literal["mean", "random", "residual", "dispersion", "zero_inflation", "hurdle", "shape", "thresholds", "nominal"]


@record
class Parameter:
    """One row of `confint()`, in the data's units.

    Attributes
    ----------
    name, label
        The name is unique in the table. A part's own table of coefficients shows the label instead.
    kind
        An "sd" cannot be negative, a "correlation" is at most 1, and a "coefficient" has no bounds.
    error
        A coefficient's standard error. For the other kinds, a rough one that starts the search along a profile:
        of log(SD + `noise`), or of the correlation.
    noise
        For an SD, the sampling SD of one level's effect; 0 for one that cannot vanish. For a correlation, the share
        of its range that the columns' own correlation leaves.
    place
        Where its kind of model finds it. For a random term: the term's position, and a row and a column.
    lowest, highest
        A correlation's lower bound; and where the profile of an SD, or of a rate, becomes level.
    pairs
        The pairs of SDs, by name, whose correlation it is. If one of each pair can be zero, it can be anything.
    """

    name: str
    part: Part
    kind: Literal["coefficient", "sd", "correlation"]
    estimate: float
    error: float
    place: tuple[int, ...] = ()
    noise: float = 0.0
    lowest: float = -1.0
    pairs: tuple[tuple[str, str], ...] = ()
    label: str = ""
    highest: float = np.inf


def mean_parameters(names: Sequence[str], estimates: Estimates) -> list[Parameter]:
    transform = estimates.transform
    values = transform @ estimates.coefficients
    errors = np.sqrt(np.vecdot(transform @ estimates.covariance, transform).clip(0))
    return [
        Parameter(name, "mean", "coefficient", float(values[column]), float(errors[column]), (column,), label=name)
        for column, name in enumerate(names)
    ]


def random_parameters(
    parts: Sequence[GroupedTerm], pattern: Pattern, covariances: Sequence[Floats], scale: float
) -> list[Parameter]:
    """Each term's SDs and correlations, named as lme4 names them. `scale` is a row's typical error variance."""
    found: list[Parameter] = []
    for position, (part, term, covariance) in enumerate(zip(parts, pattern.terms, covariances, strict=True)):
        if part.in_population_mean:  # A smooth's complexity is told by its edf.
            continue
        # The sampling covariance (size × size) of one level's effects.
        sampling = scale * term.noise * term.transform @ term.transform.T
        taken = [parameter.name for parameter in found]
        rows = structure_parameters(
            term.structure, part.names, part.grouping.name, covariance, sampling, len(term.places), taken
        )
        found += [replace(row, place=(position, *row.place)) for row in rows]
    return found


def structure_parameters(
    structure: Structure,
    columns: Sequence[str],
    group: str,
    covariance: Floats,
    sampling: Floats,
    levels: int,
    taken: Sequence[str] = (),
) -> list[Parameter]:
    """The rows of one structure, whose places are entries of its `covariance`. A name that is `taken` gains a prime."""
    own = structure.parameters(columns, covariance)
    names = primed([*taken, *(f"{entry.name}|{group}" for entry in own)])[len(taken) :]
    sd_of_column = {
        column: name
        for name, entry in zip(names, own, strict=True)
        for column in np.flatnonzero(entry.entries.diagonal())
    }
    rows = []
    for name, entry in zip(names, own, strict=True):
        row, column = place = entry.row, entry.column
        estimate = float(entry_values(covariance[None], row, column)[0])
        if entry.kind == "sd":
            rows.append(Parameter(name, "random", "sd", estimate, 0.7 / levels**0.5, place, sampling[row, row] ** 0.5))
            continue
        if isinstance(structure, DecayingChain):  # A rate is searched for as an SD is, on the scale of its log.
            rate = float(structure.reported(np.array(estimate)))
            slowest, fastest = np.array(RATES) / structure.step
            rows.append(Parameter(name, "random", "sd", rate, 3 / levels**0.5, place, slowest, highest=fastest))
            continue
        # Columns far from zero have a correlation near ±1 whatever the data say.
        room = 1 - sampling[row, column] ** 2 / (sampling[row, row] * sampling[column, column])
        error = max(1 - np.nan_to_num(estimate) ** 2, 0.2 * room) / levels**0.5
        pairs = tuple((sd_of_column[first], sd_of_column[second]) for first, second in np.argwhere(entry.entries))
        rows.append(Parameter(name, "random", "correlation", estimate, error, place, room, entry.bounds[0], pairs))
    return rows


def entry_values(covariances: Floats, row: int, column: int) -> Floats:
    """An SD, or a correlation if `row` is not `column`, of each of a batch. With a variance of zero that is NaN."""
    sds = np.sqrt(covariances.diagonal(0, 1, 2).clip(0))
    if row == column:
        return sds[:, row]
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.clip(covariances[:, row, column] / (sds[:, row] * sds[:, column]), -1, 1)


def random_values(parameters: Sequence[Parameter], pattern: Pattern, covariance: Floats) -> Floats:
    """The values (batch × parameters) of random terms' parameters, at a batch of the pattern's Σ in absolute units."""
    blocks = [term.transform @ covariance[:, term.columns, term.columns] @ term.transform.T for term in pattern.terms]
    values = np.empty((len(covariance), len(parameters)))
    for index, parameter in enumerate(parameters):
        position, row, column = parameter.place
        found = entry_values(blocks[position], row, column)
        values[:, index] = found if row == column else pattern.terms[position].structure.reported(found)
    return values
