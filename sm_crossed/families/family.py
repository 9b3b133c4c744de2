"""What every family gives, and the parts of that which follow from its log density and its distribution."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from ..design import Design
from ..support import CrossedError, Floats, Indices, Mask
from .jets import Jet, Orders
from .links import Link
from .outcomes import OtherPredictor, Outcomes, Pooled, distinct_rows, require_numbers, require_variation

# A predictor this far out gives the limiting model to double precision.
FAR = 30.0


class OwnParameter(NamedTuple):
    """One of a family's own parameters. `part` is "dispersion", "zero_inflation", "hurdle", "shape", "thresholds"
    or "nominal"."""

    name: str
    part: str


class Reported(NamedTuple):
    """A positive quantity to show, such as Gamma's shape. `power` is the slope of its log in own[`position`]."""

    name: str
    value: float
    position: int
    power: float


class Limit(NamedTuple):
    """A simpler model that the family tends to as a predictor goes to infinity in a `direction` (±1).

    `indices` are the predictor's parameters among the family's own, and `values` theirs at the limit.
    """

    part: str
    indices: Indices
    direction: int
    values: Floats
    description: str


class Law(NamedTuple):
    """One of SciPy's distributions, with its arguments for each row."""

    distribution: Any
    arguments: tuple[Any, ...]


class Derivatives:
    """Those of each row's weighted log density. `d[k]` is the kth in η; `d[k, i, j]` adds other predictors i and j."""

    def __init__(self, jet: Jet, weights: Floats | None) -> None:
        self._orders = jet.orders
        self._terms = jet.terms
        if weights is not None:
            self._terms = {key: weights * term for key, term in jet.terms.items()}
        # A mean outside the family's range has made a NaN, which fmax passes over.
        self._terms[()] = np.fmax(self._terms[()], -np.inf)

    def __getitem__(self, index: int | tuple[int, ...]) -> Floats:
        times, *others = index if isinstance(index, tuple) else (index,)
        key = (0,) * times + tuple(sorted(other + 1 for other in others))
        if not self._orders.allow(key):
            raise KeyError(f"The derivative {index} is beyond {self._orders}.")
        term = self._terms.get(key, 0.0)
        shape = self._terms[()].shape
        return term if np.shape(term) == shape else np.broadcast_to(term, shape)


class Family(ABC):
    """The distribution of a row's response, given η (..., rows) and the family's `own` parameters (..., k).

    A subclass states its `name`, the `links` that it takes (the default first), whether it `is_discrete` (on the
    whole numbers), and the `eta_bounds` of its valid means. It writes its log density in `jet`, and gives `start_eta`,
    `variance` and, for simulation and residuals, `law`. `smc.families` has what it needs for those, and `Dispersed`,
    the base of a family with a dispersion to estimate. `levels` are an ordinal response's categories.

    Examples
    --------
    >>> class Exponential(smc.Family):
    ...     name = "exponential"
    ...     links = (smc.families.Log(),)
    ...     is_discrete = False
    ...     eta_bounds = (-np.inf, np.inf)
    ...
    ...     def jet(self, rows, eta, others):
    ...         return -eta - (-eta).through(smc.families.exp) * rows.values
    ...
    ...     def start_eta(self, rows):
    ...         return np.log(rows.values)
    ...
    ...     def variance(self, rows, eta, own):
    ...         return np.exp(2 * eta)
    ...
    ...     def law(self, rows, eta, own):
    ...         return smc.families.Law(scipy.stats.expon, (0, np.exp(eta)))
    >>> smc.mixedglm("wait ~ x + (1 | site)", data, Exponential()).fit()
    """

    name: str
    links: tuple[Link, ...]
    is_discrete: bool
    point_masses: tuple[float, ...] = ()
    levels: Any = None
    has_intercept = True
    takes_zero_part = True
    takes_dispersion = False
    has_long_tails = False
    concave_links: tuple[str, ...] = ()

    def __init__(self, link: Link | None = None) -> None:
        self.link = link or self.links[0]

    def __repr__(self) -> str:
        return f"<{self.name} family, {self.link.name} link>"

    # The response

    def observe(self, design: Design) -> tuple["Family", Outcomes]:
        """The checked rows, and the family with anything that it learns from them."""
        rows = self.outcomes(design)
        self.check(design.recipe.response_name, rows)
        return self, rows

    def outcomes(self, design: Design) -> Outcomes:
        """The rows, whose values may be missing or simulated."""
        require_numbers(design, self.name)
        return Outcomes(design.response, None, design.weights, predictors_of(design), design.ends)

    def as_response(self, design: Design, values: Floats) -> Floats:
        """Drawn values in the form of `design.response`."""
        return values

    def check(self, name: str, rows: Outcomes) -> None:
        """Raise a DataError unless the family can be fitted to these values of the response `name`."""
        require_variation(name, rows.values)

    def observed(self, rows: Outcomes) -> Floats:
        """The response on the scale of its mean."""
        return rows.values

    def allows_row_effects(self, rows: Outcomes) -> bool:
        """Whether a random intercept for each row can be told from the family's own variation."""
        return self.is_discrete

    def separable(self, rows: Outcomes) -> tuple[Mask, Mask]:
        """The rows whose density is greatest as η → +∞, and those for which it is as η → −∞."""
        nowhere = np.zeros(rows.values.shape, dtype=bool)
        return nowhere, nowhere

    def pool(self, rows: Outcomes, codes: Indices) -> Pooled:
        """Merge the rows that have one density. Rows with equal `codes` must share their η."""
        trials = [] if rows.trials is None else [rows.trials]
        first, index = distinct_rows(codes, rows.values, *trials, *rows.varying_columns())
        merged = rows.take(first)
        weights = np.bincount(index, rows.weights_or_one)
        return Pooled(replace(merged, weights=weights), first, index, 0.0)

    # Its own parameters

    def parameters(self, rows: Outcomes) -> tuple[OwnParameter, ...]:
        return ()

    def is_threshold(self, rows: Outcomes) -> Mask:
        """Which of the own parameters move with the origin of η."""
        return np.array([parameter.part == "thresholds" for parameter in self.parameters(rows)], dtype=bool)

    def shifts(self, rows: Outcomes) -> tuple[Floats, Floats]:
        """The changes in η (rows × m) that the own parameters can stand in for, and their changes (k × m) that do."""
        return np.empty((len(rows), 0)), np.empty((len(self.parameters(rows)), 0))

    def unit_slopes(self, rows: Outcomes) -> Floats:
        """Where the own parameters set the unit of η: the slopes (k,) of its log, for the average row."""
        return np.zeros(len(self.parameters(rows)))

    def columns(self, rows: Outcomes) -> list[Floats]:
        """For each other predictor, its derivatives in the own parameters: (rows or 1, k)."""
        return []

    def predictors(self, rows: Outcomes, own: Floats) -> list[Floats]:
        """The values (..., rows or 1) of the other predictors."""
        return []

    def reported(self, rows: Outcomes, own: Floats) -> list[Reported]:
        return []

    def limits(self, rows: Outcomes) -> tuple[Limit, ...]:
        return ()

    @abstractmethod
    def start_eta(self, rows: Outcomes) -> Floats:
        """A valid η close to each row's response."""

    def start(self, rows: Outcomes, eta: Floats) -> Floats:
        """Starting values of the own parameters, given a rough fit."""
        return np.empty(0)

    # The density

    @property
    def is_log_concave(self) -> bool:
        """Whether the log density is concave in η, as under the `concave_links`, so that the effects have one mode."""
        return self.link.name in self.concave_links

    @property
    @abstractmethod
    def eta_bounds(self) -> tuple[float, float]:
        """The open interval in which η gives a valid mean. For positive means, it starts at `link.positive_from`."""

    def bend(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats | float:
        """The change in η (..., rows or 1) over which the log density's curvature changes, apart from the link."""
        return np.inf

    @abstractmethod
    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        """The log density with every constant, before any weights. NaN where the mean is not valid."""

    def derivatives(self, rows: Outcomes, eta: Floats, own: Floats, order: int, other_order: int = 0) -> Derivatives:
        """To a total `order` of at most 4, of which at most `other_order` is in the other predictors."""
        orders = Orders(order, other_order)
        predictors = self.predictors(rows, own)
        others = [Jet.variable(value, number, orders) for number, value in enumerate(predictors, start=1)]
        with np.errstate(all="ignore"):
            return Derivatives(self.jet(rows, Jet.variable(eta, 0, orders), others), rows.weights)

    def log_density(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return self.derivatives(rows, eta, own, 0)[0]

    # The distribution

    def law(self, rows: Outcomes, eta: Floats, own: Floats) -> Law:
        """For a family that leaves `draw`, `cdf` and `kurtosis` to SciPy."""
        raise CrossedError(f"This needs the distribution of the {self.name} family. Give its class a law() method.")

    def mean(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        """The expected response: a proportion, where there are trials."""
        return self.link.inverse(eta)

    @abstractmethod
    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        """That of the response, on the scale of its mean."""

    def kurtosis(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        """The mean fourth power of a Pearson residual."""
        distribution, arguments = self.law(rows, eta, own)
        return distribution.stats(*arguments, moments="k") + 3

    def draw(self, rows: Outcomes, eta: Floats, own: Floats, generator: np.random.Generator) -> Floats:
        """Values like `rows.values`. Every mean must be valid."""
        distribution, arguments = self.law(rows, eta, own)
        return np.asarray(distribution.rvs(*arguments, size=eta.shape, random_state=generator), dtype=float)

    def cdf(self, rows: Outcomes, eta: Floats, own: Floats, values: Floats) -> Floats:
        """The probability of at most these values."""
        distribution, arguments = self.law(rows, eta, own)
        return distribution.cdf(values, *arguments)

    def zero_probability(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        if not self.is_discrete:
            return np.zeros_like(eta)
        return np.exp(self.log_density(rows.at_zero, eta, own))

    def probabilities(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        """Those of an ordinal response's categories: (..., rows, categories)."""
        raise CrossedError("which='prob' is for ordinal responses. Use which='mean'.")

    def link_variance(self, rows: Outcomes, own: Floats, null_eta: float, null_variance: float) -> float:
        """The variance of a row about its η, on the link's scale (Nakagawa, Johnson and Schielzeth, 2017).

        It is taken at the mean of the model with only an intercept, `null_eta`, and effects of variance
        `null_variance`: by the lognormal approximation for the log link, and by the delta method for others.
        """
        is_log = self.link.name == "log"
        eta = np.array([null_eta + null_variance / 2 if is_log else null_eta])
        relative = rows.weighted_mean(self.variance(rows, eta, own) / self.link.slope(eta) ** 2)
        return float(np.log1p(relative)) if is_log else relative

    # Residuals

    def scale(self, rows: Outcomes, own: Floats) -> float:
        """A GLM's scale: the factor of the variance that statsmodels and R leave out of Pearson residuals."""
        return next((each.value for each in self.reported(rows, own) if each.name == "dispersion"), 1.0)

    def pearson_residuals(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        """Each over its whole SD, the `scale` included."""
        errors = self.observed(rows) - self.mean(rows, eta, own)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(errors == 0, 0.0, errors * np.sqrt(rows.weights_or_one / self.variance(rows, eta, own)))

    def deviance_residuals(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        deviances = rows.weights_or_one * self.unit_deviance(rows, eta, own)
        return np.sign(self.observed(rows) - self.mean(rows, eta, own)) * np.sqrt(deviances.clip(0))

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        """As in a GLM, which does not divide it by the dispersion."""
        raise CrossedError(f"The {self.name} family has no deviance residuals. Use resid_quantile(), or resid_pearson.")

    def cdf_range(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        """The probabilities of less than each response, and of at most that: (2, ..., rows)."""
        just_below = rows.values - 1 if self.is_discrete else np.nextafter(rows.values, -np.inf)
        return np.stack([self.cdf(rows, eta, own, values) for values in (just_below, rows.values)])

    def quantile_residuals(self, rows: Outcomes, eta: Floats, own: Floats, generator: np.random.Generator) -> Floats:
        return normal_scores(self.cdf_range(rows, eta, own), generator)


def normal_scores(cdf_range: Floats, generator: np.random.Generator) -> Floats:
    """Dunn and Smyth's (1996) residuals: normal under the model, and randomised where the response has steps."""
    lower, upper = cdf_range
    uniform = lower + (upper - lower) * generator.random(upper.shape)
    # A probability cannot be told from 1 beyond about eight SDs, so both tails stop there.
    smallest = np.finfo(float).eps
    return special.ndtri(np.clip(uniform, smallest, 1 - smallest))


def predictors_of(design: Design) -> dict[str, OtherPredictor]:
    for part, rows in design.submodels.items():
        if not rows.columns.shape[1] and not design.recipe.has_thresholds:
            never_zero = "For counts that are never zero, use hurdle='~ 1'."
            advice = never_zero if part == "hurdle" else "Leave it out, or use '~ 1'."
            raise CrossedError(f"The {part} formula has no coefficient to estimate. {advice}")
    return {
        part: OtherPredictor.of(rows.columns, rows.offset, tuple(design.recipe.submodels[part].fixed.names))
        for part, rows in design.submodels.items()
    }


class Dispersed(Family):
    """A family with a dispersion. Its other predictor is the log of the first quantity in `powers`, as in glmmTMB.

    `powers` names each quantity to report, with the power of the first that it is.
    `limit` is a direction of the predictor, and the simpler model that lies that way.
    Any `shapes` are further parameters that all rows share. They follow the dispersion's, and each is a predictor too.
    """

    powers: tuple[tuple[str, float], ...]
    limit: tuple[int, str] | None = None
    shapes: tuple[str, ...] = ()
    takes_dispersion = True

    def parameters(self, rows: Outcomes) -> tuple[OwnParameter, ...]:
        of_dispersion = (OwnParameter(name, "dispersion") for name in rows.submodel("dispersion").names)
        return (*of_dispersion, *(OwnParameter(name, "shape") for name in self.shapes))

    def columns(self, rows: Outcomes) -> list[Floats]:
        dispersion = rows.submodel("dispersion").columns
        padded = np.hstack([dispersion, np.zeros((len(dispersion), len(self.shapes)))])
        return [padded, *np.eye(padded.shape[1])[dispersion.shape[1] :, None]]

    def predictors(self, rows: Outcomes, own: Floats) -> list[Floats]:
        first = own.shape[-1] - len(self.shapes)
        shapes = (own[..., place, None] for place in range(first, own.shape[-1]))
        return [rows.submodel("dispersion").at(own[..., :first]), *shapes]

    def dispersion(self, rows: Outcomes, own: Floats) -> Floats:
        """The first quantity in `powers`: (..., rows or 1)."""
        return np.exp(self.predictors(rows, own)[0])

    def reported(self, rows: Outcomes, own: Floats) -> list[Reported]:
        """Nothing, if a formula lets the dispersion vary."""
        submodel = rows.submodel("dispersion")
        if submodel.names != ("Intercept",) or submodel.offset.any():
            return []
        return [Reported(name, float(np.exp(power * own[0])), 0, power) for name, power in self.powers]

    def limits(self, rows: Outcomes) -> tuple[Limit, ...]:
        submodel = rows.submodel("dispersion")
        if self.limit is None or not submodel.can_be_constant():
            return ()
        direction, description = self.limit
        values = submodel.nearest(direction * FAR)
        return (Limit("dispersion", np.arange(len(values)), direction, values, description),)

    def start(self, rows: Outcomes, eta: Floats) -> Floats:
        estimate = self.moment_estimate(rows, self.link.inverse(eta))
        return np.append(rows.submodel("dispersion").nearest(float(np.log(estimate))), self.start_shapes(rows))

    def start_shapes(self, rows: Outcomes) -> list[float]:
        return [0.0] * len(self.shapes)

    def shape_limit(self, rows: Outcomes, index: int, direction: int, description: str) -> Limit:
        position = len(rows.submodel("dispersion").names) + index
        return Limit("shape", np.array([position]), direction, np.array([direction * FAR]), description)

    @abstractmethod
    def moment_estimate(self, rows: Outcomes, mean: Floats) -> float:
        """A rough value of the first quantity in `powers`, given the rows' means."""
