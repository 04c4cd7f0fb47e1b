"""Lists the pairs of a segmentation data set, with the rules of those that have their own."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from official.datasets import folders
from official.datasets.formats import mask_folders, mask_names, mask_pairs
from official.datasets.formats.class_list import ClassList
from official.datasets.formats.image_records import Reading, Record
from official.datasets.formats.mask_pairs import Pair
from official.datasets.listing import Listing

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
    other_folders: Sequence[str] = ()  # Their lists and annotations are for other tasks.
    has_test_masks: bool = True
    classes: ClassList | None = None

    def passed_over(self, listing: Listing) -> list[str]:
        return [path for folder in self.other_folders for path in listing.below(folder)]

    def with_masks_in(self, masks_dir: str | None) -> "Layout":
        """Other masks than its own have other names and classes."""
        if masks_dir in (None, self.masks_dir):
            return self
        return dataclasses.replace(self, classes=None, mask_ending="")


_PLAIN = Layout("images with masks")
_CITYSCAPES = Layout(
    "Cityscapes",
    "leftImg8bit",
    "gtFine",
    mask_ending="_labelids.png",
    other_folders=("gtFine",),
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
        other_folders=("Annotations", "ImageSets"),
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
        other_folders=("annotations",),
        classes=ClassList(["pet", "background", "border"], values=[1, 2, 3]),
    ),
)


def recognise(listing: Listing) -> Layout:
    paths = listing.with_suffix(*mask_pairs.SUFFIXES)
    parents = {os.path.dirname(listing.relative(path)).lower() for path in paths}

    def has(folder: str | None) -> bool:
        return any(f"/{folder}/".lower() in f"/{parent}/" for parent in parents)

    def fits(layout: Layout) -> bool:
        has_folders = has(layout.images_dir) and has(layout.masks_dir)
        return has_folders and any(path.lower().endswith(layout.mask_ending) for path in paths)

    return next(filter(fits, _PUBLISHED), _PLAIN)


def classes_of(masks: Sequence[str]) -> ClassList:
    """Those of the published data set that these masks are from, if any."""
    paths = [f"/{path}".lower() for path in masks]
    for layout in _PUBLISHED:
        folder = f"/{layout.masks_dir}/".lower()
        if all(folder in path and path.endswith(layout.mask_ending) for path in paths):
            return layout.classes or ClassList()
    return ClassList()


def read(
    listing: Listing, layout: Layout, images_dir: str | None, masks_dir: str | None
) -> tuple[Reading[Sequence[str]], ClassList] | None:
    """Returns records of the paths of each image's masks, and the layout's own classes."""
    layout = layout.with_masks_in(masks_dir)
    chosen = _for_all_splits(images_dir), _for_all_splits(masks_dir)
    matches = find_matches(listing, layout, *chosen)
    if not matches:
        return None
    all_matches = [match for of_split in matches.values() for match in of_split]
    if not (masks_dir or layout.masks_dir):
        mask_folders.check_no_other_masks(all_matches)
    records = [
        Record[Sequence[str]](pair.image, pair.masks, pair.masks, split)
        for split, of_split in matches.items()
        for pair in pairs_of(of_split, layout)
    ]
    reading = Reading(
        layout.name,
        records,
        passed_over=layout.passed_over(listing),
        lists_folder="ImageSets/Segmentation",
        states_all_splits=True,
    )
    return reading, layout.classes or ClassList()


def find_matches(
    listing: Listing, layout: Layout, images_dir: str | None, masks_dir: str | None
) -> dict[str | None, list[mask_folders.Match]]:
    """As `mask_folders.find`, by the rules of a layout."""
    paths = _without_copies_of_masks(listing.with_suffix(*mask_pairs.SUFFIXES))
    paths = [path for path in paths if _is_wanted(f"/{listing.relative(path)}".lower(), layout)]
    return mask_folders.find(
        paths, str(listing.root), images_dir or layout.images_dir, masks_dir or layout.masks_dir
    )


def pairs_of(matches: Sequence[mask_folders.Match], layout: Layout) -> list[Pair]:
    ordered = sorted(matches, key=lambda match: folders.natural_order(match.images.folder))
    spare = layout.name != _PLAIN.name
    return [
        pair
        for match in ordered
        for pair in mask_pairs.pair(match.images, match.masks, spare_images=spare)
    ]


def _for_all_splits(chosen: str | None) -> str | None:
    """Whoever names Training_Images means Test_Images too, so that becomes "Images"."""
    if chosen is None or os.path.isabs(chosen):
        return chosen
    return re.sub(r"(?i)^train(ing)?[-_ /](?=.)|(?<=.)[-_ /]train(ing)?/?$", "", chosen)


def _without_copies_of_masks(paths: Sequence[str]) -> list[str]:
    """LabelMe saves each mask both as a.png and as a.npy."""
    known = set(paths)

    def is_copy(path: str) -> bool:
        has_png = path.endswith(".npy") and f"{path.removesuffix('.npy')}.png" in known
        return has_png and mask_names.role(Path(path).parent.name) == "masks"

    return [path for path in paths if not is_copy(path)]


def _is_wanted(path: str, layout: Layout) -> bool:
    if f"/{layout.masks_dir}/".lower() not in path:
        return True
    return path.endswith(layout.mask_ending) and (layout.has_test_masks or "/test/" not in path)
