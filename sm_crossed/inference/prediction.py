"""Predictions, with none, some or all of the random effects."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from ..design.terms.builder import times_term
from ..fit.response import Conditions, ResponseModel
from ..support.errors import CrossedError
from ..support.types import Floats, Indices, record
from .cases import NEW, Cases

Random = bool | str | Sequence[str] | None
WHICH = ("mean", "linear", "prob")
# The trapezoid rule on so many SDs is exact to rounding for a smooth mean, and copes with a link that is nearly a step.
_DEVIATIONS = np.linspace(-8, 8, 81)
_DENSITIES = np.exp(-(_DEVIATIONS**2) / 2) / np.exp(-(_DEVIATIONS**2) / 2).sum()


@record
class Predictor:
    """`included` has the level codes and columns of each term, by position, whose effects are wanted.

    With `is_average`, the mean is over the distribution of all the effects. `shift` adds to the linear predictor.
    """

    cases: Cases
    included: dict[int, tuple[Indices, Floats]]
    is_average: bool
    which: str
    wants_residuals: bool
    shift: Floats | float = 0.0

    @cached_property
    def carried(self) -> tuple[sparse.csr_array, Floats] | None:
        """As in `Fitted.carried_residuals`. An id's residuals count among its random effects."""
        cases = self.cases
        if not self.wants_residuals or cases.table is None or cases.fit.recipe.residual is None:
            return None
        # The rows of new ids need no weights, since nothing is carried to them.
        is_needed = (cases.fit.recipe.residual_rows(cases.table).ids >= 0).any()
        return cases.fit.carried_residuals(cases.weighted_conditions()) if is_needed else None

    @cached_property
    def linear(self) -> Floats:
        fit = self.cases.fit
        linear = self.cases.fixed @ fit.fixed_effects + self.cases.offset + self.shift
        for position, (codes, columns) in self.included.items():
            modes = fit.modes[position]
            # The codes of a new level and of a missing id count from the end.
            padded = np.vstack([modes, np.zeros(modes.shape[1]), np.full(modes.shape[1], np.nan)])
            linear = linear + np.vecdot(padded[codes].reshape(columns.shape), columns)
        if self.carried:
            linear = linear + self.carried[0] @ (fit.design.response - fit.linear_predictor)
        return linear

    @cached_property
    def conditions(self) -> Conditions:
        return Conditions() if self.cases.fit.response_model.is_normal else self.cases.conditions()

    @cached_property
    def total_effect_variance(self) -> Floats:
        """The variance of each row's sum of effects."""
        return self.effect_variance_under([(root, root) for root in self.cases.fit.estimates.roots])

    def effect_variance_under(self, factors: Sequence[tuple[Floats, Floats]]) -> Floats:
        """The same for other covariances AB′ of the terms, or its change for such changes in them."""
        by_term = (self._variances(position, *pair).sum(axis=1) for position, pair in enumerate(factors))
        return sum(by_term, np.zeros(len(self.linear)))

    def unknown_variance(self, position: int) -> Floats:
        """The variance that one term adds to each row, through the effects that the prediction lacks."""
        root = self.cases.fit.estimates.roots[position]
        if position not in self.included:
            return self._variances(position, root, root).sum(axis=1)
        is_new = self.included[position][0] == NEW
        return np.vecdot(self._variances(position, root, root), is_new) if is_new.any() else np.zeros(1)

    def _variances(self, position: int, left: Floats, right: Floats) -> Floats:
        """Rows by memberships. A plain intercept needs no data. A related level has the levels' mean variance."""
        part = self.cases.fit.recipe.parts[position]
        is_intercept = part.names == ("Intercept",) and part.grouping.membership is None and not self.cases.are_fitted
        columns = np.ones((1, 1)) if is_intercept else self.cases.columns(position)
        # Through the whole covariance, the digits of a column far from zero would cancel.
        squares = times_term(columns, left) * times_term(columns, right)
        if part.grouping.relatedness is not None:
            squares = squares * part.grouping.relatedness.variances.mean()
        return squares if len(part.names) == 1 else squares.sum(axis=1, keepdims=True)

    def values(self, model: ResponseModel | None = None, shift: Floats | float = 0.0, spread: float = 1.0) -> Floats:
        """The predictions; or what they would be under another `model`, with the linear predictor shifted, and with
        the variance of the effects that are averaged over multiplied by `spread`."""
        model = model or self.cases.fit.response_model
        linear = self.linear + shift
        if self.which == "linear":
            return linear

        def at(linear: Floats) -> Floats:
            return model.probabilities(linear) if self.which == "prob" else model.mean(linear, self.conditions)

        if not self.is_average or model.link.name == "identity":
            return at(linear)
        sds = np.sqrt(spread * self.total_effect_variance)
        nodes = zip(_DEVIATIONS, _DENSITIES, strict=True)
        return sum((density * at(linear + deviation * sds) for deviation, density in nodes), np.zeros(()))


def predictor_for(cases: Cases, random: Random, new_levels: str | None, which: str) -> Predictor:
    if new_levels not in (None, "raise", "zero"):
        raise CrossedError(f"new_levels must be 'raise' or 'zero', not {new_levels!r}.")
    if which not in WHICH:
        raise CrossedError(f"which must be 'mean', 'linear' or 'prob', not {which!r}.")
    recipe = cases.fit.recipe
    if random is None:
        random = new_levels is not None
    is_average = isinstance(random, str) and random == "average" and random not in recipe.groupings
    if is_average and cases.fit.link.name == "inverse":
        raise CrossedError("With the inverse link, the mean over normal effects does not exist. Use random=False.")
    wants_all = isinstance(random, bool | np.bool_) and bool(random)
    if is_average or isinstance(random, bool | np.bool_):
        wanted = list(recipe.groupings.values()) if wants_all else []
    else:
        wanted = [recipe.grouping(name) for name in ([random] if isinstance(random, str) else random)]
    included = {
        position: (cases.codes(position, new_levels), cases.columns(position))
        for position, part in enumerate(recipe.parts)
        if part.grouping in wanted
    }
    return Predictor(cases, included, is_average, which, wants_all)
