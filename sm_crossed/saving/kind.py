"""How one kind of object is taken apart for a saved record, and put together again."""

from collections.abc import Callable
from typing import Any, NamedTuple

Parts = dict[str, Any]


class Kind(NamedTuple):
    """`build` takes the `parts` of an object as keywords. Saved files hold the `name`, so it must never change.

    `fields` names the parts if they are just attributes.
    """

    name: str
    types: type | tuple[type, ...]
    parts: Callable[[Any], Parts]
    build: Callable[..., Any]
    fields: tuple[str, ...] = ()


def by_fields(cls: type, fields: str, build: Callable[..., Any] | None = None, name: str = "") -> Kind:
    """A kind whose parts are the attributes in `fields`, with spaces between them."""
    listed = tuple(fields.split())

    def parts(value: Any) -> Parts:
        return {field: getattr(value, field) for field in listed}

    return Kind(name or cls.__name__, cls, parts, build or cls, listed)
