"""The flags that apply to every reader of a data folder, ours or a task's own.

A command sets them around `Task.load_data`, so a task need not pass them on.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Sequence

NO_COLUMN = "none"  # As --group_by or --split_column: no column of a table has that meaning.


@dataclasses.dataclass(frozen=True)
class FolderFlags:
    """`ImageFileFlags` explains the fields."""

    ignore_files: Sequence[str] = ()
    group_by: str | None = None
    split_column: str | None = None
    convert_images: bool = False


_current = contextvars.ContextVar[FolderFlags | None]("folder_flags", default=None)


@contextlib.contextmanager
def using(flags: FolderFlags) -> Iterator[None]:
    token = _current.set(flags)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> FolderFlags:
    return _current.get() or FolderFlags()
