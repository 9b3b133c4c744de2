"""Small data take no short cuts by themselves. This is the one place that knows how to force or forbid them."""

from contextlib import contextmanager

import numpy as np
import pytest

from sm_crossed.support import costs

# A threshold, with its values for the fast path and for the plain one.
THRESHOLDS = [
    (costs, "LEAST_ROWS_TO_MERGE", 0, np.inf),
    (costs, "MOST_ROWS_LEFT", 1, 0),
    (costs, "LEAST_NUMBERS_TO_MERGE", 0, np.inf),
    (costs, "LEAST_SURPLUS", -2, np.inf),
    (costs, "MOST_TABLED_VISITS", np.inf, 0),
    (costs, "MANY_BLOCKS", 1, np.inf),
    (costs, "LARGEST_BATCH", 250, 1),
]


@contextmanager
def paths(fast):
    with pytest.MonkeyPatch.context() as patch:
        for module, name, when_fast, when_plain in THRESHOLDS:
            patch.setattr(module, name, when_fast if fast else when_plain)
        yield
