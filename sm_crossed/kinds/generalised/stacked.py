"""Random effects in the dispersion or the zeros, as a problem whose rows have one predictor each.

A row's log density then depends on several predictors p. About any point, it equals a sum of functions of one variable
each, Σ f(v′p), to the fourth order, for a few fixed directions v. So the rows are stacked once for each direction, with
v′p as their η and the derivatives of f as their own. Laplace's deviance, its gradient and its Hessian need no more.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from ...algebra.pattern import Pattern
from ...algebra.reweighting import reweighting_of
from ...design import MEAN, Recipe
from ...families import Derivatives, Family, Outcomes
from ...families.jets import Jet, Key, Orders, where
from ...families.outcomes import OtherPredictor
from ...families.special import softplus
from ...families.zeros import Hurdle
from ...fit.effects import by_predictor
from ...support import CrossedError, Floats, record
from ...support.blocks import with_equal_rows
from .problem import GeneralisedProblem, Regression, in_units

# A row's SD in the log of a dispersion or the logit of a zero is taken to be at most this.
LARGEST_UNIT = 10
# For three predictors. The derivatives of orders 0 to 4 take the first 1, 3, 6, 10 and 15 of these.
DIRECTIONS = np.array(
    [
        *([1, 0, 0], [0, 1, 0], [0, 0, 1]),
        *([1, 1, 0], [1, 0, 1], [0, 1, 1]),
        *([1, -1, 0], [1, 0, -1], [0, 1, -1], [1, 1, 1]),
        *([1, 0.5, 0], [1, 0, 0.5], [0, 1, 0.5], [1, -1, 1], [1, 1, -1]),
    ]
)


class Ridges(Family):
    """The functions f, for a `whole` family on its own `rows`. The stacked rows cannot be taken apart.

    `places` has the position of each predictor with random effects among the family's others. `directions` (stacks ×
    predictors) has the mean first, and takes the others to the units of η.
    """

    eta_bounds = (-np.inf, np.inf)  # A mean that is not valid has no density, which turns a search back.

    def __init__(self, whole: Family, rows: Outcomes, places: Sequence[int], bend: float) -> None:
        super().__init__(whole.link)
        self.whole = whole
        self.rows = rows
        self.places = places
        self.is_discrete = whole.is_discrete
        self.has_intercept = whole.has_intercept
        count = 1 + len(places)
        self.directions = DIRECTIONS[~DIRECTIONS[:, count:].any(axis=1), :count] * [1, *[bend] * len(places)]
        # For each order, the derivatives as a jet names them, and what takes those to the ridges'.
        self.by_order: list[tuple[list[Key], Floats]] = []
        variables = [0, *(place + 1 for place in places)]
        for order in range(5):
            chosen = list(combinations_with_replacement(range(count), order))
            powers = [self.directions[: len(chosen), list(one)].prod(axis=1) for one in chosen]
            keys = [tuple(variables[number] for number in one) for one in chosen]
            self.by_order.append((keys, np.linalg.inv(powers)))

    parameters = property(lambda self: self.whole.parameters)
    columns = property(lambda self: self.whole.columns)
    shifts = property(lambda self: self.whole.shifts)
    limits = property(lambda self: self.whole.limits)
    jet = start_eta = variance = None  # type: ignore[assignment]

    def bend(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats | float:
        return np.atleast_1d(self.whole.bend(self.rows, eta[..., : len(self.rows)], own)).min(axis=-1, keepdims=True)

    def derivatives(self, rows: Outcomes, eta: Floats, own: Floats, order: int, other_order: int = 0) -> Derivatives:
        stacks = eta.reshape(*eta.shape[:-1], len(self.directions), -1)
        values = self.whole.predictors(self.rows, own)
        for number, place in enumerate(self.places, start=1):
            values[place] = values[place] + stacks[..., number, :] / self.directions[number, number]
        orders = Orders(order, order)
        others = [
            Jet.variable(value, place + 1, orders) if other_order or place in self.places else Jet({(): value}, orders)
            for place, value in enumerate(values)
        ]
        with np.errstate(all="ignore"):
            return _AlongRidges(self, self.whole.jet(self.rows, Jet.variable(stacks[..., 0, :], 0, orders), others))


class _AlongRidges(Derivatives):
    """From the whole family's jet. Each is worked out when it is first asked for."""

    def __init__(self, ridges: Ridges, jet: Jet) -> None:
        super().__init__(jet, ridges.rows.weights)
        self._ridges = ridges
        self._found: dict[int | tuple[int, ...], Floats] = {}

    def __getitem__(self, index: int | tuple[int, ...]) -> Floats:
        if index not in self._found:
            times, *others = index if isinstance(index, tuple) else (index,)
            keys, to_ridges = self._ridges.by_order[times]
            *batch, rows = self._terms[()].shape
            mixed = np.empty((*batch, len(keys), rows))
            for place, key in enumerate(keys):
                mixed[..., place, :] = self._terms.get(tuple(sorted([*key, *(other + 1 for other in others)])), 0.0)
            along = np.zeros((*batch, len(self._ridges.directions), rows))
            along[..., : len(keys), :] = to_ridges @ mixed
            self._found[index] = along.reshape(*batch, -1)
        return self._found[index]


class HurdleApart(Hurdle):
    """A hurdle's density is exactly a sum over its two predictors, so every integration applies to its two stacks.

    The rows of the second have a submodel "logit", whose offset takes their η to the effects' part of the logit of π.
    """

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        scales = rows.submodel("logit").offset
        logit = others[-1] + eta * scales
        is_zero = rows.values == 0
        of_hurdle = logit * is_zero - logit.through(softplus)
        return where(scales > 0, of_hurdle, where(is_zero, 0.0, self.beyond(rows, eta, others[:-1])))


@record
class StackedProblem(GeneralisedProblem):
    """`single` is the regression on the rows themselves, which are the first stack.

    `directions` (stacks × predictors) has a column for the mean and for each of the `parts`.
    """

    single: Regression = None  # type: ignore[assignment]
    directions: Floats = None  # type: ignore[assignment]
    parts: tuple[str, ...] = ()

    @property
    def unstacked(self) -> Regression:
        return self.single

    @property
    def is_coupled(self) -> bool:
        return isinstance(self.family, Ridges)

    @cached_property
    def ones(self) -> Floats:
        return self.directions[:, 0].repeat(len(self.single.rows))

    def sizes(self, weights: Floats) -> Floats:
        """Those of each row's curvature in each predictor alone. The ridges' own are larger, and partly cancel."""
        squares = self.directions**2
        by_stack = weights.reshape(len(weights), len(squares), -1)
        alone = np.zeros(by_stack.shape)
        alone[:, : squares.shape[1]] = abs((squares / squares.diagonal()).T @ by_stack)
        return alone.reshape(weights.shape)

    @cached_property
    def for_tests(self) -> GeneralisedProblem:
        single = self.single
        own_columns = single.own_columns(single.rows)
        owners = np.array([parameter.part for parameter in single.family.parameters(single.rows)])
        places = predictor_places(single.family, single.rows, self.parts)
        columns = [self.mean_columns]
        directions = [self.mean_directions]
        for number, (part, place) in enumerate(zip(self.parts, places, strict=True), start=1):
            columns.append(np.kron(self.directions[:, number, None], own_columns[place][:, owners == part]))
            directions.append(np.eye(self.space.unbounded)[:, single.fixed.shape[1] + np.flatnonzero(owners == part)])
        wider = replace(self)  # With those two members already worked out.
        vars(wider).update(mean_columns=np.hstack(columns), mean_directions=np.hstack(directions))
        return wider


def stacked_problem(single: Regression, pattern: Pattern, recipe: Recipe, unit: float) -> StackedProblem:
    """`pattern` is on the regression's rows, in the units of `term_units`, and `unit` is that of the mean."""
    family = single.family
    rows = single.rows
    parts = tuple(recipe.random_predictors)
    if family.has_long_tails:
        raise CrossedError(
            f"In the {family.name} family a level's effects can have several modes, which the search finds only in the "
            f"mean. Take the random terms and smooths out of {parts[0]}=, or use family='gaussian'."
        )
    places = predictor_places(family, rows, parts)
    # A normal response has no bend of its own, but the dispersion's effects change its density over about one SD.
    bend = min(single.bend, unit) if "dispersion" in parts else single.bend
    stacked: Family
    if isinstance(family, Hurdle) and parts == ("hurdle",) and np.isinf(family.eta_bounds).all():
        stacked = HurdleApart(family.base, family.part)
        directions = np.diag([1, bend])
        added = {"logit": OtherPredictor.of(np.empty((1, 0)), np.repeat([0, 1 / bend], len(rows)))}
    else:
        stacked = Ridges(family, rows, places, bend)
        directions = stacked.directions
        added = {}
    tiled = rows.take(np.tile(np.arange(len(rows)), len(directions)))
    tiled = replace(tiled, submodels={**tiled.submodels, **added})

    loadings = by_predictor(pattern, recipe)
    values = np.tensordot(directions, [loadings[name].data.reshape(len(rows), -1) for name in (MEAN, *parts)], 1)
    effects = np.tile(pattern.random.indices, len(directions))
    random = with_equal_rows(values.reshape(len(tiled), -1), effects, pattern.effects)
    maps = reweighting_of(in_units(replace(pattern, random=random), 1.0))
    fixed = np.kron(directions[:, :1], single.fixed)
    offset = np.kron(directions[:, 0], single.offset) if np.ndim(single.offset) else 0.0
    regression = stacked, tiled, fixed, offset, single.own_transform, single.constant, bend
    return StackedProblem(*regression, maps, unit, single=single, directions=directions, parts=parts)


def term_units(single: Regression, recipe: Recipe, rest: Floats, count: int) -> list[float]:
    """For each random term, the SD in its own predictor of a typical one of `count` rows."""
    names = [MEAN, *recipe.random_predictors]
    found = single.family.derivatives(single.rows, single.fixed_part(rest), single.own(rest), 2, 2)
    places = predictor_places(single.family, single.rows, names[1:])
    units = np.sqrt(count / abs(np.vstack([found[2], *(found[0, place, place] for place in places)])).sum(axis=1))
    # Where the regression has run to a limit, such as no extra zeros, the rows have no weight at all.
    units[1:] = units[1:].clip(max=LARGEST_UNIT)
    return [float(units[names.index(term.predictor)]) for term in recipe.random_terms]


def predictor_places(family: Family, rows: Outcomes, parts: Sequence[str]) -> list[int]:
    """Among a family's other predictors, the dispersion is first, unless thresholds are, and the zeros are last."""
    last = len(family.columns(rows)) - 1 if parts else 0
    return [0 if part == "dispersion" and family.has_intercept else last for part in parts]
