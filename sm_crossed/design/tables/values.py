"""An evaluated variable as what the model needs of it: numbers or labels."""

from typing import Any

import numpy as np
import pandas as pd

from ...support.arrays import Floats, Mask
from ...support.errors import DataError
from .labels import Labels, as_labels, check_not_numbers_as_text, examples

Values = Floats | Labels


def is_missing(values: Any) -> Mask:
    if isinstance(values, Labels):
        return values.codes < 0
    missing = np.isnan(values) if values.dtype == np.float64 else np.asarray(pd.isna(values))
    return np.asarray(missing.any(axis=1)) if missing.ndim > 1 else missing


def check_finite(subject: str, values: Floats) -> None:
    if (infinite := np.isinf(values)).any():
        count = infinite.reshape(len(values), -1).any(axis=1).sum()
        raise DataError(
            f"{subject} is infinite in {count:,} of {len(values):,} rows, as log(0) or 1/0 would be. "
            "Remove those rows, or set the values to NaN to have them dropped."
        )


def as_numbers(name: str, values: Any, role: str) -> Floats:
    """Rows by columns, for a variable that must be numeric. Booleans count as 0 and 1."""
    if isinstance(values, Labels) or values.dtype.kind not in "fiub":
        labels = as_labels(values)
        check_not_numbers_as_text(name, labels)
        found = examples(labels.levels.tolist())
        raise DataError(f"{role} must be numeric, but {name!r} holds {found}. Convert it, with pd.to_numeric for text.")
    numbers = (
        values.astype(float, copy=False) if isinstance(values, np.ndarray) else values.to_numpy(float, na_value=np.nan)
    )
    check_finite(repr(name), numbers)
    return numbers if numbers.ndim == 2 else numbers[:, None]


def as_predictor(name: str, values: Any) -> Values:
    """Numbers stay numbers; text and Booleans are factors, as in statsmodels."""
    if isinstance(values, Labels):
        return values
    if values.dtype.kind in "fiu":
        return as_numbers(name, values, "A predictor")
    if values.dtype.kind in "Mmc" or (
        values.dtype == object and pd.api.types.infer_dtype(values) in ("date", "datetime")
    ):
        raise DataError(
            f"{name!r} holds dates, times or complex numbers. For a trend, convert it to numbers, as in "
            f"(data[{name!r}] - data[{name!r}].min()).dt.days. For a factor, write C({name})."
        )
    return as_labels(values)
