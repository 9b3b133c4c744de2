"""The table of coefficients of each part of a model."""

import numpy as np
import pandas as pd

from ..fit.fitted import Fitted
from ..support.errors import CrossedError
from .contrasts import t_tests


def coefficient_parts(fit: Fitted) -> list[str]:
    """Those beside the mean."""
    parts = (parameter.part for parameter in fit.other_coefficients)
    return list(dict.fromkeys(parts))


def part_table(fit: Fitted, part: str, ddf: str, alpha: float, exponentiate: bool = False) -> pd.DataFrame:
    parts = ["mean"] * len(fit.fixed_effects) + [parameter.part for parameter in fit.other_coefficients]
    if part != "mean" and part not in parts:
        raise CrossedError(f"This model has no part {part!r}. Choose from {['mean', *coefficient_parts(fit)]}.")
    labels = [*fit.recipe.names, *(parameter.label or parameter.name for parameter in fit.other_coefficients)]
    own = [place for place, owner in enumerate(parts) if owner == part]
    table = t_tests(fit.uncertainty(ddf), np.eye(len(parts))[own], [labels[place] for place in own], alpha)
    if not exponentiate:
        return table
    if part in ("mean", "thresholds") and not (fit.response_model.is_normal or fit.link.ratio):
        raise CrossedError(f"With the {fit.link.name} link, the exponentials are not ratios. Use emmeans().")
    with np.errstate(over="ignore"):
        ratios = np.exp(table[["estimate", "lower", "upper"]])
    return table.assign(**ratios, se=table.se * ratios.estimate)
