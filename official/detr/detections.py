"""From the model's outputs to detections in the image's pixels, and pictures of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw, ImageFont
from pycocotools import mask as rle

from official.training.drawing import PALETTE
from official.training.task import Facts


def decode(logits: tf.Tensor, boxes: tf.Tensor, sizes: tf.Tensor) -> dict[str, tf.Tensor]:
    """Gives every query its likeliest class, and its box as x, y, width and height."""
    probabilities = tf.nn.softmax(logits)[..., :-1]
    extent = tf.cast(sizes[:, None, ::-1], tf.float32)
    sides = boxes[..., 2:] * extent
    return {
        "scores": tf.reduce_max(probabilities, -1),
        "labels": tf.argmax(probabilities, -1, tf.int32),
        "boxes": tf.concat([boxes[..., :2] * extent - sides / 2, sides], -1),
    }


def listed(
    found: Mapping[str, np.ndarray], size: Sequence[int], facts: Facts, threshold: float
) -> list[dict[str, Any]]:
    """One image's detections, best first. A mask comes as COCO's run lengths."""
    detections = []
    for query in np.argsort(-found["scores"], kind="stable")[
        : np.sum(found["scores"] >= threshold)
    ]:
        detection = {
            "category_id": facts["category_ids"][found["labels"][query]],
            "label": facts["class_names"][found["labels"][query]],
            "score": float(found["scores"][query]),
            "bbox": found["boxes"][query].tolist(),
        }
        if "masks" in found:
            enlarged = Image.fromarray(found["masks"][query]).resize(
                (size[1], size[0]), Image.Resampling.BILINEAR
            )
            runs = rle.encode(np.asfortranarray(np.asarray(enlarged) > 0.5, np.uint8))
            detection["segmentation"] = {"size": runs["size"], "counts": runs["counts"].decode()}
        detections.append(detection)
    return detections


def draw(pixels: np.ndarray, detections: Sequence[Mapping[str, Any]]) -> Image.Image:
    """Small images are enlarged, so that the labels can be read."""
    zoom = max(1, 384 // max(pixels.shape[:2]))
    picture = Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1))
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(max(12, max(picture.size) // 50))
    for detection in reversed(detections):
        colour = tuple(PALETTE[detection["category_id"] % len(PALETTE)].tolist())
        if "segmentation" in detection:
            mask = rle.decode(detection["segmentation"]).repeat(zoom, 0).repeat(zoom, 1)
            picture.paste(colour, mask=Image.fromarray(mask * 110))
        x, y, width, height = (zoom * value for value in detection["bbox"])
        pen.rectangle((x, y, x + width, y + height), outline=colour, width=2)
        text, corner = f"{detection['label']} {detection['score']:.2f}", (max(x, 0), max(y, 0))
        pen.rectangle(pen.textbbox(corner, text, font), fill=colour)
        pen.text(corner, text, "black", font)
    return picture
