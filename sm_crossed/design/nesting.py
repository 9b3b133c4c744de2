"""Whether one grouping factor is nested in another."""

import numpy as np

from ..support.types import Indices


def enclosing(inner: Indices, count: int, outer: Indices) -> Indices | None:
    """The one `outer` code of each `inner` code, or None if some have several."""
    parents = np.zeros(count, dtype=outer.dtype)
    parents[inner] = outer
    # The first rows settle most crossed factors.
    nested = all((parents[inner[rows]] == outer[rows]).all() for rows in (slice(1000), slice(1000, None)))
    return parents if nested else None
