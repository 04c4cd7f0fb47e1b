"""A run's folder: its name and its lock."""

import contextlib
import fcntl
import logging
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from official import files
from official.errors import UserError
from official.outputs.checkpoints import Checkpoints

log = logging.getLogger(__name__)


def new_name(model: str) -> Path:
    """The random part keeps apart the runs of a sweep, which start in the same second."""
    return Path(f"runs/{model}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")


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
        for parent in (folder, Checkpoints(folder).folder):
            for left_by_a_crash in parent.glob(f"{files.PARTIAL}*"):
                left_by_a_crash.unlink()
        yield
