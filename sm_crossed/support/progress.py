"""A progress bar for work that turns out long, on a terminal or in a notebook."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SECONDS_BEFORE_SHOWING = 2.0


@contextmanager
def progress(
    label: str, unit: str, total: int | None = None, wanted: bool = True, at_once: bool = False
) -> Iterator[Callable[..., object]]:
    """Gives a function to call after each `unit` of work. The bar shows after a delay, or `at_once`."""
    if not wanted:
        yield lambda count=1: None
        return
    from tqdm import tqdm  # Slow to import, and most fits show no bar.

    # A notebook's stream is not a terminal, but redraws a line as one does.
    hidden = False if "ipykernel" in sys.modules else None
    with tqdm(
        desc=label,
        total=total,
        unit=f" {unit}",
        delay=0 if at_once else SECONDS_BEFORE_SHOWING,
        leave=False,
        disable=hidden,
    ) as bar:
        yield bar.update
