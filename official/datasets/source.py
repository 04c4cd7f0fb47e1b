"""Sources: data sets with random access, from which the pipeline picks examples by id."""

import abc
import functools
import hashlib
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from official.datasets import hashing
from official.datasets.entries import Entries, cached
from official.errors import UserError

__all__ = ["ArraySource", "Batch", "Example", "Source", "digest", "on_host"]

Example = dict[str, tf.Tensor]  # One example's fields.
Batch = dict[str, tf.Tensor]  # The same fields as [examples, ...].
Rows = dict[str, np.ndarray]  # Those as arrays.
FilePart = tuple[str, range | None]  # A path, and the places of some bytes or else None for all.


class Source(abc.ABC):
    """A length, and a way to make example i."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def example(self, index: tf.Tensor, key: tf.Tensor) -> Example:
        """Reads one example as a dict of tensors, inside `tf.data`.

        Args:
            index: int64 [], from 0 to below the length.
            key: int64 [2], the seed for any stateless random op. It changes with each epoch.
        """

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A digest that tells this data from other data, wherever either is stored."""

    def manifest_entries(self) -> Entries:
        """The name, content hash and label of each example, by which a run knows its data.

        By default each hash follows from the fingerprint. A run then notices that the data has
        changed, but not which example has, and finds no duplicates.
        """
        ids = np.arange(len(self), dtype=np.uint64)
        hashes = ids + np.uint64(hashing.of_bytes(digest([str(self.fingerprint())]).encode()))
        return Entries.of("opaque", map(self.name, range(len(self))), hashes)

    def peek(self, index: int | tf.Tensor) -> Example:
        """Reads one example with a fixed key, to look at and not to train on."""
        return self.example(tf.convert_to_tensor(index, tf.int64), tf.zeros([2], tf.int64))

    def take_at_once(self, ids: np.ndarray) -> Rows | None:
        """These examples at once, if they need only be copied. That is much faster."""
        return None

    def file_of(self, index: int) -> FilePart | None:
        """The file that `example` reads. From a bucket, it is fetched ahead, many at once."""
        return None

    def name(self, index: int) -> str:
        """What messages call an example."""
        return f"Example {index}"

    def as_read(self) -> "Source":
        """The same examples before `map` cropped, resized or augmented them."""
        return self

    def map(
        self, transform: Callable[[Example, tf.Tensor], Example], is_reading: bool = False
    ) -> "Source":
        """Returns a source of transformed examples.

        Args:
            transform: From an example and its key to another example, inside `tf.data`.
            is_reading: Whether `as_read` keeps it, as it should one that numbers the classes.
        """
        return _View(self, transform=transform, is_reading=is_reading)

    def select(self, indices: np.ndarray) -> "Source":
        """Returns a source of only some examples.

        Args:
            indices: Which, in their new order.
        """
        return _View(self, indices=np.asarray(indices, np.int64))


class ArraySource(Source):
    """Examples that are rows of arrays in memory: `ArraySource(image=images, label=labels)`.

    Args:
        **arrays: The fields of the examples, each as [examples, ...].
    """

    def __init__(self, **arrays: np.ndarray) -> None:
        lengths = {name: len(array) for name, array in arrays.items()}
        if len(set(lengths.values())) != 1:
            raise UserError(f"The arrays need one row an example, but have these rows: {lengths}.")
        self._length = next(iter(lengths.values()))
        self._fingerprint = digest(arrays.values())
        self._arrays = arrays

    @functools.cached_property
    def _tensors(self) -> dict[str, tf.Tensor]:
        """Made late, so that making a source runs no op and may come before the strategy."""
        tensors = {name: on_host(array) for name, array in self._arrays.items()}
        self._arrays = {name: np.asarray(tensor) for name, tensor in tensors.items()}  # No copies.
        return tensors

    def __len__(self) -> int:
        return self._length

    def example(self, index: tf.Tensor, key: tf.Tensor) -> Example:
        return {name: tf.gather(tensor, index) for name, tensor in self._tensors.items()}

    def take_at_once(self, ids: np.ndarray) -> Rows | None:
        if type(self).example is not ArraySource.example:  # A subclass does more than copy.
            return None
        return {name: array[ids] for name, array in self._arrays.items()}

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached
    def manifest_entries(self) -> Entries:
        """An image is known by its pixels. Other data is known by all but its "label"."""
        arrays = self._arrays
        has_images = "image" in arrays and arrays["image"].ndim > 2
        contents = ["image"] if has_images else sorted(arrays.keys() - {"label"}) or ["label"]
        others = [arrays[name] for name in sorted(arrays.keys() - set(contents))]
        labels: Iterable[str] = ()
        if len(others) == 1 and others[0].ndim == 1 and others[0].dtype.kind in "iu":
            labels = map(sys.intern, map(str, others[0].tolist()))
        elif others:
            labels = hashing.as_text(hashing.of_rows(others))
        hashes = hashing.of_rows([arrays[name] for name in contents])
        names = map(self.name, range(len(self)))
        return Entries.of("images" if has_images else "rows", names, hashes, labels)


class _View(Source):
    def __init__(
        self,
        source: Source,
        indices: np.ndarray | None = None,
        transform: Callable[[Example, tf.Tensor], Example] | None = None,
        is_reading: bool = False,
    ) -> None:
        self._source, self._indices, self._transform = source, indices, transform
        self._is_reading = is_reading

    def as_read(self) -> Source:
        transform = self._transform if self._is_reading else None
        return _View(self._source.as_read(), self._indices, transform, self._is_reading)

    @functools.cached_property
    def _index_tensor(self) -> tf.Tensor | None:
        return None if self._indices is None else on_host(self._indices)

    def __len__(self) -> int:
        return len(self._source if self._indices is None else self._indices)

    def example(self, index: tf.Tensor, key: tf.Tensor) -> Example:
        example = self._source.example(self._inner_index(index), key)
        return self._transform(example, key) if self._transform else example

    def peek(self, index: int | tf.Tensor) -> Example:
        example = self._source.peek(self._inner_index(tf.convert_to_tensor(index, tf.int64)))
        return self._transform(example, tf.zeros([2], tf.int64)) if self._transform else example

    def take_at_once(self, ids: np.ndarray) -> Rows | None:
        if self._transform:
            return None
        return self._source.take_at_once(ids if self._indices is None else self._indices[ids])

    def _inner_index(self, index: tf.Tensor) -> tf.Tensor:
        return index if self._index_tensor is None else tf.gather(self._index_tensor, index)

    def fingerprint(self) -> str:
        inner = self._source.fingerprint()
        return inner if self._indices is None else digest([inner, self._indices])

    def manifest_entries(self) -> Entries:
        entries = self._source.manifest_entries()
        return entries if self._indices is None else entries[self._indices]

    def name(self, index: int) -> str:
        return self._source.name(index if self._indices is None else int(self._indices[index]))

    def file_of(self, index: int) -> FilePart | None:
        return self._source.file_of(index if self._indices is None else int(self._indices[index]))

    def before_split(self) -> "Part | None":
        inner = before_split(self._source) if self._indices is None else None
        if inner is None:
            return None
        return Part(_View(inner.whole, None, self._transform, self._is_reading), inner.ids)


class Part(NamedTuple):
    """One side of a split that we have made: these ids of all examples."""

    whole: Source
    ids: np.ndarray


class _PartView(_View):
    def before_split(self) -> Part:
        assert self._indices is not None
        return Part(self._source, self._indices)


def part_of(whole: Source, ids: np.ndarray) -> Source:
    """As `whole.select(ids)`, but `before_split` can undo it, as a run's manifest may need."""
    return _PartView(whole, np.asarray(ids, np.int64))


def before_split(source: Source) -> Part | None:
    """Undoes `part_of`, and keeps any later `map`. It is None for any other source."""
    return source.before_split() if isinstance(source, _View) else None


def on_host(values: object, dtype: tf.DType | None = None) -> tf.Tensor:
    """Makes a tensor that stays in the host's memory, where `tf.data` reads it.

    Args:
        values: An array or a list, such as all file names.
        dtype: By default, that of the values.
    """
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.constant(values, dtype)


def digest(parts: Iterable[np.ndarray | str]) -> str:
    """Returns a SHA-256 for `Source.fingerprint`.

    Args:
        parts: What tells the data from other data, such as relative file names and labels.
    """
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            sha.update(part.encode(errors="surrogateescape") + b"\0")
        elif part.dtype.hasobject:  # Its bytes would be addresses.
            sha.update(repr(part.tolist()).encode())
        else:
            sha.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return sha.hexdigest()
