"""Confidence intervals for the parameters, by the method that the caller names."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import special

from ..fit.fitted import Fitted
from ..fit.parameters import Parameter
from ..support.errors import CrossedError
from .bootstrap import Bootstrap
from .contrasts import check_alpha, coefficient_table
from .profile import profile_intervals


def intervals(
    fit: Fitted,
    method: str,
    ddf: str,
    alpha: float,
    names: str | Sequence[str] | None,
    resample: Callable[[], Bootstrap],
) -> pd.DataFrame:
    check_alpha(alpha)
    known = [parameter.name for parameter in fit.parameters]
    wanted = [names] if isinstance(names, str) else list(known if names is None else names)
    if unknown := [name for name in wanted if name not in known]:
        raise CrossedError(f"{unknown[0]!r} is not a parameter. Choose from {known}.")
    match str(method).lower():
        case "profile":
            table = profile_intervals(fit, alpha, wanted)
        case "bootstrap" | "boot":
            table = resample().conf_int(alpha)
        case "wald":
            coefficients = [parameter for parameter in fit.parameters if parameter.kind == "coefficient"]
            table = wald_table(fit, coefficients, alpha)[["lower", "upper"]]
        case _:
            raise CrossedError(f"method must be 'profile', 'bootstrap' or 'wald', not {method!r}.")
    if fit.robust and not str(method).lower().startswith("boot"):
        table.update(coefficient_table(fit, ddf, alpha))
    return table if table.index.tolist() == wanted else table.reindex(wanted)


def wald_table(fit: Fitted, coefficients: Sequence[Parameter], alpha: float) -> pd.DataFrame:
    """z tests and normal intervals, in the columns of `coef_table`. A coefficient without a bound has none."""
    check_alpha(alpha)
    estimate = np.array([parameter.estimate for parameter in coefficients])
    se = np.array([np.nan if fit.is_unbounded(parameter) else parameter.error for parameter in coefficients])
    z = estimate / se
    half = -special.ndtri(alpha / 2) * se
    columns = {"estimate": estimate, "se": se, "df": np.inf, "t": z, "p": 2 * special.ndtr(-abs(z))}
    columns |= {"lower": estimate - half, "upper": estimate + half}
    return pd.DataFrame(columns, [parameter.name for parameter in coefficients])
