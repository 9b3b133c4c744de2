"""`lag`: a column's value at an earlier time in the same series."""

from typing import Any

import numpy as np
import pandas as pd

from ...support.types import Floats
from .factors import as_factor
from .vectors import Memory, is_factor, kind_of, number, numbers, series, texts

# Under this key the memory holds the fitted rows, which a fit that is saved without its data must lose.
EARLIER_ROWS = "earlier rows"
KEY = ["series", "time"]


def lag(memory: Memory, x: Any, k: Any = 1, *, by: Any = None, time: Any = None) -> pd.Series:
    """The value at `time` − `k`, from the rows at hand or else from the fitted ones. Without such a row, missing."""
    columns = [x, time] if by is None else [x, time, by]
    if not all(isinstance(column, pd.Series) or is_factor(column) for column in columns):
        raise ValueError("it takes a column and its time, named without quotes, as in lag(x, by = id, time = day)")
    values = series(x)
    times = time_numbers(memory.setdefault("time", {}), time)
    rows = pd.DataFrame({"series": "" if by is None else texts(by), "time": times.round(8), "value": values.array})
    known = rows.dropna().drop_duplicates()
    wanted = pd.MultiIndex.from_arrays([rows["series"], (times - number(k, "k")).round(8)])
    earlier = memory.get(EARLIER_ROWS)
    if earlier is None:
        if not wanted.isin(rows.set_index(KEY).index).any():
            raise ValueError(f"no two rows of a series are {k} apart. k is in the time's own units, or days for dates")
        memory[EARLIER_ROWS] = known.to_dict("list")
    known = known.set_index(KEY)
    if earlier:
        fitted = pd.DataFrame(earlier).set_index(KEY)
        known = pd.concat([known, fitted[~fitted.index.isin(known.index)]]) if len(known) else fitted
    is_repeated = known.index.duplicated(keep=False)
    if wanted.isin(known.index[is_repeated]).any():
        raise ValueError("two rows have the same id and time, but different values. Name each series in by=")
    return series(known["value"][~is_repeated].reindex(wanted).array)


def time_numbers(memory: Memory, time: Any) -> Floats:
    """Dates and durations count in days, and a factor in its levels."""
    if memory or is_factor(time):
        codes = as_factor(memory, time).cat.codes.to_numpy()
        return np.where(codes < 0, np.nan, codes)
    if kind_of(time) != "time":
        return numbers(time)
    if time.dtype.kind == "M":  # By the local clock, on which every day has 24 hours.
        time = time.dt.tz_localize(None) - pd.Timestamp(0)
    return numbers(time / pd.Timedelta(days=1))
