"""Ordered categories: P(Y ≤ k) = F(threshold k − η)."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from ..design.assembly import Design
from ..support.errors import CrossedError, DataError
from ..support.types import Floats, Mask
from .family import Family, OwnParameter
from .jets import Jet
from .links import CLOGLOG, LOGIT, PROBIT, Link
from .outcomes import Outcomes, is_fractional, refuse, require_numbers
from .special import look_up

MOST_CATEGORIES = 200


class Ordinal(Family):
    """The own parameters are the thresholds. A row's other predictors are those above and below its category.

    `levels` are the categories that some row has, and `codes` what stands for each in `Design.response`.
    """

    name = "ordinal"
    concave_links = ("logit", "probit", "cloglog")
    links = (LOGIT, PROBIT, CLOGLOG)
    has_intercept = False
    is_discrete = True
    eta_bounds = (-np.inf, np.inf)

    def __init__(self, link: Link, levels: Sequence[object] = (), codes: Sequence[float] = ()) -> None:
        super().__init__(link)
        self.levels = pd.Index(levels)
        self.codes = np.asarray(codes, dtype=float)

    def observe(self, design: Design) -> tuple[Family, Outcomes]:
        name = design.recipe.response_name
        labels = design.recipe.response_levels
        if labels is None:
            require_numbers(design, self.name)
            fault = f"The response {name} must be whole numbers or a Categorical for the ordinal family"
            refuse(is_fractional(design.response), design.response, fault)
        codes = np.unique(np.rint(design.response))
        levels = codes.astype(np.int64).tolist() if labels is None else labels[codes.astype(np.intp)].tolist()
        if len(levels) == 1:
            raise DataError(f"The response {name} is {levels[0]!r} in every fitted row: there is nothing to explain.")
        if len(levels) > MOST_CATEGORIES:
            raise DataError(
                f"The response {name} has {len(levels):,} distinct values, and the ordinal family takes at most "
                f"{MOST_CATEGORIES}. Use a family for counts or amounts."
            )
        family = Ordinal(self.link, levels, codes.tolist())
        return family, family.outcomes(design)

    def outcomes(self, design: Design) -> Outcomes:
        categories = np.searchsorted(self.codes, np.rint(design.response))
        return Outcomes(categories.astype(float), None, design.weights)

    def as_response(self, design: Design, values: Floats) -> Floats:
        return self.codes[values.astype(np.intp)]

    @property
    def scores(self) -> Floats:
        """What a mean averages: the categories themselves if they are numbers, and otherwise 1, 2, ..."""
        if self.levels.dtype.kind in "iuf":
            return self.levels.to_numpy(dtype=float)
        return np.arange(1.0, len(self.levels) + 1)

    def observed(self, rows: Outcomes) -> Floats:
        return self.scores[rows.categories]

    def allows_row_effects(self, rows: Outcomes) -> bool:
        return False

    def separable(self, rows: Outcomes) -> tuple[Mask, Mask]:
        return rows.values == len(self.levels) - 1, rows.values == 0

    def parameters(self, rows: Outcomes) -> tuple[OwnParameter, ...]:
        return tuple(OwnParameter(f"{lower}|{upper}", "thresholds") for lower, upper in pairwise(self.levels))

    def columns(self, rows: Outcomes) -> list[Floats]:
        count = len(self.levels)
        return [np.eye(count, count - 1, -below)[rows.categories] for below in (0, 1)]

    def predictors(self, rows: Outcomes, own: Floats) -> list[Floats]:
        # The end categories get a finite threshold in place of an infinite one, and `jet` leaves it out.
        padded = np.concatenate([own[..., :1] - 1, own, own[..., -1:] + 1], axis=-1)
        return [look_up(padded[..., 1:], rows.categories), look_up(padded, rows.categories)]

    def start_eta(self, rows: Outcomes) -> Floats:
        return np.zeros(len(rows))

    def start(self, rows: Outcomes, eta: Floats) -> Floats:
        counts = np.bincount(rows.categories, rows.weights, len(self.levels)) + 0.01
        return self.link(np.cumsum(counts)[:-1] / counts.sum()) + rows.weighted_mean(eta)

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        upper, lower = others
        is_top, is_bottom = self.separable(rows)
        return self.link.log_between(lower - eta, upper - eta, is_bottom, is_top)

    def _cumulative(self, eta: Floats, own: Floats) -> Floats:
        """P(Y ≤ k): (..., rows, categories − 1)."""
        return self.link.inverse(own[..., None, :] - eta[..., None])

    def probabilities(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return np.diff(self._cumulative(eta, own), prepend=0.0, append=1.0)

    def mean(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return self.probabilities(rows, eta, own) @ self.scores

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        errors = self.scores - self.mean(rows, eta, own)[..., None]
        return np.vecdot(self.probabilities(rows, eta, own), errors**2)

    def draw(self, rows: Outcomes, eta: Floats, own: Floats, generator: np.random.Generator) -> Floats:
        cumulative = self._cumulative(eta, own)
        uniform = generator.random(cumulative.shape[:-1])
        return (uniform[..., None] > cumulative).sum(axis=-1).astype(float)

    def cdf(self, rows: Outcomes, eta: Floats, own: Floats, values: Floats) -> Floats:
        return np.vecdot(self.probabilities(rows, eta, own), np.arange(len(self.levels)) <= values[..., None])

    def zero_probability(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        raise CrossedError("An ordinal response has no count of zeros. Use predict(which='prob').")

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return -2 * self.log_density(Outcomes(rows.values), eta, own)

    def link_variance(self, rows: Outcomes, own: Floats, null_eta: float, null_variance: float) -> float:
        assert self.link.latent_variance is not None
        return self.link.latent_variance
