"""Decodes a PNG in TensorFlow's ops, which need no Python lock.

A PNG is a signature and a series of chunks, each with its length, name, data and checksum.
"""

import struct
import zlib
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from official.datasets import binary, exif

# The colour types.
GREY = 0
RGB = 2
PALETTE = 3
GREY_ALPHA = 4
RGB_ALPHA = 6

_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"  # The signature, and the header's length and name.
_END = b"\0\0\0\0IEND\xaeB`\x82"
# These may stand anywhere in the file. A chance match in the pixels only costs time.
_EXIF = r"eXIf|Xtexif\x00|Raw profile type exif"  # Its own chunk, or one of text.
_XMP = r"tiff:Orientation|XML:com\.adobe\.xmp\x00\x01"  # The second is compressed.
_ORIENTATION = f"{_EXIF}|{_XMP}"
_ORIENTATION_IN_TEXT = r"Xtexif\x00|Raw profile type exif|XML:com\.adobe\.xmp\x00\x01"
_FROM_EXIF_CHUNK = r"\C*?eXIf((?:MM\x00\*|II\*\x00|Exif\x00\x00)\C*)"
_TRANSPARENT_COLOUR = "tRNS"
_PALETTE = b"PLTE"
_PALETTE_SIZE = 256


class Header(NamedTuple):
    """What is known of a file before its pixels are decoded."""

    is_whole: tf.Tensor  # bool []: a whole PNG within the limit. If not, the rest means nothing.
    is_plain: tf.Tensor  # bool []: it is also stored upright.
    bit_depth: tf.Tensor  # int32 []: 1, 2, 4, 8 or 16.
    colour_type: tf.Tensor  # int32 []

    def is_grey(self) -> tf.Tensor:
        return (self.colour_type == GREY) | (self.colour_type == GREY_ALPHA)


def read_header(
    content: tf.Tensor, max_pixels: int, *, ignore_transparency: bool = False
) -> Header:
    """Reads the header of any file.

    Args:
        content: The file's bytes.
        max_pixels: A larger image does not count as plain.
        ignore_transparency: Whether an image counts as plain though a chunk makes some of its
            colours transparent. An alpha channel is always allowed.
    """
    unusual = _ORIENTATION if ignore_transparency else f"{_ORIENTATION}|{_TRANSPARENT_COLOUR}"
    sides = tf.cast(binary.big_endian(content, len(_START), count=2, dtype=tf.int32), tf.int64)
    bit_depth, colour_type = tf.unstack(binary.octets(content, len(_START) + 8, count=2), num=2)
    is_whole = (binary.part(content, 0, len(_START)) == _START) & binary.ends_with(content, _END)
    fits = (tf.reduce_min(sides) > 0) & (tf.reduce_prod(sides) <= max_pixels)
    is_plain = tf.cond(
        is_whole & fits,
        lambda: ~tf.strings.regex_full_match(content, rf"\C*({unusual})\C*"),
        lambda: tf.constant(False),
    )
    return Header(is_whole & fits, is_plain, bit_depth, colour_type)


def orientation(content: tf.Tensor) -> tf.Tensor:
    """Returns what `exif.orientation` does. One in compressed or hexadecimal text is unreadable."""
    has_chunk = tf.strings.regex_full_match(content, _FROM_EXIF_CHUNK)
    chunk = tf.strings.regex_replace(content, _FROM_EXIF_CHUNK, r"\1", replace_global=False)
    found = exif.orientation(tf.where(has_chunk, chunk, b""), xmp=content)
    is_in_text = tf.strings.regex_full_match(content, rf"\C*({_ORIENTATION_IN_TEXT})\C*")
    return tf.where(is_in_text, exif.UNREADABLE, found)


def has_clear_colours(content: tf.Tensor) -> tf.Tensor:
    """Whether a chunk makes some colours transparent. It stands before the pixels."""
    before_pixels = binary.split_once(content, b"IDAT")[0]
    return tf.strings.regex_full_match(before_pixels, rf"\C*{_TRANSPARENT_COLOUR}\C*")


def decode(content: tf.Tensor, header: Header, channels: int = 3) -> tf.Tensor:
    """Returns uint8 [height, width, channels], with transparency over white, as Pillow does.

    Args:
        content: A plain PNG of at most 8 bits.
        header: Its header.
        channels: 3, or 1 for a grey image.
    """
    has_alpha = (header.colour_type == GREY_ALPHA) | (header.colour_type == RGB_ALPHA)
    return tf.cond(
        has_alpha,
        lambda: decode_over_white(content, channels),
        lambda: tf.io.decode_png(content, channels),
    )


def decode_over_white(content: tf.Tensor, channels: int = 3) -> tf.Tensor:
    """As `decode`, for a PNG that may have an alpha channel or transparent colours."""
    pixels = tf.io.decode_png(content, channels=4)
    colours = pixels[..., :channels]
    alpha = pixels[..., 3:]

    def blend() -> tf.Tensor:
        darkness = (255 - tf.cast(colours, tf.int32)) * tf.cast(alpha, tf.int32)
        return tf.cast(255 - (darkness + 127) // 255, tf.uint8)

    return tf.cond(tf.reduce_min(alpha) == 255, lambda: colours, blend)


def decode_indices(content: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a palette PNG's indices, uint8 [height, width], and its palette, int32 [256, 3].

    TensorFlow returns only colours, which two indices may share. So the file is decoded with
    another palette, in which each index has itself as its shade of grey.
    """
    before, after = tf.unstack(binary.split_once(content, _PALETTE), num=2)
    chunk_start = tf.strings.length(before) - 4
    length = binary.big_endian(before, chunk_start, count=1, dtype=tf.int32)[0]
    colours = binary.octets(after, 0, count=3 * _PALETTE_SIZE)
    # As in `masks.read`, a shorter palette is repeated.
    palette = tf.gather(colours, tf.range(3 * _PALETTE_SIZE) % length)

    rest = binary.part(after, length + 4)  # The checksum has 4 bytes.
    in_greys = tf.strings.join([binary.part(before, 0, chunk_start), _grey_palette_chunk(), rest])
    return tf.io.decode_png(in_greys, channels=3)[..., 0], tf.reshape(palette, [-1, 3])


def _grey_palette_chunk() -> bytes:
    greys = np.arange(_PALETTE_SIZE, dtype=np.uint8).repeat(3).tobytes()
    checksum = zlib.crc32(_PALETTE + greys)
    return struct.pack(">I", len(greys)) + _PALETTE + greys + struct.pack(">I", checksum)
