"""Reads tables as programs and spreadsheets save them: CSV, TSV, JSON lines and Excel."""

import collections
import csv
import io
import json
import logging
import re
import zipfile
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from official import files
from official.datasets import folders, text
from official.errors import RunError, UserError

__all__ = ["SUFFIXES", "Row", "read"]

log = logging.getLogger(__name__)

SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx")  # The files that count as tables.
MAX_WORKBOOK_BYTES = 1 << 28  # Unpacked.
MAX_WORKBOOK_CELLS = 1 << 24  # With the empty ones, which a workbook does not store.
MAX_PADDING = 100  # How many times as many cells a table may have once its short rows are filled.

_SMALL_TABLE_CELLS = 1 << 20  # Such a one may be as ragged as it likes.
_MAX_SHEET_ROWS = 1 << 20  # Excel's own limit.
_NUMBER = re.compile(r"[-+]?\d{1,18}([.,](0{1,2}|0{4,})|([.,]\d+)?[eE][-+][01]?\d)?")
_DELIMITERS = ",;\t|"
_ROWS_TO_FIND_THE_DELIMITER = 200
_ROWS_SEARCHED_FOR_TITLES = 20


class Row(NamedTuple):
    """A row that is not empty. All rows of a table have as many cells."""

    line: int  # From 1, for messages.
    cells: list[str]  # Without the space around them.


def read(path: Path) -> list[Row]:
    """Returns the rows, with any title, header and notes among them.

    Args:
        path: The table. Of a workbook, the fullest sheet is read.
    """
    readers = {".jsonl": _json_lines, ".xlsx": _fullest_sheet}
    rows = readers.get(path.suffix.lower(), _delimited)(path)
    rows = [Row(line, [cell.strip() for cell in cells]) for line, cells in rows]
    width = max((len(row.cells) for row in rows), default=0)
    rows = [row for row in rows if any(row.cells)]
    _check_padding(path, len(rows), width, sum(len(row.cells) for row in rows))
    return [Row(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def possible_titles(path: Path) -> set[str]:
    """The `column_key` of each cell in the first rows."""
    return {
        column_key(cell) for row in read(path)[:_ROWS_SEARCHED_FOR_TITLES] for cell in row.cells
    }


def other_sheets(path: Path) -> dict[str, list[Row]]:
    """The sheets of a workbook that `read` leaves out, by title."""
    sheets = _sheets(path)
    del sheets[max(sheets, key=lambda title: _size(sheets[title]))]
    return sheets


def column_key(title: str) -> str:
    """One spelling for "Class Name", "class_name" and "ClassName"."""
    return re.sub(r"[\W_]", "", title.casefold())


def whole_number(cell: str) -> int | None:
    """Spreadsheets and NumPy may write 7 as "7.0", "7,00" or "7.0e+00". "7,000" is in doubt."""
    if not _NUMBER.fullmatch(cell):
        return None
    number = Decimal(cell.replace(",", "."))
    return int(number) if number == int(number) else None


def _check_padding(path: Path, height: int, width: int, stored_cells: int) -> None:
    """One long row among many short ones would let a small file fill the memory."""
    if height * width > max(_SMALL_TABLE_CELLS, MAX_PADDING * stored_cells):
        raise UserError(
            f"{path} has {width:,} columns, but its {height:,} rows have only {stored_cells:,} "
            "cells in all.",
            advice="Give every row the same columns.",
        )


def _delimited(path: Path) -> list[Row]:
    content = text.read_text(path)

    def reader(delimiter: str) -> Any:
        lines = io.StringIO(content, newline="")
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)

    def regularity(delimiter: str) -> tuple[int, bool]:
        """How many rows it cuts into the same number of cells. Commas may also be in numbers."""
        rows = zip(reader(delimiter), range(_ROWS_TO_FIND_THE_DELIMITER), strict=False)
        widths = collections.Counter(len(cells) for cells, _ in rows if len(cells) > 1)
        return max(widths.values(), default=0), delimiter != ","

    try:
        rows = reader(max(_DELIMITERS, key=regularity))
        return [Row(rows.line_num, cells) for cells in rows]
    except csv.Error as error:
        raise UserError(f"{path} is not a table: {error}.", advice="Check its quotes.") from None


def _json_lines(path: Path) -> list[Row]:
    records = {}
    for number, line in enumerate(io.StringIO(text.read_text(path), newline=None), start=1):
        try:
            if line.strip():
                record = dict(json.loads(line))
                records[number] = {k: folders.encodable(_as_text(v)) for k, v in record.items()}
        except (ValueError, TypeError, RecursionError):
            raise UserError(
                f"Line {number} of {path} is not a JSON object.", advice="Fix it."
            ) from None
    titles = list(dict.fromkeys(key for record in records.values() for key in record))
    _check_padding(path, len(records), len(titles), sum(map(len, records.values())))
    body = [Row(n, [record.get(key, "") for key in titles]) for n, record in records.items()]
    return [Row(0, [folders.encodable(str(title)) for title in titles]), *body]


def _fullest_sheet(path: Path) -> list[Row]:
    sheets = _sheets(path)
    sizes = {title: _size(rows) for title, rows in sheets.items()}
    fullest = max(sizes, key=sizes.__getitem__)
    if others := [title for title, size in sizes.items() if size > 1 and title != fullest]:
        log.warning(
            f"Of {path}, the sheet {fullest!r} is read, and not {others[0]!r}. Save that as a file "
            "of its own if it is needed."
        )
    return sheets[fullest]


def _size(sheet: list[Row]) -> int:
    return sum(any(row.cells[1:]) for row in sheet)


def _sheets(path: Path) -> dict[str, list[Row]]:
    import openpyxl  # It is slow to import, and seldom needed.

    cells_left = MAX_WORKBOOK_CELLS

    def rows_of(sheet: Any) -> list[Row]:
        nonlocal cells_left
        sheet.reset_dimensions()  # Some programs state them wrongly.
        rows = []
        for line, values in enumerate(sheet.values, start=1):
            cells_left -= max(len(values), 1)
            if line > _MAX_SHEET_ROWS:
                raise ValueError(f"a sheet has more than {_MAX_SHEET_ROWS:,} rows")
            if cells_left < 0:
                raise ValueError(f"it spans more than {MAX_WORKBOOK_CELLS:,} cells")
            if values:
                rows.append(Row(line, list(map(_as_text, values))))
        return rows

    try:
        with files.open_bytes(path) as file, zipfile.ZipFile(file) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_WORKBOOK_BYTES:,} bytes")
            # Reading a part reserves all that the archive's directory declares.
            if sum(entry.compress_size for entry in archive.infolist()) > files.size(path):
                raise ValueError("it declares more bytes than it has")
        with files.open_bytes(path) as file:
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return {sheet.title: rows_of(sheet) for sheet in workbook.worksheets} or {"": []}
    except RunError:
        raise
    except Exception as error:  # A damaged workbook can raise nearly anything.
        raise UserError(f"{path} cannot be read ({error}).", advice="Save it as CSV.") from None


def _as_text(value: object) -> str:
    return "" if value is None else str(value)
