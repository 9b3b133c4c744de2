"""Confidence intervals for the parameters, by the method that the caller names."""

from collections.abc import Callable, Sequence

import pandas as pd

from ..fit.fitted import Fitted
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

    def t_intervals(method: str) -> pd.DataFrame:
        return coefficient_table(fit, method, alpha)[["lower", "upper"]]

    match str(method).lower():
        case "profile":
            table = profile_intervals(fit, alpha, wanted)
        case "bootstrap" | "boot":
            table = resample().conf_int(alpha)
        case "wald":
            # As in lme4, Satterthwaite's df play no part. A method that changes the errors gives its own intervals.
            table = t_intervals(ddf if ddf == "kenward-roger" else "asymptotic")
        case _:
            raise CrossedError(f"method must be 'profile', 'bootstrap' or 'wald', not {method!r}.")
    if fit.robust:
        # The likelihood and its draws rely on the model's covariance, which robust errors do not.
        robust = t_intervals(ddf).iloc[: len(fit.fixed_effects)]
        table = pd.concat([table.drop(robust.index, errors="ignore"), robust])
    return table if table.index.tolist() == wanted else table.reindex(wanted)
