"""Latent series: `ou(t | g)`, and `ar1(0 + factor(t) | g)` where its times are too many to be columns.

Such a term is an intercept for each combination of `g` and `t`, whose levels are related by their distances in time.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ...covariance.residual import STEP_TOLERANCE
from ...covariance.series import Chain, DecayingChain, SteppedChain
from ...formula import BarTerm, variable_name
from ...formula.terms import ResidualTerm
from ...support import limits
from ...support.errors import DataError
from ...support.types import Floats, Indices, record
from ..rows import FittedRows
from ..tables.values import Labels, as_labels, combine
from .groupings import Grouping, group_name, grouping_of
from .times import Residual, read_visits


@record
class LatentSeries:
    """Each level's code among the ids of the `axis`, and its time on that. Both are (levels,), and sorted by both."""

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
