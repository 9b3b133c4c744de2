"""The array types that the package passes around, and the decorator for its frozen records."""

from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

from numpy.typing import NDArray

Floats = NDArray[Any]
Indices = NDArray[Any]
Mask = NDArray[Any]
T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """Records hold arrays, and compare by identity. A generated `__repr__` would hide a displayed result's own."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)
