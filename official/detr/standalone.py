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
    """Scale the image so that its shorter side is "resize_shorter_side", or less if the longer
    would pass "longest_side". Round the shorter side to the nearest and the longer one down. Use
    Pillow's bilinear filter on uint8, first for the width and then for the height.
    """
    height, width = _resized_sides(image)
    picture, method = Image.fromarray(image), Image.Resampling.BILINEAR
    picture = picture.resize((width, picture.height), method).resize((width, height), method)
    return np.asarray(picture)


def postprocess(outputs: dict[str, Any], image: np.ndarray) -> dict[str, Any]:
    """Scale the boxes to the image's own pixels. Where the outputs are logits, a query's label is
    its likeliest class other than the last, and its score is that class's softmax.
    """
    own_size = np.tile(image.shape[1::-1], 2)  # Width, height, width, height.
    if "logits" not in outputs:
        resized_size = np.tile(_resized_sides(image)[::-1], 2)
        return outputs | {"boxes": outputs["boxes"] * own_size / resized_size}

    odds = np.exp(outputs["logits"] - outputs["logits"].max(axis=-1, keepdims=True))
    probabilities = (odds / odds.sum(axis=-1, keepdims=True))[:, :-1]
    labels = probabilities.argmax(axis=-1)
    centres, sides = np.split(outputs["relative_boxes"], 2, axis=-1)
    return {
        "scores": probabilities.max(axis=-1),
        "labels": labels,
        "category_ids": np.take(PARAMETERS["category_ids"], labels),
        "boxes": np.hstack([centres - sides / 2, sides]) * own_size,
    }


def _resized_sides(image: np.ndarray) -> list[int]:
    shorter, longer = sorted(image.shape[:2])
    exact = min(PARAMETERS["resize_shorter_side"], PARAMETERS["longest_side"] * shorter / longer)
    new_shorter, new_longer = max(round(exact), 1), int(exact * longer / shorter)
    return [new_shorter if side == shorter else new_longer for side in image.shape[:2]]
