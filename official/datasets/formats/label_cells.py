"""Turns the cells of a table's label column into class names. A cell may hold several."""

import html
import json
import logging
import re
from collections.abc import Mapping
from typing import Literal

from official.datasets import folders, tables
from official.errors import UserError

log = logging.getLogger(__name__)

# The values of --label_separator. With "none", an image has one class.
Separator = Literal["auto", "none", "bar", "semicolon", "comma", "space"]

_CHARACTERS = {"bar": "|", "semicolon": ";", "comma": ",", "space": None}
_LIST = re.compile(r"\[[^\[\]]*\]")  # As JSON and pandas write one.
_SPREADSHEET_ERROR = re.compile(r"#(n/a|div/0!|value!|ref!|num!|null!|name\?)", re.IGNORECASE)
_LIKE_A_GAP = ("NA", "N/A", "n/a", "nan", "NaN", "null", "NULL")


def class_names(places: Mapping[str, str], separator: Separator) -> dict[str, tuple[str, ...]]:
    """Returns the class names in each cell.

    Args:
        places: For each distinct cell of the data set, where it first stands, for messages.
        separator: What stands between two names.
    """
    if separator == "auto" and all(map(_LIST.fullmatch, places)):
        parts_by_cell = {cell: _items(cell) for cell in places}
    else:
        separator = _find_separator(places) if separator == "auto" else separator
        parts_by_cell = {cell: _parts(cell, separator) for cell in places}

    for cell, parts in parts_by_cell.items():
        if _SPREADSHEET_ERROR.fullmatch(cell):
            raise UserError(
                f"The label in {places[cell]} is a spreadsheet's error, {cell}.",
                advice="Mend it, or empty the cell.",
            )
        if len(set(parts)) < len(parts):
            raise UserError(
                f"{cell!r} in {places[cell]} has a name twice.",
                advice="Give zeros and ones a column for each class, with the names above them.",
            )
    names = {cell: tuple(map(as_class_name, parts)) for cell, parts in parts_by_cell.items()}
    _warn_of_gaps(places)
    return names


def as_class_name(part: str) -> str:
    """A spreadsheet may have made 7.0 of 7. "007" is text."""
    number = tables.whole_number(part)
    is_text = number is None or (part.startswith("0") and part.isdigit())
    return folders.class_name(part) if is_text else str(number)


def _items(cell: str) -> list[str]:
    try:
        return [str(item) for item in json.loads(cell)]
    except ValueError:  # Python quotes with apostrophes, and NumPy leaves out the commas.
        return [quoted or bare for quoted, bare in re.findall(r"'([^']+)'|([^\s,\[\]]+)", cell)]


def _parts(cell: str, separator: Separator) -> list[str]:
    if separator == "none":
        return [cell]
    return [part.strip() for part in cell.split(_CHARACTERS[separator]) if part.strip()]


def _find_separator(places: Mapping[str, str]) -> Separator:
    """Few names have a bar or a semicolon in them, but many have commas and spaces."""
    cells = {html.unescape(as_class_name(cell)): cell for cell in places}  # No 7,0 and no &amp;.
    likely: tuple[Separator, ...] = ("bar", "semicolon")
    for separator in likely:
        parts_by_cell = {cell: _parts(cell, separator) for cell in cells}
        if several := [cell for cell, parts in parts_by_cell.items() if len(parts) > 1]:
            all_parts = [part for parts in parts_by_cell.values() for part in parts]
            if len(set(all_parts)) < len(all_parts):  # A name comes in different company.
                return separator
            raise _in_doubt(several[0], places[cells[several[0]]], separator)
    doubtful: tuple[Separator, ...] = ("comma", "space")
    for separator in doubtful:
        parts_by_cell = {cell: _parts(cell, separator) for cell in cells}
        names = {name for parts in parts_by_cell.values() for name in parts}
        # "cat dog" is in doubt beside "cat" and "dog", and where few names make many cells.
        are_combinations = len(names) < len(cells)
        for cell, parts in parts_by_cell.items():
            if len(parts) > 1 and (are_combinations or all(part in cells for part in parts)):
                raise _in_doubt(cell, places[cells[cell]], separator)
    return "none"


def _in_doubt(cell: str, place: str, separator: Separator) -> UserError:
    return UserError(
        f"{cell!r} in {place} could be one class or {len(_parts(cell, separator))}.",
        advice=f"Give --label_separator none, or --label_separator {separator}.",
    )


def _warn_of_gaps(places: Mapping[str, str]) -> None:
    """R writes NA for a missing value, and it is North America too."""
    texts = [cell for cell in places if not re.fullmatch(r"[\d\s.,;|eE+\[\]-]+", cell)]
    is_lone_text = len(texts) == 1 and len(places) > 2
    for cell in texts:
        if is_lone_text or cell in _LIKE_A_GAP:
            log.warning(
                f"{cell!r} in {places[cell]} is read as a class. If it stands for no label, empty "
                "those cells."
            )
