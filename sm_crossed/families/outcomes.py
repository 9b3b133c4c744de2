"""What a family knows of the rows, with the terms of its density that no parameter changes, and checks of a response.

The checks' errors name the column and show the values at fault.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from ..design import Design, examples
from ..support import DataError, Floats, Indices, Mask, record
from .jets import Jet, Orders

# A product such as 0.07 × 100 misses its whole number by a rounding error, in single precision at worst.
ROUNDING = 2e-7
SHOWN = 4
# Beyond this count, densities are written in forms that are slower but lose no digits.
LARGE_COUNT = 1e5


class OtherPredictor(NamedTuple):
    """A predictor beside η: its columns (rows, k) and offset (rows,). Either has one row if all rows share it."""

    columns: Floats
    offset: Floats
    names: tuple[str, ...]

    @classmethod
    def of(cls, columns: Floats, offset: Floats | None = None, names: tuple[str, ...] = ()) -> "OtherPredictor":
        if (columns == columns[:1]).all():
            columns = columns[:1]
        return cls(columns, np.zeros(1) if offset is None else np.atleast_1d(offset), names)

    def take(self, rows: Indices) -> "OtherPredictor":
        columns = self.columns if len(self.columns) == 1 else self.columns[rows]
        offset = self.offset if len(self.offset) == 1 else self.offset[rows]
        return OtherPredictor(columns, offset, self.names)

    def at(self, coefficients: Floats) -> Floats:
        """(..., rows or 1), from coefficients (..., k)."""
        return coefficients @ self.columns.T + self.offset

    def can_be_constant(self) -> bool:
        """Whether the columns span an intercept, so that all rows can go to a limit together."""
        ones = np.ones(len(self.columns))
        return np.allclose(self.columns @ np.linalg.lstsq(self.columns, ones)[0], ones)

    def nearest(self, target: float) -> Floats:
        """The coefficients whose predictor is closest to a constant."""
        columns, wanted = np.broadcast_arrays(self.columns, (target - self.offset)[:, None])
        return np.linalg.lstsq(columns, wanted[:, 0])[0]


CONSTANT = OtherPredictor.of(np.ones((1, 1)), None, ("Intercept",))


@record
class Outcomes:
    """`values` (..., rows) are successes where there are `trials`, and an ordinal's categories from zero.

    `weights` multiply the rows' log densities. `submodels` are by part: "dispersion", "zero_inflation" or "hurdle".
    A censored response has `ends` (rows × 2), and its `values` lie between them.
    """

    values: Floats
    trials: Floats | None = None
    weights: Floats | None = None
    submodels: Mapping[str, OtherPredictor] = field(default_factory=dict)
    ends: Floats | None = None
    _memory: dict[tuple[object, ...], Sequence[Jet]] = field(default_factory=dict, init=False)

    @classmethod
    def for_new_rows(cls, count: int, submodels: Mapping[str, Any], trials: Floats | None = None) -> "Outcomes":
        """Rows with no response, to predict or simulate. Each submodel is given by its columns and offset."""
        parts = {part: OtherPredictor.of(*arrays) for part, arrays in submodels.items()}
        return cls(np.zeros(count), trials, None, parts)

    def __len__(self) -> int:
        return self.values.shape[-1]

    def submodel(self, part: str) -> OtherPredictor:
        return self.submodels.get(part, CONSTANT)

    def take(self, rows: Indices) -> "Outcomes":
        return Outcomes(
            self.values[..., rows],
            None if self.trials is None else self.trials[rows],
            None if self.weights is None else self.weights[rows],
            {part: submodel.take(rows) for part, submodel in self.submodels.items()},
            None if self.ends is None else self.ends[rows],
        )

    def with_values(self, values: Floats) -> "Outcomes":
        return replace(self, values=np.asarray(values, dtype=float))

    def with_offsets(self, added: Mapping[str, Floats]) -> "Outcomes":
        """With these (rows,) added to some submodels' offsets."""
        moved = {part: old._replace(offset=old.offset + added.get(part, 0)) for part, old in self.submodels.items()}
        return replace(self, submodels=moved) if added else self

    def remembered(self, function: Callable[..., Sequence[Jet]], others: Sequence[Jet]) -> list[Jet]:
        """A costly function of the other predictors alone. The search for the modes asks again while those stand."""
        orders = others[0].orders
        most = max(orders.others, 2)
        key = (most, *((other.value.shape, other.value.tobytes()) for other in others))
        if key not in self._memory:
            self._memory.clear()
            wanted = Orders(most, most)
            variables = (Jet.variable(other.value, number, wanted) for number, other in enumerate(others, 1))
            self._memory[key] = function(self, *variables)
        return [jet.up_to(orders) for jet in self._memory[key]]

    def varying_columns(self) -> list[Floats]:
        """The submodels' columns and offsets that differ between rows, and any ends as finite numbers."""
        columns = [column for part in self.submodels.values() for column in (*part.columns.T, part.offset)]
        if self.ends is not None:
            columns += [*np.isinf(self.ends).T, *np.nan_to_num(self.ends, posinf=0, neginf=0).T]
        return [column for column in columns if len(column) > 1]

    def weighted_mean(self, values: Floats) -> float:
        return float(np.average(np.broadcast_to(values, len(self)), weights=self.weights))

    @property
    def trials_or_one(self) -> Floats | float:
        return 1.0 if self.trials is None else self.trials

    @property
    def weights_or_one(self) -> Floats:
        return np.ones(len(self)) if self.weights is None else self.weights

    @property
    def frequencies(self) -> Floats | None:
        """The weights, if they are whole and not all 1, so that they count rows which are alike."""
        if self.weights is None or is_fractional(self.weights).any() or self.weights.max() < 1.5:
            return None
        return np.rint(self.weights)

    @cached_property
    def is_censored(self) -> Mask:
        return np.zeros(len(self), dtype=bool) if self.ends is None else self.ends[:, 0] < self.ends[:, 1]

    @cached_property
    def has_large_counts(self) -> bool:
        return bool((self.values if self.trials is None else self.trials).max(initial=0) > LARGE_COUNT)

    @cached_property
    def failures(self) -> Floats:
        return self.trials_or_one - self.values

    @cached_property
    def log_choose(self) -> Floats | float:
        if self.trials is None:
            return 0.0
        return gammaln(self.trials + 1) - self.log_factorial - gammaln(self.failures + 1)

    @cached_property
    def log_factorial(self) -> Floats:
        return gammaln(self.values + 1)

    @cached_property
    def log_values(self) -> Floats:
        return np.log(self.values)

    @cached_property
    def categories(self) -> Indices:
        return self.values.astype(np.intp)

    @cached_property
    def at_zero(self) -> "Outcomes":
        return replace(self, values=np.zeros(len(self)), weights=None)

    @cached_property
    def without_zeros(self) -> "Outcomes":
        """With ½ for each zero, which every continuous density can take."""
        return self.with_values(np.where(self.values == 0, 0.5, self.values))


class Pooled(NamedTuple):
    """Merged rows, with the `first` old row of each and the `index` among them of each old row.

    The old rows' log-likelihood is the merged rows' plus `constant`.
    """

    rows: Outcomes
    first: Indices
    index: Indices  # type: ignore[assignment]
    constant: float


def distinct_rows(codes: Indices, *columns: Floats) -> tuple[Indices, Indices]:
    """The first row of each distinct combination of a code and values, and each row's combination."""
    for column in columns:
        _, levels = np.unique(column, return_inverse=True)
        _, codes = np.unique(codes * (levels.max() + 1) + levels, return_inverse=True)
    _, first, index = np.unique(codes, return_index=True, return_inverse=True)
    return first, index


def refuse(faulty: Mask, values: Floats, fault: str, advice: str = "") -> None:
    count = int(faulty.sum())
    if not count:
        return
    distinct = np.unique(values[faulty]).tolist()
    shown = [int(value) if value.is_integer() else float(f"{value:.9g}") for value in distinct[:SHOWN]]
    rows = "1 row has" if count == 1 else f"{count:,} rows have"
    raise DataError(f"{fault}, but {rows} {examples(shown + distinct[SHOWN:], SHOWN)}. {advice}".strip())


def is_fractional(values: Floats) -> Mask:
    return np.abs(values - np.rint(values)) > np.minimum(ROUNDING * np.maximum(np.abs(values), 1), 1e-3)


def require_numbers(design: Design, family: str) -> None:
    recipe = design.recipe
    if recipe.response_form == "pair":
        raise DataError(
            f"The response {recipe.response_name} has two columns, and the {family} family takes one. "
            "For successes and failures, use family='binomial'."
        )
    if recipe.response_levels is not None:
        raise DataError(
            f"The response {recipe.response_name} has labels ({examples(recipe.response_levels.tolist())}), and the "
            f"{family} family needs numbers. For two labels use family='binomial', and for ordered ones 'ordinal'."
        )


def require_variation(name: str, values: Floats) -> None:
    if np.ptp(values) == 0:
        raise DataError(f"The response {name} is {values[0]:g} in every fitted row: there is nothing to explain.")


def require_positive(name: str, values: Floats, family: str) -> None:
    fault = f"The response {name} must be positive for the {family} family"
    refuse(values < 0, values, fault)
    refuse(values == 0, values, fault, "To model the zeros apart, pass hurdle='~ 1'.")
