"""The graph of which effects meet, and an order of elimination that leaves little fill in its Cholesky factor.

SuperLU's order of least degree is quick on a small graph. On a large one that fills in, it can take minutes and
ignores Ctrl-C. So a large graph is first reduced here, by many effects a round.
"""

from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spilu

from ...support import costs
from ...support.blocks import block_diagonal
from ...support.types import Indices, Mask
from ..sparse_products import SparseProducts


def remainder_graph(products: SparseProducts, prior: sparse.csr_array) -> sparse.csr_array:
    """True wherever the remainder T can be other than zero, whatever Σ is. `prior` is `Pattern.later_prior`."""
    plan = products.plan
    levels = _ones(block_diagonal([np.ones((stage.nodes, stage.size, stage.size)) for stage in plan.later_stages]))
    graph = levels @ (_ones(products.later) + _ones(prior)) @ levels
    if plan.eliminated:
        border = _ones(products.border)
        by_level = sparse.csr_array(
            (border.data, border.indices, border.indptr[:: plan.stages[0].size]),
            (plan.stages[0].nodes, border.shape[1]),
        )
        graph = _with_cliques(graph, by_level @ levels)
    return graph


def _with_cliques(graph: sparse.csr_array, cliques: sparse.csr_array) -> sparse.csr_array:
    """Joins the effects in each row of `cliques`. It takes some effects at a time, so that Ctrl-C is heard."""
    by_effect = cliques.T.tocsr()
    seconds = np.cumsum(costs.GRAPH_ENTRY * (by_effect @ np.diff(cliques.indptr).astype(float)))
    starts = np.unique(seconds // costs.LONGEST_CALL, return_index=True)[1]
    runs = [slice(*ends) for ends in pairwise([*starts, len(seconds)])]
    return sparse.vstack([graph[run] + by_effect[run] @ cliques for run in runs], format="csr")


def _ones(matrix: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array((np.ones(matrix.nnz, dtype=bool), matrix.indices, matrix.indptr), matrix.shape)


def sparing_order(graph: sparse.csr_array, most_seconds: float = np.inf) -> Indices | None:
    """For a symmetric `graph` with a full diagonal. None if the rounds alone would take too long."""
    degrees = np.diff(graph.indptr)
    is_hub = degrees > costs.HUB_MULTIPLE * degrees.mean()
    hubs = np.flatnonzero(is_hub)
    left = np.flatnonzero(~is_hub)
    most_entries = max(costs.LONGEST_CALL, most_seconds / costs.FEWEST_ROUNDS) / costs.GRAPH_ENTRY
    if graph.nnz - 2 * degrees[hubs].sum() > most_entries and not _is_nearly_dense(graph):
        return None
    graph = sparse.csr_array(graph[left][:, left], dtype=bool)
    cliques = np.zeros(len(left), dtype=int)  # The size of the largest clique that each effect has been joined to.
    parts = []
    while len(left) > costs.MOST_FOR_SUPERLU and not _is_nearly_dense(graph):
        if graph.nnz > most_entries:
            return None
        is_chosen, supernodes = _next_round(graph, cliques)
        parts.append(left[is_chosen][np.argsort(supernodes, kind="stable")])
        one_of_each = np.flatnonzero(is_chosen)[np.unique(supernodes, return_index=True)[1]]
        neighbours = graph[one_of_each][:, ~is_chosen]  # supernodes × effects left. Each row becomes a clique.
        graph = sparse.csr_array(graph[~is_chosen][:, ~is_chosen] + neighbours.T.tocsr() @ neighbours)
        left = left[~is_chosen]
        cliques = cliques[~is_chosen]
        sizes = np.diff(neighbours.indptr)
        np.maximum.at(cliques, neighbours.indices, sizes.repeat(sizes))
    return np.concatenate([*parts, left[_last_order(graph)], hubs[np.argsort(degrees[hubs], kind="stable")]])


def _next_round(graph: sparse.csr_array, cliques: Indices) -> tuple[Mask, Indices]:
    """Effects that can be eliminated together, and their supernodes: the sets that have the same neighbours."""
    size = graph.shape[0]
    tags = np.random.default_rng(0).integers(2**40, size=size)
    signatures = np.add.reduceat(tags[graph.indices], graph.indptr[:-1])
    _, supernodes, counts = np.unique(signatures, return_inverse=True, return_counts=True)
    members = counts[supernodes]
    # Rothberg and Eisenstat's (1998) approximate mean fill: pairs of neighbours, less those already in a clique.
    outside = np.diff(graph.indptr) - members
    joined = (cliques - members).clip(0, outside)
    scores = np.sqrt((outside**2 - joined**2) / members).astype(np.int64)
    priority = scores * size + supernodes
    is_open = scores <= np.quantile(scores, costs.LOWEST_SHARE)
    is_chosen = np.zeros(size, dtype=bool)
    # Those that come first among their open neighbours are chosen, which closes the neighbours (Luby, 1986).
    while is_open.any():
        candidates = np.flatnonzero(is_open)
        rows = graph[candidates]
        among = np.where(is_open, priority, np.iinfo(np.int64).max)[rows.indices]
        is_first = np.minimum.reduceat(among, rows.indptr[:-1]) == priority[candidates]
        is_chosen[candidates[is_first]] = True
        is_open[rows[is_first].indices] = False
    return is_chosen, supernodes[is_chosen]


def _is_nearly_dense(graph: sparse.csr_array) -> bool:
    """Whether a few more rounds would fill the graph. Paths through effects of high degree do not count."""
    size = graph.shape[0]
    degrees = np.diff(graph.indptr)
    is_low = degrees <= np.median(degrees)
    sample = np.flatnonzero(is_low)[:: size // (2 * costs.SAMPLED_EFFECTS) + 1]
    reached = graph[sample].multiply(is_low).tocsr() @ graph
    return bool(reached.count_nonzero() > costs.DENSE_REACH * len(sample) * size)


def _last_order(graph: sparse.csr_array) -> Indices:
    """Of a graph that is small, or nearly dense."""
    size = graph.shape[0]
    if size > costs.MOST_FOR_SUPERLU or graph.nnz >= costs.SPARSE_SHARE * size**2:
        return np.argsort(np.diff(graph.indptr), kind="stable")
    # SciPy offers SuperLU's ordering only with a factorisation, so it is given one in which all fill is dropped.
    matrix = sparse.csc_array(1e-9 * graph + sparse.eye_array(size))
    settings = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return np.argsort(spilu(matrix, drop_tol=0.5, fill_factor=1, **settings).perm_c)
