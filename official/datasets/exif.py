"""Reads an image's orientation from EXIF or XMP, and applies it, in TensorFlow's ops.

An orientation is a number from 1 to 8, which says how to turn the stored pixels upright.
"""

import tensorflow as tf

from official.datasets import binary
from official.datasets.windows import Window

UPRIGHT = 1
UNREADABLE = -1  # The metadata is damaged or unusual, and is left to Pillow.
_ABSENT = 0

ORIENTATION_TAG = 0x0112
_SHORT = 3  # The type of an unsigned 16-bit value.
_ENTRY_BYTES = 12  # A tag and its type in 2 bytes each, then a count and a value in 4 each.
_XMP_ORIENTATION = r'\C*?tiff:Orientation(?:="|>)([0-9])\C*'

# Orientations from this one on swap the stored rows and columns.
_FIRST_TRANSPOSED = 5
# Whether each orientation then reverses the order of the [rows, columns].
_FLIPS = [[False, False], [False, True], [True, True], [True, False]] * 2


def orientation(exif: tf.Tensor, xmp: tf.Tensor) -> tf.Tensor:
    """Returns int32 []: 1 to 8, or `UNREADABLE`. As in Pillow, EXIF wins over XMP.

    Args:
        exif: An EXIF block, which is a TIFF file without pixels. It may be empty.
        xmp: An XMP packet. It may be empty.
    """
    tagged = tf.cond(exif == b"", lambda: tf.constant(_ABSENT), lambda: _from_exif(exif))
    return tf.cond(tagged == _ABSENT, lambda: _from_xmp(xmp), lambda: tagged)


def swaps_sides(orientation: int | tf.Tensor) -> bool | tf.Tensor:
    return orientation >= _FIRST_TRANSPOSED


def upright_size(stored_size: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Turns int32 [height, width] upright. The same swap takes an upright size to a stored one."""
    return tf.where(swaps_sides(orientation), stored_size[::-1], stored_size)


def stored_window(window: Window, image_size: tf.Tensor, orientation: tf.Tensor) -> Window:
    """Finds where a window of the upright image, which has `image_size`, is stored."""
    corner, size = window.flipped(image_size, axes=tf.gather(_FLIPS, orientation - 1))
    return Window(upright_size(corner, orientation), upright_size(size, orientation))


def turn_upright(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Turns [height, width, channels] from how they are stored to how a viewer shows them."""

    def turn() -> tf.Tensor:
        flips_rows, flips_columns = tf.unstack(tf.gather(_FLIPS, orientation - 1))
        is_transposed = swaps_sides(orientation)
        swapped = tf.cond(is_transposed, lambda: tf.transpose(pixels, [1, 0, 2]), lambda: pixels)
        flipped = tf.cond(flips_rows, lambda: _reverse_rows(swapped), lambda: swapped)
        return tf.cond(flips_columns, lambda: tf.reverse(flipped, [1]), lambda: flipped)

    return tf.cond(orientation == UPRIGHT, lambda: pixels, turn)


def _reverse_rows(pixels: tf.Tensor) -> tf.Tensor:
    """Gathering copies whole rows, where `tf.reverse` would copy byte by byte."""
    return tf.gather(pixels, tf.range(tf.shape(pixels)[0] - 1, -1, -1))


def _from_exif(exif: tf.Tensor) -> tf.Tensor:
    """Looks the tag up in the first directory, which is a count and that many entries."""
    signature = binary.part(exif, 0, 4)
    is_little_endian = signature == b"II*\0"
    is_tiff = is_little_endian | (signature == b"MM\0*")

    def shorts(start: tf.Tensor | int, count: tf.Tensor | int) -> tf.Tensor:
        pairs = tf.reshape(binary.octets(exif, start, 2 * count), [-1, 2])
        return tf.reduce_sum(pairs * tf.where(is_little_endian, [1, 256], [256, 1]), axis=1)

    def high_and_low(halves: tf.Tensor) -> list[tf.Tensor]:
        return tf.unstack(tf.where(is_little_endian, halves[::-1], halves), num=2)

    offset_high, offset = high_and_low(shorts(start=4, count=2))
    num_entries = shorts(offset, count=1)[0]
    entries_start = offset + 2
    is_whole = entries_start + num_entries * _ENTRY_BYTES <= tf.strings.length(exif)
    is_readable = is_tiff & (offset_high == 0) & is_whole

    def look_up() -> tf.Tensor:
        entries = tf.reshape(shorts(entries_start, num_entries * _ENTRY_BYTES // 2), [-1, 6])
        matches = tf.where(entries[:, 0] == ORIENTATION_TAG)[:, 0]
        is_absent = tf.size(matches) == 0
        return tf.cond(is_absent, lambda: tf.constant(_ABSENT), lambda: value(entries[matches[0]]))

    def value(entry: tf.Tensor) -> tf.Tensor:
        count_high, count = high_and_low(entry[2:4])
        is_one_short = (entry[1] == _SHORT) & (count_high == 0) & (count == 1)
        return tf.where(is_one_short, _valid_or_upright(entry[4]), UNREADABLE)

    return tf.cond(is_readable, look_up, lambda: tf.constant(UNREADABLE))


def _from_xmp(xmp: tf.Tensor) -> tf.Tensor:
    def value() -> tf.Tensor:
        digit = tf.strings.regex_replace(xmp, _XMP_ORIENTATION, r"\1", replace_global=False)
        return _valid_or_upright(tf.strings.to_number(digit, tf.int32))

    is_tagged = tf.strings.regex_full_match(xmp, _XMP_ORIENTATION)
    return tf.cond(is_tagged, value, lambda: tf.constant(UPRIGHT))


def _valid_or_upright(value: tf.Tensor) -> tf.Tensor:
    """Viewers ignore a value that is no orientation, such as the 0 that some cameras write."""
    return tf.where((value >= 1) & (value <= len(_FLIPS)), value, UPRIGHT)
