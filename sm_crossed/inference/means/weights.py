"""The weights of contrasts among one family of means: by a name such as "poly", or as the user gives them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import combinations, pairwise, product
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ...support import CrossedError, Floats, Indices, Mask, require_memory
from .grid import distinct

NAMES = ("pairwise", "consec", "control", "eff", "poly", "interaction")
DEGREES = ("linear", "quadratic", "cubic", "quartic", "degree 5", "degree 6")


class Weights(NamedTuple):
    """`matrix` (contrasts × means) has a row for each of `names`."""

    names: list[Any]
    matrix: sparse.csr_array


def weights_for(levels: pd.Index, request: Any, sign: str, reverse: bool = False, control: Any = None) -> Weights:
    """`levels` labels the family's means. `sign` stands between the two sides in a contrast's name."""
    if control is not None and not (isinstance(request, str) and request == "control"):
        raise CrossedError("control= goes with contrast('control').")
    if isinstance(request, str) and request == "interaction":
        request = ["pairwise"] * levels.nlevels
    if isinstance(request, str):
        return _named(levels, request, sign, reverse, control)
    if isinstance(request, list | tuple) and request and all(isinstance(name, str) for name in request):
        return _interaction(levels, request, sign)
    return _given(levels, request)


def _named(levels: pd.Index, name: str, sign: str, reverse: bool = False, control: Any = None) -> Weights:
    count = len(levels)
    if name == "poly":
        if levels.nlevels > 1:
            raise CrossedError(f"'poly' is for one factor. Put the others of {list(levels.names)} in by=.")
        return _polynomials(count)
    rows = levels.tolist() if isinstance(levels, pd.MultiIndex) else zip(levels.tolist())
    labels = [" ".join(map(_label, levels.names, row)) for row in rows]
    if name == "eff":
        require_memory(4.0 * count**2, f"That is for the effects of {count:,} means. Choose some with at=.")
        return Weights([f"{label} {sign} mean" for label in labels], sparse.csr_array(np.eye(count) - 1 / count))
    if name == "pairwise":
        require_memory(1000.0 * count**2, f"That is for all pairs of {count:,} means. Choose some with at=.")
        pairs = [(i, j) for i in range(count) for j in range(i)] if reverse else list(combinations(range(count), 2))
    elif name == "consec":
        pairs = [(later, earlier) for earlier, later in pairwise(range(count))]
    elif name == "control":
        if control is not None and control not in levels.tolist():
            raise CrossedError(f"control must be one of {levels.tolist()}, not {control!r}.")
        place = 0 if control is None else levels.tolist().index(control)
        pairs = [(other, place) for other in range(count) if other != place]
    else:
        raise CrossedError(f"contrast() takes one of {list(NAMES)}, or weights such as {{'a - b': [1, -1]}}.")
    entries = np.tile([1.0, -1.0], len(pairs)), np.ravel(pairs).astype(int), 2 * np.arange(len(pairs) + 1)
    names = [f"{labels[first]} {sign} {labels[second]}" for first, second in pairs]
    return Weights(names, sparse.csr_array(entries, (len(pairs), count)))


def _label(column: Any, level: Any) -> str:
    if pd.isna(level):
        return "missing"
    if isinstance(level, float):
        return f"{column}={level:g}" if abs(level) < 1e5 else f"{column}={level:.15g}"
    return f"{column}={level}" if isinstance(level, int) and not isinstance(level, bool) else str(level)


def _polynomials(count: int) -> Weights:
    """Orthogonal polynomials on equally spaced points, in the smallest whole numbers, as the textbooks print them."""
    points = np.arange(count).astype(object)  # Python's integers keep Gram and Schmidt's steps exact.
    rows = [points**0]
    names = list(DEGREES[: count - 1])
    for _ in names:
        row = points * rows[-1]
        for earlier in rows:
            row = row * (earlier @ earlier) - earlier * (earlier @ row)
        rows.append(row // gcd(*row))
    return Weights(names, sparse.csr_array(np.array(rows, dtype=float)[1:]))


def _interaction(levels: pd.Index, names: Sequence[str], sign: str) -> Weights:
    """Products of a contrast for each factor. The first factor changes fastest, in both directions."""
    factors = [levels.get_level_values(place).unique() for place in range(levels.nlevels)]
    is_crossed = prod(map(len, factors)) == len(levels)
    if not is_crossed or len(factors) < 2 or len(names) != len(factors):
        raise CrossedError(
            "Interaction contrasts need the means of two or more crossed factors, as in emmeans(['a', 'b']), and "
            f"'interaction' or one kind of contrast for each. These means are of {list(levels.names)}."
        )
    parts = [_named(factor, name, sign) for factor, name in zip(factors, names, strict=True)]
    labels = product(*(part.names for part in parts[::-1]))
    joined = [" × ".join(f"({label})" for label in row[::-1]) for row in labels]
    matrices = [part.matrix.toarray() for part in parts[::-1]]
    require_memory(4.0 * prod(one.size for one in matrices), "That is for these contrasts: choose fewer with at=.")
    return Weights(joined, sparse.csr_array(reduce(np.kron, matrices)))


def joint_weights(levels: pd.Index, nests: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, sparse.csr_array]]:
    """Each main effect and interaction with its contrasts. A nested factor is compared within each of its parents."""
    require_memory(4.0 * len(levels) ** 2, "That is for these tests: choose fewer means with at=.")
    codes = {name: pd.factorize(levels.get_level_values(name), use_na_sentinel=False)[0] for name in levels.names}
    varying = [name for name in codes if codes[name].any()]
    parents = {name: set(nests.get(name, ())).intersection(varying) for name in varying}

    def cells(names: Iterable[str]) -> tuple[Indices, Indices]:
        return distinct((codes[name] for name in names), len(levels))

    # Each mean's share in an average over one factor: one over the number of its levels in that mean's parents.
    shares = {}
    for name in varying:
        _, within = cells(parents[name])
        firsts, _ = cells([name, *parents[name]])
        shares[name] = 1 / np.bincount(within[firsts])[within]

    for degree in range(1, len(varying) + 1):
        for term in combinations(varying, degree):
            outer = set().union(*(parents[name] for name in term))
            if outer <= set(term):
                average = prod((shares[name] for name in varying if name not in term), start=np.ones(len(levels)))
                compared = [codes[name] for name in term if name not in outer]
                _, within = cells(outer)
                rows = [average * _against_first(compared, within == cell) for cell in np.unique(within)]
                yield ":".join(term), sparse.csr_array(np.vstack(rows))


def _against_first(factors: Sequence[Indices], chosen: Mask) -> Floats:
    """Among the `chosen` means, the products (contrasts × means) of each factor's levels less its first."""
    rows = chosen[None].astype(float)
    for codes in factors:
        indicators = 1.0 * (np.unique(codes[chosen])[:, None] == codes)
        rows = ((indicators[1:] - indicators[0])[:, None] * rows).reshape(-1, len(chosen))
    return rows


def _given(levels: pd.Index, request: Any) -> Weights:
    """A dict or DataFrame of named contrasts, a matrix, or one contrast."""
    if isinstance(request, pd.DataFrame):
        by_column = not request.columns.isin(levels).all() and not isinstance(request.index, pd.RangeIndex)
        request = dict(request.items() if by_column and request.index.isin(levels).all() else request.iterrows())
    advice = f"A contrast needs one weight for each of the {len(levels)} means: {levels.tolist()}."
    try:
        if all(map(np.isscalar, request.values() if isinstance(request, Mapping) else request)):
            request = [request]
        named = request if isinstance(request, Mapping) else dict(enumerate(request))
        vectors = [_in_order(vector, levels) for vector in named.values()]
    except (TypeError, ValueError):
        raise CrossedError(advice) from None
    if any(vector.shape != (len(levels),) or not np.isfinite(vector).all() for vector in vectors):
        raise CrossedError(advice)
    return Weights(list(named), sparse.csr_array(np.array(vectors)))


def _in_order(weights: Any, levels: pd.Index) -> Floats:
    """Weights by level may leave out the zeros."""
    is_labelled = isinstance(weights, pd.Series) and not isinstance(weights.index, pd.RangeIndex)
    if not (is_labelled or isinstance(weights, Mapping)):
        return np.asarray(weights, dtype=float)
    weights = pd.Series(weights, dtype=float)
    if weights.empty or not weights.index.isin(levels).all():
        raise ValueError("unknown levels")
    return weights.reindex(levels, fill_value=0).to_numpy()
