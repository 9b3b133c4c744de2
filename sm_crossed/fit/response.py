"""The response's distribution given the linear predictor, for simulation and prediction. It holds no rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any

import numpy as np
import pandas as pd

from ..design.assembly import Design
from ..design.terms.times import ResidualRows
from ..families.links import IDENTITY, Link
from ..support.errors import CrossedError
from ..support.types import Floats, Indices, Mask, record

Generators = Sequence[np.random.Generator]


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


def conditions_of(design: Design) -> Conditions:
    """Those of the fitted rows."""
    submodels = {
        name: (rows.columns, 0.0 if rows.offset is None else rows.offset) for name, rows in design.submodels.items()
    }
    return Conditions(submodels, 1.0 if design.weights is None else design.weights, design.residual)


class ResponseModel(ABC):
    """Linear predictors have the shape (..., rows), and include any offset."""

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

    def is_valid(self, linear: Floats) -> Mask:
        """Whether each linear predictor gives a mean that a response can have."""
        return np.ones(linear.shape, dtype=bool)

    def repeated_rows(self, design: Design) -> Indices | None:
        """Where weights count equal rows: the position of each row, as many times as it is counted."""
        return None

    def mean(self, linear: Floats, conditions: Conditions) -> Floats:
        """The expected response, allowing for any zero inflation or hurdle."""
        return self.link.inverse(linear)

    def normal_variance(self, conditions: Conditions) -> Floats | float | None:
        """The residual variance of each row, if the response is normal about its linear predictor."""
        return None

    def log_density(
        self, design: Design, response: Floats, trials: Floats | None, conditions: Conditions
    ) -> Callable[[Floats], tuple[Floats, Floats, Floats]]:
        """If the response is not normal: from a linear predictor to each row's log density, score and weight.

        The rows are new ones, whose response has the form that it has in `design`.
        """
        raise NotImplementedError

    @property
    def categories(self) -> pd.Index | None:
        """The labels of an ordinal response's categories."""
        return None

    def probabilities(self, linear: Floats) -> Floats:
        """Those of an ordinal response's categories (..., rows, categories)."""
        raise CrossedError("which='prob' is for ordinal responses. Use which='mean'.")


@record
class IndependentNormal(ResponseModel):
    """A row's variance is `scale` over its weight."""

    scale: float

    def draw(self, design: Design, linear: Floats, generators: Generators) -> Floats:
        normal = np.empty(linear.shape)
        for row, generator in zip(normal, generators, strict=True):
            generator.standard_normal(out=row)
        weights = 1.0 if design.weights is None else design.weights
        return linear + np.sqrt(self.scale / weights) * normal

    def normal_variance(self, conditions: Conditions) -> Floats:
        with np.errstate(divide="ignore"):
            return self.scale / np.asarray(conditions.weights)
