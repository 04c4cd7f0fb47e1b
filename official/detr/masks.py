"""With --masks: the masks of the matched queries in training, and those of all queries after it."""

import tensorflow as tf

from official.arithmetic import ceil_div
from official.training import Outputs

from . import criterion, grids, mask_head
from .mask_head import MaskHead
from .model import Features

_PAIRS_AT_ONCE = 10  # Each has feature maps of a quarter of the image's sides.


def score(head: MaskHead, features: Features, matches: tf.Tensor, masks: tf.Tensor) -> Outputs:
    """Predicts and scores the masks of the matched queries. The others have no true mask.

    Args:
        head: The model's mask head.
        features: From the model's call on a batch.
        matches: [images, queries], those of the decoder's last layer.
        masks: The true ones, [images, objects, mask height, mask width].

    Returns:
        The mask losses, and as metrics the sum of the masks' IoUs and the number of masks.
    """
    is_matched = matches != criterion.UNMATCHED
    pairs = tf.cast(tf.where(is_matched), tf.int32)  # [pairs, 2]: an image and a query.
    image_indices = pairs[:, 0]
    object_indices = tf.gather_nd(matches, pairs)

    # oneDNN gives an empty batch the wrong shape, so one pair is added and its mask dropped.
    padded_pairs = tf.pad(pairs, [[0, 1], [0, 0]])
    logits = head(features, padded_pairs)[:-1]  # [pairs, height, width]

    target_indices = tf.stack([image_indices, object_indices], axis=1)
    target_masks = tf.gather_nd(masks, target_indices)
    target_shape = tf.shape(target_masks)
    logits = logits[:, : target_shape[1], : target_shape[2]]  # A GPU's images are padded further.
    sizes = tf.gather(features.sizes, image_indices)
    valid = grids.valid_cells(logits, sizes, mask_head.STRIDE)[..., 0]

    ious = _ious(logits, target_masks, valid)
    return Outputs(
        losses=criterion.mask_losses(logits, target_masks, valid),
        metrics={"mask_iou": tf.reduce_sum(ious), "masks": tf.shape(pairs)[0]},
    )


def of_all_queries(head: MaskHead, features: Features, in_parts: bool = True) -> tf.Tensor:
    """Returns probabilities as [images, queries, mask height, mask width].

    Args:
        head: The model's mask head.
        features: From the model's call on a batch.
        in_parts: Computes a few masks at a time, which needs a loop and far less memory.
    """
    _, num_images, num_queries, _ = tf.unstack(tf.shape(features.queries), num=4)
    num_pairs = num_images * num_queries

    def logits_of(indices: tf.Tensor) -> tf.Tensor:
        return head(features, tf.stack([indices // num_queries, indices % num_queries], axis=1))

    if in_parts:
        num_parts = ceil_div(num_pairs, _PAIRS_AT_ONCE)
        indices = tf.range(num_parts * _PAIRS_AT_ONCE) % num_pairs  # The last part is filled up.
        parts = tf.map_fn(
            logits_of,
            tf.reshape(indices, [num_parts, _PAIRS_AT_ONCE]),
            parallel_iterations=1,
            fn_output_signature=tf.TensorSpec([None, None, None]),
        )
        _, _, height, width = tf.unstack(tf.shape(parts))
        logits = tf.reshape(parts, [-1, height, width])[:num_pairs]
    else:
        logits = logits_of(tf.range(num_pairs))
        _, height, width = tf.unstack(tf.shape(logits), num=3)
    return tf.sigmoid(tf.reshape(logits, [num_images, num_queries, height, width]))


def _ious(logits: tf.Tensor, target_masks: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
    """Returns each pair's intersection over union. The arguments are [pairs, height, width]."""
    predicted = (logits > 0) & (valid > 0)
    target = target_masks >= 0.5
    intersection = tf.math.count_nonzero(predicted & target, axis=[1, 2], dtype=tf.float32)
    union = tf.math.count_nonzero(predicted | target, axis=[1, 2], dtype=tf.float32)
    return tf.math.divide_no_nan(intersection, union)
