"""The splits that every reader of labelled images returns, made from arrays or from image files."""

import dataclasses
import logging
import os
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from official.datasets import fetching, file_hashes, folder_flags, folders, split_names
from official.datasets.cropping import Croppable, Encoded, ImageSource
from official.datasets.entries import Entries, cached
from official.datasets.formats import assembly, idx, pixel_range
from official.datasets.formats.assembly import Assembled
from official.datasets.formats.image_records import Record
from official.datasets.listing import Paths
from official.datasets.source import ArraySource, Example, FilePart, Source, digest, on_host
from official.errors import UserError

__all__ = ["ImageFiles", "Split", "Splits", "from_arrays", "from_files"]

log = logging.getLogger(__name__)

MAX_MULTI_LABEL_CELLS = 1 << 30  # Images times classes. The labels take a byte for each.


@dataclasses.dataclass(frozen=True)
class Split:
    """The training or the evaluation part of a data set of labelled images.

    Labels need not start at 0, and two splits may give one class different labels. It is the
    name that identifies a class.

    If images have several classes, `labels` is uint8 [examples, classes] of zeros and ones. An
    example then has its row as "has_class", in place of "label".
    """

    source: Source  # {"image": uint8 [height, width, 1 or 3], "label": int32 []}
    labels: np.ndarray  # int32 [examples]: every label, known without decoding an image.
    names: Mapping[int, str]  # The class name of each label, in the order of the labels.
    files: Sequence[Paths] = ()  # What it was read from, by sort: the images, and a table, say.
    is_test: bool = False  # Whether the data set calls it a test split.

    @property
    def is_multi_label(self) -> bool:
        return self.labels.ndim == 2


Names = tuple[str, ...]  # The annotation of a `Record` here: the names of the image's classes.
Splits = dict[str, Split]  # The keys are "train", "eval" or both.


def from_arrays(arrays: Mapping[str, idx.Labelled], names: Sequence[str] = ()) -> Splits:
    """Makes splits of images that are in memory.

    Args:
        arrays: The images and labels of each split.
        names: The class names of the labels 0, 1, 2 and so on. By default they are the numbers.

    Returns:
        A split for each key of `arrays`.
    """
    if not arrays:
        return {}
    if not names:
        largest_label = max(int(labelled.labels.max()) for labelled in arrays.values())
        names = [str(label) for label in range(largest_label + 1)]
    name_by_label = dict(enumerate(names))

    splits = {}
    for split_name, labelled in arrays.items():
        source = ArraySource(image=labelled.images, label=labelled.labels)
        is_test = split_name == "eval"  # IDX, CIFAR and Keras's archives have no other.
        files = [labelled.files]
        splits[split_name] = Split(source, labelled.labels, name_by_label, files, is_test)
    return splits


def from_files(root: Path, paths_by_class: Mapping[str, Sequence[str]]) -> Split | None:
    """Makes a split of image files.

    Args:
        root: A folder that all the paths start with.
        paths_by_class: The image files of each class name. The classes that have any are
            numbered from 0, in this order.

    Returns:
        The split, or None if there are no files.
    """
    class_names = [name for name, class_paths in paths_by_class.items() if class_paths]
    if not class_names:
        return None
    paths = [path for name in class_names for path in paths_by_class[name]]
    class_sizes = [len(paths_by_class[name]) for name in class_names]
    labels = np.repeat(np.arange(len(class_names), dtype=np.int32), class_sizes)
    source = ImageFiles(root, paths, labels, class_names)
    return Split(source, labels, dict(enumerate(class_names)), [paths])


def from_records(root: Path, found: Assembled[Names], order: Callable[[str], Any]) -> Splits:
    """`order` is the sort key of the class names. Records whose image is missing are left out."""
    all_records = [record for records in found.splits.values() for record in records]
    is_multi_label = any(len(record.annotation) != 1 for record in all_records)
    if fault := assembly.describe_missing(all_records):
        log.warning(f"Skipped: {fault}")
    splits = {}
    for use, records in found.splits.items():
        records = [record for record in records if not record.is_missing]
        names = sorted({name for record in records for name in record.annotation}, key=order)
        split = (_with_several_classes if is_multi_label else _with_one_class)(root, records, names)
        if split:
            files = [*split.files, assembly.files_of(records)]
            is_test = use == "eval" and found.eval_is_test
            splits[use] = dataclasses.replace(split, files=files, is_test=is_test)
    return splits


def _with_one_class(root: Path, records: Sequence[Record[Names]], names: list[str]) -> Split | None:
    paths_by_class: dict[str, list[str]] = {name: [] for name in names}
    for record in records:
        paths_by_class[record.annotation[0]].append(record.image)
    return from_files(root, paths_by_class)


def _with_several_classes(
    root: Path, records: Sequence[Record[Names]], names: list[str]
) -> Split | None:
    if not records:
        return None
    if len(records) * len(names) > MAX_MULTI_LABEL_CELLS:
        raise UserError(
            f"{records[0].files[0]} has {len(names):,} classes for {len(records):,} images. With "
            f"several classes an image, their product may be at most {MAX_MULTI_LABEL_CELLS:,}.",
            advice="Leave out rare classes.",
        )
    column_by_name = {name: column for column, name in enumerate(names)}
    has_class = np.zeros([len(records), len(names)], np.uint8)
    for row, record in zip(has_class, records, strict=True):
        row[[column_by_name[name] for name in record.annotation]] = 1
    paths = [record.image for record in records]
    return Split(
        ImageFiles(root, paths, has_class, names), has_class, dict(enumerate(names)), [paths]
    )


def marking_test(splits: Splits, named: Container[str | None]) -> Splits:
    """Sets `is_test`, given the names among which `split_names.by_use` has chosen these splits."""
    if "eval" in splits and split_names.has_only_test(named):
        return splits | {"eval": dataclasses.replace(splits["eval"], is_test=True)}
    return splits


class ImageFiles(ImageSource):
    """Image files, read on demand: {"image": uint8 [height, width, 3], "label": int32 []}.

    Args:
        root: A folder that all the paths start with. The fingerprint leaves it out, so that the
            data may move.
        paths: The image files.
        labels: int32 [files], or uint8 [files, classes] as in `Split`.
        class_names: The name of each label, for the run's manifest. By default its number.

    Attributes:
        paths: As given.
        pixel_range: What `pixel_range.measure` found, if it is set before any example is read.
    """

    def __init__(
        self, root: Path, paths: Sequence[str], labels: np.ndarray, class_names: Sequence[str] = ()
    ) -> None:
        root_length = len(str(root))
        relative_paths = (folders.plain(path[root_length:]) for path in paths)
        self._fingerprint = digest([digest(relative_paths), labels])
        self._paths = on_host([os.fsencode(path) for path in paths])
        self._labels = on_host(labels)
        self._class_names = class_names
        self._converts = folder_flags.current().convert_images
        self.paths = paths
        self.pixel_range: Sequence[float] | None = None

    def __len__(self) -> int:
        return len(self._labels)

    def open(self, index: tf.Tensor) -> tuple[Croppable, Example]:
        path = tf.gather(self._paths, index)
        read_unusual = pixel_range.reader(self.pixel_range, self._converts)
        image = Encoded(fetching.read_file(path), path, read_unusual)
        field = "label" if self._labels.shape.rank == 1 else "has_class"
        return image, {field: tf.gather(self._labels, index)}

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached
    def manifest_entries(self) -> Entries:
        names = [folders.encodable(name) for name in self._class_names]
        values = self._labels.numpy()
        if values.ndim == 2:
            labels = ("|".join(names[label] for label in np.flatnonzero(row)) for row in values)
        else:
            labels = (names[label] if names else str(label) for label in values.tolist())
        return Entries.of("files", self.paths, file_hashes.of_files(self.paths), labels)

    def file_of(self, index: int) -> FilePart | None:
        return self.paths[index], None

    def name(self, index: int) -> str:
        return self.paths[index]
