"""Finds which mask belongs to which image, in the layouts that data sets and tools use."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from official import files
from official.datasets import folders, split_names, text
from official.errors import UserError
from official.migrate.v0_2 import images

IMAGE_WORDS = (
    "images",
    "image",
    "imgs",
    "img",
    "volume",
    "raw",
    "inputs",
    "input",
    "sat",
    "frames",
)
MASK_WORDS = (
    *("masks", "mask", "labels", "label", "annotations", "annotation", "annot", "trimaps"),
    *("segmentations", "segmentation", "seg", "groundtruth", "ground_truth", "gt", "targets"),
)
SUFFIXES = (*images.SUFFIXES, ".npy")
_SPLITS = {"train": split_names.TRAIN_NAMES, "eval": split_names.EVAL_NAMES}

Pair = tuple[str, str]  # The paths of an image and its mask.


def find(data_dir: Path) -> dict[str, list[Pair]]:
    """Returns the pairs of "train", "eval" or both."""
    folder = data_dir
    while files.is_dir(folder):
        if found := _voc(folder) or _split_folders(folder) or _unsplit(folder):
            return found
        if len(inner := folders.folders_in(folder)) != 1:
            break
        folder = inner[0]
    raise UserError(
        f"{data_dir} holds no images with masks.",
        advice="Put them in images/ and masks/ under the same names, with or without train/ and "
        "val/ above.",
    )


def _voc(root: Path) -> dict[str, list[Pair]]:
    pictures, masks = (folders.child(root, [name]) for name in ("JPEGImages", "SegmentationClass"))
    if not (pictures and masks):
        return {}
    # Most of VOC's images are for its other tasks, and have no mask.
    pairs = _pair_folders(pictures, masks, spare_images=True)
    by_name = {_key(pair[1], masks): pair for pair in pairs}
    found = {}
    for use, names in _SPLITS.items():
        lists = (root / "ImageSets/Segmentation" / f"{name}.txt" for name in names)
        if listing := next(filter(files.exists, lists), None):
            wanted = [folders.plain(line).lower() for line in text.read_lines(listing)]
            if missing := [name for name in wanted if name not in by_name]:
                raise UserError(f"{listing} names {missing[0]}, which has no mask in {masks}.")
            found[use] = [by_name[name] for name in wanted]
    return found or {"train": pairs}


def _split_folders(root: Path) -> dict[str, list[Pair]]:
    found = {}
    for use, names in _SPLITS.items():
        if pairs := next(filter(None, (_split(root, name) for name in names)), None):
            found[use] = pairs
    return found


def _split(root: Path, name: str) -> list[Pair]:
    """Looks for train/images, images/train, train_images, and train beside trainannot."""

    def folder_of(words: Sequence[str]) -> Path | None:
        above = folders.child(root, words)
        joined = [f"{name}{joint}{word}" for word in words for joint in ("_", "-", "")]
        return (above and folders.child(above, [name])) or folders.child(root, joined)

    own = folders.child(root, [name])
    pictures, masks = folder_of(IMAGE_WORDS) or own, folder_of(MASK_WORDS)
    if pictures and masks:
        return _pair_folders(pictures, masks)
    if own:
        return _pairs_in(own)
    stacks = [
        p for p in _loose_files(root) if _without(_key(p, root), IMAGE_WORDS + MASK_WORDS) == name
    ]
    return _pair_mixed(stacks, root)


def _unsplit(root: Path) -> dict[str, list[Pair]]:
    return {"train": pairs} if (pairs := _pairs_in(root)) else {}


def _pairs_in(folder: Path) -> list[Pair]:
    pictures, masks = folders.child(folder, IMAGE_WORDS), folders.child(folder, MASK_WORDS)
    if pictures and masks:
        return _pair_folders(pictures, masks)
    return _pair_mixed(_loose_files(folder), folder)


def _loose_files(folder: Path) -> list[str]:
    return [str(path) for path in folders.files_in(folder) if path.suffix.lower() in SUFFIXES]


def _pair_folders(pictures: Path, masks: Path, spare_images: bool = False) -> list[Pair]:
    found = [_by_key(folders.images_below(f, SUFFIXES), f) for f in (pictures, masks)]
    if (
        not found[1].keys() <= found[0].keys()
    ):  # Names differ by words such as _mask, or CamVid's _L.
        found = [
            _by_key(found[0].values(), pictures, IMAGE_WORDS),
            _by_key(found[1].values(), masks, (*MASK_WORDS, "l")),
        ]
    return _match(found[0], found[1], spare_images)


def _pair_mixed(paths: Sequence[str], folder: Path) -> list[Pair]:
    """Images and masks in one folder, where a word in its name tells a mask."""
    masks = {p for p in paths if _without(_key(p, folder), MASK_WORDS) != _key(p, folder)}
    if not masks:
        return []
    pictures = _by_key((p for p in paths if p not in masks), folder, IMAGE_WORDS)
    return _match(pictures, _by_key(sorted(masks), folder, MASK_WORDS), spare_images=False)


def _match(pictures: dict[str, str], masks: dict[str, str], spare_images: bool) -> list[Pair]:
    lonely = [f"{masks[key]} has no image" for key in sorted(masks.keys() - pictures.keys())]
    if not spare_images:
        lonely += [f"{pictures[key]} has no mask" for key in sorted(pictures.keys() - masks.keys())]
    if lonely:
        raise UserError(
            f"{lonely[0]} of the same name ({len(lonely)} unpaired in all).",
            advice="Add or remove it.",
        )
    return [(pictures[key], masks[key]) for key in sorted(masks, key=_by_number)]


def _by_key(paths: Iterable[str], folder: Path, words: Sequence[str] = ()) -> dict[str, str]:
    found: dict[str, str] = {}
    for path in paths:
        if (first := found.setdefault(_without(_key(path, folder), words), path)) != path:
            raise UserError(
                f"{first} and {path} would pair with the same file.", advice="Rename one."
            )
    return found


def _key(path: str, folder: Path) -> str:
    return folders.plain(os.path.splitext(os.path.relpath(path, folder))[0]).lower()


def _without(key: str, words: Sequence[str]) -> str:
    """Takes one of `words` off the start or the end of a file's name."""
    either = "|".join(words)
    pattern = rf"((^|[-_. ])({either})$|(^|(?<=/))({either})([-_. ]|(?=\d)))"
    return re.sub(pattern, "", key, count=1) if words else key


def _by_number(key: str) -> list[str | int]:
    """Sorts slice 2 before slice 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", key))]
