"""Reads text files in the encodings and line ends that editors save them with."""

import json
from pathlib import Path
from typing import Any

import charset_normalizer

from official.errors import UserError

__all__ = ["read_json", "read_lines", "read_text"]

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
# Of the encodings that fit, these are the likeliest. The library's own ranking goes by language,
# of which a list of names has too little.
_RANKS = {"ascii": 0, "utf_8": 0, "cp1252": 1}


def read_text(path: Path) -> str:
    """Reads a file in UTF-8, UTF-16, UTF-32 or Windows-1252, and drops its BOM.

    UTF-16 without a BOM needs more than three characters to show its byte order.

    Args:
        path: A file of at most `MAX_BYTES`.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes. Split it.")
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    matches = charset_normalizer.from_bytes(
        content,
        cp_isolation=_ENCODINGS,
        # Base64 and run-length strings look like noise in their true encoding. So only the start
        # of the file is judged, and only as much noise as zero bytes make rules an encoding out.
        steps=1,
        chunk_size=16,
        threshold=3,
        enable_fallback=False,
        preemptive_behaviour=False,  # An encoding that the text names may predate its last save.
    )
    fitting = [encoding for match in matches for encoding in match.could_be_from_charset]
    if not fitting:
        raise UserError(
            f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as UTF-8."
        )
    likeliest = min(fitting, key=lambda encoding: _RANKS.get(encoding, 2))
    return content.decode(likeliest).removeprefix("\ufeff")


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, without the space around them.

    Args:
        path: As for `read_text`.
    """
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_json(path: Path) -> Any:
    """Reads a JSON file.

    Args:
        path: As for `read_text`.
    """
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Fix it or export it again.") from None
