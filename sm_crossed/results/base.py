"""What the methods of every kind of result share."""

from collections.abc import Mapping
from typing import Any

from ..design.terms.groupings import Grouping
from ..fit.fitted import Fitted
from ..kinds import kind_of
from ..support.errors import CrossedError


class ResultsBase:
    """`_options` are the arguments of `model.fit` that a new fit of the same kind would take."""

    _fit: Fitted
    _options: Mapping[str, Any]
    model: Any
    ddf: str

    def _method(self, ddf: str | None) -> str:
        return self.ddf if ddf is None else kind_of(self._fit.recipe).ddf_for(ddf)

    def _groupings(self, group: str | None) -> list[Grouping]:
        recipe = self._fit.recipe
        if not recipe.parts:
            raise CrossedError("This model has no random terms. For its residuals' covariance, use residual_cov().")
        return list(recipe.groupings.values()) if group is None else [recipe.grouping(group)]

    def _grouping(self, group: str | None) -> Grouping:
        """A model with one factor needs no name for it."""
        first, *others = self._groupings(group)
        if others:
            raise CrossedError(f"Name one of the grouping factors: {list(self._fit.recipe.groupings)}.")
        return first

    def _factor(self, group: str | None) -> Grouping:
        """A grouping factor, or the ids of a residual structure."""
        recipe = self._fit.recipe
        if recipe.residual and (group == recipe.residual.ids.name or not recipe.parts):
            if group not in (None, *recipe.factors):
                raise CrossedError(
                    f"{group!r} is not a grouping factor of this model. Choose from {list(recipe.factors)}."
                )
            return recipe.factors[recipe.residual.ids.name]
        return self._grouping(group)
