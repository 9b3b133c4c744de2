"""Ordered categories: P(Y ≤ k) = F((threshold k − η) / scale), as in the package ordinal's `clm`."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from ..design import Design
from ..support import CrossedError, DataError, Floats, Mask
from .family import Family, OwnParameter, predictors_of
from .jets import Jet
from .links import CLOGLOG, LOGIT, PROBIT, Link
from .outcomes import OtherPredictor, Outcomes, is_fractional, refuse, require_numbers
from .special import exp, look_up

MOST_CATEGORIES = 200
NO_COLUMNS = OtherPredictor.of(np.empty((1, 0)))


class Ordinal(Family):
    """The own parameters are the thresholds, then each nominal column's effects on them, then the log scale's.

    A row's other predictors are the thresholds above and below its category, and with any submodel its log scale.

    `levels` are the categories that some row has, and `codes` what stands for each in `Design.response`.
    """

    name = "ordinal"
    concave_links = ("logit", "probit", "cloglog")
    links = (LOGIT, PROBIT, CLOGLOG)
    has_intercept = False
    takes_dispersion = True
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
        rows = family.outcomes(design)
        if "nominal" in design.submodels:
            family._check_nominal(design, rows)
        return family, rows

    def _check_nominal(self, design: Design, rows: Outcomes) -> None:
        nominal = design.submodels["nominal"]
        if nominal.offset is not None:
            raise CrossedError("nominal takes no offset. Put it in the formula, where it moves every threshold.")
        columns = np.column_stack([np.ones(len(rows)), nominal.basis.columns])
        both = np.hstack([columns, design.basis.columns])
        if np.linalg.matrix_rank(both, 1e-7) < both.shape[1]:
            raise DataError(
                "The nominal effects already include some of the formula's fixed effects. A predictor that is nominal "
                "cannot also be in the formula, even in an interaction that spans it."
            )
        for number, cut in enumerate(self.parameters(rows)[: len(self.levels) - 1]):
            is_beside = np.isin(rows.values, (number, number + 1))
            if np.linalg.matrix_rank(columns[is_beside], 1e-7) < columns.shape[1]:
                raise DataError(
                    f"The nominal effects on the threshold {cut.name} cannot be estimated: some level of a nominal "
                    "predictor has no rows on either side of it. Merge categories or levels."
                )

    def outcomes(self, design: Design) -> Outcomes:
        categories = np.searchsorted(self.codes, np.rint(design.response))
        return Outcomes(categories.astype(float), None, design.weights, predictors_of(design))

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
        cuts = [f"{lower}|{upper}" for lower, upper in pairwise(self.levels)]
        nominal, scale = _submodels(rows)
        return (
            *(OwnParameter(cut, "thresholds") for cut in cuts),
            *(OwnParameter(f"{cut}.{name}", "nominal") for name in nominal.names for cut in cuts),
            *(OwnParameter(name, "dispersion") for name in scale.names),
        )

    def split(self, own: Floats, nominal_count: int) -> tuple[Floats, Floats]:
        """The thresholds with their nominal effects (..., 1 + nominal columns, categories − 1), and the scale's."""
        cuts, scale = np.split(own, [(1 + nominal_count) * (len(self.levels) - 1)], axis=-1)
        return cuts.reshape(*own.shape[:-1], 1 + nominal_count, -1), scale

    def _thresholds_and_log_scale(self, rows: Outcomes, own: Floats) -> tuple[Floats, Floats]:
        """(..., rows or 1, categories − 1) and (..., rows or 1)."""
        nominal, scale = _submodels(rows)
        cuts, of_scale = self.split(own, nominal.columns.shape[1])
        return cuts[..., :1, :] + nominal.columns @ cuts[..., 1:, :], scale.at(of_scale)

    def shifts(self, rows: Outcomes) -> tuple[Floats, Floats]:
        """A constant, and each nominal column scaled from 0 to 1, which merging rows does not change."""
        nominal, scale = _submodels(rows)
        scaling = np.diag(np.append(1, 1 / np.ptp(nominal.columns, axis=0)))
        scaling[0, 1:] = -nominal.columns.min(axis=0) * scaling.diagonal()[1:]
        columns = scaling[0] + nominal.columns @ scaling[1:] + np.zeros((len(rows), 1))
        return columns, np.pad(-scaling.repeat(len(self.levels) - 1, axis=0), ((0, scale.columns.shape[1]), (0, 0)))

    def unit_slopes(self, rows: Outcomes) -> Floats:
        means = [rows.weighted_mean(column) for column in _submodels(rows)[1].columns.T]
        return np.append(np.zeros(len(self.parameters(rows)) - len(means)), means)

    def columns(self, rows: Outcomes) -> list[Floats]:
        count = len(self.levels)
        sides = [np.eye(count, count - 1, -below)[rows.categories] for below in (0, 1)]
        if not rows.submodels:
            return sides
        nominal, scale = _submodels(rows)
        zeros = np.zeros((*rows.values.shape, scale.columns.shape[1]))
        sides = [
            np.concatenate([side, *(side * each[:, None] for each in nominal.columns.T), zeros], axis=-1)
            for side in sides
        ]
        return [*sides, np.pad(scale.columns, ((0, 0), (sides[0].shape[-1] - zeros.shape[-1], 0)))]

    def predictors(self, rows: Outcomes, own: Floats) -> list[Floats]:
        # The end categories get a finite threshold in place of an infinite one, and `jet` leaves it out.
        if rows.submodels:
            upper, lower, _ = (np.vecdot(columns, own[..., None, :]) for columns in self.columns(rows))
            return [upper, lower, self._thresholds_and_log_scale(rows, own)[1]]
        padded = np.concatenate([own[..., :1] - 1, own, own[..., -1:] + 1], axis=-1)
        return [look_up(padded[..., 1:], rows.categories), look_up(padded, rows.categories)]

    def start_eta(self, rows: Outcomes) -> Floats:
        return np.zeros(len(rows))

    def start(self, rows: Outcomes, eta: Floats) -> Floats:
        counts = np.bincount(rows.categories, rows.weights, len(self.levels)) + 0.01
        thresholds = self.link(np.cumsum(counts)[:-1] / counts.sum()) + rows.weighted_mean(eta)
        return np.pad(thresholds, (0, len(self.parameters(rows)) - len(thresholds)))

    def jet(self, rows: Outcomes, eta: Jet, others: Sequence[Jet]) -> Jet:
        upper, lower, *log_scale = others
        upper, lower = upper - eta, lower - eta
        if log_scale:
            precision = (-log_scale[0]).through(exp)
            upper, lower = upper * precision, lower * precision
        is_top, is_bottom = self.separable(rows)
        return self.link.log_between(lower, upper, is_bottom, is_top)

    def _cumulative(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        """P(Y ≤ k): (..., rows, categories − 1). NaN in a row whose nominal effects make its thresholds cross."""
        thresholds, log_scale = self._thresholds_and_log_scale(rows, own)
        if "nominal" in rows.submodels:
            thresholds = np.where((np.diff(thresholds) < 0).any(axis=-1, keepdims=True), np.nan, thresholds)
        return self.link.inverse((thresholds - eta[..., None]) * np.exp(-log_scale)[..., None])

    def probabilities(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return np.diff(self._cumulative(rows, eta, own), prepend=0.0, append=1.0)

    def mean(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return self.probabilities(rows, eta, own) @ self.scores

    def variance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        errors = self.scores - self.mean(rows, eta, own)[..., None]
        return np.vecdot(self.probabilities(rows, eta, own), errors**2)

    def draw(self, rows: Outcomes, eta: Floats, own: Floats, generator: np.random.Generator) -> Floats:
        cumulative = self._cumulative(rows, eta, own)
        if np.isnan(cumulative).any():
            raise CrossedError("Nothing can be drawn for rows whose thresholds cross. Use fewer nominal effects.")
        uniform = generator.random(cumulative.shape[:-1])
        return (uniform[..., None] > cumulative).sum(axis=-1).astype(float)

    def cdf(self, rows: Outcomes, eta: Floats, own: Floats, values: Floats) -> Floats:
        return np.vecdot(self.probabilities(rows, eta, own), np.arange(len(self.levels)) <= values[..., None])

    def zero_probability(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        raise CrossedError("An ordinal response has no count of zeros. Use predict(which='prob').")

    def unit_deviance(self, rows: Outcomes, eta: Floats, own: Floats) -> Floats:
        return -2 * self.log_density(Outcomes(rows.values, submodels=rows.submodels), eta, own)

    def link_variance(self, rows: Outcomes, own: Floats, null_eta: float, null_variance: float) -> float:
        assert self.link.latent_variance is not None
        log_scale = self._thresholds_and_log_scale(rows, own)[1]
        return self.link.latent_variance * rows.weighted_mean(np.exp(2 * log_scale))


def _submodels(rows: Outcomes) -> tuple[OtherPredictor, OtherPredictor]:
    """The nominal one and the scale's. Neither has an intercept."""
    return rows.submodels.get("nominal", NO_COLUMNS), rows.submodels.get("dispersion", NO_COLUMNS)
