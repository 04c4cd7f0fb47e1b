"""Reads the file that names a segmentation data set's classes, and may give their colours.

classes.txt, class_names.txt    One name a line.
labelmap.txt                    CVAT's lines, such as "road:128,64,128::".
class_dict.csv                  A table with the columns name, r, g and b.
"""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from official.datasets import folders, text
from official.errors import UserError

__all__ = ["ClassList", "Colour", "read"]

Colour = tuple[int, int, int]  # Red, green and blue, from 0 to 255.

_FILE_NAMES = ("classes.txt", "class_names.txt", "labelmap.txt", "class_dict.csv")
_CSV_COLUMNS = ("name", "r", "g", "b")
_CSV_DELIMITERS = (",", ";", "\t", "|")
_CVAT_COLOUR = re.compile(r":\d+,\d+,\d+")
_LABELME_VOID = "__ignore__"  # LabelMe lists this before the classes, but it is not one.


class ClassList(NamedTuple):
    """The classes in the order of the file."""

    names: list[str]
    colours: list[Colour]  # One for each name, or empty if the file gives no colours.


class _Row(NamedTuple):
    """One class of a file with colours, before its numbers are parsed."""

    name: str
    rgb: list[str]


def read(data_dir: Path) -> ClassList:
    """Reads a data set's class list.

    Args:
        data_dir: The folder that may hold the file. Its subfolders are not searched.

    Returns:
        The names and the colours. Both are empty if there is no such file.
    """
    path = _find_file(data_dir)
    if path is None:
        return ClassList(names=[], colours=[])

    lines = [line for line in text.read_lines(path) if not _is_skipped(line)]
    if path.suffix.lower() == ".csv":
        rows = _csv_rows(lines, path)
    elif any(_CVAT_COLOUR.search(line) for line in lines):
        rows = [_cvat_row(line) for line in lines]
    else:
        return ClassList(names=lines, colours=[])
    return ClassList(
        names=[row.name for row in rows],
        colours=[_parse_colour(row, path) for row in rows],
    )


def _find_file(data_dir: Path) -> Path | None:
    """The first of `_FILE_NAMES` that exists, in any letter case."""
    files = {path.name.lower(): path for path in folders.files_in(data_dir)}
    for name in _FILE_NAMES:
        if name in files:
            return files[name]
    return None


def _is_skipped(line: str) -> bool:
    return line.startswith("#") or line == _LABELME_VOID


def _cvat_row(line: str) -> _Row:
    """Splits "name:r,g,b:parts:actions"."""
    fields = re.split("[:,]", line)
    return _Row(name=fields[0].strip(), rgb=fields[1:4])


def _csv_rows(lines: list[str], path: Path) -> list[_Row]:
    """Looks for the header under each delimiter. It may stand below a title."""
    for delimiter in _CSV_DELIMITERS:
        table = list(csv.reader(lines, delimiter=delimiter))
        for index, cells in enumerate(table):
            header = [cell.strip().lower() for cell in cells]
            if all(column in header for column in _CSV_COLUMNS):
                return _rows_below(header, table[index + 1 :])
    raise UserError(f"{path} needs a header with the columns {', '.join(_CSV_COLUMNS)}.")


def _rows_below(header: list[str], body: list[list[str]]) -> list[_Row]:
    rows = []
    for cells in body:
        record = dict(zip(header, cells, strict=False))
        name, *rgb = [record.get(column, "").strip() for column in _CSV_COLUMNS]
        if any(rgb):  # Spreadsheets leave empty rows and notes below a table.
            rows.append(_Row(name, rgb))
    return rows


def _parse_colour(row: _Row, path: Path) -> Colour:
    message = f"The colour of {row.name!r} in {path} must be three numbers from 0 to 255."
    try:
        red, green, blue = [float(cell) for cell in row.rgb]  # Spreadsheets may write 255.0.
    except ValueError:
        raise UserError(message) from None
    if not all(value.is_integer() and 0 <= value <= 255 for value in (red, green, blue)):
        raise UserError(message)
    return int(red), int(green), int(blue)
