"""Points in time, whose order and gaps are part of the model: those of residuals, of columns, or of a series."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from ...covariance import STRUCTURES, kinds
from ...covariance.residual import STEP_TOLERANCE
from ...covariance.stationary import Chain, DecayingChain, SteppedChain
from ...formula import INTERCEPT, BarTerm, term_name, variable_name, variables_of
from ...formula.terms import ResidualTerm
from ...support import CrossedWarning, DataError, DataWarning, Floats, FormulaError, Indices, limits, record, warn
from ..coding.columns import Coding, choose_coding
from ..expressions.numeric import as_numeric
from ..expressions.vectors import Memory
from ..rows import FittedRows
from ..tables.values import (
    ROUNDING,
    Labels,
    Values,
    as_labels,
    as_numbers,
    as_predictor,
    check_spelling,
    checked_factor,
    combine,
    examples,
    factors_among,
    is_missing,
)
from .groupings import Grouping, group_name, grouping_of

# The shortest gap may be so many steps, as a visit after 28 days is where another comes after 29.
MOST_STEPS_IN_A_GAP = 1000
# Such a step divides every gap to within this share of itself, which single precision allows.
EXACT = 1e-4
# Gaps within this share of equal steps were probably meant as those, as months that are timed in days are.
NEARLY_EQUAL = 0.1
_BASELINE = re.compile(r"base|bl\b|screen|pre", re.IGNORECASE)
_DATE = re.compile(r"(\d{1,4}([-/.])\d\d?\2\d{1,4}|\d\d?[-/.]\d{4})([ T]\d.*)?")
# Each time that can be forecast costs a column, and a filtered Categorical may declare hundreds.
MOST_AHEAD = 30
LONG_SERIES = 10


@record
class Residual:
    """Which residuals are correlated: those of each of the `ids`, with other parameters for each level of `by`.

    `times` (visits,) has the place of each of the `visits`: its value over `step` if the variable `is_numeric`, or else
    its position among the declared levels. Dates and durations count as numbers, in `units` such as "days".
    """

    term: ResidualTerm
    ids: Grouping
    visits: pd.Index
    times: Floats
    is_numeric: bool
    by: Grouping | None
    step: float = 1.0
    units: str | None = None

    @property
    def structure(self) -> str:
        return self.term.structure

    @property
    def homogeneous(self) -> bool:
        return self.term.homogeneous

    def __str__(self) -> str:
        if self.step != 1:
            return f"{self.term} in steps of {self.step:.6g} {self.units or ''}".rstrip()
        return f"{self.term} in {self.units}" if self.units else str(self.term)

    def place(self, found: Any) -> tuple[Indices, Floats]:
        """The visits and times (rows,) of new values of the time, as `Recipe.residual_rows` describes them."""
        if not self.is_numeric:
            visits, _ = as_labels(found).recoded(self.visits)
            return visits, np.where(visits < 0, np.nan, self.times[np.maximum(visits, 0)])
        name = variable_name(self.term.time)
        if self.units:
            if found.dtype.kind != self.visits.dtype.kind and not is_missing(found).all():
                raise DataError(
                    f"{name!r} must hold dates or durations as it did in the fit, such as {self.visits[0]}."
                )
            found = as_numeric({"levels": None, "units": self.units}, found)
        times = as_numbers(name, found, "The time")[:, 0] / self.step
        # 0.1 * 3 is the visit 0.3.
        visits = pd.Index(self.times).get_indexer(times, "nearest", tolerance=ROUNDING * abs(self.times).max())
        visits = np.where(np.isnan(times), -1, np.where(visits < 0, -2, visits))
        return visits, np.where(visits < 0, times, self.times[np.maximum(visits, 0)])


@record
class ResidualRows:
    """Each row's code among the `ids`, the `visits` and the levels of `by` (0 without one), and its time."""

    ids: Indices
    visits: Indices
    times: Floats
    by: Indices

    @property
    def gaps(self) -> Floats:
        """The distances between an id's neighbouring times, for all the ids."""
        order = np.lexsort((self.times, self.ids))
        return np.diff(self.times[order])[np.diff(self.ids[order]) == 0]


def read_residual(term: ResidualTerm, rows: FittedRows) -> tuple[Residual, ResidualRows]:
    ids, id_codes = grouping_of(rows, term.group, term_name(term.group))
    by, by_codes = grouping_of(rows, term.by, term_name(term.by)) if term.by else (None, np.zeros_like(id_codes))
    visits, numbers, units = read_visits(term, rows)
    times = np.arange(len(visits.levels), dtype=float) if numbers is None else numbers
    residual = Residual(term, ids, visits.levels, times, numbers is not None, by, units=units)
    places = ResidualRows(id_codes[:, 0], visits.codes, times[visits.codes], by_codes[:, 0])
    _check_residual(residual, places)
    step = float(f"{_common_step(residual, places):.12g}")  # Without the rounding error of its sums.
    return replace(residual, times=times / step, step=step), replace(places, times=places.times / step)


def read_visits(term: ResidualTerm, rows: FittedRows) -> tuple[Labels, Floats | None, str | None]:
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
    visits = checked_factor(name, values)
    if kinds()[term.structure].is_ordered:
        visits = values if values.categorical else with_declared_levels(term.time, visits, rows)
        check_order(term.structure, name, visits)
    return visits, None, None


def _check_residual(residual: Residual, rows: ResidualRows) -> None:
    ids = residual.ids
    repeated = pd.Index(rows.ids * len(residual.visits) + rows.visits).duplicated()
    if repeated.any():
        subject = ids.labels[rows.ids[repeated]].tolist()[0]
        visit = residual.visits[rows.visits[repeated]].tolist()[0]
        raise DataError(
            f"{residual} needs at most one row for each {ids.name} and {variable_name(residual.term.time)}, but "
            f"{subject!r} has two or more at {visit!r} (surplus rows in all: {repeated.sum():,}). Remove or average "
            "the duplicates. If ids repeat across sites or periods, write site:id after the bar."
        )
    if len(ids) == len(rows.ids) and np.ptp(rows.visits):
        raise DataError(
            f"Each level of {ids.name!r} has one row, so {residual} has no residuals to correlate. "
            "After the bar, name the factor whose levels are measured repeatedly."
        )
    level_of_id = np.empty(len(ids), dtype=int)
    level_of_id[rows.ids] = rows.by
    if residual.by is not None and len(varying := rows.ids[level_of_id[rows.ids] != rows.by]):
        raise DataError(
            f"In {residual}, {residual.by.name!r} must be constant within each {ids.name}, but it varies within "
            f"{ids.labels[varying].tolist()[0]!r}. If ids repeat across its levels, write {residual.by.name}:"
            f"{ids.name} after the bar. For a variance that changes within subjects, use dispersion=."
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
        return even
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
            return step
    raise DataError(
        f"{residual} needs times that are whole steps apart, but the gaps in {time}, from {gaps[0]:g} to "
        f"{gaps[-1]:g}, have no common step. {advice}"
    )


def time_factor(term: BarTerm, values: Mapping[str, Values]) -> str | None:
    """The factor `f` of a term such as `ar1(0 + f | g)`."""
    if not STRUCTURES[term.structure].is_ordered or len(term.terms) != 1 or len(term.terms[0]) != 1:
        return None
    name = term.terms[0][0]
    return name if isinstance(values.get(name), Labels) else None


def with_declared_levels(name: str, labels: Labels, rows: FittedRows, forecasts: bool = False) -> Labels:
    """The factor with all of its declared levels, from the first that has a row to the last, or for `forecasts` beyond.

    Text declares the labels that its column has, even if only in rows that were dropped for a missing value.
    """
    declared = as_labels(rows.found[name]).levels
    if not labels.categorical and not rows.fitted.all():
        declared = as_labels(rows.variables[name].among(rows.table, rows.scope)).levels
    places = declared.get_indexer(labels.levels)
    stop = places.max() + 1
    if forecasts:
        stop = max(stop, min(stop + MOST_AHEAD, places.min() + limits.RANDOM_COLUMNS))
    levels: pd.Index = declared[places.min() : stop]
    return replace(labels, codes=(places - places.min())[labels.codes], levels=levels)


def _with_declared_times(term: BarTerm, coding: Coding, values: Mapping[str, Values], rows: FittedRows) -> Coding:
    """With a column of zeros for each declared level that no row has, so that the later ones keep their places."""
    name = time_factor(term, values)
    if name is None:
        return coding
    labels = values[name]
    assert isinstance(labels, Labels)
    declared = with_declared_levels(name, labels, rows)
    if len(declared.levels) == len(labels.levels):
        return coding
    limits.require_at_most(len(declared.levels), limits.RANDOM_COLUMNS, f"The random term {term}", "columns")
    wider = choose_coding(term.terms, {name: replace(declared, contrast=None)})
    indicators = np.eye(len(declared.levels))[declared.levels.get_indexer(labels.levels)]
    return replace(wider, blocks=(replace(wider.blocks[0], contrasts=(indicators,)),))


def check_not_mmrm_spelling(terms: Sequence[BarTerm], factors: Container[str]) -> None:
    for term in terms:
        names = variables_of(term.terms)
        has_one_factor = len(names) == 1 and names[0] in factors
        if STRUCTURES[term.structure].shares_correlations and INTERCEPT in term.terms and has_one_factor:
            # mmrm's arm / id, which gives each arm parameters of its own, is read as terms for arm and for id:arm.
            alike = [other.group for other in terms if replace(other, group=term.group) == term]
            inner = next((group for group in alike if set(group) > set(term.group)), ())
            outer = ":".join(term.group)
            ids = ":".join(name for name in inner if name not in term.group)
            inside = f"{names[0]} | {outer} / {ids}" if ids else f"{names[0]} | {outer}"
            residual = f"{names[0]} | {ids}, hom = TRUE, by = {outer}" if ids else f"{inside}, hom = TRUE"
            raise FormulaError(
                f"{term.structure}({inside}) in a formula would correlate an intercept with the factor's contrasts. "
                f"For mmrm's model of the residuals, remove the term and pass residual='{term.structure}({residual})' "
                f"to mixedlm. For a random effect at each level, write {term.structure}(0 + {inside})."
            )


def coding_of(term: BarTerm, values: Mapping[str, Values], rows: FittedRows) -> Coding:
    """A random term's columns, with a warning if its structure correlates them as occasions that they are not."""
    kind = STRUCTURES[term.structure]
    coding = choose_coding(term.terms, values, term.double_bar)
    advice = "For an effect at each time, write 0 + factor(time) before the bar."
    if kind.shares_correlations and len(coding.names) == 1:
        warn(f"{term} has one column, and so no correlation. {advice}", CrossedWarning)
    elif kind.is_ordered and INTERCEPT in term.terms and factors_among(values).intersection(coding.variables):
        warn(f"{term} takes the intercept and each contrast for a point in time. {advice}", CrossedWarning)
    coding = _with_declared_times(term, coding, values, rows)
    for name in coding.variables if kind.is_ordered and len(coding.names) > 2 else ():
        found = values[name]
        is_declared = isinstance(found, Labels) and found.categorical and name == time_factor(term, values)
        check_order(term.structure, name, as_labels(rows.found[name]) if is_declared else found)
    return coding


def check_order(structure: str, name: str, values: Values) -> None:
    """In a structure over time the order of the levels is the model, and text sorts "10" before "2"."""
    if not isinstance(values, Labels):
        return
    if values.levels.dtype.kind != "O":
        _check_gaps(structure, name, values.levels)
        return
    texts = [str(level) for level in values.levels]
    if values.categorical and texts != sorted(texts):
        return
    doubt = _misplaced_number(texts)
    advice = "Make the column a Categorical with the levels in order of time, or use numbers."
    if all(map(_DATE.fullmatch, texts)) and not _are_dates_in_steps(texts, values.categorical):
        doubt = "treats dates as equally spaced text"
        advice = "Convert the column with pd.to_datetime, and give that the dates' format."
    if not doubt and not values.categorical and not _sort_by_time(texts):
        doubt = "is only alphabetical"
    if doubt:
        warn(
            f"{structure} takes the levels of {name} in the order {examples(texts)}, which {doubt}. {advice}",
            DataWarning,
        )


def _check_gaps(structure: str, name: str, levels: pd.Index) -> None:
    """A few uneven visits may be counted alike on purpose. A long, regular series that skips some times is not."""
    if levels.dtype.kind not in "iuf" or len(levels) < LONG_SERIES:
        return
    spacings = abs(np.diff(levels.to_numpy(float)))
    is_gap = spacings > (1 + NEARLY_EQUAL) * spacings.min()
    if 0 < is_gap.mean() < 0.5:
        warn(
            f"{structure} counts the levels of {name} as equally spaced, and so closes the gap after "
            f"{examples(levels[:-1][is_gap].tolist())}. Declare every time with factor(..., levels = ), or use ou().",
            DataWarning,
        )


def _are_dates_in_steps(texts: Sequence[str], is_factor: bool) -> bool:
    """Only dates that start with the year sort by time. A factor is equally spaced on purpose, and text by accident."""
    if not all(text[:4].isdecimal() for text in texts):
        return False
    gaps = np.diff(pd.to_datetime(list(texts), format="ISO8601", errors="coerce", utc=True))
    return is_factor or len(set(gaps)) <= 1


def _misplaced_number(texts: Sequence[str]) -> str | None:
    padded = {text: re.sub(r"\d+", lambda digits: digits[0].zfill(20), text) for text in texts}
    return next((f"puts {a!r} before {b!r}" for a, b in pairwise(texts) if padded[a] > padded[b]), None)


def _sort_by_time(texts: Sequence[str]) -> bool:
    """Whether they are single letters, or differ only in a number, as Week 1 and Week 2 or 1_pre and 2_post do."""
    if len(texts) < 3 or all(len(text) == 1 for text in texts):
        return True
    later = texts[1:] if _BASELINE.match(texts[0]) else texts
    return len({re.sub(r"\d+([_.):].*)?", "", text).removesuffix("s") for text in later}) == 1


@record
class LatentSeries:
    """`ou(t | g)`, or a long `ar1(0 + factor(t) | g)`: an intercept for each `g` and `t`, related by distance in time.

    It has each level's code among the ids of the `axis`, and its time on that. Both are (levels,), and sorted by both.
    """

    axis: Residual
    ids: Indices
    times: Floats

    @property
    def variances(self) -> Floats:
        return np.ones(len(self.ids))

    @property
    def gaps(self) -> Floats:
        """From the level before, in steps of the axis. They are infinite where a series starts."""
        return np.where(np.diff(self.ids, prepend=-1), np.inf, self._in_steps(np.diff(self.times, prepend=0)))

    def _in_steps(self, distances: Floats) -> Floats:
        return np.rint(distances) if self.axis.structure == SteppedChain.name else distances

    @cached_property
    def structure(self) -> Chain:
        if self.axis.structure == DecayingChain.name:
            return DecayingChain(2, True, step=self.axis.step)
        return SteppedChain(2, True)

    def between(self, ids: Indices, found: Any, covariance: Floats) -> tuple[Indices, Floats, Floats]:
        """For new rows, from their `ids` and their values of the time: the levels before and after each, and their
        weights (rows × 2), and the variance (rows,) that those leave open. A row without a known id keeps its code."""
        times = self._times_of(found)
        ranks = np.unique(np.append(self.times, times), return_inverse=True)[1]
        keys = np.append(self.ids, ids) * len(ranks) + ranks
        after = np.searchsorted(keys[: len(self.ids)], keys[len(self.ids) :])
        levels = np.column_stack([after - 1, after])
        within = levels.clip(0, len(self.ids) - 1)
        is_linked = (levels == within) & (self.ids[within] == ids[:, None])
        distances = np.where(is_linked, abs(np.nan_to_num(self.times[within] - times[:, None])), 0)
        persistence = self.structure.persistence(covariance)
        carried = self.structure.carried(persistence, self._in_steps(distances))[0] * is_linked
        left = 1 - carried**2
        apart = 1 - carried.prod(axis=1) ** 2
        codes = np.where(np.isnan(times), -1, ids)[:, None]
        variances = covariance[0, 0] * left.prod(axis=1) / apart * (ids >= 0)
        return np.where(codes < 0, codes, within), carried * left[:, ::-1] / apart[:, None], variances

    def through(self, ids: Indices, found: Any) -> tuple["LatentSeries", Indices]:
        """The series whose points are those of some rows, and each row's level as a column."""
        points, codes = np.unique(np.column_stack([ids, self._times_of(found)]), axis=0, return_inverse=True)
        return LatentSeries(self.axis, points[:, 0].astype(int), points[:, 1]), codes.reshape(-1, 1)

    def _times_of(self, found: Any) -> Floats:
        axis = self.axis
        if axis.is_numeric and isinstance(self.structure, SteppedChain):  # A factor of numbers.
            labels = as_labels(found)
            found = np.append(pd.to_numeric(labels.levels, errors="coerce"), np.nan)[labels.codes]
        visits, times = axis.place(found)
        distances = times[visits == -2] - self.times[0]
        if not (abs(self._in_steps(distances) - distances) <= STEP_TOLERANCE).all():
            raise DataError(
                f"{variable_name(axis.term.time)} has values that are not among its levels, nor whole steps from "
                "them. To forecast, declare the later levels before fitting, or use ou() for continuous time."
            )
        return times


def is_series(term: BarTerm, rows: FittedRows) -> bool:
    """A short `ar1` term with several ids has a column for each time."""
    if term.structure != SteppedChain.name:
        return term.structure == DecayingChain.name
    if not term.homogeneous or [*map(len, term.terms)] != [1] or not set(term.group) <= rows.found.keys():
        return False
    found = rows.found.get(term.terms[0][0])
    if found is None or not (isinstance(found, Labels) or found.dtype.kind == "O"):
        return False
    is_alone = all(len(rows.group(text).levels) == 1 for text in term.group)
    return is_alone or np.ptp(as_labels(found).codes) >= limits.RANDOM_COLUMNS


def series_grouping(term: BarTerm, rows: FittedRows) -> tuple[Grouping, Indices]:
    """The factor whose levels are the ids' points in time, and each row's level as a column."""
    written = ResidualTerm(term.structure, term.terms[0][0], term.group, True)
    ids, id_codes = grouping_of(rows, term.group, group_name(term.group))
    visits, numbers, units = read_visits(written, rows)
    step = 1.0
    if term.structure == DecayingChain.name and numbers is None:
        raise DataError(f"{term} needs numbers or dates for its time. For levels in equal steps, use ar1().")
    if numbers is None and visits.levels.dtype.kind in "iuf":  # Evenly spaced numbers go on beyond the last level.
        spacings = np.diff(visits.levels.to_numpy(float))
        if len(spacings) and np.allclose(spacings, abs(spacings[0]), 1e-6, 0):
            numbers, step = visits.levels.to_numpy(float), spacings.mean()
    times = np.arange(len(visits.levels), dtype=float) if numbers is None else numbers / step
    codes, cells = combine([Labels(id_codes[:, 0], pd.RangeIndex(len(ids))), visits])
    axis = Residual(written, ids, visits.levels, times, numbers is not None, None, step, units)
    series = LatentSeries(axis, cells[:, 0], times[cells[:, 1]])
    gaps = series.gaps[np.isfinite(series.gaps)]
    if not len(gaps):
        raise DataError(f"Each level of {ids.name!r} has one time, so {term} has nothing to correlate.")
    if term.structure == DecayingChain.name:
        step = float(np.median(gaps[gaps > 1e-9 * gaps.max()]))  # 0.1 * 3 and 0.3 make no typical gap.
        series = LatentSeries(replace(axis, times=times / step, step=step), series.ids, series.times / step)
    columns = rows.variables[written.time].expression.columns
    name = f"{ids.name}:{columns[0] if len(columns) == 1 else variable_name(written.time)}"
    levels, places = (*ids.levels, visits.levels), np.column_stack([ids.cells[cells[:, 0]], cells[:, 1]])
    return Grouping(name, (*term.group, written.time), levels, places, relatedness=series), codes[:, None]
