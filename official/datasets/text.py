"""Reads text files in the encodings and line ends that editors save them with."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import charset_normalizer
import defusedxml.ElementTree
import yaml

from official.errors import UserError

__all__ = ["read_json", "read_lines", "read_text", "read_xml", "read_yaml"]

MAX_BYTES = 1 << 31
MAX_MARKUP_BYTES = 1 << 23  # Of YAML and XML, whose parsers are slow.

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
# Nearly any bytes are valid Windows-1252. Those of other scripts come out as such strings.
_GIBBERISH = re.compile(
    r"[^\0-\x7f]{3}|(?<![A-Za-z])[^\0-\x7f]{2}(?![A-Za-z])|[\u0192\u02c6\u2030]."
    r"|[\xa4\xa6\xa8\xac\xad\xaf\xb4\xb8][^\0-\x7f]"
)


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Reads a file in UTF-8, UTF-16, UTF-32 or Windows-1252, and drops its BOM.

    UTF-16 without a BOM needs more than three characters to show its byte order.

    Args:
        path: The file.
        max_bytes: A larger one is refused.
    """
    try:
        if path.stat().st_size > max_bytes:
            raise UserError(
                f"{path} is larger than the limit of {max_bytes:,} bytes.", advice="Split it."
            )
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if content.isascii() and b"\0" not in content:  # A data set may have 100,000 such files.
        return content.decode()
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
    likeliest = min(fitting, key=lambda encoding: _RANKS.get(encoding, 2), default=None)
    if likeliest is None or _is_another_script(content, likeliest):
        raise UserError(
            f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252.",
            advice="Save it as UTF-8.",
        )
    return content.decode(likeliest).removeprefix("\ufeff")


def _is_another_script(content: bytes, encoding: str) -> bool:
    """Whether GBK, Shift-JIS or the like just happens to be valid in this encoding."""
    if encoding == "cp1252":
        return bool(_GIBBERISH.search(content.decode(encoding)))
    return encoding in ("utf_16_le", "utf_16_be") and b"\0" not in content


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, without the space around them.

    Args:
        path: As for `read_text`.
    """
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_json(path: Path, parse: Callable[[str], Any] = json.loads) -> Any:
    """Reads a JSON file.

    Args:
        path: As for `read_text`.
        parse: What stands in for `json.loads`.
    """
    try:
        return parse(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid JSON: {error}.", advice="Fix it or export it again."
        ) from None


def read_yaml(path: Path) -> Any:
    """Reads a YAML file as lists, dicts and strings. So a class may be called "no" or "007".

    Args:
        path: A file of at most `MAX_MARKUP_BYTES`.
    """
    try:
        # This loader is stricter than `safe_load`: it acts on no tag at all.
        return yaml.load(read_text(path, MAX_MARKUP_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        # The library checks no escape, so "\UFFFFFFFF" fails as a number does.
        reason = " ".join(str(error).split())
        raise UserError(f"{path} is not valid YAML: {reason}.", advice="Fix it.") from None


def read_xml(path: Path) -> Element:
    """Returns the root of an XML file. One that defines entities is refused.

    Args:
        path: A file of at most `MAX_MARKUP_BYTES`.
    """
    try:
        return defusedxml.ElementTree.fromstring(read_text(path, MAX_MARKUP_BYTES).strip())
    except (ParseError, ValueError) as error:
        raise UserError(f"{path} is not plain, valid XML: {error}.", advice="Fix it.") from None
