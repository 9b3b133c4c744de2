"""The marginal means of a fit as linear functions of its estimates, and the way back from those to the data's scale."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ...design import MEAN, FixedTerm, Recipe, Variable
from ...design.expressions.inverse import inverse_of
from ...families.links import Link
from ...fit.effects import Posterior
from ...fit.fitted import Fitted
from ...fit.smoothing import Smoothing
from ...fit.uncertainty import Uncertainty
from ...support import CrossedError, Floats, Indices, Mask, record, require_memory
from ..coefficients import t_table, t_tests
from ..prediction.values import warn_unless_estimable
from ..tests.hypotheses import left_null_space
from .grid import Grid, distinct, fitted_column

Function = Callable[[Floats], Floats]


@record
class BackTransform:
    """`name` says what `inverse` gives. Where a difference d stands for a `ratio`, that is exp(`log_base` × d).

    `forward` undoes `inverse`, if a formula for that is known.
    """

    inverse: Function
    slope: Function
    ratio: str | None = None
    log_base: float = 1.0
    name: str = ""
    forward: Function | None = None

    @classmethod
    def of_link(cls, link: Link, name: str = "") -> "BackTransform":
        return cls(link.inverse, link.slope, link.ratio, name=name, forward=link)

    @property
    def reversed(self) -> "BackTransform":
        forward = self.forward
        assert forward is not None
        return BackTransform(forward, lambda values: 1 / self.slope(forward(values)))

    def applied_to(self, table: pd.DataFrame) -> pd.DataFrame:
        """The estimates and the intervals' ends, with standard errors by the delta method."""
        with np.errstate(all="ignore"):
            estimate, lower, upper = self.inverse(table[["estimate", "lower", "upper"]].to_numpy().T)
            slope = self.slope(table.estimate.to_numpy())
        lower, upper = np.where(slope < 0, [upper, lower], [lower, upper])
        # Past a pole, as at zero under the inverse link, an interval has no end.
        lower = np.where(lower > estimate, -np.inf, lower)
        upper = np.where(upper < estimate, np.inf, upper)
        return table.assign(estimate=estimate, se=table.se * abs(slope), lower=lower, upper=upper)


def exponential(log_base: float) -> BackTransform:
    def power(x: Floats) -> Floats:
        return np.exp(log_base * x)

    return BackTransform(power, lambda x: log_base * power(x), "ratio", log_base, "", lambda y: np.log(y) / log_base)


NAMED = {
    "log": exponential(1.0),
    "log2": exponential(np.log(2)),
    "log10": exponential(np.log(10)),
    "log1p": BackTransform(np.expm1, np.exp, forward=np.log1p),
    "sqrt": BackTransform(lambda x: np.maximum(x, 0) ** 2, lambda x: 2 * np.maximum(x, 0), forward=np.sqrt),
}


def back_transform_of(fit: Fitted, named: str | None) -> BackTransform:
    """`named` is the user's word for how the response was transformed. It is checked wherever it can be."""
    response = fit.recipe.response_name
    if named is not None and named not in NAMED:
        raise CrossedError(f"Say how {response} was transformed, with one of {list(NAMED)}, not {named!r}.")
    if fit.recipe.has_thresholds:
        raise CrossedError(
            "Latent means have no back-transform. For each category's chance, use predict(which='prob')."
        )
    link = fit.link
    if link.name != "identity":
        if named not in (None, link.name):
            raise CrossedError(f"The model has a {link.name} link, which back_transform() inverts by itself.")
        return BackTransform.of_link(link, fit.recipe.outcome_name)
    variable = fit.recipe.variables[fit.recipe.formula.response]
    columns = variable.expression.columns
    if not variable.expression.is_column and len(columns) == 1:
        return _as_written(fit, variable, named)
    if named is None:
        raise CrossedError(f"Say how {response} was transformed, as in back_transform('log'). Known are {list(NAMED)}.")
    return replace(NAMED[named], name=f"{response}, back-transformed")


def _as_written(fit: Fitted, variable: Variable, named: str | None) -> BackTransform:
    """The inverse of a response that is a function of one column. It must give that column back."""
    (column,) = variable.expression.columns
    response = fit.design.response
    values = pd.to_numeric(pd.Series(fitted_column(fit.design, column)), errors="coerce").to_numpy(float)

    def restores(inverse: Function) -> bool:
        with np.errstate(all="ignore"):
            return np.allclose(inverse(response), values, rtol=1e-7, atol=1e-9 * np.ptp(values))

    for name in NAMED if named is None else [named]:
        if restores(NAMED[name].inverse):
            return replace(NAMED[name], name=column)
    inverse = inverse_of(variable, fit.recipe.scope)
    if inverse is None or not restores(inverse):
        raise CrossedError(f"No inverse is known that takes {variable.name} back to {column}.")
    if named is not None:
        raise CrossedError(f"{variable.name} is not a plain {named}. back_transform() inverts it as it is written.")
    # A response that is linear in the column's logarithm, such as log(rt / 1000), has ratios.
    centre = response.mean(keepdims=True)
    with np.errstate(all="ignore"):
        log_base = (inverse.slope(centre) / inverse(centre)).item()
    has_ratios = restores(lambda x: inverse(centre) * np.exp(log_base * (x - centre)))
    return BackTransform(inverse, inverse.slope, "ratio" if has_ratios else None, log_base, column)


# A sum that is less than this share of its terms' sizes is what rounding left of zero.
CANCELLED = 1e-13
NO_BOUND = "An estimate without a standard error has no bound, and only shows where the search stopped."


class MeanEffects(NamedTuple):
    """The random effects in each mean: its one of `rows` (means × effects) times those that the `posterior` has.

    `unseen` (means × normals) loads standard normals for the combinations that no fitted row has.
    """

    posterior: Posterior
    rows: sparse.csr_array
    unseen: sparse.csr_array


@record
class MeanFunctions:
    """Each mean is its one of `rows` times the estimates, plus its `offset`.

    The rows' columns are all of the `fixed` term's, dropped ones too, and then any further estimates of
    `uncertainty`: the other coefficients, and each mean's random effects. With no `fixed` term, they are just those of
    `uncertainty`. To spare a table of many means their covariances,
    `effects` stay apart until `in_full` takes them in, which any combination of the means needs.
    """

    fixed: FixedTerm | None
    uncertainty: Uncertainty
    rows: Floats
    offset: Floats
    notes: tuple[str, ...] = ()
    effects: MeanEffects | None = None

    def table(self, index: pd.Index, alpha: float) -> pd.DataFrame:
        rows = self.fitted_rows()
        uncertainty = self.uncertainty
        if self.effects is None:
            return t_tests(uncertainty, rows, index, alpha, self.offset)
        posterior, effects, unseen = self.effects
        gradients = uncertainty.gradients(rows)
        of_effects = posterior.covariances(effects) + (unseen**2).sum(axis=1)
        variances = uncertainty.variances(gradients - posterior.response(effects, rows.shape[1])) + of_effects
        se = np.where(uncertainty.has_error(gradients), np.sqrt(variances), np.nan)
        estimate = uncertainty.estimates(rows) + self.offset + effects @ posterior.modes
        return t_table(estimate, se, np.full(len(rows), np.inf), index, alpha)

    @cached_property
    def in_full(self) -> "MeanFunctions":
        if self.effects is None:
            return replace(self)
        posterior, effects, unseen = self.effects
        count = len(self.rows)
        require_memory(8.0 * count**2, f"That is for the covariances of {count:,} means. Choose some with at=.")
        found = Smoothing.of(posterior, effects, len(self.uncertainty.coefficients))
        found = replace(found, covariance=found.covariance + (unseen @ unseen.T).toarray())
        uncertainty = found.joined(self.uncertainty, are_smooths=False)
        return replace(self, uncertainty=uncertainty, rows=np.hstack([self.rows, np.eye(count)]), effects=None)

    def take(self, places: Indices) -> "MeanFunctions":
        return replace(self, rows=self.rows[places], offset=self.offset[places])

    def tangent_to(self, scale: BackTransform) -> "MeanFunctions":
        """The delta method: each back-transformed mean is replaced by its tangent."""
        linear = np.where(self.estimable, self.uncertainty.estimates(self._kept(self.rows)), np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            slopes = scale.slope(linear + self.offset)
            offset = scale.inverse(linear + self.offset) - slopes * linear
            return replace(self, rows=slopes[:, None] * self.rows, offset=offset)

    def combined(self, weights: sparse.csr_array) -> "MeanFunctions":
        rows = weights @ self.rows
        rows[abs(rows) < CANCELLED * (abs(weights) @ abs(self.rows))] = 0
        return replace(self, rows=rows, offset=weights @ self.offset)

    @property
    def estimable(self) -> Mask:
        is_known = np.asarray(~np.isnan(self.rows).any(axis=1))
        if self.fixed is None:
            return is_known
        return is_known & self.fixed.estimable(self.rows[:, : len(self.fixed.coding.names)])

    @property
    def is_unbounded(self) -> Mask:
        return self.uncertainty.is_unbounded(self.uncertainty.gradients(self._kept(self.rows)))

    def fitted_rows(self) -> Floats:
        """The rows as `uncertainty` takes them: NaN, with a warning, where the data do not determine a value."""
        estimable = self.estimable
        warn_unless_estimable(estimable, self.fixed)
        return np.where(estimable[:, None], self._kept(self.rows), np.nan)

    def estimable_part(self) -> tuple[Floats, Floats]:
        """The rows, as `uncertainty` takes them, and the offsets of the combinations that the data determine."""
        known = ~np.isnan(self.rows).any(axis=1)
        null_space = self.fixed.null_space if self.fixed else np.empty((0, 0))
        fixed = self.rows[known, : len(null_space)]
        sizes = (abs(fixed) @ abs(null_space)).max(axis=0, initial=0) + 1e-5 * abs(fixed).max(initial=1e-100)
        combinations = left_null_space(fixed @ null_space / sizes) if null_space.size else np.eye(len(fixed))
        part = self.take(np.flatnonzero(known)).combined(sparse.csr_array(combinations * (abs(combinations) > 1e-12)))
        return self._kept(part.rows), part.offset

    def _kept(self, rows: Floats) -> Floats:
        if self.fixed is None:
            return rows
        return np.hstack([rows[:, self.fixed.kept], rows[:, len(self.fixed.coding.names) :]])


def random_terms_of(recipe: Recipe, named: Sequence[str]) -> list[int]:
    """The positions of the terms of the mean, and of those whose grouping columns are named and are not all fixed."""
    fixed: set[str] = set()
    for name in recipe.fixed.variables:
        variable = recipe.variables[name]
        # The school in ave(x, school) has no fixed effects.
        fixed |= set(variable.expression.columns) - set(() if name in recipe.levels else variable.factor_columns)
    groups = {place: set(recipe.columns_read(term.grouping.variables)) for place, term in recipe.noise_terms.items()}
    left_out = {position for position, columns in groups.items() if not columns <= set(named) or columns <= fixed}
    return [position for position in range(len(recipe.predictors[MEAN].terms[1:])) if position not in left_out]


def mean_functions(fit: Fitted, grid: Grid, random: Sequence[int], slope_in: str | None, ddf: str) -> MeanFunctions:
    """With `slope_in`, of the slopes in that covariate, in which offsets and thresholds play no part."""
    if random and fit.robust:
        raise CrossedError("A random factor's means have no robust errors. Fit the model without cov_type='CR2'.")
    rows = grid.columns(fit.recipe.fixed, slope_in)
    has_origin = fit.recipe.has_thresholds and not slope_in
    rows = fit.about_origin(rows) if has_origin else np.pad(rows, ((0, 0), (0, len(fit.other_names))))
    offsets = np.zeros(len(rows)) if slope_in else grid.offsets()
    terms = [fit.recipe.random_terms[position] for position in random]
    groups = dict.fromkeys(term.grouping.name for place, term in fit.recipe.noise_terms.items() if place in random)
    uncertainty = fit.uncertainty() if groups else fit.mean_uncertainty(ddf)
    if not groups:
        rows = np.hstack([rows, *(grid.columns(term.coding, slope_in) for term in terms if term.coding)])
        elsewhere = [term for term in fit.recipe.mean_smooths.values() if term.predictor != MEAN]
        rows = np.pad(rows, ((0, 0), (0, sum(len(term.names) for term in elsewhere))))
    notes = grid.beyond_smooths(terms)
    if {"zero_inflation", "hurdle"} & set(fit.recipe.submodels):
        notes.append("These are of the count model alone, without the model for zeros.")
    if has_origin:
        notes.append("The latent scale has its zero at the mean of the thresholds.")
    if fit.estimates.unbounded:
        notes.append(NO_BOUND)
    if groups:
        notes.append(f"With the predicted effects (BLUPs) of {', '.join(groups)}, taking the variances as known.")
    effects = _mean_effects(fit, grid, random, slope_in) if groups else None
    return MeanFunctions(fit.recipe.fixed_term, uncertainty, rows, offsets, tuple(notes), effects)


def _mean_effects(fit: Fitted, grid: Grid, random: Sequence[int], slope_in: str | None) -> MeanEffects:
    cells = grid.cells()
    table = grid.table(cells)
    terms = {}
    unseen = [sparse.csr_array((len(table), 0))]
    for position in random:
        part = fit.recipe.random_terms[position]
        if part.coding is None:
            raise CrossedError(f"{part} is tied to the fitted rows, and has no means.")
        if part.grouping.membership is not None:
            raise CrossedError(f"This needs each row to have one level, but it has several of {part.grouping.name}.")
        codes = fit.recipe.term_codes(part, table)
        columns = grid.columns(part.coding, slope_in)[:, part.kept]
        terms[position] = codes, columns
        if (codes < 0).any():
            if part.grouping.series:
                raise CrossedError(f"{part} has means only at its fitted points. Between them, use get_prediction().")
            groups = [cells[name] for name in fit.recipe.columns_read(part.grouping.variables)]
            levels = distinct(groups, len(table))[1]
            is_of_level = sparse.csr_array((1.0 * (codes[:, 0] < 0), (np.arange(len(table)), levels)))
            loadings = columns @ fit.estimates.roots[position]  # means × normals of a level
            unseen += [sparse.diags_array(loading) @ is_of_level for loading in loadings.T]
    rows = fit.posterior.design_rows(terms, len(table))
    return MeanEffects(fit.posterior, rows, sparse.hstack(unseen, format="csr"))
