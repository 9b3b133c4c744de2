"""What many refits share: seeds, running in parallel, and the count of failures."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..fit.population import Seeds
from ..support.display import progress
from ..support.errors import ConvergenceWarning, CrossedError, warn

Seed = int | np.random.Generator | np.random.SeedSequence | None


def seeds_for(count: int, seed: Seed) -> Seeds:
    if not isinstance(count, int | np.integer) or count < 1:
        raise CrossedError(f"The number of simulations must be a positive whole number, not {count!r}.")
    try:
        entropy = np.random.default_rng(seed).integers(2**63, size=2)
    except (TypeError, ValueError):
        raise CrossedError(
            f"seed must be a whole number that is not negative, or a NumPy generator, not {seed!r}."
        ) from None
    return np.random.SeedSequence(entropy.tolist()).spawn(count)


def in_parallel(
    work: Callable[[Any], Any], items: Sequence[Any], batch_size: int, n_jobs: int | None, label: str
) -> list[Any]:
    """`work` gives one result for each of a batch of `items`. The batches are the same for any `n_jobs`."""
    import joblib  # Slow to import, and not needed for a fit.

    batches = (items[start : start + batch_size] for start in range(0, len(items), batch_size))
    backend, _ = joblib.parallel.get_active_backend()
    return_as = "generator"
    if not backend.supports_return_generator:
        # The multiprocessing backend gives its results all at once, and its plain pickle cannot send a fit's closures.
        return_as = "list"
        work = joblib.wrap_non_picklable_objects(work)
    results: list[Any] = []
    with progress(label, "fits", len(items)) as advance:
        for found in joblib.Parallel(n_jobs, return_as=return_as)(map(joblib.delayed(work), batches)):
            results.extend(found)
            advance(len(found))
    return results


def report_failures(failed: int, total: int) -> None:
    if failed:
        warn(f"{failed:,} of {total:,} refits did not converge, and are left out.", ConvergenceWarning)
