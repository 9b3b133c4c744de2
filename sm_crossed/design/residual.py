"""Each row's place in a residual structure, and the checks that the data suit it."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ..covariance import kinds
from ..covariance.residual import STEP_TOLERANCE
from ..formula import ResidualTerm, term_name, variable_name
from ..support.errors import DataError, DataWarning, warn
from ..support.types import Floats, Indices
from .expressions.numeric import as_numeric
from .expressions.vectors import Memory
from .groupings import grouping_of
from .recipe import Residual, ResidualRows
from .rows import Rows
from .tables.checks import check_not_numbers_as_text, check_spelling
from .tables.labels import Labels, as_labels
from .tables.values import as_predictor
from .times import check_order, with_gaps

# The shortest gap may be so many steps, as a visit after 28 days is where another comes after 29.
MOST_STEPS_IN_A_GAP = 1000
# Such a step divides every gap to within this share of itself, which single precision allows.
EXACT = 1e-4
# Gaps within this share of equal steps were probably meant as those, as months that are timed in days are.
NEARLY_EQUAL = 0.1


def read_residual(term: ResidualTerm, rows: Rows) -> tuple[Residual, ResidualRows]:
    ids, id_codes = grouping_of(rows, term.group, term_name(term.group))
    by = None
    by_codes = np.zeros_like(id_codes)
    if term.by:
        by, by_codes = grouping_of(rows, term.by, term_name(term.by))
    visits, numbers, units = _visits(term, rows)
    times = np.arange(len(visits.levels), dtype=float) if numbers is None else numbers
    residual = Residual(term, ids, visits.levels, times, numbers is not None, by, units=units)
    places = ResidualRows(id_codes[:, 0], visits.codes, times[visits.codes], by_codes[:, 0])
    check_residual(residual, places)
    step = _common_step(residual, places)
    return replace(residual, times=times / step, step=step), replace(places, times=places.times / step)


def _visits(term: ResidualTerm, rows: Rows) -> tuple[Labels, Floats | None, str | None]:
    """Each row's visit, each visit's number (visits,) unless it is a level, and any units of dates or durations."""
    name = variable_name(term.time)
    found = rows.found[term.time]
    if not isinstance(found, Labels) and found.dtype.kind in "Mm":
        visits = as_labels(found)
        learned: Memory = {}
        return visits, as_numeric(learned, visits.levels), learned["units"]
    values = as_predictor(name, found)
    if not isinstance(values, Labels):
        if values.shape[1] > 1:
            raise DataError(f"The time in {term} must be one column, but {name} has {values.shape[1]}.")
        visits = as_labels(found)
        if not term.homogeneous:  # Each visit has a variance, so 0.1 * 3 and 0.3 must not pass for two.
            check_spelling(name, visits)
        return visits, visits.levels.to_numpy(float), None
    check_not_numbers_as_text(name, values)
    check_spelling(name, values)
    visits = values.without_unused()
    if kinds()[term.structure].is_ordered:
        visits = values if values.categorical else with_gaps(term.time, visits, rows)
        check_order(term.structure, name, visits)
    return visits, None, None


def check_residual(residual: Residual, rows: ResidualRows) -> None:
    _check_one_row_a_visit(residual, rows)
    if len(residual.ids) == len(rows.ids) and np.ptp(rows.visits):
        raise DataError(
            f"Each level of {residual.ids.name!r} has one row, so {residual} has no residuals to correlate. "
            "After the bar, name the factor whose levels are measured repeatedly."
        )
    _check_one_level_of_by(residual, rows)


def _check_one_row_a_visit(residual: Residual, rows: ResidualRows) -> None:
    repeated = pd.Index(rows.ids * len(residual.visits) + rows.visits).duplicated()
    if not repeated.any():
        return
    row = repeated.argmax()
    subject = _label(residual.ids.labels, rows.ids[row])
    visit = _label(residual.visits, rows.visits[row])
    raise DataError(
        f"{residual} needs at most one row for each {residual.ids.name} and {variable_name(residual.term.time)}, but "
        f"{subject} has two or more at {visit} (surplus rows in all: {repeated.sum():,}). Remove or average the "
        "duplicates. If ids repeat across sites or periods, write site:id after the bar."
    )


def _check_one_level_of_by(residual: Residual, rows: ResidualRows) -> None:
    if residual.by is None:
        return
    level_of_id = np.empty(len(residual.ids), dtype=int)
    level_of_id[rows.ids] = rows.by
    differs = level_of_id[rows.ids] != rows.by
    if differs.any():
        subject = _label(residual.ids.labels, rows.ids[differs.argmax()])
        raise DataError(
            f"In {residual}, {residual.by.name!r} must be constant within each {residual.ids.name}, but it varies "
            f"within {subject}. If ids repeat across its levels, write {residual.by.name}:{residual.ids.name} after "
            "the bar. For a variance that changes within subjects, use dispersion=."
        )


def _common_step(residual: Residual, rows: ResidualRows) -> float:
    """The longest step that divides every gap between an id's times. It is 1 for a structure that counts no steps."""
    kind = kinds()[residual.structure]
    gaps = rows.gaps
    if not (residual.is_numeric and kind.is_ordered and len(gaps)) or kind.is_continuous:
        return 1.0
    shortest = gaps[gaps < (1 + 2 * NEARLY_EQUAL) * gaps.min()].mean()
    even = gaps.sum() / np.rint(gaps / shortest).sum()
    unevenness = abs(gaps / even - np.rint(gaps / even)).max()
    if unevenness <= STEP_TOLERANCE:
        return _tidy(even)
    time = residual.term.time
    advice = f"Use ou() for continuous time, or factor({time}) to count the visits as equally spaced."
    gaps = np.unique(gaps)
    in_whole_numbers = gaps[0] / max(np.gcd.reduce(np.rint(gaps).astype(np.int64)), 1)
    for parts in [*range(1, MOST_STEPS_IN_A_GAP + 1), max(round(in_whole_numbers), 1)]:
        counts = np.rint(gaps / gaps[0] * parts)
        step = gaps.sum() / counts.sum()
        if abs(gaps / step - counts).max() <= EXACT:
            if unevenness <= NEARLY_EQUAL:
                cause = f"The times in {residual} are only nearly {even:.4g} apart, so they are counted in steps of"
                warn(f"{cause} {step:.6g}. {advice}", DataWarning)
            return _tidy(step)
    raise DataError(
        f"{residual} needs times that are whole steps apart, but the gaps in {time}, from {gaps[0]:g} to "
        f"{gaps[-1]:g}, have no common step. {advice}"
    )


def _tidy(step: float) -> float:
    """Without the rounding error of its sums."""
    return float(f"{step:.12g}")


def _label(labels: pd.Index, code: int | Indices) -> str:
    return repr(labels[[code]].tolist()[0])
