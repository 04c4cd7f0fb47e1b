"""Colours for classes."""

import colorsys

import numpy as np

__all__ = ["PALETTE"]

# uint8 [256, 3]: a colour for each class. Hues a golden angle apart keep any two distinct.
PALETTE = np.array(
    [
        colorsys.hsv_to_rgb((0.38 + i * 0.618) % 1, 0.85, 255 - 60 * (i // 8 % 2))
        for i in range(256)
    ],
    np.uint8,
)
