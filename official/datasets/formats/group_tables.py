"""Finds the patient, video or other group of each image, in any table of the data folder."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from official.datasets import folder_flags, folders, tables
from official.datasets.formats import label_columns
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.label_columns import GROUP_TITLES
from official.datasets.listing import Account
from official.errors import UserError


class Groups(NamedTuple):
    """What the tables say."""

    title: str  # That of the column.
    by_image: dict[str, str]  # By path. An image that is not here is in no group.
    tables: list[Path]


def read(account: Account, title: str | None) -> Groups | None:
    """Returns None if no table has such a column beside the names of images.

    Args:
        account: That of a data folder, from `Listing.account`.
        title: The column's. By default it is one such as "patient_id".
    """
    listing = account.listing
    assert listing is not None
    patterns = [re.escape(tables.column_key(title))] if title else GROUP_TITLES
    outside = [path for path in account.outside_files if path.lower().endswith(tables.SUFFIXES)]
    paths = map(Path, [*listing.with_suffix(*tables.SUFFIXES), *outside])
    keys_by_table = {path: _possible_titles(path, must_be_readable=bool(title)) for path in paths}
    for pattern in patterns:
        candidates = [
            path
            for path, keys in keys_by_table.items()
            if any(re.fullmatch(pattern, key) for key in keys)
        ]
        if candidates:
            images = [str(path) for of_split in account.examples for path in of_split]
            index = ImageIndex(listing, list(dict.fromkeys(images)))
            if groups := _read_column(index, candidates, pattern):
                return groups
    if title:
        raise UserError(
            f"No table in {listing.root} has a column {title!r} beside the names of its images.",
            advice="Check --group_by.",
        )
    return None


def in_use(paths: Sequence[str], index: ImageIndex, num_examples: int) -> set[str]:
    """Those of these files that `read` is going to be asked for.

    Tables that name only a few of the images may be meant as a split. They need --group_by.
    """
    title = folder_flags.current().group_by
    titles = [*GROUP_TITLES, *([re.escape(tables.column_key(title))] if title else [])]
    pattern = re.compile("|".join(titles))
    found = {
        path: label_columns.read(Path(path), index.has)
        for path in paths
        if path.lower().endswith(tables.SUFFIXES)
        and any(map(pattern.fullmatch, _possible_titles(Path(path), must_be_readable=False)))
    }
    num_rows = sum(len(table.body) for table in found.values() if table)
    return set(found) if title or 2 * num_rows > num_examples else set()


def _possible_titles(path: Path, must_be_readable: bool) -> set[str]:
    try:
        return tables.possible_titles(path)
    except UserError:
        if must_be_readable:
            raise
        return set()  # It is counted among the files that are not used.


def _read_column(index: ImageIndex, paths: Sequence[Path], pattern: str) -> Groups | None:
    title, used = "", []
    by_image: dict[str, str] = {}
    for path in paths:
        table = label_columns.read(path, index.has)
        columns = table.titled(re.compile(pattern)) if table else []
        if not (table and columns):
            continue
        title = table.titles[columns[0]]
        used.append(path)
        rows = [row for row in table.body if row.cells[table.image_column]]
        images = index.find([row.cells[table.image_column] for row in rows], path)
        for image, row in zip(images, rows, strict=True):
            group = _as_group(row.cells[columns[0]])
            if image and group and by_image.setdefault(image, group) != group:
                raise UserError(
                    f"Line {row.line} of {path} gives {image} the {title} {group!r}, but it "
                    f"already has {by_image[image]!r}.",
                    advice="Keep one, or give --group_by none.",
                )
    return Groups(title, by_image, used) if by_image else None


def _as_group(cell: str) -> str:
    """One spelling for "7", "007" and "7.0", which spreadsheets make of each other."""
    number = tables.whole_number(cell)
    return folders.class_name(cell).casefold() if number is None else str(number)
