"""What each kind of model provides before there is a fit."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

import numpy as np

from ..design.assembly import Design
from ..design.recipe import Recipe
from ..optimise.trust_region import MOST_STEPS
from ..support.choices import Ddf
from ..support.errors import CrossedError
from .fitted import Fitted
from .response import ResponseModel


class Options(NamedTuple):
    """How to fit. A kind reads those that apply to it."""

    nagq: int | str = "auto"
    most_steps: int = MOST_STEPS
    solver: str = "auto"
    reml: bool = True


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
    ddf_methods
        Those that apply, with the default first.
    has_scale
        Whether the residuals are normal, with a variance σ² to which statsmodels' parameters are relative.
    """

    fit: Callable[[Design, Options], Fitted]
    restore: Callable[[Design, Mapping[str, Any]], Fitted]
    assume: Callable[[Design, Mapping[str, float]], ResponseModel]
    ddf_methods: tuple[str, ...] = get_args(Ddf)
    has_scale: bool = True

    def reml_for(self, recipe: Recipe, reml: bool | None) -> bool:
        """The criterion that the caller names. The default is REML for normal residuals, and to choose smoothness."""
        if not isinstance(reml, bool | np.bool_ | int | None):
            raise CrossedError(f"reml must be True or False, not {reml!r}.")
        return self.has_scale or _has_smooths(recipe) if reml is None else bool(reml)

    def ddf_for(self, ddf: str | None) -> str:
        """The method for the denominator df that the caller names, or else the default."""
        method = self.ddf_methods[0] if ddf is None else str(ddf).lower()
        if method not in get_args(Ddf):
            raise CrossedError(f"ddf must be one of {', '.join(map(repr, get_args(Ddf)))}, not {ddf!r}.")
        if method not in self.ddf_methods:
            raise CrossedError(
                f"ddf={ddf!r} is for linear models. A generalised model has z and χ² tests; with few groups, "
                "use confint(), drop1() or smc.anova(..., bootstrap=1000)."
            )
        return method


def _has_smooths(recipe: Recipe) -> bool:
    return any(term.in_population_mean for term in recipe.random_terms)
