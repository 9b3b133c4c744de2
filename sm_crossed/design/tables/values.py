"""An evaluated variable as what the model needs of it: numbers or labels."""

from typing import Any

import numpy as np
import pandas as pd

from ...support.errors import DataError
from ...support.types import Floats, Mask
from .checks import check_not_numbers_as_text
from .labels import Labels, as_labels, examples

Values = Floats | Labels


def is_missing(values: Any) -> Mask:
    """For each row. A matrix's row is missing if any of its values is."""
    if isinstance(values, Labels):
        return values.codes < 0
    missing = np.isnan(values) if values.dtype == np.float64 else pd.isna(values)
    return np.asarray(missing.any(axis=1) if missing.ndim > 1 else missing)


def is_numeric(values: Any) -> bool:
    """Booleans count, and so do integers too long for 64 bits."""
    if isinstance(values, Labels):
        return False
    return values.dtype.kind in "fiub" or (values.dtype == object and pd.api.types.infer_dtype(values) == "integer")


def are_same(first: Any, second: Any) -> bool:
    """Whether two evaluations of a variable have the same gaps, and the same labels or, to rounding, numbers."""
    if second is None or not np.array_equal(is_missing(first), is_missing(second)):
        return False
    present = ~is_missing(first)
    first = first[present]
    second = second[present]
    if is_numeric(first) and is_numeric(second):
        left = np.asarray(first, dtype=float)
        right = np.asarray(second, dtype=float)
        sizes = np.abs(left[np.isfinite(left)]).max(initial=1e-280)
        return left.shape == right.shape and np.allclose(left, right, rtol=1e-9, atol=1e-14 * sizes)
    return _as_list(first) == _as_list(second)


def _as_list(values: Any) -> list[Any]:
    return (values.levels[values.codes] if isinstance(values, Labels) else values).tolist()


def check_finite(subject: str, values: Floats) -> None:
    infinite = np.isinf(values)
    if infinite.any():
        count = infinite.reshape(len(values), -1).any(axis=1).sum()
        raise DataError(
            f"{subject} is infinite in {count:,} of {len(values):,} rows, as log(0) or 1/0 would be. "
            "Remove those rows, or set the values to NaN to have them dropped."
        )


def as_numbers(name: str, values: Any, role: str) -> Floats:
    """Rows × columns, for a variable that must be numeric. Booleans count as 0 and 1."""
    if not is_numeric(values):
        labels = as_labels(values)
        check_not_numbers_as_text(name, labels)
        found = examples(labels.levels.tolist())
        raise DataError(f"{role} must be numeric, but {name!r} holds {found}. Convert it, with pd.to_numeric for text.")
    if isinstance(values, np.ndarray):
        numbers = values.astype(float, copy=False)
    else:
        numbers = values.to_numpy(float, na_value=np.nan)
    check_finite(repr(name), numbers)
    return numbers if numbers.ndim == 2 else numbers[:, None]


def as_predictor(name: str, values: Any) -> Values:
    """Numbers stay numbers; text and Booleans are factors, as in statsmodels."""
    if isinstance(values, Labels):
        return values
    if is_numeric(values) and values.dtype.kind != "b":
        return as_numbers(name, values, "A predictor")
    holds_times = values.dtype == object and pd.api.types.infer_dtype(values) in ("date", "datetime", "time")
    if values.dtype.kind in "Mmc" or holds_times:
        raise DataError(
            f"{name!r} holds dates, times or complex numbers. For a trend, convert it to numbers, as in "
            f"as.numeric({name}). For a factor, write C({name})."
        )
    return as_labels(values)
