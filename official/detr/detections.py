"""Turns the model's outputs into detections in the image's pixels, and draws them."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw, ImageFont, ImageOps
from pycocotools import mask as rle

from official.training import PALETTE, Drawing, Facts, SavePicture

MASK_THRESHOLD = 0.5
_MASK_OPACITY = 110  # Out of 255.
_DRAWING_SIZE = 384  # Smaller images are enlarged towards this, so that the labels can be read.
_SAMPLE_SIZE = 256


def decode(logits: tf.Tensor, boxes: tf.Tensor, sizes: tf.Tensor) -> dict[str, tf.Tensor]:
    """Gives every query its likeliest class other than "no object", and its box in pixels.

    Args:
        logits: [images, queries, classes + 1], with "no object" last.
        boxes: [images, queries, 4], as centre x, centre y, width and height in fractions.
        sizes: [images, 2], the heights and widths to scale the boxes to.

    Returns:
        "scores": float32 [images, queries], the probability of the class.
        "labels": int32 [images, queries].
        "boxes": float32 [images, queries, 4], as left, top, width and height.
    """
    class_probabilities = tf.nn.softmax(logits)[..., :-1]
    widths_and_heights = tf.cast(tf.reverse(sizes, axis=[1]), tf.float32)
    scale = widths_and_heights[:, None]  # [images, 1, 2]
    centres = boxes[..., :2] * scale
    sides = boxes[..., 2:] * scale
    top_left = centres - sides / 2
    return {
        "scores": tf.reduce_max(class_probabilities, axis=-1),
        "labels": tf.argmax(class_probabilities, axis=-1, output_type=tf.int32),
        "boxes": tf.concat([top_left, sides], axis=-1),
    }


def as_coco_results(
    decoded: Mapping[str, np.ndarray], image_sides: Sequence[int], facts: Facts, threshold: float
) -> list[dict[str, Any]]:
    """Lists the confident detections of one image, as JSON.

    Args:
        decoded: One image's "scores", "labels" and "boxes" from `decode`. It may also have
            "masks": probabilities as [queries, mask height, mask width].
        image_sides: The height and width of the image.
        facts: The "category_ids" and "class_names" of the labels.
        threshold: The lowest score to list.

    Returns:
        The detections, best first. Each has "category_id", "label" (the class name), "score" and
        "bbox", and with masks a "segmentation" in COCO's run-length encoding.
    """
    scores = decoded["scores"]
    best_first = np.argsort(-scores, kind="stable")
    confident_queries = [query for query in best_first if scores[query] >= threshold]

    detections = []
    for query in confident_queries:
        label = decoded["labels"][query]
        detection = {
            "category_id": facts["category_ids"][label],
            "label": facts["class_names"][label],
            "score": float(scores[query]),
            "bbox": decoded["boxes"][query].tolist(),
        }
        if "masks" in decoded:
            detection["segmentation"] = _encode_mask(decoded["masks"][query], image_sides)
        detections.append(detection)
    return detections


def report(
    pixels: np.ndarray, detections: Sequence[Mapping[str, Any]], save: SavePicture
) -> dict[str, Any]:
    """Saves a drawing of an image's detections, and returns its entry in `predictions.json`."""
    drawing_path = save(draw(pixels, detections), "boxes.jpg")
    label_counts = collections.Counter(detection["label"] for detection in detections)
    summary = ", ".join(f"{count} {label}" for label, count in label_counts.items())
    return {"detections": detections, "picture": drawing_path, "summary": summary or "nothing"}


def draw(pixels: np.ndarray, detections: Sequence[Mapping[str, Any]]) -> Image.Image:
    """Draws boxes, labels and masks on an image.

    Args:
        pixels: uint8 [height, width, 3].
        detections: From `as_coco_results`.

    Returns:
        The drawing, which is enlarged if the image is small.
    """
    longer_side = max(pixels.shape[:2])
    zoom = max(1, _DRAWING_SIZE // longer_side)
    drawing = Image.fromarray(_enlarge(pixels, zoom))
    pen = ImageDraw.Draw(drawing)
    font = ImageFont.load_default(size=max(12, longer_side * zoom // 50))

    for detection in reversed(detections):  # The best is drawn last, on top of the others.
        colour = tuple(_colour(detection["category_id"]).tolist())
        if "segmentation" in detection:
            mask = _enlarge(rle.decode(detection["segmentation"]), zoom)
            drawing.paste(colour, mask=Image.fromarray(mask * _MASK_OPACITY))

        left, top, width, height = [zoom * value for value in detection["bbox"]]
        pen.rectangle((left, top, left + width, top + height), outline=colour, width=2)

        caption = f"{detection['label']} {detection['score']:.2f}"
        caption_corner = (max(left, 0), max(top, 0))
        pen.rectangle(pen.textbbox(caption_corner, caption, font=font), fill=colour)
        pen.text(caption_corner, caption, fill="black", font=font)
    return drawing


def draw_example(example: Mapping[str, np.ndarray], facts: Facts) -> Drawing:
    """Draws the boxes and masks that an example is annotated with.

    Args:
        example: From `transforms.prepare`.
        facts: The "category_ids" of the labels.
    """
    picture = _thumbnail(example)
    pen = ImageDraw.Draw(picture)
    labels = example["labels"].tolist()
    legend = {label: _colour(facts["category_ids"][label]) for label in labels}
    for index, label in enumerate(labels):
        colour = tuple(legend[label].tolist())
        if "masks" in example:
            opacity = Image.fromarray((example["masks"][index] * _MASK_OPACITY).astype(np.uint8))
            picture.paste(colour, mask=opacity.resize(picture.size))
        pen.rectangle(_corners(example["boxes"][index], picture), outline=colour, width=2)
    return Drawing(picture, f"boxes: {len(labels)}", legend)


def draw_over_truth(
    example: Mapping[str, np.ndarray], detections: Sequence[Mapping[str, Any]], facts: Facts
) -> Drawing:
    """Draws an example's true boxes in white, and detections in the colours of their classes.

    Args:
        example: From `transforms.prepare`.
        detections: From `as_coco_results`, in the pixels of the original image.
        facts: The "category_ids" of the labels.
    """
    picture = _thumbnail(example)
    pen = ImageDraw.Draw(picture)
    for box in example["boxes"]:
        pen.rectangle(_corners(box, picture), outline="white", width=3)

    scale = np.divide(picture.size, example["original_size"][::-1])
    legend = {}
    for detection in detections:
        colour = _colour(detection["category_id"])
        legend[facts["category_ids"].index(detection["category_id"])] = colour
        corner, sides = np.reshape(detection["bbox"], (2, 2)) * scale
        pen.rectangle([*corner, *(corner + sides)], outline=tuple(colour.tolist()), width=2)
    return Drawing(picture, legend=legend)


def _thumbnail(example: Mapping[str, np.ndarray]) -> Image.Image:
    return ImageOps.contain(Image.fromarray(example["image"]), (_SAMPLE_SIZE, _SAMPLE_SIZE))


def _corners(box: np.ndarray, picture: Image.Image) -> list[float]:
    """From a centre and sides, as fractions, to the left, top, right and bottom in pixels."""
    centre, sides = box.reshape(2, 2) * picture.size
    return [*(centre - sides / 2), *(centre + sides / 2)]


def _colour(category_id: int) -> np.ndarray:
    return PALETTE[category_id % len(PALETTE)]


def _encode_mask(probabilities: np.ndarray, image_sides: Sequence[int]) -> dict[str, Any]:
    """Enlarges a mask to the image, and returns it in COCO's compressed run-length encoding."""
    height, width = image_sides[0], image_sides[1]
    enlarged = Image.fromarray(probabilities).resize((width, height), Image.Resampling.BILINEAR)
    mask = np.asarray(enlarged) > MASK_THRESHOLD
    encoded = rle.encode(np.asfortranarray(mask, np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def _enlarge(pixels: np.ndarray, zoom: int) -> np.ndarray:
    return pixels.repeat(zoom, axis=0).repeat(zoom, axis=1)
