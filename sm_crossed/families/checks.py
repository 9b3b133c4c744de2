"""Checks of a response, whose errors name the column and show the values at fault."""

import numpy as np

from ..design.assembly import Design
from ..design.tables.values import examples
from ..support.errors import DataError
from ..support.types import Floats, Mask

# A product such as 0.07 × 100 misses its whole number by a rounding error, in single precision at worst.
ROUNDING = 2e-7
SHOWN = 4


def refuse(faulty: Mask, values: Floats, fault: str, advice: str = "") -> None:
    """Raise a DataError if any row is faulty."""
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


def require_counts(name: str, values: Floats, family: str) -> None:
    fault = f"The response {name} must hold counts for the {family} family"
    refuse(values < 0, values, fault, "A count cannot be negative.")
    advice = "For a rate, model the count with offset(log(exposure)); for positive amounts, use family='gamma'."
    refuse(is_fractional(values), values, fault, advice)


def require_positive(name: str, values: Floats, family: str) -> None:
    fault = f"The response {name} must be positive for the {family} family"
    refuse(values < 0, values, fault)
    refuse(values == 0, values, fault, "To model the zeros apart, pass hurdle='~ 1'.")
