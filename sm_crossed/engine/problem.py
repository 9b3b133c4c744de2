"""A model as the engine holds it: cross-products, so that a step of the optimiser touches no rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from ..arrays import Floats, Indices
from ..basis import Basis
from ..record import record
from .coupling import Coupling, Link
from .plan import Plan
from .structures import Diagonal, Structure, spectrum, structure_named

WIDEST_JOINED = 8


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
class Span:
    """A block of Σ that the optimiser moves as one: a term, or neighbouring terms of separate variances."""

    structure: Structure
    columns: slice
    parameters: slice
    noise: Floats | float

    def joined(self, other: "Span") -> "Span | None":
        pair, size = (self, other), self.structure.size + other.structure.size
        separate = all(type(s.structure) is Diagonal and not s.structure.homogeneous for s in pair)
        if not separate or size > WIDEST_JOINED or self.columns.stop != other.columns.start:
            return None
        columns, parameters = (
            slice(self.columns.start, other.columns.stop),
            slice(self.parameters.start, other.parameters.stop),
        )
        noise = np.concatenate([np.full(s.structure.size, s.noise) for s in pair])
        return Span(structure_named("diag", size, False), columns, parameters, noise)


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
    def spans(self) -> list[Span]:
        """Joining terms saves a small fit a tenth of its calls."""
        spans: list[Span] = []
        for term in self.terms:
            span = Span(term.structure, term.columns, term.parameters, term.noise)
            spans[-1:] = [joined] if spans and (joined := spans[-1].joined(span)) else [*spans[-1:], span]
        return spans

    def by_span(self, covariance: Floats, change: Callable[[Span, Floats], Floats]) -> Floats:
        """A new batch of Σ, from a function of each span and its block."""
        result = np.zeros(covariance.shape)
        for span in self.spans:
            result[:, span.columns, span.columns] = change(span, covariance[:, span.columns, span.columns])
        return result

    def inside(self, covariance: Floats, clearance: float = 1) -> Floats:
        """A Σ near this one that is clear of the boundary, by a multiple of the sampling noise."""
        return self.by_span(covariance, lambda span, block: span.structure.inside(block, clearance * span.noise))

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
        return self.unweighted((self.random @ modes.T).T + normal[:, effects:])

    def unweighted(self, values: Floats) -> Floats:
        """Values for the rows, in the response's own units."""
        return values if self.root_weights is None else values / self.root_weights

    def with_fixed(self, basis: Basis) -> "Problem":
        """The same random effects, beside another X."""
        fixed = basis.columns
        products = {"fixed_with_effects": self.transposed @ fixed, "fixed_gram": fixed.T @ fixed}
        return replace(self, fixed=fixed, fixed_transform=basis.transform, **products)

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
