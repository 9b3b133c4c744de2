"""Keep BLAS's threads from costing more than they save.

Small problems run on one thread. In large ones the heavy products go to SciPy's BLAS. NumPy's wheel brings a second
one, whose idle threads would spin on the cores that the first needs, so that one stays on one thread.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_users: Counter[str] = Counter()
_before: dict[str, int] = {}


def is_numpys_own(library: str) -> bool:
    """Whether a library came in NumPy's wheel, which puts it inside the package or in `numpy.libs` beside it."""
    package = Path(np.__file__).resolve().parent
    folders = Path(library).resolve().parents
    return package in folders or package.with_name("numpy.libs") in folders


@cache
def _libraries(only_numpys: bool) -> list[Any]:
    found = ThreadpoolController().select(user_api="blas").lib_controllers
    return [library for library in found if not only_numpys or is_numpys_own(library.filepath)]


@contextmanager
def limited_threads(large: bool = False) -> Iterator[None]:
    """The limits are the whole process's, so the last of several overlapping users restores them."""
    libraries = {library.filepath: library for library in _libraries(large)}
    with _lock:
        for path, library in libraries.items():
            if not _users[path]:
                _before[path] = library.get_num_threads()
                library.set_num_threads(1)
            _users[path] += 1
    try:
        yield
    finally:
        with _lock:
            for path, library in libraries.items():
                _users[path] -= 1
                if not _users[path]:
                    library.set_num_threads(_before[path])
