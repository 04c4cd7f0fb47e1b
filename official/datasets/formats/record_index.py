"""Finds where the records of TFRecord files lie.

A TFRecord file, or shard, can only be read from its start, because each record tells only its own
length. So each shard is scanned once, by one worker, and its index is kept in the cache folder.
"""

import contextlib
import dataclasses
import os
import struct
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import google_crc32c
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from official import files
from official.datasets import hashing, sharing
from official.datasets.source import digest
from official.errors import UserError

_INDEX_VERSION = "3"  # Raising it makes every cached index stale.
# A record is a header, the content and a footer.
_HEADER = struct.Struct("<QI")  # The content's length, and the checksum of that length.
_FOOTER = struct.Struct("<I")  # The content's checksum.
HEADER_BYTES = _HEADER.size
_SAMPLE_BYTES = 4096
DAMAGED = -(2**31)  # The label of a record that fails its checksum.


@dataclasses.dataclass(frozen=True)
class Keys:
    """The names of the features in each `tf.train.Example`."""

    image: str  # An encoded image, such as a JPEG.
    label: str  # An integer.
    class_name: str = ""  # The label's name. Records need not have it.


class ShardIndex(NamedTuple):
    """Where a shard's records lie, and what they hold."""

    rows: np.ndarray  # int64 [records, 3]: the offset and length of the content, and the label.
    names: np.ndarray  # str [named classes, 2]: a label and its name.
    hashes: np.ndarray  # uint64 [records]: that of each encoded image.


def index_shards(shards: Sequence[Path], keys: Keys) -> list[ShardIndex]:
    """Returns the index of each shard, from the cache, from a scan or from another worker."""

    def load_or_scan(shard: Path) -> sharing.Arrays:
        with _reporting_read_errors(shard):
            cache_path = _cache_path(shard, keys)
            index = _load_index(cache_path)
            if index is None:
                index = _scan(shard, keys)
                _save_index(index, cache_path)
        return list(index)

    def identify() -> str:
        return digest([str(keys), *map(_signature, shards)])

    indexes = [ShardIndex(*arrays) for arrays in sharing.map_files(load_or_scan, shards, identify)]
    # Keep the other workers' indexes too. In the next run, their shards may fall to this one.
    for shard, index in zip(shards, indexes, strict=True):
        with _reporting_read_errors(shard):
            cache_path = _cache_path(shard, keys)
        if not os.path.exists(cache_path):
            _save_index(index, cache_path)
    return indexes


def is_header(start: bytes) -> bool:
    """Whether these bytes begin a record, by the checksum of its length."""
    if len(start) < _HEADER.size:
        return False
    _, checksum = _HEADER.unpack_from(start)
    return checksum == _masked_checksum(start[:8])


def first_features(shard: Path) -> Mapping[str, tf.train.Feature]:
    """The features of the first record that is whole."""
    with _reporting_read_errors(shard):
        content = next((content for _, content, is_whole in _records(shard) if is_whole), b"")
        return tf.train.Example.FromString(content).features.feature


def _signature(shard: Path) -> str:
    """Tells a shard from others of its name, on any host, by its size and its last bytes."""
    with _reporting_read_errors(shard), files.open_bytes(shard) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _SAMPLE_BYTES, 0))
        return f"{shard.name} {size} {file.read().hex()}"


@contextlib.contextmanager
def _reporting_read_errors(shard: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, DecodeError) as error:
        raise UserError(f"{shard} cannot be read ({error}).", advice="Copy it again.") from None


def _cache_path(shard: Path, keys: Keys) -> Path:
    """The path changes whenever the shard does, so a stale index is never read."""
    identity = f"{_INDEX_VERSION} {files.stamp(shard)} {keys}"
    return files.cache_folder() / "record-indexes" / f"{digest([identity])}.npz"


def _load_index(path: Path) -> ShardIndex | None:
    """Returns None if the index is missing or damaged."""
    try:
        with np.load(path) as arrays:
            return ShardIndex(rows=arrays["rows"], names=arrays["names"], hashes=arrays["hashes"])
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None


def _save_index(index: ShardIndex, path: Path) -> None:
    # A cache that cannot be written only costs the next run another scan.
    with contextlib.suppress(UserError), files.replacing(path) as partial_path:
        np.savez(partial_path, rows=index.rows, names=index.names, hashes=index.hashes)


def _scan(shard: Path, keys: Keys) -> ShardIndex:
    rows, hashes = [], []
    name_by_label = {}
    for offset, content, is_whole in _records(shard):
        if not is_whole:
            rows.append((offset, len(content), DAMAGED))
            hashes.append(hashing.UNKNOWN)
            continue
        features = tf.train.Example.FromString(content).features.feature
        if keys.image not in features or not features[keys.label].int64_list.value:
            raise UserError(f"{shard} lacks the features {keys.image} and {keys.label}.")
        label = features[keys.label].int64_list.value[0]
        rows.append((offset, len(content), label))
        hashes.append(hashing.of_bytes(b"".join(features[keys.image].bytes_list.value)))
        for name in features[keys.class_name].bytes_list.value:
            name_by_label[str(label)] = name.decode(errors="replace")
    return ShardIndex(
        rows=np.array(rows, np.int64).reshape(-1, 3),  # An empty shard needs its columns too.
        names=np.array(list(name_by_label.items()), str),
        hashes=np.array(hashes, np.uint64),
    )


def _records(shard: Path) -> Iterator[tuple[int, bytes, bool]]:
    """Yields the offset and the content of each record, and whether that fits its checksum."""
    shard_bytes = files.size(shard)
    cut_off_message = f"{shard} is cut off, damaged or compressed. Give whole, plain TFRecords."
    with files.open_bytes(shard) as file:
        while file.tell() < shard_bytes:
            header = file.read(_HEADER.size)
            if not is_header(header):
                raise UserError(cut_off_message)
            length, _checksum = _HEADER.unpack(header)
            offset = file.tell()
            if offset + length + _FOOTER.size > shard_bytes:
                raise UserError(cut_off_message)
            content = file.read(length)
            [checksum] = _FOOTER.unpack(file.read(_FOOTER.size))
            yield offset, content, checksum == _masked_checksum(content)


def _masked_checksum(content: bytes) -> int:
    """CRC-32C, rotated and shifted as the format prescribes."""
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
