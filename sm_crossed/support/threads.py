"""Keep BLAS's threads from costing more than they save.

Small problems run on one thread. In large ones the heavy products go to SciPy's BLAS. NumPy's wheel brings a second
one, whose idle threads would spin on the cores that the first needs, so that one stays on one thread.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()


def is_numpys_own(library: str) -> bool:
    """Whether a library came in NumPy's wheel, which puts it inside the package or in `numpy.libs` beside it."""
    package = Path(np.__file__).resolve().parent
    folders = Path(library).resolve().parents
    return package in folders or package.with_name("numpy.libs") in folders


@cache
def _libraries(only_numpys: bool) -> ThreadpoolController:
    found = ThreadpoolController().select(user_api="blas")
    paths = [library.filepath for library in found.lib_controllers]
    return found.select(filepath=[path for path in paths if not only_numpys or is_numpys_own(path)])


@contextmanager
def limited_threads(large: bool = False) -> Iterator[None]:
    """Each limit is lifted by the thread that set it, since threadpoolctl may ignore any other.

    Some libraries have one limit for the whole process. One that is at 1 already is therefore left alone: that may be
    another fit's limit, which this one would otherwise put back for good.
    """
    with ExitStack() as limits:
        with _lock:
            libraries = _libraries(large)
            threaded = [library.filepath for library in libraries.lib_controllers if library.num_threads != 1]
            if threaded:
                limits.enter_context(libraries.select(filepath=threaded).limit(limits=1))
        yield
