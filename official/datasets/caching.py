"""Keeps decoded examples in memory, where `tf.data` finds them without Python."""

from collections.abc import Callable, Mapping

import tensorflow as tf

from official.datasets.source import Example


class ExampleCache:
    """Keeps the examples that are read first, until they fill `max_bytes`.

    Args:
        dtypes: The type of each field of an example.
        max_bytes: The limit. Threads that add examples at the same moment may pass it a little.
    """

    def __init__(self, dtypes: Mapping[str, tf.DType], max_bytes: int) -> None:
        self._dtypes = dtypes
        self._max_bytes = max_bytes
        with tf.init_scope(), tf.device("CPU:0"):
            # An entry has each field, serialized.
            self._examples = anonymous_table(tf.constant([b""] * len(dtypes)))
            # Its one entry is the bytes in use. A variable would be mirrored under a strategy.
            self._used_bytes = anonymous_table(tf.constant(0, tf.int64))

    def get(self, index: tf.Tensor, read: Callable[[], Example]) -> Example:
        """Returns the example that is kept for `index`, int64 [], or else what `read` returns."""
        kept = self._examples.lookup(index)

        def parse() -> Example:
            fields = zip(self._dtypes.items(), tf.unstack(kept, len(self._dtypes)), strict=True)
            return {name: tf.io.parse_tensor(field, dtype) for (name, dtype), field in fields}

        def read_and_keep() -> Example:
            example = read()
            self._keep_if_it_fits(index, example)
            return example

        return tf.cond(tf.strings.length(kept)[0] > 0, parse, read_and_keep)

    def _keep_if_it_fits(self, index: tf.Tensor, example: Example) -> None:
        only_key = tf.constant(0, tf.int64)
        used_bytes = self._used_bytes.lookup(only_key)
        for name, dtype in self._dtypes.items():
            used_bytes += tf.size(example[name], tf.int64) * dtype.size

        def keep() -> None:
            self._used_bytes.insert(only_key, used_bytes)
            fields = [tf.io.serialize_tensor(example[name]) for name in self._dtypes]
            self._examples.insert(index, tf.stack(fields))

        tf.cond(used_bytes <= self._max_bytes, keep, lambda: None)


def anonymous_table(default: tf.Tensor) -> tf.lookup.experimental.MutableHashTable:
    """A table with int64 keys, which is freed with the last reference to it."""
    return tf.lookup.experimental.MutableHashTable(
        tf.int64, default.dtype, default, checkpoint=False, experimental_is_anonymous=True
    )
