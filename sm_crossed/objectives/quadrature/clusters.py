"""A factor's rows, level by level, in rectangular arrays."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...algebra.pattern import Pattern
from ...families import Outcomes
from ...support.types import Floats, Indices, record
from ..laplace.merging import equal_row_codes
from ..laplace.problem import Problem

MOST_EFFECTS = 3
# Rows times nodes. Up to the first, padding costs less than another panel; beyond the second, arrays leave the cache.
SMALL_PANEL = 10_000
LARGE_PANEL = 100_000


@record
class Levels:
    """Each row's effects among some `columns` of Σ: their `places` and `values`, both rows × columns."""

    columns: slice
    places: Indices
    values: Floats

    @property
    def width(self) -> int:
        return self.values.shape[1]


@record
class Panel:
    """Clusters of about one size. A short one is filled up with copies of its last row, which have no weight.

    Attributes
    ----------
    rows
        The problem's rows (clusters × size). `outcomes` has the same rows in one run.
    fixed, random
        X and Z (clusters × size × columns).
    places
        Those of the clusters' effects (clusters × width).
    counts
        How many of the factor's levels each cluster stands for.
    """

    rows: Indices
    outcomes: Outcomes
    fixed: Floats
    random: Floats
    places: Indices
    counts: Floats


def levels_of(pattern: Pattern, columns: slice) -> Levels | None:
    """For the columns of a factor or of a term. None if they are too many, or the levels are related or share rows."""
    width = columns.stop - columns.start
    is_related = any(term.relation and columns.start <= term.columns.start < columns.stop for term in pattern.terms)
    if width > MOST_EFFECTS or is_related:
        return None
    is_own = np.zeros(pattern.effects, dtype=bool)
    for term in pattern.terms:
        is_own[term.places] = columns.start <= term.columns.start < columns.stop
    entries = np.flatnonzero(is_own[pattern.random.indices])
    if len(entries) != pattern.rows * width:
        return None
    by_row = entries.reshape(pattern.rows, width)
    return Levels(columns, pattern.random.indices[by_row], pattern.random.data[by_row])


def quadrature_applies(pattern: Pattern) -> bool:
    """Whether the likelihood is a product of integrals, one for each level, in at most three dimensions."""
    has_one_factor = len(pattern.plan.slots) == 1 and pattern.random.nnz == pattern.rows * pattern.width
    return has_one_factor and not any(pattern.relations) and pattern.width <= MOST_EFFECTS


def panels_of(
    problem: Problem, levels: Levels, nodes: int, may_merge: bool = True, most_rows: float = np.inf
) -> list[Panel]:
    """With `may_merge`, identical clusters are kept once, which is right only if the model has no other effects.

    If there are over `most_rows`, an even sample of the levels stands for them all.
    """
    cluster = levels.places[:, 0]
    sizes = np.bincount(cluster)
    starts = np.cumsum(sizes) - sizes
    by_size = np.argsort(sizes, kind="stable")[np.count_nonzero(sizes == 0) :]
    stride = int(min(len(cluster) // most_rows + 1, len(by_size)))
    sample = by_size[stride // 2 :: stride]
    codes = _row_codes(problem, levels) if may_merge else None
    order = np.argsort(cluster, kind="stable") if codes is None else np.lexsort((codes, cluster))

    panels = []
    for chosen in _alike_in_size(sample, sizes, nodes):
        positions = np.arange(sizes[chosen[-1]])
        is_real = positions < sizes[chosen, None]  # clusters × size
        rows = order[starts[chosen, None] + np.minimum(positions, sizes[chosen, None] - 1)]
        counts = np.full(len(rows), len(by_size) / len(sample))
        if codes is not None:
            first, repeats = _distinct(np.where(is_real, codes[rows], -1))
            rows = rows[first]
            is_real = is_real[first]
            counts = counts[first] * repeats
        step = max(LARGE_PANEL // (nodes * len(positions)), 1)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            panels.append(_panel(problem, levels, rows[part], is_real[part], counts[part]))
    return panels


def _alike_in_size(clusters: Indices, sizes: Indices, nodes: int) -> Iterator[Indices]:
    """Split clusters, which are in order of size, so that little of each part is padding."""
    while len(clusters):
        own = sizes[clusters]
        padded = own * np.arange(1, len(own) + 1)
        is_compact = (padded <= 1.25 * np.cumsum(own)) | (padded * nodes <= SMALL_PANEL)
        count = np.flatnonzero(is_compact)[-1] + 1
        yield clusters[:count]
        clusters = clusters[count:]


def _row_codes(problem: Problem, levels: Levels) -> Indices | None:
    """Equal for rows that differ in nothing but their level."""
    rows = problem.rows
    columns = [rows.values, rows.trials, rows.weights, problem.offset, *rows.varying_columns()]
    others = np.column_stack([column for column in columns if isinstance(column, np.ndarray)])
    return equal_row_codes([problem.fixed, levels.values, others])


def _distinct(codes: Indices) -> tuple[Indices, Indices]:
    """The first of each distinct row of a matrix, and how often it occurs."""
    whole_rows = np.ascontiguousarray(codes).view(np.dtype((np.void, codes.shape[1] * codes.itemsize)))
    _, first, repeats = np.unique(whole_rows[:, 0], return_index=True, return_counts=True)
    return first, repeats


def _panel(problem: Problem, levels: Levels, rows: Indices, is_real: Floats, counts: Floats) -> Panel:
    outcomes = problem.rows.take(rows.ravel())
    if not is_real.all():
        outcomes = replace(outcomes, weights=outcomes.weights_or_one * is_real.ravel())
    return Panel(rows, outcomes, problem.fixed[rows], levels.values[rows], levels.places[rows[:, 0]], counts)
