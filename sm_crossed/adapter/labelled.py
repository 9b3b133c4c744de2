"""A dict of many small pandas objects, each made when it is first read. Making them all takes longer than a fit."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from ..support.types import Floats


class LabelledDict(dict[Hashable, Any]):
    """Holds bare arrays, and gives them with their labels. It is a `dict`, since pandas treats only those as tables."""

    def __init__(self) -> None:
        self._labellers: dict[Hashable, Callable[[Floats], Any]] = {}

    def add(self, keys: list[Any], arrays: Iterable[Floats], label: Callable[[Floats], Any]) -> None:
        self.update(zip(keys, arrays, strict=True))
        self._labellers.update(dict.fromkeys(keys, label))

    def __getitem__(self, key: Hashable) -> Any:
        value = super().__getitem__(key)
        label = self._labellers.pop(key, None)
        if label and isinstance(value, np.ndarray):
            value = self[key] = label(value.copy())
        return value

    def __iter__(self) -> Iterator[Hashable]:
        """Having its own makes `dict(self)`, `copy` and `|` read through `__getitem__`."""
        return super().__iter__()

    # These of `Mapping` read through `__getitem__` too, which dict's own do not.
    get: Any = Mapping.get
    items: Any = Mapping.items
    values: Any = Mapping.values
    setdefault: Any = MutableMapping.setdefault

    def pop(self, key: Hashable, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def popitem(self) -> tuple[Hashable, Any]:
        self.get(next(reversed(self), None))
        return super().popitem()

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
