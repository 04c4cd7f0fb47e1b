"""Opens the TFRecord shards of each split, and finds them by the names that two tools give them.

ImageNet's scripts   train-00000-of-01024, validation-00000-of-00128
tensorflow-datasets  cifar10-train.tfrecord-00000-of-00001, dataset_info.json, features.json
"""

import collections
import dataclasses
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from official import files
from official.datasets import folders, split_names, text
from official.datasets.formats.class_splits import Split, Splits
from official.datasets.formats.records import Keys, RecordSource
from official.errors import UserError

__all__ = ["open_splits", "read_tensorflow_datasets"]

log = logging.getLogger(__name__)

Shards = Mapping[str, Sequence[Path]]  # Under "train", "eval" or both.

MAX_TFDS_CLASSES = 1_000_000  # Each label below the largest is a class, used or not.

# In these patterns for the names of shards, {split} stands for a word such as "train" or "val".
IMAGENET_SHARD = r"{split}(\.tfrecords?)?-\d+-of-\d+(\.tfrecords?)?"
TFDS_FILES = ("dataset_info.json", "features.json")
_TFDS_SHARD = r".+-{split}\.tfrecord-\d+-of-\d+"
IMAGENET_KEYS = Keys(
    image="image/encoded", label="image/class/label", class_name="image/class/synset"
)


def open_splits(shards: Shards, keys: Keys, skip_bad_files: bool = False) -> Splits:
    """Opens records whose classes are the labels that occur.

    So ImageNet's labels, which are 1 to 1000, make 1000 classes and not 1001.

    Args:
        shards: The files of "train", "eval" or both.
        keys: The features to read.
        skip_bad_files: As for `RecordSource`.
    """
    sources = _open_sources(shards, keys, skip_bad_files)
    labels: set[int] = set()
    recorded_names: dict[int, str] = {}
    for source in sources.values():
        labels.update(np.unique(source.labels).tolist())
        recorded_names.update(source.class_names)
    name_by_label = {label: recorded_names.get(label, str(label)) for label in sorted(labels)}
    return {
        use: Split(source, source.labels, name_by_label, [shards[use]])
        for use, source in sources.items()
    }


def read_tensorflow_datasets(
    root: Path, skip_bad_files: bool = False, label_feature: str | None = None
) -> Splits:
    """Opens a data set that tensorflow-datasets has prepared, without needing that library.

    Args:
        root: The folder of one version, which holds `dataset_info.json` and `features.json`.
        skip_bad_files: As for `RecordSource`.
        label_feature: The name of the label. By default it is "label", or the only class label.

    Returns:
        The splits that are labelled, or nothing if this is no such folder.
    """
    if not is_tfds(root):
        return {}
    keys = _choose_tfds_keys(root, label_feature)
    splits = open_tfds(root, keys, skip_bad_files)
    labelled = {use: _labelled(split) for use, split in splits.items()}
    if not any(labelled.values()):
        raise UserError(
            f"{root} has no labelled TFRecords.", advice="Prepare it with file_format='tfrecord'."
        )
    return {use: split for use, split in labelled.items() if split}


def is_tfds(folder: Path) -> bool:
    return all(files.exists(folder / name) for name in TFDS_FILES)


def open_tfds(root: Path, keys: Keys, skip_bad_files: bool) -> Splits:
    """Keeps the examples that have no label, which is written as -1."""
    shards = shards_named(folders.files_in(root), _TFDS_SHARD)
    sources = _open_sources(shards, keys, skip_bad_files)
    largest_label = max((int(source.labels.max()) for source in sources.values()), default=0)
    if largest_label >= MAX_TFDS_CLASSES:
        raise UserError(
            f"The records in {root} have the label {largest_label:,}; the limit is "
            f"{MAX_TFDS_CLASSES - 1:,}.",
            advice="Number the classes from 0.",
        )
    name_by_label = {label: str(label) for label in range(largest_label + 1)}
    names_path = root / f"{keys.label}.labels.txt"
    if files.exists(names_path) and folders.is_own(names_path, root):
        name_by_label.update(enumerate(text.read_lines(names_path)))
    return {
        use: Split(source, source.labels, name_by_label, [shards[use]], _is_test(shards[use]))
        for use, source in sources.items()
    }


def _labelled(split: Split) -> Split | None:
    """Leaves out the examples without a label. Those of a test split may all be secret."""
    has_label = split.labels >= 0
    if has_label.all():
        return split
    first = split.source.name(int(has_label.argmin()))
    if not has_label.any():
        if split.is_test:
            return None
        raise UserError(
            f"{first} has no label, nor has any other record of its split.",
            advice="Check --label_column, or move that split's files out of the folder.",
        )
    log.warning(
        f"{np.sum(~has_label):,} of the records have no label and are not used. The first is "
        f"{first}."
    )
    rows = np.flatnonzero(has_label)
    return dataclasses.replace(split, source=split.source.select(rows), labels=split.labels[rows])


def shards_named(paths: Sequence[Path], pattern: str) -> Shards:
    """For each use, returns the shards that are named with the first split word that has any."""
    shards: dict[str, list[Path]] = {}
    for use, words in (("train", split_names.TRAIN_NAMES), ("eval", split_names.EVAL_NAMES)):
        for word in words:
            if named := [p for p in paths if re.fullmatch(pattern.format(split=word), p.name)]:
                shards.setdefault(use, named)
    return shards


def _is_test(tfds_shards: Sequence[Path]) -> bool:
    return bool(re.fullmatch(_TFDS_SHARD.format(split="test"), tfds_shards[0].name))


def _read_features(path: Path) -> dict[str, str]:
    """Returns the description of each feature as JSON text, by its name."""
    features = text.read_json(path)
    # The versions of tensorflow-datasets differ in which of these levels they wrap it in.
    for level in ("content", "featuresDict", "features"):
        if isinstance(features, dict):
            features = features.get(level, features)
    fault = UserError(
        f"{path} does not describe features by name.", advice="Prepare the data set again."
    )
    if not isinstance(features, dict):
        raise fault
    try:
        return {folders.encodable(name): json.dumps(each) for name, each in features.items()}
    except RecursionError:
        raise fault from None


def _choose_tfds_keys(root: Path, label_feature: str | None) -> Keys:
    images, labels = tfds_features(root, "Image"), tfds_features(root, "ClassLabel")
    image = images[0] if len(images) == 1 else "image"
    if image not in images:
        raise UserError(
            f"The data set in {root} has the images {', '.join(images)}.",
            advice="Prepare it with only one.",
        )
    label = label_feature or (labels[0] if len(labels) == 1 else "label")
    if label not in labels:
        raise UserError(
            f"The data set in {root} has the class labels {', '.join(labels)}.",
            advice="Give --label_column one of them.",
        )
    return Keys(image=image, label=label)


def tfds_features(root: Path, feature_class: str) -> list[str]:
    """Returns the names of the features of this class. There must be one."""
    features = _read_features(root / "features.json")
    # A description has the full name of its class, such as "...image_feature.Image". The key it
    # is under differs between versions, so the description is searched as text.
    end_of_class_name = f'.{feature_class}"'
    names = [name for name, feature in features.items() if end_of_class_name in feature]
    if not names:
        raise UserError(
            f"The data set in {root} has no {feature_class} feature, so it is of no use here."
        )
    return names


def _open_sources(shards: Shards, keys: Keys, skip_bad_files: bool) -> dict[str, RecordSource]:
    """Leaves out a split that has no records."""
    for paths in shards.values():
        _check_complete(paths)
    sources = {use: RecordSource(paths, keys, skip_bad_files) for use, paths in shards.items()}
    return {use: source for use, source in sources.items() if len(source)}


def _check_complete(shards: Sequence[Path]) -> None:
    """A name such as train-00001-of-00002 tells how many there must be."""
    names = (re.match(r"(.*?)[-_]?\d+-of-(\d{1,9})", shard.name) for shard in shards)
    for (stem, total), count in collections.Counter(n.groups() for n in names if n).items():
        if count != int(total):
            raise UserError(
                f"{shards[0].parent} has {count} of the {int(total)} {stem} shards.",
                advice="Copy the rest.",
            )
