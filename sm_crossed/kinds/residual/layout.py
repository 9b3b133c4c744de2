"""Which parameters the residuals have, from the formulas and the visits that the data hold."""

from functools import cached_property
from typing import Any

import numpy as np

from ...covariance import STRUCTURES, Structure, Unstructured, structure_named
from ...covariance.residual import SERIAL, STEP_TOLERANCE, Exchangeable, Serial, serial_named
from ...covariance.stationary import CompoundSymmetric
from ...design import Design
from ...design.tables.values import level_text
from ...design.terms.times import Residual
from ...support import DataError, Indices, Mask, limits, record
from .correlation import Correlation, KnownCorrelation, Occasions
from .problem import NUGGET
from .series import ClusterCorrelation, SeriesCorrelation
from .visits import VisitMatrices

# So many arrays of visits × visits, for each subject and for each parameter, are alive at the peak of a step.
GRID_COPIES = 6


@record
class ResidualLayout:
    """Residuals have a `structure` of matrices, a `serial` correlation, or neither.

    `columns` (visits,) has each visit's place in a matrix, or among a series' SDs. It is -1 for one with no rows.
    Visits that are alike are all at 0.
    """

    residual: Residual | None = None
    columns: Indices | None = None
    structure: Structure | None = None
    serial: Serial | None = None

    @property
    def groups(self) -> int:
        return len(self.group_names)

    @cached_property
    def group_names(self) -> list[str]:
        by = self.residual.by if self.residual else None
        return [""] if by is None else [str(label) for label in by.labels]

    @cached_property
    def size(self) -> int:
        if self.structure:
            return self.structure.size
        return 0 if self.columns is None else int(self.columns.max()) + 1

    @cached_property
    def names(self) -> list[str]:
        """The visit at each place. A gap in a matrix has no name, and nor have visits that are alike."""
        names = [""] * self.size
        if self.residual is not None and self.columns is not None and not self.has_alike_visits:
            for label, column in zip(self.residual.visits, self.columns, strict=True):
                if column >= 0:
                    names[column] = _visit_name(label, self.residual)
        return names

    @property
    def has_alike_visits(self) -> bool:
        """Whether no parameter belongs to a visit or to a lag, so that any new time has its covariances."""
        return self.structure is None and self.columns is not None and not self.columns.any()

    @property
    def is_exchangeable(self) -> bool:
        """Whether visits only tell a subject's rows apart."""
        return isinstance(self.serial, Exchangeable)

    def occasions_of(self, design: Design) -> Occasions:
        """For the fit's own design, or one that was made from some of its rows."""
        rows = design.residual
        theirs = design.recipe.residual
        if rows is None or theirs is None or self.residual is None or self.columns is None:
            return Occasions.unrelated(len(design))
        visits = rows.visits
        groups = rows.by
        if theirs is not self.residual:
            visits = self.residual.visits.get_indexer(theirs.visits)[visits]
            if theirs.by is not None and self.residual.by is not None:
                groups = self.residual.by.labels.get_indexer(theirs.by.labels)[groups]
        return Occasions(rows.ids, groups, self.columns[visits], self.residual.times[visits], np.ones(len(design)))

    def correlation_on(self, design: Design) -> Correlation:
        occasions = self.occasions_of(design)
        known = design.sampling_correlation
        return self.correlation(occasions) if known is None else KnownCorrelation(occasions, known, design.index)

    def correlation(self, occasions: Occasions) -> Correlation:
        if self.structure:
            return VisitMatrices(occasions, self.structure, self.groups)
        if self.serial:
            kind = ClusterCorrelation if self.is_exchangeable else SeriesCorrelation
            return kind(occasions, self.serial, self.groups)
        return Correlation(occasions)

    def variance_codes(self, occasions: Occasions) -> Indices:
        """Which of the structure's variances each row has."""
        if self.structure is None:
            return occasions.groups * self.size + occasions.visits
        owners = self.structure.variance_of_column
        return occasions.groups * len(owners) + owners.argmax(axis=0)[occasions.visits]


def layout_of(design: Design) -> tuple[ResidualLayout, Correlation]:
    """With the correlation on the design's rows. Refuses a structure with a parameter that no rows inform."""
    residual = design.recipe.residual
    if residual is None or design.residual is None:
        return ResidualLayout(), ResidualLayout().correlation_on(design)
    seen = np.bincount(design.residual.visits, minlength=len(residual.visits)) > 0
    if (residual.structure in SERIAL or _is_exchangeable(residual)) and seen.sum() > 1:
        return _series(design, residual, seen)
    return _matrices(design, residual, seen)


def _visit_name(label: Any, residual: Residual) -> str:
    if residual.units:
        return level_text(label)
    return f"{label:.15g}" if residual.is_numeric else str(label)


def _is_exchangeable(residual: Residual) -> bool:
    return residual.homogeneous and residual.structure == CompoundSymmetric.name


def _ranks(seen: Mask) -> Indices:
    return np.where(seen, np.cumsum(seen) - 1, -1)


def _series(design: Design, residual: Residual, seen: Mask) -> tuple[ResidualLayout, Correlation]:
    columns = np.zeros(len(seen), dtype=int) if residual.homogeneous else _ranks(seen)
    occasions = ResidualLayout(residual, columns).occasions_of(design)
    distances = occasions.distances
    if _is_exchangeable(residual):
        serial: Serial = Exchangeable(int(occasions.sizes.max()), NUGGET if design.recipe.random_terms else 0.0)
    else:
        serial = serial_named(residual.structure, distances[distances > 0])
    layout = ResidualLayout(residual, columns, serial=serial)
    _check_count(layout.groups * (layout.size + 1), residual)
    counts = np.bincount(layout.variance_codes(occasions), minlength=layout.groups * layout.size)
    _check_visits_seen(layout, counts.reshape(layout.groups, layout.size) > 0)
    repeats = np.bincount(occasions.groups[occasions.order], distances > 0, layout.groups)
    if not repeats.all():
        raise DataError(
            f"{residual} cannot estimate a correlation{_within(layout, repeats.argmin())}: "
            f"no {residual.ids.name} has two rows."
        )
    return layout, layout.correlation(occasions)


def _matrices(design: Design, residual: Residual, seen: Mask) -> tuple[ResidualLayout, Correlation]:
    assert design.residual is not None
    # One visit has a variance and no correlation, whatever the structure.
    kind = STRUCTURES[residual.structure] if seen.sum() > 1 else Unstructured
    columns = _steps(residual, seen) if kind.is_ordered else _ranks(seen)
    size = int(columns.max()) + 1
    # Counted roughly, since a structure of a wrong size can be too large to build.
    correlations = size * (size - 1) // 2 if kind.is_free else size - 1 if kind.is_ordered else 1
    count = (len(residual.by) if residual.by else 1) * (correlations + (1 if residual.homogeneous else size))
    _check_count(count, residual)
    advice = f"{residual} has {size:,} visits. For long series, or for times that vary, use ar1() or ou()."
    limits.require_memory(GRID_COPIES * float(len(residual.ids) + count) * size**2, advice)
    owners = None
    if size > seen.sum() and not residual.homogeneous:
        # A gap has no variance to estimate, so it shares that of the first visit.
        names = ResidualLayout(residual, columns).names
        owners = tuple(name or names[0] for name in names)
    structure = structure_named(residual.structure, size, residual.homogeneous, owners)
    layout = ResidualLayout(residual, columns, structure)
    correlation = layout.correlation(layout.occasions_of(design))
    assert isinstance(correlation, VisitMatrices)
    together = correlation.pair_counts() > 0
    share_a_variance = structure.variance_of_column.T @ structure.variance_of_column
    _check_visits_seen(layout, together.diagonal(0, 1, 2) @ share_a_variance > 0)
    _check_pairs_seen(layout, structure, together)
    return layout, correlation


def _steps(residual: Residual, seen: Mask) -> Indices:
    """Each visit's place on an even grid from the first visit to the last."""
    elapsed = residual.times - residual.times[seen][0]
    steps = np.rint(elapsed).astype(int)
    if abs(elapsed - steps)[seen].max() > STEP_TOLERANCE:
        raise DataError(f"{residual} needs times that are whole steps apart. Use ou() for continuous time.")
    if residual.is_numeric:
        steps //= np.gcd.reduce(steps[seen])
    return np.where(seen, steps, -1)


def _check_count(count: int, residual: Residual) -> None:
    advice = "Is its time a visit that subjects share? For long series, or for times that vary, use ar1() or ou()."
    limits.require_at_most(count, limits.COVARIANCE_PARAMETERS, str(residual), "variances and covariances", advice)


def _within(layout: ResidualLayout, group: int | np.integer) -> str:
    by = layout.residual.by if layout.residual else None
    return "" if by is None else f" where {by.name} is {layout.group_names[group]!r}"


def _check_visits_seen(layout: ResidualLayout, informed: Mask) -> None:
    """`informed` (groups × places) is whether any row has that place's variance."""
    if not informed.all():
        group, column = np.argwhere(~informed)[0]
        raise DataError(
            f"{layout.residual} cannot estimate the variance at {layout.names[column]!r}{_within(layout, group)}: "
            "no row has that visit. Leave the visit out, or leave out `by`."
        )


def _check_pairs_seen(layout: ResidualLayout, structure: Structure, together: Mask) -> None:
    assert layout.residual is not None
    entries = structure.correlation_entries
    informed = np.tensordot(1.0 * together, entries, ((1, 2), (1, 2))) > 0  # groups × correlations
    if not informed.all():
        group, correlation = np.argwhere(~informed)[0]
        pairs = [(layout.names[column], layout.names[row]) for row, column in np.argwhere(entries[correlation])]
        lacking = f"both {pairs[0][0]!r} and {pairs[0][1]!r}"
        advice = "Leave out or merge a visit, or use ar1(), ou() or cs()."
        if structure.is_ordered:
            lacking = f"two visits that are {correlation + 1} of its equal steps apart"
            advice = "Use ar1() or ou(), or count the visits as equally spaced, as in toep(factor(week) | id)."
        elif len(pairs) > 1:
            lacking = "two visits"
        raise DataError(
            f"{layout.residual} cannot estimate a correlation{_within(layout, group)}: "
            f"no {layout.residual.ids.name} has {lacking}. {advice}"
        )
