"""Random access to TFRecord files of labelled images, through a cached index of their offsets.

A TFRecord file, or shard, can only be read from its start, because each record tells only its own
length. So each shard is scanned once, and where its records lie is kept in the cache folder.
"""

import contextlib
import dataclasses
import os
import struct
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from official import files
from official.datasets import images
from official.datasets.source import Example, Source, digest, on_host
from official.errors import UserError

__all__ = ["Keys", "RecordSource"]

_INDEX_VERSION = "1"  # Raising it makes every cached index stale.
# A record is a header, the content and a footer.
_HEADER = struct.Struct("<QI")  # The content's length, and the checksum of that length.
_FOOTER = struct.Struct("<I")  # The content's checksum.


@dataclasses.dataclass(frozen=True)
class Keys:
    """The names of the features in each `tf.train.Example`."""

    image: str  # An encoded image, such as a JPEG.
    label: str  # An integer.
    class_name: str = ""  # The label's name. Records need not have it.


@dataclasses.dataclass(frozen=True)
class _ShardIndex:
    rows: np.ndarray  # int64 [records, 3]: the offset and length of the content, and the label.
    names: np.ndarray  # str [named classes, 2]: a label and its name.


class RecordSource(Source):
    """The examples in TFRecord files: {"image": uint8 [height, width, 3], "label": int32 []}.

    Args:
        shards: Uncompressed TFRecord files. Examples are numbered through them in this order.
        keys: The features to read.

    Attributes:
        labels: int32 [examples], as the records hold them.
        class_names: The name of each label, where the records give one.
    """

    def __init__(self, shards: Sequence[Path], keys: Keys) -> None:
        self._shards = shards
        self._keys = keys
        indexes = [_index_of(shard, keys) for shard in shards]
        shard_sizes = [len(index.rows) for index in indexes]
        self._shard_starts = np.cumsum([0, *shard_sizes])  # The number of each one's first example.
        self._rows = np.concatenate([index.rows for index in indexes])

        _offsets, _lengths, labels = self._rows.T
        self.labels = labels.astype(np.int32)
        self._label_tensor = on_host(self.labels)
        self.class_names: dict[int, str] = {}
        for index in indexes:
            for label, name in index.names:
                self.class_names[int(label)] = str(name)

    def __len__(self) -> int:
        return len(self._rows)

    def example(self, index: tf.Tensor, key: tf.Tensor) -> Example:
        record, record_name = tf.numpy_function(
            self._read_record, [index], Tout=[tf.string, tf.string], stateful=False
        )
        record = tf.reshape(record, [])  # What `numpy_function` returns has no static shape.
        image_feature = {self._keys.image: tf.io.FixedLenFeature([], tf.string)}
        features = tf.io.parse_single_example(record, image_feature)
        image = images.decode_rgb(features[self._keys.image], record_name)
        return {"image": image, "label": tf.gather(self._label_tensor, index)}

    def fingerprint(self) -> str:
        return digest([self._rows])

    def name(self, index: int) -> str:
        shard_number = self._shard_number(index)
        index_in_shard = index - self._shard_starts[shard_number]
        return f"Record {index_in_shard} of {self._shards[shard_number]}"

    def _shard_number(self, index: int) -> int:
        shards_started = np.searchsorted(self._shard_starts, index, side="right")
        return int(shards_started) - 1

    def _read_record(self, index: int) -> tuple[bytes, bytes]:
        """Returns a record's content, and its name for messages."""
        offset, length, _label = self._rows[index]
        shard = self._shards[self._shard_number(index)]
        try:
            with shard.open("rb", buffering=0) as file:
                content = os.pread(file.fileno(), length, offset)
        except OSError as error:
            raise UserError(f"{self.name(index)} cannot be read: {error.strerror}.") from None
        return content, os.fsencode(self.name(index))


def _index_of(shard: Path, keys: Keys) -> _ShardIndex:
    """Returns the cached index, or scans the shard and caches the result."""
    try:
        cache_path = _cache_path(shard, keys)
        cached_index = _load_index(cache_path)
        if cached_index is not None:
            return cached_index
        index = _scan(shard, keys)
    except (OSError, DecodeError) as error:
        raise UserError(f"{shard} cannot be read ({error}). Copy it again.") from None
    _save_index(index, cache_path)
    return index


def _cache_path(shard: Path, keys: Keys) -> Path:
    """The path changes whenever the shard does, so a stale index is never read."""
    status = shard.stat()
    identity = f"{_INDEX_VERSION} {shard.resolve()} {status.st_size} {status.st_mtime_ns} {keys}"
    return files.cache_folder() / "record-indexes" / f"{digest([identity])}.npz"


def _load_index(path: Path) -> _ShardIndex | None:
    """Returns None if the index is missing or damaged."""
    try:
        with np.load(path) as arrays:
            return _ShardIndex(rows=arrays["rows"], names=arrays["names"])
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None


def _save_index(index: _ShardIndex, path: Path) -> None:
    # A cache that cannot be written only costs the next run another scan.
    with contextlib.suppress(UserError), files.replacing(path) as partial_path:
        np.savez(partial_path, rows=index.rows, names=index.names)


def _scan(shard: Path, keys: Keys) -> _ShardIndex:
    rows = []
    name_by_label = {}
    for offset, content in _records(shard):
        features = tf.train.Example.FromString(content).features.feature
        if keys.image not in features or not features[keys.label].int64_list.value:
            raise UserError(f"{shard} lacks the features {keys.image} and {keys.label}.")
        label = features[keys.label].int64_list.value[0]
        rows.append((offset, len(content), label))
        for name in features[keys.class_name].bytes_list.value:
            name_by_label[str(label)] = name.decode(errors="replace")
    return _ShardIndex(
        rows=np.array(rows, np.int64).reshape(-1, 3),  # An empty shard needs its columns too.
        names=np.array(list(name_by_label.items()), str),
    )


def _records(shard: Path) -> Iterator[tuple[int, bytes]]:
    """Yields the offset and the content of each record."""
    shard_bytes = shard.stat().st_size
    cut_off_message = f"{shard} is cut off or compressed. Give whole, plain TFRecords."
    with shard.open("rb") as file:
        while file.tell() < shard_bytes:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size:
                raise UserError(cut_off_message)
            length, _checksum = _HEADER.unpack(header)
            offset = file.tell()
            if offset + length + _FOOTER.size > shard_bytes:
                raise UserError(cut_off_message)
            yield offset, file.read(length)
            file.seek(_FOOTER.size, os.SEEK_CUR)
