"""Opens a folder of images with masks or with outlines, in whichever format it has."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from official import files
from official.datasets import folders, progress
from official.datasets.formats import (
    assembly,
    class_list,
    drawn_masks,
    mask_layouts,
    mvtec,
    object_formats,
    object_splits,
    objects,
    page_pairs,
    pair_lists,
    searches,
)
from official.datasets.formats.class_list import ClassList
from official.datasets.formats.image_records import Reading
from official.datasets.formats.objects import Request
from official.datasets.formats.page_pairs import PagePair, PairedDataset
from official.datasets.formats.pages import Page
from official.datasets.listing import Listing
from official.errors import UserError

log = logging.getLogger(__name__)

# The values of --data_format.
Format = Literal["auto", "masks", "coco", "yolo", "yolo_polygons", "labelme", "via", "cvat"]

_HOW_TO_USE = (
    "If it has outlines, choose its format or masks with --data_format. If it lists a split, call "
    "it train.txt or val.txt."
)


def find(
    data_dir: Path,
    *,
    images_dir: str | None = None,
    masks_dir: str | None = None,
    class_list_file: str | None = None,
    skip_bad_files: bool = False,
    data_format: Format = "auto",
    label_column: str | None = None,
) -> PairedDataset:
    """Lists a data set's examples. Each slice of a TIFF stack is one.

    Args:
        data_dir: The data set's folder.
        images_dir: The name of the images' folders in it, or the end of their path.
        masks_dir: Likewise. By default, both are recognised.
        class_list_file: The file that names the classes. By default, it is looked for.
        skip_bad_files: Whether a file that cannot be opened is listed, and not an error.
        data_format: "masks", or a format of outlines. By default, the folder must have only one.
        label_column: The attribute that names the class of VIA's regions.
    """
    if files.is_file(data_dir):
        raise UserError(
            f"{data_dir} is a file.", advice="Give --data_dir the folder that holds the data."
        )
    if (search := searches.chosen()) and data_format == "auto":
        return search.paired_files(data_dir, images_dir, masks_dir, skip_bad_files)
    listing = Listing(data_dir)
    wants_masks = data_format == "masks" or bool(images_dir or masks_dir or class_list_file)
    if wants_masks and data_format not in ("auto", "masks"):
        raise UserError(
            "--images_dir, --masks_dir and --class_list are for files of masks.",
            advice=f"Drop them, or --data_format {data_format}.",
        )

    if data_format in ("auto", "masks") and (found := _read_masks(listing, images_dir, masks_dir)):
        reading, classes = found
        if data_format == "masks" or masks_dir:  # That sets any outlines aside.
            outlines = object_formats.find(listing).values()
            reading = reading.passing_over([path for paths in outlines for path in paths])
        return _with_mask_files(listing, reading, classes, class_list_file, skip_bad_files)

    present = {} if wants_masks else object_formats.find(listing)
    if not present:
        raise UserError(
            f"{listing.root} holds no images with masks.",
            advice="Put them in images/ and masks/ under the same names, with or without train/ "
            "and val/ above. Or name their folders with --images_dir and --masks_dir.",
        )
    request = Request(
        data_format,
        named_files={},
        searches=True,
        eval_only=False,
        with_masks=True,
        skip_bad_files=skip_bad_files,
        label_column=label_column,
        as_masks=True,
    )
    return _with_outlines(listing, object_formats.read(listing, present, request), skip_bad_files)


def _read_masks(
    listing: Listing, images_dir: str | None, masks_dir: str | None
) -> tuple[Reading[Sequence[str]], ClassList] | None:
    """A record's annotation is the paths of its masks. The classes are those of the format."""
    may_be_mvtec = images_dir in (None, mvtec.FOLDERS[0]) and masks_dir in (None, mvtec.FOLDERS[1])
    if may_be_mvtec and (reading := mvtec.read(listing)):
        return reading, ClassList(["defect"])
    layout = mask_layouts.recognise(listing)
    reading = None if images_dir or masks_dir else pair_lists.read(listing)
    if reading is None:
        return mask_layouts.read(listing, layout, images_dir, masks_dir)
    if pair_lists.are_all_for_evaluation(listing) and (
        in_folders := mask_layouts.read(listing, layout, None, None)
    ):
        listed = {record.image for record in reading.records}
        others = [record for record in in_folders[0].records if record.image not in listed]
        reading = dataclasses.replace(reading, records=[*reading.records, *others])
    classes = mask_layouts.classes_of(assembly.files_of(reading.records))
    return reading.passing_over(layout.passed_over(listing)), classes


def _with_mask_files(
    listing: Listing,
    reading: Reading[Sequence[str]],
    classes_of_format: ClassList,
    class_list_file: str | None,
    skip_bad_files: bool,
) -> PairedDataset:
    chosen = folders.existing(class_list_file, "--class_list") if class_list_file else None
    lists = class_list.Lists(listing, assembly.files_of(reading.records), chosen)
    found = assembly.assemble(
        listing, reading.using(lists.files), how_to_use=_HOW_TO_USE, skip_bad_files=skip_bad_files
    )
    used = [record for records in found.splits.values() for record in records]
    stacks = page_pairs.possible_stacks([*(r.image for r in used), *assembly.files_of(used)])
    splits: dict[str, list[PagePair]] = {}
    for use, records in found.splits.items():
        splits[use] = []
        for record in progress.over(records, "Counting slices"):
            listed = lists.of(record.annotation[0]) if record.annotation else None
            splits[use] += page_pairs.of_files(
                record.image, record.annotation, listed, skip_bad_files, stacks
            )

    all_pairs = [pair for pairs in splits.values() for pair in pairs]
    _warn_of_several_masks(all_pairs)
    classes = next((pair.classes for pair in all_pairs if pair.classes), classes_of_format)
    are_strata = reading.format == mvtec.FORMAT
    return PairedDataset(
        listing.root, splits, classes, found.account, found.eval_is_test, are_strata
    )


def _with_outlines(
    listing: Listing, reading: Reading[objects.Objects], skip_bad_files: bool
) -> PairedDataset:
    found = assembly.assemble(
        listing, reading, how_to_use=_HOW_TO_USE, skip_bad_files=skip_bad_files
    )
    annotations = object_splits.annotations(found, skip_bad_files)
    splits = {}
    for use, of_split in annotations.items():
        objects.check_segmentations(of_split)
        splits[use] = [PagePair(Page(mask.image), mask) for mask in drawn_masks.of_split(of_split)]
    classes = ClassList(drawn_masks.class_names(annotations.values()))
    return PairedDataset(listing.root, splits, classes, found.account, found.eval_is_test)


def _warn_of_several_masks(pairs: Sequence[PagePair]) -> None:
    if several := [pair for pair in pairs if pair.more_masks]:
        log.warning(
            f"{len(several):,} of the images, such as {several[0].image}, have several masks. "
            "The objects of all are used."
        )
