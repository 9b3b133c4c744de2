"""The response's distribution given the linear predictor, for simulation and prediction. It holds no rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from itertools import product
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

from ..design import Design, Recipe, ResidualRows
from ..families.links import IDENTITY, Link
from ..support import CrossedError, Floats, Indices, Mask, record

Generators = Sequence[np.random.Generator]
# More times than this are a column of the caller's rows, not visits that subjects share.
MOST_VISITS = 100
MOST_NODES = 151


@record
class Conditions:
    """What the distribution of some rows depends on, beside their linear predictor.

    `submodels` has the columns (rows × kept columns, in the data's units) and the offset of each submodel, such as
    "dispersion". `weights` are prior weights, or a proportion's trials. `residual` places each row in a
    residual structure; it is None if the rows lack those columns.
    """

    submodels: Mapping[str, tuple[Floats, Floats | float]] = field(default_factory=dict)
    weights: Floats | float = 1.0
    residual: ResidualRows | None = None

    def take(self, rows: Indices) -> "Conditions":
        """Those of some rows, for a model without a residual structure."""

        def chosen(values: Any) -> Any:
            return values[rows] if np.ndim(values) else values

        submodels = {name: (columns[rows], chosen(offset)) for name, (columns, offset) in self.submodels.items()}
        return Conditions(submodels, chosen(self.weights))

    def with_offsets(self, added: Mapping[str, Floats | float]) -> "Conditions":
        """With these added to some submodels' offsets."""
        moved = {name: (columns, offset + added.get(name, 0)) for name, (columns, offset) in self.submodels.items()}
        return replace(self, submodels=moved)


def normal_nodes(normals: Mapping[str, Sequence[Any]]) -> Iterator[tuple[float, dict[str, Floats]]]:
    """The weights and nodes of a Gauss-Hermite rule, for independent normals with these means and variances by name.

    It gives the mean of a logistic or an exponential to about five digits.
    """
    rules = []
    for mean, variance in normals.values():
        largest = np.nanmax(variance, initial=0)
        nodes, weights = special.roots_hermitenorm(min(ceil(5 + 6 * largest), MOST_NODES) if largest else 1)
        rules.append(zip(weights / weights.sum(), [mean + node * np.sqrt(variance) for node in nodes], strict=True))
    for chosen in product(*rules):
        factors = (weight for weight, _ in chosen)
        yield prod(factors), {name: node for name, (_, node) in zip(normals, chosen, strict=True)}


def conditions_of(design: Design) -> Conditions:
    """Those of the fitted rows."""
    submodels = {
        name: (rows.columns, 0.0 if rows.offset is None else rows.offset) for name, rows in design.submodels.items()
    }
    return Conditions(submodels, 1.0 if design.weights is None else design.weights, design.residual)


@record
class Observed:
    """Of `count` new rows with these `conditions`, some `rows` have a `response`, and any ends or `trials`.

    Their linear predictor is followed by what random effects add to each of some other predictors, the `parts`.
    """

    count: int
    conditions: Conditions
    rows: Indices
    response: Floats
    trials: Floats | None
    parts: Sequence[str] = ()


class Evidence(NamedTuple):
    """`density` takes the observed rows' linear predictor to their log density, its gradient and minus its Hessian.

    `carried` (new rows × observed rows) is the regression of the residuals on the observed ones. A response that is not
    normal has `by_row`, which gives each row's own log density.
    """

    density: Callable[[Floats], tuple[float, Floats, sparse.csr_array]]
    carried: sparse.csr_array | None = None
    by_row: Callable[[Floats], Floats] | None = None


def normal_evidence(new: Observed, precision: sparse.csr_array, carried: sparse.csr_array | None = None) -> Evidence:
    def density(linear: Floats) -> tuple[float, Floats, sparse.csr_array]:
        scores = precision @ (new.response - linear)
        return -(new.response - linear) @ scores / 2, scores, precision

    return Evidence(density, carried)


class ResponseModel(ABC):
    """Linear predictors have the shape (..., rows), and include any offset.

    One that `is_normal` is the linear predictor plus a normal residual, as in a linear model. `name` is its family's.
    """

    name = "gaussian"
    is_normal = True
    is_discrete = False
    point_masses: tuple[float, ...] = ()  # The values of a continuous response that have a probability.

    @property
    def defaults(self) -> dict[str, float]:
        """The parameters that an assumed model shows even if it was not given them."""
        return {}

    @property
    def link(self) -> Link:
        return IDENTITY

    def shifted(self, change: Floats) -> "ResponseModel":
        """With a change to its own coefficients, which follow β in `Fitted.joint_covariance`."""
        return self

    @abstractmethod
    def draw(self, design: Design, linear: Floats, generators: Generators) -> Floats:
        """Responses (draws × rows) in the form of `design.response`, each from its own generator.

        `design` is the fit's own, or one that `Design.take` made of it.
        """

    def draw_new(
        self, fitted: Design, new: Conditions, trials: Floats | None, generator: np.random.Generator, linear: Floats
    ) -> Floats:
        """One draw (rows,) for rows other than the `fitted` ones. Their residuals are independent of those rows'."""
        submodels = {
            name: replace(fitted.predictors[name], columns=columns, offset=np.broadcast_to(offset, len(linear)))
            for name, (columns, offset) in new.submodels.items()
        }
        weights = None if fitted.weights is None else np.asarray(new.weights)
        rows = replace(fitted, response=np.zeros(len(linear)), trials=trials, weights=weights, predictors=submodels)
        return self.draw(rows, linear[None], [generator])[0]

    def is_valid(self, linear: Floats) -> Mask:
        """Whether each linear predictor gives a mean that a response can have."""
        return np.ones(linear.shape, dtype=bool)

    def repeated_rows(self, design: Design) -> Indices | None:
        """Where weights count equal rows: the position of each row, as many times as it is counted."""
        return None

    def mean(self, linear: Floats, conditions: Conditions) -> Floats:
        """The expected response, allowing for any zero inflation or hurdle."""
        return self.link.inverse(linear)

    def zero_probability(self, linear: Floats, conditions: Conditions, trials: Floats | float | None) -> Floats:
        """From any source: the family itself, zero inflation or a hurdle."""
        raise CrossedError("which='zero' is for counts, and for models with a zero part. Use which='mean'.")

    def normal_variance(self, conditions: Conditions) -> Floats | float | None:
        """The residual variance of each row, if the response is normal about its linear predictor."""
        return None

    def has_density(self, conditions: Conditions) -> Mask:
        """As in a fit, a new row counts only with a weight over zero, and with all that its distribution needs."""
        return np.isfinite(np.asarray(self.normal_variance(conditions)))

    def observed(self, new: Observed, fitted: Callable[[], Design]) -> Evidence:
        """What some new rows' responses say. Checking them as the `fitted` rows were checked may need those."""
        variances = np.broadcast_to(np.asarray(self.normal_variance(new.conditions)), new.count)[new.rows]
        return normal_evidence(new, sparse.diags_array(1 / variances, format="csr"))

    def without_rows(self, recipe: Recipe) -> tuple["ResponseModel", Recipe]:
        """This model and its `recipe`, less anything that could be a column of the caller's rows."""
        return self, recipe

    @property
    def categories(self) -> pd.Index | None:
        """The labels of an ordinal response's categories."""
        return None

    @property
    def visit_names(self) -> list[str]:
        """Those at the places of a residual structure's parameters."""
        return []

    def probabilities(self, linear: Floats, conditions: Conditions) -> Floats:
        """Those of an ordinal response's categories (..., rows, categories)."""
        raise CrossedError("which='prob' is for ordinal responses. Use which='mean'.")


@record
class IndependentNormal(ResponseModel):
    """A row's variance is `scale` over its weight."""

    scale: float

    @property
    def defaults(self) -> dict[str, float]:
        return {"sigma": self.scale**0.5}

    def draw(self, design: Design, linear: Floats, generators: Generators) -> Floats:
        normal = np.array([generator.standard_normal(linear.shape[-1]) for generator in generators])
        weights = 1.0 if design.weights is None else design.weights
        return linear + np.sqrt(self.scale / weights) * normal

    def normal_variance(self, conditions: Conditions) -> Floats:
        with np.errstate(divide="ignore"):
            return self.scale / np.asarray(conditions.weights)
