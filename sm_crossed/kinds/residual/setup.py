"""Hand a design with residual parameters to the engine, and take its parameters to and from the data's units."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

import numpy as np

from ...algebra.reweighting import combined, reweighting_of
from ...design import Design, examples
from ...fit.effects import pattern_of, threads_for
from ...fit.estimates import pattern_covariance
from ...fit.kind import Options
from ...support import DataError, Floats, Indices, limited_threads, record, require_memory
from ...support.basis import orthonormalise
from ..linear.likelihood import LinearProblem
from ..linear.optimum import check_variance_left, optimise
from .correlation import Correlation, Values
from .layout import ResidualLayout, layout_of
from .problem import ResidualData, ResidualProblem, start_from
from .response import DISPERSION, ResidualModel

# A start keeps this share of each variance's sampling noise, since Newton's method is slow to leave a zero.
CLEARANCE = 0.01


@record
class Scales:
    """The engine's `columns` (rows × k) for the log of each row's own SD. They are orthogonal and well scaled.

    `transform` takes their parameters to the data's: first a series' log SDs, or the log of what multiplies a matrix's
    SDs, and then the coefficients of the dispersion formula's `kept` columns.
    """

    columns: Floats
    transform: Floats
    kept: Indices

    @property
    def leading(self) -> int:
        """How many rows of `transform` come before the coefficients."""
        return len(self.transform) - len(self.kept)


def scales_of(design: Design, layout: ResidualLayout, correlation: Correlation) -> Scales:
    rows = len(design)
    given = design.submodels.get(DISPERSION)
    if design.recipe.variances:
        return Scales(np.empty((rows, 0)), np.empty((0, 0)), np.empty(0, dtype=int))
    if layout.residual is None:
        assert given is not None
        kept = np.arange(given.columns.shape[1])
        if not len(kept):
            raise DataError("The dispersion formula has no coefficient to estimate. Keep its intercept.")
        return Scales(given.basis.columns * rows**0.5, given.basis.transform * rows**0.5, kept)
    if given is None and layout.structure:
        return Scales(np.empty((rows, 0)), np.empty((1, 0)), np.empty(0, dtype=int))
    codes = layout.variance_codes(correlation.occasions)
    require_memory(4.0 * rows * (codes.max() + 1), f"{layout.residual} has a variance for each of many times.")
    # A constant and contrasts with the first variance, so that the other columns are centred.
    own = np.eye(codes.max() + 1)
    own[:, 0] = 1
    kept = np.empty(0, dtype=int)
    formula = np.empty((rows, 0))
    if given is not None:
        kept = _beyond_structure(design, own[codes], given.columns)
        formula = given.columns[:, kept]
    if layout.structure:
        basis = orthonormalise(np.column_stack([np.ones(rows), formula]))
        return Scales(basis.columns[:, 1:] * rows**0.5, basis.transform[:, 1:] * rows**0.5, kept)
    basis = orthonormalise(np.hstack([own[codes], formula]))
    transform = basis.transform * rows**0.5
    transform[: len(own)] = own @ transform[: len(own)]
    return Scales(basis.columns * rows**0.5, transform, kept)


def _beyond_structure(design: Design, own: Floats, columns: Floats) -> Indices:
    """The dispersion formula's columns, without the constant, which is among the structure's `own`."""
    kept = orthonormalise(np.column_stack([own[:, 0], columns])).kept[1:] - 1
    free = orthonormalise(np.hstack([own, columns[:, kept]])).kept[own.shape[1] :] - own.shape[1]
    if len(free) < len(kept):
        names = [design.recipe.submodels[DISPERSION].fixed.names[column] for column in np.delete(kept, free)]
        raise DataError(
            f"{design.recipe.residual} already has its own variances for what the dispersion formula gives with "
            f"{examples(names, 4)}. Take that out of dispersion=, or give the structure one variance (hom = TRUE)."
        )
    return kept


@record
class Setup:
    """A design as the engine sees it. `correlation` is on the design's own rows, which `problem` may have merged."""

    design: Design
    layout: ResidualLayout
    scales: Scales
    correlation: Correlation
    problem: ResidualProblem

    @property
    def unit(self) -> float:
        """The engine's σ², for a row whose own weight is 1."""
        return self.problem.unit * self.design.mean_weight

    def threads(self) -> AbstractContextManager[None]:
        return threads_for(self.problem.random.pattern.plan) if self.problem.random else limited_threads()

    def model(self, state: Floats) -> ResidualModel:
        problem = self.problem
        rest = problem.space.rest(state[None])[0]
        values = problem.values_at(state)
        leading, coefficients = np.split(self.scales.transform @ problem.dispersion(rest), [self.scales.leading])
        if self.layout.structure:
            values = Values(values.matrices * self.unit * np.exp(2 * leading), values.unbounded)
            leading = leading[:0]
        return ResidualModel(self.design.recipe, self.layout, values, leading, self.scales.kept, coefficients)

    def state(self, roots: tuple[Floats, ...], model: ResidualModel) -> Floats:
        """The inverse of `model`, with the random terms' `roots` in the data's units."""
        problem = self.problem
        reported = np.concatenate([model.log_sds, model.coefficients])
        transform = self.scales.transform
        dispersion = np.linalg.solve(transform[len(transform) - len(reported) :], reported)
        values = model.values
        if self.layout.structure:
            values = Values(values.matrices / self.unit / np.exp(2 * transform[0] @ dispersion), values.unbounded)
        covariance = np.empty((0, 0))
        if problem.random:
            covariance = pattern_covariance(problem.random.pattern, roots, problem.unit)[0]
        return problem.state(covariance, values, dispersion)

    def merged(self) -> "Setup":
        problem = self.problem
        if problem.random or self.design.recipe.variances or (rows := problem.rows.merged()) is problem.rows:
            return self
        return replace(self, problem=replace(problem, rows=rows, correlation=self.layout.correlation(rows.occasions)))

    def with_unit(self, unit: float) -> "Setup":
        """`unit` is σ² for weights with a mean of 1. The log SDs are then relative to it, unless matrices are."""
        rows = self.problem.rows
        if not self.layout.structure:
            rows = replace(rows, offset=rows.offset - np.log(unit / self.problem.unit) / 2)
        return replace(self, problem=replace(self.problem, rows=rows, unit=unit))


def set_up(design: Design) -> Setup:
    """With σ² as 1, and the rows not merged."""
    with limited_threads(large=False):
        layout, correlation = layout_of(design)
        scales = scales_of(design, layout, correlation)
        fixed = design.basis.columns
        response = design.net_response * design.roots_or_one
        fitted_part = response @ fixed
        response = response - fixed @ fitted_part
    if not design.recipe.variances:
        check_variance_left(design.recipe.response_name, response @ response, fitted_part)
    offset = np.zeros(len(design))
    dispersion = design.submodels.get(DISPERSION)
    if dispersion is not None and dispersion.offset is not None:
        offset += dispersion.offset
    if not layout.structure:
        offset -= np.log(design.mean_weight) / 2
    random = None
    if design.recipe.random_terms:
        pattern = pattern_of(design, "exact", design.root_weights, correlation.linked)
        alike = partial(_pairs_alike, correlation, [offset, *scales.columns.T], design.roots_or_one)
        random = reweighting_of(pattern, correlation.pairs, alike)
    problem = ResidualProblem(
        rows=ResidualData(np.column_stack([fixed, response]), scales.columns, offset, correlation.occasions),
        correlation=correlation,
        random=random,
        root_weights=design.roots_or_one if random else np.empty(0),
        unit=1.0,
        size=len(design),
        fitted_part=fitted_part,
        weights_log_determinant=-2 * np.log(design.roots_or_one).sum(),
        fixed_log_determinant=-2 * np.log(abs(design.basis.transform.diagonal())).sum(),
    )
    return Setup(design, layout, scales, correlation, problem)


def _pairs_alike(correlation: Correlation, dispersion: list[Floats], roots: Floats) -> tuple[Indices, Floats]:
    """The kinds of pairs of rows whose entries of R⁻¹ differ only by their weights, and each pair's weight."""
    left, right = correlation.pairs or (np.arange(len(roots)),) * 2
    of_rows = combined(*dispersion)
    return combined(of_rows[left], of_rows[right], *correlation.pair_kinds), roots[left] * roots[right]


def starting_point(setup: Setup, reml: bool) -> tuple[Setup, Floats]:
    """From the fit with independent residuals of one variance, which becomes σ². The rows are then merged."""
    design = setup.design
    if design.recipe.variances:
        return _beside_known_variances(setup.with_unit(1 / design.mean_weight))
    columns = setup.problem.rows.columns
    residuals = columns[:, -1]
    covariance = np.empty((0, 0))
    unit = residuals @ residuals / (len(design) - design.fixed.shape[1])
    if random := setup.problem.random:
        left, right = setup.correlation.pairs or (np.arange(len(design)),) * 2
        cross = random.cross_products(((left == right) * design.roots_or_one[left] ** 2)[None])
        independent = LinearProblem(random.pattern, cross, design.basis, design.root_weights)
        plain = optimise(design, independent, Options(reml=reml)).likelihood
        effects = random.pattern.random @ plain.modes[0, :, -1]
        residuals = residuals - columns[:, :-1] @ plain.fixed_change[0] - design.roots_or_one * effects
        covariance = setup.problem.random_space.clear_of_boundary(plain.covariance, CLEARANCE)[0]
        unit = plain.scale[0]
    setup = setup.with_unit(float(unit))
    return setup.merged(), start_from(setup.problem, covariance, residuals)


def _beside_known_variances(setup: Setup) -> tuple[Setup, Floats]:
    """The random terms start with equal shares of the residuals' variance, or of the sampling errors' if more."""
    problem = setup.problem
    if problem.random is None:
        return setup, np.empty(0)
    residuals = problem.rows.columns[:, -1] / problem.root_weights
    variance = max(np.mean(residuals**2) / problem.unit, 1) / len(problem.space.blocks)
    start = problem.space.states(variance * np.eye(problem.space.width)[None])
    return setup, problem.space.inside(start, CLEARANCE)[0]
