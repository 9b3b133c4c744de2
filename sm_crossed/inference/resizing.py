"""A fit's design with other numbers of levels, each new level a copy of an old one."""

from collections.abc import Mapping

import numpy as np

from ..algebra.plan import enclosing
from ..fit.fitted import Fit
from ..objectives.gaussian.problem import Problem
from ..support.arrays import Floats, Indices
from ..support.errors import CrossedError
from .refitting import sample_of


def resized(fit: Fit, levels: Mapping[str, int]) -> tuple[Problem, float]:
    """The problem, and its mean weight, when each new level repeats the rows of an old one."""
    sample = sample_of(fit)
    if any(term.codes.shape[1] > 1 for term in sample.effects):
        raise CrossedError("The levels cannot be changed in a model whose variance components have arbitrary columns.")
    for name, count in levels.items():
        if not isinstance(count, int | np.integer) or count < 2:
            raise CrossedError(f"The number of levels of {name!r} must be a whole number of at least 2, not {count!r}.")
        copied = sample.effects[[part.grouping for part in fit.recipe.parts].index(fit.recipe.grouping(name))]
        codes = {id(term.codes): term.codes[:, 0] for term in sample.effects}
        sample = sample.take(*_copy_levels(codes, id(copied.codes), count, sample.fixed @ fit.estimates.transform))
    if not (problem := sample.problem()):
        raise CrossedError("With so few levels, some of the model's effects cannot be estimated.")
    return problem, 1.0 if sample.weights is None else sample.weights.mean()


def _copy_levels(codes: dict[int, Indices], key: int, count: int, fixed: Floats) -> tuple[Indices, dict[int, Indices]]:
    """The rows to repeat, and every factor's new codes. A factor nested in the copied one gets new levels too."""
    own, sizes = codes[key], np.bincount(codes[key])
    nested = {k for k, values in codes.items() if enclosing(values, values.max() + 1, own) is not None}
    # Sorting the levels by what they were given lets an even spacing keep the conditions and lists in balance.
    # The cosines are only arbitrary weights, which give each condition, and each crossed level, a number of its own.
    condition = fixed @ np.cos(np.arange(fixed.shape[1]))
    partners = sum((np.cos(values + 1.0) for k, values in codes.items() if k not in nested), np.zeros(len(own)))
    order = np.lexsort([(np.bincount(own, kind) / sizes).round(9) for kind in (condition * partners, condition)])
    sources = order[((np.arange(count) + 0.5) * len(sizes) / count).astype(int)]
    copy = np.repeat(np.arange(count), sizes[sources])
    starts, new_starts = np.cumsum(sizes) - sizes, np.cumsum(sizes[sources]) - sizes[sources]
    rows = np.argsort(own, kind="stable")[np.arange(len(copy)) + (starts[sources] - new_starts)[copy]]
    renumbered = {k: values[rows] + (k in nested) * copy * (values.max() + 1) for k, values in codes.items()}
    return rows, {k: np.unique(values, return_inverse=True)[1] for k, values in renumbered.items()}
