"""A factor's columns, from whatever the caller gave as its coding.

R's functions, names, matrices and data frames mean what they do in R: they give the contrasts, and a factor that
is coded in full gets indicators. patsy's own objects keep patsy's meaning. The named schemes label each
column by what its coefficient compares.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy
from patsy.contrasts import code_contrast_matrix

from ...support import CrossedError, Floats, FormulaError, record
from ..tables.values import Labels, examples, level_text

_DEGREES = ("linear", "quadratic", "cubic", "quartic")


class Columns(NamedTuple):
    """A factor's `matrix` (levels, columns), and what follows the factor's name in each column's label."""

    matrix: Floats
    suffixes: list[str]


def bracketed(matrix: Floats, labels: Sequence[str]) -> Columns:
    return Columns(matrix, [f"[{label}]" for label in labels])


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


# A frame with this among its `attrs` has rows of zeros for the levels that it does not list.
_ZERO_ELSEWHERE = "zero_for_other_levels"


@record
class Matrix:
    """Numbers or a data frame that were given as contrasts, to be read as R reads them."""

    given: Any


def hypotheses(comparisons: Mapping[str, Mapping[Any, float]]) -> pd.DataFrame:
    """Contrasts for a factor, such that each coefficient estimates one comparison of its levels' means.

    Parameters
    ----------
    comparisons : dict
        For each coefficient's label, the weights of the levels, which must sum to zero.
        A level that is left out has a weight of zero.

    Returns
    -------
    DataFrame
        A row for each level and a column for each comparison, for the argument `contrasts`.

    Examples
    --------
    >>> dose = smc.hypotheses({
    ...     "drug - placebo": {"low": 0.5, "high": 0.5, "placebo": -1},
    ...     "high - low": {"high": 1, "low": -1},
    ... })
    >>> smc.mixedlm("y ~ dose + (1 | site)", data, contrasts={"dose": dose}).fit()
    """
    listed = list(comparisons.values()) if isinstance(comparisons, Mapping) else []
    if not listed or not all(isinstance(weights, Mapping | pd.Series) for weights in listed):
        raise CrossedError("hypotheses takes the levels' weights for each label, as in {'b - a': {'b': 1, 'a': -1}}.")
    levels = list(dict.fromkeys(level for weights in listed for level in dict(weights)))
    matrix = _numbers([[dict(weights).get(level, 0) for level in levels] for weights in listed])  # comparisons × levels
    if matrix is None:
        raise CrossedError("The weights in hypotheses must be finite numbers.")
    for place, (label, row) in enumerate(zip(comparisons, matrix, strict=True)):
        if abs(row.sum()) > 1e-8 * abs(row).sum():
            raise CrossedError(
                f"The weights of {label!r} sum to {row.sum():g}, but those of a comparison must sum to zero. "
                "Write fractions in full, as in 1 / 3."
            )
        if np.linalg.matrix_rank(matrix[: place + 1]) <= place:
            raise CrossedError(
                f"{label!r} is empty, or follows from the comparisons before it, so it can have no coefficient of "
                "its own. Remove it, and test it with fit.emmeans(...).contrast(...)."
            )
    inverse = np.linalg.pinv(matrix)
    inverse[abs(inverse) < 1e-13 * abs(inverse).max(axis=0)] = 0
    frame = pd.DataFrame(inverse, index=levels, columns=list(comparisons))
    frame.attrs[_ZERO_ELSEWHERE] = True
    return frame


def check_argument(argument: Any, factors: Container[str], numbers: Container[str], columns: Container[str]) -> None:
    """The argument `contrasts` may name any of the data's `columns`, unless the model has it only among `numbers`."""
    if argument is None:
        return
    if not isinstance(argument, str | Mapping):
        raise CrossedError("contrasts must be a name such as 'sum', or a dict such as {'dose': 'sdif'}.")
    for given in [argument] if isinstance(argument, str) else argument.values():
        if isinstance(given, str):
            _scheme_named(given)
    others = [] if isinstance(argument, str) else [name for name in argument if name not in factors]
    for name in others:
        if name in numbers:
            raise CrossedError(
                f"contrasts names {name!r}, which is numeric. To make it a factor, write factor({name})."
            )
        if name not in columns:
            raise CrossedError(f"contrasts names {name!r}, which is neither a factor of the model nor a column.")


def with_contrast(labels: Labels, names: Sequence[str], argument: Any, patsy_meanings: bool) -> Labels:
    """A predictor with the coding that its own `C()` gives, or else the argument `contrasts`, under one of `names`."""
    given = labels.contrast
    if given is not None and patsy_meanings and not isinstance(given, pd.DataFrame):
        return labels
    if given is None and isinstance(argument, str):
        given = argument
    if given is None and isinstance(argument, Mapping):
        given = next((argument[name] for name in names if name in argument), None)
    is_matrix = isinstance(given, np.ndarray | list | tuple | pd.DataFrame | pd.Series)
    return replace(labels, contrast=Matrix(given) if is_matrix else given)


def factor_columns(name: str, labels: Labels, in_full: bool) -> Columns:
    """The columns of the factor called `name`: one for each level if it is coded `in_full`, and else its contrasts."""
    given: Any = RContrast("contr.treatment") if labels.contrast is None else labels.contrast
    texts = level_names(labels.levels)
    if any(given is function for function in R_CONTRASTS.values()):
        given = given()
    try:
        if isinstance(given, str):
            contrasts = SCHEMES[_scheme_named(given)](texts)
        elif isinstance(given, RContrast):
            contrasts = given.columns(texts)
        elif isinstance(given, Matrix):
            contrasts = _completed(_read_matrix(given.given, labels.levels))
        else:
            return _ask_patsy(given, labels.levels, in_full)
    except (patsy.PatsyError, ValueError, TypeError, IndexError) as error:
        raise FormulaError(
            f"The contrasts of {name} do not suit the {len(texts)} levels that the fitted rows have "
            f"({examples(labels.levels.tolist(), 6)}): {str(error).rstrip('.')}."
        ) from error
    return bracketed(np.eye(len(texts)), texts) if in_full else contrasts


def level_names(levels: pd.Index) -> list[str]:
    """As patsy spells them in the names of columns."""
    decoded = [level.decode(errors="replace") if isinstance(level, bytes) else level for level in levels.tolist()]
    return [level if isinstance(level, str) else repr(level) for level in decoded]


def _scheme_named(name: str) -> str:
    plain = name.lower().removeprefix("contr.")
    if plain not in SCHEMES:
        raise CrossedError(f"There are no contrasts called {name!r}. Choose from {', '.join(map(repr, SCHEMES))}.")
    return plain


def _ask_patsy(given: Any, levels: pd.Index, in_full: bool) -> Columns:
    if isinstance(given, np.ndarray | list | tuple):
        _check_rows(np.asarray(given), len(levels))
    elif not isinstance(given, patsy.ContrastMatrix | type) and not hasattr(given, "code_without_intercept"):
        raise ValueError("give a name such as 'sum', a matrix, or one of R's or patsy's contrasts")
    coded = code_contrast_matrix(in_full, tuple(levels.tolist()), given)
    _check_rows(coded.matrix, len(levels))
    return Columns(coded.matrix, coded.column_suffixes)


def _numbers(given: Any) -> Floats | None:
    try:
        numbers = np.array(given, dtype=float)
    except (TypeError, ValueError):
        return None
    return numbers if np.isfinite(numbers).all() else None


def _read_matrix(given: Any, levels: pd.Index) -> Columns:
    labels = None
    if isinstance(given, pd.Series):
        given = given.to_frame()
    if isinstance(given, pd.DataFrame):
        labels = [str(label) for label in given.columns]
        if len(set(labels)) < len(labels):
            raise ValueError("two of the columns have the same name")
        given = _in_order_of(levels, given)
    matrix = _numbers(given)
    if matrix is None:
        raise ValueError("the matrix must hold finite numbers only")
    if matrix.ndim == 1:
        matrix = matrix[:, None]
    _check_rows(matrix, len(levels))
    return bracketed(matrix, labels or [f"custom{column}" for column in range(matrix.shape[1])])


def _in_order_of(levels: pd.Index, frame: pd.DataFrame) -> pd.DataFrame:
    """The frame's rows, matched to the levels by their labels."""
    wanted = [level_text(level) for level in levels.tolist()]
    rows = [level_text(label) for label in frame.index.tolist()]
    if isinstance(frame.index, pd.RangeIndex) and set(rows) != set(wanted):
        return frame  # Its rows have no labels, so they are taken in order.
    unknown = [label for label, row in zip(frame.index.tolist(), rows, strict=True) if row not in wanted]
    if unknown:
        transposed = {level_text(label) for label in frame.columns.tolist()} <= set(wanted)
        advice = "Its columns are: transpose it" if transposed else "Its index must hold those levels, and no others"
        raise ValueError(f"the data frame has rows that are not levels ({examples(unknown)}). {advice}")
    if len(set(rows)) < len(rows):
        raise ValueError("the data frame has two rows for one level")
    absent = [level for level in wanted if level not in rows]
    if absent and not frame.attrs.get(_ZERO_ELSEWHERE):
        raise ValueError(f"the data frame has no row for {examples(absent)}")
    return frame.set_axis(rows).reindex(wanted, fill_value=0)


def _check_rows(matrix: Floats, levels: int) -> None:
    if matrix.ndim != 2:
        raise ValueError(f"the matrix must have two dimensions, with a row for each level, not shape {matrix.shape}")
    if len(matrix) != levels:
        advice = ". Transpose it" if matrix.shape[1] == levels else ""
        raise ValueError(f"the matrix needs a row for each level, but its shape is {matrix.shape}{advice}")


def _completed(given: Columns) -> Columns:
    """With orthonormal columns for whatever differences among the levels the given ones leave out, as in R."""
    levels, width = given.matrix.shape
    if width >= levels:
        raise ValueError(f"they allow {levels - 1} columns, not {width}. Leave out any column for the intercept")
    with_intercept = np.column_stack([np.ones(levels), given.matrix])
    lengths = np.linalg.norm(with_intercept, axis=0)
    if not lengths.all() or np.linalg.matrix_rank(with_intercept / lengths) <= width:
        raise ValueError("one of the columns is constant, or follows from the others")
    rest = _complement(with_intercept)
    suffixes = [f"[remainder {number}]" for number in range(1, levels - width)]
    return Columns(np.hstack([given.matrix, rest]), [*given.suffixes, *suffixes])


def _complement(matrix: Floats) -> Floats:
    """An orthonormal basis for what the columns leave out, by Householder's reflections.

    LAPACK's would let rounding choose the sign of a zero pivot, which a linear trend has, and with it another basis.
    """
    rotation = np.eye(len(matrix))
    for place, column in enumerate(matrix.T):
        normal = (column @ rotation)[place:]
        length = np.linalg.norm(normal)
        normal[0] += -length if normal[0] < -1e-12 * length else length
        rotation[:, place:] -= np.outer(rotation[:, place:] @ normal, 2 * normal / (normal @ normal))
    return rotation[:, matrix.shape[1] :]
