"""The named ways to code a factor's levels, labelled by what their coefficients compare, and R's `contr.*`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import patsy

from ...support.types import Floats, record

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


def polynomial(levels: Sequence[str]) -> Columns:
    """Orthonormal polynomials in equally spaced levels."""
    matrix = patsy.Poly().code_without_intercept(list(levels)).matrix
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


@record
class RContrast(np.lib.mixins.NDArrayOperatorsMixin):
    """R's `name(count, ...)`, with patsy's labels. In arithmetic it is its matrix, as in `contr.sum(3) / 2`."""

    name: str
    count: int | None = None
    base: int = 1
    scores: Floats | None = None

    def columns(self, levels: Sequence[str]) -> Columns:
        if self.count not in (None, len(levels)):
            raise ValueError(f"{self.name}({self.count}) is for {self.count} levels")
        if self.name == "contr.sum":
            return bracketed(sum_to_zero(levels).matrix, [f"S.{level}" for level in levels[:-1]])
        if self.name == "contr.helmert":
            return bracketed(helmert(levels).matrix, [f"H.{level}" for level in levels[1:]])
        if self.name == "contr.sdif":
            return successive_differences(levels)
        if self.name == "contr.poly":
            coded = patsy.Poly(self.scores).code_without_intercept(list(levels))
            return Columns(coded.matrix, coded.column_suffixes)
        base = len(levels) if self.name == "contr.SAS" else self.base
        if not 1 <= base <= len(levels):
            raise ValueError(f"base = {base} is not the position of a level")
        others = [*levels[: base - 1], *levels[base:]]
        return bracketed(treatment(levels, base - 1).matrix, [f"T.{level}" for level in others])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        if self.count is None:
            raise ValueError(f"as a matrix, {self.name} needs the number of levels, as in {self.name}(3)")
        return self.columns([str(level) for level in range(self.count)]).matrix

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **options: Any) -> Any:
        matrices = [np.asarray(value) if isinstance(value, RContrast) else value for value in inputs]
        return getattr(function, method)(*matrices, **options)


def _count(name: str, n: Any) -> int | None:
    """As in R, `n` is the number of levels, or the levels themselves."""
    if n is None:
        return None
    if np.size(n) > 1:
        return int(np.size(n))
    value = np.asarray(n).item()
    if isinstance(value, str) or value != int(value) or value < 2:
        raise ValueError(
            f"{name} takes the number of levels first, not {value!r}. "
            "To choose a reference level, write contr.treatment(3, base = 2) or Treatment('name')"
        )
    return int(value)


def contr_treatment(n: Any = None, base: Any = 1) -> RContrast:
    position = np.asarray(base).item()
    if isinstance(position, str) or position != int(position):
        raise ValueError(f"base is a level's position, not {position!r}. For its name, write Treatment({position!r})")
    return RContrast("contr.treatment", _count("contr.treatment", n), int(position))


def contr_poly(n: Any = None, scores: Any = None) -> RContrast:
    return RContrast("contr.poly", _count("contr.poly", n), scores=None if scores is None else np.array(scores, float))


def _of_count(name: str) -> Callable[..., RContrast]:
    return lambda n=None: RContrast(name, _count(name, n))


R_CONTRASTS = {name: _of_count(name) for name in ("contr.SAS", "contr.sum", "contr.helmert", "contr.sdif")}
R_CONTRASTS |= {"contr.treatment": contr_treatment, "contr.poly": contr_poly}
