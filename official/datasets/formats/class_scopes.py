"""Says which class list is meant for which file, where a data folder has several."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence

from official.datasets.listing import Listing


def by_scope(listing: Listing, lists: Iterable[str], files: Iterable[str]) -> dict[str, list[str]]:
    """Groups lists by the folder that they hold for: the nearest above them that has any files."""
    with_files = {""}
    for folder in {os.path.dirname(listing.relative(path)) for path in files}:
        while folder not in with_files:
            with_files.add(folder)
            folder = os.path.dirname(folder)
    scopes: dict[str, list[str]] = {}
    for path in lists:
        folder = os.path.dirname(listing.relative(path))
        while folder not in with_files:
            folder = os.path.dirname(folder)
        scopes.setdefault(folder, []).append(path)
    return scopes


def finder(listing: Listing, scopes: Sequence[str]) -> Callable[[str], str | None]:
    """Returns what gives the innermost of these scopes for a file, or None if it is in none."""
    known = set(scopes)

    @functools.cache
    def of_folder(folder: str) -> str | None:
        if folder in known:
            return folder
        return of_folder(os.path.dirname(folder)) if folder else None

    return lambda path: of_folder(os.path.dirname(listing.relative(path)))
