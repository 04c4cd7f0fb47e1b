"""Draws masks, alone or over their images."""

import numpy as np
from PIL import Image

from official.datasets.formats.masks import IGNORED
from official.training import drawing

_OPACITY = 110  # Of the colours over an image, out of 255.


def mask_picture(labels: np.ndarray) -> Image.Image:
    """Makes a mask that can be both looked at and read back.

    Args:
        labels: uint8 [height, width].

    Returns:
        A palette image whose values are the labels. Class 0 is black.
    """
    black = np.zeros([1, 3], np.uint8)
    palette = np.concatenate([black, drawing.PALETTE[:255]])
    picture = Image.fromarray(labels)
    picture.putpalette(palette.tobytes())
    return picture


def plain_picture(image: np.ndarray) -> Image.Image:
    """Makes any image viewable.

    Args:
        image: uint8 or uint16 [height, width, channels].

    Returns:
        An RGB picture of the first three channels, or of the first one if there are fewer.
    """
    pixels = image[..., :3] if image.shape[-1] >= 3 else image[..., 0]
    if pixels.dtype != np.uint8:
        # Sixteen bits are seldom all used, so the brightest pixel decides the scale.
        divisor = int(pixels.max()) // 256 + 1
        pixels = (pixels // divisor).astype(np.uint8)
    return Image.fromarray(pixels).convert("RGB")


def overlay(image: np.ndarray, labels: np.ndarray) -> Image.Image:
    """Tints each pixel with the colour of its class.

    Args:
        image: uint8 or uint16 [height, width, channels].
        labels: uint8 [height, width]. Pixels that are `IGNORED` are not tinted.

    Returns:
        An RGB picture.
    """
    picture = plain_picture(image)
    colours = mask_picture(labels).convert("RGB")
    opacity = np.where(labels == IGNORED, 0, _OPACITY).astype(np.uint8)
    picture.paste(colours, mask=Image.fromarray(opacity))
    return picture
