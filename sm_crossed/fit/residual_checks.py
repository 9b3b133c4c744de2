"""What can go wrong in estimating the residuals' parameters, as messages about the model."""

from ..design.recipe import Recipe
from ..objectives.residual.information import (
    has_tiny_variance,
    has_vanishing_variance,
    hidden_changes,
    is_singular,
    is_unbounded,
)
from ..objectives.residual.likelihood import ResidualLikelihood
from ..objectives.residual.objective import Expansion
from ..objectives.residual.optimum import Optimum
from ..support.errors import DataError
from .residual_solve import Setup


def check_identified(setup: Setup, start: Expansion) -> None:
    """Refuse a model in which some change that involves the residuals' parameters leaves the likelihood the same."""
    hidden = hidden_changes(start)
    recipe = setup.design.recipe
    space = setup.problem.random_space
    is_hidden = abs(hidden[:, space.theta_count :]).max(axis=1, initial=0) > 1e-4
    if not is_hidden.any():
        return
    residuals = "the residual variance" if recipe.residual is None else str(recipe.residual)
    for part, block in zip(recipe.parts, space.blocks, strict=True):
        if is_hidden[block.parameters].any():
            raise DataError(
                f"The data cannot tell {part} from {residuals}, which absorbs it: many divisions of the variance "
                "between them give the same covariances. Leave out the random term, or use a simpler structure "
                "for the residuals, such as ar1()."
            )
    count = setup.scales.columns.shape[1]
    if recipe.residual is None or (len(setup.scales.kept) and is_hidden[len(is_hidden) - count :].any()):
        raise DataError(
            "The data cannot identify the dispersion formula: the fixed effects fit some of its cells exactly. "
            "Look for a level with a single row, or with a constant response."
        )
    raise DataError(
        f"The data cannot identify {residuals}: the fixed effects leave too few {recipe.residual.ids.name} levels, at "
        "some visit or in all, for its parameters. Look for a visit at which the response is constant, such as the "
        "baseline of a change from baseline, or use a structure with fewer parameters."
    )


def degeneracy(recipe: Recipe, at: ResidualLikelihood) -> str | None:
    """How the residuals' covariance is singular, if it is."""
    if has_vanishing_variance(at):
        return "The residual variance of some rows is estimated as zero."
    return f"The covariance of {recipe.residual} is estimated as singular." if is_singular(at) else None


def check_bounded(recipe: Recipe, optimum: Optimum) -> None:
    """With no random terms, a search that ends unfinished at a singular R was following the likelihood up for ever."""
    at = optimum.likelihood
    is_cut_short = not (optimum.converged or recipe.parts) and (is_singular(at) or has_tiny_variance(at))
    if is_cut_short or is_unbounded(at):
        raise DataError(
            "The likelihood has no maximum: it rises for ever as the residuals' covariance becomes singular. Look for "
            "a visit or group whose response is constant, such as the baseline of a change from baseline, or that "
            "other visits determine. Otherwise there are too few subjects for so many parameters: use a simpler "
            "structure, such as toep() or ar1()."
        )
