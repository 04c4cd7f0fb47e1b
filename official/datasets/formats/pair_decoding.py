"""Decodes the usual pairs, a PNG or JPEG image and a PNG mask, in TensorFlow's ops.

The results are those of `pages.read` and `masks.read`, which take every other pair, and which name
the fault of a pair that is wrong.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from official.datasets import images, jpeg, png
from official.datasets.formats import masks

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")


class Decoded(NamedTuple):
    """A pair's pixels."""

    is_valid: tf.Tensor  # bool []. If not, the rest means nothing.
    image: tf.Tensor  # uint8 or uint16 [height, width, channels]
    mask: tf.Tensor  # uint8 [height, width]


def is_worth_trying(image_path: str, mask_path: str) -> bool:
    """Goes by the names, so that a large stack is not read whole only to see what it is."""
    return image_path.lower().endswith(_IMAGE_SUFFIXES) and mask_path.lower().endswith(".png")


def nothing(channels: int, dtype: tf.DType) -> Decoded:
    """What stands for a pair that is not decoded here."""
    return Decoded(
        tf.constant(False), tf.zeros([0, 0, channels], dtype), tf.zeros([0, 0], tf.uint8)
    )


def decode(
    image_file: tf.Tensor,
    mask_file: tf.Tensor,
    channels: int,
    dtype: tf.DType,
    coding: masks.Coding,
) -> Decoded:
    """Decodes the contents of two files, if they are of the usual kinds and fit each other.

    Args:
        image_file: The image's bytes, a string [].
        mask_file: The mask's.
        channels: The count that the image must have. Grey is repeated to make three.
        dtype: That which the image must have, uint8 or uint16.
        coding: What the mask's values mean.
    """
    if dtype == tf.uint8 and channels in (1, 3):
        image = _image_of_8_bits(image_file, channels)
    elif dtype == tf.uint16 and channels == 1:
        image = _grey_of_16_bits(image_file)
    else:
        return nothing(channels, dtype)
    labels = _labels(mask_file, coding)
    have_one_size = tf.reduce_all(tf.shape(image)[:2] == tf.shape(labels))
    is_valid = have_one_size & (tf.size(labels) > 0) & (tf.reduce_min(labels) != masks.UNKNOWN)
    return Decoded(is_valid, image, tf.cast(labels, tf.uint8))


def _image_of_8_bits(content: tf.Tensor, channels: int) -> tf.Tensor:
    """Returns uint8 [height, width, channels], which is empty for an unusual file."""

    def from_png() -> tf.Tensor:
        header = png.read_header(content, images.MAX_PIXELS)
        fits = header.is_plain & (header.bit_depth <= 8) & (header.is_grey() | (channels == 3))
        empty = tf.zeros([0, 0, channels], tf.uint8)
        return tf.cond(fits, lambda: png.decode(content, header, channels), lambda: empty)

    header = jpeg.read_header(content, images.MAX_PIXELS)
    is_jpeg = header.is_plain & (header.channels <= channels)
    return tf.cond(is_jpeg, lambda: jpeg.decode(content, header, channels), from_png)


def _grey_of_16_bits(content: tf.Tensor) -> tf.Tensor:
    """Returns uint16 [height, width, 1], which is empty for any other file."""
    header = png.read_header(content, images.MAX_PIXELS)
    fits = header.is_plain & (header.bit_depth == 16) & (header.colour_type == png.GREY)
    empty = tf.zeros([0, 0, 1], tf.uint16)
    return tf.cond(fits, lambda: tf.io.decode_png(content, 1, tf.uint16), lambda: empty)


def _labels(content: tf.Tensor, coding: masks.Coding) -> tf.Tensor:
    """Returns int32 [height, width], which is empty for an unusual file."""
    classes_are_colours = masks.is_colour(coding.values[0])

    def from_greys(dtype: tf.DType) -> tf.Tensor:
        every_value = masks.Mask(np.arange(dtype.max + 1))
        meanings = every_value.colours() if classes_are_colours else every_value.values
        table = _look_up(tf.constant(meanings, tf.int32), coding)
        greys = tf.io.decode_png(content, 1, dtype)[..., 0]
        return tf.gather(table, tf.cast(greys, tf.int32))

    def from_palette() -> tf.Tensor:
        indices, palette = png.decode_indices(content)
        meanings = _pack_rgb(palette) if classes_are_colours else tf.range(tf.shape(palette)[0])
        return tf.gather(_look_up(meanings, coding), tf.cast(indices, tf.int32))

    def from_rgb() -> tf.Tensor:
        rgb = tf.cast(tf.io.decode_png(content, 3), tf.int32)
        colours = _pack_rgb(rgb)
        if classes_are_colours:
            return _look_up(colours, coding)
        red = rgb[..., 0]
        return _look_up(tf.where(colours == masks.pack_grey(red), red, colours), coding)

    header = png.read_header(content, images.MAX_PIXELS, ignore_transparency=True)
    has_8_bits = header.is_plain & (header.bit_depth <= 8)
    is_deep_grey = header.is_plain & (header.bit_depth == 16) & (header.colour_type == png.GREY)
    first_that_fits = [
        (has_8_bits & header.is_grey(), lambda: from_greys(tf.uint8)),
        (has_8_bits & (header.colour_type == png.PALETTE), from_palette),
        (has_8_bits, from_rgb),
        (is_deep_grey, lambda: from_greys(tf.uint16)),
    ]
    return tf.case(first_that_fits, default=lambda: tf.zeros([0, 0], tf.int32))


def _pack_rgb(rgb: tf.Tensor) -> tf.Tensor:
    """`masks.pack_rgb` for an int32 tensor [..., 3]."""
    red, green, blue = tf.unstack(rgb, num=3, axis=-1)
    return masks.COLOUR + red * 0x010000 + green * 0x000100 + blue


def _look_up(values: tf.Tensor, coding: masks.Coding) -> tf.Tensor:
    """Returns the label of each int32 mask value, or `masks.UNKNOWN`."""
    known_values, known_labels = (tf.constant(array, tf.int32) for array in coding.table())
    flat = tf.reshape(values, [-1])
    positions = tf.minimum(tf.searchsorted(known_values, flat), tf.size(known_values) - 1)
    is_known = tf.gather(known_values, positions) == flat
    others = masks.UNKNOWN if coding.tolerance else coding.others  # Python finds the nearest.
    labels = tf.where(is_known, tf.gather(known_labels, positions), others)
    return tf.reshape(labels, tf.shape(values))
