"""Reads text files in the encodings and line ends that editors save them with."""

import json
import math
from pathlib import Path
from typing import Any

import charset_normalizer

from official.errors import UserError

MAX_BYTES = 1 << 31

# Among all encodings, a short class list fits too many. "utf_16" and "utf_32" need a BOM.
_ENCODINGS = [
    "ascii",
    "utf_8",
    "utf_16",
    "utf_16_le",
    "utf_16_be",
    "utf_32",
    "utf_32_le",
    "utf_32_be",
    "cp1252",
]


def read_text(path: Path) -> str:
    """Reads a file in UTF-8, UTF-16, UTF-32 or Windows-1252, and drops its BOM.

    Without a BOM the encoding is a guess, which can be wrong for a few short names that are not
    ASCII. A BOM settles it.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes. Split it.")
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    match = charset_normalizer.from_bytes(
        content,
        cp_isolation=_ENCODINGS,
        # Base64 and run-length strings look like noise in their true encoding. So the encodings
        # are ranked by the start of the file alone, and none is ruled out for looking noisy.
        steps=1,
        chunk_size=32,
        threshold=math.inf,
        preemptive_behaviour=False,  # An encoding that the text names may predate its last save.
    ).best()
    if match is None:
        raise UserError(
            f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as UTF-8."
        )
    return str(match)


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, without the space around them."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Fix it or export it again.") from None
