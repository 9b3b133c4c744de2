"""Objects to plain data and back, and the pickle that holds those.

Plain data are Python's built-in types and NumPy arrays of numbers or times. Any other object becomes a dict of its
parts, with its kind under the key `KIND`. One that is reached twice is written once, and is one object when it is read.
"""

import gzip
import os
import pickle
import shutil
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, date, time, timedelta
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from ..support import CrossedError
from .fields import NAME_KINDS, PACKAGE_KINDS, TABLE_KINDS

KIND = "(kind)"
KINDS = {kind.name: kind for kind in [*PACKAGE_KINDS, *TABLE_KINDS, *NAME_KINDS]}
_AS_THEY_ARE = {type(None), bool, int, float, complex, str, bytes, range, date, time, timedelta}
# Shorter arrays are not worth shrinking.
LONG = 100
_BUILT_IN: dict[str, Callable[..., Any]] = {
    "set": lambda items: frozenset(items),
    "dict": lambda items: dict(items),
    "column": lambda values: values[..., None],
    "integers": lambda values: values.astype(np.int64),
}
PROTOCOL = 5


class Writer:
    def __init__(self) -> None:
        # Each object is held too, so that no other takes over its id.
        self._written: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) in _AS_THEY_ARE or isinstance(value, np.generic):
            return value
        if id(value) not in self._written:
            self._written[id(value)] = (value, self._plain(value))
        return self._written[id(value)][1]

    def _plain(self, value: Any) -> Any:
        if isinstance(value, np.ma.MaskedArray | defaultdict):
            return value  # As a plain array or dict, one of the caller's constants would mean something else.
        if isinstance(value, np.ndarray) and value.dtype != object:
            return self._array(np.asarray(value))
        if type(value) in (list, tuple, set, frozenset):
            items = [self(item) for item in value]
            return type(value)(items) if isinstance(value, list | tuple) else {KIND: "set", "items": items}
        if isinstance(value, dict):
            if all(type(key) is str and key != KIND for key in value):
                return {key: self(item) for key, item in value.items()}
            return {KIND: "dict", "items": [(self(key), self(item)) for key, item in value.items()]}
        for kind in KINDS.values():
            if isinstance(value, kind.types):
                return {KIND: kind.name} | {name: self(part) for name, part in kind.parts(value).items()}
        if type(value).__module__.startswith("sm_crossed."):
            raise TypeError(f"The format has no kind for a {type(value).__name__}.")
        return value  # One of the caller's own labels, such as a Decimal, is left to pickle.

    def _array(self, array: np.ndarray) -> Any:
        if array.size < LONG:
            return array
        base = array.base
        is_column = isinstance(base, np.ndarray) and array.shape == (*base.shape, 1) and base.dtype == array.dtype
        if is_column and array.strides[:-1] == base.strides:  # type: ignore[union-attr]
            return {KIND: "column", "values": self(base)}
        if array.dtype == np.int64:
            narrow = np.min_scalar_type(-max(int(array.max()) + 1, -int(array.min())))
            return {KIND: "integers", "values": array.astype(narrow)}
        return array


class Reader:
    def __init__(self) -> None:
        self._read: dict[int, Any] = {}

    def __call__(self, saved: Any) -> Any:
        if type(saved) in (list, tuple):
            return type(saved)(map(self, saved))
        if type(saved) is not dict:
            return saved
        if id(saved) not in self._read:
            parts = {name: self(part) for name, part in saved.items() if name != KIND}
            self._read[id(saved)] = built(saved[KIND], **parts) if KIND in saved else parts
        return self._read[id(saved)]


def built(kind: str, /, **parts: Any) -> Any:
    """Today's object, from the names that saved files have for its kind and its parts."""
    if kind in _BUILT_IN:
        return _BUILT_IN[kind](**parts)
    if kind not in KINDS:
        raise CrossedError(f"This file holds a {kind}, from a later release. Upgrade sm_crossed to open it.")
    return KINDS[kind].build(**parts)


def write(value: Any, target: Any) -> None:
    """To a path or an open file. An existing file is replaced only once the new one is complete."""
    if hasattr(target, "write"):
        pickle.dump(value, target, PROTOCOL)
        return
    content = pickle.dumps(value, PROTOCOL)
    if os.fsdecode(target).endswith(".gz"):
        content = gzip.compress(content)
    path = Path(os.fsdecode(target))
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        path.write_bytes(content)
        return
    try:
        _replace(path.resolve(), content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _replace(path: Path, content: bytes) -> None:
    if path.exists():
        path.open("ab").close()  # Renaming would overwrite a file that is read-only.
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class _Unpickler(pickle.Unpickler):
    """Format 1 held pytz's zones under pandas 2, and pandas 3 does not install pytz."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("pytz", "_p"):
            return lambda zone, *_: ZoneInfo(zone)
        if (module, name) == ("pytz", "_UTC"):
            return lambda: UTC
        return super().find_class(module, name)


def read(source: Any) -> Any:
    """From a path or an open file."""
    if not hasattr(source, "read"):
        path = os.fsdecode(source)
        with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
            return read(file)
    try:
        return _Unpickler(source).load()
    except (pickle.UnpicklingError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        name = getattr(source, "name", "The file")
        raise CrossedError(f"{name} is cut short or damaged, or is not a saved fit: {error}.") from error
