"""What many refits share: other selections of a fit's rows, and running in parallel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..algebra.pattern import RandomEffects, build_pattern, plan_for
from ..covariance import Unstructured
from ..fit.fitted import Fit
from ..fit.solve import effects_of, is_threaded
from ..objectives.gaussian.problem import Problem, build_problem
from ..support.arrays import Floats, Indices
from ..support.basis import orthonormalise
from ..support.errors import ConvergenceWarning, warn
from ..support.progress import progress
from ..support.record import record
from ..support.threads import limited_threads


@record
class Sample:
    """A model's predictors as bare arrays, which a worker process can be sent."""

    fixed: Floats
    effects: list[RandomEffects]
    weights: Floats | None

    def take(self, rows: Indices, codes: dict[int, Indices] | None = None) -> "Sample":
        """`codes` gives the chosen rows new levels, by the `id` of the codes that they replace."""
        new = {
            id(term.codes): term.codes[rows] if codes is None else codes[id(term.codes)][:, None]
            for term in self.effects
        }
        effects = [
            RandomEffects(t.factor, new[id(t.codes)], new[id(t.codes)].max() + 1, t.values[rows], t.structure)
            for t in self.effects
        ]
        return Sample(self.fixed[rows], effects, None if self.weights is None else self.weights[rows])

    def problem(self) -> Problem | None:
        """None if these rows leave some column undetermined."""
        roots = None if self.weights is None else np.sqrt(self.weights / self.weights.mean())
        basis = orthonormalise(self.fixed, roots)
        effects = [
            replace(t, basis=orthonormalise(t.values, roots)) if isinstance(t.structure, Unstructured) else t
            for t in self.effects
        ]
        lost = any(t.basis.null_space.size if t.basis else not t.values.any(axis=0).all() for t in effects)
        return (
            None
            if lost or basis.null_space.size
            else build_problem(build_pattern(plan_for(effects), effects, roots), basis, roots)
        )


def sample_of(fit: Fit) -> Sample:
    return Sample(fit.design.fixed, effects_of(fit.design), fit.design.weights)


def in_parallel(
    work: Callable[[Any], Floats], items: Sequence[Any], problem: Problem, n_jobs: int | None, label: str
) -> Floats:
    """Apply `work` to batches of `items`, and stack its rows. The batches are the same for any `n_jobs`."""
    import joblib  # Slow to import, and not needed for a fit.

    size, threads = problem.batch_size, is_threaded(problem.pattern.plan)
    tasks = (
        joblib.delayed(_with_threads)(work, items[start : start + size], threads)
        for start in range(0, len(items), size)
    )
    results = []
    with progress(label, "fits", len(items)) as advance:
        for result in joblib.Parallel(n_jobs, return_as="generator")(tasks):
            results.append(result)
            advance(len(result))
    return np.concatenate(results)


def _with_threads(work: Callable[[Any], Floats], items: Any, large: bool) -> Floats:
    with limited_threads(large):
        return work(items)


def report_failures(failed: int, total: int) -> None:
    if failed:
        warn(f"{failed:,} of {total:,} refits did not converge, and are left out.", ConvergenceWarning)
