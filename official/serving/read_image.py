"""Reads an image file for an export, as Samestep's own prediction does."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

PARAMETERS: dict[str, Any] = {}  # An export's copy of this file has those of its run.


def read_image(path: str | Path) -> np.ndarray:
    """Returns uint8 [height, width, channels]: upright, and with transparency over white."""
    with Image.open(path) as stored:
        if stored.format == "TIFF":
            marks_missing_data = 42113 in stored.getexif()  # GDAL's tag.
            has_pages = getattr(stored, "n_frames", 1) > 1
            if has_pages or marks_missing_data or len(stored.getbands()) not in (1, 3):
                raise ValueError(f"{path} is no plain grey or RGB image. Read it yourself.")
        has_16_bits = ";16" in str(stored.tile)
        image = ImageOps.exif_transpose(stored)
    is_deep_grey = image.mode.startswith(("I", "F"))
    if is_deep_grey and "black_and_white_of_deeper_images" in PARAMETERS:
        black, white = PARAMETERS["black_and_white_of_deeper_images"]
        values = np.asarray(image, np.float32)
        fractions = (values - black) / (white - black)
        is_too_bright = np.mean(fractions > 2) > 0.001
        is_too_dark = image.mode == "F" and white > 255 and 0 < np.abs(values).max() <= 1
        if is_too_bright or is_too_dark:
            raise ValueError(f"{path} is on another scale than {black} to {white}.")
        image = Image.fromarray(np.rint(255 * fractions.clip(0, 1)).astype(np.uint8))
    elif is_deep_grey or has_16_bits:
        raise ValueError(f"{path} has more than 8 bits. Scale it to uint8 yourself.")
    background = Image.new("RGBA", image.size, "white")
    pixels = np.asarray(Image.alpha_composite(background, image.convert("RGBA")))[..., :3]
    if PARAMETERS["decoded_channels"] == 1:
        return pixels.mean(axis=-1, keepdims=True).astype(np.uint8)
    return pixels
