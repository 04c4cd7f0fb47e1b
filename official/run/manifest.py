"""A run's `manifest.ndjson`: every example that it has met, and what it has done with it.

The first line is a header. Each other line is [split, name, hash, label, group].
"""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from official import files, stored
from official.datasets import duplicates, hashing
from official.datasets.entries import Entries, Kind, text_column
from official.errors import UserError

FORMAT_VERSION = 1
FILE_NAME = "manifest.ndjson"  # A run may lie in its data folder, where .jsonl would be a table.
MAX_BYTES = 1 << 33

Split = Literal[
    "train",  # In the order that gives the examples their ids.
    "held_out",  # Taken from the training data, to evaluate on.
    "eval",  # The data's own split, evaluated during training.
    "test",  # The data's own split, evaluated only once training has ended.
    "overlap",  # Left out, as a duplicate of an example on the other side.
    "unreadable",  # Left out by --skip_bad_files.
    "pretrained",  # Trained on only by the run that gave the first weights.
]
TRAINED: tuple[Split, ...] = ("train", "pretrained")


@dataclasses.dataclass(frozen=True)
class _Header:
    format_version: int
    kind: Kind
    is_complete: bool
    checksum: str  # Of the other lines.


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Examples, each with its split.

    Attributes:
        splits: `Split` [examples].
        is_complete: False if the first weights came from a run whose examples are not known.
    """

    entries: Entries
    splits: np.ndarray
    is_complete: bool = True

    def has(self, *splits: Split) -> np.ndarray:
        """Returns bool [examples]: which are in one of these splits."""
        return np.logical_or.reduce([self.splits == split for split in splits])

    def of(self, *splits: Split) -> Entries:
        return self.entries[self.has(*splits)]

    @property
    def monitored(self) -> Split:
        """The split whose scores choose the best checkpoint, and when to stop early."""
        return "eval" if self.has("eval").any() else "held_out"

    @property
    def trained_on_eval(self) -> bool | None:
        """Whether the weights have seen the examples that are evaluated. None if not known."""
        if (duplicates.find(self.of(self.monitored), self.of(*TRAINED)) != duplicates.NONE).any():
            return True
        return False if self.is_complete else None

    def forgetting(self, rows: np.ndarray) -> "Manifest":
        """Without the hashes of these examples, so that a resume takes them as it finds them."""
        hashes = self.entries.hashes.copy()
        hashes[rows] = hashing.UNKNOWN
        return dataclasses.replace(self, entries=dataclasses.replace(self.entries, hashes=hashes))

    def equals(self, other: "Manifest") -> bool:
        columns: Iterable[list[Any]] = (
            [each.is_complete, each.splits, *vars(each.entries).values()] for each in (self, other)
        )
        return all(np.array_equal(ours, theirs) for ours, theirs in zip(*columns, strict=True))

    def write(self, folder: Path) -> None:
        entries = self.entries
        columns = self.splits, entries.names, hashing.as_text(entries.hashes), entries.labels
        lines = msgspec.json.Encoder().encode_lines(zip(*columns, entries.groups, strict=True))
        header = _Header(FORMAT_VERSION, entries.kind, self.is_complete, _checksum(lines))
        with (
            files.publishing(folder) as staged,
            files.writing(folder / FILE_NAME),
            (staged / FILE_NAME).open("wb") as file,
        ):
            file.writelines([msgspec.json.encode(header), b"\n", lines])


def split_column(split: Split, count: int) -> np.ndarray:
    return np.full(count, split, object)


def describe(entries: Entries) -> str | None:
    """What `config.json` and `results.json` say of some examples."""
    return f"{len(entries):,} examples (digest {entries.digest()[:12]})" if len(entries) else None


def exists(folder: Path) -> bool:
    return files.is_file(folder / FILE_NAME)


def read(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    try:
        if files.size(path) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        first_line, _, lines = files.read_bytes(path).partition(b"\n")
        header = _read_header(first_line, path)
        # Git and editors may have changed the line ends.
        if header.checksum != _checksum(lines.replace(b"\r\n", b"\n")):
            raise ValueError("it is cut short or was edited")
        rows = msgspec.json.Decoder(tuple[Split, str, str, str, str]).decode_lines(lines)
        splits, names, hashes, labels, groups = (
            text_column(row[column] for row in rows) for column in range(5)
        )
        entries = Entries(header.kind, names, hashing.from_text(hashes.tolist()), labels, groups)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise stored.damaged(path, "", str(error)) from None
    return Manifest(entries, splits, header.is_complete)


def _read_header(line: bytes, path: Path) -> _Header:
    content = stored.parse(line)
    match content:
        case {"format_version": int(version)}:
            stored.check_version(version, FORMAT_VERSION, path)
    return stored.typed(content, _Header, path)


def _checksum(lines: bytes) -> str:
    return f"{hashing.of_bytes(lines):016x}"
