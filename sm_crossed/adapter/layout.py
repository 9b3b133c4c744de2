"""How the covariance parameters are ordered and labelled in `params`, `cov_re` and `vcomp`."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.linalg import block_diag

from ..covariance import Structure, Unstructured
from ..design import GroupedTerm
from ..support import CrossedError, Floats, primed, record


@record
class Entry:
    """One item of `params`: an entry of the covariance of the term at `position`.

    With no `row`, it is one of the correlations that the term's columns share: number `correlation`.
    """

    label: str
    position: int
    row: int | None
    column: int | None
    correlation: int = 0


@record
class ParamsLayout:
    """The terms' covariances are given as lists, relative to σ² or not.

    `ratios` says whether `params` holds variances and covariances divided by σ².
    """

    parts: Sequence[GroupedTerm]
    from_arrays: bool = False
    ratios: bool = True

    @cached_property
    def in_cov_re(self) -> list[int]:
        noise = (position for position, part in enumerate(self.parts) if not part.in_population_mean)
        return [position for position in noise if position not in self.in_vcomp]

    @cached_property
    def in_vcomp(self) -> list[int]:
        return [position for position, part in enumerate(self.parts) if part.origin == "vc"]

    @property
    def is_stock(self) -> bool:
        """Whether the labels and keys are stock's, which do not name each effect's factor."""
        noise = [part for part in self.parts if not part.in_population_mean]
        if self.in_vcomp and any(part.is_smooth for part in self.parts):  # Those are not nested in stock's groups.
            return False
        return len(noise) == 1 or all(part.origin in ("re", "vc") for part in noise)

    @cached_property
    def structures(self) -> list[Structure]:
        return [part.covariance_structure for part in self.parts]

    def _names(self, part: GroupedTerm) -> tuple[str, list[str]]:
        """A prefix for the term's labels, and its columns' names."""
        if self.is_stock:
            return "", [part.grouping.name if name == "Intercept" else name for name in part.names]
        return f"{part.grouping.name}: ", list(part.names)

    @cached_property
    def re_names(self) -> list[str]:
        named = (self._names(self.parts[position]) for position in self.in_cov_re)
        labels = primed([prefix + name for prefix, names in named for name in names])
        # Stock's array constructor labels its default random intercept so.
        return ["Group Var"] if self.from_arrays and labels == ["Group"] else labels

    def _entries_of(self, position: int) -> list[Entry]:
        part = self.parts[position]
        structure = self.structures[position]
        prefix, names = self._names(part)
        parameters = structure.parameters(names)
        # A covariance that `free` holds at zero keeps its place, as in statsmodels.
        has_covariances = isinstance(structure, Unstructured) or part.origin == "re"
        entries = []
        for sd in (parameter for parameter in parameters if parameter.kind == "sd"):
            row = sd.row
            for column in range(row if has_covariances else 0):
                entries.append(Entry(f"{prefix}{names[column]} x {names[row]} Cov", position, row, column))
            sharing = [names[column] for column in np.flatnonzero(sd.entries.diagonal()[: len(names)])]
            name = structure.groups[row] if structure.groups and len(sharing) > 1 else " = ".join(sharing)
            entries.append(Entry(f"{prefix}{name} Var", position, row, row))
        if structure.shares_correlations:
            for index, name in enumerate(structure.correlation_names(names)):
                which = " Rate" if name == "rate" else name.removeprefix("cor").replace("_", " ") + " Corr"
                entries.append(Entry(f"{prefix}{structure.name}{which}", position, None, None, index))
        return entries

    @cached_property
    def entries(self) -> list[Entry]:
        entries = [entry for position in self.in_cov_re for entry in self._entries_of(position)]
        components = [Entry(f"{self.parts[position].component} Var", position, 0, 0) for position in self.in_vcomp]
        return entries + components

    @cached_property
    def labels(self) -> list[str]:
        """The labels in `params`. Only a model that statsmodels could have fitted keeps its ratios unmarked."""
        unscaled = primed([entry.label for entry in self.entries])
        if not self.ratios or all(part.origin in ("re", "vc") for part in self.parts):
            return unscaled
        pairs = zip(self.entries, unscaled, strict=True)
        return [label if entry.row is None else f"{label}/scale" for entry, label in pairs]

    def cov_re(self, covariances: Sequence[Floats]) -> Floats:
        """Of a series, it has the variance alone."""
        sizes = {position: len(self.parts[position].names) for position in self.in_cov_re}
        return block_diag(np.empty((0, 0)), *(covariances[position][:size, :size] for position, size in sizes.items()))

    def vcomp(self, covariances: Sequence[Floats]) -> Floats:
        return np.array([covariances[position][0, 0] for position in self.in_vcomp])

    def _check_whole(self) -> None:
        if any(part.in_population_mean for part in self.parts):
            raise CrossedError("params leaves out the smooths' penalties, and so gives no likelihood. Use a fit's llf.")

    def split(self, cov_re: Floats, vcomp: Floats) -> list[Floats]:
        """Each term's covariance, from the two that statsmodels has."""
        self._check_whole()
        if any(part.grouping.series for part in self.parts):
            raise CrossedError("cov_re leaves out how a series is correlated over time. Pass a vector such as params.")
        cov_re = np.asarray(cov_re, dtype=float)
        vcomp = np.asarray(vcomp, dtype=float)
        if cov_re.size != len(self.re_names) ** 2 or vcomp.size != len(self.in_vcomp):
            raise CrossedError(
                f"cov_re must have {len(self.re_names)} rows and columns, and vcomp {len(self.in_vcomp)} items."
            )
        found = dict(zip(self.in_vcomp, vcomp.reshape(-1, 1, 1), strict=True))
        ends = np.cumsum([0, *(self.structures[position].size for position in self.in_cov_re)])
        for position, (start, stop) in zip(self.in_cov_re, pairwise(ends), strict=True):
            found[position] = np.atleast_2d(cov_re)[start:stop, start:stop]
        covariances = [found[position] for position in range(len(self.parts))]
        allowed = self.cov_re(self.unpack(self.pack(covariances)))
        if not np.allclose(allowed.ravel(), cov_re.ravel(), rtol=1e-6, atol=1e-9 * abs(cov_re).max(initial=0)):
            raise CrossedError("cov_re has entries that this model's random terms do not allow.")
        return covariances

    def pack(self, covariances: Sequence[Floats]) -> Floats:
        values = []
        for entry in self.entries:
            covariance = covariances[entry.position]
            if entry.row is None:
                structure = self.structures[entry.position]
                values.append(structure.reported(structure.correlations(covariance[None]))[0, entry.correlation])
            else:
                values.append(covariance[entry.row, entry.column])
        return np.array(values)

    def unpack(self, values: Floats, use_sqrt: bool = False) -> list[Floats]:
        """With `use_sqrt`, the values are those of Cholesky factors."""
        self._check_whole()
        if len(values) != len(self.entries):
            raise CrossedError(
                f"Expected the {len(self.entries)} covariance parameters {self.labels}, not {len(values)}."
            )
        triangles = [np.zeros((structure.size, structure.size)) for structure in self.structures]
        correlations: list[list[float]] = [[] for _ in self.structures]
        for entry, value in zip(self.entries, values, strict=True):
            if entry.row is None:
                correlations[entry.position].append(value)
            else:
                triangles[entry.position][entry.row, entry.column] = value
        covariances = []
        for structure, lower, shared in zip(self.structures, triangles, correlations, strict=True):
            # A variance that columns share is packed once, for the first of them.
            columns = structure.variance_of_column
            np.fill_diagonal(lower, columns.T @ columns @ lower.diagonal())
            covariance = lower @ lower.T if use_sqrt else lower + np.tril(lower, -1).T
            if shared:
                variances = structure.variances(covariance[None])
                covariance = structure.assemble(variances, structure.unreported(np.array([shared])))[0]
            covariances.append(covariance)
        return covariances

    def changes(self, covariances: Sequence[Floats], directions: Sequence[Floats]) -> Floats:
        """The derivatives of the packed values (a row each), along a stack of changes to each term's covariance."""
        rows = []
        for entry in self.entries:
            covariance = covariances[entry.position]
            change = directions[entry.position]
            if entry.row is not None:
                rows.append(change[:, entry.row, entry.column])
                continue
            structure = self.structures[entry.position]
            slope = structure.unreported_slope(structure.reported(structure.correlations(covariance[None]))).flat[0]
            parameters = structure.parameters(self.parts[entry.position].names, covariance)
            shared = [parameter for parameter in parameters if parameter.kind == "correlation"][entry.correlation]
            rows.append(_correlation_change(covariance, change, shared.row, shared.column) / slope)
        return np.reshape(rows, (len(rows), len(directions[0])))


def _correlation_change(covariance: Floats, change: Floats, row: int, column: int) -> Floats:
    first, second = np.maximum(covariance.diagonal()[[row, column]], 1e-100)
    growth = change[:, row, row] / first + change[:, column, column] / second
    return (change[:, row, column] - covariance[row, column] * growth / 2) / np.sqrt(first * second)
