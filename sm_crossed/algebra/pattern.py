"""Z in the order of elimination, with columns scaled so that the optimiser meets no large or tiny numbers."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise, product
from typing import cast

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from ..covariance import Structure, spectrum
from ..covariance.structure import LEAST_VARIANCE
from ..support import Floats, Indices, costs, record
from ..support.basis import Basis, orthonormalise
from ..support.blocks import stacked, with_equal_rows
from .cholesky.fronts import Fronts
from .plan import Factor, PerLevel, Plan, sum_levels
from .series import SeriesRelation
from .sparse_products import Summation

# A related level is known about as well as if it had this many times its rows.
RELATIVES = 8
# A step that gains less deviance than this moves no estimate by 0.5% of its standard error.
SAMPLED_TOLERANCE = 2e-5
# A series often leaves the residuals no variance. This stops a search along that tail before rounding takes over.
SERIES_TOLERANCE = 2e-7
# And this, by 0.03%.
COSTLY_TOLERANCE = 1e-7


@record
class Relation:
    """A known covariance A among a factor's levels, so that its effects have the covariance A ⊗ Σ.

    `root` is a lower triangular R with R′R = A⁻¹, whose rows and columns are the levels in `order`. For a pedigree,
    parents come before their offspring, and a row of R is an animal's standardised deviation from its parents' mean.
    The data's covariance is `unit`² × A.
    """

    root: sparse.csr_array
    order: Indices
    unit: float = 1.0

    @classmethod
    def of(cls, root: sparse.csr_array, order: Indices, mean_variance: float) -> "Relation":
        """With a mean variance of 1, as independent levels have, whatever units the data's covariance has."""
        unit = mean_variance**0.5
        return cls(root * unit, order, unit)

    def at(self, covariance: Floats) -> "Relation":
        """It is the same whatever the term's Σ is."""
        return self

    @property
    def whitening(self) -> sparse.csr_array:
        """R, with a column for each level in its own order."""
        return self.root[:, np.argsort(self.order)]

    @property
    def links(self) -> sparse.csr_array:
        return self.precision

    @cached_property
    def precision(self) -> sparse.csr_array:
        """A⁻¹ (levels × levels)."""
        by_level = self.whitening
        if by_level.nnz > len(self.order) ** 2 / 10:  # From a dense A.
            by_level = by_level.toarray()
        return sparse.csr_array(by_level.T @ by_level)

    @cached_property
    def log_determinant(self) -> float:
        """log|A|."""
        return -2 * float(np.log(abs(self.root.diagonal())).sum())

    @cached_property
    def _solver(self) -> SuperLU:
        return splu(sparse.csc_array(self.root), permc_spec="NATURAL", diag_pivot_thresh=0)

    def times(self, values: Floats) -> Floats:
        """A times `values` (levels × columns)."""
        return self.correlate(self._solver.solve(values[self.order], trans="T"))

    def correlate(self, independent: Floats) -> Floats:
        """Columns with the covariance A, from `independent` ones (levels × columns) of unit variance."""
        result = np.empty(independent.shape)
        result[self.order] = self._solver.solve(independent)
        return result


@record
class RandomEffects:
    """One term: each row's level in `codes` (rows × 1), and its `values` (rows × the structure's size).

    A term of size 1 may instead give each row several levels, with one value for each.
    Terms with the same `factor` name have the same codes. `basis` is that of `values`, if known already.
    The levels are independent unless they have a `relation`.
    """

    factor: str
    codes: Indices
    levels: int
    values: Floats
    structure: Structure
    basis: Basis | None = None
    relation: Relation | SeriesRelation | None = None


@record
class Block:
    """One covariance matrix on Σ's diagonal. In the data's units it is T · block · T′, where T is `transform`.

    `columns` and `parameters` are its parts of Σ and θ. It describes `levels` vectors, each entry of which is observed
    with a sampling variance of about `noise`.
    """

    structure: Structure
    columns: slice
    parameters: slice
    transform: Floats
    noise: float
    levels: int

    def of(self, matrix: Floats) -> Floats:
        """A view of this block, in an array whose last two axes are Σ's."""
        return matrix[..., self.columns, self.columns]


@record
class ScaledTerm(Block):
    """A term inside the engine, whose columns are the caller's times `effect_transform`.

    `places` (levels × size) are those of its effects, and `gram` is Z′Z/n for its columns.
    """

    places: Indices
    gram: Floats
    relation: Relation | SeriesRelation | None = None

    @property
    def size(self) -> int:
        """The number of a level's effects that rows can have."""
        return 1 if isinstance(self.relation, SeriesRelation) else self.structure.size

    @property
    def used_places(self) -> Indices:
        return self.places[:, : self.size]

    @property
    def effect_transform(self) -> Floats:
        """Takes a level's effects to the data's units, as `transform` takes a root of Σ."""
        return self.transform[: self.size, : self.size] * (self.relation.unit if self.relation else 1)


@record
class Effort:
    """A fit takes its first steps with the least effort, and `solver.refined` then decides what more the optimum needs.

    `colours` part the later effects for the probes, and `slow` has directions to eliminate before probing.
    With `fronts` the log determinant is exact, and with `exact_traces` too, nothing is sampled.
    """

    colours: Indices | None = None
    slow: Floats | None = None
    fronts: Fronts | None = None
    exact_traces: bool = False
    # Whether a sparse Cholesky factorisation has been considered already.
    is_refined: bool = False

    def is_exact_within(self, seconds: float) -> bool:
        """Whether nothing is sampled, and a factorisation with its inverse is expected to take no longer than that."""
        return self.exact_traces and self.fronts is not None and 3 * self.fronts.seconds <= seconds


@record
class Pattern:
    """`random` is Z (rows × effects), with no weights in it. Each row has the same number of entries.

    `summation` and `effort` matter only for an iterative plan. With no `terms`, Z is one column of zeros.
    """

    plan: Plan
    terms: tuple[ScaledTerm, ...]
    random: sparse.csr_array
    summation: Summation | None = None
    effort: Effort = Effort()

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
        return max((term.columns.stop for term in self.terms), default=1)

    @cached_property
    def levels(self) -> Floats:
        """The number of levels that each column of Σ has."""
        levels = np.ones(self.width)
        for term in self.terms:
            levels[term.columns] = term.levels
        return levels

    @cached_property
    def relations(self) -> list[Relation | SeriesRelation | None]:
        """For each stage, the covariance among its levels, if they are related."""
        by_column = {term.columns.start: term.relation for term in self.terms}
        return [by_column.get(stage.slots[0].columns.start) for stage in self.plan.stages]

    @cached_property
    def series(self) -> list[ScaledTerm]:
        return [term for term in self.terms if isinstance(term.relation, SeriesRelation)]

    @cached_property
    def later_prior(self) -> sparse.csr_array:
        """For an iterative plan, the precision that the later effects would have if Σ were I, or a series' links."""
        return self.prior_of([relation and relation.links for relation in self.relations[self.plan.eliminated :]])

    def prior_of(self, precisions: Sequence[sparse.csr_array | None]) -> sparse.csr_array:
        """From that among each later stage's levels, or None where they are independent."""
        parts = [
            sparse.kron(sparse.eye_array(stage.nodes) if own is None else own, sparse.eye_array(stage.size), "csr")
            for stage, own in zip(self.plan.later_stages, precisions, strict=True)
        ]
        return sparse.block_diag(parts, format="csr")

    @property
    def is_rough(self) -> bool:
        """Whether evaluations are sampled, or so costly that a search stops short of the last digits."""
        is_cheaply_exact = self.effort.is_exact_within(costs.AFFORDABLE_SECONDS)
        return self.plan.iterative and self.plan.solver != "exact" and not is_cheaply_exact

    @property
    def tolerance(self) -> float:
        """A gain in deviance that is not worth another step."""
        if self.is_rough:
            return SAMPLED_TOLERANCE
        is_costly = self.plan.solver == "auto" and self.expected_seconds > costs.UNNOTICED_SECONDS
        # The second is about six digits of the worst determined variance.
        return max(COSTLY_TOLERANCE * is_costly, SERIES_TOLERANCE * bool(self.series), 1e-11 * self.levels.min())

    @property
    def expected_seconds(self) -> float:
        """A rough time for a linear fit, good enough to decide whether to show progress."""
        if self.effort.fronts:
            return self.effort.fronts.seconds * (3 * costs.STEPS if self.effort.exact_traces else 1)
        if self.plan.iterative:
            return costs.PRODUCTS * (costs.SPARSE_ENTRY * self.random.nnz + costs.ITERATION_EFFECT * self.effects)
        panels = zip(self.plan.stages, self.plan.panel_sizes, strict=True)
        flops = sum(numbers * (stage.size + 5 * costs.ELEMENT_OVERHEAD) for stage, numbers in panels)
        return costs.STEPS * costs.FLOP * flops

    @cached_property
    def parameter_count(self) -> int:
        return sum(term.structure.parameter_count for term in self.terms)

    @cached_property
    def parameters_by_stage(self) -> list[Indices]:
        """The numbers of each stage's parameters."""
        found = []
        for stage in self.plan.stages:
            own = [term.parameters for term in self.terms if term.columns.start in stage.columns]
            found.append(np.array([number for part in own for number in range(part.start, part.stop)], dtype=int))
        return found

    @cached_property
    def parameter_order(self) -> Indices:
        """Takes parameters from the stages' order to the terms'."""
        return np.argsort(np.concatenate(self.parameters_by_stage))

    def scaled_by(self, scales: Floats) -> sparse.csr_array:
        """Z with each effect's column times its one of `scales`, which a term's effects share. Zeros are stored."""
        effects = self.random.indices.reshape(self.rows, -1)
        return with_equal_rows(self.random.data.reshape(effects.shape) * scales[effects[0]], effects, self.effects)

    def by_stage(self, vectors: Floats) -> list[Floats]:
        """Views of (batch × effects × columns), as each stage's stack of blocks."""
        batch, _, columns = vectors.shape
        spans = zip(self.plan.stages, pairwise(self.plan.starts), strict=True)
        return [vectors[:, start:stop].reshape(batch, one.nodes, one.size, columns) for one, (start, stop) in spans]

    def joined(self, parts: Sequence[Floats]) -> Floats:
        """Vectors by stage as one array (batch × effects × columns)."""
        return np.concatenate([stacked(part) for part in parts], axis=1)

    def related(self, parts: Sequence[Floats], covariance: Floats) -> Sequence[Floats]:
        """Vectors by stage, with each related factor's part multiplied by the covariance A among its levels.

        A series has its `SeriesRelation.related` instead, under this batch of Σ.
        """
        found = list(parts)
        for index, (stage, relation) in enumerate(zip(self.plan.stages, self.relations, strict=True)):
            if isinstance(relation, SeriesRelation):
                blocks = covariance[:, stage.own_columns, stage.own_columns]
                members = range(max(len(blocks), len(parts[index])))
                own = [(blocks[member % len(blocks)], parts[index][member % len(parts[index])]) for member in members]
                found[index] = np.array([relation.at(block).related(scores) for block, scores in own])
            elif relation:
                found[index] = _across_levels(relation.times, parts[index])
        return found

    def along(self, matrix: Floats, parts: Sequence[Floats], around: Floats | None = None) -> list[Floats]:
        """Vectors by stage, times the effects' covariance if Σ is `matrix`, or its change if that is one `around` Σ."""
        pairs = zip(self.plan.stages, self.related(parts, matrix if around is None else around), strict=True)
        return [PerLevel(stage, matrix).times(part) for stage, part in pairs]

    def bending(self, directions: Floats, left: Floats, right: Floats, covariance: Floats) -> Floats:
        """tr(`left`′ C″ `right`) along each pair of `directions`, for the effects' covariance C. Only a series bends.

        The vectors are batch × effects × columns, and the result is batch × θ × θ.
        """
        total = np.zeros((len(left), directions.shape[1], directions.shape[1]))
        for term, member in product(self.series, range(len(left))):
            block = term.of(covariance[member % len(covariance)])
            relation = cast(SeriesRelation, term.relation).at(block)
            points = term.places[:, 0]
            bend = np.vdot(left[member, points], relation.derivatives_times(right[member, points], 3)[2])
            own = directions[member % len(directions), :, term.columns.start, term.columns]  # θ × 2
            changes = own @ [-relation.persistence, 1]
            total[member] += bend * np.outer(changes, changes) / max(block[0, 0], LEAST_VARIANCE)
        return total

    def by_level(self, parts: Sequence[Floats]) -> list[Floats]:
        """Vectors by stage, as an array for each of `Plan.slots` (batch × levels × width × columns)."""
        return [slots.by_level(parts[stage]) for stage, slots in self.plan.slots]

    def level_sums(self, blocks: Sequence[Floats]) -> Floats:
        """A matrix shaped like Σ, from blocks for each of `Plan.slots` (batch × levels × width × width)."""
        total = sum_levels((slots for _, slots in self.plan.slots), blocks, self.width)
        return (total + total.mT) / 2

    def effect_rows(self, position: int) -> sparse.csr_array:
        """A term's effects in the data's units as combinations of the engine's, with a level's rows together."""
        term = self.terms[position]
        levels, size = term.used_places.shape
        values = np.tile(term.effect_transform.ravel(), levels)
        columns = np.repeat(term.used_places, size, axis=0).ravel()
        return with_equal_rows(values.reshape(-1, size), columns, self.effects)

    def draw_effects(self, covariance: Floats, normal: Floats) -> Floats:
        """Effects (draws × effects) with one covariance Σ, from standard `normal` numbers of that shape."""
        effects = np.zeros(normal.shape)
        for term in self.terms:
            axes, sds = spectrum(term.of(covariance[0]))
            # The symmetric root does not depend on the signs that LAPACK gives the axes.
            own = normal[:, term.places] @ (axes * sds @ axes.T)  # draws × levels × size
            relation = term.relation and term.relation.at(term.of(covariance[0]))
            effects[:, term.places] = _across_levels(relation.correlate, own) if relation else own
        return effects


def _across_levels(apply: Callable[[Floats], Floats], array: Floats) -> Floats:
    """Apply a function of levels × columns to an array whose second axis has the levels."""
    moved = array.swapaxes(0, 1)
    return apply(moved.reshape(len(moved), -1)).reshape(moved.shape).swapaxes(0, 1)


def factors_of(terms: Sequence[RandomEffects]) -> tuple[list[Factor], list[list[int]]]:
    """The distinct factors, and which terms each one has."""
    members: dict[object, list[int]] = {}
    for index, term in enumerate(terms):
        has_one_level_a_row = term.codes.shape[1] == 1
        members.setdefault((term.factor, term.relation) if has_one_level_a_row else index, []).append(index)
    factors = []
    start = 0
    for indices in members.values():
        first = terms[indices[0]]
        stop = start + sum(terms[index].structure.size for index in indices)
        factors.append(Factor(first.codes, first.levels, slice(start, stop), first.relation is not None))
        start = stop
    return factors, list(members.values())


def build_pattern(plan: Plan, effects: Sequence[RandomEffects], root_weights: Floats | None = None) -> Pattern:
    """Columns are scaled to a unit mean square under `root_weights`, the square roots of weights that have mean 1."""
    rows = len(effects[0].codes)
    factors, members = factors_of(effects)
    parameter_starts = np.cumsum([0, *(term.structure.parameter_count for term in effects)]).tolist()
    row_width = sum(term.values.shape[1] for term in effects)
    index_type = sparse.get_index_dtype(maxval=max(rows * row_width, plan.starts[-1]))
    values = np.empty((rows, row_width))
    indices = np.empty((rows, row_width), dtype=index_type)
    terms = {}
    filled = 0
    for factor, first_places, own in zip(factors, plan.places, members, strict=True):
        column = factor.columns.start
        for index in own:
            term = effects[index]
            columns = slice(column, column + term.structure.size)
            within_level = np.arange(columns.start, columns.stop) - factor.columns.start
            places = (first_places[:, None] + within_level).astype(index_type)  # levels × size
            entries = slice(filled, filled + term.values.shape[1])
            transform, gram, values[:, entries] = _condition(term, root_weights)
            transform = transform / term.relation.unit if term.relation else transform
            indices[:, entries] = places.take(term.codes, axis=0).reshape(rows, -1)
            parameters = slice(parameter_starts[index], parameter_starts[index + 1])
            noise = term.levels / rows / (RELATIVES if term.relation else 1)
            block = (term.structure, columns, parameters, transform, noise, term.levels)
            terms[index] = ScaledTerm(*block, places, gram, term.relation)
            column = columns.stop
            filled = entries.stop
    random = with_equal_rows(values, indices, plan.starts[-1])
    in_order = tuple(terms[index] for index in range(len(effects)))
    return Pattern(plan, in_order, random, Summation(plan, random) if plan.iterative else None)


def _condition(term: RandomEffects, root_weights: Floats | None) -> tuple[Floats, Floats, Floats]:
    """The transform, Z′WZ/n and the columns, whitened as far as leaves the model the same."""
    rows = len(term.values)
    structure = term.structure
    if structure.is_free and structure.size > 1:
        basis = term.basis or orthonormalise(term.values, root_weights)
        columns = basis.columns if root_weights is None else basis.columns / root_weights[:, None]
        return basis.transform * np.sqrt(rows), np.eye(structure.size), columns * np.sqrt(rows)
    weighted = term.values if root_weights is None else term.values * root_weights[:, None]
    gram = (weighted.T @ weighted if structure.size > 1 else np.full((1, 1), np.vdot(weighted, weighted))) / rows
    mean_squares = structure.variances(gram) @ structure.variance_of_column
    if isinstance(term.relation, SeriesRelation):
        mean_squares = np.full(2, gram[0, 0])
    # A point in time that no row has keeps its column.
    scales = np.where(mean_squares > 0, mean_squares, 1) ** -0.5
    return np.diag(scales), gram * np.outer(scales, scales), term.values * scales
