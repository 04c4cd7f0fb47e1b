"""Reads YOLO's labels: a text file for each image, with a line for each object.

An image without a file has no objects. `yolo_lines` parses a file, `yolo_layout` finds the images
and their splits, and `yolo_names` the names of the classes.
"""

import logging
import os
from collections.abc import Mapping, Sequence

from official import files
from official.datasets import folders, progress, split_names
from official.datasets.formats import pictures, yolo_layout, yolo_lines, yolo_names
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.image_records import Reading, Record
from official.datasets.formats.objects import Objects, Picture, Request
from official.datasets.formats.yolo_layout import Layout
from official.datasets.listing import Listing
from official.errors import UserError

log = logging.getLogger(__name__)

_FILES_SNIFFED = 20


def find(listing: Listing) -> list[str]:
    """Returns the files that make a folder YOLO's, if it is."""
    configs, texts = yolo_layout.config_files(listing), listing.with_suffix(".txt")
    if not (configs or texts):
        return []
    paths = list(filter(ImageIndex(listing).has_partner, texts))
    filled = filter(files.size, filter(files.is_file, paths))
    first_few = (path for path, _ in zip(filled, range(_FILES_SNIFFED), strict=False))
    return [*configs, *paths] if configs or any(map(yolo_lines.has_objects, first_few)) else []


def read(listing: Listing, paths: Sequence[str], request: Request) -> Reading[Objects]:
    index = ImageIndex(listing)
    label_files = label_files_by_image(listing, index)
    layout = yolo_layout.find(listing, index, request.named_files.get("train"), list(label_files))
    _warn_of_orphans(listing, label_files)
    if not layout.config:
        layout = yolo_layout.with_listed_backgrounds(layout, listing, index)
        _check_no_split_is_left_out(listing, layout, request.eval_only)
    labelled = {
        split: images
        for split, images in layout.images.items()
        if _has_labels(split, images, label_files)
    }
    needed = split_names.needed(
        split_names.by_use({split: split for split in labelled}), request.eval_only
    )
    of_needed = {split: labelled[split] for split in needed.values()}
    records = read_records(listing, of_needed, label_files, layout, request)

    # What a YAML file does not name is not meant. Without one, that is for `assembly` to say.
    in_no_split = set() if layout.config else set(labelled.get(None, ()))
    passed_over = [path for image, path in label_files.items() if image not in in_no_split]
    other_files = [*layout.files, *yolo_names.files(listing)]
    return Reading("YOLO", records, other_files, passed_over, states_all_splits=True)


def label_files_by_image(listing: Listing, index: ImageIndex) -> dict[str, str]:
    by_image: dict[str, str] = {}
    for path in listing.with_suffix(".txt"):
        image = index.partner_of(path)
        if image and (other := by_image.setdefault(image, path)) != path:
            raise UserError(f"Both {other} and {path} could label {image}.", advice="Remove one.")
    return by_image


def read_records(
    listing: Listing,
    images_by_split: Mapping[str | None, Sequence[str]],
    label_files: Mapping[str, str],
    layout: Layout,
    request: Request,
) -> list[Record[Objects]]:
    """The numbers are fractions, so this has to measure the images."""
    images = [image for of_split in images_by_split.values() for image in of_split]
    paths = [label_files[image] for image in images if image in label_files]
    lines = {path: yolo_lines.read(path) for path in progress.over(paths, "Reading annotations")}
    has_keypoints = yolo_lines.have_keypoints(lines, layout.has_keypoints, request.data_format)
    names_of = yolo_names.finder(listing, layout, paths)
    yolo_names.check_numbers(lines, names_of)
    size_by_image = dict(zip(images, pictures.sizes_of(images), strict=True))

    records = []
    for split, of_split in images_by_split.items():
        for image in of_split:
            path, size = label_files.get(image), size_by_image[image]
            things = []
            if path and size:
                things = yolo_lines.things(
                    path, lines[path], size, has_keypoints, request.with_masks
                )
            objects = Objects(Picture(image, None, things), names_of(path or image))
            records.append(Record(image, objects, [path] if path else [], split))
    return records


def _has_labels(split: str | None, images: Sequence[str], label_files: Mapping[str, str]) -> bool:
    without_file = [image for image in images if image not in label_files]
    if not without_file:
        return bool(images)
    folder = os.path.dirname(without_file[0])
    if len(without_file) < len(images):
        log.warning(
            f"{len(without_file):,} of {len(images):,} images have no file of labels, such as "
            f"{without_file[0]}, and so count as having no objects."
        )
        return True
    if split == "test":  # Its labels are often secret.
        return False
    raise _no_labels_error(folder, split)


def _check_no_split_is_left_out(listing: Listing, layout: Layout, eval_only: bool) -> None:
    """Without a YAML file, the layout has only the folders in which some images have labels."""
    known = {image for images in layout.images.values() for image in images}
    others = (path for path in listing.with_suffix(*folders.IMAGE_SUFFIXES) if path not in known)
    folder_by_split = {listing.split_of(f): f for f in sorted(set(map(os.path.dirname, others)))}
    by_use = split_names.by_use({split: split for split in [*layout.images, *folder_by_split]})
    for split in split_names.needed(by_use, eval_only).values():
        if split not in (*layout.images, None, "test"):
            raise _no_labels_error(folder_by_split[split], split)


def _no_labels_error(folder: str, split: str | None) -> UserError:
    return UserError(
        f"{folder} is the {split or 'train'} split, but no image there has a .txt file of labels.",
        advice="Add them, or set that folder aside with --ignore_files.",
    )


def _warn_of_orphans(listing: Listing, label_files: Mapping[str, str]) -> None:
    used = set(label_files.values())
    label_folders = set(map(os.path.dirname, used))
    others = [path for path in listing.with_suffix(".txt") if path not in used]
    beside = [path for path in others if os.path.dirname(path) in label_folders]
    if orphans := list(filter(yolo_lines.has_objects, beside)):
        log.warning(f"{len(orphans):,} files of labels have no image, such as {orphans[0]}.")
