"""Keep BLAS's threads from costing more than they save, and long calls from blocking Ctrl-C.

Small problems run on one thread. In large ones the heavy products go to SciPy's BLAS. NumPy's wheel brings a second
one, whose idle threads would spin on the cores that the first needs, so that one stays on one thread.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

T = TypeVar("T")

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


def interruptibly(call: Callable[[], T]) -> T:
    """Wait for one long call into compiled code, which must release the GIL. After Ctrl-C it runs on unheeded."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.1)  # On Windows, a wait with no timeout does not hear Ctrl-C.
    return result.result()
