"""Colours for classes, and drawings of examples."""

import colorsys
import dataclasses
from collections.abc import Mapping

import numpy as np
from PIL import Image

__all__ = ["PALETTE", "Drawing", "as_picture"]

# uint8 [256, 3]: a colour for each class. Hues a golden angle apart keep any two distinct.
PALETTE = np.array(
    [
        colorsys.hsv_to_rgb((0.38 + i * 0.618) % 1, 0.85, 255 - 60 * (i // 8 % 2))
        for i in range(256)
    ],
    np.uint8,
)


@dataclasses.dataclass(frozen=True)
class Drawing:
    """An example with its labels, for the contact sheet.

    Args:
        picture: Of any size.
        caption: A line to print below it, such as its class.
        legend: For each class that is drawn in it, the colour as red, green and blue.
    """

    picture: Image.Image
    caption: str = ""
    legend: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)


def as_picture(
    image: np.ndarray, black: np.ndarray | float = 0, white: np.ndarray | float = 255
) -> Image.Image:
    """Returns an RGB picture of the first three channels, or of the first if there are fewer.

    Args:
        image: Any numbers, as [height, width, channels].
        black: The value to show as black, or one for each channel.
        white: That to show as white.
    """
    fractions = (image.astype(np.float32) - black) / (white - black)
    pixels = np.rint(255 * fractions.clip(0, 1)).astype(np.uint8)
    shown = pixels[..., :3] if image.shape[-1] >= 3 else pixels[..., 0]
    return Image.fromarray(shown).convert("RGB")
