"""Finds TFRecord files of any name by their content, and the features of their labelled images."""

import collections
import contextlib
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import tensorflow as tf

from official import files
from official.datasets import folders, split_names, tables
from official.datasets.formats import class_splits, record_index, record_layouts
from official.datasets.formats.class_splits import Splits
from official.datasets.formats.records import Keys
from official.datasets.listing import Listing
from official.errors import UserError

__all__ = ["find", "read_splits"]

_OTHER_SUFFIXES = (*folders.IMAGE_SUFFIXES, *tables.SUFFIXES, ".txt", ".xml", ".json")
_IMAGE_STARTS = (b"\xff\xd8", b"\x89PNG", b"GIF8", b"BM", b"RIFF", b"II*\0", b"MM\0*")
_LABEL_NAME = re.compile(r"(image/)?(class/)?(label|class|target|category)(_id)?")
_BYTES_SNIFFED = 1024
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def find(listing: Listing) -> list[Path]:
    """Returns the record files, compressed or not, except for those of TensorBoard.

    Args:
        listing: The data folder.
    """
    candidates = [path for path in listing.files if not path.lower().endswith(_OTHER_SUFFIXES)]
    return [Path(path) for path in candidates if "tfevents" not in path and _holds_records(path)]


def read_splits(
    listing: Listing,
    shards: Sequence[Path],
    label_feature: str | None = None,
    skip_bad_files: bool = False,
) -> Splits:
    """Opens records of an encoded image and a whole number.

    Args:
        listing: The data folder.
        shards: What `find` returned. A word in a file's path tells its split.
        label_feature: The name of the label. By default the first record's features decide.
        skip_bad_files: As for `RecordSource`.
    """
    found = by_split(listing, shards)
    keys = choose_keys(found, label_feature)
    labelled = {}
    for split, paths in found.items():
        features = next(filter(None, map(record_index.first_features, paths)), None)
        if features and keys.label in features:
            labelled[split] = paths
        elif features and split not in ("test", None):  # A contest's test records have no labels.
            raise UserError(
                f"{paths[0]} is of the {split} split, but lacks the feature {keys.label}.",
                advice="Write it with that label, or set the split aside with --ignore_files.",
            )
    by_use = split_names.by_use(labelled)
    for paths in by_use.values():
        if other := next((path for path in paths if path.parent != paths[0].parent), None):
            raise UserError(
                f"{paths[0]} and {other} are of one split, and may hold the same images.",
                advice="Give --data_dir one of their folders, or move them into one.",
            )
    splits = record_layouts.open_splits(by_use, keys, skip_bad_files)
    return class_splits.marking_test(splits, labelled)


def by_split(listing: Listing, shards: Sequence[Path]) -> dict[str | None, list[Path]]:
    found = collections.defaultdict(list)
    for shard in shards:
        found[listing.split_of(shard)].append(shard)
    return found


def _holds_records(path: str) -> bool:
    if not files.is_file(path):
        return False
    with contextlib.suppress(OSError, zlib.error), files.open_bytes(path) as file:
        start = file.read(_BYTES_SNIFFED)
        if record_index.is_header(start):
            return True
        unpacker = zlib.decompressobj(_GZIP_OR_ZLIB)
        return record_index.is_header(unpacker.decompress(start, record_index.HEADER_BYTES))
    # If it is named as records are, the reader should say what is wrong with it.
    return bool(re.search(r"(\.tfrec(ords?)?|\.record|\d-of-\d+)$", path))


def choose_keys(found: Mapping[str | None, Sequence[Path]], label_feature: str | None) -> Keys:
    """Goes by the first record for training. `found` is what `by_split` returns."""
    shard = split_names.by_use(found).get("train", next(iter(found.values())))[0]
    features = record_index.first_features(shard)
    names = sorted(features)
    images = [name for name in names if _is_image(features[name])]
    numbers = [name for name in names if len(features[name].int64_list.value) == 1]
    imagenet = record_layouts.IMAGENET_KEYS
    if imagenet.image in names and imagenet.label in numbers and label_feature is None:
        return imagenet

    held = f"{shard} has the features {', '.join(names) or '(none)'}"
    if len(images) != 1:
        raise UserError(f"{held}. Exactly one must be an encoded image, such as a JPEG.")
    labels = [label_feature] if label_feature else list(filter(_LABEL_NAME.fullmatch, numbers))
    if len(labels) != 1 or labels[0] not in numbers:
        raise UserError(
            f"{held}.", advice="Give --label_column the one that is the label, a whole number."
        )
    return Keys(image=images[0], label=labels[0])


def _is_image(feature: tf.train.Feature) -> bool:
    values = feature.bytes_list.value
    return len(values) == 1 and values[0].startswith(_IMAGE_STARTS)
