"""From the model's arrays to well-scaled cross-products."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse

from ..arrays import Floats, Indices
from ..basis import Basis, orthonormalise
from ..record import record
from .coupling import Coupling, DenseCoupling, links_between
from .plan import Factor, Plan, plan_elimination
from .problem import Problem, Term
from .sparse_coupling import first_coupling
from .stage import edges_of, panel_columns
from .structures import Structure, Unstructured

# Under both of these, building sparse matrices takes longer than summing every product.
FEW_PRODUCTS, FEW_SUMS = 2e5, 2e4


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
    stages, coupling = plan.stages, None
    if len(factors) == factors[0].codes.shape[1] == 1:  # All of a row's values belong to one block.
        panels = [(transposed @ values).reshape(1, -1, row_width, row_width)]
    elif rows * row_width**2 < FEW_PRODUCTS and plan.starts[-1] * edges_of(stages)[-1] < FEW_SUMS:
        panels, coupling = _counted_panels(plan, indices, values)
    else:
        panels, coupling = _panels(plan, transposed @ random)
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


def _counted_panels(plan: Plan, indices: Indices, values: Floats) -> tuple[list[Floats], Coupling | None]:
    """`_panels`, from each row's effects and their values."""
    stages, edges, own = plan.stages, edges_of(plan.stages), np.ascontiguousarray(values.T)
    effects = indices.T.astype(int, order="C")
    places = effects[:, None] * edges[-1] + panel_columns(stages)[effects]
    sums = np.bincount(places.ravel(), (own[:, None] * own).ravel(), plan.starts[-1] * edges[-1]).reshape(-1, edges[-1])
    first, *later = (
        sums[start:stop, edge:].reshape(1, stage.nodes, stage.size, -1)
        for stage, edge, (start, stop) in zip(stages, edges, pairwise(plan.starts), strict=False)
    )
    links = links_between(stages[0].ancestors, stages[1:])
    coupling = DenseCoupling(first[..., edges[1] :].copy(), links) if later else None
    return [first[..., : edges[1]].copy(), *later], coupling


def _panels(plan: Plan, gram: sparse.csc_array) -> tuple[list[Floats], Coupling | None]:
    """Z′Z as each stage's panel. The first stage's holds its diagonal blocks alone, and its coupling the rest."""
    stages, starts = plan.stages, plan.starts
    edges = edges_of(stages)
    in_panel, panels, coupling = panel_columns(stages), [], None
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
