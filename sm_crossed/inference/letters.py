"""A compact letter display, by Piepho's (2004) steps of inserting and absorbing."""

from itertools import combinations, compress
from string import ascii_letters

import numpy as np

from ..support.errors import LimitError
from ..support.types import Floats, Mask


def compact_letters(means: Floats, differ: Mask) -> list[str]:
    """Each mean's letters, with "a" for the lowest. `differ` marks the significant pairs, in the order of `pairs`."""
    ranks = np.argsort(np.argsort(means, kind="stable"))
    groups = {frozenset(ranks[~np.isnan(means)].tolist())}
    for pair in sorted(map(sorted, compress(combinations(ranks.tolist(), 2), differ))):
        split = {group for group in groups if group.issuperset(pair)}
        groups -= split
        halves = {group - {rank} for group in split for rank in pair}
        groups |= {half for half in halves if not any(half < other for other in groups | halves)}
        if len(groups) > 20 * len(ascii_letters):
            break
    if len(groups) > len(ascii_letters):
        raise LimitError(f"These means need more than {len(ascii_letters)} letters. Use pairs(), or fewer with at=.")
    lettered = list(zip(ascii_letters, sorted(groups, key=sorted), strict=False))
    return ["".join(letter for letter, group in lettered if rank in group) for rank in ranks]
