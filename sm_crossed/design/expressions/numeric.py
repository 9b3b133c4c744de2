"""R's functions of numbers, with R's arguments. A dot in an argument's name is an underscore here."""

from collections.abc import Callable
from datetime import time
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ...support import Floats
from ..tables.table import is_vector, plain
from . import vectors
from .vectors import Memory, flag, is_factor, kind_of, number, numbers, series, whole_like

SECONDS_IN = {"secs": 1, "mins": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}


def elementwise(function: np.ufunc, keeps_whole: bool = False) -> Callable[[Any], Any]:
    """A bare ufunc would take a second argument as the place for its result."""

    def apply(x: Any) -> Any:
        result = np.asarray(function(numbers(x)))
        return whole_like(result, x) if keeps_whole else result

    return apply


def log(x: Any, base: Any = None) -> Floats:
    if base is None:
        return np.log(numbers(x))
    if np.ndim(base) == 0 and base in (2, 10):  # These are exact at the base's powers.
        return np.log2(numbers(x)) if base == 2 else np.log10(numbers(x))
    return np.log(numbers(x)) / np.log(numbers(base))


def round_(x: Any, digits: Any = 0) -> Any:
    """The nearer of the two candidates as they are stored, and the even one in a tie. So 0.15 gives 0.1."""
    values = numbers(x)
    places = np.floor(numbers(digits) + 0.5)
    power = 10.0**places
    below = np.floor(values * power)
    lower = below / power
    upper = np.ceil(values * power) / power
    is_tie = values - lower == upper - values
    rounded = np.where((values - lower < upper - values) | (is_tie & (below % 2 == 0)), lower, upper)
    has_no_more_digits = places + np.log10(np.abs(values)) > 15
    return whole_like(np.where(has_no_more_digits, values, rounded), x)


def plogis(q: Any, location: Any = 0, scale: Any = 1, lower_tail: Any = True, log_p: Any = False) -> Floats:
    z = (numbers(q) - numbers(location)) / _positive(scale)
    z = z if flag(lower_tail, "lower.tail") else -z
    return special.log_expit(z) if flag(log_p, "log.p") else special.expit(z)


def qlogis(p: Any, location: Any = 0, scale: Any = 1, lower_tail: Any = True, log_p: Any = False) -> Floats:
    values = numbers(p)
    z = values - np.log(-np.expm1(values)) if flag(log_p, "log.p") else special.logit(values)
    return numbers(location) + _positive(scale) * (z if flag(lower_tail, "lower.tail") else -z)


def _positive(scale: Any) -> Floats:
    if (numbers(scale) <= 0).any():
        raise ValueError("scale must be positive")
    return numbers(scale)


def pmin(*parts: Any, na_rm: Any = False) -> Any:
    extreme = np.fmin if flag(na_rm, "na.rm") else np.minimum
    return whole_like(np.asarray(reduce(extreme, map(numbers, parts))), *parts)


def pmax(*parts: Any, na_rm: Any = False) -> Any:
    extreme = np.fmax if flag(na_rm, "na.rm") else np.maximum
    return whole_like(np.asarray(reduce(extreme, map(numbers, parts))), *parts)


def summary(name: str, *parts: Any, na_rm: Any = True) -> Any:
    """By pandas, which summarises dates too. Missing values are skipped unless `na.rm = FALSE` is written."""
    columns = [series(np.ravel(x) if np.ndim(x) == 2 else x) for x in parts]
    columns = [x if kind_of(x) == "time" else pd.Series(numbers(x)) for x in columns]
    values = pd.concat(columns) if len(columns) > 1 else columns[0]
    return getattr(values, name)(skipna=flag(na_rm, "na.rm"))


def mean(x: Any, trim: Any = 0, na_rm: Any = True) -> Any:
    share = number(trim, "trim")
    if share <= 0:
        return summary("mean", x, na_rm=na_rm)
    values = np.sort(numbers(x), axis=None)
    present = values[~np.isnan(values)]
    if share >= 0.5 or (len(present) < len(values) and not flag(na_rm, "na.rm")):
        return summary("median", x, na_rm=na_rm)
    cut = int(len(present) * share)
    return present[cut : len(present) - cut].mean()


def is_na(x: Any) -> Any:
    return np.asarray(pd.isna(series(x) if is_factor(x) else x))


def ifelse(test: Any, yes: Any, no: Any) -> Any:
    """A factor gives its labels, where R would give their positions."""
    truth = numbers(test)
    if any(not is_factor(x) and np.ndim(x) > 1 for x in (truth, yes, no)):
        raise ValueError("ifelse takes single columns")
    chosen = np.atleast_1d(np.where(truth != 0, *_in_one_type(yes, no)))
    if chosen.dtype.kind not in "fib":
        chosen = plain(vectors.wrapped(chosen))
    result = vectors.with_gaps(chosen, np.broadcast_to(np.isnan(truth), chosen.shape))
    return result if any(is_vector(x) or is_factor(x) for x in (test, yes, no)) else result[0]


def _in_one_type(*sides: Any) -> list[Any]:
    """As arrays. Text wins over numbers, and numbers over Booleans. A bare NA has no type of its own."""
    kinds = {kind_of(side) for side in sides if not (isinstance(side, float) and np.isnan(side))}
    if "number" in kinds and kinds <= {"number", "whole", "flag"}:
        return [numbers(side) for side in sides]
    if "text" in kinds:
        return [vectors.texts(side) for side in sides]
    columns = [series(side).astype("Int64") if kinds == {"whole", "flag"} else series(side) for side in sides]
    is_uniform = len({vector.dtype for vector in columns}) == 1 and isinstance(columns[0].dtype, np.dtype)
    return [vector.to_numpy(None if is_uniform else object) for vector in columns]


def concatenate(*items: Any) -> Any:
    """R's `c`."""
    values = [value for item in items for value in (list(item) if is_vector(item) else [item])]
    combined = series(values)
    if isinstance(combined.dtype, np.dtype) and combined.dtype.kind in "fib":
        return combined.to_numpy()
    return np.array(values, dtype=object)


def cbind(*parts: Any, **named: Any) -> Any:
    columns = [np.atleast_1d(numbers(part)) for part in (*parts, *named.values())]
    rows = max(map(len, columns))
    matrix = np.column_stack([np.repeat(part, rows, axis=0) if len(part) == 1 else part for part in columns])
    return matrix if parts else pd.DataFrame(matrix, columns=list(named))


def column(matrix: Any, index: int) -> Any:
    """One column, counting from 0."""
    return numbers(matrix).reshape(len(matrix), -1)[:, index]


def r_columns(matrix: Any, positions: Any) -> Any:
    """R's `matrix[, positions]`."""
    values = numbers(matrix)
    values = values.reshape(len(values), -1)
    if kind_of(positions) != "whole" or np.min(positions) < 1 or np.max(positions) > values.shape[1]:
        raise ValueError(f"[, j] takes columns by their positions, from 1 to {values.shape[1]}")
    return values[:, np.asarray(positions) - 1]


def as_numeric(memory: Memory, x: Any, units: str | None = None) -> Any:
    """A factor gives the positions of its levels, dates give days, and times give seconds."""
    values = series(x)
    is_time = values.dtype.kind in "Mm" or pd.api.types.infer_dtype(values) == "time"
    if units is not None and (values.dtype.kind != "m" or units not in SECONDS_IN):
        raise ValueError(f"units is for durations, and is one of {list(SECONDS_IN)}")
    if not memory:
        memory["levels"] = vectors.plain_levels(vectors.labels(values).levels) if is_factor(x) else None
        memory["units"] = (units or _natural_units(values)) if is_time else None
    if memory["levels"] is not None:
        codes = vectors.codes_among(values, memory["levels"])
        return np.where(codes < 0, np.nan, codes + 1.0)
    if is_time != bool(memory["units"]) and values.notna().any():
        raise ValueError("the fitted rows and the new ones must both hold dates or times. See pd.to_datetime")
    if is_time:
        result = _seconds(values, by_the_clock=memory["units"] == "days") / SECONDS_IN[memory["units"]]
    elif kind_of(values) in ("text", "factor"):
        result = _read_numbers(values)
    else:
        return numbers(x)
    return result if is_vector(x) else result[0]


def _read_numbers(words: pd.Series) -> Floats:
    try:
        return numbers(pd.to_numeric(words.astype(object)))
    except ValueError as error:
        advice = "For a factor's positions, write as.numeric(factor(x)), and for dates, as.numeric(pd.to_datetime(x))"
        raise ValueError(f"{error}. {advice}") from None


def _natural_units(times: pd.Series) -> str:
    """pandas has one type for dates and times: a column that is all midnights holds dates."""
    seconds = _seconds(times, by_the_clock=True)
    whole_days = (seconds[~np.isnan(seconds)] % SECONDS_IN["days"] == 0).all()
    return "days" if whole_days and times.dtype.kind in "Mm" else "secs"


def _seconds(times: pd.Series, by_the_clock: bool) -> Floats:
    """Since 1970 or since midnight, or a duration's length. `by_the_clock` ignores the time zone."""
    if times.dtype.kind == "O":
        times = pd.to_timedelta(times.map(lambda at: f"{at:%H:%M:%S.%f}" if isinstance(at, time) else None))
    if isinstance(times.dtype, pd.DatetimeTZDtype):
        times = times.dt.tz_localize(None) if by_the_clock else times.dt.tz_convert(None)
    values = times.to_numpy()
    elapsed = values - np.datetime64(0, "s") if values.dtype.kind == "M" else values
    return elapsed / np.timedelta64(1, "s")
