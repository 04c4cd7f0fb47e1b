"""Reads parts of a file's content, a string tensor []. No position is an error, however large."""

import tensorflow as tf


def part(content: tf.Tensor, start: tf.Tensor | int, length: tf.Tensor | int = -1) -> tf.Tensor:
    """Returns at most `length` bytes as a string, or by default all from `start` on."""
    return tf.strings.substr(content, tf.minimum(start, tf.strings.length(content)), length)


def octets(content: tf.Tensor, start: tf.Tensor | int, count: tf.Tensor | int) -> tf.Tensor:
    """Returns bytes as int32 [count]. Those past the end are zero."""
    at_least_one = tf.maximum(count, 1)  # The op refuses a length of zero.
    raw = tf.io.decode_raw(part(content, start, count), tf.uint8, fixed_length=at_least_one)
    return tf.cast(raw[:count], tf.int32)


def big_endian(
    content: tf.Tensor, start: tf.Tensor | int, count: int, dtype: tf.DType
) -> tf.Tensor:
    """Returns big-endian integers of `dtype` as int32 [count]. Those past the end are zero."""
    length = count * dtype.size
    raw = part(content, start, length)
    return tf.cast(tf.io.decode_raw(raw, dtype, little_endian=False, fixed_length=length), tf.int32)


def ends_with(content: tf.Tensor, ending: bytes) -> tf.Tensor:
    start = tf.maximum(tf.strings.length(content) - len(ending), 0)
    return tf.strings.substr(content, start, len(ending)) == ending


def split_once(content: tf.Tensor, separator: bytes) -> tf.Tensor:
    """Returns strings [2], before and after the first `separator`, or [1] if there is none."""
    return tf.raw_ops.StringSplitV2(input=[content], sep=separator, maxsplit=1).values
