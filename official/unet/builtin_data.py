"""The data that needs no files: the embedded scenes of digits, and noise for measuring speed."""

import numpy as np

from official.datasets import ArraySource, scenes
from official.datasets.formats import mask_survey, masks
from official.training import Data, Facts

_TRAIN_SCENES = 2000
_EVAL_SCENES = 200

_NOISE_IMAGES = 32
_NOISE_EPOCH = 12_800  # An epoch repeats the noise images until it has this many examples.
_NOISE_EVAL_IMAGES = 4


def digit_scenes() -> Data:
    """Returns grey scenes of digits. Class 0 is the background, and digit d is class d + 1."""
    train = scenes.compose("train", _TRAIN_SCENES)
    evaluation = scenes.compose("eval", _EVAL_SCENES)
    class_names = ["background"] + [str(digit) for digit in range(10)]
    train_masks = _class_masks(train)
    return Data(
        train=ArraySource(image=train.images, mask=train_masks),
        eval=ArraySource(image=evaluation.images, mask=_class_masks(evaluation)),
        description=scenes.DESCRIPTION,
        facts=_facts(train.images, train_masks, class_names),
    )


def noise(side: int) -> Data:
    """Makes random RGB images with random masks of two classes.

    Args:
        side: The height and the width of each image.

    Returns:
        Sources of whole images, and their facts.
    """
    random = np.random.RandomState(0)
    images = random.randint(0, 256, size=(_NOISE_IMAGES, side, side, 3), dtype=np.uint8)
    labels = random.randint(0, 2, size=(_NOISE_IMAGES, side, side), dtype=np.uint8)
    source = ArraySource(image=images, mask=labels)
    return Data(
        train=source.select(np.arange(_NOISE_EPOCH) % _NOISE_IMAGES),
        eval=source.select(np.arange(_NOISE_EVAL_IMAGES)),
        description="synthetic noise",
        facts=_facts(images, labels, class_names=["0", "1"]),
    )


def _class_masks(composed: scenes.Scenes) -> np.ndarray:
    """Turns each scene's instance numbers into classes, as uint8 [scenes, height, width]."""
    class_masks = []
    for digits, instances in zip(composed.labels, composed.instances, strict=True):
        # Instance 0 is the background, and instance i + 1 is the scene's i-th digit.
        class_of_instance = np.concatenate([[0], digits + 1])
        class_masks.append(class_of_instance[instances])
    return np.array(class_masks, np.uint8)


def _facts(images: np.ndarray, labels: np.ndarray, class_names: list[str]) -> Facts:
    """The facts of uint8 images [examples, height, width, channels] and their masks of classes."""
    brightness = mask_survey.measure_brightness(images[: mask_survey.BRIGHTNESS_IMAGES])
    survey = mask_survey.Survey(
        class_names=class_names,
        coding=masks.Coding(values=list(range(len(class_names))), ignored=None),
        channels=images.shape[-1],
        dtype="uint8",
        mean=brightness.mean,
        std=brightness.std,
        class_pixels=np.bincount(labels.ravel(), minlength=len(class_names)).tolist(),
    )
    return survey.as_facts()
