"""Opens a folder of images with annotated objects, in whichever format it has."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Literal

from official.datasets import folders
from official.datasets.formats import (
    box_checks,
    categories,
    coco_folders,
    objects,
    pictures,
    searches,
    voc,
    yolo,
)
from official.datasets.formats.detection_source import FileLoader
from official.datasets.formats.objects import (
    AnnotatedImages,
    Annotations,
    DetectionSplits,
    Request,
)
from official.datasets.listing import Listing
from official.errors import UserError

__all__ = ["on_scale", "open_splits"]

log = logging.getLogger(__name__)

Format = Literal["auto", "coco", "yolo", "voc"]

# Each has `is_present` and `read_splits`. Of several in one folder, the first is taken.
_READERS: dict[str, ModuleType] = {"coco": coco_folders, "yolo": yolo, "voc": voc}


def open_splits(
    data_dir: str | Path | None,
    *,
    data_format: Format = "auto",
    train_annotations: str | Path | None = None,
    eval_annotations: str | Path | None = None,
    eval_only: bool = False,
    with_masks: bool = False,
    skip_bad_files: bool = False,
) -> DetectionSplits:
    """Opens COCO, YOLO or VOC data, given its folder, its annotation files, or both.

    Args:
        data_dir: The folder to search for annotations and images, or one COCO or YAML file. If it
            is None, only the named files are read, and images are looked for around them.
        data_format: Which to read, if the folder has several.
        train_annotations: The COCO file to train on, or YOLO's YAML file, in place of one that the
            search finds.
        eval_annotations: The COCO file to evaluate on, likewise.
        eval_only: Skips the training split if there is an evaluation split.
        with_masks: Keeps the segmentations, and requires one for each object but crowds.
        skip_bad_files: Raises no error for an image that is missing, unreadable or not of its
            annotated size. Its example then fails when it is read, and the pipeline's screening
            for bad examples removes it.

    Returns:
        The splits that exist, in which each picture's `file_name` is the path of its image.

    Raises:
        UserError: A file is missing or cannot be used, or two files could be meant.
    """
    flags = {"train": train_annotations, "eval": eval_annotations}
    named = {use: folders.existing(p, f"--{use}_annotations") for use, p in flags.items() if p}
    if not (data_dir or named):
        raise UserError("No data is named.", advice="Give --data_dir or --train_annotations.")
    root = folders.existing(data_dir) if data_dir else next(iter(named.values()))
    looks_for_more = root.is_dir() and not (eval_only and "eval" in named)
    if data_dir and root.is_file() and root not in named.values():
        named.setdefault("train", root)
    listing = Listing(root if root.is_dir() else _folder_around(root))
    request = Request(named, looks_for_more, eval_only, with_masks, skip_bad_files)

    if (search := searches.chosen()) and data_format == "auto":
        name, splits = "coco", search.annotations(listing, request)
    else:
        name = _choose_format(listing, data_format, named)
        splits = _read_and_check(name, listing, request)
    if not splits:
        raise UserError(
            f"{listing.root} holds no {name.upper()} annotations.", advice="Check --data_dir."
        )

    for annotations in splits.values():
        objects.clean_boxes(annotations)
        if with_masks:
            objects.check_segmentations(annotations)

    images = {use: [p.file_name for p in split.pictures] for use, split in splits.items()}
    used = {use: [images[use], splits[use].files] for use in sorted(splits, reverse=True)}
    also_used = [path for split in splits.values() for path in split.other_files]
    opened = {use: _with_images(annotations) for use, annotations in splits.items()}
    account = listing.account(name.upper(), used, also_used)
    return DetectionSplits(str(listing.root), opened.get("train"), opened.get("eval"), account)


def on_scale(dataset: DetectionSplits, black_and_white: Sequence[float]) -> DetectionSplits:
    """Has the images of more than 8 bits read on one scale.

    Args:
        dataset: What `open_splits` returned.
        black_and_white: What `pixel_range.measure` returned.
    """
    train, eval = (
        _with_images(split.annotations, black_and_white) if split else None
        for split in (dataset.train, dataset.eval)
    )
    return dataclasses.replace(dataset, train=train, eval=eval)


def _read_and_check(name: str, listing: Listing, request: Request) -> dict[str, Annotations]:
    splits: dict[str, Annotations] = _READERS[name].read_splits(listing, request)
    categories.check_spelling(list(splits.values()))
    for annotations in splits.values():
        if name != "yolo":  # That reader has needed the sizes itself.
            pictures.measure(annotations, request.skip_bad_files)
        pictures.check_distinct(annotations)
        box_checks.check(annotations)
    return splits


def _choose_format(listing: Listing, data_format: Format, named: Mapping[str, Path]) -> str:
    if named:
        is_yaml = any(path.suffix.lower() in (".yaml", ".yml") for path in named.values())
        name = "yolo" if is_yaml else "coco"
        if data_format not in ("auto", name) or (is_yaml and "eval" in named):
            raise UserError(
                "--eval_annotations names a COCO file, and --train_annotations a COCO file or "
                "YOLO's YAML file.",
                advice="Drop the flag, or --data_format.",
            )
        return name
    if data_format != "auto":
        return data_format
    present = [name for name, reader in _READERS.items() if reader.is_present(listing)]
    if not present:
        raise UserError(
            f"{listing.root} holds no COCO .json file, YOLO .txt files or VOC .xml files.",
            advice="Check --data_dir, or give --train_annotations.",
        )
    if len(present) > 1:
        log.warning(
            f"{listing.root} holds annotations as {' and '.join(map(str.upper, present))}. The "
            f"first is read; --data_format {present[1]} would choose the second."
        )
    return present[0]


def _folder_around(annotation_file: Path) -> Path:
    """Returns the folder in which to look for the images of a file that was named alone."""
    folder = annotation_file.parent
    if folder.name == "annotations":
        return folder.parent  # In COCO's own layout, the image folders are beside this one.
    return folder


def _with_images(
    annotations: Annotations, black_and_white: Sequence[float] | None = None
) -> AnnotatedImages:
    paths = [picture.file_name for picture in annotations.pictures]
    return AnnotatedImages(annotations, FileLoader(paths, black_and_white))
