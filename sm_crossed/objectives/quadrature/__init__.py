"""Adaptive Gauss-Hermite quadrature, for generalised models with one grouping factor."""

from .accuracy import better_points, biased_terms, is_unsettled, runs_on
from .clusters import MOST_EFFECTS, quadrature_applies
from .objective import QuadratureDeviance

__all__ = [
    "MOST_EFFECTS",
    "QuadratureDeviance",
    "better_points",
    "biased_terms",
    "is_unsettled",
    "quadrature_applies",
    "runs_on",
]
