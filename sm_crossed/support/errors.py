"""The package's errors and warnings."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

from statsmodels.tools import sm_exceptions


class CrossedError(ValueError):
    """A fault in the caller's formula, data or request."""


class FormulaError(CrossedError):
    """The formula cannot be read or evaluated."""


class DataError(CrossedError):
    """The data cannot support the model."""


class LimitError(CrossedError):
    """The model is past a stated limit on size."""


class CrossedWarning(UserWarning):
    """The base of the package's warnings."""


class SingularFitWarning(CrossedWarning):
    """A random-effects covariance matrix was estimated on its boundary."""


class ConvergenceWarning(CrossedWarning, sm_exceptions.ConvergenceWarning):
    """The optimiser stopped without a certificate of an optimum."""


class DataWarning(CrossedWarning):
    """The data can be fitted, but may not be what was meant."""


class IdentifiabilityWarning(CrossedWarning):
    """The data cannot determine a coefficient, a variance or a prediction."""


class Note(NamedTuple):
    """A warning that has not been issued yet. With no `category`, it is only a remark for the summary."""

    message: str
    category: type[Warning] | None = None


_notes: ContextVar[list[Note] | None] = ContextVar("notes", default=None)
_PASSED_OVER = ("sm_crossed", "statsmodels", "functools")


@contextmanager
def collected_notes() -> Iterator[list[Note]]:
    """Gather this thread's calls of `warn` in a list. Python's own filters, which all threads share, are untouched."""
    notes: list[Note] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def issue(notes: Iterable[Note]) -> None:
    for note in notes:
        if note.category:
            warn(note.message, note.category)


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning that points at the caller's own line, however deep in the package it arises."""
    notes = _notes.get()
    if notes is not None:
        notes.append(Note(message, category))
        return
    depth, _ = next(outside_frames(), (1, None))
    warnings.warn(message, category, stacklevel=depth)


def outside_frames() -> Iterator[tuple[int, FrameType]]:
    """The caller's own frames on the stack, from the nearest, each with its depth as `warnings.warn` counts it."""
    frame: FrameType | None = sys._getframe()
    depth = 0
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PASSED_OVER:
            yield depth, frame
        frame, depth = frame.f_back, depth + 1
