"""Covariance structures. Each gives unbounded parameters θ around a current Σ, and Σ's derivatives in them.

Arrays have a leading batch axis. At a boundary, θ has a zero that Σ depends on quadratically, so that a false
boundary shows as negative curvature.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, lru_cache

import numpy as np

from ..support.arrays import Floats, Indices
from ..support.blocks import diagonal, eigen
from ..support.record import record

# Too small to change the likelihood. Dividing by its root is exact, as each axis keeps its own scale throughout.
LEAST_VARIANCE = 1e-24


@record
class Chart:
    """Σ = axes · diag(spreads²) · axes′, with `directions` ∂Σ/∂θ and `curvature` G → tr(G ∂²Σ/∂θ∂θ′).

    No spread is quite zero. `step_scale` is how far each parameter moves before the likelihood changes its shape.
    """

    axes: Floats
    sds: Floats
    directions: Floats
    curvature: Callable[[Floats], Floats]
    step_scale: Floats


@record
class Structure(ABC):
    """A family of `size` × `size` covariance matrices; `homogeneous` ones have one variance for all columns."""

    size: int
    homogeneous: bool = False

    @property
    @abstractmethod
    def parameter_count(self) -> int: ...

    @abstractmethod
    def chart(self, covariance: Floats, noise: Floats | float) -> Chart:
        """The parameters around `covariance`. `noise` is the sampling variance of one level's effect."""

    @abstractmethod
    def move(self, covariance: Floats, step: Floats) -> Floats:
        """Σ after a step in the parameters of its chart."""

    @abstractmethod
    def nearest(self, matrix: Floats, floor: Floats | float) -> Floats:
        """A member of the family near a symmetric matrix, with no variance under `floor`."""

    @abstractmethod
    def snap(self, covariance: Floats, negligible: Floats | float) -> Floats:
        """Σ with each variance under `negligible` set to zero."""

    @abstractmethod
    def linear_basis(self) -> Floats | None:
        """Matrices that span the family, if it is linear."""

    @cached_property
    def variance_of_column(self) -> Floats:
        """Which columns each variance belongs to, as a 0/1 matrix with a row a variance."""
        return np.ones((1, self.size)) if self.homogeneous else np.eye(self.size)

    def inside(self, covariance: Floats, noise: Floats | float) -> Floats:
        """A member near `covariance` that is clear of the boundary."""
        return self.nearest(covariance, noise)

    @cached_property
    def identity(self) -> Floats:
        return np.eye(self.size)

    def variances(self, matrix: Floats) -> Floats:
        variances = matrix.diagonal(0, -2, -1)
        return variances.mean(-1, keepdims=True) if self.homogeneous else variances


def spectrum(covariance: Floats, least: float = 0) -> tuple[Floats, Floats]:
    """Principal axes and the standard deviations along them, largest first."""
    variances, axes = eigen(covariance)
    return axes[..., ::-1], np.sqrt(np.maximum(variances[..., ::-1], least))


class Unstructured(Structure):
    """θ is a Cholesky factor in Σ's own principal axes. Its zero pivots come last, where they hide no direction."""

    @cached_property
    def _entries(self) -> tuple[Indices, Indices]:
        return np.nonzero(np.tri(self.size))  # type: ignore[return-value]

    @property
    def parameter_count(self) -> int:
        return self.size * (self.size + 1) // 2

    @cached_property
    def _places(self) -> Indices:
        return self._entries[0] * self.size + self._entries[1]

    @cached_property
    def _same_column(self) -> Floats:
        return 2.0 * np.equal.outer(self._entries[1], self._entries[1])

    def chart(self, covariance: Floats, noise: Floats | float) -> Chart:
        axes, sds = spectrum(covariance, LEAST_VARIANCE)
        rows, columns = self._entries
        turned = axes.mT.take(rows, 1)
        half = turned[..., None] * (axes.mT * sds[..., None]).take(columns, 1)[:, :, None]
        step_scale = np.sqrt(sds**2 + noise).take(rows, 1)
        return Chart(axes, sds, half + half.mT, lambda g: turned @ g @ turned.mT * self._same_column, step_scale)

    def move(self, covariance: Floats, step: Floats) -> Floats:
        axes, sds = spectrum(covariance)
        change = np.zeros((len(step), self.size**2))
        change[:, self._places] = step
        factor = axes * sds[:, None] + axes @ change.reshape(covariance.shape)
        return factor @ factor.mT

    def nearest(self, matrix: Floats, floor: Floats | float) -> Floats:
        variances, axes = eigen(matrix)
        return axes * np.maximum(variances, floor)[:, None] @ axes.mT

    def snap(self, covariance: Floats, negligible: Floats | float) -> Floats:
        variances, axes = eigen(covariance)
        if variances.min() >= negligible:
            return covariance
        return axes * np.where(variances < negligible, 0, variances)[:, None] @ axes.mT

    def linear_basis(self) -> Floats:
        rows, columns = self._entries
        basis = np.zeros((len(rows), self.size, self.size))
        basis[np.arange(len(rows)), rows, columns] = basis[np.arange(len(rows)), columns, rows] = 1
        return basis


class Diagonal(Structure):
    """θ is the standard deviations."""

    @property
    def parameter_count(self) -> int:
        return len(self.variance_of_column)

    @cached_property
    def _basis(self) -> Floats:
        return self.variance_of_column[:, None] * np.eye(self.size)

    def _assemble(self, variances: Floats) -> Floats:
        return variances[:, None] * self.identity

    def chart(self, covariance: Floats, noise: Floats | float) -> Chart:
        variances = self.variances(covariance)
        sds = np.sqrt(variances + LEAST_VARIANCE)

        def curvature(gradient: Floats) -> Floats:
            return 2 * self.variance_of_column * gradient.diagonal(0, -2, -1)[:, None] @ self.variance_of_column.T

        directions = 2 * sds[..., None, None] * self._basis
        return Chart(self.identity, sds, directions, curvature, np.sqrt(variances + noise))

    def move(self, covariance: Floats, step: Floats) -> Floats:
        return self._assemble((np.sqrt(self.variances(covariance)) + step) ** 2)

    def nearest(self, matrix: Floats, floor: Floats | float) -> Floats:
        return self._assemble(np.maximum(self.variances(matrix), floor))

    def snap(self, covariance: Floats, negligible: Floats | float) -> Floats:
        return np.where(covariance < negligible, 0, covariance)

    def linear_basis(self) -> Floats:
        return self._basis


class OneCorrelation(Structure):
    """Σ = S R(ρ) S. θ is the standard deviations' square roots, which keeps their signs, then an angle for ρ."""

    @property
    @abstractmethod
    def lowest(self) -> float:
        """The least ρ for which R is a correlation matrix."""

    @property
    @abstractmethod
    def powers(self) -> Indices:
        """R's entries are ρ to these powers."""

    @property
    def parameter_count(self) -> int:
        return len(self.variance_of_column) + 1

    def correlation(self, covariance: Floats) -> Floats:
        """ρ, read from the entries that hold it best; 0 where the variances leave it undefined."""
        sds = np.sqrt(np.maximum(covariance.diagonal(0, -2, -1), 0))
        products = sds[:, :, None] * sds[:, None]
        total = (products**2)[:, self.powers == 1].sum(-1)
        estimate = (covariance * products)[:, self.powers == 1].sum(-1) / np.where(total > 0, total, 1)
        return np.clip(estimate, self.lowest, 1)

    def clearest_pair(self, covariance: Floats) -> tuple[int, int]:
        """The entry of one Σ, among those whose correlation is ρ, that has the largest variances."""
        products = np.outer(covariance.diagonal(), covariance.diagonal())
        return divmod(int(np.where(self.powers == 1, products, -1).argmax()), self.size)

    def _parameters(self, covariance: Floats) -> tuple[Floats, Floats]:
        share = (self.correlation(covariance) - self.lowest) / (1 - self.lowest)
        return self.variances(covariance) ** 0.25, np.arcsin(np.sqrt(share))

    def assemble(self, variances: Floats, correlation: Floats) -> Floats:
        sds = np.sqrt(variances) @ self.variance_of_column
        return sds[:, :, None] * sds[:, None] * correlation[:, None, None] ** self.powers

    def chart(self, covariance: Floats, noise: Floats | float) -> Chart:
        roots, angle = self._parameters(covariance)
        owner, powers, span = self.variance_of_column, self.powers, 1 - self.lowest
        angle = angle[:, None, None]
        rho = self.lowest + span * np.sin(angle) ** 2
        rate, acceleration = span * np.sin(2 * angle), 2 * span * np.cos(2 * angle)
        slope = powers * rho ** np.maximum(powers - 1, 0)
        pattern, turning = rho**powers, slope * rate
        bending = powers * (powers - 1) * rho ** np.maximum(powers - 2, 0) * rate**2 + slope * acceleration
        sds = (roots**2 @ owner)[:, None]
        growth = 2 * roots[..., None] * owner
        half = growth[..., None] * sds[:, None] * pattern[:, None]
        products = sds.mT * sds

        def curvature(gradient: Floats) -> Floats:
            scales = 2 * growth @ (gradient * pattern) @ growth.mT
            diagonal(scales)[...] += 4 * (owner @ (gradient * pattern) @ sds.mT)[..., 0]
            mixed = 2 * growth @ (gradient * turning) @ sds.mT
            corner = (gradient * bending * products).sum((-2, -1), keepdims=True)
            return np.block([[scales, mixed], [mixed.mT, corner]])

        directions = np.concatenate([half + half.mT, (products * turning)[:, None]], axis=1)
        step_scale = np.column_stack([(roots**4 + noise) ** 0.25 / 2, np.full(len(roots), 0.5)])
        return Chart(*spectrum(covariance, LEAST_VARIANCE), directions, curvature, step_scale)

    def move(self, covariance: Floats, step: Floats) -> Floats:
        roots, angle = self._parameters(covariance)
        correlation = self.lowest + (1 - self.lowest) * np.sin(angle + step[:, -1]) ** 2
        # A variance of exactly zero would lose ρ.
        return self.assemble(np.maximum((roots + step[:, :-1]) ** 4, 1e-60), correlation)

    def nearest(self, matrix: Floats, floor: Floats | float) -> Floats:
        matrix = Unstructured(self.size).nearest(matrix, floor)
        return self.assemble(self.variances(matrix), self.correlation(matrix))

    def inside(self, covariance: Floats, noise: Floats | float) -> Floats:
        correlation = np.clip(self.correlation(covariance), 0.99 * self.lowest, 0.99)
        return self.assemble(np.maximum(self.variances(covariance), noise), correlation)

    def snap(self, covariance: Floats, negligible: Floats | float) -> Floats:
        variances, correlation = self.variances(covariance), self.correlation(covariance)
        for bound in (self.lowest, 1.0):
            correlation = np.where(abs(correlation - bound) * variances.max(-1) < negligible, bound, correlation)
        # Covariances are linear in a standard deviation, so that is what must be negligible.
        return self.assemble(
            np.where(variances * variances.max(-1)[:, None] < negligible**2, 0, variances), correlation
        )


class CompoundSymmetric(OneCorrelation):
    @property
    def lowest(self) -> float:
        return -1 / (self.size - 1)

    @cached_property
    def powers(self) -> Indices:
        return 1 - np.eye(self.size, dtype=int)

    def linear_basis(self) -> Floats | None:
        return np.array([np.eye(self.size), self.powers]) if self.homogeneous else None


class Autoregressive(OneCorrelation):
    @property
    def lowest(self) -> float:
        return -1.0

    @cached_property
    def powers(self) -> Indices:
        return abs(np.arange(self.size)[:, None] - np.arange(self.size))

    def linear_basis(self) -> None:
        return None


STRUCTURES: dict[str, Callable[[int, bool], Structure]] = {
    "us": Unstructured,
    "diag": Diagonal,
    "cs": CompoundSymmetric,
    "ar1": Autoregressive,
}


@lru_cache(maxsize=64)
def structure_named(name: str, size: int, homogeneous: bool) -> Structure:
    return Diagonal(1) if size == 1 else STRUCTURES[name](size, homogeneous)
