"""How a worker leaves: its last message, and the way out when collectives can no longer finish."""

import contextlib
import os
import sys
from pathlib import Path
from typing import NoReturn

from official.distribute.cluster import LAUNCHER_VARIABLE
from official.errors import RunError, Stopped


def announce(error: RunError) -> None:
    """Shows `error`. Of the local launcher's workers only the first is heard, through it."""
    text = str(error) if isinstance(error, Stopped) else f"Error: {error}"
    if folder := os.environ.get(LAUNCHER_VARIABLE):
        try:
            with last_words_file(folder).open("x") as file:
                file.write(f"{error.status} {error}")
            return
        except FileExistsError:
            return
        except OSError:
            pass  # The disk may be full, so say it directly.
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


def last_words_file(folder: str) -> Path:
    return Path(folder, "last-words")


def abandon(error: RunError) -> NoReturn:
    """Ends the process now, from any thread. A normal exit would wait for the lost peers."""
    announce(error)
    with contextlib.suppress(OSError, RuntimeError):
        sys.stdout.flush()
    os._exit(error.status)
