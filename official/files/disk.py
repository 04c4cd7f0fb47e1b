"""Writes and locks on a disk.

Everything is first written into a hidden folder beside its place, and renamed once it is on disk.
"""

import contextlib
import ctypes
import errno
import filecmp
import logging
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

try:
    import fcntl
except ImportError:
    raise SystemExit("Samestep needs Linux. On Windows, use WSL 2.") from None

from official.errors import UserError

log = logging.getLogger(__name__)

PARTIAL = ".partial-"
TEMPORARY = "samestep-"  # How the names of our temporary folders begin.
EARLIER = "earlier"  # The folder in which `publishing` keeps what it replaces.

_STAGING = f"{PARTIAL}{TEMPORARY}"
_SECONDS_TO_TAKE_A_LOCK = 60
_NO_ROOM = (None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # TensorFlow gives no number.
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # From Linux's headers.


class WriteError(UserError):
    """The disk is full, or a folder may not be written to."""


def temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    """One that only this user can enter."""
    return tempfile.TemporaryDirectory(prefix=TEMPORARY)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's refusal to write `path` into a message."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        place = Path(*(part for part in path.parts if not part.startswith(PARTIAL)))
        mend = "make room" if error.errno in _NO_ROOM else "fix that"
        raise WriteError(
            f"Could not write {place}: {cause}. What was saved before is whole; "
            f"{mend} or choose another folder, and run the command again."
        ) from None


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yields a folder to write into, whose files go to `folder` once all are whole on disk."""
    with _staging(folder) as staged:
        yield staged
        _move_files(staged, folder)


@contextlib.contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """As `staging`, but a file that is replaced by a different one is kept, under `EARLIER`."""
    with contextlib.ExitStack() as stack:
        with writing(folder):
            staged = stack.enter_context(_staging(folder))
        yield staged
        with writing(folder):
            _keep_earlier(staged, folder)
            _move_files(staged, folder)


@contextlib.contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yields a folder to write into, which takes the place of `folder` once it is whole on disk.

    Where the system cannot swap the two, the files are renamed one by one.
    """
    place = folder.resolve()
    is_movable = not os.path.ismount(place) and not Path.cwd().is_relative_to(place)
    may_swap = is_movable and (not place.exists() or os.access(place.parent, os.W_OK))
    with writing(folder), _staging(place.parent if may_swap else place) as hidden:
        staged = hidden / place.name
        staged.mkdir()
        yield staged
        if not (may_swap and _swap(staged, place)):
            _move_files(staged, place)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes `folder` and keeps other runs from writing to it. The lock dies with the process."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use(folder) from None
        except OSError:
            log.warning(f"The file system of {folder} has no locks. Run one job in it at a time.")
        yield


def in_use(folder: object) -> UserError:
    return UserError(
        f"Another run is writing to {folder}.", advice="Wait for it, or use another --model_dir."
    )


def append_bytes(path: Path, content: bytes) -> None:
    """Adds all of `content` to a file, or none of it."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("ab") as file:
                file.write(content)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(path, size)
            raise


def leads_out(path: str | Path, folder: Path) -> bool:
    """Whether `path` is a link to something outside `folder`."""
    if not os.path.islink(path):
        return False
    return not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def remove_partials(folder: Path) -> None:
    """Removes what a crash has left half written, in a folder that no one else is writing to."""
    for path in folder.glob(f"{PARTIAL}*"):
        with contextlib.suppress(OSError):
            (shutil.rmtree if path.is_dir() and not path.is_symlink() else os.unlink)(path)


def time_stamp() -> str:
    """The random part keeps apart what starts in the same second, as the runs of a sweep do."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Yields a new hidden folder. Its lock tells other processes that it is not abandoned."""
    folder.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder)
    staged = folder / Path(tempfile.mkdtemp(prefix=_STAGING, dir=folder)).name
    try:
        with _opened(staged) as descriptor:
            with contextlib.suppress(OSError):  # Without locks, none is ever taken for abandoned.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _remove_abandoned(folder: Path) -> None:
    for staged in folder.glob(f"{_STAGING}*/"):
        with contextlib.suppress(OSError), _opened(staged) as descriptor:
            if time.time() - os.fstat(descriptor).st_mtime > _SECONDS_TO_TAKE_A_LOCK:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(staged)  # It refuses a link.


def files_below(folder: Path) -> list[Path]:
    """Their paths from `folder`. The deepest come first, since the others may refer to them."""
    paths = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    return sorted((path.relative_to(folder) for path in paths), key=lambda path: -len(path.parts))


def _keep_earlier(staged: Path, folder: Path) -> None:
    kept = staged / EARLIER / time_stamp()
    for name in files_below(staged):
        earlier = folder / name
        if earlier.is_file() and not filecmp.cmp(earlier, staged / name, shallow=False):
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(earlier, kept / name, follow_symlinks=False)


def _move_files(staged: Path, folder: Path) -> None:
    """All that needs room on the disk is done before the first file is replaced."""
    names = files_below(staged)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not (staged / name).is_symlink():
            _sync(staged / name)
    for name in names:
        (staged / name).replace(folder / name)
    for parent in {parent for name in names for parent in name.parents}:
        _sync_folder(folder / parent)


def _swap(staged: Path, folder: Path) -> bool:
    """Exchanges two folders in one step, and returns whether the system could."""
    for path in (staged, *staged.rglob("*")):
        (_sync_folder if path.is_dir() else _sync)(path)
    if folder.exists():
        shutil.copymode(folder, staged)
        rename = getattr(ctypes.CDLL(None), "renameat2", None)
        paths = _AT_FDCWD, bytes(staged), _AT_FDCWD, bytes(folder)
        if rename is None or rename(*paths, _RENAME_EXCHANGE) != 0:
            return False
    else:
        staged.rename(folder)
    _sync_folder(folder.parent)
    return True


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Some network file systems cannot.
        _sync(folder)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
