"""Adaptive Gauss-Hermite quadrature, for generalised models with one grouping factor."""

from .accuracy import better_points, biased_terms
from .clusters import quadrature_applies
from .objective import QuadratureDeviance

__all__ = ["QuadratureDeviance", "better_points", "biased_terms", "quadrature_applies"]
