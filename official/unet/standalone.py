"""Preprocessing and postprocessing for an export, in NumPy and Pillow alone.

An image is an array of [height, width, channels]. Give the model `preprocess(image)` as a batch of
one, and give `postprocess` the first row of each output, by name. An export is kept only if that
gives what prediction does.
"""

from typing import Any

import numpy as np
from PIL import Image

PARAMETERS: dict[str, Any] = {}  # An export's copy of this file has those of its run.


def preprocess(image: np.ndarray) -> np.ndarray:
    """If "resize_shorter_side" is set, resize to that and round the longer side down, with
    Pillow's bilinear filter in float32. If "pad_to_multiple_of" is set, then add pixels of the
    value "padding" at the bottom and on the right, until that number divides both sides. Pixels
    beyond 8 bits become float32, with the same values.
    """
    if PARAMETERS["resize_shorter_side"]:
        height, width = _resized_sides(image)
        planes = map(Image.fromarray, np.moveaxis(image.astype(np.float32), -1, 0))
        method = Image.Resampling.BILINEAR
        image = np.dstack([np.asarray(plane.resize((width, height), method)) for plane in planes])
    if multiple := PARAMETERS["pad_to_multiple_of"]:
        height, width, _ = image.shape
        sides = height + -height % multiple, width + -width % multiple
        padded = np.tile(np.float32(PARAMETERS["padding"]), (*sides, 1))
        padded[:height, :width] = image
        image = padded
    return image if image.dtype == np.uint8 else image.astype(np.float32)


def postprocess(outputs: dict[str, Any], image: np.ndarray) -> dict[str, Any]:
    """Cut any padding off the logits. Interpolate them bilinearly at the centres of the image's
    own pixels, without antialiasing. The mask is each pixel's class of the largest logit.
    """
    height, width = _resized_sides(image)
    logits = outputs["logits"][:height, :width]
    for size in image.shape[:2]:  # Each round resizes the first axis, and swaps the two.
        places = ((np.arange(size) + 0.5) * len(logits) / size - 0.5).clip(0, len(logits) - 1)
        before, after = logits[np.floor(places).astype(int)], logits[np.ceil(places).astype(int)]
        fractions = (places % 1).astype(np.float32)[:, None, None]
        logits = (before + (after - before) * fractions).swapaxes(0, 1)
    return {"mask": logits.argmax(axis=-1).astype(np.uint8)}


def _resized_sides(image: np.ndarray) -> list[int]:
    shorter = min(image.shape[:2])
    new_shorter = PARAMETERS["resize_shorter_side"] or shorter
    return [side * new_shorter // shorter for side in image.shape[:2]]
