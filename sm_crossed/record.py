"""The decorator for the package's frozen records."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """Records hold arrays, and compare by identity. Making `__eq__` and `__repr__` would also slow the import."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)
