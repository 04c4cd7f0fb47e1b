"""Lets a caller replace the search by which each reader finds the examples in a folder.

A run must go on with the examples that it began with, also where a later release would find
others. `official.migrate` has the search of each release that differs from today's.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from official.datasets.formats.labelled_images import Choices, LabelledImages
    from official.datasets.formats.objects import Annotations, Request
    from official.datasets.formats.paired_files import PairedDataset
    from official.datasets.listing import Account, Listing


class Search(Protocol):
    """Finds the splits of a folder, for classification, for segmentation and for detection."""

    def labelled_images(
        self, data_dir: Path, choices: "Choices", skip_bad_files: bool
    ) -> "LabelledImages": ...

    def paired_files(
        self, data_dir: Path, images_dir: str | None, masks_dir: str | None, skip_bad_files: bool
    ) -> "PairedDataset": ...

    def annotations(
        self, listing: "Listing", request: "Request"
    ) -> "tuple[dict[str, Annotations], Account]": ...


_chosen = contextvars.ContextVar[Search | None]("search", default=None)


@contextlib.contextmanager
def using(search: Search | None) -> Iterator[None]:
    """Meanwhile, readers take this search. None is their own."""
    token = _chosen.set(search)
    try:
        yield
    finally:
        _chosen.reset(token)


def chosen() -> Search | None:
    return _chosen.get()
