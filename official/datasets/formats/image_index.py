"""Finds the images that annotations name. Tools write paths that fit only their own machine."""

import collections
import copy
import functools
import os
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from official.datasets import folders, split_names
from official.datasets.listing import Listing
from official.errors import UserError

__all__ = ["ImageIndex"]

Parts = tuple[str, ...]  # The names in a path, in lower case.

# These tell images from their annotations, and not one example from another.
_ROLE_FOLDERS = {
    *("images", "image", "imgs", "img", "jpegimages"),
    *("labels", "label", "annotations", "annotation", "annots", "xml", "xmls"),
}


class _Match(NamedTuple):
    path: str
    name: Parts  # As the annotations have it.
    shared: int  # How many parts at the end of the two are the same.


class ImageIndex:
    """The images of a data folder, by the ends of their paths. Nothing outside it is ever found.

    Args:
        listing: The folder's files.
        paths: Those among them that can be meant. By default, all images.
    """

    def __init__(self, listing: Listing, paths: Sequence[str] | None = None) -> None:
        self._listing = listing
        self._by_ending: dict[Parts, list[str]] = collections.defaultdict(list)
        if paths is None:
            paths = listing.with_suffix(*folders.IMAGE_SUFFIXES)
        self._paths = set(paths)
        for path in paths:
            parts = _parts(listing.relative(path))
            for start in range(len(parts)):
                self._by_ending[parts[start:]].append(path)
        self._longest_ending = max(map(len, self._by_ending), default=0)
        self._suffixes = sorted({os.path.splitext(path)[1].lower() for path in paths})
        self._split_of = functools.cache(listing.split_of)
        self._splits = set(map(self._split_of, set(map(os.path.dirname, paths))))
        self._names: dict[str, Parts] = {}  # What each image has been found by.

    def has(self, name: str) -> bool:
        """Whether any image could be meant."""
        return bool(self._candidates(name)[1])

    def unclaimed(self) -> "ImageIndex":
        """A copy for another file, whose names need not be those that `find` has been given."""
        index = copy.copy(self)
        index._names = {}  # noqa: SLF001
        return index

    def has_partner(self, path: str) -> bool:
        """Whether a file is named after an image, as `partner_of` understands that."""
        return self._partner_key(path) in self._by_partner_key

    def partner_of(self, path: str) -> str | None:
        """The image that a file annotates: a.jpg for a.xml, or images/a.jpg for labels/a.txt.

        Raises:
            UserError: Two images have that name, such as a.jpg and a.png.
        """
        images = self._by_partner_key.get(self._partner_key(path), [])
        beside = [image for image in images if os.path.dirname(image) == os.path.dirname(path)]
        images = beside or images
        if len(images) > 1:
            raise UserError(
                f"{path} could belong to {images[0]} or {images[1]}.", advice="Remove one."
            )
        return images[0] if images else None

    def annotated_by(self, path: str, stated_name: str) -> str | None:
        """The image of a file that annotates one. Renaming the two leaves the name inside stale."""
        if image := self.partner_of(path):
            return image
        stem = Path(path).stem
        beside = os.path.normpath(os.path.join(os.path.dirname(path), stated_name))
        if not self.has(stem) and beside in self._paths:  # That spares a search among namesakes.
            return beside
        [image] = self.find([stem if self.has(stem) else stated_name], path)
        return image

    def find(self, names: Sequence[str], origin: str | Path) -> list[str | None]:
        """Returns the image for each name, or None where it is missing.

        A name may be a path from any system or a URL, and may lack its suffix. Two different
        names never get the same image.

        Args:
            names: All that one file of annotations names.
            origin: That file. Of images with the same name, the one nearest to it is meant.

        Raises:
            UserError: Two images fit a name equally well.
        """
        matches = [self._best(name, str(origin)) for name in names]

        # If some names have the right folder, a name with another one means another image.
        with_folder = [match for match in matches if match and match.shared > 1]
        named_rightly = {os.path.dirname(match.path) for match in with_folder}
        real_folders = {match.name[:-1] for match in with_folder}

        paths: list[str | None] = [None] * len(names)
        found = [(match, position) for position, match in enumerate(matches) if match]
        for match, position in sorted(found, key=lambda pair: -pair[0].shared):
            has_wrong_folder = match.shared == 1 < len(match.name) and (
                os.path.dirname(match.path) in named_rightly or match.name[:-1] in real_folders
            )
            if not has_wrong_folder and self._claim(match):
                paths[position] = match.path
        return paths

    @functools.cached_property
    def _by_partner_key(self) -> dict[Parts, list[str]]:
        images = collections.defaultdict(list)
        for path in self._listing.with_suffix(*folders.IMAGE_SUFFIXES):
            images[self._partner_key(path)].append(path)
        return images

    def _partner_key(self, path: str) -> Parts:
        """Letter case counts here, as "A.txt" and "a.txt" may both exist."""
        *parents, name = folders.plain(self._listing.relative(path)).split(os.sep)
        places = filter(None, map(_without_role, parents))
        return (*places, os.path.splitext(name)[0])

    def _claim(self, match: _Match) -> bool:
        """Gives the image to this name, unless another has it. "a/1.jpg" and "1.jpg" are one."""
        owner = self._names.setdefault(match.path, match.name)
        length = min(len(owner), len(match.name))
        return owner[-length:] == match.name[-length:]

    def _best(self, name: str, origin: str) -> _Match | None:
        parts, candidates, shared = self._candidates(name)
        split = self._split_of(origin)
        if shared == 1 and split is not None and split in self._splits:
            # This split has images of its own, so one of this name in another is a different one.
            own = [p for p in candidates if self._split_of(os.path.dirname(p)) in (split, None)]
            candidates = own if own or len(parts) == 1 else candidates
        if len(candidates) < 2:
            return _Match(candidates[0], parts, shared) if candidates else None

        def nearness(path: str) -> tuple[bool, int, bool]:
            folder, origin_folder = os.path.dirname(path), os.path.dirname(origin)
            shared_words = self._words(folder) & self._words(origin)
            is_beside = folder == origin_folder and split is None
            return is_beside, len(shared_words), path.endswith(name)

        best, runner_up, *_ = sorted(candidates, key=nearness, reverse=True)
        if nearness(best) == nearness(runner_up):
            raise UserError(
                f"{name} in {origin} could be {best} or {runner_up}.", advice="Rename one."
            )
        return _Match(best, parts, shared)

    def _candidates(self, name: str) -> tuple[Parts, list[str], int]:
        """The name's parts, the images that share the longest ending with it, and that length."""
        parts = _parts(name)
        if parts[-1:] not in self._by_ending:
            is_url = "://" in name
            unquoted = _parts(urllib.parse.unquote(name.partition("?")[0] if is_url else name))
            parts = unquoted if unquoted[-1:] in self._by_ending else parts
        base_names = [parts[-1]] if parts[-1:] in self._by_ending else self._completed(parts[-1])
        for start in range(max(len(parts) - self._longest_ending, 0), len(parts)):
            endings = [(*parts[start:-1], base_name) for base_name in base_names]
            if paths := [path for ending in endings for path in self._by_ending.get(ending, ())]:
                return (*parts[:-1], base_names[0]), paths, len(parts) - start
        return parts, [], 0

    def _completed(self, stem: str) -> list[str]:
        """The base names for an id. A spreadsheet turns the id "007" into 7."""
        base_names = [stem + suffix for suffix in self._suffixes]
        existing = [name for name in base_names if (name,) in self._by_ending]
        return existing or self._by_number.get(stem.removesuffix(".0"), [])

    @functools.cached_property
    def _by_number(self) -> dict[str, list[str]]:
        base_names = collections.defaultdict(list)
        for ending in self._by_ending:
            if len(ending) == 1 and (match := re.fullmatch(r"0*(\d+)\.\w+", ending[0])):
                base_names[match[1]].append(ending[0])
        return base_names

    def _words(self, path: str) -> set[str]:
        # Any folder may be called "images", so that word tells none from another.
        return set(split_names.words(self._listing.relative(path))) - {"images"}


@functools.lru_cache
def _without_role(folder_name: str) -> str:
    """Both train_images and train_labels become "train"."""
    words = re.split(r"[-_ ]", folder_name.lower())
    return "_".join(word for word in words if word not in _ROLE_FOLDERS)


def _parts(path: str) -> Parts:
    """Any space is like any other, since pasting may change one."""
    parts = re.split(r"[/\\]", " ".join(folders.plain(path).lower().split()))
    return tuple(part for part in parts if part not in ("", ".", "..")) or ("",)
