"""Data that needs no files: scenes of digits to learn from, and noise to measure speed with."""

import numpy as np
import tensorflow as tf

from official.datasets import on_host, scenes
from official.datasets.formats import AnnotatedImages, Annotations, DetectionSplits, Picture, Thing

_OBJECTS_IN_NOISE = 7  # The mean for an image of COCO.


def digit_scenes(with_masks: bool) -> DetectionSplits:
    """Composes small images with up to three of the embedded digits each.

    Args:
        with_masks: Whether each digit gets a segmentation.

    Returns:
        Both splits. Each digit is a category.
    """
    return DetectionSplits(
        scenes.DESCRIPTION,
        train=_scenes_split("train", num_images=16_000, with_masks=with_masks),
        eval=_scenes_split("eval", num_images=500, with_masks=with_masks),
    )


def noise(image_size: int, max_objects: int) -> DetectionSplits:
    """Repeats one image of noise, which has the shape and the object count of a typical photo.

    Args:
        image_size: The height of the image. Its width is 4/3 of that.
        max_objects: The most objects that the model can take.

    Returns:
        Both splits. Each object is a category.
    """
    num_objects = min(_OBJECTS_IN_NOISE, max_objects)
    return DetectionSplits(
        "synthetic noise",
        train=_noise_split(image_size, num_objects, num_images=1280),
        eval=_noise_split(image_size, num_objects, num_images=2),
    )


def _scenes_split(split: str, num_images: int, with_masks: bool) -> AnnotatedImages:
    composed = scenes.compose(split, num_images)
    pictures = []
    for scene in range(num_images):
        digits = []
        for slot, digit in enumerate(composed.labels[scene].tolist()):
            if digit < 0:
                continue  # The scene has fewer digits than slots.
            box = tuple(composed.boxes[scene, slot].tolist())
            mask = None
            if with_masks:
                mask = composed.instances[scene] == slot + 1  # Instance 0 is the background.
            digits.append(Thing(id=slot, category=digit, box=box, segmentation=mask))
        pictures.append(Picture(f"Scene {scene}", size=(scenes.SIDE, scenes.SIDE), things=digits))

    grey_images = on_host(composed.images)

    def load_image(index: tf.Tensor) -> tf.Tensor:
        return tf.image.grayscale_to_rgb(tf.gather(grey_images, index))

    categories = {digit: str(digit) for digit in range(10)}
    return AnnotatedImages(Annotations(scenes.DESCRIPTION, pictures, categories), load_image)


def _noise_split(height: int, num_objects: int, num_images: int) -> AnnotatedImages:
    width = height * 4 // 3
    pixels = np.random.RandomState(0).randint(0, 256, (height, width, 3), np.uint8)
    image = on_host(pixels)

    # The boxes are upright stripes side by side, and each mask is a triangle in its stripe.
    stripe_width = height / 8  # Any width will do that lets all stripes fit.
    stripes = []
    for index in range(num_objects):
        left = index * stripe_width
        right = left + stripe_width
        box = (left, 0, stripe_width, height)
        triangle = [left, 0, right, 0, left, height]
        stripes.append(Thing(id=index, category=index, box=box, segmentation=[triangle]))

    picture = Picture("Noise", size=(height, width), things=stripes)
    categories = {index: str(index) for index in range(num_objects)}
    annotations = Annotations("Noise", [picture] * num_images, categories)
    return AnnotatedImages(annotations, load_image=lambda index: image)
