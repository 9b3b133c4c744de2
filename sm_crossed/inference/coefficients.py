"""The table of coefficients of each part of a model."""

import numpy as np
import pandas as pd

from ..fit.fitted import Fitted
from ..support.errors import CrossedError
from .contrasts import coefficient_table
from .intervals import wald_table


def coefficient_parts(fit: Fitted) -> list[str]:
    """Those beside the mean."""
    parts = (parameter.part for parameter in fit.other_coefficients)
    return list(dict.fromkeys(parts))


def part_table(fit: Fitted, part: str, ddf: str, alpha: float, exponentiate: bool = False) -> pd.DataFrame:
    if part == "mean":
        table = coefficient_table(fit, ddf, alpha)
    else:
        own = [parameter for parameter in fit.other_coefficients if parameter.part == part]
        if not own:
            raise CrossedError(f"This model has no part {part!r}. Choose from {['mean', *coefficient_parts(fit)]}.")
        table = wald_table(fit, own, alpha).set_axis([parameter.label or parameter.name for parameter in own])
    if not exponentiate:
        return table
    if part in ("mean", "thresholds") and fit.recipe.family and not fit.link.ratio:
        raise CrossedError(f"With the {fit.link.name} link, the exponentials are not ratios. Use emmeans().")
    with np.errstate(over="ignore"):
        ratios = np.exp(table[["estimate", "lower", "upper"]])
    return table.assign(**ratios, se=table.se * ratios.estimate)
