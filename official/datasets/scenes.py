"""Scenes composed from the embedded digits, with a mask and a box for each digit."""

import dataclasses

import numpy as np

from official.datasets import digits

__all__ = ["DESCRIPTION", "SIDE", "Scenes", "compose"]

DESCRIPTION = "scenes composed from the embedded digits"  # What messages call them.
SIDE = 64  # Of a scene, in pixels.
MOST_DIGITS = 3
_INK = 64  # A pixel brighter than this belongs to its digit.
_TRIES = 6


@dataclasses.dataclass(frozen=True)
class Scenes:
    """Grey images of one to three digits each, with all their annotations."""

    images: np.ndarray  # uint8 [scenes, SIDE, SIDE, 1]
    instances: np.ndarray  # uint8 [scenes, SIDE, SIDE]: 0 is background, i + 1 is the i-th digit.
    labels: np.ndarray  # [scenes, MOST_DIGITS], -1 where there is no digit.
    boxes: np.ndarray  # [scenes, MOST_DIGITS, 4] as x, y, width and height.


def compose(split: str, count: int) -> Scenes:
    """Scatters digits of the "train" or "eval" split, so that their boxes do not overlap.

    Args:
        split: Whose digits to take.
        count: How many scenes to make. The same count always gives the same scenes.
    """
    source = digits.read_splits()[split]
    random = np.random.RandomState(0)  # The stream of this class never changes between versions.
    glyphs = [_trim(image[..., 0]) for image in source.images]
    scenes = Scenes(
        random.randint(0, 32, (count, SIDE, SIDE, 1), np.uint8),
        np.zeros((count, SIDE, SIDE), np.uint8),
        np.full((count, MOST_DIGITS), -1, np.int32),
        np.zeros((count, MOST_DIGITS, 4), np.int32),
    )
    for scene in range(count):
        taken, placed, wanted = np.zeros((SIDE, SIDE), bool), 0, random.randint(MOST_DIGITS) + 1
        for index, down, right in random.randint(0, 2**30, (_TRIES, 3)):
            glyph, label = glyphs[index % len(glyphs)], source.labels[index % len(glyphs)]
            height, width = glyph.shape
            top, left = down % (SIDE - height + 1), right % (SIDE - width + 1)
            area = np.s_[top : top + height, left : left + width]
            if placed < wanted and not taken[area].any():
                taken[area] = True
                scenes.images[scene, ..., 0][area] = np.maximum(
                    scenes.images[scene, ..., 0][area], glyph
                )
                scenes.instances[scene][area] = (glyph > _INK) * (placed + 1)
                scenes.labels[scene, placed] = label
                scenes.boxes[scene, placed] = left, top, width, height
                placed += 1
    return scenes


def _trim(image: np.ndarray) -> np.ndarray:
    rows, columns = np.nonzero(image > _INK)
    return image[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
