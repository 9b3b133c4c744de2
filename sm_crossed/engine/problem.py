"""From the model's arrays to well-scaled cross-products. After this, a step of the optimiser touches no rows."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from ..arrays import Floats, Indices
from ..basis import Basis, orthonormalise
from ..record import record
from .coupling import Coupling, Link, links_between
from .plan import Factor, Plan, plan_elimination
from .sparse_coupling import first_coupling
from .structures import Structure, Unstructured, spectrum


@record
class RandomEffects:
    """One term: each row's level in `codes` (rows × 1), and its `values` (rows × the structure's size).

    A term of size 1 may instead give each row several levels, with one value for each.
    Terms that hold the same `codes` object share a factor. `basis` is that of `values`, if known already.
    """

    codes: Indices
    levels: int
    values: Floats
    structure: Structure
    basis: Basis | None = None


@record
class Term:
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
class Responses:
    """A batch of weighted responses less their least-squares fits, and the cross-products Z′[X y] and [X y]′[X y]."""

    values: Floats
    fitted_part: Floats
    with_effects: list[Floats]
    gram: Floats

    def take(self, members: Indices) -> "Responses":
        if len(self.values) in (1, len(members)):
            return self
        with_effects = [part[members] for part in self.with_effects]
        return Responses(self.values[members], self.fitted_part[members], with_effects, self.gram[members])


@record
class Problem:
    """Weights have mean 1 and are folded into the rows. X is orthonormal; the caller's β is `fixed_transform` @ β."""

    plan: Plan
    terms: tuple[Term, ...]
    random: sparse.csr_array
    transposed: sparse.csc_array
    fixed: Floats
    fixed_with_effects: Floats
    fixed_gram: Floats
    fixed_transform: Floats
    root_weights: Floats | None
    panels: list[Floats]
    coupling: Coupling | None
    links: list[list[Link]]

    @property
    def rows(self) -> int:
        return len(self.fixed)

    @cached_property
    def width(self) -> int:
        """The size of Σ, which holds every term's covariance on its diagonal."""
        return max(term.columns.stop for term in self.terms)

    @cached_property
    def levels(self) -> Floats:
        """The number of levels that each column of Σ has."""
        levels = np.empty(self.width)
        for term in self.terms:
            levels[term.columns] = len(term.places)
        return levels

    @cached_property
    def squared_sizes(self) -> Floats:
        """For each column of Σ, the sum over its levels of their squared diagonal cross-products."""
        pairs = zip(self.plan.stages, self.panels, strict=True)
        return np.sum(
            [np.bincount(s.columns, (panel[0].diagonal(0, -2, -1) ** 2).sum(0), self.width) for s, panel in pairs],
            axis=0,
        )

    @cached_property
    def effective_levels(self) -> Floats:
        """Kish's count for each column of Σ: fewer than its levels if some of them dominate."""
        sizes = np.empty(self.width)
        for term in self.terms:
            sizes[term.columns] = term.gram.diagonal()
        return (self.rows * sizes) ** 2 / self.squared_sizes

    @cached_property
    def batch_size(self) -> int:
        """How many fits to run side by side: enough to share Python's overhead, and few enough to stay in the cache."""
        vectors = self.plan.starts[-1] * (self.fixed.shape[1] + self.parameter_count)
        return int(min(max(1e6 // (sum(self.plan.panel_sizes) + vectors + self.rows), 1), 250))

    @property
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

    @cached_property
    def weights_log_determinant(self) -> float:
        return 0.0 if self.root_weights is None else -2 * np.log(self.root_weights).sum()

    @cached_property
    def fixed_log_determinant(self) -> float:
        return -2 * np.log(abs(self.fixed_transform.diagonal())).sum()

    def by_stage(self, vectors: Floats) -> list[Floats]:
        """Views of (batch × effects × columns), as each stage's stack of blocks."""
        starts, (batch, _, columns) = self.plan.starts, vectors.shape
        return [
            vectors[:, starts[index] : starts[index + 1]].reshape(batch, stage.nodes, stage.size, columns)
            for index, stage in enumerate(self.plan.stages)
        ]

    def random_part(self, covariance: Floats, normal: Floats) -> Floats:
        """Responses with mean zero and covariance V, each from a row of standard `normal` numbers."""
        effects = self.random.shape[1]
        modes = np.zeros((len(normal), effects))
        for term in self.terms:
            axes, spreads = spectrum(covariance[0, term.columns, term.columns])
            # The symmetric root does not depend on the signs that LAPACK gives the axes.
            modes[:, term.places] = normal[:, term.places] @ (axes * spreads @ axes.T)
        values = (self.random @ modes.T).T + normal[:, effects:]
        return values if self.root_weights is None else values / self.root_weights

    def responses(self, values: Floats) -> Responses:
        """Prepare a batch of responses (batch × rows), from which any offset has been subtracted."""
        if self.root_weights is not None:
            values = values * self.root_weights
        fitted_part = values @ self.fixed
        values = values - fitted_part @ self.fixed.T
        batch, width = fitted_part.shape
        with_effects = np.empty((batch, self.random.shape[1], width + 1))
        with_effects[..., :-1], with_effects[..., -1] = self.fixed_with_effects, (self.transposed @ values.T).T
        gram = np.empty((batch, width + 1, width + 1))
        gram[:, :-1, :-1], gram[:, -1, -1] = self.fixed_gram, np.vecdot(values, values)
        gram[:, -1, :-1] = gram[:, :-1, -1] = values @ self.fixed
        return Responses(values, fitted_part, self.by_stage(with_effects), gram)


def factors_of(terms: Sequence[RandomEffects]) -> tuple[list[Factor], list[list[int]]]:
    """The distinct factors, and which terms each one has."""
    members: dict[int, list[int]] = {}
    for index, term in enumerate(terms):
        members.setdefault(id(term.codes) if term.codes.shape[1] == 1 else -index, []).append(index)
    factors, start = [], 0
    for indices in members.values():
        stop = start + sum(terms[index].structure.size for index in indices)
        factors.append(Factor(terms[indices[0]].codes, terms[indices[0]].levels, slice(start, stop)))
        start = stop
    return factors, list(members.values())


def plan_for(terms: Sequence[RandomEffects]) -> Plan:
    return plan_elimination(factors_of(terms)[0])


def build_problem(plan: Plan, effects: Sequence[RandomEffects], basis: Basis, root_weights: Floats | None) -> Problem:
    """`basis` is that of X under `root_weights`, the square roots of weights that have mean 1."""
    rows = len(basis.columns)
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
            terms[index] = Term(
                term.structure, slice(column, column + size), parameters, transform, places, term.levels / rows, gram
            )
            column, filled = column + size, part.stop
    pointers = np.arange(0, values.size + 1, row_width, dtype=index_type)
    random = sparse.csr_array((values.ravel(), indices.ravel(), pointers), shape=(rows, plan.starts[-1]))
    transposed, fixed = random.T, basis.columns
    panels, coupling = _panels(plan, transposed @ random)
    stages = plan.stages
    links = [links_between(stage.ancestors, stages[i + 1 :]) if i else [] for i, stage in enumerate(stages)]
    ordered = tuple(terms[index] for index in range(len(effects)))
    products = transposed @ fixed, fixed.T @ fixed
    return Problem(
        plan, ordered, random, transposed, fixed, *products, basis.transform, root_weights, panels, coupling, links
    )


def _condition(term: RandomEffects, root_weights: Floats | None) -> tuple[Floats, Floats, Floats]:
    """The transform, Z′Z/n and the columns, whitened as far as leaves the model the same."""
    rows, structure = len(term.values), term.structure
    if isinstance(structure, Unstructured):
        basis = term.basis or orthonormalise(term.values, root_weights)
        return basis.transform * np.sqrt(rows), np.eye(structure.size), basis.columns * np.sqrt(rows)
    values = term.values if root_weights is None else term.values * root_weights[:, None]
    gram = (values.T @ values if structure.size > 1 else np.full((1, 1), np.vdot(values, values))) / rows
    scales = (structure.variances(gram) @ structure.variance_of_column) ** -0.5
    return np.diag(scales), gram * np.outer(scales, scales), values * scales


def _panels(plan: Plan, gram: sparse.csc_array) -> tuple[list[Floats], Coupling | None]:
    """Z′Z as each stage's panel. The first stage's holds its diagonal blocks alone, and its coupling the rest."""
    stages, starts = plan.stages, plan.starts
    edges = np.cumsum([0, *(stage.size for stage in stages)])
    in_panel = np.concatenate(
        [np.arange(s.nodes * s.size) % s.size + edge for s, edge in zip(stages, edges, strict=False)]
    )
    panels, coupling = [], None
    for index, stage in enumerate(stages):
        pointers = gram.indptr[starts[index] : starts[index + 1] + 1]
        columns, values = gram.indices[pointers[0] : pointers[-1]], gram.data[pointers[0] : pointers[-1]]
        inside = columns >= starts[index] if index else columns < starts[1]
        kept = np.flatnonzero(inside)
        kept_pointers = np.searchsorted(kept, pointers - pointers[0])
        panel = np.zeros((stage.nodes * stage.size, edges[-1] - edges[index] if index else stage.size))
        rows = np.repeat(np.arange(len(panel)), np.diff(kept_pointers))
        panel[rows, in_panel[columns[kept]] - edges[index]] = values[kept]
        panels.append(panel.reshape(1, stage.nodes, stage.size, -1))
        if index == 0 and stages[1:]:
            parts = values[~inside], columns[~inside] - int(starts[1]), pointers - kept_pointers.astype(pointers.dtype)
            coupling = first_coupling(stages, panels[0], sparse.csr_array(parts, (len(panel), starts[-1] - starts[1])))
    return panels, coupling
