"""Adaptive Gauss-Hermite quadrature, for generalised models with one grouping factor."""

from .accuracy import biased_terms, is_unsettled
from .clusters import quadrature_applies
from .objective import QuadratureDeviance
from .refinement import check_quadrature, refine

__all__ = ["QuadratureDeviance", "biased_terms", "check_quadrature", "is_unsettled", "quadrature_applies", "refine"]
