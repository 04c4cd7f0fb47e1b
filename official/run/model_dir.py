"""A run's folder: its name, its lock, and the links that someone may have left in it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from official import files
from official.errors import UserError
from official.run.checkpoints import Checkpoints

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
    """Keeps other runs from writing to `folder`, and clears away what a crash has left there."""
    with files.locked(folder):
        checkpoints = Checkpoints(folder).folder
        if not files.leads_out(checkpoints, folder):  # The lock does not reach there.
            files.remove_partials(checkpoints)
        yield
