"""The functions that remember the fitted rows: centring, scaling, bases for curves (rows × columns), and `lag`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.interpolate import BSpline

from ...support import DataWarning, Floats, limits, warn
from ..tables.values import as_labels, check_finite, examples, level_text
from . import numeric
from .factors import as_factor, interaction
from .vectors import Memory, flag, is_factor, kind_of, number, numbers, series, texts, whole_number

# Marginal means put this key in a copy of the memory. Every group then gets the mean of the fitted rows' summaries.
TYPICAL = "typical"


def finite_numbers(x: Any) -> Floats:
    """One infinite value would spoil all the rows."""
    values = numbers(x)
    if values.ndim == 0:
        raise ValueError("it needs a column, not one number")
    check_finite("its input", values)
    return values


def scale(memory: Memory, x: Any, center: Any = True, scale: Any = True) -> Floats:
    """R's: each of `center` and `scale` is TRUE, FALSE, or a number for each column."""
    values = finite_numbers(x)
    if not memory:
        count = (~np.isnan(values)).sum(axis=0)
        centre = _chosen(center, np.nansum(values, axis=0) / count, 0.0)
        root_mean_square = np.sqrt(np.nansum((values - centre) ** 2, axis=0) / np.maximum(count - 1, 1))
        memory.update(centre=centre, spread=_chosen(scale, root_mean_square, 1.0))
    if np.any(memory["spread"] == 0):
        raise ValueError("a constant cannot be scaled")
    return (values - memory["centre"]) / memory["spread"]


def _chosen(argument: Any, if_true: Any, if_false: float) -> Any:
    if kind_of(argument) == "flag" and np.ndim(argument) == 0:
        return if_true if argument else if_false
    if np.size(argument) != np.size(if_true):
        raise ValueError("center and scale are each TRUE, FALSE, or one number for each column")
    return numbers(argument).reshape(np.shape(if_true))


def standardize(memory: Memory, x: Any, center: Any = True, rescale: Any = True, ddof: Any = 0) -> Floats:
    """patsy's, which divides by the SD with n."""
    values = finite_numbers(x)
    if not memory:
        count = (~np.isnan(values)).sum(axis=0)
        mean = np.nansum(values, axis=0) / count
        sd = np.sqrt(np.nansum((values - mean) ** 2, axis=0) / (count - number(ddof, "ddof")))
        memory["centre"] = mean if flag(center, "center") else 0.0
        memory["spread"] = sd if flag(rescale, "rescale") else 1.0
    return scale(memory, values)


def center(memory: Memory, x: Any, by: Any = None) -> Floats:
    """Less its mean, or less the mean of its group."""
    if by is None:
        return scale(memory, x, scale=False)
    return numbers(x) - ave(memory, x, by)


def ave(memory: Memory, x: Any, *groups: Any, FUN: Callable[[Any], Any] = numeric.mean) -> Floats:
    """Each row's group mean, or another summary. A fitted group keeps its own, and a new one gets that of its rows."""
    groups = groups or (np.zeros(len(x)),)
    values = finite_numbers(x)
    if values.ndim > 1 or any(not is_factor(group) and np.shape(group) != values.shape for group in groups):
        raise ValueError("it takes one column, and groups that are columns too, named without quotes")
    cells = as_labels(interaction(*groups, drop=True)).without_unused()
    grouped = cells.codes >= 0
    by_group = pd.Series(values[grouped]).groupby(cells.codes[grouped])
    own = by_group.agg("mean" if FUN is numeric.mean else lambda rows: number(FUN(rows), "FUN's value"))
    names = list(map(level_text, cells.levels.tolist()))
    if not memory:
        memory.update(groups=names, summaries=own.to_numpy(float))
    places = pd.Index(memory["groups"], dtype=object).get_indexer(pd.Index(names, dtype=object))
    fitted = np.append(memory["summaries"], np.nan)[places]
    summaries = np.where(np.isnan(fitted), own.to_numpy(float), fitted)
    by_row = np.append(summaries, np.nan)[cells.codes]
    if TYPICAL not in memory:
        if new := [names[place] for place in np.flatnonzero(np.isnan(fitted) & own.notna())]:
            warn(
                f"ave() or center(by=) has no fitted value for the new group {examples(new)}, and takes one from the "
                "rows at hand. Pass all of a new group's rows together: with fewer, its predictions change.",
                DataWarning,
            )
        return by_row
    if memory[TYPICAL] is None:
        memory[TYPICAL] = np.nanmean(by_row)
    return np.full(len(values), memory[TYPICAL])


HIGHEST_DEGREE = 49


def _one_column(x: Any) -> Floats:
    values = finite_numbers(x)
    if values.size != len(values):
        raise ValueError("it takes one column")
    return values.ravel()


def poly(memory: Memory, x: Any, degree: Any = 1, *, raw: Any = False) -> Floats:
    """R's, by the three-term recurrence of the polynomials that are orthonormal on the fitted values."""
    values = _one_column(x)
    if not memory:
        if np.size(degree) != 1:
            raise ValueError("it takes one column, and then the degree")
        present = values[~np.isnan(values)]
        count = whole_number(degree, "degree")
        if not 0 < count <= HIGHEST_DEGREE or not (flag(raw, "raw") or count < len(np.unique(present))):
            raise ValueError("the degree must be under 50, and under the number of distinct values")
        memory["degree"] = count
        if not raw:
            memory.update(_recurrence(present, count))
    if "shifts" not in memory:
        return values[:, None] ** np.arange(1, memory["degree"] + 1)
    return np.column_stack(orthonormal_polynomials(values - memory["centre"], memory))


def _recurrence(values: Floats, degree: int) -> Memory:
    centred = values - values.mean()
    shifts = np.zeros(degree)
    norms = np.full(degree + 1, np.sqrt(len(values)))
    previous = np.zeros(len(values))
    current = np.ones(len(values)) / norms[0]
    for order in range(degree):
        shifts[order] = centred @ current**2
        following = (centred - shifts[order]) * current - norms[order] * previous
        norms[order + 1] = np.linalg.norm(following)
        previous = current
        current = following / norms[order + 1]
    return {"centre": float(values.mean()), "shifts": shifts, "norms": norms}


def orthonormal_polynomials(centred: Any, memory: Memory) -> list[Any]:
    """Of degrees 1, 2, …. Given NumPy's `Polynomial` x in place of values, they come as polynomials."""
    norms = memory["norms"]
    polynomials = [0.0, 1 / norms[0]]
    for order, shift in enumerate(memory["shifts"]):
        following = (centred - shift) * polynomials[-1] - norms[order] * polynomials[-2]
        polynomials.append(following / norms[order + 1])
    return polynomials[2:]


def bs(
    memory: Memory,
    x: Any,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    include_intercept: Any = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
    *,
    intercept: Any = False,
    Boundary_knots: Any = None,
) -> Floats:
    """B-splines, with patsy's arguments or R's. As in R, the end pieces continue beyond the boundary."""
    values = _one_column(x)
    if not memory:
        memory["degree"] = whole_number(degree, "degree")
        memory["intercept"] = flag(include_intercept, "include_intercept") or flag(intercept, "intercept")
        if not 0 <= memory["degree"] <= HIGHEST_DEGREE:
            raise ValueError("the degree must be from 0 to 49")
        if Boundary_knots is not None and (lower_bound is not None or upper_bound is not None):
            raise ValueError("give Boundary.knots, or lower_bound and upper_bound, but not both")
        lower, upper = _boundary(values, Boundary_knots)
        lower = lower if lower_bound is None else number(lower_bound, "lower_bound")
        upper = upper if upper_bound is None else number(upper_bound, "upper_bound")
        inner = _inner_knots(values, lower, upper, knots, df, memory["degree"] + memory["intercept"])
        memory["knots"] = np.pad(np.r_[lower, inner, upper], memory["degree"], mode="edge")
    basis = _b_splines(memory["knots"], memory["degree"], values)
    return basis if memory["intercept"] else basis[:, 1:]


def ns(
    memory: Memory, x: Any, df: Any = None, knots: Any = None, intercept: Any = False, Boundary_knots: Any = None
) -> Floats:
    """R's natural cubic splines, which are straight beyond the boundary."""
    values = _one_column(x)
    if not memory:
        memory["intercept"] = flag(intercept, "intercept")
        lower, upper = _boundary(values, Boundary_knots)
        inner = _inner_knots(values, lower, upper, knots, df, 1 + memory["intercept"])
        if lower in inner or upper in inner:
            raise ValueError("a knot falls on the boundary, since many values are tied. Lower df, or give knots")
        memory["knots"] = np.pad(np.r_[lower, inner, upper], 3, mode="edge")
    all_knots = memory["knots"]
    ends = all_knots[[0, -1]]
    inside = np.clip(values, *ends)
    basis = _b_splines(all_knots, 3, inside) + (values - inside)[:, None] * _b_splines(all_knots, 3, inside, 1)
    # Keep the combinations that have no curvature at either end.
    first = 0 if memory["intercept"] else 1
    curvatures = _b_splines(all_knots, 3, ends, 2)[:, first:]
    rotation, _ = np.linalg.qr(curvatures.T, mode="complete")
    return basis[:, first:] @ rotation[:, 2:]


def _boundary(values: Floats, given: Any) -> tuple[float, float]:
    if given is not None and np.size(given) != 2:
        raise ValueError("Boundary.knots must be two numbers")
    ends = values[~np.isnan(values)] if given is None else numbers(given)
    return ends.min(), ends.max()


def _inner_knots(values: Floats, lower: float, upper: float, knots: Any, df: Any, fewest: int) -> Floats:
    """Those given, or quantiles. `fewest` is the number of columns with no inner knot."""
    if not lower < upper:
        raise ValueError("the lower boundary must be under the upper one")
    count = 0 if df is None else whole_number(df, "df") - fewest
    limits.require_at_most(count, limits.FIXED_COLUMNS, "A spline", "knots")
    if count < 0:
        raise ValueError(f"df must be at least {fewest}")
    if knots is None:
        inside = values[(values >= lower) & (values <= upper)]
        return np.quantile(inside, np.linspace(0, 1, count + 2)[1:-1])
    inner = np.sort(numbers(knots), axis=None)
    if df is not None and len(inner) != count:
        raise ValueError(f"df = {df} needs {count} knots, not {len(inner)}")
    if not ((inner >= lower) & (inner <= upper)).all():
        raise ValueError(f"the knots must lie between {lower:g} and {upper:g}")
    return inner


def _b_splines(knots: Floats, degree: int, values: Floats, derivative: int = 0) -> Floats:
    return BSpline(knots, np.eye(len(knots) - degree - 1), degree)(values, nu=derivative)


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
