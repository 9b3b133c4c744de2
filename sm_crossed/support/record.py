"""The decorator for the package's frozen records."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """Records hold arrays, and compare by identity. A generated `__repr__` would hide a displayed result's own."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)
