"""Compares predicted masks with the annotated ones, at the image's own size, for mask AP.

The masks of a whole data set would not fit in memory, so evaluation keeps only their overlaps.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from pycocotools import mask as rle

from official.datasets.formats.objects import Picture, Thing

from . import detections


class MaskOverlaps:
    """Makes the records of evaluated images.

    Args:
        pictures: The ground truth.
    """

    def __init__(self, pictures: Sequence[Picture]) -> None:
        self._pictures = pictures
        self._most_objects = max((len(picture.things) for picture in pictures), default=0)

    def __call__(self, masks: tf.Tensor, picture: tf.Tensor) -> dict[str, tf.Tensor]:
        """Measures the masks of one image, in a graph.

        Args:
            masks: Probabilities [queries, mask height, mask width].
            picture: The image's index in `pictures`.

        Returns:
            "mask_ious": float32 [1, queries, objects], with each of the picture's `things`. For a
                crowd it is the part of the query's mask that lies in it, as in COCO.
            "mask_areas": float32 [1, queries], in pixels.
        """
        ious, areas = tf.numpy_function(
            self._measure, [masks, picture], [tf.float32] * 2, stateful=False, name="portable"
        )
        return {
            "mask_ious": tf.ensure_shape(ious, [None, self._most_objects])[None],
            "mask_areas": tf.ensure_shape(areas, [None])[None],
        }

    def _measure(self, masks: np.ndarray, index: int) -> tuple[np.ndarray, np.ndarray]:
        picture = self._pictures[index]
        assert picture.size is not None
        predicted = [detections.encode_mask(mask, picture.size) for mask in masks]
        ious = np.zeros([len(masks), self._most_objects], np.float32)
        if picture.things:
            annotated = [_encode(thing, *picture.size) for thing in picture.things]
            are_crowds = [thing.is_crowd for thing in picture.things]
            ious[:, : len(annotated)] = rle.iou(predicted, annotated, are_crowds)
        return ious, np.array([rle.area(mask) for mask in predicted], np.float32)


def _encode(thing: Thing, height: int, width: int) -> dict[str, object]:
    if thing.segmentation is None:  # Only a crowd may lack one.
        return rle.frPyObjects(np.array([thing.box], np.float64), height, width)[0]
    return rle.encode(np.asfortranarray(thing.mask(height, width), np.uint8))
