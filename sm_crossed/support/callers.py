"""Find the caller's own code on the stack."""

import sys
from collections.abc import Iterator
from types import FrameType

_PASSED_OVER = ("sm_crossed", "statsmodels", "functools")


def outside_frames() -> Iterator[tuple[int, FrameType]]:
    """From the nearest, each with its depth as `warnings.warn` counts it."""
    frame: FrameType | None = sys._getframe()
    depth = 0
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PASSED_OVER:
            yield depth, frame
        frame, depth = frame.f_back, depth + 1
