"""Each row's place in a residual structure, and the checks that the data suit it."""

import numpy as np
import pandas as pd

from ..covariance import kinds
from ..formula import ResidualTerm, term_name, variable_name
from ..support.arrays import Floats, Indices
from ..support.errors import DataError
from .groupings import grouping_of
from .recipe import Residual, ResidualRows
from .rows import Rows
from .tables.checks import check_not_numbers_as_text, check_spelling
from .tables.labels import Labels, as_labels
from .tables.values import as_predictor
from .times import check_order, with_gaps

# Times that differ from whole steps by less than this are taken as whole.
STEP_TOLERANCE = 1e-8


def read_residual(term: ResidualTerm, rows: Rows) -> tuple[Residual, ResidualRows]:
    ids, id_codes = grouping_of(rows, term.group, term_name(term.group))
    visits, times, is_numeric = _visits(term, rows)
    by = None
    by_codes = np.zeros_like(id_codes)
    if term.by:
        by, by_codes = grouping_of(rows, term.by, term_name(term.by))
    residual = Residual(term, ids, visits.levels, times, is_numeric, by)
    places = ResidualRows(id_codes[:, 0], visits.codes, times[visits.codes], by_codes[:, 0])
    check_residual(residual, places)
    return residual, places


def _visits(term: ResidualTerm, rows: Rows) -> tuple[Labels, Floats, bool]:
    """Each row's visit, each visit's time (visits,), and whether that is the variable's own value."""
    name = variable_name(term.time)
    values = as_predictor(name, rows.found[term.time])
    if not isinstance(values, Labels):
        if values.shape[1] > 1:
            raise DataError(f"The time in {term} must be one column, but {name} has {values.shape[1]}.")
        visits = as_labels(rows.found[term.time])
        return visits, visits.levels.to_numpy(float), True
    check_not_numbers_as_text(name, values)
    check_spelling(name, values)
    visits = values.without_unused()
    if kinds()[term.structure].is_ordered:
        visits = values if values.categorical else with_gaps(term.time, visits, rows)
        check_order(term.structure, name, visits)
    return visits, np.arange(len(visits.levels), dtype=float), False


def check_residual(residual: Residual, rows: ResidualRows) -> None:
    _check_one_row_a_visit(residual, rows)
    if len(residual.ids) == len(rows.ids):
        raise DataError(
            f"Each level of {residual.ids.name!r} has one row, so {residual} has no residuals to correlate. "
            "After the bar, name the factor whose levels are measured repeatedly."
        )
    _check_one_level_of_by(residual, rows)
    kind = kinds()[residual.structure]
    if residual.is_numeric and kind.is_ordered and not kind.is_continuous:
        _check_whole_steps(residual, rows)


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


def _check_whole_steps(residual: Residual, rows: ResidualRows) -> None:
    first_time = np.full(len(residual.ids), np.inf)
    np.minimum.at(first_time, rows.ids, rows.times)
    steps = rows.times - first_time[rows.ids]
    fractional = abs(steps - steps.round()) > STEP_TOLERANCE
    if fractional.any():
        time = residual.term.time
        raise DataError(
            f"{residual} needs times that are whole steps apart, but two of {time} differ by {steps[fractional][0]:g}. "
            f"Use ou() for continuous time, or factor({time}) to count the visits as equally spaced."
        )


def _label(labels: pd.Index, code: int | Indices) -> str:
    return repr(labels[[code]].tolist()[0])
