"""Opens a folder of images with annotated objects, in whichever format it has."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from official import files
from official.datasets import folders
from official.datasets.formats import (
    assembly,
    box_checks,
    categories,
    object_formats,
    object_splits,
    objects,
    searches,
)
from official.datasets.formats.detection_source import FileLoader
from official.datasets.formats.objects import (
    AnnotatedImages,
    Annotations,
    DetectionSplits,
    Request,
)
from official.datasets.listing import Account, Listing
from official.errors import UserError

__all__ = ["on_scale", "open_splits"]

Format = Literal[
    "auto", "coco", "yolo", "yolo_keypoints", "yolo_polygons", "voc", "labelme", "via", "cvat"
]


def open_splits(
    data_dir: str | Path | None,
    *,
    data_format: Format = "auto",
    train_annotations: str | Path | None = None,
    eval_annotations: str | Path | None = None,
    eval_only: bool = False,
    with_masks: bool = False,
    skip_bad_files: bool = False,
    label_column: str | None = None,
    clip_boxes: bool = False,
) -> DetectionSplits:
    """Opens COCO, YOLO, VOC, LabelMe, VIA or CVAT data, given its folder or its COCO files.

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
        label_column: The attribute that names the class of VIA's regions.
        clip_boxes: If False, it is an error when many boxes pass their image's edge.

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
    looks_for_more = files.is_dir(root) and not (eval_only and "eval" in named)
    if data_dir and files.is_file(root) and root not in named.values():
        named.setdefault("train", root)
    listing = Listing(root if files.is_dir(root) else _folder_around(root))
    data_format_named = _format_of_named(named, data_format) if named else data_format
    request = Request(
        data_format_named,
        named,
        looks_for_more,
        eval_only,
        with_masks,
        skip_bad_files,
        label_column,
    )

    if search := searches.chosen():
        splits, account = search.annotations(listing, request)
    else:
        splits, account = _read(listing, request, clip_boxes)
    for annotations in splits.values():
        objects.clean_boxes(annotations)
        if with_masks:
            objects.check_segmentations(annotations)
    opened = {use: _with_images(annotations) for use, annotations in splits.items()}
    return DetectionSplits(
        files.as_given(listing.root), opened.get("train"), opened.get("eval"), account
    )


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


def _read(
    listing: Listing, request: Request, clip_boxes: bool
) -> tuple[dict[str, Annotations], Account]:
    present = object_formats.find(listing, request.eval_only) if request.searches else {}
    if not present and request.data_format == "auto":
        raise UserError(
            f"{listing.root} holds no annotations of {object_formats.NAMES}.",
            advice="Check --data_dir, or give --train_annotations.",
        )
    found = assembly.assemble(
        listing,
        object_formats.read(listing, present, request),
        how_to_use="If it is a COCO file, name it with --train_annotations or --eval_annotations.",
        eval_only=request.eval_only,
        skip_bad_files=request.skip_bad_files,
        searches=request.searches,
    )
    splits = object_splits.annotations(found, request.skip_bad_files)
    categories.check_shared_names(list(splits.values()))
    for annotations in splits.values():
        box_checks.check(annotations, clip_boxes)
    return splits, found.account


def _format_of_named(named: Mapping[str, Path], data_format: Format) -> str:
    is_yaml = any(path.suffix.lower() in (".yaml", ".yml") for path in named.values())
    name = "yolo" if is_yaml else "coco"
    if not data_format.startswith(("auto", name)) or (is_yaml and "eval" in named):
        raise UserError(
            "--eval_annotations names a COCO file, and --train_annotations a COCO file or "
            "YOLO's YAML file.",
            advice="Drop the flag, or --data_format.",
        )
    return name if data_format == "auto" else data_format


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
