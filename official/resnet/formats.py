"""Recognises a folder of labelled images, and opens its splits."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from official.datasets import folders, idx, images, text
from official.datasets.records import Keys, RecordSource
from official.datasets.source import ArraySource, Example, Source, digest, on_host
from official.errors import UserError

from . import cifar

_SPLIT_NAMES = folders.TRAIN_NAMES + folders.EVAL_NAMES


@dataclasses.dataclass(frozen=True)
class Split:
    """Examples with an `image` and a `label`, all the labels, and the name of each label."""

    source: Source
    labels: np.ndarray
    names: Mapping[int, str]


Splits = dict[str, Split]  # "train", "eval" or both.


def recognise(data_dir: Path) -> tuple[str, Splits]:
    """Returns the name of the format, and the splits."""
    readers = {
        "tensorflow-datasets": _tensorflow_datasets,
        "TFRecords": _imagenet_records,
        "CIFAR": lambda folder: from_arrays(*cifar.read_splits(folder)),
        "Tiny ImageNet": _tiny_imagenet,
    }
    folder = data_dir
    while folder.is_dir():
        for kind, reader in readers.items():
            if splits := reader(folder):
                return kind, splits
        inner = folders.folders_in(folder)
        # Archives unpack into a folder of their own; tensorflow-datasets nests name and version.
        if len(inner) != 1 or inner[0].name.lower() in _SPLIT_NAMES:
            break
        folder = inner[0]
    if splits := from_arrays(idx.read_splits(data_dir)):
        return "IDX", splits
    if folder.is_dir() and (splits := _class_folders(folder)):
        return "class folders", splits
    raise UserError(
        f"{data_dir} holds no labelled images. Put them in a folder for each class, such as "
        "train/cat/1.jpg, or give CIFAR, Tiny ImageNet, TFRecord or IDX files. Unpack archives."
    )


def from_arrays(arrays: Mapping[str, idx.Labelled], names: Sequence[str] = ()) -> Splits:
    count = max((int(split.labels.max()) + 1 for split in arrays.values()), default=0)
    named = dict(enumerate(names or map(str, range(count))))
    return {
        use: Split(ArraySource(image=split.images, label=split.labels), split.labels, named)
        for use, split in arrays.items()
    }


class ImageFiles(Source):
    """Image files below `root`. Only their paths and labels are kept in memory."""

    def __init__(self, root: Path, paths: Sequence[str], labels: np.ndarray) -> None:
        skip = len(str(root))
        self._fingerprint = digest([digest(folders.plain(path[skip:]) for path in paths), labels])
        self._paths, self._labels = on_host(list(map(os.fsencode, paths))), on_host(labels)

    def __len__(self) -> int:
        return len(self._labels)

    def example(self, index: tf.Tensor, key: tf.Tensor) -> Example:
        path = tf.gather(self._paths, index)
        return {"image": images.load_rgb(path), "label": tf.gather(self._labels, index)}

    def fingerprint(self) -> str:
        return self._fingerprint

    def name(self, index: int) -> str:
        return os.fsdecode(self._paths[index].numpy())


def _files_by_class(root: Path, files: Mapping[str, Sequence[str]]) -> Split | None:
    files = {name: paths for name, paths in files.items() if paths}
    if not files:
        return None
    labels = np.repeat(np.arange(len(files), dtype=np.int32), list(map(len, files.values())))
    source = ImageFiles(root, [path for paths in files.values() for path in paths], labels)
    return Split(source, labels, dict(enumerate(files)))


def _classes_in(folder: Path) -> dict[str, list[str]]:
    return {
        folders.plain(f.name): list(folders.images_below(f)) for f in folders.folders_in(folder)
    }


def _class_folders(root: Path) -> Splits:
    inner = folders.folders_in(root)

    def split_named(names: Sequence[str]) -> Split | None:
        """A folder without classes is no split, but unlabelled tests or the class "train"."""
        words = {folder: re.findall("[a-z]+", folder.name.lower()) for folder in inner}
        for name in names:
            for folder in sorted((f for f in inner if name in words[f]), key=lambda f: len(f.name)):
                while [below.name for below in folders.folders_in(folder)] == [folder.name]:
                    folder /= folder.name
                if split := _files_by_class(folder, _classes_in(folder)):
                    return split
        return None

    found = {"train": split_named(folders.TRAIN_NAMES), "eval": split_named(folders.EVAL_NAMES)}
    if not any(found.values()) and {f.name.lower() for f in inner} - set(_SPLIT_NAMES):
        found["train"] = _files_by_class(root, _classes_in(root))
    return {use: split for use, split in found.items() if split}


def _tiny_imagenet(root: Path) -> Splits:
    train, val = folders.child(root, ["train"]), folders.child(root, ["val"])
    if not (train and val and (table := val / "val_annotations.txt").exists()):
        return {}
    pictures, evaluated = folders.child(val, ["images"]), _classes_in(val)
    if pictures and not folders.folders_in(pictures):  # Else they were sorted into class folders.
        evaluated = {}
        for file, *rest in sorted(line.split() for line in text.read_lines(table)):
            if not rest or Path(file).name != file:
                raise UserError(f"The line for {file} in {table} must be a file name and a class.")
            evaluated.setdefault(rest[0], []).append(str(pictures / file))
    elif pictures:
        evaluated = _classes_in(pictures)
    words = root / "words.txt"
    lines = (line.split(maxsplit=1) for line in text.read_lines(words)) if words.exists() else ()
    names = {parts[0]: " ".join(parts).split(",")[0] for parts in lines}
    found = {"train": (train, _classes_in(train)), "eval": (val, evaluated)}
    splits = {
        use: _files_by_class(folder, {names.get(wnid, wnid): f for wnid, f in classes.items()})
        for use, (folder, classes) in found.items()
    }
    return {use: split for use, split in splits.items() if split}


def _record_sources(paths: Sequence[Path], pattern: str, keys: Keys) -> dict[str, RecordSource]:
    """Opens the shards whose names match `pattern`, in which {} stands for the split."""
    sources = {}
    for use, names in (("train", folders.TRAIN_NAMES), ("eval", folders.EVAL_NAMES)):
        for name in names:
            matches = {p: m for p in paths if (m := re.fullmatch(pattern.format(name), p.name))}
            if matches and use not in sources:
                first, match = next(iter(matches.items()))
                if len(matches) != int(match["of"]):
                    found = f"{len(matches)} of the {int(match['of'])} {name} shards"
                    raise UserError(f"{first.parent} has {found}. Copy the others.")
                sources[use] = RecordSource(list(matches), keys)
    return {use: source for use, source in sources.items() if len(source)}


def _imagenet_records(root: Path) -> Splits:
    inner = [folders.child(root, names) for names in (folders.TRAIN_NAMES, folders.EVAL_NAMES)]
    paths = [path for folder in [root, *inner] if folder for path in folders.files_in(folder)]
    keys = Keys("image/encoded", "image/class/label", "image/class/synset")
    sources = _record_sources(paths, r"{}(\.tfrecords?)?-\d+-of-(?P<of>\d+)(\.tfrecords?)?", keys)
    # Classes are those that occur, so ImageNet's labels 1 to 1000 become 0 to 999.
    labels = sorted({int(label) for s in sources.values() for label in np.unique(s.labels)})
    named = {label: name for s in sources.values() for label, name in s.class_names.items()}
    names = {label: named.get(label, str(label)) for label in labels}
    return {use: Split(source, source.labels, names) for use, source in sources.items()}


def _tensorflow_datasets(root: Path) -> Splits:
    if not ((root / "dataset_info.json").exists() and (root / "features.json").exists()):
        return {}
    described = text.read_json(root / "features.json")
    content = described.get("content", described)  # Older versions wrap it.
    features = content.get("featuresDict", content).get("features", content)

    def first(kind: str, usual: str) -> str:
        found = [name for name, feature in features.items() if f'.{kind}"' in json.dumps(feature)]
        if not found:
            raise UserError(
                f"The data set in {root} has no {kind} feature, so it is of no use here."
            )
        return str(usual if usual in found else found[0])

    keys = Keys(first("Image", "image"), first("ClassLabel", "label"))
    sources = _record_sources(folders.files_in(root), r".+-{}\.tfrecord-\d+-of-(?P<of>\d+)", keys)
    sources = {use: s for use, s in sources.items() if s.labels.min() >= 0}  # -1 is no label.
    if not sources:
        raise UserError(
            f"{root} has no labelled TFRecords. Prepare it with file_format='tfrecord'."
        )
    listing = root / f"{keys.label}.labels.txt"
    count = 1 + max(int(source.labels.max()) for source in sources.values())
    names = text.read_lines(listing) if listing.exists() else []
    named = dict(enumerate(names + [str(label) for label in range(len(names), count)]))
    return {use: Split(source, source.labels, named) for use, source in sources.items()}
