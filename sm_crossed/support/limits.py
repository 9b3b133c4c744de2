"""The stated limits on a model's size and memory, each checked before the work that it guards, and on threads."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from threadpoolctl import ThreadpoolController

from .errors import LimitError

FORMULA_CHARACTERS = 50_000
FORMULA_NESTING = 40
FORMULA_TERMS = 5_000
TERM_VARIABLES = 12
FIXED_COLUMNS = 5_000
RANDOM_COLUMNS = 200
SMOOTH_COLUMNS = 1_000
COVARIANCE_PARAMETERS = 2_000

# Fewer bytes than this are always assumed to be free.
LITTLE_MEMORY = 5e7
# For each version of Linux's control groups: its folder, its names for the limit and the use, and the prefix of its
# statistics.
_CONTROL_GROUPS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_lock = threading.Lock()


def require_at_most(count: float, limit: int, subject: str, unit: str, advice: str = "") -> None:
    if count > limit:
        raise LimitError(f"{subject} has {count:,.0f} {unit}, and the limit is {limit:,}. {advice}".strip())


def require_memory(numbers: float, cause: str) -> None:
    """Refuse work that needs so many floating-point numbers at once, unless they fit."""
    if not fits_in_memory(numbers):
        raise LimitError(f"This model needs about {8 * numbers / 1e9:,.1f} GB of memory, more than is free. {cause}")


def fits_in_memory(numbers: float) -> bool:
    """Whether the machine, the container and the process all have room for so many floating-point numbers."""
    size = 8 * numbers
    if size < LITTLE_MEMORY:
        return True
    import psutil  # Slow to import, and small models never get here.

    if size > min([psutil.virtual_memory().available, *room_in_containers()]):
        return False
    try:
        np.empty(int(numbers))  # Reserves addresses without touching them, which meets any limit on the process.
    except MemoryError:
        return False
    return True


def room_in_containers(root: Path = Path("/")) -> Iterator[int]:
    """The bytes left under each limit of the process's control groups, which psutil does not see."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        version = "memory" if "memory" in controllers.split(",") else controllers
        if version not in _CONTROL_GROUPS:
            continue
        top, limit_name, use_name, prefix = _CONTROL_GROUPS[version]
        own = Path(group.lstrip("/"))
        # An enclosing group's limit counts too, and a container sees its own group as the top one.
        for folder in (root / "sys/fs/cgroup" / top / part for part in (own, *own.parents)):
            limit = _read(folder / limit_name).strip()
            use = _read(folder / use_name).strip()
            if limit.isdigit() and use.isdigit():
                words = _read(folder / "memory.stat").split()
                statistics = dict(zip(words[::2], words[1::2], strict=False))
                # The kernel reclaims cached files before it refuses memory, whether or not they were read lately.
                cache = sum(int(statistics.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield int(limit) - int(use) + cache


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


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
    """Keep BLAS's threads from costing more than they save.

    Small problems run on one thread. In large ones the heavy products go to SciPy's BLAS. NumPy's wheel brings a second
    one, whose idle threads would spin on the cores that the first needs, so that one stays on one thread.

    Each limit is lifted by the thread that set it, since threadpoolctl may ignore any other.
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
