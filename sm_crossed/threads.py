"""Keep BLAS on one thread for small problems, where waking its threads costs more than they save."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limit = ExitStack()
_users = 0


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def one_thread(wanted: bool = True) -> Iterator[None]:
    """The limit is the whole process's, so the last of several overlapping users restores it."""
    global _users
    with _lock:
        if wanted and not _users:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _users += wanted
    try:
        yield
    finally:
        with _lock:
            _users -= wanted
            if not _users:
                _limit.close()
