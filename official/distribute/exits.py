"""The two ways out of a process: `run_main` is the normal one, and `abandon` is for emergencies."""

import contextlib
import json
import os
import select
import shutil
import signal
import sys
import weakref
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any, NoReturn

from official import errors, files
from official.distribute.cluster import LAUNCHER_VARIABLE
from official.errors import RunError, Stopped

_SECONDS_TO_FINISH_SAVING = 2  # The launcher waits a little longer than this.
saves_under_way: weakref.WeakSet[futures.Future[Any]] = weakref.WeakSet()
launchers_folders: list[Path] = []  # The temporary ones, which it cannot remove if it is killed.


def run_main(main: Callable[[], int | None]) -> NoReturn:
    """Calls `main`, and exits with the status that it returns or with that of its error."""
    try:
        status = main()
    except KeyboardInterrupt:
        status = Stopped.status
    except RunError as error:
        if not error.already_shown:
            announce(error)
        status = error.status
    finally:
        _tidy_up_if_orphaned()
    sys.exit(status or 0)


def abandon(error: RunError) -> NoReturn:
    """Ends the process now, from any thread. A normal exit would wait for the lost peers."""
    if not error.already_shown:
        announce(error)
    with contextlib.suppress(OSError, RuntimeError):
        futures.wait(saves_under_way, _SECONDS_TO_FINISH_SAVING)
        sys.stdout.flush()
    _tidy_up_if_orphaned()
    os._exit(error.status)


def _tidy_up_if_orphaned() -> None:
    """The launcher writes nothing to a worker's input, so that is ready only once it has ended."""
    if launchers_folders and select.select([0], [], [], 0)[0]:
        for folder in launchers_folders:
            if folder.name.startswith(files.TEMPORARY):  # A variable names one, so check.
                shutil.rmtree(folder, ignore_errors=True)


def announce(error: RunError) -> None:
    """Shows `error`. Of the local launcher's workers only the first is heard, through it."""
    if folder := os.environ.get(LAUNCHER_VARIABLE):
        try:
            with _error_file(folder).open("x") as file:
                json.dump(errors.to_json(error), file)
            return
        except FileExistsError:
            return
        except OSError:
            pass  # The disk may be full, so say it directly.
    text = str(error) if isinstance(error, Stopped) else f"Error: {error}"
    with contextlib.suppress(OSError):
        os.write(2, errors.printable(f"{text}\n").encode())


def first_announced(folder: str) -> RunError | None:
    """For the local launcher: the error that a worker has left in its folder."""
    try:
        return errors.from_json(json.loads(_error_file(folder).read_text()))
    except (FileNotFoundError, ValueError):
        return None


def ask_launcher_to_wait() -> None:
    """The local launcher would else end this worker soon after another one has failed."""
    if folder := os.environ.get(LAUNCHER_VARIABLE):
        with contextlib.suppress(OSError):
            Path(folder, f"{os.getpid()}.saving").touch()


def saving_workers(folder: str) -> list[int]:
    """For the local launcher: the process ids of the workers that have asked it to wait."""
    return [int(path.stem) for path in Path(folder).glob("*.saving")]


def stop_signals() -> list[signal.Signals]:
    """Those that ask a run to save and stop. A closed terminal does, unless `nohup` is in force."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


def interrupt_on_stop_signals() -> None:
    """From now on, each of them raises `KeyboardInterrupt`, as Ctrl-C does."""
    for number in set(stop_signals()) - {signal.SIGINT}:
        signal.signal(number, signal.default_int_handler)


def _error_file(folder: str) -> Path:
    return Path(folder, "error.json")
