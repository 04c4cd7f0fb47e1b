"""A run's folder: its name, its lock, and the links that someone may have left in it."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from official import files
from official.errors import UserError
from official.run.checkpoints import Checkpoints

log = logging.getLogger(__name__)

# What each mode writes into, besides `EARLIER`. Any other output replaces a link of its name.
_WRITTEN_INTO = {
    "train": (".lock", "metrics.jsonl", "checkpoints", "tensorboard"),
    "eval": (".lock",),
    "predict": ("predictions",),
}


def new_name(model: str) -> Path:
    return Path(f"runs/{model}-{files.time_stamp()}")


def refuse_links_out(folder: Path, mode: str) -> None:
    """A folder from someone else must not lead us to change, or to copy, what lies outside it."""
    for name in (*_WRITTEN_INTO.get(mode, ()), files.EARLIER):
        entry = folder / name
        # Even a link to a folder inside is refused there, since that may hold further links.
        below = (path for path in entry.rglob("*") if path.is_symlink() and os.path.isdir(path))
        if link := entry if files.leads_out(entry, folder) else next(below, None):
            raise UserError(
                f"{link} links to {os.path.realpath(link)}, and would be written into.",
                advice="Remove the link, or give --follow_links if you trust it.",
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
                f"Another run is writing to {folder}.",
                advice="Wait for it, or use another --model_dir.",
            ) from None
        except OSError:
            log.warning(f"The file system of {folder} has no locks. Run one job in it at a time.")
        checkpoints = Checkpoints(folder).folder
        if not files.leads_out(checkpoints, folder):  # The lock does not reach there.
            files.remove_partials(checkpoints)
        yield
