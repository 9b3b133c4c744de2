"""What every covariance structure provides.

To the optimiser it gives a *chart*: unbounded parameters θ around a current Σ, and Σ's derivatives in them. At a
boundary, θ has a zero that Σ depends on quadratically, so that a false boundary shows as negative curvature. To the
reports it gives its SDs and correlations, by name. Arrays have a leading batch axis, unless a method speaks of one Σ.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np

from ..support import Floats, Mask, record
from ..support.blocks import eigen


class StructureKind:
    """What formulas and designs know of a covariance structure, before it has a size."""

    # What a formula calls it.
    name: ClassVar[str]
    # The values that `hom` may take, with the default first.
    homogeneous_choices: ClassVar[tuple[bool, ...]] = (False, True)
    # Whether any Σ is allowed. Recoding the columns, as in whitening, then leaves the model the same.
    is_free: ClassVar[bool] = False
    is_correlated: ClassVar[bool] = True
    # Whether pairs of columns are tied to common correlations, which a zero variance can hide.
    shares_correlations: ClassVar[bool] = False
    # Whether its correlations depend on the distance between times, so that their order and any gaps matter.
    is_ordered: ClassVar[bool] = False
    # Whether that distance may be any number. Such times are not columns.
    is_continuous: ClassVar[bool] = False
    # The other structures that are special cases of it.
    special_cases: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def includes(cls, name: str) -> bool:
        """Whether it can have any correlations that the structure with this `name` can."""
        return cls.is_free or name in (cls.name, *cls.special_cases)

    @classmethod
    def pair_name(cls, visits: Sequence[str], pair: Sequence[int]) -> str:
        """Which residuals a correlation is between. `pair` has the places of two `visits` that have it, or none."""
        if cls.is_ordered and cls.shares_correlations:
            return f"lag {pair[1] - pair[0] if pair else 1}"
        return "any two rows" if cls.shares_correlations else ", ".join(visits[place] for place in pair)


class ContinuousTime(StructureKind):
    """`ou`, which is `residual.OrnsteinUhlenbeck` for residuals and `stationary.DecayingChain` for a random term."""

    name = "ou"
    homogeneous_choices = (True,)
    shares_correlations = True
    is_ordered = True
    is_continuous = True
    special_cases = ("ar1",)


# Too small to change the likelihood. Dividing by its root is exact, as each axis keeps its own scale.
LEAST_VARIANCE = 1e-24
# Rounding turns a zero eigenvalue into an SD of about this share of the largest.
ROUNDED_SD = 3e-8


@record
class Chart:
    """Σ = axes · diag(sds²) · axes′, where no SD is quite zero.

    `directions` is ∂Σ/∂θ (batch × θ × size × size), and `curvature` takes G to tr(G ∂²Σ/∂θ∂θ′).
    `step_scale` is how far each parameter moves before the likelihood changes its shape.
    """

    axes: Floats
    sds: Floats
    directions: Floats
    curvature: Callable[[Floats], Floats]
    step_scale: Floats


@record
class StructureParameter:
    """An SD or a correlation, named as lme4's `confint` names it, without the group.

    `entries` marks the entries of Σ that share it, and (`row`, `column`) is the one to read it from.
    """

    name: str
    kind: Literal["sd", "correlation"]
    row: int
    column: int
    bounds: tuple[float, float]
    entries: Mask


@record
class Structure(StructureKind, ABC):
    """A family of `size` × `size` covariance matrices.

    Each column has a variance of its own, unless the structure is `homogeneous`, with one for all.
    Or `groups` has a label for each column, and columns with the same label share a variance.
    """

    size: int
    homogeneous: bool = False
    groups: tuple[str, ...] | None = None
    lowest_correlation = -1.0

    # Which parameters there are.

    @cached_property
    def variance_of_column(self) -> Floats:
        """Which columns each variance belongs to, as a 0/1 matrix (variances × size)."""
        if self.homogeneous:
            return np.ones((1, self.size))
        if self.groups is None:
            return np.eye(self.size)
        labels = dict.fromkeys(self.groups)
        return np.array([[own == label for own in self.groups] for label in labels], dtype=float)

    @property
    def correlation_entries(self) -> Mask:
        """The entries below the diagonal that equal each correlation (correlations × size × size). By default, none."""
        return np.empty((0, self.size, self.size), dtype=bool)

    def correlation_names(self, names: Sequence[str]) -> list[str]:
        """The names of the correlations, from those of the columns."""
        return []

    @cached_property
    def parameter_count(self) -> int:
        return len(self.variance_of_column) + len(self.correlation_entries)

    @property
    def is_saturated(self) -> bool:
        """Whether it allows any Σ at this size, as one correlation does for two columns."""
        return self.parameter_count == self.size * (self.size + 1) // 2

    def parameters(self, names: Sequence[str], covariance: Floats | None = None) -> list[StructureParameter]:
        """The SDs and correlations, in lme4's order, for columns with these `names`.

        Given one Σ, a shared correlation is read from its pair with the largest variances.
        """
        found = []
        for shared in self.variance_of_column.astype(bool):
            first = int(shared.argmax())
            name = "sd" if self.homogeneous else f"sd_{(self.groups or names)[first]}"
            found.append(StructureParameter(name, "sd", first, first, (0.0, np.inf), np.diag(shared)))
        variances = np.ones(self.size) if covariance is None else covariance.diagonal()
        clearness = np.outer(variances, variances)
        bounds = (self.lowest_correlation, 1.0)
        for name, entries in zip(self.correlation_names(names), self.correlation_entries, strict=True):
            row, column = divmod(int(np.where(entries, clearness, -1).argmax()), self.size)
            found.append(StructureParameter(name, "correlation", row, column, bounds, entries))
        if self.is_free:
            found.sort(key=lambda parameter: (parameter.column, parameter.row))
        return found

    def reported(self, correlations: Floats) -> Floats:
        """Correlations as users know them. They are themselves, unless they stand for a rate."""
        return correlations

    def unreported(self, values: Floats) -> Floats:
        return values

    def unreported_slope(self, values: Floats) -> Floats:
        return np.ones(np.shape(values))

    def shown_correlations(self, row: int) -> Sequence[int]:
        """The columns whose correlations with `row` a table shows."""
        return range(row if self.is_correlated else 0)

    # Between Σ and those parameters.

    @cached_property
    def identity(self) -> Floats:
        return np.eye(self.size)

    def variances(self, matrix: Floats) -> Floats:
        """The mean of the diagonal over each variance's columns (batch × variances)."""
        return matrix.diagonal(0, -2, -1) @ (self.variance_of_column.T / self.variance_of_column.sum(axis=1))

    def correlations(self, covariance: Floats) -> Floats:
        """Batch × correlations. Large variances count most, and zero ones leave a correlation of 0."""
        sds = np.sqrt(np.maximum(covariance.diagonal(0, -2, -1), 0))
        products = sds[:, :, None] * sds[:, None]
        entries = self.correlation_entries.reshape(-1, self.size**2).T
        weights = (products**2).reshape(len(sds), -1) @ entries
        totals = (covariance * products).reshape(len(sds), -1) @ entries
        return np.clip(totals / np.where(weights > 0, weights, 1), self.lowest_correlation, 1)

    def correlation_matrix(self, correlations: Floats) -> Floats:
        below = np.tensordot(correlations, self.correlation_entries, 1)
        return self.identity + below + below.mT

    def assemble(self, variances: Floats, correlations: Floats) -> Floats:
        """Σ from `variances` (batch × variances) and `correlations` (batch × correlations)."""
        sds = np.sqrt(variances) @ self.variance_of_column
        return sds[:, :, None] * sds[:, None] * self.correlation_matrix(correlations)

    def root(self, covariance: Floats) -> Floats:
        """An F with FF′ = Σ. Where Σ is singular, F has columns of exact zeros."""
        axes, sds = spectrum(covariance)
        return axes * np.where(sds < ROUNDED_SD * sds[:, :1], 0, sds)[:, None]

    def eigenvalues(self, root: Floats, gram: Floats) -> Floats:
        """The variances that one `root` adds to a row, in columns whose Z′Z/n is `gram`.

        A zero among them makes a fit singular. Uncorrelated columns have one each, in their order.
        """
        return (root.T @ gram @ root).diagonal()

    @abstractmethod
    def linear_basis(self) -> Floats | None:
        """Matrices that span the family, if it is linear."""

    # For the optimiser.

    @abstractmethod
    def chart(self, covariance: Floats, noise: Floats | float) -> Chart:
        """The parameters around Σ. `noise` is the sampling variance of one level's effect."""

    @abstractmethod
    def move(self, covariance: Floats, step: Floats) -> Floats:
        """Σ after a step in the parameters of its chart."""

    @abstractmethod
    def nearest(self, matrix: Floats, floor: Floats | float) -> Floats:
        """A member of the family near a symmetric matrix, with no variance under `floor`."""

    def inside(self, covariance: Floats, noise: Floats | float) -> Floats:
        """A member near a symmetric matrix that is clear of the boundary."""
        return self.nearest(covariance, noise)

    @abstractmethod
    def snap(self, covariance: Floats, negligible: Floats | float) -> Floats:
        """Σ with each variance under `negligible` set to zero."""

    # For profiles. A parameter is that of T Σ T′, where T is `transform`: diagonal, unless `is_free`.

    def with_scaled_sd(self, covariance: Floats, transform: Floats, sd: StructureParameter, factor: float) -> Floats:
        """One Σ, with an SD multiplied by `factor`."""
        factors = np.where(sd.entries.diagonal(), factor, 1)
        return covariance * np.outer(factors, factors)

    def with_correlation(
        self, covariance: Floats, transform: Floats, correlation: StructureParameter, target: float
    ) -> Floats:
        """One Σ, with a correlation moved to `target`, and as little else changed as possible."""
        raise NotImplementedError(f"{self.name} has no correlation.")


def spectrum(covariance: Floats, least: float = 0) -> tuple[Floats, Floats]:
    """Principal axes and the standard deviations along them, largest first.

    A chart's θ depends on the axes' signs, so a matrix must get the same ones in a batch of any size.
    """
    if covariance.shape[-1] == 1:
        return np.ones(covariance.shape), np.sqrt(np.maximum(covariance[..., 0], least))
    variances, axes = eigen(np.where(np.isfinite(covariance), covariance, 0))
    return axes[..., ::-1], np.sqrt(np.maximum(variances[..., ::-1], least))


def with_floor(matrix: Floats, floor: Floats | float) -> Floats:
    """The nearest symmetric matrix with no eigenvalue under `floor`."""
    variances, axes = eigen(matrix)
    return axes * np.maximum(variances, floor)[:, None] @ axes.mT
