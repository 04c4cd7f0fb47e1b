"""What the reader of any format returns: a record for each image that its files annotate.

A format only parses. `assembly` then decides the splits, checks, and accounts for every file.
"""

import dataclasses
from collections.abc import Sequence
from typing import Generic, TypeVar

A = TypeVar("A")  # An annotation: class names, mask files or objects.


@dataclasses.dataclass(slots=True)
class Record(Generic[A]):
    """What a data set says of one image."""

    image: str  # Its path. If it is missing, its name as the annotation has it.
    annotation: A
    files: Sequence[str] = ()  # Those that hold the annotation, such as a table or a mask.
    split: str | None = None  # "train", one of `split_names.EVAL_NAMES`, or None if none is stated.
    is_missing: bool = False
    line: int | None = None  # In a table, for messages.


@dataclasses.dataclass(frozen=True)
class Reading(Generic[A]):
    """A data folder, as one format reads it.

    Attributes:
        format: Its name, for messages.
        other_files: Those that were read besides the records' own, such as class lists.
        passed_over: Files that the format knows to be of no use here, such as COCO's captions.
        lists_folder: Where its lists of splits are, if it has such lists for other tasks too.
        states_all_splits: Whether a record without a split has none, whatever its path says.
        has_file_per_image: Whether its files are named for images, and so not for splits.
    """

    format: str
    records: Sequence[Record[A]]
    other_files: Sequence[str] = ()
    passed_over: Sequence[str] = ()
    lists_folder: str = ""
    states_all_splits: bool = False
    has_file_per_image: bool = False

    def passing_over(self, paths: Sequence[str]) -> "Reading[A]":
        return dataclasses.replace(self, passed_over=[*self.passed_over, *paths])

    def using(self, paths: Sequence[str]) -> "Reading[A]":
        return dataclasses.replace(self, other_files=[*self.other_files, *paths])
