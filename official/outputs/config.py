"""What a run's `config.json` holds. `official.run.config` reads and writes the file."""

import dataclasses
from typing import Any, Literal

__all__ = ["DataIdentity", "RunConfig"]

FORMAT_VERSION = 3  # 1 is that of 0.2.0, and 2 that of 0.3.0. Their runs have no manifest.
Release = Literal["0.2.0", "0.3.0"]


@dataclasses.dataclass(frozen=True)
class DataIdentity:
    """What tells a run's data from other data. The run's manifest has each example."""

    train: str | None  # A count and a digest, in words.
    eval: str | None
    facts: dict[str, Any]  # The task's own, such as the class names.
    left_out: list[int] = dataclasses.field(default_factory=list)  # In format 2: unreadable ids.
    listed_by: Release | None = None  # The release whose search finds this data.
    by_checksums: bool = False  # Whether files are known by a bucket's checksums of them.


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """The content of `config.json`."""

    model: str
    settings: dict[str, Any]  # By flag. Tuples come back as lists.
    data: DataIdentity
    versions: dict[str, str] = dataclasses.field(default_factory=dict)  # Ours, and the libraries'.
    format_version: int = FORMAT_VERSION  # That of the file, which may be earlier.
    hardware: dict[str, str] = dataclasses.field(default_factory=dict)  # Of a deterministic run.

    @property
    def predates_manifests(self) -> bool:
        return self.format_version < 3
