"""Colours for classes."""

import colorsys

import numpy as np

__all__ = ["PALETTE"]

# Hues that are a golden angle apart keep any two classes distinct.
PALETTE = np.array(
    [
        colorsys.hsv_to_rgb((0.38 + i * 0.618) % 1, 0.85, 255 - 60 * (i // 8 % 2))
        for i in range(256)
    ],
    np.uint8,
)
