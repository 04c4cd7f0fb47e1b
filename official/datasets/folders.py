"""Lists folders as people see them: in a fixed order, without what tools leave there."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from official import files
from official.datasets import split_names
from official.errors import UserError

__all__ = ["existing", "files_in", "folders_in", "images_below"]

log = logging.getLogger(__name__)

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
    ".avif",
)
CONTACT_SHEET = "contact_sheet.png"  # Every run has one, and may lie inside its data folder.
_RUN_FILES = (  # Those that would pass for images or for tables.
    *(CONTACT_SHEET, "confusion_matrix.png", "confusion_matrix_best.png"),
    *("worst_mistakes.png", "worst_mistakes_best.png"),
    *("scores_by_example.csv", "scores_by_example_best.csv"),
    *("metrics.jsonl", "audit.jsonl"),
)
_SKIPPED_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", *_RUN_FILES}


def existing(path: str | Path, flag: str = "--data_dir") -> Path:
    """Returns `path`, or raises a `UserError` if there is nothing to be read there.

    Args:
        path: A file or a folder.
        flag: The flag that named it, for the message.
    """
    try:
        if not files.exists(path):
            files.size(path)  # This tells why.
    except OSError as error:
        fault = "may not be read" if isinstance(error, PermissionError) else "does not exist"
        raise UserError(f"{path} {fault}.", advice=f"Check {flag}.") from None
    return Path(path)


def plain(name: str) -> str:
    """One spelling for an accented name, which macOS and Linux store differently."""
    return unicodedata.normalize("NFC", name)


def class_name(name: str) -> str:
    """One spelling for a name that was typed or pasted, whatever space is in it."""
    return as_text(" ".join(name.split()))


def as_text(name: str) -> str:
    """As `plain`, with a file name's line ends and bytes that are not UTF-8 spelled out."""
    return plain(encodable(name)).replace("\\udc", "\\x").replace("\n", "\\n")


def encodable(name: str) -> str:
    """Spells out half of a surrogate pair, which JSON and pickles can hold and UTF-8 cannot."""
    return name.encode(errors="backslashreplace").decode()


def is_own(path: str | Path, root: Path) -> bool:
    """Whether a list of names may be read. Any text passes for one, and goes into the outputs."""
    if not files.leads_out(path, root):
        return True
    log.warning(f"{path} links out of the data folder, and is not read. Put a copy in its place.")
    return False


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts slice 2 before slice 10."""
    parts = re.split("([0-9]{1,100})", name)  # Text and numbers alternate, and text comes first.
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def files_in(folder: Path) -> list[Path]:
    """The files directly in `folder`, by name."""
    return [Path(entry.path) for entry in _entries(folder) if not entry.is_dir()]


def folders_in(folder: Path) -> list[Path]:
    """The folders directly in `folder`, by name."""
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def nested(folder: Path) -> Iterator[Path]:
    """Yields `folder`, its only subfolder, that one's only subfolder, and so on, above any split.

    Archives unpack into a folder of their own, and tensorflow-datasets nests a name and a version.
    """
    while files.is_dir(folder):
        yield folder
        inner = folders_in(folder)
        if len(inner) != 1 or split_names.is_split(inner[0].name):
            return
        folder = inner[0]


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
    if files.is_file(existing(inputs, "--inputs")):
        return [inputs]
    files.list_once(inputs)
    if not (found := list(map(Path, images_below(inputs, suffixes)))):
        raise UserError(f"{inputs} holds no files such as {suffixes[0]}.", advice="Check --inputs.")
    return found


def scan(folder: str | Path) -> tuple[list[files.Entry], int]:
    """Returns the entries by name, and how many more are hidden or left by tools."""
    entries = files.scan(folder)
    # Office marks an open file with one whose name starts with "~$".
    visible = [entry for entry in entries if not entry.name.startswith((".", "~$"))]
    kept = [entry for entry in visible if entry.name.lower() not in _SKIPPED_NAMES]
    return sorted(kept, key=lambda entry: plain(entry.name)), len(entries) - len(kept)


def _entries(folder: str | Path) -> list[files.Entry]:
    try:
        return scan(folder)[0]
    except OSError as error:
        raise UserError(f"The folder {folder} cannot be read: {error.strerror}.") from None
