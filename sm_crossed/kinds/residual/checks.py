"""What can go wrong with the residuals' parameters, before the search and after it, as messages."""

import numpy as np

from ...design.recipe import Recipe
from ...support.errors import DataError
from ..linear.information import NO_INFORMATION
from .likelihood import ResidualLikelihood
from .objective import Expansion
from .setup import Setup

# R counts as singular if a subject's other residuals leave so little of one's variance.
LEAST_SHARE = 2e-6
# Only a variance under this share of the largest is suspected of being zero.
TINY_VARIANCE = 1e-4
# In a long step of a log SD. One degree of freedom gives about 2.
LITTLE_INFORMATION = 0.01


def check_identified(setup: Setup, start: Expansion) -> None:
    """Refuse a model in which some change that involves the residuals' parameters leaves the likelihood the same."""
    if setup.design.recipe.variances:
        return
    values, axes = np.linalg.eigh(start.scaled_information)
    flat = axes[:, values < NO_INFORMATION + 1e-13 * values[-1]]
    hidden = flat @ flat.T  # The projection on the changes that leave V as it is (parameters × parameters).
    recipe = setup.design.recipe
    space = setup.problem.random_space
    is_hidden = abs(hidden[:, space.theta_count :]).max(axis=1, initial=0) > 1e-4
    if not is_hidden.any():
        return
    residuals = "the residual variance" if recipe.residual is None else str(recipe.residual)
    for part, block in zip(recipe.random_terms, space.blocks, strict=True):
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
    if recipe.variances:
        return None
    own = slice(at.problem.random_space.theta_count, None)
    # The optimiser stops short of a zero, once the data have nothing more to say about its logarithm.
    if (
        _has_tiny_variance(at)
        and np.linalg.eigvalsh(Expansion(at).scaled_information[own, own])[0] < LITTLE_INFORMATION
    ):
        return "The residual variance of some rows is estimated as zero."
    return f"The covariance of {recipe.residual} is estimated as singular." if _is_singular(at) else None


def check_bounded(recipe: Recipe, at: ResidualLikelihood, converged: bool) -> None:
    """With no random terms, a search that ends unfinished at a singular R was following the likelihood up for ever."""
    is_cut_short = not (converged or recipe.random_terms) and (_is_singular(at) or _has_tiny_variance(at))
    if is_cut_short or at.is_unbounded:
        raise DataError(
            "The likelihood has no maximum: it rises for ever as the residuals' covariance becomes singular. Look for "
            "a visit or group whose response is constant, such as the baseline of a change from baseline, or that "
            "other visits determine. Otherwise there are too few subjects for so many parameters: use a simpler "
            "structure, such as toep() or ar1()."
        )


def _has_tiny_variance(at: ResidualLikelihood) -> bool:
    variances = at.variances
    return bool(variances.min() < TINY_VARIANCE * variances.max())


def _is_singular(at: ResidualLikelihood) -> bool:
    """Whether some of a subject's residuals determine another."""
    matrices = at.values.matrices
    if not matrices.size:
        return bool(at.root.inflation * LEAST_SHARE > 1)
    sds = np.sqrt(matrices.diagonal(0, 1, 2))
    return bool(np.linalg.eigvalsh(matrices / sds[:, :, None] / sds[:, None]).min() < LEAST_SHARE)
