"""Adaptive Gauss-Hermite quadrature, for generalised models with one grouping factor."""

from .clusters import quadrature_applies
from .objective import QuadratureDeviance

__all__ = ["QuadratureDeviance", "quadrature_applies"]
