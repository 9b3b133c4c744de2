"""From the scale of the linear predictor back to the data's: by the inverse link, or by inverting the response."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from ..design.expressions.inverse import inverse_of
from ..design.expressions.variables import Variable
from ..fit.fitted import Fitted
from ..support.errors import CrossedError
from ..support.types import Floats, record
from .reference_grid import fitted_column

Function = Callable[[Floats], Floats]


@record
class BackTransform:
    """`name` says what `inverse` gives. Where a difference d stands for a `ratio`, that is exp(`log_base` × d)."""

    inverse: Function
    slope: Function
    ratio: str | None = None
    log_base: float = 1.0
    name: str = ""

    def applied_to(self, table: pd.DataFrame) -> pd.DataFrame:
        """The estimates and the intervals' ends, with standard errors by the delta method."""
        with np.errstate(all="ignore"):
            estimate, lower, upper = self.inverse(table[["estimate", "lower", "upper"]].to_numpy().T)
            slope = self.slope(table.estimate.to_numpy())
        lower, upper = np.where(slope < 0, [upper, lower], [lower, upper])
        # Past a pole, as at zero under the inverse link, an interval has no end.
        lower = np.where(lower > estimate, -np.inf, lower)
        upper = np.where(upper < estimate, np.inf, upper)
        return table.assign(estimate=estimate, se=table.se * abs(slope), lower=lower, upper=upper)


def exponential(log_base: float) -> BackTransform:
    return BackTransform(lambda x: np.exp(log_base * x), lambda x: log_base * np.exp(log_base * x), "ratio", log_base)


NAMED = {
    "log": exponential(1.0),
    "log2": exponential(np.log(2)),
    "log10": exponential(np.log(10)),
    "log1p": BackTransform(np.expm1, np.exp),
    "sqrt": BackTransform(lambda x: np.maximum(x, 0) ** 2, lambda x: 2 * np.maximum(x, 0)),
}


def back_transform_of(fit: Fitted, named: str | None) -> BackTransform:
    """`named` is the user's word for how the response was transformed. It is checked wherever it can be."""
    response = fit.recipe.response_name
    if named is not None and named not in NAMED:
        raise CrossedError(f"Say how {response} was transformed, with one of {list(NAMED)}, not {named!r}.")
    if fit.recipe.has_thresholds:
        raise CrossedError(
            "Latent means have no back-transform. For each category's chance, use predict(which='prob')."
        )
    link = fit.link
    if link.name != "identity":
        if named not in (None, link.name):
            raise CrossedError(f"The model has a {link.name} link, which back_transform() inverts by itself.")
        return BackTransform(link.inverse, link.slope, link.ratio, name=fit.recipe.outcome_name)
    variable = fit.recipe.variables[fit.recipe.formula.response]
    columns = variable.expression.columns
    if not variable.expression.is_column and len(columns) == 1:
        return _as_written(fit, variable, named)
    if named is None:
        raise CrossedError(f"Say how {response} was transformed, as in back_transform('log'). Known are {list(NAMED)}.")
    return replace(NAMED[named], name=f"{response}, back-transformed")


def _as_written(fit: Fitted, variable: Variable, named: str | None) -> BackTransform:
    """The inverse of a response that is a function of one column. It must give that column back."""
    (column,) = variable.expression.columns
    response = fit.design.response
    values = pd.to_numeric(pd.Series(fitted_column(fit.design, column)), errors="coerce").to_numpy(float)

    def restores(inverse: Function) -> bool:
        with np.errstate(all="ignore"):
            return np.allclose(inverse(response), values, rtol=1e-7, atol=1e-9 * np.ptp(values))

    for name in NAMED if named is None else [named]:
        if restores(NAMED[name].inverse):
            return replace(NAMED[name], name=column)
    inverse = inverse_of(variable, fit.recipe.scope)
    if inverse is None or not restores(inverse):
        raise CrossedError(f"No inverse is known that takes {variable.name} back to {column}.")
    if named is not None:
        raise CrossedError(f"{variable.name} is not a plain {named}. back_transform() inverts it as it is written.")
    # A response that is linear in the column's logarithm, such as log(rt / 1000), has ratios.
    centre = response.mean(keepdims=True)
    with np.errstate(all="ignore"):
        log_base = (inverse.slope(centre) / inverse(centre)).item()
    has_ratios = restores(lambda x: inverse(centre) * np.exp(log_base * (x - centre)))
    return BackTransform(inverse, inverse.slope, "ratio" if has_ratios else None, log_base, column)
