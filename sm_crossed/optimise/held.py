"""The quantities that a profile can hold at a target: an SD, a correlation, or unbounded parameters.

Each is a monotone function of h = f(a, b, c) + `weights` · the unbounded parameters, where a and b
are two variances in Σ and c is their covariance. The optimiser holds h.
"""

from abc import ABC, abstractmethod

import numpy as np

from ..support.types import Floats
from .space import Space


class Held(ABC):
    """The inner products of `functionals` (3 × width × width) with Σ are a, b and c."""

    def __init__(self, space: Space, weights: Floats | None) -> None:
        self.functionals = np.zeros((3, space.width, space.width))
        self.weights = np.zeros(space.unbounded) if weights is None else np.asarray(weights, dtype=float)

    def derivatives(self, a: float, b: float, c: float) -> tuple[Floats, Floats]:
        """The gradient and Hessian of f."""
        return np.zeros(3), np.zeros((3, 3))

    def rate(self, target: float) -> float:
        """The derivative of h in the quantity."""
        return 1.0

    @abstractmethod
    def restore(self, covariance: Floats, rest: Floats, target: float) -> None:
        """Move one Σ and its unbounded parameters to the target, in place and as little as possible."""


class HeldLinear(Held):
    """`weights` · the unbounded parameters."""

    def restore(self, covariance: Floats, rest: Floats, target: float) -> None:
        rest += self.weights * (target - self.weights @ rest) / (self.weights @ self.weights)


class HeldExponential(HeldLinear):
    """`unit` × exp(`weights` · the unbounded parameters), such as a σ whose logarithm is a parameter."""

    def __init__(self, space: Space, weights: Floats, unit: float = 1.0) -> None:
        super().__init__(space, weights)
        self.unit = unit

    def rate(self, target: float) -> float:
        return 1 / target

    def restore(self, covariance: Floats, rest: Floats, target: float) -> None:
        super().restore(covariance, rest, np.log(target / self.unit))


class _HeldEntry(Held):
    """The parameter of the block at `position` that holds entry (`row`, `column`), in the data's columns."""

    def __init__(self, space: Space, position: int, row: int, column: int, weights: Floats | None) -> None:
        super().__init__(space, weights)
        self.block = space.blocks[position]
        structure = self.block.structure
        parameters = structure.parameters([""] * structure.size)
        self.parameter = next(one for one in parameters if one.entries[max(row, column), min(row, column)])
        first, second = self.block.transform[[row, column]]
        mixed = np.outer(first, second)
        self.block.of(self.functionals)[...] = [np.outer(first, first), np.outer(second, second), (mixed + mixed.T) / 2]


class HeldSD(_HeldEntry):
    """The SD of a block's column, times exp(`weights` · the unbounded parameters) if Σ is relative to a scale."""

    def __init__(self, space: Space, position: int, row: int, weights: Floats | None = None) -> None:
        super().__init__(space, position, row, row, weights)

    def derivatives(self, a: float, b: float, c: float) -> tuple[Floats, Floats]:
        """f is log(a) / 2."""
        return np.array([0.5 / a, 0, 0]), np.diag([-0.5 / a**2, 0, 0])

    def rate(self, target: float) -> float:
        return 1 / target

    def restore(self, covariance: Floats, rest: Floats, target: float) -> None:
        variance = abs(np.vdot(self.functionals[0], covariance)) + 1e-100
        factor = target / np.exp(self.weights @ rest) / np.sqrt(variance)
        own = self.block.of(covariance)
        own[...] = self.block.structure.with_scaled_sd(own, self.block.transform, self.parameter, factor)


class HeldCorrelation(_HeldEntry):
    """The correlation of two of a block's columns."""

    def __init__(self, space: Space, position: int, row: int, column: int) -> None:
        super().__init__(space, position, row, column, None)

    def derivatives(self, a: float, b: float, c: float) -> tuple[Floats, Floats]:
        """f is c / √(ab)."""
        gradient = np.array([-c / (2 * a), -c / (2 * b), 1])
        hessian = np.array(
            [
                [3 * c / (4 * a * a), c / (4 * a * b), -1 / (2 * a)],
                [c / (4 * a * b), 3 * c / (4 * b * b), -1 / (2 * b)],
                [-1 / (2 * a), -1 / (2 * b), 0],
            ]
        )
        return gradient / np.sqrt(a * b), hessian / np.sqrt(a * b)

    def restore(self, covariance: Floats, rest: Floats, target: float) -> None:
        own = self.block.of(covariance)
        own[...] = self.block.structure.with_correlation(own, self.block.transform, self.parameter, target)


def held_entry(space: Space, position: int, row: int, column: int, weights: Floats | None = None) -> Held:
    """An SD if `row` is `column`, and otherwise a correlation, which no scale changes."""
    if row == column:
        return HeldSD(space, position, row, weights)
    return HeldCorrelation(space, position, row, column)
