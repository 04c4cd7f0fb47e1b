"""All files of a data folder, and the account of which ones a reader has used."""

import collections
import copy
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from official import files
from official.datasets import folder_flags, folders, progress, split_names

__all__ = ["Account", "Listing"]

Paths = Sequence[str | Path]

_PLACES_NAMED = 3


@dataclasses.dataclass(frozen=True)
class Account:
    """What became of the files in a data folder. Paths are relative to it."""

    format: str
    taken: dict[str, list[str]]  # For "train" and "eval": the folders and files.
    unused: dict[str, dict[str, int]]  # For each kind, such as "image": the count in each place.
    hidden: int = 0  # Hidden files and folders, and what file managers leave.
    listing: "Listing | None" = None
    examples: Sequence[Paths] = ()  # For each split, the first sort of files, such as the images.
    unused_files: Sequence[str] = ()  # Those that `unused` counts.
    outside_files: Sequence[str] = ()  # Those that were read, and that the listing lacks.

    def as_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("format", "taken", "unused", "hidden")}

    def using(self, paths: Paths) -> "Account":
        """The account once these files are used too."""
        assert self.listing is not None
        used = set(map(self.listing.relative, paths))
        left = [path for path in self.unused_files if path not in used]
        return dataclasses.replace(self, unused=self.listing.count(left), unused_files=left)

    def describe_taken(self) -> str:
        verbs = {"train": "train", "eval": "evaluate"}
        uses = [f"{' and '.join(places)} to {verbs[use]}" for use, places in self.taken.items()]
        return "; ".join([self.format, *uses])

    def describe_unused(self) -> str:
        kinds = [
            f"{_count(sum(places.values()), kind)} ({_some_of(places)})"
            for kind, places in self.unused.items()
        ]
        hidden = [_count(self.hidden, "hidden or system file")] if self.hidden else []
        return "; ".join(kinds + hidden)


class Listing:
    """Lists the files below a folder, once and in a fixed order.

    Args:
        root: The data folder.

    Attributes:
        files: The paths of all but those that --ignore_files sets aside.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        files.list_once(root)
        # Paths are spelled as `Path` spells them, so they do not begin with "./".
        self._prefix = os.path.join(root, "").removeprefix("./")
        self._hidden = 0
        self._unreadable: list[str] = []
        self._all_files = list(progress.over(self._walk(str(root), above=()), "Listing files"))
        self.files = self._all_but(folder_flags.current().ignore_files)

    def without(self, paths: Iterable[str]) -> "Listing":
        """The same folder, with these files set aside too."""
        set_aside = set(paths)
        listing = copy.copy(self)
        listing.files = [path for path in self.files if path not in set_aside]
        return listing

    def with_suffix(self, *suffixes: str) -> list[str]:
        return [path for path in self.files if path.lower().endswith(suffixes)]

    def below(self, folder_name: str) -> list[str]:
        """The files at any depth in the folders of this name, in any letter case."""
        part = f"/{folder_name.lower()}/"
        return [path for path in self.files if part in f"/{self.relative(path).lower()}"]

    def relative(self, path: str | Path) -> str:
        """The path from the folder to a file."""
        path = str(path)
        is_inside = path.startswith(self._prefix)
        return path[len(self._prefix) :] if is_inside else os.path.relpath(path, self.root)

    def split_of(self, path: str | Path) -> str | None:
        """The last split that a path names, so that training_data/val is for evaluation."""
        splits = map(split_names.split_named, reversed(self.relative(path).split(os.sep)))
        return next(filter(None, splits), None)

    def split_of_file(self, path: Path) -> str | None:
        """`split_of` for a file that a flag names. Outside the folder, only its own name counts."""
        is_inside = path.is_relative_to(self.root)
        return self.split_of(path) if is_inside else split_names.split_named(path.name)

    def account(
        self, format: str, used: Mapping[str, Sequence[Paths]], also_used: Paths = ()
    ) -> Account:
        """Accounts for every file.

        Args:
            format: The name of what was read.
            used: For "train" and "eval", the files of each sort, such as [images, masks].
            also_used: Files that belong to no split, such as a class list.
        """
        taken = {
            use: list(dict.fromkeys(self._place(paths) for paths in sorts if paths))
            for use, sorts in used.items()
        }
        used_paths = itertools.chain(also_used, *itertools.chain(*used.values()))
        is_used = set(map(self.relative, used_paths))
        unused = [path for path in map(self.relative, self._all_files) if path not in is_used]
        outside = sorted(path for path in is_used if path.startswith(os.pardir + os.sep))
        outside = [os.path.normpath(self.root / path) for path in outside]
        examples = [sorts[0] for sorts in used.values() if sorts]
        counts = self.count(unused)
        return Account(format, taken, counts, self._hidden, self, examples, unused, outside)

    def count(self, unused: Sequence[str]) -> dict[str, dict[str, int]]:
        """Returns `Account.unused` for these relative paths."""
        by_kind = _by_kind_and_place(unused)
        if self._unreadable:
            by_kind["unreadable folder"] = dict.fromkeys(self._unreadable, 1)
        return by_kind

    def _all_but(self, patterns: Sequence[str]) -> list[str]:
        """A pattern is matched with the end of a file's path, and with that of each folder's."""
        patterns = [os.path.normpath(pattern) for pattern in patterns if pattern.strip("./")]
        if not patterns:
            return self._all_files

        def matches(path: str) -> bool:
            return any(map(PurePath(os.path.abspath(path)).match, patterns))

        @functools.cache
        def is_in_ignored_folder(folder: str) -> bool:
            """`folder` is relative, so that only those inside the data folder count."""
            if not folder:
                return False
            return matches(self._prefix + folder) or is_in_ignored_folder(os.path.dirname(folder))

        return [
            path
            for path in self._all_files
            if not (matches(path) or is_in_ignored_folder(os.path.dirname(self.relative(path))))
        ]

    def _place(self, paths: Paths) -> str:
        """The only file, or else the folder that holds them all, or a pattern as in */train/."""
        if len(paths) == 1:
            return self.relative(paths[0])
        parents = {os.path.dirname(self.relative(path)) for path in paths}
        common = os.path.commonpath(parents)
        last_names = set(map(os.path.basename, parents))
        if len(parents) > 1 and len(last_names) == 1:
            return os.path.join(common, "*", last_names.pop(), "")
        return f"{common or '.'}/"

    def _walk(self, folder: str, above: tuple[str, ...]) -> Iterator[str]:
        real = os.path.realpath(folder)
        if real in above:  # A link leads in a circle.
            return
        try:
            entries, hidden = folders.scan(folder)
        except OSError:
            self._unreadable.append(self.relative(folder))
            return
        self._hidden += hidden
        for entry in entries:
            if entry.is_dir():
                yield from self._walk(entry.path, (*above, real))
            else:
                yield entry.path.removeprefix("./")


def _by_kind_and_place(paths: Iterable[str]) -> dict[str, dict[str, int]]:
    """A place is a folder of the top two levels. Few files of a kind are named themselves."""
    by_kind = collections.defaultdict(list)
    for path in paths:
        suffix = os.path.splitext(path)[1].lower()
        is_image = suffix in folders.IMAGE_SUFFIXES
        by_kind["image" if is_image else f"{suffix or 'other'} file"].append(path)

    def place(path: str) -> str:
        return "/".join(os.path.dirname(path).split("/")[:2]) or "."

    return {
        kind: dict(
            collections.Counter(
                path if len(of_kind) <= _PLACES_NAMED else f"{place(path)}/" for path in of_kind
            ).most_common()
        )
        for kind, of_kind in sorted(by_kind.items(), key=lambda item: -len(item[1]))
    }


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _some_of(places: Mapping[str, int]) -> str:
    named = list(places)[:_PLACES_NAMED]
    rest = [_count(len(places) - len(named), "more folder")] if len(places) > len(named) else []
    return ", ".join(named + rest)
