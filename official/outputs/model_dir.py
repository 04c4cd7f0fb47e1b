"""A run's folder: its name, its lock, and the links that someone may have left in it."""

import contextlib
import fcntl
import itertools
import logging
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from official import files
from official.errors import UserError
from official.outputs.checkpoints import Checkpoints

log = logging.getLogger(__name__)

# These are written into, or copied from. Any other output replaces a link of its name.
_WRITTEN_THROUGH = (
    ".lock",
    "metrics.jsonl",
    "checkpoints",
    "tensorboard",
    "predictions",
    files.EARLIER,
)


def new_name(model: str) -> Path:
    """The random part keeps apart the runs of a sweep, which start in the same second."""
    return Path(f"runs/{model}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")


def refuse_links_out(folder: Path) -> None:
    """A folder from someone else must not lead us to change, or to copy, what lies outside it."""
    inside = os.path.realpath(folder)
    for entry in (folder / name for name in _WRITTEN_THROUGH):
        for path in itertools.chain([entry], entry.rglob("*")):
            if os.path.islink(path) and not Path(os.path.realpath(path)).is_relative_to(inside):
                raise UserError(
                    f"{path} links to {os.path.realpath(path)}, outside {folder}. Remove the link, "
                    "or give --follow_links if you trust it."
                )


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes `folder` and keeps other runs from writing to it. The lock dies with the process."""
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"Another run is writing to {folder}. Wait for it, or use another --model_dir."
            ) from None
        except OSError:
            log.warning(f"The file system of {folder} has no locks. Run one job in it at a time.")
        files.remove_partials(folder)
        files.remove_partials(Checkpoints(folder).folder, is_locked=True)
        yield
