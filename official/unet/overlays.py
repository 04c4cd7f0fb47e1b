"""Draws masks, alone or over their images."""

import numpy as np
from PIL import Image

from official.datasets.formats.masks import IGNORED
from official.training import drawing
from official.training.task import Facts

_OPACITY = 110  # Of the colours over an image, out of 255.
_COLOURS = np.concatenate([np.zeros([1, 3], np.uint8), drawing.PALETTE[:255]])  # Black is class 0.
_DEVIATIONS_SHOWN = 2.5  # On each side of the mean, where pixels have no natural range.


def mask_picture(labels: np.ndarray) -> Image.Image:
    """Makes a mask that can be both looked at and read back.

    Args:
        labels: uint8 [height, width].

    Returns:
        A palette image whose values are the labels. Class 0 is black.
    """
    picture = Image.fromarray(labels)
    picture.putpalette(_COLOURS.tobytes())
    return picture


def plain_picture(image: np.ndarray) -> Image.Image:
    """Makes any image viewable.

    Args:
        image: uint8, uint16 or float32 [height, width, channels].

    Returns:
        An RGB picture of the first three channels, or of the first one if there are fewer.
    """
    if image.dtype == np.uint8:
        return drawing.as_picture(image)
    # Other types are seldom used in full, so the image's own values decide the scale.
    black = min(float(image.min()), 0)
    white = float(image.max())
    return drawing.as_picture(image, black, white if white > black else black + 1)


def overlay(image: np.ndarray, labels: np.ndarray) -> Image.Image:
    """Tints each pixel with the colour of its class.

    Args:
        image: uint8, uint16 or float32 [height, width, channels].
        labels: uint8 [height, width]. Pixels that are `IGNORED` are not tinted.

    Returns:
        An RGB picture.
    """
    return _tinted(plain_picture(image), labels)


def draw_example(image: np.ndarray, labels: np.ndarray, facts: Facts) -> drawing.Drawing:
    """Like `overlay`, with a legend, and with one scale of brightness for the whole data set."""
    if facts["dtype"] == "uint8":
        picture = drawing.as_picture(image)
    else:
        mean = np.array(facts["mean"])
        spread = _DEVIATIONS_SHOWN * np.array(facts["std"])
        picture = drawing.as_picture(image, black=mean - spread, white=mean + spread)
    legend = {label: _COLOURS[label] for label in np.unique(labels).tolist() if label != IGNORED}
    return drawing.Drawing(_tinted(picture, labels), legend=legend)


def _tinted(picture: Image.Image, labels: np.ndarray) -> Image.Image:
    colours = mask_picture(labels).convert("RGB")
    opacity = np.where(labels == IGNORED, 0, _OPACITY).astype(np.uint8)
    picture.paste(colours, mask=Image.fromarray(opacity))
    return picture
