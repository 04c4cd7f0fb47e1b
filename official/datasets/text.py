"""Reads text files in the encodings and line ends that editors save them with."""

import codecs
import json
from pathlib import Path
from typing import Any

from official.errors import UserError

MAX_BYTES = 1 << 31


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes. Split it.")
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        return content.decode(json.detect_encoding(content))  # It goes by marks and zero bytes.
    except UnicodeDecodeError:
        return content.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, without the space around them."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend it or export it again.") from None
