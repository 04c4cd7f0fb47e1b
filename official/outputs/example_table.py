"""A table with a row for each example, as CSV."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping

# A spreadsheet would run a cell that begins so, unless it is a plain number.
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]*$)")


def as_csv(columns: Mapping[str, Iterable[object]]) -> bytes:
    """Returns UTF-8. An apostrophe keeps text from being taken for a formula."""
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(map(_cell, columns))
    table.writerows(map(_cell, row) for row in zip(*columns.values(), strict=True))
    return text.getvalue().encode(errors="backslashreplace")


def _cell(value: object) -> str:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.7g}"
    return str(value)
