"""R's `contr.*` functions, as a formula calls them. Their columns are labelled as patsy labels the same ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import patsy

from ..support.types import Floats, record
from . import schemes
from .schemes import Columns, bracketed


@record
class RContrast(np.lib.mixins.NDArrayOperatorsMixin):
    """The result of `name(count, ...)`. In arithmetic it is its matrix, as in `contr.sum(3) / 2`."""

    name: str
    count: int | None = None
    base: int = 1
    scores: Floats | None = None

    def columns(self, levels: Sequence[str]) -> Columns:
        if self.count not in (None, len(levels)):
            raise ValueError(f"{self.name}({self.count}) is for {self.count} levels")
        if self.name == "contr.sum":
            return bracketed(schemes.sum_to_zero(levels).matrix, [f"S.{level}" for level in levels[:-1]])
        if self.name == "contr.helmert":
            return bracketed(schemes.helmert(levels).matrix, [f"H.{level}" for level in levels[1:]])
        if self.name == "contr.sdif":
            return schemes.successive_differences(levels)
        if self.name == "contr.poly":
            coded = patsy.Poly(self.scores).code_without_intercept(list(levels))
            return Columns(coded.matrix, coded.column_suffixes)
        base = len(levels) if self.name == "contr.SAS" else self.base
        if not 1 <= base <= len(levels):
            raise ValueError(f"base = {base} is not the position of a level")
        others = [*levels[: base - 1], *levels[base:]]
        return bracketed(schemes.treatment(levels, base - 1).matrix, [f"T.{level}" for level in others])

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


def contr_sas(n: Any = None) -> RContrast:
    return RContrast("contr.SAS", _count("contr.SAS", n))


def contr_sum(n: Any = None) -> RContrast:
    return RContrast("contr.sum", _count("contr.sum", n))


def contr_helmert(n: Any = None) -> RContrast:
    return RContrast("contr.helmert", _count("contr.helmert", n))


def contr_sdif(n: Any = None) -> RContrast:
    return RContrast("contr.sdif", _count("contr.sdif", n))


def contr_poly(n: Any = None, scores: Any = None) -> RContrast:
    return RContrast("contr.poly", _count("contr.poly", n), scores=None if scores is None else np.array(scores, float))


R_CONTRASTS: dict[str, Any] = {
    "contr.treatment": contr_treatment,
    "contr.SAS": contr_sas,
    "contr.sum": contr_sum,
    "contr.helmert": contr_helmert,
    "contr.sdif": contr_sdif,
    "contr.poly": contr_poly,
}
