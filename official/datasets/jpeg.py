"""Decodes a JPEG, or only a window of it, in TensorFlow's ops, which need no Python lock.

A JPEG is a series of segments, each with a marker and its length. Those with metadata come first,
then the decoder's tables, and then the pixels.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from official.datasets import binary, exif
from official.datasets.windows import Window

# From uint8 [height, width, 3] and a new size, int32 [2], to the resized pixels.
Resize = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

_START = b"\xff\xd8"
_END = b"\xff\xd9"
_FIRST_TABLE_MARKER = 0xFFC0
_FIRST_METADATA_MARKER = 0xFFE0  # APP0. The other APPn and the comment follow it.
_APP1 = 0xFFE1  # It holds EXIF or XMP, as the start of its payload says.
_JFIF = b"\xff\xe0\x00\x10"  # The marker of APP0, and a length of 16.
_JFIF_BYTES = 18
_FILL = 0xFFFF
_EXIF_PREFIX = b"Exif\0\0"
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_MAX_TABLE_BYTES = 4096
_MISPLACED_METADATA = r"\C*(Exif\x00|ns\.adobe\.com/xap)\C*"

_DCT_METHOD = "INTEGER_ACCURATE"  # It is Pillow's. TensorFlow's default gives other pixels.
_RATIOS = (1, 2, 4, 8)  # The decoder can shrink by these, by leaving out the fine frequencies.
# Colour is interpolated from neighbours, which the decoder lacks at the edges of a window.
_MARGIN = 4


class Header(NamedTuple):
    """What is known of a file before its pixels are decoded."""

    is_plain: tf.Tensor  # bool []: a whole grey or colour JPEG. If not, the rest means nothing.
    size: tf.Tensor  # int32 [2]: the upright height and width.
    channels: tf.Tensor  # int32 []: 1 or 3.
    orientation: tf.Tensor  # int32 []: see `exif`.


@tf.function(autograph=False)  # A run traces its sources several times, and this only once.
def read_header(content: tf.Tensor, max_pixels: int) -> Header:
    """Reads the header of any file. One with more than `max_pixels` does not count as plain."""

    def not_plain() -> Header:
        return Header(tf.constant(False), tf.zeros([2], tf.int32), tf.constant(0), tf.constant(1))

    def read() -> Header:
        app1, tables_start, next_marker = _leading_metadata(content)
        has_app1 = tf.size(app1) > 0
        orientation = tf.cond(has_app1, lambda: _orientation(app1), lambda: tf.constant(1))
        tables = binary.part(content, tables_start, _MAX_TABLE_BYTES)
        is_regular = (
            (next_marker >= _FIRST_TABLE_MARKER)
            & (next_marker != _FILL)
            & ~tf.strings.regex_full_match(tables, _MISPLACED_METADATA)
            & (orientation != exif.UNREADABLE)
            & _has_end(content, tables_start)
        )
        return tf.cond(is_regular, lambda: measure(orientation), not_plain)

    def measure(orientation: tf.Tensor) -> Header:
        shape = tf.io.extract_jpeg_shape(content)
        stored_size = shape[:2]
        channels = shape[2]
        fits = tf.reduce_prod(tf.cast(stored_size, tf.int64)) <= max_pixels
        is_cmyk = channels == 4
        size = exif.upright_size(stored_size, orientation)
        return Header(fits & ~is_cmyk, size, channels, orientation)

    return tf.cond(tf.strings.substr(content, 0, 2) == _START, read, not_plain)


def decode(content: tf.Tensor, header: Header, channels: int = 3) -> tf.Tensor:
    """Returns a plain JPEG's upright pixels as uint8 [height, width, channels], as Pillow does."""
    pixels = tf.io.decode_jpeg(content, channels, dct_method=_DCT_METHOD)
    return exif.turn_upright(pixels, header.orientation)


def crop(content: tf.Tensor, header: Header, window: Window) -> tf.Tensor:
    """Returns exactly that window of `decode`, and decodes little else."""
    start = tf.maximum(window.corner - _MARGIN, 0)
    stop = tf.minimum(window.corner + window.size + _MARGIN, header.size)
    padded = exif.stored_window(Window(start, stop - start), header.size, header.orientation)
    upright = exif.turn_upright(_decode_window(content, padded, ratio=1), header.orientation)
    return Window(window.corner - start, window.size).cut(upright)


def resized_crop(
    content: tf.Tensor, header: Header, window: Window, size: tf.Tensor, resize: Resize
) -> tf.Tensor:
    """Brings a window to `size`. It is decoded at the smallest scale that is at least as large."""
    stored = exif.stored_window(window, header.size, header.orientation)
    shrinkage = tf.reduce_min(window.size // size)
    num_halvings = tf.reduce_sum(tf.cast(shrinkage >= _RATIOS[1:], tf.int32))
    decoders = [functools.partial(_decode_window, content, stored, ratio) for ratio in _RATIOS]
    pixels = tf.switch_case(num_halvings, decoders)
    resized = resize(pixels, exif.upright_size(size, header.orientation))
    return exif.turn_upright(resized, header.orientation)


def _decode_window(content: tf.Tensor, window: Window, ratio: int) -> tf.Tensor:
    """Decodes a window of the stored pixels, `ratio` times smaller."""
    start = window.corner
    size = window.size
    if ratio > 1:  # The op counts in pixels of the smaller image, so the edges are rounded.
        start = (window.corner + ratio // 2) // ratio
        size = (window.corner + window.size + ratio // 2) // ratio - start
    box = tf.concat([start, size], axis=0)
    return tf.io.decode_and_crop_jpeg(content, box, channels=3, ratio=ratio, dct_method=_DCT_METHOD)


def _leading_metadata(content: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the payloads of APP1, strings [segments], and the next segment's start and marker."""

    def marker_and_length(start: tf.Tensor) -> list[tf.Tensor]:
        return tf.unstack(binary.big_endian(content, start, count=2, dtype=tf.uint16), num=2)

    def is_metadata(
        _app1: tf.Tensor, _start: tf.Tensor, marker: tf.Tensor, _length: tf.Tensor
    ) -> tf.Tensor:
        return (marker >= _FIRST_METADATA_MARKER) & (marker != _FILL)

    def read_segment(
        app1: tf.Tensor, start: tf.Tensor, marker: tf.Tensor, length: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        def with_payload() -> tf.Tensor:
            return tf.concat([app1, [binary.part(content, start + 4, length - 2)]], axis=0)

        next_start = start + 2 + length  # The length counts itself, but not the marker.
        found = tf.cond(marker == _APP1, with_payload, lambda: app1)
        return found, next_start, *marker_and_length(next_start)

    # Most files start with the same JFIF segment. Skipping it here saves a pass of the loop.
    has_jfif = tf.strings.substr(content, 0, len(_START + _JFIF)) == _START + _JFIF
    first_start = tf.where(has_jfif, len(_START) + _JFIF_BYTES, len(_START))
    scalar = tf.TensorShape([])
    app1, start, marker, _length = tf.while_loop(
        is_metadata,
        read_segment,
        (tf.zeros([0], tf.string), first_start, *marker_and_length(first_start)),
        shape_invariants=(tf.TensorShape([None]), scalar, scalar, scalar),
    )
    return app1, start, marker


def _orientation(app1: tf.Tensor) -> tf.Tensor:
    def joined(prefix: bytes) -> tf.Tensor:
        """The payloads of one kind, without their prefix. A long one takes several segments."""
        is_of_kind = tf.strings.substr(app1, 0, len(prefix)) == prefix
        payloads = tf.where(is_of_kind, app1, prefix)
        return tf.strings.reduce_join(tf.strings.substr(payloads, len(prefix), -1))

    return exif.orientation(exif=joined(_EXIF_PREFIX), xmp=joined(_XMP_PREFIX))


def _has_end(content: tf.Tensor, tables_start: tf.Tensor) -> tf.Tensor:
    """Whether the file is not cut off. Phones append data of their own after the end marker."""

    def search() -> tf.Tensor:
        after_thumbnails = binary.part(content, tables_start)
        return tf.size(binary.split_once(after_thumbnails, _END)) == 2

    return tf.cond(binary.ends_with(content, _END), lambda: tf.constant(True), search)
