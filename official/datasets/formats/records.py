"""Random access to TFRecord files of labelled images, through an index of their offsets."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from official import files
from official.datasets import fetching, folder_flags, images
from official.datasets.cropping import Croppable, Encoded, ImageSource
from official.datasets.entries import Entries
from official.datasets.formats import depths, record_index
from official.datasets.formats.record_index import Keys
from official.datasets.source import Example, FilePart, digest, on_host
from official.errors import UserError

__all__ = ["Keys", "RecordSource"]

# The reader fills its buffer whole, so a large one would mostly hold the records that follow.
_BUFFER_BYTES = 16 * 2**10


class RecordSource(ImageSource):
    """The examples in TFRecord files: {"image": uint8 [height, width, 3], "label": int32 []}.

    Args:
        shards: Uncompressed TFRecord files. Examples are numbered through them in this order.
        keys: The features to read.
        skip_bad_files: Raises no error for a record that fails its checksum. Its example then
            fails when it is read, and the screening for bad examples removes it.

    Attributes:
        labels: int32 [examples], as the records hold them.
        class_names: The name of each label, where the records give one.
    """

    def __init__(self, shards: Sequence[Path], keys: Keys, skip_bad_files: bool = False) -> None:
        self._shards = shards
        self._keys = keys
        converts = folder_flags.current().convert_images
        self._read_content: images.ReadContent = images.read_rgb if converts else _read_checked
        indexes = record_index.index_shards(shards, keys)
        shard_sizes = [len(index.rows) for index in indexes]
        self._shard_starts = np.cumsum([0, *shard_sizes])  # The number of each one's first example.
        self._rows = np.concatenate([index.rows for index in indexes])
        self._hashes = np.concatenate([index.hashes for index in indexes])

        content_offsets, lengths, labels = self._rows.T
        is_damaged = labels == record_index.DAMAGED
        if is_damaged.any() and not skip_bad_files:
            raise UserError(
                f"{self.name(int(is_damaged.argmax()))} fails its checksum ({is_damaged.sum():,} "
                "in all).",
                advice="Copy the file again, or give --skip_bad_files.",
            )
        if (too_large := labels != labels.astype(np.int32)).any():
            first = int(too_large.argmax())
            raise UserError(
                f"{self.name(first)} has the label {labels[first]}, which does not fit 32 bits.",
                advice="Number the classes anew.",
            )
        lengths = np.where(is_damaged, 1, lengths)  # So it cannot be parsed, wherever it is read.
        self.labels = np.where(is_damaged, labels.max(initial=0), labels).astype(np.int32)
        shard_numbers = np.repeat(np.arange(len(shards)), shard_sizes)
        numbers_in_shard = np.arange(len(labels)) - self._shard_starts[shard_numbers]
        self._places = on_host(
            np.stack([shard_numbers, numbers_in_shard, content_offsets, lengths], axis=1)
        )
        self._paths = on_host([os.fsencode(shard) for shard in shards])
        self._label_tensor = on_host(self.labels)
        self.class_names: dict[int, str] = {}
        for index in indexes:
            for label, name in index.names:
                self.class_names[int(label)] = str(name)

    def __len__(self) -> int:
        return len(self._rows)

    def open(self, index: tf.Tensor) -> tuple[Croppable, Example]:
        shard_number, number_in_shard, offset, length = tf.unstack(tf.gather(self._places, index))
        path = tf.gather(self._paths, shard_number)
        image_feature = {self._keys.image: tf.io.FixedLenFeature([], tf.string)}
        features = tf.io.parse_single_example(_read_record(path, offset, length), image_feature)
        name = tf.strings.join(["Record ", tf.strings.as_string(number_in_shard), " of ", path])
        image = Encoded(features[self._keys.image], name, read_content=self._read_content)
        return image, {"label": tf.gather(self._label_tensor, index)}

    def fingerprint(self) -> str:
        return digest([self._rows])

    def manifest_entries(self) -> Entries:
        shard_sizes = np.diff(self._shard_starts).tolist()
        names = (
            f"{shard} (record {number})"
            for shard, size in zip(self._shards, shard_sizes, strict=True)
            for number in range(size)
        )
        labels = (self.class_names.get(label) or str(label) for label in self.labels.tolist())
        return Entries.of("images", names, self._hashes, labels)

    def file_of(self, index: int) -> FilePart | None:
        offset, length, _ = self._rows[index].tolist()
        return str(self._shards[self._shard_of(index)]), range(offset, offset + length)

    def _shard_of(self, index: int) -> int:
        return int(np.searchsorted(self._shard_starts, index, side="right")) - 1

    def name(self, index: int) -> str:
        shard_number = self._shard_of(index)
        index_in_shard = index - self._shard_starts[shard_number]
        return f"Record {index_in_shard} of {self._shards[shard_number]}"


def _read_checked(name: images.File, content: bytes) -> np.ndarray:
    """Records have no measured scale, so a deep image must fill its 16 bits."""
    pixels = images.read(name, content=content)
    if images.is_deep(name, content):
        # Of deep colour, Pillow gives only the upper 8 bits.
        values = pixels if pixels.dtype == np.uint16 else pixels * np.uint16(256) + np.uint16(255)
        depths.check_for_8_bits(values, os.fsdecode(name))
    return images.as_rgb(pixels)


def _read_record(path: tf.Tensor, offset: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """Returns the content of a record, which lies at `offset`, once that is known to be whole."""
    if files.reads_to_overlap():  # A bucket gives only the version whose checksums were verified.
        return fetching.read_span(path, offset, offset + length)
    # `tf.data.TFRecordDataset` has no argument for the offset, though its op does.
    records = tf.raw_ops.TFRecordDatasetV2(
        filenames=path,
        compression_type="",
        buffer_size=_BUFFER_BYTES,
        byte_offsets=offset - record_index.HEADER_BYTES,
    )
    one_string = {"output_types": [tf.string], "output_shapes": [[]]}
    first = tf.raw_ops.TakeDataset(input_dataset=records, count=1, **one_string)
    return tf.raw_ops.DatasetToSingleElement(dataset=first, **one_string)[0]
