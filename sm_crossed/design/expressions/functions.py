"""The names that a formula can use without importing them: patsy's, and R's common ones with R's meanings."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from patsy import builtins

from ..coding.contrasts import R_CONTRASTS
from . import factors, numeric, transforms
from .vectors import Remembering

# R's functions of one argument, and NumPy's names for them.
ELEMENTWISE = {name: name for name in ("sqrt", "exp", "expm1", "log10", "log2", "log1p", "sin", "cos", "tan", "tanh")}
ELEMENTWISE |= {"asin": "arcsin", "atan": "arctan", "atanh": "arctanh"}
_KEEPING_WHOLE = {"abs": "abs", "sign": "sign", "floor": "floor", "ceiling": "ceil", "trunc": "trunc"}
ELEMENTWISE |= _KEEPING_WHOLE


def _by_name(*functions: Any, wrap: Any = lambda function: function) -> dict[str, Any]:
    """Under R's names, in which `as_factor` is as.factor and `round_` is round."""
    return {function.__name__.rstrip("_").replace("_", "."): wrap(function) for function in functions}


# Each gives a row a value that depends on no other row, or a summary, or it remembers what it learned.
OWN_FUNCTIONS: dict[str, Any] = {
    **{name: numeric.elementwise(getattr(np, ufunc), name in _KEEPING_WHOLE) for name, ufunc in ELEMENTWISE.items()},
    **_by_name(transforms.scale, transforms.standardize, transforms.center, transforms.ave, wrap=Remembering),
    **_by_name(transforms.poly, transforms.bs, transforms.ns, transforms.lag, wrap=Remembering),
    **_by_name(factors.factor, factors.as_factor, factors.ordered, factors.relevel, wrap=Remembering),
    **_by_name(factors.coded, factors.dummy, numeric.as_numeric, wrap=Remembering),
    **_by_name(builtins.I, builtins.C, factors.interaction, factors.as_character),
    **_by_name(numeric.log, numeric.round_, numeric.plogis, numeric.qlogis, numeric.pmin, numeric.pmax),
    **_by_name(numeric.ifelse, numeric.is_na, numeric.cbind, numeric.column),
    "mean": numeric.mean,
    "median": lambda x, na_rm=True: numeric.summary("median", x, na_rm=na_rm),
    "sd": lambda x, na_rm=True: numeric.summary("std", x, na_rm=na_rm),
    "min": partial(numeric.summary, "min"),
    "max": partial(numeric.summary, "max"),
    "as.integer": Remembering(lambda memory, x: np.trunc(numeric.as_numeric(memory, x))),
    "interval": lambda lower, upper: numeric.cbind(lower, upper),  # The ends of a censored response.
    "offset": builtins.I,
    "c": numeric.concatenate,
}
CONSTANTS = {"TRUE": True, "FALSE": False, "T": True, "F": False, "NA": np.nan, "Inf": np.inf, "pi": np.pi}
FUNCTIONS: dict[str, Any] = {
    **{name: getattr(builtins, name) for name in builtins.__all__ if name != "Q"},
    **OWN_FUNCTIONS,
    **R_CONTRASTS,
    **CONSTANTS,
    "np": np,
    "pd": pd,
}
# In a call without bar terms, these mean what they do in statsmodels.
WITH_PATSY_MEANINGS: dict[str, Any] = {"scale": OWN_FUNCTIONS["standardize"], "round": round}

# The functions and methods that are there to deal with missing values: those that find them, and those that fill them.
SEES_MISSING = {"is.na", "isna", "isnull", "notna", "notnull", "isnan", "isfinite"}
SEES_MISSING |= {"ifelse", "fillna", "nan_to_num", "lag"}
# For the functions that read some arguments as factors, those arguments' positions.
FACTOR_ARGUMENTS = {
    **dict.fromkeys(["C", "factor", "as.factor", "ordered", "relevel", "coded", "dummy", "as.character"], slice(1)),
    "interaction": slice(None),
    "ave": slice(1, None),
    "center": slice(1, None),
}
SUBSTITUTES = {
    "cut": "pd.cut(x, bins)",
    "paste": "interaction(a, b)",
    "paste0": "interaction(a, b)",
    "as.ordered": "ordered(x)",
    "droplevels": "factor(x)",
    "rank": "x.rank()",
    "quantile": "x.quantile(p)",
    "var": "sd(x)^2",
    "as.double": "as.numeric(x)",
    "difftime": "as.numeric(later - earlier, units = 'days')",
    "as.Date": "pd.to_datetime(x)",
    "matrix": "cbind(c(...), c(...))",
}
