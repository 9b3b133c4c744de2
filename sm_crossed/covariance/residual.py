"""Correlations that are a function of the distance between two times, with one unbounded parameter z.

Where it falls geometrically the residuals are a Markov chain, so a series of any length needs only the correlation
of each row with the one before it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from ..support import Floats

# Times are often rounded, as 0, 16.7, 33.3 are. A distance this close to a whole number of steps is that number.
STEP_TOLERANCE = 0.02


def in_whole_steps(steps: Floats) -> Floats:
    """Those that are whole but for rounding are made so, and the others are left."""
    whole = np.rint(steps)
    return np.where(abs(steps - whole) <= STEP_TOLERANCE, whole, steps)


class Serial(ABC):
    """The reported parameter has a `name` and a `lowest` value. One of the `kind` "sd" has no highest."""

    name: ClassVar[str]
    kind: ClassVar[Literal["sd", "correlation"]]
    lowest = 0.0

    @abstractmethod
    def correlation(self, z: Floats, distance: Floats) -> Floats: ...

    @abstractmethod
    def slope(self, z: Floats, distance: Floats) -> Floats:
        """The correlation's derivative in z, at distances above zero."""

    def candidates(self, distance: float) -> Floats:
        """Values of z from which to choose a start, if this `distance` is typical."""
        return self.unbounded(START_CORRELATIONS)

    @abstractmethod
    def reported(self, z: Floats) -> Floats:
        """The parameter as users know it."""

    @abstractmethod
    def unbounded(self, reported: Floats) -> Floats:
        """The inverse of `reported`."""

    @abstractmethod
    def unbounded_slope(self, reported: Floats) -> Floats: ...


# The correlations of neighbours among which a start is chosen.
START_CORRELATIONS = np.array([0.1, 0.25, 0.4, 0.55, 0.7, 0.8, 0.88, 0.94, 0.98, 0.995])


@dataclass(frozen=True)
class OrnsteinUhlenbeck(Serial):
    """exp(−rate × distance), with z the log of the rate."""

    name = "rate"
    kind: ClassVar[Literal["sd", "correlation"]] = "sd"

    def correlation(self, z: Floats, distance: Floats) -> Floats:
        return np.exp(-np.exp(z) * distance)

    def slope(self, z: Floats, distance: Floats) -> Floats:
        decay = np.exp(z) * distance
        return -decay * np.exp(-decay)

    def candidates(self, distance: float) -> Floats:
        return np.log(-np.log(START_CORRELATIONS) / distance)

    def reported(self, z: Floats) -> Floats:
        return np.exp(z)

    def unbounded(self, reported: Floats) -> Floats:
        return np.log(reported)

    def unbounded_slope(self, reported: Floats) -> Floats:
        return 1 / reported


class PositiveAutoregression(OrnsteinUhlenbeck):
    """ρ to the power of the distance, where the distances leave a negative ρ undefined or indistinguishable."""

    name = "cor"
    kind = "correlation"

    def reported(self, z: Floats) -> Floats:
        return np.exp(-np.exp(z))

    def unbounded(self, reported: Floats) -> Floats:
        return np.log(-np.log(reported))

    def unbounded_slope(self, reported: Floats) -> Floats:
        return 1 / (reported * np.log(reported))


@dataclass(frozen=True)
class Autoregression(Serial):
    """ρ to the power of the distance. All distances are multiples of an odd `step`, and tanh z is ρ to that power.

    That is 1 unless the rows have only every third level of a factor, say. In ρ itself, their likelihood would be
    flat around zero.
    """

    step: int = 1
    name = "cor"
    kind = "correlation"
    lowest = -1.0

    def correlation(self, z: Floats, distance: Floats) -> Floats:
        steps = in_whole_steps(distance) / self.step
        # A new row may fall between the steps, where only the size of the correlation is defined.
        sign = np.where((z < 0) & (np.rint(steps) % 2 == 1), -1.0, 1.0)
        return sign * np.tanh(abs(z)) ** steps

    def slope(self, z: Floats, distance: Floats) -> Floats:
        distance = in_whole_steps(distance)
        return distance / self.step * self.correlation(z, distance - self.step) / np.cosh(z) ** 2

    def candidates(self, distance: float) -> Floats:
        positive = np.arctanh(START_CORRELATIONS ** (self.step / distance))
        return np.concatenate([positive, -positive[:-3]])

    def reported(self, z: Floats) -> Floats:
        return np.sign(z) * np.tanh(abs(z)) ** (1 / self.step)

    def unbounded(self, reported: Floats) -> Floats:
        return np.arctanh(reported**self.step)

    def unbounded_slope(self, reported: Floats) -> Floats:
        return self.step * reported ** (self.step - 1) / (1 - reported ** (2 * self.step))


@dataclass(frozen=True)
class Exchangeable(Serial):
    """The same ρ at every distance, among up to `size` rows.

    The eigenvalue for their mean is `least` + sinh²z times that for their contrasts, so z = 0 is ρ's lower bound.
    """

    size: int
    least: float
    name = "cor"
    kind = "correlation"

    @property
    def lowest(self) -> float:  # type: ignore[override]
        return -1 / (self.size - 1)

    def correlation(self, z: Floats, distance: Floats) -> Floats:
        return np.where(distance == 0, 1, self.reported(z))

    def slope(self, z: Floats, distance: Floats) -> Floats:
        return np.sinh(2 * z) * (1 - self.reported(z)) ** 2 / self.size

    def reported(self, z: Floats) -> Floats:
        excess = self.least + np.sinh(z) ** 2 - 1
        return excess / (excess + self.size)

    def unbounded(self, reported: Floats) -> Floats:
        ratio = 1 + self.size * reported / (1 - reported)
        return np.arcsinh(np.sqrt(np.maximum(ratio - self.least, 1e-100)))

    def unbounded_slope(self, reported: Floats) -> Floats:
        return 1 / self.slope(self.unbounded(reported), np.ones(1))


SERIAL = ("ar1", "ou")


def serial_named(name: str, distances: Floats) -> Serial:
    """The "ou" or "ar1" correlation, for series with these distances between neighbours."""
    if name == "ou":
        return OrnsteinUhlenbeck()
    whole = np.rint(distances)
    if len(distances) and whole.min() >= 1 and abs(distances - whole).max() <= STEP_TOLERANCE:
        step = int(np.gcd.reduce(whole.astype(np.int64)))
        if step % 2:
            return Autoregression(step)
    return PositiveAutoregression()
