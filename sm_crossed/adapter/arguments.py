"""The arguments of stock's `fit`: each is honoured, or changes nothing about the model, or is refused."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from statsmodels.regression.mixed_linear_model import MixedLMParams

from ..design.assembly import Design
from ..design.random_part import RandomPart
from ..optimise.trust_region import MOST_STEPS
from ..support.errors import CrossedError
from .layout import Layout

_OPTIMISER_OPTIONS = {"gtol", "maxiter", "eps", "maxcor", "ftol", "tol", "disp", "maxls"}


_ADVICE = {
    "reml": " Write .fit(reml=False) for ML.",
    "family": " For a generalised model, use smc.mixedglm.",
    "residual": " It is an argument of smc.mixedlm. In a generalised model, use a random term, such as ar1().",
    "weights": " Give it to smc.mixedlm.",
    "offset": " Give it to smc.mixedlm.",
}


def refuse_unknown(function: str, names: Iterable[str]) -> None:
    for name in names:
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}.{_ADVICE.get(name.lower(), '')}")


def most_steps_of(options: dict[str, Any]) -> int:
    refuse_unknown("fit", sorted(set(options) - _OPTIMISER_OPTIONS))
    return MOST_STEPS if options.get("maxiter") is None else int(options["maxiter"])


def check_start(layout: Layout, width: int, start: Any, has_others: bool) -> bool:
    """Whether the start has covariances, which `free` would hold at those values.

    A model that `has_others` has parameters beyond stock's, which are counted only once it is fitted.
    """
    if start is None or (has_others and np.ndim(start) == 1):
        return False
    if isinstance(start, MixedLMParams):
        return bool(np.tril(start.cov_re, -1).any())
    count = len(layout.entries)
    if np.ndim(start) != 1 or len(start) not in (count, width + count):
        raise CrossedError(f"start_params must have {count} or {width + count} values. For ML, write fit(reml=False).")
    values = np.asarray(start)[-count:]
    return any(value and entry.row != entry.column for entry, value in zip(layout.entries, values, strict=True))


def with_free_pattern(design: Design, layout: Layout, free: MixedLMParams | None, starts_correlated: bool) -> Design:
    """The design that stock's `free` asks for. A zero in it holds a parameter at its start."""
    if free is None:
        return design
    pattern = np.asarray(free.cov_re) != 0
    size = len(layout.re_names)
    holds_only_cov_re = np.all(free.fe_params) and np.all(free.vcomp)
    if holds_only_cov_re and pattern.shape == (size, size) and not design.recipe.formula.random:
        if pattern[np.tril_indices(size)].all():
            return design
        if np.array_equal(np.tril(pattern), np.eye(size)) and not starts_correlated:
            return uncorrelated(design)
    raise NotImplementedError(
        "free may only hold all the covariances of re_formula at zero. For other patterns, write the terms with bars, "
        "as in (1 + x | g) + (0 + z | g), and hold a fixed effect with offset()."
    )


def without_correlations(part: RandomPart) -> RandomPart:
    return replace(part, structure="diag", term=part.term and replace(part.term, structure="diag"))


def uncorrelated(design: Design) -> Design:
    parts = map(without_correlations, design.recipe.parts)
    return design.with_parts(list(zip(parts, design.parts, strict=True)))
