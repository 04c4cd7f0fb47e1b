"""Finds the COCO files in a folder, and the images that they name. It never looks outside."""

import collections
import functools
import os
import re
import urllib.parse
from collections.abc import Mapping
from pathlib import Path

from official import files
from official.datasets import folders, split_names
from official.errors import UserError
from official.migrate.v0_2 import images

_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "panoptic", "stuff", "labels_")
_MOST_FOLDERS = 20  # A level with more holds images, not annotations.


def annotation_files(root: Path, named: Mapping[str, Path]) -> dict[str, Path]:
    """Adds to the `named` files those for "train" and "eval". One of no split is for training."""
    level, found = [root], [root] if files.is_file(root) else []
    for _ in range(3 if files.is_dir(root) else 0):
        found += [p for folder in level for p in folders.files_in(folder) if _may_be_coco(p)]
        level = [below for folder in level for below in folders.folders_in(folder)][:_MOST_FOLDERS]
    found = [path for path in found if path not in named.values()]
    splits = {path: _split(path, root) for path in found}
    preferences: dict[str, list[str | None]] = {
        "train": ["train", None],
        "eval": list(split_names.EVAL_NAMES),
    }
    chosen = dict(named)
    for use in [use for use in preferences if use not in named]:
        by_split = ([path for path in found if splits[path] == split] for split in preferences[use])
        paths = next(filter(None, by_split), [])
        if len(paths) > 1:
            raise UserError(
                f"Both {paths[0]} and {paths[1]} could be meant.",
                advice=f"Name one with --{use}_annotations.",
            )
        chosen |= {use: paths[0]} if paths else {}
    if not chosen:
        raise UserError(
            f"{root} holds no COCO .json file.",
            advice="Check --data_dir, or give --train_annotations.",
        )
    return dict(sorted(chosen.items(), reverse=True))


class ImageIndex:
    """The images below `root`, by base name: tools write paths that fit only their own machine."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._by_name = collections.defaultdict(list)
        for path in images.below(root):
            self._by_name[_parts(path)[-1]].append(path)
        parents = {os.path.dirname(path) for paths in self._by_name.values() for path in paths}
        self._splits = {parent: _split(Path(parent), root) for parent in parents}
        self._with_images = set(self._splits.values())

    def find(self, file_name: str, annotations: Path) -> str | None:
        """Among namesakes it takes the path most like `file_name`, then the nearest to its file."""
        spellings = (_parts(file_name), _parts(urllib.parse.unquote(file_name)))
        wanted = next((parts for parts in spellings if parts[-1] in self._by_name), None)
        if wanted is None:
            return None
        paths, split = self._by_name[wanted[-1]], _split(annotations, self._root)
        if split and len(wanted) == 1 and split in self._with_images:
            # This split has its own images, so a namesake in another is a different picture.
            paths = [path for path in paths if self._splits[os.path.dirname(path)] in (split, None)]
        if len(paths) < 2:
            return paths[0] if paths else None

        def likeness(path: str) -> tuple[int, int, bool]:
            same_ending = sum(_parts(path)[-n:] == wanted[-n:] for n in range(1, len(wanted) + 1))
            same_split = _words(Path(path).parent, self._root) & _words(annotations, self._root)
            return same_ending, len(same_split), path.endswith(file_name)

        best, second = sorted(paths, key=likeness, reverse=True)[:2]
        if likeness(best) == likeness(second):
            raise UserError(
                f"{file_name} in {annotations} could be {best} or {second}.", advice="Rename one."
            )
        return best


def _may_be_coco(path: Path) -> bool:
    """Goes by the two ends of the file, where COCO's keys are, in any encoding."""
    if path.suffix.lower() != ".json" or path.name.lower().startswith(_OTHER_TASKS):
        return False
    with files.open_bytes(path) as file:
        ends = file.read(1 << 16)
        file.seek(max(files.size(path) - (1 << 16), 0))
        ends = (ends + file.read()).replace(b"\0", b"")
    return not ends.strip() or bool(re.search(rb'"(images|annotations|categories)"\s*:\s*\[', ends))


@functools.cache
def _split(path: Path, root: Path) -> str | None:
    words = _words(path, root)
    if words.intersection(split_names.TRAIN_NAMES):
        return "train"
    return next((name for name in split_names.EVAL_NAMES if name in words), None)


def _words(path: Path, root: Path) -> set[str]:
    """The words of a path below `root`: "annotations/instances_val2017.json" has "val"."""
    return set(re.findall(r"[a-z]+|\d+", os.path.relpath(path, root).lower())) - {"images"}


def _parts(path: str) -> list[str]:
    return re.split(r"[/\\]", folders.plain(path).lower())
