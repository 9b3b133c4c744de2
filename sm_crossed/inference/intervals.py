"""Confidence intervals for the parameters, by the method that the caller names."""

from collections.abc import Callable, Sequence

import pandas as pd

from ..fit.fitted import Fit
from ..support.errors import CrossedError
from .bootstrap import Bootstrap
from .contrasts import check_alpha, coefficient_table
from .parameters import covariance_parameters
from .profile import profile_intervals


def intervals(
    fit: Fit, method: str, alpha: float, parameters: str | Sequence[str] | None, resample: Callable[[], Bootstrap]
) -> pd.DataFrame:
    check_alpha(alpha)
    known = [*(parameter.name for parameter in covariance_parameters(fit)), "sigma", *fit.recipe.names]
    wanted = known if parameters is None else [parameters] if isinstance(parameters, str) else list(parameters)
    if unknown := [name for name in wanted if name not in known]:
        raise CrossedError(f"{unknown[0]!r} is not a parameter. Choose from {known}.")
    match str(method).lower():
        case "profile":
            table = profile_intervals(fit, alpha, wanted.__contains__)
        case "bootstrap" | "boot":
            table = resample().conf_int(alpha)
        case "wald":
            table = coefficient_table(fit, "asymptotic", alpha)[["lower", "upper"]]
        case _:
            raise CrossedError(f"method must be 'profile', 'bootstrap' or 'wald', not {method!r}.")
    return table if table.index.tolist() == wanted else table.reindex(wanted)
