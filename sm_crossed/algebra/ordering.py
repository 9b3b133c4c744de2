"""An order of elimination that leaves little fill in a sparse Cholesky factor.

SuperLU's order of least degree is quick on a small graph. On a large one that fills in, it can take minutes and
ignores Ctrl-C. So a large graph is first reduced here, by many effects a round.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spilu

from ..support import costs
from ..support.arrays import Indices, Mask

# An effect with so many times the mean number of neighbours goes last, since it would slow the ordering.
HUB_MULTIPLE = 30
# A round chooses among this share of the effects, that would add the least fill.
LOWEST_SHARE = 0.1
# A large graph that is not nearly dense takes at least so many rounds.
FEWEST_ROUNDS = 20
# A graph is nearly dense once a sample of its effects reach this share of the others in two steps.
SAMPLED_EFFECTS = 16
DENSE_REACH = 0.9


def sparing_order(graph: sparse.csr_array, most_seconds: float = np.inf) -> Indices | None:
    """For a symmetric `graph` with a full diagonal. None if the rounds alone would take too long."""
    degrees = np.diff(graph.indptr)
    is_hub = degrees > HUB_MULTIPLE * degrees.mean()
    hubs = np.flatnonzero(is_hub)
    left = np.flatnonzero(~is_hub)
    most_entries = max(costs.LONGEST_CALL, most_seconds / FEWEST_ROUNDS) / costs.GRAPH_ENTRY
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
    is_open = scores <= np.quantile(scores, LOWEST_SHARE)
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
    sample = np.flatnonzero(is_low)[:: size // (2 * SAMPLED_EFFECTS) + 1]
    reached = graph[sample].multiply(is_low).tocsr() @ graph
    return bool(reached.count_nonzero() > DENSE_REACH * len(sample) * size)


def _last_order(graph: sparse.csr_array) -> Indices:
    """Of a graph that is small, or nearly dense."""
    size = graph.shape[0]
    if size > costs.MOST_FOR_SUPERLU or graph.nnz >= costs.SPARSE_SHARE * size**2:
        return np.argsort(np.diff(graph.indptr), kind="stable")
    # SciPy offers SuperLU's ordering only with a factorisation, so it is given one in which all fill is dropped.
    matrix = sparse.csc_array(1e-9 * graph + sparse.eye_array(size))
    settings = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return np.argsort(spilu(matrix, drop_tol=0.5, fill_factor=1, **settings).perm_c)
