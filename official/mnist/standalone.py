"""Preprocessing and postprocessing for an export, in NumPy and Pillow alone.

An image is an array of [height, width, channels]. Give the model `preprocess(image)` as a batch of
one, and give `postprocess` the first row of each output, by name. An export is kept only if that
gives what prediction does.
"""

from typing import Any

import numpy as np
from PIL import Image

PARAMETERS: dict[str, Any] = {}  # An export's copy of this file has those of its run.
MID_GREY = 127.5  # A background that is brighter than this counts as light.


def preprocess(image: np.ndarray) -> np.ndarray:
    """For "grey" channels, take the mean of red, green and blue. The image's background is light
    if the mean of its four corners is above 127.5; invert it if "background" says otherwise. Resize
    it to the height and width in "resize" with Pillow's bilinear filter, all in float32.
    """
    if image.ndim != 3 or image.shape[-1] not in (1, 3):
        raise ValueError(f"An image is [height, width, 1 or 3], but this is {image.shape}.")
    pixels = image.astype(np.float32)
    if PARAMETERS["channels"] == "grey":
        pixels = pixels.mean(axis=-1, keepdims=True)
        is_light = pixels[[0, 0, -1, -1], [0, -1, 0, -1]].mean() > MID_GREY
        if is_light != (PARAMETERS["background"] == "light"):
            pixels = 255 - pixels
    height, width = PARAMETERS["resize"]
    planes = map(Image.fromarray, np.moveaxis(pixels, -1, 0))
    method = Image.Resampling.BILINEAR
    return np.dstack([np.asarray(plane.resize((width, height), method)) for plane in planes])


def postprocess(outputs: dict[str, Any], image: np.ndarray) -> dict[str, Any]:
    """Only a Keras file gives logits. Their softmax gives the probabilities."""
    if "logits" not in outputs:
        return outputs
    odds = np.exp(outputs["logits"] - outputs["logits"].max())
    return {"probabilities": odds / odds.sum(), "index": odds.argmax()}
