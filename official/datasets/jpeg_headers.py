"""Remembers the headers of JPEGs, so that later epochs need not parse them again.

They are kept by a hash of the file's bytes, so a file that has changed is parsed anew.
"""

import functools

import tensorflow as tf

from official.datasets import caching, images, jpeg

_MOST_FILES = 1 << 21  # They take about 100 MB.
_UNKNOWN = 0  # No header packs to this, since its orientation is at least 1.


def of(content: tf.Tensor) -> jpeg.Header:
    """As `jpeg.read_header`, within our limit of pixels."""
    table = _table()
    key = tf.strings.to_hash_bucket_fast(content, tf.int64.max)
    kept = table.lookup(key)

    def parse_and_keep() -> tf.Tensor:
        packed = _parse(content)
        tf.cond(table.size() < _MOST_FILES, lambda: table.insert(key, packed), tf.no_op)
        return packed

    packed = tf.cond(kept == _UNKNOWN, parse_and_keep, lambda: kept)
    fields = tf.cast(tf.bitcast(tf.ensure_shape(packed, []), tf.uint16), tf.int32)
    height, width, channels, orientation = tf.unstack(fields, num=4)
    return jpeg.Header(channels > 0, tf.stack([height, width]), channels, orientation)


# Were it inlined, the executor would visit each of its ops even when it is skipped.
@tf.function(autograph=False, experimental_attributes={"_noinline": True})
def _parse(content: tf.Tensor) -> tf.Tensor:
    """Returns four numbers of 16 bits in one int64. A file that is not plain has no channels."""
    header = jpeg.read_header(content, images.MAX_PIXELS)
    channels = tf.where(header.is_plain, header.channels, 0)
    fields = tf.concat([header.size, [channels, header.orientation]], axis=0)
    return tf.bitcast(tf.cast(fields, tf.uint16), tf.int64)


@functools.cache
def _table() -> tf.lookup.experimental.MutableHashTable:
    with tf.init_scope(), tf.device("CPU:0"):
        return caching.anonymous_table(tf.constant(_UNKNOWN, tf.int64))
