"""Lists folders as people see them: in a fixed order, without what tools leave there."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from official.errors import UserError

__all__ = ["existing", "files_in", "folders_in", "images_below"]

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
TRAIN_NAMES = ("train", "training")
EVAL_NAMES = ("val", "valid", "validation", "test")  # The first that exists is used.
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"}


def existing(path: str | Path, flag: str = "--data_dir") -> Path:
    """Returns `path`, or raises a `UserError` if there is nothing to be read there.

    Args:
        path: A file or a folder.
        flag: The flag that named it, for the message.
    """
    try:
        os.stat(path)
    except OSError as error:
        fault = "may not be read" if isinstance(error, PermissionError) else "does not exist"
        raise UserError(f"{path} {fault}. Check {flag}.") from None
    return Path(path)


def plain(name: str) -> str:
    """One spelling for an accented name, which macOS and Linux store differently."""
    return unicodedata.normalize("NFC", name)


def files_in(folder: Path) -> list[Path]:
    """The files directly in `folder`, by name."""
    return [Path(entry.path) for entry in _entries(folder) if not entry.is_dir()]


def folders_in(folder: Path) -> list[Path]:
    """The folders directly in `folder`, by name."""
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def child(folder: Path, names: Iterable[str]) -> Path | None:
    """The first of these subfolders that exists, in any letter case."""
    present = {path.name.lower(): path for path in folders_in(folder)}
    return next((present[name.lower()] for name in names if name.lower() in present), None)


def images_below(
    folder: str | Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES, _above: tuple[str, ...] = ()
) -> Iterator[str]:
    """Yields the paths of the image files at any depth. Strings keep a large index small."""
    real = os.path.realpath(folder)
    for entry in _entries(folder) if real not in _above else ():  # A link may lead in a circle.
        if entry.is_dir():
            yield from images_below(entry.path, suffixes, (*_above, real))
        elif entry.name.lower().endswith(suffixes):
            yield entry.path


def input_files(inputs: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The file that --inputs names, or those below the folder."""
    if existing(inputs, "--inputs").is_file():
        return [inputs]
    if not (found := list(map(Path, images_below(inputs, suffixes)))):
        raise UserError(f"{inputs} holds no files such as {suffixes[0]}. Check --inputs.")
    return found


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _LITTER]
    except OSError as error:
        raise UserError(f"The folder {folder} cannot be read: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: plain(entry.name))
