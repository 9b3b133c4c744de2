"""The kinds of model, a folder each, and the one place that chooses among them.

`linear/` has independent normal residuals, `residual/` correlated, unequal or known ones, and `generalised/` a family.
Each folder's `fit.py` has its `Fitted` and its `KIND`.
"""

from ..design import Recipe
from ..fit.kind import ModelKind
from .generalised.fit import KIND as GENERALISED
from .linear.fit import KIND as LINEAR
from .residual.fit import KIND as RESIDUAL


def kind_of(recipe: Recipe) -> ModelKind:
    if recipe.family:
        return GENERALISED
    return RESIDUAL if recipe.residual or recipe.submodels or recipe.variances else LINEAR
