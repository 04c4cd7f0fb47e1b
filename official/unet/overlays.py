"""Draws masks, alone or over their images."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from official.datasets.formats import IGNORED
from official.outputs import contact_sheet
from official.training import Facts, drawing

_OPACITY = 110  # Of the colours over an image, out of 255.
_COLOURS = np.concatenate([np.zeros([1, 3], np.uint8), drawing.PALETTE[:255]])  # Black is class 0.
_DEVIATIONS_SHOWN = 2.5  # On each side of the mean, where pixels have no natural range.


def colours_of(facts: Facts) -> np.ndarray:
    """Returns uint8 [256, 3]: a colour for each label, which is the masks' own if they have any."""
    colours = _COLOURS.copy()
    for label, colour in enumerate(facts.get("colours") or ()):
        colours[label] = list(colour.to_bytes(3))
    return colours


def mask_picture(labels: np.ndarray, colours: np.ndarray = _COLOURS) -> Image.Image:
    """Makes a mask that can be both looked at and read back.

    Args:
        labels: uint8 [height, width].
        colours: From `colours_of`.

    Returns:
        A palette image whose values are the labels.
    """
    picture = Image.fromarray(labels)
    picture.putpalette(colours.tobytes())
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


def overlay(image: np.ndarray, labels: np.ndarray, colours: np.ndarray = _COLOURS) -> Image.Image:
    """Tints each pixel with the colour of its class.

    Args:
        image: uint8, uint16 or float32 [height, width, channels].
        labels: uint8 [height, width]. Pixels that are `IGNORED` are not tinted.
        colours: From `colours_of`.

    Returns:
        An RGB picture.
    """
    return _tinted(plain_picture(image), labels, colours)


def legend(class_names: Sequence[str], colours: np.ndarray) -> Image.Image:
    """Draws each class's label and name beside its colour."""
    by_name = {f"{label}: {name}": colours[label] for label, name in enumerate(class_names)}
    return contact_sheet.draw(tiles=[], legend=by_name)


def draw_example(image: np.ndarray, labels: np.ndarray, facts: Facts) -> drawing.Drawing:
    """Like `overlay`, with a legend, and with one scale of brightness for the whole data set."""
    if facts["dtype"] == "uint8":
        picture = drawing.as_picture(image)
    else:
        mean = np.array(facts["mean"])
        spread = _DEVIATIONS_SHOWN * np.array(facts["std"])
        picture = drawing.as_picture(image, black=mean - spread, white=mean + spread)
    colours = colours_of(facts)
    shown = {label: colours[label] for label in np.unique(labels).tolist() if label != IGNORED}
    return drawing.Drawing(_tinted(picture, labels, colours), legend=shown)


def draw_mistakes(
    image: np.ndarray, mask: np.ndarray, labels: np.ndarray, facts: Facts
) -> drawing.Drawing:
    """Like `draw_example`, with only the wrong pixels of `labels` tinted, as predicted."""
    is_wrong = (labels != mask) & (mask != IGNORED)
    return draw_example(image, np.where(is_wrong, labels, np.uint8(IGNORED)), facts)


def _tinted(picture: Image.Image, labels: np.ndarray, colours: np.ndarray) -> Image.Image:
    tints = mask_picture(labels, colours).convert("RGB")
    opacity = np.where(labels == IGNORED, 0, _OPACITY).astype(np.uint8)
    picture.paste(tints, mask=Image.fromarray(opacity))
    return picture
