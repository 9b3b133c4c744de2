"""What the methods of every kind of result share."""

from ..design.recipe import Grouping
from ..fit.fitted import Fit
from ..inference.contrasts import method_named
from ..support.errors import CrossedError


class ResultsBase:
    _fit: Fit
    ddf: str

    def _method(self, ddf: str | None) -> str:
        return self.ddf if ddf is None else method_named(ddf)

    def _groupings(self, group: str | None) -> list[Grouping]:
        recipe = self._fit.recipe
        return list(recipe.groupings.values()) if group is None else [recipe.grouping(group)]

    def _grouping(self, group: str | None) -> Grouping:
        """A model with one factor needs no name for it."""
        first, *others = self._groupings(group)
        if others:
            raise CrossedError(f"Name one of the grouping factors: {list(self._fit.recipe.groupings)}.")
        return first
