"""What each kind of model provides before there is a fit."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

import numpy as np

from ..design import Design, Recipe
from ..optimise.trust_region import MOST_STEPS
from ..support import CrossedError
from ..support.choices import Ddf
from .fitted import Fitted
from .response import ResponseModel


class Options(NamedTuple):
    """How to fit. A kind reads those that apply to it."""

    nagq: int | str = "auto"
    most_steps: int = MOST_STEPS
    solver: str = "auto"
    reml: bool = True
    prior: str | None = None


class ModelKind(NamedTuple):
    """Three ways to a model of one kind, and what is known of all its fits.

    Attributes
    ----------
    fit
        Searches for the optimum.
    restore
        Gives a fit again from its `state()`, without a search.
    assume
        Gives the response's distribution from the parameters other than β and the random terms', by their names.
    has_scale
        Whether the residuals are normal, with a variance σ² to which statsmodels' parameters are relative.
    """

    fit: Callable[[Design, Options], Fitted]
    restore: Callable[[Design, Mapping[str, Any]], Fitted]
    assume: Callable[[Design, Mapping[str, float]], ResponseModel]
    has_scale: bool = True

    def reml_for(self, recipe: Recipe, reml: bool | None) -> bool:
        """The criterion that the caller names. The default is REML for normal residuals, and to choose smoothness."""
        if not isinstance(reml, bool | np.bool_ | int | None):
            raise CrossedError(f"reml must be True or False, not {reml!r}.")
        return self.has_scale or bool(recipe.smooths | recipe.mean_smooths) if reml is None else bool(reml)

    def ddf_for(self, recipe: Recipe, options: Mapping[str, Any]) -> str:
        """The method for the denominator df, under these arguments of `fit`."""
        ddf = options.get("ddf", "asymptotic")  # Only the saved generalised fits of earlier releases have none.
        reml = self.reml_for(recipe, options.get("reml"))
        is_robust = options.get("cov_type") == "CR2"
        if ddf is None and options.get("nagq") == 1 and not (reml or is_robust or options.get("prior")):
            return "asymptotic"  # As in glmer.
        method = "auto" if ddf is None else str(ddf).lower()
        if method not in get_args(Ddf):
            raise CrossedError(f"ddf must be one of {', '.join(map(repr, get_args(Ddf)))}, not {ddf!r}.")
        if method == "kenward-roger" and not self.has_scale:
            raise CrossedError("Kenward-Roger's method is for linear models. Use ddf='satterthwaite'.")
        if method != "auto":
            return method
        is_repeated = recipe.residual and reml and not (is_robust or recipe.smooths or recipe.mean_smooths)
        return "kenward-roger" if is_repeated else "satterthwaite"
