"""The former home of `Summation`."""

from ..sparse_products import Summation

__all__ = ["Summation"]
