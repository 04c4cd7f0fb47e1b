"""Lists the pairs of a segmentation data set, with the rules of those that have their own."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from official.datasets import folders, text
from official.datasets.formats import mask_folders, mask_names, mask_pairs
from official.datasets.formats.class_list import ClassList
from official.datasets.formats.mask_pairs import Pair
from official.datasets.listing import Listing
from official.errors import UserError

# The label ids that Cityscapes' benchmark scores.
_CITYSCAPES_NAMES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a published data set is stored. In these, an image may have no mask."""

    name: str
    images_dir: str | None = None
    masks_dir: str | None = None
    mask_ending: str = ""  # Other files among the masks are passed over.
    # For "train" and "eval": files that may list its images, by the ends of their paths.
    lists: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    has_test_masks: bool = True
    classes: ClassList | None = None


_PLAIN = Layout("images with masks")
_CITYSCAPES = Layout(
    "Cityscapes",
    "leftImg8bit",
    "gtFine",
    mask_ending="_labelids.png",
    has_test_masks=False,  # They are blank.
    classes=ClassList(
        list(_CITYSCAPES_NAMES.values()), values=list(_CITYSCAPES_NAMES), ignores_others=True
    ),
)
_PUBLISHED = (
    Layout(
        "VOC",
        "JPEGImages",
        "SegmentationClass",
        lists={
            "train": [
                f"ImageSets/Segmentation/{name}.txt" for name in (*folders.TRAIN_NAMES, "trainval")
            ],
            "eval": [f"ImageSets/Segmentation/{name}.txt" for name in folders.EVAL_NAMES],
        },
    ),
    _CITYSCAPES,
    dataclasses.replace(  # Its scripts number the scored classes from 0.
        _CITYSCAPES,
        mask_ending="_labeltrainids.png",
        classes=ClassList(
            list(_CITYSCAPES_NAMES.values()),
            values=list(range(len(_CITYSCAPES_NAMES))),
            ignores_others=True,
        ),
    ),
    Layout(
        "Oxford-IIIT Pet",
        "images",
        "annotations/trimaps",
        lists={"train": ["annotations/trainval.txt"], "eval": ["annotations/test.txt"]},
        classes=ClassList(["pet", "background", "border"], values=[1, 2, 3]),
    ),
)


class Found(NamedTuple):
    """What a data folder holds."""

    layout: Layout
    splits: dict[str, list[Pair]]  # "train", "eval" or both. Data without splits is all "train".
    lists: list[Path]  # The files that gave the splits.
    eval_is_test: bool


def find(listing: Listing, images_dir: str | None, masks_dir: str | None) -> Found:
    """Pairs the images of a data set with their masks. The arguments are `mask_folders.find`'s."""
    paths = _without_copies_of_masks(listing.with_suffix(*mask_pairs.SUFFIXES))
    layout = _recognise(listing, paths)
    if masks_dir and masks_dir != layout.masks_dir:
        layout = dataclasses.replace(layout, classes=None, mask_ending="")
    paths = [path for path in paths if _is_wanted(f"/{listing.relative(path)}".lower(), layout)]
    matches = mask_folders.find(
        paths, str(listing.root), images_dir or layout.images_dir, masks_dir or layout.masks_dir
    )
    if not matches:
        raise UserError(
            f"{listing.root} holds no images with masks.",
            advice="Put them in images/ and masks/ under the same names, with or without train/ "
            "and val/ above. Or name their folders with --images_dir and --masks_dir.",
        )

    def pairs_of(of_split: list[mask_folders.Match]) -> list[Pair]:
        ordered = sorted(of_split, key=lambda match: folders.natural_order(match.images.folder))
        spare = layout.name != _PLAIN.name
        return [pair for match in ordered for pair in mask_pairs.pair(*match, spare_images=spare)]

    splits = {use: pairs_of(of_split) for use, of_split in folders.by_use(matches).items()}
    lists = _split_lists(listing, layout) if list(splits) == ["train"] else {}
    listed = {use: _listed_pairs(path, splits["train"]) for use, path in lists.items()}
    listed = {use: pairs for use, pairs in listed.items() if pairs}
    if len(listed) == 2 and lists["train"].stem == "trainval":
        held_out = set(listed["eval"])
        listed["train"] = [pair for pair in listed["train"] if pair not in held_out]
    split_names = [lists["eval"].stem] if "eval" in listed else list(matches)
    return Found(layout, listed or splits, list(lists.values()), folders.has_only_test(split_names))


def _without_copies_of_masks(paths: Sequence[str]) -> list[str]:
    """LabelMe saves each mask both as a.png and as a.npy."""
    known = set(paths)

    def is_copy(path: str) -> bool:
        has_png = path.endswith(".npy") and f"{path.removesuffix('.npy')}.png" in known
        return has_png and mask_names.role(Path(path).parent.name) == "masks"

    return [path for path in paths if not is_copy(path)]


def _recognise(listing: Listing, paths: Sequence[str]) -> Layout:
    parents = {os.path.dirname(listing.relative(path)).lower() for path in paths}

    def has(folder: str | None) -> bool:
        return any(f"/{folder}/".lower() in f"/{parent}/" for parent in parents)

    def fits(layout: Layout) -> bool:
        has_folders = has(layout.images_dir) and has(layout.masks_dir)
        return has_folders and any(path.lower().endswith(layout.mask_ending) for path in paths)

    return next(filter(fits, _PUBLISHED), _PLAIN)


def _is_wanted(path: str, layout: Layout) -> bool:
    if f"/{layout.masks_dir}/".lower() not in path:
        return True
    return path.endswith(layout.mask_ending) and (layout.has_test_masks or "/test/" not in path)


def _split_lists(listing: Listing, layout: Layout) -> dict[str, Path]:
    texts = list(map(Path, listing.with_suffix(".txt")))
    found = {}
    for use, endings in layout.lists.items():
        fitting = (path for ending in endings for path in texts if path.match(ending))
        if path := next(fitting, None):
            found[use] = path
    return found


def _listed_pairs(list_file: Path, pairs: Sequence[Pair]) -> list[Pair]:
    """The pairs that a list names, in its order. Numbers may follow each name."""
    pairs_by_name: dict[str, list[Pair]] = {}
    for pair in pairs:
        parts = folders.plain(os.path.splitext(pair.image)[0]).lower().split(os.sep)
        for start in range(len(parts)):
            pairs_by_name.setdefault("/".join(parts[start:]), []).append(pair)

    listed = []
    for line in text.read_lines(list_file):
        name = folders.plain(line).lower()
        named = pairs_by_name.get(name) or pairs_by_name.get(name.split()[0], [])
        if not named and not line.startswith("#"):
            raise UserError(
                f"{list_file} names {line}, which has no mask.", advice="Add it, or drop the line."
            )
        listed += sorted(named, key=lambda pair: len(pair.image))[:1]
    return listed
