"""Plan a sparse Cholesky factorisation: an order that leaves little fill, and the dense fronts that carry it out.

SuperLU's order of least degree is quick on a small graph. On a large one that fills in, it can take minutes and
ignores Ctrl-C. So a large graph is first reduced here, by many effects a round.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spilu

from ...support import Floats, Indices, Mask, costs, fits_in_memory, record
from ...support.blocks import block_diagonal
from ..sparse_products import SparseProducts


@record
class Fronts:
    """Effects are renumbered by `rank`. A front eliminates a run of them, from one of `starts` to the next.

    Its `members` are that run and then its border, the later effects that the run meets. What it leaves on the border
    goes to its parent, which comes later, or is −1. A front's panel is its run's rows, for its members' columns.
    """

    rank: Indices
    starts: Indices
    members: list[Indices]
    parents: list[int]

    @cached_property
    def sizes(self) -> Indices:
        return np.array([len(members) for members in self.members])

    @cached_property
    def offsets(self) -> Indices:
        """Where each panel starts in one flat array, and then that array's length."""
        return np.concatenate([[0], np.cumsum(np.diff(self.starts) * self.sizes)])

    @cached_property
    def in_parent(self) -> list[Indices]:
        """Where each front's border is among its parent's members."""
        fronts = zip(self.members, np.diff(self.starts), self.parents, strict=True)
        return [np.searchsorted(self.members[parent], members[own:]) for members, own, parent in fronts]

    @cached_property
    def seconds(self) -> float:
        """The expected time of the factorisation. The inverse takes about twice as long."""
        own = np.diff(self.starts).astype(float)
        return float(_seconds(own, self.sizes - own).sum())

    @cached_property
    def _keys(self) -> Indices:
        return np.concatenate(self.members) + np.repeat(np.arange(len(self.members)) * len(self.rank), self.sizes)

    @cached_property
    def _front_of(self) -> Indices:
        return np.repeat(np.arange(len(self.members)), np.diff(self.starts))

    def locate(self, rows: Indices, columns: Indices) -> Indices:
        """The places in the panels of some entries of a symmetric matrix, or −1 for those that the factor lacks."""
        is_tabulated = len(self.rank) ** 2 <= costs.MOST_TABULATED_PLACES
        return self._places.take(rows * len(self.rank) + columns) if is_tabulated else self._search(rows, columns)

    @cached_property
    def _places(self) -> Indices:
        """What `locate` gives for every entry, row by row."""
        effect_at = np.argsort(self.rank)
        places = np.full((len(self.rank), len(self.rank)), -1, dtype=np.int32)
        for front, members in enumerate(self.members):
            own = effect_at[self.starts[front] : self.starts[front + 1], None]
            panel = np.arange(self.offsets[front], self.offsets[front + 1]).reshape(len(own), -1)
            # Of two entries that mirror each other, the upper one counts.
            panel[:, : len(own)] = np.minimum(panel[:, : len(own)], panel[:, : len(own)].T)
            places[own, effect_at[members]] = places[effect_at[members], own] = panel
        return places.ravel()

    def _search(self, rows: Indices, columns: Indices) -> Indices:
        earlier = np.minimum(self.rank[rows], self.rank[columns])
        later = np.maximum(self.rank[rows], self.rank[columns])
        front = self._front_of[earlier]
        wanted = front * len(self.rank) + later
        first_key = (np.cumsum(self.sizes) - self.sizes)[front]
        # Most entries lie in a front's own run or in a dense last front, where members have no gaps to search.
        found = first_key + later - self.starts[front]
        missed = np.flatnonzero(self._keys.take(found, mode="clip") != wanted)
        found[missed] = np.searchsorted(self._keys, wanted[missed])
        places = self.offsets[front] + (earlier - self.starts[front]) * self.sizes[front] + found - first_key
        return np.where(self._keys.take(found, mode="clip") == wanted, places, -1)

    def panel(self, values: Floats, front: int) -> Floats:
        """A view of one front's panel in the flat array."""
        return values[self.offsets[front] : self.offsets[front + 1]].reshape(-1, self.sizes[front])


@record
class ChainFronts(Fronts):
    """By `rank`, the `starts` are those of the series' points, of their unused second effects, and of the border."""

    @cached_property
    def offsets(self) -> Indices:
        return np.array([0, len(self.rank) * (2 + len(self.rank) - self.starts[2])])

    @cached_property
    def seconds(self) -> float:
        return float(costs.LOOKUP * self.offsets[-1])


def chain_fronts(places: Indices, size: int) -> ChainFronts | None:
    """For a series with these `places` (levels × 2) among so many effects, unless the others are too many."""
    if size - places.size > costs.WIDEST_CHAIN_BORDER:
        return None
    order = np.append(places.T, np.delete(np.arange(size), places.ravel()))
    return ChainFronts(np.argsort(order), np.arange(3) * len(places), [], [])


@dataclass(slots=True)
class _Front:
    """A front in the making. It is numbered as in `sparing_order`."""

    own: list[int]
    border: set[int]
    children: list["_Front"]
    waste: float = 0.0  # The seconds that its zeros cost.


def _overhead(size: Floats | float) -> Floats | float:
    """The seconds that a front costs beyond its arithmetic. A merge saves them once, however many effects follow."""
    return costs.FRONT + costs.FRONT_ENTRY * size * size


def _seconds(own: Floats | float, border: Floats | float) -> Floats:
    flops = own * (own * own / 3 + border * (own + border))
    return _overhead(own + border) + costs.FLOP * flops  # type: ignore[return-value]


def affordable_fronts(products: SparseProducts, prior: sparse.csr_array, most_seconds: float) -> Fronts | None:
    """A plan for the remainder's Cholesky factor, unless it would take longer than that, or too much memory."""
    size = products.later.shape[0]
    most_entries = min(products.pair_count + products.later.nnz, float(size) ** 2)
    most_seconds -= 2 * costs.SPARSE_PAIR * products.pair_count
    if most_seconds < 0 or not fits_in_memory(8 * most_entries):
        return None
    graph = remainder_graph(products, prior)
    most_seconds -= costs.ASSEMBLED_ENTRY * graph.nnz
    if most_seconds <= 0:
        return None
    order: Indices | None = np.arange(size)
    roots = [_Front(list(range(size)), set(), [])]
    if graph.nnz < costs.SPARSE_SHARE * size**2:
        order = sparing_order(graph, most_seconds)
        roots = [] if order is None else _grow_fronts(sparse.triu(graph[order][:, order], 1, "csr"), most_seconds)
    if order is None or not roots:
        return None
    fronts = _number(roots, order)
    numbers = 3.0 * fronts.offsets[-1] + 2.0 * float(fronts.sizes.max()) ** 2  # The factor, its inverse, and fronts.
    return fronts if fronts.seconds <= most_seconds and fits_in_memory(numbers) else None


def _grow_fronts(upper: sparse.csr_array, most_seconds: float) -> list[_Front]:
    """Eliminate the effects on paper, one by one. Returns the roots of the tree, or none if it grows too costly."""
    size = upper.shape[0]
    pointers = upper.indptr.tolist()
    waiting: dict[int, list[_Front]] = {}  # Fronts, by the first effect of their border.
    roots: list[_Front] = []
    flops = 0.0
    for effect in range(size):
        neighbours = upper.indices[pointers[effect] : pointers[effect + 1]].tolist()
        front = _front_of(effect, neighbours, waiting.pop(effect, []))
        border = len(front.border)
        if border > costs.DENSE_SHARE * (size - effect):
            children = front.children + [other for fronts in waiting.values() for other in fronts]
            return [*roots, _Front(front.own + list(range(effect + 1, size)), set(), children)]
        flops += border**2
        if costs.FLOP * (flops + border**3 / 3) > most_seconds:
            return []
        if not border:
            roots.append(front)
        else:
            parent = effect + 1 if effect + 1 in front.border else min(front.border)
            waiting.setdefault(parent, []).append(front)
    return roots


def _front_of(effect: int, neighbours: list[int], children: list[_Front]) -> _Front:
    """The effect's front. A child is merged into it if the zeros that this adds cost less than a front does."""
    if not children:
        return _Front([effect], set(neighbours), [])
    largest, *others = sorted(children, key=lambda child: -len(child.border))
    added = set(neighbours).union(*(child.border for child in others)) - largest.border
    border = len(largest.border) - 1 + len(added)
    if _is_worth_merging(largest, 1, border):
        front = largest  # Its border, which may be long, is not copied.
        front.waste = _merged_waste(largest, 1, border)
        front.own.append(effect)
    else:
        front = _Front([effect], set(largest.border), [largest])
    front.border.update(added)
    front.border.discard(effect)
    for child in others:
        if _is_worth_merging(child, len(front.own), border):
            front.own += child.own
            front.children += child.children
        else:
            front.children.append(child)
    return front


def _merged_waste(child: _Front, own: int, border: int) -> float:
    apart = _seconds(own, border) + _seconds(len(child.own), len(child.border)) - _overhead(own + border)
    return max(child.waste + float(_seconds(own + len(child.own), border) - apart), 0.0)


def _is_worth_merging(child: _Front, own: int, border: int) -> bool:
    """Earlier zeros count too. Each link of a chain adds few, but the front would grow to thousands."""
    return bool(_merged_waste(child, own, border) <= _overhead(own + border))


def _number(roots: list[_Front], order: Indices) -> Fronts:
    """List the fronts so that each comes just after its descendants, which keeps few in memory at once."""
    listed: list[_Front] = []
    stack = _pooled(roots)
    while stack:
        listed.append(stack.pop())
        stack += listed[-1].children
    listed.reverse()
    position = np.argsort(np.concatenate([front.own for front in listed]))
    starts = [0]
    members: list[Indices] = []
    parents: list[int] = []
    last_piece: dict[int, int] = {}
    for front in listed:
        for child in front.children:
            parents[last_piece[id(child)]] = len(members)
        stop = starts[-1] + len(front.own)
        border = np.sort(position[np.fromiter(front.border, int, len(front.border))])
        # A large front is cut into a chain of pieces, so that no call to LAPACK keeps Ctrl-C waiting.
        piece = max(int(costs.LONGEST_CALL / costs.FLOP / (len(front.own) + len(border)) ** 2), costs.LEAST_PIECE)
        for start in range(starts[-1], stop, piece):
            members.append(np.concatenate([np.arange(start, stop), border]))
            starts.append(min(start + piece, stop))
            parents.append(len(members))
        parents[-1] = -1
        last_piece[id(front)] = len(members) - 1
    return Fronts(position[np.argsort(order)], np.array(starts), members, parents)


def _pooled(roots: list[_Front]) -> list[_Front]:
    """A disconnected design has many tiny roots, which are cheaper together."""
    pools = [_Front([], set(), [])]
    for root in roots:
        if not _is_worth_merging(root, len(pools[-1].own), 0):
            pools.append(_Front([], set(), []))
        pools[-1].own += root.own
        pools[-1].children += root.children
    return pools


def remainder_graph(products: SparseProducts, prior: sparse.csr_array) -> sparse.csr_array:
    """True wherever the remainder T can be other than zero, whatever Σ is. `prior` is `Pattern.later_prior`."""
    plan = products.plan
    levels = _ones(block_diagonal([np.ones((stage.nodes, stage.size, stage.size)) for stage in plan.later_stages]))
    graph = levels @ (_ones(products.later) + _ones(prior)) @ levels
    if plan.eliminated:
        border = _ones(products.border)
        shape = (plan.stages[0].nodes, border.shape[1])
        by_level = sparse.csr_array((border.data, border.indices, border.indptr[:: plan.stages[0].size]), shape)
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
