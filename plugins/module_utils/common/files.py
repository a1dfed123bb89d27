"""Write files atomically, read versioned JSON, and take locks that work on shared filesystems."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .errors import MusterError


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o644) -> Iterator[IO[bytes]]:
    """Yield a new file that takes the place of `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{os.urandom(6).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as out:
            yield out
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomic(path: Path, text: str, mode: int = 0o644) -> None:
    with replacing(path, mode) as out:
        out.write(text.encode("utf-8", "surrogateescape"))


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path, default: Any = None) -> Any:
    """The file's value, or `default` if it is missing or was cut short by a power failure."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return default


def read_versioned(path: Path, newest: int) -> Any:
    """Like `read_json`, for a stored format that a later release may have changed."""
    value = read_json(path)
    if value is None:
        return None
    if not (isinstance(value, dict) and isinstance(value.get("format_version"), int)):
        raise MusterError(f"{path} has no format version, so Muster did not write it. Move it away.")
    if value["format_version"] > newest:
        raise MusterError(
            f"{path} has format version {value['format_version']}, and this Muster reads up to {newest}. "
            "Upgrade Muster."
        )
    return value


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold an exclusive lock, which NFS honours across nodes and the kernel drops if we die."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a") as handle:
        fcntl.flock(handle, fcntl.LOCK_EX)
        yield


def is_locked(path: Path) -> bool:
    try:
        with open(path) as handle:
            fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
