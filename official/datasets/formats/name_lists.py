"""Reads text files with an image on each line: its name, and then perhaps its label or its mask.

2007_000032
cats/tabby cat.jpg 0
images/1.jpg masks/1.png
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from official.datasets import folders, split_names, text

SUFFIXES = (".txt", ".lst", ".list")
TRAIN_AND_VAL = "trainval"  # VOC's list of both.

_SUFFIX = "|".join(map(re.escape, (*folders.IMAGE_SUFFIXES, ".npy")))
_END_OF_NAME = re.compile(rf"(?:{_SUFFIX})\"?(?=[\s,;]|$)", re.IGNORECASE)
_FIRST_GAP = re.compile(r"[\s,;]|$")
_GAPS = " \t,;"
# Beside a split's name, these words say nothing. "aeroplane_train.txt" lists no split.
_FILLER = re.compile(r"(list|names?|ids?|files?|images?|imgs?|pairs?|labels?|split|set|data|\d+)+")


class Line(NamedTuple):
    number: int  # From 1, for messages.
    name: str
    rest: str  # It may be empty.


def read(path: str, is_image: Callable[[str], bool]) -> list[Line]:
    """Returns the lines that are neither blank nor comments. A name may have spaces."""
    lines = []
    for number, content in enumerate(text.read_text(Path(path)).splitlines(), start=1):
        content = content.strip().strip(_GAPS)
        if content and (not content.startswith("#") or is_image(content)):
            end = _end_of_name(content, is_image)
            name, rest = content[:end], content[end:].lstrip(_GAPS)
            lines.append(Line(number, name.strip('"'), rest.strip('"')))
    return [] if _number_classes(lines) else lines


def _number_classes(lines: list[Line]) -> bool:
    """Whether they are such as "0 cat" and "1 dog", although 0.jpg and 1.jpg may exist."""
    numbers = [line.name for line in lines]
    names = {line.rest for line in lines if line.rest[:1].isalpha()}
    is_counted = numbers in ([str(n + first) for n in range(len(lines))] for first in (0, 1))
    return is_counted and len(names) == len(lines)


def split_listed_by(path: str) -> str | None:
    """The split that a file such as val.txt or train_list.csv is named for, or `TRAIN_AND_VAL`."""
    stem = os.path.splitext(os.path.basename(path))[0]
    name = "".join(word for word in split_names.words(stem) if not _FILLER.fullmatch(word))
    name = name.removesuffix("list")
    if name == TRAIN_AND_VAL:
        return name
    return split_names.split_named(name)


def is_named_like_a_list(path: str) -> bool:
    """Whether it is called as val.txt, labels.txt or image_list.txt are."""
    words = split_names.words(os.path.splitext(os.path.basename(path))[0])
    is_generic = any(map(str.isalpha, words)) and all(map(_FILLER.fullmatch, words))
    return is_generic or split_listed_by(path) is not None


def _end_of_name(content: str, is_image: Callable[[str], bool]) -> int:
    if suffix := _END_OF_NAME.search(content):
        return suffix.end()
    if is_image(content):
        return len(content)
    gap = _FIRST_GAP.search(content)
    assert gap is not None
    return gap.start()
