"""Known covariances: among a factor's levels, as from a pedigree, and among the rows' sampling errors."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from ...support import CrossedError, DataError, Displayed, Floats, Indices, limits, record
from .table import Table, is_renumbered, read_table
from .values import Labels, as_labels, as_seen, examples, in_common_levels, level_text, loosely

# Shares of the mean variance. A matrix that was saved with six digits is asymmetric or indefinite by less than
# `ROUNDING`. A singular one has its eigenvalues raised to `LEAST_EIGENVALUE`, so that it has an inverse.
ROUNDING = 1e-5
LEAST_EIGENVALUE = 1e-8


@record
class Relatedness(Displayed):
    """The relationships among animals that `smc.pedigree` gives, for a model's argument `covariances`."""

    levels: pd.Index
    # The matrix A has this diagonal. It is held as a sparse lower triangular `root` R with R′R = A⁻¹, whose rows and
    # columns are the levels in `order`.
    variances: Floats
    root: sparse.csr_array
    order: Indices

    @property
    def inbreeding(self) -> pd.Series:
        """For a pedigree, each animal's coefficient of inbreeding."""
        return pd.Series(self.variances - 1, self.levels, name="inbreeding")

    def to_frame(self) -> pd.DataFrame:
        """The matrix itself, with the levels as its rows and columns.

        Examples
        --------
        >>> smc.pedigree(parents).to_frame().loc["calf", "sire"]
        """
        count = len(self.levels)
        limits.require_memory(4.0 * count**2, f"That is for a dense matrix of {count:,} levels.")
        factor = linalg.solve_triangular(self.root.toarray(), np.eye(count), lower=True)[np.argsort(self.order)]
        return pd.DataFrame(factor @ factor.T, self.levels, self.levels)

    def sections(self) -> list[str | pd.DataFrame]:
        return [f"A covariance among {len(self.levels):,} levels, with a mean variance of {self.variances.mean():.4g}"]


def read_covariances(covariances: Any) -> dict[str, Relatedness]:
    if covariances is None:
        return {}
    if not isinstance(covariances, Mapping):
        raise CrossedError("covariances must be a dict by grouping factor, such as {'animal': A}.")
    return {name: _read(f"The covariance of {name!r}", given) for name, given in covariances.items()}


def _read(subject: str, given: Any) -> Relatedness:
    if isinstance(given, Relatedness):
        return given
    if not isinstance(given, pd.DataFrame):
        raise CrossedError(
            f"{subject} must be a DataFrame with the levels as its index and columns, or come from smc.pedigree. "
            "For an array, write pd.DataFrame(A, index=ids, columns=ids)."
        )
    limits.require_memory(6.0 * given.size, f"{subject} is a dense matrix of {len(given):,} levels.")
    matrix = _symmetric(subject, _aligned(subject, given), given.index)
    factor = _cholesky(subject, matrix)
    root, _ = linalg.lapack.dtrtri(factor, lower=True)
    return Relatedness(given.index.copy(), matrix.diagonal().copy(), sparse.csr_array(root), np.arange(len(matrix)))


def _aligned(subject: str, frame: pd.DataFrame) -> Floats:
    """With the columns in the order of the rows. They are matched as text, since read_csv makes headers text."""
    rows = pd.Index([level_text(label) for label in frame.index.tolist()])
    columns = pd.Index([level_text(label) for label in frame.columns.tolist()])
    if len(rows) != len(columns) or not len(rows):
        raise DataError(f"{subject} must be square, not {frame.shape}. If a column holds the ids, make it the index.")
    if not rows.is_unique:
        raise DataError(f"{subject} has more than one row for {examples(frame.index[rows.duplicated()].tolist())}.")
    unmatched = frame.index[~rows.isin(columns)]
    if len(unmatched):
        raise DataError(f"{subject} has rows without a column of the same label: {examples(unmatched.tolist())}.")
    try:
        matrix = frame.to_numpy(float, na_value=np.nan)[:, columns.get_indexer(rows)]
    except (TypeError, ValueError):
        raise DataError(f"{subject} must hold only numbers.") from None
    if not np.isfinite(matrix).all():
        raise DataError(f"{subject} has {(~np.isfinite(matrix)).sum():,} missing or infinite entries.")
    return np.asarray(matrix)


def _symmetric(subject: str, matrix: Floats, levels: pd.Index) -> Floats:
    gaps = abs(matrix - matrix.T)
    if gaps.max() > ROUNDING * abs(matrix).max():
        row, column = np.unravel_index(gaps.argmax(), gaps.shape)
        first, second = levels[[row, column]].tolist()
        raise DataError(
            f"{subject} is not symmetric: it has {matrix[row, column]:g} for {first!r} and {second!r}, but "
            f"{matrix[column, row]:g} for {second!r} and {first!r}."
        )
    return (matrix + matrix.T) / 2


def _cholesky(subject: str, matrix: Floats) -> Floats:
    """The lower triangular factor, of the nearest matrix that is clearly positive definite if this one is not."""
    unit = matrix.diagonal().mean()
    factor, failed = linalg.lapack.dpotrf(matrix, lower=True, clean=True)
    if not failed and factor.diagonal().min() ** 2 > ROUNDING * unit:
        return np.asarray(factor)
    eigenvalues, axes = linalg.eigh(matrix, driver="evd")
    if not unit > 0 or eigenvalues[0] < -ROUNDING * unit * np.sqrt(len(matrix)):
        raise DataError(
            f"{subject} is not positive semidefinite: its eigenvalues run from {eigenvalues[0]:.3g} to "
            f"{eigenvalues[-1]:.3g}. Is it a matrix of distances, or of correlations from pairwise complete data?"
        )
    raised = axes * np.maximum(eigenvalues, LEAST_EIGENVALUE * unit) @ axes.T
    return np.asarray(linalg.cholesky(raised, lower=True))


UNKNOWN = -1
# What files write for an unknown parent. Each counts as that unless an animal has it as its id.
_NO_PARENT = {"0", "-1", "", ".", "*", "-", "?", "na", "nan", "none", "null", "unknown"}
# So many columns of A are worked out together.
COLUMNS_AT_ONCE = 64


def pedigree(table: Any, *, id: str = "id", sire: str = "sire", dam: str = "dam") -> Relatedness:
    """How closely animals are related, from a table of their parents, for an animal model.

    Pass the result in the argument `covariances` of `mixedlm` or `mixedglm`. The variance of that factor's random
    intercept is then the additive genetic variance. Inbreeding is allowed for.

    Parameters
    ----------
    table : table
        A row for each animal, in any order. An unknown parent is missing, 0 or -1.
        A parent without a row is a founder.
    id, sire, dam : str
        The names of its columns. A table of just three columns may have other names, if the animal's comes first.

    Returns
    -------
    Relatedness
        Its `inbreeding` is each animal's coefficient of inbreeding, and `to_frame()` gives the relationship matrix.

    Examples
    --------
    >>> smc.mixedlm("weight ~ sex + (1 | animal)", data, covariances={"animal": smc.pedigree(parents)}).fit()
    """
    levels, parents = _read_parents(read_table(table), (id, sire, dam))
    generations = _generations(parents, levels)
    order = np.argsort(generations, kind="stable")
    # From here on, animals are numbered in that order, so that parents come before their offspring.
    number = np.argsort(order)
    parents = np.where(parents == UNKNOWN, UNKNOWN, number[parents])[order]
    offspring, side = np.nonzero(parents != UNKNOWN)
    halves = sparse.csr_array((np.full(len(side), 0.5), (offspring, parents[offspring, side])), (len(order),) * 2)  # P
    variances, deviations = _variances(parents, halves, generations[order])
    root = sparse.diags_array(deviations**-0.5) @ (sparse.eye_array(len(order)) - halves)
    return Relatedness(levels, variances[number], sparse.csr_array(root), order)


def _column_names(table: Table, wanted: tuple[str, str, str]) -> list[str]:
    by_lower_case = {name.lower(): name for name in table.names}
    found = [name if name in table else by_lower_case.get(name.lower()) for name in wanted]
    others = [name for name in table.names if name not in found]
    if len(table.names) == 3 and wanted == ("id", "sire", "dam"):
        found = [name or others.pop(0) for name in found]
    if None in found:
        raise DataError(
            f"The pedigree has no column {wanted[found.index(None)]!r}. Its columns are {examples(table.names, 8)}: "
            "name the three with id=, sire= and dam=."
        )
    return found  # type: ignore[return-value]


def _read_parents(table: Table, wanted: tuple[str, str, str]) -> tuple[pd.Index, Indices]:
    """The animals, and each one's parents among them (animals, 2)."""
    names = _column_names(table, wanted)
    if not len(table):
        raise DataError("The pedigree has no rows.")
    animals = as_labels(table[names[0]])
    levels, codes = in_common_levels(names, [animals, *(_known_parents(table[name], animals) for name in names[1:])])
    if (codes[:, 0] < 0).any():
        raise DataError(f"The pedigree's {names[0]!r} is missing in {(codes[:, 0] < 0).sum():,} rows.")
    _check_not_mistyped(levels, codes)
    is_selfed = (codes[:, 1] == codes[:, 2]) & (codes[:, 1] != UNKNOWN) & ~np.isin(codes[:, 1], codes[:, 0])
    if is_selfed.any():
        label = levels[codes[is_selfed, 1]].tolist()[0]
        raise DataError(
            f"In the pedigree, {label!r} has no row, and is both sire and dam of an animal. If it stands for an "
            "unknown parent, replace it with a missing value. If it is a founder that was selfed, give it a row."
        )
    parents = np.full((len(levels), 2), UNKNOWN)
    parents[codes[:, 0]] = codes[:, 1:]
    differs = (parents[codes[:, 0]] != codes[:, 1:]).any(axis=1)
    if differs.any():
        repeated = levels[np.unique(codes[differs, 0])].tolist()
        raise DataError(f"The pedigree has several rows, with different parents, for {examples(repeated)}.")
    return levels, parents


def _check_not_mistyped(levels: pd.Index, codes: Indices) -> None:
    """A parent without a row is a founder, so a slip in its id would cut it off from its relatives."""
    used = np.unique(codes[codes != UNKNOWN])
    ids = levels[used].tolist()
    keys = pd.Index([loosely(as_seen(level_text(one))).casefold() for one in ids])
    suspects = np.flatnonzero(keys.duplicated(keep=False) & ~np.isin(used, codes[:, 0]))
    if len(suspects):
        twins = [ids[place] for place in np.flatnonzero(keys == keys[suspects[0]])]
        raise DataError(
            f"The pedigree has the ids {examples(twins)}, which differ only by spaces, case, zeros or type, and the "
            f"parent {ids[suspects[0]]!r} has no row. Correct it, or give it a row if it is another animal."
        )


def _known_parents(column: Any, animals: Labels) -> Labels:
    """With each sign for an unknown parent made a missing value."""
    parents = as_labels(column)
    others = np.flatnonzero(~parents.levels.isin(animals.levels))
    texts = [level_text(label).strip().lower() for label in parents.levels[others].tolist()]
    unknown = [code for code, text in zip(others, texts, strict=True) if text in _NO_PARENT]
    return replace(parents, codes=np.where(np.isin(parents.codes, unknown), UNKNOWN, parents.codes))


def _generations(parents: Indices, levels: pd.Index) -> Indices:
    """0 for a founder, and otherwise one more than the later of its parents."""
    generations = np.zeros(len(parents), dtype=int)
    is_placed = np.zeros(len(parents) + 1, dtype=bool)
    is_placed[UNKNOWN] = True
    waiting = np.arange(len(parents))
    while len(waiting):
        is_ready = is_placed[parents[waiting]].all(axis=1)
        if not is_ready.any():
            raise _cycle_error(int(waiting[0]), parents, is_placed, levels)
        is_placed[waiting[is_ready]] = True
        waiting = waiting[~is_ready]
        generations[waiting] += 1
    return generations


def _cycle_error(animal: int, parents: Indices, is_placed: Indices, levels: pd.Index) -> DataError:
    """Each animal that could not be placed has a parent that could not, so following those must lead in a circle."""
    steps: dict[int, int] = {}
    while animal not in steps:
        steps[animal] = len(steps)
        animal = next(int(parent) for parent in parents[animal] if not is_placed[parent])
    cycle = levels[[*list(steps)[steps[animal] :], animal]].tolist()
    return DataError(
        f"The pedigree has a cycle: {cycle[0]!r} is its own ancestor. From offspring to parent: {examples(cycle, 12)}."
    )


def _variances(parents: Indices, halves: sparse.csr_array, generations: Indices) -> tuple[Floats, Floats]:
    """The diagonals of A and of D. An animal's inbreeding is half of its parents' relationship.

    An animal's effect is the mean of its parents' plus a deviation of its own, so A = T D T′, where T⁻¹ = I - P has ½
    at each parent in P, and D holds the deviations' variances (Henderson, 1976). A itself is never formed.
    """
    variances = np.ones(len(parents))
    deviations = np.ones(len(parents))
    edges = np.searchsorted(generations, np.arange(1, generations[-1] + 2))
    for start, stop in pairwise(edges):
        own = parents[start:stop]
        from_parents = np.where(own == UNKNOWN, 0, variances[own]).sum(axis=1)
        deviations[start:stop] = np.maximum(1 - from_parents / 4, LEAST_EIGENVALUE)
        mated = start + np.flatnonzero((own != UNKNOWN).all(axis=1))
        if len(mated):
            variances[mated] += _relationships(parents[mated], halves, deviations) / 2
    return variances, deviations


def _relationships(pairs: Indices, halves: sparse.csr_array, deviations: Floats) -> Floats:
    """A's entry for each of the `pairs` (count, 2). Its columns are T D T′ times indicators (Colleau, 2002)."""
    # Only the pairs' ancestors matter.
    is_needed = np.zeros(len(deviations), dtype=bool)
    newest = np.unique(pairs)
    while len(newest):
        is_needed[newest] = True
        older = np.unique(halves[newest].indices)
        newest = older[~is_needed[older]]
    needed = np.flatnonzero(is_needed)
    inverse_of_t = sparse.eye_array(len(needed)) - halves[needed][:, needed]
    times_t = splu(inverse_of_t.tocsc(), permc_spec="NATURAL", diag_pivot_thresh=0).solve

    # A column is needed for each parent on one side only: mostly the sires, who are fewer.
    fewer, more = sorted(np.searchsorted(needed, pairs).T, key=lambda side: len(np.unique(side)))
    animals, column_of_pair = np.unique(fewer, return_inverse=True)
    found = np.empty(len(pairs))
    for first in range(0, len(animals), COLUMNS_AT_ONCE):
        chosen = animals[first : first + COLUMNS_AT_ONCE]
        columns = np.zeros((len(needed), len(chosen)))
        columns[chosen, np.arange(len(chosen))] = 1
        columns = times_t(deviations[needed, None] * times_t(columns, trans="T"))
        own = np.flatnonzero(column_of_pair // COLUMNS_AT_ONCE == first // COLUMNS_AT_ONCE)
        found[own] = columns[more[own], column_of_pair[own] - first]
    return found


def read_matrix(table: Table, given: Any) -> tuple[sparse.csr_array, Indices]:
    """The matrix, and each of the table's rows' place in it. A DataFrame is matched by its labels."""
    is_labelled = isinstance(given, pd.DataFrame)
    if given.shape[0] != given.shape[1] or not (is_labelled or given.shape[0] == len(table)):
        raise DataError(
            f"A matrix of variances needs a row and a column for each of the data's {len(table):,} rows, before any "
            f"are dropped, but it has the shape {given.shape}."
        )
    places = np.arange(given.shape[0])
    if is_labelled:
        places = _places_by_label(table, given.index)
        given = given.iloc[:, _columns_by_label(given)]
    try:
        numbers = given if sparse.issparse(given) else np.asarray(given, dtype=float)
    except (TypeError, ValueError):
        raise DataError("The matrix of variances must hold only numbers.") from None
    matrix = sparse.csr_array(numbers, dtype=float, copy=True)
    matrix.eliminate_zeros()
    return matrix, places


def _places_by_label(table: Table, labels: pd.Index) -> Indices:
    if labels.equals(table.index):
        return np.arange(len(labels))
    # The labels 0, 1, 2, … may be pandas' default, and then name no row of a table that has been put in another order.
    may_be_bare = is_renumbered(labels) and len(labels) == len(table)
    if may_be_bare or not (labels.is_unique and table.index.is_unique and table.index.isin(labels).all()):
        raise DataError(
            "The labels of the matrix of variances do not match the data's index one to one, or are only pandas' "
            "default ones. Pass its .to_numpy() if the order is already right, and its .loc[data.index, data.index] "
            "if the labels are."
        )
    return labels.get_indexer(table.index)


def _columns_by_label(frame: pd.DataFrame) -> Indices:
    """The column of each row. They are matched as text, since read_csv makes headers text."""
    rows, columns = (pd.Index([level_text(label) for label in axis.tolist()]) for axis in frame.axes)
    if rows.equals(columns):
        return np.arange(len(rows))
    if not (columns.is_unique and columns.isin(rows).all()):
        raise DataError(
            "The matrix of variances has other labels for its columns than for its rows. "
            "Pass its .to_numpy() if both are in the data's order."
        )
    return columns.get_indexer(rows)


def precisions_of(variances: Floats, labels: pd.Index) -> Floats:
    """The weights of the rows with these `labels`."""
    if (variances <= 0).any():
        rows = examples(labels[variances <= 0].tolist())
        raise DataError(f"Sampling variances must be above zero, and are not in the rows {rows}. Leave those out.")
    return 1 / variances


def correlation_among(matrix: sparse.csr_array, places: Indices, labels: pd.Index) -> sparse.csr_array | None:
    """That of the rows at these `places`, or None if they have none.

    A place that is repeated, as when a study is copied to plan a larger analysis, is an independent copy.
    """
    entries = matrix[places][:, places].tocoo()
    copies = pd.Series(places).groupby(places).cumcount().to_numpy()
    sds = np.sqrt(matrix.diagonal()[places])
    entries.data *= (copies[entries.row] == copies[entries.col]) / sds[entries.row] / sds[entries.col]
    correlation = entries.tocsr()
    gaps = abs(correlation - correlation.T).tocoo()
    if (is_wrong := ~(gaps.data <= ROUNDING)).any():
        first, second = labels[[gaps.row[is_wrong][0], gaps.col[is_wrong][0]]].tolist()
        raise DataError(
            f"The matrix of variances must be symmetric and finite, and is not for the rows {first!r} and {second!r}."
        )
    correlation = (correlation + correlation.T) / 2
    return correlation if correlation.count_nonzero() > len(places) else None
