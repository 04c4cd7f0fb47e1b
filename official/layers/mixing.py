"""Mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019), alike in every layout.

Usually an example's partner comes from its local batch, and so changes with the hardware. Here
it is its neighbour in the global batch: rows 0 and 1, 2 and 3, and so on within each group of
`Settings.group_size`, which a micro-batch never splits. The batch is in random order, so that is a
random partner, and no image has to be read twice or sent.
"""

import numpy as np
import scipy
import tensorflow as tf

from official.layers import context, device_side, keyed

__all__ = ["mix"]

_QUANTILES = 1024


def mix(
    images: tf.Tensor, targets: tf.Tensor, mixup: float, cutmix: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Blends each image with a partner, or pastes a box of that in, and mixes their targets alike.

    An image keeps at least half of itself. The last of a group of an odd size stays whole.

    Args:
        images: float32 [examples, height, width, channels], inside a training step's `forward`.
        targets: Probabilities [examples, classes].
        mixup: The alpha of the Beta distribution of the blends. 0 turns them off.
        cutmix: That of the boxes' areas. With both, each example takes one at random.
    """
    _, height, width, _ = images.shape
    partners = _partners(tf.shape(images)[0])
    # How much of each pixel is the partner's, as [examples, height or 1, width or 1, 1].
    blends = _partner_shares(mixup)[:, None, None, None] if mixup else None
    boxes = _boxes(_partner_shares(cutmix), height, width) if cutmix else None
    if blends is not None and boxes is not None:
        pixel_shares = tf.where(keyed.uniform([1, 1, 1]) < 0.5, blends, boxes)
    else:
        pixel_shares = boxes if blends is None else blends

    shares = tf.reduce_mean(pixel_shares, axis=[1, 2])  # [examples, 1]
    images += pixel_shares * (tf.gather(images, partners) - images)
    targets += shares * (tf.gather(targets, partners) - targets)
    return images, targets


def _partners(examples: tf.Tensor) -> tf.Tensor:
    """Returns the row of each example's partner."""
    current = context.current()
    group_size, max_examples = current.group_size, current.max_examples
    if not (group_size and max_examples):
        raise ValueError("Mixing needs settings whose `group_size` is 2 or more.")
    groups, places = np.divmod(np.arange(max_examples, dtype=np.int64), group_size)
    partners = groups * group_size + np.minimum(places ^ 1, group_size - 1)
    last_row = device_side.size(current.keys, 0, tf.int64) - 1
    return tf.minimum(tf.constant(partners)[:examples], last_row)


def _partner_shares(alpha: float) -> tf.Tensor:
    """Draws [examples] from the lower half of Beta(alpha, alpha), by a table of its quantiles."""
    probabilities = (np.arange(_QUANTILES) + 0.5) / (2 * _QUANTILES)
    quantiles = scipy.special.betaincinv(alpha, alpha, probabilities).astype(np.float32)
    return tf.gather(quantiles, tf.cast(keyed.uniform(high=_QUANTILES), tf.int64))


def _boxes(areas: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Returns [examples, height, width, 1]: 1 inside a random box of that part of the image."""

    def stretch(length: int) -> tf.Tensor:
        sides = tf.floor(tf.sqrt(areas) * length)[:, None]
        starts = tf.floor(keyed.uniform([1]) * (length - sides + 1))
        positions = np.arange(length, dtype=np.float32)
        return tf.cast((positions >= starts) & (positions < starts + sides), tf.float32)

    return stretch(height)[:, :, None, None] * stretch(width)[:, None, :, None]
