"""Hand the design of a generalised model to the engine, and take its parameters to and from the data's units."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from ...algebra.pattern import Pattern
from ...algebra.reweighting import reweighting_of
from ...design import MEAN, Design, Recipe
from ...families import Family, Outcomes, choose_family
from ...families.outcomes import OtherPredictor
from ...fit.effects import pattern_of, threads_for
from ...fit.estimates import pattern_covariance
from ...fit.prior import WeakPrior
from ...support import DataError, Floats, Indices, Mask, costs, record, require_memory
from .problem import GeneralisedProblem, in_units, regression_of
from .search import fit_regression, rough_start, row_weights
from .stacked import stacked_problem, term_units

# What a fit holds for each row at its peak, beside four numbers for each parameter.
NUMBERS_PER_ROW = 32
# An ordinal scale is extrapolated to a predictor's zero over at most this multiple of its range.
FARTHEST_ORIGIN = 5


@record
class Prepared:
    """A design beside the engine's `problem`, whose rows may have been merged.

    `rows` and `pattern` are for all of the design's rows. `merged_row` is each one's row of the problem, or None if
    none were merged. `start` (1 × state) is from the fit without random effects.
    """

    design: Design
    rows: Outcomes
    pattern: Pattern
    problem: GeneralisedProblem
    merged_row: Indices | None
    start: Floats

    @property
    def family(self) -> Family:
        return self.problem.unstacked.family

    @property
    def first_guess(self) -> Floats:
        """A valid η (1 × the problem's rows)."""
        return self.problem.fixed_part(self.problem.space.rest(self.start))

    @cached_property
    def to_data(self) -> Floats:
        """Takes the engine's unbounded parameters to β and the family's own, in the data's units."""
        design = self.design
        fixed = design.basis.transform * np.sqrt(len(design))
        transform = block_diag(fixed, self.problem.own_transform)
        # The engine's thresholds are those for centred columns.
        is_threshold = self.family.is_threshold(self.rows)
        transform[len(fixed) :, : len(fixed)] = np.outer(is_threshold, design.fixed_centre @ fixed)
        return transform

    def in_data_units(self, states: Floats) -> Floats:
        """β and then the family's own parameters (batch × unbounded)."""
        return self.problem.space.rest(states) @ self.to_data.T

    def state_of(self, roots: Sequence[Floats], coefficients: Floats) -> Floats:
        """The state (1 × state) with each term's root, and with β and the own parameters in the data's units."""
        rest = np.linalg.solve(self.to_data, coefficients)
        return self.problem.space.states(pattern_covariance(self.pattern, roots), rest[None])

    def response_values(self, responses: Floats) -> tuple[Floats, Mask]:
        """A batch of responses (batch × rows) as the family holds them, and whether each suits this problem."""
        family = self.family
        values = np.empty(responses.shape)
        is_usable: Mask = np.isfinite(responses.sum(axis=1))
        for member in np.flatnonzero(is_usable):
            try:
                seen, rows = family.observe(replace(self.design, response=responses[member]))
            except DataError:
                is_usable[member] = False
                continue
            values[member] = rows.values
            is_usable[member] = family.levels is None or family.levels.equals(seen.levels)
        return values, is_usable


def family_of(recipe: Recipe) -> Family:
    formulas = {part: part in recipe.submodels for part in ("zero_inflation", "hurdle", "dispersion")}
    family = recipe.own_family or recipe.family
    return choose_family(family, recipe.link, **formulas, alpha=recipe.fixed_dispersion, is_censored=recipe.is_censored)


def prepare(design: Design, solver: str = "auto", reml: bool = False, prior: str | None = None) -> Prepared:
    family, rows = family_of(design.recipe).observe(design)
    _check_row_effects(design, family, rows)
    if family.unit_slopes(rows).any():  # A prior needs a unit that some row could have.
        _check_origins(rows.submodel("dispersion"), 0 if prior else FARTHEST_ORIGIN)
    pattern = pattern_of(design, solver)
    parameters = pattern.parameter_count + design.fixed.shape[1] + len(family.parameters(rows))
    with threads_for(pattern.plan), np.errstate(all="ignore"):
        matrices = [design.fixed, *(matrix for part in design.random_rows for matrix in (part.codes, part.values))]
        if design.offset is not None:
            matrices.append(design.offset[:, None])
        codes = None if pattern.plan.iterative else equal_row_codes(matrices)
        pooled = None if codes is None else family.pool(rows, codes)
        kept = slice(None) if pooled is None else pooled.first
        fixed = design.basis.columns[kept] * np.sqrt(len(design))
        numbers = len(fixed) * (NUMBERS_PER_ROW + 4.0 * parameters)
        require_memory(numbers, f"It has {parameters:,} parameters for {len(fixed):,} rows.")
        offset = 0.0 if design.offset is None else design.offset[kept]
        kept_rows, constant = (rows, 0.0) if pooled is None else (pooled.rows, pooled.constant)
        regression = regression_of(family, kept_rows, fixed, offset, constant)
        rest = fit_regression(regression).states
        bends = family.bend(regression.rows, regression.fixed_part(rest), regression.own(rest))
        regression = replace(regression, bend=min(regression.bend, float(np.mean(bends))))
        scores, weights = row_weights(regression, rest)
        unit = float(np.sqrt(len(design) / weights.sum()))
        is_stacked = bool(design.recipe.random_predictors)
        pattern = in_units(pattern, term_units(regression, design.recipe, rest, len(design)) if is_stacked else unit)
        merged = pattern if pooled is None else replace(pattern, random=pattern.random[kept])
        problem: GeneralisedProblem
        if is_stacked:
            problem = stacked_problem(regression, merged, design.recipe, unit)
            scores, weights = row_weights(problem, rest)
        else:
            problem = GeneralisedProblem(**vars(regression), maps=reweighting_of(merged), unit=unit)
        problem = replace(problem, is_restricted=reml)
        if prior:
            problem = replace(problem, prior=WeakPrior.of(design.recipe, problem.space, problem.weak_precision))
        start = rough_start(problem, rest, scores, weights)
    return Prepared(design, rows, pattern, problem, None if pooled is None else pooled.index, start)


def _check_origins(scale: OtherPredictor, farthest: float) -> None:
    for name, column in zip(scale.names, scale.columns.T, strict=True):
        if max(column.min(), -column.max()) > farthest * np.ptp(column):
            raise DataError(
                f"The coefficients are in the units of a row whose dispersion predictors are 0, but {name} runs from "
                f"{column.min():.4g} to {column.max():.4g}. Centre it."
            )


def _check_row_effects(design: Design, family: Family, rows: Outcomes) -> None:
    for part, own in zip(design.recipe.random_terms, design.random_rows, strict=True):
        is_independent = own.codes.shape[1] == 1 and part.grouping.relatedness is None
        is_allowed = part.predictor == MEAN and family.allows_row_effects(rows)
        if is_independent and len(part.grouping) >= len(design) and not is_allowed:
            raise DataError(
                f"{part.grouping.name} has a level for each row, so the effects of {part} cannot be told from the "
                f"variation of a single {family.name} response. Drop that term. An intercept for each row models "
                "overdispersion only in counts, or in successes out of several trials."
            )


def equal_row_codes(matrices: Sequence[Floats | Indices]) -> Indices | None:
    """A code for each row, equal only where all the `matrices` (rows × columns) are. None if too few rows repeat."""
    count = len(matrices[0])
    if count < costs.LEAST_ROWS_TO_MERGE:
        return None
    random = np.random.default_rng(0)
    fingerprints = np.zeros(count)
    for matrix in matrices:
        fingerprints += matrix @ random.uniform(1, 2, matrix.shape[1])
    codes, distinct = pd.factorize(fingerprints)
    if len(distinct) > costs.MOST_ROWS_LEFT * count:
        return None
    # Rounding can give unequal rows one fingerprint, so each row is compared with another of its code.
    example = np.empty(len(distinct), dtype=np.intp)
    example[codes] = np.arange(count)
    others = example[codes]
    are_equal = all(np.array_equal(matrix, matrix.take(others, axis=0)) for matrix in matrices)
    return codes if are_equal else None
