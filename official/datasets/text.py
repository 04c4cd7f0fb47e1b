"""Reads text files in the encodings and line ends that editors save them with."""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import chardet
import defusedxml.ElementTree
import yaml

from official import files
from official.errors import UserError

__all__ = ["read_json", "read_lines", "read_text", "read_xml", "read_yaml"]

log = logging.getLogger(__name__)

MAX_BYTES = 1 << 31
MAX_MARKUP_BYTES = 1 << 23  # Of YAML and XML, whose parsers are slow.

_BYTES_AT_EACH_END = 64 * 1024
# A list of class names is too short to tell one code page from another, so there is only one.
_CODE_PAGE = "Windows-1252"
_UNICODE = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Reads a file in UTF-8, UTF-16, UTF-32 or Windows-1252, and drops its BOM.

    Args:
        path: The file.
        max_bytes: A larger one is refused.
    """
    try:
        if files.size(path) > max_bytes:
            raise UserError(
                f"{path} is larger than the limit of {max_bytes:,} bytes.", advice="Split it."
            )
        content = files.read_bytes(path)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None

    found = chardet.detect(content, include_encodings=[*_UNICODE, _CODE_PAGE], max_bytes=max_bytes)
    try:
        decoded = content.decode(found["encoding"] or "no text")
    except (UnicodeError, LookupError):
        raise UserError(
            f"{path} is not text in UTF-8, UTF-16, UTF-32 or {_CODE_PAGE}.",
            advice="Save it as UTF-8.",
        ) from None
    if found["encoding"] == _CODE_PAGE:
        log.warning(
            f"{path} is not Unicode, and is read as {_CODE_PAGE}. If names look garbled, save it "
            "as UTF-8."
        )
    return decoded


def ends_of(path: str) -> bytes:
    """The start and the end of a file, to tell its format by. It is empty if it cannot be read.

    Zero bytes are left out, so that ASCII reads the same in UTF-16 as in UTF-8.
    """
    try:
        with files.open_bytes(path) as file:
            start = file.read(_BYTES_AT_EACH_END)
            file.seek(max(file.seek(0, os.SEEK_END) - _BYTES_AT_EACH_END, len(start)))
            return (start + file.read()).replace(b"\0", b"")
    except OSError:
        return b""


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


def read_xml(path: Path, max_bytes: int = MAX_MARKUP_BYTES) -> Element:
    """Returns the root of an XML file. One that defines entities is refused.

    Args:
        path: The file.
        max_bytes: A larger one is refused.
    """
    try:
        return defusedxml.ElementTree.fromstring(read_text(path, max_bytes).strip())
    except (ParseError, ValueError) as error:
        raise UserError(f"{path} is not plain, valid XML: {error}.", advice="Fix it.") from None
