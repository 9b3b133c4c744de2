"""The stated limits on a model's size. Each is checked before the work that it guards."""

import numpy as np

from .errors import LimitError

FORMULA_CHARACTERS = 50_000
FORMULA_NESTING = 40
FORMULA_TERMS = 5_000
TERM_VARIABLES = 12
FIXED_COLUMNS = 5_000
RANDOM_COLUMNS = 200
COVARIANCE_PARAMETERS = 2_000


def require_at_most(count: float, limit: int, subject: str, unit: str, advice: str = "") -> None:
    if count > limit:
        raise LimitError(f"{subject} has {count:,.0f} {unit}, and the limit is {limit:,}. {advice}".strip())


def require_memory(numbers: float, cause: str) -> None:
    """Refuse work that needs so many floating-point numbers at once, unless they fit."""
    size = 8 * numbers
    if size < 5e7:
        return
    import psutil  # Slow to import, and small models never get here.

    try:
        if size > psutil.virtual_memory().available:
            raise MemoryError
        np.empty(int(numbers))  # Reserves addresses without touching them, which meets any limit on the process.
    except MemoryError:
        raise LimitError(f"This model needs about {size / 1e9:,.1f} GB of memory, more than is free. {cause}") from None
