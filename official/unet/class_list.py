"""Reads the file that names a data set's classes, and perhaps gives their colours."""

import contextlib
import csv
import re
from pathlib import Path

from official.datasets import folders, text
from official.errors import UserError

Colour = tuple[int, int, int]
_NAMES = ("classes.txt", "class_names.txt", "labelmap.txt", "class_dict.csv")
_COLUMNS = ("name", "r", "g", "b")


def read(data_dir: Path) -> tuple[list[str], list[Colour]]:
    """Returns the names, and the colours if the file has them. Without a file, both are empty."""
    present = {path.name.lower(): path for path in folders.files_in(data_dir)}
    path = next((present[name] for name in _NAMES if name in present), None)
    if path is None:
        return [], []
    lines = [line for line in text.read_lines(path) if line[0] != "#" and line != "__ignore__"]
    if path.suffix.lower() == ".csv":
        rows = _table(lines, path)
    elif any(re.search(r":\d+,\d+,\d+", line) for line in lines):  # CVAT's "road:128,64,128::".
        rows = [re.split("[:,]", line)[:4] for line in lines]
    else:
        return lines, []
    return [row[0].strip() for row in rows], [_colour(row, path) for row in rows]


def _table(lines: list[str], path: Path) -> list[list[str]]:
    """The columns name, r, g and b, wherever the header is and whatever parts the cells."""
    for delimiter in ",;\t|":
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter)]
        for start, row in enumerate(rows):
            header = [cell.lower() for cell in row]
            if set(_COLUMNS) <= set(header):
                records = (dict(zip(header, cells, strict=False)) for cells in rows[start + 1 :])
                picked = ([record.get(column, "") for column in _COLUMNS] for record in records)
                return [cells for cells in picked if any(cells[1:])]
    raise UserError(f"{path} needs a header with the columns {', '.join(_COLUMNS)}.")


def _colour(row: list[str], path: Path) -> Colour:
    with contextlib.suppress(ValueError):
        red, green, blue = values = [float(cell) for cell in row[1:]]
        if all(value.is_integer() and 0 <= value <= 255 for value in values):
            return int(red), int(green), int(blue)
    raise UserError(f"The colour of {row[0]!r} in {path} must be three numbers from 0 to 255.")
