"""For --tta_flip: joins the predictions for images with those for their mirror images."""

import tensorflow as tf

from . import criterion

_LEAST_OVERLAP = 0.3  # The generalized IoU from which two boxes may be of one object.


def merge(
    logits: tf.Tensor, boxes: tf.Tensor, mirror_logits: tf.Tensor, mirror_boxes: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Averages each query with the one that has found the same object in the mirror image.

    Two queries are partners if each agrees best with the other, in box and in class. A query that
    has none is averaged with "no object", so it keeps its box and half its score.

    Args:
        logits: [images, queries, classes + 1], with "no object" last.
        boxes: [images, queries, 4], as centre x, centre y, width and height in fractions.
        mirror_logits: The same for the mirror images.
        mirror_boxes: The same, in the mirror images' own coordinates.

    Returns:
        Logits and boxes like the first two arguments.
    """
    probabilities, mirror_probabilities = tf.nn.softmax(logits), tf.nn.softmax(mirror_logits)
    mirror_boxes = mirror_boxes * [-1, 1, 1, 1] + [1, 0, 0, 0]

    # These are [images, queries, queries of the mirror image].
    overlap = criterion.generalized_iou(boxes[:, :, None], mirror_boxes[:, None])
    same_class = tf.matmul(
        probabilities[..., :-1], mirror_probabilities[..., :-1], transpose_b=True
    )
    agreement = tf.where(overlap >= _LEAST_OVERLAP, overlap * same_class, 0)

    partners = tf.argmax(agreement, axis=2)
    partners_of_mirror = tf.argmax(agreement, axis=1)
    queries = tf.range(tf.shape(logits)[1], dtype=tf.int64)
    is_mutual = tf.gather(partners_of_mirror, partners, batch_dims=1) == queries
    has_partner = (is_mutual & (tf.reduce_max(agreement, axis=2) > 0))[..., None]

    no_object = tf.one_hot(logits.shape[-1] - 1, logits.shape[-1])
    partner_probabilities = tf.gather(mirror_probabilities, partners, batch_dims=1)
    partner_probabilities = tf.where(has_partner, partner_probabilities, no_object)
    partner_boxes = tf.where(has_partner, tf.gather(mirror_boxes, partners, batch_dims=1), boxes)
    return tf.math.log((probabilities + partner_probabilities) / 2), (boxes + partner_boxes) / 2
