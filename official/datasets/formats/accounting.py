"""Stops a run if a file that speaks of the data's images has not been read.

Such a file may hold labels or splits, and to go on without them would be wrong without a sign.
"""

import contextlib
import glob
import itertools
import os
import re
import shlex
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from official import files
from official.datasets import folders, tables, text
from official.datasets.formats import group_tables, name_lists
from official.datasets.formats.image_index import ImageIndex
from official.datasets.listing import Account, Listing
from official.errors import UserError

_MARKUP_SUFFIXES = (".json", ".xml", ".yaml", ".yml")
_SUFFIXES = (*name_lists.SUFFIXES, *tables.SUFFIXES, *_MARKUP_SUFFIXES)
# Notes for people, checksums, a contest's sample answers, and what a run in this folder writes.
_OF_NO_CONSEQUENCE = re.compile(
    r".*(readme|checksum|(md5|sha\d+)sum|submission).*"
    r"|.*(licen[cs]e|copyright|credit|attribution)s?\.\w+"
    r"|(config|inspection|predictions|results(_best)?)\.json"
)
_STRING = re.compile(r"""(?:(?![-:] )[^"'<>\[\],\r\n]){1,1000}""")  # Of JSON, XML or YAML.
_ROWS_SAMPLED = 200


def check(
    account: Account, set_aside: Iterable[str], splits_not_needed: Container[str], how_to_use: str
) -> None:
    """Raises a `UserError` that names the first such file.

    Args:
        account: Of the data folder.
        set_aside: Files that are known to be of no use, although they may name images.
        splits_not_needed: Files whose paths name one of these splits are of no use either.
        how_to_use: The advice, besides that to set the file aside.
    """
    listing = account.listing
    assert listing is not None
    unused = set(account.unused_files).difference(map(listing.relative, set_aside))
    for path in listing.with_suffix(".xlsx"):
        if listing.relative(path) not in account.unused_files:
            _check_other_sheets(Path(path), listing)
    unread = [
        path
        for path in listing.with_suffix(*_SUFFIXES)
        if listing.relative(path) in unused
        and not _OF_NO_CONSEQUENCE.fullmatch(os.path.basename(path).lower())
        and listing.split_of(path) not in splits_not_needed
    ]
    if not unread:
        return
    index = ImageIndex(listing)
    for_groups = group_tables.in_use(unread, index, sum(map(len, account.examples)))
    for path in unread:
        if path not in for_groups and _speaks_of_images(path, index):
            if path.lower().endswith(tables.SUFFIXES):
                how_to_use += (
                    " If a column has splits or groups, give --split_column or --group_by."
                )
            pattern = _pattern(listing, path, unread)
            raise UserError(
                f"{path} speaks of the images, but reading the folder as {account.format} does "
                "not use it.",
                advice=f"{how_to_use} Or set it aside: --ignore_files {pattern}",
            )


def _check_other_sheets(workbook: Path, listing: Listing) -> None:
    """Refuses a sheet with images that the one in use lacks, as where each split has a sheet."""
    if not (sheets := tables.other_sheets(workbook)):
        return
    index = ImageIndex(listing)
    in_use = {cell for row in tables.read(workbook) for cell in row.cells}
    for title, rows in sheets.items():
        for column in itertools.zip_longest(*(row.cells for row in rows[:_ROWS_SAMPLED])):
            if _are_names([cell for cell in column if cell and cell.strip() not in in_use], index):
                raise UserError(
                    f"Only the fullest sheet of {workbook} is read, but {title!r} names other "
                    "images.",
                    advice="Join the sheets, or save each as a file such as val.csv.",
                )


def _speaks_of_images(path: str, index: ImageIndex) -> bool:
    if not files.is_file(path):
        return False
    if index.has_partner(path):
        return True
    with contextlib.suppress(UserError):  # A damaged file may still show the names of images.
        if path.lower().endswith(tables.SUFFIXES):
            rows = [row.cells for row in tables.read(Path(path))[:_ROWS_SAMPLED]]
            return any(_are_names(column, index) for column in zip(*rows, strict=True))
        if path.lower().endswith(name_lists.SUFFIXES):
            lines = name_lists.read(path, index.has)[:_ROWS_SAMPLED]
            return _are_names([line.name for line in lines], index)
    strings = _STRING.findall(text.ends_of(path).decode(errors="replace"))
    return _are_names([each.strip() for each in strings if re.search(r"\w", each)], index)


def _are_names(cells: Sequence[str], index: ImageIndex) -> bool:
    """A few numbers or words may happen to be the names of images, less their suffixes."""
    if any(_is_path_of_image(cell, index) for cell in cells):
        return True
    names = set(filter(index.has, cells))
    return len(names) > 1 and 2 * len(names) > len(cells)


def _is_path_of_image(string: str, index: ImageIndex) -> bool:
    string = string.strip()
    is_path = string.lower().endswith(folders.IMAGE_SUFFIXES) or "/" in string.strip("/")
    return is_path and index.has(string)


def _pattern(listing: Listing, path: str, unread: Sequence[str]) -> str:
    """The flag's value for this file, or for all of its kind if none of those is in use."""
    relative = listing.relative(path)
    folder, suffix = os.path.dirname(relative), os.path.splitext(relative)[1]
    for_all = os.path.join(glob.escape(folder), f"*{suffix}")
    matched = {each for each in listing.with_suffix(suffix.lower()) if Path(each).match(for_all)}
    pattern = for_all if len(matched) > 2 and matched <= set(unread) else glob.escape(relative)
    return shlex.quote(pattern.replace(",", "?"))  # A comma would begin the flag's next value.
