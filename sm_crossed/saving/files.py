"""Write and read the pickle that holds a record."""

import gzip
import os
import pickle
import shutil
import uuid
import zlib
from datetime import UTC
from pathlib import Path
from typing import IO, Any
from zoneinfo import ZoneInfo

from ..support.errors import CrossedError

PROTOCOL = 5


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
    if hasattr(source, "read"):
        return _unpickled(source, getattr(source, "name", "The file"))
    path = os.fsdecode(source)
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        return _unpickled(file, path)  # type: ignore[arg-type]


def _unpickled(file: IO[bytes], name: object) -> Any:
    try:
        return _Unpickler(file).load()
    except (pickle.UnpicklingError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise CrossedError(f"{name} is cut short or damaged, or is not a saved fit: {error}.") from error
