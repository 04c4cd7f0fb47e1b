"""Takes the first format that fits a folder of labelled images."""

from collections.abc import Callable
from pathlib import Path

from official.datasets import folders, split_names
from official.datasets.formats import cifar, class_splits, idx, record_layouts, tiny_imagenet
from official.datasets.formats.class_splits import Splits
from official.errors import UserError
from official.migrate.v0_2 import class_folders, tfds


def recognise(data_dir: Path) -> tuple[str, Splits]:
    """Returns the name of the format, and the splits. A damaged record fails only when read."""
    readers: dict[str, Callable[[Path], Splits]] = {
        "tensorflow-datasets": lambda folder: tfds.read_splits(folder, skip_bad_files=True),
        "TFRecords": _imagenet_records,
        "CIFAR": lambda folder: class_splits.from_arrays(*cifar.read_splits(folder)),
        "Tiny ImageNet": tiny_imagenet.read_splits,
    }
    nested = list(folders.nested(data_dir))
    for folder in nested:
        for name, read in readers.items():
            if splits := read(folder):
                return name, splits
    if splits := class_splits.from_arrays(idx.read_splits(data_dir)):
        return "IDX", splits
    if nested and (splits := class_folders.read_splits(nested[-1])):
        return "class folders", splits
    raise UserError(f"{data_dir} holds no labelled images.", advice="Check --data_dir.")


def _imagenet_records(root: Path) -> Splits:
    inner = [
        folders.child(root, names) for names in (split_names.TRAIN_NAMES, split_names.EVAL_NAMES)
    ]
    paths = [path for folder in [root, *inner] if folder for path in folders.files_in(folder)]
    shards = record_layouts.shards_named(paths, record_layouts.IMAGENET_SHARD)
    return record_layouts.open_splits(shards, record_layouts.IMAGENET_KEYS, skip_bad_files=True)
