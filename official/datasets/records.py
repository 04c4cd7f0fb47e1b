"""Random access to TFRecord files of labelled images, through a cached index of their offsets."""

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

_INDEX_VERSION = "1"
_HEADER = struct.Struct("<QI")  # A record is: length, its checksum, content, its checksum.


@dataclasses.dataclass(frozen=True)
class Keys:
    """The names of the features."""

    image: str
    label: str
    class_name: str = ""


class RecordSource(Source):
    """The images in `shards`. `labels` and `class_names` are those that the records hold."""

    def __init__(self, shards: Sequence[Path], keys: Keys) -> None:
        self._shards, self._keys = shards, keys
        indexes = [_index(shard, keys) for shard in shards]
        self._starts = np.cumsum([0] + [len(rows) for rows, _ in indexes])
        self._rows = np.concatenate([rows for rows, _ in indexes])  # Offset, length, label.
        self.labels = self._rows[:, 2].astype(np.int32)
        self.class_names = {int(label): name for _, names in indexes for label, name in names}
        self._labels = on_host(self.labels)

    def __len__(self) -> int:
        return len(self._rows)

    def example(self, index: tf.Tensor, key: tf.Tensor) -> Example:
        record, name = tf.numpy_function(self._read, [index], [tf.string] * 2, stateful=False)
        feature = {self._keys.image: tf.io.FixedLenFeature([], tf.string)}
        content = tf.io.parse_single_example(tf.reshape(record, []), feature)[self._keys.image]
        return {"image": images.decode_rgb(content, name), "label": tf.gather(self._labels, index)}

    def fingerprint(self) -> str:
        return digest([self._rows])

    def name(self, index: int) -> str:
        shard = self._shard_of(index)
        return f"Record {index - self._starts[shard]} of {self._shards[shard]}"

    def _shard_of(self, index: int) -> int:
        return int(np.searchsorted(self._starts, index, side="right")) - 1

    def _read(self, index: int) -> tuple[bytes, bytes]:
        offset, length, _ = self._rows[index]
        try:
            with self._shards[self._shard_of(index)].open("rb", buffering=0) as file:
                return os.pread(file.fileno(), length, offset), os.fsencode(self.name(index))
        except OSError as error:
            raise UserError(f"{self.name(index)} cannot be read: {error.strerror}.") from None


def _index(shard: Path, keys: Keys) -> tuple[np.ndarray, np.ndarray]:
    """Reads a shard once. The index is used again for as long as the file is unchanged."""
    try:
        status = shard.stat()
        identity = (
            f"{_INDEX_VERSION} {shard.resolve()} {status.st_size} {status.st_mtime_ns} {keys}"
        )
        cached = files.cache_folder() / "record-indexes" / f"{digest([identity])}.npz"
        with (
            contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
            np.load(cached) as stored,
        ):
            return stored["rows"], stored["names"]
        rows, names = [], {}
        for offset, content in _records(shard, status.st_size):
            features = tf.train.Example.FromString(content).features.feature
            if keys.image not in features or not features[keys.label].int64_list.value:
                raise UserError(f"{shard} lacks the features {keys.image} and {keys.label}.")
            label = features[keys.label].int64_list.value[0]
            rows.append((offset, len(content), label))
            for name in features[keys.class_name].bytes_list.value:
                names[str(label)] = name.decode(errors="replace")
    except (OSError, DecodeError) as error:
        raise UserError(f"{shard} cannot be read ({error}). Copy it again.") from None
    index = np.array(rows, np.int64).reshape(-1, 3), np.array(list(names.items()), str)
    with contextlib.suppress(UserError), files.replacing(cached) as partial:  # A cache is optional.
        np.savez(partial, rows=index[0], names=index[1])
    return index


def _records(shard: Path, size: int) -> Iterator[tuple[int, bytes]]:
    with shard.open("rb") as file:
        while header := file.read(_HEADER.size):
            offset = file.tell()
            length = _HEADER.unpack(header)[0] if len(header) == _HEADER.size else size
            if offset + length + 4 > size:
                raise UserError(f"{shard} is cut off or compressed. Give whole, plain TFRecords.")
            yield offset, file.read(length + 4)[:-4]
