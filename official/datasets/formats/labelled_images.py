"""Recognises the format of a folder of labelled images, and opens its splits."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from official.datasets import folders
from official.datasets.formats import (
    cifar,
    class_folders,
    class_splits,
    idx,
    record_layouts,
    tiny_imagenet,
)
from official.datasets.formats.class_splits import Splits
from official.errors import UserError

__all__ = ["LabelledImages", "recognise"]


class LabelledImages(NamedTuple):
    """A data set for image classification."""

    format_name: str  # For messages, such as "CIFAR" or "class folders".
    splits: Splits  # "train", "eval" or both.


def recognise(data_dir: Path) -> LabelledImages:
    """Opens class folders, CIFAR, Tiny ImageNet, TFRecords, tensorflow-datasets or IDX files.

    Args:
        data_dir: The data set's folder, or one that holds only that folder. It may also be an
            `.npz` archive like Keras's `mnist.npz`.

    Returns:
        The first format that fits, and its splits.

    Raises:
        UserError: No format fits, or the files of the one that fits are damaged.
    """
    innermost_folder = None
    for folder in _nested_folders(data_dir):
        innermost_folder = folder
        for format_name, read_splits in _READERS_WITH_FIXED_FILE_NAMES.items():
            splits = read_splits(folder)
            if splits:
                return LabelledImages(format_name, splits)

    arrays = idx.read_splits(data_dir)  # This reader searches the subfolders by itself.
    if arrays:
        return LabelledImages("IDX", class_splits.from_arrays(arrays))

    # Class folders come last, because nearly any tree of images can be read as those.
    if innermost_folder is not None:
        splits = class_folders.read_splits(innermost_folder)
        if splits:
            return LabelledImages("class folders", splits)

    raise UserError(
        f"{data_dir} holds no labelled images. Put them in a folder for each class, such as "
        "train/cat/1.jpg, or give CIFAR, Tiny ImageNet, TFRecord or IDX files. Unpack archives."
    )


def _nested_folders(data_dir: Path) -> Iterator[Path]:
    """Yields `data_dir`, its only subfolder, that one's only subfolder, and so on.

    Archives unpack into a folder of their own, and tensorflow-datasets nests a name and a version.
    It stops above a split's folder, and yields nothing if `data_dir` is a file.
    """
    folder = data_dir
    while folder.is_dir():
        yield folder
        subfolders = folders.folders_in(folder)
        if len(subfolders) != 1 or class_folders.is_split_folder(subfolders[0]):
            return
        folder = subfolders[0]


def _read_cifar(folder: Path) -> Splits:
    dataset = cifar.read_splits(folder)
    return class_splits.from_arrays(dataset.splits, dataset.class_names)


# They are tried in this order. Each returns no splits for a folder that is not in its format.
_READERS_WITH_FIXED_FILE_NAMES: dict[str, Callable[[Path], Splits]] = {
    "tensorflow-datasets": record_layouts.read_tensorflow_datasets,
    "TFRecords": record_layouts.read_imagenet,
    "CIFAR": _read_cifar,
    "Tiny ImageNet": tiny_imagenet.read_splits,
}
