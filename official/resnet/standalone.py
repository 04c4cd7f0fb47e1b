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
    """Resize so that the shorter side is "resize_shorter_side", and round the longer side down.
    Use Pillow's filter "interpolation" on uint8, first for the width and then for the height. Cut
    out "centre_crop": its corner is half of each margin, rounded as "crop_rounding" says.
    """
    sides = np.array(image.shape[:2])
    height, width = (sides * PARAMETERS["resize_shorter_side"] // sides.min()).tolist()
    method = Image.Resampling[PARAMETERS["interpolation"].upper()]
    picture = Image.fromarray(image)
    picture = picture.resize((width, picture.height), method).resize((width, height), method)

    crop_height, crop_width = PARAMETERS["centre_crop"]
    half_margins = np.array([height - crop_height, width - crop_width]) / 2
    rounding = {"down": np.floor, "half to even": np.rint}[PARAMETERS["crop_rounding"]]
    top, left = rounding(half_margins).astype(int)
    return np.asarray(picture)[top : top + crop_height, left : left + crop_width]


def postprocess(outputs: dict[str, Any], image: np.ndarray) -> dict[str, Any]:
    """Only a Keras file gives logits. Their softmax gives the probabilities, or with "multi_label"
    their sigmoids do.
    """
    if "logits" not in outputs:
        return outputs
    if PARAMETERS.get("multi_label"):
        sigmoids = (1 + np.tanh(outputs["logits"] / 2)) / 2
        return {"probabilities": sigmoids, "has_class": (outputs["logits"] > 0).astype(np.int32)}
    odds = np.exp(outputs["logits"] - outputs["logits"].max())
    return {"probabilities": odds / odds.sum(), "index": odds.argmax()}
