"""How a worker leaves: its last message, and the way out when collectives can no longer finish."""

import contextlib
import os
import signal
import sys
import weakref
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any, NoReturn

from official.distribute.cluster import LAUNCHER_VARIABLE
from official.errors import RunError, Stopped, printable

_SECONDS_TO_FINISH_SAVING = 2  # The launcher waits a little longer than this.
saves_under_way: weakref.WeakSet[futures.Future[Any]] = weakref.WeakSet()


def stop_signals() -> list[signal.Signals]:
    """Those that ask a run to save and stop. A closed terminal does, unless `nohup` is in force."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


def announce(error: RunError) -> None:
    """Shows `error`. Of the local launcher's workers only the first is heard, through it."""
    text = str(error) if isinstance(error, Stopped) else f"Error: {error}"
    if folder := os.environ.get(LAUNCHER_VARIABLE):
        try:
            with last_words_file(folder).open("x") as file:
                file.write(printable(f"{error.status} {error}"))
            return
        except FileExistsError:
            return
        except OSError:
            pass  # The disk may be full, so say it directly.
    with contextlib.suppress(OSError):
        os.write(2, printable(f"{text}\n").encode())


def run_tool(main: Callable[[], int]) -> NoReturn:
    """Runs a command that has nothing to save, and exits with its status or that of its error."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(Stopped.status)
    except RunError as error:
        announce(error)
        sys.exit(error.status)


def last_words_file(folder: str) -> Path:
    return Path(folder, "last-words")


def abandon(error: RunError) -> NoReturn:
    """Ends the process now, from any thread. A normal exit would wait for the lost peers."""
    announce(error)
    with contextlib.suppress(OSError, RuntimeError):
        futures.wait(saves_under_way, _SECONDS_TO_FINISH_SAVING)
        sys.stdout.flush()
    os._exit(error.status)
