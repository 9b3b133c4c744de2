"""How the covariance parameters are ordered and labelled in `params`, `cov_re` and `vcomp`."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from ..covariance import OneCorrelation, Structure
from ..design.recipe import RandomPart
from ..fit.solve import structure_of
from ..support.arrays import Floats
from ..support.errors import CrossedError
from ..support.record import record


@record
class Entry:
    """One item of `params`: an entry of the covariance of the term at `position`, or with no `row`, its correlation."""

    label: str
    position: int
    row: int | None
    column: int | None


@record
class Layout:
    """The terms' covariances are given as lists, relative to σ² or not."""

    parts: Sequence[RandomPart]
    from_arrays: bool = False

    @cached_property
    def in_cov_re(self) -> list[int]:
        return [position for position, part in enumerate(self.parts) if part.origin != "vc"]

    @cached_property
    def in_vcomp(self) -> list[int]:
        return [position for position, part in enumerate(self.parts) if part.origin == "vc"]

    @property
    def is_stock(self) -> bool:
        """Whether the labels and keys are stock's, which do not name each effect's factor."""
        return len(self.parts) == 1 or all(part.origin != "bar" for part in self.parts)

    @cached_property
    def structures(self) -> list[Structure]:
        return [structure_of(part) for part in self.parts]

    def _names(self, part: RandomPart) -> tuple[str, list[str]]:
        """A prefix for the term's labels, and its columns' names."""
        if self.is_stock:
            return "", [part.grouping.name if name == "Intercept" else name for name in part.names]
        return f"{part.grouping.name}: ", list(part.names)

    @cached_property
    def re_names(self) -> list[str]:
        named = (self._names(self.parts[position]) for position in self.in_cov_re)
        labels = _distinct([prefix + name for prefix, names in named for name in names])
        # Stock's array constructor labels its default random intercept so.
        return ["Group Var"] if self.from_arrays and labels == ["Group"] else labels

    @cached_property
    def entries(self) -> list[Entry]:
        entries = []
        for position in self.in_cov_re:
            part, structure = self.parts[position], self.structures[position]
            prefix, names = self._names(part)
            shared = " = ".join(names)
            for row, name in enumerate([shared] if structure.homogeneous else names):
                # A covariance that `free` holds at zero keeps its place, as in statsmodels.
                for column in range(row * (part.structure == "us" or part.origin == "re")):
                    entries.append(Entry(f"{prefix}{names[column]} x {name} Cov", position, row, column))
                entries.append(Entry(f"{prefix}{name} Var", position, row, row))
            if isinstance(structure, OneCorrelation):
                entries.append(Entry(f"{prefix}{part.structure} Corr", position, None, None))
        return entries + [Entry(f"{self.parts[position].component} Var", position, 0, 0) for position in self.in_vcomp]

    @cached_property
    def labels(self) -> list[str]:
        return _distinct([entry.label for entry in self.entries])

    def cov_re(self, covariances: Sequence[Floats]) -> Floats:
        return block_diag(np.empty((0, 0)), *(covariances[position] for position in self.in_cov_re))

    def vcomp(self, covariances: Sequence[Floats]) -> Floats:
        return np.array([covariances[position][0, 0] for position in self.in_vcomp])

    def split(self, cov_re: Floats, vcomp: Floats) -> list[Floats]:
        """Each term's covariance, from the two that statsmodels has."""
        cov_re, vcomp, start = np.asarray(cov_re, dtype=float), np.asarray(vcomp, dtype=float), 0
        if cov_re.size != len(self.re_names) ** 2 or vcomp.size != len(self.in_vcomp):
            raise CrossedError(
                f"cov_re must have {len(self.re_names)} rows and columns, and vcomp {len(self.in_vcomp)} items."
            )
        found = dict(zip(self.in_vcomp, vcomp.reshape(-1, 1, 1), strict=True))
        for position in self.in_cov_re:
            own = slice(start, start := start + self.structures[position].size)
            found[position] = np.atleast_2d(cov_re)[own, own]
        covariances = [found[position] for position in range(len(self.parts))]
        members = self.unpack(self.pack(covariances))
        if not np.allclose(
            self.cov_re(members).ravel(), cov_re.ravel(), rtol=1e-6, atol=1e-9 * abs(cov_re).max(initial=0)
        ):
            raise CrossedError("cov_re has entries that this model's random terms do not allow.")
        return covariances

    def pack(self, covariances: Sequence[Floats]) -> Floats:
        return np.array(
            [
                self.structures[e.position].correlation(covariances[e.position][None])[0]  # type: ignore[attr-defined]
                if e.row is None
                else covariances[e.position][e.row, e.column]
                for e in self.entries
            ]
        )

    def unpack(self, values: Floats, use_sqrt: bool = False) -> list[Floats]:
        """With `use_sqrt`, the values are those of Cholesky factors."""
        if len(values) != len(self.entries):
            raise CrossedError(
                f"Expected the {len(self.entries)} covariance parameters {self.labels}, not {len(values)}."
            )
        covariances = []
        for position, structure in enumerate(self.structures):
            own = [(e, value) for e, value in zip(self.entries, values, strict=True) if e.position == position]
            lower = np.zeros((structure.size, structure.size))
            for entry, value in own[: -1 if isinstance(structure, OneCorrelation) else None]:
                lower[entry.row, entry.column] = value
            lower = lower[0, 0] * np.eye(structure.size) if structure.homogeneous else lower
            covariance = lower @ lower.T if use_sqrt else lower + np.tril(lower, -1).T
            if isinstance(structure, OneCorrelation):
                covariance = structure.assemble(structure.variances(covariance[None]), np.array([own[-1][1]]))[0]
            covariances.append(covariance)
        return covariances

    def changes(self, covariances: Sequence[Floats], directions: Sequence[Floats]) -> Floats:
        """The derivatives of the packed values (a row each), along a stack of changes to each term's covariance."""
        rows = []
        for entry in self.entries:
            structure = self.structures[entry.position]
            covariance, change = covariances[entry.position], directions[entry.position]
            if entry.row is not None:
                rows.append(change[:, entry.row, entry.column])
                continue
            i, j = structure.clearest_pair(covariance)  # type: ignore[attr-defined]
            first, second = np.maximum(covariance.diagonal()[[i, j]], 1e-100)
            sds = change[:, i, i] / first + change[:, j, j] / second
            rows.append((change[:, i, j] - covariance[i, j] * sds / 2) / np.sqrt(first * second))
        return np.array(rows)


def _distinct(labels: list[str]) -> list[str]:
    return (
        [label + "'" * labels[:index].count(label) for index, label in enumerate(labels)]
        if len(set(labels)) < len(labels)
        else labels
    )
