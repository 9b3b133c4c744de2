"""Z in the order of elimination, with columns scaled so that the optimiser meets no large or tiny numbers."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from ..covariance import Structure, Unstructured, spectrum
from ..support.arrays import Floats, Indices
from ..support.basis import Basis, orthonormalise
from ..support.blocks import level_sum, stacked
from ..support.record import record
from .plan import Factor, Plan, plan_elimination
from .stage import PerLevel


@record
class RandomEffects:
    """One term: each row's level in `codes` (rows × 1), and its `values` (rows × the structure's size).

    A term of size 1 may instead give each row several levels, with one value for each.
    Terms with the same `factor` name have the same codes. `basis` is that of `values`, if known already.
    """

    factor: str
    codes: Indices
    levels: int
    values: Floats
    structure: Structure
    basis: Basis | None = None


@record
class ScaledTerm:
    """A term inside the engine, whose columns are the caller's times `transform`.

    `columns` and `parameters` are its parts of Σ and θ, `places` (levels × size) those of its effects, and `noise` is
    the typical sampling variance of one effect. `gram` is Z′Z/n for its columns.
    """

    structure: Structure
    columns: slice
    parameters: slice
    transform: Floats
    places: Indices
    noise: float
    gram: Floats


@record
class Pattern:
    """`random` is Z (rows × effects), with no weights in it. Each row has the same number of entries."""

    plan: Plan
    terms: tuple[ScaledTerm, ...]
    random: sparse.csr_array

    @property
    def rows(self) -> int:
        return self.random.shape[0]

    @property
    def effects(self) -> int:
        return self.random.shape[1]

    @cached_property
    def transposed(self) -> sparse.csc_array:
        return self.random.T

    @cached_property
    def width(self) -> int:
        """The size of Σ, which holds every term's covariance on its diagonal."""
        return max(term.columns.stop for term in self.terms)

    def by_term(self, covariance: Floats, change: Callable[[ScaledTerm, Floats], Floats]) -> Floats:
        """A new batch of Σ, from a function of each term and its block."""
        result = np.zeros(covariance.shape)
        for term in self.terms:
            result[:, term.columns, term.columns] = change(term, covariance[:, term.columns, term.columns])
        return result

    def inside(self, covariance: Floats, clearance: float = 1) -> Floats:
        """A Σ near this one that is clear of the boundary, by a multiple of the sampling noise."""
        return self.by_term(covariance, lambda term, block: term.structure.inside(block, clearance * term.noise))

    @cached_property
    def levels(self) -> Floats:
        """The number of levels that each column of Σ has."""
        levels = np.empty(self.width)
        for term in self.terms:
            levels[term.columns] = len(term.places)
        return levels

    @cached_property
    def parameter_count(self) -> int:
        return self.terms[-1].parameters.stop

    @cached_property
    def parameters_by_stage(self) -> list[Indices]:
        stages = self.plan.stages
        own = [[term.parameters for term in self.terms if term.columns.start in stage.columns] for stage in stages]
        return [np.concatenate([np.arange(part.start, part.stop) for part in parts]) for parts in own]

    @cached_property
    def parameter_order(self) -> Indices:
        """Takes parameters from the stages' order to the terms'."""
        return np.argsort(np.concatenate(self.parameters_by_stage))

    def by_stage(self, vectors: Floats) -> list[Floats]:
        """Views of (batch × effects × columns), as each stage's stack of blocks."""
        starts, (batch, _, columns) = self.plan.starts, vectors.shape
        return [
            vectors[:, starts[index] : starts[index + 1]].reshape(batch, stage.nodes, stage.size, columns)
            for index, stage in enumerate(self.plan.stages)
        ]

    def joined(self, parts: Sequence[Floats]) -> Floats:
        """Vectors by stage as one array (batch × effects × columns)."""
        return np.concatenate([stacked(part) for part in parts], axis=1)

    def along(self, matrix: Floats, parts: Sequence[Floats]) -> list[Floats]:
        """Vectors by stage, with each level's part multiplied by its factor's block of a `matrix` shaped like Σ."""
        return [PerLevel(stage, matrix).times(part) for stage, part in zip(self.plan.stages, parts, strict=True)]

    def by_level(self, parts: Sequence[Floats]) -> list[Floats]:
        """Vectors by stage, as an array for each of `Plan.slots` (batch × levels × width × columns)."""
        return [slots.by_level(parts[stage]) for stage, slots in self.plan.slots]

    def level_sums(self, blocks: Sequence[Floats]) -> Floats:
        """A matrix shaped like Σ, from blocks for each of `Plan.slots` (batch × levels × width × width)."""
        total = np.zeros((len(blocks[0]), self.width, self.width))
        for (_, slots), own in zip(self.plan.slots, blocks, strict=True):
            total[:, slots.columns, slots.columns] = level_sum(own)
        return (total + total.mT) / 2

    def effect_rows(self, position: int) -> sparse.csr_array:
        """A term's effects in the data's units as combinations of the engine's, with a level's rows together."""
        term = self.terms[position]
        levels, size = term.places.shape
        values = np.tile(term.transform.ravel(), levels)
        columns = np.repeat(term.places, size, axis=0).ravel()
        pointers = np.arange(levels * size + 1) * size
        return sparse.csr_array((values, columns, pointers), (levels * size, self.effects))

    def draw_effects(self, covariance: Floats, normal: Floats) -> Floats:
        """Effects (draws × effects) with one covariance Σ, from standard `normal` numbers of that shape."""
        effects = np.zeros(normal.shape)
        for term in self.terms:
            axes, sds = spectrum(covariance[0, term.columns, term.columns])
            # The symmetric root does not depend on the signs that LAPACK gives the axes.
            effects[:, term.places] = normal[:, term.places] @ (axes * sds @ axes.T)
        return effects


def factors_of(terms: Sequence[RandomEffects]) -> tuple[list[Factor], list[list[int]]]:
    """The distinct factors, and which terms each one has."""
    members: dict[str | int, list[int]] = {}
    for index, term in enumerate(terms):
        members.setdefault(term.factor if term.codes.shape[1] == 1 else index, []).append(index)
    factors, start = [], 0
    for indices in members.values():
        stop = start + sum(terms[index].structure.size for index in indices)
        factors.append(Factor(terms[indices[0]].codes, terms[indices[0]].levels, slice(start, stop)))
        start = stop
    return factors, list(members.values())


def plan_for(terms: Sequence[RandomEffects]) -> Plan:
    return plan_elimination(factors_of(terms)[0])


def build_pattern(plan: Plan, effects: Sequence[RandomEffects], root_weights: Floats | None = None) -> Pattern:
    """Columns are scaled to a unit mean square under `root_weights`, the square roots of weights that have mean 1."""
    rows = len(effects[0].codes)
    factors, members = factors_of(effects)
    parameter_starts = np.cumsum([0, *(term.structure.parameter_count for term in effects)]).tolist()
    row_width = sum(term.values.shape[1] for term in effects)
    index_type = sparse.get_index_dtype(maxval=max(rows * row_width, plan.starts[-1]))
    values, indices = np.empty((rows, row_width)), np.empty((rows, row_width), dtype=index_type)
    terms, filled = {}, 0
    for factor, first_places, own in zip(factors, plan.places, members, strict=True):
        column = factor.columns.start
        for index in own:
            term, size = effects[index], effects[index].structure.size
            places = (first_places[:, None] + (column - factor.columns.start) + np.arange(size)).astype(index_type)
            part = slice(filled, filled + term.values.shape[1])
            transform, gram, values[:, part] = _condition(term, root_weights)
            indices[:, part] = places.take(term.codes, axis=0).reshape(rows, -1)
            parameters = slice(*parameter_starts[index : index + 2])
            terms[index] = ScaledTerm(
                term.structure, slice(column, column + size), parameters, transform, places, term.levels / rows, gram
            )
            column, filled = column + size, part.stop
    pointers = np.arange(0, values.size + 1, row_width, dtype=index_type)
    random = sparse.csr_array((values.ravel(), indices.ravel(), pointers), shape=(rows, plan.starts[-1]))
    return Pattern(plan, tuple(terms[index] for index in range(len(effects))), random)


def _condition(term: RandomEffects, root_weights: Floats | None) -> tuple[Floats, Floats, Floats]:
    """The transform, Z′WZ/n and the columns, whitened as far as leaves the model the same."""
    rows = len(term.values)
    structure = term.structure
    if isinstance(structure, Unstructured):
        basis = term.basis or orthonormalise(term.values, root_weights)
        columns = basis.columns if root_weights is None else basis.columns / root_weights[:, None]
        return basis.transform * np.sqrt(rows), np.eye(structure.size), columns * np.sqrt(rows)
    weighted = term.values if root_weights is None else term.values * root_weights[:, None]
    gram = (weighted.T @ weighted if structure.size > 1 else np.full((1, 1), np.vdot(weighted, weighted))) / rows
    scales = (structure.variances(gram) @ structure.variance_of_column) ** -0.5
    return np.diag(scales), gram * np.outer(scales, scales), term.values * scales
