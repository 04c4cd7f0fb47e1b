"""Finds the TFRecord shards of each split, as ImageNet's scripts and tensorflow-datasets name them.

ImageNet             train-00000-of-01024, validation-00000-of-00128
tensorflow-datasets  cifar10-train.tfrecord-00000-of-00001, dataset_info.json, features.json
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from official.datasets import folders, text
from official.datasets.formats.class_splits import Split, Splits
from official.datasets.formats.records import Keys, RecordSource
from official.errors import UserError

__all__ = ["read_imagenet", "read_tensorflow_datasets"]

# In these patterns for the names of shards, {split} stands for a word such as "train" or "val".
_IMAGENET_SHARD = r"{split}(\.tfrecords?)?-\d+-of-(?P<num_shards>\d+)(\.tfrecords?)?"
_TFDS_SHARD = r".+-{split}\.tfrecord-\d+-of-(?P<num_shards>\d+)"
_IMAGENET_KEYS = Keys(
    image="image/encoded", label="image/class/label", class_name="image/class/synset"
)


def read_imagenet(root: Path) -> Splits:
    """Opens TFRecords that have the file names and the features of ImageNet's.

    Args:
        root: The folder of the shards. They may also be in subfolders such as `train` and `val`.

    Returns:
        The splits that exist, or nothing if there are no such shards. The classes are the labels
        that occur, so ImageNet's, which are 1 to 1000, make 1000 classes and not 1001.
    """
    paths = folders.files_in(root)
    for split_words in (folders.TRAIN_NAMES, folders.EVAL_NAMES):
        split_folder = folders.child(root, split_words)
        if split_folder is not None:
            paths += folders.files_in(split_folder)
    sources = _open_splits(paths, _IMAGENET_SHARD, _IMAGENET_KEYS)

    labels: set[int] = set()
    recorded_names: dict[int, str] = {}
    for source in sources.values():
        labels.update(np.unique(source.labels).tolist())
        recorded_names.update(source.class_names)
    name_by_label = {label: recorded_names.get(label, str(label)) for label in sorted(labels)}
    return _as_splits(sources, name_by_label)


def read_tensorflow_datasets(root: Path) -> Splits:
    """Opens a data set that tensorflow-datasets has prepared, without needing that library.

    Args:
        root: The folder of one version, which holds `dataset_info.json` and `features.json`.

    Returns:
        The splits that are labelled, or nothing if this is no such folder.
    """
    if not ((root / "dataset_info.json").exists() and (root / "features.json").exists()):
        return {}
    features = _read_features(root / "features.json")
    keys = Keys(
        image=_feature_name(features, root, feature_class="Image", preferred_name="image"),
        label=_feature_name(features, root, feature_class="ClassLabel", preferred_name="label"),
    )
    sources = _open_splits(folders.files_in(root), _TFDS_SHARD, keys)
    # A test split whose labels are secret has the label -1.
    labelled_sources = {
        split_name: source for split_name, source in sources.items() if source.labels.min() >= 0
    }
    if not labelled_sources:
        raise UserError(
            f"{root} has no labelled TFRecords. Prepare it with file_format='tfrecord'."
        )

    largest_label = max(int(source.labels.max()) for source in labelled_sources.values())
    name_by_label = {label: str(label) for label in range(largest_label + 1)}
    names_path = root / f"{keys.label}.labels.txt"
    if names_path.exists():
        name_by_label.update(enumerate(text.read_lines(names_path)))
    return _as_splits(labelled_sources, name_by_label)


def _read_features(path: Path) -> dict[str, Any]:
    """Returns the description of each feature, by its name."""
    document = text.read_json(path)
    # The versions of tensorflow-datasets differ in which of these levels they wrap it in.
    content = document.get("content", document)
    features_dict = content.get("featuresDict", content)
    return features_dict.get("features", content)


def _feature_name(
    features: Mapping[str, Any], root: Path, feature_class: str, preferred_name: str
) -> str:
    """Returns the name of a feature of this class: the preferred one, or else the first."""
    # A description has the full name of its class, such as "...image_feature.Image". The key it
    # is under differs between versions, so the description is searched as text.
    end_of_class_name = f'.{feature_class}"'
    names = [name for name, feature in features.items() if end_of_class_name in json.dumps(feature)]
    if not names:
        raise UserError(
            f"The data set in {root} has no {feature_class} feature, so it is of no use here."
        )
    return preferred_name if preferred_name in names else names[0]


def _open_splits(paths: Sequence[Path], pattern: str, keys: Keys) -> dict[str, RecordSource]:
    """Returns a source for "train" and for "eval", if they have any records."""
    sources = {}
    for split_name, split_words in (("train", folders.TRAIN_NAMES), ("eval", folders.EVAL_NAMES)):
        shards = _find_shards(paths, pattern, split_words)
        if not shards:
            continue
        source = RecordSource(shards, keys)
        if len(source) > 0:
            sources[split_name] = source
    return sources


def _find_shards(paths: Sequence[Path], pattern: str, split_words: Sequence[str]) -> list[Path]:
    """Returns the shards named with the first of these words that has any. None may be missing."""
    for word in split_words:
        shard_name = re.compile(pattern.format(split=word))
        shards = [path for path in paths if shard_name.fullmatch(path.name)]
        if not shards:
            continue
        first_match = shard_name.fullmatch(shards[0].name)
        assert first_match is not None
        num_shards = int(first_match["num_shards"])
        if len(shards) != num_shards:
            raise UserError(
                f"{shards[0].parent} has {len(shards)} of the {num_shards} {word} shards. "
                "Copy the others."
            )
        return shards
    return []


def _as_splits(sources: Mapping[str, RecordSource], name_by_label: Mapping[int, str]) -> Splits:
    return {
        split_name: Split(source, source.labels, name_by_label)
        for split_name, source in sources.items()
    }
