"""Which kind of fit a design calls for. Nothing else chooses among them."""

from collections.abc import Mapping

from ..design.assembly import Design
from ..design.recipe import Recipe
from ..fit.fitted import Fitted, Robust
from ..fit.population import number
from ..fit.response import IndependentNormal, ResponseModel
from ..fit.robust import robust_sensitivity
from ..optimise.trust_region import MOST_STEPS
from ..support.errors import CrossedError
from .generalised import response as generalised_response
from .generalised.fit import fit_generalised
from .linear.fit import fit_linear
from .residual.fit import fit_residual
from .residual.parameters import assumed_residuals

DDF_METHODS = ("satterthwaite", "kenward-roger", "asymptotic")


def fit_design(
    design: Design, reml: bool = True, solver: str = "auto", most_steps: int = MOST_STEPS, nagq: int | str = "auto"
) -> Fitted:
    if design.recipe.family:
        return fit_generalised(design, nagq, most_steps, solver)
    if design.source.is_plain_linear:
        return fit_linear(design, reml, solver, most_steps)
    if solver not in ("auto", "exact"):
        raise CrossedError(f"With residual= or dispersion=, solver must be 'auto' or 'exact', not {solver!r}.")
    return fit_residual(design, reml, most_steps)


def with_cr2(fit: Fitted, cluster: str | None) -> Fitted:
    return fit.with_robust_errors(Robust(cluster, robust_sensitivity(fit, cluster)))


def with_errors_of(fit: Fitted, original: Fitted) -> Fitted:
    """A refit, with the kind of errors that the `original` has."""
    return with_cr2(fit, original.robust.cluster) if original.robust else fit


def ddf_for(recipe: Recipe, ddf: str | None) -> str:
    """The method for the denominator df that the caller names, or by default the kind's own."""
    if ddf is None:
        return "asymptotic" if recipe.family else "satterthwaite"
    method = str(ddf).lower()
    if method not in DDF_METHODS:
        raise CrossedError(f"ddf must be one of {', '.join(map(repr, DDF_METHODS))}, not {ddf!r}.")
    if recipe.family and method != "asymptotic":
        raise CrossedError(
            f"ddf={ddf!r} is for linear models. A generalised model has z and χ² tests; with few groups, "
            "use confint(), drop1() or smc.anova(..., bootstrap=1000)."
        )
    return method


def assumed_response(design: Design, values: Mapping[str, float]) -> ResponseModel:
    """From the parameters other than β and the random terms', named as in `confint()`."""
    values = {name: number(value, name) for name, value in values.items()}
    if design.recipe.family:
        return generalised_response.assumed_response(design, values)
    if not design.source.is_plain_linear:
        return assumed_residuals(design, values)
    if set(values) != {"sigma"}:
        raise CrossedError(f"This model needs sigma and no other values, but was given {list(values)}.")
    return IndependentNormal(number(values["sigma"], "sigma", 0) ** 2)
