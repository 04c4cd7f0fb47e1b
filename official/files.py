"""Writing files so that a crash or a full disk never leaves half of one."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from official.errors import UserError

__all__ = ["cache_folder"]

PARTIAL = ".partial-"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's refusal to write `path` into a message."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise UserError(
            f"Could not write {path}: {cause}. What was saved before is whole; "
            "make room or choose another folder, and run the command again."
        ) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once it is whole on disk."""
    partial = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            _sync(partial)
            partial.replace(path)
            with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
                _sync(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=2).encode() + b"\n")


def append_json(path: Path, value: Any) -> None:
    """Adds a line. A crash may cut that one short, but no other."""
    with writing(path), path.open("a") as file:
        file.write(json.dumps(value) + "\n")


def cache_folder() -> Path:
    """Where downloads and indexes are kept between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samestep"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
