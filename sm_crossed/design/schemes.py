"""The named ways to code a factor's levels: each one's matrix, and labels that say what its coefficients compare."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import patsy

from ..support.types import Floats

_DEGREES = ("linear", "quadratic", "cubic", "quartic")


class Columns(NamedTuple):
    """A factor's `matrix` (levels, columns), and what follows the factor's name in each column's label."""

    matrix: Floats
    suffixes: list[str]


def bracketed(matrix: Floats, labels: Sequence[str]) -> Columns:
    return Columns(matrix, [f"[{label}]" for label in labels])


def indicators(levels: Sequence[str]) -> Columns:
    return bracketed(np.eye(len(levels)), levels)


def treatment(levels: Sequence[str], base: int = 0) -> Columns:
    """Each level less the `base`, which is also the intercept."""
    others = [*levels[:base], *levels[base + 1 :]]
    matrix = np.delete(np.eye(len(levels)), base, axis=1)
    return bracketed(matrix, [f"{level} - {levels[base]}" for level in others])


def deviation(levels: Sequence[str]) -> Columns:
    """Each level less the first, with the mean of the levels as the intercept."""
    matrix, suffixes = treatment(levels)
    return Columns(matrix - 1 / len(levels), suffixes)


def sum_to_zero(levels: Sequence[str]) -> Columns:
    """Each level but the last, less the mean of the levels."""
    width = len(levels) - 1
    matrix = np.vstack([np.eye(width), np.full(width, -1.0)])
    return bracketed(matrix, [f"{level} - mean" for level in levels[:-1]])


def successive_differences(levels: Sequence[str]) -> Columns:
    count = len(levels)
    is_later = np.arange(count)[:, None] > np.arange(count - 1)
    labels = [f"{levels[place]} - {levels[place - 1]}" for place in range(1, count)]
    return bracketed(is_later - is_later.mean(axis=0), labels)


def helmert(levels: Sequence[str]) -> Columns:
    """Each level less the mean of the earlier ones, divided by its own position, as in R."""
    places = np.arange(1, len(levels))
    rows = np.arange(len(levels))[:, None]
    matrix = np.where(rows == places, places, 0.0) - (rows < places)
    labels = [f"({levels[place]} - {_mean_of(levels, place)}) / {place + 1}" for place in places.tolist()]
    return bracketed(matrix, labels)


def orthonormal(levels: Sequence[str]) -> Columns:
    """Helmert's columns with a length of 1. Effects on them that share a variance treat all levels alike."""
    matrix = helmert(levels).matrix
    labels = [f"{levels[place]} vs {_mean_of(levels, place)}" for place in range(1, len(levels))]
    return bracketed(matrix / np.linalg.norm(matrix, axis=0), labels)


def polynomial(levels: Sequence[str], scores: Floats | None = None) -> Columns:
    """Orthonormal polynomials in the levels' `scores`, which by default are equally spaced."""
    matrix = patsy.Poly(scores).code_without_intercept(list(levels)).matrix
    labels = [*_DEGREES, *(f"degree {degree}" for degree in range(len(_DEGREES) + 1, len(levels)))]
    return bracketed(matrix, labels[: len(levels) - 1])


def _mean_of(levels: Sequence[str], count: int) -> str:
    """A name for the mean of the first `count` levels."""
    if count == 1:
        return levels[0]
    return f"mean({', '.join(levels[:count])})" if count <= 3 else f"mean({levels[0]} to {levels[count - 1]})"


SCHEMES: dict[str, Callable[[Sequence[str]], Columns]] = {
    "treatment": treatment,
    "sum": sum_to_zero,
    "deviation": deviation,
    "helmert": helmert,
    "sdif": successive_differences,
    "poly": polynomial,
}
